"""Ridge readouts solved from moments, with the penalty chosen across folds.

A penalty is relative to the features' mean variance, so it does not depend on their units.
Dimensions: d features, r directions kept, k targets, p penalties.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
from scipy import sparse

from probekit.arrays import Floats, float64_copy, like, to_numpy
from probekit.linear.moments import Moments

PENALTIES = (0.0, *(10.0**power for power in range(-9, 5)))


@dataclass(frozen=True, eq=False)
class Readout:
    """The affine map y = x @ coef + intercept."""

    coef: Floats  # [d, k]
    intercept: Floats  # [k]
    penalty: Floats  # [k]

    def predict(self, x: Any) -> Floats:
        if sparse.issparse(x):
            return x @ self.coef + self.intercept
        x = float64_copy(x)
        return to_numpy(x @ like(x, self.coef)) + self.intercept

    def select(self, targets: slice) -> Readout:
        return Readout(self.coef[:, targets], self.intercept[targets], self.penalty[targets])

    def squared_error(self, on: Moments) -> Floats:
        """The weighted sum of squared errors over the rows that `on` summarises. [k]"""
        bias = on.mean_x @ self.coef + self.intercept - on.mean_y
        spread = on.yy + (self.coef * (on.xx @ self.coef - 2 * on.xy)).sum(axis=0)
        return np.maximum(spread, 0) + on.weight * bias**2


def principal_axes(moments: Moments) -> tuple[Floats, Floats]:
    """The variances [r] and directions [d, r] of x, in rising order, without rounding noise."""
    covariance = moments.covariance
    variances, axes = np.linalg.eigh(covariance)
    mean_square = np.diag(covariance) + moments.mean_x**2
    stored_noise = moments.epsilon**2 * (mean_square @ axes**2)
    solver_noise = np.finfo(np.float64).eps * len(variances) * variances[-1]
    real = variances > np.maximum(stored_noise, solver_noise)
    return variances[real], axes[:, real]


class RidgePath:
    """One eigendecomposition, from which the readout at any penalty follows."""

    def __init__(self, moments: Moments) -> None:
        self.mean_x, self.mean_y = moments.mean_x, moments.mean_y
        self.variances, self.axes = principal_axes(moments)
        self.cross = self.axes.T @ moments.xy / moments.weight  # [r, k]
        self.mean_variance = float(np.trace(moments.xx) / moments.weight / len(moments.xx))

    def readout(self, penalty: float | Floats) -> Readout:
        penalties = np.broadcast_to(penalty, self.mean_y.shape)
        coef = self.axes @ (self.cross / (self.variances[:, None] + penalties * self.mean_variance))
        return Readout(coef, self.mean_y - self.mean_x @ coef, penalties)

    def errors(self, on: Moments, penalties: Sequence[float]) -> Floats:
        """Squared errors on other rows. [p, k]"""
        return np.array([self.readout(penalty).squared_error(on) for penalty in penalties])


def best_penalty(errors: Floats, penalties: Sequence[float], blocks: Sequence[slice]) -> Floats:
    """For each target column, the penalty with the least error over its block of columns."""
    chosen = np.empty(errors.shape[1])
    for block in blocks:
        chosen[block] = penalties[int(errors[:, block].sum(axis=1).argmin())]
    return chosen


def cross_validated(folds: Sequence[Moments], penalties: Sequence[float]) -> Floats:
    """The squared error at each penalty, with each fold held out in turn. [p, k]"""
    paths = (RidgePath(_without(folds, {held})) for held in range(len(folds)))
    return np.sum([path.errors(on, penalties) for path, on in zip(paths, folds, strict=True)], 0)


def nested_readouts(
    folds: Sequence[Moments], always: Moments, blocks: Sequence[slice]
) -> tuple[list[Readout], Readout]:
    """A readout for each fold that has never seen it, not even to choose its penalty.

    `always` holds rows that only ever train. Also returns the readout fitted on everything.
    """
    parts = [*folds, always]
    inner = np.zeros((len(folds), len(PENALTIES), len(always.mean_y)))
    for a, b in combinations(range(len(folds)), 2):
        path = RidgePath(_without(parts, {a, b}))  # serves both folds' inner loops
        inner[a] += path.errors(folds[b], PENALTIES)
        inner[b] += path.errors(folds[a], PENALTIES)
    held_out, outer = [], np.zeros_like(inner[0])
    for index, fold in enumerate(folds):
        path = RidgePath(_without(parts, {index}))
        held_out.append(path.readout(best_penalty(inner[index], PENALTIES, blocks)))
        outer += path.errors(fold, PENALTIES)
    whole = RidgePath(Moments.merged(parts))
    return held_out, whole.readout(best_penalty(outer, PENALTIES, blocks))


def truncated_errors(
    folds: Sequence[Moments], always: Moments, penalties: Sequence[float]
) -> Floats:
    """The held-out squared error using only the 1, 2, ... leading principal components. [d]"""
    errors = np.zeros(len(always.xx))
    for index, (on, penalty) in enumerate(zip(folds, penalties, strict=True)):
        path = RidgePath(_without([*folds, always], {index}))
        axes = path.axes[:, ::-1]
        coef = (path.cross / (path.variances[:, None] + penalty * path.mean_variance))[::-1]
        dx, dy = (on.mean_x - path.mean_x) @ axes, on.mean_y - path.mean_y
        xx = axes.T @ on.xx @ axes + on.weight * np.outer(dx, dx)
        xy = axes.T @ on.xy + on.weight * np.outer(dx, dy)
        pairs = xx * (coef @ coef.T)
        added = np.diag(pairs) + 2 * np.tril(pairs, -1).sum(axis=1) - 2 * (coef * xy).sum(axis=1)
        added = np.pad(added, (0, len(errors) - len(added)))
        errors += on.yy.sum() + on.weight * dy @ dy + np.cumsum(added)
    return errors


def _without(parts: Sequence[Moments], held: set[int]) -> Moments:
    return Moments.merged(part for index, part in enumerate(parts) if index not in held)
