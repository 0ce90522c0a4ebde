"""What a run's results were made from, by which stored ones are known to be out of date.

This covers what the digest of the input files cannot: a task.toml that is itself the task being
run, and a model that depends on files or code that the task does not name.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from probekit.errors import ProbekitError, notify
from probekit.reporting.folder import TASK_FILE
from probekit.reporting.record import RESULTS_FILE, read_results
from probekit.runs.inputs import with_paths
from probekit.runs.stage import Options, Run
from probekit.runs.task import Task, read_toml, stage

MADE_FROM = "made_from"  # its key in the settings of the leading result


def made_from(run: Run, task_then: str, is_whole: bool) -> dict[str, Any]:
    """The record that `stored_record` reads back. `task_then` is the digest when the run began."""
    record = {"task": task_then, "models": run.models_seen}
    return record if is_whole else record | {"unfinished": True}


def stored_record(folder: Path) -> dict[str, Any]:
    """The record in a folder's results. It is empty for the first release, which wrote none."""
    with suppress(ProbekitError):  # whatever shows the results says that they are damaged
        for part in read_results(folder).values():
            if isinstance(part, dict) and MADE_FROM in part.get("settings", {}):
                return part["settings"][MADE_FROM]
    return {}


def task_digest(folder: Path) -> str:
    """A digest of a folder's task, without its paths, which may be mended after a move."""
    task = with_paths(read_toml(folder / TASK_FILE), lambda path: "") | {"description": ""}
    return hashlib.sha256(json.dumps(task, sort_keys=True, default=str).encode()).hexdigest()[:16]


def refuse_stale(runs: Iterable[tuple[Path, Task]]) -> None:
    """Refuse finished runs whose tasks have been edited, or whose models compute something else."""
    has_changed = cache(_has_changed)  # the cells of a sweep share their models
    unchecked = set()
    for folder, task in runs:
        then = stored_record(folder)
        if then and then.get("task") != task_digest(folder):
            raise ProbekitError(
                f"{folder / TASK_FILE} was edited after its results were saved. Undo that, choose "
                f"another --out, or pass --overwrite. If only analyses changed, delete "
                f"{RESULTS_FILE} instead, which keeps the training."
            )
        for section, options in _models_from_outside(task).items():
            seen = then.get("models", {}).get(section)
            found = has_changed(json.dumps([options, seen])) if seen and seen["outputs"] else None
            if found:
                raise ProbekitError(
                    f"{folder} holds a run of this task on a model that has since changed: "
                    f"[{section}] now computes something else. Choose another --out, or pass "
                    "--overwrite."
                )
            if found is None:
                unchecked.add(section)
    for section in sorted(unchecked):
        notify(
            f"[{section}] cannot be checked against the stored result, and may have changed. It "
            "is random or out of reach, or an earlier release stored the result."
        )


def _has_changed(request: str) -> bool | None:
    """Whether a model has lost its fingerprint, or None if that cannot be told.

    `request` is the JSON of the model's section and of what the run saw, so that it can be cached.
    """
    from probekit.models.fingerprint import fingerprint, has_fingerprint

    options, seen = json.loads(request)
    try:
        model = stage("model").from_outside(options, seen["seed"])
    except ProbekitError:
        return None
    if has_fingerprint(model, seen["outputs"]):
        return False
    now = fingerprint(model)
    del model  # only one need be in memory
    repeats_itself = has_fingerprint(stage("model").from_outside(options, seen["seed"]), now)
    return True if repeats_itself else None


def _models_from_outside(task: Mapping[str, Any]) -> dict[str, Options]:
    """The sections whose model is loaded, or built by the user's code."""
    compare = task.get("compare", {})
    found = {"model": task.get("model"), "compare.model": compare.get("model")}
    found |= {f"compare.models.{i}": own for i, own in enumerate(compare.get("models", ()))}
    return {name: own for name, own in found.items() if own and own["kind"] in ("load", "python")}
