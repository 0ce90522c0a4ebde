"""Least-squares concept erasure (Belrose et al. 2023), solved from moments.

Dimensions: n rows, d features, k coordinates of the concept, r directions erased.
"""

from __future__ import annotations

from collections.abc import Sequence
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
    return leace_each(moments, [slice(None)])[0]


def leace_each(moments: Moments, concepts: Sequence[slice]) -> list[Eraser]:
    """Return an eraser for each concept, which is some columns of y. x is whitened only once."""
    variances, axes = principal_axes(moments)
    whiten, colour = axes / np.sqrt(variances), axes * np.sqrt(variances)
    erasers = []
    for columns in concepts:
        whitened = whiten.T @ moments.xy[:, columns] / moments.weight
        directions, strengths, _ = np.linalg.svd(whitened, full_matrices=False)
        # Beliefs sum to one, so at least one direction of this covariance is only rounding.
        least = _NEGLIGIBLE * np.sqrt(moments.yy[columns].sum() / moments.weight)
        erased = directions[:, strengths > least]
        erasers.append(Eraser(moments.mean_x, whiten @ erased, (colour @ erased).T))
    return erasers
