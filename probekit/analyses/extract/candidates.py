"""A process for each rank of the table, how well it predicts, and which one to believe.

Dimensions: L positions, V symbols, S states.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import rel_entr

from probekit.analyses.extract.hankel import MAX_STATES, Hankel
from probekit.analyses.extract.words import FirstToken, Words
from probekit.arrays import Floats
from probekit.evidence.predictions import NEGLIGIBLE_KL, SHARE_MISSED
from probekit.processes.generalised import GeneralisedProcess
from probekit.processes.operators import OperatorProcess

CLEAR_GAP = 3  # between one singular value and the next
EXACT = 1e-9  # a KL that rounding explains
LEAST_FLOOR = 1e-12
_GAP_TO_ROUNDING = 100  # a network's own errors fade gradually, and leave no such gap


@dataclass(frozen=True, eq=False)
class Candidate:
    """A process, with KL(model ‖ process) in nats.

    Attributes:
        rank: Where the table was cut. A start of its own makes one state more.
        by_position: After 1, 2, ... tokens. [L]
        at_start: For the first token, where the model predicts it.
        n_used: How many of the positions the table drew on.
    """

    process: OperatorProcess
    rank: int
    by_position: Floats
    at_start: float
    n_used: int

    @property
    def kl(self) -> float:
        """After words that are longer than any in the table."""
        return float(self.by_position[self.n_used :].mean())

    @property
    def kl_short(self) -> float:
        return float((self.at_start + self.by_position[: self.n_used].sum()) / self.n_used)

    @property
    def worse_kl(self) -> float:
        return max(self.kl, self.kl_short)


@dataclass(frozen=True, eq=False)
class Fitter:
    """Makes processes from one table, and scores them on the model's words."""

    hankel: Hankel
    words: Words
    first: FirstToken

    @property
    def tolerated(self) -> float:
        return max(SHARE_MISSED * self.words.without_context, EXACT)

    def fits(self, candidate: Candidate) -> bool:
        kl, rank = candidate.worse_kl, candidate.rank
        if kl <= EXACT or (candidate.process.n_states == 1 and kl <= NEGLIGIBLE_KL):
            return True
        # With nearly as many states as the table has rows or columns, any table is reproduced.
        has_room = 2 * rank <= len(self.hankel.singular_values)
        return kl <= self.tolerated and (has_room or self.hankel.gap(rank) >= CLEAR_GAP)

    def scored(self, process: OperatorProcess, rank: int) -> Candidate:
        return self._scored(process, rank, process.next_token(self.words.tokens))

    def of_rank(self, rank: int, may_add_start: bool = True) -> Candidate:
        """With the start that the first predictions imply, or else a state of its own for it."""
        operators, after_first = self.hankel.operators(rank), self.hankel.after_first[:, :rank]
        plain = self._floored(operators, _fitted_start(operators, after_first, self.first), rank)
        early = plain.at_start + plain.by_position[0]
        if not may_add_start or rank == MAX_STATES or early <= max(3 * plain.kl, EXACT):
            return plain
        wider = np.pad(operators, ((0, 0), (0, 1), (0, 1)))
        wider[:, -1, :-1] = self.first.chances[:, None] * after_first
        own = self._floored(wider, np.eye(rank + 1)[-1], rank)
        is_needed = self.fits(own) and not self.fits(plain)
        return own if is_needed or 100 * own.worse_kl < plain.worse_kl else plain

    def stationary(self, candidate: Candidate) -> Candidate:
        """The same operators from their stationary state, unless that predicts clearly worse."""
        operators = candidate.process.transitions
        if candidate.process.n_states > candidate.rank:
            return candidate
        other = self._floored(operators, _stationary(operators), candidate.rank)
        return other if other.kl_short <= 1.5 * candidate.kl_short + EXACT / 100 else candidate

    def chosen(self, candidates: Sequence[Candidate]) -> Candidate | None:
        """Of those that fit, the one at the gap in the singular values, or else the smallest."""
        gaps = {c: self.hankel.gap(c.rank) for c in candidates if self.fits(c)}
        if not gaps:
            return None
        exact = [c for c, gap in gaps.items() if gap >= _GAP_TO_ROUNDING]
        widest = max(gaps, key=gaps.__getitem__)
        return exact[-1] if exact else widest if gaps[widest] >= CLEAR_GAP else next(iter(gaps))

    def _floored(self, operators: Floats, initial: Floats, rank: int) -> Candidate:
        """Where its chances fall to 0 or below, it gives what the model does there on average."""
        ones = np.r_[1, np.zeros(rank - 1), np.ones(len(initial) - rank)]
        process = GeneralisedProcess(operators, initial, ones=ones, floor=LEAST_FLOOR)
        words, n_used = self.words, self.hankel.layout.n_used
        raw = process.unfloored_next_token_from(process.beliefs(words.tokens))
        word, position, token = np.nonzero(raw[:, :n_used] <= 0)
        there = words.chances[word, position, token]
        typical = np.average(there, weights=words.weights[word]) if len(word) else 0.0
        process.floor = floor = float(np.clip(typical, LEAST_FLOOR, 0.01 / process.n_symbols))
        chances = raw.clip(min=floor)
        return self._scored(process, rank, chances / chances.sum(axis=2, keepdims=True))

    def _scored(self, process: OperatorProcess, rank: int, chances: Floats) -> Candidate:
        if self.first.is_predicted:
            at_start = max(float(rel_entr(self.first.chances, process.first_token).sum()), 0.0)
        else:  # any weights will do, so long as they are a distribution that allows each word
            raw = process.first @ process.ones
            at_start = float(self.first.chances[raw <= 0].sum() - raw[raw < 0].sum())
        errors, weights, layout = self.words.kl_to(chances), self.words.weights, self.hankel.layout
        short = weights @ errors[:, : layout.n_used]
        long = np.average(errors[:, layout.n_used :], axis=0, weights=weights * layout.is_tested)
        return Candidate(process, rank, np.r_[short, long], at_start, layout.n_used)


