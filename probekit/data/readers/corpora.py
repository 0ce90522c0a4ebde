"""The formats of linguistics, biology and automata learning, each as columns of sequences."""

import io
import re
from typing import Any

from probekit.errors import ProbekitError

_CONLLU_COLUMNS = ("form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_CONLL_COMMENT = re.compile(r"-DOCSTART-|# [\w. ]+ = ")  # a bare # may be a word


def conllu_columns(text: str) -> dict[str, Any]:
    """Read a treebank's words. Spans such as 3-4 and empty nodes such as 8.1 are not words."""
    import conllu

    as_written = dict.fromkeys(_CONLLU_COLUMNS, lambda cells, index: cells[index])
    columns: dict[str, list[list[str]]] = {name: [] for name in _CONLLU_COLUMNS}
    try:
        for sentence in conllu.parse_incr(io.StringIO(text), field_parsers=as_written):
            words = [word for word in sentence if isinstance(word["id"], int)]
            if [word["id"] for word in words] != list(range(1, len(words) + 1)):
                raise conllu.exceptions.ParseException("its words are not numbered from 1")
            if any(len(word) <= len(_CONLLU_COLUMNS) for word in words):
                raise conllu.exceptions.ParseException("a word has under ten columns")
            for name, sentences in columns.items() if words else ():
                cells = [word[name] for word in words]
                # An underscore marks a missing value, but a word may be one.
                sentences.append(cells if name == "form" else [c * (c != "_") for c in cells])
    except conllu.exceptions.ParseException as error:
        raise ProbekitError(
            f"Sentence {len(columns['form']) + 1} is not CoNLL-U ({error}). Correct it, or pass "
            "format='conll' for other columns."
        ) from error
    return columns


def conll_columns(text: str) -> dict[str, Any]:
    """Read a word and its tags from each line, with a blank line after each sentence.

    The columns are called "1", "2" and so on. The first is also "word", and the last "tag".
    """
    separator = "\t" if "\t" in text else None
    sentences: list[list[list[str]]] = [[]]
    width = 0
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            sentences.append([])
        elif not _CONLL_COMMENT.match(line):
            cells = [cell.strip() for cell in line.strip().split(separator)]
            if len(cells) != (width := width or len(cells)):
                raise ProbekitError(
                    f"Line {number} has {len(cells)} columns, and those above it have {width}. "
                    "Correct it, or pass skip_rows= to leave out a title."
                )
            sentences[-1].append(cells)
    columns = {
        str(k + 1): [[cells[k] for cells in sentence] for sentence in sentences if sentence]
        for k in range(max(width, 1))
    }
    return {"word": columns["1"], "tag": columns[str(len(columns))], **columns}


def counted_columns(text: str, has_labels: bool) -> dict[str, Any]:
    """Read PAutomaC's lines, or with `has_labels` Abbadingo's.

    The first line counts the sequences and the symbols. Each later one has its label, if there are
    labels, then its length, then its tokens.
    """
    lines = [(number, line.split()) for number, line in enumerate(text.split("\n"), 1)]
    (_, counts), *rows = [(number, cells) for number, cells in lines if cells] or [(1, [])]
    if len(counts) != 2 or counts[0] != str(len(rows)):
        raise ProbekitError(
            f"The first line must count the sequences and the symbols, and {len(rows):,} sequences "
            "follow it. Check that the file is whole, and that format= is right."
        )
    start = 2 if has_labels else 1
    for number, cells in rows:
        if cells[start - 1 : start] != [str(len(cells) - start)]:
            raise ProbekitError(
                f"Line {number} does not give its own length. With format='pautomac' the length "
                "comes first, and with format='abbadingo' it follows a label."
            )
    columns: dict[str, Any] = {"tokens": [cells[start:] for _, cells in rows]}
    if has_labels:  # -1 marks a string whose label is withheld
        columns["labels"] = ["" if cells[0] == "-1" else cells[0] for _, cells in rows]
    return columns


def fasta_columns(text: str, is_fastq: bool) -> dict[str, Any]:
    """Read each record's name and its letters."""
    from Bio.SeqIO.FastaIO import SimpleFastaParser
    from Bio.SeqIO.QualityIO import FastqGeneralIterator

    text = (text if is_fastq else re.sub(r"(?m)^;.*", "", text)).strip()
    try:
        if not text.startswith("@" if is_fastq else ">"):
            raise ValueError("it does not start with a name")
        parser = FastqGeneralIterator if is_fastq else SimpleFastaParser
        records = [(name, "".join(s.split())) for name, s, *_ in parser(io.StringIO(text))]
        if odd := next((name for name, s in records if re.search('[>@,;"]', s)), None):
            raise ValueError(f"the record {odd[:40]!r} holds more than letters")
    except ValueError as error:
        raise ProbekitError(
            f"This is not whole {'FASTQ' if is_fastq else 'FASTA'} ({error}). A record starts "
            "with a line such as >name in FASTA, and @name in FASTQ. Correct it, or pass "
            "skip_rows= or format=."
        ) from error
    return {"name": [name for name, _ in records], "sequence": [s for _, s in records]}
