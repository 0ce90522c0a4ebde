"""Where to steer: to the target's value along a donor, another prefix of the same length.

Dimensions: n trials, p prefixes in a pool, k positions in a window, c coordinates, S states.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist

from probekit.analyses.intervene.places import EditedTarget, Windows
from probekit.arrays import Floats, Ints
from probekit.data.rows import Rows
from probekit.evidence.named_targets import UNEXPLAINED
from probekit.processes.process import Process

_SAME = 1e-9
_POOL = 256  # prefixes at one position, from which a donor is taken


@dataclass(frozen=True, eq=False)
class Donors:
    rows: Ints  # [n]
    beliefs: Floats  # [n, S]: what the ideal observer would hold after the edit
    moves: Floats  # [n, k, c]: what the edit adds to the target

    @property
    def differ(self) -> np.ndarray:
        """False where no donor with another value was found. [n]"""
        return np.asarray(self.moves[:, -1].any(axis=1))


def choose_donors(
    process: Process | None,
    target: EditedTarget,
    windows: Windows,
    chosen: Ints,
    rng: np.random.Generator,
) -> Donors:
    rows, donors = windows.rows, np.empty_like(chosen)
    is_part = target.of_process == UNEXPLAINED
    is_of_belief = is_part or target.of_process == "beliefs"
    same = _SAME if is_of_belief else _SAME * np.abs(target.values).max()
    for position in np.unique(rows.position[chosen]):
        here = rows.position[chosen] == position
        own, pool = chosen[here], rows.draw(target.fitted & (rows.position == position), _POOL, rng)
        differs = cdist(target.steered[own], target.steered[pool], "chebyshev") > same
        merit = rng.random(differs.shape) + differs
        if process is not None and is_part:  # best is a belief with the same prediction
            ideal = process.ideal_from(rows.beliefs[own]), process.ideal_from(rows.beliefs[pool])
            merit += differs & (cdist(*ideal, "chebyshev") < _SAME)
        elif not is_of_belief:
            merit += differs & _differs_in_little_else(target.values, rows, own, pool)
        donors[here] = pool[merit.argmax(axis=1)]

    mine, theirs = windows.ending_at(chosen, target), windows.ending_at(donors, target)
    moves = (target.values[theirs] - target.values[mine]) * ((mine >= 0) & (theirs >= 0))[..., None]
    beliefs = rows.beliefs[donors]
    if process is not None and is_part:
        moves *= _share_allowed(process, rows.beliefs[chosen], beliefs, moves[:, -1])[:, None, None]
        beliefs = _after_partial_move(process, rows.beliefs[chosen], beliefs, moves[:, -1])
        moves[:, -1] = beliefs - rows.beliefs[chosen]
    moves[np.abs(moves[:, -1]).max(axis=1) <= same] = 0
    return Donors(donors, beliefs, moves)


def _differs_in_little_else(values: Floats, rows: Rows, own: Ints, pool: Ints) -> np.ndarray:
    """Which donors change the target most for what else they change. [n, p]

    An edit of the target alone cannot make up for any other difference. That is measured in the
    part of the belief which the target does not explain, or without a process in tokens.
    """
    if rows.beliefs.shape[1]:
        x, y = (a[pool] - a[pool].mean(axis=0) for a in (values, rows.beliefs))
        explained = np.linalg.lstsq(x, y, rcond=1e-7)[0]
        rest = (rows.beliefs[some] - values[some] @ explained for some in (own, pool))
        other = cdist(*rest) + 0.05 * np.linalg.norm(y, axis=1).mean()
    else:
        other = cdist(rows.prefixes(own), rows.prefixes(pool), "hamming")
    ratio = cdist(values[own], values[pool]) / np.where(other > 0, other, np.inf)
    return np.asarray(ratio > 0.75 * ratio.max(axis=1, keepdims=True))


def _predict_alike(process: Process, a: Floats, b: Floats) -> np.ndarray:
    return np.asarray((np.abs(process.ideal_from(a) - process.ideal_from(b)) < _SAME).all(axis=1))


def _share_allowed(process: Process, own: Floats, donor: Floats, move: Floats) -> Floats:
    """How much of a move in the unexplained part leaves a belief. [n]"""
    room = np.divide(own, -move, out=np.ones_like(move), where=move < -_SAME).min(axis=1)
    # Off the simplex, nothing says whether a point between two states is a state.
    return np.where(_predict_alike(process, own, donor), 1.0, room.clip(max=1) * process.on_simplex)


def _after_partial_move(process: Process, own: Floats, donor: Floats, move: Floats) -> Floats:
    moved = (own + move).clip(min=0) if process.on_simplex else own
    return np.where(_predict_alike(process, own, donor)[:, None], donor, moved)
