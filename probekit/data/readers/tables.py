"""Opens a file of any format as a table. The format is known by its ending, or is given."""

import gzip
import io
import itertools
import re
import unicodedata
import zlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from probekit.arrays import Ints
from probekit.data.readers import corpora
from probekit.data.readers.array_files import read_safetensors
from probekit.data.readers.cells import Cells
from probekit.data.readers.lines import first_lines, split_cells, usual_separator
from probekit.data.readers.padding import EXTENTS
from probekit.errors import ProbekitError, notify, require_choice, unknown
from probekit.files import decode_text, read_file
from probekit.formats import SPREADSHEETS, parse_json, read_npy, read_npz

MAX_TEXT_BYTES = 50_000_000  # of a .gz too, once unpacked
ENDINGS = {
    "text": (".txt",),
    "csv": (".csv",),
    "tsv": (".tsv",),
    "json": (".json",),
    "jsonl": (".jsonl", ".ndjson"),
    "npy": (".npy",),
    "npz": (".npz",),
    "safetensors": (".safetensors",),
    "fasta": (".fasta", ".fa", ".fna", ".faa", ".ffn", ".fas"),
    "fastq": (".fastq", ".fq"),
    "conllu": (".conllu",),
    "conll": (".conll", ".iob"),
    "pautomac": (".pautomac",),
    "abbadingo": (".abbadingo",),
}
ARRAY_FORMATS = ("npy", "npz", "safetensors")
LINE_FORMATS = ("text", "csv", "tsv")
_CORPORA: dict[str, Callable[[str], dict[str, Any]]] = {
    "fasta": partial(corpora.fasta_columns, is_fastq=False),
    "fastq": partial(corpora.fasta_columns, is_fastq=True),
    "conllu": corpora.conllu_columns,
    "conll": corpora.conll_columns,
    "pautomac": partial(corpora.counted_columns, has_labels=False),
    "abbadingo": partial(corpora.counted_columns, has_labels=True),
}
HEADER_LINES = 12  # a header is among the first lines that are not blank
_COMMENT = re.compile(r"# |sep=|\s*$")


@dataclass(frozen=True)
class Table:
    """What a file holds. An entry is one value, a string that may list several, or a list.

    Attributes:
        format: The file's format, a key of `ENDINGS`.
        columns: The entries of each named column, key or array. Empty if the file names none.
        unnamed: The entries of a file that names none: its lines, or its one list or array.
        first_line: The line of the file at which `unnamed` starts, if those are lines.
        lines: The line of each row of `columns`, if they stand under a header.
        has_rows: Whether the columns came from rows or records, and so are known to be in step.
    """

    format: str
    columns: dict[str, Any] = field(default_factory=dict)
    unnamed: Any = None
    first_line: int | None = None
    lines: Ints | None = None
    has_rows: bool = False

    @property
    def is_text(self) -> bool:
        """Whether numbers come as text, where JSON and arrays give each value a type."""
        return self.format not in (*ARRAY_FORMATS, "json", "jsonl")

    def name(self, wanted: str) -> str:
        """Return the table's spelling of a column's name, which may differ in letter case."""
        found = [name for name in self.columns if name.casefold() == wanted.casefold()]
        if wanted not in found and len(found) != 1:
            raise unknown("column", wanted, self.columns)
        return wanted if wanted in found else found[0]

    def column(self, wanted: str) -> Any:
        entries = self.columns[self.name(wanted)]
        if not isinstance(entries, list) and np.ndim(entries) == 0:
            raise ProbekitError(f"{wanted!r} must be a list, but it is one value.")
        return entries

    def place(self, row: int) -> str:
        """Name a row of the columns, for a message."""
        return f"entry {row}" if self.lines is None else f"line {self.lines[row]}"

    def without_comments(self) -> Self:
        """Leave out the comments that stand above unnamed lines."""
        if self.first_line is None:
            return self
        count = sum(1 for _ in itertools.takewhile(_COMMENT.match, self.unnamed))
        if not any(self.unnamed[:count]):
            return self
        return replace(self, unnamed=self.unnamed[count:], first_line=self.first_line + count)


