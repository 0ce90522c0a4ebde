"""Where to edit, which belief to steer to, and what the ideal observer would then predict.

Dimensions: n trials, H later tokens, S states, O outputs.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist

from probekit.arrays import Floats, Ints
from probekit.data.folds import TRAIN_ONLY
from probekit.data.rows import Rows
from probekit.processes.process import Process

_POOL = 256  # prefixes at one position, from which another belief is taken
_SAME = 1e-9
_POSSIBLE = 1e-9  # below this, a token's probability may be a 0 with rounding


@dataclass(frozen=True, eq=False)
class Trials:
    """Held-out prefixes, each with a belief to hold in place of its own, and later tokens."""

    rows: Ints  # [n]
    move: Floats  # [n, S]: that belief, less the prefix's own
    continuation: Ints  # [n, H]
    ideal: Floats  # [n, 1 + H, O]: the prediction from that belief, now and after each token
    own: Floats  # [n, 1 + H, O]: the same from the prefix's own
    counted: np.ndarray  # [n, 1 + H]


def draw_rows(rows: Rows, count: int, rng: np.random.Generator) -> Ints:
    """Held-out rows by their weight, leaving room for a later token where there is any."""
    held_out = rows.fold != TRAIN_ONLY
    with_room = held_out & (rows.position < rows.length - 1)
    return _by_weight(rows, with_room if with_room.any() else held_out, count, rng)


def other_beliefs(
    process: Process, rows: Rows, chosen: Ints, unexplained: Floats | None, rng: np.random.Generator
) -> Floats:
    """For each chosen row, the belief of another prefix of its length; its own if none differs.

    Given the `unexplained` part [R, S] of every belief, only that part is taken from the other.
    """
    own, donors = rows.beliefs[chosen], np.empty_like(chosen)
    for position in np.unique(rows.position[chosen]):
        here = rows.position[chosen] == position
        pool = _by_weight(rows, rows.position == position, _POOL, rng)
        differs = cdist(own[here], rows.beliefs[pool], "chebyshev") > _SAME
        merit = rng.random(differs.shape) + differs
        if unexplained is not None:  # best is a belief that occurs, with the same prediction
            merit += differs & (_prediction_gaps(process, own[here], rows.beliefs[pool]) < _SAME)
        donors[here] = pool[merit.argmax(axis=1)]
    if unexplained is None:
        return rows.beliefs[donors]
    whole = rows.beliefs[donors] - own
    occurs = np.abs(process.ideal_from(rows.beliefs[donors]) - process.ideal_from(own)) < _SAME
    partial = _within_simplex(own, unexplained[donors] - unexplained[chosen])
    # Off the simplex, nothing says whether a point between two states is a state.
    moved = partial if process.on_simplex else own
    return np.where(occurs.all(axis=1, keepdims=True), own + whole, moved)


def make_trials(
    process: Process,
    rows: Rows,
    chosen: Ints,
    wanted: Floats | None,
    horizon: int,
    rng: np.random.Generator,
) -> Trials:
    """Continue each prefix as from the `wanted` belief, or with None as from its own.

    Only tokens that are possible from both beliefs are drawn, and a trial ends where there is none.
    Otherwise the model would be judged on a sequence that its process never makes.
    """
    own = rows.beliefs[chosen]
    beliefs = np.stack([own if wanted is None else wanted, own])
    move = beliefs[0] - own
    alive = np.full(len(own), True) if wanted is None else np.abs(move).max(axis=1) > _SAME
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
    return Trials(chosen, move, continuation, ideal, from_own, np.stack(counted, axis=1))


def _by_weight(rows: Rows, allowed: np.ndarray, count: int, rng: np.random.Generator) -> Ints:
    weight = rows.weight[allowed]
    return rng.choice(np.flatnonzero(allowed), count, p=weight / weight.sum())


def _prediction_gaps(process: Process, a: Floats, b: Floats) -> Floats:
    return cdist(process.ideal_from(a), process.ideal_from(b), "chebyshev")


def _within_simplex(beliefs: Floats, move: Floats) -> Floats:
    """As much of each move as leaves every probability at least 0."""
    room = np.divide(beliefs, -move, out=np.ones_like(move), where=move < -_SAME)
    return (beliefs + room.min(axis=1, keepdims=True).clip(max=1) * move).clip(min=0)
