"""The one way to write into a folder: lock it, record what is written, and replace only that.

    with output_folder(path, overwrite) as folder:  # refuses here, before the work
        folder.save([analysis()])

All the bookkeeping is in the subfolder .probekit. New files are finished there and then renamed
into place, while those that they replace wait there. A replacement that is cut short is undone, at
once or by the next command.
"""

import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatchcase
from itertools import count
from pathlib import Path, PurePath
from typing import Any

from filelock import FileLock, Timeout

from probekit.errors import ProbekitError, notify
from probekit.files import (
    PARTIAL_SUFFIX,
    PathLike,
    as_path,
    refuse_to_overwrite,
    write_file,
)
from probekit.migrations import recognised_files
from probekit.reporting.record import RESULTS_FILE
from probekit.reporting.report import REPORT_FILE, Reportable, write_report
from probekit.reporting.storage import STORED_FILE

TASK_FILE, TASK_HEADER = "task.toml", "# The resolved task of this run, written by probekit.\n"
SWEEP_FILE, SWEEP_HEADER = "sweep.toml", "# The sweep of this folder, written by probekit.\n"
STATE = ".probekit"
RECORD, LOCK = f"{STATE}/written", f"{STATE}/lock"
_NEW, _OLD = f"{STATE}/new", f"{STATE}/old"
_REPORT = (RESULTS_FILE, REPORT_FILE, STORED_FILE, "figures/*")


@contextmanager
def output_folder(
    path: PathLike, overwrite: bool, extra_files: Collection[str] = ()
) -> Iterator["OutputFolder"]:
    """Hold a folder to save results in, or refuse one where saving would cost something.

    `extra_files` has the names, or glob patterns, of what the results write beside their report.
    """
    with locked(path, "result") as folder:
        patterns = (RESULTS_FILE, REPORT_FILE, *extra_files)
        folder.refuse_users_files(patterns)
        if "process.npz" in extra_files and _learns_its_process(folder):
            raise ProbekitError(
                f"{folder.path} holds a run whose process.npz is the process of its models and "
                "analyses. Choose another --out."
            )
        for file in (file for pattern in patterns for file in folder.path.glob(pattern)):
            refuse_to_overwrite(file, overwrite)
        yield folder


@contextmanager
def locked(path: PathLike, command: str) -> Iterator["OutputFolder"]:
    """Hold a folder, whatever is in it. One in which nothing is written is left as it was found.

    The lock is the system's, so it goes with a killed process.
    """
    path = as_path(path)
    with ExitStack() as stack:
        try:
            made = [place for place in (path, *path.parents) if not place.exists()]
            (path / STATE).mkdir(parents=True, exist_ok=True)
            stack.callback(_remove_empty, [path / STATE, *made])
            stack.enter_context(FileLock(path / LOCK, timeout=0))
            stack.callback(_remove_lock_if_alone, path)
            folder = OutputFolder(path, command)
        except Timeout:
            raise ProbekitError(
                f"Another probekit command is working in {path}. Wait, or choose another --out."
            ) from None
        except OSError as error:
            raise ProbekitError(
                f"Could not use {path} as a folder: {error.strerror or error}. Choose another "
                "--out."
            ) from error
        yield folder


