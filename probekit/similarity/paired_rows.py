"""Two arrays about the same rows, checked at the door and then read a batch at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.linalg import qr

from probekit.arrays import Floats, Ints, equal_rows, is_tensor, precision, to_numpy
from probekit.errors import ProbekitError
from probekit.linear.moments import COARSEST_PRECISION, MAX_WIDTH, Moments
from probekit.seeds import Draws, generator

_BATCH_VALUES = 2**21  # 16 MB of float64


class PairedRows:
    """Two arrays on the same rows. Neither is copied whole, so either may be memory-mapped.

    Attributes:
        used: The rows of positive weight. The others are never read.
        weights: One for each row, summing to 1.
        columns: Where each array stands in a batch, which holds the two side by side.
    """

    def __init__(self, x: Any, y: Any, weights: Any, names: tuple[str, str] = ("X", "Y")) -> None:
        self.names = names
        self.arrays = x, y = _matrix(names[0], x), _matrix(names[1], y)
        if len(x) != len(y):
            raise ProbekitError(
                f"{names[0]} has {len(x):,} rows and {names[1]} has {len(y):,}. Row i of each must "
                "describe the same input, so compute both on the same inputs."
            )
        self.weights = _shares(weights, len(x))
        self.used = np.flatnonzero(self.weights)
        if len(self.used) < 2:
            raise ProbekitError("One row cannot be compared. Give two or more of positive weight.")
        self.widths = x.shape[1], y.shape[1]
        self.columns = slice(0, x.shape[1]), slice(x.shape[1], sum(self.widths))
        self.epsilons = precision(x), precision(y)

    def read(self, rows: Ints) -> Floats:
        """Return some rows of both arrays, side by side."""
        return np.concatenate([self._part(side, rows) for side in (0, 1)], axis=1, dtype=np.float64)

    def narrowed(self) -> "PairedRows":
        """Shift and rotate each array into no more columns than there are rows.

        A measure that ignores shift and rotation then runs on a few rows of any width.
        """
        n = len(self.used)
        if max(self.widths) <= n or sum(min(width, n) for width in self.widths) > MAX_WIDTH:
            return self  # there is nothing to gain, or it is refused with its own widths
        x, y = (
            self._rotated(s) if self.widths[s] > n else self.arrays[s][self.used] for s in (0, 1)
        )
        return PairedRows(x, y, self.weights[self.used], self.names)

    def _rotated(self, side: int) -> Floats:
        """Return one array in the basis Q of X' = QR, which is R'. R is updated by columns."""
        n = len(self.used)
        r, size = np.empty((0, n)), max(n, _BATCH_VALUES // n)
        for start in range(0, self.widths[side], size):
            part = self._part(side, self.used, slice(start, start + size)).astype(np.float64)
            # A column that moves only by rounding is constant, which cannot be seen once shifted.
            noise = min(self.epsilons[side], COARSEST_PRECISION) * np.abs(part[0])
            part = (part - part[0]) * (part.std(axis=0) > noise)
            r = qr(np.vstack([r, part.T]), mode="r")[0][:n]
        return r.T

    def _part(self, side: int, rows: Ints, columns: slice = slice(0, None)) -> np.ndarray:
        part = to_numpy(self.arrays[side][rows, columns])
        if not np.isfinite(part).all():
            row, column = np.argwhere(~np.isfinite(part))[0]
            raise ProbekitError(
                f"{self.names[side]}[{rows[row]}, {columns.start + column}] is "
                f"{part[row, column]}. Every value must be finite: drop that row from both arrays, "
                "or give it a weight of 0."
            )
        return part

    def batches(self, rows: Ints | None = None) -> Iterator[tuple[Ints, Floats]]:
        rows = self.used if rows is None else rows
        size = max(256, _BATCH_VALUES // sum(self.widths))
        for start in range(0, len(rows), size):
            yield rows[start : start + size], self.read(rows[start : start + size])

    def moments(self, rows: Ints | None = None) -> Moments:
        """Return the moments of the two arrays, side by side."""
        joint = Moments.empty(sum(self.widths))
        with np.errstate(over="ignore", invalid="ignore"):
            for index, batch in self.batches(rows):
                joint.update(batch, None, self.weights[index])
        if not np.isfinite(joint.xx).all():
            raise ProbekitError(
                "The values are so large that their squares overflow. Rescale them."
            )
        return joint

    def repeats(self, columns: slice = slice(None)) -> Ints:
        """Number the used rows in order of first appearance, giving equal rows one number."""
        alike = equal_rows(batch[:, columns] for _, batch in self.batches())
        _, first, inverse = np.unique(alike, return_index=True, return_inverse=True)
        return np.argsort(np.argsort(first))[inverse]


def effective_rows(weights: np.ndarray) -> float:
    """Return how many equally weighted rows would average out as much noise (Kish)."""
    return float(weights.sum() ** 2 / (weights**2).sum())


def weighted_sample(weights: Floats, size: int, seed: int) -> tuple[Ints, Floats]:
    """Sample at most `size` rows, in order, with weights that stand for all the rows.

    This is the priority sampling of Duffield, Lund and Thorup.
    """
    if len(weights) <= size:
        return np.arange(len(weights)), weights
    priority = weights / (1 - generator(seed, Draws.ROW_SAMPLE).random(len(weights)))
    order = np.argsort(-priority)
    kept = np.sort(order[:size])
    return kept, np.maximum(weights[kept], priority[order[size]])


def _matrix(name: str, given: Any) -> Any:
    try:
        array = given if is_tensor(given) else np.asarray(given)
        is_real = to_numpy(array[:1] if array.ndim else array).dtype.kind in "biuf"
    except (ValueError, TypeError, RuntimeError):
        is_real = False
    if not is_real:
        raise ProbekitError(f"{name} must be a dense array or tensor of real numbers.")
    if array.ndim not in (1, 2) or 0 in array.shape:
        cure = " Merge sequences and positions with reshape(-1, width)." if array.ndim == 3 else ""
        raise ProbekitError(
            f"{name} must be laid out as [rows, columns], got shape {tuple(array.shape)}.{cure}"
        )
    return array[:, None] if array.ndim == 1 else array


def _shares(weights: Any, n: int) -> Floats:
    if weights is None:
        return np.full(n, 1 / n)
    weights = to_numpy(weights)
    is_real = weights.dtype.kind in "biuf"
    if not (is_real and weights.shape == (n,) and np.isfinite(weights).all()) or weights.min() < 0:
        raise ProbekitError(f"weights must be {n:,} finite numbers, none negative, one a row.")
    if not weights.any():
        raise ProbekitError("Every weight is zero. Give some rows a positive weight.")
    scaled = weights.astype(np.float64) / weights.max()
    return scaled / scaled.sum()
