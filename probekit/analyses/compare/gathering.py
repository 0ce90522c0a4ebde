"""Everything that a comparison needs from some models, gathered over the same rows.

Dimensions: R rows, P sampled rows, V outputs, d features.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from probekit.arrays import Floats, Ints, precision, to_numpy
from probekit.divergence import log_probabilities
from probekit.evidence.dataset import Dataset
from probekit.evidence.evaluation import Evaluation, Scorer, evaluate
from probekit.evidence.readouts.features import NonFiniteActivations
from probekit.evidence.readouts.score import Score, Wanted
from probekit.evidence.setup import Setup, activations_at
from probekit.evidence.sources import GIVEN
from probekit.evidence.untrained import untrained_families
from probekit.linear.moments import Moments
from probekit.models.model import Model
from probekit.progress import progress_bar
from probekit.seeds import Draws, generator
from probekit.similarity.covariances import Representation
from probekit.similarity.paired_rows import weighted_sample
from probekit.similarity.predictions import Predictions

_SAMPLED_ROWS = 8192  # kept in memory, to be shuffled and to hold the belief readouts
_BATCH_VALUES = 2**22

Network = tuple[Model, Mapping[str, Score]]  # with its probe at each site


@dataclass(frozen=True, eq=False)
class View:
    """One network on the rows. Views gathered together share their joint moments.

    Attributes:
        sites: Its activations.
        final: The site of its final embedding, or else its last site.
        unembedding: Centred over the outputs, where it is known. [V, d]
        beliefs: At each site, the probe and its held-out readouts of the sampled rows.
    """

    sites: Mapping[str, Representation]
    final: str
    unembedding: Floats | None
    predictions: Predictions
    beliefs: Mapping[str, Score]

    @property
    def best_site(self) -> str:
        return _best_site(self.beliefs)


@dataclass(frozen=True, eq=False)
class Gathered:
    """Some models and their controls.

    Attributes:
        evaluations: Each model's probe, beside its untrained networks'.
        untrained: For each draw, an untrained network of each model.
        shuffled: Each model's sites on the sampled rows, in a random order of its own.
        belief_weights: Of the rows that the belief readouts stand for. [P]
    """

    dataset: Dataset
    evaluations: Sequence[Evaluation]
    trained: Sequence[View]
    untrained: Sequence[Sequence[View]]
    shuffled: Sequence[Mapping[str, Representation]]
    belief_weights: Floats


def gather(setups: Sequence[Setup], draws: int, progress: bool) -> Gathered:
    """The last of each model's sites is taken for its final embedding."""
    dataset = setups[0].dataset
    rows, seed, (targets, *_) = dataset.rows, dataset.seed, dataset.target_sets
    scored = np.flatnonzero(targets.scored)
    chosen, belief_weights = weighted_sample(rows.weight[scored], _SAMPLED_ROWS, seed)
    targets.points = scored[chosen]
    sample, sample_weights = weighted_sample(rows.weight, _SAMPLED_ROWS, seed)
    scorer, name, evaluations, untrained = Scorer(dataset), dataset.targets[0].name, [], []
    with progress_bar(len(setups) + 1 + draws, "Comparing", progress) as bar:
        for setup in setups:
            evaluations.append(evaluate(scorer, setup.source, False, scores_only=True))
            bar.update()
        pairs = list(zip(setups, evaluations, strict=True))
        trained, kept = _views([(s.model, e.model[name]) for s, e in pairs], dataset, sample)
        bar.update()
        for draw in range(draws if all(e.untrained for e in evaluations) else 0):
            # One permutation would make the twins of like models alike, so each takes another.
            numbers = [(draw + index) % max(draws, len(pairs)) for index in range(len(pairs))]
            twins = [_twin(*pair, number) for pair, number in zip(pairs, numbers, strict=True)]
            with suppress(NonFiniteActivations):  # its logits may overflow where its sites did not
                untrained.append(_views(twins, dataset, sample)[0])
            bar.update()
    rng = generator(seed, Draws.SHUFFLED_PAIRS)
    joint = Moments.of(np.hstack([rng.permutation(x) for x in kept]), None, sample_weights)
    shuffled = [
        {site: Representation(joint, own.columns, own.epsilon) for site, own in view.sites.items()}
        for view in trained
    ]
    return Gathered(dataset, evaluations, trained, untrained, shuffled, belief_weights)


