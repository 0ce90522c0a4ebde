"""Scores a model, its untrained networks and every control, on one dataset."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from probekit.arrays import Ints, to_numpy
from probekit.evidence.controls import CONTROLS, EMBEDDING, HISTORY, SHUFFLED, UNTRAINED, Control
from probekit.evidence.dataset import Dataset
from probekit.evidence.embeddings import needs_embedding, token_means
from probekit.evidence.matching import Rival
from probekit.evidence.predictions import PredictionError
from probekit.evidence.readouts.features import CONCAT, KL, Batches, Features
from probekit.evidence.readouts.logistic import score_classes
from probekit.evidence.readouts.ridge import score_quantities
from probekit.evidence.readouts.score import Score, Scores, Wanted
from probekit.evidence.readouts.tables import score_tables
from probekit.evidence.rivals import make_rivals
from probekit.evidence.sources import ActivationSource, within_budget
from probekit.evidence.untrained import for_each_untrained
from probekit.progress import progress_bar
from probekit.threads import parallel_map, sharing_cores

_WIDEST_IN_PARALLEL = 1536


class Scorer:
    """Scores anything on one dataset. What needs no network is done once, and kept."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    @sharing_cores()
    def score(
        self, features: Features, wanted: Wanted = Wanted.LOSS, *, memory_gb: float | None = None
    ) -> Scores:
        """Return the score of every target at every site."""
        scores: Scores = {}
        for some in within_budget(features, self.dataset, memory_gb):
            _merge(scores, self._read(some, wanted))
            del some  # so that the next sites are not read while these are still held
        return scores

    def _read(self, features: Features, wanted: Wanted) -> Scores:
        sets = self.dataset.target_sets
        classes, quantities = ([s for s in sets if s.is_classes == kind] for kind in (True, False))
        scores = score_classes(classes, features, wanted) if classes else {}
        if quantities:
            scores |= score_quantities(quantities, features, wanted, self.dataset.belief_ids)
        return scores

    @cached_property
    def controls(self) -> Scores:
        """The scores of the controls that are made from the rows alone, by target and then name."""
        rows, process = self.dataset.rows, self.dataset.process
        scores: Scores = {}
        for control in CONTROLS:
            if (x := control.features(rows, process)) is not None:
                wanted = Wanted.PREDICTIONS if control is HISTORY else Wanted.LOSS
                _merge(scores, self.score(Features.of({control.name: x}), wanted))
            _merge(scores, score_tables(self.dataset.target_sets, control, process))
        return scores

    @cached_property
    def rivals(self) -> list[Rival]:
        def read_from_history(target: str) -> Any:
            return self.controls[target][HISTORY.name].predictions

        process, sets = self.dataset.process, self.dataset.target_sets
        return [rival for own in sets for rival in make_rivals(own, process, read_from_history)]

    def score_with_rivals(
        self,
        features: Features,
        wanted: Wanted,
        memory_gb: float | None,
        model: Scores | None = None,
        with_token_means: bool = False,
    ) -> Scores:
        """As `score`, with the losses given each rival too, from the same passes over the network.

        For an untrained network, `model` has the model's scores, which decide what is tested.
        """
        scores: Scores = {}
        for some in within_budget(features, self.dataset, memory_gb):
            rows = np.unique(np.concatenate([np.zeros(0, int), *(r.rows for r in self.rivals)]))
            some, sample = _with_sample(some, rows)
            _merge(scores, self._read(some, wanted))
            self._add_rivals(scores, model or scores, some, sample, rows)
            if with_token_means and some.matrices is not None:
                means = self._read(token_means(some, self.dataset.rows), Wanted.LOSS)
                for target, by_site in means.items():
                    for site, score in by_site.items():
                        scores[target][site].embedding = score
            del some, sample
        return scores

    def _add_rivals(
        self, scores: Scores, model: Scores, sites: Features, sample: Mapping[str, Any], rows: Ints
    ) -> None:
        def error(target: str, site: str) -> float:
            return model[target][site].tested.sum() / self.dataset.baseline(target).tested.sum()

        def add(job: tuple[str, Rival]) -> None:
            site, rival = job
            targets = [t for t in rival.remainders if rival.is_fair(t, error(t, site))]
            if targets:
                at = np.searchsorted(rows, rival.rows)
                parts = sites.widths if site == CONCAT else [site]
                x = np.hstack([sample[part][at] for part in parts])
                for target, loss in rival.losses(x, targets).items():
                    scores[target][site].given[rival.name] = loss

        for site, width in sites.sites.items():
            # Each test of a wide site holds several large matrices, so those run one at a time.
            each = parallel_map if min(width, len(rows)) <= _WIDEST_IN_PARALLEL else map
            list(each(add, [(site, rival) for rival in self.rivals]))


def _merge(scores: Scores, more: Scores) -> None:
    for target, by_site in more.items():
        scores.setdefault(target, {}).update(by_site)


