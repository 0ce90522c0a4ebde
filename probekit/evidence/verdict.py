"""The rule that turns a site's tests into one verdict."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from probekit.evidence.controls import CONTROLS, NEXT_TOKEN, Control, ngram_order
from probekit.evidence.evaluation import Evaluation
from probekit.evidence.readouts.score import Rival
from probekit.evidence.rivals import NEXT_PREDICTION
from probekit.evidence.statistics import (
    NOTHING_LEFT,
    NOTHING_LEFT_OF_CLASSES,
    ControlTest,
    LossTests,
    hardest,
    has_one_draw,
)
from probekit.evidence.targets import Target

# From the weakest finding to the strongest.
VERDICTS = (
    "not_learned", "does_not_predict", "recent_tokens", "next_token_only", "inconclusive", "held",
)  # fmt: skip
_LEAK_STANDARD_ERRORS = 4  # of accuracy above the ideal observer's


@dataclass(frozen=True)
class Verdict:
    """`value` is one of `VERDICTS`, or None. `reason` names the test that decided it."""

    value: str | None
    reason: str


@dataclass(frozen=True, eq=False, kw_only=True)
class SiteTests:
    """Every test of one target at one site. None is a test that could not be run.

    Attributes:
        untrained: Against the untrained networks.
        history: Against `history_control`, the best of the controls that a site must beat.
        nothing: Against a readout that sees nothing, which matters where there is no history.
        predicts: Whether the model's predictions are the process's.
        window: How many tokens the observer of the verdict sees.
        windows: What the site adds to an observer of each number of tokens.
        next_token: What it adds to the next prediction.
        has_one_draw: Whether there is a single untrained network, whose spread is then assumed.
        leaks: Whether it beats the ideal observer, which no causal model can.
    """

    is_held_out: bool = True
    untrained: ControlTest | None = None
    history: ControlTest | None = None
    history_control: Control | None = None
    nothing: ControlTest | None = None
    predicts: bool | None = None
    window: int = 0
    windows: Mapping[int, ControlTest] = field(default_factory=dict)
    next_token: ControlTest | None = None
    has_one_draw: bool = False
    leaks: bool = False

    @cached_property
    def learned(self) -> ControlTest | None:
        """Against the untrained networks and the history together."""
        other = self.history or self.nothing
        if self.untrained is None or other is None or not self.is_held_out or self.leaks:
            return None
        return hardest([self.untrained, other])

    @property
    def supported(self) -> bool | None:
        if self.learned is None or not self.learned.is_decidable:
            return None
        return self.learned.is_passed

    @cached_property
    def recent(self) -> tuple[int, ControlTest] | None:
        """The window that decides, with its test.

        Where the verdict's own window leaves nothing to explain, a shorter one can still show that
        the site adds nothing. It cannot show the opposite.
        """
        decidable = [
            k for k, test in self.windows.items() if k <= self.window and test.is_decidable
        ]
        if not decidable:
            return None
        longest = max(decidable)
        decides = longest == self.window or not self.windows[longest].has_gain
        return (longest, self.windows[longest]) if decides else None

    @property
    def memory(self) -> int | None:
        """The longest window such that the site adds to it and to every shorter one tested."""
        decidable = [k for k in sorted(self.windows) if self.windows[k].is_decidable]
        if not decidable or self.has_one_draw:
            return None
        passed = np.cumprod([self.windows[k].is_passed for k in decidable]).sum()
        return decidable[passed - 1] if passed else 0

    @property
    def beyond_next_token(self) -> bool | None:
        test = self.next_token
        if (
            self.supported is None
            or self.predicts is False
            or test is None
            or not test.is_decidable
        ):
            return None
        return self.supported and test.is_passed

    @cached_property
    def verdict(self) -> Verdict:
        if self.learned is None:
            reason = "leak" if self.leaks else "untrained" if self.is_held_out else "in_sample"
            return Verdict(None, reason)
        if not self.learned.has_gain:
            return Verdict("not_learned", self._best_reader())
        if not self.supported or self.has_one_draw:
            return Verdict("inconclusive", "untrained")
        if self.predicts is False:
            return Verdict("does_not_predict", "predictions")
        added = {"recent_tokens": self.recent and self.recent[1], "next_token": self.next_token}
        tested = {name: test for name, test in added.items() if test and test.is_decidable}
        for name, test in tested.items():
            if not test.has_gain:
                return Verdict("next_token_only" if name == "next_token" else name, name)
        unsure = [name for name, test in tested.items() if not test.is_passed]
        return Verdict("inconclusive", unsure[0]) if unsure else Verdict("held", "every_test")

    @property
    def strength(self) -> int:
        """For ranking: 0 unless supported, and then higher the more tests it passes."""
        return VERDICTS.index(str(self.verdict.value)) if self.supported else 0

    def _best_reader(self) -> str:
        assert self.untrained is not None and self.nothing is not None
        if not self.nothing.has_gain and not (self.history and self.history.control_r2 >= 0.1):
            return "nothing"
        beaten = self.history is None or self.untrained.control_r2 > self.history.control_r2
        return "untrained" if beaten else "history"


def loss_tests(evaluation: Evaluation, target: Target) -> LossTests:
    baseline = evaluation.dataset.set_of(target.name).baselines[target.name].by_group
    nothing_left = NOTHING_LEFT_OF_CLASSES if target.is_classes else NOTHING_LEFT
    n_sites = len(evaluation.model[target.name])
    return LossTests(baseline, evaluation.scorer.bootstrap, n_sites, nothing_left)


def run_tests(evaluation: Evaluation, target: Target, site: str) -> SiteTests:
    dataset, tests = evaluation.dataset, loss_tests(evaluation, target)
    score = evaluation.model[target.name][site]
    families = list(evaluation.families(target.name, site).values())

    def given(rival: Rival) -> ControlTest | None:
        losses = [
            [draw.given[rival] for draw in draws] for draws in families if rival in score.given
        ]
        return tests.against_all(score.given[rival], losses) if losses else None

    windows = {k: test for k in score.given if isinstance(k, int) and (test := given(k))}
    if score.token_means is not None:
        means = tests.against(score.by_group, [score.token_means.by_group])
        windows = {
            k: _weaker(test, means) if k == 1 or test.is_decidable else test
            for k, test in windows.items()
        }
    simple = {
        control: tests.against(score.by_group, [draws[0].by_group])
        for control in CONTROLS
        if control.must_beat and (draws := evaluation.draws(control, target.name, site))
    }
    best = max(simple, key=lambda control: simple[control].control_r2, default=None)
    prediction = evaluation.draws(NEXT_TOKEN, target.name, site)
    is_fixed = bool(prediction) and prediction[0].r2 >= tests.nothing_left
    error = evaluation.source.prediction_error()
    return SiteTests(
        is_held_out=dataset.protocol == "held_out",
        untrained=tests.against_all(score.by_group, [[d.by_group for d in f] for f in families]),
        history=None if best is None else simple[best],
        history_control=best,
        nothing=tests.against(score.by_group, [tests.baseline]),
        predicts=None if error is None or is_models_own(evaluation) else error.is_small,
        window=ngram_order(dataset.rows, evaluation.source.features.sites[site]),
        windows=windows,
        next_token=ControlTest(prediction[0].r2, np.nan, np.nan)
        if is_fixed
        else given(NEXT_PREDICTION),
        has_one_draw=has_one_draw(families),
        leaks=_beats_the_ideal_observer(evaluation, target, site),
    )


def is_models_own(evaluation: Evaluation) -> bool:
    """Whether the process was extracted, and the model agrees with it. It may be another's."""
    process, error = evaluation.dataset.process, evaluation.source.prediction_error()
    return process is not None and process.extracted and error is not None and error.is_small


def _weaker(window: ControlTest, token_means: ControlTest) -> ControlTest:
    """A site adds to an observer of recent tokens only if it also beats its own token means."""
    # Where the token leaves nothing to explain, it fixes the label and the site adds nothing.
    both = [
        test if test.is_decidable else ControlTest(test.control_r2, 0.0, 1.0)
        for test in (window, token_means)
    ]
    least_sure = max(both, key=lambda test: test.p_value)
    return replace(least_sure, gain=min(test.gain for test in both))


def ideal_correct_by_group(evaluation: Evaluation, target: Target) -> np.ndarray:
    assert target.ideal is not None
    is_right = target.ideal.argmax(axis=1) == target.values
    return evaluation.dataset.set_of(target.name).sum_by_group(slice(None), is_right)


def _beats_the_ideal_observer(evaluation: Evaluation, target: Target, site: str) -> bool:
    correct = evaluation.model[target.name][site].correct_by_group
    if target.ideal is None or correct is None:
        return False
    lead = correct - ideal_correct_by_group(evaluation, target)
    noise = evaluation.scorer.bootstrap.totals(lead).std()
    return bool(lead.sum() > _LEAK_STANDARD_ERRORS * noise + 1e-9)
