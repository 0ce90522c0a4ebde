"""The ridge fits of one site, and their scores.

One fit predicts many columns. First come the targets. Then, for the model alone, come their decoys:
shuffled copies, and random vectors that only name the belief.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from probekit.arrays import Floats, Ints
from probekit.data.folds import N_FOLDS
from probekit.evidence.readouts.score import Score, Scores, Wanted
from probekit.evidence.readouts.target_set import N_SHUFFLES, TargetSet
from probekit.evidence.targets import Target
from probekit.linear.cross_validation import CrossValidation, Folds, cross_validate
from probekit.linear.estimators import RidgeProbe
from probekit.linear.kernel import FoldKernel
from probekit.linear.ridge import AffineMap
from probekit.seeds import Draws, generator
from probekit.threads import parallel_map

# Past this width a control's penalty is chosen on the held-out folds, which can only favour it.
NARROW = 128


@dataclass(frozen=True, eq=False)
class Columns:
    """Columns that share a penalty and a score. Row r of them is `table[index[r]]`."""

    target: Target
    role: str  # "real", "shuffled" or "identity"
    columns: slice
    table: Floats
    index: Ints | None

    def values(self, part: slice | Ints) -> Floats:
        return self.table[part] if self.index is None else self.table.take(self.index[part], 0)


class RidgeProblem:
    """The columns that one set of targets asks of any site."""

    def __init__(self, targets: TargetSet, wanted: Wanted, belief_ids: Ints | None) -> None:
        self.targets, self.wanted = targets, wanted
        self.n_folds = 0 if targets.in_sample else N_FOLDS
        self.blocks: list[Columns] = []
        for target in targets.targets:
            self._add(target, "real", target.values, None)
        for target in targets.targets if Wanted.EXTRAS in wanted else ():
            for order in targets.shuffles:
                self._add(target, "shuffled", target.values, order)
            if belief_ids is not None and target.name == "beliefs":
                shape = N_SHUFFLES, belief_ids.max() + 1, target.width
                for vectors in generator(targets.seed, Draws.IDENTITY_VECTORS).normal(size=shape):
                    self._add(target, "identity", vectors, belief_ids)

    def _add(self, target: Target, role: str, table: Floats, index: Ints | None) -> None:
        start = self.blocks[-1].columns.stop if self.blocks else 0
        self.blocks.append(Columns(target, role, slice(start, start + target.width), table, index))

    def values(self, part: slice | Ints) -> Floats:
        return np.hstack([block.values(part) for block in self.blocks])


def consecutive(widths: Sequence[int]) -> list[slice]:
    """Return the slices that runs of these widths take up, side by side."""
    edges = np.cumsum([0, *widths]).tolist()
    return [slice(start, stop) for start, stop in pairwise(edges)]


class SiteFit:
    """One site's fits for one set of targets. It fills in their scores as the rows go by."""

    def __init__(
        self,
        problem: RidgeProblem,
        site: str,
        folds: Folds,
        width: int,
        scores: Scores,
    ) -> None:
        self.problem, self.site = problem, site
        targets, wanted = problem.targets, problem.wanted
        columns = [block.columns for block in problem.blocks]
        nested = Wanted.NESTED in wanted or width <= NARROW
        found = (
            _in_sample(folds)
            if targets.in_sample
            else cross_validate(folds, columns, nested=nested, refit=Wanted.REFIT in wanted)
        )

        self.shown: list[tuple[Columns, Score]] = []  # each target, and its first shuffled copy
        for block in problem.blocks[: len(targets.targets)]:
            score = targets.empty_score(block.target, wanted)
            score.covariance = folds.covariance_with(block.columns)
            if (last := found.last) is not None:
                fits = [last.fit(found.penalty[block.columns], block.columns)]
                fits += [fitted.select(block.columns) for fitted in found.maps]
                score.fitted, *score.by_fold = (
                    map(folds.on_features, fits) if isinstance(folds, FoldKernel) else fits
                )
                score.probe = RidgeProbe._fitted(score.fitted, last.mean_variance)
            self.shown.append((block, score))
            scores[block.target.name][site] = score
            if Wanted.EXTRAS in wanted:
                self._add_extras(score, block, folds, found)

        self.maps = [self._shown_part(fitted) for fitted in found.maps]

    def _add_extras(
        self, score: Score, real: Columns, folds: Folds, found: CrossValidation
    ) -> None:
        targets = self.problem.targets

        def decoys(role: str) -> list[Columns]:
            return [b for b in self.problem.blocks if b.target is real.target and b.role == role]

        def mean_r2(blocks: list[Columns]) -> float:
            shares = [found.errors[b.columns].sum() / spread[b.columns].sum() for b in blocks]
            return float(1 - np.mean(shares)) if shares else np.nan

        spread = _sum_of_squares(_tested(folds))
        score.identity_r2 = mean_r2(decoys("identity"))
        score.shuffled = Score(mean_r2(decoys("shuffled")), points=np.zeros_like(score.points))
        self.shown.append((decoys("shuffled")[0], score.shuffled))
        if not targets.in_sample:

            def by_dimensions(fold: int) -> Floats:
                penalty = found.maps[fold].penalty[real.columns.start]
                return found.paths[fold].errors_by_dimensions(
                    folds.held_out[fold], penalty, real.columns
                )

            score.by_dimensions = np.sum(list(parallel_map(by_dimensions, range(N_FOLDS))), axis=0)

    def _shown_part(self, fitted: AffineMap) -> AffineMap:
        """Return the map to the columns whose readouts are recorded row by row."""
        parts = [fitted.select(block.columns) for block, _ in self.shown]
        coef = np.hstack([part.coef for part in parts])
        return replace(fitted, coef=coef, intercept=np.hstack([part.intercept for part in parts]))

    def predict(self, fold: int, x: Any) -> Floats:
        """Return the readouts of some rows of one fold."""
        return x @ self.maps[fold].coef + self.maps[fold].intercept

    def record(self, rows: Ints, readouts: Floats) -> None:
        targets = self.problem.targets
        places = consecutive([block.target.width for block, _ in self.shown])
        for (block, score), columns in zip(self.shown, places, strict=True):
            if block.role == "real":
                targets.record(score, block.target, rows, readouts[:, columns])
            else:
                targets.keep_points(score, rows, readouts[:, columns])


def _in_sample(folds: Folds) -> CrossValidation:
    """Fit least squares on every row, and score it on the same rows."""
    path = folds.path()
    errors = path.errors(_tested(folds)[0], [0.0])[0]
    return CrossValidation([path], [path.fit(0.0)], errors, np.zeros(len(errors)), path)


def _tested(folds: Any) -> Sequence[Any]:
    return folds.held_out or folds.parts


def _sum_of_squares(parts: Sequence[Any]) -> Floats:
    """Return each column's sum of squares over some parts, about their common mean."""
    mean = np.average([part.mean_y for part in parts], 0, [part.weight for part in parts])
    return np.sum([part.yy + part.weight * (part.mean_y - mean) ** 2 for part in parts], axis=0)
