"""Digests of what a result was made from, by which a stored one is known to be out of date.

They cover what the digest of the input files cannot: a task.toml that is itself the task being
run, and a model whose weights or config are in files that the task does not name.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from probekit.errors import ProbekitError, notify
from probekit.reporting.format_1 import TASK_FILE
from probekit.reporting.record import RESULTS_FILE, read_results
from probekit.runs.inputs import with_paths
from probekit.runs.stage import Options, Run
from probekit.runs.task import Task, stage
from probekit.runs.task_files import read_toml

if TYPE_CHECKING:
    from probekit.models.model import Model

MADE_FROM = "made_from"  # its key in the settings of the leading result


def task_digest(folder: Path) -> str:
    """Without paths, which may be mended after a move. The digest of the inputs covers them."""
    task = with_paths(read_toml(folder / TASK_FILE), lambda path: "") | {"description": ""}
    return hashlib.sha256(json.dumps(task, sort_keys=True, default=str).encode()).hexdigest()[:16]


def models_from_outside(task: Mapping[str, Any]) -> dict[str, Options]:
    """The sections whose model is loaded or built by the user's code."""
    found = {"model": task.get("model"), "compare.model": task.get("compare", {}).get("model")}
    return {name: own for name, own in found.items() if own and own["kind"] in ("load", "python")}


def note_model(run: Run, section: str, model: Model) -> None:
    """Call it before training. A Hugging Face name is too slow to open again for a check."""
    if "path" in models_from_outside(run.task).get(section, {}) and section not in run.made_from:
        run.made_from[section] = _model_digest(model)


def recorded(record: Mapping[str, Any]) -> dict[str, str | None]:
    """The digests in a results.json. The first release wrote none."""
    parts = (part for part in record.values() if isinstance(part, dict))
    return next((p["settings"][MADE_FROM] for p in parts if MADE_FROM in p.get("settings", {})), {})


def refuse_stale(runs: Iterable[tuple[Path, Task]]) -> None:
    """Refuse finished runs unless their tasks and models are as they were."""

    @cache  # the cells of a sweep share their models
    def built(options: str, seed: int) -> str | None:
        return _model_digest(stage("model").build(Run({"seed": seed}, Path()), json.loads(options)))

    for folder, task in runs:
        then = {}
        with suppress(ProbekitError):  # whatever reads the results says that they are damaged
            then = recorded(read_results(folder))
        if then and then.get("task") != task_digest(folder):
            raise ProbekitError(
                f"{folder / TASK_FILE} was edited after its results were saved. Undo that, choose "
                f"another --out, or pass --overwrite. If only analyses changed, delete "
                f"{RESULTS_FILE} instead, which keeps the training."
            )
        for section, options in models_from_outside(task).items():
            described, seed = json.dumps(options), task["seed"]
            if not then.get(section) or then[section] == built(described, seed):
                continue
            if built(described, seed) == built(described, seed ^ 1):
                raise ProbekitError(
                    f"{folder} holds a run of this task on a model that has since changed: "
                    f"[{section}] now gives other weights or another architecture. Choose another "
                    "--out, or pass --overwrite."
                )
            notify(f"[{section}] has random weights, so it cannot be checked for changes.")


def _model_digest(model: Model) -> str | None:
    """None for weights that cannot be read as plain bytes, as quantised or offloaded ones."""
    import torch

    from probekit.training.resume import tensors_digest

    architecture = None
    with suppress(ProbekitError):  # the user's own module has none
        architecture = model.architecture()
    state = {k: v for k, v in model.network.state_dict().items() if isinstance(v, torch.Tensor)}
    if not any(tensor.is_quantized for tensor in state.values()):
        with suppress(RuntimeError, TypeError, ValueError):
            return tensors_digest(state, architecture)
    return None
