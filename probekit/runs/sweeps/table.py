"""A sweep's table: the figures of each cell's results.json, on one line."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from probekit.runs import headlines
from probekit.runs.analysis_table import ANALYSES
from probekit.runs.sweeps.grid import Cell, label

_OTHER_HEADLINES = {"train": headlines.train, "fit_hmm": headlines.fit_hmm}


def cell_table(
    cells: Sequence[Cell], records: Mapping[str, Mapping[str, Any]], errors: Mapping[str, str]
) -> pd.DataFrame:
    """The grid's keys, then `SECTION.FIGURE`, then the number of `warnings` and the `error`."""
    lines = []
    for cell in cells:
        line = {key: label(value) for key, value in cell.values.items()}
        record = records.get(cell.name, {})
        for name, value in _figures(record).items():
            is_choice = name in line and name.endswith("n_states")
            line.setdefault(f"{name}_chosen" if is_choice else name, value)
        lines.append(line)
    names = dict.fromkeys(name for line in lines for name in line)
    columns = {name: _column([line.get(name) for line in lines]) for name in names}
    counts = [len(warnings_of(records[c.name])) if c.name in records else None for c in cells]
    columns["warnings"] = pd.array(counts, "Int64")
    columns["error"] = pd.array([errors.get(cell.name) for cell in cells], "string")
    return pd.DataFrame(columns, pd.Index([cell.name for cell in cells], name="cell"))


def warnings_of(record: Mapping[str, Any]) -> list[str]:
    return list(dict.fromkeys(w for part in _sections(record).values() for w in part["warnings"]))


def _sections(record: Mapping[str, Any]) -> dict[str, Any]:
    return {k: part for k, part in record.items() if isinstance(part, dict) and "summary" in part}


def _figures(record: Mapping[str, Any]) -> dict[str, Any]:
    readers = {name: analysis.headline for name, analysis in ANALYSES.items()} | _OTHER_HEADLINES
    return {
        f"{section}.{name}": value
        for section, part in _sections(record).items()
        for name, value in readers.get(section, headlines.scalars)(part).items()
    }


def _column(values: list[Any]) -> Any:
    """The values in a type that keeps whole numbers whole, and a missing verdict missing."""
    kinds = {type(value) for value in values if value is not None}
    if kinds in ({bool}, {int}, {str}):
        return pd.array(values)
    if kinds <= {int, float}:
        return [math.nan if value is None else float(value) for value in values]
    return pd.array(values, object)
