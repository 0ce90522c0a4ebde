"""[gap_without_cost]: the arguments of `similarity.gap_without_cost`. It needs no model."""

from pathlib import Path

from probekit.reporting.result import Result
from probekit.runs.stage import Options, Run, keyword_options
from probekit.similarity.filters import gap_without_cost


def resolve(options: Options, base: Path) -> Options:
    return keyword_options(gap_without_cost, options, "gap_without_cost")


def execute(run: Run, options: Options) -> Result:
    return run.call(gap_without_cost, **options)
