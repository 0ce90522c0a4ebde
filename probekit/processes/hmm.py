"""Hidden Markov models, given in either of the two usual forms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse.csgraph import connected_components

from probekit.arrays import Floats
from probekit.errors import ProbekitError, notify
from probekit.processes.operators import (
    OperatorProcess,
    as_numbers,
    as_operators,
    check_size,
    frozen,
)

_EXACT = 1e-6  # float32 rounding passes without a word
_ROUNDED = (0.002, 0.005)  # the least and most that a row typed to three decimals may miss 1 by


class HMM(OperatorProcess):
    """A hidden Markov model that emits on its transitions.

    Args:
        transitions: `transitions[z, i, j]` is P(emit z and go to j | in i).
        initial: The distribution of the state before the first token. Stationary by default.
        name: How reports refer to it.
        symbols: A name for each token.
        states: A name for each state.

    Attributes:
        matrices: `(transition, emission)` if it was made by `from_matrices`, else None.
    """

    matrices: tuple[Floats, Floats] | None = None

    def __init__(
        self,
        transitions: ArrayLike,
        initial: ArrayLike | None = None,
        *,
        name: str = "HMM",
        symbols: Sequence[Any] | None = None,
        states: Sequence[Any] | None = None,
    ) -> None:
        operators = as_operators(transitions)
        operators /= row_sums("transitions", operators)[:, None]
        start = _start(initial, operators.sum(axis=0))
        super().__init__(operators, start, name=name, symbols=symbols, states=states)

    @classmethod
    def from_matrices(
        cls,
        transition: ArrayLike,
        emission: ArrayLike,
        initial: ArrayLike | None = None,
        *,
        name: str = "HMM",
        symbols: Sequence[Any] | None = None,
        states: Sequence[Any] | None = None,
    ) -> HMM:
        """An HMM that emits from its states, with hmmlearn's conventions.

        A belief is the posterior of the state that emitted the latest token.

        Args:
            transition: [from, to]
            emission: [state, symbol]
            initial: The distribution of the state that emits the first token.
        """
        moves = as_numbers("transition", transition, ("from", "to"))
        emits = as_numbers("emission", emission, ("state", "symbol"))
        if not len(moves) == moves.shape[1] == len(emits):
            raise ProbekitError(
                f"transition must be [S, S] and emission [S, V] for S states, got {moves.shape} "
                f"and {emits.shape}. Each row of emission belongs to one state"
                + (", so transpose it." if len(moves) == emits.shape[1] else ".")
            )
        check_size(emits.shape[1], len(moves))
        moves /= row_sums("transition", moves)[:, None]
        emits /= row_sums("emission", emits)[:, None]
        start = _start(initial, moves)
        process = cls.__new__(cls)
        OperatorProcess.__init__(
            process, moves * emits.T[:, None, :], start, first=start * emits.T,
            name=name, symbols=symbols, states=states,
        )  # fmt: skip
        process.matrices = (frozen(moves), frozen(emits))
        return process

    def _definition(self) -> dict[str, Any]:
        if self.matrices is None:
            return self._definition_with("hmm", transitions=self.transitions)
        return self._definition_with("hmm", transition=self.matrices[0], emission=self.matrices[1])


def row_sums(name: str, array: Floats) -> Floats:
    """Return the sum of each row of probabilities, and refuse one that is not 1 up to rounding.

    For [symbol, from, to], a row is everything that leaves one state.
    """
    layers = array.reshape((1,) * (3 - array.ndim) + array.shape)
    sums, is_rounding = _sums(layers, axes=(0, 2))

    def label(row: int) -> str:
        over = " (over all symbols)" if array.ndim == 3 else ""
        return name if array.ndim == 1 else f"Row {row} of {name}{over}"

    if (array < 0).any():
        where = np.argwhere(array < 0)[0]
        row = where[-2] if array.ndim > 1 else 0
        raise ProbekitError(
            f"{name}{where.tolist()} is {array[tuple(where)]:g}, and a probability cannot be "
            f"negative. {label(row)} sums to {sums[row]:.6g}; correct that entry."
        )
    worst = int((np.abs(sums - 1) + ~is_rounding).argmax())
    if not is_rounding[worst]:
        transposed = array.ndim > 1 and _sums(layers, axes=(0, 1))[1].all()
        cure = "Its columns do sum to 1, so transpose it." if transposed else "Correct it."
        if not transposed and abs(sums[worst] - 1) < 0.05:
            cure = "Correct it, or if it is rounded, give three decimals or more."
        if array.ndim == 3 and not transposed and _sums(layers, axes=(1, 2))[1].all():
            cure = "Its first axis seems to be the state left. Order the axes [symbol, from, to]."
        raise ProbekitError(f"{label(worst)} sums to {sums[worst]:.6g}, not 1. {cure}")
    if abs(sums[worst] - 1) > _EXACT:
        notify(f"{label(worst)} sums to {sums[worst]:.6g}. Taken as rounding, and renormalised.")
    # Rows that are already exact stay so to the last bit, which keeps a saved process the same.
    return np.where(np.abs(sums - 1) < 1e-13, 1.0, sums)


def _sums(layers: Floats, axes: tuple[int, int]) -> tuple[Floats, np.ndarray]:
    """Return the sums, and whether rounding to three decimals explains each one's miss of 1."""
    with np.errstate(over="ignore", invalid="ignore"):
        sums = layers.sum(axis=axes)
    allowed = np.clip(0.0005 * (layers != 0).sum(axis=axes), *_ROUNDED)
    return sums, np.abs(sums - 1) <= allowed + 1e-12


def stationary(transition: Floats) -> Floats:
    """Return the one distribution that `transition` leaves unchanged."""
    _, component = connected_components(transition > 0, connection="strong")
    source, target = np.nonzero(transition)
    closed = np.setdiff1d(component, component[source[component[source] != component[target]]])
    if len(closed) > 1:
        raise ProbekitError(
            f"There is no unique stationary start: the states fall into {len(closed)} sets that "
            "never reach each other. Give the start with initial=."
        )
    # Grassmann, Taksar and Heyman's elimination never subtracts, so rare transitions stay exact.
    recurrent = np.flatnonzero(component == closed[0])
    moves = transition[np.ix_(recurrent, recurrent)]
    for k in range(len(moves) - 1, 0, -1):
        moves[:k, k] /= moves[k, :k].sum()
        moves[:k, :k] += np.outer(moves[:k, k], moves[k, :k])
    mass = np.ones(len(moves))
    for k in range(1, len(moves)):
        mass[k] = mass[:k] @ moves[:k, k]
        mass[: k + 1] /= mass[: k + 1].sum()  # a long chain of large ratios would overflow
    distribution = np.zeros(len(transition))
    distribution[recurrent] = mass / mass.sum()
    return distribution


def _start(initial: ArrayLike | None, transition: Floats) -> Floats:
    if initial is None:
        return stationary(transition)
    start = as_numbers("initial", initial, ("state",))
    if len(start) != len(transition):
        raise ProbekitError(
            f"initial has {len(start)} entries for {len(transition)} states. Give one for each."
        )
    return start / row_sums("initial", start)
