"""Conditional probing (Hewitt et al. 2021, arXiv 2109.09234): what do features add to a rival?

What the rival explains is removed from both the target and the features, and a ridge readout is
cross-validated on what is left. Columns are fitted within each fold, and a small cell must lie in
one. Otherwise a held-out row's residual would be minus the sum of others that the readout saw.

Dimensions: n rows, d features, k targets, c columns of the rival, p penalties.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from scipy import sparse
from scipy.linalg.lapack import dposv

from probekit.arrays import Floats, Ints

# From strong to weak, relative to the mean variance of the features that vary.
_PENALTIES = 10.0 ** np.array([3, 1.5, 0.5, -0.5, -1.5, -2.5, -4, -6, -9])
_OVERFITTED = 1.2  # at this ratio to the least held-out loss, a weaker penalty cannot help


class Removal:
    """The projection that removes each cell's mean, and then a least-squares fit on some columns.

    Args:
        cell: Rows that share a number are matched. [n]
        fold: In rising order. [n]
        columns: What else the rival knows, as an array or a sparse matrix. [n, c]

    Attributes:
        folds: The rows of each fold.
        freedom: How many independent rows are left.
    """

    def __init__(self, cell: Ints, fold: Ints, columns: Floats | None = None) -> None:
        _, self._cell, sizes = np.unique(cell, return_inverse=True, return_counts=True)
        self._means = sparse.csc_array(
            (1 / sizes[self._cell], self._cell, np.arange(len(cell) + 1))
        )
        edges = [0, *(np.flatnonzero(np.diff(fold)) + 1), len(fold)]
        self.folds = [slice(*ends) for ends in pairwise(edges)]
        self._bases: list[Floats] = []
        if columns is not None:
            left = self(columns.toarray() if sparse.issparse(columns) else columns)
            self._bases = [_orthonormal(left[rows]) for rows in self.folds]
        self.freedom = len(cell) - len(sizes) - sum(basis.shape[1] for basis in self._bases)

    def __call__(self, values: np.ndarray) -> Floats:
        """Return what is left of values [n, k]."""
        left = values.astype(float)
        left -= (self._means @ left)[self._cell]
        for rows, basis in zip(self.folds, self._bases, strict=False):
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
    # Dead features would shrink the unit of the penalty, so that a site's width mattered.
    squares = np.einsum("nd,nd->d", x, x)
    unit = squares.sum() / max(np.count_nonzero(squares > 1e-20 * squares.max()), 1)
    if x.shape[1] > len(x):
        x = np.linalg.qr(x.T, mode="r").T  # the same inner products, in fewer coordinates
    starts = [block.start for block in blocks]
    errors = np.add.reduceat(y**2, starts, axis=1)  # of the strongest penalty, which predicts 0
    if not unit:
        return errors
    xx, xy = ([x[rows].T @ other[rows] for rows in folds] for other in (x, y))
    all_xx, all_xy, diagonal = sum(xx), sum(xy), np.diag_indices(x.shape[1])
    least, best = errors.sum(axis=0), np.zeros((len(folds), *xy[0].shape))
    for penalty in _PENALTIES:
        coef, change = np.empty_like(best), np.zeros(y.shape[1])
        for index, (own_xx, own_xy) in enumerate(zip(xx, xy, strict=True)):
            # coef = (XᵀX + penalty)⁻¹ XᵀY, on the other folds. The transpose spares LAPACK a copy.
            system = all_xx - own_xx
            system[diagonal] += penalty * unit
            _, coef[index], _ = dposv(system.T, all_xy - own_xy, lower=True, overwrite_a=True)
            change += np.einsum("dk,dk->k", coef[index], own_xx @ coef[index] - 2 * own_xy)
        totals = errors.sum(axis=0) + np.add.reduceat(change, starts)
        for number in np.flatnonzero(totals < least):
            least[number] = totals[number]
            best[..., blocks[number]] = coef[..., blocks[number]]
        if (totals > _OVERFITTED * least).all():
            break
    left = np.vstack([y[rows] - x[rows] @ fit for rows, fit in zip(folds, best, strict=True)])
    return np.add.reduceat(left**2, starts, axis=1)
