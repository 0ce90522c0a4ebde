"""Reads labels and groups from a file, in step with their sequences.

The lengths of the sequences are known by then, so a layout is taken only if its counts fit exactly.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from probekit.arrays import Ints
from probekit.data.labels import IGNORED, Labels, by_character, read_labels
from probekit.data.readers.cells import is_number, is_whole, plain_number
from probekit.data.readers.lines import first_lines, split_lines, usual_separator
from probekit.data.readers.long_tables import rows_by_sequence
from probekit.data.readers.padding import EXTENTS, MASKS
from probekit.data.readers.plausibility import notify_of_lookalikes
from probekit.data.readers.tables import LINE_FORMATS, Table, as_names, format_of, read_table
from probekit.data.tokens import Sequences, cut
from probekit.errors import ProbekitError, notify
from probekit.files import PathLike, as_path
from probekit.formats import about_file

LABEL_KEYS = ("labels", "label_column", "label_format", "groups", "groups_column")
_CORPUS_COLUMNS = {
    ("conll", "labels"): "tag",
    ("conll", "tokens"): "word",
    ("conllu", "tokens"): "form",
}
_GAPS = ("", str(IGNORED), "NA", "N/A", "n/a", "#N/A", "nan", "NaN")


@dataclass(frozen=True, kw_only=True)
class LabelFiles:
    """Where the labels and groups are. A column without a file is in the data's own file.

    Attributes:
        labels: A file with a label for each token, in step with the sequences.
        label_column: The column, key or array of labels, or several.
        label_format: The format of the files of labels and groups, if their endings do not say.
        groups: A file that names the group of each sequence. A group is held out whole.
        groups_column: The column that names those groups.
    """

    labels: PathLike | None = None
    label_column: str | Sequence[str] | None = None
    label_format: str | None = None
    groups: PathLike | None = None
    groups_column: str | None = None

    def __post_init__(self) -> None:
        as_names(self.label_column)
        if not isinstance(self.groups_column, str | None):
            raise ProbekitError("groups_column takes one name, as a string.")

    @property
    def columns(self) -> list[str]:
        return list(as_names(self.label_column))

    @property
    def has_labels(self) -> bool:
        return self.labels is not None or bool(self.columns)

    def of_sequences(
        self, path: PathLike, data: Sequences, group: Any, format: str | None = None
    ) -> dict[str, Any]:
        """Return `labels=` and `groups=` for `data`, which was read from `path`."""
        lengths = np.array(list(map(len, data.tokens)))
        found = self.read(path, lengths, group=group, format=format)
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
        format: str | None = None,
    ) -> dict[str, Any]:
        """Return `labels=` and `groups=`, as far as they were named.

        `group` and `format` are the options with which the file `data` was read.
        """
        by = as_names(group)
        if by and (self.labels is not None or self.groups is not None):
            raise ProbekitError(
                "The rows of a long table are sorted into sequences, so another file would be out "
                "of step with them. Put the labels and groups in columns of that table."
            )
        found, path = {}, data
        if self.labels is not None:
            path, format = self.labels, self.label_format
        if self.has_labels:
            named = {
                name: read_label_file(path, name, lengths, per_row=per_row, group=by, format=format)
                for name in self.columns or [None]  # type: ignore[list-item]
            }
            found["labels"] = named if len(named) > 1 else next(iter(named.values()))
        if self.groups is not None:
            path, format = self.groups, self.label_format
        if self.groups is not None or self.groups_column is not None:
            column, count = self.groups_column, len(lengths)
            found["groups"] = read_names(path, column, "groups", count, by, format)
        return found


def read_label_file(
    path: PathLike,
    column: str | None,
    lengths: Ints,
    *,
    per_row: bool = False,
    group: Sequence[str] = (),
    format: str | None = None,
) -> Any:
    """Return a masked array of labels for each sequence, or with `per_row` one for all the rows."""
    path = as_path(path)
    try:
        table, values = _entries(path, format, column, "labels", group)
        if table.format in LINE_FORMATS and not group:
            values = typed_labels(_in_rows(table, values, lengths, per_row))
            if per_row and set(map(len, values)) == {1}:
                values = [row[0] for row in values]
        elif table.is_text:
            values = typed_labels(values)
        elif not (per_row or group):
            values = _unpadded(values, table.columns, lengths)
        if per_row and table.format in ("conll", "conllu"):
            values = list(itertools.chain.from_iterable(values))
        elif not per_row and len(values) == lengths.sum() and not _is_row(values[0]):
            values = cut(values if hasattr(values, "shape") else np.array(values, object), lengths)
        labels = read_labels(repr(column) if column else "It", values, lengths, per_row)
    except ProbekitError as error:
        raise about_file(path, error) from error
    return _masked(labels) if per_row else _by_sequence(labels, lengths)


def read_names(
    path: PathLike,
    column: str | None,
    what: str,
    count: int,
    group: Sequence[str] = (),
    format: str | None = None,
) -> Any:
    """Return the "groups" or the "tokens" of `count` sequences or rows.

    With `group`, each sequence has a list of them. Tokens keep their spaces, since " the" and
    "the" are two tokens.
    """
    path = as_path(path)

    def cleaned(entry: Any) -> Any:
        if isinstance(entry, list):
            return list(map(cleaned, entry))
        return (entry if what == "tokens" else entry.strip()) or None

    try:
        table, values = _entries(path, format, column, what, group)
        if table.is_text:
            values = cleaned(values)
        if table.first_line is not None:
            values = list(filter(None, values))
        if table.format in ("conll", "conllu") and sum(map(len, values)) == count:
            values = list(itertools.chain.from_iterable(values))
        if len(values) != count:
            raise _miscounted(len(values), f"{count:,} {what} are needed", table)
    except ProbekitError as error:
        raise about_file(path, error) from error
    return values


def _entries(
    path: Path, format: str | None, column: str | None, what: str, group: Sequence[str]
) -> tuple[Table, Any]:
    """Return the table, and the entries of `column`. By default that is the one called `what`."""
    format = format_of(path, format)
    usual = () if format in LINE_FORMATS else (what,)
    table = read_table(path, format, named=[column, *group] if column else (), usual=usual)
    if table.unnamed is not None:
        table = table if what == "tokens" else table.without_comments()
        return table, table.unnamed
    if column is None and len(table.columns) == 1:
        [column] = table.columns
    column = column or _CORPUS_COLUMNS.get((format, what), what)
    entries = table.column(column)
    if not group:
        return table, entries
    order, lengths = rows_by_sequence(table, column, group)
    return table, [[entries[row] for row in rows] for rows in cut(order, lengths)]


def _is_row(entry: Any) -> bool:
    return isinstance(entry, list | np.ndarray)


def _masked(labels: Labels) -> np.ma.MaskedArray:
    return np.ma.array(labels.values, mask=~labels.known)


def _by_sequence(labels: Labels, lengths: Ints) -> list[Any]:
    return np.split(_masked(labels), np.cumsum(lengths)[:-1])


def _unpadded(values: Any, beside: Mapping[str, Any], lengths: Ints) -> Any:
    """Remove the labels of padding, if their file marks it with a mask or with lengths."""
    if not beside.keys() & EXTENTS or not all(map(_is_row, values)):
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


def _in_rows(table: Table, lines: list[str], lengths: Ints, per_row: bool) -> list[list[str]]:
    """Return each sequence's labels, from a line for each sequence or a line for each token."""
    n, total, has_header = len(lengths), int(lengths.sum()), table.unnamed is None
    if has_header and len(lines) == total:  # a cell is one label, whatever it holds
        return [list(row) for row in cut(np.array(lines, object), lengths)]
    while lines and not has_header and not lines[-1].strip():
        lines.pop()
    format = "text" if has_header else table.format
    # Where a line is one label, the name of a class may hold spaces.
    is_named = per_row and not all(map(is_number, " ".join(first_lines(lines)).split()))
    separator = usual_separator(lines, "csv") if is_named and "[" not in lines[0] else None
    rows = split_lines(lines, table.first_line, format, separator).rows()
    filled = [row for row in rows if row]
    are_single = set(map(len, filled)) == {1}
    if are_single and len(filled) == total:
        return [row.tolist() for row in cut(np.array(filled, object).ravel(), lengths)]
    if are_single and per_row and len(rows) == n:
        return [row or [""] for row in rows]
    if len(filled) != n or (has_header and len(lines) != n):
        wanted = f"{n:,} rows" if per_row else f"{n:,} sequences, of {total:,} tokens in all"
        raise _miscounted(len(filled), f"there are {wanted}", table)
    if are_single and not per_row and [len(row[0]) for row in filled] == lengths.tolist():
        notify(by_character("The file of labels", filled[0][0]))
        return [list(row[0]) for row in filled]
    if per_row and len(set(map(len, filled))) > 1:
        raise ProbekitError("Its lines differ in their number of labels. Write NA for a gap.")
    return filled