def _stationary(operators: Floats) -> Floats:
    """The state that the summed operators leave alone. Of several, the nearest to the mean one."""
    change = operators.sum(axis=0) - np.eye(operators.shape[1])
    return np.r_[1, _least_squares(change[1:].T, -change[0])]


def _fitted_start(operators: Floats, after_first: Floats, first: FirstToken) -> Floats:
    """The state b for which each b A_z points along the state after the first token z."""
    chances = operators[:, :, 0]  # of each token, from each coordinate
    # b A_z - P(z | b) x_z is linear in b, and is 0 for the right one.
    misses = np.hstack(list(operators - chances[:, :, None] * after_first[:, None]))
    wanted = np.r_[np.zeros(misses.shape[1]), first.chances]
    base = _stationary(operators)

    def solved(trust: float) -> Floats:
        """`trust` weights the chances of the first token against the states after it."""
        weights = np.r_[np.ones(misses.shape[1]), np.full(len(chances), trust)]
        system = np.hstack([misses, chances.T]) * weights
        return base + np.r_[0, _least_squares(system[1:].T, wanted * weights - base @ system)]

    starts = [solved(trust) for trust in ((1,) if first.is_predicted else (1, 1e-2, 1e-6))]
    allowed = [b for b in starts if (chances @ b)[first.chances > 0].min() > 0] or starts[:1]
    errors = np.array([np.linalg.norm(start @ misses) for start in allowed])
    return allowed[np.argmax(errors <= 2 * errors.min())]


def _least_squares(system: Floats, wanted: Floats) -> Floats:
    """The shortest solution, ignoring directions that only rounding determines."""
    left, sizes, right = np.linalg.svd(system, full_matrices=False)
    kept = sizes > 5e-7
    return (wanted @ left[:, kept] / sizes[kept]) @ right[kept]
