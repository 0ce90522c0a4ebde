"""The linear measures, as algebra on two covariances and the cross-covariance between them.

X [n, d] and Y [n, e] are centred. Cx = X'X/n, Cy = Y'Y/n and Cxy = X'Y/n.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.linalg import block_diag, null_space, orth

from probekit.arrays import Floats
from probekit.linear.moments import COARSEST_PRECISION, Moments
from probekit.linear.ridge import principal_axes

GULP_PENALTY = 0.01
_ROUNDING = 1e-14  # what float64 sums leave of a quantity that should be 0, relatively


@dataclass(frozen=True, eq=False)
class Representation:
    """Some columns of joint moments. Its decompositions serve every pair that it is in."""

    joint: Moments
    columns: slice
    epsilon: float = 0.0  # the precision that its values came in
    max_rank: int | None = None  # where it is known, since rounding can pass for one more direction

    @cached_property
    def moments(self) -> Moments:
        return replace(self.joint.select(self.columns), epsilon=self.epsilon)

    @cached_property
    def covariance(self) -> Floats:
        return self.moments.covariance

    @property
    def variance(self) -> float:
        return float(np.trace(self.covariance))

    @cached_property
    def deviations(self) -> Floats:
        return np.sqrt(np.diag(self.covariance).clip(min=0))

    @cached_property
    def varies(self) -> np.ndarray:
        """Whether each column moves by more than rounding. [d]"""
        noise = max(min(self.epsilon, COARSEST_PRECISION), 10 * _ROUNDING) * np.abs(
            self.moments.mean_x
        )
        return self.deviations > np.maximum(noise, _ROUNDING * self.deviations.max())

    @cached_property
    def axes(self) -> tuple[Floats, Floats]:
        return principal_axes(self.moments)

    @cached_property
    def whitening(self) -> Floats:
        """The matrix that takes X to uncorrelated coordinates of variance 1. [d, rank]"""
        # Standardised first, so that a column in small units is not mistaken for rounding.
        scale = np.divide(1, self.deviations, out=np.zeros(len(self.varies)), where=self.varies)
        own = self.moments
        standard = replace(own, mean_x=own.mean_x * scale, xx=own.xx * scale * scale[:, None])
        variances, axes = principal_axes(standard)
        kept = np.sort(np.argsort(-variances)[: self.max_rank])
        return scale[:, None] * axes[:, kept] / np.sqrt(variances[kept])

    @property
    def rank(self) -> int:
        return self.whitening.shape[1]

    @property
    def is_constant(self) -> bool:
        return not self.varies.any()

    def remover(self, readouts: Sequence[Floats]) -> tuple[Floats, int]:
        """Return the map [d, d] that regresses out some readouts, each [d, k], and its rank."""
        back = self.whitening.T @ self.covariance  # from whitened coordinates to X
        read = np.hstack([orth(back @ readout, rcond=1e-6) for readout in readouts])
        rest = null_space(read.T, rcond=1e-6)
        return self.whitening @ rest @ rest.T @ back, rest.shape[1]


@dataclass(frozen=True, eq=False)
class Pair:
    """Two representations in the same joint moments. The measures need both to vary."""

    x: Representation
    y: Representation

    @classmethod
    def of(cls, x: Floats, y: Floats, weights: Floats) -> Pair:
        joint, d = Moments.of(np.hstack([x, y]), None, weights), x.shape[1]
        return cls(Representation(joint, slice(0, d)), Representation(joint, slice(d, None)))

    @property
    def is_defined(self) -> bool:
        return not (self.x.is_constant or self.y.is_constant)

    def has_enough_rows(self, n_rows: int) -> bool:
        """Return whether there are too many rows for a linear map to relate any two by chance."""
        return n_rows > self.x.rank + self.y.rank

    def without(self, x: tuple[Floats, int], y: tuple[Floats, int]) -> Pair:
        """Return the pair that is left by a `Representation.remover` for each side."""
        (map_x, rank_x), (map_y, rank_y) = x, y
        both = block_diag(map_x, map_y)
        joint, d = Moments.empty(both.shape[1]), map_x.shape[1]
        whole = np.block([[self.x.covariance, self.cross], [self.cross.T, self.y.covariance]])
        joint.weight, joint.xx = 1.0, both.T @ whole @ both
        return Pair(
            Representation(joint, slice(0, d), self.x.epsilon, rank_x),
            Representation(joint, slice(d, None), self.y.epsilon, rank_y),
        )

    def unexplained(self) -> float:
        """Return the share of variance that the best linear map misses, in the worse direction."""
        of_y = ((self.x.whitening.T @ self.cross) ** 2).sum() / self.y.variance
        of_x = ((self.cross @ self.y.whitening) ** 2).sum() / self.x.variance
        return max(0.0, 1 - float(min(of_x, of_y)))

    @cached_property
    def cross(self) -> Floats:
        return self.x.joint.xx[self.x.columns, self.y.columns] / self.x.joint.weight

    @cached_property
    def unit(self) -> tuple[Floats, Floats, Floats]:
        """Cx, Cy and Cxy, with X and Y each scaled to a total variance of 1."""
        vx, vy = self.x.variance, self.y.variance
        return self.x.covariance / vx, self.y.covariance / vy, self.cross / vx**0.5 / vy**0.5

    @cached_property
    def correlations(self) -> Floats:
        """The canonical correlations, the largest first."""
        whitened = self.x.whitening.T @ self.cross @ self.y.whitening
        return np.linalg.svd(whitened, compute_uv=False).clip(max=1)

    @cached_property
    def alignment(self) -> float:
        """‖Cxy‖_nuclear / √(tr Cx tr Cy): the cosine between X and Y at the best rotation."""
        return float(np.linalg.norm(self.unit[2], "nuc"))

    def cka(self) -> float:
        """Return linear CKA, ‖Cxy‖² / (‖Cx‖ ‖Cy‖) in the Frobenius norm."""
        xx, yy, xy = map(np.linalg.norm, self.unit)
        return min(1.0, float(xy**2 / (xx * yy)))

    def cca(self) -> float:
        """Return the mean canonical correlation."""
        return float(self.correlations.mean())

    def gulp(self, penalty: float = GULP_PENALTY) -> float:
        """Return the GULP distance ‖Kx - Ky‖, with K = X (C + penalty)⁻¹ X'/n."""
        (vx, ux), (vy, uy) = self.x.axes, self.y.axes
        own = sum(((v / (v + penalty)) ** 2).sum() for v in (vx, vy))
        shared = ((ux / np.sqrt(vx + penalty)).T @ self.cross @ (uy / np.sqrt(vy + penalty))) ** 2
        return _root_of_difference(own, 2 * shared.sum())

    def procrustes(self) -> float:
        """Return the Procrustes distance, √(tr Cx + tr Cy - 2 ‖Cxy‖_nuclear)."""
        vx, vy = self.x.variance, self.y.variance
        return _root_of_difference(vx + vy, 2 * self.alignment * vx**0.5 * vy**0.5)

    def shape_angle(self) -> float:
        """Return arccos(alignment), by way of the chord, which stays exact near 0."""
        return float(2 * np.arcsin(_root_of_difference(2, 2 * self.alignment) / 2))

    def svd_distance(self) -> float:
        """Return d_SVD. It is NaN unless the widths are equal and every column varies."""
        if len(self.x.varies) != len(self.y.varies) or not (self.x.varies & self.y.varies).all():
            return np.nan
        return svd_distance_of(self.cross / self.x.deviations[:, None] / self.y.deviations)


def svd_distance_of(correlation: Floats) -> float:
    """Return d_SVD, from the square cross-correlation of two sets of coordinates."""
    return max(0.0, 1 - float(np.linalg.svd(correlation, compute_uv=False).mean()))


def _root_of_difference(whole: float, part: float) -> float:
    """Return √(whole - part), or 0 if that is rounding: the root would turn 1e-16 into 1e-8."""
    return float(np.sqrt(whole - part)) if whole - part > _ROUNDING * whole else 0.0
