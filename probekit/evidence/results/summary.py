"""A site's verdict and tests in plain words."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import pandas as pd

from probekit.evidence.controls import (
    COMMON_TOKENS,
    HISTORY,
    HISTORY_TOKENS,
    MAX_CONTROL_WIDTH,
    UNTRAINED,
    WHOLE_TOKENS,
    has_rare_tokens,
    history_depth,
)
from probekit.evidence.evaluation import Evaluation
from probekit.evidence.sources import GIVEN
from probekit.evidence.statistics import LEAST_GAIN, SIGNIFICANCE, ControlTest, has_one_draw
from probekit.evidence.targets import Target
from probekit.evidence.verdict import SiteTests, is_models_own
from probekit.processes.process import Process
from probekit.reporting.checks import Check, opening, summary_of
from probekit.reporting.tables import format_cell as number

_NO_TOKENS = "the tokens were not given"
_NO_PROCESS = "there is no process to compare with"


@dataclass(frozen=True, eq=False)
class SiteSummary:
    """The words for one target at its headline `site`. `table` has every site's line."""

    evaluation: Evaluation
    target: Target
    table: pd.DataFrame
    site: str
    tests: SiteTests

    def text(self, is_doubted: bool, remarks: list[str]) -> str:
        value = self.tests.verdict.value
        start = opening(value, is_doubted and value not in (None, "not_learned"))
        finding = f"{start}: {self._reading()}, {self._reason()}."
        return summary_of(finding, self.checks(), [*remarks, *self._remarks()])

    def checks(self) -> tuple[Check, ...]:
        if not self.tests.is_held_out:
            return ()
        return (
            self._untrained(), self._history(), self._predictions(), self._recent_tokens(),
            self._next_token(),
        )  # fmt: skip

    @property
    def _line(self) -> Any:
        return self.table.loc[self.site]

    @property
    def _thing(self) -> str:
        process, name = self.evaluation.dataset.process, self.target.name
        if name != "beliefs" or process is None:
            return "the labels" if name == "labels" else f"the target {name!r}"
        if process.extracted:
            whose = "the model's own" if is_models_own(self.evaluation) else "an extracted"
            return f"the state of {whose} process"
        return f"the {'estimated ' * process.estimated}belief of {process.name}"

    def _reading(self) -> str:
        line, start = self._line, f"a linear probe reads {self._thing} from {self.site} with"
        if not self.tests.is_held_out:
            return f"{start} in-sample R² {number(line['r2'])} and MSE {line['mse']:.3g}"
        if self.target.is_classes:
            levels = f"the majority class gives {number(line['majority_accuracy'])}"
            if self.target.ideal is not None:
                levels += f", the ideal observer {number(line['ideal_accuracy'])}"
            return f"{start} held-out accuracy {number(line['accuracy'])} ({levels})"
        interval = f"95% interval {number(line['r2_low'])} to {number(line['r2_high'])}"
        return f"{start} held-out R² {number(line['r2'])} ({interval})"

    def _reason(self) -> str:
        tests, verdict = self.tests, self.tests.verdict
        if verdict.value == "inconclusive":
            return f"but {self._too_few()}"
        if verdict.value == "recent_tokens" and tests.recent is not None:
            return f"but it adds nothing to an observer of {_last(tests.recent[0])}"
        if verdict.value == "not_learned" and verdict.reason == "history":
            return f"but {self._history_name()} reads it about as well"
        if verdict.reason == "in_sample":
            return (
                f"against {number(self._line['untrained_r2'])} for an untrained network and "
                f"{number(self._line['history_r2'])} for the history, on the rows that were "
                "fitted: such scores are for comparing with published figures"
            )
        return {
            (None, "untrained"): "but there is no untrained network to compare with",
            (None, "leak"): "which no model that sees only earlier tokens can reach",
            ("not_learned", "nothing"): "so nothing here reads it linearly",
            ("not_learned", "untrained"): "but an untrained network reads it about as well",
            (
                "does_not_predict",
                "predictions",
            ): "but the model's predictions are not this process's",
            ("next_token_only", "next_token"): "but it adds nothing to the next prediction",
            ("held", "every_test"): "and it passes every test that can be run",
        }[verdict.value, verdict.reason]

    def _too_few(self) -> str:
        tests, rows = self.tests, self.evaluation.dataset.rows
        test = {
            "untrained": tests.learned,
            "recent_tokens": tests.recent and tests.recent[1],
            "next_token": tests.next_token,
        }[tests.verdict.reason]
        if tests.has_one_draw or (test and test.is_limited_by_draws):
            cure = " and ".join(
                dict.fromkeys(
                    "pass more of them as untrained=" if name == GIVEN else "raise untrained_draws"
                    for name in self.evaluation.untrained
                )
            )
            return f"the untrained draws are too few to tell its gain from chance: {cure}"
        cures = {"enumerated": "raise length", "sampled": "raise max_rows"}
        return (
            f"{len(rows):,} rows in {rows.n_groups:,} groups are too few to tell its gain from "
            f"chance: {cures.get(rows.source, 'use more rows and groups')}"
        )

    def _level(self, name: str) -> str:
        if self.target.is_classes:
            return f"accuracy {number(self._line[f'{name}_accuracy'])}"
        return f"R² {number(self._line[f'{name}_r2'])}"

    def _outcome(self, test: ControlTest) -> str:
        if not test.is_decidable:
            return "that leaves nothing to explain"
        p_value = "p < 0.001" if test.p_value < 0.001 else f"p = {test.p_value:.2g}"
        return f"gain {test.gain:.2f}{' in log-loss' * self.target.is_classes}, {p_value}"

    def _untrained(self) -> Check:
        name, claim, test = "untrained", "Beats untrained networks", self.tests.untrained
        if test is None:
            cure = "pass a few untrained networks, or their activations, as untrained=[...]"
            return Check(name, claim, None, f"there are none that can be used; {cure}")
        draws = self.evaluation.draws(UNTRAINED, self.target.name, self.site)
        if self.tests.has_one_draw:
            figures = f"{self._level(name)} from one draw, which cannot show how much they vary"
            return Check(name, claim, None if test.has_gain else False, figures)
        scores = [draw.accuracy if self.target.is_classes else draw.r2 for draw in draws]
        spread = f"{len(draws)} draws, {number(min(scores))} to {number(max(scores))}"
        return Check(
            name, claim, test.is_passed, f"{self._level(name)} ({spread}); {self._outcome(test)}"
        )

    def _history_name(self) -> str:
        control = self.tests.history_control or HISTORY
        depth = f" ({_last(history_depth(self.evaluation.dataset.rows))})"
        return f"the {control.label}{depth if control is HISTORY else ''}"

    def _history(self) -> Check:
        test, control = self.tests.history, self.tests.history_control
        if test is None or control is None:
            return Check("history", "Beats the history", None, _NO_TOKENS)
        figures = f"{self._level(control.name)}; {self._outcome(test)}"
        return Check("history", f"Beats {self._history_name()}", test.is_passed, figures)

    def _predictions(self) -> Check:
        process, error = self.evaluation.dataset.process, self.evaluation.source.prediction_error()
        if process is None:
            figures = _NO_PROCESS
        elif error is None:
            figures = "there are no logits, so the filter of a similar process could pass too"
        elif is_models_own(self.evaluation):
            figures = "the process came from predictions, so agreeing with it is no evidence"
        else:
            figures = (
                f"KL {error.median:.2g} nats at the median position, where up to "
                f"{error.tolerated:.2g} passes"
            )
        return Check("predictions", "Predicts this process", self.tests.predicts, figures)

    def _recent_tokens(self) -> Check:
        tests = self.tests
        window, test = tests.recent or (tests.window, None)
        claim = f"Adds to an observer of {_last(window)}"
        if not self.evaluation.dataset.rows.n_symbols:
            return Check("recent_tokens", "Adds to an observer of recent tokens", None, _NO_TOKENS)
        memory = f"; it reaches past {_last(tests.memory)}" if tests.memory else ""
        why_not = f"that observer leaves nothing to explain{memory}" if tests.windows else None
        return self._conditional("recent_tokens", claim, test, why_not, memory)

    def _next_token(self) -> Check:
        process, test = self.evaluation.dataset.process, self.tests.next_token
        why_not = None
        if process is None:
            why_not = _NO_PROCESS
        elif 2 * process.n_symbols > MAX_CONTROL_WIDTH:
            why_not = f"there are over {MAX_CONTROL_WIDTH // 2:,} symbols"
        elif test is not None:
            thing, culprit = (
                ("belief", "process") if self.target.name == "beliefs" else ("target",) * 2
            )
            why_not = f"that prediction fixes the {thing}, so this {culprit} cannot show more"
        return self._conditional("next_token", "Adds to the next prediction", test, why_not)

    def _conditional(
        self, name: str, claim: str, test: ControlTest | None, why_not: str | None, more: str = ""
    ) -> Check:
        if test is None or not test.is_decidable:
            return Check(name, claim, None, why_not or "it needs untrained networks")
        if self.tests.has_one_draw:
            return Check(name, claim, None, "it needs more than one untrained network")
        return Check(name, claim, test.is_passed, self._outcome(test) + more)

    def _remarks(self) -> list[str]:
        if self.tests.verdict.value is None:
            return []
        process, verdicts = self.evaluation.dataset.process, self.table["verdict"]
        rule = f"A pass needs a gain of {LEAST_GAIN} with p under {SIGNIFICANCE}."
        if len(verdicts) > 1:
            alike = int((verdicts == self.tests.verdict.value).sum())
            best = "the strongest verdict, and then " * bool(self.tests.supported)
            rule += f" {alike} of {len(verdicts)} sites get this verdict; the one shown has {best}"
            rule += "the best score, with concat counted last."
        if self.tests.supported and process is not None and process.predicts == "state":
            rule += (
                " A group's state is the training label, so this shows progress on the task, not "
                "that the model holds at greater lengths."
            )
        if process is not None and process.extracted and self.target.name == "beliefs":
            own = "The target was made from a network's predictions, which favours that network."
            return [f"{own} It is in this basis: {basis_of(process)}.", rule]
        return [rule]