def _with_sample(features: Features, rows: Ints) -> tuple[Features, dict[str, Any]]:
    """Return the features, and each site at some sorted rows. A stream fills those when read."""
    if features.matrices is not None:
        read = features.matrices if len(rows) else {}
        return features, {site: to_numpy(x[rows]) for site, x in read.items()}
    sample = {site: np.empty((len(rows), d), np.float32) for site, d in features.widths.items()}

    def stream(sites: Sequence[str]) -> Batches:
        for part, found in features.batches(sites):
            among = slice(*np.searchsorted(rows, [part.start, part.stop]))
            for site, x in found.items():
                sample[site][among] = to_numpy(x)[rows[among] - part.start]
            yield part, found

    return replace(features, stream=stream), sample


@dataclass(frozen=True, eq=False)
class Evaluation:
    """Every score of one model.

    Attributes:
        untrained: The draws of each family that could be run.
        controls: The controls that are the same at every site, by target and then by name.
        rivals: Those that the sites were tested against.
        prediction_error: None without logits or without a process.
        notes: Why any family could not be run.
    """

    dataset: Dataset
    source: ActivationSource
    model: Scores
    untrained: dict[str, list[Scores]]
    controls: Scores
    rivals: list[Rival]
    prediction_error: PredictionError | None
    notes: list[str]

    def families(self, target: str, site: str) -> dict[str, list[Score]]:
        return {
            name: [draw[target][site] for draw in draws] for name, draws in self.untrained.items()
        }

    def best_family(self, target: str, site: str) -> str | None:
        families = self.families(target, site)
        return max(families, key=lambda name: mean_r2(families[name]), default=None)

    def draws(self, control: Control, target: str, site: str) -> list[Score]:
        """Return the scores whose mean is a control's level. There are none if it was not run."""
        if control is UNTRAINED:
            family = self.best_family(target, site)
            return [] if family is None else self.families(target, site)[family]
        own = self.model[target][site]
        of_site = {SHUFFLED: own.shuffled, EMBEDDING: own.embedding}.get(control)
        score = of_site or self.controls.get(target, {}).get(control.name)
        return [] if score is None else [score]


def mean_r2(draws: Sequence[Score]) -> float:
    return float(np.mean([draw.r2 for draw in draws])) if draws else np.nan


@sharing_cores()
def evaluate(
    scorer: Scorer, source: ActivationSource, progress: bool, *, scores_only: bool = False
) -> Evaluation:
    """Score the controls, the model and each untrained network, and each network given the rivals.

    With `scores_only` there can be no verdict, and every network's readout is kept instead.
    """
    dataset, memory_gb = scorer.dataset, source.memory_gb
    is_tested = bool(source.untrained) and dataset.protocol == "held_out" and not scores_only
    rows = dataset.rows
    has_token_means = not source.embedding and needs_embedding(rows) and rows.unit != "text"
    n_networks = 1 + sum(map(len, source.untrained.values()))
    share = source.reading_share(len(rows))
    with progress_bar(n_networks * len(rows), "Probing", progress) as bar:

        def scored(features: Features, wanted: Wanted, model: Scores | None = None) -> Scores:
            end = bar.n + len(rows)  # a row counts in part when read, and in full when scored
            features = features.counted(lambda n: bar.update(min(round(share * n), end - bar.n)))
            if is_tested:
                means = model is None and has_token_means
                scores = scorer.score_with_rivals(features, wanted, memory_gb, model, means)
            else:
                scores = scorer.score(features, wanted, memory_gb=memory_gb)
            bar.update(end - bar.n)
            return scores

        own, twins = Wanted.EVERYTHING, Wanted.LOSS
        if dataset.places is not None:
            own |= Wanted.READINGS
        if scores_only:
            own, twins = Wanted.NESTED | Wanted.REFIT, Wanted.REFIT
        model, error = _with_prediction_error(source, dataset, lambda found: scored(found, own))
        untrained, notes = for_each_untrained(source.untrained, lambda f: scored(f, twins, model))
    controls: Scores = {}
    if not scores_only:
        _merge(controls, scorer.controls)
        _merge(controls, scorer.score(source.embedding) if source.embedding else {})
    rivals = scorer.rivals if is_tested else []
    return Evaluation(dataset, source, model, untrained, controls, rivals, error, notes)


def _with_prediction_error(
    source: ActivationSource, dataset: Dataset, score: Callable[[Features], Scores]
) -> tuple[Scores, PredictionError | None]:
    """Score the model's features, and take its KL from the first of the passes that this makes."""
    if not source.has_predictions or dataset.process is None:
        return score(source.features), None
    parts: list[np.ndarray] = []

    def stream(sites: Sequence[str]) -> Batches:
        for part, found in source.features.batches(sites if parts else [*sites, KL]):
            if KL in found:
                parts.append(found.pop(KL))
            yield part, found

    scores = score(replace(source.features, stream=stream))
    return scores, PredictionError.of(np.concatenate(parts), dataset.process, dataset.rows)
