"""What the edits show, in plain words."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd

from probekit.analyses.intervene.edits import LAST_POSITION, LATER_BLOCKS
from probekit.analyses.intervene.effects import LEAST_CASES
from probekit.evidence.named_targets import UNEXPLAINED
from probekit.evidence.probe_results.reading import reading_check
from probekit.models.resuming import STATE
from probekit.reporting.checks import Check, summary_of

USED, NEXT_TOKEN_PART, NOT_SHOWN = "used", "next_token_part", "not_shown"  # the column `use`

_LEAST_COST = 1e-3  # nats
_ENOUGH = 0.9  # of what the donor's memory closes, for a memory rebuilt from the target alone
_MOST = 0.5  # of the KL
_PREDICTIONS = {"next": "the next prediction", "later": "later predictions"}
_THINGS = {
    "beliefs": "the belief",
    UNEXPLAINED: "the part of the belief that the next token does not reveal",
    "labels": "the label",
    "target": "the target",
}
_CONTROLS = {
    "random_closed": "a random edit",
    "other_closed": "steering to another value",
    "average_closed": "steering to its mean",
}

Answer = tuple[Check, str]  # a test, and what it adds to the opening sentence


@dataclass(frozen=True, eq=False)
class Summary:
    """The words for an `InterventionResult`, from its tables.

    Attributes:
        leading: For each target, the site that the words are about.
    """

    table: pd.DataFrame
    by_prediction: pd.DataFrame
    by_block: pd.DataFrame | None
    leading: Mapping[str, str]
    settings: Mapping[str, Any]

    @cached_property
    def checks(self) -> tuple[Check, ...]:
        if len(self.leading) == 1:
            return tuple(self._checks_of(*self.leading))
        return tuple(
            replace(check, name=f"{target}.{check.name}", claim=f"{check.claim} ({target})")
            for target in self.leading
            for check in self._checks_of(target)
        )

    def text(self, remarks: Sequence[str]) -> str:
        clauses = [clause for target in self.leading for clause in self._findings(target)]
        remarks = [*filter(None, map(self._count, self.leading)), *remarks]
        if self.table["used"].any():
            remarks.append("An edit also moves whatever is correlated with the target at its site.")
        return summary_of(_capitalised("; ".join(clauses)) + ".", self.checks, [" ".join(remarks)])

    def _line(self, site: str, target: str, prediction: str | None = None) -> Any:
        if prediction is None:
            return self.table.xs(site).xs(target)
        return self.by_prediction.xs(site).xs(target).loc[prediction]

    def _findings(self, target: str) -> list[str]:
        site, memory, thing = self.leading[target], self.settings["memory"], _thing(target)
        clauses = []
        if site not in memory:
            line = self._line(site, target)
            read = _word(
                reading_check(line).passed, "can be read",
                "is not shown to beat the probe's controls", "gets no verdict from the probe",
            )  # fmt: skip
            cost = line["erased_kl"] - line["kl"]
            nats = f"{cost:.2g}" if cost >= _LEAST_COST else f"under {_LEAST_COST}"
            erasing = "" if pd.isna(cost) else f" costs {nats} nats to erase,"
            clauses.append(f"at {site}, {thing} {read},{erasing} and {self._use(site, target)}")
        if memory:
            *first, last = (answer for _, answer in self._questions(target) if answer)
            listed = f"{', '.join(first)}{',' * (len(first) > 1)} and {last}" if first else last
            clauses.append(f"{_in(memory[0])}, {'it' if clauses else thing} {listed}")
        return clauses

    def _use(self, site: str, target: str) -> str:
        use = self._line(site, target)["use"]
        if pd.isna(use):
            return "has no verdict on use"
        if use == NOT_SHOWN:
            return "is not shown to be used"
        if use == NEXT_TOKEN_PART and target == "beliefs":
            return "its next-token part is used"
        lines = {words: self._line(site, target, name) for name, words in _PREDICTIONS.items()}
        return "is used for " + " and ".join(
            f"{words} ({_share(line['closed'])} of the KL)"
            for words, line in lines.items()
            if _decided(line["used"])
        )

    def _count(self, target: str) -> str:
        use = self.table.xs(target, level="target")["use"]
        whole, part = (int((use == value).sum()) for value in (USED, NEXT_TOKEN_PART))
        if len(use) == 1 or not whole + part:
            return ""
        limit = f", at {part} of them for the next prediction alone" if part else ""
        thing = _capitalised(_thing(target))
        return f"{thing} is used at {whole + part} of the {len(use)} sites{limit}."

    def _checks_of(self, target: str) -> list[Check]:
        site, memory, checks = self.leading[target], self.settings["memory"], []
        if site not in memory:
            line = self._line(site, target)
            checks += [reading_check(line), _erasing(line)]
            # Steering the unexplained part leaves the next ideal prediction as it was.
            for name in ["later"] if target == UNEXPLAINED else _PREDICTIONS:
                claim = f"Steering it moves {_PREDICTIONS[name]}"
                checks.append(_steering(f"steered_{name}", claim, self._line(site, target, name)))
        return checks + ([check for check, _ in self._questions(target)] if memory else [])

    def _questions(self, target: str) -> list[Answer]:
        """Return the tests in the memory. Only the first target is asked to be all of it."""
        site = self.settings["memory"][0]
        line = self._line(site, target)
        moves = _steering("moves_future", f"Moving it {_in(site)} moves the future", line)
        words = "moves the future", "is not shown to move the future", "has no verdict on use"
        answers = [(moves, _word(moves.passed, *words))]
        is_patched = self.by_block is not None and target in self.by_block.index
        if not is_patched or target != next(iter(self.leading)):
            return answers
        assert self.by_block is not None
        parts = self.by_block.xs(target)["later"]
        return [*answers, _sufficient(site, line), _carried(site, moves.passed, parts)]


def _erasing(line: Any) -> Check:
    claim = "Erasing it costs more than random edits"
    random = max(line["random_subspace_kl"], line["equal_norm_kl"])
    if pd.isna(random):
        return Check("erased", claim, None, "no token follows the edit")
    figures = (
        f"for {_PREDICTIONS[line['prediction']]}, KL goes from {_nats(line['kl'])} to "
        f"{_nats(line['erased_kl'])} nats, and under random edits to at most {_nats(random)}"
    )
    costs = line["erased_kl"] > random and line["erased_kl"] - line["kl"] >= _LEAST_COST
    return Check("erased", claim, bool(costs), figures)


def _steering(name: str, claim: str, line: Any) -> Check:
    if line["cases"] < LEAST_CASES:
        figures = _too_few(line)
    elif pd.isna(line["closed"]):
        figures = "the donors call for the same prediction, so there is nothing to aim at"
    elif pd.isna(line["used"]):
        figures = "the site has one feature, so there is no random direction to compare with"
    elif abs(line["closed"]) < 1e-5 and abs(line["random_closed"]) < 1e-5:
        figures = "neither it nor a random edit there changes anything"
    else:
        best, donor = max(_CONTROLS, key=line.get), line["donor_closed"]
        limit = "" if pd.isna(donor) else f", where the donor's activations close {_share(donor)}"
        figures = (
            f"it closes {_share(line['closed'])} of the KL{limit}; the best control, "
            f"{_CONTROLS[best]}, closes {_share(line[best])}"
        )
        if not line["used"] and line["closed"] > max(line[best], 0):
            figures += ", and the interval of their difference reaches 0"
    return Check(name, claim, _decided(line["used"]), figures)


def _sufficient(site: str, line: Any) -> Answer:
    claim = "It is all that the model needs of its past"
    if not line["donor_closed"] >= _MOST:
        return Check("sufficient", claim, None, _no_yardstick(line["donor_closed"])), ""
    figures = (
        f"a {site} rebuilt from it alone closes {_share(line['replaced_closed'])} of the KL, the "
        f"donor's {_share(line['donor_closed'])}, and the mean {site} {_share(line['mean_closed'])}"
    )
    passed = bool(line["replaced_low"] > max(_ENOUGH * line["donor_closed"], line["mean_closed"]))
    answer = f"is {'' if passed else 'not shown to be '}all that the model needs of its past"
    return Check("sufficient", claim, passed, figures), answer


def _carried(site: str, moves_future: bool | None, closed: pd.Series) -> Answer:
    """Say where the past is kept, from the share of the KL that each part of the donor's closes."""

    def answer(passed: bool | None, figures: str, words: str = "") -> Answer:
        claim = "It is carried forward, and not worked out again from the tokens"
        words = words or _word(passed, "is carried forward", "is not shown to be carried", "")
        return Check("carried", claim, passed, figures), words if moves_future else ""

    if not closed["all"] >= _MOST:
        return answer(None, _no_yardstick(closed["all"]))
    if site == STATE:
        return answer(moves_future, "the state is all that later tokens can read")
    again = "worked out again from the tokens"
    if LATER_BLOCKS not in closed:
        return answer(False, "the cache of a single block is only the tokens", f"is {again}")
    first, later, last = closed[["blocks.0", LATER_BLOCKS, LAST_POSITION]]
    figures = (
        f"the donor's cache closes {_share(first)} in block 0, where it is only the tokens, and "
        f"{_share(later)} in the later blocks"
    )
    if pd.notna(last):
        figures += f", or {_share(last)} at their last position alone"
    if first > max(later, _MOST):
        return answer(False, figures, f"is mostly {again}")
    # Later blocks may hold the tokens too. What they hold at the last position was carried there.
    return answer(None if pd.isna(last) else moves_future and bool(last >= _MOST), figures)