def basis_of(process: Process) -> str:
    """What the coordinates of an extracted process are. R² depends on that choice."""
    if process.on_simplex:
        return f"the probabilities of the {process.n_states} hidden states of an HMM"
    return "a constant, then the canonical variates of the past, each of unit variance"


def _last(count: int) -> str:
    return "the last token" if count == 1 else f"the last {count} tokens"


def caveats(evaluation: Evaluation, site: str, restarts: pd.DataFrame | None) -> list[str]:
    """Ways in which this probe falls short of the usual one."""
    process, rows, found = evaluation.dataset.process, evaluation.dataset.rows, []
    if process is not None and process.estimated and not process.extracted:
        moved = "Its verdict may differ for another fit of the HMM."
        if restarts is not None:
            moved = (
                f"Across {len(restarts)} restarts of that fit, R² at {site} runs from "
                f"{number(restarts['r2'].min())} to {number(restarts['r2'].max())}, and "
                f"{int(restarts['supported'].sum())} are supported."
            )
        found.append(f"The targets are estimated: they come from an HMM learned from data. {moved}")
    if has_one_draw(evaluation.untrained.values()):
        found.append(
            "There is one untrained network, so p rests on an assumption of how much such "
            "networks vary, and the verdict is at best inconclusive. Pass four."
        )
    depth = history_depth(rows)
    if depth < min(HISTORY_TOKENS, rows.length):
        found.append(f"With this many symbols the history control sees only the last {depth}.")
    if has_rare_tokens(rows):
        found.append(
            f"Before the last {WHOLE_TOKENS} tokens, the history control sees only the "
            f"{COMMON_TOKENS} commonest of the {rows.n_symbols:,} that occur."
        )
    if rows.split == "blocks":
        found.append(
            "There were few sequences, so blocks of each were held out, with gaps between them. "
            "Memory longer than a gap makes the interval too narrow."
        )
    return found
