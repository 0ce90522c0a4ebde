"""Sequences of any lengths, laid end to end so that a compiled loop can read them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from probekit.arrays import Ints
from probekit.data.holdout import piece_bounds


@dataclass(frozen=True, eq=False)
class Corpus:
    """Sequence i is `tokens[starts[i] : starts[i] + lengths[i]]`. Subsets share `tokens`."""

    tokens: Ints
    starts: Ints
    lengths: Ints

    @classmethod
    def of(cls, sequences: Sequence[Ints] | Ints) -> Corpus:
        lengths = np.array([len(sequence) for sequence in sequences], dtype=np.int64)
        return cls(np.concatenate(sequences, dtype=np.int64), np.cumsum(lengths) - lengths, lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[Ints]:
        for start, length in zip(self.starts, self.lengths, strict=True):
            yield self.tokens[start : start + length]

    @property
    def n_tokens(self) -> int:
        return int(self.lengths.sum())

    @property
    def n_scored(self) -> int:
        """The number of tokens that are predicted: all but the first of each sequence."""
        return self.n_tokens - len(self)

    def take(self, chosen: Ints) -> Corpus:
        return Corpus(self.tokens, self.starts[chosen], self.lengths[chosen])

    def draw(self, n: int, rng: np.random.Generator) -> Corpus:
        """Draw `n` different sequences, or return all of them if there are no more."""
        return self if n >= len(self) else self.take(rng.choice(len(self), n, replace=False))

    def holding(self, n_tokens: int) -> int:
        """Return how many sequences hold about `n_tokens` tokens."""
        return max(1, round(n_tokens * len(self) / self.n_tokens))

    def cut(self, length: int) -> Corpus:
        """Cut each sequence into consecutive pieces of at most `length`."""
        source, offset, lengths = piece_bounds(self.lengths, length)
        return Corpus(self.tokens, self.starts[source] + offset, lengths)

    def windows(self, width: int) -> Ints:
        """Return every run of `width` tokens that lies inside a sequence, as [width, runs]."""
        runs = np.maximum(self.lengths - width + 1, 0)
        firsts = np.repeat(self.starts - (np.cumsum(runs) - runs), runs) + np.arange(runs.sum())
        return np.stack([self.tokens[firsts + offset] for offset in range(width)])

    def rectangles(self, max_tokens: int) -> Iterator[tuple[Ints, Ints]]:
        """Yield batches of one length: the sequences' indices [n], and their tokens [n, length]."""
        for length in np.unique(self.lengths):
            alike, size = np.flatnonzero(self.lengths == length), max(1, max_tokens // length)
            for chosen in np.split(alike, range(size, len(alike), size)):
                yield chosen, self.tokens[self.starts[chosen, None] + np.arange(length)]