def _no_yardstick(donor_closed: float) -> str:
    if pd.isna(donor_closed):
        return "there are too few later predictions that differ from the donor's"
    return f"even the donor's own memory closes {_share(donor_closed)} of the KL"


def _too_few(line: Any) -> str:
    return (
        f"only {line['cases']} could be compared; more trials, or a longer length or horizon, may "
        "find more"
    )


def steering_summary(
    site: str, table: Any, settings: Mapping[str, Any]
) -> tuple[str, tuple[Check, ...]]:
    """Return the summary and checks of a `SteeringResult`, whose lines by site are in `table`."""
    line, claim = table.loc[site], "Steering moves it more than random directions do"
    steering = f"steering {_thing(settings['target'][0])} to {settings['to']}"
    where = _in(site) if site in settings["memory"] else f"at {site}"
    if pd.isna(line["metric"]):
        finding, figures = f"{where}, {steering} has no verdict", _too_few(line)
    else:
        finding = (
            f"{where}, {steering} at strength {line['strength']:g} takes {settings['metric']} from "
            f"{line['unedited']:.3g} to {line['metric']:.3g}{', one token later' * line['lag']}"
        )
        figures = (
            f"the change is {line['change']:+.3g} (95% interval {line['change_low']:+.3g} to "
            f"{line['change_high']:+.3g}), and under {settings['random_edits']} random directions "
            f"from {line['random_low']:+.3g} to {line['random_high']:+.3g}"
        )
    read = [] if site in settings["memory"] else [reading_check(line)]
    checks = (*read, Check("steered", claim, _decided(line["beats_random"]), figures))
    remark = (
        "The figures are means over held-out prefixes that had another value. An edit also moves "
        "whatever is correlated with the target at its site."
    )
    return summary_of(_capitalised(finding) + ".", checks, [remark]), checks


