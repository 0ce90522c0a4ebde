"""Fits and scores readouts in two passes over a stream of features, holding one batch at a time.

The first pass gathers moments by fold. The second scores each row with the readout that never
saw its fold, which gives the errors by group and by position.

Dimensions: G groups, L positions, d features, k coordinates of one target, P plotted rows.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from probekit.arrays import Floats, side_by_side
from probekit.data.folds import N_FOLDS
from probekit.errors import ProbekitError
from probekit.linear.moments import Moments
from probekit.linear.ridge import Readout, RidgePath, nested_readouts, truncated_errors
from probekit.probing.controls import Stream
from probekit.probing.questions import Block, Question

CONCAT = "concat"


class NonFiniteActivations(ProbekitError):
    pass


@dataclass(eq=False)
class Score:
    """How well one site reads one target. Errors are weighted sums of squares."""

    readout: Readout  # fitted on every row
    mean_variance: float  # of the features; the unit of the readout's penalty
    covariance: Floats  # [d, k], of the features with the target
    by_group: Floats  # [G]
    by_position: Floats  # [L]
    scatter: Floats  # [k, k], of the errors
    points: Floats  # [P, k]: held-out readouts of the plotted rows
    # For the model itself, not for its controls:
    decoy_r2: dict[str, float] = field(default_factory=dict)
    shuffled_points: Floats | None = None
    by_dimensions: Floats | None = None  # [d], using the 1, 2, ... leading principal components


Scores = dict[str, dict[str, Score]]  # by target, then by site


def score(
    stream: Stream,
    widths: Mapping[str, int],
    questions: Sequence[Question],
    *,
    concat: bool = False,
    thorough: bool = False,
) -> Scores:
    """Score every site in `widths` on every target. `thorough` adds the decoys and dimensions."""
    panels = [dict(widths)] if concat else [{site: width} for site, width in widths.items()]
    fits = {
        tuple(panel): [_Fit(question, panel, concat, thorough) for question in questions]
        for panel in panels
    }
    for step in (_Fit.gather, _Fit.judge):
        for part, found in stream():
            for sites, alike in fits.items():
                features = side_by_side([found[site] for site in sites])
                for fit in alike:
                    step(fit, part, features)
        for alike in fits.values() if step is _Fit.gather else ():
            for fit in alike:
                fit.solve()
    scores: Scores = {}
    for alike in fits.values():
        for fit in alike:
            for (target, site), found_score in fit.scores.items():
                scores.setdefault(target, {})[site] = found_score
    return scores


class _Fit:
    """One covariance, of sites side by side, from which each site's own is cut."""

    def __init__(
        self, question: Question, widths: dict[str, int], concat: bool, thorough: bool
    ) -> None:
        self.question, self.thorough = question, thorough
        self.blocks = question.blocks(with_decoys=thorough)
        edges = np.cumsum([0, *widths.values()])
        self.sites = {site: slice(edges[i], edges[i + 1]) for i, site in enumerate(widths)}
        self.sites |= {CONCAT: slice(0, edges[-1])} if concat else {}
        shape = int(edges[-1]), self.blocks[-1].columns.stop
        # The last holds the rows that only train, whose fold is -1.
        self.folds = [
            Moments.empty(*shape) for _ in range(1 if question.in_sample else N_FOLDS + 1)
        ]
        self.scores: dict[tuple[str, str], Score] = {}
        # The second pass predicts each real target and one shuffled draw, at all sites at once.
        self.judged: list[tuple[str, Block, slice]] = []
        self.judges: list[Readout] = []

    def gather(self, part: slice, features: Any) -> None:
        targets = np.hstack([block.values(part) for block in self.blocks])
        fold, weight = self.question.rows.fold[part], self.question.weight[part]
        for index in np.unique(fold):
            members = _members(fold == index)
            batch = Moments.of(features[members], targets[members], weight[members])
            self._check_finite(batch)
            self.folds[index].add(batch)

    def solve(self) -> None:
        first_of_role = {(block.target, block.role): block for block in reversed(self.blocks)}
        shown = [b for b in self.blocks if first_of_role[b.target, b.role] is b]
        shown = [block for block in shown if block.role != "identity"]
        width = sum(block.columns.stop - block.columns.start for block in shown) * len(self.sites)
        n_judges = max(len(self.folds) - 1, 1)
        coef = np.zeros((n_judges, len(self.folds[0].xx), width))
        intercept, start = np.zeros((n_judges, width)), 0
        for site, features in self.sites.items():
            held_out = self._solve_site(site, [fold.select(features) for fold in self.folds])
            for block in shown:
                columns = slice(start, start + block.columns.stop - block.columns.start)
                for fold, readout in enumerate(held_out):
                    coef[fold, features, columns] = readout.coef[:, block.columns]
                    intercept[fold, columns] = readout.intercept[block.columns]
                self.judged.append((site, block, columns))
                start = columns.stop
        self.judges = [
            Readout(*pair, np.zeros(width)) for pair in zip(coef, intercept, strict=True)
        ]
        self.folds = []

    def _solve_site(self, site: str, folds: list[Moments]) -> list[Readout]:
        question, whole = self.question, Moments.merged(folds)
        if question.in_sample:
            final = RidgePath(whole).readout(0.0)
            held_out, tested = [final], [whole]
        else:
            tested = folds[:-1]
            held_out, final = nested_readouts(tested, folds[-1], [b.columns for b in self.blocks])
        errors = np.sum(list(map(Readout.squared_error, held_out, tested)), axis=0)
        spread = Moments.merged(tested).yy
        for block in self.blocks:
            if block.role == "real":
                k, shape = block.columns.stop - block.columns.start, len(question.points)
                found = self.scores[block.target, site] = Score(
                    readout=final.select(block.columns),
                    mean_variance=float(np.trace(whole.covariance) / len(whole.xx)),
                    covariance=whole.xy[:, block.columns] / whole.weight,
                    by_group=np.zeros(question.n_groups),
                    by_position=np.zeros(len(question.spreads[block.target].by_position)),
                    scatter=np.zeros((k, k)),
                    points=np.zeros((shape, k)),
                    shuffled_points=np.zeros((shape, k)) if self.thorough else None,
                )
                if self.thorough and not question.in_sample:
                    parts = [fold.select(y=block.columns) for fold in folds]
                    penalties = [readout.penalty[block.columns.start] for readout in held_out]
                    found.by_dimensions = truncated_errors(parts[:-1], parts[-1], penalties)
            else:
                r2 = 1 - errors[block.columns].sum() / spread[block.columns].sum()
                draws = sum((b.target, b.role) == (block.target, block.role) for b in self.blocks)
                means = self.scores[block.target, site].decoy_r2
                means[block.role] = means.get(block.role, 0.0) + float(r2) / draws
        return held_out

    def judge(self, part: slice, features: Any) -> None:
        question = self.question
        fold = np.maximum(question.rows.fold[part], 0)
        predicted = np.empty((len(fold), len(self.judges[0].intercept)))
        for index in np.unique(fold):
            members = _members(fold == index)
            predicted[members] = self.judges[index].predict(features[members])
        weight = question.weight[part] * question.scored[part]
        group, position = question.group[part], question.rows.position[part]
        plotted = slice(*np.searchsorted(question.points, [part.start, part.stop]))
        local = question.points[plotted] - part.start
        for site, block, columns in self.judged:
            found = self.scores[block.target, site]
            if block.role == "shuffled":
                assert found.shuffled_points is not None
                found.shuffled_points[plotted] = predicted[local, columns]
                continue
            found.points[plotted] = predicted[local, columns]
            error = predicted[:, columns] - block.values(part)
            squares = weight * np.einsum("nk,nk->n", error, error)
            found.by_group += np.bincount(group, squares, len(found.by_group))
            found.by_position += np.bincount(position, squares, len(found.by_position))
            found.scatter += (error.T * weight) @ error

    def _check_finite(self, batch: Moments) -> None:
        finite = np.isfinite(np.diag(batch.xx))
        for site, features in self.sites.items():
            if not finite[features].all():
                raise NonFiniteActivations(
                    f"The activations at {site} are not finite, so they cannot be scored. Check "
                    "for diverged weights, half-precision overflow, or a length that is too long."
                )


def _members(mask: np.ndarray) -> Any:
    """A slice where the rows are contiguous, as they mostly are, so that nothing is copied."""
    index = np.flatnonzero(mask)
    return slice(index[0], index[-1] + 1) if index[-1] - index[0] + 1 == len(index) else index
