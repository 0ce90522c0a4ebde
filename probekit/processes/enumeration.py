"""Walks over everything that a process can emit."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from probekit.arrays import Floats, Ints
from probekit.errors import ProbekitError
from probekit.processes.stepwise import Observer

MAX_VALUES = 60_000_000  # tokens and belief coordinates held for one level of the tree


@dataclass(frozen=True, eq=False)
class Prefixes:
    """All sequences of one length, in dictionary order.

    Attributes:
        tokens: [n, L]
        probabilities: [n]
        beliefs: The belief after the last token. [n, S]
    """

    tokens: Ints
    probabilities: Floats
    beliefs: Floats


@dataclass(frozen=True, eq=False)
class BeliefGraph:
    """A finite set of beliefs, and how tokens move the observer between them.

    Attributes:
        beliefs: The prior comes first. [B, S]
        successors: The belief that each token leads to, or -1 where it cannot occur. [B, V]
        probabilities: The probability of each token. [B, V]
    """

    beliefs: Floats
    successors: Ints
    probabilities: Floats

    def __len__(self) -> int:
        return len(self.beliefs)


class TooManyPrefixes(ProbekitError):
    pass


def _children(
    process: Observer, beliefs: Floats | None, limit: int
) -> tuple[Ints, Ints, Floats, Floats]:
    """Extend each belief by every token that can follow it. `beliefs=None` is the start.

    Returns each child's parent, its token, that token's probability, and its new belief.
    """
    chances = process.first_token[None] if beliefs is None else process.next_token_from(beliefs)
    parent, token = np.nonzero(chances > 0)
    if len(parent) > limit:
        raise TooManyPrefixes(
            f"{process.name} has too many sequences of this length to list (over {limit:,}). "
            "Use a shorter length, or sample."
        )
    start = None if beliefs is None else beliefs[parent]
    children = process._filter(np.ascontiguousarray(token[:, None]), start)[0][:, 0]
    return parent, token, chances[parent, token], children


def enumerate_prefixes(process: Observer, length: int, max_prefixes: int | None = None) -> Prefixes:
    """List every possible sequence of `length`. Shorter prefixes count to `max_prefixes` too."""
    widest = MAX_VALUES // (length + len(process.initial) + len(process.symbols))
    room = MAX_VALUES if max_prefixes is None else max_prefixes
    beliefs, probabilities, steps = None, np.ones(1), []
    for _ in range(length):
        parent, token, chance, beliefs = _children(process, beliefs, min(widest, room))
        probabilities = probabilities[parent] * chance
        steps.append((parent, token))
        room -= len(parent)
    tokens, node = np.empty((len(probabilities), length), np.int64), np.arange(len(probabilities))
    for position, (parent, token) in reversed(list(enumerate(steps))):
        tokens[:, position], node = token[node], parent[node]
    assert beliefs is not None
    return Prefixes(tokens, probabilities, beliefs)


def belief_levels(process: Observer, length: int) -> Iterator[tuple[Floats, Floats]]:
    """The distinct beliefs at each position, with their probabilities."""
    limit = MAX_VALUES // (4 * (len(process.initial) + len(process.symbols)))
    beliefs, probabilities = None, np.ones(1)
    for _ in range(length):
        parent, _, chance, children = _children(process, beliefs, limit)
        first, same = distinct_beliefs(children)
        beliefs = children[first]
        probabilities = np.bincount(same, probabilities[parent] * chance).astype(np.float64)
        yield probabilities, beliefs


def distinct_beliefs(beliefs: Floats) -> tuple[Ints, Ints]:
    """Return the first row that has each distinct belief, and the number of each row's belief."""
    keys = _keys(beliefs)
    _, first, same = np.unique(keys, return_index=True, return_inverse=True)
    return first, same


def _keys(beliefs: Floats) -> np.ndarray:
    # The support is part of the key: a state that is merely unlikely still allows its tokens.
    keys = 2 * np.round(beliefs * 1e11 + 0.123) + 0.0  # adding 0 turns -0 into 0
    keys = np.ascontiguousarray(keys + (beliefs > 0 if (beliefs >= 0).all() else 0))
    return keys.view(f"V{keys.shape[1] * 8}").ravel()


def belief_graph(process: Observer, max_beliefs: int) -> BeliefGraph | None:
    """Return the graph of reachable beliefs, or None if it has more than `max_beliefs`."""
    initial = np.asarray(process.initial, np.float64)
    found, index = [initial], {}
    if np.allclose(process.first_token, process.next_token_from(initial)) and np.allclose(
        _children(process, None, MAX_VALUES)[3],
        _children(process, initial[None], MAX_VALUES)[3],
    ):  # otherwise the first step has its own operator, and the start is never returned to
        index[_keys(initial[None])[0].tobytes()] = 0
    successors, probabilities = [], []
    for number, belief in enumerate(found):  # grows while it is walked
        _, tokens, chances, children = _children(
            process, belief[None] if number else None, MAX_VALUES
        )
        successors.append(np.full(len(process.symbols), -1))
        probabilities.append(np.bincount(tokens, chances, len(process.symbols)))
        for token, key, child in zip(tokens, _keys(children), children, strict=True):
            successors[-1][token] = index.setdefault(key.tobytes(), len(found))
            if successors[-1][token] == len(found):
                found.append(child)
        if len(found) > max_beliefs:
            return None
    return BeliefGraph(np.array(found), np.array(successors), np.array(probabilities))
