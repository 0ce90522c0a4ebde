"""Features made from the tokens alone, which a site has to beat."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy import sparse

from probekit.arrays import Floats
from probekit.processes.process import Process
from probekit.processes.rows import Rows

HISTORY_TOKENS = 16
MAX_CONTROL_WIDTH = 2048
_BATCH_ROWS = 8192
_LOG_FLOOR = 1e-12

# Called once for each pass. Yields a slice of the rows, and their features [m, d] by name.
Stream = Callable[[], Iterator[tuple[slice, dict[str, Any]]]]


def history_depth(n_symbols: int, length: int) -> int:
    """How many tokens the history control sees: 16, unless the alphabet makes that too wide."""
    return min(HISTORY_TOKENS, length, MAX_CONTROL_WIDTH // n_symbols)


def ngram_order(n_symbols: int, length: int, width: int) -> int:
    """The largest n whose table is no wider than the site, and at least 1."""
    order = 1
    while order < length and n_symbols ** (order + 1) <= min(width, MAX_CONTROL_WIDTH):
        order += 1
    return order


def history_features(rows: Rows, part: slice, n_symbols: int) -> Any:
    """The last tokens, each one-hot."""
    recent = rows.recent(part, history_depth(n_symbols, rows.length))
    row, lag = np.nonzero(recent >= 0)
    shape = (len(recent), recent.shape[1] * n_symbols)
    return sparse.csr_array((np.ones(len(row)), (row, lag * n_symbols + recent[row, lag])), shape)


def ngram_features(rows: Rows, part: slice, n_symbols: int, order: int) -> Any:
    """The last `order` tokens as one one-hot. A shorter prefix has no entry."""
    recent = rows.recent(part, order)
    row = np.flatnonzero(recent[:, -1] >= 0)
    entry = recent[row] @ n_symbols ** np.arange(order)
    return sparse.csr_array((np.ones(len(row)), (row, entry)), (len(recent), n_symbols**order))


def next_token_features(process: Process, beliefs: Floats) -> Floats:
    """The true next-token probabilities, and their logarithms."""
    chances = process.next_token_from(beliefs)
    return np.hstack([chances, np.log(np.maximum(chances, _LOG_FLOOR))])


def stream_of(name: str, features: Callable[[slice], Any], n_rows: int) -> Stream:
    parts = [slice(start, start + _BATCH_ROWS) for start in range(0, n_rows, _BATCH_ROWS)]
    return lambda: ((part, {name: features(part)}) for part in parts)
