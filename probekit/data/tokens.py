"""Turns what users pass as tokens into integer arrays, or says why it cannot."""

import itertools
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
        independent: Whether equal sequences are separate draws, which `fit_hmm` may hold out apart.
    """

    tokens: list[Ints]
    symbols: tuple[str, ...]
    _stored_as_numbers: bool = False
    independent: bool = False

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
        """Return the same sequences as tokens of another alphabet.

        Symbols match by name. Whole numbers are taken as tokens where the alphabet has other names.
        """
        own, theirs = self.symbols, tuple(symbols)
        are_numbers = own == tuple(map(str, range(min(len(own), len(theirs)))))
        if own == theirs[: len(own)] or (are_numbers and not _has_misplaced_numbers(theirs)):
            return list(self.tokens)
        lengths = np.fromiter(map(len, self.tokens), np.int64)
        codes = np.concatenate(self.tokens, dtype=np.min_scalar_type(len(own)), casting="unsafe")
        return cut(translate(codes, lengths, own, theirs, self._stored_as_numbers), lengths)


def translate(
    codes: np.ndarray,
    lengths: np.ndarray,
    found: Sequence[str],
    symbols: Sequence[str],
    stored_as_numbers: bool,
) -> Ints:
    """Turn `codes`, which index the names `found`, into tokens of the alphabet `symbols`.

    The sequences lie end to end, and their `lengths` serve to say where an unknown symbol is.
    """
    index = {symbol: token for token, symbol in enumerate(symbols)}
    by_name = np.array([index.get(name, -1) for name in found], np.int64)
    by_number = np.array([int(s) if is_token_number(s, len(symbols)) else -1 for s in found])
    used = np.flatnonzero(occurrences(codes, len(found)))
    names_fit = (by_name[used] >= 0).all()
    if names_fit and (by_name == by_number)[used].all():
        return by_name[codes]
    # In an alphabet such as 1, 2, 3, a written 1 is a name. A stored 1 could be either.
    numbers_fit = (by_number[used] >= 0).all() and (
        stored_as_numbers or not _has_misplaced_numbers(symbols)
    )
    if names_fit and numbers_fit:
        raise ProbekitError(
            f"These numbers could be tokens, or names in the alphabet ({_listed(symbols)}). "
            "Store names as strings, or store tokens with a list of symbols beside them."
        )
    if names_fit or numbers_fit:
        return (by_name if names_fit else by_number)[codes]
    foreign = (by_name < 0) & (by_number < 0)
    foreign = foreign if foreign[used].any() else by_name < 0
    cell, ends = int(foreign[codes].argmax()), np.cumsum(lengths)
    number = int(np.searchsorted(ends, cell, side="right"))
    error = _outside(found[codes[cell]], int(cell - ends[number] + lengths[number]), symbols)
    raise ProbekitError(f"Sequence {number}: {error}")


def cut(tokens: Ints, lengths: np.ndarray) -> list[Ints]:
    """Cut sequences that lie end to end into a view for each."""
    if (lengths == lengths[0]).all():
        return list(tokens.reshape(len(lengths), -1))
    return [tokens[a:b] for a, b in itertools.pairwise([0, *np.cumsum(lengths).tolist()])]


def occurrences(codes: np.ndarray, size: int) -> Ints:
    """Count each code as `np.bincount` does, in blocks, since it widens every code to 8 bytes."""
    counts, block = np.zeros(size, np.int64), max(2**16, size)
    for start in range(0, len(codes), block):
        counts += np.bincount(codes[start : start + block], minlength=size)
    return counts


def code_points(text: str) -> np.ndarray:
    if text.isascii():
        return np.frombuffer(text.encode(), np.uint8)
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


def _has_misplaced_numbers(symbols: Sequence[str]) -> bool:
    """Return whether a symbol is named by another token's number, as in the alphabet 1, 2, 3."""
    return any(is_token_number(s, len(symbols)) and int(s) != k for k, s in enumerate(symbols))


def is_token_number(name: str, n_symbols: int) -> bool:
    return re.fullmatch("0|[1-9][0-9]{0,17}", name) is not None and int(name) < n_symbols


def as_tokens(tokens: Any, n_symbols: int | None) -> Ints:
    """Return tokens [n, L] or [L] as int64, and refuse any that is outside the alphabet."""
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
    """Turn one sequence of tokens or of symbols' names into tokens. A string is its characters."""
    items = to_numpy(sequence) if hasattr(sequence, "shape") else sequence
    if not (len(items) and isinstance(items[0], str)):
        return as_tokens([] if isinstance(items, str) else items, len(symbols))
    index = {symbol: token for token, symbol in enumerate(symbols)}
    if isinstance(items, str):
        points = code_points(items)
        token_of = np.full(int(points.max()) + 1, -1, np.int64)
        for symbol, token in index.items():
            if len(symbol) == 1 and ord(symbol) < len(token_of):
                token_of[ord(symbol)] = token
        tokens = token_of[points]
    else:
        tokens = np.fromiter(map(index.get, map(str, items), itertools.repeat(-1)), np.int64)
    if tokens.min() < 0:
        position = int(tokens.argmin())
        raise _outside(str(items[position]), position, symbols)
    return tokens


def as_sequences(data: Any, symbols: Sequence[str]) -> list[Ints]:
    """Return the tokens of each sequence in a file's record, a Batch, an array or a list."""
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
    is_one = _is_one_sequence(data, set(symbols))
    if not is_one and (together := _encoded_together(data, symbols)):
        return together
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


def _is_one_sequence(data: Any, alphabet: set[str]) -> bool:
    if isinstance(data, str) or (isinstance(data, np.ndarray) and data.dtype.kind in "iubf"):
        return isinstance(data, str) or data.ndim == 1
    kinds = set(map(type, data))
    if kinds <= {int, str}:
        return all(item in alphabet for item in set(data) if isinstance(item, str))
    return all(item in alphabet if isinstance(item, str) else np.isscalar(item) for item in data)


def _encoded_together(data: Any, symbols: Sequence[str]) -> list[Ints] | None:
    """Encode many sequences of one type at once, or return None for a loop to find the fault."""
    kinds = set(map(type, data))
    if kinds not in ({str}, {list}, {np.ndarray}):
        return None
    try:
        rows = [row for row in data if len(row)]
        if kinds == {np.ndarray}:
            joined: Any = np.concatenate(rows)
        else:
            joined = "".join(rows) if kinds == {str} else list(itertools.chain.from_iterable(rows))
        if len({isinstance(row[0], str) for row in rows}) != 1:
            return None
        tokens = encode(joined, symbols)
    except (ValueError, TypeError):
        return None
    return cut(tokens, np.fromiter(map(len, rows), np.int64)) if tokens.ndim == 1 else None


def _outside(symbol: str, position: int, symbols: Sequence[str]) -> ProbekitError:
    return ProbekitError(
        f"Symbol {symbol[:40]!r} at position {position} is outside the alphabet "
        f"({_listed(symbols)}). Correct the data, or use a process that has this symbol."
    )


def _listed(symbols: Sequence[str]) -> str:
    return ", ".join(repr(s[:40]) for s in symbols[:12]) + (", ..." if len(symbols) > 12 else "")


def names(kind: str, given: Sequence[Any] | None, count: int) -> tuple[str, ...]:
    """Return the names of `count` symbols or states: those given, or else their numbers."""
    listed = tuple(map(str, range(count) if given is None else given))
    if len(listed) != count or len(set(listed)) != count:
        raise ProbekitError(
            f"{kind} must be {count} different names, got {len(listed)} of which "
            f"{len(set(listed))} differ."
        )
    return listed
