"""Everything that a comparison needs from some models, gathered over the same rows.

Dimensions: R rows, P sampled rows, V outputs, S states, d features.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from probekit.arrays import Floats, Ints, precision, to_numpy
from probekit.errors import ProbekitError
from probekit.linear.moments import MAX_WIDTH, Moments
from probekit.models.divergence import log_probabilities
from probekit.models.model import Model
from probekit.probing.questions import Question
from probekit.probing.scoring import NonFiniteActivations, Score, score
from probekit.probing.subjects import Subject, model_subject
from probekit.probing.targets import Target
from probekit.processes.process import Process
from probekit.processes.rows import Rows
from probekit.progress import progress_bar
from probekit.similarity.covariances import Representation
from probekit.similarity.paired_rows import weighted_sample
from probekit.similarity.predictions import Predictions

_SAMPLED_ROWS = 8192  # kept in memory, to be shuffled and to hold the belief readouts
_BATCH_VALUES = 2**22


@dataclass(frozen=True, eq=False)
class View:
    """One network on the rows. Views gathered together share their joint moments.

    Attributes:
        sites: Its activations.
        final: The site of its final embedding, or else its last site.
        unembedding: Centred over the outputs, where it is known. [V, d]
        beliefs: At each site, the belief probe and its held-out readouts of the sampled rows.
    """

    sites: Mapping[str, Representation]
    final: str
    unembedding: Floats | None
    predictions: Predictions
    beliefs: Mapping[str, Score]

    @property
    def best_site(self) -> str:
        return min(self.beliefs, key=lambda site: self.beliefs[site].by_group.sum())


@dataclass(frozen=True, eq=False)
class Survey:
    """Some models and their controls.

    Attributes:
        untrained: A twin of each, or None if the twins overflowed.
        shuffled: Each model's sites on the sampled rows, in a random order of its own.
        belief_weights: Of the rows that the belief readouts stand for. [P]
    """

    process: Process
    rows: Rows
    subjects: Sequence[Subject]
    trained: Sequence[View]
    untrained: Sequence[View] | None
    shuffled: Sequence[Mapping[str, Representation]]
    belief_weights: Floats
    belief_variance: float

    def belief_r2(self, view: View, site: str) -> float:
        return float(1 - view.beliefs[site].by_group.sum() / self.belief_variance)


def survey(
    models: Sequence[Model],
    sites: Sequence[Sequence[str]],
    process: Process,
    rows: Rows,
    seed: int,
    progress: bool,
) -> Survey:
    """The last of each model's sites is taken for its final embedding."""
    question = Question(rows, [Target.of("beliefs", rows.beliefs)], seed)
    scored = np.flatnonzero(question.scored)
    chosen, belief_weights = weighted_sample(rows.weight[scored], _SAMPLED_ROWS, seed)
    question.points = scored[chosen]
    sample, sample_weights = weighted_sample(rows.weight, _SAMPLED_ROWS, seed)
    rng = np.random.default_rng([seed, 8])

    with progress_bar(2 * len(models) + 2, "Comparing", progress) as bar:
        gathering = _Gathering(sites, process, question, sample, bar)
        subjects, trained, kept = gathering.run(models)
        twins = [model.untrained(int(rng.integers(2**31))) for model in models]
        try:
            untrained = gathering.run(twins)[1]
        except NonFiniteActivations:
            untrained = None
    joint = Moments.of(np.hstack([rng.permutation(x) for x in kept]), None, sample_weights)
    shuffled = [
        {
            name: Representation(joint, site.columns, site.epsilon)
            for name, site in view.sites.items()
        }
        for view in trained
    ]
    variance = float(question.spreads["beliefs"].by_group.sum())
    return Survey(process, rows, subjects, trained, untrained, shuffled, belief_weights, variance)


@dataclass(frozen=True, eq=False)
class _Gathering:
    sites: Sequence[Sequence[str]]
    process: Process
    question: Question
    sample: Ints
    bar: Any

    def run(self, models: Sequence[Model]) -> tuple[list[Subject], list[View], list[Floats]]:
        """Also returns each model's sites, side by side, on the sampled rows."""
        subjects = [self._subject(*pair) for pair in zip(models, self.sites, strict=True)]
        width = sum(sum(subject.widths.values()) for subject in subjects)
        if width > MAX_WIDTH:
            raise ProbekitError(
                f"The models' sites have {width:,} features in all, past the limit of "
                f"{MAX_WIDTH:,}. Compare fewer models, or name fewer sites with sites=."
            )
        joint, readers = Moments.empty(width), [_Reader(self.sample) for _ in models]
        cells = min(_BATCH_VALUES // width, *(model.batch_cells for model in models))
        for batch in self.question.rows.batches(cells):
            parts = [
                reader.take(batch.rows, *model.read(batch, names))
                for reader, model, names in zip(readers, models, self.sites, strict=True)
            ]
            joint.update(np.hstack(parts), None, self.question.rows.weight[batch.rows])
        self.bar.update()
        views, start = [], 0
        for model, subject, reader in zip(models, subjects, readers, strict=True):
            found = {}
            for name, size in subject.widths.items():
                columns = slice(start, start + size)
                found[name], start = Representation(joint, columns, reader.epsilon), columns.stop
            views.append(self._view(model, subject, reader, found))
            self.bar.update()
        return subjects, views, [np.vstack(reader.kept) for reader in readers]

    def _subject(self, model: Model, sites: Sequence[str]) -> Subject:
        rows, seed = self.question.rows, self.question.seed
        subject = model_subject(
            model, self.process, rows, sites=sites, concat=False, untrained=(), seed=seed
        )
        if subject.kl is None:
            raise ProbekitError(
                f"{model.name} has no logits, so its predictions cannot be compared. Pass its "
                "activations to the measures in probekit.similarity instead."
            )
        return subject

    def _view(
        self, model: Model, subject: Subject, reader: _Reader, sites: dict[str, Representation]
    ) -> View:
        final, head = list(sites)[-1], model.unembedding()
        weights = self.question.rows.weight
        predictions = Predictions(np.vstack(reader.log_probs), weights, reader.logit_epsilon)
        unembedding = None
        if head is not None and final == model.final_site:
            matrix = to_numpy(head[0]).astype(np.float64)
            unembedding = matrix - matrix.mean(axis=0) if predictions.confine_to(matrix) else None
        beliefs = score(subject.stream, subject.widths, [self.question])["beliefs"]
        return View(sites, final, unembedding, predictions, beliefs)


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
