"""Runs cells in a child process, which may die without taking the sweep with it.

The two ends exchange lines of JSON over the child's standard input and output. A new interpreter,
unlike a fork, starts with its own thread limits, and unlike multiprocessing it never runs the
user's script again.
"""

import json
import os
import queue
import subprocess
import sys
import threading
import traceback
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from probekit.errors import ProbekitError, ProbekitWarning

_THREAD_LIMITS = (
    "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS",
    "NUMBA_NUM_THREADS",
)  # fmt: skip


@dataclass(frozen=True)
class Outcome:
    """How a cell ended. Its results are in its folder."""

    error: str | None = None
    traceback: str | None = None  # where the error was not a mistake that probekit explains
    notes: list[str] = field(default_factory=list)


class Worker:
    """A child process, started when first needed and again after it has died."""

    def __init__(self, threads: int, device: str | None) -> None:
        self.threads, self.device = threads, device
        self._child: subprocess.Popen[str] | None = None
        self._guard, self._is_closed = threading.Lock(), False

    def run(self, task: Mapping[str, Any], folder: Path) -> Outcome:
        child = self._started()
        assert child.stdin is not None and child.stdout is not None
        job = {"task": task, "folder": str(folder), "device": self.device}
        try:
            print(json.dumps(job), file=child.stdin, flush=True)
            outcome = Outcome(**json.loads(child.stdout.readline()))
        except (OSError, ValueError):  # the pipes closed
            with suppress(subprocess.TimeoutExpired):
                child.wait(5)
            return Outcome(_death(self._stop()))
        if outcome.traceback is not None:
            self._stop()  # after an error in CUDA, say, the process is no good for the next cell
        return outcome

    def close(self) -> None:
        """End the child at once, from any thread. Whatever it saved is whole."""
        with self._guard:
            self._is_closed = True
        self._stop()

    def _started(self) -> subprocess.Popen[str]:
        with self._guard:
            if self._is_closed:
                raise ProbekitError("The sweep was stopped.")
            if self._child is None:
                settings = dict.fromkeys(_THREAD_LIMITS, str(self.threads))
                settings["PYTHONPATH"] = os.pathsep.join(map(str, sys.path))
                self._child = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                    env=os.environ | settings,
                    start_new_session=True,  # Ctrl-C goes to the parent alone
                )
            return self._child

    def _stop(self) -> int | None:
        with self._guard:
            child, self._child = self._child, None
        if child is None:
            return None
        child.kill()
        with suppress(OSError), child:  # closes the pipes, and waits
            pass
        return child.wait()


def _death(status: int | None) -> str:
    if status is not None and status < 0:
        return (
            f"The worker process was killed by signal {-status}. If memory ran out, use fewer "
            "workers."
        )
    return f"The worker process ended with exit status {status}."


def _serve() -> None:
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what the user's own model prints is not a reply
    jobs: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()

    def listen() -> None:
        try:
            for line in requests:
                jobs.put(json.loads(line))
        finally:
            os._exit(1)  # the parent is gone, and its rerun will want the cell's lock

    threading.Thread(target=listen, daemon=True).start()
    while True:
        outcome = _attempt(**jobs.get())
        sys.stdout.flush()
        print(json.dumps(asdict(outcome)), file=replies, flush=True)


def _attempt(task: dict[str, Any], folder: str, device: str | None) -> Outcome:
    from probekit.runs.run import run_task

    error = trace = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ProbekitWarning)
        try:
            run_task(task, folder, device=device, progress=False)
        except ProbekitError as mistake:
            error = str(mistake)
        except Exception as fault:
            error, trace = f"{type(fault).__name__}: {fault}", traceback.format_exc()
    return Outcome(error, trace, list(dict.fromkeys(str(note.message) for note in caught)))


if __name__ == "__main__":
    _serve()
