"""Ridge regression at every penalty, from one eigendecomposition.

A penalty is relative to the features' mean variance, so it does not depend on their units.
Dimensions: d features, r directions kept, k targets, p penalties.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from scipy import sparse

from probekit.arrays import Floats, float64_copy, like, to_numpy
from probekit.linear.moments import COARSEST_PRECISION, Moments

PENALTIES = (0.0, *(10.0**power for power in range(-9, 5)))
_MAX_VALUES = 2**22  # of coefficients held at once


class HeldOut(Protocol):
    """What scoring needs of some rows. `Moments` is one way to keep it."""

    weight: float
    mean_x: Floats
    mean_y: Floats
    xy: Floats
    yy: Floats

    def squares_along(self, directions: Floats) -> Floats: ...
    def products_along(self, directions: Floats) -> Floats: ...


@dataclass(frozen=True, eq=False)
class AffineMap:
    """y = x @ coef + intercept."""

    coef: Floats  # [d, k]
    intercept: Floats  # [k]
    penalty: Floats  # [k]

    def predict(self, x: Any) -> Floats:
        if sparse.issparse(x):
            return x @ self.coef + self.intercept
        x = float64_copy(x)
        return to_numpy(x @ like(x, self.coef)) + self.intercept

    def select(self, targets: slice) -> AffineMap:
        return AffineMap(self.coef[:, targets], self.intercept[targets], self.penalty[targets])


def principal_axes(moments: Moments) -> tuple[Floats, Floats]:
    """The variances [r] and directions [d, r] of x, in rising order, without rounding noise."""
    covariance = moments.covariance
    variances, axes = np.linalg.eigh(covariance)
    mean_square = np.diag(covariance) + moments.mean_x**2
    real = above_rounding(variances, mean_square @ axes**2, moments.epsilon)
    return variances[real], axes[:, real]


def above_rounding(variances: Floats, mean_square: Floats | float, epsilon: float) -> np.ndarray:
    """Which eigenvalues are more than the rounding of the stored values or of the solver."""
    stored_noise = min(epsilon, COARSEST_PRECISION) ** 2 * mean_square
    solver_noise = np.finfo(np.float64).eps * len(variances) * variances[-1]
    return np.asarray(variances > np.maximum(stored_noise, solver_noise))


@dataclass(frozen=True, eq=False)
class RidgePath:
    """A regression in the principal axes of its features, where any penalty is a division."""

    mean_x: Floats  # [d]
    mean_y: Floats  # [k]
    variances: Floats  # [r]
    axes: Floats  # [d, r]
    cross: Floats  # [r, k]: the covariance of each axis with the targets
    mean_variance: float

    @classmethod
    def of(cls, moments: Moments) -> RidgePath:
        variances, axes = principal_axes(moments)
        cross = axes.T @ moments.xy / moments.weight
        mean_variance = float(np.trace(moments.xx) / moments.weight / len(moments.xx))
        return cls(moments.mean_x, moments.mean_y, variances, axes, cross, mean_variance)

    def inverse(self, penalties: Sequence[float] | Floats) -> Floats:
        """1 / (variance + penalty) along each axis. [r, p]"""
        return 1 / (self.variances[:, None] + np.asarray(penalties) * self.mean_variance)

    def fit(self, penalty: float | Floats, targets: slice = slice(None)) -> AffineMap:
        """The map at one penalty, or at one for each target."""
        mean_y = self.mean_y[targets]
        penalties = np.broadcast_to(penalty, mean_y.shape)
        coef = self.axes @ (self.cross[:, targets] * self.inverse(penalties))
        return AffineMap(coef, mean_y - self.mean_x @ coef, penalties)

    def errors(
        self, on: HeldOut, penalties: Sequence[float], targets: slice = slice(None)
    ) -> Floats:
        """Weighted sums of squared errors on other rows. [p, k]"""
        cross, xy, (d, r) = self.cross[:, targets], on.xy[:, targets], self.axes.shape
        k, errors = cross.shape[1], []
        step = max(1, _MAX_VALUES // max(d * k, 1))
        for start in range(0, len(penalties), step):
            inverse = self.inverse(penalties[start : start + step])
            p = inverse.shape[1]
            coef = self.axes @ (inverse[:, :, None] * cross[:, None]).reshape(r, p * k)
            squares = on.squares_along(coef).reshape(p, k)
            products = np.einsum("dpk,dk->pk", coef.reshape(d, p, k), xy)
            shift = ((on.mean_x - self.mean_x) @ coef).reshape(p, k)
            bias = shift - (on.mean_y - self.mean_y)[targets]
            errors.append(
                (on.yy[targets] + squares - 2 * products).clip(min=0) + on.weight * bias**2
            )
        return np.concatenate(errors)

    def errors_by_dimensions(self, on: HeldOut, penalty: float, targets: slice) -> Floats:
        """The error on other rows using only the 1, 2, ... leading axes. [d]"""
        axes = np.ascontiguousarray(self.axes[:, ::-1])
        coef = (self.cross[:, targets] * self.inverse([penalty]))[::-1]
        dx, dy = (on.mean_x - self.mean_x) @ axes, (on.mean_y - self.mean_y)[targets]
        xx = on.products_along(axes) + on.weight * np.outer(dx, dx)
        xy = axes.T @ on.xy[:, targets] + on.weight * np.outer(dx, dy)
        pairs = xx * (coef @ coef.T)
        added = np.diag(pairs) + 2 * np.tril(pairs, -1).sum(axis=1) - 2 * (coef * xy).sum(axis=1)
        added = np.pad(added, (0, len(axes) - len(added)))
        return on.yy[targets].sum() + on.weight * dy @ dy + np.cumsum(added)
