"""Reads a user's own sequences of tokens from a file."""

import re
import sys
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from probekit.data.readers.cells import Cells, is_number, is_whole, name_of, plain_number
from probekit.data.readers.lines import split_lines, usual_separator
from probekit.data.readers.long_tables import between_blank_lines, has_sentences, rows_by_sequence
from probekit.data.readers.options import Options
from probekit.data.readers.padding import EXTENTS, within_extents, without_fillers
from probekit.data.readers.plausibility import check_plausible
from probekit.data.readers.tables import (
    LINE_FORMATS,
    Table,
    as_names,
    file_text,
    format_of,
    read_table,
)
from probekit.data.readers.wide_tables import below_positions
from probekit.data.tokens import Sequences, cut, is_token_number, names, translate
from probekit.errors import ProbekitError, notify, require_choice, require_int
from probekit.files import PathLike, as_path
from probekit.formats import about_file

MAX_SEQUENCES = 10_000_000  # each is an array of its own, about 120 bytes before any token
MAX_TOKENS = 2**27  # 1 GB as int64
MAX_NUMBERED_SYMBOLS = 1_000_000

_TOKEN_TYPES = {str, int, float, bool}
_UNITS = ("auto", "word", "character", "line", "text")
_USUAL_COLUMNS = (
    *("token", "tokens", "sequence", "sequences", "seq", "seqs", "text", "texts", "word", "form"),
    *("symbol", "symbols", "obs", "observation", "observations"),
)


def read_sequences(
    path: PathLike,
    *,
    format: str | None = None,
    symbols: Sequence[str] | None = None,
    unit: str = "auto",
    skip_rows: int | None = None,
    column: str | None = None,
    group: str | Sequence[str] | None = None,
    separator: str | None = None,
) -> Sequences:
    """Read sequences of any lengths from a file.

    Where the result looks like another layout misread, the error names the option that settles it.

    Args:
        path: In text and tables, each line is a sequence. Text of any kind may end in `.gz`.
        format: `"text"`, `"csv"`, `"tsv"`, `"json"`, `"jsonl"`, `"npy"`, `"npz"`, `"safetensors"`,
            `"fasta"`, `"fastq"`, `"conllu"`, `"conll"`, `"pautomac"` or `"abbadingo"`. By default
            the file's ending says which.
        symbols: The alphabet, such as `process.symbols`. By default whole numbers are their own
            tokens, and other symbols are numbered in sorted order.
        unit: What a token is. `"word"`: whatever lies between separators, numbers too.
            `"character"`: each character of a line. `"line"`: each line, whatever it holds.
            `"text"`: each character of the file, newlines included, as one sequence. `"auto"`
            chooses between the first two.
        skip_rows: How many lines to leave out at the top. A header is then looked for only if
            `column` is given.
        column: The column, JSON key or array that holds the sequences, in any letter case.
        group: In a table of one token a row, the column or columns that say which sequence a row
            is in. `""` makes all the rows one sequence. By default a blank line ends a sequence.
        separator: What lies between tokens, such as `"-"`. By default a comma, a semicolon, a tab
            or spaces.

    Returns:
        A record of `.tokens`, `.symbols` and a `.summary`, to pass as `data=` or to `fit_hmm`.
    """
    path = as_path(path)
    options = _checked(format, symbols, unit, skip_rows, column, group, separator)
    try:
        return _read(path, options)
    except ProbekitError as error:
        raise about_file(path, error) from error


def _checked(
    format: Any, symbols: Any, unit: str, skip_rows: Any, column: Any, group: Any, separator: Any
) -> Options:
    require_choice("unit", unit, _UNITS)
    skip_rows = None if skip_rows is None else require_int("skip_rows", skip_rows, 0, 10**9)
    alphabet = None if symbols is None else names("symbols", symbols, len(symbols))
    if group is not None:
        group = as_names(group)
        if column is None:
            raise ProbekitError("group= needs column=, the column that holds the tokens.")
    if not isinstance(column, str | None):
        raise ProbekitError("column= takes a name in the header, as a string.")
    if separator is not None:
        if not isinstance(separator, str) or not separator or set(separator) & set("\n\r\0\"'"):
            raise ProbekitError(f"separator must be text such as '-' or '|', got {separator!r}.")
        if unit not in ("auto", "word"):
            raise ProbekitError(f"unit={unit!r} uses no separator. Leave one of the two out.")
    elif unit == "auto" and alphabet and " " in alphabet and set(map(len, alphabet)) == {1}:
        unit = "character"
    return Options(format, alphabet, unit, skip_rows, column, group, separator)


