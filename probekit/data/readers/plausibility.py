"""The one check of sequences that have been read: do they look like another layout, misread?

It never changes a reading. Each doubt is a message that names the option which settles it.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from probekit.data.readers.cells import Cells, is_number, is_whole
from probekit.data.readers.options import Options
from probekit.data.readers.padding import FILLERS, padded_side
from probekit.data.tokens import occurrences
from probekit.errors import ProbekitError, notify

_MIN_ROWS = 12  # in fewer, a pattern is too often chance
_HEAD_CELLS = 200  # of each row
_MARK = re.compile(r"->|[|:/_>→]|(?<=\w)-|^-$")  # what people put between tokens
_OR_SYMBOLS = "list the alphabet with symbols="


def check_plausible(
    cells: Cells, options: Options, format: str, has_header: bool, was_split: bool
) -> None:
    """Refuse rows of tokens that look misread, and give notice of what is only unusual.

    `was_split` says that the tokens were cut out of strings, and not stored one by one.
    """
    if doubt := next(_doubts(cells, options, format, has_header, was_split), None):
        raise ProbekitError(doubt)
    _notify_of_oddities(cells, options)


def _doubts(
    cells: Cells, options: Options, format: str, has_header: bool, was_split: bool
) -> Iterator[str]:
    head = cells.head(2000, _HEAD_CELLS)
    rows, are_bare_lines = list(head.values()), cells.first_line is not None and not has_header
    may_be_long = options.skip_rows != 0 and options.column is None and not cells.are_characters
    if are_bare_lines and options.format is None:
        yield from _another_format(cells, rows)
    if may_be_long and options.alphabet is None:
        yield from _columns_unlike_positions(cells, rows)
    if are_bare_lines and options.skip_rows is None:
        yield from _heading(cells, head, options, format != "text")
    if "" in cells.names:
        gap = int(cells.among([""]).argmax())
        yield (
            f"{cells.place(gap).capitalize()} has an empty cell. Sequences may end early but have "
            "no gaps: fill it, or split the sequence there."
        )
    if format == "csv" and (broken := [name for name in cells.names if "\n" in name.strip()]):
        yield f"The token {broken[0][:30]!r} takes several lines. Check the quotes round it."
    if options.alphabet is not None:  # anything outside it is refused by name
        return
    if options.separator is None and options.unit in ("auto", "word") and was_split:
        yield from _wrong_separator(cells, rows, options.unit)
    if not cells.are_characters:
        yield from _strays(cells)


def _another_format(cells: Cells, rows: list[list[str]]) -> Iterator[str]:
    if re.match(r"[>@]\w", "".join(rows[0][: 2 if cells.are_characters else 1])) and rows[1:]:
        yield "This starts as FASTA or FASTQ does. Pass format='fasta', 'fastq' or 'text'."
    lengths = cells.lengths[cells.lengths > 0][1 : len(rows)].tolist()
    for name, start in (("pautomac", 1), ("abbadingo", 2)):
        counts = [row[start - 1 : start] for row in rows[1:]]
        is_counted = rows[0][:-1] == [str(len(counts))] and not cells.are_characters
        if (is_counted or len(counts) > 3) and counts == [
            [str(length - start)] for length in lengths
        ]:
            yield (
                f"Each line gives its own length, as in the files of automata learning. Pass "
                f"format={name!r}, or format='text' if those numbers are tokens."
            )


def _heading(
    cells: Cells, head: dict[int, list[str]], options: Options, is_table: bool
) -> Iterator[str]:
    """Doubt first lines that number the columns, or whose words the lines below do not use."""
    rows = list(head.values())
    n_top = min(10, len(rows) // 2)
    below = Counter(cell for row in rows[n_top:] for cell in row)
    known = {*below, *(options.alphabet or ())}
    # Good and Turing: where few symbols were seen only once, a line of new ones is not data.
    is_closed = options.alphabet or sum(n == 1 for n in below.values()) <= below.total() / 3
    allows_letters = is_table or cells.are_characters or all(map(is_number, below))
    odd = None
    for index, row in list(head.items())[:n_top]:
        new = [cell for cell in row if cell not in known]
        if _numbers_the_columns(row, cells) and (is_table or (len(row) > 2 and new)):
            odd = index
            break
        is_new = 2 * len(new) >= len(row) if is_closed else is_table and new == row
        is_wordy = not all(map(is_number, new)) and (allows_letters or max(map(len, row)) > 1)
        repeats = len(set(row)) <= (0.5 if cells.are_characters else 0.7) * len(row)
        if not (is_new and is_wordy) or repeats:  # data repeats itself, and a heading does not
            break
        odd = index
    if odd is not None:
        line, first = (cells.first_line or 1) + odd, (cells.first_line or 1) - 1
        text = ("" if cells.are_characters else " ").join(head[odd])
        yield (
            f"Line {line} ({text[:40]!r}) could be a title or a header. If it names columns, say "
            "which holds the tokens with column=, and for one token a row name the sequences' "
            f"column with group=. Or pass skip_rows={line} to leave it out, or skip_rows={first} "
            "to read it as tokens."
        )


def _numbers_the_columns(row: list[str], cells: Cells) -> bool:
    """Return whether a row could be the 0, 1, 2, ... that pandas writes above its columns."""
    width = 1 if cells.are_characters else min(cells.lengths.max(), _HEAD_CELLS)
    firsts = (0, 1) if width > 2 else (0,)
    return row in ([str(first + k) for k in range(width)] for first in firsts)


def _wrong_separator(cells: Cells, rows: list[list[str]], unit: str) -> Iterator[str]:
    """Doubt tokens that hold a separator, and a mark that stands between all tokens."""
    if cells.are_characters or cells.lengths.max() == 1:
        lines = ["".join(row) for row in rows]
        marks = Counter(found[0] for line in lines if (found := _MARK.search(line, 1)))
        for mark, count in marks.most_common(1):
            words = {word for line in lines for word in line.split(mark)[:-1]}
            if count >= len(lines) / 2 and all(word.lstrip("-").isalnum() for word in words):
                yield _could_separate(mark, "pass unit='character', or 'line' for a token a line")
        return
    names = set(cells.names)
    if unit == "auto" and sum(bool(re.search(r"[^\W\d][.,;:!?]$", s)) for s in names) > 2:
        yield (
            "This looks like prose, which can be read in several ways. Pass unit='text' for one "
            "sequence of characters, or 'word' or 'character' for a sequence on each line."
        )
    for name in cells.names:
        pieces = re.split(r"[\s,;|]+" if unit == "auto" else r"\s+", name)
        is_of_tokens = all(p in names or is_number(p) or len(p) < 2 for p in pieces)
        if len(pieces) > 3 or name.count("-") > 3 or (pieces[1:] and any(pieces) and is_of_tokens):
            yield (
                f"{name[:30]!r} in {cells.place(int(cells.among([name]).argmax()))} looks like "
                "several tokens. Say what lies between tokens with separator=, or name a column "
                "under a header with column=."
            )
    for parity in (0, 1):
        between = {cell for row in rows for cell in row[parity::2]}
        if len(between) == 1 and _MARK.fullmatch(mark := between.pop()):
            yield _could_separate(mark, _OR_SYMBOLS)
    alone = [row[0] for row in rows if len(row) == 1]
    if len(alone) > len(rows) / 2 and (len(rows) >= _MIN_ROWS or len(max(alone, key=len)) > 3):
        yield (
            f"Most lines hold one token, but {cells.place(cells.starts[cells.lengths.argmax()])} "
            "seems to hold several. Pass unit='line' if each line is one token, separator= if "
            "each is a sequence, or skip_rows= to leave out a title."
        )


def _could_separate(mark: str, otherwise: str) -> str:
    return (
        f"{mark!r} could separate the tokens, or be a symbol. Pass separator={mark!r} for the "
        f"first; otherwise {otherwise}."
    )


def _strays(cells: Cells) -> Iterator[str]:
    """Doubt a measurement, a missing value or a word among whole numbers."""
    names = cells.names
    negative = [name for name in names if name.startswith("-")]
    odd = [name for name in names if not is_whole(name) or negative == [name] == ["-100"]]
    numeric = [is_number(name.replace(",", ".")) or name in FILLERS for name in names]
    if odd and occurrences(cells.codes, len(names))[numeric].sum() > len(cells.codes) / 2:
        cell = int(cells.among(odd).argmax())
        name = names[cells.codes[cell]]
        fault = "looks like a masked token" if name == "-100" else "is not a whole number"
        yield (
            f"{name[:40]!r} in {cells.place(cell)} {fault}. Correct it, or if it is a symbol, "
            f"{_OR_SYMBOLS}."
        )


def _columns_unlike_positions(cells: Cells, rows: list[list[str]]) -> Iterator[str]:
    """Positions in a sequence are alike, so doubt a column of names, trials or tags."""
    lengths = cells.lengths[cells.lengths > 0]
    if lengths.max() == 1:
        return
    firsts = [row[0] for row in rows]
    later = {cell for row in rows for cell in row[1:]}
    are_names = len(set(firsts)) == len(rows) and len(set(firsts) - later) > len(later)
    counts_up = _rises(firsts) >= max(3, 0.75 * len(rows))
    is_grid = later.issuperset(firsts) and (lengths == lengths[0]).all()  # as a table of sums is
    if (are_names and len(rows) >= 5) or (counts_up and not is_grid):
        yield (
            f"The first column ({firsts[0][:20]!r}, {firsts[1][:20]!r}, ...) looks like labels or "
            "row numbers. Head it 'id' or remove it. For one token a row, pass column= and group= "
            f"under a header, or format='conllu' for a treebank. If it is data, {_OR_SYMBOLS}."
        )
    if len(rows) >= 4 and (lengths == 2).all() and later.isdisjoint(firsts):
        yield (
            "The two columns share no symbol, as if this table had one token a row. Pass "
            "format='conll' for words and their tags, or column= and group= under a header. If "
            f"each row is a sequence, {_OR_SYMBOLS}."
        )
    if len(rows) < _MIN_ROWS:
        return
    if all(_rises(row) == len(row) - 1 and row[0] == "1" for row in rows):
        yield f"Every sequence counts up from 1. Name the words with column=, or {_OR_SYMBOLS}."
    if (lengths != lengths[0]).any():
        return
    if set(cells.names) == {"0", "1"} and (cells.count(cells.among("1")) <= 1).all():
        yield (
            "Every row holds a single 1, as if it were one token, one-hot. Save the tokens' "
            f"numbers (argmax); if each row is a sequence, {_OR_SYMBOLS}."
        )
    if lengths[0] > 30:
        return
    # All rows count here: the first rows of a sorted list of words show few first symbols.
    table = cells.codes.reshape(len(lengths), -1)
    values = [set(np.flatnonzero(occurrences(c, len(cells.names))).tolist()) for c in table.T]
    fewest = min((len(own) for own in values if len(own) > 1), default=len(rows))
    for index, own in enumerate(values):
        column = [row[index] for row in rows]
        unshared = own.difference(*values[:index], *values[index + 1 :])
        is_apart = 1 < len(own) <= len(rows) / 4 and len(unshared) > len(own) / 2
        is_varied = len(own) > 2 * fewest and len(rows) >= 4 * fewest
        is_ordered = comes_in_runs(table[:, index]) or _rises(column) > 0.65 * len(column)
        if (is_ordered and (is_varied or len(unshared) > 1)) or (is_apart and len(values) <= 4):
            yield (
                f"Column {index + 1} ({', '.join(column[:4])[:60]}, ...) is unlike a position in "
                "a sequence, as if this table had one token a row. Pass column= and group= under "
                "a header, or format='conll' for words and their tags. If each row is a sequence, "
                f"{_OR_SYMBOLS}."
            )


def _rises(column: Sequence[str]) -> int:
    """Count the cells that are one more than the cell before, as the numbers of trials are."""
    return sum(is_whole(a) and b == str(int(a) + 1) for a, b in pairwise(column))


def comes_in_runs(codes: np.ndarray) -> bool:
    """Return whether several values each come in one run of rows, as the names of subjects do."""
    runs = codes[np.append(True, codes[1:] != codes[:-1])]
    return 1 < len(runs) <= len(codes) / 2 and len(runs) == len(np.unique(runs))


def _notify_of_oddities(cells: Cells, options: Options) -> None:
    """Give notice of what may be a slip, but cannot be told from true data."""
    if options.alphabet is None and not cells.are_characters:
        notify_of_lookalikes(sorted(cells.names), "symbols")
        counts = occurrences(cells.codes, len(cells.names))
        once = [cells.names[code] for code in np.flatnonzero(counts == 1)]
        is_rare = (counts[counts > 1] >= 10).all() and counts.sum() > 10 * len(counts)
        if 0 < len(once) <= 4 and is_rare and not is_whole(once[0]):
            notify(f"{once[0][:40]!r} occurs only once, and is read as a symbol. Is it a slip?")
    lengths = cells.lengths[cells.lengths > 0]
    if len(lengths) < _MIN_ROWS or lengths[0] == 1 or (lengths != lengths[0]).any():
        return
    table = cells.codes.reshape(len(lengths), -1)
    if lengths[0] <= 4 and 2 * len(np.unique(table[:5000], axis=0)) <= len(table[:5000]):
        for index in (k for k, column in enumerate(table.T, 1) if comes_in_runs(column)):
            notify(
                f"Each row was read as a sequence, but column {index} comes in runs, as ids do. "
                "For one token a row, add a header, and pass column= and group=."
            )
    top = Cells(table[:200].ravel(), lengths[:200], cells.names)
    for code in {np.bincount(table[:200, edge]).argmax() for edge in (0, -1)}:
        padded = top.codes == code
        if (side := padded_side(top, padded)) and len(np.unique(top.count(padded))) > 2:
            notify(
                f"{cells.names[code]!r} occurs only at the {side}s of sequences, and is read as a "
                "symbol. If it is padding, write -1 in its place."
            )


def notify_of_lookalikes(names: Sequence[str], kind: str) -> None:
    """Give notice of two names that differ only in letter case, a space or a full stop."""
    seen: dict[str, str] = {}
    for name in names[:10_000]:
        bare = unicodedata.normalize("NFKC", name).casefold().strip(" .")
        if len(name) > 1 and bare and (other := seen.setdefault(bare, name)) != name:
            return notify(f"{other!r} and {name!r} are read as different {kind}.")
