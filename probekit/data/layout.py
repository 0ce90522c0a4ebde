"""Where the real tokens stand in a user's padded arrays, so that labels and activations line up."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from probekit.arrays import Ints, to_numpy
from probekit.data.tokens import Sequences, as_sequences, as_tokens, is_token_number
from probekit.errors import ProbekitError


@dataclass(frozen=True, eq=False)
class Layout:
    """Where the real tokens stand among the padding.

    Attributes:
        padded: Each sequence's length as the user gave it.
        starts: The position of each sequence's first real token.
        lengths: How many real tokens each sequence has.
    """

    padded: Ints
    starts: Ints
    lengths: Ints

    @classmethod
    def unpadded(cls, lengths: Ints) -> Layout:
        return cls(lengths, np.zeros_like(lengths), lengths)

    @cached_property
    def used(self) -> Ints:
        """The indices of the sequences that are not empty."""
        return np.flatnonzero(self.lengths)

    def locate(self, sequence: Ints, position: Ints) -> tuple[Ints, Ints]:
        """Turn indices that skip padding and empty sequences into indices of the user's array."""
        sequence = self.used[sequence]
        return sequence, position + self.starts[sequence]

    def flat(self, sequence: Ints, position: Ints) -> Ints:
        """Turn indices that skip padding into indices of the user's sequences laid end to end."""
        sequence, position = self.locate(sequence, position)
        return (np.cumsum(self.padded) - self.padded)[sequence] + position


def strip_padding(
    tokens: Any, symbols: Sequence[str] | None, lengths: Any = None, mask: Any = None
) -> tuple[list[Ints], Layout]:
    """Return each sequence's real tokens, and where they stood.

    Without `symbols`, the tokens are a model's own ids, of any size.
    """
    if isinstance(tokens, Mapping) and "input_ids" in tokens:  # what a tokenizer returns
        is_marked = lengths is not None or mask is not None
        tokens, mask = tokens["input_ids"], mask if is_marked else tokens.get("attention_mask")
    if hasattr(tokens, "columns"):  # pandas would iterate over their names
        tokens = to_numpy(tokens)
    is_iterable = isinstance(getattr(tokens, "tokens", tokens), Iterable)
    if isinstance(tokens, Sequences) and symbols is None:
        tokens = _as_ids(tokens)
    elif isinstance(tokens, Sequences | os.PathLike | str) or not is_iterable:
        tokens = as_sequences(tokens, symbols or ())  # matches symbols by name, or says why not
    tokens = getattr(tokens, "tokens", tokens)
    given = [np.array(list(row)) if isinstance(row, str) else to_numpy(row) for row in tokens]
    if not given or any(row.ndim != 1 for row in given):
        raise ProbekitError("The tokens must be [sequences, length], or a list of sequences.")
    padded = np.array([len(row) for row in given])
    if lengths is not None:
        if mask is not None:
            raise ProbekitError("Mark the padding with lengths or with mask, not with both.")
        ends = checked_lengths(lengths, padded)
        real = [np.arange(size) < end for size, end in zip(padded, ends, strict=True)]
    elif mask is not None:
        real = [to_numpy(row).astype(bool) for row in mask]
        if [row.shape for row in real] != [row.shape for row in given]:
            raise ProbekitError("mask must have the shape of tokens.")
    else:
        real = [row >= 0 if row.dtype.kind in "if" else np.ones(len(row), bool) for row in given]
    starts = np.array([row.argmax() if len(row) else 0 for row in real])
    sizes = np.array([row.sum() for row in real])
    for number, (row, start, size) in enumerate(zip(real, starts, sizes, strict=True)):
        if not row[start : start + size].all():
            raise ProbekitError(
                f"Sequence {number} has padding between its tokens. It may only be at the ends."
            )
    stripped = [row[kept] for row, kept in zip(given, real, strict=True)]
    if symbols is not None:
        return as_sequences(stripped, symbols), Layout(padded, starts, sizes)
    if not sizes.any() or any(row.dtype.kind in "USO" for row in stripped):
        raise ProbekitError(
            "Without a process, the tokens must be the model's own ids: whole numbers, in "
            "sequences that are not all empty. Run your tokenizer on the text first."
        )
    return [as_tokens(row, None) for row in stripped if len(row)], Layout(padded, starts, sizes)


def checked_lengths(lengths: Any, padded: Ints) -> Ints:
    ends = to_numpy(lengths)
    is_whole = ends.shape == padded.shape and ends.dtype.kind in "iu"
    if not is_whole or ((ends < 0) | (ends > padded)).any():
        raise ProbekitError(
            f"lengths must be {len(padded)} whole numbers, none past its sequence's end."
        )
    return ends.astype(np.int64)


def _as_ids(sequences: Sequences) -> list[Ints]:
    """Read a file's numbers as a model's ids. Other symbols have no known id, so are refused."""
    if words := [name for name in sequences.symbols if not is_token_number(name, 2**31)]:
        raise ProbekitError(
            f"These sequences hold symbols such as {words[0][:40]!r}, and without a process they "
            "must be the model's own ids. Store the ids; or list the symbols in the model's order "
            "with symbols=, and in Python pass the .tokens of what was read."
        )
    ids = np.array(list(map(int, sequences.symbols)))
    return [ids[tokens] for tokens in sequences.tokens]
