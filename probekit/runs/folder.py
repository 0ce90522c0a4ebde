"""The run folder: never taken from another run or the user, and replaced only by a finished run."""

import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import tomli_w

from probekit import migrations
from probekit.errors import ProbekitError
from probekit.files import PARTIAL_SUFFIX, PathLike, as_path, read_text
from probekit.reporting.folder import (
    STATE,
    SWEEP_FILE,
    TASK_FILE,
    TASK_HEADER,
    OutputFolder,
    locked,
)
from probekit.reporting.record import RESULTS_FILE, read_results
from probekit.reporting.report import REPORT_FILE
from probekit.reporting.storage import STORED_FILE
from probekit.runs.inputs import input_files, inputs_digest
from probekit.runs.made_from import stored_record
from probekit.runs.stage import LEARNED_PROCESS, WITH_RESULTS, Options
from probekit.runs.task import MAX_TASK_BYTES, Task, read_toml, resolve_task, stage

REPLACEMENT = f"{STATE}/replacement"
_NEEDED = (TASK_FILE, RESULTS_FILE, REPORT_FILE)
_MODELS = (LEARNED_PROCESS, "checkpoints/[!.]*", "checkpoints-seed-[0-9]*/[!.]*")
_READING_KEYS = ("format", "label_format", "skip_rows", "separator", "unit")
_LITTER = (STATE, ".lock", ".DS_Store", "Thumbs.db", "desktop.ini", ".gitkeep")


@contextmanager
def claimed(path: Path, task: Task, overwrite: bool) -> Iterator[OutputFolder]:
    """Hold a folder for a run. It is empty, or holds this same run, finished or not."""
    with locked(path, "run") as folder:
        if is_replacing(folder, overwrite, lambda place: _holds(place, task)):
            refuse_to_replace(folder, task)
            with (
                replacement(folder, folder.written, overwrite, is_finished) as place,
                claimed(place, task, overwrite=False) as inner,
            ):
                yield inner
            return
        if overwrite:
            refuse_to_replace(folder, task)
        else:
            refuse_another(folder, task)
        is_new = TASK_FILE not in folder.written
        if is_new or (_difference(_stored_task(path), task) and not is_finished(path)):
            folder.write(TASK_FILE, TASK_HEADER + _inputs_line(task) + tomli_w.dumps(task))
        try:
            yield folder
        except ProbekitError:
            if folder.written == {TASK_FILE}:
                folder.forget(TASK_FILE)  # refused before any work: leave it free for the fix
            raise


def is_replacing(folder: OutputFolder, overwrite: bool, is_same: Callable[[Path], bool]) -> bool:
    """Whether this command replaces earlier work, or goes on with a replacement that stopped."""
    place = folder.path / REPLACEMENT
    is_stopped = any((place / name).is_file() for name in (TASK_FILE, SWEEP_FILE))
    if overwrite:
        return bool(folder.written) or is_stopped
    if is_same(place):
        return True
    if is_stopped and not folder.written:  # going on with it later would replace this work
        raise ProbekitError(
            f"{place} holds other work that was stopped. Run its command again to go on with it, "
            "choose another --out, or pass --overwrite."
        )
    return False


@contextmanager
def replacement(
    folder: OutputFolder, earlier: Collection[str], afresh: bool, has_result: Callable[[Path], bool]
) -> Iterator[Path]:
    """A place to work in, whose files replace those named `earlier` if it ends with a result."""
    place, stopped = folder.path / REPLACEMENT, folder.path / f"{REPLACEMENT}-stopped"
    shutil.rmtree(stopped, ignore_errors=True)
    if afresh and place.exists():
        place.rename(stopped)
    try:
        yield place
    finally:
        if stopped.exists() and not place.exists():  # the request was refused
            stopped.rename(place)
        shutil.rmtree(stopped, ignore_errors=True)
    if has_result(place):
        folder.replace(earlier, place)


def refuse_another(folder: OutputFolder, task: Task) -> None:
    """Refuse a folder that holds anything but this run."""
    path, names = folder.path, contents(folder.path)
    if not names:
        return
    folder.refuse_users_files([TASK_FILE])
    if TASK_FILE not in names:
        holds = f"files that are not a run's ({', '.join(names[:3])})"
    elif difference := _difference(_resumable_as(path, task), task):
        holds = f"another run ({difference})"
    elif not _holds(path, task):
        holds = "a run of this task on input files that have since changed"
    else:
        folder.refuse_users_files([*_NEEDED, LEARNED_PROCESS] if "fit_hmm" in task else _NEEDED)
        refuse_replaced_results(folder, task.keys() & WITH_RESULTS)
        return
    raise ProbekitError(f"{path} holds {holds}. Choose another --out, or pass --overwrite.")


