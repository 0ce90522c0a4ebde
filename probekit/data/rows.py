"""Rows: the examples that a readout is fitted and scored on, with weights, groups and folds.

A row is one position of one sequence, its covering sequence. A causal model's activation depends
on the prefix alone, so where the target does too, each distinct prefix is computed only once.

Dimensions: R rows, n covering sequences, L positions, S states.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from probekit.arrays import Floats, Ints, to_numpy
from probekit.data.folds import (
    N_FOLDS,
    TRAIN_ONLY,
    block_groups,
    deal,
    split_heavy_subtrees,
    subtree_depth,
    subtree_groups,
)
from probekit.data.holdout import piece_bounds
from probekit.data.prefixes import dictionary_order
from probekit.errors import ProbekitError

MAX_ROWS = 100_000  # the default budget
POOLS = ("last", "first", "mean")  # the ways to make one activation of a span's
MIN_SEQUENCES = 20  # however small the budget


@dataclass(frozen=True, eq=False)
class RowBatch:
    """Whole sequences of one length, and which of their cells are rows."""

    tokens: Ints  # [b, l], never padded
    sequences: slice  # where they stand in Rows.origin
    rows: slice  # where their rows stand in Rows
    sequence: Ints  # [m], into tokens
    position: Ints  # [m]
    start: Ints | None = None  # [m]: where each row's span begins, if it is more than its token

    def pick(self, values: Any) -> Any:
        """Take this batch's rows [m, ...] from an array or tensor [b, l, ...]."""
        return values[self.sequence, self.position]

    def pooled(self, values: Any, pool: str) -> Any:
        """Pool an array or tensor [b, l, d] over each row's span. [m, d]"""
        if self.start is None or pool == "last":
            return self.pick(values)
        if pool == "first":
            return values[self.sequence, self.start]
        sizes = self.position - self.start + 1
        row, step, _ = piece_bounds(sizes, 1)
        spans = to_numpy(values[self.sequence[row], self.start[row] + step]).astype(np.float32)
        return np.add.reduceat(spans, np.cumsum(sizes) - sizes) / sizes[:, None].astype(np.float32)


