"""Which member of a named family, such as Mess3, a model predicts like.

Dimensions: n words, L positions, V symbols.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.optimize import minimize
from scipy.special import entr, xlogy

from probekit.arrays import Floats, Ints
from probekit.divergence import log_probabilities
from probekit.evidence.predictions import OUTLIER, SHARE_MISSED, tolerated_kl
from probekit.models.model import Model
from probekit.processes.families import Family, family_of
from probekit.processes.process import Process

_MARGIN = 1e-6  # at the very end of its range, a process may have no unique start
_GRID = {1: 40, 2: 6, 3: 4}  # starting points along each parameter, by how many there are
_LEAST_LOG = -50.0  # so that a token that the model rules out still gives the search a slope
_WORDS, _LENGTH = 64, 16  # for the remark in a probe's summary


@dataclass(frozen=True, eq=False)
class FamilyFit:
    """The member whose predictions are closest to the model's.

    Attributes:
        by_position: KL(member ‖ model) in nats. The other way round it would be infinite for a
            family that forbids some word. [L]
        without_context: The KL from the model's predictions to their mean.
        leaks: After a prefix that the member allows, the model's chance of a token that it
            forbids. [L - 1]
    """

    process: Process
    parameters: dict[str, float]
    by_position: Floats
    without_context: float
    leaks: Floats

    @property
    def kl(self) -> float:
        """At the median position, as in a probe's test of predictions."""
        return float(np.median(self.by_position))

    @property
    def predicts(self) -> bool:
        return self.kl <= tolerated_kl(self.without_context)

    @property
    def forbidden(self) -> float:
        """The share of the model's words that the member forbids, and that `kl` leaves out."""
        return float(1 - np.prod(1 - self.leaks))

    @property
    def tolerated_forbidden(self) -> float:
        """A trained network leaks a little at every step, which adds up over a long word.

        A model that also holds another process loses that share early, and then no more.
        """
        typical = np.median(self.leaks) if len(self.leaks) else 0.0
        steady = min(OUTLIER * typical, tolerated_kl(self.without_context))
        return float(1 - (1 - SHARE_MISSED) * np.prod(1 - np.minimum(self.leaks, steady)))

    @property
    def allows(self) -> bool:
        return self.forbidden <= self.tolerated_forbidden

    @property
    def fits(self) -> bool:
        return self.predicts and self.allows

    @property
    def described(self) -> str:
        return ", ".join(f"{name} = {value:.3g}" for name, value in self.parameters.items())


def fit_family(family: Family, tokens: Ints, weights: Floats, log_probs: Floats) -> FamilyFit:
    """From words [n, L], their weights [n], and the model's prediction after each token."""
    low, high = np.array(list(family.ranges.values())).T
    log_model = np.maximum(log_probs, _LEAST_LOG)

    def parameters(shares: Floats) -> dict[str, float]:
        values = low + (high - low) * np.clip(shares, _MARGIN, 1 - _MARGIN)
        return dict(zip(family.ranges, values.tolist(), strict=True)) | dict(family.fixed)

    def by_position(shares: Floats) -> Floats:
        return _kl_by_position(family.make(**parameters(shares)), tokens, weights, log_model)

    def descend(start: Floats, kept: np.ndarray) -> Floats:
        inwards = np.diag(np.where(start < 0.5, 0.5, -0.5)) / points
        simplex = np.vstack([start, start + inwards])
        return minimize(
            lambda shares: by_position(shares)[kept].mean(), start, method="Nelder-Mead",
            options={"initial_simplex": simplex, "xatol": 1e-5, "fatol": 1e-10},
        ).x  # fmt: skip

    points = _GRID[len(low)]
    grid = map(np.array, product((np.arange(points) + 0.5) / points, repeat=len(low)))
    start = min(grid, key=lambda shares: by_position(shares).mean())
    best = descend(start, np.full(tokens.shape[1], True))
    errors = by_position(best)
    is_typical = errors <= OUTLIER * np.median(errors) + 1e-6
    if not is_typical.all():  # a position that was never trained would pull the parameters
        best = descend(best, is_typical)
    found = parameters(best)
    member, blind = family.make(**found), context_information(weights, log_probs)
    leaks = _leaks(member, tokens, weights, log_probs)
    return FamilyFit(member, found, by_position(best), blind, leaks)


def family_remarks(model: Model, process: Process, length: int, seed: int) -> list[str]:
    """For a model that does not predict a named process: which parameters it does fit."""
    family = family_of(process)
    if family is None:
        return []
    tokens = process.sample(_WORDS, min(length, _LENGTH), seed).tokens
    log_probs = log_probabilities(model.logits(tokens))
    fit = fit_family(family, tokens, np.full(_WORDS, 1 / _WORDS), log_probs)
    if not fit.fits:
        fault = f"leave KL {fit.kl:.2g} nats over the first {tokens.shape[1]} tokens"
        if fit.predicts:
            fault = f"forbid {fit.forbidden:.0%} of its words"
        return [
            f"No parameters of {family.title} fit the model's predictions: the closest {fault}. "
            "`extract` looks for a process of any kind."
        ]
    return [
        f"The model's predictions do fit {family.title} with {fit.described} (KL {fit.kl:.2g} "
        "nats). Probe for that process instead."
    ]


def context_information(weights: Floats, log_probs: Floats) -> float:
    """The KL from predictions [n, L, V] to their mean: what the context tells the model."""
    chances = np.exp(log_probs)
    mean = weights @ chances.mean(axis=1)
    return max(float(entr(mean).sum() - weights @ entr(chances).sum(axis=2).mean(axis=1)), 0.0)


def _kl_by_position(process: Process, tokens: Ints, weights: Floats, log_model: Floats) -> Floats:
    """Over the prefixes that the process allows. The step to any other has been charged for."""
    allowed, ideal = _along(process, tokens)
    errors = (xlogy(ideal, ideal) - ideal * log_model).sum(axis=2).clip(min=0)
    mass = weights @ allowed
    nothing_allowed = np.full(len(mass), -_LEAST_LOG)
    return np.divide(weights @ errors, mass, out=nothing_allowed, where=mass > 0)


def _leaks(process: Process, tokens: Ints, weights: Floats, log_model: Floats) -> Floats:
    """The last prediction is past the end of the words, and may never have been trained."""
    allowed, ideal = _along(process, tokens)
    leaked = np.where(allowed[..., None] & (ideal == 0), np.exp(log_model), 0).sum(axis=2)
    mass = weights @ allowed
    return np.divide(weights @ leaked, mass, out=np.ones(len(mass)), where=mass > 0)[:-1]


def _along(process: Process, tokens: Ints) -> tuple[np.ndarray, Floats]:
    """Which prefixes it allows [n, L], and its prediction after those. [n, L, V]"""
    beliefs, log_probs = process._filter(tokens, None)
    allowed = np.isfinite(log_probs.cumsum(axis=1))
    return allowed, process.next_token_from(np.where(allowed[..., None], beliefs, 0)).clip(min=0)
