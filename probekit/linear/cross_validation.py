"""Ridge regression across folds, with the penalty chosen on rows that it was not fitted on.

Dimensions: d features, k targets, p penalties.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, Protocol

import numpy as np

from probekit.arrays import Floats, Ints
from probekit.linear.moments import Moments
from probekit.linear.ridge import PENALTIES, AffineMap, HeldOut, RidgePath
from probekit.threads import parallel_map


class Folds(Protocol):
    """Features and targets, kept so that any folds can be left out of a fit."""

    @property
    def held_out(self) -> Sequence[HeldOut]: ...
    def path(self, without: Collection[int] = ()) -> RidgePath: ...
    def covariance_with(self, targets: slice) -> Floats:
        """Of the features with some targets, over every row. [d, k]"""


@dataclass(frozen=True, eq=False)
class FoldMoments:
    """The moments of each fold. The last part holds the rows that only train, whose fold is -1."""

    parts: list[Moments]

    @classmethod
    def empty(cls, n_folds: int, width: int, n_targets: int = 0) -> FoldMoments:
        return cls([Moments.empty(width, n_targets) for _ in range(n_folds + 1)])

    def update(self, x: Any, y: Floats, weights: Floats, fold: Ints) -> None:
        for index, members in members_by_fold(fold):
            self.parts[index].update(x[members], y[members], weights[members])

    def select(self, x: slice = slice(None), y: slice = slice(None)) -> FoldMoments:
        return FoldMoments([part.select(x, y) for part in self.parts])

    @property
    def held_out(self) -> list[Moments]:
        return self.parts[:-1]

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(np.diag(part.xx)).all() for part in self.parts)

    def merged(self, without: Collection[int] = ()) -> Moments:
        return Moments.merged(part for i, part in enumerate(self.parts) if i not in without)

    def path(self, without: Collection[int] = ()) -> RidgePath:
        return RidgePath.of(self.merged(without))

    def covariance_with(self, targets: slice) -> Floats:
        whole = self.select(y=targets).merged()
        return whole.xy / whole.weight


def members_by_fold(fold: Ints) -> Iterator[tuple[int, Any]]:
    """Each fold with its rows: a slice where they are contiguous, so that nothing is copied."""
    for index in np.unique(fold).tolist():
        rows = np.flatnonzero(fold == index)
        yield index, slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] < len(rows) else rows


@dataclass(frozen=True, eq=False)
class CrossValidation:
    """For each fold, a fit on the others.

    Attributes:
        paths: Each fold's fit, at any penalty.
        maps: The same at its chosen penalty.
        errors: The held-out squared error of `maps`, over all folds. [k]
        penalty: The best over all folds, for a last fit on every row. [k]
        last: That fit's path, if `refit` asked for it.
    """

    paths: list[RidgePath]
    maps: list[AffineMap]
    errors: Floats
    penalty: Floats
    last: RidgePath | None


def cross_validate(
    folds: Folds,
    blocks: Sequence[slice] = (slice(None),),
    *,
    nested: bool = True,
    refit: bool = False,
    penalties: Sequence[float] = PENALTIES,
) -> CrossValidation:
    """Fit the targets in `blocks`: the leading columns, in runs that each share a penalty.

    With `nested`, a fold has no say even in its own penalty. Without it the penalty is the best on
    the held-out folds, which takes a third of the work and can only flatter the fit.
    """
    tests, targets, grid = folds.held_out, slice(blocks[-1].stop), np.asarray(penalties)

    def fit_without(held: tuple[int, ...]) -> tuple[RidgePath | None, list[Floats]]:
        path = folds.path(held)
        errors = [path.errors(tests[index], penalties, targets) for index in held]
        return (path if len(held) < 2 else None), errors

    # A fit without two folds serves the inner loops of both.
    pairs = list(combinations(range(len(tests)), 2)) if nested else []
    singles = [(index,) for index in range(len(tests))]
    fits = list(parallel_map(fit_without, [*[()] * refit, *singles, *pairs]))
    last = fits.pop(0)[0] if refit else None
    paths = [path for path, _ in fits if path is not None]
    outer = np.array([errors[0] for _, errors in fits[: len(tests)]])
    inner = np.zeros_like(outer) if nested else np.broadcast_to(outer.sum(axis=0), outer.shape)
    for (a, b), (_, (on_a, on_b)) in zip(pairs, fits[len(tests) :], strict=True):
        inner[a] += on_b
        inner[b] += on_a
    chosen = np.array([_best(errors, blocks) for errors in inner])
    return CrossValidation(
        paths,
        [path.fit(grid[best], targets) for path, best in zip(paths, chosen, strict=True)],
        np.take_along_axis(outer, chosen[:, None], axis=1).sum(axis=(0, 1)),
        grid[_best(outer.sum(axis=0), blocks)],
        last,
    )


def _best(errors: Floats, blocks: Sequence[slice]) -> Ints:
    """For each target, the index of the penalty with the least error over its block."""
    chosen = np.empty(errors.shape[1], np.int64)
    for block in blocks:
        chosen[block] = errors[:, block].sum(axis=1).argmin()
    return chosen
