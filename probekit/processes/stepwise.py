"""Filtering and sampling from a process's two rules alone: the next token and the next belief.

Dimensions: n sequences, L positions, V symbols, S states.
"""

from typing import Protocol

import numpy as np

from probekit.arrays import Floats, Ints
from probekit.errors import ProbekitError

_TOLERANCE = 1e-6


class Observer(Protocol):
    """What this module and `enumeration` need of a `Process`, which is built on them."""

    symbols: tuple[str, ...]
    initial: Floats
    on_simplex: bool

    @property
    def name(self) -> str: ...

    @property
    def first_token(self) -> Floats: ...

    def next_token_from(self, beliefs: Floats) -> Floats: ...

    def next_belief_from(self, beliefs: Floats, tokens: Ints) -> Floats: ...

    def _filter(self, tokens: Ints, start: Floats | None) -> tuple[Floats, Floats]: ...


def filter_tokens(process: Observer, tokens: Ints, start: Floats | None) -> tuple[Floats, Floats]:
    """Return beliefs [n, L, S] and log probabilities [n, L].

    An impossible token changes no belief.
    """
    n, length = tokens.shape
    belief = np.array(np.tile(process.initial, (n, 1)) if start is None else start, np.float64)
    beliefs, chances = np.empty((n, length, belief.shape[1])), np.empty((n, length))
    for t in range(length):
        predicted = _predicted(process, belief, is_first=t == 0 and start is None)
        chances[:, t] = predicted[np.arange(n), tokens[:, t]]
        if (possible := chances[:, t] > 0).any():
            belief[possible] = _updated(process, belief[possible], tokens[possible, t])
        beliefs[:, t] = belief
    with np.errstate(divide="ignore"):
        return beliefs, np.log(chances)


def draw_tokens(process: Observer, uniform: Floats) -> tuple[Ints, Floats]:
    """Draw tokens [n, L] and beliefs [n, L, S], from one uniform number for each token."""
    n, length = uniform.shape
    belief = np.tile(process.initial, (n, 1)).astype(np.float64)
    tokens, beliefs = np.empty((n, length), np.int64), np.empty((n, length, belief.shape[1]))
    for t in range(length):
        cumulative = _predicted(process, belief, is_first=t == 0).cumsum(axis=1)
        tokens[:, t] = (cumulative > uniform[:, t, None] * cumulative[:, -1:]).argmax(axis=1)
        belief = beliefs[:, t] = _updated(process, belief, tokens[:, t])
    return tokens, beliefs


def _predicted(process: Observer, beliefs: Floats, is_first: bool) -> Floats:
    n, size = len(beliefs), len(process.symbols)
    chances = np.tile(process.first_token, (n, 1)) if is_first else process.next_token_from(beliefs)
    return _checked(f"{process.name}'s next_token_from", chances, (n, size), on_simplex=True)


def _updated(process: Observer, beliefs: Floats, tokens: Ints) -> Floats:
    after = process.next_belief_from(beliefs, tokens)
    return _checked(f"{process.name}'s next_belief_from", after, beliefs.shape, process.on_simplex)


def _checked(method: str, returned: Floats, shape: tuple[int, ...], on_simplex: bool) -> Floats:
    rows = np.array(returned, np.float64)
    if rows.shape != shape:
        raise ProbekitError(f"{method} returned shape {rows.shape}. Return a row each: {shape}.")
    wrong = ~np.isfinite(rows).all(axis=1)
    if on_simplex:
        wrong |= (rows < 0).any(axis=1) | (np.abs(rows.sum(axis=1) - 1) > _TOLERANCE)
    if wrong.any():
        raise ProbekitError(
            f"{method} returned {rows[wrong.argmax(), :10].tolist()}. Each row must be finite and "
            "a probability distribution; for beliefs that are not, set on_simplex = False."
        )
    return rows
