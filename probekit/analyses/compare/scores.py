"""Runs models and their untrained twins over the same rows, and scores every two of them.

Dimensions: R rows, P sampled rows, V outputs, d features.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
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
from probekit.evidence.untrained import for_each_untrained, untrained_families
from probekit.linear.moments import Moments
from probekit.models.model import Model
from probekit.progress import progress_bar
from probekit.seeds import Draws, generator
from probekit.similarity.covariances import Pair, Representation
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
        """The site whose probe has the highest R²."""
        return max(self.beliefs, key=lambda site: self.beliefs[site].r2)


@dataclass(frozen=True, eq=False)
class Gathered:
    """Some models and their controls.

    Attributes:
        evaluations: Each model's probe, and its KL from the ideal observer.
        untrained: For each family that could be run, and each draw, a twin of each model.
        shuffled: Each model's sites on the sampled rows, in a random order of its own.
        belief_weights: The weights of the rows that the belief readouts stand for. [P]
        notes: Why any family of untrained networks could not be run.
    """

    dataset: Dataset
    evaluations: Sequence[Evaluation]
    trained: Sequence[View]
    untrained: Mapping[str, Sequence[Sequence[View]]]
    shuffled: Sequence[Mapping[str, Representation]]
    belief_weights: Floats
    notes: Sequence[str]


def gather(setups: Sequence[Setup], draws: int, progress: bool) -> Gathered:
    """Read every model and twin. The last of a model's sites is taken for its final embedding."""
    dataset = setups[0].dataset
    rows, seed, (targets, *_) = dataset.rows, dataset.seed, dataset.target_sets
    scored = np.flatnonzero(targets.scored)
    chosen, belief_weights = weighted_sample(rows.weight[scored], _SAMPLED_ROWS, seed)
    targets.points = scored[chosen]
    sample, sample_weights = weighted_sample(rows.weight, _SAMPLED_ROWS, seed)
    scorer, name, families = Scorer(dataset), dataset.targets[0].name, _twins(setups, draws)
    with progress_bar(1 + sum(map(len, families.values())), "Comparing", progress) as bar:
        sources = (replace(setup.source, untrained={}) for setup in setups)
        evaluations = [evaluate(scorer, source, False, scores_only=True) for source in sources]
        networks = [(s.model, e.model[name]) for s, e in zip(setups, evaluations, strict=True)]
        trained, kept = _views(networks, dataset, sample)
        bar.update()

        def read(twins: Sequence[Model]) -> list[View]:
            networks = []
            for twin, setup in zip(twins, setups, strict=True):
                features = activations_at(twin, rows, setup.source.features)
                networks.append((twin, scorer.score(features, Wanted.REFIT)[name]))
            bar.update()
            return _views(networks, dataset, sample)[0]

        untrained, notes = for_each_untrained(families, read)
    rng = generator(seed, Draws.SHUFFLED_PAIRS)
    joint = Moments.of(np.hstack([rng.permutation(x) for x in kept]), None, sample_weights)
    shuffled = [
        {site: Representation(joint, own.columns, own.epsilon) for site, own in view.sites.items()}
        for view in trained
    ]
    return Gathered(dataset, evaluations, trained, untrained, shuffled, belief_weights, notes)


def _twins(setups: Sequence[Setup], draws: int) -> dict[str, list[Callable[[], list[Model]]]]:
    """Return, for each family and each draw, a function that makes a twin of every model.

    A model that lacks a family takes part with its permuted twins.
    """
    # One seed would make the twins of like models alike, so each model takes another.
    count, seed = max(draws, len(setups)), setups[0].dataset.seed
    own = [s.untrained | untrained_families(s.model, (), count, seed) for s in setups]

    def make(family: str, draw: int) -> list[Model]:
        makers = (families.get(family, families["permuted"]) for families in own)
        return [twins[(draw + index) % len(twins)]() for index, twins in enumerate(makers)]

    sizes = {family: draws for families in own for family in families}
    if GIVEN in sizes:
        sizes[GIVEN] = max(len(families.get(GIVEN, ())) for families in own)
    return {family: [partial(make, family, i) for i in range(n)] for family, n in sizes.items()}


