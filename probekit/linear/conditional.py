"""Ridge regression beside columns that carry no penalty: what do the features add to those?

Write u for those columns and the targets together. Ridge is linear in its target, so one path from
the features to all of u serves every choice of columns, and nothing more is decomposed:

    S = Cov(u) - cross' diag(1 / (variance + penalty)) cross
    beta = S[given, given]⁻¹ S[given, target]
    coef = the ridge fit of (target - given @ beta)

Dimensions: d features, r directions, z columns of u, k of one target, m of all fits, p penalties.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from probekit.arrays import Floats, Ints
from probekit.linear.cross_validation import FoldMoments
from probekit.linear.ridge import HeldOut, RidgePath
from probekit.threads import parallel_map

PENALTIES = tuple(10.0**power for power in (-9, -7, -5, -4, -3, -2, -1, 0, 2))
_JITTER = 1e-10  # given columns have variance 1, and one-hots among them add up to a constant


@dataclass(frozen=True, eq=False)
class ConditionalFit:
    """Which columns of u one fit predicts, and which it is given beside the common ones."""

    target: Ints
    given: Ints


@dataclass(frozen=True, eq=False)
class Residuals:
    """The errors [n, m] of some fits, side by side: u @ mix - x @ coef - intercept."""

    mix: Floats  # [z, m]
    coef: Floats  # [d, m]
    intercept: Floats  # [m]


def conditional_residuals(
    paths: Sequence[RidgePath],
    tests: Sequence[HeldOut],
    columns: slice,
    u: FoldMoments,
    n_common: int,
    fits: Sequence[ConditionalFit],
) -> list[Residuals]:
    """For each fold, the fits on the others. Each takes the penalty that is best held out.

    Args:
        paths: For each fold, the features' path without it.
        tests: The folds themselves.
        columns: Where u stands among the targets of those paths.
        u: The moments of u alone.
        n_common: How many leading columns of u every fit is given.
        fits: What to predict from what.
    """

    def solve(index: int) -> tuple[Floats, ...]:
        path, on = paths[index], tests[index]
        cross, inverse = path.cross[:, columns], path.inverse(PENALTIES).T[..., None]
        left = u.merged({index}).covariance - cross.T @ (inverse * cross)  # [p, z, z]
        mix = _mixes(left, n_common, fits)  # [p, z, m]
        along = np.hstack(list(inverse * (cross @ mix)))  # [r, p m], for one large product
        flat = path.axes @ along
        coef = flat.reshape(len(flat), len(mix), -1).swapaxes(0, 1)  # [p, d, m]
        intercept = path.mean_y[columns] @ mix - path.mean_x @ coef
        bias = on.mean_y[columns] @ mix - on.mean_x @ coef - intercept
        own = (mix * (u.parts[index].xx @ mix - 2 * on.xy[:, columns].T @ coef)).sum(axis=1)
        errors = own + on.squares_along(flat).reshape(own.shape) + on.weight * bias**2
        return mix, coef, intercept, errors

    solved = list(parallel_map(solve, range(len(paths))))
    sizes = [len(fit.target) for fit in fits]
    by_fit = np.add.reduceat(sum(fold[-1] for fold in solved), np.cumsum([0, *sizes[:-1]]), axis=1)
    best, each = np.repeat(by_fit.argmin(axis=0), sizes), np.arange(sum(sizes))
    return [
        Residuals(mix[best, :, each].T, coef[best, :, each].T, intercept[best, each])
        for mix, coef, intercept, _ in solved
    ]


def _mixes(left: Floats, n_common: int, fits: Sequence[ConditionalFit]) -> Floats:
    """For each fit, target - given @ beta as weights on u. The common columns are solved once."""
    left = left + _JITTER * np.eye(left.shape[1])
    common = slice(n_common)
    on_common = np.linalg.solve(left[:, common, common], left[:, common])
    left = left - left[:, :, common] @ on_common
    mixes = []
    for fit in fits:
        mix = np.zeros((*left.shape[:2], len(fit.target)))
        mix[:, fit.target, np.arange(len(fit.target))] = 1
        given = left[:, fit.given]
        mix[:, fit.given] = -np.linalg.solve(given[..., fit.given], given[..., fit.target])
        mixes.append(mix)
    whole = np.concatenate(mixes, axis=2)
    whole[:, common] = -on_common @ whole
    return whole
