"""The simpler things that a site must add to: the position, recent tokens, a linear function of
the tokens, and the next prediction.

A network holds many things at once, so beating a rival's score shows little. Instead, what the
rival explains is removed from both the site and the target, and the rest of the target must be
read better than untrained networks read it. Matching rows that share a window removes every
function of that window, so no test depends on the width of the site.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from scipy import sparse
from scipy.cluster.vq import kmeans, vq

from probekit.arrays import Floats, Ints
from probekit.data.folds import N_FOLDS
from probekit.evidence import context
from probekit.evidence.context import MAX_CONTROL_WIDTH, paired
from probekit.evidence.controls import HISTORY, NEXT_TOKEN, POSITION
from probekit.evidence.matching import SHORT_WINDOW, TOGETHER, Rival, Sample
from probekit.evidence.readouts.target_set import TargetSet
from probekit.evidence.targets import Target
from probekit.linear.conditional import Removal
from probekit.linear.moments import Moments
from probekit.linear.ridge import principal_axes
from probekit.processes.process import Process

_LEAST_MATCHED = 200  # rows that share a window with another past
_LEAST_VARYING = 20  # rows whose target differs from that of a match
_PREDICTION_CELLS = 32
_EXACT = 1e-14  # a share of the variance that only rounding leaves


def make_rivals(
    targets: TargetSet, process: Process | None, read_from_history: Callable[[str], Floats]
) -> list[Rival]:
    """Return the rivals that can be tested on these targets, the simplest first.

    `read_from_history` gives the history control's held-out predictions [R, k] of a target.
    """
    sample = Sample(targets)
    rivals = [
        *_position(sample),
        *_windows(sample),
        *_history(sample, read_from_history),
        *_next_prediction(sample, process),
    ]
    return [rival for rival in rivals if rival is not None]


def _position(sample: Sample) -> Iterator[Rival | None]:
    if not np.ptp(sample.position):
        return
    is_text = sample.targets.rows.unit == "text"
    if not is_text or sample.count_matched(sample.position) >= len(sample) / 2:
        yield sample.rival(POSITION.name, sample.position)
        return
    # Few texts have the very same length, so each is matched with the nearest in its fold.
    rival = sample.rival(POSITION.name, np.argsort(np.lexsort((sample.position, sample.fold))) // 3)
    yield rival and replace(rival, is_approximate=True)


def _windows(sample: Sample) -> Iterator[Rival]:
    """Yield ever longer windows, until each target is fixed or too few rows have a match."""
    left = {target.name: 1.0 for target in sample.targets.targets}  # by the last window, as a share

    def is_fixed(rival: Rival, name: str) -> bool:
        """A memory that only fades runs out of rows to show it, which is not being fixed."""
        had_varied = left[name] * len(rival.rows) >= _LEAST_VARYING
        return bool(had_varied and rival.remainders[name].share <= _EXACT)

    for size, window in enumerate(context.windows(sample.targets.rows), 1):
        cell = window[sample.index]
        with_position = paired(cell, sample.position)
        n_matched, n_with_position = map(sample.count_matched, (cell, with_position))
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
    sample: Sample, size: int, cell: Ints, columns: Floats | None, names: Collection[str]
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


def _history(sample: Sample, read_from_history: Callable[[str], Floats]) -> Iterator[Rival | None]:
    """Yield the linear function of the tokens, alone and with a table of a short window.

    A sum of simple things adds to each of them, so it takes the second to expose it.
    """
    rows = sample.targets.rows
    if (every := HISTORY.features(rows, None)) is None:
        return
    # Within one fold, tokens by position could name each sequence, and so fit any label on it.
    x = context.history(rows, by_position=False)
    room = len(sample) // (2 * N_FOLDS)  # a fit may take half of each fold's freedom
    position = _position_columns(sample.position, min(room // 4, 128))
    columns = sparse.hstack([x[sample.index], position], "csr")
    predicted = {t.name: read_from_history(t.name)[sample.index] for t in sample.targets.targets}

    def rivals_like(name: str, cell: Ints) -> Iterator[Rival | None]:
        if columns.shape[1] <= min(N_FOLDS * room, MAX_CONTROL_WIDTH):
            yield sample.rival(name, cell, columns, in_one_fit=columns.shape[1] > room)
            return
        # So many columns would fit anything, so the control's held-out predictions stand in.
        for target in sample.targets.targets:
            stand_in = _standardised(np.hstack([predicted[target.name], position]))
            rival = sample.rival(name, cell, stand_in, targets=[target])
            yield rival and replace(rival, is_stand_in=True)

    every = sparse.hstack([every[sample.index], position], "csr")
    for rival in filter(None, rivals_like(HISTORY.name, np.zeros(len(sample), np.int64))):
        for target in sample.targets.targets if every.shape != columns.shape else ():
            left = rival.remainders.get(target.name)
            if left and _is_linear(sample, target, every, predicted[target.name]):
                rival.remainders[target.name] = replace(left, share=0.0)
        yield rival
    windows = (window[sample.index] for window in islice(context.windows(rows), 1, SHORT_WINDOW))
    tables = [cell for cell in windows if len(np.unique(cell)) <= len(sample) / 4]
    if tables:
        yield from rivals_like(TOGETHER, tables[-1])


def _is_linear(sample: Sample, target: Target, columns: Any, predicted: Floats) -> bool:
    """Return whether least squares on all the rows at once fixes a target.

    It is tried only where the held-out predictions come near, and the rows leave it room.
    """
    values, one = target.expected(sample.index), np.zeros(len(sample), np.int64)
    variance = values.var(axis=0).sum()
    is_near = ((values - predicted) ** 2).mean(axis=0).sum() < variance / 2
    if not is_near or columns.shape[1] > min(len(sample) / 2, MAX_CONTROL_WIDTH):
        return False
    return bool(Removal(one, one, columns)(values).var(axis=0).sum() <= _EXACT**0.5 * variance)


def _next_prediction(sample: Sample, process: Process | None) -> Iterator[Rival | None]:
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
