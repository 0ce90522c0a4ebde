"""The controls that every score is shown beside.

Tables, figures, reports and sweeps all read `CONTROLS`. To add one, subclass `Control` and list it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from probekit.arrays import Floats, LazyRows
from probekit.data.rows import Rows
from probekit.processes.process import Process

HISTORY_TOKENS = 16
MAX_CONTROL_WIDTH = 2048
WHOLE_TOKENS = 2  # the history sees this many, whatever the vocabulary
COMMON_TOKENS = MAX_CONTROL_WIDTH // HISTORY_TOKENS
_LOG_FLOOR = 1e-12


class Control:
    """Something simpler than the model, scored by the same readout on the same folds.

    Attributes:
        name: Begins its columns, as in `history_r2`.
        label: What figures and prose call it.
        meaning: What it is and what it rules out, for the report.
        must_beat: Whether a site has to beat it to be `supported`.
    """

    name: str
    label: str
    meaning: str
    must_beat = False

    def features(self, rows: Rows, process: Process | None, size: int) -> Any:
        """An array or sparse matrix [R, d], or None where it cannot be made."""
        return None

    def sizes(self, rows: Rows, width: int) -> Sequence[int]:
        """The sizes to try beside a site of this width. The best is shown."""
        return (1,)


class Untrained(Control):
    """Its features are those of the networks in `untrained.py`."""

    name, label = "untrained", "untrained"
    meaning = (
        "the same network with each parameter's entries permuted, or freshly initialised, or as "
        "you passed it, whichever scores highest. It rules out random features of the input"
    )


class Shuffled(Control):
    """Its features are the site's own, so the readout scores it along with the site."""

    name, label = "shuffled", "shuffled"
    meaning = (
        "the site itself, with the targets shuffled. It rules out the readout inventing the shape, "
        "and is easy to beat"
    )


class History(Control):
    name, label, must_beat = "history", "history", True
    meaning = (
        f"the last {HISTORY_TOKENS} tokens, each one-hot, or fewer where the vocabulary is large. "
        "It rules out a linear function of the input"
    )

    def features(self, rows: Rows, process: Process | None, size: int) -> Any:
        if not rows.n_symbols:
            return None
        recent = rows.recent(slice(None), history_depth(rows))
        if has_rare_tokens(rows):
            counts = np.bincount(recent[:, 0], minlength=rows.n_symbols)
            earlier = recent[:, WHOLE_TOKENS:]
            earlier[~np.isin(earlier, np.argsort(-counts, kind="stable")[:COMMON_TOKENS])] = -1
        row, lag = np.nonzero(recent >= 0)
        shape = len(rows), recent.shape[1] * rows.n_symbols
        return _one_hot(row, lag * rows.n_symbols + recent[row, lag], shape)


class Ngram(Control):
    name, label = "ngram", "n-gram"
    meaning = "the best look-up table of recent tokens that would fit in the site"

    def features(self, rows: Rows, process: Process | None, size: int) -> Any:
        """The last `size` tokens as one one-hot. A shorter prefix has no entry."""
        if not rows.n_symbols:
            return None
        recent = rows.recent(slice(None), size)
        row = np.flatnonzero(recent[:, -1] >= 0)
        entry = recent[row] @ rows.n_symbols ** np.arange(size)
        return _one_hot(row, entry, (len(rows), rows.n_symbols**size))

    def sizes(self, rows: Rows, width: int) -> Sequence[int]:
        """The longest is not always best: it has entries that the training folds never fill."""
        return range(1, ngram_order(rows, width) + 1)


class CurrentToken(Control):
    name, label, must_beat = "token", "current token", True
    meaning = (
        "the current token alone, since a readout of the history may overfit. It rules out a "
        "label that the token gives away. For a process with few symbols the history is enough"
    )

    def features(self, rows: Rows, process: Process | None, size: int) -> Any:
        if process is not None and rows.n_symbols * HISTORY_TOKENS <= MAX_CONTROL_WIDTH:
            return None
        return NGRAM.features(rows, process, 1)


class NextToken(Control):
    name, label = "next_token", "next token"
    meaning = (
        "the true next-token probabilities and their logarithms. It rules out holding nothing but "
        "the next prediction"
    )

    def features(self, rows: Rows, process: Process | None, size: int) -> Any:
        if process is None or 2 * process.n_symbols > MAX_CONTROL_WIDTH:
            return None
        shape = len(rows), 2 * process.n_symbols
        return LazyRows(shape, lambda part: next_token_features(process, rows.beliefs[part]))


UNTRAINED, SHUFFLED = Untrained(), Shuffled()
HISTORY, NGRAM, NEXT_TOKEN, CURRENT_TOKEN = History(), Ngram(), NextToken(), CurrentToken()

CONTROLS: list[Control] = [SHUFFLED, UNTRAINED, HISTORY, NGRAM, NEXT_TOKEN, CURRENT_TOKEN]


def control_columns(measure: str = "r2") -> dict[str, str]:
    """Each control's label, by its column in a probe's table."""
    return {f"{control.name}_{measure}": control.label for control in CONTROLS}


def history_depth(rows: Rows) -> int:
    """How many tokens the history control sees."""
    if rows.vocabulary is not None:
        return min(HISTORY_TOKENS, rows.length)
    return min(
        HISTORY_TOKENS, rows.length, max(MAX_CONTROL_WIDTH // max(rows.n_symbols, 1), WHOLE_TOKENS)
    )


def has_rare_tokens(rows: Rows) -> bool:
    """Whether the history control tells only the commonest tokens apart, past the last few."""
    is_large = rows.vocabulary is not None and rows.n_symbols > COMMON_TOKENS
    return is_large and rows.length > WHOLE_TOKENS


def ngram_order(rows: Rows, width: int) -> int:
    """The largest n whose table is no wider than the site, and at least 1."""
    order, widest = 1, min(width, MAX_CONTROL_WIDTH)
    while order < rows.length and 1 < rows.n_symbols ** (order + 1) <= widest:
        order += 1
    return order


def next_token_features(process: Process, beliefs: Floats) -> Floats:
    chances = process.next_token_from(beliefs)
    return np.hstack([chances, np.log(np.maximum(chances, _LOG_FLOOR))])


def _one_hot(row: np.ndarray, column: np.ndarray, shape: tuple[int, int]) -> Any:
    if shape[1] > MAX_CONTROL_WIDTH:  # most of a large vocabulary never occurs
        seen, column = np.unique(column, return_inverse=True)
        shape = shape[0], max(len(seen), 1)
    return sparse.csr_array((np.ones(len(row)), (row, column)), shape)
