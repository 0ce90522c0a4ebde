"""The prefixes to study, with their weights, groups and folds.

A causal model's activation depends on the prefix alone, so a row is a distinct prefix. Each row
belongs to one cell of one covering sequence, and is computed and counted once.

Dimensions: R rows, n covering sequences, L positions, S states.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from probekit.arrays import Floats, Ints, to_numpy
from probekit.data.folds import N_FOLDS, TRAIN_ONLY, block_groups, deal, subtree_groups
from probekit.data.holdout import cut
from probekit.data.tokens import as_sequences
from probekit.errors import ProbekitError, require_int
from probekit.processes.enumeration import TooManyPrefixes, enumerate_prefixes
from probekit.processes.process import ImpossibleSequence, Process

MAX_ROWS = 100_000  # the default budget: enumerate up to this many prefixes, else sample them
MAX_BELIEF_VALUES = 2**28  # rows × states, 2 GB
MAX_IN_SAMPLE_ROWS = 1_000_000
_MIN_SEQUENCES = 20


@dataclass(frozen=True, eq=False)
class RowBatch:
    """Whole sequences of one length, and which of their cells are rows."""

    tokens: Ints  # [b, l], never padded
    sequences: slice  # where they stand in Rows.origin
    rows: slice  # where their rows stand in Rows
    sequence: Ints  # [m], into tokens
    position: Ints  # [m]

    def pick(self, values: Any) -> Any:
        """The rows [m, ...] of an array or tensor [b, l, ...]."""
        return values[self.sequence, self.position]


@dataclass(frozen=True, eq=False)
class Rows:
    """Distinct prefixes, in the order of their covering sequences."""

    tokens: Ints  # [total]: the covering sequences end to end, the shortest first
    offsets: Ints  # [n + 1]: where each starts
    origin: Ints  # [n]: which of the caller's sequences each is
    sequence: Ints  # [R]
    position: Ints  # [R]
    weight: Floats  # [R], summing to 1
    beliefs: Floats  # [R, S]
    group: Ints  # [R]; TRAIN_ONLY for rows that are never scored
    fold: Ints  # [R]; likewise
    source: str  # "enumerated", "sampled" or "data"
    split: str = "none"  # "subtrees", "blocks", "beliefs" or "none"
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.weight)

    @property
    def length(self) -> int:
        return int(self.offsets[-1] - self.offsets[-2])

    @property
    def n_groups(self) -> int:
        return int(self.group.max()) + 1

    def prefix(self, row: int) -> Ints:
        start = self.offsets[self.sequence[row]]
        return self.tokens[start : start + self.position[row] + 1]

    def recent(self, rows: slice, count: int) -> Ints:
        """The last `count` tokens of each row, the latest first, and -1 before the start."""
        back = self.position[rows, None] - np.arange(count)
        cells = self.offsets[self.sequence[rows], None] + np.maximum(back, 0)
        return np.where(back >= 0, self.tokens[cells], -1)

    def batches(self, max_cells: int = 16_384) -> Iterator[RowBatch]:
        lengths = np.diff(self.offsets)
        start = 0
        while start < len(lengths):
            length = int(lengths[start])
            same_length = int(np.searchsorted(lengths, length, side="right"))
            stop = min(same_length, start + max(1, max_cells // length))
            rows = slice(*map(int, np.searchsorted(self.sequence, [start, stop])))
            tokens = self.tokens[self.offsets[start] : self.offsets[stop]].reshape(-1, length)
            if rows.stop > rows.start:
                cells = self.sequence[rows] - start, self.position[rows]
                yield RowBatch(tokens, slice(start, stop), rows, *cells)
            start = stop

    def gather(self, function: Callable[[Ints], Any]) -> Floats:
        """`function(tokens [b, l]) -> [b, l, k]` at every row. [R, k]"""
        parts = [batch.pick(to_numpy(function(batch.tokens.copy()))) for batch in self.batches()]
        return np.concatenate(parts, dtype=np.float64)

    def where(self, kept: np.ndarray) -> Rows:
        per_row = ("sequence", "position", "beliefs", "group", "fold")
        weight = self.weight[kept] / self.weight[kept].sum()
        return replace(self, weight=weight, **{name: getattr(self, name)[kept] for name in per_row})

    def with_folds(self, seed: int) -> Rows:
        """Split so that no held-out prefix is among the rows fitted on."""
        group = subtree_groups(self.sequence, self.position, self.tokens, self.offsets)
        if group is not None:
            return self.with_groups(group, "subtrees", seed)
        blocks = block_groups(self.sequence, self.position) if self.source == "data" else None
        if blocks is None:
            raise ProbekitError(
                f"Too few distinct sequences to hold any out: two thirds of the way through length "
                f"{self.length}, there are under ten different prefixes, and {N_FOLDS} folds need "
                "ten. Use a longer length or more sequences."
            )
        group, kept = blocks
        return self.where(kept).with_groups(group[kept], "blocks", seed)

    def with_groups(self, group: Ints, split: str, seed: int) -> Rows:
        return replace(self, group=group, fold=deal(group, seed), split=split)


def make_rows(
    process: Process, length: int, *, data: Any = None, max_rows: int = MAX_ROWS, seed: int = 0
) -> Rows:
    """Rows without folds: of `data`, else every prefix if `max_rows` allows, else a sample."""
    length, seed = require_int("length", length), require_int("seed", seed, 0)
    max_rows = require_int("max_rows", max_rows, 1, MAX_BELIEF_VALUES // process.n_states)
    if data is not None:
        return _rows_of_data(process, as_sequences(data, process.symbols), length, max_rows, seed)
    try:
        words = enumerate_prefixes(process, length, max_rows)
    except TooManyPrefixes:
        n = max(max_rows // length, _MIN_SEQUENCES)
        _check_size(n * length, process)
        # Not the stream of process.sample(seed=seed), which the model may have been trained on.
        uniform = np.random.default_rng([seed, 1]).random((n, length))
        return rows_of(process, process._draw(uniform)[0], source="sampled")
    return rows_of(process, words.tokens, words.probabilities, source="enumerated")


def in_sample_rows(process: Process, length: int) -> Rows:
    """Every word of full length at every position, unweighted."""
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
    order, lengths, shared = _dictionary_order(sequences)
    _check_size(int((lengths - shared).sum()), process)
    counts = np.ones(len(order)) if counts is None else counts[order]

    # In dictionary order, a sequence owns the prefixes that it does not share with the one before.
    owners = np.flatnonzero(shared < lengths)
    owners = owners[np.argsort(lengths[owners], kind="stable")]
    owned = (lengths - shared)[owners]
    first_row = np.cumsum(owned) - owned
    sequence = np.repeat(np.arange(len(owners)), owned)
    position = np.arange(len(sequence)) - (first_row - shared[owners])[sequence]

    weight = counts[owners][sequence]
    row_of_cell_0 = np.zeros(len(order), np.int64)
    row_of_cell_0[owners] = first_row - shared[owners]
    for t in range(shared.max()):
        starts = np.flatnonzero(shared <= t)
        totals = np.add.reduceat(counts, starts)
        reaching = lengths[starts] > t
        weight[row_of_cell_0[starts[reaching]] + t] = totals[reaching]

    origin = order[owners]
    unsplit = np.full(len(weight), TRAIN_ONLY)
    if isinstance(sequences, np.ndarray):
        tokens = sequences[origin].ravel()
    else:
        tokens = np.concatenate([sequences[index] for index in origin])
    rows = Rows(
        tokens, np.concatenate([[0], np.cumsum(lengths[owners])]), origin, sequence, position,
        weight / weight.sum(), np.empty((len(weight), process.n_states)), unsplit, unsplit, source,
    )  # fmt: skip
    for batch in rows.batches():
        try:
            rows.beliefs[batch.rows] = batch.pick(process.beliefs(batch.tokens))
        except ImpossibleSequence as error:
            index = origin[batch.sequences][error.sequence]
            number = index if numbers is None else numbers[index]
            raise ImpossibleSequence(process, error.tokens, number, error.position) from None
    return rows


def _dictionary_order(sequences: Sequence[Ints] | Ints) -> tuple[Ints, Ints, Ints]:
    """The order, each one's length, and how many tokens each shares with the one before."""
    if isinstance(sequences, np.ndarray):
        keys = np.ascontiguousarray(sequences, dtype=">u4").view(f"V{4 * sequences.shape[1]}")
        order = np.argsort(keys.ravel(), kind="stable")
        ordered = sequences[order]
        differs = ordered[1:] != ordered[:-1]
        shared = np.where(differs.any(axis=1), differs.argmax(axis=1), sequences.shape[1])
        return order, np.full(len(order), sequences.shape[1]), np.concatenate([[0], shared])
    spelled = [sequence.astype(">u4").tobytes() for sequence in sequences]
    order = np.array(sorted(range(len(spelled)), key=spelled.__getitem__))
    shared = np.zeros(len(order), np.int64)
    for rank in range(1, len(order)):
        a, b = sequences[order[rank - 1]], sequences[order[rank]]
        common = min(len(a), len(b))
        shared[rank] = np.append(a[:common] != b[:common], True).argmax()
    return order, np.array([len(sequences[index]) for index in order]), shared


