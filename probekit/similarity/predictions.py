"""A model's log probabilities on some inputs, and the directions in which they vary.

Dimensions: n inputs, V labels, M identified directions.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.linalg import orth
from scipy.special import logsumexp

from probekit.arrays import Floats
from probekit.divergence import kl
from probekit.errors import ProbekitError
from probekit.linear.moments import Moments
from probekit.similarity.paired_rows import PairedRows

MAX_LABELS = 1024
MAX_VALUES = 2**26  # inputs × labels, 0.5 GB
_FLOAT32_NOISE = 2.0**-20  # even float64 log probabilities mostly come from float32 logits


class Predictions:
    """A model's log probabilities, and the subspace of its embedding that they identify.

    Centred over labels and inputs, they are f(x)·g(y), with f and g centred too.

    So their rank is the number of directions of the embedding that the outputs fix.

    Attributes:
        log_probs: [n, V]
        weights: [n], summing to 1.
        centred: The log probabilities, centred both ways. [n, V]
        noise: The size of their rounding errors.
        axes: The directions among the labels along which they vary, the largest first. [V, M]
        deviations: Their standard deviation along each. [M]
    """

    def __init__(self, log_probs: Floats, weights: Floats, epsilon: float = 0.0) -> None:
        self.log_probs, self.weights = log_probs, weights
        self.centred = log_probs - log_probs.mean(axis=1, keepdims=True)
        self.centred -= weights @ self.centred
        self.noise = max(epsilon, _FLOAT32_NOISE) * np.sqrt(weights @ (log_probs**2).mean(axis=1))
        variances, axes = np.linalg.eigh(Moments.of(self.centred, None, weights).covariance)
        real = np.flatnonzero(variances > self.noise**2)[::-1]
        self.axes, self.deviations = axes[:, real], np.sqrt(variances[real])

    @property
    def rank(self) -> int:
        return len(self.deviations)

    def confine_to(self, unembedding: Floats) -> bool:
        """Drop any rank past that of an unembedding [V, d], and return whether it fits them."""
        if len(unembedding) != len(self.axes):
            return False
        reach = orth(unembedding - unembedding.mean(axis=0))
        missed = (self.axes - reach @ (reach.T @ self.axes)) * self.deviations
        if np.linalg.norm(missed) > 0.02 * np.linalg.norm(self.deviations):
            return False
        kept = slice(reach.shape[1])
        self.axes, self.deviations = self.axes[:, kept], self.deviations[kept]
        return True

    def coordinates(self, inputs: Any = slice(None)) -> Floats:
        """Return uncorrelated coordinates of variance 1 in the identified subspace. [n, M]"""
        return self.centred[inputs] @ self.axes / self.deviations


def checked_predictions(a: Any, b: Any, weights: Any) -> tuple[Predictions, Predictions]:
    rows = PairedRows(a, b, weights, ("log_probs_a", "log_probs_b"))
    if rows.widths[0] != rows.widths[1] or rows.widths[0] < 2:
        raise ProbekitError(
            f"The models must share one alphabet of two labels or more, but log_probs_a has "
            f"{rows.widths[0]} and log_probs_b has {rows.widths[1]}. Give each as [inputs, labels]."
        )
    check_size(len(rows.used), rows.widths[0])
    both, found = rows.read(rows.used), []
    for name, columns, epsilon in zip(rows.names, rows.columns, rows.epsilons, strict=True):
        miss = np.abs(logsumexp(both[:, columns], axis=1))
        if miss.max() > max(1e-3, 8 * epsilon):
            raise ProbekitError(
                f"Row {rows.used[miss.argmax()]} of {name} is not a row of log probabilities: its "
                "exponentials do not sum to 1. Take log_softmax of logits, or log of chances."
            )
        found.append(Predictions(both[:, columns], rows.weights[rows.used], epsilon))
        if found[-1].rank == 0:
            raise ProbekitError(
                f"{name} is constant: every input gets the same prediction, which identifies "
                "nothing. Check the model and the inputs."
            )
    return found[0], found[1]


def check_size(n_inputs: int, n_labels: int) -> None:
    if n_labels > MAX_LABELS or n_inputs * n_labels > MAX_VALUES:
        raise ProbekitError(
            f"{n_inputs:,} rows of {n_labels:,} labels are past the limits of {MAX_LABELS:,} "
            f"labels and {MAX_VALUES:,} values in all. Use fewer rows or labels."
        )


def mean_kl(log_p: Floats, log_q: Floats, weights: Floats) -> float:
    """Return the weighted mean of KL(p ‖ q), in nats."""
    return float(weights @ kl(log_p, log_q))
