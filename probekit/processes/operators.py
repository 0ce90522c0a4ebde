"""Processes in which each token acts on the belief as a matrix."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from probekit.arrays import Floats, Ints, to_numpy
from probekit.data.tokens import names
from probekit.errors import ProbekitError
from probekit.processes import kernels
from probekit.processes.process import Process

MAX_ENTRIES = 2**26  # symbols × states², 0.5 GB
_ROUND_OFF = 1e-14  # with negative entries, a probability this small is a 0 left by cancellation
_MANY_SEQUENCES, _FEW_STATES = 1000, 8  # where drawing side by side pays for compiling it


class OperatorProcess(Process):
    """The shared core of HMMs and generalised processes. Subclasses validate; this does not.

    From belief b, token z has probability b T[z] r, and the next belief is b T[z] over that.

    Attributes:
        transitions: T. [V, S, S]
        first: The unscaled belief after each first token; `initial @ T[z]` unless given. [V, S]
        ones: r, which is all ones for an HMM. [S]
    """

    def __init__(
        self,
        transitions: Floats,
        initial: Floats,
        *,
        first: Floats | None = None,
        ones: Floats | None = None,
        name: str,
        symbols: Sequence[Any] | None,
        states: Sequence[Any] | None,
    ) -> None:
        n_symbols, n_states, _ = transitions.shape
        self.name = str(name)
        for kind, given in (("symbols", symbols), ("states", states)):
            if not (given is None or np.iterable(given)):
                raise ProbekitError(f"{kind} must be a list of names, got {given!r}.")
        self.symbols = names("symbols", symbols, n_symbols)
        self.states = names("states", states, n_states)
        self.transitions = frozen(transitions)
        self.initial = frozen(initial)
        self.first = frozen(initial @ transitions if first is None else first)
        self.ones = frozen(np.ones(n_states) if ones is None else ones)
        self._emission = frozen((self.transitions @ self.ones).T)
        # Below this, one more step could round a coordinate of the belief to 0.
        self._fading = 1e-300 / np.abs(transitions[transitions != 0]).min(initial=1.0).item()
        self.shift_invariant = self._starts_stationary()

    @property
    def first_token(self) -> Floats:
        return self._without_round_off(self.first @ self.ones)

    def next_token_from(self, beliefs: Floats) -> Floats:
        flat = np.reshape(beliefs, (-1, self.n_states)) @ self._emission
        return self._without_round_off(flat.reshape(*np.shape(beliefs)[:-1], self.n_symbols))

    def _draw(self, uniform: Floats) -> tuple[Ints, Floats]:
        is_wide = len(uniform) >= _MANY_SEQUENCES and self.n_states <= _FEW_STATES
        draw = kernels.draw_side_by_side if is_wide else kernels.draw
        return draw(uniform, self.first, self.transitions, self._emission, self.ones)

    def _filter(self, tokens: Ints, start: Floats | None) -> tuple[Floats, Floats]:
        opening = self._opening(tokens, start)
        beliefs, chances = kernels.filter_rest(tokens, opening, self.transitions, self.ones)
        with np.errstate(divide="ignore"):
            log_probs = np.log(np.maximum(chances, 0))
        # A state whose probability underflows could never come back, though the data may ask it to.
        for s in kernels.fading_sequences(beliefs, self._fading):
            beliefs[s], log_probs[s] = kernels.filter_wide(
                tokens[s], opening[s], self.transitions, self.ones
            )
        if not self.on_simplex:
            log_probs[np.isnan(log_probs)] = -np.inf
            # Tiny is impossible only if large terms cancelled; a faded component can come back.
            for s, t in np.argwhere(np.isfinite(log_probs) & (log_probs < math.log(_ROUND_OFF))):
                before = beliefs[s, t - 1] if t else self.initial if start is None else start[s]
                terms = np.abs(before) @ np.abs(self.transitions[tokens[s, t]]) @ np.abs(self.ones)
                if np.exp(log_probs[s, t]) < _ROUND_OFF * terms:
                    log_probs[s, t] = -np.inf
        return beliefs, log_probs

    def _draw_states(self, tokens: Ints, beliefs: Floats, seed: int) -> Ints | None:
        if not self.on_simplex:
            return None
        with np.errstate(divide="ignore"):
            log_beliefs = np.log(beliefs)
        # A state that underflowed may be the only one that explains a later token.
        for s in kernels.fading_sequences(beliefs, self._fading):
            log_beliefs[s] = kernels.log_forward(tokens[s], self.first, self.transitions)
        # A stream of its own, since the seed's first stream may have drawn these very tokens.
        uniform = np.random.default_rng(seed).spawn(1)[0].random(tokens.shape)
        return kernels.draw_backward(tokens, log_beliefs, self.transitions, uniform)

    def _definition_with(self, kind: str, **own: Any) -> dict[str, Any]:
        named = {"name": self.name, "symbols": list(self.symbols), "states": list(self.states)}
        return {"kind": kind, **named, "initial": self.initial, **own}

    def _without_round_off(self, chances: Floats) -> Floats:
        return chances if self.on_simplex else np.where(np.abs(chances) < _ROUND_OFF, 0.0, chances)

    def _starts_stationary(self) -> bool:
        after_one = self.first.sum(axis=0)
        return np.allclose(after_one @ self.transitions, self.first, atol=1e-9)

    def _opening(self, tokens: Ints, start: Floats | None) -> Floats:
        if start is None:
            return self.first[tokens[:, 0]]
        return kernels.step_each(start, tokens[:, 0].copy(), self.transitions)


def as_numbers(name: str, values: Any, axes: Sequence[str]) -> Floats:
    """Return a user's values as a finite array, with one dimension for each of `axes`."""
    layout = f"[{', '.join(axes)}]"
    try:
        given = to_numpy(values)
        if given.dtype.kind == "c":
            raise TypeError
        array = given.astype(np.float64)
    except (ValueError, TypeError, OverflowError) as error:
        if text := _text_among(values):
            raise ProbekitError(
                f"{name} holds the text {text[:40]!r}, which is not a number. Write real numbers "
                "as decimals with a point, such as 0.333333 for 1/3."
            ) from error
        raise ProbekitError(
            f"{name} must be real numbers laid out as {layout}, with rows of equal length."
        ) from error
    if array.ndim != len(axes) or array.size == 0:
        raise ProbekitError(f"{name} must be laid out as {layout}, got shape {array.shape}.")
    if not np.isfinite(array).all():
        where = np.argwhere(~np.isfinite(array))[0]
        raise ProbekitError(
            f"{name}{where.tolist()} is {array[tuple(where)]}. Every entry must be finite."
        )
    return array


