"""[train]: the arguments of `train`."""

from pathlib import Path
from typing import Any

from probekit.errors import require_int
from probekit.models.model import Model
from probekit.runs.stage import Options, Run, checked_options, keys_of
from probekit.training.history import History
from probekit.training.loop import train


def resolve(options: Options, base: Path, section: str = "train") -> Options:
    keys = keys_of(train, 2, without=("data", "validation", "folder", "callback", "before_write"))
    options = checked_options(options, section, keys)
    require_int(f"{section}.checkpoints", options["checkpoints"])  # a run keeps its last model
    return options


def execute(run: Run, /, **options: Any) -> None:
    run.results["train"] = train_in(run, "checkpoints", run.needed_model(), options)


def train_in(run: Run, subfolder: str, model: Model, options: Options) -> History:
    """Train `model` on the run's process or data, going on from what `subfolder` holds."""
    folder = None if run.folder is None else run.folder / subfolder
    given = {"data": run.data, "validation": run.held_back, "before_write": run.before_write}
    return run.call(train, model, run.needed_process(), folder=folder, **given, **options)
