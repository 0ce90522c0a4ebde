"""[spectrum]: the arguments of `spectrum`, and `checkpoints = true` to follow the training."""

from pathlib import Path

from probekit.analyses.spectrum.spectrum import spectrum
from probekit.errors import ProbekitError
from probekit.evidence.dry_run import dry_run
from probekit.reporting.result import Result
from probekit.runs.stage import Options, Run, keyword_options
from probekit.runs.stages.analysis import NOT_IN_A_FILE, as_if_trained, process_for
from probekit.runs.stages.checkpoints import LOADING_KEYS, checkpoints_of


def resolve(options: Options, base: Path) -> Options:
    if not isinstance(options.get("checkpoints", False), bool):
        raise ProbekitError(
            "spectrum.checkpoints is true or false. [train] says how many there are."
        )
    without = (*LOADING_KEYS, *NOT_IN_A_FILE)
    return keyword_options(
        spectrum, options, "spectrum", skip=2, without=without, extra=["checkpoints"]
    )


def check(run: Run, options: Options) -> None:
    if options.pop("checkpoints", False):
        checkpoints_of(run, "[spectrum] with checkpoints = true")
    model = as_if_trained(run, run.model)
    dry_run(
        run.call, spectrum, model, process_for(run, "spectrum"), data=run.analysed_data, **options
    )


def execute(run: Run, options: Options) -> Result:
    model = run.model
    if options.pop("checkpoints", False):
        model, loading = checkpoints_of(run, "[spectrum]")
        options |= loading
    return run.call(
        spectrum, model, process_for(run, "spectrum"), data=run.analysed_data, **options
    )
