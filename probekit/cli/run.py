"""probekit run"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from probekit.cli.options import Assignments, Device, Overwrite, Quiet


@contextmanager
def resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        typer.echo("Stopped. To go on, run the same command again, without --overwrite.", err=True)
        raise typer.Exit(130) from None


def command(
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
    from probekit.reporting.record import recorded_text
    from probekit.runs.run import run_task
    from probekit.runs.task import parse_overrides, read_task
    from probekit.runs.task_files import default_folder

    resolved = read_task(task, parse_overrides(assignments or ()))
    folder = out or default_folder(task)
    with resumable():
        record = run_task(
            resolved,
            folder,
            overwrite=overwrite,
            device=device,
            progress=not quiet,
            say=lambda line: print(line, end="\n\n"),
        )
    print(recorded_text(record))
    print(f"\nReport: {folder / 'report.html'}")
