"""The commands that take a task or a sweep: run, sweep, sample and tasks."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from probekit.cli.options import Device, Overwrite, Quiet
from probekit.cli.printing import print_run, say

Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a key, as in train.steps=200."),
]


def run(
    task: Annotated[str, typer.Argument(help="A built-in task's name, or a TOML file.")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run folder; runs/TASK by default.")
    ] = None,
    assignments: Assignments = None,
    overwrite: Overwrite = False,
    device: Device = None,
    quiet: Quiet = False,
) -> None:
    """Run a task: make the data, train, analyse and write a report.

    The same command again goes on with a run that was stopped, or prints one that finished.
    """
    from probekit.runs.run import run_task
    from probekit.runs.task import default_folder, parse_overrides, read_task

    resolved = read_task(task, parse_overrides(assignments or ()))
    with _resumable():
        run_task(
            resolved,
            out or default_folder(task),
            overwrite=overwrite,
            device=device,
            progress=not quiet,
            say=say,
            show=print_run,
        )


def sweep(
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

    with _resumable():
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


def sample(
    task: Annotated[str, typer.Argument(help="A task, or a process as for --process.")],
    out: Annotated[Path, typer.Option(metavar="FILE.npz", help="Where to write.")],
    n: Annotated[int, typer.Option("--n", "-n", help="How many sequences.")] = 4096,
    length: Annotated[int | None, typer.Option(help="The task's own by default.")] = None,
    seed: Annotated[int | None, typer.Option(help="The task's own by default.")] = None,
    assignments: Assignments = None,
    overwrite: Overwrite = False,
) -> None:
    """Export a task's tokens and beliefs, to train elsewhere."""
    from probekit.runs.export import export_sample
    from probekit.runs.task import parse_overrides

    overrides = parse_overrides(assignments or ())
    shapes = export_sample(task, out, n, length, seed, overrides, overwrite)
    print(f"{out}: " + ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items()))


def list_tasks(
    name: Annotated[str | None, typer.Argument(help="Print this task's file, to copy.")] = None,
) -> None:
    """List the built-in tasks and sweeps, or print one."""
    from probekit.errors import require_choice
    from probekit.runs.task import builtin_tasks, read_toml

    kinds = {"probekit run": builtin_tasks(), "probekit sweep": builtin_tasks("sweeps")}
    files = {task: path for paths in kinds.values() for task, path in paths.items()}
    if name is not None:
        require_choice("task", name, files)
        print(files[name].read_text(encoding="utf-8"), end="")
        return
    width = max(map(len, files))
    for verb, paths in kinds.items():
        print(f"{verb} ...")
        for task, path in paths.items():
            print(f"  {task:{width}}  {read_toml(path)['description']}")


@contextmanager
def _resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        typer.echo("Stopped. To go on, run the same command again, without --overwrite.", err=True)
        raise typer.Exit(130) from None
