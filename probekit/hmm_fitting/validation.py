"""From the user's sequences to an alphabet, a training part and a validation part."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from probekit.arrays import Floats, Ints, is_tensor, to_numpy
from probekit.data.copies import content_ids
from probekit.data.corpus import Corpus
from probekit.data.holdout import hold_out
from probekit.data.tokens import Sequences, as_sequences, as_tokens, names
from probekit.errors import ProbekitError, require_int
from probekit.processes.process import Process

MAX_SYMBOLS = 2**16
MAX_CHUNK_LENGTH = 2**14
_CHUNK_LENGTH, _SHORTEST_CHUNK = 256, 16
_LONGEST_WHOLE = 1024
_FEWEST_PIECES = 20
_CLEAR = 2.0  # standard errors
_BATCH_VALUES = 2**22
_MANY_COPIES = 0.1  # of the tokens


@dataclass(frozen=True, eq=False)
class Holdout:
    """The data of a fit, split into a training part and a validation part."""

    symbols: tuple[str, ...]
    training: Corpus
    validation: Corpus
    chunk_length: int | None  # None where the sequences are whole
    mid_stream: bool  # most pieces begin in the middle of a sequence
    clusters: Ints  # of each validation sequence; those of one cluster were held out together
    warnings: tuple[str, ...]

    def loss(self, surprisals: Floats) -> float:
        """Return the loss in nats a token, from the surprisal of each validation sequence."""
        return float(surprisals.sum() / self.validation.n_scored)

    def standard_error(self, surprisals: Floats) -> float:
        """Return the standard error of `loss`. To compare two models, pass their difference."""
        residuals = surprisals - self.loss(surprisals) * (self.validation.lengths - 1)
        residuals = np.bincount(self.clusters, residuals).astype(float)
        n = len(residuals)
        return float(np.sqrt(residuals @ residuals * n / max(n - 1, 1)) / self.validation.n_scored)

    def is_clearly_worse(self, surprisals: Floats, than: Floats, margin: float = 0.0) -> bool:
        """Return whether one loss passes another by `margin` and two standard errors."""
        gap = surprisals - than
        return self.loss(gap) > _CLEAR * self.standard_error(gap) + margin + 1e-6


def split_data(
    sequences: Any, symbols: Any, validation: Any, chunk_length: int | None, seed: int
) -> Holdout:
    """Split sequences for fitting. `validation` is a share to hold out, or sequences of its own."""
    is_share = isinstance(validation, Real) or validation is None
    if is_share and not (validation and 0 < validation < 1):
        raise ProbekitError(
            f"validation must be a share above 0 and below 1, or sequences; got {validation!r}."
        )
    given = [_unwrapped(part) for part in ([sequences] if is_share else [sequences, validation])]
    alphabet = _found_alphabet(given) if symbols is None else _stated_alphabet(symbols)
    whole = Corpus.of(as_sequences(given[0], alphabet))
    if np.ptp(whole.tokens) == 0:
        raise ProbekitError(
            f"The data holds only the symbol {alphabet[whole.tokens[0]]!r}, so there is nothing "
            "to learn. An HMM needs at least two different symbols; check how the data was read."
        )
    if chunk_length is None:
        chunk_length = _default_chunk_length(whole)
    length = require_int("chunk_length", chunk_length, 2, MAX_CHUNK_LENGTH)
    pieces = whole.cut(length)
    was_cut, mid_stream = len(pieces) > len(whole), whole.n_tokens >= 2 * length * len(whole)
    pieces = _scorable(pieces, "the data")

    if not is_share:
        held = Corpus.of(as_sequences(given[1], alphabet))
        held = _scorable(held.cut(length if was_cut else MAX_CHUNK_LENGTH), "validation")
        clusters, warnings = np.arange(len(held)), _about_overlap(pieces, held)
    elif len(pieces) < 2:
        raise ProbekitError(
            f"{whole.n_tokens} tokens are too few to hold any out. Pass more data. A string is "
            "read as the text itself; to read a file, use read_sequences."
        )
    else:
        independent = isinstance(sequences, Sequences) and sequences.independent
        split = hold_out(list(pieces), validation, np.random.default_rng([seed, 0]), independent)
        pieces, held = pieces.take(np.sort(split.kept)), pieces.take(np.sort(split.held))
        clusters = np.unique(split.draws[np.sort(split.held)], return_inverse=True)[1]
        warnings = split.notes
    return Holdout(
        alphabet, pieces, held, length if was_cut else None, mid_stream, clusters, warnings
    )


def _about_overlap(training: Corpus, held: Corpus) -> tuple[str, ...]:
    content = content_ids([*training, *held])
    seen = np.isin(content[len(training) :], content[: len(training)])
    if held.lengths[seen].sum() > _MANY_COPIES * held.n_tokens:
        return (
            f"{seen.sum():,} of the {len(held):,} validation sequences are also training "
            "sequences. Unless they were drawn independently and coincide, the validation loss is "
            "too low and favours too many states.",
        )
    return ()


def process_surprisals(process: Process, corpus: Corpus) -> Floats:
    """Return each sequence's -log P(the rest | its first token), under any process."""
    found = np.empty(len(corpus))
    for chosen, tokens in corpus.rectangles(_BATCH_VALUES // process.n_states):
        found[chosen] = -process.log_prob(tokens)[:, 1:].sum(axis=1)
    return found


def baseline_surprisals(data: Holdout) -> dict[str, Floats]:
    """Return each validation sequence's surprisal under counts of single symbols, and of pairs."""
    size = len(data.symbols)
    before, after = data.training.windows(2)
    singles = np.bincount(after, minlength=size) + 1 / size
    singles /= singles.sum()
    seen, counts = np.unique(before * size + after, return_counts=True)
    totals = np.bincount(before, minlength=size)

    before, after = data.validation.windows(2)
    pairs = before * size + after
    where = np.searchsorted(seen, pairs).clip(max=len(seen) - 1)
    pair_counts = np.where(seen[where] == pairs, counts[where], 0)
    chances = {
        "unigram": singles[after],
        "bigram": (pair_counts + singles[after]) / (totals[before] + 1),
    }
    owner = np.repeat(np.arange(len(data.validation)), data.validation.lengths - 1)
    return {name: np.bincount(owner, -np.log(p)).astype(float) for name, p in chances.items()}


def _unwrapped(data: Any) -> Any:
    if isinstance(data, os.PathLike):
        raise ProbekitError(f"{data} is a path. Read it with read_sequences, and pass the result.")
    if isinstance(data, Sequences):
        return data
    data = getattr(data, "tokens", data)
    data = to_numpy(data) if is_tensor(data) or hasattr(data, "to_numpy") else data
    is_sized = isinstance(data, Sequence) or (isinstance(data, np.ndarray) and data.ndim > 0)
    if not is_sized or len(data) == 0:
        raise ProbekitError("There is no data. Pass a text, an array or a list of sequences.")
    return data


def _stated_alphabet(symbols: Any) -> tuple[str, ...]:
    if isinstance(symbols, Integral):
        return names("symbols", None, require_int("symbols", symbols, 2, MAX_SYMBOLS))
    if not hasattr(symbols, "__len__") or isinstance(symbols, set | frozenset):
        raise ProbekitError("symbols must be their number, or their names in the order of tokens.")
    return names(
        "symbols", symbols, require_int("The alphabet's size", len(symbols), 2, MAX_SYMBOLS)
    )


def _found_alphabet(parts: list[Any]) -> tuple[str, ...]:
    """Return the names that occur, sorted; or for integers, 0 up to the largest."""
    if isinstance(parts[0], Sequences):
        records = [part for part in parts if isinstance(part, Sequences)]
        return tuple(dict.fromkeys(symbol for record in records for symbol in record.symbols))
    found: set[str] = set()
    largest = -1
    for data in parts:
        if isinstance(data, Sequences):  # as_sequences matches its names to the alphabet
            continue
        is_table = isinstance(data, np.ndarray) and data.dtype.kind in "iubf"
        is_flat = not hasattr(data[0], "__len__")
        for sequence in [data] if isinstance(data, str) or is_table or is_flat else data:
            if not hasattr(sequence, "__len__") or len(sequence) == 0:
                continue  # as_sequences refuses the one and skips the other
            if isinstance(sequence[0], str):
                found.update(map(str, sequence))
            else:
                largest = max(largest, int(as_tokens(sequence, None).max()))
    if found and largest >= 0:
        raise ProbekitError(
            "The data mixes integers with names. Use one kind, or list the names in symbols=."
        )
    if max(len(found), largest + 1) > MAX_SYMBOLS:
        raise ProbekitError(
            f"The alphabet would have {max(len(found), largest + 1):,} symbols, past the limit of "
            f"{MAX_SYMBOLS:,}. Number the tokens from 0 without gaps, or merge the rare ones."
        )
    return tuple(sorted(found)) or names("symbols", None, largest + 1)


def _default_chunk_length(whole: Corpus) -> int:
    if len(whole) >= _FEWEST_PIECES and whole.lengths.max() <= _LONGEST_WHOLE:
        return _LONGEST_WHOLE
    return int(np.clip(whole.n_tokens // _FEWEST_PIECES, _SHORTEST_CHUNK, _CHUNK_LENGTH))


def _scorable(corpus: Corpus, what: str) -> Corpus:
    if corpus.n_scored == 0:
        raise ProbekitError(
            f"No sequence in {what} has two tokens, so nothing can be predicted. If it is one "
            "sequence, pass it as a flat list."
        )
    return corpus.take(np.flatnonzero(corpus.lengths > 1))