def _text_among(values: Any) -> str | None:
    """Return the first entry that is a string and no number, such as "1/3" or "0,5"."""
    try:
        entries = np.array(values, dtype=object).ravel()
    except (ValueError, TypeError, RuntimeError):
        return None
    for entry in entries:
        try:
            float(entry if isinstance(entry, str) else 0)
        except ValueError:
            return str(entry)
    return None


def as_operators(transitions: Any) -> Floats:
    operators = as_numbers("transitions", transitions, ("symbol", "from", "to"))
    if operators.shape[1] != operators.shape[2]:
        cure = "For a transition and an emission matrix, use HMM.from_matrices."
        for axis, order in ((2, "[from, to, symbol]"), (1, "[from, symbol, to]")):
            if operators.shape[0] == operators.shape[3 - axis]:
                cure = f"If its axes are {order}, pass np.moveaxis(transitions, {axis}, 0)."
        raise ProbekitError(
            f"transitions must be [symbol, from, to] with square matrices, got shape "
            f"{operators.shape}. {cure}"
        )
    check_size(*operators.shape[:2])
    return operators


def check_size(n_symbols: int, n_states: int) -> None:
    if n_symbols * n_states**2 > MAX_ENTRIES:
        raise ProbekitError(
            f"{n_states:,} states and {n_symbols:,} symbols are past the limit: symbols × states² "
            f"may be at most {MAX_ENTRIES:,}. Use fewer of either."
        )


def frozen(array: Floats) -> Floats:
    array = np.array(array, dtype=np.float64, order="C")
    array.flags.writeable = False
    return array
