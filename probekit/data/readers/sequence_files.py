"""Reads a user's own sequences from text, tables, FASTA, JSON and NumPy files."""

import gzip
import io
import unicodedata
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from probekit.data.readers import plausibility
from probekit.data.readers.cells import Cells, is_whole, plain_number
from probekit.data.readers.fasta import fasta_cells, is_fasta
from probekit.data.readers.options import Options
from probekit.data.readers.padding import FILLERS, without_fillers
from probekit.data.readers.records import Stored, array_cells, json_cells
from probekit.data.readers.text import after_lines, text_cells
from probekit.data.tokens import Sequences, cut, is_token_number, names, translate
from probekit.errors import ProbekitError, require_choice, require_int
from probekit.files import PathLike, as_path, decode_text, read_file
from probekit.formats import SPREADSHEETS, about_file

MAX_TEXT_BYTES = 50_000_000  # of a .gz too, once unpacked
MAX_SEQUENCES = 10_000_000  # each is an array of its own, about 120 bytes before any token
MAX_NUMBERED_SYMBOLS = 1_000_000

_UNITS = ("auto", "word", "character", "line", "text")
_NOT_READ = {
    **dict.fromkeys(SPREADSHEETS, "a spreadsheet. Save the sheet as CSV"),
    **dict.fromkeys((".zip", ".bz2", ".xz", ".zst", ".tar", ".tgz"), "an archive. Unpack it"),
}


def read_sequences(
    path: PathLike,
    *,
    symbols: Sequence[str] | None = None,
    unit: str = "auto",
    skip_rows: int | None = None,
    column: str | None = None,
    group: str | Sequence[str] | None = None,
    separator: str | None = None,
) -> Sequences:
    """Read sequences of any lengths from text, CSV, TSV, FASTA, FASTQ, JSON, .npy or .npz.

    Where a file can be read in two ways, the error names the option that settles it.

    Args:
        path: In text and tables, each line is a sequence. Text of any kind may end in `.gz`.
        symbols: The alphabet, such as `process.symbols`. By default whole numbers are their own
            tokens, and other symbols are numbered in sorted order.
        unit: What a token is. `"word"`: whatever lies between separators, numbers too.
            `"character"`: each character of a line. `"line"`: each line, whatever it holds.
            `"text"`: each character of the file, newlines included, as one sequence. `"auto"`
            chooses between the first two.
        skip_rows: How many lines to leave out at the top. By default titles and headers are found.
        column: The column, JSON key or .npz array that holds the sequences.
        group: In a table of one token a row, the column or columns that say which sequence a row
            is in. `""` makes all the rows one sequence.
        separator: What lies between tokens, such as `"-"`. By default a comma, a semicolon, a tab
            or spaces.

    Returns:
        A record of `.tokens`, `.symbols` and a `.summary`, to pass as `data=` or to `fit_hmm`.
    """
    path = as_path(path)
    options = _checked(symbols, unit, skip_rows, column, group, separator)
    try:
        return _sequences(_read(path, options), options)
    except ProbekitError as error:
        raise about_file(path, error) from error


def _checked(
    symbols: Any, unit: str, skip_rows: Any, column: Any, group: Any, separator: Any
) -> Options:
    require_choice("unit", unit, _UNITS)
    skip_rows = None if skip_rows is None else require_int("skip_rows", skip_rows, 0, 10**9)
    alphabet = None if symbols is None else names("symbols", symbols, len(symbols))
    if group is not None:
        group = tuple(group) if isinstance(group, list | tuple) else (group,) * (group != "")
        if column is None:
            raise ProbekitError("group= needs column=, the column that holds the tokens.")
    if not all(
        isinstance(name, str) for name in ("" if column is None else column, *(group or ()))
    ):
        raise ProbekitError("column= and group= take the names in the header, as strings.")
    if separator is not None:
        if not isinstance(separator, str) or not separator or set(separator) & set("\n\r\0\"'"):
            raise ProbekitError(f"separator must be text such as '-' or '|', got {separator!r}.")
        if unit not in ("auto", "word"):
            raise ProbekitError(f"unit={unit!r} uses no separator. Leave one of the two out.")
    elif unit == "auto" and alphabet and " " in alphabet and set(map(len, alphabet)) == {1}:
        unit = "character"
    return Options(alphabet, unit, skip_rows, column, group, separator)


