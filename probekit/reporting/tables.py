"""How tables and their numbers are shown."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from probekit.reporting.checks import wrapped


def format_cell(value: Any) -> str:
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if value is None or value is pd.NA:
        return "n/a"
    if not isinstance(value, float | np.floating):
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


def formatted(table: pd.DataFrame) -> pd.DataFrame:
    return table.astype(object).apply(lambda column: column.map(format_cell))


def as_text(table: pd.DataFrame) -> str:
    return formatted(table).to_string(max_rows=60)


def described(summary: str, table: pd.DataFrame, warnings: Sequence[str]) -> str:
    paragraphs = [textwrap.fill(f"Warning: {warning}", 100) for warning in warnings]
    return "\n\n".join([wrapped(summary), as_text(table), *paragraphs])


def as_html(table: pd.DataFrame) -> str:
    with pd.option_context("display.max_colwidth", None):
        return formatted(table).to_html(border=0, escape=True, max_rows=200)
