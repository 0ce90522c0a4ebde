"""Reads labels and groups from text, tables, JSON and arrays, in step with their sequences.

The lengths of the sequences are known by then, so a layout is taken only if its counts fit exactly.
"""

from __future__ import annotations

import itertools
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from probekit.arrays import Ints
from probekit.data.labels import IGNORED, Labels, by_character, read_labels
from probekit.data.readers.array_files import ARRAY_SUFFIXES, read_arrays
from probekit.data.readers.cells import Cells, is_number, is_whole, plain_number, split, verbatim
from probekit.data.readers.lines import first_lines, unbracketed, usual_separator
from probekit.data.readers.long_tables import by_group, named_column
from probekit.data.readers.padding import EXTENTS, MASKS
from probekit.data.readers.plausibility import notify_of_lookalikes
from probekit.data.readers.sequence_files import file_text
from probekit.data.readers.text import after_lines
from probekit.data.tokens import Sequences, cut
from probekit.errors import ProbekitError, notify, unknown
from probekit.files import PathLike, as_path
from probekit.formats import about_file, parse_json

LABEL_KEYS = ("labels", "label_column", "groups", "groups_column")
_GAPS = ("", str(IGNORED), "NA", "N/A", "n/a", "#N/A", "nan", "NaN")
_HEADER_LINES = 10


@dataclass(frozen=True, kw_only=True)
class LabelFiles:
    """Where the labels and groups are. A column without a file is in that of the data."""

    labels: PathLike | None = None
    label_column: str | Sequence[str] | None = None
    groups: PathLike | None = None
    groups_column: str | None = None

    def __post_init__(self) -> None:
        given = self.label_column
        names = [*(given if isinstance(given, list | tuple) else [given]), self.groups_column]
        if not all(name is None or isinstance(name, str) for name in names):
            raise ProbekitError("label_column and groups_column take names, as strings.")

    @property
    def columns(self) -> list[str]:
        given = self.label_column
        return [given] if isinstance(given, str) else list(given or ())

    @property
    def has_labels(self) -> bool:
        return self.labels is not None or bool(self.columns)

    def of_sequences(self, path: PathLike, data: Sequences, group: Any) -> dict[str, Any]:
        """For the sequences that were read from `path`."""
        lengths = np.array(list(map(len, data.tokens)))
        found = self.read(path, lengths, group=group)
        if isinstance(found.get("groups", [None])[0], list | np.ndarray):
            found["groups"] = _by_sequence(
                read_labels("groups", found["groups"], lengths, False), lengths
            )
        return found

    def read(
        self,
        data: PathLike,
        lengths: Ints,
        *,
        per_row: bool = False,
        group: str | Sequence[str] | None = None,
    ) -> dict[str, Any]:
        """`labels=` and `groups=`, as far as they were named. `group` is that of a long table."""
        by = [group] * bool(group) if isinstance(group, str) else list(group or ())
        if by and (self.labels is not None or self.groups is not None):
            raise ProbekitError(
                "The rows of a long table are sorted into sequences, so another file would be out "
                "of step with them. Put the labels and groups in columns of that table."
            )
        found, path = {}, data if self.labels is None else self.labels
        if self.has_labels:
            named = {
                column: read_label_file(path, column, lengths, per_row=per_row, group=by)
                for column in self.columns or [None]  # type: ignore[list-item]
            }
            found["labels"] = named if len(named) > 1 else next(iter(named.values()))
        if self.groups is not None or self.groups_column is not None:
            path = path if self.groups is None else self.groups
            found["groups"] = read_names(path, self.groups_column, "groups", len(lengths), by)
        return found


def read_label_file(
    path: PathLike,
    column: str | None,
    lengths: Ints,
    *,
    per_row: bool = False,
    group: Sequence[str] = (),
) -> Any:
    """A masked array of labels for each sequence, or with `per_row` one for all the rows."""
    path = as_path(path)
    try:
        values, is_text = _values(path, column, "labels", group, None if per_row else lengths)
        if is_text:
            values = _typed(values if group else _in_rows(values, column, lengths, per_row))
        if per_row and is_text and set(map(len, values)) == {1}:
            values = [row[0] for row in values]
        elif not per_row and len(values) == lengths.sum() and np.ndim(values[0]) == 0:
            values = cut(values if hasattr(values, "shape") else np.array(values, object), lengths)
        labels = read_labels(repr(column) if column else "It", values, lengths, per_row)
    except ProbekitError as error:
        raise about_file(path, error) from error
    return _masked(labels) if per_row else _by_sequence(labels, lengths)


def _masked(labels: Labels) -> np.ma.MaskedArray:
    return np.ma.array(labels.values, mask=~labels.known)


