"""Rows of cells as arrays, so that Python's work is once for each distinct cell."""

import csv
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from probekit.data.tokens import code_points, occurrences
from probekit.errors import ProbekitError

_BLOCK = 2**18  # characters split at a time, which bounds the number of Python strings alive
_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


@dataclass(frozen=True)
class Cells:
    """Rows of any lengths, laid end to end. An empty row stays, so that each keeps its number.

    Attributes:
        codes: Each cell, as an index into `names`.
        lengths: How many cells each row has.
        names: What the cells say.
        first_line: The line that the first row came from, if rows are lines.
        are_characters: Whether the rows were cut into characters, and so have no columns.
    """

    codes: np.ndarray
    lengths: np.ndarray
    names: list[str]
    first_line: int | None = None
    are_characters: bool = False

    @classmethod
    def of_rows(cls, rows: Sequence[Sequence[Any]]) -> Self:
        code = _numbering()
        codes = _coded(itertools.chain.from_iterable(rows), code)
        return cls(codes, np.fromiter(map(len, rows), np.int32), list(map(name_of, code)))

    @classmethod
    def of_characters(cls, strings: Sequence[str]) -> Self:
        points = code_points("".join(strings))
        used = np.flatnonzero(occurrences(points, int(points.max(initial=0)) + 1))
        code = np.zeros(used.max(initial=0) + 1, np.min_scalar_type(len(used)))
        code[used] = np.arange(len(used))
        lengths = np.fromiter(map(len, strings), np.int32)
        return cls(code[points], lengths, list(map(chr, used)), are_characters=True)

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths, dtype=np.int32) - self.lengths

    def place(self, row: int) -> str:
        return f"sequence {row}" if self.first_line is None else f"line {self.first_line + row}"

    def row_of(self, cell: int) -> int:
        return int(np.searchsorted(np.cumsum(self.lengths), cell, side="right"))

    def among(self, names: Iterable[str]) -> np.ndarray:
        """For each cell, whether it is one of `names`."""
        wanted = set(names)
        return np.array([name in wanted for name in self.names], bool)[self.codes]

    def count(self, chosen: np.ndarray) -> np.ndarray:
        """How many cells of each row are `chosen`."""
        before = np.zeros(len(chosen) + 1, np.int32)
        np.cumsum(chosen, out=before[1:])
        starts = self.starts
        return before[starts + self.lengths] - before[starts]

    def keep(self, chosen: np.ndarray) -> Self:
        return replace(self, codes=self.codes[chosen], lengths=self.count(chosen))

    def column(self, index: int) -> Self:
        """The cell at `index` of each row that has one."""
        reaches = self.lengths > index
        codes = self.codes[self.starts[reaches] + index]
        return replace(self, codes=codes, lengths=reaches.astype(np.int32))

    def renamed(self, rename: Callable[[str], str]) -> Self:
        """With each name changed, equal names merged and unused ones dropped."""
        used = np.flatnonzero(occurrences(self.codes, len(self.names)))
        code, new = _numbering(), np.zeros(len(self.names), np.min_scalar_type(len(used)))
        new[used] = _coded((rename(self.names[k]) for k in used.tolist()), code)
        return replace(self, codes=new[self.codes], names=list(code))

    def head(self, n_rows: int, n_cells: int) -> list[list[str]]:
        """The start of each of the first rows that are not empty."""
        lengths = self.lengths[: 10 * n_rows].tolist()
        ends = itertools.accumulate(lengths)
        spans = [(end - n, min(n, n_cells)) for end, n in zip(ends, lengths, strict=True) if n]
        return [[self.names[k] for k in self.codes[a : a + n].tolist()] for a, n in spans[:n_rows]]

    def as_lines(self) -> str:
        """Rows of at most one cell, as text again."""
        lines = np.full(len(self.lengths), "", object)
        lines[self.lengths > 0] = np.array(self.names, object)[self.codes]
        return "\n".join(lines.tolist())


