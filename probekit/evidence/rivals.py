"""The simpler things that a site must add to: the position, recent tokens, a linear function of
the tokens, and the next prediction.

A network holds many things at once, so beating a rival's score shows little. Instead, what the
rival explains is removed from both the site and the target, and the rest of the target must be
read better than untrained networks read it. Matching rows that share a window removes every
function of that window, so no test depends on the width of the site.

Dimensions: R rows, n rows of one rival, d features, k coordinates or classes, G groups.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from scipy import sparse
from scipy.cluster.vq import kmeans, vq

from probekit.arrays import Floats, Ints
from probekit.data.folds import MIN_GROUPS, N_FOLDS, deal
from probekit.evidence import context
from probekit.evidence.context import MAX_CONTROL_WIDTH, paired
from probekit.evidence.controls import HISTORY, NEXT_TOKEN, POSITION
from probekit.evidence.readouts.target_set import TargetSet
from probekit.evidence.statistics import NOTHING_LEFT
from probekit.evidence.targets import Target
from probekit.linear.conditional import Removal, held_out_errors
from probekit.linear.moments import Moments
from probekit.linear.ridge import principal_axes
from probekit.processes.process import Process
from probekit.seeds import Draws, generator

RivalName = int | str  # the size of a window, or a name

TOGETHER = "together"  # the linear function with a table of a short window
SHORT_WINDOW = 3
SAMPLE_ROWS = 8192  # the tests cost as much as a probe of this many rows each
_LEAST_MATCHED = 200  # rows that share a window with another past
_LEAST_FREEDOM = 30
_LARGE_CELL = 25  # rows, on average
_LEAST_VARYING = 20  # rows whose target differs from that of a match
_PREDICTION_CELLS = 32
_EXACT = 1e-14  # a share of the variance that only rounding leaves


@dataclass(frozen=True, eq=False)
class Remainder:
    """What a rival leaves of one target.

    Attributes:
        values: [n, k]
        baseline: Its sum of squares by group. [G]
        share: About what share of the target's variance that is.
        follows_belief: As in `Target`.
        has_faded: Whether a window leaves too little to test, without fixing the target outright.
    """

    values: Floats
    baseline: Floats
    share: float
    follows_belief: bool
    has_faded: bool = False

    @property
    def is_nothing(self) -> bool:
        return self.share <= 1 - NOTHING_LEFT


@dataclass(frozen=True, eq=False)
class Rival:
    """One rival, ready to be removed from any site.

    Attributes:
        rows: The rows that it is tested on, fold by fold. [n]
        group: Each one's unit for the jackknife. [n]
        remainders: What it leaves of each target that it is tested for.
        coverage: The share of the rows that could have a match and do.
        power: The independent rows that are left, as a share of those sampled.
        knows_position: Whether a window's rows were matched on their position too.
    """

    name: RivalName
    rows: Ints
    group: Ints
    removal: Removal
    remainders: dict[str, Remainder]
    coverage: float
    power: float
    knows_position: bool = False

    def is_fair(self, target: str, error: float) -> bool:
        """Return whether a site that leaves the share `error` can be asked to add to the rival.

        It cannot if the rival leaves nothing. Nor can it if a window leaves under a quarter of the
        site's own error, since a fading memory always has such a window.
        """
        left = self.remainders[target]
        if left.is_nothing or left.has_faded:
            return False
        if not isinstance(self.name, int) and self.name != TOGETHER:
            return True
        is_short = self.name in (TOGETHER, *range(SHORT_WINDOW + 1)) and not left.follows_belief
        return is_short or left.share >= error / 4

    def losses(self, x: np.ndarray, targets: Sequence[str]) -> dict[str, Floats]:
        """Return each target's held-out loss by group, from a site x [n, d] at `rows`."""
        values = [self.remainders[name].values for name in targets]
        edges = np.cumsum([0, *(v.shape[1] for v in values)])
        blocks = list(map(slice, edges[:-1], edges[1:]))
        errors = held_out_errors(self.removal(x), np.hstack(values), self.removal.folds, blocks)
        return {name: np.bincount(self.group, e) for name, e in zip(targets, errors.T, strict=True)}


