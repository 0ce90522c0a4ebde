"""The tokens that follow each edit, and the predictions that the model is measured against.

Dimensions: n trials, H later tokens, O outputs.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from probekit.analyses.intervene.donors import Donors
from probekit.arrays import Floats, Ints
from probekit.data.rows import Rows
from probekit.divergence import log_probabilities
from probekit.models.model import Model
from probekit.processes.process import Process

_POSSIBLE = 1e-9  # below this, a token's probability may be a 0 with rounding


@dataclass(frozen=True, eq=False)
class Trials:
    """Prefixes to edit, and the tokens after them."""

    rows: Ints  # [n]
    continuation: Ints  # [n, H]
    ideal: Floats  # [n, 1 + H, O]: what the edit should give, now and after each token
    own: Floats  # [n, 1 + H, O]: the same from the prefix as it is
    counted: np.ndarray  # [n, 1 + H]


def observer_trials(
    process: Process,
    rows: Rows,
    chosen: Ints,
    donors: Donors | None,
    horizon: int,
    rng: np.random.Generator,
) -> Trials:
    """Continue each prefix as from its donor's belief, or with None as from its own.

    Only tokens that are possible from both beliefs are drawn, and a trial ends where there is none.
    Otherwise the model would be judged on a sequence that its process never makes.
    """
    own = rows.beliefs[chosen]
    beliefs = np.stack([own if donors is None else donors.beliefs, own])
    alive = np.full(len(own), True) if donors is None else donors.differ
    continuation = np.zeros((len(own), horizon), np.int64)
    predictions, counted = [process.ideal_from(beliefs).copy()], [alive]
    for lag in range(horizon):
        chances = process.next_token_from(beliefs)
        shared = np.where((chances > _POSSIBLE).all(axis=0), chances[0], 0.0)
        alive = alive & shared.any(axis=1) & (rows.position[chosen] + lag + 1 < rows.length)
        if alive.any():
            tokens = rng.multinomial(1, shared[alive] / shared[alive].sum(axis=1, keepdims=True))
            continuation[alive, lag] = tokens.argmax(axis=1)
            for held in beliefs:
                held[alive] = process.beliefs(continuation[alive, lag, None], held[alive])[:, 0]
        predictions.append(process.ideal_from(beliefs).copy())
        counted.append(alive)
    ideal, from_own = np.stack(predictions, axis=2).clip(min=0)
    return Trials(chosen, continuation, ideal, from_own, np.stack(counted, axis=1))


def model_trials(
    model: Model, rows: Rows, chosen: Ints, donors: Donors | None, horizon: int, n_outputs: int
) -> Trials:
    """Without a process, each prefix goes on as it does in the data.

    The unedited model stands in for the ideal observer, having read the donor if there is one.
    """
    cells = rows.cell[chosen, None] + np.arange(horizon + 1)
    last = rows.offsets[rows.sequence[chosen] + 1, None] - 1
    continuation, counted = rows.tokens[np.minimum(cells, last)][:, 1:], cells <= last

    def predictions(after: Ints) -> Floats:
        found = np.zeros((*counted.shape, n_outputs))
        for position in np.unique(rows.position[chosen]).tolist():
            here = np.flatnonzero(rows.position[chosen] == position)
            lags = int(counted[here].sum(axis=1).max())
            n_batches = math.ceil(len(here) / max(1, model.batch_cells // (position + lags)))
            for some in np.array_split(here, n_batches):
                tokens = np.hstack([rows.prefixes(after[some]), continuation[some, : lags - 1]])
                found[some, :lags] = np.exp(log_probabilities(model.logits(tokens)[:, position:]))
        return found

    own = predictions(chosen)
    if donors is None:
        return Trials(chosen, continuation, own, own, counted)
    ideal = predictions(donors.rows)
    return Trials(chosen, continuation, ideal, own, counted & donors.differ[:, None])
