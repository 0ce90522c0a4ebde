"""Runs cells on a dask.distributed cluster, whose workers share no disk with this machine.

A cell's inputs travel to its worker, and its run folder back, as bytes by relative name.
"""

from __future__ import annotations

import multiprocessing
import re
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from probekit import __version__
from probekit.errors import ProbekitError, notify
from probekit.files import read_file, write_file
from probekit.reporting.folder import TASK_FILE, OutputFolder
from probekit.runs.folder import claimed
from probekit.runs.inputs import input_files, named_paths, with_paths
from probekit.runs.sweeps.grid import Cell
from probekit.runs.sweeps.workers import Outcome, Worker
from probekit.runs.task import Task

MAX_BYTES = 2_000_000_000
_RUN_FILE = re.compile(r"(\w[\w.-]*/)*\w[\w.-]*", re.ASCII)
# What a Trainer saves only in order to resume, which is larger than the weights.
_TRAINER_STATE = ("optimizer", "scheduler", "scaler", "rng_state", "training_args")

Files = dict[str, bytes]


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """A client of the user's scheduler. It starts no cluster, and listens on no port."""
    if not isinstance(address, str) or not address.strip():
        raise ProbekitError(
            f"scheduler must be an address such as tcp://127.0.0.1:8786, got {address!r}."
        )
    try:
        from distributed import Client
    except ImportError:
        raise ProbekitError(
            "A sweep on a cluster needs dask.distributed. Install the `cluster` extra, or "
            "`pip install 'dask[distributed]'`."
        ) from None
    try:
        client = Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ProbekitError(
            f"No dask scheduler answers at {address} ({error}). Start one with `dask scheduler`, "
            "and give the address that it prints."
        ) from error
    with closing(client):
        yield client


def run_on_cluster(
    cells: Sequence[Cell], folder: Path, client: Any, threads: int, device: str | None
) -> Generator[tuple[Cell, Outcome], None, None]:
    """Yield each cell as it ends. The scheduler hands the cell of a lost worker to another."""
    from distributed import as_completed

    if not client.nthreads():
        notify("The scheduler has no workers yet. The sweep waits for `dask worker`.")
    sent: dict[tuple[Path, ...], Any] = {}
    waiting: dict[Any, Cell] = {}
    for index, cell in enumerate(cells):
        files = travelling_inputs(cell.task)
        if files not in sent:  # a task, since scattered data would be lost with its worker
            sent[files] = client.submit(_unwrapped, _Wrapped(pack_inputs(files)), pure=False)
        saved = pack_run(cell.folder_in(folder), "checkpoints*/*")
        job = _Wrapped((cell.task, saved, threads, device, __version__))
        future = client.submit(_run_cell, job, sent[files], pure=False, priority=-index)
        waiting[future] = cell
    for future in as_completed(list(waiting), loop=client.loop):
        cell = waiting.pop(future)
        yield cell, _collect(future, cell, cell.folder_in(folder))


class _Wrapped:
    """Data that dask passes on whole, without searching it for tasks."""

    def __init__(self, content: Any) -> None:
        self.content = content


def _unwrapped(wrapped: _Wrapped) -> Any:
    return wrapped.content


def _collect(future: Any, cell: Cell, folder: Path) -> Outcome:
    """Write what a worker sent back into the cell's folder."""
    try:
        outcome, files = future.result()
    except (Exception, CancelledError) as error:
        return Outcome(f"The cluster could not run this cell. {type(error).__name__}: {error}")
    finally:
        future.release()
    try:
        with claimed(folder, cell.task, overwrite=False) as output:
            unpack_run(files, output)
    except ProbekitError as error:
        return Outcome(str(error))
    return outcome


def _run_cell(job: _Wrapped, inputs: Files) -> tuple[Outcome, Files]:
    """Run a cell on a dask worker, in a process, since threads would share torch's random state."""
    from distributed import get_worker

    task, saved, threads, device, version = job.content
    if version != __version__:
        raise ProbekitError(f"The worker has probekit {__version__}. Install {version} there.")
    with TemporaryDirectory(dir=get_worker().local_directory) as scratch:
        mirror, folder = Path(scratch, "inputs").absolute(), Path(scratch, "run")
        for name, content in inputs.items():
            write_file(mirror / name, content)
        local: Task = with_paths(task, lambda path: str(mirror / mirrored(path)))
        with claimed(folder, local, overwrite=False) as output:
            unpack_run(saved, output)
        # Dask marks its workers as daemons, which may start no process, for fear of orphans. This
        # child ends with its parent.
        multiprocessing.current_process().daemon = False
        with closing(Worker(threads, device)) as worker:
            outcome = worker.finish(worker.start(local, folder))
        return outcome, pack_run(folder)


def travelling_inputs(task: Task) -> tuple[Path, ...]:
    """The task's input files, with the neighbours that loading them looks for."""
    from probekit.models.checkpoints.config_files import config_files_beside
    from probekit.models.checkpoints.folders import SUFFIXES, checkpoint_files, last_checkpoint

    files = set(input_files(task))
    for folder in filter(Path.is_dir, named_paths(task)):
        steps = []  # each checkpoint may be a folder itself, as a Trainer's are
        with suppress(ProbekitError):  # a folder may be one model, or have no order
            steps.append(last_checkpoint(folder)[0])
            steps += [step for _, step in checkpoint_files(folder)]
        inner = (file for step in filter(Path.is_dir, steps) for file in step.glob("[!.]*"))
        files.update(file for file in inner if not file.name.startswith(_TRAINER_STATE))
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
    """The files of a run but task.toml, of which each end keeps its own, with its own paths."""
    names = {file.relative_to(folder).as_posix(): file for file in folder.glob(pattern)}
    files = {name: file for name, file in names.items() if _is_run_file(name) and file.is_file()}
    _check_size(files.values(), "The files of this cell's run")
    return {name: read_file(file, MAX_BYTES) for name, file in files.items()}


def unpack_run(files: Mapping[str, bytes], output: OutputFolder) -> None:
    """Write the files in `output`, or none of them if any does not belong inside it."""
    folder = output.path
    for name in files:
        if not (_is_run_file(name) and (folder / name).resolve().is_relative_to(folder.resolve())):
            raise ProbekitError(
                f"A worker sent back {name!r:.100}, which is not a file inside the cell's folder. "
                "Nothing of it was kept. Check the worker, and any links in that folder."
            )
    for name in sorted(files, key=lambda name: name == "results.json"):  # it marks a finished run
        output.write(name, files[name])


def _is_run_file(name: object) -> bool:
    return isinstance(name, str) and bool(_RUN_FILE.fullmatch(name)) and name.lower() != TASK_FILE


def _check_size(files: Iterable[Path], what: str) -> None:
    size = sum(file.stat().st_size for file in files)
    if size > MAX_BYTES:
        raise ProbekitError(
            f"{what} take {size / 1e6:,.0f} MB, past the limit of {MAX_BYTES / 1e6:,.0f} MB "
            "for a cluster. Keep fewer checkpoints, or run this sweep without a scheduler."
        )
