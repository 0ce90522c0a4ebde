"""What every process offers: tokens, and the ideal observer's state after each.

Dimensions: n sequences, L positions, V symbols, S states.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import InitVar, dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import entr

from probekit.arrays import Floats, Ints, to_numpy
from probekit.data.process_documents import encode_document
from probekit.data.tokens import as_tokens, encode, names
from probekit.errors import ProbekitError, require_int
from probekit.files import PathLike, refuse_to_overwrite, write_file
from probekit.processes import stepwise
from probekit.processes.enumeration import (
    BeliefGraph,
    Prefixes,
    belief_graph,
    belief_levels,
    enumerate_prefixes,
)

MAX_SAMPLE_VALUES = 2**29  # 4 GB of float64


@dataclass(frozen=True, eq=False)
class Batch:
    """Sampled sequences with the ideal observer's view of them.

    Attributes:
        tokens: [n, L]
        beliefs: [n, L, S]. Position t has seen the tokens up to and including t.
        next_token: [n, L, V]. Position t is the distribution of token t + 1.
    """

    # In a slot, so that `vars(batch)` holds arrays alone, as for `np.savez(path, **vars(batch))`.
    __slots__ = ("__dict__", "__weakref__", "_states")

    tokens: Ints
    beliefs: Floats
    next_token: Floats
    _draw_states: InitVar[Callable[[], Ints | None] | None] = field(default=None, kw_only=True)

    def __post_init__(self, _draw_states: Callable[[], Ints | None] | None) -> None:
        object.__setattr__(self, "_states", _draw_states)

    def __setstate__(self, state: Any) -> None:
        """Fill the slots when unpickling, since a frozen class refuses pickle's own way."""
        arrays, slots = state if isinstance(state, tuple) else (state, {})
        vars(self).update(arrays)
        object.__setattr__(self, "_states", slots.get("_states"))

    @property
    def states(self) -> Ints | None:
        """The true hidden state after each token, as an index into `process.states`. [n, L]

        It is drawn when first asked for, and is None for a process without hidden states.
        """
        states = object.__getattribute__(self, "_states")
        if callable(states):
            object.__setattr__(self, "_states", states := states())
        return states