def _read(path: Path, options: Options) -> Sequences:
    """Open the table, cut its entries into tokens, check them, and number them."""
    table = _open(path, options)
    column = _token_column(table, options.column)
    entries = table.unnamed if column is None else table.columns[column]
    entries = [entries] if isinstance(entries, str) else entries
    if str(column).casefold() in ("word", "form") and options.unit == "auto":
        options = options._replace(unit="word" if options.separator else "line")
    cells, is_token_a_row = _tokens(table, entries, options)
    has_header = column is not None
    if table.first_line is not None and options.skip_rows is None and not cells.are_characters:
        cells, has_header = below_positions(cells)
    extents = {k: table.columns[k] for k in EXTENTS if k in table.columns and k != column}
    if extents and not (table.is_text or options.group):
        if is_token_a_row:  # one flat list, which the lengths or the mask then cut
            cells, is_token_a_row = replace(cells, lengths=np.array([len(cells.codes)])), False
        cells = within_extents(cells, extents)
    if 2 * sum(map(is_number, cells.names)) >= len(cells.names):  # among words, 1.0 is a word
        listed = set(options.alphabet or ())
        cells = cells.renamed(lambda name: name if name in listed else plain_number(name))
    if len(cells.codes) == 0:
        raise ProbekitError("It holds no sequences. Write one to a line.")

    rows = cells
    if is_token_a_row:
        cells = _in_sequences(cells, table, column, options.group)
    elif options.group:
        raise ProbekitError("group= is for one token a row, and these rows hold several.")
    as_numbers = not table.is_text and not _holds_strings(entries)
    if as_numbers and "symbols" in table.columns:
        cells, own = _named(without_fillers(cells, ()), table.columns["symbols"])
        options, as_numbers = options._replace(alphabet=options.alphabet or own), False
    else:
        cells = without_fillers(cells, options.alphabet)
    # Lines of one token each are checked as lines, since the first may be a header.
    checked = rows.keep(rows.among(cells.names)) if is_token_a_row and table.is_text else cells
    was_split = isinstance(entries, list) and isinstance(entries[0], str) and not options.group
    check_plausible(checked, options, table.format, has_header, was_split)
    return _numbered(cells, options.alphabet, as_numbers)


def _open(path: Path, options: Options) -> Table:
    format, alphabet = format_of(path, options.format), options.alphabet or ()
    composes = all(unicodedata.is_normalized("NFC", symbol) for symbol in alphabet)
    if options.unit == "text" and format in LINE_FORMATS:
        text = file_text(path, options.skip_rows or 0)
        return Table(format, unnamed=[unicodedata.normalize("NFC", text) if composes else text])
    seeks_header = options.skip_rows is None or format not in LINE_FORMATS
    table = read_table(
        path,
        format,
        named=() if options.column is None else (options.column, *(options.group or ())),
        usual=_USUAL_COLUMNS if seeks_header else (),
        skip_rows=options.skip_rows or 0,
        composes=composes,
    )
    has_comments = seeks_header and options.unit in ("auto", "word") and "#" not in alphabet
    return table.without_comments() if has_comments else table


def _token_column(table: Table, column: str | None) -> str | None:
    """Return the name of the column that holds the tokens, or None if the file names none."""
    if table.unnamed is not None and (column is None or table.format == "npy"):
        return None
    if column is not None:
        return table.name(column)
    columns = [name for name in table.columns if table.is_text or name != "symbols"]
    found = [name for name in columns if name.casefold() in (*_USUAL_COLUMNS, "data")]
    if not found and table.format in ("json", "jsonl"):  # the only key that holds lists
        found = [name for name in columns if isinstance(table.columns[name], list)]
        found = [k for k in found if not table.has_rows or list in map(type, table.columns[k])]
    if len(found) != 1:
        listed = ", ".join(map(repr, list(table.columns)[:10]))
        raise ProbekitError(f"Say which holds the sequences with column=. Found: {listed}.")
    return found[0]


