"""From a model's words to the process that is reported, or to none."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from probekit.analyses.extract.basis import as_hmm
from probekit.analyses.extract.candidates import CLEAR_GAP, Candidate, Fitter
from probekit.analyses.extract.hankel import Layout, factored
from probekit.analyses.extract.words import FirstToken, Words
from probekit.errors import ProbekitError
from probekit.evidence.predictions import OUTLIER
from probekit.models.model import Model

_FIRST_TRY = 20_000  # predictions; enough for a dozen states over a few symbols
_SPARE = 4  # how many times the rank the table's shorter side should be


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
        return self.chosen or min(self.candidates, key=lambda candidate: candidate.worse_kl)

    @property
    def fits(self) -> bool:
        return self.chosen is not None and self.fitter.fits(self.chosen)

    @property
    def gap(self) -> float:
        return self.fitter.hankel.gap(self.closest.rank)

    @property
    def is_clear(self) -> bool:
        """Whether it fits, and the singular values mark its number of states."""
        return self.fits and (self.gap >= CLEAR_GAP or self.closest.process.n_states == 1)

    @property
    def is_thinned(self) -> bool:
        return self.fitter.hankel.layout.is_thinned


def search(
    model: Model,
    words: Words,
    first: FirstToken,
    n_states: int | None,
    max_rows: int,
    rounding: float,
    rng: np.random.Generator,
) -> Search:
    """A small table first. Where that leaves doubt, the whole budget, then the whole length."""

    def attempt(budget: int, whole_length: bool = False) -> Search:
        layout = Layout.within(words, budget, rng, whole_length)
        return _searched(Fitter(factored(model, layout, rounding), words, first), n_states)

    found = attempt(min(_FIRST_TRY, max_rows))
    is_roomy = _SPARE * found.closest.rank <= len(found.fitter.hankel.singular_values)
    if max_rows > _FIRST_TRY and found.is_thinned and not (found.is_clear and is_roomy):
        found = attempt(max_rows)
    if not (found.is_clear or found.is_thinned):
        other = attempt(max_rows, whole_length=True)
        found = other if other.is_clear else found
    if n_states is not None and found.chosen is None:
        raise ProbekitError(
            f"n_states is {n_states}, but the model's predictions at length {words.length} show "
            f"at most {found.fitter.hankel.max_rank} states above rounding. Ask for fewer, or "
            "raise length or max_rows."
        )
    if found.chosen is None:
        return found
    chosen = found.fitter.stationary(found.chosen)
    return replace(found, chosen=(found.fits and as_hmm(found.fitter, chosen)) or chosen)


def _searched(fitter: Fitter, n_states: int | None) -> Search:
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
    """A model that was trained on whole contexts has no target at the last position."""
    if fitter.words.length - candidates[0].n_used < 2:
        return False  # no longer word would be left to test on
    shortened = {replace(c, by_position=c.by_position[:-1]): c for c in candidates}
    best = fitter.chosen(list(shortened))
    if best is None:
        return False
    return bool(shortened[best].by_position[-1] > max(OUTLIER * best.kl, fitter.tolerated))
