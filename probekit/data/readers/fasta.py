"""FASTA and FASTQ: one sequence a record, one token a letter."""

import re

from probekit.data.readers.cells import Cells
from probekit.errors import ProbekitError, notify

_SUFFIXES = (".fasta", ".fa", ".fna", ".faa", ".ffn", ".fas", ".fastq", ".fq")
_FASTA = re.compile(r"\s*+(?:;.*+\s*+)*+>(?=.*\w).*+\s++[A-Za-z*-]++ *+(?:\n|$)")
_FASTQ = re.compile(r"\s*+@.*+\n[A-Za-z.]++\n\+")


def is_fasta(text: str, suffix: str) -> bool:
    return suffix in _SUFFIXES or bool(_FASTA.match(text) or _FASTQ.match(text))


def fasta_cells(text: str, alphabet: tuple[str, ...] | None) -> Cells:
    text = text.strip()
    cells = Cells.of_characters(_fastq(text) if text.startswith("@") else _fasta(text))
    if odd := [name for name in cells.names if name in '>@,;"' and name not in (alphabet or ())]:
        record = cells.row_of(int(cells.among(odd[:1]).argmax())) + 1
        raise ProbekitError(f"Record {record} has {odd[0]!r} among its letters. Remove it.")
    has_both = any(map(str.islower, cells.names)) and any(map(str.isupper, alphabet or cells.names))
    if has_both and not any(map(str.islower, alphabet or ())):
        notify("Read small letters as capitals. To keep them apart, list both in symbols=.")
        return cells.renamed(str.upper)
    return cells


def _fasta(text: str) -> list[str]:
    before, *records = re.sub(r"\n;.*", "", "\n" + text).split("\n>")
    if before.strip():
        raise ProbekitError(
            "A FASTA record starts with a line such as >name, and a FASTQ record with @name. Add "
            "it, pass skip_rows= to reach it, or give the file another ending."
        )
    return ["".join(record.partition("\n")[2].split()) for record in records]


def _fastq(text: str) -> list[str]:
    lines = [*map(str.strip, text.split("\n")), "", "", ""]
    for at in range(0, len(lines) - 3, 4):
        name, letters, plus, qualities = lines[at : at + 4]
        if name[:1] != "@" or plus[:1] != "+" or len(letters) != len(qualities):
            raise ProbekitError(
                f"Record {at // 4 + 1} is not four lines: @name, the letters, +, and as many "
                "qualities. Check that the file is whole, or convert it to FASTA."
            )
    return lines[1:-3:4]
