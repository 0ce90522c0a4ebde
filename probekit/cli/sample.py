"""probekit sample"""

from pathlib import Path
from typing import Annotated

import typer

from probekit.cli.options import Assignments, Overwrite


def command(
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
