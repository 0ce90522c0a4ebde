"""A site's verdict and tests in plain words."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from probekit.evidence.context import (
    HISTORY_TOKENS,
    MAX_CONTROL_WIDTH,
    history_depth,
    window_words,
)
from probekit.evidence.controls import (
    CONTROLS,
    CURRENT_TOKEN,
    HISTORY,
    NEXT_TOKEN,
    NGRAM,
    POSITION,
    SHUFFLED,
    UNTRAINED,
)
from probekit.evidence.evaluation import Evaluation
from probekit.evidence.matching import SAMPLE_ROWS, TOGETHER
from probekit.evidence.sources import GIVEN
from probekit.evidence.statistics import Gain, has_one_draw
from probekit.evidence.targets import Target
from probekit.evidence.verdict import (
    SOLID_GAIN,
    WHOLE_GAIN,
    WHOLE_R2,
    Outcome,
    RivalTest,
    SiteTests,
    Verdict,
    is_models_own,
)
from probekit.processes.process import Process
from probekit.reporting.checks import Check
from probekit.reporting.tables import format_cell as number

_NO_TOKENS = "the tokens were not given"
_NO_PROCESS = "there is no process to compare with"
_NO_MATCHES = "too few rows have a match"
_WITHHELD = {
    "in_sample": "Scores on the rows that were fitted are for comparing with published figures.",
    "leak": "No model that sees only earlier tokens can reach that: see the warnings.",
    "below_chance": "Untrained networks are far below chance: see the warnings.",
    "doubts": "The input is in doubt: see the warnings.",
    "untrained": "There is no untrained network to compare with.",
}


@dataclass(frozen=True, eq=False)
class SiteSummary:
    """The words for one target at its headline `site`. `table` has every site's line."""

    evaluation: Evaluation
    target: Target
    table: pd.DataFrame
    site: str
    tests: SiteTests

    def finding(self) -> str:
        """Return what was read, beside the best rival, and then what decided the verdict."""
        return f"{self._reading()}{self._best_rival()}. {self._reason()}"

    def checks(self) -> tuple[Check, ...]:
        if self.evaluation.dataset.protocol != "held_out":
            return ()
        return (
            self._untrained(), self._predictions(), self._position(), self._recent_tokens(),
            self._history(), self._next_token(), self._whole(),
        )  # fmt: skip

    def remarks(self) -> list[str]:
        verdict, verdicts = self.tests.verdict.value, self.table["verdict"]
        process, found = self.evaluation.dataset.process, []
        if verdict is None:
            return []
        if process is not None and process.extracted and self.target.name == "beliefs":
            found.append(
                "The target was made from a network's predictions, which favours that network. "
                f"It is in this basis: {basis_of(process)}."
            )
        if self.tests.supported and process is not None and process.predicts == "state":
            found.append(
                "A group's state is the training label, so this shows progress on the task, not "
                "that the model holds at greater lengths."
            )
        if len(verdicts) > 1:
            best = "the strongest verdict, and then " if self.tests.supported else ""
            found.append(
                f"Sites with this verdict: {(verdicts == verdict).sum()} of {len(verdicts)}. The "
                f"one shown has {best}the least loss, with concat counted last."
            )
        return found

    @property
    def _line(self) -> Any:
        return self.table.loc[self.site]

    @property
    def _measure(self) -> str:
        return "accuracy" if self.target.is_classes else "r2"

    @property
    def _noun(self) -> str:
        return "belief" if self.target.name == "beliefs" else "target"

    def _thing(self) -> str:
        process, name = self.evaluation.dataset.process, self.target.name
        if name != "beliefs" or process is None:
            return "the labels" if name == "labels" else f"the target {name!r}"
        if process.extracted:
            whose = "the model's own" if is_models_own(self.evaluation) else "an extracted"
            return f"the state of {whose} process"
        return f"the {'estimated ' if process.estimated else ''}belief of {process.name}"

    def _reading(self) -> str:
        line, start = self._line, f"a linear probe reads {self._thing()} from {self.site} with"
        if self.evaluation.dataset.protocol != "held_out":
            return f"{start} in-sample R² {number(line['r2'])} and MSE {line['mse']:.3g}"
        if self.target.is_classes:
            levels = f"the majority class gives {number(line['majority_accuracy'])}"
            if self.target.ideal is not None:
                levels += f", the ideal observer {number(line['ideal_accuracy'])}"
            return f"{start} held-out accuracy {number(line['accuracy'])} ({levels})"
        interval = f"95% interval {number(line['r2_low'])} to {number(line['r2_high'])}"
        return f"{start} held-out R² {number(line['r2'])} ({interval})"

    def _best_rival(self) -> str:
        """Name the control with the best score, but not one that the tests had to leave out."""
        left_out = {
            t.name for t in self.tests.rivals if t.fixes_target and t.outcome is Outcome.UNTESTED
        }
        scores = {
            control: self._line[f"{control.name}_{self._measure}"]
            for control in CONTROLS
            if control is not SHUFFLED and control.name not in left_out
        }
        scores = {control: score for control, score in scores.items() if pd.notna(score)}
        if not scores:
            return ""
        best = max(scores, key=lambda control: round(scores[control], 4))
        words = best.words
        if best is CURRENT_TOKEN:
            words = window_words(1, self.evaluation.dataset.rows)
        if best is NGRAM:
            (table,) = self.evaluation.draws(NGRAM, self.target.name, self.site)
            words = f"a table of {window_words(table.order, self.evaluation.dataset.rows)}"
        return f"; the best rival, {words}, gets {number(scores[best])}"

    def _reason(self) -> str:
        tests, value, reason = self.tests, self.tests.verdict.value, self.tests.verdict.reason
        if isinstance(reason, RivalTest):
            return self._against_rival(reason)
        if value is None:
            return _WITHHELD[reason]
        if reason == "untrained":
            if tests.untrained is None:
                return "Untrained networks read it perfectly, so no model could beat them."
            if value == "not_learned":
                return (
                    f"It is not shown to beat untrained networks: {tests.untrained.with_interval}."
                )
            return f"It may beat untrained networks, but {self._too_few(tests.untrained)}."
        if reason == "predictions":
            return (
                "It beats untrained networks, but the model's predictions are not this process's."
            )
        passes = "It passes every test that can be run"
        if reason == "share":
            noise = "" if self.target.follows_belief else " The rest may be noise in the labels."
            return f"{passes}, but it reads {self._share()}.{noise}"
        if reason == "beyond_history" and (gain := tests.beyond_history):
            if value == "inconclusive":
                return f"{passes}, and may hold all of the target, but {self._too_few(gain)}."
            return f"{passes}, but it reads {_beyond_history(gain)}."
        if reason == "direction":
            return f"{passes}, but it reads {self._direction()}."
        return f"{passes}, but it reads {self._slight()}." if reason == "slight" else f"{passes}."

    def _direction(self) -> str:
        assert self.tests.missing_direction is not None
        own, untrained = map(_percent, self.tests.missing_direction)
        return (
            f"{own} of the variance along one direction, where untrained networks read {untrained} "
            f"(held needs {WHOLE_GAIN:.0%} of what they leave)"
        )

    def _slight(self) -> str:
        test = self.tests.slight
        assert test is not None and test.gain is not None
        return (
            f"only {_percent(test.gain.value)} of what is left by untrained networks and "
            f"{self._rival_words(test)} (held needs {SOLID_GAIN:.0%})"
        )

    def _against_rival(self, test: RivalTest) -> str:
        rival, start = self._rival_words(test), "Training made it more readable, but"
        if test.outcome is Outcome.ADDS:
            chance = f"among {len(self.table)} sites its gain beyond {rival} could be chance"
            return f"It passes every test, but {chance}, and {self._too_few(test.gain)}."
        if test.outcome is Outcome.UNDECIDED:
            if test.fixes_target:
                return f"{start} {self._fixed(test)}. The other rows could not be tested."
            return f"It may add to {rival}, but {self._too_few(test.gain)}."
        if test.gain is None:
            return f"{start} {self._fixed(test)}, so no model could show more on this target."
        if test.rival is None:
            return f"{start} it is not shown to beat {rival}: {test.gain.with_interval}."
        adds = "adds next to nothing"
        if test.outcome is Outcome.NO_GAIN:
            adds = "is not shown to add anything"
        gain = test.gain.with_interval
        return f"{start} beyond {rival} it {adds} that untrained networks lack: {gain}."

    def _rival_words(self, test: RivalTest) -> str:
        if isinstance(test.name, int):
            words = window_words(test.name, self.evaluation.dataset.rows)
            return (
                f"{words} and the position" if test.rival and test.rival.knows_position else words
            )
        if test.name == TOGETHER:
            return f"{HISTORY.words} with a table of the nearest few"
        return next(control.words for control in CONTROLS if control.name == test.name)

    def _fixed(self, test: RivalTest) -> str:
        assert test.rival is not None
        fixed = f"the {self._noun} is fixed by {self._rival_words(test)}"
        if test.rival.coverage < 0.5:
            return f"{fixed} at the {len(test.rival.rows):,} rows that have a match"
        return fixed

    def _share(self) -> str:
        value, low, _ = self.tests.share
        whole = f"the {self._noun}'s variance"
        if self.target.is_classes:
            whole = "the information in the classes"
        if self.target.ideal is not None:
            whole = "what the ideal observer knows"
        words = (
            f"{_percent(value)} of {whole} (at least {_percent(low)}; held needs {WHOLE_R2:.0%})"
        )
        return words

    def _too_few(self, gain: Gain | None) -> str:
        rows = self.evaluation.dataset.rows
        if self.tests.has_one_draw or (gain and gain.is_limited_by_draws):
            cures = (
                "pass more of them as untrained=" if name == GIVEN else "raise untrained_draws"
                for name in self.evaluation.untrained
            )
            return f"the untrained draws are too few to tell: {' and '.join(dict.fromkeys(cures))}"
        scored = self.evaluation.dataset.set_of(self.target.name).scored
        count = f"{scored.sum():,} rows in {len(np.unique(rows.group[scored])):,} groups"
        if scored.sum() > SAMPLE_ROWS and self.tests.supported:
            return f"the tests, which draw {SAMPLE_ROWS:,} of the {count}, cannot tell"
        cure = {"enumerated": "raise length", "sampled": "raise max_rows"}
        return f"{count} are too few to tell: {cure.get(rows.source, 'use more rows and groups')}"

    def _untrained(self) -> Check:
        name, claim, gain = "untrained", "Beats untrained networks", self.tests.untrained
        draws = self.evaluation.draws(UNTRAINED, self.target.name, self.site)
        if not draws:
            cure = "pass a few untrained networks, or their activations, as untrained=[...]"
            return Check(name, claim, None, f"there are none that can be used; {cure}")
        measure = "accuracy" if self.target.is_classes else "R²"
        level = f"{measure} {number(self._line[f'untrained_{self._measure}'])}"
        if self.tests.has_one_draw:
            passed = False if self.tests.verdict.value == "not_learned" else None
            return Check(name, claim, passed, f"{level} from one draw, whose spread is unknown")
        scores = [getattr(draw, self._measure) for draw in draws]
        level += f" ({len(draws)} draws, {number(min(scores))} to {number(max(scores))})"
        if gain is None:
            return Check(name, claim, False, f"{level}, which leaves nothing to explain")
        unit = "in log-loss, " if self.target.is_classes else ""
        if self._line["untrained_r2"] < 0:
            unit += "over a constant guess, which beats them, "
        if self.tests.verdict == Verdict("inconclusive", "untrained"):
            return Check(name, claim, None, f"{level}; {unit}{gain}", is_undecided=True)
        return Check(name, claim, self.tests.supported, f"{level}; {unit}{gain}")

    def _predictions(self) -> Check:
        process, error = self.evaluation.dataset.process, self.evaluation.prediction_error
        if process is None:
            figures = _NO_PROCESS
        elif error is None:
            figures = "there are no logits, so the filter of a similar process could pass too"
        elif is_models_own(self.evaluation):
            figures = "the process came from predictions, so agreeing with it is no evidence"
        else:
            figures = error.in_words()
        return Check("predictions", "Predicts this process", self.tests.predicts, figures)

    def _position(self) -> Check:
        has_positions = pd.notna(self._line[f"{POSITION.name}_r2"])
        why_not = _NO_MATCHES if has_positions else "the rows do not differ in a known position"
        return self._given(
            POSITION.name, POSITION.words, self.tests.against(POSITION.name), why_not
        )

    def _recent_tokens(self) -> Check:
        test, rows = self.tests.deciding("recent_tokens"), self.evaluation.dataset.rows
        words = "recent tokens" if test is None else self._rival_words(test)
        why_not = _NO_MATCHES if rows.n_symbols else _NO_TOKENS
        if test is None and any(isinstance(rival.name, int) for rival in self.evaluation.rivals):
            why_not = "the current token leaves far less unexplained than the site does"
        check = self._given("recent_tokens", words, test, why_not)
        if not check.passed or test is None or not isinstance(test.name, int):
            return check
        longer = [r for r in self.evaluation.rivals if r.name == test.name + 1]
        ends = "too few rows share a longer window"
        if any(self.target.name in rival.remainders for rival in longer) and (
            test is self.tests.windows[-1]
        ):
            ends = "a longer window leaves too little to test"
        is_longest = test.name >= min(HISTORY_TOKENS, rows.length - 1)
        return check if is_longest else replace(check, figures=f"{check.figures}; {ends}")

    def _history(self) -> Check:
        has_history = pd.notna(self._line[f"{HISTORY.name}_r2"])
        why_not = (
            "too few rows to rule out every such function"
            if has_history
            else "the sequences were not given"
        )
        test = self.tests.deciding("linear_in_tokens")
        words = HISTORY.words if test is None else self._rival_words(test)
        return self._given(HISTORY.name, words, test, why_not)

    def _next_token(self) -> Check:
        process, why_not = self.evaluation.dataset.process, _NO_MATCHES
        if process is None:
            why_not = _NO_PROCESS
        elif 2 * process.n_symbols > MAX_CONTROL_WIDTH:
            why_not = f"there are over {MAX_CONTROL_WIDTH // 2:,} symbols"
        test = self.tests.against(NEXT_TOKEN.name)
        return self._given(NEXT_TOKEN.name, NEXT_TOKEN.words, test, why_not)

    def _given(self, name: str, rival: str, test: RivalTest | None, why_not: str) -> Check:
        claim = f"Adds to {rival}"
        if self.tests.untrained is None:
            has_draws = bool(self.evaluation.untrained)
            why = "untrained networks leave nothing" if has_draws else "it needs untrained networks"
            return Check(name, claim, None, why)
        if self.tests.has_one_draw:
            return Check(name, claim, None, "it needs more than one untrained network")
        if test is not None and test.fixes_target:
            passed = False if test.outcome.fails else None
            return Check(name, claim, passed, f"{self._fixed(test)}, so nothing can add to it")
        if test is None or test.gain is None or test.outcome is Outcome.UNTESTED:
            return Check(name, claim, None, why_not)
        claim = claim if test.rival else f"Beats {rival}"
        figures = str(replace(test.gain, p_value=test.gain.uncorrected_p_value))
        if test.outcome is Outcome.UNDECIDED:
            return Check(name, claim, None, figures, is_undecided=True)
        return Check(name, claim, test.outcome is Outcome.ADDS, figures)

    def _whole(self) -> Check:
        gain, passed = self.tests.beyond_history, self.tests.share[1] >= WHOLE_R2
        figures = self._share()
        if passed and gain is not None:
            passed, figures = gain.low >= WHOLE_GAIN, f"{figures}, and {_beyond_history(gain)}"
        if passed and self.tests.missing_direction:
            passed, figures = False, self._direction()
        if passed and self.tests.slight:
            passed, figures = False, self._slight()
        return Check("whole", f"Reads nearly all of the {self._noun}", bool(passed), figures)


