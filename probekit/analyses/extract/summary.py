"""From a fit to its result: the verdict, the words, and the comparison with a given process."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

import numpy as np
import pandas as pd

from probekit.analyses.extract.basis import LEAST_FLOOR
from probekit.analyses.extract.result import (
    ExtractionCheckpointsResult,
    ExtractionResult,
    drawn_beliefs,
    eigenvalues_of,
    listed,
)
from probekit.analyses.extract.search import CLEAR_GAP, EXACT, Search
from probekit.analyses.extract.words import FirstToken, Words, words_of_process
from probekit.evidence.checkpoints import true_since
from probekit.evidence.family_fit import FamilyFit
from probekit.evidence.predictions import tolerated_kl
from probekit.evidence.probe_results.summary import basis_of
from probekit.models.model import Model
from probekit.processes.families import Family
from probekit.processes.process import Process
from probekit.reporting.checks import Check, opening, summary_of
from probekit.seeds import Draws, generator

_COMPARED_WORDS = 1024
_SHORT = 8  # below this length, even an exact filter of RRXOR shows too few states
_NOT_LEARNING = (
    "This describes the model's predictions. It does not show that they are right, or that the "
    "activations hold the state: `probe` tests that."
)


@dataclass(frozen=True, eq=False)
class Setting:
    """The request, checked. `given` is the user's process, which is set beside the result."""

    model: Model
    given: Process | None
    first: FirstToken
    length: int
    max_rows: int
    seed: int


def spectral_result(setting: Setting, found: Search, is_given: bool) -> ExtractionResult:
    """Word the outcome of a search. `is_given` says that the user chose the number of states."""
    fitter, closest, index = found.fitter, found.closest, found.fitter.hankel.index
    words, process = fitter.words, None
    if found.chosen is not None:
        process = _named(found.chosen.process, setting, found.fits)
    verdict = "no_fit" if not found.fits else "found" if found.is_clear else "approximate"
    checks = (_fit_check(found), _gap_check(found), _two_tables_check(found))
    remarks = _spectral_remarks(found) if found.fits else []
    warnings = _spectral_warnings(found, setting.length)
    return _result(
        setting, words, process, _finding(found, verdict, is_given), checks, remarks, warnings,
        verdict=verdict,
        may_have_more_states=_may_hide_states(found),
        kl=closest.kl,
        kl_by_position=closest.by_position,
        singular_values=fitter.hankel.singular_values,
        table=_table(found),
        tolerated_kl=fitter.tolerated,
        method={
            "pasts": len(index.weights),
            "longest_past": len(index.pasts),
            "longest_future": index.futures.depth,
        },
    )  # fmt: skip


def family_result(
    setting: Setting, family: Family, fit: FamilyFit, words: Words
) -> ExtractionResult:
    """Word the fit of a named family's parameters."""
    tolerated, process = tolerated_kl(fit.without_context), None
    figures = f"KL {fit.kl:.2g} nats at the median position, where up to {tolerated:.2g} passes"
    checks = [Check("fit", "Predicts as the model does", fit.predicts, figures)]
    if fit.forbidden > 0:
        figures = (
            f"it forbids {fit.forbidden:.1%} of those of {words.length} tokens, where up to "
            f"{fit.tolerated_forbidden:.1%} passes"
        )
        checks.append(Check("words", "Allows the model's words", fit.allows, figures))
    if fit.fits:
        process = fit.process
        process.estimated = process.extracted = True
        finding = f"Found: {_predictions(words)} follow {family.title} with {fit.described}"
        if n_missed := np.count_nonzero(fit.by_position > tolerated):
            finding += (
                f", except at {n_missed} of the {words.length} positions, where KL is up to "
                f"{fit.by_position.max():.2g} nats"
            )
        finding += "."
        remarks = [_NOT_LEARNING]
        if fit.without_context <= tolerated:
            remarks.insert(0, "They barely depend on the context, so other parameters may fit too.")
    else:
        finding = (
            f"No fit: no parameters of {family.title} were found that give the model's predictions."
        )
        remarks = ["Leave family out to look for a process of any kind."]
    line = {**(fit.parameters if fit.fits else {}), "kl": fit.kl}
    return _result(
        setting, words, process, finding, tuple(checks), remarks, [],
        verdict="found" if fit.fits else "no_fit",
        may_have_more_states=True,
        kl=fit.kl,
        kl_by_position=fit.by_position,
        parameters=fit.parameters if fit.fits else None,
        table=pd.DataFrame([line], pd.Index([family.title], name="family")),
        tolerated_kl=tolerated,
        method={"family": family.title},
    )  # fmt: skip


