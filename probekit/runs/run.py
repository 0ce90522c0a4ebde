"""Carries out a task: in memory for a command, or in a run folder, where it can be resumed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from probekit.errors import AnotherTrainingRun, ProbekitError, require_int, require_number
from probekit.files import PathLike, as_path
from probekit.reporting.folder import OutputFolder
from probekit.reporting.record import RESULTS_FILE, read_results
from probekit.runs.analysis_table import ANALYSES
from probekit.runs.folder import claimed, is_finished
from probekit.runs.made_from import MADE_FROM, made_from, refuse_stale, stored_record, task_digest
from probekit.runs.stage import PREPARATIONS, WITH_RESULTS, Run
from probekit.runs.task import Task, stage

if TYPE_CHECKING:
    from probekit.reporting.result import Result


def run_task(
    task: Task,
    folder: PathLike,
    *,
    overwrite: bool = False,
    device: str | None = None,
    progress: bool = True,
    say: Callable[[str], None] = lambda line: None,
    show: Callable[[Path], None] = lambda folder: None,
) -> dict[str, Any]:
    """Run a resolved task, unless the folder holds it finished. Returns its results.json.

    Args:
        say: Is told what data was read, and when the result is a stored one.
        show: Is called with the folder that holds the results. If a section fails after others
            have finished, theirs are saved and shown before the error is raised.
    """
    folder = as_path(folder)
    _require_work(task)
    if device is not None:
        from probekit.models.devices import resolve_device

        resolve_device(device)
    with claimed(folder, task, overwrite) as output:
        if is_finished(output.path):
            read_results(output.path)  # it refuses a damaged file
            refuse_stale([(output.path, task)])
            saved = datetime.fromtimestamp((output.path / RESULTS_FILE).stat().st_mtime)
            say(
                f"This is a stored result, saved on {saved:%Y-%m-%d at %H:%M}. Nothing was run. "
                "--overwrite runs the task again."
            )
        else:
            _run_in(output, Run(task, output.path, device, progress, say, output.record), show)
    show(folder)
    return read_results(folder)


def _run_in(output: OutputFolder, run: Run, show: Callable[[Path], None]) -> None:
    digest = task_digest(output.path)
    # A whole result may be here without its report, and part of one must not replace it.
    has_whole = RESULTS_FILE in output.written and not stored_record(output.path).get("unfinished")

    def save(run: Run, is_whole: bool) -> None:
        if is_whole or not has_whole:
            output.save(results_of(run, {MADE_FROM: made_from(run, digest, is_whole)}))
        if not (is_whole or has_whole):
            show(output.path)

    execute(run, save)


def execute(run: Run, save: Callable[[Run, bool], None]) -> None:
    """Run every section, and then `save`, which is told whether the run is whole.

    If a section fails, the results of those before it are still saved.
    """
    try:
        _resume(run)
    except Exception as error:
        if run.results:
            missing = [f"[{s}]" for s in run.task if s in WITH_RESULTS and s not in run.results]
            lack = f", so there is no result for {', '.join(missing)}" if missing else ""
            run.notes.append(f"The work ended with an error{lack}: {error}")
            save(run, False)
        raise
    save(run, True)


def results_of(run: Run, settings: dict[str, Any] | None = None) -> dict[str, Result]:
    """The results by section, the analyses first. The first gets the run's notes and `settings`."""
    order = [*_analyses(run.task), "fit_hmm", "train"]
    results = {section: run.results[section] for section in order if section in run.results}
    section, first = next(iter(results.items()))
    warnings = tuple(dict.fromkeys([*first.warnings, *run.notes]))
    settings = {**first.settings, **(settings or {})}
    return results | {section: replace(first, warnings=warnings, settings=settings)}


