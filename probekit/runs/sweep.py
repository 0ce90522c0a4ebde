"""`sweep`: runs a task over a grid of settings and seeds, and gathers one table."""

from __future__ import annotations

import json
import sys
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from probekit.errors import ProbekitError, notify, require_int
from probekit.files import PathLike, as_path
from probekit.progress import progress_bar
from probekit.reporting.record import read_results
from probekit.runs.folder import REPLACEMENT, is_finished
from probekit.runs.made_from import refuse_stale
from probekit.runs.run import rehearse
from probekit.runs.sweeps import cluster
from probekit.runs.sweeps.folder import claimed, store_plan
from probekit.runs.sweeps.grid import Cell, about_cell, is_seed, read_plan
from probekit.runs.sweeps.result import SweepResult
from probekit.runs.sweeps.summary import check_criterion, conclude
from probekit.runs.sweeps.workers import Outcome, pool_size, run_locally
from probekit.runs.task import default_folder

MAX_WORKERS = 1024


def sweep(
    source: PathLike,
    grid: Mapping[str, Any] | None = None,
    *,
    folder: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    workers: int | None = None,
    threads: int = 1,
    scheduler: str | None = None,
    device: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> SweepResult:
    """Run a task once for each cell of a grid, and put the results in one table.

    Every cell is checked before any runs. A cell that fails later has its error in the table, and
    the others go on. The same call again skips the finished cells and goes on with the rest.

    Args:
        source: A built-in sweep's name or a sweep file. With `grid`, a task's name or file.
        grid: The values of each key to vary, as in `{"process.x": [0.05, 0.15], "seed": range(3)}`.
            Under `"settings"`, it may name sets of keys: `{"GRU": {"model.kind": "gru"}, ...}`.
        folder: Where the cells, table.csv and the report go; runs/NAME by default.
        overrides: `{"train.steps": 200}` fixes a key for every cell, and `{"grid.seed": [0, 1]}`
            varies one.
        workers: How many cells run at once on this machine. By default enough to fill its cores,
            or one on a GPU.
        threads: The threads of each cell. The last digits of its results may depend on them.
        scheduler: The address of a dask.distributed scheduler, whose workers then run the cells.
        device: Where each cell runs; CUDA where present.
        overwrite: Whether to start again. The folder's runs go once the new sweep has ended.
        progress: Whether to show a bar, and what was read of any [data].
    """
    threads = require_int("threads", threads, 1, MAX_WORKERS)
    if workers is not None:
        workers = require_int("workers", workers, 1, MAX_WORKERS)
        if scheduler is not None:
            raise ProbekitError("A scheduler has its own workers. Leave workers out.")
    plan = read_plan(source, grid, overrides)
    check_criterion(plan)
    folder = default_folder(source) if folder is None else as_path(folder)
    with ExitStack() as stack:
        output = stack.enter_context(claimed(folder, plan, overwrite))
        place = output.path  # within `folder`, if this sweep replaces another
        stored = {cell.name for cell in plan.cells if is_finished(cell.folder_in(place))}
        refuse_stale((c.folder_in(place), c.task) for c in plan.cells if c.name in stored)
        cells = [cell for cell in plan.cells if cell.name not in stored]
        _rehearse(cells, scheduler is not None, progress)
        if scheduler is None:
            run = partial(run_locally, size=pool_size(workers, threads, device))
        else:
            client = stack.enter_context(cluster.connected(scheduler))
            run = partial(cluster.run_on_cluster, client=client)
        store_plan(output, plan)
        outcomes = {}
        if cells:
            running = run(cells, place, threads=threads, device=device)
            outcomes = _await(running, len(plan.cells), len(stored), progress)
        records = _read(plan.cells, place, outcomes)
        if not records and place.match(REPLACEMENT):
            notify(f"Every cell failed, so the earlier sweep in {folder} was kept.")
            folder = place
        result = conclude(plan, folder, records, outcomes)
        output.save([result])
    return replace(result, stored=tuple(sorted(stored)))


def _rehearse(cells: Sequence[Cell], on_cluster: bool, progress: bool) -> None:
    """Check one seed of each setting. The others differ in nothing that can be a mistake."""
    settings = {
        json.dumps({k: v for k, v in cell.values.items() if not is_seed(k)}, default=str): cell
        for cell in reversed(cells)
    }

    @cache  # once, for all the cells that read the same
    def say(line: str) -> None:
        if progress:
            print(line, file=sys.stderr)

    with progress_bar(len(settings), "Checking", progress) as bar:
        for cell in reversed(settings.values()):
            with about_cell(cell.values):
                try:
                    rehearse(cell.task, say)
                except ProbekitError:
                    raise
                except Exception:
                    pass  # a fault and not a mistake: the cell will fail with it, and the rest run
                if on_cluster:
                    cluster.travelling_inputs(cell.task)
            bar.update()


def _await(
    running: Generator[tuple[Cell, Outcome], None, None], total: int, done: int, progress: bool
) -> dict[str, Outcome]:
    """Wait for the running cells, and pass each of their notes on once."""
    outcomes: dict[str, Outcome] = {}
    noted: set[str] = set()
    with closing(running), progress_bar(total, "Cells", progress, done) as bar:
        for cell, outcome in running:
            outcomes[cell.name] = outcome
            for note in outcome.notes:
                if note not in noted:
                    noted.add(note)
                    notify(note)
            if outcome.error is not None and progress:
                notify(f"The cell {cell.name} failed: {outcome.error}")
            bar.update()
    return outcomes


def _read(
    cells: Sequence[Cell], folder: Path, outcomes: dict[str, Outcome]
) -> dict[str, dict[str, Any]]:
    """The results of the cells that have any. One that cannot be read has failed."""
    records = {}
    for cell in cells:
        if outcomes.get(cell.name, Outcome()).error is None:
            try:
                records[cell.name] = read_results(cell.folder_in(folder))
            except ProbekitError as error:
                outcomes[cell.name] = Outcome(str(error))
    return records
