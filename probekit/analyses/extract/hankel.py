"""The table of P(future | past), and the operators that its factors give.

This is spectral learning, as Ayache, Eyraud and Goudian (2018) apply it to networks. The model's
probabilities are exact, so choosing some pasts and futures adds no noise to any entry.

Dimensions: P pasts, F futures, V symbols, S states.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from probekit.analyses.extract.words import (
    FORBIDDEN,
    NOT_FINITE,
    Words,
    distinct_rows,
    predictions,
    thinned,
)
from probekit.arrays import Floats, Ints
from probekit.errors import ProbekitError
from probekit.models.model import Model

MAX_STATES = 64
_MAX_PASTS, _MAX_BRANCHES = 1024, 128
_PASTS_TO_SPARE = 5 * MAX_STATES
_LONGEST_PAST = 12
_RARE_FUTURE = 1e-7  # dividing by the root of less would magnify rounding

Word = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Futures:
    """The leaves of a tree of words, so that exactly one of them follows any past.

    Attributes:
        branches: The words that are continued by every token, the empty one among them.
    """

    branches: frozenset[Word]
    n_symbols: int

    @classmethod
    def commonest(cls, words: Words, count: int, depth: int) -> Futures:
        """Branch at the `count` commonest words, with leaves up to `depth` tokens long."""
        mass: Counter[Word] = Counter()
        for word, weight in zip(words.tokens.tolist(), words.weights.tolist(), strict=True):
            for start in range(1, words.length - depth + 2):
                for size in range(1, depth):
                    mass[tuple(word[start : start + size])] += weight
        # A word is never commoner than its own beginning, so these form a tree.
        ranked = sorted(mass, key=lambda word: (-mass[word], len(word)))
        return cls(frozenset([(), *ranked[: count - 1]]), words.log_probs.shape[2])

    @property
    def depth(self) -> int:
        return 1 + max(map(len, self.branches))

    def shortened(self) -> sparse.csr_array:
        """Return the 0-1 matrix [F, F'] that sums these futures into ones a token shorter."""
        children = ((*b, token) for b in sorted(self.branches) for token in range(self.n_symbols))
        leaves = [child for child in children if child not in self.branches]
        cut = [leaf[:-1] if leaf[:-1] in self._ends else leaf for leaf in leaves]
        column = {word: number for number, word in enumerate(dict.fromkeys(cut))}
        return sparse.csr_array((np.ones(len(cut)), (range(len(cut)), [column[w] for w in cut])))

    def after(self, model: Model, pasts: Ints) -> Floats:
        """Return P(future | past) [n, F], for pasts of one length [n, l]."""
        following = self._predictions(model, pasts)
        reached: dict[Word, Floats] = {(): np.ones(len(pasts))}
        columns = []
        for branch in sorted(self.branches):
            chances = following[branch]
            if np.isnan(chances[reached[branch] > FORBIDDEN]).any():
                raise ProbekitError(NOT_FINITE)
            chances = reached[branch][:, None] * np.nan_to_num(chances)
            children = [(*branch, token) for token in range(self.n_symbols)]
            reached |= dict(zip(children, chances.T, strict=True))
            columns.append(chances[:, [child not in self.branches for child in children]])
        return np.hstack(columns)

    @cached_property
    def _ends(self) -> list[Word]:
        """The branches that no other continues. One pass along each covers the whole tree."""
        return sorted(self.branches - {branch[:-1] for branch in self.branches if branch})

    def _predictions(self, model: Model, pasts: Ints) -> dict[Word, Floats]:
        following: dict[Word, Floats] = {}
        for size in sorted(set(map(len, self._ends))):
            ends = [end for end in self._ends if len(end) == size]
            tails = np.tile(np.array(ends, np.int64).reshape(len(ends), size), (len(pasts), 1))
            words = np.hstack([pasts.repeat(len(ends), axis=0), tails])
            chances = np.exp(predictions(model, words, size + 1))
            chances = chances.reshape(len(pasts), len(ends), size + 1, self.n_symbols)
            for number, end in enumerate(ends):
                following |= {end[:at]: chances[:, number, at] for at in range(size + 1)}
        return following


@dataclass(frozen=True, eq=False)
class TableIndex:
    """Which pasts and futures the table has.

    Attributes:
        pasts: An array of the pasts of one token, one of those of two tokens, and so on.
        weights: The weight of each past [P]. Longer ones tell more states apart, and weigh more.
        n_used: The most tokens after which the table may hold a prediction.
        is_tested: Whether each word's [n] later predictions are kept out of it, to test on.
        is_thinned: Whether a larger budget would give more pasts or futures.
    """

    pasts: Sequence[Ints]
    weights: Floats
    futures: Futures
    n_used: int
    is_tested: np.ndarray
    is_thinned: bool

    @classmethod
    def within(
        cls, words: Words, max_rows: int, rng: np.random.Generator, whole_length: bool = False
    ) -> TableIndex:
        """Choose a table of about `max_rows` predictions, leaving the last positions to test on.

        With `whole_length` the table uses those too, and leaves some of the longest pasts instead.
        """
        spared = 0 if whole_length else 1 if words.length < 9 else max(2, words.length // 4)
        longest, n_symbols = words.length - spared, words.log_probs.shape[2]
        # Each past, and each of its V children, needs a prediction at every branch.
        room = max_rows // (n_symbols + 1)
        square = math.isqrt(room // (2 * (n_symbols - 1)))  # for half as many futures as pasts
        every_token = min(n_symbols + 1, room // _PASTS_TO_SPARE)
        n_branches = min(max(square, every_token, 2), _MAX_BRANCHES)
        futures = Futures.commonest(words, n_branches, longest // 2)

        left = min(room // len(futures.branches), _MAX_PASTS)
        lengths = range(1, min(longest - futures.depth, _LONGEST_PAST) + 1)
        n_used, is_tested = lengths[-1] + futures.depth, np.full(len(words.tokens), True)
        pasts, weights, is_thinned = [], [], len(futures.branches) == n_branches
        for length in lengths:
            tokens, past_of_word = distinct_rows(words.tokens[:, :length])
            mass = np.bincount(past_of_word, words.weights).astype(float)
            if length + futures.depth == words.length:
                # Every fourth in order of probability, so that the test is not of rare words alone.
                is_spared = np.argsort(np.argsort(-mass, kind="stable")) % 4 == min(
                    1, len(mass) - 1
                )
                n_used, is_tested = words.length - 1, is_spared[past_of_word]
                tokens, mass = tokens[~is_spared], mass[~is_spared]
            share = max(left // (len(lengths) - length + 1), 2)
            kept, mass = thinned(mass, n_symbols if length == 1 else share, rng)
            pasts += [tokens[kept]] * bool(len(kept))
            weights.append(length * mass)
            left, is_thinned = left - len(kept), is_thinned or len(kept) < len(tokens)
        mass = np.concatenate(weights)
        return cls(pasts, mass / mass.sum(), futures, n_used, is_tested, is_thinned)


@dataclass(frozen=True, eq=False)
class Hankel:
    """The factored table. Cutting every array to its first S coordinates gives rank S.

    A state is a constant 1, then the past's canonical variates, each of unit variance.

    Attributes:
        singular_values: The canonical correlations between past and future. The first is 1.
        smaller_values: The same for a table whose pasts and futures are a token shorter.
        covariance: E[x' x] over the pasts' states x, which is the identity up to rounding. [S, S]
        shifted: E[x' P(z | past) x_z], with x_z the state after one more token z. [V, S, S]
        after_first: The state after each first token, or 0 where it cannot come first. [V, S]
        rounding: Singular values below this are taken for 0.
    """

    index: TableIndex
    singular_values: Floats
    smaller_values: Floats
    covariance: Floats
    shifted: Floats
    after_first: Floats
    rounding: float

    @property
    def max_rank(self) -> int:
        return len(self.covariance)

    def operators(self, rank: int) -> Floats:
        """Return the A_z [V, S, S] that best give x A_z = P(z | past) x_z, by least squares."""
        covariance, shifted = self.covariance[None, :rank, :rank], self.shifted[:, :rank, :rank]
        return np.linalg.solve(covariance, shifted).astype(float)

    def gap(self, rank: int, smaller: bool = False) -> float:
        """Return this singular value over the next one, or 1 if the table has no next."""
        values = self.smaller_values if smaller else self.singular_values
        if rank >= len(values):
            return 1.0
        return float(values[rank - 1] / max(values[rank], self.rounding))


def factored(model: Model, index: TableIndex, rounding: float) -> Hankel:
    """Fill in the table from the model's predictions, and factor it."""
    futures, weights = index.futures, index.weights
    table = np.vstack([futures.after(model, pasts) for pasts in index.pasts])
    mean, scale, sizes, right = _canonical(table, weights)
    shorter = slice(len(table) - len(index.pasts[-1]))
    smaller = _canonical(table[shorter] @ futures.shortened(), weights[shorter])[2]
    kept = min(int((sizes > rounding).sum()), MAX_STATES - 1)
    to_variates = scale[:, None] * right[:kept].T / sizes[:kept]

    def states_of(rows: Floats) -> Floats:
        return np.column_stack([np.ones(len(rows)), (rows - mean) @ to_variates])

    states = states_of(table)
    stepped = np.concatenate(
        [_stepped(model, futures, pasts, states_of, kept + 1) for pasts in index.pasts]
    )
    after_first = np.zeros((futures.n_symbols, kept + 1))
    after_first[index.pasts[0][:, 0]] = states[: len(index.pasts[0])]
    weighted = states.T * weights
    shifted = weighted @ stepped.swapaxes(0, 1)
    return Hankel(
        index, np.r_[1, sizes], np.r_[1, smaller], weighted @ states, shifted, after_first, rounding
    )


def _canonical(table: Floats, weights: Floats) -> tuple[Floats, Floats, Floats, Floats]:
    """Decompose sqrt(p(u)) (P(v | u) - p(v)) / sqrt(p(v)), for pasts u and futures v.

    Returns p(v), 1 / sqrt(p(v)), the canonical correlations after the first, and their right
    singular vectors.
    """
    weights = weights / weights.sum()
    mean = weights @ table
    scale = np.divide(1, np.sqrt(mean), out=np.zeros(len(mean)), where=mean > _RARE_FUTURE)
    # Centring takes out the first singular value, whose vector is then the constant even where
    # a periodic process has other singular values of 1.
    whitened = np.sqrt(weights)[:, None] * (table - mean) * scale
    _, sizes, right = np.linalg.svd(whitened, full_matrices=False)
    return mean, scale, sizes[: min(len(weights), int(np.count_nonzero(scale))) - 1], right


def _stepped(
    model: Model, futures: Futures, pasts: Ints, states_of: Callable[[Floats], Floats], width: int
) -> Floats:
    """Return P(z | past) times the state after z, for each past and token z. [n, V, S]"""
    chances = np.exp(predictions(model, pasts)[:, 0])
    stepped = np.zeros((*chances.shape, width))
    possible = np.argwhere(chances > FORBIDDEN)
    for start in range(0, len(possible), _MAX_PASTS):  # a whole table for each z would be large
        past, token = possible[start : start + _MAX_PASTS].T
        rows = futures.after(model, np.column_stack([pasts[past], token]))
        stepped[past, token] = chances[past, token, None] * states_of(rows)
    return stepped
