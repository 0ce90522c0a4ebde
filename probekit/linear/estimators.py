"""The scikit-learn face of the readouts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from probekit.arrays import Floats, Ints, is_tensor, precision, to_numpy
from probekit.errors import ProbekitError, require_int, require_number
from probekit.linear.moments import Moments
from probekit.linear.ridge import PENALTIES, Readout, RidgePath, best_penalty, cross_validated

_BATCH_ROWS = 4096
_KEPT_TYPES = (np.float64, np.float32, np.float16)


class _AffineProbe(MultiOutputMixin, RegressorMixin, BaseEstimator):
    coef_: Floats
    intercept_: Floats

    def predict(self, X: ArrayLike) -> Floats:
        """The readout of X [n, d]."""
        check_is_fitted(self)
        features = self._validated(X, reset=False)
        return features @ self.coef_.T + self.intercept_

    def _validated(self, *arrays: Any, **options: Any) -> Any:
        arrays = tuple(to_numpy(array) if is_tensor(array) else array for array in arrays)
        try:
            return validate_data(self, *arrays, dtype=_KEPT_TYPES, **options)
        except ValueError as error:
            raise ProbekitError(str(error)) from error

    def _rows(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, Floats]:
        X, y = self._validated(X, y, multi_output=True, y_numeric=True)
        weights = np.ones(len(X)) if sample_weight is None else to_numpy(sample_weight)
        weights = np.full(len(X), weights) if weights.ndim == 0 else weights
        if weights.shape != (len(X),) or not np.isfinite(weights).all() or (weights < 0).any():
            raise ProbekitError(
                f"sample_weight must be {len(X)} finite weights, none negative, one for each row."
            )
        if not weights.any():
            raise ProbekitError("Every sample weight is zero. Give some row a positive weight.")
        return X, y, weights.astype(np.float64)

    def _keep(self, readout: Readout, flat: bool = False) -> Self:
        self.coef_ = readout.coef[:, 0] if flat else readout.coef.T
        self.intercept_ = readout.intercept[0] if flat else readout.intercept
        self.n_features_in_ = len(readout.coef)
        return self


class LinearProbe(_AffineProbe):
    """Affine least squares, without the directions that are below the input's precision.

    Attributes:
        coef_: [targets, features]
        intercept_: [targets]
    """

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the map from X [n, d] to y [n, k] or [n]."""
        features, targets, weights = self._rows(X, y, sample_weight)
        moments = _moments(features, targets, weights, np.flatnonzero(weights), X)
        return self._keep(RidgePath(moments).readout(0.0), flat=targets.ndim == 1)


class RidgeProbe(_AffineProbe):
    """Ridge regression that chooses its penalty on held-out groups of rows.

    Args:
        alpha: A fixed penalty in the units of scikit-learn's `Ridge`. Nothing is chosen then.
        penalties: The penalties to choose from, relative to the features' mean variance.
        folds: How many folds to choose across.
        seed: Deals the groups into folds.

    Attributes:
        coef_: [targets, features]
        intercept_: [targets]
        penalty_: The penalty used, relative to the mean variance.
        alpha_: The same penalty in the units of `Ridge`.
    """

    def __init__(
        self,
        alpha: float | None = None,
        *,
        penalties: Sequence[float] = PENALTIES,
        folds: int = 5,
        seed: int = 0,
    ) -> None:
        self.alpha = alpha
        self.penalties = penalties
        self.folds = folds
        self.seed = seed

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Fit the map from X [n, d] to y [n, k] or [n].

        Rows of one group stay in one fold. Without `groups`, identical rows of X do.
        """
        features, targets, weights = self._rows(X, y, sample_weight)
        used = np.flatnonzero(weights)
        if self.alpha is None:
            parts = self._deal(features, groups, used)
            folds = [_moments(features, targets, weights, part, X) for part in parts]
            whole, penalty = Moments.merged(folds), self._choose(folds)
        else:
            alpha = require_number("alpha", self.alpha)
            whole = _moments(features, targets, weights, used, X)
            penalty = alpha / (_alpha_per_penalty(whole) or 1.0)
        self.penalty_, self.alpha_ = penalty, penalty * _alpha_per_penalty(whole)
        return self._keep(RidgePath(whole).readout(penalty), flat=targets.ndim == 1)

    @classmethod
    def _fitted(cls, readout: Readout, alpha_per_penalty: float) -> Self:
        probe = cls()
        probe.penalty_ = float(readout.penalty[0])
        probe.alpha_ = probe.penalty_ * alpha_per_penalty
        return probe._keep(readout)

    def _choose(self, folds: list[Moments]) -> float:
        penalties = [require_number("Each penalty", penalty) for penalty in self.penalties]
        if not penalties:
            raise ProbekitError("penalties is empty. Give at least one, or leave it out.")
        if len(folds) == 1:  # every row is the same, so no penalty changes the fit
            return penalties[0]
        return float(best_penalty(cross_validated(folds, penalties), penalties, [slice(None)])[0])

    def _deal(self, features: NDArray[Any], groups: Any, used: Ints) -> list[Ints]:
        rng = np.random.default_rng(require_int("seed", self.seed, 0))
        labels = _row_hashes(features) if groups is None else to_numpy(groups)
        if labels.shape != (len(features),):
            raise ProbekitError(f"groups must hold one label for each of {len(features)} rows.")
        names, group = np.unique(labels[used], return_inverse=True)
        if groups is not None and len(names) < 2:
            raise ProbekitError("Choosing a penalty needs two groups or more. Or pass alpha=.")
        n_folds = min(require_int("folds", self.folds, 2), len(names))
        fold = rng.permutation(len(names))[group] % n_folds
        return [used[fold == index] for index in range(n_folds)]


def _alpha_per_penalty(moments: Moments) -> float:
    return float(np.trace(moments.xx) / len(moments.xx))


def _moments(x: NDArray[Any], y: NDArray[Any], weights: Floats, rows: Ints, given: Any) -> Moments:
    y = y.reshape(len(y), -1)
    moments = Moments.empty(x.shape[1], y.shape[1])
    for start in range(0, len(rows), _BATCH_ROWS):
        batch = rows[start : start + _BATCH_ROWS]
        moments.update(x[batch], y[batch], weights[batch])
    if is_tensor(given):  # bfloat16 had to be widened on the way in
        moments.epsilon = precision(given)
    return moments


def _row_hashes(x: NDArray[Any]) -> NDArray[np.uint64]:
    mixers = np.random.default_rng(0).integers(2**63, size=x.shape[1], dtype=np.uint64) * 2 + 1
    hashes = []
    for start in range(0, len(x), _BATCH_ROWS // 16):
        bits = np.array(x[start : start + _BATCH_ROWS // 16], dtype=np.float64).view(np.uint64)
        bits ^= bits >> np.uint64(32)  # round numbers differ in their high bits alone
        hashes.append(bits @ mixers)
    return np.concatenate(hashes)
