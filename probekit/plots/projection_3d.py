"""One view in three dimensions of a set of beliefs, shared by the readouts drawn beside them."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
from numpy.typing import ArrayLike

from probekit.arrays import Floats

# Corners at a distance of 1 from their middle.
_TETRAHEDRON = (
    np.array([[8**0.5, 0, -1], [-(2**0.5), 6**0.5, -1], [-(2**0.5), -(6**0.5), -1], [0, 0, 3]]) / 3
)


class Projection3D:
    """Chosen from the true values [n, k] alone, and scaled so that they lie within 1 of the origin.

    Distributions over four states fill a tetrahedron. Anything else is shown by its three principal
    components, all to one scale.

    Attributes:
        shares: The share of the variance along each of the three leading components.
        lines: The edges of the tetrahedron, or else the three axes. Each is its two ends.
        labels: The name of each corner or axis, with its place.
    """

    def __init__(self, truth: ArrayLike, labels: Sequence[str] | None = None) -> None:
        values = np.asarray(truth, dtype=float)
        k, mean = values.shape[1], values.mean(axis=0)
        variances, axes = np.linalg.eigh((values - mean).T @ (values - mean))
        variances, axes = variances[::-1].clip(min=0), axes[:, :-4:-1]
        self.shares = np.pad(variances / (variances.sum() or 1), (0, 3))[:3]
        if k == 4 and values.min() > -1e-9 and np.allclose(values.sum(axis=1), 1):
            self._mean, self._axes = np.zeros(k), _TETRAHEDRON
            names = [str(index) for index in range(k)] if labels is None else labels
            self.lines = [np.array(ends) for ends in combinations(_TETRAHEDRON, 2)]
            self.labels = list(zip(names, 1.1 * _TETRAHEDRON, strict=True))
        else:
            axes = axes * np.sign(axes[np.abs(axes).argmax(axis=0), range(axes.shape[1])])
            axes = np.pad(axes, ((0, 0), (0, 3 - axes.shape[1])))
            self._mean, self._axes = mean, axes / reach((values - mean) @ axes)
            self.lines, self.labels = principal_axes_3d(self.shares)
        self.colours = colours_by_place(self(values))

    @property
    def has_depth(self) -> bool:
        """Whether a flat view leaves something out."""
        return bool(self.shares[2] > 1e-9)

    def __call__(self, values: ArrayLike) -> Floats:
        """Points [n, 3] for values [n, k]."""
        return (np.asarray(values) - self._mean) @ self._axes


def principal_axes_3d(
    shares: Floats | None = None,
) -> tuple[list[Floats], list[tuple[str, Floats]]]:
    """Three lines through the origin, and their labels."""
    names = [f"PC {i + 1}" + ("" if shares is None else f" ({shares[i]:.0%})") for i in range(3)]
    lines = [np.array([-end, end]) for end in np.eye(3)]
    # Each is named at the end that is nearer at first.
    return lines, list(zip(names, np.diag([1.1, -1.1, 1.1]), strict=True))


def reach(points: Floats) -> float:
    """How far the farthest of some points is from the origin, or 1 if they are all there."""
    return float(np.linalg.norm(points, axis=1).max()) or 1.0


def colours_by_place(points: Floats) -> Floats:
    """Red, green and blue for points [n, 3], so that points apart in any direction differ."""
    span = np.ptp(points, axis=0)
    places = (points - points.min(axis=0)) / np.where(span > 1e-6 * span.max(), span, np.inf)
    return np.array([0.02, 0.12, 0.1]) + places * [0.93, 0.66, 0.85]
