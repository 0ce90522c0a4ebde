"""Reading learned states: an order for them, what each emits, and where each is active."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.special import entr

from probekit.arrays import Floats, Ints
from probekit.data.corpus import Corpus
from probekit.hmm_fitting.forward_backward import Tables, expected_counts

_SAMPLE_TOKENS = 100_000
_LIKELIEST, _WORTH_LISTING = 5, 0.02


def visit_shares(hmm: Tables, corpus: Corpus) -> Floats:
    """Return the share of tokens that each state emits. [S]"""
    sample = corpus.draw(corpus.holding(_SAMPLE_TOKENS), np.random.default_rng(0))
    visits = expected_counts(hmm, sample, np.float32)[0].emission.sum(axis=1)
    return visits / visits.sum()


def readable_order(transition: Floats, shares: Floats) -> Ints:
    """Order the states along their busiest transitions, which then lie beside the diagonal."""
    chains = {state: [state] for state in range(len(shares))}  # the chain that each is in
    flow = shares[:, None] * transition
    for cell in np.argsort(-flow, axis=None, kind="stable"):
        source, target = divmod(int(cell), len(shares))
        before, after = chains[source], chains[target]
        if before is not after and before[-1] == source and after[0] == target:
            before += after
            chains.update(dict.fromkeys(after, before))
    return np.array(chains[0])


def reordered(hmm: Tables, order: Ints) -> Tables:
    return Tables(hmm.initial[order], hmm.transition[np.ix_(order, order)], hmm.emission[order])


def state_table(hmm: Tables, shares: Floats, symbols: Sequence[str]) -> pd.DataFrame:
    def likeliest(row: Floats) -> str:
        top = np.argsort(-row, kind="stable")[:_LIKELIEST]
        listed = [z for z in top if z == top[0] or row[z] >= _WORTH_LISTING]
        return ", ".join(f"{symbols[z]!r} {row[z]:.2f}" for z in listed)

    columns = {
        "share": shares,
        "entropy": entr(hmm.emission).sum(axis=1),
        "next_state": hmm.transition.argmax(axis=1),
        "likeliest_symbols": [likeliest(row) for row in hmm.emission],
    }
    return pd.DataFrame(columns).rename_axis("state")


def likeliest_path(hmm: Tables, tokens: Ints) -> Ints:
    """Return Viterbi's path of states, for an HMM with no zero in it. [L]"""
    initial, transition, emission = map(np.log, hmm)
    scores, origins = initial + emission[:, tokens[0]], []
    for token in tokens[1:]:
        paths = scores[:, None] + transition
        origins.append(paths.argmax(axis=0))
        scores = paths.max(axis=0) + emission[:, token]
    path = [scores.argmax()]
    for origin in reversed(origins):
        path.append(origin[path[-1]])
    return np.array(path[::-1])
