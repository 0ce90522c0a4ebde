"""The files that travel to a cluster's worker and back, as bytes by relative name."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from probekit.errors import ProbekitError
from probekit.files import read_file, write_file
from probekit.reporting.format_1 import TASK_FILE
from probekit.runs.inputs import input_files
from probekit.runs.task import Task

MAX_BYTES = 2_000_000_000
_RUN_FILE = re.compile(r"(\w[\w.-]*/)*\w[\w.-]*", re.ASCII)


Files = dict[str, bytes]


def travelling_inputs(task: Task) -> tuple[Path, ...]:
    """The task's input files, with the neighbours that loading them looks for."""
    from probekit.models.checkpoints.config_files import config_files_beside
    from probekit.models.checkpoints.folders import SUFFIXES

    files = set(input_files(task))
    for file in list(files):
        if file.suffix == ".py":
            files.update(file.parent.glob("*.py"))
        elif file.suffix == ".json":
            files.add(file.with_suffix(".safetensors"))
        elif file.suffix in SUFFIXES:
            files.update(config_files_beside(file))
    found = tuple(sorted(filter(Path.is_file, files)))
    _check_size(found, "The input files of this cell")
    return found


def pack_inputs(files: Iterable[Path]) -> Files:
    return {mirrored(file): read_file(file, MAX_BYTES) for file in files}


def mirrored(path: str | Path) -> str:
    """An absolute path as a relative one, so that files keep their places beside each other."""
    return Path(path).as_posix().replace(":", "").lstrip("/")


def pack_run(folder: Path, pattern: str = "**/*") -> Files:
    """All but task.toml, since each end keeps its own, with its own paths."""
    names = {file.relative_to(folder).as_posix(): file for file in folder.glob(pattern)}
    files = {name: file for name, file in names.items() if _is_run_file(name) and file.is_file()}
    _check_size(files.values(), "The files of this cell's run")
    return {name: read_file(file, MAX_BYTES) for name, file in files.items()}


def unpack_run(files: Mapping[str, bytes], folder: Path) -> None:
    """Write nothing unless every file belongs inside `folder`."""
    for name in files:
        if not (_is_run_file(name) and (folder / name).resolve().is_relative_to(folder.resolve())):
            raise ProbekitError(
                f"A worker sent back {name!r:.100}, which is not a file inside the cell's folder. "
                "Nothing of it was kept. Check the worker, and any links in that folder."
            )
    for name in sorted(files, key=lambda name: name == "results.json"):  # it marks a finished run
        write_file(folder / name, files[name])


def _is_run_file(name: object) -> bool:
    return isinstance(name, str) and bool(_RUN_FILE.fullmatch(name)) and name.lower() != TASK_FILE


def _check_size(files: Iterable[Path], what: str) -> None:
    size = sum(file.stat().st_size for file in files)
    if size > MAX_BYTES:
        raise ProbekitError(
            f"{what} take {size / 1e6:,.0f} MB, past the limit of {MAX_BYTES / 1e6:,.0f} MB "
            "for a cluster. Keep fewer checkpoints, or run this sweep without a scheduler."
        )
