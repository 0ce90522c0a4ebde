"""[checkpoints]: the arguments of `probe_checkpoints`, for the training or a loaded folder."""

from pathlib import Path

from probekit.analyses.probe.checkpoints import probe_checkpoints
from probekit.errors import ProbekitError
from probekit.evidence.dry_run import dry_run
from probekit.reporting.result import Result
from probekit.runs.stage import Options, Run, keyword_options
from probekit.runs.stages.analysis import NOT_IN_A_FILE, as_if_trained

_AS_THE_MODEL = ("config", "bos", "symbols", "causal")


def resolve(options: Options, base: Path) -> Options:
    return keyword_options(
        probe_checkpoints,
        options,
        "checkpoints",
        skip=2,
        without=(*_AS_THE_MODEL, "token_ids", *NOT_IN_A_FILE),
    )


def check(run: Run, options: Options) -> None:
    untrained = [as_if_trained(run, run.model)]
    dry_run(run.call, probe_checkpoints, untrained, run.process, data=run.analysed_data, **options)
    path = run.task["model"].get("path")
    if "train" not in run.task and not (path and Path(path).is_dir()):
        raise ProbekitError(
            "[checkpoints] needs a [train] section, or a model path that is a folder."
        )


def execute(run: Run, options: Options) -> Result:
    model = run.task["model"]
    if "train" not in run.task:
        options |= {key: model[key] for key in _AS_THE_MODEL if key in model}
    source = run.results["train"] if "train" in run.task else model["path"]
    return run.call(probe_checkpoints, source, run.process, data=run.analysed_data, **options)
