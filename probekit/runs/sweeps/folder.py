"""A sweep's folder: sweep.toml, a run folder for each cell, and the table and report over them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tomli_w

from probekit.errors import ProbekitError
from probekit.files import write_file
from probekit.runs import folder as run_folder
from probekit.runs.folder import SWEEP_FILE, TASK_FILE
from probekit.runs.sweeps.grid import Cell, Plan

TABLE_FILE = "table.csv"
_HEADER = "# The sweep of this folder, written by probekit.\n"
_PRODUCTS = ("results.json", "report.html", TABLE_FILE, "figures/sweep-*.p[nd][gf]")


def cell_folder(folder: Path, cell: Cell) -> Path:
    return folder / "cells" / cell.name


def refuse_taken(folder: Path, plan: Plan, overwrite: bool) -> None:
    """Without `overwrite`, every finished cell in the folder must be one of the plan's."""
    run_folder.refuse_to_replace_own(folder / SWEEP_FILE, _HEADER)
    names = run_folder.contents(folder)
    if SWEEP_FILE not in names and TASK_FILE in names and "results.json" in names:
        raise ProbekitError(f"{folder} holds a single run. Choose another --out.")
    if overwrite:
        for place in _cell_folders(folder):
            run_folder.refuse_to_clear(place, {"cells": [cell.task for cell in plan.cells]})
        return
    cure = "Choose another --out, or pass --overwrite."
    if names and SWEEP_FILE not in names:
        listed = ", ".join(names[:3])
        raise ProbekitError(f"{folder} holds files that are not a sweep's ({listed}). {cure}")
    planned = {cell.name for cell in plan.cells}
    for place in _cell_folders(folder):
        if place.name not in planned and run_folder.is_finished(place):
            raise ProbekitError(
                f"{folder} holds another sweep: its cell {place.name} is not in this grid. {cure}"
            )
    for cell in plan.cells:
        run_folder.refuse_another(cell_folder(folder, cell), cell.task)


@contextmanager
def claimed(folder: Path, plan: Plan, overwrite: bool) -> Iterator[None]:
    with run_folder.locked(folder):
        refuse_taken(folder, plan, overwrite)
        # The table and report are made again from the cells, and must not outlive them.
        run_folder.remove(folder, [*_PRODUCTS, *run_folder.HALF_WRITTEN])
        for place in _cell_folders(folder) if overwrite else ():
            with run_folder.locked(place):
                run_folder.clear(place)
            _remove_if_empty(place)
        write_file(folder / SWEEP_FILE, _HEADER + tomli_w.dumps(plan.document))
        yield


def _cell_folders(folder: Path) -> list[Path]:
    return sorted(file.parent for file in folder.glob(f"cells/*/{TASK_FILE}"))


def _remove_if_empty(place: Path) -> None:
    (place / run_folder.LOCK_FILE).unlink(missing_ok=True)
    for inner in (*place.iterdir(), place):
        if inner.is_dir() and not inner.is_symlink() and not any(inner.iterdir()):
            inner.rmdir()
