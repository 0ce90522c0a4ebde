"""[intervene]: the arguments of `intervene`. With [data], it edits the sequences held back."""

from pathlib import Path

from probekit.probing.intervene import check_edits, intervene
from probekit.reporting.result import Result
from probekit.runs.stage import Options, Run, keyword_options
from probekit.runs.stages import probe


def resolve(options: Options, base: Path) -> Options:
    return keyword_options(intervene, options, "intervene", skip=2, without=["untrained"])


def check(run: Run, options: Options) -> None:
    model = run.model.for_process(run.process)
    check_edits(model, run.process, options.get("site"), options["trials"], options["horizon"])
    probe.check(run, options)


def execute(run: Run, options: Options) -> Result:
    return run.call(intervene, run.model, run.process, data=probe.sequences(run), **options)
