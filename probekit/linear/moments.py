"""Weighted means and covariances in float64, updated by batch and merged by fold.

Dimensions: n rows, d features, k targets.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from probekit.arrays import Floats, float64_copy, like, precision, to_numpy
from probekit.errors import ProbekitError

MAX_WIDTH = 8192  # one covariance of this width takes 0.5 GB
# Half precision counts as the same values widened. Its rounding error is relative to each value,
# so a floor taken from the mean square would let one huge coordinate or position hide the rest.
COARSEST_PRECISION = 2.0**-22


@dataclass(eq=False)
class Moments:
    """Sums of products about the mean. Each batch is centred first, so an offset costs nothing."""

    weight: float
    mean_x: Floats  # [d]
    mean_y: Floats  # [k]
    xx: Floats  # [d, d]
    xy: Floats  # [d, k]
    yy: Floats  # [k]: the diagonal is all that a squared error needs
    epsilon: float = 0.0  # the coarsest precision that any batch of x came in

    @classmethod
    def empty(cls, width: int, n_targets: int = 0) -> Moments:
        if width > MAX_WIDTH:
            raise ProbekitError(
                f"{width:,} features are too wide for their covariance; the limit is "
                f"{MAX_WIDTH:,}. Choose fewer or narrower sites."
            )
        d, k = width, n_targets
        return cls(0.0, np.zeros(d), np.zeros(k), np.zeros((d, d)), np.zeros((d, k)), np.zeros(k))

    @classmethod
    def of(cls, x: Any, y: Any = None, weights: Floats | None = None) -> Moments:
        """The moments of one batch: x [n, d] is an array, a tensor or a sparse matrix."""
        n = x.shape[0]
        y = np.zeros((n, 0)) if y is None else y
        weights = np.ones(n) if weights is None else np.asarray(weights, dtype=np.float64)
        total = float(weights.sum())
        if total == 0:
            return cls.empty(x.shape[1], y.shape[1])
        if sparse.issparse(x):
            return cls._of_sparse(x, y, weights, total)
        epsilon = min(precision(x), COARSEST_PRECISION)
        x = float64_copy(x)
        y = like(x, float64_copy(y))
        share, root = like(x, weights / total), like(x, np.sqrt(weights))[:, None]
        mean_x, mean_y = share @ x, share @ y
        x -= mean_x
        x *= root
        y -= mean_y
        y *= root
        sums = (mean_x, mean_y, x.T @ x, x.T @ y, (y * y).sum(0))
        mean_x, mean_y, xx, xy, yy = map(to_numpy, sums)
        return cls(total, mean_x, mean_y, xx, xy, yy, epsilon)

    @classmethod
    def _of_sparse(cls, x: Any, y: Floats, weights: Floats, total: float) -> Moments:
        weighted = x.multiply(weights[:, None]).T.tocsr()
        mean_x, mean_y = np.ravel(weighted.sum(axis=1)) / total, weights @ y / total
        y = y - mean_y
        xx = (weighted @ x).toarray() - np.outer(total * mean_x, mean_x)
        # Centring after the product leaves an error of one rounding in xx, not in x.
        return cls(
            total, mean_x, mean_y, xx, weighted @ y, weights @ y**2, epsilon=COARSEST_PRECISION
        )

    @classmethod
    def merged(cls, parts: Iterable[Moments]) -> Moments:
        parts = list(parts)
        weights = np.array([part.weight for part in parts])
        # The scatter between the parts is that of their means, taken as rows.
        means = (np.array([getattr(part, name) for part in parts]) for name in ("mean_x", "mean_y"))
        whole = cls.of(next(means), next(means), weights)
        for part in parts:
            whole.xx += part.xx
            whole.xy += part.xy
            whole.yy += part.yy
        whole.epsilon = max(part.epsilon for part in parts)
        return whole

    def update(self, x: Any, y: Any = None, weights: Floats | None = None) -> None:
        self.add(Moments.of(x, y, weights))

    def add(self, other: Moments) -> None:
        """Take in another's rows, by the pairwise update of Chan, Golub and LeVeque."""
        if other.weight == 0:
            return
        total = self.weight + other.weight
        dx, dy = other.mean_x - self.mean_x, other.mean_y - self.mean_y
        between = self.weight * other.weight / total
        self.xx += other.xx
        self.xx += np.outer(between * dx, dx)
        self.xy += other.xy + np.outer(between * dx, dy)
        self.yy += other.yy + between * dy**2
        self.mean_x += dx * (other.weight / total)
        self.mean_y += dy * (other.weight / total)
        self.weight = total
        self.epsilon = max(self.epsilon, other.epsilon)

    def select(self, x: slice = slice(None), y: slice = slice(None)) -> Moments:
        """A view of some features and targets."""
        return Moments(
            self.weight, self.mean_x[x], self.mean_y[y], self.xx[x, x], self.xy[x, y], self.yy[y],
            self.epsilon,
        )  # fmt: skip

    @property
    def covariance(self) -> Floats:
        return self.xx / self.weight

    def squares_along(self, directions: Floats) -> Floats:
        """The sum of squares of x along each of some directions [d, m]. [m]"""
        return np.einsum("dm,dm->m", directions, self.xx @ directions)

    def products_along(self, directions: Floats) -> Floats:
        """The sums of products of x along some directions [d, m]. [m, m]"""
        return directions.T @ self.xx @ directions
