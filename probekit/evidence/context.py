"""The tokens that a row's activations could depend on, in the forms that controls and rivals use.

For a causal model those are the row's prefix. For one that looks both ways, its whole sequence.
Dimensions: R rows, V symbols.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from probekit.arrays import Ints
from probekit.data.holdout import piece_bounds
from probekit.data.prefixes import prefix_ids
from probekit.data.rows import Rows

HISTORY_TOKENS = 16
MAX_CONTROL_WIDTH = 2048
WHOLE_TOKENS = 2  # the history sees this many, whatever the vocabulary
COMMON_TOKENS = MAX_CONTROL_WIDTH // HISTORY_TOKENS
_MAX_BAG_VALUES = 2**23  # rows × symbols; past this, the bag counts only the commonest symbols


def nearest_tokens(rows: Rows, count: int) -> Ints:
    """Return the `count` symbols nearest each row, its own first, and -1 past an end. [R, count]"""
    order = np.arange(count)
    steps = -order if rows.is_causal else (order + 1) // 2 * (-1) ** order  # 0, -1, 1, -2, 2, ...
    cells = rows.cell[:, None] + steps
    start, stop = (rows.offsets[rows.sequence + end, None] for end in (0, 1))
    symbols = _symbols(rows)[cells.clip(0, len(rows.tokens) - 1)]
    return np.where((cells >= start) & (cells < stop), symbols, -1)


def windows(rows: Rows) -> Iterator[Ints]:
    """Yield, for k = 1, 2, ..., a number for each row's last k tokens. [R]

    Where the model looks both ways, the window also has the next k - 1.
    """
    if not rows.n_symbols:
        return
    longest, per_step = min(HISTORY_TOKENS, rows.length), 1 if rows.is_causal else 2
    window = np.zeros(len(rows), np.int64)
    for index, symbol in enumerate(nearest_tokens(rows, 1 + per_step * (longest - 1)).T):
        window = paired(window, symbol + 1)
        if index % per_step == 0:
            yield window


def window_words(size: int, rows: Rows) -> str:
    """Name a window of `windows` in a sentence."""
    if size == 1:
        return {"word": "the current word", "text": "the last token"}.get(
            rows.unit, "the current token"
        )
    return f"the last {size} tokens" if rows.is_causal else f"the {2 * size - 1} nearest tokens"


def paired(first: Ints, second: Ints) -> Ints:
    """Number the distinct pairs of two arrays of numbers that are not negative."""
    return np.unique(first * (second.max(initial=0) + 1) + second, return_inverse=True)[1]


def inputs(rows: Rows) -> Ints:
    """Return a number for each row, which it shares only with rows that had the same input."""
    if rows.length == 1 or not rows.n_symbols:
        return np.arange(len(rows))  # what else such a row has seen is not known
    return tokens_seen(rows)


def tokens_seen(rows: Rows) -> Ints:
    """Return a number for each row's tokens and its position among them."""
    return paired(prefix_ids(rows.tokens, rows.offsets)[rows.last_seen], rows.position)


def history(rows: Rows, by_position: bool = True) -> Any:
    """Return the features of a linear function of the tokens.

    They are the nearest tokens, each one-hot, and each symbol's count in all the context. A label
    may also weigh a token by its position, so `by_position` adds those one-hots where they are few
    enough.
    """
    nearest, is_large = nearest_tokens(rows, history_depth(rows)), rows.n_symbols > COMMON_TOKENS
    commonest = np.argsort(-np.bincount(_symbols(rows), minlength=rows.n_symbols), kind="stable")
    if has_rare_tokens(rows):
        farther = nearest[:, WHOLE_TOKENS:]
        farther[~np.isin(farther, commonest[:COMMON_TOKENS])] = -1
    row, lag = np.nonzero(nearest >= 0)
    column, width = lag * rows.n_symbols + nearest[row, lag], nearest.shape[1] * rows.n_symbols
    if width > MAX_CONTROL_WIDTH:  # most of a large vocabulary never occurs at most lags
        seen, column = np.unique(column, return_inverse=True)
        width = len(seen)
    parts = [sparse.csr_array((np.ones(len(row)), (row, column)), (len(rows), width))]
    if is_large and rows.unit == "text":  # each context is a whole sequence, so none is left out
        tokens = np.ones(len(rows.tokens)), _symbols(rows), rows.offsets
        parts.append(sparse.csr_array(tokens, (len(rows.origin), rows.n_symbols))[rows.sequence])
        parts[-1].sum_duplicates()
    elif rows.length > HISTORY_TOKENS or (rows.length > 1 and (is_large or not rows.is_causal)):
        counts = _counts(rows, np.sort(commonest[: max(_MAX_BAG_VALUES // len(rows), 1)]))
        if not is_large:  # so that they are not all nearly the position, which is hard to fit
            seen = counts.sum(axis=1, keepdims=True)
            counts = np.hstack([counts - seen / rows.n_symbols, seen / rows.length])
        parts.append(sparse.csr_array(counts))
    is_narrow = rows.length * rows.n_symbols <= MAX_CONTROL_WIDTH // 2
    is_small = rows.length * len(rows) <= _MAX_BAG_VALUES // 2
    if by_position and rows.symbols is not None and is_narrow and is_small:
        start = rows.offsets[rows.sequence]
        row, position, _ = piece_bounds(rows.last_seen + 1 - start, 1)
        column = position * rows.n_symbols + rows.symbols[start[row] + position]
        parts.append(sparse.csr_array((np.ones(len(row)), (row, column))))
    return sparse.hstack(parts, format="csr", dtype=float)


def history_depth(rows: Rows) -> int:
    """Return how many tokens the history sees one by one."""
    depth = min(HISTORY_TOKENS, rows.length if rows.is_causal else 2 * rows.length - 1)
    if rows.symbols is not None:
        return depth
    return min(depth, max(MAX_CONTROL_WIDTH // max(rows.n_symbols, 1), WHOLE_TOKENS))


def has_rare_tokens(rows: Rows) -> bool:
    """Return whether the history tells only the commonest tokens apart, past the nearest few."""
    is_large = rows.symbols is not None and rows.n_symbols > COMMON_TOKENS
    return is_large and rows.length > WHOLE_TOKENS


def _symbols(rows: Rows) -> Ints:
    return rows.tokens if rows.symbols is None else rows.symbols


def _counts(rows: Rows, counted: Ints) -> np.ndarray:
    """Return how often each of some symbols occurs in each row's context. [R, counted]"""
    start, stop = rows.offsets[rows.sequence], rows.last_seen + 1
    # Count between the edges of all contexts, so that a context is a difference of running sums.
    edges, ends = np.unique([start, stop], return_inverse=True)
    after = np.searchsorted(edges, np.arange(len(rows.tokens)), side="right")
    shape = len(edges) + 1, rows.n_symbols
    between = sparse.csc_array((np.ones(len(after), np.int32), (after, _symbols(rows))), shape)
    before = between[:, counted].toarray().cumsum(axis=0, dtype=np.int32)
    first, last = ends.reshape(2, -1)
    return before[last] - before[first]
