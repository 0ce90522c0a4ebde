"""The rule that turns a site's tests into one verdict.

It keeps three questions apart. Is anything there that untrained networks lack? Does a simpler thing
explain it? How much of the target is there?
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from itertools import takewhile

import numpy as np

from probekit.arrays import Floats
from probekit.data.rows import Rows
from probekit.evidence.controls import EMBEDDING, HISTORY, NEXT_TOKEN, POSITION, UNTRAINED
from probekit.evidence.evaluation import Evaluation, mean_r2
from probekit.evidence.matching import SAMPLE_ROWS, SHORT_WINDOW, TOGETHER, Rival, RivalName
from probekit.evidence.readouts.score import Score
from probekit.evidence.statistics import (
    NOTHING_LEFT,
    NOTHING_LEFT_OF_CLASSES,
    SIGNIFICANCE,
    Gain,
    gain_over,
    gain_over_draws,
    has_one_draw,
    mean_interval,
    r2_interval,
)
from probekit.evidence.targets import Target

# From the weakest finding to the strongest.
VERDICTS = (
    "not_learned", "does_not_predict", "position_only", "recent_tokens", "linear_in_tokens",
    "next_token_only", "inconclusive", "partial", "held",
)  # fmt: skip
_NAMED_AFTER = {
    POSITION.name: "position_only",
    HISTORY.name: "linear_in_tokens",
    TOGETHER: "linear_in_tokens",
    NEXT_TOKEN.name: "next_token_only",
}

LEARNED_P = 0.01  # against untrained networks; against a rival, `SIGNIFICANCE` is enough
WHOLE_R2, WHOLE_GAIN = 0.9, 0.5  # lower bounds for `held`: of R², and of the gain given the history
SOLID_GAIN = 0.1  # `held` needs this given every rival, since a slight gain can pass by chance
_LEAST_SHARE = 0.01  # of a variance; a direction, or an error along one, is ignored under this
_LARGE_GAIN = 0.5  # is never called `not_learned`, however unsure
# As shares of the gain over nothing, a gain given a rival must be above the first to count. It is
# negligible if surely under the second, or under the third and as likely as not to be chance.
_COUNTS, _NEGLIGIBLE, _SMALL, _CHANCE_P = 0.02, 0.1, 0.25, 0.2
_FULL_POWER = 0.25  # a test that keeps a smaller share of the rows may miss what the site holds
_LEAK_MARGINS = 2  # widths of half a 95% interval, of accuracy above the ideal observer's


class Outcome(Enum):
    """How a site fared against one rival."""

    ADDS = auto()
    FIXED = auto()  # the rival fixes the target, so nothing can add to it
    NEGLIGIBLE = auto()  # the site surely adds next to nothing
    NO_GAIN = auto()  # it shows no gain, though a small one cannot be ruled out
    UNDECIDED = auto()
    UNTESTED = auto()

    @property
    def fails(self) -> bool:
        return self in (Outcome.FIXED, Outcome.NEGLIGIBLE, Outcome.NO_GAIN)


@dataclass(frozen=True)
class RivalTest:
    """A site against one rival. `rival` is None where too few rows had a match to make it."""

    name: RivalName
    outcome: Outcome
    gain: Gain | None = None
    rival: Rival | None = None
    fixes_target: bool = False
    stands_in_for: RivalName | None = None
    is_slight: bool = False  # whether it adds too little for `held`
    is_clear: bool = False  # whether the site leaves far less than the rival's ideal observer

    @property
    def verdict(self) -> str:
        """The verdict that a failure of this test gives."""
        return _NAMED_AFTER.get(str(self.stands_in_for or self.name), "recent_tokens")


@dataclass(frozen=True)
class Verdict:
    """`value` is one of `VERDICTS`, or None. `reason` is what decided it."""

    value: str | None
    reason: str | RivalTest


@dataclass(frozen=True, eq=False, kw_only=True)
class SiteTests:
    """Every test of one target at one site.

    Attributes:
        withheld: Why there can be no verdict: "in_sample", "leak", "below_chance", "doubts" or
            "untrained".
        untrained: The gain over untrained networks. None if there are none, or they leave nothing.
        predicts: Whether the model's predictions are the process's. None if that is not tested.
        rivals: In the order in which they are judged.
        share: How much of the target is read, with its 95% interval: R², or for hidden states its
            share of the ideal observer's.
        beyond_history: The gain that says how much is read of what the history leaves.
        missing_direction: The R² of the site and of untrained networks, along a direction of the
            target where the site does little better than they do. None if there is none.
        has_one_draw: Whether there is a single untrained network, whose spread is then assumed.
    """

    withheld: str | None
    untrained: Gain | None
    predicts: bool | None
    rivals: tuple[RivalTest, ...]
    share: tuple[float, float, float]
    beyond_history: Gain | None
    missing_direction: tuple[float, float] | None
    has_one_draw: bool

    @cached_property
    def verdict(self) -> Verdict:
        if self.withheld:
            return Verdict(None, self.withheld)
        if not self.supported or self.has_one_draw:
            gain = self.untrained
            is_unsure = gain and (
                gain.uncorrected_p_value < SIGNIFICANCE or gain.value >= _LARGE_GAIN
            )
            return Verdict("inconclusive" if is_unsure else "not_learned", "untrained")
        if self.predicts is False:
            return Verdict("does_not_predict", "predictions")
        if failed := next((test for test in self.rivals if test.outcome.fails), None):
            return Verdict(failed.verdict, failed)
        if unsure := next((t for t in self.rivals if t.outcome is Outcome.UNDECIDED), None):
            return Verdict("inconclusive", unsure)
        if self.share[1] < WHOLE_R2:
            return Verdict("partial", "share")
        if self.beyond_history and self.beyond_history.low < WHOLE_GAIN:
            # Where only the width of the interval stands in the way, "part" would be false.
            is_all_there = self.beyond_history.value >= WHOLE_R2
            return Verdict("inconclusive" if is_all_there else "partial", "beyond_history")
        if self.missing_direction:
            return Verdict("partial", "direction")
        if self.slight:
            return Verdict("partial", "slight")
        # Of many sites one may pass a test by chance, so the strongest claim allows for them all.
        passed = (t for t in self.rivals if t.outcome is Outcome.ADDS and not t.is_clear)
        if lucky := next((t for t in passed if t.gain and t.gain.p_value >= SIGNIFICANCE), None):
            return Verdict("inconclusive", lucky)
        return Verdict("held", "every_test")

    @property
    def slight(self) -> RivalTest | None:
        """The first rival that the site adds to, but too slightly for `held`."""
        return next((test for test in self.rivals if test.is_slight), None)

    @property
    def supported(self) -> bool | None:
        """Whether the site beats untrained networks. None where that could not be decided."""
        if self.withheld or self.untrained is None:
            return None
        return self.untrained.p_value < LEARNED_P

    @property
    def strength(self) -> int:
        """A rank among sites: 0 unless supported, and then higher the more tests it passes."""
        return VERDICTS.index(str(self.verdict.value)) if self.supported else 0

    def against(self, name: str) -> RivalTest | None:
        return next((test for test in self.rivals if test.name == name), None)

    @property
    def windows(self) -> list[RivalTest]:
        return [test for test in self.rivals if isinstance(test.name, int)]

    def deciding(self, verdict: str) -> RivalTest | None:
        """Of the tests that can give a verdict, return the first not passed, or else the last."""
        tests = [test for test in self.rivals if test.verdict == verdict]
        tested = [test for test in tests if test.outcome is not Outcome.UNTESTED]
        failed = [test for test in tested if test.outcome.fails]
        unsure = [test for test in tested if test.outcome is Outcome.UNDECIDED]
        return next(iter(failed + unsure + tested[::-1] + tests), None)

    @property
    def memory(self) -> int | None:
        """The longest window such that the site adds to it and to every shorter one."""
        recent = self.deciding("recent_tokens")
        if self.has_one_draw or recent is None or not (recent.gain or recent.fixes_target):
            return None
        return len(list(takewhile(lambda test: test.outcome is Outcome.ADDS, self.windows)))

    @property
    def beyond_next_token(self) -> bool | None:
        test = self.against(NEXT_TOKEN.name)
        if self.supported is None or self.predicts is False or test is None or test.gain is None:
            return None
        return self.supported and test.outcome is Outcome.ADDS


def run_tests(evaluation: Evaluation, target: Target, site: str) -> SiteTests:
    """Test one target at one site, from scores that are already made."""
    dataset, error = evaluation.dataset, evaluation.prediction_error
    scores, baseline = evaluation.model[target.name], dataset.baseline(target.name).tested
    score, families = scores[site], list(evaluation.families(target.name, site).values())
    nothing_left = NOTHING_LEFT_OF_CLASSES if target.is_classes else NOTHING_LEFT
    is_held_out = dataset.protocol == "held_out"

    untrained, rivals, beyond_history = None, [], None
    if is_held_out and families and max(map(mean_r2, families)) < nothing_left:
        losses = [[draw.tested for draw in draws] for draws in families]
        untrained = gain_over(score.tested, losses, baseline, len(scores))
        rivals = _rival_tests(evaluation, target, site, untrained.value)
        beyond_history = _beyond_history(evaluation, target, site, rivals, untrained)
    reasons_to_withhold = {
        "in_sample": not is_held_out,
        "leak": _beats_the_ideal_observer(evaluation, target, score),
        "below_chance": _is_below_chance(evaluation, target, site),
        "doubts": evaluation.source.doubts or dataset.doubts,
        "untrained": not families,
    }
    return SiteTests(
        withheld=next((reason for reason, holds in reasons_to_withhold.items() if holds), None),
        untrained=untrained,
        predicts=None if error is None or is_models_own(evaluation) else error.is_small,
        rivals=tuple(rivals),
        share=(1 - score.tested.sum() / baseline.sum(), *r2_interval(score.tested, baseline)),
        beyond_history=beyond_history,
        missing_direction=_missing_direction(evaluation, target, site) if untrained else None,
        has_one_draw=has_one_draw(families),
    )


def _rival_tests(
    evaluation: Evaluation, target: Target, site: str, overall: float
) -> list[RivalTest]:
    """Judge the site against each rival. `overall` is its gain over untrained networks."""
    rows, name = evaluation.dataset.rows, target.name
    scores, baseline = evaluation.model[name], evaluation.dataset.baseline(name).tested
    score = scores[site]
    judged = (_judged(evaluation, target, site, rival, overall) for rival in evaluation.rivals)
    tests = {test.name: test for test in judged if test is not None}

    # The first window that could not be made, where the shorter ones left something to add.
    made = [r for r in evaluation.rivals if isinstance(r.name, int) and name in r.remainders]
    window = len(made) + 1
    goes_on = not made or made[-1].name in score.given
    if goes_on and _is_needed(window, rows) and window < max(rows.length, 2):
        tests[window] = RivalTest(window, Outcome.UNDECIDED)

    # Few words recur in a little text, so beating the embedding stands in for matching. A whole
    # text must beat its mean embedding, a linear function that knows words the history never saw.
    is_matched = 1 in tests and tests[1].outcome not in (Outcome.UNDECIDED, Outcome.UNTESTED)
    if (embedding := evaluation.draws(EMBEDDING, name, site)) and (
        rows.unit == "text" or not is_matched
    ):
        gain = gain_over_draws(score.tested, [embedding[0].tested], baseline, len(scores))
        outcome = _outcome(gain, overall)
        tests[EMBEDDING.name] = RivalTest(
            EMBEDDING.name,
            outcome,
            gain,
            stands_in_for=HISTORY.name if rows.unit == "text" else 1,
            is_slight=outcome is Outcome.ADDS and gain.value < SOLID_GAIN,
        )
        if not is_matched:
            tests.pop(1, None)
    return sorted(tests.values(), key=lambda test: VERDICTS.index(test.verdict))


def _judged(
    evaluation: Evaluation, target: Target, site: str, rival: Rival, overall: float
) -> RivalTest | None:
    """Return how the site fares against one rival, or None if it cannot be asked to add to it."""
    scores, left = evaluation.model[target.name], rival.remainders.get(target.name)
    window = rival.name if isinstance(rival.name, int) else None
    if left is None or left.has_faded:
        return None
    if left.is_nothing or _is_read_perfectly(evaluation, target, rival.name):
        outcome = Outcome.FIXED
        if target.follows_belief and not window:
            outcome = Outcome.UNTESTED  # that is a limit of the process, not of the model
        elif rival.coverage < 0.5:
            outcome = Outcome.UNDECIDED  # the rows with a match may be unlike the rest
        return RivalTest(rival.name, outcome, None, rival, fixes_target=True)
    if rival.name not in scores[site].given:
        return None

    families = evaluation.families(target.name, site).values()
    losses = [[draw.given[rival.name] for draw in draws] for draws in families]
    gain = gain_over(scores[site].given[rival.name], losses, left.baseline, len(scores))
    outcome = _outcome(gain, overall)
    # A readout that leaves far less than the rival's ideal observer does is surely more than that
    # rival. Least squares on one-hots can miss this, where classes lie along a line.
    error = scores[site].tested.sum() / evaluation.dataset.baseline(target.name).tested.sum()
    is_clear = bool(error < left.share / 4)
    is_understated = is_clear and target.is_classes
    if outcome.fails and is_understated and rival.name not in (HISTORY.name, TOGETHER):
        outcome = Outcome.UNDECIDED
    lacks_rows = rival.power < _FULL_POWER
    if not window and lacks_rows and outcome.fails:
        outcome = Outcome.UNDECIDED
    if rival.is_approximate and left.share < _SMALL and outcome is Outcome.ADDS:
        outcome = Outcome.UNDECIDED  # the little that is left may be only the mismatch
    if window and outcome is not Outcome.ADDS:
        is_weak = lacks_rows or (window > SHORT_WINDOW and outcome is Outcome.NO_GAIN)
        if is_weak and not target.follows_belief:
            outcome = Outcome.UNDECIDED
        is_optional = not _is_needed(window, evaluation.dataset.rows)
        if outcome is Outcome.UNDECIDED and lacks_rows and is_optional:
            outcome = Outcome.UNTESTED
    is_slight = outcome is Outcome.ADDS and gain.value < SOLID_GAIN and not is_understated
    if rival.is_stand_in and outcome is Outcome.ADDS:
        outcome = Outcome.UNTESTED
    return RivalTest(rival.name, outcome, gain, rival, is_slight=is_slight, is_clear=is_clear)


def _is_needed(window: int, rows: Rows) -> bool:
    """Return whether a verdict must wait for a window: it is short, and more rows would test it."""
    return window <= SHORT_WINDOW and 0 < rows.n_symbols**window <= SAMPLE_ROWS


def _outcome(gain: Gain, overall: float) -> Outcome:
    overall = max(overall, 0.0)
    if gain.uncorrected_p_value < SIGNIFICANCE and gain.value > _COUNTS * overall:
        return Outcome.ADDS
    if gain.high < _NEGLIGIBLE * overall:
        return Outcome.NEGLIGIBLE
    if gain.value < _SMALL * overall and gain.uncorrected_p_value >= _CHANCE_P:
        return Outcome.NO_GAIN
    return Outcome.UNDECIDED


def _is_read_perfectly(evaluation: Evaluation, target: Target, rival: RivalName) -> bool:
    """Return whether the history's logistic readout gets the label right.

    Least squares on one-hots can miss that.
    """
    score = evaluation.controls.get(target.name, {}).get(HISTORY.name)
    if rival != HISTORY.name or score is None or not target.is_classes:
        return False
    return score.accuracy >= NOTHING_LEFT_OF_CLASSES and score.r2 >= WHOLE_R2


def _beyond_history(
    evaluation: Evaluation, target: Target, site: str, tests: Sequence[RivalTest], untrained: Gain
) -> Gain | None:
    """Return the gain given the history, or for classes that in log-loss where it is the larger.

    Least squares on one-hots cannot read all of classes that lie along a line, as a count's do.
    """
    given = next((test.gain for test in tests if test.name == HISTORY.name), None)
    if given is None or not target.is_classes:
        return given
    (history,) = evaluation.draws(HISTORY, target.name, site)
    baseline = evaluation.dataset.baseline(target.name).tested
    gain = gain_over_draws(evaluation.model[target.name][site].tested, [history.tested], baseline)
    return max(given, min(gain, untrained, key=lambda own: own.low), key=lambda own: own.low)


def _missing_direction(
    evaluation: Evaluation, target: Target, site: str
) -> tuple[float, float] | None:
    """Look for a direction where the site leaves over half of what untrained networks leave.

    One coordinate of a belief, with random features for the others, can have a high R² overall.
    """
    whole = evaluation.dataset.baseline(target.name).scatter
    if whole is None or len(whole) == 1:
        return None
    variances, axes = np.linalg.eigh(whole)
    is_large = variances > _LEAST_SHARE * variances.sum()
    if is_large.sum() < 2:
        return None
    whitening = axes[:, is_large] / np.sqrt(variances[is_large])
    own, untrained = (
        whitening.T @ np.mean([np.asarray(score.scatter) for score in scores], axis=0) @ whitening
        for scores in (
            [evaluation.model[target.name][site]],
            evaluation.draws(UNTRAINED, target.name, site),
        )
    )
    excess, directions = np.linalg.eigh(own - (1 - WHOLE_GAIN) * untrained)
    worst = directions[:, -1]
    if excess[-1] <= _LEAST_SHARE:
        return None
    return float(1 - worst @ own @ worst), float(1 - worst @ untrained @ worst)


def is_models_own(evaluation: Evaluation) -> bool:
    """Return whether the process was extracted from predictions that this model agrees with."""
    process, error = evaluation.dataset.process, evaluation.prediction_error
    return process is not None and process.extracted and error is not None and error.is_small


def ideal_correct_by_group(evaluation: Evaluation, target: Target) -> Floats:
    """Return the weight of the rows whose class the ideal observer gets right. [G]"""
    assert target.ideal is not None
    is_right = target.ideal.argmax(axis=1) == target.values
    return evaluation.dataset.set_of(target.name).sum_by_group(slice(None), is_right)


def _is_below_chance(evaluation: Evaluation, target: Target, site: str) -> bool:
    """Return whether untrained networks are surely wrong more often than a guess would be.

    That takes near copies with other labels, such as a claim and its denial, in different folds.
    """
    draws = evaluation.draws(UNTRAINED, target.name, site)
    if not target.is_classes or not draws:
        return False
    confusion = np.sum([np.asarray(draw.confusion) for draw in draws], axis=0)
    share = confusion.sum(axis=1) / confusion.sum()
    recall = np.diag(confusion)[share > 0] / confusion.sum(axis=1)[share > 0]
    # Any guess has a mean recall of 1/k. A group counts once, since its rows may err together.
    chance = 1 / len(recall)
    groups = share[share > 0] * np.count_nonzero(evaluation.dataset.baseline(target.name).by_group)
    error = chance * np.sqrt((chance * (1 - chance) / groups).sum())
    return bool(recall.mean() < chance - 4 * error)


def _beats_the_ideal_observer(evaluation: Evaluation, target: Target, score: Score) -> bool:
    if target.ideal is None or score.correct_by_group is None:
        return False
    lead = score.correct_by_group - ideal_correct_by_group(evaluation, target)
    low, high = mean_interval(lead)
    return bool(np.mean(lead) > _LEAK_MARGINS * (high - low) / 2 + 1e-12)
