"""A process for each rank of the table, how well each predicts, and which one is reported.

Dimensions: L positions, V symbols, S states.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import rel_entr

from probekit.analyses.extract.basis import LEAST_FLOOR, as_hmms
from probekit.analyses.extract.hankel import MAX_STATES, Hankel, TableIndex, factored
from probekit.analyses.extract.words import FirstToken, Words
from probekit.arrays import Floats
from probekit.errors import ProbekitError
from probekit.evidence.predictions import NEGLIGIBLE_KL, OUTLIER, SHARE_MISSED
from probekit.models.model import Model
from probekit.processes.generalised import GeneralisedProcess
from probekit.processes.operators import OperatorProcess

CLEAR_GAP = 3  # the least ratio of one singular value to the next that marks a number of states
EXACT = 1e-9  # a KL that rounding explains
_GAP_TO_ROUNDING = 100  # a network's own errors fade gradually, and leave no such gap
_FIRST_TRY = 20_000  # predictions; enough for a dozen states over a few symbols
_SPARE = 4  # a small table is trusted if its shorter side is this many times the rank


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
        """The mean KL after words that are longer than any in the table."""
        return float(self.by_position[self.n_used :].mean())

    @property
    def kl_short(self) -> float:
        """The mean KL after the words that the table could draw on."""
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
        """The most KL that counts as a fit."""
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
        """Make the process of one rank, with the start that the first predictions imply.

        If no such start fits, and `may_add_start`, the start becomes a state of its own.
        """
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
        """Start the same operators from their stationary state, unless that predicts worse."""
        operators = candidate.process.transitions
        if candidate.process.n_states > candidate.rank:
            return candidate
        other = self._floored(operators, _stationary(operators), candidate.rank)
        return other if other.kl_short <= 1.5 * candidate.kl_short + EXACT / 100 else candidate

    def as_hmm(self, candidate: Candidate) -> Candidate | None:
        """Return the same process as an HMM, if one is found that has at most twice the KL."""
        words, is_inexact = self.words.cut(candidate.n_used), candidate.worse_kl > EXACT
        for forms in as_hmms(candidate.process, words, may_refine=is_inexact):
            scored = (self.scored(hmm, candidate.rank) for hmm in forms)
            found = min(scored, key=lambda other: other.kl_short)
            if self.fits(found) and found.worse_kl <= 2 * candidate.worse_kl + EXACT:
                return found
        return None

    def chosen(self, candidates: Sequence[Candidate]) -> Candidate | None:
        """Of those that fit, return the one at the gap in the singular values, or the smallest."""
        fitting = {c.rank: c for c in candidates if self.fits(c)}
        return fitting[self.marked_rank(fitting) or min(fitting)] if fitting else None

    def marked_rank(self, ranks: Iterable[int], smaller: bool = False) -> int | None:
        """Return the one of `ranks` that a gap marks, in the table or in the `smaller` one.

        That is the last gap down to rounding, or else the widest, if it is clear.
        """
        gaps = {rank: self.hankel.gap(rank, smaller) for rank in ranks}
        exact = [rank for rank, gap in gaps.items() if gap >= _GAP_TO_ROUNDING]
        clear = [rank for rank, gap in gaps.items() if gap >= CLEAR_GAP]
        return max(exact) if exact else max(clear, key=gaps.__getitem__, default=None)

    def _floored(self, operators: Floats, initial: Floats, rank: int) -> Candidate:
        """Make and score a process whose predictions are kept above a floor.

        The floor is the model's mean probability for the tokens that the operators rule out.
        """
        ones = np.r_[1, np.zeros(rank - 1), np.ones(len(initial) - rank)]
        process = GeneralisedProcess(operators, initial, ones=ones, floor=LEAST_FLOOR)
        words, n_used = self.words, self.hankel.index.n_used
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
        errors, weights, index = self.words.kl_to(chances), self.words.weights, self.hankel.index
        short = weights @ errors[:, : index.n_used]
        long = np.average(errors[:, index.n_used :], axis=0, weights=weights * index.is_tested)
        return Candidate(process, rank, np.r_[short, long], at_start, index.n_used)


def _stationary(operators: Floats) -> Floats:
    """Return the state that the summed operators fix. Of several, the nearest to the mean."""
    change = operators.sum(axis=0) - np.eye(operators.shape[1])
    return np.r_[1, _least_squares(change[1:].T, -change[0])]


def _fitted_start(operators: Floats, after_first: Floats, first: FirstToken) -> Floats:
    """Return the start b for which each b A_z points along the state after the first token z."""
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
    """Return the shortest solution, ignoring directions that only rounding determines."""
    left, sizes, right = np.linalg.svd(system, full_matrices=False)
    kept = sizes > 5e-7
    return (wanted @ left[:, kept] / sizes[kept]) @ right[kept]


@dataclass(frozen=True, eq=False)
class Search:
    """Every number of states that was tried.

    Attributes:
        candidates: By rank, from 1.
        chosen: The one that fits, or that has the number of states asked for.
    """

    fitter: Fitter
    candidates: list[Candidate]
    chosen: Candidate | None

    @property
    def closest(self) -> Candidate:
        """The chosen candidate or, if there is none, the one of least KL."""
        return self.chosen or min(self.candidates, key=lambda candidate: candidate.worse_kl)

    @property
    def fits(self) -> bool:
        return self.chosen is not None and self.fitter.fits(self.chosen)

    @property
    def gap(self) -> float:
        return self.fitter.hankel.gap(self.closest.rank)

    @property
    def is_faint(self) -> bool:
        """Whether the last state is so faint that rounding alone could make the gap after it."""
        hankel = self.fitter.hankel
        return bool(hankel.singular_values[self.closest.rank - 1] ** 2 < hankel.rounding)

    @property
    def has_gap(self) -> bool:
        """Whether it fits, and a gap in the singular values follows its number of states."""
        is_marked = self.gap >= CLEAR_GAP and not self.is_faint
        return self.fits and (is_marked or self.closest.process.n_states == 1)

    @property
    def is_exact(self) -> bool:
        """Whether the process gives the model's predictions up to rounding."""
        return self.closest.worse_kl <= EXACT and self.gap >= _GAP_TO_ROUNDING

    def marked_rank(self, smaller: bool = False) -> int | None:
        """Return the rank that the singular values mark, in the table or in the `smaller` one."""
        fitting = (c.rank for c in self.candidates if self.fitter.fits(c))
        return self.fitter.marked_rank(fitting, smaller)

    @property
    def is_clear(self) -> bool:
        """Whether tables of two sizes mark its number of states.

        Where no finite number exists, as for a Pólya urn, the rank grows with the table.
        """
        rank, is_constant = self.closest.rank, self.closest.process.n_states == 1
        is_stable = self.marked_rank() == self.marked_rank(smaller=True) == rank
        return self.has_gap and (is_constant or is_stable)

    @property
    def is_thinned(self) -> bool:
        return self.fitter.hankel.index.is_thinned


