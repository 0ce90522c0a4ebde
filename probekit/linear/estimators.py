"""The scikit-learn face of the readouts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from probekit.arrays import Floats, Ints, equal_rows, is_tensor, to_numpy
from probekit.data.folds import deal, numbered_groups
from probekit.errors import ProbekitError, require_int, require_number
from probekit.linear.cross_validation import FoldMoments, cross_validate
from probekit.linear.logistic import Design, cross_validate_classes, fit_classes
from probekit.linear.moments import Moments
from probekit.linear.ridge import PENALTIES, AffineMap, RidgePath

_BATCH_ROWS = 4096
_KEPT_TYPES = (np.float64, np.float32, np.float16)


class _AffineProbe(BaseEstimator):
    coef_: Floats
    intercept_: Floats

    def _apply(self, X: ArrayLike) -> Floats:
        check_is_fitted(self)
        features = self._validated(X, reset=False)
        return features @ self.coef_.T + self.intercept_

    def _validated(self, *arrays: Any, **options: Any) -> Any:
        arrays = tuple(to_numpy(array) if is_tensor(array) else array for array in arrays)
        try:
            return validate_data(self, *arrays, dtype=_KEPT_TYPES, **options)
        except ValueError as error:
            raise ProbekitError(str(error)) from error

    def _rows(
        self, X: Any, y: Any, sample_weight: Any, numeric: bool = True
    ) -> tuple[Any, Any, Floats]:
        X, y = self._validated(X, y, multi_output=numeric, y_numeric=numeric)
        weights = np.ones(len(X)) if sample_weight is None else to_numpy(sample_weight)
        weights = np.full(len(X), weights) if weights.ndim == 0 else weights
        if weights.shape != (len(X),) or not np.isfinite(weights).all() or (weights < 0).any():
            raise ProbekitError(
                f"sample_weight must be {len(X)} finite weights, none negative, one for each row."
            )
        if not weights.any():
            raise ProbekitError("Every sample weight is zero. Give some row a positive weight.")
        return X, y, weights.astype(np.float64)

    def fitted_state(self) -> dict[str, Any]:
        """Return what fitting set, as plain data from which `fitted_probe` remakes the probe."""
        return {name: value for name, value in vars(self).items() if name.endswith("_")}

    def _keep(self, readout: AffineMap, flat: bool = False) -> Self:
        self.coef_ = readout.coef[:, 0] if flat else readout.coef.T
        self.intercept_ = readout.intercept[0] if flat else readout.intercept
        self.n_features_in_ = len(readout.coef)
        return self


class _Regression(MultiOutputMixin, RegressorMixin, _AffineProbe):
    def predict(self, X: ArrayLike) -> Floats:
        """The readout of X [n, d]."""
        return self._apply(X)


class LinearProbe(_Regression):
    """Affine least squares, without the directions that are only rounding.

    Attributes:
        coef_: [targets, features]
        intercept_: [targets]
    """

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the map from X [n, d] to y [n, k] or [n]."""
        features, targets, weights = self._rows(X, y, sample_weight)
        moments = _moments(features, targets, weights, np.flatnonzero(weights))
        return self._keep(RidgePath.of(moments).fit(0.0), flat=targets.ndim == 1)


class RidgeProbe(_Regression):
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
            fold = _folds(features, groups, used, self.folds, self.seed)
            parts = [used[fold == index] for index in range(fold.max() + 1)]
            folds = [_moments(features, targets, weights, part) for part in parts]
            whole, penalty = Moments.merged(folds), self._choose(folds)
        else:
            alpha = require_number("alpha", self.alpha)
            whole = _moments(features, targets, weights, used)
            penalty = alpha / (_alpha_per_penalty(whole) or 1.0)
        self.penalty_, self.alpha_ = penalty, penalty * _alpha_per_penalty(whole)
        return self._keep(RidgePath.of(whole).fit(penalty), flat=targets.ndim == 1)

    @classmethod
    def _fitted(cls, readout: AffineMap, alpha_per_penalty: float) -> Self:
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
        parts = FoldMoments([*folds, Moments.empty(*folds[0].xy.shape)])
        return float(cross_validate(parts, nested=False, penalties=penalties).penalty[0])


