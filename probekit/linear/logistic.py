"""Multinomial logistic regression, with the penalty chosen across folds.

The objective is the weighted mean log-loss plus penalty/2 times the squared coefficients. The fits
of all folds are solved together, since they multiply the same features.

Dimensions: R rows, d features, C classes, F fits solved together.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import softmax

from probekit.arrays import Floats, Ints, precision, to_numpy
from probekit.linear.moments import Moments
from probekit.linear.ridge import AffineMap, above_rounding, principal_axes

# Penalties are powers of ten, in units of a typical variance.
_WEAKEST_POWER = -8
_BELOW_LEAST = -3  # in units of the least variance, if that is weaker still
_SAME_LOSS, _OVERFITTED = 1.005, 1.5  # as ratios to the least held-out loss
_RISEN, _MEMORISED = 1.1, 0.2  # the held-out loss over its least, and the fitted loss over that
_BATCH_VALUES = 2**19  # features or logits held at once, to stay in the cache
_PATH_STEPS = 60  # at each penalty, starting from the fit at the one before
_PATH_TOLERANCE = 1e-4
_SEPARATED = 1e-4  # of the starting loss; a weaker penalty would change nothing


class Design:
    """Features made ready for the optimiser: dense ones are turned onto their principal axes.

    A rotation leaves the penalty as it was, and makes the problem's curvature nearly diagonal.
    """

    def __init__(self, x: Any, weights: Floats, dtype: Any = np.float32) -> None:
        self.width, self.dtype = x.shape[1], dtype
        if sparse.issparse(x):
            self.mean, self.axes, self.x = np.zeros(self.width), None, x.astype(dtype)
            own = self.variances = x.multiply(x).T @ weights / weights.sum()
        else:
            parts = list(_batches(x.shape[0], self.width // 8))
            find = _axes_of_few_rows if x.shape[0] < self.width else _axes_of_many_rows
            self.mean, own, self.variances, self.axes = find(x, weights, parts)
            turn = self.axes.astype(dtype)
            self.x = np.empty((x.shape[0], len(self.variances)), dtype)
            for part in parts:
                self.x[part] = (to_numpy(x[part]) - self.mean).astype(dtype) @ turn
        # The median, since a language model has a few coordinates that dwarf the rest.
        varying = own[own > 1e-12 * own.max(initial=0)]
        self.typical_variance = float(np.median(varying)) if len(varying) else 1.0
        self.least_variance = float(varying.min(initial=self.typical_variance))

    @property
    def penalties(self) -> Floats:
        """The penalties to try, strongest first. For one-hots of rare tokens they start higher."""
        spread = self.variances.max(initial=0) / self.typical_variance if self.axes is None else 1
        strongest = np.ceil(np.log10(np.clip(spread, 10, 1000)))
        # The class may lie in coordinates far smaller than most, as in sites side by side.
        least = 1 if self.axes is None else self.least_variance / self.typical_variance
        weakest = min(_WEAKEST_POWER, np.floor(np.log10(least)) + _BELOW_LEAST)
        return 10.0 ** np.arange(strongest, weakest - 1, -1) * self.typical_variance

    def on_features(self, fit: Floats, penalty: float) -> AffineMap:
        """Return the map from the original features to the logits, for a fit [C, r + 1]."""
        coef = fit[:, :-1].T if self.axes is None else self.axes @ fit[:, :-1].T
        return AffineMap(coef, fit[:, -1] - self.mean @ coef, np.full(len(fit), penalty))


def _axes_of_many_rows(x: Any, weights: Floats, parts: list[slice]) -> tuple[Floats, ...]:
    """Return the features' means and variances, and the principal variances and axes."""
    moments = Moments.empty(x.shape[1])
    for part in parts:
        moments.update(x[part], None, weights[part])
    if not np.isfinite(moments.xx).all():
        raise FloatingPointError
    return moments.mean_x, np.diag(moments.covariance), *principal_axes(moments)


def _axes_of_few_rows(x: Any, weights: Floats, parts: list[slice]) -> tuple[Floats, ...]:
    """Return the same from the rows' inner products, which are fewer than the covariance."""
    x, share = to_numpy(x[:]), weights / weights.sum()
    if not np.isfinite(x).all():
        raise FloatingPointError
    mean = share @ x
    scaled = np.sqrt(share)[:, None] * (x - mean)
    variances, vectors = np.linalg.eigh(scaled @ scaled.T)
    own = np.einsum("nd,nd->d", scaled, scaled)
    real = above_rounding(variances, (own + mean**2).mean(), precision(x))
    return mean, own, variances[real], scaled.T @ (vectors[:, real] / np.sqrt(variances[real]))