def _holds_strings(entries: Any) -> bool:
    if isinstance(entries, np.ndarray):
        return entries.dtype.kind == "U"
    return any(str in map(type, row if isinstance(row, list) else [row]) for row in entries)


def _tokens(table: Table, entries: Any, options: Options) -> tuple[Cells, bool]:
    """Return a row of tokens for each entry, and whether each entry is only one token."""
    if isinstance(entries, np.ndarray):
        return _of_array(entries), entries.shape[1:] in ((), (1,))
    if not isinstance(entries, list):
        raise ProbekitError(f"The sequences must be a list, got {entries!r:.60}.")
    if table.format in ("fasta", "fastq"):
        return _in_capitals(Cells.of_characters(entries), options.alphabet), False
    kinds = set(map(type, entries))
    if kinds == {str} and not options.group:
        cells = _of_strings(table, entries, options)
        return cells, not cells.are_characters and cells.lengths.max() == 1
    for number, entry in enumerate(() if kinds <= _TOKEN_TYPES else entries):
        row = entry if list in kinds else [entry]
        if not (isinstance(row, list) and set(map(type, row)) <= _TOKEN_TYPES):
            raise ProbekitError(
                f"Entry {number} must be a list of numbers or strings, or one token, got "
                f"{entry!r:.60}."
            )
    if list in kinds:
        if n_empty := entries.count([]):
            notify(f"Left out {n_empty:,} empty sequences.")
        return Cells.of_rows(entries), False
    if table.is_text:
        return Cells.of_column(entries), True
    return replace(Cells.of_rows([entries]), lengths=np.ones(len(entries), np.int32)), True


def _of_array(array: np.ndarray) -> Cells:
    if array.ndim not in (1, 2) or array.size == 0:
        raise ProbekitError(f"The array must be [sequences, length], got shape {array.shape}.")
    if array.size > MAX_TOKENS:
        raise ProbekitError(
            f"It has {array.size:,} tokens, past the limit of {MAX_TOKENS:,}. Use a part of it."
        )
    if array.dtype.kind == "U":
        points = np.frombuffer(array.tobytes(), f"{array.dtype.byteorder}u4")
        if points.max(initial=0) > sys.maxunicode:
            raise ProbekitError("Its strings are damaged. Copy it again, or save it again.")
    array = array.reshape(len(array), -1)
    values = np.unique(array)
    codes, lengths = np.searchsorted(values, array.ravel()), np.full(len(array), array.shape[1])
    return Cells(codes, lengths, list(map(name_of, values.tolist())))


def _of_strings(table: Table, strings: list[str], options: Options) -> Cells:
    """Cut each string into the `unit` that the user named, or that it clearly holds."""
    first_line = table.first_line
    if table.lines is not None:  # blank rows go back in, so that each row is its own line
        first_line = int(table.lines[0])
        spaced = np.full(table.lines[-1] - first_line + 1, "", object)
        spaced[table.lines - first_line] = strings
        strings = spaced.tolist()
    format = "text" if table.first_line is None else table.format  # a cell's inside is plain text
    if options.unit == "text":
        return Cells.of_characters(strings)
    if options.unit in ("auto", "word"):
        cells = split_lines(strings, first_line, format, options.separator)
        is_unsplit = cells.lengths.max() == 1 and options.separator is None
        if options.unit == "word" or not is_unsplit or _are_tokens(cells, options.alphabet):
            return cells
        return Cells.of_characters(cells.column(0).tolist(), first_line)
    if format != "text":
        cells = split_lines(strings, first_line, format, usual_separator(strings, format))
        if cells.lengths.max() > 1:
            raise ProbekitError("This table has several columns. Name one with column=.")
        strings = cells.column(0).tolist()
    if options.unit == "line":
        return Cells.of_column(strings, first_line)
    is_blank = str.isspace if table.is_text else lambda string: False
    return Cells.of_characters(["" if is_blank(s) else s for s in strings], first_line)


