"""How tables and their numbers are shown."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from probekit.errors import require_int
from probekit.reporting.checks import wrapped


class _Unrounded(float):
    """A number that names something, such as a grid's value, and is shown in full."""


def unrounded(table: pd.DataFrame, columns: Sequence[str]) -> pd.DataFrame:
    """Return the table with the numbers in those `columns` kept from rounding."""
    table = table.copy()
    for name in (name for name in columns if name in table):
        cells = [_Unrounded(cell) if is_float(cell) else cell for cell in table[name]]
        table[name] = pd.Series(cells, table.index, object)
    return table


def format_cell(value: Any) -> str:
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if value is None or value is pd.NA:
        return "n/a"
    if not is_float(value):
        return str(value)
    value = float(value)
    if math.isnan(value):
        return "n/a"
    if value != 0 and not 1e-3 <= abs(value) < 1e6:
        return f"{value:.1e}"
    if abs(value) >= 100:
        return f"{value:.0f}"
    # Close to 1, the digits that differ are the whole story.
    return f"{value:.6f}" if 0.9999 < value < 1 - 5e-7 else f"{value:.4f}"


def format_column(cells: Sequence[Any], digits: int | None = None) -> list[str]:
    """Write a column with `digits` decimals, or the most that any of its numbers needs.

    A number that those decimals cannot show takes an exponent, as does a column of tiny ones.
    """
    numbers = [float(cell) for cell in cells if is_float(cell) and math.isfinite(cell)]
    sizes = [abs(number) for number in numbers if number]
    # Where the signs are mixed, a tiny number is noise about 0. Elsewhere it is a small p or KL.
    is_signed = min(numbers, default=0) < 0
    are_tiny = digits is None and max(sizes, default=1) < 1e-3
    if digits is None:
        digits = max((_decimals(size, is_signed) for size in sizes), default=4)
        if max(sizes, default=0) > 1 and all(round(size, 2) == size for size in sizes):
            digits = min(digits, 2)  # means of a few counts

    def shown(number: float) -> str:
        if isinstance(number, _Unrounded):
            return str(number)
        vanishes = number != 0 and round(float(number), digits) == 0
        if are_tiny or abs(number) >= 1e6 or (vanishes and not is_signed):
            return f"{number:.1e}"
        return f"{number:z.{digits}f}"

    return [
        shown(cell) if is_float(cell) and math.isfinite(cell) else format_cell(cell)
        for cell in cells
    ]


def _decimals(size: float, is_signed: bool) -> int:
    if 0.9999 < size < 1 - 5e-7:
        return 6
    if 1e-5 <= size < 1e-3 and not is_signed:
        return 1 - math.floor(math.log10(size))  # two significant figures
    return 0 if size >= 100 else 4


def is_float(cell: Any) -> bool:
    return isinstance(cell, float | np.floating)


def formatted(table: pd.DataFrame, digits: int | None = None) -> pd.DataFrame:
    columns = [format_column(list(cells), digits) for _, cells in table.astype(object).items()]
    shown = pd.DataFrame(dict(enumerate(columns)), table.index, dtype=object)
    return shown.set_axis(table.columns, axis="columns")


def as_text(table: pd.DataFrame) -> str:
    return formatted(table).to_string(max_rows=60)


def described(summary: str, table: pd.DataFrame, warnings: Sequence[str]) -> str:
    paragraphs = [textwrap.fill(f"Warning: {warning}", 100) for warning in dict.fromkeys(warnings)]
    return "\n\n".join([wrapped(summary), as_text(table), *paragraphs])


@dataclass(frozen=True)
class Column:
    """A column of a table, or a level of its index, with the text of each cell."""

    heading: str
    cells: list[Any]
    texts: list[str]
    is_key: bool = False

    @property
    def is_numeric(self) -> bool:
        return all(is_number(cell) or is_missing(cell) for cell in self.cells)


def columns_of(table: pd.DataFrame, digits: int | None = None) -> list[Column]:
    """Return a table's columns, led by its index unless that only counts the lines."""
    if digits is not None:
        require_int("digits", digits, 0, 17)
    columns = []
    if table.index.names != [None] or not isinstance(table.index, pd.RangeIndex):
        for level, name in enumerate(table.index.names):
            keys = list(table.index.get_level_values(level))
            texts = ["n/a" if is_missing(key) else str(key) for key in keys]  # never rounded
            columns.append(Column("" if name is None else str(name), keys, texts, is_key=True))
    for name, cells in table.astype(object).items():
        heading = " ".join(map(str, name)).strip() if isinstance(name, tuple) else str(name)
        columns.append(Column(heading, list(cells), format_column(list(cells), digits)))
    return columns


def is_number(cell: Any) -> bool:
    return isinstance(cell, Real) and not isinstance(cell, bool)


def is_missing(cell: Any) -> bool:
    return pd.api.types.is_scalar(cell) and bool(pd.isna(cell))
