"""Reads a user's own sequences from text, tables, JSON and NumPy files."""

import itertools
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from probekit.arrays import Ints
from probekit.data.readers.headings import Line, is_number, plain_number
from probekit.data.readers.text import split_strings, split_text
from probekit.data.tokens import Sequences, as_tokens, is_token_number, names
from probekit.errors import ProbekitError, notify, require_choice, require_int
from probekit.files import PathLike, as_path, read_text
from probekit.formats import about_file, parse_json, read_npy, read_npz

MAX_TEXT_BYTES = 50_000_000
MAX_SEQUENCES = 2_000_000
MAX_NUMBERED_SYMBOLS = 1_000_000

_UNITS = ("auto", "word", "character", "text")
_JSON_KEYS = ("tokens", "sequences", "sequence", "text", "data")
_PADDING = ("-1", "-100", "nan", "NaN", "NA")


def read_sequences(
    path: PathLike,
    *,
    symbols: Sequence[str] | None = None,
    unit: str = "auto",
    skip_rows: int | None = None,
    column: str | None = None,
    group: str | None = None,
) -> Sequences:
    """Read sequences of any lengths from text, CSV, TSV, JSON, JSON Lines, .npy or .npz.

    Where a file can be read in two ways, the error names the option that settles it.

    Args:
        path: In text and tables, each line is a sequence.
        symbols: The alphabet, such as `process.symbols`. By default whole numbers are their own
            tokens, and other symbols are numbered in sorted order.
        unit: What a token is. `"word"`: whatever lies between separators, numbers too.
            `"character"`: each character of a line. `"text"`: each character of the file, newlines
            included, as one sequence. `"auto"` chooses between the first two.
        skip_rows: How many lines to leave out at the top. By default titles and headers are found.
        column: The column, JSON key or .npz array that holds the sequences.
        group: In a table of one token a row, the column that says which sequence a row is in.

    Returns:
        A record of `.tokens` and `.symbols`, to pass as `data=` or to `fit_hmm`.
    """
    path = as_path(path)
    require_choice("unit", unit, _UNITS)
    skip_rows = None if skip_rows is None else require_int("skip_rows", skip_rows, 0, 10**9)
    alphabet = None if symbols is None else names("symbols", symbols, len(symbols))
    try:
        if group is not None:
            found = _read_long_table(path, alphabet, skip_rows, column, group)
        elif path.suffix.lower() in (".npy", ".npz"):
            found = _read_arrays(path, alphabet, column)
        else:
            found = _read_lines(path, alphabet, unit, skip_rows, column)
        return found if alphabet is None else Sequences(found.tokens_in(alphabet), alphabet)
    except ProbekitError as error:
        raise about_file(path, error) from error


def _read_long_table(
    path: Path,
    alphabet: Sequence[str] | None,
    skip_rows: int | None,
    column: str | None,
    group: str,
) -> Sequences:
    if column is None:
        raise ProbekitError("group= needs column=, the column that holds the tokens.")
    text = read_text(path, MAX_TEXT_BYTES)
    options: dict[str, Any] = {"is_table": True, "unit": "word", "alphabet": None}
    [tokens] = split_text(text, skip_rows=skip_rows, column=column, by_row=True, **options)
    [groups] = split_text(text, skip_rows=skip_rows, column=group, by_row=True, **options)
    if len(tokens.cells) != len(groups.cells):
        raise ProbekitError(f"Every row needs both {column!r} and {group!r}. Fill the gaps.")
    rows: dict[str, list[str]] = {}
    for name, token in zip(groups.cells, tokens.cells, strict=True):
        rows.setdefault(name, []).append(token)
    return _of_lines([Line(*row) for row in enumerate(rows.values())], alphabet, place="sequence")


def _read_arrays(path: Path, alphabet: Sequence[str] | None, column: str | None) -> Sequences:
    key = column or "tokens"
    if path.suffix.lower() == ".npy":
        arrays = {key: read_npy(path)}
    else:
        arrays = read_npz(path, only=(key, "symbols"))
        if key not in arrays:
            raise ProbekitError(f"It has no array called {key!r}. Name the array with column=.")
    array = arrays[key]
    if array.ndim not in (1, 2) or array.size == 0:
        raise ProbekitError(f"The array must be [sequences, length], got shape {array.shape}.")
    array = np.atleast_2d(array[:, 0] if array.shape[1:] == (1,) else array)
    _check_count(len(array))
    if "symbols" in arrays:
        return _with_own_symbols(list(array), arrays["symbols"].tolist())
    values = np.unique(array)
    found = [_name(value) for value in values.tolist()]
    codes = np.searchsorted(values, array.ravel())
    lengths = np.full(len(array), array.shape[1])
    return _sequences(codes, lengths, found, alphabet, numbered=array.dtype.kind != "U")


