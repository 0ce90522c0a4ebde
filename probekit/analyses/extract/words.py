"""The words that a model would write, with their probabilities and its predictions along them.

Dimensions: n words, L positions, V symbols.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from probekit.arrays import Floats, Ints
from probekit.divergence import log_probabilities
from probekit.errors import ProbekitError
from probekit.evidence.family_fit import context_information
from probekit.models.model import Model
from probekit.processes.process import Process

FORBIDDEN = 1e-9  # a token this unlikely is not followed: what comes after it may be undefined
_NEVER_PREDICTED = 1e-3  # as a share of the uniform probability
NOT_FINITE = "The model's logits are not finite. Check for diverged weights."


@dataclass(frozen=True, eq=False)
class Words:
    """Words of one length: all of them where they are few, else a weighted sample.

    Attributes:
        tokens: [n, L]
        weights: [n], summing to 1.
        log_probs: At position t, the prediction of token t + 1. [n, L, V]
    """

    tokens: Ints
    weights: Floats
    log_probs: Floats

    @property
    def length(self) -> int:
        return self.tokens.shape[1]

    @cached_property
    def chances(self) -> Floats:
        return np.exp(self.log_probs)

    @cached_property
    def without_context(self) -> float:
        """The KL from the model's predictions to the best constant one."""
        return context_information(self.weights, self.log_probs)

    def cut(self, length: int) -> Words:
        tokens = np.ascontiguousarray(self.tokens[:, :length])
        return Words(tokens, self.weights, self.log_probs[:, :length])

    def kl_to(self, chances: Floats) -> Floats:
        """Return the KL [n, L] from these predictions to other, positive ones [n, L, V]."""
        ratio = np.where(self.chances > 0, self.log_probs, 0) - np.log(chances)
        return np.einsum("nlv,nlv->nl", self.chances, ratio).clip(min=0)


def draw_words(
    predict: Callable[[Ints], Floats],
    first: Floats,
    length: int,
    count: int,
    rng: np.random.Generator,
) -> Words:
    """Grow words a token at a time, and thin them whenever there are more than `count`.

    Args:
        predict: From words [n, l] to the log probabilities of the next token [n, V].
        first: The distribution of the first token.
    """
    tokens, weights, chances = np.empty((1, 0), np.int64), np.ones(1), first[None]
    steps = []
    for _ in range(length):
        parent, token = np.nonzero(chances > FORBIDDEN)
        kept, weights = thinned(weights[parent] * chances[parent, token], count, rng)
        tokens = np.column_stack([tokens[parent[kept]], token[kept]])
        log_probs = predict(tokens)
        if np.isnan(log_probs).any():
            raise ProbekitError(NOT_FINITE)
        chances = np.exp(log_probs)
        steps.append((parent[kept], log_probs))
    node, along = np.arange(len(tokens)), []
    for parent, log_probs in reversed(steps):
        along.append(log_probs[node])
        node = parent[node]
    return Words(tokens, weights / weights.sum(), np.stack(along[::-1], axis=1))


def words_of_model(
    model: Model, first: Floats, length: int, count: int, rng: np.random.Generator
) -> Words:
    return draw_words(lambda words: predictions(model, words)[:, 0], first, length, count, rng)


def words_of_process(process: Process, length: int, count: int, rng: np.random.Generator) -> Words:
    def predict(words: Ints) -> Floats:
        with np.errstate(divide="ignore"):
            return np.log(process.next_token_from(process.beliefs(words)[:, -1]).clip(min=0))

    return draw_words(predict, process.first_token, length, count, rng)


def thinned(weights: Floats, count: int, rng: np.random.Generator) -> tuple[Ints, Floats]:
    """Choose at most `count` items, and give them new weights with the same expectation.

    Heavy items are kept as they are, and the light ones are sampled in strata.
    """
    if len(weights) <= count:
        return np.arange(len(weights)), weights
    falling = np.sort(weights)[::-1]
    shares = falling[::-1].cumsum()[::-1][:count] / np.arange(count, 0, -1)
    share = shares[np.argmax(falling[:count] <= shares)]  # the weight that each draw stands for
    light = np.flatnonzero(weights <= share)
    n_draws, bounds = count - (len(weights) - len(light)), weights[light].cumsum()
    points = (np.arange(n_draws) + rng.random(n_draws)) / n_draws * bounds[-1]
    new = weights.copy()
    new[light] = share * np.bincount(np.searchsorted(bounds, points), minlength=len(light))
    return np.flatnonzero(new), new[new > 0]


def predictions(model: Model, words: Ints, last: int = 1) -> Floats:
    """Return the log probabilities [n, last, V] at the last positions of words [n, l]."""
    size = max(1, model.batch_cells // words.shape[1])
    batches = (words[start : start + size] for start in range(0, len(words), size))
    with np.errstate(invalid="ignore"):  # after a forbidden word, an exact filter gives NaN
        return np.concatenate([log_probabilities(model.logits(b)[:, -last:]) for b in batches])


@dataclass(frozen=True, eq=False)
class FirstToken:
    """The distribution [V] that words start from.

    Attributes:
        is_predicted: Whether it is the model's own prediction. Otherwise it only weights words.
        unused: The tokens that the model all but never predicts second.
    """

    chances: Floats
    is_predicted: bool
    unused: Ints


def first_token(model: Model, n_symbols: int, process: Process | None) -> FirstToken:
    """Return the model's prediction after its BOS token, or else how often it writes each token."""
    # `train` never scores the prediction at a BOS token.
    logits = model.first_logits() if model.training_objective is None else None
    if logits is not None:
        if np.isnan(chances := np.exp(log_probabilities(logits))).any():
            raise ProbekitError(NOT_FINITE)
        return FirstToken(chances, True, np.empty(0, np.int64))
    tokens = np.arange(n_symbols)
    tokens = tokens if process is None else tokens[process.first_token > 0]
    after = np.exp(predictions(model, tokens[:, None])[:, 0])
    is_defined = ~np.isnan(after).any(axis=1)
    if not is_defined.any():
        raise ProbekitError(NOT_FINITE)
    tokens, after = tokens[is_defined], after[is_defined]
    chances = np.zeros(n_symbols)
    if len(tokens) < n_symbols:  # some cannot come first, so the start is not stationary
        chances[tokens] = 1 / len(tokens)
        return FirstToken(chances, False, np.empty(0, np.int64))
    # Half a step at a time, so that a periodic chain settles too.
    settled = np.linalg.matrix_power((np.eye(n_symbols) + after) / 2, 1024).mean(axis=0)
    chances = 0.99 * settled + 0.01 * after.mean(axis=0)
    return FirstToken(chances, False, np.flatnonzero(chances < _NEVER_PREDICTED / n_symbols))


def distinct_rows(words: Ints) -> tuple[Ints, Ints]:
    """Return the distinct words in dictionary order, and the index of each word among them."""
    distinct, same = np.unique(words, axis=0, return_inverse=True)
    return distinct, same.ravel()
