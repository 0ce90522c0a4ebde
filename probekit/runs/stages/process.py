"""[process]: what makes the tokens."""

from pathlib import Path
from typing import Any

from probekit.process_files.specs import build_process, resolved_spec
from probekit.runs.stage import Options, Run


def resolve(options: Options, base: Path) -> Options:
    return resolved_spec(options, base=base)


def execute(run: Run, /, **options: Any) -> None:
    run.process = build_process(options)
