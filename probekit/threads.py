"""Using several cores without slowing down when another program wants one.

The threads of BLAS and of torch spin while they wait for each other. If one loses its core, the
others waste theirs, and the work takes longer than on a single thread. So independent jobs run on
Python threads, which sleep, and each job gets the libraries to itself on one thread.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from threading import RLock
from typing import TypeVar

from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Found = TypeVar("Found")

_MAX_WORKERS = 4  # each holds a batch or a few covariances; further cores go to BLAS
# How many jobs may run at once: 0 outside `sharing_cores`, and inside a job. It is a setting of the
# thread and not an argument, because it goes with the limit on BLAS, which is no argument either.
_workers = ContextVar("workers", default=0)
_turn = RLock()


@contextmanager
def sharing_cores() -> Iterator[None]:
    """Inside this, `parallel_map` uses as many threads as the user allows BLAS and torch."""
    if _workers.get():
        yield
        return
    blas = ThreadpoolController().select(user_api="blas")
    limits = [library["num_threads"] for library in blas.info()]
    if "torch" in sys.modules:
        limits.append(sys.modules["torch"].get_num_threads())
    allowed = min(limits, default=1)
    workers = min(allowed, _MAX_WORKERS)
    token = _workers.set(workers)
    try:
        with blas.limit(limits=allowed // workers):
            yield
    finally:
        _workers.reset(token)


@contextmanager
def taking_turns() -> Iterator[None]:
    """Keep other threads out of their own such blocks, while this one changes what they share."""
    with _turn:
        token = _workers.set(1)  # a worker that waited for its turn would wait for ever
        try:
            yield
        finally:
            _workers.reset(token)


def parallel_map(job: Callable[[Item], Found], items: Iterable[Item]) -> Iterator[Found]:
    """As `map`, in order, with a few jobs running ahead. Within a job it is plain `map`."""
    workers = _workers.get()
    if workers < 2:
        yield from map(job, items)
        return
    with ThreadPoolExecutor(workers) as pool:
        running: deque[Future[Found]] = deque()
        try:
            for item in items:
                running.append(pool.submit(job, item))
                if len(running) > 2 * workers:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)
