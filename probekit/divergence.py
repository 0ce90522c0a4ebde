"""Kullback-Leibler divergence in nats, over the last axis."""

from typing import Any

import numpy as np
from scipy.special import log_softmax

from probekit.arrays import Floats, to_numpy

_ROUNDING = 1e-14  # an ideal probability this small is a 0 that arithmetic has blurred


def log_probabilities(logits: Any) -> Floats:
    return log_softmax(to_numpy(logits).astype(float), axis=-1)


def kl(log_p: Floats, log_q: Floats) -> Floats:
    """KL(p ‖ q). It is infinite where q rules out something that p allows."""
    log_p, log_q = np.broadcast_arrays(log_p, log_q)
    ratio = np.subtract(log_p, log_q, out=np.zeros(log_p.shape), where=~np.isneginf(log_p))
    terms = np.multiply(np.exp(log_p), ratio, out=ratio, where=np.isfinite(ratio))
    return terms.sum(axis=-1).clip(min=0)


def kl_from_ideal(ideal: Floats, logits: Any) -> Floats:
    """KL(ideal ‖ model), from the ideal observer's probabilities and the model's logits."""
    log_ideal = np.log(ideal, out=np.full(ideal.shape, -np.inf), where=ideal > _ROUNDING)
    return kl(log_ideal, log_probabilities(logits))
