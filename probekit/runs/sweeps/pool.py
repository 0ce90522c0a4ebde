"""Runs cells side by side on this machine."""

import queue
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from joblib import cpu_count

from probekit.errors import notify
from probekit.runs.sweeps.folder import cell_folder
from probekit.runs.sweeps.grid import Cell
from probekit.runs.sweeps.worker import Outcome, Worker


def pool_size(workers: int | None, threads: int, device: str | None) -> int:
    """By default as many as fill the cores, or one where they would share a GPU's memory."""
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
    """Each cell as it ends. Closing the generator ends those that are running."""
    workers = [Worker(threads, device) for _ in range(min(size, len(cells)))]
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def attend(cell: Cell) -> tuple[Cell, Outcome]:
        worker = idle.get()
        try:
            return cell, worker.run(cell.task, cell_folder(folder, cell))
        finally:
            idle.put(worker)

    waiters = ThreadPoolExecutor(len(workers))
    try:
        for future in as_completed([waiters.submit(attend, cell) for cell in cells]):
            yield future.result()
    finally:
        waiters.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.close()
        waiters.shutdown()
