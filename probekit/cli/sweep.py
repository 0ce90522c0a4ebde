"""probekit sweep"""

from pathlib import Path
from typing import Annotated

import typer

from probekit.cli.options import Assignments, Device, Overwrite, Quiet
from probekit.cli.run import resumable


def command(
    sweep: Annotated[str, typer.Argument(help="A built-in sweep's name, or a TOML file.")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The sweep's folder; runs/SWEEP by default.")
    ] = None,
    assignments: Assignments = None,
    workers: Annotated[
        int | None, typer.Option(help="Cells at once; by default, enough to fill the cores.")
    ] = None,
    threads: Annotated[int, typer.Option(help="Threads for each cell.")] = 1,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this dask cluster.")
    ] = None,
    overwrite: Overwrite = False,
    device: Device = None,
    quiet: Quiet = False,
) -> None:
    """Run a task over a grid of settings and seeds, into one table and report.

    --set KEY=VALUE fixes a key, and --set 'grid.KEY=[A, B]' varies one. The same command again
    skips the finished cells. The exit status is 1 if any cell failed.
    """
    from probekit.runs import sweep as sweeps
    from probekit.runs.sweeps.result import TABLE_FILE
    from probekit.runs.task import parse_overrides

    with resumable():
        result = sweeps.sweep(
            sweep, folder=out, overrides=parse_overrides(assignments or ()), workers=workers,
            threads=threads, scheduler=scheduler, device=device, overwrite=overwrite,
            progress=not quiet,
        )  # fmt: skip
    if result.stored:
        print(
            f"A stored result stands for {len(result.stored)} of {len(result.table)} cells, which "
            "were not run again. --overwrite runs them all.\n"
        )
    print(result)
    print(f"\nTable: {result.folder / TABLE_FILE}\nReport: {result.folder / 'report.html'}")
    if result.errors:
        raise typer.Exit(1)
