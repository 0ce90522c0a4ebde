"""Tables of one token a row, with other columns that say which sequence a row is in."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from probekit.data.readers.cells import Cells, is_number, plain_number
from probekit.data.readers.plausibility import notify_of_lookalikes
from probekit.errors import ProbekitError, unknown

_MISSING = re.compile(r"nan|NaN|NA|n/a|N/A|null|#[A-Z/0]+[!?]?")
_ORDER_COLUMN = re.compile(r"t|(trial|step|time_?step|pos(ition)?)([_ .]?(n|no|num|index))?", re.I)


def named_column(table: Cells, header: Sequence[str], name: str) -> Cells:
    if name not in header:
        raise unknown("column", name, header)
    if header.count(name) > 1:
        raise ProbekitError(f"Several columns are called {name!r}. Rename all but one.")
    if (too_long := table.lengths > len(header)).any():
        raise ProbekitError(
            f"{table.place(int(too_long.argmax())).capitalize()} has more cells than the header. "
            "Put quotes round a sequence that holds the separator, or remove the header."
        )
    return table.column(header.index(name))


def by_group(
    table: Cells, header: Sequence[str], column: str, group: Sequence[str] | None
) -> Cells:
    """A sequence for each group, in order of first appearance. Rows keep their order."""
    tokens = _filled(table, header, column)
    if group is None:
        _refuse_possible_groups(table, header, column)
    keys = np.zeros(len(tokens), np.int64)
    for name in group or ():
        if name == column:
            raise ProbekitError(f"column= and group= both name {name!r}. Name two columns.")
        pairs = keys * len(table.names) + _labels(table, header, name)
        _, firsts, inverse = np.unique(pairs, return_index=True, return_inverse=True)
        keys = firsts[inverse]
    order = np.argsort(keys, kind="stable")
    for name in header:
        if name not in (column, *(group or ())) and _ORDER_COLUMN.fullmatch(name):
            _refuse_disorder(table, name, table.column(header.index(name)).codes, keys, order)
    sizes = np.bincount(keys)
    return Cells(tokens[order], sizes[sizes > 0], table.names)


def _filled(table: Cells, header: Sequence[str], name: str) -> np.ndarray:
    """The column's cell in every row that is not blank."""
    column = named_column(table, header, name)
    missing = (table.lengths > 0) & (column.count(~column.among([""])) == 0)
    if missing.any():
        raise ProbekitError(
            f"{name!r} is empty in {table.place(int(missing.argmax()))}. Fill it, or remove that "
            "row."
        )
    return column.codes


def _labels(table: Cells, header: Sequence[str], name: str) -> np.ndarray:
    """A column of groups, in which a mistyped or missing label would start another sequence."""
    labels = replace(table, codes=_filled(table, header, name)).renamed(plain_number)
    words = [label for label in labels.names if not is_number(label)]
    odd = [label for label in words if _MISSING.fullmatch(label)]
    if len(words) == 1 < len(labels.names) and labels.among(words).sum() == 1:
        odd = words
    if odd:
        row = np.flatnonzero(table.lengths)[labels.among(odd[:1]).argmax()]
        raise ProbekitError(
            f"{name!r} is {odd[0][:40]!r} in {table.place(int(row))}, which looks missing or "
            "mistyped. Correct it, or remove that row."
        )
    notify_of_lookalikes(labels.names, "groups")
    return labels.codes


def _refuse_possible_groups(table: Cells, header: Sequence[str], column: str) -> None:
    for index, name in enumerate(header):
        codes = table.column(index).codes
        n_values = len(np.unique(codes))
        has_gaps = n_values > 0 and len(codes) < np.count_nonzero(table.lengths)
        if name != column and (1 < n_values < len(codes) or has_gaps):
            raise ProbekitError(
                "This table has one token a row, and its other columns may say where sequences "
                f"end. Pass column={column!r} with group={name!r} or the like, or with group='' "
                "if it is all one sequence."
            )


def _refuse_disorder(
    table: Cells, name: str, codes: np.ndarray, keys: np.ndarray, order: np.ndarray
) -> None:
    if len(codes) < len(keys):
        return
    steps = np.array([float(cell) if is_number(cell) else np.nan for cell in table.names])[codes]
    falls = (np.diff(steps[order]) < 0) & (np.diff(keys[order]) == 0)
    if falls.any():
        row = np.flatnonzero(table.lengths)[order[falls.argmax() + 1]]
        raise ProbekitError(
            f"{name!r} goes back within a sequence, in {table.place(int(row))}. Sort the rows, or "
            "list in group= every column that tells sequences apart. If it is no order, rename it."
        )
