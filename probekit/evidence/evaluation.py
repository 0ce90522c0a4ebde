"""Scores a model, its untrained networks and every control, on one dataset."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from probekit.errors import NoUntrainedTwin
from probekit.evidence.controls import SHUFFLED, UNTRAINED, Control, ngram_order
from probekit.evidence.dataset import Dataset
from probekit.evidence.readouts.features import Features, NonFiniteActivations
from probekit.evidence.readouts.logistic import LogisticReadout
from probekit.evidence.readouts.ridge import RidgeReadout
from probekit.evidence.readouts.score import Readout, Rivals, Score, Scores, Wanted
from probekit.evidence.rivals import MAX_GIVEN_WIDTH, make_rivals
from probekit.evidence.sources import GIVEN, ActivationSource, within_budget
from probekit.evidence.statistics import GroupBootstrap
from probekit.evidence.token_means import needs_token_means, token_means
from probekit.progress import progress_bar
from probekit.threads import sharing_cores

Made = TypeVar("Made")
Found = TypeVar("Found")


class Scorer:
    """Scores anything on one dataset. What needs no network is done once, and kept."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self._controls: dict[tuple[Control, int], Scores | None] = {}
        self._readouts: dict[frozenset[int], list[Readout]] = {}

    @sharing_cores()
    def score(
        self,
        features: Features,
        wanted: Wanted = Wanted.LOSS,
        *,
        conditional: bool = False,
        memory_gb: float | None = None,
        with_token_means: bool = False,
    ) -> Scores:
        """Every target at every site. `conditional` adds the losses given each rival."""
        widths = features.sites.values() if conditional else ()
        windows = frozenset(ngram_order(self.dataset.rows, width) for width in widths)
        scores: Scores = {}
        for some in within_budget(features, self.dataset, memory_gb):
            for readout in self._made(windows):
                for target, by_site in readout.score(some, wanted).items():
                    scores.setdefault(target, {}).update(by_site)
            if with_token_means:
                for target, by_site in self.score(token_means(some, self.dataset.rows)).items():
                    for site, score in by_site.items():
                        scores[target][site].token_means = score
            del some  # so that the next sites are not read while these are still held
        return scores

    def control(self, control: Control, size: int, target: str) -> Score | None:
        """A control that is made from the rows alone. None if it cannot be made."""
        if (control, size) not in self._controls:
            self._controls[control, size] = self._score_control(control, size)
        scores = self._controls[control, size]
        return None if scores is None else scores[target][control.name]

    def best_size(self, control: Control, target: str, width: int) -> tuple[int, Score | None]:
        sizes = control.sizes(self.dataset.rows, width)
        found = [(size, score) for size in sizes if (score := self.control(control, size, target))]
        return max(found, key=lambda pair: pair[1].r2, default=(0, None))

    @cached_property
    def bootstrap(self) -> GroupBootstrap:
        return GroupBootstrap(max(self.dataset.rows.n_groups, 1), self.dataset.seed)

    def _score_control(self, control: Control, size: int) -> Scores | None:
        x = control.features(self.dataset.rows, self.dataset.process, size)
        if x is None:
            return None
        has_classes = any(target.is_classes for target in self.dataset.targets)
        stands_in = has_classes or x.shape[1] > MAX_GIVEN_WIDTH
        wanted = Wanted.PREDICTIONS if stands_in else Wanted.LOSS
        return self.score(Features.of({control.name: x}), wanted)

    def _made(self, windows: frozenset[int]) -> list[Readout]:
        if windows not in self._readouts:
            dataset = self.dataset
            rivals = make_rivals(dataset, windows, self.control) if windows else Rivals()
            classes = [targets for targets in dataset.target_sets if targets.is_classes]
            quantities = [targets for targets in dataset.target_sets if not targets.is_classes]
            readouts: list[Readout] = [LogisticReadout(classes, rivals)] if classes else []
            readouts += [RidgeReadout(quantities, rivals, dataset.belief_ids)] if quantities else []
            self._readouts[windows] = readouts
        return self._readouts[windows]


@dataclass(frozen=True, eq=False)
class Evaluation:
    """Every score of one model.

    Attributes:
        untrained: The draws of each family that could be run.
        notes: Why any other could not.
    """

    scorer: Scorer
    source: ActivationSource
    model: Scores
    untrained: dict[str, list[Scores]]
    notes: list[str]

    @property
    def dataset(self) -> Dataset:
        return self.scorer.dataset

    def families(self, target: str, site: str) -> dict[str, list[Score]]:
        return {
            name: [draw[target][site] for draw in draws] for name, draws in self.untrained.items()
        }

    def best_family(self, target: str, site: str) -> str | None:
        families = self.families(target, site)
        return max(families, key=lambda name: mean_r2(families[name]), default=None)

    def draws(self, control: Control, target: str, site: str) -> list[Score]:
        """The scores whose mean is a control's level. There are none if it could not be run."""
        if control is UNTRAINED:
            family = self.best_family(target, site)
            return [] if family is None else self.families(target, site)[family]
        if control is SHUFFLED:
            score = self.model[target][site].shuffled
        else:
            score = self.scorer.best_size(control, target, self.source.features.sites[site])[1]
        return [] if score is None else [score]


def mean_r2(draws: Sequence[Score]) -> float:
    return float(np.mean([draw.r2 for draw in draws])) if draws else np.nan


@sharing_cores()
def evaluate(
    scorer: Scorer, source: ActivationSource, progress: bool, *, scores_only: bool = False
) -> Evaluation:
    """With `scores_only` there can be no verdict, and every network's readout is kept instead."""
    is_tested = bool(source.untrained) and scorer.dataset.protocol == "held_out" and not scores_only
    n_networks = 1 + sum(map(len, source.untrained.values()))
    with progress_bar(n_networks, "Probing", progress) as bar:

        def scored(features: Features, wanted: Wanted, with_token_means: bool = False) -> Scores:
            scores = scorer.score(
                features, wanted, conditional=is_tested, memory_gb=source.memory_gb,
                with_token_means=with_token_means,
            )  # fmt: skip
            bar.update()
            return scores

        own, twins = (Wanted.EVERYTHING, Wanted.LOSS)
        if scores_only:
            own, twins = Wanted.NESTED | Wanted.REFIT, Wanted.REFIT
        model = scored(source.features, own, is_tested and needs_token_means(scorer.dataset))
        untrained, notes = for_each_untrained(source.untrained, lambda made: scored(made, twins))
    return Evaluation(scorer, source, model, untrained, notes)


def for_each_untrained(
    families: Mapping[str, Sequence[Callable[[], Made]]], measure: Callable[[Made], Found]
) -> tuple[dict[str, list[Found]], list[str]]:
    """What `measure` finds for each draw, and a note for each family that had to be left out."""
    found, notes = {}, []
    for family, draws in families.items():
        try:
            found[family] = [measure(make()) for make in draws]
        except NoUntrainedTwin as error:
            notes.append(str(error))
        except NonFiniteActivations:
            if family == GIVEN:
                raise
            notes.append(f"The {family} untrained networks overflowed, and were left out.")
    return found, notes
