"""[switch]: the arguments of `probe_switch`."""

from pathlib import Path

from probekit.probing.switch import probe_switch
from probekit.probing.switch_course import Course
from probekit.reporting.result import Result
from probekit.runs.stage import Options, Run, keyword_options


def resolve(options: Options, base: Path) -> Options:
    return keyword_options(probe_switch, options, "switch", skip=2)


def check(run: Run, options: Options) -> None:
    model = run.model.for_process(run.process)
    model.resolve_sites(options.get("sites"))
    length = options.get("length", run.task.get("train", {}).get("length"))
    sizes = options.get("position"), length, options["trials"], options["max_rows"]
    Course(model, run.process, *sizes, options.get("seed", run.task["seed"]))


def execute(run: Run, options: Options) -> Result:
    return run.call(probe_switch, run.model, run.process, **options)
