"""How far a model's predictions are from the ideal observer's."""

from scipy.special import log_softmax, xlogy
from torch import Tensor

from probekit.arrays import Floats, to_numpy


def log_probabilities(logits: Tensor) -> Floats:
    return log_softmax(to_numpy(logits).astype(float), axis=-1)


def kl_from_ideal(ideal: Floats, logits: Tensor) -> Floats:
    """KL(ideal ‖ model) in nats, over the last axis."""
    # A logit of -inf on a token that cannot occur costs nothing.
    log_model = log_probabilities(logits).clip(min=-1e30)
    return (xlogy(ideal, ideal.clip(min=0)) - ideal * log_model).sum(axis=-1).clip(min=0)