def _read_lines(
    path: Path, alphabet: Sequence[str] | None, unit: str, skip_rows: int | None, column: str | None
) -> Sequences:
    text, suffix = read_text(path, MAX_TEXT_BYTES), path.suffix.lower()
    if "\0" in text:
        raise ProbekitError("This is not a text file. Save it as text, CSV, JSON, .npy or .npz.")
    if all(unicodedata.is_normalized("NFC", symbol) for symbol in alphabet or ()):
        text = unicodedata.normalize("NFC", text)  # an accent typed apart is the same letter
    _check_count(text.count("\n") if unit != "text" and suffix != ".json" else 1)
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _read_json(text, suffix != ".json", alphabet, unit, column)
    if unit == "text":
        lines = [Line(1, "\n".join(text.split("\n")[skip_rows:]))]
    else:
        lines = split_text(
            text, is_table=suffix in (".csv", ".tsv"), unit=unit, skip_rows=skip_rows,
            alphabet=None if alphabet is None else set(alphabet), column=column,
        )  # fmt: skip
    return _of_lines(lines, alphabet, place="line")


def _read_json(
    text: str, by_line: bool, alphabet: Sequence[str] | None, unit: str, column: str | None
) -> Sequences:
    own_symbols = None
    if by_line:
        numbered = enumerate(text.split("\n"), 1)
        items = [parse_json(line, number) for number, line in numbered if line.strip()]
    else:
        document = parse_json(text)
        own_symbols = document.get("symbols") if isinstance(document, dict) else None
        items = _entry(document, column)
        items = items if isinstance(items, list) else [items]
    _check_count(sum(isinstance(item, list | dict) for item in items))
    items = [_entry(item, column) for item in items]
    if all(isinstance(item, str) for item in items):
        lines = [Line(number, [item]) for number, item in enumerate(items) if item]
        known = None if alphabet is None else set(alphabet)
        lines = split_strings(lines, "character" if unit == "text" else unit, known)
        return _of_lines(lines, alphabet, place="sequence")
    rows = items if any(isinstance(item, list) for item in items) else [items]
    kinds: set[type] = set()
    for number, row in enumerate(rows):
        kinds |= set(map(type, row)) if isinstance(row, list) else {dict}
        if not kinds <= {str, int, float, bool}:
            raise ProbekitError(
                f"Sequence {number} must be a list of numbers or strings, got {row!r:.60}."
            )
    if own_symbols is not None and str not in kinds:
        return _with_own_symbols([row for row in rows if row], own_symbols)
    lines = [Line(number, row) for number, row in enumerate(rows)]
    return _of_lines(lines, alphabet, place="sequence", numbered=str not in kinds)


def _entry(item: Any, column: str | None) -> Any:
    """What a JSON object holds, where it is clear which of its entries is meant."""
    if not isinstance(item, dict):
        return item
    keys = [key for key in item if key == column] or [key for key in item if key in _JSON_KEYS]
    keys = keys or [key for key, value in item.items() if isinstance(value, list)]
    if len(keys) != 1 or (column not in (None, *keys) and not _holds_objects(item[keys[0]])):
        listed = ", ".join(map(repr, itertools.islice(item, 10)))
        raise ProbekitError(f"Name the key that holds the sequences with column=. Found: {listed}.")
    return item[keys[0]]


