"""[activations]: a probe of saved activations, which needs no model."""

from pathlib import Path
from typing import Any

from probekit.analyses.probe.activations import probe_activations
from probekit.data.readers.label_files import LABEL_KEYS
from probekit.errors import ProbekitError
from probekit.evidence.dry_run import dry_run
from probekit.runs.inputs import with_paths
from probekit.runs.stage import Options, Run, absolute, keyword_options
from probekit.runs.stages.data import label_files
from probekit.runs.stored_activations import probe_stored

_READING = ("column", "group", "unit", "separator")
_FILES = ("path", "tokens", "untrained", *LABEL_KEYS)


def resolve(options: Options, base: Path) -> Options:
    options = keyword_options(
        probe_activations, options, "activations", skip=3, without=(*_FILES, "lengths", "mask"),
        extra=(*_FILES, *_READING),
    )  # fmt: skip
    if "path" not in options or not isinstance(options.get("untrained", []), list):
        raise ProbekitError("[activations] needs the key path, and takes untrained as a list.")
    label_files(dict(options))
    return with_paths(options, lambda path: absolute(path, base))


def check(run: Run, options: Options) -> None:
    dry_run(_call, run, options, lambda line: None)


def execute(run: Run, options: Options) -> Any:
    return _call(run, options, run.say)


def _call(run: Run, options: Options, say: Any) -> Any:
    process = run.process if run.task.keys() & {"process", "fit_hmm"} else None
    path, files = options.pop("path"), label_files(options)
    reading = {key: options.pop(key) for key in _READING if key in options}
    options = {"seed": run.task["seed"], "progress": run.progress} | options
    return probe_stored(path, process, files, reading=reading, say=say, **options)
