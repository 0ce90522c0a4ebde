"""Ridge regression on one-hot features that are too many for a covariance.

Dimensions: R rows, d features, k targets.
"""

from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from probekit.arrays import Floats, Ints

# Relative to the variance of a feature that one row has, so the same grid fits any vocabulary.
_PENALTIES = (1000, 100, 10, 3, 1, 0.1, 1e-3)
_MAX_STEPS = 200


def held_out_predictions(x: Any, y: Floats, weights: Floats, fold: Ints, n_folds: int) -> Floats:
    """Each row of x [R, d] read by the fit that left out its fold, at the best penalty. [R, k]"""
    unit, coefs = np.median(weights[weights > 0]), np.zeros((n_folds, x.shape[1], y.shape[1]))
    best, least = np.zeros_like(y), np.inf
    for penalty in _PENALTIES:
        predicted = np.empty_like(y)
        for index in range(n_folds):
            fitted, rows = weights * (fold != index), np.maximum(fold, 0) == index
            coefs[index], intercept = _solve(x, y, fitted, penalty * unit, coefs[index])
            predicted[rows] = x[rows] @ coefs[index] + intercept
        error = (weights * (fold >= 0)) @ ((predicted - y) ** 2).sum(axis=1)
        if error > least:
            break
        best, least = predicted, error
    return best


def _solve(x: Any, y: Floats, weights: Floats, penalty: float, start: Floats) -> tuple[Floats, ...]:
    """By conjugate gradients, with x centred only implicitly so that it stays sparse."""
    total, size = weights.sum(), start.size
    mean_x, mean_y = x.T @ weights / total, weights @ y / total
    diagonal = x.multiply(x).T @ weights - total * mean_x**2 + penalty

    def normal(flat: Floats) -> Floats:
        coef = flat.reshape(start.shape)
        return (x.T @ (weights[:, None] * (x @ coef - mean_x @ coef)) + penalty * coef).ravel()

    def precondition(flat: Floats) -> Floats:
        return (flat.reshape(start.shape) / diagonal[:, None]).ravel()

    system, inverse = (LinearOperator((size, size), f, dtype=float) for f in (normal, precondition))
    right = (x.T @ (weights[:, None] * (y - mean_y))).ravel()
    flat, _ = cg(system, right, start.ravel(), rtol=1e-5, maxiter=_MAX_STEPS, M=inverse)
    coef = flat.reshape(start.shape)
    return coef, mean_y - mean_x @ coef
