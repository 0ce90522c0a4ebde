"""Looks for a basis in which extracted operators are an HMM.

Operators are fixed only up to a change of basis. An HMM's basis is the one that people can read:
its states are probabilities, and they stay in the simplex however long the sequence.

Dimensions: n words, L positions, V symbols, S states.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from scipy.optimize import minimize

from probekit.analyses.extract.words import Words
from probekit.arrays import Floats
from probekit.processes.hmm import HMM, stationary
from probekit.processes.operators import OperatorProcess

LEAST_FLOOR = 1e-12  # the least probability that an extracted process gives any token
_NEARLY = 0.25  # the most negative probability, out of one state, that is put down to error
_DIAGONAL = 0.05  # the most that a state-emitting HMM may have off the diagonal of A⁻¹ A_z
_MAX_REFINED_COST = 2e7  # n L V S² for one step of refining
_REFINING_STEPS = 60


def as_hmms(process: OperatorProcess, words: Words, may_refine: bool) -> Iterator[list[HMM]]:
    """Yield the process as an HMM, for each guess at its hidden states that nearly works.

    Each list has the HMM with its negative probabilities clipped and, with `may_refine`, the same
    after its predictions are fitted to `words` again.
    """
    for corners in _corners(process, words):
        if np.linalg.cond(corners) > 1e8:
            continue
        inverse = np.linalg.inv(corners)
        moves, start = corners @ process.transitions @ inverse, process.initial @ inverse
        if -moves.clip(max=0).sum(axis=(0, 2)).min() > _NEARLY:
            continue
        order = np.argsort(moves.sum(axis=1).argmax(axis=0), kind="stable")  # by their token
        moves, start = moves[:, order][:, :, order], start[order]
        forms = [(moves, start)]
        cost = words.log_probs.size * process.n_states**2
        if may_refine and moves.min() < 0 and cost < _MAX_REFINED_COST:
            forms.append(_refined(moves, start, words))
        yield [_hmm(*form, process.shift_invariant) for form in forms]


def _corners(process: OperatorProcess, words: Words) -> Iterator[Floats]:
    """Yield guesses [S, S] whose rows are the beliefs that are certain of each hidden state."""
    if (corners := _emitting_states(process)) is not None:
        yield corners
    beliefs = process.beliefs(words.tokens)
    # A state that is rarely reached is poorly known, and may lie far outside the simplex.
    for least in (1e-1, 1e-3):
        common = beliefs[words.weights >= least * words.weights.max()]
        yield _extreme_states(common[:, words.length // 2 :].reshape(-1, process.n_states))


def _emitting_states(process: OperatorProcess) -> Floats | None:
    """Return the hidden states of an HMM whose token depends only on the state reached.

    There A_z = A diag(P(z | state)), so the states are the eigenvectors that every A⁻¹ A_z shares.
    The result is None if they share none.
    """
    step = process.transitions.sum(axis=0)
    if np.linalg.cond(step) > 1e6:
        return None
    emissions = np.linalg.solve(step[None], process.transitions)
    mixtures = np.random.default_rng(0).normal(size=(16, process.n_symbols))
    best, least = None, _DIAGONAL
    for mixture in np.tensordot(mixtures, emissions, 1):
        values, vectors = np.linalg.eig(mixture.T)
        totals = vectors.T @ process.ones
        if np.iscomplexobj(values) or abs(totals).min() < 1e-9 or np.linalg.cond(vectors) > 1e6:
            continue
        corners = vectors.T / totals[:, None]
        seen = corners @ emissions @ np.linalg.inv(corners)
        if (miss := np.abs(seen * (1 - np.eye(len(step)))).max()) < least:
            best, least = corners, miss
    return best


def _extreme_states(beliefs: Floats) -> Floats:
    """Pick S beliefs by successive projection: each is farthest from the earlier ones' span."""
    left, chosen = beliefs.copy(), []
    for _ in range(beliefs.shape[1]):
        chosen.append(np.square(left).sum(axis=1).argmax())
        farthest = left[chosen[-1]].copy()
        left -= np.outer(left @ farthest, farthest) / max(farthest @ farthest, 1e-300)
    return beliefs[chosen]


def _hmm(moves: Floats, start: Floats, is_stationary: bool) -> HMM:
    """Make an HMM in which no move is impossible, so that it can filter any sequence."""
    moves, start = moves.clip(min=LEAST_FLOOR), start.clip(min=LEAST_FLOOR)
    moves /= moves.sum(axis=(0, 2))[:, None]
    start /= start.sum()
    if is_stationary and np.abs((settled := stationary(moves.sum(axis=0))) - start).max() < 0.05:
        start = settled  # a mixture of processes has many, and keeps its own
    return HMM(moves, start)


def _refined(moves: Floats, start: Floats, words: Words) -> tuple[Floats, Floats]:
    """Lower the KL that clipping added, while keeping every probability positive."""
    start = start.clip(min=LEAST_FLOOR) / start.clip(min=LEAST_FLOOR).sum()

    def moves_of(roots: Floats) -> Floats:
        squares = np.square(roots.reshape(moves.shape)) + LEAST_FLOOR
        return squares / squares.sum(axis=(0, 2))[:, None]

    def loss(roots: Floats) -> tuple[float, Floats]:
        current, roots = moves_of(roots), roots.reshape(moves.shape)
        value, slope = _cross_entropy(current, start, words)
        slope -= (slope * current).sum(axis=(0, 2))[:, None]
        return value, (2 * roots * slope / np.square(roots).sum(axis=(0, 2))[:, None]).ravel()

    roots = np.sqrt(moves.clip(min=1e-4)).ravel()
    options = {"maxiter": _REFINING_STEPS, "ftol": 1e-13, "gtol": 1e-9}
    return moves_of(minimize(loss, roots, jac=True, method="L-BFGS-B", options=options).x), start


def _cross_entropy(moves: Floats, start: Floats, words: Words) -> tuple[float, Floats]:
    """Return the cross-entropy from the model to an HMM, and its gradient [V, S, S]."""
    emission, tokens = moves.sum(axis=2).T, words.tokens
    beliefs, totals = [np.tile(start, (len(tokens), 1))], []
    for token in tokens.T:
        unscaled = np.einsum("ni,nij->nj", beliefs[-1], moves[token])
        totals.append(unscaled.sum(axis=1, keepdims=True))
        beliefs.append(unscaled / totals[-1])
    value, slope, later = 0.0, np.zeros(moves.shape), np.zeros(beliefs[0].shape)
    for t in reversed(range(words.length)):
        belief, wanted = beliefs[t + 1], words.weights[:, None] * words.chances[:, t]
        chances = belief @ emission
        value -= (wanted * np.log(chances)).sum()
        by_chance = -wanted / chances
        slope += (by_chance.T @ belief)[:, :, None]
        by_belief = later + by_chance @ emission.T
        by_unscaled = (by_belief - (by_belief * belief).sum(axis=1, keepdims=True)) / totals[t]
        was = np.eye(len(moves))[tokens[:, t]]
        slope += (was.T[:, None] * beliefs[t].T) @ by_unscaled
        later = np.einsum("nij,nj->ni", moves[tokens[:, t]], by_unscaled)
    return value, slope
