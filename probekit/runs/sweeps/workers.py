"""Runs cells in child processes, any of which may die without taking the sweep with it."""

import os
import signal
import threading
import traceback
import warnings
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from joblib import cpu_count
from joblib.externals.loky import ProcessPoolExecutor
from tqdm import tqdm

from probekit.errors import ProbekitError, ProbekitWarning, notify
from probekit.runs.run import run_task
from probekit.runs.sweeps.grid import Cell
from probekit.runs.task import Task

_THREAD_LIMITS = (
    "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS",
    "NUMBA_NUM_THREADS",
)  # fmt: skip


@dataclass(frozen=True)
class Outcome:
    """How a cell ended. Its results are in its folder.

    Attributes:
        traceback: Of an error that was not a mistake which probekit explains.
        notes: The warnings that the cell gave.
    """

    error: str | None = None
    traceback: str | None = None
    notes: list[str] = field(default_factory=list)


def pool_size(workers: int | None, threads: int, device: str | None) -> int:
    """How many cells run at once: by default enough to fill the cores, or one on a GPU."""
    from probekit.models.devices import resolve_device

    cores = cpu_count()  # it heeds affinity and a container's quota
    on_cpu = resolve_device(device).type == "cpu"
    if workers is None:
        workers = max(1, cores // threads) if on_cpu else 1
    if workers * threads > cores:
        notify(f"{workers} workers of {threads} threads each will contend for {cores} cores.")
    return workers


def run_locally(
    cells: Sequence[Cell], folder: Path, size: int, threads: int, device: str | None
) -> Generator[tuple[Cell, Outcome], None, None]:
    """Yield each cell as it ends. Closing the generator ends those that are running."""
    waiting = list(reversed(cells))
    running: dict[Future[Outcome], tuple[Worker, Cell]] = {}
    with ExitStack() as stack:
        idle = [stack.enter_context(closing(Worker(threads, device))) for _ in cells[:size]]
        while waiting or running:
            while waiting and idle:
                worker, cell = idle.pop(), waiting.pop()
                running[worker.start(cell.task, cell.folder_in(folder))] = worker, cell
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                worker, cell = running.pop(future)
                idle.append(worker)
                yield cell, worker.finish(future)


class Worker:
    """One child process, started when first needed and again after it has died.

    Each has an executor to itself, because a death fails all the work that an executor holds.
    """

    def __init__(self, threads: int, device: str | None) -> None:
        self.threads, self.device = threads, device
        self._executor: Any = None

    def start(self, task: Task, folder: Path) -> Future[Outcome]:
        if self._executor is None:
            self._lifeline = Pipe(duplex=False)
            # With a safe path, a file in the user's folder cannot stand in for a library.
            settings = dict.fromkeys(_THREAD_LIMITS, str(self.threads)) | {"PYTHONSAFEPATH": "1"}
            self._executor = ProcessPoolExecutor(
                1, initializer=_end_with_parent, initargs=self._lifeline[:1], env=settings
            )
        return self._executor.submit(attempt, task, folder, self.device)

    def finish(self, future: Future[Outcome]) -> Outcome:
        """Wait for the cell that `start` began."""
        try:
            outcome = future.result()
        except BrokenExecutor as error:
            outcome = Outcome(
                "The worker process died. If memory ran out, use fewer workers.", str(error)
            )
        if outcome.traceback is not None:
            self.close()  # after an error in CUDA, say, the process is no good for the next cell
        return outcome

    def close(self) -> None:
        """End the child at once. Whatever it has saved is whole."""
        if self._executor is not None:
            for end in self._lifeline:
                end.close()
            self._executor.shutdown()
            self._executor = None


def attempt(task: Task, folder: Path, device: str | None) -> Outcome:
    """Run one cell in this process, and return its error instead of raising it."""
    error = trace = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ProbekitWarning)
        try:
            run_task(task, folder, device=device, progress=False)
        except ProbekitError as mistake:
            error = str(mistake)
        except (Exception, SystemExit) as fault:
            error, trace = f"{type(fault).__name__}: {fault}", traceback.format_exc()
    return Outcome(error, trace, list(dict.fromkeys(str(note.message) for note in caught)))


def _end_with_parent(lifeline: Any) -> None:
    """Make this child exit once the parent closes the pipe, as it also does by being killed.

    An orphan would keep its cell's lock, which the next attempt needs.
    """

    def watch() -> None:
        with suppress(EOFError, OSError):
            lifeline.recv()
        os._exit(1)

    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which that exit would leak
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to act on
    threading.Thread(target=watch, daemon=True).start()