class OutputFolder:
    """A locked folder. A file is probekit's if `save` or `write` wrote it, or `record` noted it.

    Attributes:
        written: The files that probekit wrote here, by relative name.
        saved_by: The kind of command that saved the results, where that is known.
    """

    def __init__(self, path: Path, command: str) -> None:
        self.path, self.command = path, command
        record = _read_record(path)
        self.saved_by: str | None = record.get("saved_by")
        self.written = set(record["files"] if record else recognised_files(path))
        if "replacing" in record:
            self._undo(**record["replacing"])
        self._tidy()
        self.written = {name for name in self.written if (path / name).is_file()}
        for place in {
            PurePath(STATE),
            *(PurePath(name).parent for name in record.get("files", ())),
        }:
            for file in (path / place).glob(f".*.{'[0-9a-f]' * 8}{PARTIAL_SUFFIX}"):
                file.unlink()

    def refuse_users_files(self, patterns: Iterable[str]) -> None:
        """Refuse a folder where a file of the user's has a name that is needed."""
        for file in (file for pattern in patterns for file in sorted(self.path.glob(pattern))):
            if file.relative_to(self.path).as_posix() not in self.written:
                raise ProbekitError(
                    f"{file} is a file of your own, and already exists where probekit would write "
                    "one. Move it, or choose another --out."
                )
        for place in (self.path, self.path / "figures"):
            if place.exists() and not (place.is_dir() and os.access(place, os.W_OK)):
                raise ProbekitError(f"Could not use {place} as a folder. Choose another --out.")

    def write(self, name: str, content: bytes | str) -> None:
        """Write a file in the folder, and record it as probekit's."""
        self.record(self.path / name)
        write_file(self.path / name, content)

    def record(self, file: Path) -> None:
        """Note a file before it is written, so that a kill cannot leave it unrecorded."""
        if file.is_relative_to(self.path):
            name = file.relative_to(self.path).as_posix()
            if name not in self.written and STATE not in name.split("/"):
                self.written.add(name)
                self._write_record()

    def save(
        self, results: Sequence[Reportable] | Mapping[str, Reportable], title: str | None = None
    ) -> Path:
        """Replace the report by that of `results`, the headline one first. Returns its path."""
        if not isinstance(results, Mapping):
            results = {result.key: result for result in results}
        patterns = [*_REPORT, *(name for r in results.values() for name in r.extra_files)]
        try:
            write_report(self.path / _NEW, results, title)
            earlier = {n for n in self.written if any(fnmatchcase(n, p) for p in patterns)}
            self.replace(earlier, self.path / _NEW)
        finally:
            self._tidy()
        return self.path / REPORT_FILE

    def replace(self, earlier: Collection[str], source: Path) -> None:
        """Exchange the files named `earlier` for those of `source`, a folder in .probekit."""
        names = (file.relative_to(source) for file in source.rglob("*") if file.is_file())
        new = {name.as_posix() for name in names if name.parts[0] != STATE}
        old = {*earlier, *(new & self.written)}
        plan: dict[str, Any] = {"source": source.name, "old": sorted(old), "new": sorted(new)}
        before = self.written, self.saved_by
        try:
            for name in new - old:
                _move_aside(self.path / name)
            self._write_record(replacing=plan)
            # results.json leaves first and arrives last, so it never stands beside a mixture.
            _move(self.path, self.path / _OLD, _results_last(old)[::-1])
            _move(source, self.path, _results_last(new))
            self.written, self.saved_by = (self.written - old) | new, self.command
            self._write_record()
        except BaseException as error:
            self.written, self.saved_by = before
            if "replacing" in _read_record(self.path):
                self._undo(**plan)
            if isinstance(error, OSError):
                raise ProbekitError(
                    f"Could not save in {self.path}: {error.strerror or error}. Files saved "
                    "earlier are intact. Choose another place, then run again."
                ) from error
            raise
        shutil.rmtree(source)
        self._tidy()
        places = {place for name in old for place in PurePath(name).parents[:-1]}
        _remove_empty(self.path / place for place in sorted(places, reverse=True))

    def forget(self, name: str) -> None:
        """Remove a file that probekit wrote. With the last one, the record goes too."""
        (self.path / name).unlink()
        self.written.remove(name)
        self._write_record()

    def _undo(self, source: str, old: list[str], new: list[str]) -> None:
        """Undo a replacement that was cut short. It is safe to repeat, as it too may be killed."""
        origin = self.path / STATE / source
        arrived = [name for name in _results_last(new)[::-1] if not (origin / name).exists()]
        _move(self.path, origin, arrived)
        _move(self.path / _OLD, self.path, _results_last(old))
        self._write_record()

    def _tidy(self) -> None:
        if "replacing" not in _read_record(self.path):
            for name in (_NEW, _OLD):
                shutil.rmtree(self.path / name, ignore_errors=True)

    def _write_record(self, **more: Any) -> None:
        record = {"files": sorted(self.written), "saved_by": self.saved_by, **more}
        if self.written or more:
            write_file(self.path / RECORD, json.dumps(record, indent=1) + "\n")
        else:
            (self.path / RECORD).unlink(missing_ok=True)


def _read_record(folder: Path) -> dict[str, Any]:
    """Return the record. It is empty if missing or damaged, or if it leads out of the folder."""
    with suppress(FileNotFoundError, ValueError, TypeError, KeyError, AttributeError):
        record = json.loads((folder / RECORD).read_bytes())
        plan = record.get("replacing", {"source": "", "old": [], "new": []})
        names = map(PurePath, [*record["files"], plan["source"], *plan["old"], *plan["new"]])
        if not any(name.anchor or ".." in name.parts for name in names):
            return record
    return {}


def _learns_its_process(folder: OutputFolder) -> bool:
    is_run = TASK_FILE in folder.written
    return is_run and b"[fit_hmm]" in (folder.path / TASK_FILE).read_bytes().splitlines()


def _results_last(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (name == RESULTS_FILE, name))


def _move(source: Path, target: Path, names: Iterable[str]) -> None:
    for name in names:
        if (source / name).is_file():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(source / name, target / name)


def _move_aside(file: Path) -> None:
    """Rename a user's file. A figure's name is known too late to refuse the folder for it."""
    if file.exists():
        names = (file.with_stem(f"{file.stem}-yours-{number}") for number in count(1))
        kept = file.rename(next(name for name in names if not name.exists()))
        notify(f"probekit needs the name {file}, so the file that had it is kept as {kept.name}.")


def _remove_lock_if_alone(folder: Path) -> None:
    with suppress(OSError):
        if list((folder / STATE).iterdir()) == [folder / LOCK]:
            (folder / LOCK).unlink()


def _remove_empty(places: Iterable[Path]) -> None:
    for place in places:
        with suppress(OSError):
            place.rmdir()