def checkpoints_result(
    results: Mapping[int, ExtractionResult], has_given_process: bool
) -> ExtractionCheckpointsResult:
    """Gather the result of each checkpoint, by step in rising order, into one."""
    steps, last = pd.Index(list(results), name="step"), results[max(results)]
    columns = ["verdict", "n_states", "kl", "kl_without_context"]
    if has_given_process:
        columns.append("kl_from_process")
    table = pd.DataFrame([{c: getattr(r, c) for c in columns} for r in results.values()], steps)
    table = table.astype({"n_states": "Int64"} | dict.fromkeys(columns[2:], float))
    values = pd.DataFrame([pd.Series(r.singular_values) for r in results.values()], steps)
    return ExtractionCheckpointsResult(
        summary=_across_training(table, last),
        table=table,
        warnings=last.warnings,
        settings=last.settings,
        singular_values=values.set_axis(np.arange(1, values.shape[1] + 1), axis=1),
        results=results,
    )


def _across_training(table: pd.DataFrame, last: ExtractionResult) -> str:
    span = f"Of the checkpoints from {table.index[0]:,} to {table.index[-1]:,}"
    if last.verdict != "found" or last.n_states is None:
        return f"{span}, the last has no clear number of states."
    since = true_since((table["verdict"] == "found") & (table["n_states"] == last.n_states))
    which = "the last" if since == table.index[-1] else f"every one from {since:,} on"
    more = ", and may have more" if last.may_have_more_states else ""
    return f"{span}, {which} shows {_states(last.n_states)}{more}."


def _result(
    setting: Setting,
    words: Words,
    process: Process | None,
    finding: str,
    checks: tuple[Check, ...],
    remarks: list[str],
    warnings: list[str],
    *,
    kl_by_position: Any,
    method: dict[str, Any],
    **fields: Any,
) -> ExtractionResult:
    """Build a result, adding what both kinds of fit share."""
    given, model, comparison, kl_from_given = setting.given, setting.model, None, None
    if given is not None and process is not None:
        kl_from_given = _kl_from(given, process, words.length, setting.seed)
        comparison = _comparison(process, given, kl_from_given)
        fields |= {
            "_given_eigenvalues": eigenvalues_of(given),
            "_given_beliefs": drawn_beliefs(given, words.length, setting.seed),
            "_given_states": tuple(given.states),
        }
        remarks = [_compared(given, kl_from_given), *remarks]
    if len(unused := setting.first.unused):
        warnings.append(
            f"The model all but never predicts {', '.join(map(str, unused))} as the second token. "
            "Pass bos= if such an id starts each sequence, or token_ids= to leave it out."
        )
    positions = pd.RangeIndex(len(kl_by_position), name="position")
    return ExtractionResult(
        summary=summary_of(finding, checks, remarks),
        checks=checks,
        warnings=(*warnings, *model.assumptions),
        settings={
            "model": model.name, "process": None if given is None else given.name,
            "length": words.length, "words": len(words.tokens), "max_rows": setting.max_rows,
            **method, "seed": setting.seed,
        },
        process=process,
        kl_by_position=pd.Series(kl_by_position, positions, name="kl"),
        kl_without_context=words.without_context,
        kl_from_process=kl_from_given,
        comparison=comparison,
        **fields,
    )  # fmt: skip


