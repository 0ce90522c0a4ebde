"""The run folder: claimed by one command at a time, and never taken from another run or the user."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import tomli_w
from filelock import FileLock, Timeout

from probekit.errors import ProbekitError
from probekit.reporting.files import PARTIAL_SUFFIX, read_text, write_file
from probekit.runs.catalogue import MAX_TASK_BYTES, read_toml
from probekit.runs.stage import SECTIONS
from probekit.runs.task import Task, resolve_task

TASK_FILE, LOCK_FILE, LEARNED_PROCESS = "task.toml", ".lock", "process.npz"
_HEADER = "# The resolved task of this run, written by probekit.\n"
_INPUTS = "# Inputs: "
_PRODUCTS = (
    "results.json",  # first: it marks a finished run
    "report.html",
    LEARNED_PROCESS,
    "checkpoints*/resume.state",
    "checkpoints*/step-*.safetensors",
    "checkpoints*/step-*.json",
    *(f"figures/{section}-*.{suffix}" for section in SECTIONS for suffix in ("png", "pdf")),
)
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
            f"Another probekit command is working in {folder}. Wait for it, or choose another --out."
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
    if not overwrite:
        _refuse_another(folder, task)  # before the lock file can litter a folder of the user's
    with locked(folder):
        if overwrite:
            _remove(folder, _PRODUCTS)
        else:
            _refuse_another(folder, task)
        _remove(folder, [f"{place}.*{PARTIAL_SUFFIX}" for place in ("", "*/")])
        is_new = overwrite or not (folder / TASK_FILE).exists()
        if is_new:
            write_file(folder / TASK_FILE, _HEADER + _inputs_line(task) + tomli_w.dumps(task))
        try:
            yield
        except ProbekitError:
            if is_new and _contents(folder) == [TASK_FILE]:
                (folder / TASK_FILE).unlink()  # refused before any work: leave it free for the fix
            raise


def _refuse_another(folder: Path, task: Task) -> None:
    contents = _contents(folder)
    if not contents:
        return
    text = read_text(folder / TASK_FILE, MAX_TASK_BYTES) if TASK_FILE in contents else ""
    if not text.startswith(_HEADER):
        holds = f"files that are not a run's ({', '.join(contents[:3])})"
    elif difference := _difference(_stored_task(folder), task):
        holds = f"another run ({difference})"
    elif _inputs_line(task) not in text:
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
    digest = hashlib.sha256()
    for path in _paths(task):
        with suppress(OSError), Path(path).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return f"{_INPUTS}{digest.hexdigest()[:16]}\n\n"


def _paths(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and isinstance(value.get("path"), str):
        yield value["path"]
    children = [value[key] for key in sorted(value)] if isinstance(value, dict) else value
    for child in children if isinstance(children, list) else ():
        yield from _paths(child)


def _contents(folder: Path) -> list[str]:
    names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    return sorted(n for n in names if n not in _LITTER and not n.endswith(PARTIAL_SUFFIX))


def _remove(folder: Path, patterns: Iterable[str]) -> None:
    for pattern in patterns:
        for path in folder.glob(pattern):
            path.unlink()
