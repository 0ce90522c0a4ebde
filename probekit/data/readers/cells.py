"""Rows of cells held as arrays, so that Python's work is once for each distinct cell."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from probekit.data.tokens import code_points, cut, occurrences

_BLOCK_ROWS = 256
_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


@dataclass(frozen=True)
class Cells:
    """Rows of any lengths, laid end to end. An empty row stays, so that each keeps its number.

    Attributes:
        codes: Each cell, as an index into `names`.
        lengths: How many cells each row has.
        names: What the cells say.
        first_line: The line of the file that the first row came from, if rows are lines.
        are_characters: Whether the rows were cut into characters.
    """

    codes: np.ndarray
    lengths: np.ndarray
    names: list[str]
    first_line: int | None = None
    are_characters: bool = False

    @classmethod
    def of_rows(cls, rows: Iterable[Sequence[Any]], first_line: int | None = None) -> Self:
        """Take the rows a few at a time, so that a large file is never held as Python strings."""
        code: dict[Any, int] = defaultdict(itertools.count().__next__)
        lengths: list[int] = []
        codes, rows = [np.empty(0, np.int32)], iter(rows)
        while block := list(itertools.islice(rows, _BLOCK_ROWS)):
            cells = itertools.chain.from_iterable(block)
            codes.append(np.fromiter(map(code.__getitem__, cells), np.int32))
            lengths += map(len, block)
        names = list(map(name_of, code))
        return cls(np.concatenate(codes), np.array(lengths, np.int32), names, first_line)

    @classmethod
    def of_column(cls, entries: Sequence[Any], first_line: int | None = None) -> Self:
        """Make a row of each entry, without the spaces round it. A blank one gives an empty row."""
        cells = replace(cls.of_rows([entries], first_line), lengths=np.ones(len(entries), np.int32))
        cells = cells.renamed(str.strip)
        return cells.keep(~cells.among([""])) if "" in cells.names else cells

    @classmethod
    def of_characters(cls, strings: Sequence[str], first_line: int | None = None) -> Self:
        points = code_points("".join(strings))
        used = np.flatnonzero(occurrences(points, int(points.max(initial=0)) + 1))
        code = np.zeros(used.max(initial=0) + 1, np.min_scalar_type(len(used)))
        code[used] = np.arange(len(used))
        lengths = np.fromiter(map(len, strings), np.int32)
        return cls(code[points], lengths, list(map(chr, used)), first_line, are_characters=True)

    @property
    def starts(self) -> np.ndarray:
        """The index of each row's first cell."""
        return np.cumsum(self.lengths, dtype=np.int32) - self.lengths

    def place(self, cell: int) -> str:
        """Name the line or the sequence that a cell is in, for a message."""
        row = int(np.searchsorted(np.cumsum(self.lengths), cell, side="right"))
        return f"sequence {row}" if self.first_line is None else f"line {self.first_line + row}"

    def among(self, names: Iterable[str]) -> np.ndarray:
        """Return whether each cell is one of `names`."""
        wanted = set(names)
        return np.array([name in wanted for name in self.names], bool)[self.codes]

    def count(self, chosen: np.ndarray) -> np.ndarray:
        """Return how many cells of each row are `chosen`."""
        before = np.zeros(len(chosen) + 1, np.int32)
        np.cumsum(chosen, out=before[1:])
        starts = self.starts
        return before[starts + self.lengths] - before[starts]

    def keep(self, chosen: np.ndarray) -> Self:
        """Return the same rows with only the `chosen` cells."""
        return replace(self, codes=self.codes[chosen], lengths=self.count(chosen)).renamed(str)

    def renamed(self, rename: Callable[[str], str]) -> Self:
        """Change each name, merge those that become equal, and drop those that no cell uses."""
        used = np.flatnonzero(occurrences(self.codes, len(self.names)))
        code: dict[str, int] = {}
        new = np.zeros(len(self.names), np.min_scalar_type(len(used)))
        new[used] = [code.setdefault(rename(self.names[k]), len(code)) for k in used.tolist()]
        return replace(self, codes=new[self.codes], names=list(code))

    def column(self, index: int) -> np.ndarray:
        """Return the text at `index` of each row, or "" where the row is too short."""
        texts, reaches = np.full(len(self.lengths), "", object), self.lengths > index
        texts[reaches] = np.array(self.names, object)[self.codes[self.starts[reaches] + index]]
        return texts

    def rows(self) -> list[list[str]]:
        texts = np.array(self.names, object)[self.codes]
        return [row.tolist() for row in cut(texts, self.lengths)] if len(texts) else []

    def head(self, n_rows: int, n_cells: int = 1000) -> dict[int, list[str]]:
        """Return the start of each of the first rows that are not empty, by the row's index."""
        top = replace(self, lengths=self.lengths[: 10 * n_rows])
        starts, sizes = top.starts.tolist(), np.minimum(top.lengths, n_cells).tolist()
        return {
            row: [self.names[k] for k in self.codes[starts[row] :][: sizes[row]].tolist()]
            for row in np.flatnonzero(top.lengths)[:n_rows].tolist()
        }


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def is_whole(cell: str) -> bool:
    return re.fullmatch("-?[0-9]{1,19}", cell) is not None


def plain_number(cell: str) -> str:
    """Write a whole number as 1, where a spreadsheet or numpy.savetxt wrote 1.0 or 1.000e+00."""
    if is_number(cell) and not cell.lstrip("-").isdigit() and abs(value := float(cell)) < 2**53:
        return str(int(value)) if value.is_integer() else cell
    return cell


def name_of(value: Any) -> str:
    """Return a stored value as text, with false and true as 0 and 1."""
    return str(int(value) if isinstance(value, bool) else value)
