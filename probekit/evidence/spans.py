"""Rows for labels on spans of tokens: a whole text or sequence, a word, or one token of a text.

A row stands at the last token of its span. Its activation is pooled over the span.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from probekit.arrays import Ints
from probekit.data.labels import named_labels
from probekit.data.layout import Layout
from probekit.data.prefixes import prefix_ids
from probekit.data.rows import POOLS, Rows
from probekit.data.texts import Tokenised
from probekit.errors import ProbekitError, require_choice
from probekit.evidence.dataset import Dataset, Request, dataset_of_positions


def labels_whole_sequences(labels: Any, lengths: Ints | None = None) -> bool:
    """Return whether there is one label for each sequence, and not one for each of its parts.

    Strings as long as the sequences, whose `lengths` are given, are a label for each character.
    """

    def are_single(given: Any) -> bool:
        if getattr(given, "ndim", 1) != 1 or not isinstance(given, Collection):
            return False
        entries = list(given)
        if lengths is not None and all(isinstance(entry, str) for entry in entries):
            return list(map(len, entries)) != lengths.tolist()
        return bool(entries) and all(np.ndim(entry) == 0 for entry in entries[:100])

    return labels is not None and all(map(are_single, named_labels(labels).values()))


def unit_of_texts(labels: Any, texts: Tokenised) -> str:
    """Return what the labels of some texts are on: each "text", "word" or "token"."""
    if labels_whole_sequences(labels):
        return "text"
    return "token" if texts.word_spans is None else "word"


def checked_pools(pool: str | Sequence[str] | None, unit: str, is_causal: bool) -> tuple[str, ...]:
    """Return the ways to pool.

    The default is the last token, which has seen the whole span. For an encoder's text it is the
    mean.
    """
    if pool is None:
        return ("mean",) if unit == "text" and not is_causal else ("last",)
    pools = tuple(dict.fromkeys([pool] if isinstance(pool, str) else pool))
    for name in pools or [None]:
        require_choice("pool", name, POOLS)
    if unit == "token" and pools != ("last",):
        raise ProbekitError(
            "pool is for a label on each text, sequence or word, and these are on single tokens."
        )
    return pools


def dataset_of_spans(
    request: Request, rows: Rows, layout: Layout, unit: str, texts: Tokenised | None = None
) -> Dataset:
    """Make a row of each span.

    Args:
        request: Its labels, groups and mask have an entry for each span of each sequence.
        rows: One for every token of some whole sequences. `origin` numbers those in `layout`.
        layout: Of the user's sequences.
        unit: What a span is: a "text", "word" or "token".
        texts: What the sequences came from, if anything.
    """
    lengths, starts = np.diff(rows.offsets), rows.position.copy()
    if unit == "word":
        assert texts is not None and texts.word_spans is not None
        spans = np.vstack([texts.word_spans[number] for number in rows.origin])
        counts = np.array([len(words) for words in texts.word_spans])
        is_end = np.full(len(rows), False)
        for (first, last), offset in zip(
            spans.tolist(), np.repeat(rows.offsets[:-1], counts[rows.origin]), strict=True
        ):
            starts[offset + first : offset + last + 1], is_end[offset + last] = first, True
    elif unit == "text":
        is_end = rows.position == lengths[rows.sequence] - 1
        counts, starts = np.minimum(layout.lengths, 1), np.zeros_like(starts)
    else:
        counts, is_end = layout.lengths, np.full(len(rows), True)

    pools = checked_pools(request.pool, unit, rows.is_causal)
    rows = replace(rows, unit=unit, span_starts=starts, pools=pools).where(is_end)
    if request.process is None and rows.n_symbols:
        rows = rows.with_own_vocabulary()
    rank = np.arange(len(rows)) - np.searchsorted(rows.sequence, rows.sequence)
    own = Layout(np.maximum(counts, 1), np.zeros_like(counts), counts)
    copies = prefix_ids(rows.tokens, rows.offsets)[rows.offsets[rows.sequence + 1] - 1]
    cells = rows.origin[rows.sequence], rank
    dataset = dataset_of_positions(
        request, rows, own, cells, per_row=unit == "text", default_groups=copies
    )
    dataset.texts = texts
    return dataset
