"""Conditional probing (Hewitt et al. 2021, arXiv 2109.09234): what do features add to a rival?

What the rival explains is removed from both the target and the features, and a ridge readout is
cross-validated on what is left. The removal is best made within each fold. Otherwise a
held-out row's residual is in part minus the sum of others that the readout was fitted on.

Dimensions: n rows, d features, k targets, c columns of the rival, p penalties.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
from scipy import sparse
from scipy.linalg.lapack import dposv

from probekit.arrays import Floats, Ints

# From strong to weak, relative to the mean variance of the features that vary.
_PENALTIES = 10.0 ** np.array([1.5, 0.5, -0.5, -1.5, -2.5, -4, -6, -9])
_OVERFITTED = 1.2  # at this ratio to the least held-out loss, a weaker penalty cannot help


class Removal:
    """The projection that removes each cell's mean, and then a least-squares fit on some columns.

    Args:
        cell: Rows that share a number are matched. [n]
        fold: In rising order. [n]
        columns: What else the rival knows, as an array or a sparse matrix. [n, c]
        in_one_fit: Fit the columns on all folds at once, where one fold has too few rows for them.

    Attributes:
        folds: The rows of each fold.
        freedom: How many independent rows are left.
    """

    def __init__(
        self,
        cell: Ints,
        fold: Ints,
        columns: Floats | sparse.sparray | None = None,
        in_one_fit: bool = False,
    ) -> None:
        _, self._cell, sizes = np.unique(cell, return_inverse=True, return_counts=True)
        self._means = sparse.csc_array(
            (1 / sizes[self._cell], self._cell, np.arange(len(cell) + 1))
        )
        edges = [0, *(np.flatnonzero(np.diff(fold)) + 1), len(fold)]
        self.folds = [slice(*ends) for ends in pairwise(edges)]
        self._parts = [slice(None)] if in_one_fit else self.folds
        self._bases: list[Floats] = []
        if columns is not None:
            left = self(columns if isinstance(columns, np.ndarray) else columns.toarray())
            self._bases = [_orthonormal(left[rows]) for rows in self._parts]
        self.freedom = len(cell) - len(sizes) - sum(basis.shape[1] for basis in self._bases)

    def __call__(self, values: np.ndarray) -> Floats:
        """Return what is left of values [n, k]."""
        left = values.astype(float)
        left -= (self._means @ left)[self._cell]
        for rows, basis in zip(self._parts, self._bases, strict=False):
            left[rows] -= basis @ (basis.T @ left[rows])
        return left


def _orthonormal(columns: Floats) -> Floats:
    """Return an orthonormal basis of columns whose entries are of order 1 or less."""
    squares, axes = np.linalg.eigh(columns.T @ columns)
    real = squares > 1e-11 * max(squares[-1], len(columns))
    return columns @ (axes[:, real] / np.sqrt(squares[real]))


def held_out_errors(
    x: Floats, y: Floats, folds: Sequence[slice], blocks: Sequence[slice]
) -> Floats:
    """Return each row's squared error under the ridge fit on the other folds. [n, blocks]

    Each block of columns of y is one target, and takes the penalty that is best held out.
    """
    starts = [block.start for block in blocks]
    best = np.add.reduceat(y**2, starts, axis=1)  # of an infinite penalty, which predicts 0
    # Dead features would shrink the unit of the penalty, so that a site's width mattered.
    squares = np.einsum("nd,nd->d", x, x)
    unit = squares.sum() / max(np.count_nonzero(squares > 1e-20 * squares.max()), 1)
    if not unit:
        return best
    predict = (_by_rows if x.shape[1] > 0.8 * len(x) else _by_features)(x, y, folds)
    for penalty in _PENALTIES:
        errors = np.add.reduceat((y - predict(penalty * unit)) ** 2, starts, axis=1)
        best = np.where(errors.sum(axis=0) < best.sum(axis=0), errors, best)
        if (errors.sum(axis=0) > _OVERFITTED * best.sum(axis=0)).all():
            break
    return best


def _by_features(x: Floats, y: Floats, folds: Sequence[slice]) -> Callable[[float], Floats]:
    """Predict each fold by coef = (XᵀX + penalty)⁻¹ XᵀY, where X and Y are the other folds."""
    xx, xy = (np.array([x[rows].T @ other[rows] for rows in folds]) for other in (x, y))
    for sums in (xx, xy):
        np.subtract(sums.sum(axis=0), sums, out=sums)

    def predict(penalty: float) -> Floats:
        fits = (_solved(a.copy(), b, penalty) for a, b in zip(xx, xy, strict=True))
        return np.vstack([x[rows] @ coef for rows, coef in zip(folds, fits, strict=True)])

    return predict


def _by_rows(x: Floats, y: Floats, folds: Sequence[slice]) -> Callable[[float], Floats]:
    """Make the same predictions from the rows' inner products: coef = Xᵀ(XXᵀ + penalty)⁻¹ Y."""
    kernel = x @ x.T

    def of_fold(rows: slice, penalty: float) -> Floats:
        others = np.delete(kernel, rows, axis=1)
        weights = _solved(np.delete(others, rows, axis=0), np.delete(y, rows, axis=0), penalty)
        return others[rows] @ weights

    return lambda penalty: np.vstack([of_fold(rows, penalty) for rows in folds])


def _solved(gram: Floats, right: Floats, penalty: float) -> Floats:
    """Solve (gram + penalty) w = right by Cholesky's method, which overwrites `gram`."""
    gram[np.diag_indices(len(gram))] += penalty
    return dposv(gram.T, right, lower=True, overwrite_a=True)[1]  # the transpose spares a copy
