"""The verdict in plain words: what was found, what it beat, and what it cannot show."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import pandas as pd

from probekit.probing.controls import HISTORY_TOKENS, MAX_CONTROL_WIDTH, history_depth
from probekit.probing.study import CONTROL, Evidence, Study
from probekit.probing.verdict import LEAST_GAIN, NOTHING_LEFT, SIGNIFICANCE
from probekit.reporting.tables import format_cell as number


@dataclass(frozen=True)
class Facts:
    study: Study
    evidence: Evidence
    target: str
    table: pd.DataFrame
    site: str
    restarts: pd.DataFrame | None

    @property
    def line(self) -> Any:
        return self.table.loc[self.site]

    @property
    def supported(self) -> bool | None:
        verdict = self.line["supported"]
        return None if pd.isna(verdict) else bool(verdict)

    @property
    def thing(self) -> str:
        if self.target != "beliefs":
            return f"the target {self.target!r}"
        return "the estimated belief" if self.study.process.estimated else "the belief"


def summary(facts: Facts, doubted: bool) -> str:
    """`doubted` says that a warning undercuts the verdict, which the first words must then show."""
    return " ".join([_finding(facts, doubted), _contest(facts), _limit(facts)])


def _finding(facts: Facts, doubted: bool) -> str:
    line, study = facts.line, facts.study
    label = {True: "Supported", False: "Not supported", None: "No verdict"}[facts.supported]
    if facts.supported and doubted:
        label += ", but see the warnings"
    start = f"{label}: a linear probe reads {facts.thing} of {study.process.name} from {facts.site}"
    if study.protocol == "in_sample":
        return f"{start} with in-sample R² {number(line['r2'])} and MSE {line['mse']:.3g}."
    interval = f"95% interval {number(line['r2_low'])} to {number(line['r2_high'])}"
    return f"{start} with held-out R² {number(line['r2'])} ({interval})."


def _contest(facts: Facts) -> str:
    line = facts.line
    untrained, history = line["untrained_r2"], line["history_r2"]
    levels = f"an untrained network ({number(untrained)}) and the raw tokens ({number(history)})"
    if facts.study.protocol == "in_sample":
        return (
            f"In-sample scores, like those of {levels}, come from the rows that were fitted; they "
            "are for comparing with published figures."
        )
    if pd.isna(untrained):
        return (
            f"The raw tokens score {number(history)}, but the untrained control could not be run: "
            "pass a few untrained networks, or their activations, as untrained=[...]."
        )
    if pd.isna(history):
        return f"The history control could not be run on more than {MAX_CONTROL_WIDTH:,} symbols."
    if facts.supported is None:
        control = "The raw tokens leave" if history >= untrained else "An untrained network leaves"
        return f"{control} nothing to explain (R² {number(max(history, untrained))})."
    p_value = "p < 0.001" if line["p_value"] < 0.001 else f"p = {line['p_value']:.2g}"
    if facts.supported:
        count, gain = int(facts.table["supported"].sum()), min(line["gain"], 0.999)
        sites = f"; {count} of {len(facts.table)} sites pass" if len(facts.table) > 1 else ""
        return (
            f"That beats {levels}, removing {gain:.1%} of the error they leave ({p_value}{sites})."
        )
    return (
        f"That does not clearly beat {levels}: the gain is {line['gain']:.2f} with {p_value}, and "
        f"no site has a gain of {LEAST_GAIN} with p under {SIGNIFICANCE}."
    )


def _limit(facts: Facts) -> str:
    line, process = facts.line, facts.study.process
    level = number(line["next_token_r2"])
    if line["next_token_r2"] >= NOTHING_LEFT:
        culprit = "process" if facts.target == "beliefs" else "target"
        return (
            f"The next-token probabilities alone fix {facts.thing} here, so this {culprit} cannot "
            "show whether the model holds more than its next prediction."
        )
    if facts.supported is None or pd.isna(line["beyond_next_token"]):
        return f"The true next-token probabilities score {level}."
    if not facts.supported:
        return "That does not show that it is absent: it may be held in a form that is not linear."
    if process.predicts == "state":
        return (
            "A group's next token is uniform and its state is the training label, so this shows "
            "progress on the task, not that the model holds at greater lengths."
        )
    if line["beyond_next_token"]:
        return (
            f"It also beats the true next-token probabilities ({level}), so the model holds more "
            "than its next prediction, though a probe cannot show that it uses this."
        )
    return (
        f"It does not clearly beat the true next-token probabilities ({level}), so the model may "
        "hold no more than its next prediction."
    )


def impostors(facts: Facts) -> list[str]:
    """Simpler things that would also earn this site its verdict."""
    if not facts.supported:
        return []
    line, study, found = facts.line, facts.study, []

    def is_matched_by(control_r2: float) -> bool:  # by the same margin that a verdict needs
        return bool(1 - line["r2"] > (1 - LEAST_GAIN) * (1 - control_r2))

    beyond = None if pd.isna(line["beyond_next_token"]) else bool(line["beyond_next_token"])
    if beyond is False:
        found.append(
            f"Next-token probabilities score {number(line['next_token_r2'])} by themselves, "
            "and no site clearly beats them. The model may hold only its prediction."
        )
    elif beyond and study.process.predicts == "next_token":
        errors = study.next_token_and_history[facts.target][CONTROL].by_group
        together = (
            1 - errors.sum() / study.question(facts.target).spreads[facts.target].by_group.sum()
        )
        if is_matched_by(together):
            found.append(
                f"Next-token probabilities and the raw tokens together score {number(together)}. "
                "What the model holds beyond its prediction may be no more than recent tokens."
            )
    if is_matched_by(line["ngram_r2"]):
        order = facts.evidence.best_ngram(facts.site, facts.target)[0]
        found.append(
            f"An n-gram table of the last {order} tokens, which would fit in {facts.site}, scores "
            f"{number(line['ngram_r2'])}. A look-up table could explain this result."
        )
    return found


def caveats(facts: Facts) -> list[str]:
    """Ways in which this study falls short of the usual one."""
    study, found = facts.study, []
    if study.process.estimated:
        moved = "Its verdict may differ for another fit of the HMM."
        if (restarts := facts.restarts) is not None:
            moved = (
                f"Across {len(restarts)} restarts of that fit, R² at {facts.site} runs from "
                f"{number(restarts['r2'].min())} to {number(restarts['r2'].max())}, and "
                f"{int(restarts['supported'].sum())} are supported."
            )
        found.append(f"The targets are estimated: they come from an HMM learned from data. {moved}")
    if [len(draws) for draws in facts.evidence.untrained.values()] == [1]:
        found.append(
            "There is one untrained network, so the test ignores how much such networks vary, "
            "and p is too small. Pass four."
        )
    depth = history_depth(study.process.n_symbols, study.rows.length)
    if 0 < depth < min(HISTORY_TOKENS, study.rows.length):
        found.append(f"With this many symbols the history control sees only the last {depth}.")
    if study.rows.split == "blocks":
        found.append(
            "There were few sequences, so blocks of each were held out, with gaps between them. "
            "Memory longer than a gap makes the interval too narrow."
        )
    return found
