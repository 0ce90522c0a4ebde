"""Runs cells on a dask.distributed cluster, whose workers share no disk with this machine."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from probekit import __version__
from probekit.errors import ProbekitError, notify
from probekit.files import write_file
from probekit.runs.folder import claimed
from probekit.runs.inputs import with_paths
from probekit.runs.sweeps import transfer
from probekit.runs.sweeps.folder import cell_folder
from probekit.runs.sweeps.grid import Cell
from probekit.runs.sweeps.transfer import Files
from probekit.runs.sweeps.worker import Outcome, Worker
from probekit.runs.task import Task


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
    """Each cell as it ends. The scheduler hands the cell of a lost worker to another."""
    from distributed import as_completed

    if not client.nthreads():
        notify("The scheduler has no workers yet. The sweep waits for `dask worker`.")
    sent: dict[tuple[Path, ...], Any] = {}
    waiting: dict[Any, Cell] = {}
    for index, cell in enumerate(cells):
        files = transfer.travelling_inputs(cell.task)
        if files not in sent:  # a task, since scattered data would be lost with its worker
            sent[files] = client.submit(
                _unwrapped, _Wrapped(transfer.pack_inputs(files)), pure=False
            )
        saved = transfer.pack_run(cell_folder(folder, cell), "checkpoints*/*")
        job = _Wrapped((cell.task, saved, threads, device, __version__))
        future = client.submit(_run_cell, job, sent[files], pure=False, priority=-index)
        waiting[future] = cell
    for future in as_completed(list(waiting), loop=client.loop):
        cell = waiting.pop(future)
        yield cell, _collect(future, cell, cell_folder(folder, cell))


class _Wrapped:
    """Data that dask passes on whole, without searching it for tasks."""

    def __init__(self, content: Any) -> None:
        self.content = content


def _unwrapped(wrapped: _Wrapped) -> Any:
    return wrapped.content


def _collect(future: Any, cell: Cell, folder: Path) -> Outcome:
    try:
        outcome, files = future.result()
    except (Exception, CancelledError) as error:
        return Outcome(f"The cluster could not run this cell. {type(error).__name__}: {error}")
    finally:
        future.release()
    try:
        with claimed(folder, cell.task, overwrite=False):
            transfer.unpack_run(files, folder)
    except ProbekitError as error:
        return Outcome(str(error))
    return outcome


def _run_cell(job: _Wrapped, inputs: Files) -> tuple[Outcome, Files]:
    """On a worker. Its threads would share torch's random state, so the cell gets a process."""
    from distributed import get_worker

    task, saved, threads, device, version = job.content
    if version != __version__:
        raise ProbekitError(f"The worker has probekit {__version__}. Install {version} there.")
    with TemporaryDirectory(dir=get_worker().local_directory) as scratch:
        mirror, folder = Path(scratch, "inputs").absolute(), Path(scratch, "run")
        for name, content in inputs.items():
            write_file(mirror / name, content)
        local: Task = with_paths(task, lambda path: str(mirror / transfer.mirrored(path)))
        with claimed(folder, local, overwrite=False):
            transfer.unpack_run(saved, folder)
        with closing(Worker(threads, device)) as worker:
            outcome = worker.run(local, folder)
        return outcome, transfer.pack_run(folder)
