"""Which rows a model is read at: a process's prefixes, or the user's tokens, words or texts."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from probekit.arrays import Ints
from probekit.data.folds import MIN_GROUPS
from probekit.data.layout import Layout, strip_padding
from probekit.data.rows import (
    MAX_ROWS,
    MIN_SEQUENCES,
    Rows,
    every_position,
    pieces_within,
)
from probekit.data.texts import Tokenised, tokenise
from probekit.data.tokens import as_sequences
from probekit.errors import ProbekitError, require_int
from probekit.evidence.dataset import Dataset, Request, dataset_of_positions, dataset_of_prefixes
from probekit.evidence.spans import (
    checked_pools,
    dataset_of_spans,
    labels_whole_sequences,
    unit_of_texts,
)
from probekit.models.model import Model
from probekit.processes.rows import in_sample_rows, make_rows, readable_pieces, sampled_tokens
from probekit.seeds import Draws, generator


def make_dataset(
    model: Model, request: Request, length: int | None, data: Any, max_rows: int | None
) -> Dataset:
    """Choose the rows and make the targets. The model says how long a sequence may be."""
    process = request.process
    if max_rows is None:
        is_drawn = data is None and request.texts is None
        max_rows = MAX_ROWS // 10 if is_drawn and model.is_large else MAX_ROWS
    if length is not None:
        model.check_length(require_int("length", length))
    if request.texts is not None:
        if data is not None:
            raise ProbekitError("Pass texts= or the token ids as data=, not both.")
        texts = _tokenised(model, request.texts)
        layout = Layout.unpadded(np.array([len(ids) for ids in texts.ids]))
        unit = request.unit or unit_of_texts(request.labels, texts)
        return _dataset_by_span(model, request, texts.ids, layout, unit, length, max_rows, texts)
    if process is None or request.is_by_position:
        return _dataset_by_position(model, request, length, data, max_rows)
    if data is not None:
        data = as_sequences(data, process.symbols)
        if length is None and not (model.training_length or model.context):
            length = _uncut(max(map(len, data)), max_rows)
    length = length or model.default_length
    if request.protocol == "in_sample" and data is None:
        return dataset_of_prefixes(request, in_sample_rows(process, length))
    rows = make_rows(process, length, data=data, max_rows=max_rows, seed=request.seed)
    return dataset_of_prefixes(request, rows)


def _dataset_by_position(
    model: Model, request: Request, length: int | None, data: Any, max_rows: int
) -> Dataset:
    process, seed, max_rows = request.process, request.seed, require_int("max_rows", max_rows)
    is_sampled = data is None
    if is_sampled:
        if process is None or any(
            x is not None for x in (request.labels, request.groups, request.mask)
        ):
            raise ProbekitError("There are no sequences to read. Pass yours as data=.")
        data = sampled_tokens(process, length or model.default_length, max_rows, seed)
    sequences, layout = strip_padding(data, None if process is None else process.symbols)
    if request.unit in ("text", "word") or (
        request.unit is None and labels_whole_sequences(request.labels, layout.padded)
    ):
        unit = request.unit or "text"
        return _dataset_by_span(model, request, sequences, layout, unit, length, max_rows)
    checked_pools(request.pool, "token", True)
    # A label may depend on any earlier token, so sequences are cut only where they must be.
    longest = int(layout.lengths.max())
    length = length or min(_uncut(longest, max_rows), model.context or longest)
    if process is None:
        pieces = pieces_within(sequences, length, max_rows, seed, merged=False)
        rows = every_position(pieces.tokens, 0).with_own_vocabulary()
    else:
        pieces = readable_pieces(process, sequences, length, max_rows, seed, merged=False)
        rows = every_position(pieces.tokens, process.n_symbols)
    rows = replace(rows, notes=pieces.notes, source="sampled" if is_sampled else "data")
    rows = replace(rows, is_causal=not model.sees_later_tokens)
    piece = rows.origin[rows.sequence]
    cells = pieces.source[piece], pieces.start[piece] + rows.position
    if process is None:
        _check_ids(model, rows, layout, cells)
    # The pieces of one sequence have much in common, so they stay together if enough are left.
    stay_together = longest > length and len(np.unique(pieces.source)) >= MIN_GROUPS
    groups = cells[0] if stay_together else None
    return dataset_of_positions(
        request.with_states_of(data), rows, layout, cells, default_groups=groups
    )


def _tokenised(model: Model, given: Any) -> Tokenised:
    if model.symbols is not None or model.bos is not None:
        raise ProbekitError(
            f"{model.name} was set to read a process's symbols, by token_ids= or bos=. For texts, "
            "load it without those: its tokenizer adds what the model was trained to have."
        )
    return tokenise(model.load_tokenizer(), given)


def _dataset_by_span(
    model: Model,
    request: Request,
    sequences: list[Ints],
    layout: Layout,
    unit: str,
    length: int | None,
    max_rows: int,
    texts: Tokenised | None = None,
) -> Dataset:
    """Nothing is cut here, since a piece of a text does not have the whole text's label."""
    if unit == "word" and (texts is None or texts.words is None):
        raise ProbekitError("This probe reads words. Pass texts=, each as a list of its words.")
    limit, longest = length or model.context, int(layout.lengths.argmax())
    if limit and layout.lengths[longest] > limit:
        raise ProbekitError(
            f"{'Text' if texts else 'Sequence'} {longest} has {layout.lengths[longest]:,} tokens, "
            f"past the {'length' if length else 'context'} of {limit:,}. Shorten or split the "
            f"{(layout.lengths > limit).sum():,} that are, with their labels."
        )
    chosen = generator(request.seed, Draws.ROW_SAMPLE).permutation(len(sequences))
    sizes = np.array([1 if unit == "text" else len(sequences[number]) for number in chosen])
    count = max(int((np.cumsum(sizes) <= require_int("max_rows", max_rows)).sum()), MIN_SEQUENCES)
    chosen = np.sort(chosen[:count])
    note = f"A random {count:,} of the {len(sequences):,} were used. Raise max_rows to use more."
    notes = (note,) if count < len(sequences) else ()
    rows = every_position([sequences[number] for number in chosen], 0)
    n_symbols = request.process.n_symbols if request.process else int(rows.tokens.max()) + 1
    rows = replace(rows, origin=chosen[rows.origin], n_symbols=n_symbols, notes=notes)
    rows = replace(rows, is_causal=not model.sees_later_tokens)
    _check_ids(model, rows, layout, (rows.origin[rows.sequence], rows.position))
    return dataset_of_spans(request, rows, layout, unit, texts)


def _check_ids(model: Model, rows: Rows, layout: Layout, cells: tuple[Ints, Ints]) -> None:
    """Refuse an id that the model does not have, at its place in the user's data."""
    row = rows.tokens.argmax()  # every token is a row
    limit = model.n_embeddings if model.symbols is None else len(model.symbols)
    if limit is not None and rows.tokens[row] >= limit:
        sequence, position = layout.locate(cells[0][row], cells[1][row])
        raise ProbekitError(
            f"Token {rows.tokens[row]} at position {position} of sequence {sequence} is outside "
            f"the model's vocabulary, whose ids are 0 to {limit - 1}."
        )


def _uncut(longest: int, max_rows: int) -> int:
    """Return the longest sequence's length, or less if that alone would pass the row budget."""
    return (
        longest
        if longest <= require_int("max_rows", max_rows)
        else max(max_rows // MIN_SEQUENCES, 1)
    )
