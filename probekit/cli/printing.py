"""How a command prints results."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from probekit.errors import ProbekitWarning

if TYPE_CHECKING:
    from probekit.reporting.result import Result


def say(line: str) -> None:
    print(line, end="\n\n")


def print_in_full(results: Sequence[Result]) -> None:
    """Print each result, without the warnings that already stand above it."""
    shown: list[str] = []
    texts = []
    for result in results:
        new = tuple(warning for warning in result.warnings if warning not in shown)
        texts.append(repr(replace(result, warnings=new)))
        shown += new
    print(*texts, sep="\n\n")


def print_run(folder: Path) -> None:
    """Print a run folder's leading result with every warning, and the summary of each other one."""
    from probekit.reporting.checks import wrapped
    from probekit.reporting.loading import load_result
    from probekit.reporting.record import read_results, sections_of
    from probekit.reporting.report import REPORT_FILE

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ProbekitWarning)  # an old folder lacks nothing that prints
        results = [load_result(folder, section) for section in sections_of(read_results(folder))]
    every = dict.fromkeys(warning for result in results for warning in result.warnings)
    summaries = [wrapped(result.summary) for result in results[1:]]
    print(repr(replace(results[0], warnings=tuple(every))), *summaries, sep="\n\n")
    print(f"\nReport: {folder / REPORT_FILE}")
