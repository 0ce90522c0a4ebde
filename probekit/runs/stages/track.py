"""[track]: the arguments of `track`."""

from pathlib import Path

from probekit.analyses.track.request import checked_request
from probekit.analyses.track.track import track
from probekit.reporting.result import Result
from probekit.runs.stage import Options, Run, keyword_options


def resolve(options: Options, base: Path) -> Options:
    return keyword_options(track, options, "track", skip=2)


def check(run: Run, options: Options) -> None:
    """Refuse on the untrained model, so that a mistake shows before training."""
    checked_request(run.model, run.process, **{"seed": run.task["seed"]} | options)


def execute(run: Run, options: Options) -> Result:
    return run.call(track, run.model, run.process, **options)