def _views(
    networks: Sequence[Network], dataset: Dataset, sample: Ints
) -> tuple[list[View], list[Floats]]:
    """Return each network's view, and its sites side by side on the sampled rows."""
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


@dataclass(frozen=True, eq=False)
class Levels:
    """One pair of representations, beside the same pair shuffled and between untrained twins.

    Attributes:
        untrained: For each family, the pair in each draw.
        n_rows: How many rows the representations are of.
    """

    trained: Pair
    shuffled: Pair
    untrained: Sequence[Sequence[Pair]]
    n_rows: int

    def scores(self, measures: Sequence[str], prefix: str = "") -> dict[str, float]:
        """Return a line of a table. Its untrained level is that of the most alike family."""
        line = {}
        for measure in measures:
            means = [np.mean(draws) for draws in self.untrained_scores(measure)]
            most_alike = max if measure in ("cka", "cca") else min  # the others are distances
            line[f"{prefix}{measure}"] = self._score(self.trained, measure)
            line[f"shuffled_{prefix}{measure}"] = self._score(self.shuffled, measure)
            line[f"untrained_{prefix}{measure}"] = float(most_alike(means, default=np.nan))
        return line

    def untrained_scores(self, measure: str) -> list[list[float]]:
        """Return the score of each draw, for each family whose draws all have one."""
        families = ([self._score(pair, measure) for pair in draws] for draws in self.untrained)
        return [scores for scores in families if not np.isnan(scores).any()]

    def _score(self, pair: Pair, measure: str) -> float:
        if not pair.is_defined or (measure == "cca" and not pair.has_enough_rows(self.n_rows)):
            return np.nan
        return getattr(pair, measure)()


class Both:
    """Two of the gathered models. Each method gives the levels of one thing that they both have."""

    def __init__(self, found: Gathered, a: int, b: int) -> None:
        self.found, self.n_rows = found, len(found.dataset.rows)
        self.trained = found.trained[a], found.trained[b]
        self.shuffled = found.shuffled[a], found.shuffled[b]
        self.untrained = [[(v[a], v[b]) for v in draws] for draws in found.untrained.values()]

    def whole(self, site_a: str, site_b: str) -> Levels:
        """The activations at a site of each."""
        shuffled = Pair(self.shuffled[0][site_a], self.shuffled[1][site_b])
        return self._levels(lambda a, b: Pair(a.sites[site_a], b.sites[site_b]), shuffled)

    def identified(self) -> Levels:
        """The directions that the outputs fix, as centred logits, which no basis can alter."""
        weights = self.found.dataset.rows.weight
        return self._of_rows(lambda a, b: (a.predictions.centred, b.predictions.centred), weights)

    def beliefs(self, site_a: str, site_b: str) -> Levels:
        """The held-out readouts of the target from a site of each."""
        weights = self.found.belief_weights
        return self._of_rows(
            lambda a, b: (a.beliefs[site_a].points, b.beliefs[site_b].points), weights
        )

    def elsewhere(self) -> Levels:
        """The final embeddings, less all that the unembedding and the belief probe read."""

        def rest(a: View, b: View, pair: Pair | None = None) -> Pair:
            pair = pair or Pair(a.sites[a.final], b.sites[b.final])
            return pair.without(_remover(a), _remover(b)) if pair.is_defined else pair

        finals = (view.final for view in self.trained)
        return self._levels(rest, rest(*self.trained, self.whole(*finals).shuffled))

    def _levels(self, pair: Callable[[View, View], Pair], shuffled: Pair) -> Levels:
        untrained = [[pair(*twins) for twins in draws] for draws in self.untrained]
        return Levels(pair(*self.trained), shuffled, untrained, self.n_rows)

    def _of_rows(
        self, rows: Callable[[View, View], tuple[Floats, Floats]], weights: Floats
    ) -> Levels:
        x, y = rows(*self.trained)
        shuffled = Pair.of(
            x, np.random.default_rng(self.found.dataset.seed).permutation(y), weights
        )
        return self._levels(lambda a, b: Pair.of(*rows(a, b), weights), shuffled)


def _remover(view: View) -> tuple[Floats, int]:
    head = [] if view.unembedding is None else [view.unembedding.T]
    return view.sites[view.final].remover([view.beliefs[view.final].probe.coef_.T, *head])