@dataclass(frozen=True, eq=False)
class Problem:
    """Several fits of one label, which differ in the weights of their rows.

    Attributes:
        classes: [R]
        weights: [F, R], each line summing to 1.
    """

    design: Design
    classes: Ints
    n_classes: int
    weights: Floats

    def start(self) -> Floats:
        """Return fits [F, C, r + 1] that ignore the features. The last entry is the intercept."""
        fits = np.zeros((len(self.weights), self.n_classes, self.design.x.shape[1] + 1))
        shares = [np.bincount(self.classes, line, self.n_classes) for line in self.weights]
        fits[..., -1] = np.log(np.array(shares) + 0.1 / len(self.classes))
        return fits

    def logits(self, fits: Floats, rows: Any) -> np.ndarray:
        """Return each fit's logits at some rows. [F, C, rows]"""
        flat = fits.reshape(-1, fits.shape[-1]).astype(self.design.dtype)
        logits = np.ascontiguousarray(flat[:, :-1] @ self.design.x[rows].T) + flat[:, -1:]
        return logits.reshape(*fits.shape[:2], -1)

    def loss(self, fits: Floats) -> tuple[float, Floats]:
        """Return the sum of the fits' mean log-losses, and its gradient."""
        total, gradient = 0.0, np.zeros_like(fits).reshape(-1, fits.shape[-1])
        width = len(gradient) if self.design.axes is None else max(gradient.shape)
        for rows in _batches(len(self.classes), width):
            logits, classes = self.logits(fits, rows), self.classes[rows]
            each, weights = np.arange(len(classes)), self.weights[:, rows]
            logits -= logits.max(axis=1, keepdims=True)
            of_truth = logits[:, classes, each]
            # Clipped, since arithmetic on numbers too small to be normal is very slow.
            chances = np.exp(np.maximum(logits, -40, out=logits), out=logits)
            sums = chances.sum(axis=1)
            total += float((weights * (np.log(sums) - of_truth)).sum())
            chances *= (weights / sums).astype(chances.dtype)[:, None]
            chances[:, classes, each] -= weights
            errors = chances.reshape(len(gradient), -1)
            gradient[:, :-1] += errors @ self.design.x[rows]
            gradient[:, -1] += errors.sum(axis=1)
        return total, gradient.reshape(fits.shape)

    def solve(self, penalty: float, start: Floats, steps: int, tolerance: float) -> Floats:
        """Minimise by L-BFGS, in coordinates scaled so that each has about the same curvature."""
        at_start = [self.loss(start)]  # the optimiser asks for this first, too
        first = max(at_start[0][0] / len(start), 1e-12)
        curvature = min(first, 1.0) / self.n_classes
        scale = np.append(curvature * self.design.variances + penalty, curvature) ** -0.5
        scale *= first**0.5

        def objective(flat: Floats) -> tuple[float, Floats]:
            fits = flat.reshape(start.shape) * scale
            loss, gradient = at_start.pop() if at_start else self.loss(fits)
            gradient[..., :-1] += penalty * fits[..., :-1]
            loss += penalty / 2 * float((fits[..., :-1] ** 2).sum())
            return loss / first, (gradient * scale / first).ravel()

        options = {"maxiter": steps, "ftol": tolerance, "gtol": 1e-12}
        flat = (start / scale).ravel()
        found = minimize(objective, flat, jac=True, method="L-BFGS-B", options=options)
        return found.x.reshape(start.shape) * scale


@dataclass(frozen=True, eq=False)
class HeldOutClasses:
    """Each row's probabilities from the fit that left out its fold, and the penalty to refit at."""

    probabilities: Floats  # [R, C]
    penalty: float
    mean_fit: Floats  # [1, C, r + 1], a good start for that
    fits: list[Floats]  # [C, r + 1] for each fold: those that gave `probabilities`


