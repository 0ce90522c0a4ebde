"""Turns what users pass as tokens into integer arrays, or says why it cannot."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from probekit.errors import ProbekitError
from probekit.linear.arrays import Ints, to_numpy


def as_tokens(tokens: Any, n_symbols: int | None) -> Ints:
    """Tokens [n, L] or [L] as int64, each inside the alphabet."""
    try:
        array = to_numpy(tokens)
    except ValueError as error:
        raise ProbekitError(
            "These sequences differ in length. Pass one at a time here, or through data=."
        ) from error
    if array.ndim not in (1, 2) or array.size == 0:
        raise ProbekitError(
            f"Tokens must be [sequences, length] and not empty, got shape {array.shape}."
        )
    if array.dtype.kind not in "iubf":
        raise ProbekitError(
            f"Tokens must be integers, got {array.dtype}. process.encode turns symbols into tokens."
        )
    outside = (array < 0) | (array >= (2**62 if n_symbols is None else n_symbols))
    if array.dtype.kind == "f":
        outside |= array != np.floor(array)
    if outside.any():
        where = tuple(np.argwhere(outside)[0])
        place = f"position {where[-1]}" + (f" of sequence {where[0]}" if array.ndim == 2 else "")
        span = "from 0" if n_symbols is None else f"from 0 to {n_symbols - 1}"
        raise ProbekitError(
            f"Token {array[where]} at {place} is outside the alphabet. Tokens are whole numbers "
            f"{span}; remove any BOS or padding, and pass bos= to the model instead."
        )
    return np.ascontiguousarray(array, dtype=np.int64)


def encode(sequence: Any, symbols: Sequence[str]) -> Ints:
    """One sequence of tokens or of symbol names, as tokens. A string is split into characters."""
    items = list(sequence) if isinstance(sequence, str) else sequence
    if not (len(items) and isinstance(items[0], str)):
        return as_tokens(items, len(symbols))
    index = {symbol: token for token, symbol in enumerate(symbols)}
    tokens = np.array([index.get(str(item), -1) for item in items], dtype=np.int64)
    if (tokens < 0).any():
        position = int(tokens.argmin())
        listed = ", ".join(map(repr, symbols[:12])) + (", ..." if len(symbols) > 12 else "")
        raise ProbekitError(
            f"Symbol {str(items[position])[:40]!r} at position {position} is outside the alphabet "
            f"({listed}). Correct the data, or use a process that has this symbol."
        )
    return tokens


def as_sequences(data: Any, symbols: Sequence[str]) -> list[Ints]:
    """Sequences of any lengths: a Batch, an array, a list of sequences, or one sequence alone."""
    data = getattr(data, "tokens", data)
    data = to_numpy(data) if hasattr(data, "shape") else data
    if not hasattr(data, "__len__") or len(data) == 0:
        raise ProbekitError("data holds no sequences. Pass an array or a list of sequences.")
    if isinstance(data, np.ndarray) and data.ndim == 2 and data.dtype.kind in "iubf":
        return list(as_tokens(data, len(symbols)))
    alphabet = set(symbols)
    is_one = isinstance(data, str) or all(
        item in alphabet if isinstance(item, str) else np.isscalar(item) for item in data
    )
    sequences = []
    for number, sequence in enumerate([data] if is_one else data):
        if not hasattr(sequence, "__len__"):
            raise ProbekitError(f"Item {number} of data is not a sequence: {sequence!r}.")
        if len(sequence) == 0:
            continue
        try:
            sequences.append(encode(sequence, symbols))
        except ProbekitError as error:
            raise ProbekitError(f"Sequence {number}: {error}") from None
        if sequences[-1].ndim != 1:
            raise ProbekitError("data must be [sequences, length], with no third dimension.")
    if not sequences:
        raise ProbekitError("Every sequence in data is empty.")
    return sequences