def _named(process: Process, setting: Setting, fits: bool) -> Process:
    """Copy and name a process. A poor fit is not marked as extracted, so a probe still tests it."""
    process, count = copy.copy(process), process.n_states
    process.estimated, process.extracted = True, fits
    process.name = f"the process of {setting.model.name}"
    if not fits:
        process.name = f"a poor fit to {setting.model.name}"
    if setting.given is not None:
        process.symbols = setting.given.symbols
    if process.on_simplex and count <= len(ascii_uppercase):
        process.states = tuple(ascii_uppercase[:count])
    return process


def _states(count: int) -> str:
    return "one state" if count == 1 else f"{count} states"


def _predictions(words: Words) -> str:
    return f"on words of up to {words.length} tokens, the model's predictions"


def _finding(found: Search, verdict: str, is_given: bool) -> str:
    process = found.closest.process
    count, start = process.n_states, opening(verdict)
    predictions = _predictions(found.fitter.words)
    if verdict == "no_fit":
        tried = _states(count) if is_given else f"up to {_states(len(found.candidates))}"
        return f"{start}: no process of {tried} was found that gives the model's predictions."
    if count == 1:
        return f"{start}: {predictions} barely depend on the context, which is one state."
    kind = "an HMM" if process.on_simplex else "a generalised process"
    eigenvalues = f"with eigenvalues {listed(eigenvalues_of(process))}"
    if not _may_hide_states(found):
        return f"{start}: {predictions} follow {kind} of {count} states, {eigenvalues}."
    if not found.has_gap:
        return (
            f"{start}: {predictions} are close to {kind} of {count} states, {eigenvalues}, but "
            f"nothing marks out {count}."
        )
    doubt = "" if verdict == "found" else ", and perhaps no finite number"
    return (
        f"{start}: {predictions} have at least {count} states{doubt}. They are close to {kind} of "
        f"{count}, {eigenvalues}."
    )


def _may_hide_states(found: Search) -> bool:
    """Return whether the model's own errors, or short words, could hide further states."""
    return not (found.is_clear and found.is_exact and found.fitter.words.length >= _SHORT)


def _fit_check(found: Search) -> Check:
    closest, fitter = found.closest, found.fitter
    figures = (
        f"KL {closest.kl:.2g} nats after words of {closest.n_used + 1} tokens or more that were "
        f"not used, and {closest.kl_short:.2g} after shorter ones"
    )
    if found.chosen is None:
        figures = f"at best, with {_states(closest.process.n_states)}, {figures}"
    figures += f"; ignoring the context costs {fitter.words.without_context:.2g}"
    if not found.fits or closest.worse_kl <= fitter.tolerated:
        figures += f", and up to {fitter.tolerated:.2g} passes"
    if not found.fits and closest.worse_kl <= fitter.tolerated:
        figures += "; but so many states could reproduce any table this small, so raise length"
    return Check("fit", "Predicts as the model does", found.fits, figures)


def _gap_check(found: Search) -> Check:
    claim, rank = "A gap in the singular values marks the number of states", found.closest.rank
    values = found.fitter.hankel.singular_values
    shown = ", ".join(f"{value:.2g}" for value in values[max(rank - 6, 0) : rank])
    if not found.fits or found.closest.process.n_states == 1:
        return Check("gap", claim, None, f"they start {', '.join(f'{v:.2g}' for v in values[:6])}")
    if rank == len(values):
        return Check("gap", claim, False, "the table holds no more, so raise length or max_rows")
    figures = f"{'..., ' * (rank > 6)}{shown}, then {values[rank]:.2g}"
    if found.is_faint:
        return Check("gap", claim, False, f"{figures}, which fade into rounding")
    return Check("gap", claim, found.has_gap, f"{figures}, where a ratio of {CLEAR_GAP} passes")


def _two_tables_check(found: Search) -> Check:
    name, claim = "two_tables", "Tables of two sizes mark that number"
    if not found.has_gap or found.closest.process.n_states == 1:
        return Check(name, claim, None, "there is no gap to confirm")
    added_start = found.closest.process.n_states - found.closest.rank
    own, smaller = (
        "none" if rank is None else rank + added_start
        for rank in (found.marked_rank(), found.marked_rank(smaller=True))
    )
    figures = f"this one marks {own}; with pasts and futures a token shorter, it marks {smaller}"
    if own == smaller and not found.is_clear:
        figures += ". Leave n_states out"
    elif not found.is_clear:
        figures += ". A greater length may settle it"
    return Check(name, claim, found.is_clear, figures)