def _are_tokens(cells: Cells, alphabet: Collection[str] | None) -> bool:
    """Return whether lines without separators are one token each, and not runs of characters."""
    distinct, count = cells.names, len(cells.codes)
    joined = "".join(distinct)
    if all(len(plain_number(string)) == 1 for string in distinct):
        return True
    if alphabet is not None:
        as_words = all(s in alphabet or plain_number(s) in alphabet for s in distinct)
        as_characters = set(joined) <= set(alphabet)
        if as_words != as_characters or all(len(symbol) == 1 for symbol in alphabet):
            return as_words
    if all(map(is_number, distinct)):
        if not joined.isdigit():
            return True
        if any(re.fullmatch(r"0\d+|\d{7,}", string) for string in distinct):
            return False
    elif not has_sentences(np.flatnonzero(cells.lengths)):
        lines_vary, characters_repeat = 2 * len(distinct) > count, 2 * len({*joined}) <= len(joined)
        if count == 1 or (lines_vary and characters_repeat):
            return False
    raise ProbekitError(
        f"A line such as {max(distinct, key=len)[:40]!r} could be one token or a sequence of "
        "characters. Pass unit='word' for a token a line, unit='character', separator= or format=."
    )


def _in_capitals(cells: Cells, alphabet: Collection[str] | None) -> Cells:
    """FASTA marks repeats with small letters, which are the same bases as the capitals."""
    has_both = any(map(str.islower, cells.names)) and any(map(str.isupper, alphabet or cells.names))
    if has_both and not any(map(str.islower, alphabet or ())):
        notify("Read small letters as capitals. To keep them apart, list both in symbols=.")
        return cells.renamed(str.upper)
    return cells


def _in_sequences(
    cells: Cells, table: Table, column: str | None, group: Sequence[str] | None
) -> Cells:
    """Join rows of one token each into sequences."""
    if column is None:
        lines = np.flatnonzero(cells.lengths) + (cells.first_line or 1)
        return Cells(cells.codes, np.bincount(between_blank_lines(lines)), cells.names)
    entries = table.column(column)
    if len(table.columns) > 1 and (len(cells.codes) < len(entries) or "" in cells.names):
        row = next(k for k, entry in enumerate(entries) if not str(entry).strip())
        raise ProbekitError(f"{column!r} is empty in {table.place(row)}. Fill it, or remove it.")
    if len(cells.codes) < len(entries):  # in the only column, a cell of spaces is a blank line
        return _in_sequences(cells, table, None, None)
    order, lengths = rows_by_sequence(table, column, group)
    return Cells(cells.codes[order], lengths, cells.names)


def _named(cells: Cells, symbols: Any) -> tuple[Cells, tuple[str, ...]]:
    """Give stored tokens the names that are stored beside them, and return those names too."""
    symbols = symbols.tolist() if isinstance(symbols, np.ndarray) else symbols
    if not isinstance(symbols, list):
        raise ProbekitError("symbols must be a list of names, beside one or more sequences.")
    own = names("symbols", symbols, len(symbols))
    if outside := [name for name in cells.names if not is_token_number(name, len(own))]:
        raise ProbekitError(
            f"Token {outside[0]} in {cells.place(int(cells.among(outside[:1]).argmax()))} is "
            f"outside the alphabet. Beside {len(own)} symbols, tokens are whole numbers from 0 to "
            f"{len(own) - 1}."
        )
    return cells.renamed(lambda name: own[int(name)]), own


def _numbered(cells: Cells, given: tuple[str, ...] | None, as_numbers: bool) -> Sequences:
    """Turn the cells into tokens of the `given` alphabet, or else of their own."""
    lengths = cells.lengths[cells.lengths > 0]
    if len(lengths) > MAX_SEQUENCES:
        raise ProbekitError(
            f"It has {len(lengths):,} sequences, past the limit of {MAX_SEQUENCES:,}. Use a part."
        )
    alphabet = _alphabet(cells.names) if given is None else given
    tokens = translate(cells.codes, lengths, cells.names, alphabet, as_numbers)
    return Sequences(cut(tokens, lengths), alphabet, as_numbers and given is None)


def _alphabet(used: Sequence[str]) -> tuple[str, ...]:
    if all(is_token_number(name, MAX_NUMBERED_SYMBOLS) for name in used):
        return tuple(map(str, range(max(map(int, used)) + 1)))
    ordered = sorted(used)
    return tuple(sorted(ordered, key=int) if all(map(is_whole, used)) else ordered)
