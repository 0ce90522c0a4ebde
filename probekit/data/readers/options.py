"""What the user has said about a file of sequences."""

from typing import NamedTuple


class Options(NamedTuple):
    """The arguments of `read_sequences`, checked. An empty `group` asks for one sequence."""

    format: str | None
    alphabet: tuple[str, ...] | None
    unit: str
    skip_rows: int | None
    column: str | None
    group: tuple[str, ...] | None
    separator: str | None