def _by_sequence(labels: Labels, lengths: Ints) -> list[Any]:
    return np.split(_masked(labels), np.cumsum(lengths)[:-1])


def read_names(
    path: PathLike, column: str | None, what: str, count: int, group: Sequence[str] = ()
) -> Any:
    """A name for each of `count` sequences or rows; in a long table, for each of their tokens."""
    path = as_path(path)
    try:
        values, is_text = _values(path, column, what, group)
        if is_text and group:
            return [[name or None for name in row] for row in values]
        if is_text:
            values = [name or None for name in values] if column else list(filter(None, values))
        if len(values) != count:
            raise _miscounted(len(values), f"{count:,} {what} are needed", column)
    except ProbekitError as error:
        raise about_file(path, error) from error
    return values


def _values(
    path: Path, column: str | None, usual: str, group: Sequence[str], lengths: Ints | None = None
) -> tuple[Any, bool]:
    """One column, or each line of a text that has no columns; and whether those are text."""
    suffix, names = Path(path.name.lower().removesuffix(".gz")).suffix, [column or usual, *group]
    is_text = suffix not in (*ARRAY_SUFFIXES, ".json", ".jsonl", ".ndjson")
    as_written = usual == "tokens"  # " the" and "the" are two tokens
    columns: dict[str, Any]
    if suffix in ARRAY_SUFFIXES:
        columns = read_arrays(path, names[0])
        if len(columns) == 1 and column is None:
            columns = {usual: next(iter(columns.values()))}
    else:
        text = unicodedata.normalize("NFC", file_text(path, suffix))
        if not is_text:
            columns = _records(text, suffix != ".json", names[0])
        elif column is not None:
            columns = _table(text, names, as_written)
        elif as_written:
            return text.split("\n"), True
        else:
            return [line.strip() for line in text.rstrip().split("\n")], True
    for name in names:
        if name not in columns:
            raise unknown("column", name, columns)
        if not isinstance(columns[name], list) and np.ndim(columns[name]) == 0:
            raise ProbekitError(f"{name!r} must be a list, but it is one value.")
    values = columns[names[0]]
    if not group:
        return values if lengths is None else _unpadded(values, columns, lengths), is_text
    # The rows' numbers are sorted into sequences just as the tokens were.
    table = Cells.of_rows(list(zip(itertools.count(), *(list(columns[name]) for name in group))))
    rows = by_group(table, ["\0row", *group], "\0row", group)
    numbers = np.array([int(rows.names[code]) for code in rows.codes])
    if len(numbers) != len(values):
        raise _miscounted(len(values), f"{group[0]!r} has {len(numbers):,}", column)
    return [[values[k] for k in own] for own in cut(numbers, rows.lengths)], is_text


def _unpadded(values: Any, beside: Mapping[str, Any], lengths: Ints) -> Any:
    """Labels lose the cells that their tokens lost, if their file marks the padding."""
    if not beside.keys() & EXTENTS or not all(isinstance(r, list | np.ndarray) for r in values):
        return values
    mask = next((beside[name] for name in MASKS if name in beside), None)
    try:
        if mask is None:
            rows = [row[: int(n)] for row, n in zip(values, beside["lengths"], strict=True)]
        else:
            pairs = (zip(row, real, strict=True) for row, real in zip(values, mask, strict=True))
            rows = [[label for label, real in row if real] for row in pairs]
    except (TypeError, ValueError):  # they are not laid out as the labels are
        return values
    rows = [row for row in rows if len(row)]
    return rows if list(map(len, rows)) == lengths.tolist() else values


def _table(text: str, names: Sequence[str], as_written: bool) -> dict[str, list[str]]:
    """The header is the first line that has the first name. Blank rows are left out.

    With `as_written`, the cells under the first name keep their spaces.
    """
    top = first_lines(text)
    widest: list[str] = []
    separator = usual_separator(list(top.values()), is_table=True)
    if separator is None and any(line.strip().strip('"') == names[0] for line in top.values()):
        separator = ","  # one column, whose cells may hold spaces
    for index, line in itertools.islice(top.items(), _HEADER_LINES):
        header = next(iter(split(line, separator, index + 1).head(1, len(line))), [])
        if names[0] in header:
            break
        widest = max(widest, header, key=len)
    else:
        raise unknown("column", names[0], widest)
    body = after_lines(text, index + 1)
    table, columns = split(body, separator, index + 2), {}
    for name in names:
        column, cells = named_column(table, header, name), np.full(len(table.lengths), "", object)
        cells[column.lengths > 0] = np.array(column.names, object)[column.codes]
        filled = table.lengths > 0
        if as_written and separator and name == names[0]:
            lines = body.split("\n")[: len(cells)]
            cells[:] = verbatim(
                lines, separator, header.index(name), spaced=f"{separator} " in line
            )
            filled = filled if len(header) > 1 else cells != ""
        columns[name] = cells[filled].tolist()
    return columns


