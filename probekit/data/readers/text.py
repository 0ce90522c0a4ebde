"""Finds the sequences in a text file or a spreadsheet's export, or says why it cannot tell."""

import csv
import re
from collections.abc import Sequence

from probekit.data.readers.cells import Cells, split
from probekit.data.readers.headings import (
    Line,
    find_header,
    has_separator,
    sequence_column,
    without_labels,
)
from probekit.data.readers.lines import (
    SEPARATORS,
    first_lines,
    split_lines,
    unbracketed,
    usual_separator,
)
from probekit.data.readers.long_tables import by_group, named_column
from probekit.data.readers.options import Options
from probekit.data.readers.plausibility import refuse_odd_cells
from probekit.errors import ProbekitError

_PUNCTUATED_WORD = re.compile(r"[^\W\d]{2}[.,;:!?]\s+[^\W\d]+ [^\W\d]")
_HAS_COLUMNS = re.compile("[^,],|,[^,]")
_COMMENTS = re.compile(r"(?:[\s,;]*+(?<![^\n])(?:# |sep=).*\n?)*+")


def text_cells(text: str, is_table: bool, options: Options) -> Cells:
    """A row for each sequence."""
    first_line, text = 1 + (options.skip_rows or 0), text.replace("\x1a", "")
    by_name = options.column is not None
    if not (is_table or by_name) and options.unit in ("character", "line"):
        return _whole_lines(text, first_line, options)
    if "```" in text:
        text = re.sub("(?m)^```.*", "", text)
    if options.skip_rows is None and "#" not in (options.alphabet or ()):
        comments = _COMMENTS.match(text)
        n_lines = comments[0].count("\n") if comments else 0
        text, first_line = after_lines(text, n_lines), first_line + n_lines
    if (lists := unbracketed(text, first_line)) is not None:
        return lists
    is_prose = not (is_table or by_name) and len(_PUNCTUATED_WORD.findall(text, 0, 100_000)) > 2
    if is_prose and options.separator is None:
        if options.unit == "auto" and options.alphabet is None:
            raise ProbekitError(
                "This looks like prose, which can be read in several ways. Pass unit='text' for "
                "one sequence of characters, or 'word' or 'character' for a sequence on each line."
            )
        return split(text, None, first_line)

    top = first_lines(text)
    separator = usual_separator(list(top.values()), is_table)
    if options.separator is not None and not (separator and (is_table or by_name)):
        separator = options.separator.strip(" ") or None
    elif separator is None and is_table:
        separator = ";" if ";" in text else "\t" if "\t" in text else ","
    if separator is None and options.separator is None:
        text = _without_trailing_separators(text, list(top.values()))
        top = first_lines(text)
    lines = [Line(first_line + k, _first_cells(line, separator)) for k, line in top.items()]
    header: Sequence[str] = ()
    if found := find_header([line for line in lines if line.cells], options, is_table):
        line, _, text = after_lines(text, found.number - first_line).partition("\n")
        header = _unquoted(split(line, separator, found.number)).head(1, len(line))[0]
        first_line = found.number + 1
    if not by_name and not any(mark in text for mark in (separator or " ", '"', "\t", " ", "\xa0")):
        return split_lines(text, first_line, options)
    if separator == "," and "\n,\n" in text and not any(map(_HAS_COLUMNS.search, top.values())):
        raise ProbekitError(
            'A line holds only a comma, which could be a token or an empty row. Write it as "," or '
            "remove it, or save the file as .txt."
        )
    return _of_table(_unquoted(split(text, separator, first_line)), header, options)


def after_lines(text: str, count: int) -> str:
    parts = text.split("\n", count)
    return parts[-1] if len(parts) > count else ""


def _of_table(table: Cells, header: Sequence[str], options: Options) -> Cells:
    width = int(table.lengths.max())
    column = sequence_column(header, width) if options.column is None else options.column
    if column is not None and options.group is not None:
        return by_group(table, header, column, options.group)
    if column is not None:
        cells = named_column(table, header, column)
    else:
        cells = without_labels(table, header) if options.skip_rows is None else table
    if cells.lengths.max() > 1:
        if options.unit in ("character", "line"):
            raise ProbekitError("This table has several columns. Name one with column=.")
        refuse_odd_cells(cells, options)
        return cells
    sequences = split_lines(cells.as_lines(), cells.first_line, options)
    if width > 1 and sequences.first_line is None and len(header) > 1:  # each row was one token
        return by_group(table, header, header[1] if column is None else column, None)
    return sequences


def _whole_lines(text: str, first_line: int, options: Options) -> Cells:
    """Lines in which commas and quotes are symbols like any other."""
    lines = [Line(first_line + k, [line]) for k, line in first_lines(text).items()]
    is_plain = not any(has_separator(line.cells[0]) for line in lines[-3:])
    if options.unit == "character" and is_plain and (found := find_header(lines, options, False)):
        text, first_line = after_lines(text, found.number + 1 - first_line), found.number + 1
    return split_lines(text, first_line, options)


def _without_trailing_separators(text: str, top: list[str]) -> str:
    """A comma at the end of most lines is punctuation. On a few, it is part of the data."""
    if "," not in text and ";" not in text:
        return text
    if sum(line.rstrip().endswith((",", ";")) for line in top) > len(top) / 2:
        return "\n".join(line.rstrip(SEPARATORS + " ") for line in text.split("\n"))
    return re.sub(r"(?m)^[,;]{2,}$", "", text)


def _first_cells(line: str, separator: str | None) -> list[str]:
    """Enough of a line to tell a header by. The line may have been cut short."""
    if separator is None or len(separator) > 1 or '"' not in line:
        cells = [cell.strip().strip('"') or cell.strip() for cell in line.split(separator, 1000)]
    else:
        [row] = csv.reader([line], delimiter=separator, skipinitialspace=True)
        cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells[:1000]


def _unquoted(cells: Cells) -> Cells:
    """R puts quotes round words even between spaces, where `split` leaves them."""
    if all(re.fullmatch(r'"[^"]+"|[-\d.]*|NA', name) for name in cells.names):
        return cells.renamed(lambda name: name.strip('"')) if '"' in "".join(cells.names) else cells
    return cells
