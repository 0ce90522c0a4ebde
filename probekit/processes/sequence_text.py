"""Finds the sequences in a text file or a spreadsheet's export, or says why it cannot tell."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from probekit.errors import ProbekitError, notify, unknown

_SEPARATORS = ";\t,"
_MAX_HEADINGS = 10
_SEQUENCE_COLUMN = re.compile(r"(seq(uence)?|token|symbol|text|obs(ervation)?)s?", re.I)
_ID_COLUMN = re.compile(r"|#|index|idx|name|row|Unnamed: 0|(.*[_ ])?id", re.I)
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_PUNCTUATED_WORD = re.compile(r"[^\W\d]{2}[.,;:!?]\s+[^\W\d]+ [^\W\d]")


class Line(NamedTuple):
    number: int
    cells: Sequence[str]


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def plain_number(cell: str) -> str:
    """Spreadsheets and numpy.savetxt write the whole number 1 as 1.0 or 1.000e+00."""
    if is_number(cell) and not cell.lstrip("-").isdigit() and abs(value := float(cell)) < 2**53:
        return str(int(value)) if value.is_integer() else cell
    return cell


def split_text(
    text: str,
    *,
    is_table: bool,
    unit: str,
    alphabet: Collection[str] | None,
    skip_rows: int | None,
    column: str | None,
) -> list[Line]:
    """Each sequence as its symbols, with the number of its line."""
    numbered = enumerate(text.split("\n"), 1)
    raw = {
        number: line
        for number, line in itertools.islice(numbered, skip_rows or 0, None)
        if line.strip(_SEPARATORS + ' "\xa0\x1a') or (unit == "character" and line.strip())
    }
    if not is_table and unit == "character" and column is None:
        return [Line(number, line) for number, line in raw.items()]
    if skip_rows is None and "#" not in (alphabet or ()):
        raw = dict(itertools.dropwhile(lambda item: _is_comment(item[1]), raw.items()))
    is_prose = not is_table and len(_PUNCTUATED_WORD.findall(text, 0, 100_000)) > 2
    if is_prose and unit == "auto" and alphabet is None:
        raise ProbekitError(
            "This looks like prose, which can be read in several ways. Pass unit='text' for one "
            "sequence of characters, or 'word' or 'character' for a sequence on each line."
        )
    lines = _cells(raw, None if is_prose else _separator(list(raw.values()), is_table))

    if column is not None:
        lines = _named_column(lines, column)
    elif skip_rows is None:
        count = _count_headings(lines, alphabet, is_table)
        if count:
            notify(
                f"Skipped up to line {lines[count - 1].number} as a title or header. If that is "
                "data, pass skip_rows=0."
            )
        lines = _without_labels(lines[count:], lines[count - 1].cells if count else ())
    if all(len(line.cells) == 1 for line in lines):
        return split_strings(lines, unit, alphabet)
    if unit == "character":
        raise ProbekitError(
            "This table has several columns. Name the one to read as characters with column=."
        )
    _refuse_other_columns(lines, alphabet)
    return lines


def split_strings(lines: list[Line], unit: str, alphabet: Collection[str] | None) -> list[Line]:
    """Lines of one string each: several words, a run of characters, or one token of a sequence."""
    strings = {line.number: line.cells[0] for line in lines}
    distinct = set(strings.values())
    if unit != "character" and any(re.search(r"[\s,;]", s) for s in distinct - {*(alphabet or ())}):
        bare = {number: string.strip("[]() ") for number, string in strings.items()}
        return _cells(bare, _separator(list(bare.values()), is_table=False))
    if unit == "word" or (unit == "auto" and _is_one_token_a_line(distinct, len(lines), alphabet)):
        return [Line(lines[0].number, list(strings.values()))] if lines else []
    return [Line(number, string) for number, string in strings.items()]


def _is_one_token_a_line(distinct: set[str], count: int, alphabet: Collection[str] | None) -> bool:
    plain = set(map(plain_number, distinct))
    if all(len(string) == 1 for string in plain):
        return True
    if alphabet is not None:
        as_words = all(s in alphabet or plain_number(s) in alphabet for s in distinct)
        as_characters = set("".join(distinct)) <= set(alphabet)
        if as_words != as_characters or all(len(symbol) == 1 for symbol in alphabet):
            return as_words
    if all(map(is_number, distinct)):
        if not all(string.isdigit() for string in distinct):
            return True
        if any(re.fullmatch(r"0\d+|\d{7,}", string) for string in distinct):
            return False
    elif len(distinct) > count / 2:
        return False
    raise ProbekitError(
        f"A line such as {max(sorted(distinct), key=len)[:40]!r} could be one token or a sequence "
        "of characters. Pass unit='word' for one token a line, or unit='character'."
    )


def _is_comment(line: str) -> bool:
    return line.startswith(("# ", "sep="))


def _separator(lines: Sequence[str], is_table: bool) -> str | None:
    """The one that most lines have, so that a title has no say. None stands for spaces."""
    bare = [re.sub('"[^"]*"', "x", line).rstrip(_SEPARATORS + " ") for line in lines[:1000]]
    counts = {mark: sum(mark in line for line in bare) for mark in _SEPARATORS}
    best = max(counts, key=lambda mark: (counts[mark], sum(line.count(mark) for line in bare)))
    spaced = sum(" " in line.strip() and best not in line for line in bare)
    return best if is_table or counts[best] > spaced else None


def _cells(lines: dict[int, str], separator: str | None) -> list[Line]:
    rows = []
    for number, whole in lines.items():
        line = whole.rstrip(_SEPARATORS + " \x1a")
        if separator is None:
            cells = line.split()
        elif '"' not in line:
            cells = line.split(separator)
        else:
            try:
                [cells] = csv.reader(
                    [line], delimiter=separator, skipinitialspace=True, strict=True
                )
            except csv.Error as error:
                raise ProbekitError(
                    f"Line {number} cannot be split ({error}). Check its quotes; for very long "
                    "cells, or cells of several lines, use JSON Lines."
                ) from error
        cells = list(map(str.strip, cells))
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows.append(Line(number, cells))
    return rows


def _count_headings(lines: list[Line], alphabet: Collection[str] | None, is_table: bool) -> int:
    """How many of the first lines are unlike the lines of data below them."""
    top = min(_MAX_HEADINGS, len(lines) - 1)
    for count in range(max(top, 0)):
        below = lines[max(count + 1, min(top, len(lines) // 2)) :][:2000]
        follows_header = count > 0 and len(lines[count - 1].cells) >= len(lines[count].cells)
        if not follows_header and _numbers_the_columns(lines[count], below, is_table):
            return count + 1
        if not _is_heading(lines[count], below, alphabet, is_table):
            return count
    return max(top, 0)


def _numbers_the_columns(line: Line, below: list[Line], is_table: bool) -> bool:
    """Whether this is the header 0, 1, 2, ... that pandas writes."""
    cells = [cell for cell in line.cells if cell]
    counts_up = cells in ([str(first + k) for k in range(len(cells))] for first in (0, 1))
    if not counts_up or len(cells) < 3 or any(len(o.cells) > len(line.cells) for o in below):
        return False
    seen = [cell for other in below for cell in other.cells[:1000]]
    symbols = set(map(plain_number, set(seen)))
    n_new = len(set(cells) - symbols)
    if not line.cells[0] or (n_new >= 2 and len(seen) >= 10 * len(symbols)):
        return True
    if is_table:
        raise _either(line, "a header that numbers the columns")
    return False


def _is_heading(
    line: Line, below: list[Line], alphabet: Collection[str] | None, is_table: bool
) -> bool:
    cells = [plain_number(cell) for cell in line.cells if cell]
    names_a_column = any(_SEQUENCE_COLUMN.fullmatch(cell) for cell in cells)
    if names_a_column and not any(cell in other.cells for other in below for cell in cells):
        return True
    if all(len(other.cells) == 1 for other in below):
        own, seen = _pieces([line], below), _pieces(below, below)
    else:
        own, seen = cells, [cell for other in below for cell in other.cells[:1000]]
    counts: Counter[str] = Counter()
    for piece, count in Counter(seen).items():
        counts[plain_number(piece)] += count
    known = {*counts, *(alphabet or ())}
    new = [piece for piece in own if plain_number(piece) not in known]
    if len(new) < len(own) / 2 or not own or all(map(is_number, new)):
        return False
    is_numeric = all(map(is_number, counts))
    # Good and Turing: where few symbols were seen only once, a line of new ones is not data.
    is_closed = sum(count == 1 for count in counts.values()) <= len(seen) / 4
    if alphabet is not None or is_numeric:
        return True
    if len(set(cells)) < len(cells) or len(set(own)) <= len(own) / 3:
        return False  # headings do not repeat themselves
    if is_closed and max(map(len, cells)) > 1:
        return True
    if is_closed or (is_table and len(new) == len(own)):
        raise _either(line, "a header")
    return False


def _pieces(lines: list[Line], below: list[Line]) -> list[str]:
    """The would-be tokens of `lines`, if cut as the single cells of `below` are."""
    strings = [" ".join(line.cells)[:2000] for line in lines]
    others = [line.cells[0] for line in below]
    if any(re.search(r"[\s,;]", other) for other in others):
        return [word for string in strings for word in re.findall(r"[^\s,;\[\]()]+", string)]
    return list("".join(strings))


def _either(line: Line, reading: str) -> ProbekitError:
    return ProbekitError(
        f"Line {line.number} ({' '.join(line.cells)[:40]!r}) could be {reading}, or a sequence. "
        f"Pass skip_rows={line.number} to leave it out, or skip_rows={line.number - 1} to read it."
    )


def _named_column(lines: list[Line], column: str) -> list[Line]:
    for count, header in enumerate(lines[:_MAX_HEADINGS]):
        if column in header.cells:
            return _column(lines[count + 1 :], header.cells, header.cells.index(column))
    raise unknown("column", column, lines[0].cells if lines else ())


def _column(lines: list[Line], header: Sequence[str], index: int) -> list[Line]:
    if too_long := next((line for line in lines if len(line.cells) > len(header)), None):
        raise ProbekitError(
            f"Line {too_long.number} has more cells than the header. Put quotes round a sequence "
            "that holds the separator, or remove the header."
        )
    kept = [line for line in lines if any(line.cells[index : index + 1])]
    if len(header) > 1 and kept and all(len(plain_number(k.cells[index])) == 1 for k in kept):
        raise ProbekitError(
            f"The column {header[index]!r} has one token a row, and the other columns may say "
            "where sequences end. Write one sequence a row, or keep this column alone."
        )
    return [Line(line.number, [line.cells[index]]) for line in kept]


def _without_labels(lines: list[Line], header: Sequence[str]) -> list[Line]:
    """Leave out the columns that name a sequence, and are no part of it."""
    named = [k for k, name in enumerate(header) if _SEQUENCE_COLUMN.fullmatch(name)]
    if len(named) == 1 and 1 < max(len(line.cells) for line in lines) <= len(header):
        return _column(lines, header, named[0])
    firsts = [line.cells[0] for line in lines]
    if len(header) > 1 and _ID_COLUMN.fullmatch(header[0]):
        if len(set(firsts)) < len(firsts):
            raise ProbekitError(
                f"The column {header[0]!r} repeats, as if a sequence took several rows. Write one "
                "sequence a row."
            )
        return [Line(line.number, line.cells[1:]) for line in lines if len(line.cells) > 1]
    if len(lines) >= 5 and len(set(firsts)) == len(firsts):
        rest = {cell for line in lines for cell in line.cells[1:]}
        if rest and len(set(firsts) - rest) > max(len(rest), len(lines) / 2 - 1):
            raise ProbekitError(
                f"The first column ({firsts[0][:20]!r}, {firsts[1][:20]!r}, ...) looks like "
                "labels. Head it 'id' or remove it. If it is data, say which line that starts "
                "after with skip_rows=."
            )
    return lines


def _refuse_other_columns(lines: list[Line], alphabet: Collection[str] | None) -> None:
    for line in lines:
        if "" in line.cells:
            raise ProbekitError(
                f"Line {line.number} has an empty cell at position {line.cells.index('')}. "
                "Sequences may end early but have no gaps: fill it, or split the sequence there."
            )
    if alphabet is None:
        for line in lines[:100]:
            if long := [cell for cell in line.cells if re.fullmatch(r"(\w+[ ,;]+){3}.*", cell)]:
                raise ProbekitError(
                    f"Line {line.number} has a cell that looks like a whole sequence "
                    f"({long[0][:30]!r}). Name its column with column=, or use one separator."
                )
