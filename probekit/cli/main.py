"""The `probekit` command. A subcommand imports its work only when it runs, so --help is quick."""

import sys
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import typer

from probekit import __version__
from probekit.cli import tasks
from probekit.cli.analyses import analysis_command, fit_hmm_command
from probekit.errors import ProbekitError, ProbekitWarning
from probekit.runs.analysis_table import ANALYSES

COMMANDS: dict[str, Callable[..., None]] = {
    "run": tasks.run,
    **{section.replace("_", "-"): analysis_command(section) for section in ANALYSES},
    "fit-hmm": fit_hmm_command(),
    "sweep": tasks.sweep,
    "sample": tasks.sample,
    "tasks": tasks.list_tasks,
}

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    """Does a sequence model hold the ideal observer's state, and how sure can you be?

    Start with: probekit run mess3
    """


for _name, _command in COMMANDS.items():
    app.command(_name)(_command)


def main(arguments: list[str] | None = None) -> None:
    """Run a command. A user's mistake is printed without a traceback, and gives exit status 2."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")  # R² must not crash an ASCII terminal
    with warnings.catch_warnings():
        show_other = warnings.showwarning

        def show(message: Any, category: type[Warning], *place: Any, **more: Any) -> None:
            if issubclass(category, ProbekitWarning):
                print(f"Note: {message}", file=sys.stderr)
            else:
                show_other(message, category, *place, **more)

        warnings.showwarning = show
        try:
            app(arguments, prog_name="probekit")
        except ProbekitError as error:
            print(f"Error: {error}", file=sys.stderr)
            sys.exit(2)
