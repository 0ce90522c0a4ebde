"""Cuts lines into tokens: at separators, into characters, or not at all."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from probekit.data.readers.cells import Cells, is_number, plain_number, split
from probekit.data.readers.options import Options
from probekit.data.readers.plausibility import (
    refuse_lone_first_token,
    refuse_odd_cells,
    refuse_unknown_separator,
)
from probekit.errors import ProbekitError

SEPARATORS = ";\t,"
_SEPARATED = re.compile(r"[^\s,;](?:[^\S\n]|[,;])+[^\s,;]")
_LIST = re.compile(r"""\s*[\[(](?:'[^']*'|"[^"]*"|[^][()'"])*+(?<! )(?:[\])],?\s*)?""")


def first_lines(text: str) -> dict[int, str]:
    """The start of each of the first lines that are not blank, by its index."""
    lines: dict[int, str] = {}
    index = position = size = 0
    for found in re.finditer(r"[^\n]+", text):
        index += text.count("\n", position, found.start())
        position = found.end()
        if (line := text[found.start() : min(position, found.start() + 30_000)]).strip():
            lines[index] = line
            size += len(line)
        if len(lines) > 2000 or size > 10**6:
            break
    return lines


def usual_separator(lines: Sequence[str], is_table: bool) -> str | None:
    """The one that most lines have, so that a title has no say. None if that is a space."""
    bare = [re.sub('"[^"]*"', "x", line).rstrip(SEPARATORS + " ") for line in lines[:1000]]
    counts = {mark: sum(mark in line for line in bare) for mark in SEPARATORS}
    best = max(counts, key=lambda mark: (counts[mark], sum(line.count(mark) for line in bare)))
    spaced = sum(" " in line.strip() and best not in line for line in bare)
    return best if counts[best] > (0 if is_table else spaced) else None


def split_lines(text: str, first_line: int | None, options: Options) -> Cells:
    """Lines of one string each: several words, a run of characters, or one token of a sequence.

    Where each line is one token, rows are not lines and the result has no `first_line`.
    """
    unit, alphabet = options.unit, options.alphabet
    top = list(first_lines(text).values())
    if unit == "character" or not top:
        return _characters(text, first_line)
    if options.separator is not None:
        cells = split(text, options.separator.strip(" ") or None, first_line)
        refuse_odd_cells(cells, options)
        return cells
    distinct = set(top)
    if unit != "line" and not distinct <= {*(alphabet or ())}:
        if (lists := unbracketed(text, first_line)) is not None:
            return lists
        if any(mark in text for mark in SEPARATORS + " \xa0") and _SEPARATED.search(text):
            cells = split(text, usual_separator(top, is_table=False), first_line)
            refuse_odd_cells(cells, options)
            return cells
        refuse_unknown_separator(top, alphabet)
    if unit == "auto" and not _is_one_token_a_line(distinct, len(top), alphabet):
        return _characters(text, first_line)
    words = split(text, "\n", first_line)
    if unit == "auto" and not _is_one_token_a_line(
        {*words.names} - {""}, len(words.codes), alphabet
    ):
        return _characters(text, first_line)
    refuse_lone_first_token(words, options)
    return _between_blank_lines(words)


def unbracketed(text: str, first_line: int | None) -> Cells | None:
    """The cells of lines that are all lists as Python or NumPy prints them, else None."""
    top = list(first_lines(text).values())
    is_closed = text[-1000:].rstrip(", \n").endswith(("]", ")"))
    if not (is_closed and all(map(_LIST.fullmatch, top))):
        return None
    if not any(re.search(r"\w['\"]?[, ]+\S|'\w", line) for line in top):
        return None  # brackets may be symbols
    lines = [line.strip().removesuffix(",") for line in text.split("\n")]
    if not all(line[0] + line[-1] in ("[]", "()") for line in lines if line):
        return None
    bare = "\n".join(line[1:-1] for line in lines)
    separator = "," if any("," in re.sub("'[^']*'", "", line) for line in top) else None
    cells = split(bare, separator, first_line, quote="'" if "'" in top[0] else '"')
    if "..." in cells.names and separator is None:
        raise ProbekitError(
            "NumPy shortened these sequences with '...' when it printed them. Save them again, "
            "as lists or as an array."
        )
    return cells.renamed(lambda name: re.sub(r"""^(['"])(.+)\1$""", r"\2", name))


def _characters(text: str, first_line: int | None) -> Cells:
    cells = Cells.of_characters(["" if line.isspace() else line for line in text.split("\n")])
    return replace(cells, first_line=first_line)


def _between_blank_lines(words: Cells) -> Cells:
    """Blank lines end sequences, unless one follows every token."""
    blanks = np.flatnonzero(words.lengths == 0)
    lengths = np.diff(blanks, prepend=-1, append=len(words.lengths)) - 1
    lengths = lengths[lengths > 0] if lengths.max() > 1 else np.array([len(words.codes)])
    return Cells(words.codes, lengths, words.names)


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
