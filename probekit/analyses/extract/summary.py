"""From a fit to its result: the verdict, the words, and the comparison with a given process."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

import numpy as np
import pandas as pd

from probekit.analyses.extract.candidates import CLEAR_GAP, EXACT, LEAST_FLOOR
from probekit.analyses.extract.result import ExtractionResult, eigenvalues_of, listed
from probekit.analyses.extract.search import Search
from probekit.analyses.extract.words import FirstToken, Words, words_of_process
from probekit.evidence.family_fit import FamilyFit
from probekit.evidence.predictions import tolerated_kl
from probekit.evidence.results.summary import basis_of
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
    """What was asked. `given` is the user's process, for comparison."""

    model: Model
    given: Process | None
    first: FirstToken
    length: int
    max_rows: int
    seed: int


def spectral_result(setting: Setting, found: Search, is_given: bool) -> ExtractionResult:
    fitter, closest, layout = found.fitter, found.closest, found.fitter.hankel.layout
    words, process = fitter.words, None
    if found.chosen is not None:
        process = _named(found.chosen.process, setting, found.fits)
    verdict = "no_fit" if not found.fits else "found" if found.is_clear else "approximate"
    checks = (_fit_check(found), _gap_check(found))
    remarks = _spectral_remarks(found) if found.fits else []
    warnings = _spectral_warnings(found, setting.length)
    return _result(
        setting, words, process, _finding(found, verdict, is_given), checks, remarks, warnings,
        verdict=verdict,
        kl=closest.kl,
        kl_by_position=closest.by_position,
        singular_values=fitter.hankel.singular_values,
        table=_table(found),
        tolerated_kl=fitter.tolerated,
        method={
            "pasts": len(layout.weights),
            "longest_past": len(layout.pasts),
            "longest_future": layout.futures.depth,
        },
    )  # fmt: skip


def family_result(
    setting: Setting, family: Family, fit: FamilyFit, words: Words
) -> ExtractionResult:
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
        finding = f"Found: {_predictions(words)} follow {family.title} with {fit.described}."
        remarks = [_NOT_LEARNING]
        if fit.without_context <= tolerated:
            remarks.insert(0, "They barely depend on the context, so other parameters fit too.")
    else:
        finding = f"No fit: no parameters of {family.title} give the model's predictions."
        remarks = ["Leave family out to look for a process of any kind."]
    line = {**(fit.parameters if fit.fits else {}), "kl": fit.kl}
    return _result(
        setting, words, process, finding, tuple(checks), remarks, [],
        verdict="found" if fit.fits else "no_fit",
        kl=fit.kl,
        kl_by_position=fit.by_position,
        parameters=fit.parameters if fit.fits else None,
        table=pd.DataFrame([line], pd.Index([family.title], name="family")),
        tolerated_kl=tolerated,
        method={"family": family.title},
    )  # fmt: skip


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
    given, model, comparison, kl_from_given = setting.given, setting.model, None, None
    if given is not None and process is not None:
        kl_from_given = _kl_from(given, process, words.length, setting.seed)
        comparison = _comparison(process, given, kl_from_given)
        remarks = [_compared(given, kl_from_given), *remarks]
    if len(unused := setting.first.unused):
        warnings.append(
            f"The model all but never predicts token {', '.join(map(str, unused))}. Pass bos= if "
            "such an id starts each sequence, or token_ids= to leave it out."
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
        _given=given,
        **fields,
    )  # fmt: skip


def _named(process: Process, setting: Setting, fits: bool) -> Process:
    """A poor fit is not the model's own process, so a probe goes on testing its predictions."""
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
    what = f"{kind} of {count} states, with eigenvalues {listed(eigenvalues_of(process))}"
    if verdict == "found":
        return f"{start}: {predictions} follow {what}."
    return f"{start}: {predictions} are close to {what}, but nothing marks out {count}."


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
    return Check("gap", claim, found.is_clear, f"{figures}, where a ratio of {CLEAR_GAP} passes")


def _spectral_remarks(found: Search) -> list[str]:
    chosen, remarks = found.closest, []
    if chosen.process.n_states > chosen.rank:
        remarks.append("One state is the start, which no later belief resembles.")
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
            f"Predictions after {length} tokens are far from those at every other position, so "
            "that position was left out. It may never have been trained."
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
            "One state predicts the unused words about as well, so they test little, and the fit "
            "rests on the shorter ones. Try another length."
        )
    return warnings


def _table(found: Search) -> pd.DataFrame:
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
    """KL(given ‖ process) for the next token, over the given process's words and positions."""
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
