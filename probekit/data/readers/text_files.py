"""Reads texts or tagged sentences together with their labels, for a model's own tokenizer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from probekit.data.readers.label_files import typed_labels
from probekit.data.readers.long_tables import has_sentences, rows_by_sequence
from probekit.data.readers.tables import Table, as_names, format_of, read_table
from probekit.data.tokens import cut
from probekit.errors import ProbekitError
from probekit.files import PathLike, as_path
from probekit.formats import about_file

_WORD_COLUMNS = {"conllu": "form", "conll": "word"}


class Texts(NamedTuple):
    """Texts and their labels, in the file's order.

    Attributes:
        texts: Each text, as a string or as a list of words.
        labels: A label for each string, or a list for each list of words. None is a gap. Where
            several columns were named, a dict has those of each. None if no column was named.
    """

    texts: list[Any]
    labels: Any


def read_texts(
    path: PathLike,
    labels: str | Sequence[str] | None = None,
    *,
    column: str | None = None,
    group: str | Sequence[str] | None = None,
    format: str | None = None,
) -> Texts:
    """Read a tagged corpus, or a table of texts, with its labels.

    `words, tags = pk.read_texts("dev.conllu", "upos")` gives each sentence's words and their tags.

    Args:
        path: CoNLL-U, CoNLL columns, CSV, TSV, JSON or JSON Lines, perhaps ending in `.gz`.
        labels: The column of labels, or a list of columns. CoNLL-U has `lemma`, `upos`, `xpos`,
            `feats`, `head` and `deprel`. CoNLL columns are `"1"`, `"2"` and so on, and the last
            is also `"tag"`.
        column: The column of texts. By default a corpus's words, or the column called `text`.
        group: In a table of one word a row, the column or columns that say which sentence a row
            is in. Without it, blank lines between single words end the sentences.
        format: As for `read_sequences`. By default the file's ending says which.
    """
    path, names, by, is_named = as_path(path), as_names(labels), as_names(group), bool(column)
    try:
        format = format_of(path, format)
        [column] = as_names(column or _WORD_COLUMNS.get(format, "text"))[:1]
        table = read_table(path, format, named=[column, *names, *by], composes=False)
        texts = _texts(table, column)
        found = {name: _labels(table, name, texts) for name in names}
        if group is not None or _is_word_a_row(table, texts):
            order, lengths = rows_by_sequence(table, column, None if group is None else by)
            sentences = [rows.tolist() for rows in cut(order, lengths)]
            texts = [[texts[row] for row in rows] for rows in sentences]
            found = {k: [[v[row] for row in rows] for rows in sentences] for k, v in found.items()}
    except ProbekitError as error:
        lacks_texts = not is_named and str(error).startswith("Unknown column 'text'")
        advice = ProbekitError(f"{error} Name the column of texts with column= (--column).")
        raise about_file(path, advice if lacks_texts else error) from error
    return Texts(texts, found[labels] if isinstance(labels, str) else found or None)


def _texts(table: Table, column: str) -> list[Any]:
    texts = _as_list(table.column(column))
    if not texts:
        raise ProbekitError("It holds no texts.")
    for row, text in enumerate(texts):
        if not (text and isinstance(text, str | list)):
            raise ProbekitError(
                f"{column!r} in {table.place(row)} must be a text or a list of words, got "
                f"{text!r:.60}. Fill it, or remove it."
            )
    return texts


def _labels(table: Table, name: str, texts: list[Any]) -> list[Any]:
    labels = _as_list(table.column(name))
    if len(labels) != len(texts):
        raise ProbekitError(
            f"It has {len(texts):,} texts, and {len(labels):,} entries of {name!r}."
        )
    return typed_labels(labels) if table.is_text else labels


def _as_list(entries: Any) -> list[Any]:
    return entries if isinstance(entries, list) else entries.tolist()


def _is_word_a_row(table: Table, texts: list[Any]) -> bool:
    """Return whether the rows are single words, with blank lines between their sentences."""
    if table.lines is None or not has_sentences(table.lines):
        return False
    return sum(" " in text.strip() for text in texts) <= len(texts) / 100
