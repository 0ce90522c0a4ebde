"""Cutting long sequences into pieces, and holding sequences out by their content."""

from collections.abc import Iterable, Sequence

import numpy as np

from probekit.arrays import Ints


def piece_bounds(lengths: Ints, length: int) -> tuple[Ints, Ints, Ints]:
    """For consecutive pieces of at most `length`: each one's sequence, offset in it, and length."""
    counts = -(-lengths // length)
    source = np.repeat(np.arange(len(lengths)), counts)
    offset = (np.arange(len(source)) - (np.cumsum(counts) - counts)[source]) * length
    return source, offset, np.minimum(lengths[source] - offset, length)


def cut(sequences: Sequence[Ints], length: int) -> tuple[list[Ints], Ints]:
    """Consecutive pieces of at most `length`, and the number of the sequence that each is from."""
    source, offset, _ = piece_bounds(np.array([len(whole) for whole in sequences], int), length)
    places = zip(source.tolist(), offset.tolist(), strict=True)
    return [sequences[number][start : start + length] for number, start in places], source


def content_ids(sequences: Iterable[Ints]) -> Ints:
    """A number for each sequence, which its copies share. They count up in order of appearance."""
    seen: dict[bytes, int] = {}
    keys = (np.asarray(sequence, np.int64).tobytes() for sequence in sequences)
    return np.array([seen.setdefault(key, len(seen)) for key in keys], np.int64)


def hold_out(
    sequences: Iterable[Ints], share: float, rng: np.random.Generator
) -> tuple[Ints, Ints]:
    """The indices of the sequences to train on and of those held out, each in a random order.

    `share` of the different sequences are held out, at least one, each with all its copies. Nothing
    is held out where `share` is 0 or all the sequences are the same.
    """
    content = content_ids(sequences)
    copies = np.bincount(content)
    order = rng.permutation(len(copies))
    n_held = min(max(round(share * len(copies)), 1), len(copies) - 1) if share else 0
    # A sequence whose copies alone pass the share would take too much of the data with it.
    rare_enough = copies[order] <= max(share * len(content), copies.min())
    is_held = np.isin(content, order[rare_enough][:n_held])
    shuffled = np.argsort(np.argsort(order)[content], kind="stable")
    return shuffled[~is_held[shuffled]], shuffled[is_held[shuffled]]
