"""The form of every summary: a finding in one sentence, then a line for each test behind it."""

import re
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass

_INDENT = "  "  # marks the line of a test
_OUTCOMES = {True: "pass", False: "fail", None: "not tested"}
_CLAIM_COLUMN = len(_INDENT) + max(map(len, _OUTCOMES.values())) + 2


@dataclass(frozen=True)
class Check:
    """One test behind a finding.

    Attributes:
        name: A short name, for programs.
        claim: What it tests, as a clause: "Beats untrained networks".
        passed: None if it could not be run or decided.
        figures: What was measured, or why nothing was.
        is_undecided: Whether it was run, and could go either way.
    """

    name: str
    claim: str
    passed: bool | None
    figures: str
    is_undecided: bool = False

    @property
    def outcome(self) -> str:
        return "undecided" if self.is_undecided else _OUTCOMES[self.passed]

    def __str__(self) -> str:
        return f"{_INDENT + self.outcome:<{_CLAIM_COLUMN}}{self.claim}: {self.figures}."


def summary_of(finding: str, checks: Iterable[Check] = (), remarks: Iterable[str] = ()) -> str:
    lines = [finding, *map(str, checks), *remarks]
    return "\n".join(line.replace("\n", " ") for line in lines if line)


def wrapped(summary: str) -> str:
    """Wrap a summary for a terminal, with each test's line hanging from its outcome."""
    return "\n".join(
        textwrap.fill(
            line,
            100,
            subsequent_indent=" " * _CLAIM_COLUMN * line.startswith(_INDENT),
            break_on_hyphens=False,
        )
        for line in summary.splitlines()
    )


def prose_of(summary: str) -> list[str]:
    """Return the finding and then the remarks, without the lines of the tests."""
    return [line for line in summary.splitlines() if not line.startswith(_INDENT)] or [""]


def checks_in(summary: str) -> tuple[Check, ...]:
    """Read the tests back from a summary. It does not give their names, so each takes its claim."""
    passed = {outcome: value for value, outcome in _OUTCOMES.items()}
    lines = re.findall(rf"^{_INDENT}({'|'.join(passed)}) +(.*?): (.*)\.$", summary, re.MULTILINE)
    return tuple(Check(claim, claim, passed[outcome], figures) for outcome, claim, figures in lines)


def opening(verdict: str | None) -> str:
    """Return a verdict as the first words of a summary."""
    return (verdict or "no_verdict").replace("_", " ").capitalize()