def _best_site(scores: Mapping[str, Score]) -> str:
    return max(scores, key=lambda site: scores[site].r2)


def _twin(setup: Setup, evaluation: Evaluation, number: int) -> Network:
    """A draw from the family that the probe shows for this model."""
    dataset, name = setup.dataset, setup.dataset.targets[0].name
    family = str(evaluation.best_family(name, _best_site(evaluation.model[name])))
    scored = evaluation.untrained[family]
    if family == GIVEN or number < len(scored):
        return setup.untrained[family][number % len(scored)](), scored[number % len(scored)][name]
    twin = untrained_families(setup.model, (), number + 1, dataset.seed)[family][number]()
    features = activations_at(twin, dataset.rows, setup.source.features)
    return twin, Scorer(dataset).score(features, Wanted.REFIT)[name]


def _views(
    networks: Sequence[Network], dataset: Dataset, sample: Ints
) -> tuple[list[View], list[Floats]]:
    """Also returns each network's sites, side by side, on the sampled rows."""
    rows, readers = dataset.rows, [_Reader(sample) for _ in networks]
    width = sum(score.probe.n_features_in_ for _, scores in networks for score in scores.values())
    joint = Moments.empty(width)
    for batch in rows.batches(min(_BATCH_VALUES // width, *(m.batch_cells for m, _ in networks))):
        parts = [
            reader.take(batch.rows, *model.read(batch, list(scores)))
            for reader, (model, scores) in zip(readers, networks, strict=True)
        ]
        joint.update(np.hstack(parts), None, rows.weight[batch.rows])
    views, start = [], 0
    for (model, scores), reader in zip(networks, readers, strict=True):
        sites = {}
        for site, score in scores.items():
            columns = slice(start, start + score.probe.n_features_in_)
            sites[site], start = Representation(joint, columns, reader.epsilon), columns.stop
        final, head = list(sites)[-1], model.unembedding()
        predictions = Predictions(np.vstack(reader.log_probs), rows.weight, reader.logit_epsilon)
        unembedding = None
        if head is not None and final == model.final_site:
            matrix = to_numpy(head[0]).astype(np.float64)
            unembedding = matrix - matrix.mean(axis=0) if predictions.confine_to(matrix) else None
        views.append(View(sites, final, unembedding, predictions, scores))
    return views, [np.vstack(reader.kept) for reader in readers]


class _Reader:
    """Keeps one model's log probabilities, and its activations on the sampled rows."""

    def __init__(self, sample: Ints) -> None:
        self.sample, self.epsilon, self.logit_epsilon = sample, 0.0, 0.0
        self.log_probs: list[Floats] = []
        self.kept: list[Floats] = []

    def take(self, rows: slice, logits: Any, activations: Mapping[str, Any]) -> Floats:
        for name, values in {"the logits": logits, **activations}.items():
            if not values.isfinite().all():
                raise NonFiniteActivations(
                    f"The values at {name} are not finite, so they cannot be compared. Check for "
                    "diverged weights, half-precision overflow, or a length that is too long."
                )
        self.epsilon = max(map(precision, activations.values()))
        self.logit_epsilon = precision(logits)
        self.log_probs.append(log_probabilities(logits))
        features = np.hstack([to_numpy(values) for values in activations.values()])
        here = slice(*np.searchsorted(self.sample, [rows.start, rows.stop]))
        self.kept.append(features[self.sample[here] - rows.start])
        return features
