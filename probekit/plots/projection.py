"""One flat view of a set of beliefs, shared by the readouts that are drawn beside them."""

from collections.abc import Iterable, Sequence

import numpy as np
from matplotlib.colors import hsv_to_rgb, to_rgb
from numpy.typing import ArrayLike, NDArray
from scipy.spatial.distance import pdist

from probekit.plots.style import users_colours

_CORNER_COLOURS = ("#0050C8", "#E03C00", "#E8C800")
_MAX_CORNER_LABELS = 12
_MARGIN = 0.13
_WIDEST_MARGIN = 0.6  # so that one wild readout does not shrink every panel
_FEW = 60  # distinct values, up to which each is shown by itself
_TOUCHING = 0.01  # the distance at which two dots merge, as a share of the largest distance

Limits = tuple[NDArray[np.float64], NDArray[np.float64]]  # lower left and upper right


class Projection:
    """Chosen from the true values [n, k] alone, so that it cannot flatter a readout.

    Distributions over three states fill a triangle, and one-hot states are the corners of a
    polygon. Anything else is shown by its two principal components; if it has only one, the
    other axis is each point's position in its sequence. Where there are few distinct values, as
    with RRXOR's 36 beliefs, each has its own colour, and the view turns if one would hide another.

    Attributes:
        which: Where each distinct value has its own colour, the number of each row's value.
    """

    def __init__(
        self,
        truth: ArrayLike,
        labels: Sequence[str] | None = None,
        position: ArrayLike | None = None,
    ) -> None:
        values = np.asarray(truth, dtype=float)
        n, k = values.shape
        self.corners: NDArray[np.float64] | None = None
        self.which: NDArray[np.intp] | None = None
        self.labels = [str(index) for index in range(k)] if labels is None else list(labels)
        self._mean, self._height = np.zeros(k), np.zeros(n)
        self.is_to_scale = True
        is_distribution = values.min() > -1e-9 and np.allclose(values.sum(axis=1), 1)
        if is_distribution and (k == 3 or (k > 3 and np.allclose(values.max(axis=1), 1))):
            angles = np.pi / 2 + 2 * np.pi * np.arange(k) / k
            self._axes = self.corners = np.column_stack([np.cos(angles), np.sin(angles)])
            self.axis_labels = ("", "")
        else:
            self._fit_components(values, is_distribution, position)
        xy = self(values)
        extent = xy if self.corners is None else self.corners
        low, high = extent.min(axis=0), extent.max(axis=0)
        span = np.where(high > low, high - low, 1.0)
        self.limits = low - _MARGIN * span, high + _MARGIN * span
        if self.corners is not None and k == 3:
            mix = values
        else:
            u, v = ((xy - low) / span).T
            v = v * self.is_to_scale
            mix = np.column_stack([(1 - u) * (1 - v), u * (1 - v), v])
        theirs = list(dict.fromkeys(users_colours() or ()))[:3]
        pure = [to_rgb(colour) for colour in (theirs if len(theirs) == 3 else _CORNER_COLOURS)]
        self.colours = (mix @ pure).clip(0, 1)
        if self.which is not None and len(theirs) < 3:
            self.colours = _distinct_colours(self.which)

    def limits_round(self, clouds: Iterable[ArrayLike]) -> Limits:
        """Return the view's corners, moved out far enough to show these readouts whole."""
        xy, (low, high) = np.vstack([self(values) for values in clouds]), self.limits
        pad, most = 0.03 * (high - low), (_WIDEST_MARGIN - _MARGIN) * (high - low)
        return (
            np.fmin(low, np.fmax(xy.min(axis=0) - pad, low - most)),
            np.fmax(high, np.fmin(xy.max(axis=0) + pad, high + most)),
        )

    @property
    def corner_labels(self) -> list[str]:
        """Empty where there are no corners, or too many to name."""
        has_room = self.corners is not None and len(self.corners) <= _MAX_CORNER_LABELS
        return self.labels if has_room else []

    def _fit_components(
        self, values: NDArray[np.float64], is_distribution: bool, position: ArrayLike | None
    ) -> None:
        k = values.shape[1]
        varying = np.flatnonzero(np.ptp(values, axis=0) > 1e-9)
        centred = values - values.mean(axis=0)
        variances, axes = np.linalg.eigh(centred.T @ centred)
        is_flat = k == 1 or variances[-2] <= 1e-12 * variances[-1]
        if is_flat:
            column = varying[0] if len(varying) else 0
            self._axes = np.column_stack([np.eye(k)[column], np.zeros(k)])
            self._height = np.asarray(range(len(values)) if position is None else position, float)
            name = f"P({self.labels[column]})" if is_distribution else f"Coordinate {column}"
            self.axis_labels, self.is_to_scale = (name, "Position"), False
        elif len(varying) == 2:
            self._axes = np.eye(k)[:, varying]
            self.axis_labels = (
                f"Coordinate {self.labels[varying[0]]}",
                f"Coordinate {self.labels[varying[1]]}",
            )
        else:
            self._mean, self._axes = values.mean(axis=0), axes[:, :-3:-1]
            self._axes = self._axes * np.sign(self._axes[np.abs(self._axes).argmax(axis=0), [0, 1]])
            name = "Component"
            distinct, which = np.unique(values.round(6), axis=0, return_inverse=True)
            if len(distinct) <= _FEW:
                self.which = which.ravel()
                if (turned := _plane_that_parts(distinct, self._axes)) is not None:
                    wider_first = np.argsort(-(centred @ turned).var(axis=0))
                    self._axes, name = turned[:, wider_first], "Direction"
            first, second = ((centred @ self._axes) ** 2).sum(axis=0) / variances.sum()
            self.axis_labels = (f"{name} 1 ({first:.0%})", f"{name} 2 ({second:.0%})")

    def __call__(self, values: ArrayLike) -> NDArray[np.float64]:
        """Points [n, 2] for values [n, k] of the same rows as the truth."""
        xy = (np.asarray(values) - self._mean) @ self._axes
        xy[:, 1] += self._height
        return xy


def _plane_that_parts(
    points: NDArray[np.float64], usual: NDArray[np.float64]
) -> NDArray[np.float64] | None:
    """Return the plane [k, 2] that keeps the nearest two points furthest apart, of many tried.

    None if the usual plane hides no point, or if some are too close for any plane to part them.
    """
    apart = pdist(points)
    touching = _TOUCHING * apart.max()
    if pdist(points @ usual).min() > touching or apart.min() < touching:
        return None
    _, spreads, directions = np.linalg.svd(points - points.mean(axis=0), full_matrices=False)
    span = directions[spreads > 1e-4 * spreads[0]][:4].T  # more would show less of the variance
    planes = span @ np.linalg.qr(np.random.default_rng(0).normal(size=(2000, span.shape[1], 2)))[0]
    best = max(planes, key=lambda plane: pdist(points @ plane).min())
    return best if pdist(points @ best).min() > touching else None


def _distinct_colours(which: NDArray[np.intp]) -> NDArray[np.float64]:
    """Return a colour for each number: evenly spaced hues, with adjacent ones in other shades."""
    count = which.max() + 1
    # Steps of the golden ratio deal the hues out, so that successive numbers are far apart.
    hue = np.argsort(np.arange(count) * 0.618034 % 1).argsort()[which]
    shades = np.array([(0.95, 0.85), (0.9, 0.5), (0.5, 0.95)])  # saturation and brightness
    return hsv_to_rgb(np.column_stack([hue / count, shades[hue % 3]]))
