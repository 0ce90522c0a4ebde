"""[train]: the arguments of `train`."""

from pathlib import Path

from probekit.errors import require_int
from probekit.reporting.result import Result
from probekit.runs.stage import Options, Run, keyword_options
from probekit.training.loop import train


def resolve(options: Options, base: Path, section: str = "train") -> Options:
    options = keyword_options(train, options, section, skip=2, without=["callback"])
    require_int(f"{section}.checkpoints", options["checkpoints"])  # a run keeps its last model
    return options


def execute(run: Run, options: Options) -> Result:
    data = {"data": run.data, "validation": run.held_back}
    return run.call(
        train, run.model, run.process, folder=run.folder / "checkpoints", **data, **options
    )
