"""The switching Gaussian HMM of Wen et al. (2026), with exact and approximate filters.

A filter's state is its centred logits z. Everything stays in log space, so the chance of a switch
can be as small as float64 can hold.

Dimensions: n paths, T steps, K states.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_softmax

from probekit.arrays import Floats, Ints
from probekit.errors import ProbekitError, require_choice, require_int, require_number
from probekit.processes.operators import as_numbers

FILTERS = ("exact", "radial", "clipped", "affine", "identity")
_MAX_STATES = 1024
_MAX_VALUES = 2**27  # 1 GB of float64


class SwitchingHMM:
    """An HMM that stays in its state or, rarely, switches to any other, and emits Gaussians.

    Its emissions are continuous, so it is not a process that a model can be trained on.

    Args:
        n_states: K. The start is uniform.
        switch_probability: q, the chance of leaving the state at each step.
        means: Of each state's emissions. By default 0 to K - 1, centred.
        sigma: Their standard deviation.

    Attributes:
        log_odds: L = log((K - 1)(1 - q)/q), the most certainty that survives exact mixing.
    """

    def __init__(
        self,
        n_states: int = 2,
        switch_probability: float = 2.0**-8,
        *,
        means: ArrayLike | None = None,
        sigma: float = 1.0,
    ) -> None:
        self.n_states = k = require_int("n_states", n_states, 2, _MAX_STATES)
        self.switch_probability = q = require_number("switch_probability", switch_probability)
        if not 0 < q < 1 - 1 / k:
            raise ProbekitError(
                f"switch_probability must lie strictly between 0 and {1 - 1 / k:g}, where staying "
                f"is no likelier than any switch; got {q:g}."
            )
        self.sigma = require_number("sigma", sigma, 1e-6, 1e6)
        centred = np.arange(k) - (k - 1) / 2
        self.means = centred if means is None else as_numbers("means", means, ("state",))
        if not len(self.means) == len(np.unique(self.means)) == k:
            raise ProbekitError(f"means must be {k} different numbers, one for each state.")
        self._log_switch = np.log(q) - np.log(k - 1)
        self._memory = 1 - k * q / (k - 1)  # a
        self.log_odds = float(np.log1p(-q) - self._log_switch)

    def sample(self, n: int, length: int, seed: int = 0) -> tuple[Ints, Floats]:
        """Return the hidden states and the observations of `n` paths, each [n, length]."""
        n, length = require_int("n", n), require_int("length", length)
        _check_size(n * length)
        rng = np.random.default_rng(require_int("seed", seed, 0))
        switches = rng.random((n, length)) < self.switch_probability
        moves = np.zeros((n, length), np.int64)
        moves[switches] = rng.integers(1, self.n_states, switches.sum())
        moves[:, 0] = rng.integers(self.n_states, size=n)
        states = moves.cumsum(axis=1) % self.n_states
        return states, rng.normal(self.means[states], self.sigma)

    def mix(self, logits: ArrayLike, kind: str = "exact") -> Floats:
        """Return centred logits [..., K] one transition later, as the filter `kind` reckons them.

        With r = √2 ‖z‖ and a = 1 - Kq/(K - 1), the approximations keep the direction of z and take
        r to L tanh(ar/L) (`"radial"`), min(ar, L) (`"clipped"`), ar (`"affine"`) or r
        (`"identity"`). For two states, r is the size of the log odds.
        """
        require_choice("filter", kind, FILTERS)
        z = _centred(_logits("logits", logits))
        if z.shape[-1] != self.n_states:
            raise ProbekitError(f"logits must be [..., {self.n_states}], got shape {z.shape}.")
        a, limit = self._memory, self.log_odds
        if kind == "exact":  # P'p = ap + q/(K - 1)
            return _centred(np.logaddexp(np.log(a) + log_softmax(z, axis=-1), self._log_switch))
        if kind in ("affine", "identity"):
            return a * z if kind == "affine" else z
        r = np.sqrt(2) * np.linalg.norm(z, axis=-1, keepdims=True)
        shrunk = limit * np.tanh(a * r / limit) if kind == "radial" else np.minimum(a * r, limit)
        return z * shrunk / np.where(r > 0, r, 1)

    def filter(self, observations: ArrayLike, kind: str = "exact") -> Floats:
        """Return the filter's centred logits [n, T, K] after each of the observations [n, T]."""
        observations = as_numbers("observations", observations, ("path", "step"))
        _check_size(observations.size * self.n_states)
        return np.stack(list(self._steps(observations, kind)), axis=1)

    def _steps(self, observations: Floats, kind: str) -> Iterator[Floats]:
        z = np.zeros((len(observations), self.n_states))
        for x in observations.T:
            evidence = (self.means * x[:, None] - self.means**2 / 2) / self.sigma**2
            z = _centred(self.mix(z, kind) + evidence)
            yield z

    def __repr__(self) -> str:
        return f"<SwitchingHMM: {self.n_states} states, q = {self.switch_probability:.3g}>"


def quotient_distance(u: ArrayLike, v: ArrayLike) -> Floats:
    """Return max(u - v) - min(u - v) for logits [..., K], a distance that ignores shifts."""
    u, v = _same_shape(u, v)
    return np.ptp(u - v, axis=-1)


def margin_bound(u: ArrayLike, v: ArrayLike) -> Floats:
    """Return an upper bound on the KL, either way, between the softmaxes of logits [..., K].

    It is K(K - 1) R² exp(-m), where R is their quotient distance and m is the lesser margin by
    which their shared winner leads. Where the winners differ, it is infinite.
    """
    u, v = _same_shape(u, v)
    k = u.shape[-1]
    margin = np.minimum(*(np.diff(np.sort(z)[..., -2:])[..., 0] for z in (u, v)))
    bound = k * (k - 1) * quotient_distance(u, v) ** 2 * np.exp(-margin)
    return np.where(u.argmax(axis=-1) == v.argmax(axis=-1), bound, np.inf)


def _centred(z: Floats) -> Floats:
    return z - z.mean(axis=-1, keepdims=True)


def _logits(name: str, given: Any) -> Floats:
    try:
        leading = np.ndim(given) - 1
    except ValueError:  # ragged, which as_numbers explains
        leading = 1
    return as_numbers(name, given, (*["..."] * leading, "state"))


def _same_shape(u: Any, v: Any) -> tuple[Floats, Floats]:
    u, v = _logits("u", u), _logits("v", v)
    if u.shape != v.shape or u.shape[-1] < 2:
        raise ProbekitError(
            f"u and v must be logits of one shape over two states or more, got {u.shape} and "
            f"{v.shape}."
        )
    return u, v


def _check_size(n_values: int) -> None:
    if n_values > _MAX_VALUES:
        raise ProbekitError(
            f"{n_values:,} values are past the limit of {_MAX_VALUES:,}. Use fewer paths."
        )