def _holds_objects(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def _with_own_symbols(rows: Sequence[Any], symbols: Any) -> Sequences:
    if not isinstance(symbols, list) or not rows:
        raise ProbekitError("symbols must be a list of names, beside one or more sequences.")
    alphabet = names("symbols", symbols, len(symbols))
    return Sequences([as_tokens(row, len(alphabet)) for row in rows], alphabet)


def _of_lines(
    lines: list[Line], alphabet: Sequence[str] | None, *, place: str, numbered: bool = False
) -> Sequences:
    cells = [line.cells for line in lines]
    code = {cell: k for k, cell in enumerate(dict.fromkeys(itertools.chain.from_iterable(cells)))}
    codes = np.fromiter(map(code.__getitem__, itertools.chain.from_iterable(cells)), np.int64)
    return _sequences(
        codes, np.array([len(row) for row in cells]), [_name(cell) for cell in code], alphabet,
        numbered=numbered, places=[f"{place} {line.number}" for line in lines],
        as_written=all(isinstance(row, str) for row in cells),
    )  # fmt: skip


def _name(value: Any) -> str:
    return str(int(value) if isinstance(value, bool) else value)


def _sequences(
    codes: Ints,
    lengths: Ints,
    found: list[str],
    alphabet: Sequence[str] | None,
    *,
    numbered: bool,
    places: Sequence[str] | None = None,
    as_written: bool = False,
) -> Sequences:
    """From every cell end to end, each as an index into `found`."""
    if len(codes) == 0:
        raise ProbekitError("It holds no sequences. Write one to a line.")
    listed = set(alphabet or ())
    found = [name if name in listed else plain_number(name) for name in found]
    is_padding = np.array([name in _PADDING and name not in listed for name in found])
    codes, lengths = _without_padding(codes, lengths, is_padding)
    counts, ends = np.bincount(codes, minlength=len(found)), np.cumsum(lengths)

    if alphabet is None and not as_written and (stray := _stray(found, counts)) is not None:
        row = int(np.searchsorted(ends, (codes == stray).argmax(), side="right"))
        raise ProbekitError(
            f"{found[stray][:40]!r} in {places[row] if places else f'sequence {row}'} is not a "
            "whole number. Correct it, or if it is a symbol, list the alphabet with symbols=."
        )
    symbols = _alphabet({name for name, count in zip(found, counts, strict=True) if count})
    if alphabet is None:
        _notify_of_lookalikes(symbols)
    token_of = {symbol: token for token, symbol in enumerate(symbols)}
    tokens = np.array([token_of.get(name, -1) for name in found], dtype=np.int64)[codes]
    return Sequences([row for row in np.split(tokens, ends[:-1]) if len(row)], symbols, numbered)


def _without_padding(codes: Ints, lengths: Ints, is_padding: np.ndarray) -> tuple[Ints, Ints]:
    """A filler is padding only if no real token ever follows it, since -1 can be a symbol."""
    if not is_padding.any():
        return codes, lengths
    padded, rows = is_padding[codes], np.repeat(np.arange(len(lengths)), lengths)
    if padded.all() or (padded[:-1] & ~padded[1:] & (rows[:-1] == rows[1:])).any():
        return codes, lengths
    notify(f"Left out {padded.sum():,} cells of -1, -100 or NaN that pad the ends of sequences.")
    return codes[~padded], np.bincount(rows[~padded], minlength=len(lengths))


def _stray(found: list[str], counts: Ints) -> int | None:
    """Among numbers, the first cell that is a measurement, a missing value or a stray word."""
    numeric = np.array([is_number(name.replace(",", ".")) or name in _PADDING for name in found])
    if counts[numeric].sum() <= counts.sum() / 2:
        return None
    return next((k for k, name in enumerate(found) if counts[k] and not _is_whole(name)), None)


def _notify_of_lookalikes(symbols: Sequence[str]) -> None:
    seen: dict[str, str] = {}
    for symbol in symbols[:10_000]:
        bare = unicodedata.normalize("NFKC", symbol).casefold().strip(" .")
        if len(symbol) > 1 and bare and (other := seen.setdefault(bare, symbol)) != symbol:
            return notify(f"{other!r} and {symbol!r} are read as different symbols.")


def _is_whole(name: str) -> bool:
    return is_number(name) and name.removeprefix("-").isdigit() and len(name) < 20


def _alphabet(used: set[str]) -> tuple[str, ...]:
    if all(is_token_number(name, MAX_NUMBERED_SYMBOLS) for name in used):
        return tuple(map(str, range(max(map(int, used)) + 1)))
    ordered = sorted(used)
    return tuple(sorted(ordered, key=int) if all(map(_is_whole, used)) else ordered)


def _check_count(count: int) -> None:
    if count > MAX_SEQUENCES:
        raise ProbekitError(
            f"It has {count:,} rows, past the limit of {MAX_SEQUENCES:,}. Use a part of it."
        )
