"""Tables with a sequence in each row, under a header that numbers the positions."""

import re

import numpy as np

from probekit.data.readers.cells import Cells, is_number, plain_number
from probekit.data.readers.tables import HEADER_LINES
from probekit.errors import ProbekitError, notify

_ID_COLUMN = re.compile(r"|#|index|idx|name|row|Unnamed: 0|(.*[_ ])?id", re.I)
_POSITION_COLUMN = re.compile(r"([^0-9]{0,30})([0-9]{1,9})")
_SEQUENCE_STEM = re.compile(r"(seq(uence)?|subj(ect)?|participant|chain|run|walk)[_ .]?", re.I)


def below_positions(cells: Cells) -> tuple[Cells, bool]:
    """Leave out a header that numbers the positions, as t0, t1, ..., and any column of ids.

    Also returns whether there was such a header.
    """
    head = cells.head(2000, 200)
    for count, (at, header) in enumerate(list(head.items())[:HEADER_LINES]):
        has_ids = _ID_COLUMN.fullmatch(header[0]) is not None
        if not _number_positions(header[has_ids:]) or cells.lengths[at:].max() > cells.lengths[at]:
            continue
        below = [plain_number(cell) for k, row in head.items() if k > at for cell in row[has_ids:]]
        unused = set(header[has_ids:]) - set(below)
        # The row could be a sequence that counts up, unless the rows below have other symbols.
        is_named = not is_number(header[-1]) and len(unused) == len(header) - has_ids
        is_plain = len(unused) > 1 and len(below) >= 10 * len(set(below))
        if not (has_ids or is_named or (is_plain and (count == 0 or cells.lengths[at] > 3))):
            continue
        ids = cells.column(0)[at + 1 :][cells.lengths[at + 1 :] > 0]
        if has_ids and len(set(ids)) < len(ids):
            raise ProbekitError(
                f"The column {header[0]!r} repeats, as if a sequence took several rows. Name the "
                f"column of tokens with column=, and pass group={header[0]!r}."
            )
        is_token = np.arange(len(cells.codes)) >= cells.starts[at] + cells.lengths[at]
        is_token[cells.starts[cells.lengths > 0]] &= not has_ids
        line = (cells.first_line or 1) + at
        notify(f"Skipped up to line {line} as a header. If that is data, pass skip_rows=0.")
        return cells.keep(is_token), True
    return cells, False


def _number_positions(header: list[str]) -> bool:
    """Return whether the names are one word with numbers that count up from 0 or 1."""
    found = [match for name in header if (match := _POSITION_COLUMN.fullmatch(name))]
    if len(found) < max(len(header), 2) or len({match[1] for match in found}) > 1:
        return False
    numbers = [int(match[2]) for match in found]
    counts_up = numbers[0] < 2 and numbers == list(range(numbers[0], numbers[0] + len(numbers)))
    return counts_up and not _SEQUENCE_STEM.fullmatch(found[0][1])