def refuse_replaced_results(folder: OutputFolder, sections: Collection[str]) -> None:
    """Refuse a folder where another command has saved its results over this command's."""
    if RESULTS_FILE not in folder.written:
        return
    is_ours = folder.saved_by == folder.command
    if folder.saved_by is None:  # only a run notes what it was made from, though not at first
        has_them = read_results(folder.path).keys() >= set(sections)
        is_ours = has_them or (folder.command == "run" and bool(stored_record(folder.path)))
    if not is_ours:
        raise ProbekitError(
            f"{folder.path} holds results that another command saved over this {folder.command}'s. "
            f"Copy what you want of them, delete {RESULTS_FILE}, and run again. Training is kept."
        )


def refuse_to_replace(folder: OutputFolder, task: Task) -> None:
    """Refuse --overwrite where it would cost the user a file."""
    if SWEEP_FILE in folder.written:
        raise ProbekitError(f"{folder.path} holds a sweep. Choose another --out.")
    refuse_to_lose_inputs(folder.path, folder.written, [task])
    folder.refuse_users_files([*_NEEDED, *_MODELS])


def refuse_to_lose_inputs(path: Path, earlier: Collection[str], tasks: Iterable[Task]) -> None:
    """Refuse to replace the files named `earlier` if one of the tasks reads any of them."""
    inputs = {file.resolve() for task in tasks for file in input_files(task)}
    for name in sorted(earlier):
        if (path / name).resolve() in inputs:
            raise ProbekitError(
                f"This task reads {path / name}, which --overwrite would delete. Choose another "
                "--out."
            )


def is_finished(path: Path) -> bool:
    """Whether the folder has the results of a whole run, and not of one that failed part way."""
    has_results = all((path / name).exists() for name in (RESULTS_FILE, REPORT_FILE))
    return has_results and not stored_record(path).get("unfinished")


def stored_process(folder: PathLike) -> Options | None:
    """The [process] section that gives a run folder's process, or None if it has none."""
    path = as_path(folder)
    task = read_toml(path / TASK_FILE) if (path / TASK_FILE).is_file() else {}
    if "fit_hmm" in task and (path / LEARNED_PROCESS).is_file():
        return stage("process").resolve(LEARNED_PROCESS, path)
    return stage("process").resolve(task["process"], path) if "process" in task else None


def contents(path: Path) -> list[str]:
    """The names in a folder, apart from bookkeeping and what file managers leave behind."""
    names = [file.name for file in path.iterdir()]
    return sorted(n for n in names if n not in _LITTER and not n.endswith(PARTIAL_SUFFIX))


def _holds(path: Path, task: Task) -> bool:
    """Whether the folder holds a run of this task, on the same input files."""
    return (
        (path / TASK_FILE).is_file()
        and not _difference(_resumable_as(path, task), task)
        and _inputs_line(task) in read_text(path / TASK_FILE, MAX_TASK_BYTES)
    )


def _stored_task(path: Path) -> Task:
    stored = read_toml(path / TASK_FILE)
    with suppress(ProbekitError):  # its inputs may be gone
        return resolve_task(stored, path)  # a later release may have added keys
    return stored


def _resumable_as(path: Path, task: Task) -> Task:
    """Return the folder's task, changed to agree with `task` where an upgrade explains the change.

    An earlier release filled in other defaults, and guessed how to read files that now need an
    option. Only an unfinished run takes such an option, and training refuses other sequences.
    """
    stored = _stored_task(path)
    if not (path / STORED_FILE).exists():
        stored = migrations.without_earlier_defaults(stored, task)
    if "data" in stored and not is_finished(path):
        stored["data"] |= {k: v for k, v in task.get("data", {}).items() if k in _READING_KEYS}
    return stored


def _difference(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> str | None:
    """The first key in which two tasks differ, with both its values, in words."""
    for key in {**old, **new}:
        a, b = old.get(key), new.get(key)
        if isinstance(a, dict) and isinstance(b, dict):
            if found := _difference(a, b, f"{prefix}{key}."):
                return found
        elif a != b and f"{prefix}{key}" != "description":
            # A path is shown whole, since two may differ anywhere.
            there, here = (repr(x) if isinstance(x, str) else f"{x!r:.40}" for x in (a, b))
            return f"{prefix}{key} is {there} there and {here} here"
    return None


def _inputs_line(task: Task) -> str:
    """A digest of the files that the task names, so that changed data is another run."""
    return f"# Inputs: {inputs_digest(task)}\n\n"
