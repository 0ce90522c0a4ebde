"""Cutting long sequences into pieces, and holding sequences out with their copies."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from probekit.arrays import Ints
from probekit.data.copies import draw_ids


def piece_bounds(lengths: Ints, length: int) -> tuple[Ints, Ints, Ints]:
    """Plan consecutive pieces of at most `length`: return each one's sequence, offset and size."""
    counts = -(-lengths // length)
    source = np.repeat(np.arange(len(lengths)), counts)
    offset = (np.arange(len(source)) - (np.cumsum(counts) - counts)[source]) * length
    return source, offset, np.minimum(lengths[source] - offset, length)


def cut(sequences: Sequence[Ints], length: int) -> tuple[list[Ints], Ints]:
    """Return consecutive pieces of at most `length`, and the index of each one's sequence."""
    source, offset, _ = piece_bounds(np.array([len(whole) for whole in sequences], int), length)
    places = zip(source.tolist(), offset.tolist(), strict=True)
    return [sequences[number][start : start + length] for number, start in places], source


@dataclass(frozen=True, eq=False)
class Split:
    """Which sequences are trained on, and which are held out."""

    kept: Ints  # the indices of the sequences to train on, in a random order
    held: Ints  # and of those held out
    draws: Ints  # a number for each sequence, shared by the copies that stayed together
    notes: tuple[str, ...]  # what the user should know of any copies


def hold_out(
    sequences: Sequence[Ints], share: float, rng: np.random.Generator, independent: bool = False
) -> Split:
    """Hold out `share` of the independent draws, at least one, each with all its copies.

    Equal sequences that chance explains are separate draws: to keep them together would take the
    commonest sequences out of one part or the other. Nothing is held out of a single sequence.
    With `independent`, every sequence is a draw of its own, and no copies are looked for.
    """
    draws, notes = np.arange(len(sequences)), []
    if share and len(sequences) > 1 and not independent:
        if all(np.array_equal(sequence, sequences[0]) for sequence in sequences):
            notes.append(
                f"All {len(draws):,} sequences are the same, so those held out are also trained "
                "on, and figures measured on them show nothing about new data."
            )
        else:
            draws = draw_ids(sequences)
        if n_copies := len(draws) - draws.max() - 1:
            notes.append(
                f"{n_copies:,} of the {len(draws):,} sequences repeat another more often than "
                "chance explains, so each was kept with its copies, held out or not."
            )
    copies = np.bincount(draws)
    order = rng.permutation(len(copies))
    n_held = min(max(round(share * len(copies)), 1), len(copies) - 1) if share else 0
    # A sequence whose copies alone pass the share would take too much of the data with it.
    rare_enough = copies[order] <= max(share * len(draws), copies.min())
    is_held = np.isin(draws, order[rare_enough][:n_held])
    shuffled = np.argsort(np.argsort(order)[draws], kind="stable")
    return Split(shuffled[~is_held[shuffled]], shuffled[is_held[shuffled]], draws, tuple(notes))