def make_rivals(
    targets: TargetSet, process: Process | None, read_from_history: Callable[[str], Floats]
) -> list[Rival]:
    """Return the rivals that can be tested on these targets, the simplest first.

    `read_from_history` gives the history control's held-out predictions [R, k] of a target.
    """
    sample = _Sample(targets)
    rivals = [
        *_position(sample),
        *_windows(sample),
        *_history(sample, read_from_history),
        *_next_prediction(sample, process),
    ]
    return [rival for rival in rivals if rival is not None]


class _Sample:
    """The scored rows of some targets, or a sample of them drawn by weight.

    In a test each of these rows counts once. Whether a site knows more than a rival does not depend
    on how often a row occurs, and a few heavy rows would take most of the test's power.
    """

    def __init__(self, targets: TargetSet) -> None:
        self.targets, rows = targets, targets.rows
        # Priority sampling (Duffield, Lund and Thorup 2007). All targets share the draws, so that
        # their samples overlap and few activations are kept.
        draws = 1 - generator(targets.seed, Draws.RIVAL_ROWS).random(len(rows))
        priority = targets.scored_weight / draws
        threshold = np.sort(priority)[-SAMPLE_ROWS - 1] if len(rows) > SAMPLE_ROWS else 0.0
        self.index = np.flatnonzero(priority > threshold)
        self.weight = np.maximum(rows.weight[self.index], threshold)
        self.position, self.fold = rows.position[self.index], rows.fold[self.index]
        self.group = rows.group[self.index]
        # Matching ties the groups of a fold together, which matters where it has only a few.
        if len(np.unique(self.group)) < 4 * N_FOLDS:
            self.group = self.fold

    def __len__(self) -> int:
        return len(self.index)

    @cached_property
    def inputs(self) -> Ints:
        return context.inputs(self.targets.rows)[self.index]

    def has_match(self, cell: Ints) -> np.ndarray:
        """Return which rows share their cell with a row that had another input."""
        distinct = np.unique(paired(cell, self.inputs), return_index=True)[1]
        return np.asarray(np.bincount(cell[distinct])[cell] > 1)

    def rival(
        self,
        name: RivalName,
        cell: Ints,
        columns: Floats | None = None,
        *,
        targets: Sequence[Target] | None = None,
        eligible: np.ndarray | None = None,
        knows_position: bool = False,
    ) -> Rival | None:
        """Match the rows that share a cell, and fit the columns. None if too little is left.

        `eligible` marks the rows that could have a match. The rival fixes the target at the others.
        """
        matched, within_fold = self.has_match(cell), paired(cell, self.fold)
        taken = len(np.unique(within_fold[matched])) + N_FOLDS * _width(columns)
        n_cells, fold, group = len(np.unique(cell[matched])), self.fold, self.group
        if taken <= matched.sum() / 2 or n_cells < 2 * MIN_GROUPS:
            # A large cell may span the folds, since its mean tells next to nothing of any one row.
            if matched.sum() < _LARGE_CELL * n_cells:
                cell, matched = within_fold, self.has_match(within_fold)
        else:  # splitting cells this small among the folds would lose most matches
            group = np.cumsum(np.bincount(cell, matched) > 0)[cell]
            fold = deal(group, self.targets.seed)
        kept = np.flatnonzero(matched)
        kept = kept[np.argsort(fold[kept], kind="stable")]
        if len(np.unique(fold[kept])) < N_FOLDS:
            return None
        weight, rows = self.weight[kept], self.index[kept]
        removal = Removal(cell[kept], fold[kept], None if columns is None else columns[kept])
        if removal.freedom < _LEAST_FREEDOM:
            return None
        group = np.unique(group[kept], return_inverse=True)[1]
        eligible = np.full(len(self), True) if eligible is None else eligible | matched
        # The matched rows stand for all that are eligible, and the fit took some of their freedom.
        scale = self.weight[eligible].sum() / weight.sum() * len(kept) / removal.freedom

        def remainder(target: Target) -> Remainder:
            whole = target.expected(self.index)
            variance = self.weight @ (whole - np.average(whole, 0, self.weight)) ** 2
            values = removal(whole[kept])
            squares = np.einsum("nk,nk->n", values, values)
            share = scale * (weight @ squares) / (variance.sum() or 1.0)
            return Remainder(values, np.bincount(group, squares), share, target.follows_belief)

        remainders = {t.name: remainder(t) for t in targets or self.targets.targets}
        coverage, power = len(kept) / eligible.sum(), removal.freedom / len(self)
        return Rival(name, rows, group, removal, remainders, coverage, power, knows_position)


