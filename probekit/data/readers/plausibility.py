"""Checks a reading afterwards, and refuses one that is more likely another layout misread."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import pairwise

import numpy as np

from probekit.data.readers.cells import Cells, is_number, is_whole
from probekit.data.readers.options import Options
from probekit.data.tokens import occurrences
from probekit.errors import ProbekitError, notify

_MIN_ROWS = 12  # in fewer, a pattern is too often chance
_OTHER_SEPARATOR = re.compile(r"->|[|:/_>→]|(?<=\w)-|^-$")


def refuse_long_table(cells: Cells, header: Sequence[str] = ()) -> None:
    """Positions in a sequence are alike, where a column of subjects or trials stands out.

    `header` is given where it names the columns rather than numbers them.
    """
    rows = cells.head(5000, 31)
    if len(rows) < _MIN_ROWS or not 1 < len(rows[0]) <= 30:
        return
    width = len(rows[0])
    if (cells.lengths[cells.lengths > 0] != width).any():
        return
    columns = list(zip(*rows, strict=True))
    # All rows count here: the first rows of a sorted list of words show few first symbols.
    codes, size = cells.codes, len(cells.names)
    values = [{*np.flatnonzero(occurrences(codes[k::width], size)).tolist()} for k in range(width)]
    fewest = min((len(own) for own in values if len(own) > 1), default=len(rows))
    is_named = len(header) == width
    for index, (column, own) in enumerate(zip(columns, values, strict=True)):
        others = set().union(*values[:index], *values[index + 1 :])
        is_apart = 1 < len(own) <= len(rows) / 4 and len(own - others) > len(own) / 2
        is_unlike = is_apart or (len(own) > 2 * fewest and len(rows) >= 4 * fewest)
        is_ordered = _is_ordered(column)
        is_unlike |= is_ordered and len(own - others) > 1
        if is_unlike + is_ordered + is_named >= 2 or (is_apart and width <= 3):
            cure = f"pass skip_rows={(cells.first_line or 1) - 1}"
            raise ProbekitError(
                f"Column {header[index] if is_named else index + 1!r} "
                f"({', '.join(column[:4])[:60]}, ...) is unlike a position in a sequence, as if "
                "this table had one token a row. Name the tokens' column with column= and the "
                "sequences' with group=, under a header. If each row is a sequence, "
                f"{cure if is_named else 'list the alphabet with symbols='}."
            )


def notify_of_ids(cells: Cells) -> None:
    """Ids that are symbols too leave only their order to tell a long table by."""
    lengths = cells.lengths[cells.lengths > 0]
    if len(lengths) < _MIN_ROWS or not 1 < lengths[0] <= 4 or (lengths != lengths[0]).any():
        return
    table = cells.codes.reshape(len(lengths), -1)
    top = table[:5000]
    if 2 * len(np.unique(top, axis=0)) > len(top):  # a sorted list of words has no repeats
        return
    for index, column in enumerate(table.T):
        runs = column[np.append(True, column[1:] != column[:-1])]
        if 1 < len(runs) == len(np.unique(runs)) <= len(column) / 4:
            return notify(
                f"Each row was read as a sequence of {lengths[0]} tokens, but column {index + 1} "
                "comes in runs, as ids do. If this table has one token a row, add a header, and "
                "name its columns with column= and group=."
            )


def refuse_one_hot(cells: Cells) -> None:
    if set(cells.names) != {"0", "1"}:
        return
    rows = cells.head(100, 1000)
    is_table = len(rows) >= _MIN_ROWS and len(set(map(len, rows))) == 1
    if is_table and all(row.count("1") == 1 for row in rows):
        raise ProbekitError(
            "Every row holds a single 1, as if it were one token, one-hot. Save the tokens' "
            "numbers (argmax); if each row is a sequence, list the alphabet with symbols=."
        )


def refuse_odd_cells(cells: Cells, options: Options) -> None:
    """Lines that were split at a separator, which may have been the wrong one."""
    if "" in cells.names and (empty := cells.among([""])).any():
        row = cells.row_of(gap := int(empty.argmax()))
        raise ProbekitError(
            f"{cells.place(row).capitalize()} has an empty cell at position "
            f"{gap - cells.starts[row]}. Sequences may end early but have no gaps: fill it, or "
            "split the sequence there."
        )
    if options.alphabet is not None or options.separator is not None:
        return
    rows = cells.head(100, 1000)
    for cell in dict.fromkeys(cell for row in rows for cell in row):
        if re.match(r"(\w+[ ,;|]+){3}|(\w+-){4}", cell):
            raise ProbekitError(
                f"The cell {cell[:30]!r} looks like a whole sequence. Name its column with "
                "column=, or say what lies between tokens with separator=."
            )
    for parity in (0, 1):
        marks = {cell for row in rows for cell in row[parity::2]}
        if len(marks) == 1 and _OTHER_SEPARATOR.fullmatch(mark := marks.pop()):
            raise _could_separate(mark, "list the alphabet with symbols=")
    n_rows = np.count_nonzero(cells.lengths)
    if n_rows >= _MIN_ROWS and (cells.lengths == 1).sum() > 0.75 * n_rows:
        raise ProbekitError(
            f"Most lines hold one token, but {cells.place(int(cells.lengths.argmax()))} seems to "
            "hold several. Pass unit='line' if each line is one token, or separator= if each is "
            "a sequence."
        )


def refuse_unknown_separator(lines: Sequence[str], alphabet: Collection[str] | None) -> None:
    """Lines such as sun-rain-sun, before they are taken as characters or as one word each."""
    marks = Counter(found[0] for line in lines if (found := _OTHER_SEPARATOR.search(line, 1)))
    for mark, count in marks.most_common(1):
        pieces = {p for line in lines for p in line.removesuffix(mark).split(mark)}
        is_symbol = any(mark in symbol for symbol in alphabet or ())
        if (
            not is_symbol
            and count >= len(lines) / 2
            and all(p.lstrip("-").isalnum() for p in pieces)
        ):
            raise _could_separate(mark, "pass unit='character', or unit='line' for a token a line")


def refuse_lone_first_token(words: Cells, options: Options) -> None:
    """Among a few words that all recur, a first line that never does may be their heading."""
    if options.alphabet is not None or options.skip_rows is not None or words.first_line != 1:
        return
    counts = occurrences(words.codes, len(words.names))
    first = words.names[words.codes[0]]
    is_alone = counts[words.codes[0]] == 1 == (counts == 1).sum()
    if is_alone and len(first) > 1 and not is_number(first) and counts.sum() >= 10 * len(counts):
        line = 1 + int(words.lengths.argmax())
        raise ProbekitError(
            f"Line {line} ({first[:40]!r}) could be a header, or a token that occurs only there. "
            f"Pass skip_rows={line} to leave it out, or skip_rows=0 to read it."
        )


def refuse_strays(cells: Cells, missing: Collection[str]) -> None:
    """Among numbers, a cell that is a measurement, a missing value or a stray word."""
    names = cells.names
    negative = [name for name in names if name.startswith("-")]
    odd = [name for name in names if not is_whole(name) or negative == [name] == ["-100"]]
    if not odd:
        return
    numeric = [is_number(name.replace(",", ".")) or name in missing for name in names]
    if occurrences(cells.codes, len(names))[numeric].sum() > len(cells.codes) / 2:
        cell = int(cells.among(odd).argmax())
        name = names[cells.codes[cell]]
        fault = "looks like a masked token" if name == "-100" else "is not a whole number"
        raise ProbekitError(
            f"{name[:40]!r} in {cells.place(cells.row_of(cell))} {fault}. Correct it, or if it "
            "is a symbol, list the alphabet with symbols=."
        )


def notify_of_lookalikes(symbols: Sequence[str], kind: str = "symbols") -> None:
    seen: dict[str, str] = {}
    for symbol in symbols[:10_000]:
        bare = unicodedata.normalize("NFKC", symbol).casefold().strip(" .")
        if len(symbol) > 1 and bare and (other := seen.setdefault(bare, symbol)) != symbol:
            return notify(f"{other!r} and {symbol!r} are read as different {kind}.")


def notify_of_rare_words(cells: Cells) -> None:
    """Where a few words make up nearly all of the data, one that occurs once may be a slip."""
    counts = occurrences(cells.codes, len(cells.names))
    once = [cells.names[code] for code in np.flatnonzero(counts == 1)]
    if 0 < len(once) <= 4 and (counts[counts > 1] >= 10).all() and counts.sum() > 10 * len(counts):
        notify(f"{once[0][:40]!r} occurs only once, and is read as a symbol. Is it a slip?")


def _is_ordered(column: Sequence[str]) -> bool:
    """Whether each value comes in one run, as subjects do, or most count up, as trials do."""
    n_values, n_runs = len(set(column)), 1 + sum(a != b for a, b in pairwise(column))
    if n_values == n_runs <= len(column) / 2:
        return True
    rises = sum(is_whole(a) and b == str(int(a) + 1) for a, b in pairwise(column))
    return n_values > 2 and rises > 0.65 * len(column)


def _could_separate(mark: str, otherwise: str) -> ProbekitError:
    return ProbekitError(
        f"{mark!r} could separate the tokens, or be a symbol. Pass separator={mark!r} for the "
        f"first; otherwise {otherwise}."
    )
