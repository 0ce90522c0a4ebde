"""Baum-Welch and Belief Net: two rules that turn expected counts into a better HMM."""

from collections.abc import Callable, Iterator
from itertools import count

import numpy as np
from numpy.typing import DTypeLike
from scipy.special import softmax

from probekit.arrays import Floats
from probekit.data.corpus import Corpus
from probekit.hmm_fitting.forward_backward import Tables, expected_counts

_BETAS, _EPSILON, _WEIGHT_DECAY = (0.9, 0.999), 1e-8, 0.01  # AdamW, as torch sets it


def each(function: Callable[..., Floats], *tables: Tables) -> Tables:
    return Tables(*map(function, *tables))


def random_logits(n_states: int, n_symbols: int, rng: np.random.Generator) -> Tables:
    shapes = (n_states,), (n_states, n_states), (n_states, n_symbols)
    return Tables(*map(rng.standard_normal, shapes))


def probabilities(logits: Tables) -> Tables:
    return each(lambda table: softmax(table, axis=-1), logits)


def normalised(counts: Tables) -> Tables:
    """Return the likeliest HMM given counts. A state that is never visited gets uniform rows."""

    def by_row(table: Floats) -> Floats:
        table = table + 1e-200
        return table / table.sum(axis=-1, keepdims=True)

    return each(by_row, counts)


def smoothed(hmm: Tables, corpus: Corpus) -> Tables:
    """Add one event to each row, spread evenly, so that no sequence is impossible."""
    row_counts = corpus.n_tokens / len(hmm.initial)
    seen = (len(corpus), row_counts, row_counts)
    return Tables(*((n * p + 1 / p.shape[-1]) / (n + 1) for p, n in zip(hmm, seen, strict=True)))


def baum_welch_step(
    hmm: Tables, corpus: Corpus, dtype: DTypeLike = np.float64
) -> tuple[Tables, float]:
    """Return the HMM after one iteration, and the loss of the HMM that was given."""
    counts, surprisals = expected_counts(hmm, corpus, dtype)
    return normalised(counts), float(surprisals.sum() / corpus.n_scored)


def baum_welch(
    hmm: Tables, corpus: Corpus, dtype: DTypeLike = np.float64
) -> Iterator[tuple[Tables, float]]:
    """Yield the HMM after each iteration, with its loss."""
    hmm, _ = baum_welch_step(hmm, corpus, dtype)
    while True:
        following, loss = baum_welch_step(hmm, corpus, dtype)
        yield hmm, loss
        hmm = following


def loss_gradient(logits: Tables, corpus: Corpus, dtype: DTypeLike = np.float64) -> Tables:
    """Return the gradient of -log P(sequences) per token, with respect to the logits.

    The paper leaves first tokens unscored. A process has to predict them too, so they count here.
    """
    hmm, n_tokens = probabilities(logits), corpus.n_tokens
    counts, _ = expected_counts(hmm, corpus, dtype)
    return each(lambda p, n: (p * n.sum(axis=-1, keepdims=True) - n) / n_tokens, hmm, counts)


def belief_net(
    logits: Tables,
    corpus: Corpus,
    rng: np.random.Generator,
    *,
    batch_size: int,
    learning_rate: float,
    dropout: float,
    dtype: DTypeLike = np.float32,
) -> Iterator[Tables]:
    """Yield the HMM after each step of AdamW, which drops logits at a rate from U(0, dropout)."""
    logits = each(np.copy, logits)
    means, squares = each(np.zeros_like, logits), each(np.zeros_like, logits)
    for step in count(1):
        batch = corpus.draw(batch_size, rng)
        if dropout:
            masks = _dropout_masks(logits, rng.uniform(0, dropout), rng)
            dropped = loss_gradient(each(np.multiply, logits, masks), batch, dtype)
            gradients = each(np.multiply, dropped, masks)
        else:
            gradients = loss_gradient(logits, batch, dtype)
        rate = learning_rate / (1 - _BETAS[0] ** step)
        for table, gradient, mean, square in zip(logits, gradients, means, squares, strict=True):
            mean += (1 - _BETAS[0]) * (gradient - mean)
            square += (1 - _BETAS[1]) * (gradient**2 - square)
            table *= 1 - learning_rate * _WEIGHT_DECAY
            table -= rate * mean / (np.sqrt(square / (1 - _BETAS[1] ** step)) + _EPSILON)
        yield probabilities(logits)


def _dropout_masks(logits: Tables, rate: float, rng: np.random.Generator) -> Tables:
    return each(lambda table: (rng.random(table.shape) >= rate) / (1 - rate), logits)