@dataclass(frozen=True, eq=False)
class Rows:
    """Examples, in the order of their covering sequences."""

    tokens: Ints  # [total]: the covering sequences end to end, the shortest first
    offsets: Ints  # [n + 1]: where each starts
    origin: Ints  # [n]: which of the caller's sequences each is
    sequence: Ints  # [R]
    position: Ints  # [R]
    weight: Floats  # [R], summing to 1
    beliefs: Floats  # [R, S]; S is 0 without a process
    group: Ints  # [R]; TRAIN_ONLY for rows that are never scored
    fold: Ints  # [R]; likewise
    source: str  # "enumerated", "sampled" or "data"
    n_symbols: int  # 0 where the tokens are not known
    n_tokens: float  # how many the rows stand for, repeats and all; meaningless if enumerated
    split: str = "none"  # "subtrees", "blocks", "beliefs", "groups" or "none"
    notes: tuple[str, ...] = ()
    symbols: Ints | None = None  # [total]: without a process, a number for each token or its word
    is_causal: bool = True  # False where a row's activations depend on its whole sequence
    unit: str = "token"  # what a row is: a "token", or the "word" or "text" that ends at it
    span_starts: Ints | None = None  # [total]: the position where each token's unit begins
    pools: tuple[str, ...] = ("last",)

    def __len__(self) -> int:
        return len(self.weight)

    @cached_property
    def length(self) -> int:
        return int(np.diff(self.offsets).max())

    @property
    def n_groups(self) -> int:
        return int(self.group.max()) + 1

    @property
    def cell(self) -> Ints:
        """The index in `tokens` of each row's last token."""
        return self.offsets[self.sequence] + self.position

    @property
    def last_seen(self) -> Ints:
        """Where the last token that each row's activations depend on stands in `tokens`."""
        return self.cell if self.is_causal else self.offsets[self.sequence + 1] - 1

    def prefix(self, row: int) -> Ints:
        """Return the tokens of a row's sequence, up to and including its own."""
        start = self.offsets[self.sequence[row]]
        return self.tokens[start : start + self.position[row] + 1]

    def prefixes(self, rows: Ints) -> Ints:
        """Return the prefixes [m, l] of some rows that are all at one position."""
        starts = self.offsets[self.sequence[rows], None]
        return self.tokens[starts + np.arange(self.position[rows[0]] + 1)]

    def draw(self, allowed: np.ndarray, count: int, rng: np.random.Generator) -> Ints:
        """Draw `count` of the `allowed` [R] rows, by their weight and with replacement."""
        weight = self.weight[allowed]
        return rng.choice(np.flatnonzero(allowed), count, p=weight / weight.sum())

    @property
    def start(self) -> Ints:
        """The position where each row's span begins."""
        return self.position if self.span_starts is None else self.span_starts[self.cell]

    def pooled_names(self, site: str) -> list[str]:
        """Return a site's name under each pool. With one pool it keeps its own."""
        return [f"{site}:{pool}" for pool in self.pools] if len(self.pools) > 1 else [site]

    def site_and_pool(self, name: str) -> tuple[str, str]:
        """Undo `pooled_names`."""
        site, _, pool = name.rpartition(":")
        return (site, pool) if len(self.pools) > 1 else (name, self.pools[0])

    def with_own_vocabulary(self) -> Rows:
        """Count only the ids that occur as symbols, so that large ids do not make wide controls.

        Where the labels are on words, so are the symbols: a control then knows the whole word.
        """
        symbols = np.unique(self.tokens, return_inverse=True)[1]
        if self.unit == "word" and self.span_starts is not None:
            position = piece_bounds(np.diff(self.offsets), 1)[1]
            words = np.split(self.tokens, np.flatnonzero(self.span_starts == position)[1:])
            number: dict[bytes, int] = {}
            numbers = [number.setdefault(word.tobytes(), len(number)) for word in words]
            symbols = np.repeat(numbers, list(map(len, words)))
        return replace(self, symbols=symbols, n_symbols=int(symbols.max()) + 1)

    def batches(self, max_cells: int = 16_384) -> Iterator[RowBatch]:
        """Yield the sequences in batches of one length, each of at most `max_cells` tokens."""
        lengths = np.diff(self.offsets)
        span_start = None if self.unit == "token" else self.start
        start = 0
        while start < len(lengths):
            length = int(lengths[start])
            same_length = int(np.searchsorted(lengths, length, side="right"))
            stop = min(same_length, start + max(1, max_cells // length))
            rows = slice(*map(int, np.searchsorted(self.sequence, [start, stop])))
            tokens = self.tokens[self.offsets[start] : self.offsets[stop]].reshape(-1, length)
            if rows.stop > rows.start:
                cells = self.sequence[rows] - start, self.position[rows]
                first = None if span_start is None else span_start[rows]
                yield RowBatch(tokens, slice(start, stop), rows, *cells, first)
            start = stop

    def gather(self, function: Callable[[Ints], Any]) -> np.ndarray:
        """Return `function(tokens [b, l]) -> [b, l, k]` at every row, as [R, k]."""
        parts = [batch.pick(to_numpy(function(batch.tokens.copy()))) for batch in self.batches()]
        return np.concatenate(parts)

    def where(self, kept: np.ndarray) -> Rows:
        """Return only the `kept` [R] rows, with weights that sum to 1 again."""
        per_row = ("sequence", "position", "beliefs", "group", "fold")
        weight = self.weight[kept] / self.weight[kept].sum()
        fields = {name: getattr(self, name)[kept] for name in per_row}
        n_tokens = float(np.rint(self.n_tokens * self.weight[kept].sum()))
        return replace(self, weight=weight, n_tokens=n_tokens, **fields)

    def with_folds(self, seed: int) -> Rows:
        """Split distinct prefixes so that none that is held out is among those fitted on."""
        if depth := subtree_depth(np.bincount(self.position)):
            group = subtree_groups(self.sequence, self.position, self.tokens, self.offsets, depth)
            start = self.offsets[self.sequence]
            group = split_heavy_subtrees(group, self.weight, self.position, start, self.tokens)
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


def distinct_prefixes(
    sequences: Sequence[Ints] | Ints, n_symbols: int, counts: Floats | None = None
) -> Rows:
    """Make a row for each distinct prefix, weighted by the `counts` of its sequences."""
    order, lengths, shared = dictionary_order(sequences)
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

    return _laid_out(sequences, order[owners], sequence, position, weight, n_symbols)


def every_position(sequences: Sequence[Ints] | Ints, n_symbols: int) -> Rows:
    """Make a row for each token, repeats and all, for targets that the prefix does not fix."""
    lengths = np.array([len(sequence) for sequence in sequences])
    origin = np.argsort(lengths, kind="stable")
    sequence, position, _ = piece_bounds(lengths[origin], 1)
    return _laid_out(sequences, origin, sequence, position, np.ones(len(sequence)), n_symbols)


def _laid_out(
    sequences: Sequence[Ints] | Ints,
    origin: Ints,
    sequence: Ints,
    position: Ints,
    weight: Floats,
    n_symbols: int,
) -> Rows:
    if isinstance(sequences, np.ndarray):
        tokens, lengths = sequences[origin].ravel(), [sequences.shape[1]] * len(origin)
    else:
        tokens = np.concatenate([sequences[index] for index in origin])
        lengths = [len(sequences[index]) for index in origin]
    unsplit = np.full(len(weight), TRAIN_ONLY)
    return Rows(
        tokens, np.cumsum([0, *lengths]), origin, sequence, position, weight / weight.sum(),
        np.empty((len(weight), 0)), unsplit, unsplit, "data", n_symbols, float(weight.sum()),
    )  # fmt: skip


@dataclass(frozen=True, eq=False)
class Pieces:
    """The user's sequences, cut to a length and thinned to a budget of rows."""

    tokens: list[Ints]
    source: Ints  # which sequence each is from
    start: Ints  # and where in it
    notes: tuple[str, ...]


def pieces_within(
    sequences: Sequence[Ints], length: int, max_rows: int, seed: int, *, merged: bool
) -> Pieces:
    """Cut sequences into pieces of `length`, and keep a random part if they pass `max_rows`.

    `merged` says that a repeated prefix will be one row, so that more pieces fit the budget.
    """
    lengths = np.array([len(sequence) for sequence in sequences])
    source, start, size = piece_bounds(lengths, length)

    def taken(chosen: Ints) -> list[Ints]:
        places = zip(source[chosen].tolist(), start[chosen].tolist(), strict=True)
        return [sequences[number][at : at + length] for number, at in places]

    def passes_budget(shuffled: Ints) -> bool:
        # A part that is over the budget settles it, so a large corpus is never sorted whole.
        count = max_rows // length + 1
        while merged and len(shuffled) * length > max_rows:
            _, sizes, shared = dictionary_order(taken(shuffled[:count]))
            if (sizes - shared).sum() > max_rows or count >= len(shuffled):
                return bool((sizes - shared).sum() > max_rows)
            count *= 4
        return bool(size.sum() > max_rows)

    chosen, notes = np.random.default_rng(seed).permutation(len(source)), []
    if lengths.max() > length:
        notes.append(
            f"Sequences longer than {length} tokens were cut into pieces, each read afresh."
        )
    if len(source) > MIN_SEQUENCES and passes_budget(chosen):
        fitting = int(np.searchsorted(np.cumsum(size[chosen]), max_rows, "right"))
        chosen = chosen[: max(fitting, MIN_SEQUENCES)]
        pieces = f"the {len(source):,} pieces of " * (len(source) > len(sequences))
        notes.append(
            f"A random {len(chosen):,} of {pieces}the data's {len(sequences):,} sequences were "
            "used. Raise max_rows to use more."
        )
    chosen = np.sort(chosen)
    return Pieces(taken(chosen), source[chosen], start[chosen], tuple(notes))
