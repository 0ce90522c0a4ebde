"""How a command reads the user's sequences."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from probekit.errors import ProbekitError

if TYPE_CHECKING:
    from probekit.data.tokens import Sequences


def read_and_print(file: Path, **options: Any) -> Sequences:
    """`read_sequences`, and a line about what it found, so that a misreading shows at once."""
    from probekit.data.readers.sequence_files import read_sequences

    sequences = read_sequences(file, **options)
    print(f"Read {file}: {sequences.summary}\n")
    return sequences


def given_data(
    file: Path | None,
    column: str | None,
    group: str | None,
    symbols: tuple[str, ...] | None,
    unit: str = "auto",
    separator: str | None = None,
) -> Sequences | None:
    """The sequences of --data, if it was given."""
    if file is not None:
        return read_and_print(
            file, symbols=symbols, column=column, group=group, unit=unit, separator=separator
        )
    if column is not None or group is not None:
        raise ProbekitError("--column and --group say how to read --data. Name that file too.")
    if unit != "auto" or separator is not None:
        raise ProbekitError("--unit and --separator say how to read --data. Name that file too.")
    return None