def _read(path: Path, options: Options) -> Stored:
    if path.suffix.lower() in (".npy", ".npz"):
        return array_cells(path, options)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    text = file_text(path, suffix)
    if all(unicodedata.is_normalized("NFC", symbol) for symbol in options.alphabet or ()):
        text = unicodedata.normalize("NFC", text)  # an accent typed apart is the same letter
    if suffix in (".json", ".jsonl", ".ndjson"):
        return json_cells(text, suffix != ".json", options)
    text = after_lines(text, options.skip_rows or 0)
    if options.unit == "text":
        return Stored(Cells.of_characters([text]))
    if options.column is None and is_fasta(text, suffix):
        return Stored(fasta_cells(text, options.alphabet))
    return Stored(text_cells(text, suffix in (".csv", ".tsv"), options))


def file_text(path: Path, suffix: str) -> str:
    content = read_file(path, MAX_TEXT_BYTES)
    if suffix in _NOT_READ:
        raise ProbekitError(f"This is {_NOT_READ[suffix]}.")
    if path.suffix.lower() == ".gz":
        try:
            with gzip.open(io.BytesIO(content)) as file:
                content = file.read(MAX_TEXT_BYTES + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise ProbekitError(
                f"This is not a whole .gz file ({error}). Copy it again."
            ) from error
        if len(content) > MAX_TEXT_BYTES:
            raise ProbekitError(
                f"It unpacks to more than the limit of {MAX_TEXT_BYTES / 1e6:,.0f} MB. Use a part "
                "of it."
            )
    if content.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise ProbekitError("This is a spreadsheet or an archive, not text. Save it as CSV.")
    if "\0" in (text := decode_text(content, path)):
        raise ProbekitError("This is not a text file. Save it as text, CSV, JSON, .npy or .npz.")
    return text


def _sequences(stored: Stored, options: Options) -> Sequences:
    cells, as_numbers, alphabet = stored.cells, stored.as_numbers, options.alphabet
    if len(cells.codes) == 0:
        raise ProbekitError("It holds no sequences. Write one to a line.")
    if (count := np.count_nonzero(cells.lengths)) > MAX_SEQUENCES:
        raise ProbekitError(
            f"It has {count:,} sequences, past the limit of {MAX_SEQUENCES:,}. Use a part of it."
        )
    listed = set(alphabet or ())
    cells = cells.renamed(lambda name: name if name in listed else plain_number(name))
    if stored.symbols is not None and as_numbers:
        cells, own = _named(without_fillers(cells, ()), stored.symbols)
        alphabet, as_numbers = alphabet or own, False
    else:
        cells = without_fillers(cells, alphabet)
    if alphabet is None:
        if not cells.are_characters:
            plausibility.refuse_strays(cells, FILLERS)
            if not all(map(is_whole, cells.names)):
                plausibility.notify_of_rare_words(cells)
            if options.skip_rows != 0 and options.column is None:
                plausibility.refuse_long_table(cells)
                plausibility.refuse_one_hot(cells)
        alphabet = _alphabet(cells.names)
        plausibility.notify_of_lookalikes(alphabet)
    if options.skip_rows != 0 and options.column is None and not cells.are_characters:
        plausibility.notify_of_ids(cells)
    lengths = cells.lengths[cells.lengths > 0]
    tokens = translate(cells.codes, lengths, cells.names, alphabet, as_numbers)
    return Sequences(cut(tokens, lengths), alphabet, as_numbers and options.alphabet is None)


def _named(cells: Cells, symbols: Any) -> tuple[Cells, tuple[str, ...]]:
    """Stored tokens, under the names that are stored beside them."""
    if not isinstance(symbols, list):
        raise ProbekitError("symbols must be a list of names, beside one or more sequences.")
    own = names("symbols", symbols, len(symbols))
    if outside := [name for name in cells.names if not is_token_number(name, len(own))]:
        row = cells.row_of(int(cells.among(outside[:1]).argmax()))
        raise ProbekitError(
            f"Token {outside[0]} in {cells.place(row)} is outside the alphabet. Beside "
            f"{len(own)} symbols, tokens are whole numbers from 0 to {len(own) - 1}."
        )
    return cells.renamed(lambda name: own[int(name)]), own


def _alphabet(used: Sequence[str]) -> tuple[str, ...]:
    if all(is_token_number(name, MAX_NUMBERED_SYMBOLS) for name in used):
        return tuple(map(str, range(max(map(int, used)) + 1)))
    ordered = sorted(used)
    return tuple(sorted(ordered, key=int) if all(map(is_whole, used)) else ordered)
