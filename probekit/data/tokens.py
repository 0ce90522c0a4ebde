"""Turns what users pass as tokens into integer arrays, or says why it cannot."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from probekit.arrays import Ints, to_numpy
from probekit.errors import ProbekitError


@dataclass(frozen=True, eq=False, repr=False)
class Sequences:
    """Sequences of any lengths, with the alphabet that their tokens count in.

    Pass the whole record as `data=`: its symbols are then matched to the process's by name.

    Attributes:
        tokens: One array for each sequence.
        symbols: The name of each token.
    """

    tokens: list[Ints]
    symbols: tuple[str, ...]
    _stored_as_numbers: bool = False

    def __len__(self) -> int:
        return len(self.tokens)

    def __repr__(self) -> str:
        total = sum(map(len, self.tokens))
        return f"<{len(self):,} sequences: {total:,} tokens, {len(self.symbols):,} symbols>"

    @property
    def summary(self) -> str:
        """One line: how many sequences, how long, and over which symbols."""
        lengths = set(map(len, self.tokens)) or {0}
        span = " to ".join(f"{n:,}" for n in sorted({min(lengths), max(lengths)}))
        return (
            f"{len(self):,} sequence{'s' * (len(self) != 1)} of {span} "
            f"token{'s' * (span != '1')}, over {len(self.symbols):,} "
            f"symbol{'s' * (len(self.symbols) != 1)} ({_listed(self.symbols)})"
        )

    def tokens_in(self, symbols: Sequence[str]) -> list[Ints]:
        """The same sequences, as tokens of another alphabet.

        Symbols match by name. Whole numbers are taken as tokens where the alphabet has other names.
        """
        if tuple(symbols) == self.symbols:
            return list(self.tokens)
        index = {symbol: token for token, symbol in enumerate(symbols)}
        by_name = np.array([index.get(name, -1) for name in self.symbols])
        by_number = np.array(
            [int(name) if is_token_number(name, len(symbols)) else -1 for name in self.symbols]
        )
        used = np.flatnonzero(np.bincount(np.concatenate(self.tokens)))
        # In an alphabet such as 1, 2, 3, a written 1 is a name. A stored 1 could be either.
        clashes = any(is_token_number(s, len(index)) and int(s) != k for s, k in index.items())
        names_fit = (by_name[used] >= 0).all()
        numbers_fit = (by_number[used] >= 0).all() and (self._stored_as_numbers or not clashes)
        if names_fit and numbers_fit and (by_name != by_number)[used].any():
            raise ProbekitError(
                f"These numbers could be tokens, or names in the alphabet ({_listed(symbols)}). "
                "Store names as strings, or store tokens with a list of symbols beside them."
            )
        mapping = by_number if numbers_fit and not names_fit else by_name
        if (mapping[used] < 0).any():
            foreign = (by_name < 0) & (by_number < 0)
            foreign = foreign if foreign[used].any() else by_name < 0
            number = next(k for k, tokens in enumerate(self.tokens) if foreign[tokens].any())
            position = int(foreign[self.tokens[number]].argmax())
            error = _outside(self.symbols[self.tokens[number][position]], position, symbols)
            raise ProbekitError(f"Sequence {number}: {error}")
        return [mapping[tokens] for tokens in self.tokens]


def is_token_number(name: str, n_symbols: int) -> bool:
    return re.fullmatch("0|[1-9][0-9]{0,17}", name) is not None and int(name) < n_symbols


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
    items = to_numpy(items) if hasattr(items, "shape") else items
    if not (len(items) and isinstance(items[0], str)):
        return as_tokens(items, len(symbols))
    index = {symbol: token for token, symbol in enumerate(symbols)}
    tokens = np.array([index.get(str(item), -1) for item in items], dtype=np.int64)
    if (tokens < 0).any():
        position = int(tokens.argmin())
        raise _outside(str(items[position]), position, symbols)
    return tokens


def as_sequences(data: Any, symbols: Sequence[str]) -> list[Ints]:
    """Sequences of any lengths: a file's, a Batch, an array, a list of them, or one alone."""
    if isinstance(data, Sequences):
        return data.tokens_in(symbols)
    if isinstance(data, os.PathLike) or (isinstance(data, str) and os.path.isfile(data)):  # noqa: PTH113
        raise ProbekitError(f"{data} is a path. Read it first: pk.read_sequences({str(data)!r}).")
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


def _outside(symbol: str, position: int, symbols: Sequence[str]) -> ProbekitError:
    return ProbekitError(
        f"Symbol {symbol[:40]!r} at position {position} is outside the alphabet "
        f"({_listed(symbols)}). Correct the data, or use a process that has this symbol."
    )


def _listed(symbols: Sequence[str]) -> str:
    return ", ".join(repr(s[:40]) for s in symbols[:12]) + (", ..." if len(symbols) > 12 else "")


def names(kind: str, given: Sequence[Any] | None, count: int) -> tuple[str, ...]:
    """The names of `count` symbols or states: those given, or their numbers."""
    listed = tuple(map(str, range(count) if given is None else given))
    if len(listed) != count or len(set(listed)) != count:
        raise ProbekitError(
            f"{kind} must be {count} different names, got {len(listed)} of which "
            f"{len(set(listed))} differ."
        )
    return listed