def rehearse(task: Task, say: Callable[[str], None] = lambda line: None) -> None:
    """Raise whatever mistake in a resolved task can show without its long work."""
    _require_work(task)
    run = Run(task, device="cpu", progress=False, say=say)
    if _needing_extraction(task):
        _prepare(run, ["model"])
        _plan(run, "extract")
        return  # the rest needs the process that this finds
    if "fit_hmm" in task:
        _prepare(run, ["process", "data"])
        return  # likewise
    _prepare(run, PREPARATIONS)
    for section in _analyses(task):
        _plan(run, section)
    if "train" in task:
        require_int("train.steps", task["train"].get("steps", 1))
        require_number("train.learning_rate", task["train"].get("learning_rate", 0))
        # At a rate of 0, since to diverge is a finding and not a mistake.
        one_step = {"steps": 1, "learning_rate": 0.0, "checkpoints": 0}
        stage("train").execute(run, **task["train"] | one_step)


def _require_work(task: Task) -> None:
    if not task.keys() & WITH_RESULTS:
        raise ProbekitError(
            "This task has nothing to run. Add a section such as [train] or [probe]."
        )


def _resume(run: Run) -> None:
    """Run the sections. Training that began on a split which ignored copies keeps that split."""
    fresh = vars(replace(run, results={}, notes=[], say=lambda line: None))
    try:
        return _run_sections(run)
    except AnotherTrainingRun:
        if not run.task.keys() & {"data", "fit_hmm"}:
            raise
    vars(run).update(fresh, ignores_copies=True)
    _run_sections(run)
    run.notes.append(
        "This run began with a split that lets copies of a sequence be both trained on and held "
        "back, and has kept it, so figures on held-back data may be too good. --overwrite starts "
        "again with copies kept together."
    )


def _run_sections(run: Run) -> None:
    waiting = _analyses(run.task)
    if dependants := _needing_extraction(run.task):
        _prepare(run, ["model"])
        _extract_process(run, dependants)
        left_out = ["extract"] if run.process is not None else ["extract", *dependants]
        waiting = [section for section in waiting if section not in left_out]
        _prepare(run, ["data"])
    else:
        _prepare(run, PREPARATIONS)
    # Everything is planned once before any long work, so that a mistake shows at once. The plans
    # are then dropped, since each holds its rows, and training changes the model.
    for section in waiting if "train" in run.task else waiting[1:]:
        _plan(run, section)
    _prepare(run, ["train"])
    for section in waiting:
        run.results[section] = _plan(run, section).run()


def _prepare(run: Run, sections: Iterable[str]) -> None:
    """Execute those of `sections` that the task has."""
    for section in sections:
        if section in run.task:
            stage(section).execute(run, **run.task[section])


def _plan(run: Run, section: str) -> Any:
    return stage(section).plan(run, **run.task[section])


def _analyses(task: Mapping[str, Any]) -> list[str]:
    return [section for section in task if section in ANALYSES]


def _needing_extraction(task: Mapping[str, Any]) -> list[str]:
    """The analyses that will use the process that [extract] finds, for want of any other."""
    has_labels = "texts" in task or task.get("data", {}).keys() & {"labels", "label_column"}
    if "extract" not in task or task.keys() & {"process", "fit_hmm", "train"} or has_labels:
        return []
    return [section for section in _analyses(task) if ANALYSES[section].needs_process]


def _extract_process(run: Run, dependants: list[str]) -> None:
    """Run [extract], and make what it finds the run's process, if that has a state to read."""
    from probekit.evidence.sources import split_concat

    for section in dependants:
        run.needed_model().resolve_sites(split_concat(run.task[section].get("sites"))[0])
    try:
        extraction = _plan(run, "extract")
    except ProbekitError as error:
        raise ProbekitError(
            f"With no process named, one is read from the model's predictions. {error} Or say "
            "which it was trained on, as in --process mess3."
        ) from error
    found = run.results["extract"] = extraction.run()
    if found.process is None or found.n_states == 1:
        why = "There is no state to probe for, so nothing was probed. --process names one."
        run.results["extract"] = replace(found, summary=f"{found.summary}\n{why}")
        return
    run.process = found.process
    # The process was checked against the model only as far as this length.
    length = {"length": found.settings["length"]}
    run.task = {**run.task, **{section: length | run.task[section] for section in dependants}}