def search(
    model: Model,
    words: Words,
    first: FirstToken,
    n_states: int | None,
    max_rows: int,
    rounding: float,
    rng: np.random.Generator,
) -> Search:
    """Search a small table. If that leaves doubt, use the whole budget, then the whole length."""

    def attempt(budget: int, whole_length: bool = False) -> Search:
        index = TableIndex.within(words, budget, rng, whole_length)
        return _searched(Fitter(factored(model, index, rounding), words, first), n_states)

    found = attempt(min(_FIRST_TRY, max_rows))
    is_roomy = _SPARE * found.closest.rank <= len(found.fitter.hankel.singular_values)
    if max_rows > _FIRST_TRY and found.is_thinned and not (found.is_clear and is_roomy):
        found = attempt(max_rows)
    if not (found.is_clear or found.is_thinned):
        other = attempt(max_rows, whole_length=True)
        found = other if other.is_clear or (other.has_gap and not found.has_gap) else found
    if n_states is not None and found.chosen is None:
        raise ProbekitError(
            f"n_states is {n_states}, but the model's predictions at length {words.length} show "
            f"at most {found.fitter.hankel.max_rank} states above rounding. Ask for fewer, or "
            "raise length or max_rows."
        )
    if found.chosen is None:
        return found
    chosen = found.fitter.stationary(found.chosen)
    return replace(found, chosen=(found.fits and found.fitter.as_hmm(chosen)) or chosen)


def _searched(fitter: Fitter, n_states: int | None) -> Search:
    """Score a process of every rank of one table, and choose among them."""
    ranks = range(1, fitter.hankel.max_rank + 1)
    candidates = [fitter.of_rank(rank, may_add_start=rank != n_states) for rank in ranks]
    if _last_position_is_untrained(fitter, candidates):
        fitter = replace(fitter, words=fitter.words.cut(fitter.words.length - 1))
        candidates = [replace(c, by_position=c.by_position[:-1]) for c in candidates]
    if n_states is None:
        return Search(fitter, candidates, fitter.chosen(candidates))
    sized = [candidate for candidate in candidates if candidate.process.n_states == n_states]
    return Search(fitter, candidates, min(sized, key=lambda c: c.worse_kl, default=None))


def _last_position_is_untrained(fitter: Fitter, candidates: list[Candidate]) -> bool:
    """Return whether a process fits at every position but the last, and is far off there.

    A model that was trained on whole contexts has no target at the last position.
    """
    if fitter.words.length - candidates[0].n_used < 2:
        return False  # no longer word would be left to test on
    shortened = {replace(c, by_position=c.by_position[:-1]): c for c in candidates}
    best = fitter.chosen(list(shortened))
    if best is None:
        return False
    return bool(shortened[best].by_position[-1] > max(OUTLIER * best.kl, fitter.tolerated))
