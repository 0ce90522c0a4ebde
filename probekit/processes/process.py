"""What every process offers: tokens, and the ideal observer's state after each.

Dimensions: n sequences, L positions, V symbols, S states.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import entr

from probekit.arrays import Floats, Ints, to_numpy
from probekit.data.tokens import as_tokens, encode
from probekit.errors import ProbekitError, require_int
from probekit.processes.enumeration import (
    BeliefGraph,
    Prefixes,
    belief_graph,
    belief_levels,
    enumerate_prefixes,
)

if TYPE_CHECKING:
    from probekit.files import PathLike

MAX_SAMPLE_VALUES = 2**29  # 4 GB of float64


@dataclass(frozen=True, eq=False)
class Batch:
    """Sampled sequences with the ideal observer's view of them.

    Attributes:
        tokens: [n, L]
        beliefs: [n, L, S]. Position t has seen the tokens up to and including t.
        next_token: [n, L, V]. Position t is the distribution of token t + 1.
    """

    tokens: Ints
    beliefs: Floats
    next_token: Floats


class Process(ABC):
    """Makes tokens, and knows the ideal observer's state after each.

    Attributes:
        name: How reports refer to it.
        symbols: A name for each token.
        states: A name for each coordinate of the belief.
        initial: The belief before any token. [S]
        predicts: What a model of it should output: `"next_token"`, or for a group `"state"`.
    """

    name: str
    symbols: tuple[str, ...]
    states: tuple[str, ...]
    initial: Floats
    predicts: Literal["next_token", "state"] = "next_token"
    on_simplex: bool = True  # beliefs are probability distributions
    shift_invariant: bool = True  # a stretch from mid-sequence can be read as a fresh sequence
    estimated: bool = False  # learned from data, so its beliefs are estimates
    restarts: tuple[Process, ...] = ()  # other fits to the same data

    @abstractmethod
    def _filter(self, tokens: Ints, start: Floats | None) -> tuple[Floats, Floats]:
        """Beliefs [n, L, S] and log probabilities [n, L], which are -inf at an impossible token."""

    @abstractmethod
    def _draw(self, uniform: Floats) -> tuple[Ints, Floats]:
        """Tokens [n, L] and beliefs [n, L, S], from one uniform number for each token."""

    @abstractmethod
    def next_token_from(self, beliefs: Floats) -> Floats:
        """The distribution of the next token [..., V], given beliefs [..., S]."""

    @property
    @abstractmethod
    def first_token(self) -> Floats:
        """The distribution of the first token. [V]"""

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
        rng = np.random.default_rng(require_int("seed", seed, 0))
        tokens, beliefs = self._draw(rng.random((n, length)))
        return Batch(tokens, beliefs, self.next_token_from(beliefs))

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
        files = import_module("probekit.process_files.loading")  # it imports every kind of process
        return files.save_process(self, path, overwrite=overwrite)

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
