"""Tells a table's titles, headers and label columns from its sequences."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from probekit.data.readers.cells import Cells, is_number, plain_number
from probekit.data.readers.options import Options
from probekit.data.readers.plausibility import refuse_long_table
from probekit.data.tokens import occurrences
from probekit.errors import ProbekitError, notify, unknown

_MAX_HEADINGS = 10
_SEQUENCE_COLUMN = re.compile(r"(seq(uence)?|token|symbol|text|obs(ervation)?)s?", re.I)
_ID_COLUMN = re.compile(r"|#|index|idx|name|row|Unnamed: 0|(.*[_ ])?id", re.I)
_LONG_TABLE_COLUMN = re.compile(
    r"subject|participant|session|episode|trial|step|time|(.*_)?id", re.I
)
_POSITION_COLUMN = re.compile(r"([^0-9]{0,30})([0-9]{1,9})")
_WHOLE_SEQUENCE = re.compile(r"(seq(uence)?|subj(ect)?|participant|chain|run|walk)[_ .]?", re.I)


class Line(NamedTuple):
    number: int
    cells: Sequence[str]


def has_separator(cell: str) -> bool:
    return re.search(r"[\s,;]", cell) is not None


def find_header(lines: list[Line], options: Options, is_table: bool) -> Line | None:
    """The last of a file's first lines that is not data, if there is one."""
    if options.column is not None:
        top = lines[:_MAX_HEADINGS]
        named = [line for line in top if options.column in line.cells]
        if not named:
            widest = max((line.cells for line in top), key=len, default=())
            raise unknown("column", options.column, widest)
        return named[0]
    if options.skip_rows is not None:
        return None
    alphabet = None if options.alphabet is None else set(options.alphabet)
    if not (count := _count_headings(lines, alphabet, is_table)):
        return None
    notify(
        f"Skipped up to line {lines[count - 1].number} as a title or header. If that is data, "
        "pass skip_rows=0."
    )
    return lines[count - 1]


def sequence_column(header: Sequence[str], width: int) -> str | None:
    """The one column whose name says that it holds the sequences."""
    named = [name for name in header if _SEQUENCE_COLUMN.fullmatch(name)]
    return named[0] if len(named) == 1 and 1 < width <= len(header) else None


def without_labels(cells: Cells, header: Sequence[str]) -> Cells:
    """A table of one sequence a row, without the column that only names the rows."""
    if len(header) > 1 and _ID_COLUMN.fullmatch(header[0]):
        ids = cells.column(0).codes
        if len(np.unique(ids)) < len(ids):
            raise ProbekitError(
                f"The column {header[0]!r} repeats, as if a sequence took several rows. Name the "
                f"column of tokens with column=, and pass group={header[0]!r}."
            )
        is_token = np.ones(len(cells.codes), bool)
        is_token[cells.starts[cells.lengths > 0]] = False
        cells, header = cells.keep(is_token), header[1:]
    _refuse_stray_columns(header)
    if len(header) > 1 and (named := next(filter(_LONG_TABLE_COLUMN.fullmatch, header), None)):
        raise ProbekitError(
            f"The column {named!r} suggests one token a row. Name the tokens' column with "
            "column= and the sequences' with group=. If each row is a sequence, head its label "
            "'id' in the first column, or pass skip_rows= to read every column."
        )
    _refuse_labels(cells)
    if len(header) > 1 and not all(map(_POSITION_COLUMN.fullmatch, header)):
        refuse_long_table(cells, header)
    return cells


