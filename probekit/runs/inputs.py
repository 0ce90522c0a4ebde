"""The user's files that a task reads."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from probekit.errors import ProbekitError

_PATH_KEYS = ("path", "config", "labels", "groups", "tokens", "untrained")


def with_paths(value: Any, change: Callable[[str], str], key: str = "") -> Any:
    """A copy of a task, or of its part under `key`, with each path passed through `change`."""
    if isinstance(value, dict):
        return {name: with_paths(value[name], change, name) for name in value}
    if isinstance(value, list):
        own = key if key.rpartition(".")[2] == "untrained" else ""  # the one list of paths
        return [with_paths(item, change, own) for item in value]
    is_path = isinstance(value, str) and key.rpartition(".")[2] in _PATH_KEYS
    return change(value) if is_path else value


def named_paths(task: Any) -> list[Path]:
    """Every path that a task names itself."""
    found: list[str] = []

    def note(path: str) -> str:
        found.append(path)
        return path

    with_paths(task, note)
    return [Path(path) for path in sorted(set(found))]


def input_files(task: Any) -> list[Path]:
    """The files that a resolved task names, itself or through a folder or a process file."""
    files = {file for path in named_paths(task) for file in _files_at(path)}
    waiting, seen = named_paths(task.get("process")), set()
    while waiting:
        path = waiting.pop()
        if path.is_file() and path.resolve() not in seen:
            seen.add(path.resolve())
            files.add(path)
            waiting += _named_by_process_file(path)
    return sorted(files)


def inputs_digest(task: Any) -> str:
    """A digest of the contents of the task's input files."""
    digest = hashlib.sha256()
    for file in input_files(task):
        with suppress(OSError):  # whatever reads it says what is wrong
            status = file.stat()
            digest.update(_file_digest(file, status.st_size, status.st_ctime_ns))
    return digest.hexdigest()[:16]


@lru_cache(maxsize=4096)  # the cells of a sweep share their inputs
def _file_digest(path: Path, size: int, changed: int) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _files_at(path: Path) -> Iterator[Path]:
    """The file itself, or for a folder the files in it and in its checkpoints/."""
    with suppress(OSError):
        found = [*path.glob("[!.]*"), *path.glob("checkpoints/[!.]*")] if path.is_dir() else [path]
        yield from filter(Path.is_file, found)


def _named_by_process_file(path: Path) -> list[Path]:
    """The paths of the other process files that a process file names."""
    from probekit.data.process_documents import read_document
    from probekit.process_files.specs import resolved_spec

    try:
        return named_paths(resolved_spec(read_document(path), base=path.parent))
    except ProbekitError:  # building the process says what is wrong
        return []
