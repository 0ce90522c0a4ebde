"""The controls that every score is shown beside.

Tables, figures, reports and sweeps all read `CONTROLS`. To add one, subclass `Control` and list it.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np

from probekit.arrays import Floats, Ints, LazyRows
from probekit.data.rows import Rows
from probekit.evidence import context
from probekit.evidence.context import COMMON_TOKENS, HISTORY_TOKENS, MAX_CONTROL_WIDTH
from probekit.processes.process import Process

_LOG_FLOOR = 1e-12


class Control:
    """Something simpler than the model, scored on the same rows and folds.

    A subclass gives either `features`, for the site's own kind of readout, or `tables`.

    Attributes:
        name: Begins its columns, as in `history_r2`.
        label: What tables and figures call it.
        words: What a sentence calls it.
        meaning: What it is and what it rules out, for the report.
    """

    name: str
    label: str
    words: str
    meaning: str

    def features(self, rows: Rows, process: Process | None) -> Any:
        """Return an array or sparse matrix [R, d], or None where it cannot be made."""
        return None

    def tables(self, rows: Rows, process: Process | None) -> Iterable[Ints]:
        """Return each row's entry [R] in ever finer look-up tables. The best of them is shown."""
        return ()


class Untrained(Control):
    """Its features are those of the networks in `untrained.py`."""

    name, label, words = "untrained", "untrained", "an untrained network"
    meaning = (
        "the same network with each parameter's entries permuted, or freshly initialised, or as "
        "you passed it, whichever scores highest. It rules out random features of the input"
    )


class Shuffled(Control):
    """Its features are the site's own, so the readout scores it along with the site."""

    name, label, words = "shuffled", "shuffled", "a readout of shuffled targets"
    meaning = (
        "the site itself, with the targets shuffled. It rules out the readout inventing the shape, "
        "and is easy to beat"
    )


class Position(Control):
    name, label, words = "position", "position", "the position"
    meaning = "the mean at each position. It rules out a target that only follows the clock"

    def tables(self, rows: Rows, process: Process | None) -> Iterable[Ints]:
        return [rows.position] if np.ptp(rows.position) else []


class History(Control):
    name, label, words = "history", "history", "a linear function of the tokens"
    meaning = (
        f"the last {HISTORY_TOKENS} tokens, each one-hot, and how often each symbol has occurred. "
        f"In a large vocabulary, only the {COMMON_TOKENS} commonest are one-hot past the last two. "
        "It rules out a linear function of the input"
    )

    def features(self, rows: Rows, process: Process | None) -> Any:
        return context.history(rows) if rows.n_symbols and rows.length > 1 else None


class Ngram(Control):
    name, label, words = "ngram", "n-gram", "a table of recent tokens"
    meaning = (
        "the best look-up table of recent tokens, which falls back on fewer tokens for an entry "
        "that it has seldom seen"
    )

    def tables(self, rows: Rows, process: Process | None) -> Iterable[Ints]:
        # In sample, a table of whole prefixes would be the targets themselves.
        return context.windows(rows) if rows.length > 1 and rows.split != "none" else ()


class CurrentToken(Control):
    name, label, words = "token", "current token", "the current token"
    meaning = (
        "the mean for the current token. It rules out a label that the token gives away. For a "
        "process with few symbols the n-gram table is enough"
    )

    def tables(self, rows: Rows, process: Process | None) -> Iterable[Ints]:
        is_shown = process is None or rows.n_symbols > COMMON_TOKENS
        return islice(context.windows(rows), 1) if is_shown else ()


class Embedding(Control):
    """Its features are the network's, so they come with the activations. See `embeddings.py`."""

    name, label, words = "embedding", "embedding", "the embedding alone"
    meaning = (
        "the trained embedding of the token, or its mean over a word or text. Where there is none "
        "to read, the site's mean for each token. "
        "Unlike a table, it knows a rare token from those like it"
    )


class NextToken(Control):
    name, label, words = "next_token", "next token", "the next prediction"
    meaning = (
        "the true next-token probabilities and their logarithms. It rules out holding nothing but "
        "the next prediction"
    )

    def features(self, rows: Rows, process: Process | None) -> Any:
        if process is None or 2 * process.n_symbols > MAX_CONTROL_WIDTH:
            return None
        shape = len(rows), 2 * process.n_symbols
        return LazyRows(shape, lambda part: next_token_features(process, rows.beliefs[part]))


UNTRAINED, SHUFFLED, POSITION, HISTORY = Untrained(), Shuffled(), Position(), History()
NGRAM, NEXT_TOKEN, CURRENT_TOKEN, EMBEDDING = Ngram(), NextToken(), CurrentToken(), Embedding()

CONTROLS: list[Control] = [
    SHUFFLED, UNTRAINED, HISTORY, NGRAM, NEXT_TOKEN, CURRENT_TOKEN, EMBEDDING, POSITION,
]  # fmt: skip


def control_columns(measure: str = "r2") -> dict[str, str]:
    """Return each control's label, by its column in a probe's table."""
    return {f"{control.name}_{measure}": control.label for control in CONTROLS}


def next_token_features(process: Process, beliefs: Floats) -> Floats:
    return with_logarithms(process.next_token_from(beliefs))


def with_logarithms(chances: Floats) -> Floats:
    return np.hstack([chances, np.log(np.maximum(chances, _LOG_FLOOR))])