def _count_headings(lines: list[Line], alphabet: Collection[str] | None, is_table: bool) -> int:
    """How many of the first lines are unlike the lines of data below them."""
    if len(lines) == 1 and is_table and alphabet is None and _reads_as_names(lines[0].cells):
        return 1
    top, widest = max(min(_MAX_HEADINGS, len(lines) - 1), 0), 0
    for count, line in enumerate(lines[:top]):
        if len(line.cells) > widest and _names_the_data(line, lines[count + 1 :][:2000], is_table):
            return count + 1
        widest = max(widest, len(line.cells))
    for count, line in enumerate(lines[:top]):
        below = lines[max(count + 1, min(top, len(lines) // 2)) :][:2000]
        follows_header = count > 0 and len(lines[count - 1].cells) >= len(line.cells)
        if not follows_header and _numbers_the_columns(line, below, is_table):
            return count + 1
        if not _is_unlike(line, below, alphabet, is_table):
            return count
    return top


def _reads_as_names(cells: Sequence[str]) -> bool:
    patterns = _SEQUENCE_COLUMN, _ID_COLUMN, _POSITION_COLUMN
    return len(set(cells)) == len(cells) and all(
        not is_number(cell) and any(p.fullmatch(cell) for p in patterns) for cell in cells
    )


def _names_the_data(line: Line, below: list[Line], is_table: bool) -> bool:
    """Whether this is a header as wide as the table, with a column called sequence or the like."""
    named = [cell for cell in line.cells if _SEQUENCE_COLUMN.fullmatch(cell)]
    if not named or not (is_table or len(line.cells) <= 2):
        return False
    return all(len(o.cells) <= len(line.cells) and named[0] not in o.cells for o in below)


def _numbers_the_columns(line: Line, below: list[Line], is_table: bool) -> bool:
    """Whether this is the header 0, 1, 2, ... that pandas writes."""
    cells = [cell for cell in line.cells if cell]
    counts_up = cells in ([str(first + k) for k in range(len(cells))] for first in (0, 1))
    if not counts_up or any(len(other.cells) > len(line.cells) for other in below):
        return False
    if len(cells) < 3 and not (is_table and line.number == 1 and cells[:1] == ["0"]):
        return False
    seen = [cell for other in below for cell in other.cells[:1000]]
    symbols = set(map(plain_number, set(seen)))
    if not line.cells[0] or (len(set(cells) - symbols) >= 2 and len(seen) >= 10 * len(symbols)):
        return True
    if is_table:
        raise _either(line, "a header that numbers the columns")
    return False


def _is_unlike(
    line: Line, below: list[Line], alphabet: Collection[str] | None, is_table: bool
) -> bool:
    """Whether most of what this line holds never occurs below it."""
    cells = [cell for cell in line.cells if cell]
    if all(len(other.cells) == 1 for other in below):
        own, seen = _pieces([line], below, alphabet), _pieces(below, below, alphabet)
    else:
        own, seen = cells, [cell for other in below for cell in other.cells[:1000]]
    counts = Counter(seen)
    known = {*map(plain_number, counts), *(alphabet or ())}
    new = [piece for piece in own if piece not in known and plain_number(piece) not in known]
    if len(new) < len(own) / 2 or all(map(is_number, new)):
        return False
    is_wordy = max(map(len, cells)) > 1
    if alphabet is not None or all(map(is_number, counts)):
        return is_wordy or len(new) == len(own)
    if len(set(cells)) < len(cells) or len(set(own)) <= len(own) / 3:
        return False  # headings do not repeat themselves
    # Good and Turing: where few symbols were seen only once, a line of new ones is not data.
    is_closed = sum(count == 1 for count in counts.values()) <= len(seen) / 4
    is_clear = len(seen) >= 30 or all(len(symbol) == 1 for symbol in counts)
    if is_wordy and is_closed and (is_clear or _reads_as_names(cells)):
        return True
    if is_closed or (is_table and len(new) == len(own)):
        raise _either(line, "a header")
    return False


def _pieces(lines: list[Line], below: list[Line], alphabet: Collection[str] | None) -> list[str]:
    """The would-be tokens of `lines`, if cut as the single cells of `below` are."""
    strings = [" ".join(line.cells)[:2000] for line in lines]
    others = [line.cells[0] for line in below]
    if all(cell in (alphabet or ()) or (is_number(cell) and "." in cell) for cell in others):
        return strings
    if any(map(has_separator, others)):
        return [word for string in strings for word in re.findall(r"[^\s,;\[\]()]+", string)]
    return list("".join(strings))


def _either(line: Line, reading: str) -> ProbekitError:
    return ProbekitError(
        f"Line {line.number} ({' '.join(line.cells)[:40]!r}) could be {reading}, or a sequence. "
        f"Pass skip_rows={line.number} to leave it out, or skip_rows={line.number - 1} to read it."
    )


def _refuse_stray_columns(header: Sequence[str]) -> None:
    """Where columns are called t0, t1, ..., any other is not a position in the sequence."""
    matches = [_POSITION_COLUMN.fullmatch(name) for name in header]
    numbers = [int(match[2]) for match in matches if match]
    stems = {match[1] for match in matches if match}
    if len(numbers) > 1 and all(map(_WHOLE_SEQUENCE.fullmatch, stems)):
        raise ProbekitError(
            f"The header ({', '.join(header[:3])}, ...) suggests a sequence in each column. "
            "Transpose the table, name one with column=, or pass skip_rows= to read its rows."
        )
    if len(numbers) < 3 or len(stems) > 1:
        return
    if None in matches:
        raise ProbekitError(
            f"The column {header[matches.index(None)]!r} is not numbered like the others, so it "
            "may be no part of the sequences. Remove it, or pass skip_rows= to read every column."
        )
    if numbers != sorted(numbers):
        raise ProbekitError(
            f"The columns are out of order ({', '.join(header[:4])}, ...). Sort them, or pass "
            "skip_rows= to read them from left to right."
        )


def _refuse_labels(cells: Cells) -> None:
    codes = cells.column(0).codes
    if not 5 <= len(codes) <= len(cells.names) or len(np.unique(codes)) < len(codes):
        return
    elsewhere = occurrences(cells.codes, len(cells.names))
    elsewhere[codes] -= 1
    firsts, n_others = [cells.names[code] for code in codes], np.count_nonzero(elsewhere)
    counts_up = any(firsts == [str(first + k) for k in range(len(firsts))] for first in (0, 1))
    if n_others and (counts_up or (elsewhere[codes] == 0).sum() > n_others):
        raise ProbekitError(
            f"The first column ({firsts[0][:20]!r}, {firsts[1][:20]!r}, ...) looks like labels. "
            "Head it 'id' or remove it; if it is data, pass "
            f"skip_rows={(cells.first_line or 1) - 1}."
        )
