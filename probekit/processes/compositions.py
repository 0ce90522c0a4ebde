"""Processes made of processes: one at a time (a mixture) or all at once (a product)."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from probekit.arrays import Floats, Ints
from probekit.errors import ProbekitError, require_int, require_number
from probekit.processes import kernels
from probekit.processes.hmm import row_sums
from probekit.processes.operators import OperatorProcess, as_numbers, check_size, frozen
from probekit.processes.process import MAX_SAMPLE_VALUES, Batch, Process

Target = Callable[[Floats], Floats]

_RULED_OUT = 1e-290  # below this, a component's share of the belief has lost digits to underflow


@dataclass(frozen=True, eq=False)
class SwitchBatch(Batch):
    """A batch whose sequences change component at a known position.

    Attributes:
        components: The component that emitted each token. [n, L]
    """

    components: Ints


class Mixture(OperatorProcess):
    """One component emits at a time, and the observer is not told which. Made by `mixture`.

    Attributes:
        components: The processes mixed.
        weights: The probability of drawing each.
        switch_rate: The probability of drawing again before each later token.
    """

    def __init__(
        self,
        components: Sequence[Process],
        weights: ArrayLike | None = None,
        *,
        switch_rate: float = 0.0,
        name: str | None = None,
    ) -> None:
        self.components = parts = _parts("components", components)
        self.weights = frozen(_weights(weights, len(parts)))
        self.switch_rate = require_number("switch_rate", switch_rate, 0, 1)
        self.on_simplex = all(part.on_simplex for part in parts)
        self.estimated = any(part.estimated for part in parts)

        symbols = dict.fromkeys(symbol for part in parts for symbol in part.symbols)
        token_of = {symbol: token for token, symbol in enumerate(symbols)}
        self._tokens = [np.array([token_of[symbol] for symbol in part.symbols]) for part in parts]
        edges = np.cumsum([0, *(part.n_states for part in parts)]).tolist()
        self._blocks = [slice(*pair) for pair in itertools.pairwise(edges)]
        check_size(len(symbols), edges[-1])

        stay = np.zeros((len(symbols), edges[-1], edges[-1]))
        first, initial = np.zeros(stay.shape[:2]), np.zeros(edges[-1])
        for k, (part, block) in enumerate(zip(parts, self._blocks, strict=True)):
            stay[self._tokens[k], block, block] = part.transitions
            first[self._tokens[k], block] = self.weights[k] * part.first
            initial[block] = self.weights[k] * part.initial
        ones = np.concatenate([part.ones for part in parts])
        restart = ones[:, None] * first[:, None, :]  # from any state, as at the first token
        if name is None:
            switching = f", switching at rate {self.switch_rate:g}" if self.switch_rate else ""
            name = f"a mixture of {_listed(parts)}{switching}"
        super().__init__(
            (1 - self.switch_rate) * stay + self.switch_rate * restart, initial, first=first,
            ones=ones, name=name, symbols=list(symbols),
            states=[f"{k}:{state}" for k, part in enumerate(parts) for state in part.states],
        )  # fmt: skip

    def belief_targets(self) -> dict[str, Target]:
        targets = super().belief_targets() | {"components": self._posterior}
        for k, part in enumerate(self.components):
            targets |= _nested(f"component.{k}", part, partial(self._normalised, k))
            targets[f"component.{k}.weighted"] = partial(self._weighted, k)
        return targets

    def sample_with_switch(
        self, n: int, length: int, *, position: int, seed: int = 0
    ) -> SwitchBatch:
        """Draw sequences that each change component exactly once.

        A different component starts afresh with the token at `position`. The beliefs are those of
        the ideal observer, who knows `switch_rate` and is not told of the switch.
        """
        n, length = require_int("n", n), require_int("length", length, 2)
        position = require_int("position", position, 1, length - 1)
        chances = np.outer(self.weights, self.weights)  # [before, after]
        np.fill_diagonal(chances, 0)
        if not chances.any():
            raise ProbekitError("A switch needs two components with weights above 0.")
        require_int("n", n, 1, MAX_SAMPLE_VALUES // (length * (self.n_states + self.n_symbols)))
        rng = np.random.default_rng(require_int("seed", seed, 0))
        drawn = rng.choice(chances.size, n, p=chances.ravel() / chances.sum())
        tokens, active = np.empty((n, length), np.int64), np.empty((n, length), np.int64)
        spans = slice(0, position), slice(position, length)
        for span, chosen in zip(spans, np.unravel_index(drawn, chances.shape), strict=True):
            active[:, span] = chosen[:, None]
            for k in np.unique(chosen):
                uniform = rng.random(tokens[chosen == k, span].shape)
                tokens[chosen == k, span] = self._tokens[k][self.components[k]._draw(uniform)[0]]
        beliefs = self.beliefs(tokens)
        states_seed = int(rng.integers(2**32))
        states = partial(self._states_around_switch, tokens, active, spans, states_seed)
        return SwitchBatch(
            tokens, beliefs, self.next_token_from(beliefs), active, _draw_states=states
        )

    def _states_around_switch(
        self, tokens: Ints, active: Ints, spans: Sequence[slice], seed: int
    ) -> Ints | None:
        """Draw the hidden states of each stretch from the component that emitted it."""
        if not self.on_simplex:
            return None
        states = np.empty_like(tokens)
        for stream, (span, k) in enumerate(itertools.product(spans, range(len(self.components)))):
            if (rows := active[:, span.start] == k).any():
                own_token = np.zeros(self.n_symbols, np.int64)
                own_token[self._tokens[k]] = np.arange(len(self._tokens[k]))
                own = self.components[k].sample_states(own_token[tokens[rows, span]], seed + stream)
                states[rows, span] = self._blocks[k].start + own
        return states

    def _definition(self) -> dict[str, Any]:
        return {
            "kind": "mixture",
            "name": self.name,
            "weights": self.weights,
            "switch_rate": self.switch_rate,
            "components": [part._document() for part in self.components],
        }

    def _posterior(self, beliefs: Floats) -> Floats:
        return np.add.reduceat(beliefs * self.ones, [b.start for b in self._blocks], axis=-1)

    def _weighted(self, k: int, beliefs: Floats) -> Floats:
        return beliefs[..., self._blocks[k]]

    def _normalised(self, k: int, beliefs: Floats) -> Floats:
        posterior = self._posterior(beliefs)[..., k, None]
        return self._weighted(k, beliefs) / np.where(posterior > _RULED_OUT, posterior, np.nan)


class Product(OperatorProcess):
    """Independent factors that step together, with one token for each tuple. Made by `product`.

    Attributes:
        factors: The processes multiplied.
    """

    def __init__(self, factors: Sequence[Process], *, name: str | None = None) -> None:
        self.factors = parts = _parts("factors", factors)
        check_size(math.prod(p.n_symbols for p in parts), math.prod(p.n_states for p in parts))
        self.on_simplex = all(part.on_simplex for part in parts)
        self.estimated = any(part.estimated for part in parts)
        super().__init__(
            _kronecker([part.transitions for part in parts]),
            _kronecker([part.initial for part in parts]),
            first=_kronecker([part.first for part in parts]),
            ones=_kronecker([part.ones for part in parts]),
            name=f"a product of {_listed(parts)}" if name is None else name,
            symbols=_tuples([part.symbols for part in parts]),
            states=_tuples([part.states for part in parts]),
        )

    def belief_targets(self) -> dict[str, Target]:
        targets = super().belief_targets()
        for k, part in enumerate(self.factors):
            targets |= _nested(f"factor.{k}", part, partial(self._marginal, k))
        return targets

    def _draw(self, uniform: Floats) -> tuple[Ints, Floats]:
        """Draw each factor in turn, from the randomness that the one before left unused.

        Joint tokens are in dictionary order, so these are the tokens that the joint would give.
        """
        tokens, beliefs = np.zeros(uniform.shape, np.int64), []
        for k, part in enumerate(self.factors):
            own, belief = part._draw(uniform)
            tokens = tokens * part.n_symbols + own
            beliefs.append(belief)
            if k + 1 < len(self.factors):
                first_token = part.first @ part.ones
                uniform = kernels.unused_uniform(uniform, own, belief, first_token, part._emission)
        return tokens, _joint(beliefs)

    def _filter(self, tokens: Ints, start: Floats | None) -> tuple[Floats, Floats]:
        if start is not None:  # it need not be a product of the factors' beliefs
            return super()._filter(tokens, start)
        own = np.unravel_index(tokens, [part.n_symbols for part in self.factors])
        found = [
            part._filter(np.ascontiguousarray(own[k]), None) for k, part in enumerate(self.factors)
        ]
        return _joint([beliefs for beliefs, _ in found]), np.sum([p for _, p in found], axis=0)

    def _definition(self) -> dict[str, Any]:
        factors = [part._document() for part in self.factors]
        return {"kind": "product", "name": self.name, "factors": factors}

    def _marginal(self, k: int, beliefs: Floats) -> Floats:
        sum_out_others = [
            np.eye(part.n_states) if other == k else part.ones[:, None]
            for other, part in enumerate(self.factors)
        ]
        return beliefs @ _kronecker(sum_out_others)


def mixture(
    components: Sequence[Process],
    weights: ArrayLike | None = None,
    *,
    switch_rate: float = 0.0,
    name: str | None = None,
) -> Mixture:
    """A process that draws one of `components` for each sequence.

    Its alphabet is the union of theirs, matched by name. Its targets are `"beliefs"` (joint),
    `"components"` (the posterior over them), `"component.0"` (the belief given that component) and
    `"component.0.weighted"` (that times its posterior).

    Args:
        components: HMMs, generalised processes, mixtures or products.
        weights: The probability of each. Equal by default.
        switch_rate: Before each token after the first, with this probability, a component is drawn
            again by `weights` and starts afresh. It may be the same one.
        name: How reports refer to it.
    """
    return Mixture(components, weights, switch_rate=switch_rate, name=name)


def product(factors: Sequence[Process], *, name: str | None = None) -> Product:
    """A process that runs all of `factors` independently, and emits one token for their tuple.

    Tokens and states count as in `numpy.ravel_multi_index`, the last factor fastest. Its targets
    are `"beliefs"` (joint) and `"factor.0"`, `"factor.1"` and so on.

    Args:
        factors: HMMs, generalised processes, mixtures or products.
        name: How reports refer to it.
    """
    return Product(factors, name=name)


def _parts(role: str, given: Sequence[Process]) -> tuple[OperatorProcess, ...]:
    if not isinstance(given, Sequence) or len(given) == 0:
        raise ProbekitError(f"{role} must be a list of one or more processes, got {given!r}.")
    parts = []
    for number, part in enumerate(given):
        is_exact = getattr(part, "floor", None) is None
        if not (isinstance(part, OperatorProcess) and part.predicts == "next_token" and is_exact):
            raise ProbekitError(
                f"{role}[{number}] is {part!r}, which cannot be composed. Use HMMs, generalised "
                "processes without a floor, mixtures or products."
            )
        parts.append(part)
    return tuple(parts)


def _weights(given: ArrayLike | None, count: int) -> Floats:
    if given is None:
        return np.full(count, 1 / count)
    weights = as_numbers("weights", given, ("component",))
    if len(weights) != count:
        raise ProbekitError(
            f"weights has {len(weights)} entries for {count} components. Give one for each."
        )
    return weights / row_sums("weights", weights)


def _nested(prefix: str, part: Process, belief_of_part: Target) -> dict[str, Target]:
    """Return the belief targets of `part`, as functions of the whole process's belief."""

    def through(target: Target) -> Target:
        return lambda beliefs: target(belief_of_part(beliefs))

    return {
        prefix if name == "beliefs" else f"{prefix}.{name}": through(target)
        for name, target in part.belief_targets().items()
    }


def _kronecker(arrays: Sequence[Floats]) -> Floats:
    return reduce(lambda left, right: np.asarray(np.kron(left, right), np.float64), arrays)


def _joint(beliefs: Sequence[Floats]) -> Floats:
    # From the right, so that the innermost loop is the long one.
    return reduce(lambda right, left: kernels.outer_rows(left, right), reversed(beliefs))


def _tuples(names: Sequence[Sequence[str]]) -> list[str] | None:
    joined = ["|".join(combination) for combination in itertools.product(*names)]
    return joined if len(set(joined)) == len(joined) else None  # numbers, where names would clash


def _listed(parts: Sequence[Process]) -> str:
    *others, last = (part.name for part in parts)
    if len(others) > 3:
        return f"{len(parts)} processes"
    return f"{', '.join(others)} and {last}" if others else last