def doubts(table: pd.DataFrame, is_undefined: bool) -> list[str]:
    poor = table.index[table["used"].notna() & (table["kl"] > table["unsteered_kl"] / 2)]
    found = []
    if len(poor):
        found.append(
            "The model's own error is over half of the KL that steering has to close for "
            f"{', '.join(f'{target} at {site}' for site, target in poor)}, so even a perfect edit "
            "would close little of it."
        )
    if is_undefined:
        found.append("Some edits gave logits that are not numbers, which count as a uniform guess.")
    return found


def _thing(target: str) -> str:
    return _THINGS.get(target, f"the target {target!r}")


def _in(memory: str) -> str:
    return f"in {memory}" if "." in memory else f"in the whole {memory}"


def _capitalised(text: str) -> str:
    return text[0].upper() + text[1:]


def _decided(verdict: Any) -> bool | None:
    return None if pd.isna(verdict) else bool(verdict)


def _word(verdict: Any, yes: str, no: str, missing: str) -> str:
    return missing if pd.isna(verdict) else yes if verdict else no


def _share(closed: float) -> str:
    return "none" if closed < 0.0005 else f"{closed:.1%}"


def _nats(kl: float) -> str:
    return f"{kl:.2g}" if kl >= 1e-9 else "0"


_READING = """\
r2, untrained_r2, history_r2, supported, verdict: the probe's, at the positions edited. They say \
whether the target can be read, and nothing about use. A cache or a whole state is not probed."""

GLOSSARY = f"""\
{_READING}
kl, erased_kl: KL in nats from the ideal observer to the model, before and after LEACE, which \
erases `rank` directions. Without a process, the unedited model stands in for that observer.
random_subspace_kl, equal_norm_kl: the largest KL after projecting out a random subspace of the \
same rank, and after a random edit of the same rank and norm.
unsteered_kl, steered_kl, random_steered_kl: KL from the ideal observer who has read the donor, \
to the model without an edit, after steering, and after the best random edit.
closed: the share of unsteered_kl that steering removes. closed_low and closed_high are a 95% \
interval. distance_closed is the share in total variation.
random_closed, other_closed, average_closed: the same share for steering's controls: the best \
random edit, steering to a value that is not the donor's, and steering to the target's mean.
margin_low: how much more steering closes than each control, and than no edit, at the lowest end \
of their 95% intervals.
donor_closed: the share that the donor's own activations close. It is the yardstick for an edit.
replaced_closed, replaced_low, mean_closed: the share for activations rebuilt from the donor's \
value alone, the lower end of its interval, and the share for the mean activations alone.
cases, gap: how many predictions were compared, and the mean total variation between the ideal \
ones after the prefix and after its donor.
used: for the next prediction or the later ones, margin_low is above 0. It means that information \
correlated with the target is used, and says nothing of how much.
use: "{USED}" if later predictions, or the unexplained part of the belief, pass; \
"{NEXT_TOKEN_PART}" if only the next prediction does; otherwise "{NOT_SHOWN}".
n/a: the ideal prediction hardly changes, or there are too few cases."""

STEERING_GLOSSARY = f"""\
{_READING}
strength: the edit adds this share of the way from the target's own value to the one named.
lag: how many tokens after the edit the metric is taken.
unedited, metric, change: the metric's mean before and after steering, and their difference. \
change_low and change_high are a 95% interval.
random_low, random_high: the least and the greatest change under random directions of the same \
rank and norm.
beats_random: the whole interval is further from 0 than any random direction's change."""
