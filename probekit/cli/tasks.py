"""probekit tasks"""

from typing import Annotated

import typer


def command(
    name: Annotated[str | None, typer.Argument(help="Print this task's file, to copy.")] = None,
) -> None:
    """List the built-in tasks and sweeps, or print one."""
    from probekit.errors import require_choice
    from probekit.runs.task_files import builtin_tasks, read_toml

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
