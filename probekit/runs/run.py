"""Runs a task into a run folder, going on from wherever an earlier attempt stopped."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from probekit.data.holdout import ignoring_copies
from probekit.errors import AnotherTrainingRun, ProbekitError, require_int, require_number
from probekit.files import PathLike, as_path
from probekit.reporting.format_1 import TASK_FILE
from probekit.reporting.record import RESULTS_FILE, read_results
from probekit.runs.analysis_table import ANALYSES
from probekit.runs.folder import claimed, is_finished
from probekit.runs.made_from import (
    MADE_FROM,
    models_from_outside,
    recorded,
    refuse_stale,
    task_digest,
)
from probekit.runs.stage import LEARNED_PROCESS, PREPARATIONS, Run
from probekit.runs.task import Task, stage
from probekit.runs.task_files import read_toml

if TYPE_CHECKING:
    from probekit.processes.process import Process
    from probekit.reporting.result import Result


def run_task(
    task: Task,
    folder: PathLike,
    *,
    overwrite: bool = False,
    device: str | None = None,
    progress: bool = True,
    say: Callable[[str], None] = lambda line: None,
) -> dict[str, Any]:
    """Run a resolved task, unless the folder holds it finished. Returns its results.json.

    `say` is told what data was read, and when the result is a stored one.
    """
    folder = as_path(folder)
    _require_work(task)
    if device is not None:
        from probekit.models.devices import resolve_device

        resolve_device(device)
    with claimed(folder, task, overwrite) as output:
        if is_finished(output.path):
            record = read_results(output.path)
            refuse_stale([(output.path, task)])
            say(_stored_note(output.path, task, record))
            return record
        run = Run(task, output.path, device, progress, say=say)
        run.made_from["task"] = task_digest(output.path)
        output.save(_resume(run))
        return read_results(output.path)


def rehearse(task: Task, say: Callable[[str], None] = lambda line: None) -> None:
    """Raise whatever mistake in a resolved task can show without its long work."""
    _require_work(task)
    with TemporaryDirectory() as scratch:
        run = Run(task, Path(scratch), "cpu", progress=False, say=say)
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


def process_of(folder: Path) -> Process | None:
    """The process of a run folder, or None if it is not one."""
    from probekit.process_files.specs import build_process

    task = read_toml(folder / TASK_FILE) if (folder / TASK_FILE).is_file() else {}
    if "fit_hmm" in task and (folder / LEARNED_PROCESS).is_file():
        return build_process(folder / LEARNED_PROCESS)
    return build_process(task["process"], base=folder) if "process" in task else None


def _stored_note(folder: Path, task: Task, record: dict[str, Any]) -> str:
    saved = datetime.fromtimestamp((folder / RESULTS_FILE).stat().st_mtime).astimezone()
    note = f"This is a stored result, saved on {saved:%Y-%m-%d at %H:%M}. Nothing was run."
    if not all(map(recorded(record).get, models_from_outside(task))):
        note += " The model's weights were not read again, and may have changed since."
    return f"{note} --overwrite runs the task again."


def _require_work(task: Task) -> None:
    if not task.keys() & {"train", "fit_hmm", *ANALYSES}:
        raise ProbekitError(
            "This task has nothing to run. Add a section such as [train] or [probe]."
        )


def _check(run: Run) -> None:
    for section, options in run.task.items():
        if section in ("train", *ANALYSES) and hasattr(stage(section), "check"):
            stage(section).check(run, dict(options))


def _resume(run: Run) -> dict[str, Result]:
    """Training that began on a split which ignored copies can go on only with that split."""
    try:
        return _execute(replace(run, results={}, notes=[]))
    except AnotherTrainingRun:
        if not run.task.keys() & {"data", "fit_hmm"}:
            raise
    run.notes.append(
        "This run began with a split that lets copies of a sequence be both trained on and held "
        "back, and has kept it, so figures on held-back data may be too good. --overwrite starts "
        "again with copies kept together."
    )
    with ignoring_copies():
        return _execute(replace(run, say=lambda line: None))


def _execute(run: Run) -> dict[str, Result]:
    task = run.task
    preparations = [section for section in PREPARATIONS if section in task]
    analyses = [section for section in task if section in ANALYSES]
    for section in preparations:
        _execute_section(run, section)
    _check(run)
    for section in ["train"] * ("train" in task) + analyses:
        _execute_section(run, section)
    order = [section for section in (*analyses, *preparations, "train") if section in run.results]
    first = run.results[order[0]]
    run.results[order[0]] = replace(
        first,
        warnings=(*first.warnings, *run.notes),
        settings={**first.settings, MADE_FROM: run.made_from},
    )
    return {section: run.results[section] for section in order}


def _execute_section(run: Run, section: str) -> None:
    result = stage(section).execute(run, dict(run.task[section]))
    if result is not None:
        run.results[section] = result
