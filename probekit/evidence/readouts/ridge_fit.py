"""The ridge fits of one site, and their scores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from probekit.arrays import Floats, Ints
from probekit.data.folds import N_FOLDS
from probekit.evidence.readouts.ridge_columns import (
    Block,
    ConditionalColumns,
    consecutive,
)
from probekit.evidence.readouts.score import Score, Scores, Wanted
from probekit.evidence.readouts.target_set import TargetSet
from probekit.linear.conditional import Residuals, conditional_residuals
from probekit.linear.cross_validation import (
    CrossValidation,
    Folds,
    cross_validate,
)
from probekit.linear.estimators import RidgeProbe
from probekit.linear.kernel import FoldKernel
from probekit.linear.ridge import AffineMap
from probekit.threads import parallel_map

# Past this width a control's penalty is chosen on the held-out folds, which can only favour it.
NARROW = 128


@dataclass(frozen=True, eq=False)
class RidgeProblem:
    """The columns that one set of targets asks of any site."""

    targets: TargetSet
    blocks: list[Block]
    conditional: ConditionalColumns | None
    wanted: Wanted

    @property
    def n_folds(self) -> int:
        return 0 if self.targets.in_sample else N_FOLDS

    def values(self, part: slice | Ints) -> Floats:
        rivals = [] if self.conditional is None else [self.conditional.values[part]]
        return np.hstack([block.values(part) for block in self.blocks] + rivals)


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

        self.shown: list[tuple[Block, Score]] = []  # each target, and its first shuffled copy
        self.scores: dict[str, Score] = {}
        for block in problem.blocks[: len(targets.targets)]:
            score = targets.empty_score(block.target, Wanted.PREDICTIONS in wanted)
            score.covariance = folds.covariance_with(block.columns)
            if (last := found.last) is not None:
                fits = [last.fit(found.penalty[block.columns], block.columns)]
                fits += [fitted.select(block.columns) for fitted in found.maps]
                score.fitted, *score.by_fold = (
                    map(folds.on_features, fits) if isinstance(folds, FoldKernel) else fits
                )
                score.probe = RidgeProbe._fitted(score.fitted, last.mean_variance)
            self.shown.append((block, score))
            self.scores[block.target.name] = scores[block.target.name][site] = score
            if Wanted.EXTRAS in wanted:
                self._add_extras(score, block, folds, found)

        self.residuals: list[Residuals] = []
        if (conditional := problem.conditional) is not None:
            self.residuals = conditional_residuals(
                found.paths, folds.held_out, slice(columns[-1].stop, None), conditional.moments,
                conditional.n_common, list(conditional.fits.values()),
            )  # fmt: skip
            for name, rival in conditional.fits:
                self.scores[name].given[rival] = np.zeros(targets.n_groups)
        self.maps = [self._joined(index, fitted) for index, fitted in enumerate(found.maps)]

    def _add_extras(self, score: Score, real: Block, folds: Folds, found: CrossValidation) -> None:
        targets = self.problem.targets

        def decoys(role: str) -> list[Block]:
            return [b for b in self.problem.blocks if b.target is real.target and b.role == role]

        def mean_r2(blocks: list[Block]) -> float:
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

    def _joined(self, fold: int, fitted: AffineMap) -> AffineMap:
        """All that is asked of a fold's rows, as one map."""
        parts: list[Any] = [fitted.select(block.columns) for block, _ in self.shown]
        parts += self.residuals[fold : fold + 1]
        coef = np.hstack([part.coef for part in parts])
        return replace(fitted, coef=coef, intercept=np.hstack([part.intercept for part in parts]))

    def predict(self, fold: int, rows: Ints, x: Any) -> tuple[Floats, Floats]:
        """For some rows of one fold: the readouts, and the conditional fits' losses by group."""
        fitted, conditional = self.maps[fold], self.problem.conditional
        found = x @ fitted.coef + fitted.intercept
        readouts, errors = np.hsplit(found, [sum(block.target.width for block, _ in self.shown)])
        if conditional is not None:
            errors = errors - conditional.values[rows] @ self.residuals[fold].mix
            errors = self.problem.targets.sum_by_group(rows, np.square(errors, out=errors))
        return readouts, errors

    def record(self, rows: Ints, readouts: Floats, losses: Floats) -> None:
        targets, conditional = self.problem.targets, self.problem.conditional
        places = consecutive([block.target.width for block, _ in self.shown])
        for (block, score), columns in zip(self.shown, places, strict=True):
            if block.role == "real":
                targets.record(score, block.target, rows, readouts[:, columns])
            else:
                targets.keep_points(score, rows, readouts[:, columns])
        if conditional is not None:
            places = consecutive([len(fit.target) for fit in conditional.fits.values()])
            for (name, rival), columns in zip(conditional.fits, places, strict=True):
                self.scores[name].given[rival] += losses[:, columns].sum(axis=1)


def _in_sample(folds: Folds) -> CrossValidation:
    """Least squares on every row, scored on the same rows."""
    path = folds.path()
    errors = path.errors(_tested(folds)[0], [0.0])[0]
    return CrossValidation([path], [path.fit(0.0)], errors, np.zeros(len(errors)), path)


def _tested(folds: Any) -> Sequence[Any]:
    return folds.held_out or folds.parts


def _sum_of_squares(parts: Sequence[Any]) -> Floats:
    """Of each column over some parts together, about their common mean."""
    mean = np.average([part.mean_y for part in parts], 0, [part.weight for part in parts])
    return np.sum([part.yy + part.weight * (part.mean_y - mean) ** 2 for part in parts], axis=0)
