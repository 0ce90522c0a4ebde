"""The readout of quantities: ridge regression, by whichever solver suits the features.

The usual solver reads the features twice. First it gathers their moments by fold. Then it scores
each row with the fit that never saw its fold, which gives the loss by group and by position.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from probekit.arrays import Floats, Ints, side_by_side
from probekit.data.folds import N_FOLDS
from probekit.evidence.readouts.features import (
    CONCAT,
    Features,
    NonFiniteActivations,
    has_few_rows,
)
from probekit.evidence.readouts.ridge_columns import (
    Block,
    ConditionalColumns,
    blocks_of,
    consecutive,
)
from probekit.evidence.readouts.score import Rivals, Score, Scores, Wanted
from probekit.evidence.readouts.target_set import TargetSet
from probekit.linear.conditional import Residuals, conditional_residuals
from probekit.linear.cross_validation import (
    CrossValidation,
    FoldMoments,
    Folds,
    cross_validate,
    members_by_fold,
)
from probekit.linear.estimators import RidgeProbe
from probekit.linear.kernel import FoldKernel
from probekit.linear.ridge import AffineMap
from probekit.linear.sparse_ridge import held_out_predictions

# Past this width a control's penalty is chosen on the held-out folds, which can only favour it.
_ALWAYS_NESTED = 256


class RidgeReadout:
    def __init__(self, sets: Sequence[TargetSet], rivals: Rivals, belief_ids: Ints | None) -> None:
        self.sets, self.belief_ids = sets, belief_ids
        self.conditional = [
            ConditionalColumns(targets, rivals)
            if any(rivals.features.get(target.name) for target in targets.targets)
            else None
            for targets in sets
        ]

    def score(self, features: Features, wanted: Wanted) -> Scores:
        problems = [
            _Problem(
                targets, blocks_of(targets, Wanted.EXTRAS in wanted, self.belief_ids), c, wanted
            )
            for targets, c in zip(self.sets, self.conditional, strict=True)
        ]
        scores: Scores = {t.name: {} for targets in self.sets for t in targets.targets}
        pending = list(features.sites)
        for site in features.sites if features.matrices is not None else ():
            if solver := self._in_memory_solver(features, site):
                x = features.whole(site)
                for problem in problems:
                    solver(problem, site, x, scores)
                pending.remove(site)
        # Sites side by side share one covariance, from which each site's own is cut.
        panels = [list(features.widths)] if CONCAT in pending else [[site] for site in pending]
        # A network is run once for all panels. Stored features are read one panel at a time.
        for together in [panels] if features.stream else [[panel] for panel in panels]:
            _by_moments(features, together, pending, problems, scores)
        return {name: {site: own[site] for site in features.sites} for name, own in scores.items()}

    def _in_memory_solver(self, features: Features, site: str) -> Any:
        first, width = self.sets[0], features.sites[site]
        x = features.matrices.get(site) if features.matrices else None
        if first.in_sample:
            return None
        if x is not None and sparse.issparse(x):
            # Rough costs in seconds, of the iterations and of the eigendecompositions.
            n_columns = sum(target.width for targets in self.sets for target in targets.targets)
            is_quicker = 1.5e-6 * x.nnz * n_columns < (width / 1024) ** 3
            return _by_iteration if width > 512 and (is_quicker or width > 4096) else None
        return _by_kernel if has_few_rows(len(first.rows), width) else None


@dataclass(frozen=True, eq=False)
class _Problem:
    """The columns that one set of targets asks of any site."""

    targets: TargetSet
    blocks: list[Block]
    conditional: ConditionalColumns | None
    wanted: Wanted

    @property
    def n_folds(self) -> int:
        return 0 if self.targets.in_sample else N_FOLDS

    def values(self, part: slice) -> Floats:
        rivals = [] if self.conditional is None else [self.conditional.values[part]]
        return np.hstack([block.values(part) for block in self.blocks] + rivals)


def _by_moments(
    features: Features,
    panels: list[list[str]],
    scored: Sequence[str],
    problems: Sequence[_Problem],
    scores: Scores,
) -> None:
    sites = [site for panel in panels for site in panel]
    places = [_places({site: features.widths[site] for site in panel}) for panel in panels]
    folds = {
        (number, problem): FoldMoments.empty(
            problem.n_folds, place[CONCAT].stop, problem.values(slice(1)).shape[1]
        )
        for number, place in enumerate(places)
        for problem in problems
    }
    for part, found in features.batches(sites):
        values = {problem: problem.values(part) for problem in problems}
        joined = [side_by_side([found[site] for site in panel]) for panel in panels]
        for (number, problem), moments in folds.items():
            weight, fold = problem.targets.weight[part], problem.targets.rows.fold[part]
            with np.errstate(invalid="ignore", over="ignore"):
                moments.update(joined[number], values[problem], weight, fold)
    fits = []
    for number, problem in list(folds):
        moments = folds.pop((number, problem))  # freed as soon as it is solved
        for site, columns in places[number].items():
            if site in scored:
                own = moments.select(columns)
                if not own.is_finite:
                    raise NonFiniteActivations.at(site)
                whole = own.merged()
                covariance = whole.xy / whole.weight
                fits.append(_Fit(problem, site, own, len(whole.xx), covariance, scores))
    for part, found in features.batches(sites):
        if CONCAT in scored:
            found[CONCAT] = side_by_side([found[site] for site in sites])
        for fit in fits:
            fit.record(part, found[fit.site])


def _places(widths: Mapping[str, int]) -> dict[str, slice]:
    places = dict(zip(widths, consecutive(list(widths.values())), strict=True))
    return places | {CONCAT: slice(0, sum(widths.values()))}


def _by_kernel(problem: _Problem, site: str, x: np.ndarray, scores: Scores) -> None:
    if not np.isfinite(x).all():
        raise NonFiniteActivations.at(site)
    targets, every_row = problem.targets, slice(0, len(x))
    values = problem.values(every_row)
    folds = FoldKernel(x, values, targets.weight, targets.rows.fold, N_FOLDS)
    real = values[:, : sum(target.width for target in targets.targets)]
    covariance = folds.centred.T @ (targets.weight[:, None] * real) / targets.weight.sum()
    _Fit(problem, site, folds, x.shape[1], covariance, scores).record(every_row, folds.kernel)


def _by_iteration(problem: _Problem, site: str, x: Any, scores: Scores) -> None:
    """Only a control is ever sparse, so there is nothing to give but its predictions."""
    targets = problem.targets
    for target in targets.targets:
        found = held_out_predictions(x, target.values, targets.weight, targets.rows.fold, N_FOLDS)
        score = targets.empty_score(target, Wanted.PREDICTIONS in problem.wanted)
        targets.record(score, target, slice(0, len(found)), found)
        scores[target.name][site] = score


class _Fit:
    """One site's fits for one set of targets. It fills in their scores as the rows go by."""

    def __init__(
        self,
        problem: _Problem,
        site: str,
        folds: Folds,
        width: int,
        covariance: Floats,
        scores: Scores,
    ) -> None:
        self.problem, self.site = problem, site
        targets, wanted = problem.targets, problem.wanted
        columns = [block.columns for block in problem.blocks]
        nested = Wanted.NESTED in wanted or width <= _ALWAYS_NESTED
        found = (
            _in_sample(folds)
            if targets.in_sample
            else cross_validate(folds, columns, nested=nested)
        )
        last = folds.path() if Wanted.REFIT in wanted else None

        self.shown: list[tuple[Block, Score]] = []  # each target, and its first shuffled copy
        self.scores: dict[str, Score] = {}
        for block in problem.blocks[: len(targets.targets)]:
            score = targets.empty_score(block.target, Wanted.PREDICTIONS in wanted)
            score.covariance = covariance[:, block.columns]
            if last is not None:
                fitted = last.fit(found.penalty[block.columns], block.columns)
                score.fitted = (
                    folds.on_features(fitted) if isinstance(folds, FoldKernel) else fitted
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
            score.by_dimensions = sum(  # type: ignore[assignment]
                path.errors_by_dimensions(on, fitted.penalty[real.columns.start], real.columns)
                for path, on, fitted in zip(found.paths, folds.held_out, found.maps, strict=True)
            )

    def _joined(self, fold: int, fitted: AffineMap) -> AffineMap:
        """All that is asked of a fold's rows, as one map."""
        parts: list[Any] = [fitted.select(block.columns) for block, _ in self.shown]
        parts += self.residuals[fold : fold + 1]
        coef = np.hstack([part.coef for part in parts])
        return replace(fitted, coef=coef, intercept=np.hstack([part.intercept for part in parts]))

    def record(self, part: slice, x: Any) -> None:
        targets, conditional = self.problem.targets, self.problem.conditional
        places = consecutive([block.target.width for block, _ in self.shown])
        rest = slice(places[-1].stop, None)
        predicted = np.empty((x.shape[0], len(self.maps[0].intercept)))
        for fold, members in members_by_fold(np.maximum(targets.rows.fold[part], 0)):
            found = self.maps[fold].predict(x[members])
            if conditional is not None:  # these columns become errors
                found[:, rest] -= conditional.values[part][members] @ self.residuals[fold].mix
            predicted[members] = found
        for (block, score), columns in zip(self.shown, places, strict=True):
            if block.role == "real":
                targets.record(score, block.target, part, predicted[:, columns])
            else:
                targets.keep_points(score, part, predicted[:, columns])
        if conditional is not None:
            squares = targets.sum_by_group(part, predicted[:, rest] ** 2)
            places = consecutive([len(fit.target) for fit in conditional.fits.values()])
            for (name, rival), columns in zip(conditional.fits, places, strict=True):
                self.scores[name].given[rival] += squares[:, columns].sum(axis=1)


def _in_sample(folds: Folds) -> CrossValidation:
    """Least squares on every row, scored on the same rows."""
    path = folds.path()
    errors = path.errors(_tested(folds)[0], [0.0])[0]
    return CrossValidation([path], [path.fit(0.0)], errors, np.zeros(len(errors)))


def _tested(folds: Any) -> Sequence[Any]:
    return folds.held_out or folds.parts


def _sum_of_squares(parts: Sequence[Any]) -> Floats:
    """Of each column over some parts together, about their common mean."""
    mean = np.average([part.mean_y for part in parts], 0, [part.weight for part in parts])
    return np.sum([part.yy + part.weight * (part.mean_y - mean) ** 2 for part in parts], axis=0)
