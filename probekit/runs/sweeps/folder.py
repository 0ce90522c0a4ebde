"""A sweep's folder: sweep.toml, a run folder for each cell, and the table and report over them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tomli_w

from probekit.errors import ProbekitError
from probekit.reporting.folder import (
    LOCK,
    RECORD,
    SWEEP_FILE,
    SWEEP_HEADER,
    TASK_FILE,
    OutputFolder,
    locked,
)
from probekit.reporting.record import RESULTS_FILE
from probekit.reporting.report import REPORT_FILE
from probekit.runs import folder as run_folder
from probekit.runs.sweeps.grid import Plan
from probekit.runs.sweeps.result import TABLE_FILE


@contextmanager
def claimed(path: Path, plan: Plan, overwrite: bool) -> Iterator[OutputFolder]:
    """Hold a folder for a sweep. Every finished cell in it is one of the plan's."""

    def holds_plan(place: Path) -> bool:
        file = place / SWEEP_FILE
        return file.is_file() and file.read_bytes() == _text(plan).encode()

    def has_result(place: Path) -> bool:
        return any(run_folder.is_finished(cell.folder_in(place)) for cell in plan.cells)

    with locked(path, "sweep") as folder:
        if TASK_FILE in folder.written:
            raise ProbekitError(f"{path} holds a single run. Choose another --out.")
        folder.refuse_users_files([SWEEP_FILE, TABLE_FILE, RESULTS_FILE, REPORT_FILE])
        if run_folder.is_replacing(folder, overwrite, holds_plan):
            earlier = folder.written | _files_of_cells(path)
            run_folder.refuse_to_lose_inputs(path, earlier, [cell.task for cell in plan.cells])
            with (
                run_folder.replacement(folder, earlier, overwrite, has_result) as place,
                claimed(place, plan, overwrite=False) as inner,
            ):
                yield inner
            return
        if not overwrite and SWEEP_FILE not in folder.written:
            _refuse_contents(path)
        _refuse_another(folder, plan)
        yield folder


def store_plan(folder: OutputFolder, plan: Plan) -> None:
    folder.write(SWEEP_FILE, _text(plan))


def _text(plan: Plan) -> str:
    return SWEEP_HEADER + tomli_w.dumps(plan.document)


def _refuse_contents(path: Path) -> None:
    if names := run_folder.contents(path):
        raise ProbekitError(
            f"{path} holds files that are not a sweep's ({', '.join(names[:3])}). Choose another "
            "--out, or pass --overwrite."
        )


def _refuse_another(folder: OutputFolder, plan: Plan) -> None:
    run_folder.refuse_replaced_results(folder, ["sweep"])
    planned = {cell.name: cell for cell in plan.cells}
    for place in _cell_folders(folder.path):
        if place.name in planned:
            with locked(place, "run") as cell:
                run_folder.refuse_another(cell, planned[place.name].task)
        elif run_folder.is_finished(place):
            raise ProbekitError(
                f"{folder.path} holds another sweep: its cell {place.name} is not in this grid. "
                "Choose another --out, or pass --overwrite."
            )


def _files_of_cells(path: Path) -> set[str]:
    """The files that probekit wrote in the cells. Each keeps its own record, as a run does."""
    names = set()
    for place in _cell_folders(path):
        if (place / TASK_FILE).exists():
            with locked(place, "run") as cell:
                run_folder.refuse_to_replace(cell, {})
                names |= {f"cells/{place.name}/{name}" for name in (*cell.written, RECORD, LOCK)}
    return names


def _cell_folders(path: Path) -> list[Path]:
    return sorted(filter(Path.is_dir, path.glob("cells/*")))
