"""Ridge regression with fewer rows than features, solved in the space of the rows.

Each row is replaced by its inner products with all rows. The fits are the same as from a
covariance, and the matrices to decompose are smaller.

Dimensions: R rows, d features, k targets.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from probekit.arrays import Floats, Ints, precision
from probekit.linear.ridge import AffineMap, RidgePath, above_rounding


class FoldKernel:
    """The counterpart of `FoldMoments`. Its maps act on rows of `kernel`."""

    def __init__(self, x: np.ndarray, y: Floats, weights: Floats, fold: Ints, n_folds: int) -> None:
        self.epsilon, self.mean = precision(x), np.average(x, axis=0, weights=weights)
        self.centred = x - self.mean  # [R, d]
        self.kernel = self.centred @ self.centred.T  # [R, R]
        self.y, self.weights, self.fold = y, weights, fold
        tested = (fold == index for index in range(n_folds))
        self.held_out = [_Rows(self.kernel[rows], y[rows], weights[rows]) for rows in tested]

    def path(self, without: Collection[int] = ()) -> RidgePath:
        rows = np.flatnonzero(~np.isin(self.fold, list(without)) & (self.weights > 0))
        share = self.weights[rows] / self.weights[rows].sum()
        fitted, root, width = self.kernel[rows], np.sqrt(share)[:, None], len(self.mean)
        mean_x, mean_y = share @ fitted, share @ self.y[rows]
        gram = fitted[:, rows] - mean_x[rows] - mean_x[rows, None] + share @ mean_x[rows]
        gram *= root * root.T
        variances, vectors = np.linalg.eigh(gram)
        mean_variance = float(np.trace(gram)) / width
        real = above_rounding(variances, mean_variance + (self.mean**2).mean(), self.epsilon)
        deviations, vectors = np.sqrt(variances[real]), root * vectors[:, real]
        axes = np.zeros((len(self.kernel), len(deviations)))
        # Each axis is a sum of centred rows, so its weights add up to 0.
        axes[rows] = (vectors - share[:, None] * vectors.sum(axis=0)) / deviations
        cross = deviations[:, None] * (vectors.T @ (self.y[rows] - mean_y))
        return RidgePath(mean_x, mean_y, variances[real], axes, cross, mean_variance)

    def covariance_with(self, targets: slice) -> Floats:
        return self.centred.T @ (self.weights[:, None] * self.y[:, targets]) / self.weights.sum()

    def on_features(self, fitted: AffineMap) -> AffineMap:
        """The same map, acting on the features themselves."""
        coef = self.centred.T @ fitted.coef
        return AffineMap(coef, fitted.intercept - self.mean @ coef, fitted.penalty)


class _Rows:
    """A fold's rows themselves, which are fewer than the entries of their covariance."""

    def __init__(self, x: Floats, y: Floats, weights: Floats) -> None:
        self.weight, root = float(weights.sum()), np.sqrt(weights)[:, None]
        share = weights / (self.weight or 1.0)
        self.mean_x, self.mean_y = share @ x, share @ y
        self.x, y = root * (x - self.mean_x), root * (y - self.mean_y)
        self.xy, self.yy = self.x.T @ y, (y**2).sum(axis=0)

    def squares_along(self, directions: Floats) -> Floats:
        return ((self.x @ directions) ** 2).sum(axis=0)

    def products_along(self, directions: Floats) -> Floats:
        along = self.x @ directions
        return along.T @ along