def _spectral_remarks(found: Search) -> list[str]:
    chosen, remarks = found.closest, []
    if chosen.process.n_states > chosen.rank:
        remarks.append("One state is the start: without it, the first predictions are missed.")
    values = found.fitter.hankel.singular_values
    if found.has_gap and not found.is_exact and chosen.rank < len(values):
        remarks.append(
            f"A state with a singular value of {values[chosen.rank]:.2g} or less could not be told "
            "from the model's own errors."
        )
    best = min(found.candidates, key=lambda candidate: candidate.worse_kl)
    if best.rank > chosen.rank and chosen.kl > max(10 * best.kl, EXACT):
        remarks.append(
            f"More states add detail: {best.process.n_states} bring KL to {best.kl:.2g}."
        )
    if chosen.process.n_states > 1:
        remarks.append(f"Its states are in this basis: {basis_of(chosen.process)}.")
    return [*remarks, _NOT_LEARNING]


def _spectral_warnings(found: Search, length: int) -> list[str]:
    words, warnings = found.fitter.words, []
    if words.length < length:
        warnings.append(
            f"Predictions after {length} tokens are far from a process that fits the other "
            "positions, so that position was left out. It may never have been trained."
        )
    if found.fits and words.length < _SHORT:
        warnings.append(
            f"Words of {words.length} tokens are short. More states may exist that only longer "
            f"ones tell apart, and then the eigenvalues are wrong too. Use a length of {_SHORT} or "
            "more, if the model can read that many."
        )
    is_easy = found.candidates[0].kl <= found.fitter.tolerated
    if found.fits and found.closest.rank > 1 and is_easy:
        warnings.append(
            "One state also passes on the unused words, so they test little, and the fit "
            "rests on the shorter ones. Try another length."
        )
    return warnings


def _table(found: Search) -> pd.DataFrame:
    """Tabulate the best candidate of each number of states."""
    by_size = {c.process.n_states: c for c in sorted(found.candidates, key=lambda c: -c.worse_kl)}
    by_size[found.closest.process.n_states] = found.closest
    values = np.r_[found.fitter.hankel.singular_values, np.nan]
    lines = {
        count: {
            "singular_value": values[count - 1],
            "kl": candidate.kl,
            "kl_short": candidate.kl_short,
            "fits": found.fitter.fits(candidate),
        }
        for count, candidate in sorted(by_size.items())
    }
    return pd.DataFrame.from_dict(lines, orient="index").rename_axis("n_states")


def _kl_from(given: Process, process: Process, length: int, seed: int) -> float:
    """Return KL(given ‖ process) of the next token, over the given process's words."""
    words = words_of_process(given, length, _COMPARED_WORDS, generator(seed, Draws.PROCESS_WORDS))
    beliefs, log_probs = process._filter(words.tokens, None)
    if np.isneginf(log_probs).any():  # a named family may forbid one of the words
        return np.inf
    errors = words.kl_to(process.next_token_from(beliefs).clip(min=LEAST_FLOOR**2))
    return float(words.weights @ errors.mean(axis=1))


def _comparison(process: Process, given: Process, kl: float) -> pd.DataFrame:
    def column(one: Process, kl: float) -> list[Any]:
        return [one.n_states, listed(eigenvalues_of(one)), kl]

    return pd.DataFrame(
        {"extracted": column(process, kl), "given": column(given, 0.0)},
        ["states", "eigenvalues", "kl_from_given"],
    )


def _compared(given: Process, kl: float) -> str:
    values = eigenvalues_of(given)
    spectrum = "" if values is None else f", with eigenvalues {listed(values)}"
    return (
        f"KL is {kl:.2g} nats to the extracted process from {given.name}, which has "
        f"{_states(given.n_states)}{spectrum}."
    )
