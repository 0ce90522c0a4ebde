"""Finds the sequences in a text file or a spreadsheet's export, or says why it cannot tell."""

import csv
import itertools
import re
from collections.abc import Collection, Sequence

from probekit.data.readers.headings import (
    Line,
    body,
    has_separator,
    is_number,
    named_column,
    plain_number,
)
from probekit.errors import ProbekitError

_SEPARATORS = ";\t,"
_PUNCTUATED_WORD = re.compile(r"[^\W\d]{2}[.,;:!?]\s+[^\W\d]+ [^\W\d]")


def split_text(
    text: str,
    *,
    is_table: bool,
    unit: str,
    alphabet: Collection[str] | None,
    skip_rows: int | None,
    column: str | None,
    by_row: bool = False,
) -> list[Line]:
    """Each sequence as its symbols, with the number of its line."""
    if unit == "auto" and alphabet is not None and " " in alphabet:
        unit = "character" if all(len(symbol) == 1 for symbol in alphabet) else unit
    numbered = enumerate(text.split("\n"), 1)
    raw = {
        number: line
        for number, line in itertools.islice(numbered, skip_rows or 0, None)
        if line.strip(_SEPARATORS + ' "\xa0\x1a') or (unit == "character" and line.strip())
    }
    if not is_table and unit == "character" and column is None:
        whole = [Line(number, [line]) for number, line in raw.items()]
        if skip_rows is None and not any(has_separator(line.cells[0]) for line in whole[-3:]):
            whole = body(whole, alphabet, is_table=False)
        return split_strings(whole, unit, alphabet)
    raw = {number: line for number, line in raw.items() if not line.startswith("```")}
    if all(re.fullmatch(r"\[[^][,]*,[^][]*\],?\s*", line) for line in raw.values()):
        raw = {number: line.strip("[], ").replace("'", '"') for number, line in raw.items()}
    if skip_rows is None and "#" not in (alphabet or ()):
        raw = dict(itertools.dropwhile(lambda item: _is_comment(item[1]), raw.items()))
    is_prose = not is_table and len(_PUNCTUATED_WORD.findall(text, 0, 100_000)) > 2
    if is_prose and unit == "auto" and alphabet is None:
        raise ProbekitError(
            "This looks like prose, which can be read in several ways. Pass unit='text' for one "
            "sequence of characters, or 'word' or 'character' for a sequence on each line."
        )
    lines = _cells(raw, None if is_prose else _separator(list(raw.values()), is_table))
    has_columns = bool(lines) and len(lines[-1].cells) > 1

    if column is not None:
        lines = named_column(lines, column)
        if by_row:
            return [Line(1, [line.cells[0] for line in lines])]
    elif skip_rows is None and not is_prose:
        lines = body(lines, alphabet, is_table)
    if all(len(line.cells) == 1 for line in lines):
        sequences = split_strings(lines, unit, alphabet)
        if has_columns and len(sequences) == 1 < len(lines):
            raise ProbekitError(
                "This table has one token a row, and its other columns may say where sequences "
                "end. Write one sequence a row, or keep the column of tokens alone."
            )
        return sequences
    if unit == "character":
        raise ProbekitError(
            "This table has several columns. Name the one to read as characters with column=."
        )
    _refuse_odd_cells(lines, alphabet)
    return lines


def split_strings(lines: list[Line], unit: str, alphabet: Collection[str] | None) -> list[Line]:
    """Lines of one string each: several words, a run of characters, or one token of a sequence."""
    strings = {line.number: line.cells[0] for line in lines}
    distinct = set(strings.values())
    if unit != "character" and any(map(has_separator, distinct - {*(alphabet or ())})):
        bare = {number: string.strip("[]() ") for number, string in strings.items()}
        return _cells(bare, _separator(list(bare.values()), is_table=False))
    if unit == "word" or (unit == "auto" and _is_one_token_a_line(distinct, len(lines), alphabet)):
        return [Line(lines[0].number, list(strings.values()))] if lines else []
    return [Line(number, string) for number, string in strings.items()]


def _is_one_token_a_line(distinct: set[str], count: int, alphabet: Collection[str] | None) -> bool:
    plain, joined = set(map(plain_number, distinct)), "".join(distinct)
    if all(len(string) == 1 for string in plain):
        return True
    if alphabet is not None:
        as_words = all(s in alphabet or plain_number(s) in alphabet for s in distinct)
        as_characters = set(joined) <= set(alphabet)
        if as_words != as_characters or all(len(symbol) == 1 for symbol in alphabet):
            return as_words
    if all(map(is_number, distinct)):
        if not all(string.isdigit() for string in distinct):
            return True
        if any(re.fullmatch(r"0\d+|\d{7,}", string) for string in distinct):
            return False
    elif count == 1 or (len(distinct) > count / 2 and len(set(joined)) <= len(joined) / 2):
        return False  # lines seldom repeat, and characters do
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


def _refuse_odd_cells(lines: list[Line], alphabet: Collection[str] | None) -> None:
    for line in lines:
        if "" in line.cells:
            raise ProbekitError(
                f"Line {line.number} has an empty cell at position {line.cells.index('')}. "
                "Sequences may end early but have no gaps: fill it, or split the sequence there."
            )
    if alphabet is None:
        for line in lines[:100]:
            if long := [cell for cell in line.cells if re.match(r"(\w+[ ,;]+){3}", cell)]:
                raise ProbekitError(
                    f"Line {line.number} has a cell that looks like a whole sequence "
                    f"({long[0][:30]!r}). Name its column with column=, or use one separator."
                )
