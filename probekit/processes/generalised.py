"""Processes whose operators may have negative entries, so that beliefs leave the simplex."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from probekit.arrays import Floats, Ints
from probekit.errors import ProbekitError, require_number
from probekit.processes import kernels
from probekit.processes.operators import OperatorProcess, as_numbers, as_operators

_TOLERANCE = 1e-6  # float32 rounding passes
_CHECKED_VALUES = 2**18


class GeneralisedProcess(OperatorProcess):
    """A generalised HMM: from belief b, token z has probability b T[z] r.

    Args:
        transitions: T, as [symbol, from, to]. Entries may be negative.
        initial: The belief before the first token, scaled so that `initial @ ones` is 1.
            Stationary by default.
        ones: r. By default, the right eigenvector of the sum of T that has eigenvalue 1.
        floor: For estimated operators, which need not make a valid process. Predictions are raised
            to at least this and renormalised, so every sequence is possible; a belief that cannot
            be normalised goes back to the start. Needs `initial` and `ones`.
        name: How reports refer to it.
        symbols: A name for each token.
        states: A name for each coordinate of the belief.
    """

    on_simplex = False

    def __init__(
        self,
        transitions: ArrayLike,
        initial: ArrayLike | None = None,
        *,
        ones: ArrayLike | None = None,
        floor: float | None = None,
        name: str = "generalised process",
        symbols: Sequence[Any] | None = None,
        states: Sequence[Any] | None = None,
    ) -> None:
        operators = as_operators(transitions)
        self.floor = None if floor is None else require_number("floor", floor, 1e-100, 1)
        if floor is not None and (initial is None or ones is None):
            raise ProbekitError("With floor=, give initial= and ones= too, as they were estimated.")
        start, right = _vector("initial", initial, operators), _vector("ones", ones, operators)
        if max(np.abs(part).max() for part in (operators, start, right) if part is not None) > 1e50:
            raise ProbekitError("Entries past 1e50 would overflow. Rescale the operators' basis.")
        step = operators.sum(axis=0)
        if right is None:
            sums_to_1 = np.allclose(step.sum(axis=1), 1, rtol=0, atol=_TOLERANCE)
            right = np.ones(len(step)) if sums_to_1 else _fixed_vector(step, "ones")
            if start is not None and not sums_to_1:
                right = _scaled(right, start)  # an eigenvector has no scale of its own
        if floor is None and np.abs(step @ right - right).max() > _TOLERANCE * abs(right).max():
            raise ProbekitError(
                "The sum of transitions does not leave ones unchanged, so probabilities would not "
                "sum to 1. Correct either, or pass floor= if the operators are estimates."
            )
        start = _scaled(_fixed_vector(step.T, "initial") if start is None else start, right)
        super().__init__(operators, start, ones=right, name=name, symbols=symbols, states=states)
        if floor is None:
            self._check_short_sequences()

    @property
    def first_token(self) -> Floats:
        return self.next_token_from(self.initial)

    def next_token_from(self, beliefs: Floats) -> Floats:
        chances = self.unfloored_next_token_from(beliefs)
        if self.floor is None:
            return chances
        chances = np.maximum(chances, self.floor)
        return chances / chances.sum(axis=-1, keepdims=True)

    def unfloored_next_token_from(self, beliefs: Floats) -> Floats:
        """Return b T[z] r for each token [..., V]: its probability before any floor is applied."""
        return super().next_token_from(beliefs)

    def _draw(self, uniform: Floats) -> tuple[Ints, Floats]:
        if self.floor is not None:
            return kernels.draw_floored(
                uniform, self.initial, self.transitions, self._emission, self.ones, self.floor
            )
        tokens, beliefs = super()._draw(uniform)
        self._refuse_negative(beliefs)
        return tokens, beliefs

    def _filter(self, tokens: Ints, start: Floats | None) -> tuple[Floats, Floats]:
        if self.floor is not None:
            start = np.tile(self.initial, (len(tokens), 1)) if start is None else start
            return kernels.filter_floored(
                tokens, start, self.initial, self.transitions, self._emission, self.ones, self.floor
            )
        beliefs, log_probs = super()._filter(tokens, start)
        if start is None:  # a start from elsewhere may lie outside what the process can reach
            self._refuse_negative(beliefs[np.isfinite(log_probs.cumsum(axis=1))])
        return beliefs, log_probs

    def _definition(self) -> dict[str, Any]:
        return self._definition_with(
            "generalised", ones=self.ones, floor=self.floor, transitions=self.transitions
        )

    def _check_short_sequences(self) -> None:
        """Refuse operators that give a short sequence a negative probability.

        No finite test covers every length, so sampling and filtering check what they meet.
        """
        beliefs = self.initial[None]
        for _ in range(12):
            self._refuse_negative(beliefs)
            if len(beliefs) * self.n_symbols * (self.n_states + self.n_symbols) > _CHECKED_VALUES:
                break
            children = (beliefs @ self.transitions).reshape(-1, self.n_states)
            chances = children @ self.ones
            likely = chances > 1e-4  # dividing by less would magnify rounding into a false alarm
            beliefs = children[likely] / chances[likely, None]

    def _refuse_negative(self, beliefs: Floats) -> None:
        lowest = self.unfloored_next_token_from(beliefs).min(initial=0)
        if not lowest >= -_TOLERANCE:
            raise ProbekitError(
                f"{self.name} gives a token the probability {lowest:.3g}, so it is not a valid "
                "process. Correct transitions and initial, or pass floor= if they are estimates."
            )


def bloch_walk(a: float = 1.0, b: float = math.sqrt(51)) -> GeneralisedProcess:
    """A qubit, measured weakly along two axes (arXiv 2507.07432). No finite HMM generates it.

    A belief is (1, x, z), with (x, z) in the unit disc. Only the ratio of `a` to `b` matters: the
    nearer they are, the more each token reveals.
    """
    a, b = require_number("a", a, 1e-6, 1e6), require_number("b", b, 1e-6, 1e6)
    g = 1 / (4 * (a**2 + b**2))
    m, o = (a**2 - b**2) * g, 2 * a * b * g
    along_z = [[[1 / 4, 0, s], [0, m, 0], [s, 0, 1 / 4]] for s in (o, -o)]
    along_x = [[[1 / 4, s, 0], [s, 1 / 4, 0], [0, 0, m]] for s in (o, -o)]
    return GeneralisedProcess(
        along_z + along_x, [1, 0, 0], ones=[1, 0, 0], states=("1", "x", "z"),
        name=f"the Bloch walk (a {a:g}, b {b:.4g})",
    )  # fmt: skip


def _vector(name: str, values: ArrayLike | None, operators: Floats) -> Floats | None:
    if values is None:
        return None
    vector = as_numbers(name, values, ("state",))
    if len(vector) != operators.shape[1]:
        raise ProbekitError(
            f"{name} has {len(vector)} entries for {operators.shape[1]} states. Give one for each."
        )
    return vector


def _fixed_vector(step: Floats, name: str) -> Floats:
    """Return the one direction that `step` leaves unchanged, scaled to a largest entry of 1."""
    _, sizes, directions = np.linalg.svd(step - np.eye(len(step)))
    fixed = directions[sizes < _TOLERANCE]
    if len(fixed) == 0:
        raise ProbekitError(
            "The sum of transitions has no eigenvalue 1, so probabilities cannot sum to 1. Correct "
            "its entries (to six decimals or more), or pass floor= if they are estimates."
        )
    if len(fixed) > 1:
        raise ProbekitError(
            f"The sum of transitions leaves {len(fixed)} directions unchanged, so there is no "
            f"unique choice of {name}. Give it with {name}=."
        )
    return fixed[0] / fixed[0][np.abs(fixed[0]).argmax()]


def _scaled(vector: Floats, partner: Floats) -> Floats:
    total = vector @ partner
    if not abs(total) > max(1e-9 * np.abs(vector).max() * np.abs(partner).max(), 1e-50):
        raise ProbekitError("initial @ ones is 0, and must be 1. Give another start with initial=.")
    return vector if abs(total - 1) < 1e-9 else vector / total  # a saved process stays the same