def _percent(share: float) -> str:
    """Write a share rounded down, so that one under a threshold never seems to meet it."""
    return f"{np.floor(1000 * max(share, 0) + 1e-3) / 10:g}%"


def _beyond_history(gain: Gain) -> str:
    return (
        f"{_percent(gain.value)} of what the history and untrained networks leave (at least "
        f"{_percent(gain.low)}; held needs {WHOLE_GAIN:.0%})"
    )


def basis_of(process: Process) -> str:
    """Say what the coordinates of an extracted process are. R² depends on that choice."""
    if process.on_simplex:
        return f"the probabilities of the {process.n_states} hidden states of an HMM"
    return "a constant, then the canonical variates of the past, each of unit variance"


def caveats(evaluation: Evaluation, site: str, restarts: pd.DataFrame | None) -> list[str]:
    """Return the ways in which this probe falls short of the usual one."""
    process, rows, found = evaluation.dataset.process, evaluation.dataset.rows, []
    if process is not None and process.estimated and not process.extracted:
        moved = "Its verdict may differ for another fit of the HMM."
        if restarts is not None:
            moved = (
                f"Across {len(restarts)} restarts of that fit, R² at {site} runs from "
                f"{number(restarts['r2'].min())} to {number(restarts['r2'].max())}, and "
                f"{int(restarts['supported'].sum())} beat untrained networks."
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
    if rows.split == "blocks":
        found.append(
            "There were few sequences, so blocks of each were held out, with gaps between them. "
            "Memory longer than a gap makes the interval too narrow."
        )
    return found