def split(text: str, separator: str | None, first_line: int | None, quote: str = '"') -> Cells:
    """A row for each line, its cells stripped and empty ones at its end dropped.

    A separator of None stands for any white space, and a newline makes each line one cell.
    """
    code, codes = _numbering(), []
    for start, block in _blocks(text if text.endswith("\n") else text + "\n", separator, quote):
        # A cell that ends its line is marked with a NUL, which no text holds.
        if (single := _single_characters(block, separator or " ", quote, code)) is not None:
            codes.append(single)
            continue
        if separator is None or len(separator) > 1 or separator == "\n" or quote not in block:
            cells = block.replace("\n", "\0" + (separator or " ")).split(separator)
            cells = cells if separator is None else cells[:-1]
        else:
            try:
                cells = _quoted(block, separator, quote)
            except _Unsplittable as error:
                line = (first_line or 0) + text.count("\n", 0, start) + error.args[0]
                raise ProbekitError(
                    f"Line {line} cannot be split ({error.args[1]}). Check its quotes; for very "
                    "long cells, or cells of several lines, use JSON Lines."
                ) from None
        codes.append(_coded(cells, code).astype(np.min_scalar_type(len(code))))
    flat = np.concatenate(codes)
    ends_line = np.array([name.endswith("\0") for name in code])[flat]
    lengths = np.diff(np.flatnonzero(ends_line).astype(np.int32), prepend=np.int32(-1))
    found = Cells(flat, lengths, list(code), first_line).renamed(lambda s: s.rstrip("\0").strip())
    if "" not in found.names:
        return found
    # An empty cell stays only if a full one follows it before the line ends.
    full = ~found.among([""])
    stops = full | ends_line
    return found.keep(full if stops.all() else _next_marked(full, stops))


def verbatim(lines: Iterable[str], separator: str, index: int, *, spaced: bool) -> list[str]:
    """One column of lines that `split` accepts, with the spaces that it would strip.

    `spaced` says that a space after a separator is part of the separator.
    """
    mark = re.escape(separator)
    cell = rf'(?> *"((?:[^"]|"")*+)" *|([^{mark}]*))'
    pattern = re.compile(f"(?>{cell}{mark}{' ?' * spaced}){{{index}}}{cell}")
    found = (pattern.match(line) for line in lines)
    return ["" if not m else m[4] if m[3] is None else m[3].replace('""', '"') for m in found]


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def is_whole(cell: str) -> bool:
    return re.fullmatch("-?[0-9]{1,19}", cell) is not None


def plain_number(cell: str) -> str:
    """Spreadsheets and numpy.savetxt write the whole number 1 as 1.0 or 1.000e+00."""
    if is_number(cell) and not cell.lstrip("-").isdigit() and abs(value := float(cell)) < 2**53:
        return str(int(value)) if value.is_integer() else cell
    return cell


def name_of(value: Any) -> str:
    return str(int(value) if isinstance(value, bool) else value)


class _Unsplittable(Exception):
    """Holds the index of the line in its block, and the reason."""


def _numbering() -> defaultdict[Any, int]:
    return defaultdict(itertools.count().__next__)


def _coded(cells: Iterable[Any], code: defaultdict[Any, int]) -> np.ndarray:
    return np.fromiter(map(code.__getitem__, cells), np.int32)


def _single_characters(
    block: str, separator: str, quote: str, code: defaultdict[Any, int]
) -> np.ndarray | None:
    """The commonest large file, of one character a cell, needs no Python string for each."""
    if len(block) % 2 or len(separator) > 1 or not block.isascii() or quote in block:
        return None
    pairs = np.frombuffer(block.encode(), "<u2")
    used = np.flatnonzero(np.bincount(pairs))
    spelled = [(chr(pair % 256), chr(pair // 256)) for pair in used.tolist()]
    if any(a.isspace() or a == separator or b not in (separator, "\n") for a, b in spelled):
        return None
    found = _coded((a + "\0" * (b == "\n") for a, b in spelled), code)
    lookup = np.zeros(used[-1] + 1, np.min_scalar_type(len(code)))
    lookup[used] = found
    return lookup.take(pairs)


def _next_marked(values: np.ndarray, marked: np.ndarray) -> np.ndarray:
    """At each place, the value at the nearest marked place from there on. The last is marked."""
    return values[marked][np.cumsum(marked, dtype=np.int32) - marked]


def _blocks(text: str, separator: str | None, quote: str) -> Iterator[tuple[int, str]]:
    """Pieces that end with a line or, where no quote could be cut, with a cell."""
    marks = ["\n"] if quote in text and separator else ["\n", re.escape(separator or " ")]
    boundary, start = re.compile("|".join(marks)), 0
    while start < len(text):
        end = found.end() if (found := boundary.search(text, start + _BLOCK)) else len(text)
        yield start, text[start:end]
        start = end


def _quoted(block: str, separator: str, quote: str) -> list[str]:
    lines, cells, done = block.split("\n")[:-1], [], 0
    rows = csv.reader(
        (line.rstrip() for line in lines),
        delimiter=separator, quotechar=quote, skipinitialspace=True, strict=True,
    )  # fmt: skip
    try:
        for row in rows:
            if rows.line_num > done + 1:
                raise csv.Error("a quote is not closed")
            cells += row or [""]
            cells[-1] += "\0"
            done += 1
    except csv.Error as error:
        raise _Unsplittable(done, str(error)) from None
    return cells
