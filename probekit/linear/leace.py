"""Least-squares concept erasure (Belrose et al. 2023), solved from moments.

Dimensions: n rows, d features, k coordinates of the concept, r directions erased.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from probekit.arrays import Floats
from probekit.linear.moments import Moments
from probekit.linear.ridge import principal_axes

_NEGLIGIBLE = 1e-7  # of the concept's standard deviation


@dataclass(frozen=True, eq=False)
class Eraser:
    """The oblique projection x - (x - mean) @ read @ write."""

    mean: Floats  # [d]
    read: Floats  # [d, r]
    write: Floats  # [r, d]

    @property
    def rank(self) -> int:
        return len(self.write)

    def shift(self, x: Floats) -> Floats:
        """What erasing adds to x [n, d]."""
        return (self.mean - x) @ self.read @ self.write


def leace(moments: Moments) -> Eraser:
    """The smallest affine change to x after which it has no covariance with y.

    In whitened coordinates it is the orthogonal projection off the span of that covariance.
    """
    variances, axes = principal_axes(moments)
    deviations = np.sqrt(variances)
    whitened = (axes / deviations).T @ moments.xy / moments.weight
    directions, strengths, _ = np.linalg.svd(whitened, full_matrices=False)
    # Beliefs sum to one, so at least one direction of this covariance is only rounding.
    erased = directions[:, strengths > _NEGLIGIBLE * np.sqrt(moments.yy.sum() / moments.weight)]
    return Eraser(moments.mean_x, axes / deviations @ erased, (axes * deviations @ erased).T)