def typed_labels(entries: Sequence[Any]) -> list[Any]:
    """Turn labels that were text into numbers if every one is a number, and each gap into None.

    An entry is one label, or a list of them.
    """
    cells = itertools.chain.from_iterable(e if _is_row(e) else [e] for e in entries)
    every = Counter(map(str.strip, cells))
    names = sorted(every.keys() - _GAPS)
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
        if spelled := sorted((every.keys() & _GAPS) - {"", str(IGNORED)}):
            notify(f"The label {spelled[0]!r} was read as a gap. If it is a class, rename it.")
    once = [name for name in names if every[name] == 1]
    if len(once) == 1 and 1 < sum(every[name] >= 5 for name in names) == len(names) - 1:
        notify(f"The label {once[0][:40]!r} occurs only once. Is it a slip, or a row of totals?")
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
    return [
        [value.get(cell.strip()) for cell in entry] if _is_row(entry) else value.get(entry.strip())
        for entry in entries
    ]


def _spelled_twice(names: Sequence[str], kind: type) -> tuple[str, str] | None:
    """Return two spellings of one number, such as 1 and 01, that may be meant to differ.

    Programs write 1.0 for 1 and -0 for 0, so those do not count.
    """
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


def _miscounted(found: int, wanted: str, table: Table) -> ProbekitError:
    cure = "Check that it belongs to this data."
    if table.first_line is not None:
        cure = "Remove any title or header, or name the column to read."
    return ProbekitError(f"It has {found:,} entries, but {wanted}. {cure}")