def _rows_of_data(
    process: Process, sequences: list[Ints], length: int, max_rows: int, seed: int
) -> Rows:
    notes = []
    for number, sequence in enumerate(sequences):
        if len(sequence) > length and not process.estimated:
            check_possible(process, sequence, number)  # a cut could hide the impossible step
    if max(map(len, sequences)) > length:
        notes.append(
            f"Sequences longer than {length} tokens were cut into pieces, each read afresh."
            if process.shift_invariant
            else f"Only the first {length} tokens of each sequence were used, because "
            f"{process.name} does not start from a stationary distribution."
        )
    if not process.shift_invariant:  # only a first piece can be read from the process's start
        sequences = [sequence[:length] for sequence in sequences]
    pieces, numbers = cut(sequences, length)
    _, lengths, shared = _dictionary_order(pieces)
    if (lengths - shared).sum() > max_rows and len(pieces) > _MIN_SEQUENCES:
        shuffled = np.random.default_rng(seed).permutation(len(pieces))
        fitting = np.searchsorted(np.cumsum([len(pieces[i]) for i in shuffled]), max_rows, "right")
        chosen = np.sort(shuffled[: max(int(fitting), _MIN_SEQUENCES)])
        notes.append(
            f"A random {len(chosen):,} of the data's {len(pieces):,} sequences were used. "
            "Raise max_rows to use more."
        )
        pieces, numbers = [pieces[index] for index in chosen], numbers[chosen]
    return replace(rows_of(process, pieces, numbers=numbers), notes=tuple(notes))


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
