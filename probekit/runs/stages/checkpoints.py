"""[checkpoints]: the arguments of `probe_checkpoints`, for the training or a loaded folder."""

from pathlib import Path
from typing import Any

from probekit.analyses.probe.checkpoints import probe_checkpoints
from probekit.errors import ProbekitError
from probekit.evidence.dry_run import dry_run
from probekit.reporting.result import Result
from probekit.runs.stage import Options, Run, keyword_options
from probekit.runs.stages.analysis import NOT_IN_A_FILE, as_if_trained

LOADING_KEYS = ("config", "bos", "token_ids", "causal")  # [model] gives these


def resolve(options: Options, base: Path) -> Options:
    return keyword_options(
        probe_checkpoints,
        options,
        "checkpoints",
        skip=2,
        without=(*LOADING_KEYS, *NOT_IN_A_FILE),
    )


def check(run: Run, options: Options) -> None:
    untrained = [as_if_trained(run, run.model)]
    dry_run(_call, run, untrained, options)
    checkpoints_of(run, "[checkpoints]")


def execute(run: Run, options: Options) -> Result:
    source, loading = checkpoints_of(run, "[checkpoints]")
    return _call(run, source, options | loading)


def _call(run: Run, source: Any, options: Options) -> Result:
    options = options | run.labelling | {"data": run.analysed_data}
    return run.call(probe_checkpoints, source, run.process_unless_labelled, **options)


def checkpoints_of(run: Run, asker: str) -> tuple[Any, Options]:
    """The training, once it has run, or else the model's folder and how to open its files."""
    if "train" in run.task:
        return run.results.get("train"), {}
    model = run.task["model"]
    if not (model.get("path") and Path(model["path"]).is_dir()):
        raise ProbekitError(f"{asker} needs a [train] section, or a model path that is a folder.")
    loading = {key: model[key] for key in LOADING_KEYS if key in model}
    return model["path"], loading
