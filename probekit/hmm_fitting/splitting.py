"""A way out of local optima, where some states are idle and others do the work of two.

The moves act on expected counts, so merging is a sum and splitting is sharing one out.
"""

from collections.abc import Iterator

import numpy as np
from scipy.special import xlogy

from probekit.arrays import Floats
from probekit.data.corpus import Corpus
from probekit.hmm_fitting.forward_backward import Tables, expected_counts, mean_loss
from probekit.hmm_fitting.updates import each, normalised, smoothed

_BATCH_TOKENS = 8192
_FAST_STEPS, _AVERAGED_STEPS = 10, 6  # of minibatch EM, after each move
_FAST_RATE = 0.6
_STATES_PER_SPLIT = 16  # a round splits up to one state in this many


def split_rounds(
    hmm: Tables, corpus: Corpus, sample: Corpus, rng: np.random.Generator
) -> Iterator[tuple[Tables, float]]:
    """Yield the best HMM after each round, with its loss on `sample`, a part of `corpus`."""

    def refitted(counts: Tables) -> tuple[float, Tables]:
        counts = _minibatch_em(counts, corpus, rng)
        return mean_loss(smoothed(normalised(counts), corpus), sample, np.float32), counts

    # The incumbent is refitted too, so that a move cannot win by the refit alone.
    loss, counts = refitted(_counts_per_token(hmm, sample))
    while True:
        trial = refitted(reuse_idle_states(counts, rng))
        if trial[0] < loss:
            loss, counts = trial
        yield normalised(counts), loss


def reuse_idle_states(counts: Tables, rng: np.random.Generator) -> Tables:
    """Free the states that are least missed, and make each a twin of a much-used one."""
    initial, moves, emits = each(np.copy, counts)
    n_states = len(initial)
    # Noise on both rankings, so that a rejected move is not tried again and again.
    costs = np.log(_merging_costs(counts) + 1e-12) + rng.normal(0, 0.5, (n_states, 1))
    workload = np.log(emits.sum(axis=1) + 1e-12) + rng.normal(0, 0.3, n_states)

    freed = []
    for _ in range(rng.integers(max(1, n_states // _STATES_PER_SPLIT)) + 1):
        idle, heir = np.unravel_index(costs.argmin(), costs.shape)
        for rows in (initial, moves, moves.T, emits):
            rows[heir] += rows[idle]
            rows[idle] = 0
        costs[[idle, heir]] = costs[:, [idle, heir]] = np.inf
        workload[idle], workload[heir] = -np.inf, -1e9  # the heir only if there is no other
        freed.append(idle)

    for twin, busy in zip(freed, np.argsort(-workload), strict=False):
        initial[[twin, busy]] = initial[busy] / 2
        # Most ways in go mostly to one twin, which gives the two different pasts to specialise on.
        shares = (
            (moves.T, rng.beta(0.5, 0.5, n_states)),
            (moves, rng.uniform(0.25, 0.75, n_states)),
            (emits, rng.uniform(0.25, 0.75, emits.shape[1])),
        )
        for rows, share in shares:
            rows[twin], rows[busy] = share * rows[busy], (1 - share) * rows[busy]
    return Tables(initial, moves, emits)


def _merging_costs(counts: Tables) -> Floats:
    """Return the log-likelihood lost by merging each two states: small if idle or alike."""

    def fit(rows: Floats) -> Floats:
        totals = rows.sum(axis=1)
        return xlogy(rows, rows).sum(axis=1) - xlogy(totals, totals)

    costs = np.zeros_like(counts.transition)
    for rows in (counts.transition, counts.emission):
        apart = fit(rows)
        for i in range(1, len(rows)):
            costs[i, :i] += apart[i] + apart[:i] - fit(rows[i] + rows[:i])
    return np.maximum(costs + costs.T, 0) + np.diag(np.full(len(costs), np.inf))


def _minibatch_em(counts: Tables, corpus: Corpus, rng: np.random.Generator) -> Tables:
    """Refit by EM on batches: quickly at first, and then averaging to take the noise out."""
    rates = [_FAST_RATE] * _FAST_STEPS + [1 / (k + 2) for k in range(_AVERAGED_STEPS)]
    for rate in rates:
        batch = corpus.draw(corpus.holding(_BATCH_TOKENS), rng)
        fresh = _counts_per_token(smoothed(normalised(counts), corpus), batch)
        counts = Tables(*(old + rate * (new - old) for old, new in zip(counts, fresh, strict=True)))
    return counts


def _counts_per_token(hmm: Tables, batch: Corpus) -> Tables:
    return each(lambda table: table / batch.n_tokens, expected_counts(hmm, batch, np.float32)[0])