def as_names(given: Any) -> tuple[str, ...]:
    """Return one name or a list of names of columns as a tuple. None and "" name no column."""
    names = tuple(given) if isinstance(given, list | tuple) else (given,)
    if given in (None, ""):
        return ()
    if not all(isinstance(name, str) for name in names):
        raise ProbekitError(f"Columns are named by strings, got {given!r}.")
    return names


def format_of(path: Path, format: str | None) -> str:
    """Return the format that is given, or else the one that the file's ending names."""
    if format is not None:
        require_choice("format", format, ENDINGS)
        return format
    ending = Path(path.name.lower().removesuffix(".gz")).suffix
    for name, endings in ENDINGS.items():
        if ending in endings:
            return name
    if ending in SPREADSHEETS:
        raise ProbekitError("This is a spreadsheet. Save the sheet as CSV.")
    raise ProbekitError(
        f"The ending {ending!r} names no format that probekit reads. Unpack or rename the file, or "
        f"say what it is with format= (--format), one of: {', '.join(ENDINGS)}."
    )


def read_table(
    path: Path,
    format: str | None = None,
    *,
    named: Sequence[str] = (),
    usual: Collection[str] = (),
    skip_rows: int = 0,
    composes: bool = True,
) -> Table:
    """Open a file as a table.

    Args:
        path: The file. Text of any format may be compressed, and then ends in `.gz`.
        format: A key of `ENDINGS`. By default the file's ending says which.
        named: The columns that the user named. The header is the line that has the first.
        usual: Names in lower case that mark a header, for where the user named none.
        skip_rows: How many lines to leave out at the top.
        composes: Whether an accent that was typed apart is joined to its letter.
    """
    format = format_of(path, format)
    if format == "npy":
        return Table(format, unnamed=read_npy(path))
    if format == "safetensors":
        return Table(format, read_safetensors(path))
    if format == "npz":
        wanted = {*map(str.casefold, named), *usual, "symbols", *EXTENTS}
        arrays = read_npz(path, lambda name: name.casefold() in wanted)
        found = set(map(str.casefold, arrays))
        is_enough = set(map(str.casefold, named)) <= found if named else found & set(usual)
        return Table(format, arrays if is_enough else read_npz(path))
    text = file_text(path, skip_rows)
    text = unicodedata.normalize("NFC", text) if composes else text
    if text.rstrip().endswith("\n```"):  # it was pasted from Markdown, fences and all
        text = re.sub("(?m)^```.*", "", text)
    if format in _CORPORA:
        return Table(format, _CORPORA[format](text))
    if format in LINE_FORMATS:
        return _of_lines(format, text.split("\n"), skip_rows + 1, named, usual)
    if format == "json":
        return _of_json(format, parse_json(text, skip_rows + 1))
    numbered = enumerate(text.split("\n"), skip_rows + 1)
    return _of_json(format, [parse_json(line, n) for n, line in numbered if line.strip()])


def file_text(path: Path, skip_rows: int = 0) -> str:
    """Return a file's text after its first `skip_rows` lines, unpacked if it ends in `.gz`."""
    content = read_file(path, MAX_TEXT_BYTES)
    if path.suffix.lower() == ".gz":
        try:
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_TEXT_BYTES + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise ProbekitError(f"This is not a whole .gz file ({error}). Copy it again.") from None
        if len(content) > MAX_TEXT_BYTES:
            raise ProbekitError(
                f"It unpacks to more than the limit of {MAX_TEXT_BYTES / 1e6:,.0f} MB. Use a part "
                "of it."
            )
    return "".join(decode_text(content, path).split("\n", skip_rows)[skip_rows:])


def _of_json(format: str, document: Any) -> Table:
    """An object's keys are columns, and so are those of a list of objects."""
    if isinstance(document, dict):
        nested = [value for value in document.values() if _are_records(value)]
        if len(nested) != 1:
            return Table(format, document)
        inner = _of_json(format, nested[0])
        beside = {key: value for key, value in document.items() if value is not nested[0]}
        return replace(inner, columns=beside | inner.columns)
    if not _are_records(document):
        return Table(format, unnamed=document if isinstance(document, list) else [document])
    keys = dict.fromkeys(itertools.chain.from_iterable(document))
    columns = {key: [record.get(key) for record in document] for key in keys}
    return Table(format, columns, has_rows=True)


