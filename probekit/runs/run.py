"""Runs a task into a run folder, going on from wherever an earlier attempt stopped."""

from __future__ import annotations

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from probekit.errors import ProbekitError, require_int, require_number
from probekit.files import PathLike, as_path, read_text
from probekit.reporting.record import FORMAT
from probekit.reporting.report import save_results
from probekit.runs.folder import TASK_FILE, claimed, is_finished
from probekit.runs.stage import ANALYSES, LEARNED_PROCESS, PREPARATIONS, Run
from probekit.runs.task import Task, stage
from probekit.runs.task_files import read_toml

if TYPE_CHECKING:
    from probekit.processes.process import Process


def run_task(
    task: Task,
    folder: PathLike,
    *,
    overwrite: bool = False,
    device: str | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Run a resolved task, unless the folder holds it finished. Returns its results.json."""
    folder = as_path(folder)
    _require_work(task)
    if device is not None:
        from probekit.models.devices import resolve_device

        resolve_device(device)
    with claimed(folder, task, overwrite):
        if not is_finished(folder):
            _execute(Run(task, folder, device, progress))
        return read_results(folder)


def rehearse(task: Task) -> None:
    """Raise whatever mistake in a resolved task can show without its long work."""
    _require_work(task)
    with TemporaryDirectory() as scratch:
        run = Run(task, Path(scratch), "cpu", progress=False)
        for section in PREPARATIONS:
            if section == "fit_hmm" and section in task:
                return  # the rest needs the learned process
            if section in task:
                _execute_section(run, section)
        _check(run)
        if "train" in task:
            require_int("train.steps", task["train"].get("steps", 1))
            require_number("train.learning_rate", task["train"].get("learning_rate", 0))
            # At a rate of 0, since to diverge is a finding and not a mistake.
            one_step = {"steps": 1, "learning_rate": 0.0, "checkpoints": 0}
            stage("train").execute(run, task["train"] | one_step)


def read_results(folder: PathLike) -> dict[str, Any]:
    path = Path(folder) / "results.json"
    try:
        record = dict(json.loads(read_text(path, 2**30)))
    except (json.JSONDecodeError, TypeError) as error:
        raise ProbekitError(f"{path} is damaged. Delete it, and run the task again.") from error
    if record.get("format") != FORMAT:
        raise ProbekitError(f"{path} has format {record.get('format')!r}. Upgrade probekit.")
    return record


def process_of(folder: Path) -> Process | None:
    """The process of a run folder, or None if it is not one."""
    from probekit.process_files.specs import build_process

    if (folder / LEARNED_PROCESS).is_file() and (folder / TASK_FILE).is_file():
        return build_process(folder / LEARNED_PROCESS)
    task = read_toml(folder / TASK_FILE) if (folder / TASK_FILE).is_file() else {}
    return build_process(task["process"], base=folder) if "process" in task else None


def _require_work(task: Task) -> None:
    if not task.keys() & {"train", "fit_hmm", *ANALYSES}:
        raise ProbekitError(
            "This task has nothing to run. Add a section such as [train] or [probe]."
        )


def _check(run: Run) -> None:
    for section, options in run.task.items():
        if section in ("train", *ANALYSES) and hasattr(stage(section), "check"):
            stage(section).check(run, dict(options))


def _execute(run: Run) -> None:
    task = run.task
    preparations = [section for section in PREPARATIONS if section in task]
    analyses = [section for section in task if section in ANALYSES]
    for section in preparations:
        _execute_section(run, section)
    _check(run)
    for section in ["train"] * ("train" in task) + analyses:
        _execute_section(run, section)
    order = [section for section in (*analyses, *preparations, "train") if section in run.results]
    results = {section: run.results[section] for section in order}
    save_results(run.folder, results, overwrite=True)


def _execute_section(run: Run, section: str) -> None:
    result = stage(section).execute(run, dict(run.task[section]))
    if result is not None:
        run.results[section] = result
