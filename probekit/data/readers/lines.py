"""Cuts lines of text into cells, for tables, sequences and labels alike."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from operator import add

from probekit.data.readers.cells import Cells, is_number
from probekit.errors import ProbekitError

_SEPARATORS = "\t;,"  # the first wins a tie: a comma is the likeliest to be part of a cell
_QUOTED = r'"(?:[^"]|"")*+"'
_LIST = re.compile(r"""\s*[\[(]((?:'[^']*'|"[^"]*"|[^][()'"])*+)(?<! )[\])],?\s*""")
_LIST_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,]+)""")


def first_lines(lines: Iterable[str], count: int = 1000) -> list[str]:
    """Return the start of each of the first lines that are not blank."""
    return [line[:5000] for line in itertools.islice(filter(str.strip, lines), count)]


def usual_separator(lines: Iterable[str], format: str) -> str:
    """Return the separator that most lines hold, so that a title has no say.

    Where it is too rare for that, the format's own is returned. That of text is a space, which
    stands for any white space.
    """
    top = [re.sub(_QUOTED, "x", line) for line in first_lines(lines)]
    if format == "text":
        top = [line.strip(_SEPARATORS + " ") for line in top]
    n_lines = {mark: sum(mark in line for line in top) for mark in _SEPARATORS}
    best = max(n_lines, key=n_lines.__getitem__)
    if format == "csv":
        return best if n_lines[best] else ","
    if format == "tsv":
        return best if n_lines[best] > max(len(top) / 2, 2 * n_lines["\t"]) else "\t"
    n_spaces = sum(len(cell.split()[1:]) for line in top for cell in line.split(best))
    return best if sum(line.count(best) for line in top) > n_spaces else " "


def split_cells(
    lines: Iterable[str], separator: str, first_line: int = 1, keeps_spaces: bool = False
) -> Iterator[list[str]]:
    """Yield the cells of each row, without the empty ones at its end.

    Only between commas or semicolons can a quote hold a separator or a line's end. Elsewhere a
    bare quote is a cell like any other, as corpora write it.
    """
    rows: Iterable[list[str]]
    if separator in (",", ";"):
        rows = _csv_rows(lines, separator, first_line, keeps_spaces)
        keeps_spaces = True  # any that are left were in quotes
    else:
        rows = (_plain_row(line, separator) for line in lines)
    for row in rows:
        while row and not (row[-1] if keeps_spaces else row[-1].strip()):
            row.pop()
        yield row


def split_lines(
    lines: Sequence[str], first_line: int | None, format: str, separator: str | None = None
) -> Cells:
    """Return a row of words for each line. A line may be a list as Python or NumPy prints it."""
    if separator is None and _are_lists(lines):
        return _of_lists(lines, first_line)
    if separator is None and not any(re.search(r'[\s,;"]', line) for line in set(lines)):
        return Cells.of_column(lines, first_line)  # much quicker, for a token on each line
    mark = usual_separator(lines, format) if separator is None else separator.strip(" ") or " "
    cells = Cells.of_rows(split_cells(lines, mark, first_line or 1), first_line).renamed(str.strip)
    if format != "text" and separator is None and cells.lengths.max(initial=0) == 1:
        if {line for line in first_lines(lines) if "," in line} == {mark}:
            raise ProbekitError(
                "A line holds only a comma, which could be a token or an empty row. Put it in "
                "quotes or remove it, or pass format='text'."
            )
        return split_lines(cells.column(0).tolist(), first_line, "text")
    return cells


def _csv_rows(
    lines: Iterable[str], separator: str, first_line: int, keeps_spaces: bool
) -> Iterator[list[str]]:
    ended = map(add, lines if keeps_spaces else map(str.rstrip, lines), itertools.repeat("\n"))
    rows = csv.reader(ended, delimiter=separator, skipinitialspace=not keeps_spaces, strict=True)
    done = 0
    try:
        for row in rows:
            yield row
            done = rows.line_num
    except csv.Error as error:
        raise ProbekitError(
            f"Line {first_line + done} cannot be split ({error}). Check its quotes; for very long "
            "cells, use JSON Lines."
        ) from None


def _plain_row(line: str, separator: str) -> list[str]:
    """Split at every separator. A cell that R or pandas wrapped in quotes loses them."""
    cells = line.split(None if separator == " " else separator)
    if '"' not in line:
        return cells
    if separator == " " and not all(re.fullmatch('".+"|NA', c) or is_number(c) for c in cells):
        return cells  # these are a sentence's own quotes
    return [c[1:-1].replace('""', '"') if re.fullmatch(_QUOTED, c) else c for c in cells]


def _are_lists(lines: Sequence[str]) -> bool:
    """Return whether every line is a printed list. Brackets round no items may be symbols."""
    has_items = any(re.search(r"\w['\"]?[, ]+\S|'\w", line) for line in first_lines(lines))
    return has_items and all(map(_LIST.fullmatch, filter(str.strip, lines)))


def _of_lists(lines: Sequence[str], first_line: int | None) -> Cells:
    lists = map(_LIST.fullmatch, lines)
    items = (_LIST_ITEM.findall(found[1]) if found else [] for found in lists)
    cells = Cells.of_rows(([a or b or bare for a, b, bare in row] for row in items), first_line)
    if "..." in cells.names and any(" ... " in line for line in lines):
        raise ProbekitError(
            "NumPy shortened these sequences with '...' when it printed them. Save them again, "
            "as lists or as an array."
        )
    return cells
