"""How a command that makes results saves and prints them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from probekit.reporting.result import Result


@contextmanager
def results_to(
    out: Path | None, overwrite: bool, extra_files: Collection[str] = ()
) -> Iterator[Callable[..., None]]:
    """Hold --out, if it was given. Yields the function that saves results there and prints them."""
    from probekit.reporting.folder import output_folder

    with nullcontext() if out is None else output_folder(out, overwrite, extra_files) as folder:

        def report(*results: Result, heading: str = "", save: bool = True) -> None:
            try:  # first, since printing to a closed pipe ends the command
                saved = folder.save(results) if save and folder is not None else None
            finally:
                print(*[heading] * bool(heading), *map(repr, results), sep="\n\n")
            if saved is not None:
                print(f"\nReport: {saved}")

        yield report