def _are_records(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {dict} and any(value)


def _of_lines(
    format: str, lines: list[str], first_line: int, named: Sequence[str], usual: Collection[str]
) -> Table:
    """Lines are a table if a header names their columns. Blank rows are then left out."""
    separator = usual_separator(lines, "tsv" if format == "text" else format)
    is_spaced = format == "text" and not any(separator in line for line in first_lines(lines))
    separator = " " if named and is_spaced else separator
    found = _find_header(lines, separator, named[0] if named else None, usual)
    if found is None:
        return Table(format, unnamed=lines, first_line=first_line)
    at, header = found
    body, first_line = lines[at + 1 :], first_line + at + 1
    if separator not in lines[at]:  # there is one column, so a bare separator is its cell
        separator = "," if format == "csv" else "\t"
        body = ['","' if line == separator == "," else line for line in body]
    # Cells keep their spaces, since " the" and "the" are two tokens, unless the header has them.
    rows = split_cells(body, separator, first_line, f"{separator} " not in lines[at])
    if len(header) == 1:  # the one column is the whole row
        rows = ([separator.join(row)] if row else [] for row in rows)
    cells = Cells.of_rows(rows)
    if (too_long := cells.lengths > len(header)).any():
        raise ProbekitError(
            f"Line {first_line + too_long.argmax()} has more cells than the header. Put quotes "
            "round a cell that holds the separator, or give every column a name."
        )
    opening = cells.among(name for name in cells.names if re.fullmatch('"[^"]+', name))
    if separator == "\t" and (is_cut := cells.count(opening) * (cells.lengths < len(header))).any():
        raise ProbekitError(
            f"Line {first_line + is_cut.argmax()} ends inside a quote, and between tabs a cell "
            "cannot take several lines. Save the table as CSV or JSON Lines."
        )
    is_space = cells.among(name for name in cells.names if name.isspace() and len(header) > 1)
    filled = np.flatnonzero(cells.count(~is_space & ~cells.among([""])))
    for name in named or usual:
        if [other.casefold() for other in header].count(name.casefold()) > 1:
            raise ProbekitError(f"Several columns are called {name!r}. Rename all but one.")
    columns = {name: cells.column(k)[filled].tolist() for k, name in enumerate(header)}
    return Table(format, columns, lines=first_line + filled, has_rows=True)


def _find_header(
    lines: list[str], separator: str, name: str | None, usual: Collection[str]
) -> tuple[int, list[str]] | None:
    """Return the index and the cells of the line that has `name`, or else a `usual` name."""
    filled = (index for index, line in enumerate(lines) if line.strip(" \t,;"))
    top = {k: _names(lines[k], separator) for k in itertools.islice(filled, HEADER_LINES)}
    wanted = usual if name is None else [name.casefold()]
    found = [k for k, cells in top.items() if any(cell.casefold() in wanted for cell in cells)]
    if name is None:  # a word such as "text" may as well be a token
        found = [k for k in found if _stands_apart(k, top, lines, separator)]
    elif not found:
        widest: list[str] = max(top.values(), key=len, default=[])
        raise unknown("column", name, widest)
    if not found:
        return None
    at = next((k for k in found if len(top[k]) > 1), found[0])  # a title may be the name alone
    if name is None and at > min(top):
        notify(f"Skipped the lines above the header in line {at + 1}, as a title.")
    return at, top[at]


def _names(line: str, separator: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(split_cells([line[:100_000]], separator))]
    except ProbekitError:  # a title need not close its quotes
        return []


def _stands_apart(at: int, top: dict[int, list[str]], lines: list[str], separator: str) -> bool:
    """Return whether a line shares no cell with the rows round it, and is not one of a list."""
    own = set(top[at]) - {""}
    others = first_lines(itertools.chain(lines[:at], itertools.islice(lines, at + 1, None)), 200)
    is_shared = any(own.intersection(_names(line, separator)) for line in others)
    is_listed = len(own) == 1 == len(top.get(at - 1, ())) and at - 2 in top
    return not is_shared and not is_listed
