"""A process as a source of rows: its prefixes or the user's, each with its exact belief."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from probekit.arrays import Floats, Ints
from probekit.data.rows import (
    MAX_ROWS,
    MIN_SEQUENCES,
    Pieces,
    Rows,
    distinct_prefixes,
    pieces_within,
)
from probekit.data.tokens import as_sequences
from probekit.errors import ProbekitError, require_int
from probekit.processes.enumeration import TooManyPrefixes, enumerate_prefixes
from probekit.processes.process import ImpossibleSequence, Process
from probekit.seeds import Draws, generator

MAX_BELIEF_VALUES = 2**28  # rows × states, 2 GB
MAX_IN_SAMPLE_ROWS = 1_000_000
_CHECKED_TOKENS = 2**18


def make_rows(
    process: Process, length: int, *, data: Any = None, max_rows: int = MAX_ROWS, seed: int = 0
) -> Rows:
    """Make rows, without folds, from `data`, else from every prefix that fits, else a sample."""
    length, seed = require_int("length", length), require_int("seed", seed, 0)
    max_rows = require_int("max_rows", max_rows, 1, MAX_BELIEF_VALUES // process.n_states)
    if data is not None:
        sequences = as_sequences(data, process.symbols)
        pieces = readable_pieces(process, sequences, length, max_rows, seed, merged=True)
        return replace(rows_of(process, pieces.tokens, numbers=pieces.source), notes=pieces.notes)
    try:
        words = enumerate_prefixes(process, length, max_rows)
    except TooManyPrefixes:
        return rows_of(process, sampled_tokens(process, length, max_rows, seed), source="sampled")
    return rows_of(process, words.tokens, words.probabilities, source="enumerated")


def sampled_tokens(process: Process, length: int, max_rows: int, seed: int) -> Ints:
    """Sample sequences to probe on.

    They are not those of process.sample(seed=seed), which the model may have been trained on.
    """
    n = max(max_rows // length, MIN_SEQUENCES)
    _check_size(n * length, process)
    return process._draw(generator(seed, Draws.ROWS).random((n, length)))[0]


def in_sample_rows(process: Process, length: int) -> Rows:
    """Make an unweighted row for every position of every possible sequence of `length`."""
    try:
        words = enumerate_prefixes(process, require_int("length", length), MAX_IN_SAMPLE_ROWS)
    except TooManyPrefixes:
        raise ProbekitError(
            f"The in_sample protocol lists every prefix, and {process.name} has over "
            f"{MAX_IN_SAMPLE_ROWS:,} up to length {length}. Use a shorter length, or held_out."
        ) from None
    return rows_of(process, words.tokens, source="enumerated")


def rows_of(
    process: Process,
    sequences: Sequence[Ints] | Ints,
    counts: Floats | None = None,
    *,
    source: str = "data",
    numbers: Ints | None = None,
) -> Rows:
    """Merge the repeated prefixes of whole sequences, weighting each by its count.

    `numbers` are what an error calls the sequences, where that is not their index.
    """
    rows = distinct_prefixes(sequences, process.n_symbols, counts)
    return with_beliefs(replace(rows, source=source), process, numbers)


def with_beliefs(rows: Rows, process: Process, numbers: Ints | None = None) -> Rows:
    _check_size(len(rows), process)
    beliefs = np.empty((len(rows), process.n_states))
    for batch in rows.batches():
        try:
            beliefs[batch.rows] = batch.pick(process.beliefs(batch.tokens))
        except ImpossibleSequence as error:
            index = rows.origin[batch.sequences][error.sequence]
            number = index if numbers is None else numbers[index]
            raise ImpossibleSequence(process, error.tokens, number, error.position) from None
    return replace(rows, beliefs=beliefs)


def readable_pieces(
    process: Process,
    sequences: Sequence[Ints],
    length: int,
    max_rows: int,
    seed: int,
    *,
    merged: bool,
) -> Pieces:
    """Cut the user's sequences into pieces that the process can filter from its own start."""
    # A cut could hide an impossible step. Of a large corpus only the start is read for that.
    left = 0 if process.estimated else max(_CHECKED_TOKENS, max_rows)
    for number, sequence in enumerate(sequences):
        if left <= 0:
            break
        if len(sequence) > length:
            check_possible(process, sequence[:left], number)
        left -= len(sequence)
    notes: tuple[str, ...] = ()
    if not process.shift_invariant and max(map(len, sequences)) > length:
        sequences = [sequence[:length] for sequence in sequences]
        notes = (
            f"Only the first {length} tokens of each sequence were used, because "
            f"{process.name} does not start from a stationary distribution.",
        )
    pieces = pieces_within(sequences, length, max_rows, seed, merged=merged)
    return replace(pieces, notes=(*notes, *pieces.notes))


def check_possible(process: Process, sequence: Ints, number: int) -> None:
    """Refuse an impossible sequence of any length, without holding all its beliefs."""
    belief, stride = None, 2**24 // process.n_states
    for start in range(0, len(sequence), stride):
        beliefs, log_probs = process._filter(sequence[None, start : start + stride], belief)
        if np.isneginf(log_probs).any():
            position = start + int(np.isneginf(log_probs[0]).argmax())
            raise ImpossibleSequence(process, sequence, number, position)
        belief = beliefs[:, -1].copy()
        if process.on_simplex:  # only the support matters, and a faint state must not be lost
            belief = (belief > 0) / np.count_nonzero(belief)


def _check_size(n_rows: int, process: Process) -> None:
    if n_rows * process.n_states > MAX_BELIEF_VALUES:
        raise ProbekitError(
            f"{n_rows:,} rows of {process.n_states:,} states are past the limit of 2 GB of "
            "beliefs. Use a shorter length or fewer sequences."
        )
