"""One forward-backward pass: the kernel that Belief Net and Baum-Welch share.

A block of sequences advances in step, so each position is one matrix product for all of them.
A block is sorted longest first and stored position by position, so nothing is padded: the
sequences that reach position t are the rows `edges[t] : edges[t + 1]`.

Dimensions: S states, V symbols.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from probekit.arrays import Floats, Ints
from probekit.compiling import compiled
from probekit.data.corpus import Corpus

_BLOCK_VALUES = 2**20  # rows × states of a block; larger ones leave the cache and gain nothing
_MIN_BLOCK = 16  # sequences; with fewer, a product is mostly overhead
# No probability is taken as less than this, so no sum is zero and no product is subnormal.
_FLOORS = {np.dtype(np.float32): 1e-8, np.dtype(np.float64): 1e-70}

_compiled = compiled(nogil=True, fastmath={"reassoc", "contract"}, error_model="numpy")


class Tables(NamedTuple):
    """One number for each parameter of an HMM: a probability, a logit, a count or a gradient."""

    initial: Floats  # [S]
    transition: Floats  # [from, to]
    emission: Floats  # [S, V]


def expected_counts(
    hmm: Tables, corpus: Corpus, dtype: DTypeLike = np.float64
) -> tuple[Tables, Floats]:
    """Return how often each parameter is expected to be used, and each sequence's surprisal.

    The counts are also the gradient of the log-likelihood by the log of each parameter.
    Products are taken in `dtype`, and blocks are summed in float64.
    """
    initial, transition, by_symbol = _working_copies(hmm, dtype)
    back = np.ascontiguousarray(transition.T)
    starts, moves, emits = (np.zeros(x.shape) for x in (initial, transition, by_symbol))
    found = np.empty(len(corpus))
    for chosen, tokens, edges, (beliefs, weights) in _blocks(corpus, len(initial), dtype):
        scales, found[chosen] = _forward(tokens, edges, initial, transition, by_symbol, beliefs)
        moves += _backward(tokens, edges, back, by_symbol, beliefs, scales, weights, starts, emits)
    return Tables(starts, moves * transition, emits.T), found


def surprisals(hmm: Tables, corpus: Corpus, dtype: DTypeLike = np.float64) -> Floats:
    """Return -log P(the rest of a sequence | its first token), for each sequence."""
    working = _working_copies(hmm, dtype)
    found = np.empty(len(corpus))
    for chosen, tokens, edges, (beliefs, _) in _blocks(corpus, len(hmm.initial), dtype):
        found[chosen] = _forward(tokens, edges, *working, beliefs)[1]
    return found


def mean_loss(hmm: Tables, corpus: Corpus, dtype: DTypeLike = np.float64) -> float:
    """Return the next-token cross-entropy in nats, each sequence's first token unscored."""
    return float(surprisals(hmm, corpus, dtype).sum() / corpus.n_scored)


def _working_copies(hmm: Tables, dtype: DTypeLike) -> list[np.ndarray]:
    arrays = (hmm.initial, hmm.transition, hmm.emission.T)
    return [np.maximum(x, _FLOORS[np.dtype(dtype)]).astype(dtype, order="C") for x in arrays]


def _blocks(
    corpus: Corpus, n_states: int, dtype: DTypeLike
) -> Iterator[tuple[Ints, Ints, Ints, np.ndarray]]:
    """Yield each block's sequences, their tokens by position, its edges and two work arrays."""
    order = np.argsort(-corpus.lengths, kind="stable")
    space = np.empty((2, 0, n_states), dtype)
    while len(order):
        fitting = max(_MIN_BLOCK, _BLOCK_VALUES // (n_states * corpus.lengths[order[0]]))
        chosen, order = np.split(order, [fitting])
        tokens, edges = _by_position(corpus.tokens, corpus.starts[chosen], corpus.lengths[chosen])
        if space.shape[1] < len(tokens):
            space = np.empty((2, len(tokens), n_states), dtype)
        yield chosen, tokens, edges, space[:, : len(tokens)]


@_compiled
def _by_position(tokens: Ints, starts: Ints, lengths: Ints) -> tuple[Ints, Ints]:
    packed, edges = np.empty(lengths.sum(), np.int64), np.zeros(lengths[0] + 1, np.int64)
    row = 0
    for t in range(lengths[0]):
        for s in range(len(starts)):
            if lengths[s] <= t:
                break
            packed[row] = tokens[starts[s] + t]
            row += 1
        edges[t + 1] = row
    return packed, edges


@_compiled
def _forward(
    tokens: Ints,
    edges: Ints,
    initial: Floats,
    transition: Floats,
    by_symbol: Floats,
    beliefs: Floats,
) -> tuple[Floats, Floats]:
    """Fill in `beliefs`, and return 1 / P(token) for each row and each sequence's surprisal."""
    scales, surprisal = np.empty(len(tokens), beliefs.dtype), np.zeros(edges[1])
    zero = beliefs.dtype.type(0)
    for s in range(edges[1]):
        for j in range(len(initial)):
            beliefs[s, j] = initial[j]
    for t in range(len(edges) - 1):
        first, count = edges[t], edges[t + 1] - edges[t]
        if t > 0:  # prior = belief A
            earlier = beliefs[edges[t - 1] : edges[t - 1] + count]
            np.dot(earlier, transition, beliefs[first : first + count])
        for s in range(count):  # belief ∝ prior * C[:, z]
            row, z, chance = np.uint64(first + s), np.uint64(tokens[first + s]), zero
            for j in range(len(initial)):
                beliefs[row, j] *= by_symbol[z, j]
                chance += beliefs[row, j]
            scales[row] = 1 / chance
            scale = scales[row]
            for j in range(len(initial)):
                beliefs[row, j] *= scale
            if t > 0:
                surprisal[s] -= np.log(chance)
    return scales, surprisal


@_compiled
def _backward(
    tokens: Ints,
    edges: Ints,
    back: Floats,
    by_symbol: Floats,
    beliefs: Floats,
    scales: Floats,
    weights: Floats,
    starts: Floats,
    emits: Floats,
) -> Floats:
    """Return the expected transition counts, divided elementwise by the transition matrix A.

    The expected counts of starts [S] and emissions [V, S] are added to `starts` and `emits`.

    A row's move from i to j has posterior beliefs[row, i] * A[i, j] * weights[row, j].
    """
    n_states = len(back)
    future = np.ones((edges[1], n_states), beliefs.dtype)  # P(what follows | state), scaled
    going_on = 0
    for t in range(len(edges) - 2, -1, -1):
        first, count = edges[t], edges[t + 1] - edges[t]
        weights[first + going_on : first + count] = 0
        if going_on:
            np.dot(weights[first : first + going_on], back, future[:going_on])
        for s in range(count):
            row, z = np.uint64(first + s), np.uint64(tokens[first + s])
            for j in range(n_states):
                emits[z, j] += beliefs[row, j] * future[s, j]
            if t > 0:
                earlier, scale = np.uint64(edges[t - 1] + s), scales[row]
                for j in range(n_states):
                    weights[earlier, j] = future[s, j] * by_symbol[z, j] * scale
            else:
                for j in range(n_states):
                    starts[j] += beliefs[row, j] * future[s, j]
        going_on = count
    return np.dot(beliefs.T, weights)
