"""[probe]: the arguments of `probe`. With [data], it reads the sequences that were held back."""

import inspect
from pathlib import Path
from typing import Any

from probekit.probing.probe import probe, rows_for
from probekit.probing.study import Study, check_request
from probekit.probing.subjects import split_concat
from probekit.reporting.result import Result
from probekit.runs.stage import Options, Run, keyword_options


def resolve(options: Options, base: Path) -> Options:
    return keyword_options(probe, options, "probe", skip=2, without=["untrained"])


def check(run: Run, options: Options) -> None:
    """Set the probe up on the untrained model, so that a mistake shows before training."""
    defaults = {name: p.default for name, p in inspect.signature(probe).parameters.items()}
    given = defaults | {"seed": run.task["seed"]} | options
    protocol, split, seed = given["protocol"], given["split"], given["seed"]
    check_request(run.process, protocol, split, seed)
    model = run.model.for_process(run.process)
    model.resolve_sites(split_concat(given["sites"])[0])
    length = given["length"] or run.task.get("train", {}).get("length")
    rows = rows_for(model, run.process, length, sequences(run), given["max_rows"], protocol, seed)
    Study(run.process, rows, target=given["target"], protocol=protocol, split=split, seed=seed)


def execute(run: Run, options: Options) -> Result:
    return run.call(probe, run.model, run.process, data=sequences(run), **options)


def sequences(run: Run) -> Any:
    return run.data if run.held_back is None else run.held_back
