"""What a run's results were made from, by which stored ones are known to be out of date.

This covers what the digest of the input files cannot: a task.toml that is itself the task being
run, and a model that depends on files or code that the task does not name.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from probekit import migrations
from probekit.errors import ProbekitError, notify
from probekit.reporting.folder import TASK_FILE
from probekit.reporting.record import RESULTS_FILE, read_results
from probekit.runs.inputs import with_paths
from probekit.runs.stage import Options, Run
from probekit.runs.task import Task, read_toml, stage

if TYPE_CHECKING:
    from probekit.models.model import Model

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
        models = migrations.made_from(then, task["seed"])["models"]
        for section, options in _models_from_outside(task).items():
            found = has_changed(json.dumps([options, models.get(section, {})]))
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
    """Return whether a model differs from the one that a run saw, or None if that is unknown.

    `request` is the JSON of the model's section and of what the run saw, so that it can be cached.
    """
    options, seen = json.loads(request)
    if not (seen.get("outputs") or seen.get("weights")):
        return None
    from probekit.models.fingerprint import fingerprint, has_fingerprint

    build = partial(stage("model").from_outside, options, seen["seed"])
    try:
        model = build()
    except ProbekitError:
        return None
    if "weights" in seen:
        is_same = _has_weights(model, seen["weights"])
    else:
        is_same = has_fingerprint(model, seen["outputs"])
    if is_same is not False:
        return None if is_same is None else False
    now = fingerprint(model)
    del model  # only one need be in memory
    repeats_itself = has_fingerprint(build(), now)
    return True if repeats_itself else None


def _has_weights(model: Model, digest: str) -> bool | None:
    """Return whether a model has the digest that an earlier release stored, or None if unknown."""
    import torch

    from probekit.training.resume import tensors_digest

    architecture = None
    with suppress(ProbekitError):  # the user's own module has none
        architecture = model.architecture()
    state = {k: v for k, v in model.network.state_dict().items() if isinstance(v, torch.Tensor)}
    if tensors_digest(state, architecture) == digest:
        return True
    return None if migrations.may_be_converted(architecture or {}) else False


def _models_from_outside(task: Mapping[str, Any]) -> dict[str, Options]:
    """The sections whose model is loaded, or built by the user's code."""
    compare = task.get("compare", {})
    found = {"model": task.get("model"), "compare.model": compare.get("model")}
    found |= {f"compare.models.{i}": own for i, own in enumerate(compare.get("models", ()))}
    return {name: own for name, own in found.items() if own and own["kind"] in ("load", "python")}
