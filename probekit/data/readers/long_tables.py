"""Sorts the rows of a table that has one token a row into sequences."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from probekit.arrays import Ints
from probekit.data.readers.cells import Cells, is_number, plain_number
from probekit.data.readers.padding import EXTENTS
from probekit.data.readers.plausibility import comes_in_runs, notify_of_lookalikes
from probekit.data.readers.tables import Table
from probekit.errors import ProbekitError, notify

_MISSING = re.compile(r"|None|nan|NaN|NA|n/a|N/A|null|#[A-Z/0]+[!?]?")
_ORDER_COLUMN = re.compile(r"t|(trial|step|time_?step|pos(ition)?)([_ .]?(n|no|num|index))?", re.I)


def rows_by_sequence(table: Table, column: str, group: Sequence[str] | None) -> tuple[Ints, Ints]:
    """Return the order of the rows that puts each sequence together, and each sequence's length.

    Sequences come in order of first appearance, and their rows keep the file's order. Without
    `group`, a blank line ends a sequence.
    """
    column, size = table.name(column), len(table.column(column))
    others = {
        name: entries
        for name, entries in table.columns.items()
        if name not in (column, "symbols", *EXTENTS) and _is_flat(entries, size)
    }
    keys = np.zeros(size, np.int64)
    if group is None:
        keys = keys if table.lines is None else between_blank_lines(table.lines)
        _refuse_unnamed_groups(others, keys, column, table.has_rows)
    for name in map(table.name, group or ()):
        if name not in others:
            raise ProbekitError(
                f"group={name!r} must be another column, with one number or string for each token. "
                "If each row is a whole sequence, leave group= out."
            )
        keys = pd.factorize(keys * size + _group_codes(table, name, others.pop(name)))[0]
    order = np.argsort(keys, kind="stable")
    for name in filter(_ORDER_COLUMN.fullmatch, others):
        cells = _codes(others[name])
        steps = pd.to_numeric(pd.Series(cells.names), errors="coerce").to_numpy(float)[cells.codes]
        if (falls := (np.diff(steps[order]) < 0) & (np.diff(keys[order]) == 0)).any():
            raise ProbekitError(
                f"{name!r} goes back within a sequence, in {table.place(order[falls.argmax() + 1])}"
                ". Sort the rows, or list in group= every column that tells sequences apart. If it "
                "is no order, rename it."
            )
    return order, np.bincount(keys)


def between_blank_lines(lines: Ints) -> Ints:
    """Return the number of each token's sequence, given the token's line in the file."""
    starts = _follows_blank(lines)
    if starts.any() and not has_sentences(lines):
        notify(
            f"The blank line above line {lines[starts.argmax()]} was read as the end of a "
            "sequence. If it is not one, remove it."
        )
    return np.cumsum(starts)


def has_sentences(lines: Ints) -> bool:
    """Return whether blank lines part these lines too often to be strays, as in a corpus."""
    return bool(_follows_blank(lines).sum() > 2)


def _follows_blank(lines: Ints) -> np.ndarray:
    follows = np.diff(lines, prepend=lines[:1]) > 1
    is_double_spaced = follows[1:].all()
    return follows & (not is_double_spaced)


def _is_flat(entries: Any, size: int) -> bool:
    if isinstance(entries, list):
        return len(entries) == size and not {list, dict} & set(map(type, entries))
    return np.shape(entries) == (size,)


def _codes(entries: Any) -> Cells:
    return Cells.of_rows([entries]).renamed(lambda name: plain_number(name.strip()))


def _group_codes(table: Table, name: str, entries: Any) -> np.ndarray:
    """Number the groups. A missing or mistyped name would start another sequence, so is refused."""
    cells = _codes(entries)
    words = [label for label in cells.names if not is_number(label)]
    odd = [label for label in words if _MISSING.fullmatch(label)]
    if len(words) == 1 < len(cells.names) and cells.among(words).sum() == 1:
        odd = words
    if odd:
        raise ProbekitError(
            f"{name!r} is {repr(odd[0][:40]) if odd[0] else 'empty'} in "
            f"{table.place(int(cells.among(odd[:1]).argmax()))}, which looks missing or mistyped. "
            "Correct it, or remove that row."
        )
    notify_of_lookalikes(cells.names, "groups")
    return cells.codes


def _refuse_unnamed_groups(others: dict[str, Any], keys: Ints, column: str, has_rows: bool) -> None:
    """Refuse a table in which another column may say where sequences end."""
    for name, entries in others.items():
        cells = _codes(entries)
        changes = (cells.codes[1:] != cells.codes[:-1]) & (np.diff(keys) == 0)
        repeats = has_rows and not keys.any() and len(cells.names) < len(keys)
        if changes.any() and (repeats or comes_in_runs(cells.codes)):
            raise ProbekitError(
                "This table has one token a row, and its other columns may say where sequences "
                f"end. Pass column={column!r} with group={name!r} or the like, or with group='' "
                "if it is all one sequence."
            )
