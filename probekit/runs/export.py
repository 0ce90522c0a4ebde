"""`probekit sample`: writes a task's sequences and beliefs as an .npz file."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from probekit.errors import ProbekitError, require_choice
from probekit.files import refuse_to_overwrite, write_file
from probekit.process_files.specs import KINDS, build_process
from probekit.runs.stage import SECTIONS
from probekit.runs.task import anchored, builtin_tasks, find_task, overridden, read_toml


def export_sample(
    source: str,
    path: Path,
    n: int,
    length: int | None,
    seed: int | None,
    overrides: Mapping[str, Any],
    overwrite: bool,
) -> dict[str, tuple[int, ...]]:
    """Sample the process of a task, or a bare process. Returns the shape of each array written."""
    if path.suffix.lower() != ".npz":
        raise ProbekitError(f"The sample is a NumPy archive, so {path} must end in .npz.")
    refuse_to_overwrite(path, overwrite)
    task, base = _task(source)
    for key in overrides:
        require_choice("key for a sample", key.split(".")[0], ("process", "seed"))
    task = overridden(task, anchored(overrides, Path()))
    if "process" not in task:
        raise ProbekitError(f"{source} has no [process] to sample from.")
    process = build_process(task["process"], base=base)
    if length is None:
        model = task.get("model", {})
        context = model.get("n_ctx", 10) if model.get("kind") == "transformer" else 16
        length = task.get("train", {}).get("length", context)
    arrays = vars(process.sample(n, length, task.get("seed", 0) if seed is None else seed))
    names: dict[str, Any] = {
        "symbols": np.array(process.symbols),
        "states": np.array(process.states),
    }
    archive = io.BytesIO()
    np.savez(archive, **arrays, **names)
    write_file(path, archive.getvalue())
    return {name: array.shape for name, array in arrays.items()}


def _task(source: str) -> tuple[dict[str, Any], Path]:
    """The task that `source` names, and its folder. A bare process is a task with nothing else."""
    is_name = source.replace("-", "_").isidentifier() and source.islower() and source not in KINDS
    if is_name or source in builtin_tasks() or source.endswith(".toml") or Path(source).is_dir():
        file = find_task(source)
        task = read_toml(file)
        if task.keys() & SECTIONS:
            return task, file.parent
    return {"process": source}, Path()