class Process(ABC):
    """Makes tokens, and knows the ideal observer's state after each.

    A subclass sets `symbols` and `initial`, and defines `next_token_from` and `next_belief_from`.

    Attributes:
        name: How reports refer to it.
        symbols: A name for each token.
        states: A name for each coordinate of the belief.
        initial: The belief before any token. [S]
        predicts: What a model of it should output: `"next_token"`, or for a group `"state"`.
    """

    symbols: tuple[str, ...]
    initial: Floats
    predicts: Literal["next_token", "state"] = "next_token"
    on_simplex: bool = True  # beliefs are probability distributions
    estimated: bool = False  # learned from data, so its beliefs are estimates
    extracted: bool = False  # read from a model's own predictions, which then cannot confirm it
    restarts: tuple[Process, ...] = ()  # other fits to the same data

    @abstractmethod
    def next_token_from(self, beliefs: Floats) -> Floats:
        """The distribution of the next token [..., V], given beliefs [..., S]."""

    def next_belief_from(self, beliefs: Floats, tokens: Ints) -> Floats:
        """The beliefs [n, S] after one more token each [n], given those before it [n, S].

        A subclass is asked only about tokens that are possible.
        """
        if type(self)._filter is Process._filter:
            raise ProbekitError(
                f"{type(self).__name__} does not say how a token changes the belief. Define "
                "next_belief_from(self, beliefs, tokens)."
            )
        return self.beliefs(np.reshape(tokens, (-1, 1)), start=beliefs)[:, 0]

    @property
    def first_token(self) -> Floats:
        """The distribution of the first token. [V]"""
        return self.next_token_from(np.array([self.initial], np.float64))[0]

    # The next three are defaults, which a subclass replaces by assigning to them.

    @cached_property
    def name(self) -> str:
        return type(self).__name__

    @cached_property
    def states(self) -> tuple[str, ...]:
        return names("states", None, len(self.initial))

    @cached_property
    def shift_invariant(self) -> bool:
        """Whether a stretch from mid-sequence can be read as a fresh sequence."""
        return self._starts_stationary()

    @property
    def n_symbols(self) -> int:
        return len(self.symbols)

    @property
    def n_states(self) -> int:
        return len(self.states)

    @property
    def n_outputs(self) -> int:
        """How many logits a model of this process has."""
        return self.n_symbols if self.predicts == "next_token" else self.n_states

    def ideal_from(self, beliefs: Floats) -> Floats:
        """What the ideal model outputs [..., n_outputs], given beliefs [..., S]."""
        return self.next_token_from(beliefs) if self.predicts == "next_token" else beliefs

    def belief_targets(self) -> dict[str, Callable[[Floats], Floats]]:
        """Functions of the belief that can be probed for by name. NaN marks a row to leave out."""
        return {"beliefs": lambda beliefs: beliefs, "next_token": self.next_token_from}

    def sample(self, n: int, length: int, seed: int = 0) -> Batch:
        """Draw `n` sequences of `length` tokens."""
        n, length = require_int("n", n), require_int("length", length)
        if n * length * (self.n_states + self.n_symbols) > MAX_SAMPLE_VALUES:
            raise ProbekitError(
                f"{n:,} sequences of {length:,} tokens with their beliefs would pass the limit of "
                "4 GB. Sample fewer at a time, with a new seed for each batch."
            )
        seed = require_int("seed", seed, 0)
        tokens, beliefs = self._draw(np.random.default_rng(seed).random((n, length)))
        states = partial(self._draw_states, tokens, beliefs, seed)
        return Batch(tokens, beliefs, self.next_token_from(beliefs), _draw_states=states)

    def sample_states(self, tokens: ArrayLike, seed: int = 0) -> Ints:
        """Draw the hidden state after each token, given the whole of each sequence. [n, L]"""
        checked, seed = as_tokens(tokens, self.n_symbols), require_int("seed", seed, 0)
        rows = np.atleast_2d(checked)
        states = self._draw_states(rows, self.beliefs(rows), seed)
        if states is None:
            raise ProbekitError(
                f"{self.name} has no hidden states to draw. HMMs, groups, and mixtures and "
                "products of HMMs have them."
            )
        return states.reshape(checked.shape)

    def beliefs(self, tokens: ArrayLike, start: ArrayLike | None = None) -> Floats:
        """The belief after each token. [n, L, S]

        `start` ([S] or [n, S]) is a belief held in mid-sequence, to go on from.
        """
        return self._observe(tokens, start)[0]

    def next_token(self, tokens: ArrayLike) -> Floats:
        """At position t, the distribution of token t + 1. [n, L, V]"""
        return self.next_token_from(self.beliefs(tokens))

    def log_prob(self, tokens: ArrayLike) -> Floats:
        """log P(token t | those before). [n, L]"""
        return self._observe(tokens, None)[1]

    def encode(self, symbols: str | Sequence[str]) -> Ints:
        """The tokens for a sequence of symbol names."""
        return encode(symbols, self.symbols)

    def prefixes(self, length: int) -> Prefixes:
        """Every possible sequence of exactly `length` tokens, with its probability and belief."""
        return enumerate_prefixes(self, require_int("length", length))

    def belief_graph(self, max_beliefs: int = 1000) -> BeliefGraph:
        """The reachable beliefs, the prior first, and the tokens that lead from one to another."""
        graph = belief_graph(self, require_int("max_beliefs", max_beliefs))
        if graph is None:
            raise ProbekitError(
                f"{self.name} reaches more than {max_beliefs:,} beliefs, perhaps infinitely many. "
                "Raise max_beliefs, or list those of one length with prefixes(length)."
            )
        return graph

    def optimal_loss(self, length: int) -> Floats:
        """The ideal observer's exact cross-entropy at each position, in nats. [L]"""
        levels = belief_levels(self, require_int("length", length))
        return np.array([p @ entr(self.ideal_from(beliefs)).sum(axis=1) for p, beliefs in levels])

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Write a .json, .toml or .npz file that `load_process` reads."""
        refuse_to_overwrite(path, overwrite)
        return write_file(path, encode_document(self._document(), Path(path)))

    def _document(self) -> dict[str, Any]:
        """Return the table that `save` writes to a file."""
        table = self._definition()
        table |= {flag: True for flag in ("estimated", "extracted") if getattr(self, flag)}
        # Only where it overrides the matrices, so that a file whose start is edited stays truthful.
        if self.shift_invariant != self._starts_stationary():
            table["shift_invariant"] = bool(self.shift_invariant)
        if self.restarts:
            table["restarts"] = [other._document() for other in self.restarts]
        return {key: value for key, value in table.items() if value is not None}

    def _definition(self) -> dict[str, Any]:
        """Return the process's kind, and the arguments that build it again."""
        raise ProbekitError(
            f"There is no file format for a {type(self).__name__}. HMMs, generalised processes, "
            "groups, mixtures and products can be saved."
        )

    def _starts_stationary(self) -> bool:
        """Return whether the belief after one token is, on average, the one before it."""
        if type(self)._filter is not Process._filter:
            return True  # a subclass with its own filter sets `shift_invariant` itself
        after = self.prefixes(1)
        return np.allclose(after.probabilities @ after.beliefs, self.initial, atol=1e-9)

    def _filter(self, tokens: Ints, start: Floats | None) -> tuple[Floats, Floats]:
        """Return beliefs [n, L, S] and log probabilities [n, L], -inf at an impossible token."""
        return stepwise.filter_tokens(self, tokens, start)

    def _draw(self, uniform: Floats) -> tuple[Ints, Floats]:
        """Draw tokens [n, L] and beliefs [n, L, S], from one uniform number for each token."""
        return stepwise.draw_tokens(self, uniform)

    def _draw_states(self, tokens: Ints, beliefs: Floats, seed: int) -> Ints | None:
        """Draw hidden states [n, L] given the tokens, or return None if the process has none."""
        return None

    def _observe(self, tokens: Any, start: Any) -> tuple[Floats, Floats]:
        tokens = as_tokens(tokens, self.n_symbols)
        rows = np.atleast_2d(tokens)
        beliefs, log_probs = self._filter(rows, self._starts(start, len(rows)))
        if np.isneginf(log_probs).any():
            sequence, position = np.argwhere(np.isneginf(log_probs))[0]
            raise ImpossibleSequence(self, rows[sequence], sequence, position)
        return (beliefs, log_probs) if tokens.ndim == 2 else (beliefs[0], log_probs[0])

    def _starts(self, start: Any, n: int) -> Floats | None:
        if start is None:
            return None
        start = to_numpy(start).astype(np.float64)
        if start.shape not in ((self.n_states,), (n, self.n_states)):
            raise ProbekitError(
                f"start must be [{self.n_states}] or [{n}, {self.n_states}], got {start.shape}."
            )
        is_distribution = (start >= 0).all() and np.allclose(start.sum(axis=-1), 1)
        if not np.isfinite(start).all() or (self.on_simplex and not is_distribution):
            raise ProbekitError("start must be a belief: finite, not negative and summing to 1.")
        return np.array(np.broadcast_to(start, (n, self.n_states)), order="C")

    def __repr__(self) -> str:
        return f"<{self.name}: {self.n_states} states, {self.n_symbols} symbols>"


class ImpossibleSequence(ProbekitError):
    def __init__(self, process: Process, tokens: Ints, sequence: int, position: int) -> None:
        self.process, self.tokens, self.sequence, self.position = (
            process,
            tokens,
            sequence,
            position,
        )
        before = tokens[max(0, position - 8) : position].tolist()
        super().__init__(
            f"Sequence {sequence} is impossible under {process.name}: token {tokens[position]} at "
            f"position {position} has probability 0 after {before}. Check that the data comes "
            "from this process, with the same start and order of symbols."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return ProbekitError, self.args