def cross_validate_classes(
    design: Design,
    classes: Ints,
    n_classes: int,
    weights: Floats,
    fold: Ints,
    *,
    own_penalties: bool = False,
) -> HeldOutClasses:
    """Weaken the penalty step by step, until the held-out log-loss stops falling.

    With `own_penalties`, each fold takes the penalty that is best on the other folds. Without it
    all take the best overall, which can only flatter the fit.
    """
    n_folds, each = int(fold.max()) + 1, np.arange(len(classes))
    fitted = weights * (fold != np.arange(n_folds)[:, None])
    problem = Problem(design, classes, n_classes, fitted / fitted.sum(axis=1)[:, None])
    members = [np.flatnonzero(np.maximum(fold, 0) == index) for index in range(n_folds)]

    def held_out(fits: Any) -> Floats:
        chances = np.empty((len(classes), n_classes))
        for fit, rows in zip(fits, members, strict=True):
            chances[rows] = softmax(problem.logits(fit[None], rows)[0].T.astype(float), axis=1)
        # A class that a fold never saw costs about what one row among all of them would.
        return np.maximum(chances, 1 / chances.size, out=chances)

    penalties: list[float] = []
    path: list[Floats] = []
    losses: list[np.ndarray] = []

    def fit_at(penalty: float, start: Floats) -> Floats:
        """Fit at one more penalty, and return the held-out loss at each so far."""
        penalties.append(penalty)
        path.append(problem.solve(penalty, start, _PATH_STEPS, _PATH_TOLERANCE))
        surprise = -weights * (fold >= 0) * np.log(held_out(path[-1])[each, classes])
        losses.append(np.bincount(np.maximum(fold, 0), surprise, n_folds))
        return np.sum(losses, axis=1)

    for penalty in design.penalties:
        totals = fit_at(penalty, path[-1] if path else problem.start())
        fitted_loss = problem.loss(path[-1])[0] / n_folds * weights[fold >= 0].sum()
        if _is_path_done(design, penalty, totals, fitted_loss):
            break
    best = int(totals.argmin())
    if 0 < best < len(totals) - 1:  # a tenfold step can miss the least loss by a few percent
        beside = best - 1 if totals[best - 1] < totals[best + 1] else best + 1
        if totals[beside] > _SAME_LOSS * totals[best]:
            between = (penalties[best] * penalties[beside]) ** 0.5
            totals = fit_at(between, (path[best] + path[beside]) / 2)
            best = int(totals.argmin())
    chosen = (totals[:, None] - losses).argmin(axis=0) if own_penalties else [best] * n_folds
    fits = [path[step][index] for index, step in enumerate(chosen)]
    return HeldOutClasses(
        held_out(fits), float(penalties[best]), path[best].mean(axis=0, keepdims=True), fits
    )


def _is_path_done(design: Design, penalty: float, totals: Floats, fitted_loss: float) -> bool:
    """Return whether no weaker penalty can help.

    The loss may rise and fall again, where large directions mislead and a small one tells. It
    cannot once the fit has learned its own rows by heart, since nothing then draws it to that one.
    """
    last, smallest = totals[-1], design.variances.min(initial=np.inf)
    if last < _SEPARATED * totals[0] or last > _OVERFITTED * totals.min():
        return True
    if last > _RISEN * totals.min() and fitted_loss < _MEMORISED * last:
        return True
    if (design.axes is None or penalty < 0.1 * smallest) and last > _SAME_LOSS * totals.min():
        return True
    return bool(penalty < 0.01 * smallest and len(totals) > 1 and _SAME_LOSS * last > totals[-2])


def fit_classes(
    design: Design,
    classes: Ints,
    n_classes: int,
    weights: Floats,
    penalty: float,
    start: Floats | None = None,
) -> AffineMap:
    """Fit the map to the logits on every row. From a `start`, it is only as exact as that."""
    problem = Problem(design, classes, n_classes, weights[None] / weights.sum())
    if start is not None:
        fit = problem.solve(penalty, start, _PATH_STEPS, _PATH_TOLERANCE)
    else:
        rough = problem.solve(penalty, problem.start(), _PATH_STEPS, _PATH_TOLERANCE)
        fit = problem.solve(penalty, rough, 2000, 1e-15)
    return design.on_features(fit[0] - fit[0].mean(axis=0), penalty)


def _batches(n_rows: int, width: int) -> Iterator[slice]:
    step = max(256, _BATCH_VALUES // max(width, 1))
    return (slice(start, start + step) for start in range(0, n_rows, step))