def _records(text: str, by_line: bool, name: str) -> dict[str, Any]:
    lines = enumerate(text.split("\n"), 1)
    found = [parse_json(s, n) for n, s in lines if s.strip()] if by_line else parse_json(text)
    if isinstance(found, dict):
        return found
    if not (isinstance(found, list) and found and all(isinstance(r, dict) for r in found)):
        return {name: found}
    keys = dict.fromkeys(itertools.chain.from_iterable(found))
    return {key: [record.get(key) for record in found] for key in keys}


def _in_rows(lines: list[str], column: str | None, lengths: Ints, per_row: bool) -> list[list[str]]:
    """Each sequence's cells, from a line for each sequence or a line for each token."""
    n, total = len(lengths), int(lengths.sum())
    if column is not None and len(lines) == total:  # a cell is one label, whatever it holds
        return [list(row) for row in cut(np.array(lines, object), lengths)]
    text, is_table = "\n".join(lines), per_row or len(lines) != n
    separator = usual_separator(list(first_lines(text).values()), is_table)
    if per_row and separator is None and not all(map(is_number, text.split()[:1000])):
        separator = ","  # the name of a class may hold spaces
    cells = unbracketed(text, 1) or split(text, separator, 1)
    every = np.array(cells.names, object)[cells.codes]
    rows = [row.tolist() for row in cut(every, cells.lengths)] if len(every) else []
    filled = [row for row in rows if row]
    are_single = set(map(len, filled)) == {1}
    if are_single and len(filled) == total:
        return [row.tolist() for row in cut(every, lengths)]
    if are_single and per_row and len(rows) == n:
        return [row or [""] for row in rows]
    if len(filled) != n or (column is not None and len(lines) != n):
        wanted = f"{n:,} rows" if per_row else f"{n:,} sequences, of {total:,} tokens in all"
        raise _miscounted(len(filled), f"there are {wanted}", column)
    if are_single and not per_row and [len(row[0]) for row in filled] == lengths.tolist():
        notify(by_character("The file of labels", filled[0][0]))
        return [list(row[0]) for row in filled]
    if per_row and len(set(map(len, filled))) > 1:
        raise ProbekitError("Its lines differ in their number of labels. Write NA for a gap.")
    return filled


def _typed(rows: Sequence[Sequence[str]]) -> list[list[Any]]:
    """Numbers if every cell is one, else strings. None is a gap."""
    every = set(itertools.chain.from_iterable(rows))
    names = sorted(every - set(_GAPS))
    words = [name for name in names if not is_number(name)]
    fractions = [s for s in names if re.fullmatch(r"-?\d*[.,]\d+(e[-+]?\d+)?%?", s, re.I)]
    if words and fractions:
        raise ProbekitError(
            f"The labels look like quantities, but {words[0][:40]!r} is not a plain number. Write "
            "decimals with a point, and NA for a gap."
        )
    if words:
        notify_of_lookalikes(names, "labels")
        if len(words) <= len(names) / 2:
            notify(f"The label {words[0][:40]!r} stands among numbers, and is read as a class.")
        if spelled := sorted(every.intersection(_GAPS) - {"", str(IGNORED)}):
            notify(f"The label {spelled[0]!r} was read as a gap. If it is a class, rename it.")
    kind = str if words else int if all(map(is_whole, names)) else float
    if not words and (pair := _spelled_twice(names, kind)):
        reading = (
            "so all were read as classes, as written. If they are numbers, write each in one way"
            if kind is int
            else "and were read as one. If they are different classes, put a letter before each"
        )
        notify(f"The labels {pair[0]!r} and {pair[1]!r} are one number, {reading}.")
        kind = str if kind is int else kind
    value: dict[str, Any] = {name: kind(name) for name in names}
    if kind is not str and str(IGNORED) in every:
        value[str(IGNORED)] = IGNORED  # which may be one more value of a quantity
    return [[value.get(name) for name in row] for row in rows]


def _spelled_twice(names: Sequence[str], kind: type) -> tuple[str, str] | None:
    """Such as 1 and 01, or 1.1 and 1.10. Programs write 1.0 for 1 and -0 for 0, so not those."""
    seen: dict[Any, str] = {}
    for name in names:
        other = seen.setdefault(kind(name), name)
        if (
            other != name
            and "-0" not in (other, name)
            and plain_number(other) != plain_number(name)
        ):
            return other, name
    return None


def _miscounted(found: int, wanted: str, column: str | None) -> ProbekitError:
    cure = "Check that it belongs to this data."
    if column is None:
        cure = "Remove any title or header, or name the column to read."
    return ProbekitError(f"It has {found:,} entries, but {wanted}. {cure}")
