"""Sequences that come with their structure: JSON, JSON Lines, .npy and .npz."""

import itertools
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from probekit.data.readers.cells import Cells, name_of
from probekit.data.readers.lines import split_lines
from probekit.data.readers.long_tables import by_group
from probekit.data.readers.options import Options
from probekit.data.readers.padding import EXTENTS, MASKS, within_extents
from probekit.errors import ProbekitError, unknown
from probekit.formats import parse_json, read_npy, read_npz

_JSON_KEYS = ("tokens", "sequences", "sequence", "text", "data")
_SCALARS = {str, int, float, bool}


class Stored(NamedTuple):
    cells: Cells
    as_numbers: bool = False
    symbols: Any = None  # the names of the tokens, where the file lists them


def array_cells(path: Path, options: Options) -> Stored:
    key = options.column or "tokens"
    if path.suffix.lower() == ".npy":
        arrays = {key: read_npy(path)}
    else:
        arrays = read_npz(path, only=(key, "symbols", *EXTENTS, *(options.group or ())))
        if key not in arrays:
            raise ProbekitError(f"It has no array called {key!r}. Name the array with column=.")
    array = arrays[key]
    if array.ndim not in (1, 2) or array.size == 0:
        raise ProbekitError(f"The array must be [sequences, length], got shape {array.shape}.")
    if array.dtype.kind == "U":
        points = np.frombuffer(array.tobytes(), f"{array.dtype.byteorder}u4")
        if points.max(initial=0) > sys.maxunicode:
            raise ProbekitError("Its strings are damaged. Copy it again, or save it again.")
    if options.group:
        cells = _of_columns({name: a.tolist() for name, a in arrays.items()}, key, options.group)
    else:
        array = np.atleast_2d(array[:, 0] if array.shape[1:] == (1,) else array)
        values = np.unique(array)
        codes, lengths = np.searchsorted(values, array.ravel()), np.full(len(array), array.shape[1])
        cells = Cells(codes, lengths, list(map(name_of, values.tolist())))
        cells = within_extents(cells, {name: a for name, a in arrays.items() if name != key})
    symbols = arrays["symbols"].tolist() if "symbols" in arrays else None
    return Stored(cells, array.dtype.kind != "U", symbols)


def json_cells(text: str, by_line: bool, options: Options) -> Stored:
    column, beside = options.column, {}
    if by_line:
        numbered = enumerate(text.split("\n"), 1)
        records = [parse_json(line, number) for number, line in numbered if line.strip()]
    else:
        document = parse_json(text)
        records = _entry(document, column)
        records = records if isinstance(records, list) else [records]
        if isinstance(document, dict):
            beside = {key: value for key, value in document.items() if value is not records}
    has_objects = dict in set(map(type, records))
    items = [_entry(record, column) for record in records] if has_objects else records
    kinds = set(map(type, items))
    if has_objects and kinds <= _SCALARS and all(isinstance(r, dict) for r in records):
        cells = _of_strings(items, options) if kinds == {str} and not options.group else None
        if cells is None or cells.first_line is None:  # each record is one token
            key = column or _key(records[0], None)
            columns = {name: [r.get(name, "") for r in records] for name in records[0]}
            cells = _of_columns(columns, key, options.group)
            return Stored(cells, str not in kinds, beside.get("symbols"))
        return Stored(replace(cells, first_line=None))
    if options.group:
        cells = _of_columns({**beside, column or "": items}, column or "", options.group)
        return Stored(cells, str not in kinds, beside.get("symbols"))
    if kinds <= {str}:
        return Stored(replace(_of_strings(items, options), first_line=None))
    rows = items if list in kinds else [items]
    kinds = set()
    for number, row in enumerate(rows):
        kinds |= set(map(type, row)) if isinstance(row, list) else {dict}
        if not kinds <= _SCALARS:
            raise ProbekitError(
                f"Sequence {number} must be a list of numbers or strings, got {row!r:.60}."
            )
    for name in MASKS:
        if name != column and isinstance(records[0], dict) and name in records[0]:
            beside[name] = [r.get(name) if isinstance(r, dict) else None for r in records]
    cells = within_extents(Cells.of_rows(rows), beside)
    return Stored(cells, str not in kinds, beside.get("symbols"))


def _of_strings(strings: list[str], options: Options) -> Cells:
    """As `split_lines` reads them, but a newline in a string does not end it."""
    if options.unit in ("character", "text"):
        return replace(Cells.of_characters(strings), first_line=0)
    text = "\n".join(string.replace("\n", " ").strip() for string in strings if string)
    if "\0" in text:
        raise ProbekitError("A string holds a NUL character. Remove it, or pass unit='character'.")
    return split_lines(text, 0, options)


def _of_columns(columns: Mapping[str, Any], column: str, group: Sequence[str] | None) -> Cells:
    """A long table, held as a list for each column."""
    size = len(columns[column])
    header = [
        name
        for name, values in columns.items()
        if isinstance(values, list) and len(values) == size and set(map(type, values)) <= _SCALARS
    ]
    for name in (column, *(group or ())):
        if name not in columns:
            raise unknown("column", name, columns)
        if name not in header:
            raise ProbekitError(
                f"{name!r} must hold one number or string for each token. Fill its gaps, or if "
                "each record is a whole sequence, leave group= out."
            )
    table = Cells.of_rows(list(zip(*(columns[name] for name in header), strict=True)))
    return by_group(table, header, column, group)


def _entry(item: Any, column: str | None) -> Any:
    return item[_key(item, column)] if isinstance(item, dict) else item


def _key(item: dict[str, Any], column: str | None) -> str:
    """The entry of a JSON object that holds the sequences, where it is clear which is meant."""
    keys = [key for key in item if key == column] or [key for key in item if key in _JSON_KEYS]
    keys = keys or [key for key, value in item.items() if isinstance(value, list)]
    if len(keys) != 1 or (column not in (None, *keys) and not _holds_objects(item[keys[0]])):
        listed = ", ".join(map(repr, itertools.islice(item, 10)))
        raise ProbekitError(f"Name the key that holds the sequences with column=. Found: {listed}.")
    return keys[0]


def _holds_objects(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)