class LogisticProbe(ClassifierMixin, _AffineProbe):
    """Multinomial logistic regression that chooses its penalty on held-out groups of rows.

    Args:
        C: A fixed penalty, as in scikit-learn's `LogisticRegression`. Nothing is chosen then.
        folds: How many folds to choose across.
        seed: Deals the groups into folds.

    Attributes:
        classes_: The classes, sorted.
        coef_: [classes, features], or [1, features] for two classes.
        intercept_: [classes], or [1].
        C_: The penalty used, in the units of `C`.
    """

    def __init__(self, C: float | None = None, *, folds: int = 5, seed: int = 0) -> None:
        self.C = C
        self.folds = folds
        self.seed = seed

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Fit the classes y [n] from X [n, d].

        Rows of one group stay in one fold. Without `groups`, identical rows of X do.
        """
        features, labels, weights = self._rows(X, y, sample_weight, numeric=False)
        check_classification_targets(labels)
        used = np.flatnonzero(weights)
        names, classes = np.unique(labels[used], return_inverse=True)
        if len(names) < 2:
            raise ProbekitError("y holds only one class, so there is nothing to tell apart.")
        weights, total = weights[used], float(weights.sum())
        design = Design(features[used], weights, np.float64)
        if self.C is not None:
            penalty = _penalty_times_c(len(names), total) / require_number("C", self.C, 1e-300)
        elif (fold := _folds(features, groups, used, self.folds, self.seed)).any():
            penalty = cross_validate_classes(design, classes, len(names), weights, fold).penalty
        else:
            penalty = 1.0  # every row is the same, so no penalty changes the fit
        fitted = fit_classes(design, classes, len(names), weights, penalty)
        return self._keep_logits(fitted, names, total)

    def decision_function(self, X: ArrayLike) -> Floats:
        """The logits [n, classes], or for two classes the log-odds [n] of the second."""
        logits = self._apply(X)
        return logits[:, 0] if len(self.classes_) == 2 else logits

    def predict_proba(self, X: ArrayLike) -> Floats:
        """The probability of each class. [n, classes]"""
        logits = self._apply(X).astype(np.float64)
        return softmax(np.pad(logits, ((0, 0), (len(self.classes_) - logits.shape[1], 0))), axis=1)

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """The likeliest class of each row."""
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

    def _keep_logits(self, fitted: AffineMap, names: NDArray[Any], total_weight: float) -> Self:
        self.classes_ = names
        self.C_ = _penalty_times_c(len(names), total_weight) / float(fitted.penalty[0])
        if len(names) == 2:
            fitted = AffineMap(np.diff(fitted.coef), np.diff(fitted.intercept), fitted.penalty)
        return self._keep(fitted)


def fitted_probe(state: Mapping[str, Any]) -> RidgeProbe | LogisticProbe:
    """Make a fitted probe from its `fitted_state`."""
    probe = LogisticProbe() if "classes_" in state else RidgeProbe()
    for name, value in state.items():
        setattr(probe, name, value)
    return probe


def _penalty_times_c(n_classes: int, total_weight: float) -> float:
    """For two classes scikit-learn penalises one vector, the difference of our two."""
    return (2 if n_classes == 2 else 1) / total_weight


def _folds(features: NDArray[Any], groups: Any, used: Ints, n_folds: int, seed: int) -> Ints:
    named = equal_rows([features]) if groups is None else numbered_groups(groups, len(features))
    names, group = np.unique(named[used], return_inverse=True)
    if groups is not None and len(names) < 2:
        raise ProbekitError("Choosing a penalty needs two groups or more. Or fix the penalty.")
    return deal(group, require_int("seed", seed, 0), require_int("folds", n_folds, 2))


def _alpha_per_penalty(moments: Moments) -> float:
    return float(np.trace(moments.xx) / len(moments.xx))


def _moments(x: NDArray[Any], y: NDArray[Any], weights: Floats, rows: Ints) -> Moments:
    y = y.reshape(len(y), -1)
    moments = Moments.empty(x.shape[1], y.shape[1])
    for start in range(0, len(rows), _BATCH_ROWS):
        batch = rows[start : start + _BATCH_ROWS]
        moments.update(x[batch], y[batch], weights[batch])
    return moments