def _width(columns: Floats | None) -> int:
    return 0 if columns is None else columns.shape[1]


def _position(sample: _Sample) -> Iterator[Rival | None]:
    if np.ptp(sample.position):
        yield sample.rival(POSITION.name, sample.position)


def _windows(sample: _Sample) -> Iterator[Rival]:
    """Yield ever longer windows, until each target is fixed or too few rows have a match."""
    left = {target.name: 1.0 for target in sample.targets.targets}  # by the last window, as a share

    def is_fixed(rival: Rival, name: str) -> bool:
        """A memory that only fades runs out of rows to show it, which is not being fixed."""
        had_varied = left[name] * len(rival.rows) >= _LEAST_VARYING
        return bool(had_varied and rival.remainders[name].share <= _EXACT)

    for size, window in enumerate(context.windows(sample.targets.rows), 1):
        cell = window[sample.index]
        with_position = paired(cell, sample.position)
        n_matched, n_with_position = (sample.has_match(c).sum() for c in (cell, with_position))
        if n_matched < _LEAST_MATCHED or not left:
            return
        joint = None
        if n_with_position >= _LEAST_MATCHED:
            joint = _window(sample, size, with_position, None, left)
        rival = joint
        if joint is None or n_with_position < n_matched / 2:
            columns = _position_columns(sample.position, n_matched // 50)
            rival = _window(sample, size, cell, columns, left)
        if rival is None:
            return
        # Where matching on the position too loses most rows, it can still show a target is fixed.
        fixed = [name for name in left if joint and is_fixed(joint, name) > is_fixed(rival, name)]
        if joint and fixed:
            yield replace(joint, remainders={name: joint.remainders[name] for name in fixed})
        for name in fixed:
            del left[name], rival.remainders[name]
        for name, remainder in list(rival.remainders.items()):
            squares = np.einsum("nk,nk->n", remainder.values, remainder.values)
            is_varying = np.count_nonzero(squares > 1e-9 * squares.max()) >= _LEAST_VARYING
            if is_varying and not remainder.is_nothing:
                left[name] = remainder.share
                continue
            rival.remainders[name] = replace(remainder, has_faded=not is_fixed(rival, name))
            del left[name]
        yield rival


def _window(
    sample: _Sample, size: int, cell: Ints, columns: Floats | None, names: Collection[str]
) -> Rival | None:
    """Make a window's rival. Without `columns` for the position, the cells know it."""
    rows = sample.targets.rows
    return sample.rival(
        size,
        cell,
        columns,
        targets=[target for target in sample.targets.targets if target.name in names],
        eligible=(sample.position >= size) | (not rows.is_causal) | (rows.length == 1),
        knows_position=columns is None and bool(np.ptp(sample.position)),
    )


def _position_columns(position: Ints, most: int) -> Floats:
    """Return a basis of piecewise linear functions of the position, exact if `most` allows."""
    seen, rank = np.unique(position, return_inverse=True)
    knots = np.linspace(0, len(seen) - 1, max(min(len(seen), most), 2))
    return np.asarray(1 - np.abs(rank[:, None] - knots) / (knots[1] or 1.0)).clip(min=0)


def _history(sample: _Sample, read_from_history: Callable[[str], Floats]) -> Iterator[Rival | None]:
    """Yield the linear function, and then that together with a table of a short window.

    A sum of simple things adds to each of them, so it takes the second to expose it.
    """
    rows = sample.targets.rows
    if (every := HISTORY.features(rows, None)) is None:
        return
    # Within one fold, tokens by position could name each sequence, and so fit any label on it.
    x = context.history(rows, by_position=False)
    cells = {HISTORY.name: np.zeros(len(sample), np.int64)}
    for window in islice(context.windows(rows), 1, SHORT_WINDOW):
        if len(np.unique(window[sample.index])) <= len(sample) / 4:
            cells[TOGETHER] = window[sample.index]
    room = len(sample) // (2 * N_FOLDS)  # a fit may take half of each fold's freedom
    position = _position_columns(sample.position, min(room // 4, 128))
    columns = sparse.hstack([x[sample.index], position], "csr")
    predicted = {t.name: read_from_history(t.name)[sample.index] for t in sample.targets.targets}
    if columns.shape[1] <= room:
        rivals = [sample.rival(name, cell, columns) for name, cell in cells.items()]
    else:  # so many columns would fit anything, so the control's held-out predictions stand in
        rivals = [
            sample.rival(
                name, cell, _standardised(np.hstack([predicted[t.name], position])), targets=[t]
            )
            for t in sample.targets.targets
            for name, cell in cells.items()
        ]
    every = sparse.hstack([every[sample.index], position], "csr")
    for rival in filter(None, rivals):
        for target in sample.targets.targets if rival.name == HISTORY.name else ():
            left = rival.remainders.get(target.name)
            if (
                left
                and not left.is_nothing
                and _is_linear(sample, target, every, predicted[target.name])
            ):
                rival.remainders[target.name] = replace(left, share=0.0)
    yield from rivals


def _is_linear(sample: _Sample, target: Target, columns: Any, predicted: Floats) -> bool:
    """Return whether least squares on all the rows at once fixes a target.

    It is tried only where the held-out predictions come near, and the rows leave it room.
    """
    values, one = target.expected(sample.index), np.zeros(len(sample), np.int64)
    variance = values.var(axis=0).sum()
    is_near = ((values - predicted) ** 2).mean(axis=0).sum() < variance / 2
    if not is_near or columns.shape[1] > min(len(sample) / 2, MAX_CONTROL_WIDTH):
        return False
    return bool(Removal(one, one, columns)(values).var(axis=0).sum() <= _EXACT**0.5 * variance)


def _next_prediction(sample: _Sample, process: Process | None) -> Iterator[Rival | None]:
    """Remove a piecewise linear function, since a bent copy of a prediction beats a linear one."""
    if process is None or 2 * process.n_symbols > MAX_CONTROL_WIDTH:
        return
    chances = process.next_token_from(sample.targets.rows.beliefs[sample.index])
    distinct, cell = np.unique(chances.round(10), axis=0, return_inverse=True)
    if len(distinct) <= 2 * _PREDICTION_CELLS:
        yield sample.rival(NEXT_TOKEN.name, cell.ravel())
        return
    points = (chances - chances.mean(axis=0)) @ principal_axes(Moments.of(chances))[1]
    n_cells = int(np.clip(len(sample) // (2 * N_FOLDS * points.shape[1]), 1, _PREDICTION_CELLS))
    spread = np.unique(points, axis=0)  # sorted, so that evenly spaced ones start k-means well
    centres = spread[np.linspace(0, len(spread) - 1, n_cells).astype(int)]
    cell = vq(points, kmeans(points, centres)[0])[0].astype(np.int64)
    slopes = np.eye(n_cells)[cell][:, :, None] * _standardised(points)[:, None]
    yield sample.rival(NEXT_TOKEN.name, cell, slopes.reshape(len(sample), -1))


def _standardised(columns: Floats) -> Floats:
    return (columns - columns.mean(axis=0)) / (columns.std(axis=0) + 1e-12)
