"""The run folder: claimed by one command at a time, never taken from another run or the user."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import tomli_w
from filelock import FileLock, Timeout

from probekit.errors import ProbekitError
from probekit.files import PARTIAL_SUFFIX, read_text, write_file
from probekit.runs.inputs import input_files, inputs_digest
from probekit.runs.stage import LEARNED_PROCESS, SECTIONS
from probekit.runs.task import Task, resolve_task
from probekit.runs.task_files import MAX_TASK_BYTES, read_toml

TASK_FILE, LOCK_FILE = "task.toml", ".lock"
SWEEP_FILE = "sweep.toml"
_HEADER = "# The resolved task of this run, written by probekit.\n"
_INPUTS = "# Inputs: "
_REPORT = (
    "results.json",  # first: it marks a finished run
    "report.html",
    *(f"figures/{section}-*.{suffix}" for section in SECTIONS for suffix in ("png", "pdf")),
)
_TRAINING_FOLDERS = ("checkpoints", "checkpoints-seed-[0-9]*")
_TRAINING_FILES = ("resume.state", f"step-{'[0-9]' * 8}.safetensors", f"step-{'[0-9]' * 8}.json")
_WORK = (LEARNED_PROCESS, *(f"{a}/{b}" for a in _TRAINING_FOLDERS for b in _TRAINING_FILES))
HALF_WRITTEN = [f"{place}.*{PARTIAL_SUFFIX}" for place in ("", "*/")]
_LITTER = (LOCK_FILE, ".DS_Store", "Thumbs.db", "desktop.ini", ".gitkeep")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The lock is the system's, so it goes with a killed process."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / LOCK_FILE, timeout=0)
        lock.acquire()
    except Timeout:
        raise ProbekitError(
            f"Another probekit command is working in {folder}. Wait, or choose another --out."
        ) from None
    except OSError as error:
        raise ProbekitError(
            f"Could not use {folder} as a folder: {error.strerror or error}. Choose another --out."
        ) from error
    try:
        yield
    finally:
        lock.release()


@contextmanager
def claimed(folder: Path, task: Task, overwrite: bool) -> Iterator[None]:
    """Hold a folder that is empty, or that holds this same run, finished or not."""
    refuse = refuse_to_clear if overwrite else refuse_another
    refuse(folder, task)  # before the lock file can litter a folder of the user's
    with locked(folder):
        refuse(folder, task)
        if overwrite:
            clear(folder)
        remove(folder, HALF_WRITTEN)
        is_new = not (folder / TASK_FILE).exists()
        if is_new:
            write_file(folder / TASK_FILE, _HEADER + _inputs_line(task) + tomli_w.dumps(task))
        try:
            yield
        except ProbekitError:
            if is_new and contents(folder) == [TASK_FILE]:
                (folder / TASK_FILE).unlink()  # refused before any work: leave it free for the fix
            raise


def refuse_another(folder: Path, task: Task) -> None:
    names = contents(folder)
    if not names:
        return
    refuse_to_replace_own(folder / TASK_FILE, _HEADER)
    if TASK_FILE not in names:
        holds = f"files that are not a run's ({', '.join(names[:3])})"
    elif difference := _difference(_stored_task(folder), task):
        holds = f"another run ({difference})"
    elif _inputs_line(task) not in read_text(folder / TASK_FILE, MAX_TASK_BYTES):
        holds = "a run of this task on input files that have since changed"
    else:
        return
    raise ProbekitError(f"{folder} holds {holds}. Choose another --out, or pass --overwrite.")


def _stored_task(folder: Path) -> Task:
    stored = read_toml(folder / TASK_FILE)
    with suppress(ProbekitError):  # its inputs may be gone
        return resolve_task(stored, folder)  # a later release may have added keys
    return stored


def _difference(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> str | None:
    for key in {**old, **new}:
        a, b = old.get(key), new.get(key)
        if isinstance(a, dict) and isinstance(b, dict):
            if found := _difference(a, b, f"{prefix}{key}."):
                return found
        elif a != b and f"{prefix}{key}" != "description":
            return f"{prefix}{key} is {a!r:.40} there and {b!r:.40} here"
    return None


def _inputs_line(task: Task) -> str:
    """A digest of the files that the task names, so that changed data is another run."""
    return f"{_INPUTS}{inputs_digest(task)}\n\n"


def refuse_to_replace_own(path: Path, header: str) -> None:
    """Even --overwrite leaves a task file that the user wrote."""
    if path.exists() and not written_by_probekit(path, header):
        raise ProbekitError(
            f"{path} is a file of your own, and a run keeps its settings under that name. "
            "Choose another --out."
        )


def written_by_probekit(path: Path, header: str) -> bool:
    return path.is_file() and read_text(path, MAX_TASK_BYTES).startswith(header)


def refuse_to_clear(folder: Path, task: Task) -> None:
    """Refuse --overwrite, before anything is removed, where it would cost the user a file."""
    refuse_to_replace_own(folder / TASK_FILE, _HEADER)
    if (folder / SWEEP_FILE).exists() and (folder / "cells").is_dir():
        raise ProbekitError(f"{folder} holds a sweep. Choose another --out.")
    inputs = {file.resolve() for file in input_files(task)}
    products = _products(folder)
    for path in products:
        if path.resolve() in inputs:
            raise ProbekitError(
                f"This task reads {path}, which --overwrite would delete. Choose another --out."
            )
    for pattern in (LEARNED_PROCESS, *(f"{name}/[!.]*" for name in _TRAINING_FOLDERS)):
        if others := sorted(set(folder.glob(pattern)) - set(products)):
            raise ProbekitError(
                f"{others[0]} is a file of your own, where a run keeps its models. Move it, or "
                "choose another --out."
            )


def clear(folder: Path) -> None:
    """Remove what a run wrote, and nothing else."""
    for path in _products(folder):
        path.unlink()
    (folder / TASK_FILE).unlink(missing_ok=True)


def is_finished(folder: Path) -> bool:
    return all((folder / name).exists() for name in ("results.json", "report.html"))


def _products(folder: Path) -> list[Path]:
    """Checkpoints and processes are a run's only where a run has been."""
    patterns = (*_REPORT, *(_WORK if (folder / TASK_FILE).exists() else ()))
    return [path for pattern in patterns for path in folder.glob(pattern)]


def contents(folder: Path) -> list[str]:
    names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    return sorted(n for n in names if n not in _LITTER and not n.endswith(PARTIAL_SUFFIX))


def remove(folder: Path, patterns: Iterable[str]) -> None:
    for pattern in patterns:
        for path in folder.glob(pattern):
            path.unlink()
