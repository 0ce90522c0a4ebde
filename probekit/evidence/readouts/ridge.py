"""The readout of quantities: ridge regression, by whichever solver suits the features.

The usual solver reads the features twice. First it gathers their moments by fold. Then it scores
each row with the fit that never saw its fold, which gives the loss by group and by position.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from probekit.arrays import Ints, side_by_side
from probekit.data.folds import N_FOLDS
from probekit.evidence.readouts.features import (
    CONCAT,
    Features,
    NonFiniteActivations,
    has_few_rows,
)
from probekit.evidence.readouts.ridge_fit import NARROW, RidgeProblem, SiteFit, consecutive
from probekit.evidence.readouts.score import Scores, Wanted
from probekit.evidence.readouts.target_set import TargetSet
from probekit.linear.cross_validation import FoldMoments
from probekit.linear.kernel import FoldKernel
from probekit.linear.moments import Moments
from probekit.linear.sparse_ridge import held_out_predictions
from probekit.threads import parallel_map


def score_quantities(
    sets: Sequence[TargetSet], features: Features, wanted: Wanted, belief_ids: Ints | None
) -> Scores:
    """Return the score of every target at every site.

    `belief_ids` [R] number the rows' beliefs, where there are finitely many.
    """
    problems = [RidgeProblem(targets, wanted, belief_ids) for targets in sets]
    scores: Scores = {t.name: {} for targets in sets for t in targets.targets}
    pending = list(features.sites)
    for site in features.sites if features.matrices is not None else ():
        if solver := _in_memory_solver(sets, features, site):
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


def _in_memory_solver(sets: Sequence[TargetSet], features: Features, site: str) -> Any:
    """Return a solver that is quicker for this site than a covariance is, or None."""
    width = features.sites[site]
    x = features.matrices.get(site) if features.matrices else None
    if sets[0].in_sample:
        return None
    if x is not None and sparse.issparse(x):
        # Rough costs in seconds, of the iterations and of the eigendecompositions.
        n_columns = sum(target.width for targets in sets for target in targets.targets)
        is_quicker = 1.5e-6 * x.nnz * n_columns < (width / 1024) ** 3
        return _by_iteration if width > 512 and (is_quicker or width > 4096) else None
    return _by_kernel if has_few_rows(len(sets[0].rows), width) else None


def _by_moments(
    features: Features,
    panels: list[list[str]],
    scored: Sequence[str],
    problems: Sequence[RidgeProblem],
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
    fold = problems[0].targets.rows.fold

    def moments_of(batch: Any) -> tuple[int, dict[Any, Moments]]:
        index, rows, found = batch[0], batch[1], dict(zip(sites, batch[2], strict=True))
        joined = [side_by_side([found[site] for site in panel]) for panel in panels]
        values = {problem: problem.values(rows) for problem in problems}
        with np.errstate(invalid="ignore", over="ignore"):
            return index, {
                (number, problem): Moments.of(
                    joined[number], values[problem], problem.targets.weight[rows]
                )
                for number, problem in folds
            }

    for index, batch in parallel_map(moments_of, features.by_fold(sites, fold)):
        for key, moments in batch.items():
            folds[key].parts[index].add(moments)

    def solved(job: tuple[int, RidgeProblem, str]) -> SiteFit:
        number, problem, site = job
        own = folds[number, problem].select(places[number][site])
        if not own.is_finite:
            raise NonFiniteActivations.at(site)
        return SiteFit(problem, site, own, len(own.parts[0].xx), scores)

    jobs = [(n, problem, site) for n, problem in folds for site in places[n] if site in scored]
    # Narrow sites are solved side by side. A wide one has its folds solved side by side instead.
    narrow = [job for job in jobs if features.sites[job[2]] <= NARROW]
    fits = [*parallel_map(solved, narrow), *(solved(job) for job in jobs if job not in narrow)]
    folds.clear()

    def predicted(batch: Any) -> tuple[Ints, list[Any]]:
        index, rows = max(batch[0], 0), batch[1]
        found = {site: x.astype(float) for site, x in zip(sites, batch[2], strict=True)}
        if CONCAT in scored:
            found[CONCAT] = side_by_side(list(found.values()))
        return rows, [fit.predict(index, found[fit.site]) for fit in fits]

    for rows, predictions in parallel_map(predicted, features.by_fold(sites, fold)):
        for fit, prediction in zip(fits, predictions, strict=True):
            fit.record(rows, prediction)


def _places(widths: Mapping[str, int]) -> dict[str, slice]:
    places = dict(zip(widths, consecutive(list(widths.values())), strict=True))
    return places | {CONCAT: slice(0, sum(widths.values()))}


def _by_kernel(problem: RidgeProblem, site: str, x: np.ndarray, scores: Scores) -> None:
    if not np.isfinite(x).all():
        raise NonFiniteActivations.at(site)
    targets, every_row = problem.targets, slice(0, len(x))
    values = problem.values(every_row)
    folds = FoldKernel(x, values, targets.weight, targets.rows.fold, N_FOLDS)
    fit = SiteFit(problem, site, folds, x.shape[1], scores)
    for index in range(N_FOLDS):
        rows = np.flatnonzero(np.maximum(targets.rows.fold, 0) == index)
        fit.record(rows, fit.predict(index, folds.kernel[rows]))


def _by_iteration(problem: RidgeProblem, site: str, x: Any, scores: Scores) -> None:
    """Score a sparse control by conjugate gradients. It needs no extras, only its predictions."""
    targets = problem.targets
    for target in targets.targets:
        found = held_out_predictions(x, target.values, targets.weight, targets.rows.fold, N_FOLDS)
        score = targets.empty_score(target, problem.wanted)
        targets.record(score, target, slice(0, len(found)), found)
        scores[target.name][site] = score
