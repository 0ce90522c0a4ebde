"""Which prefixes some sequences share."""

from collections.abc import Sequence

import numpy as np

from probekit.arrays import Ints


def dictionary_order(sequences: Sequence[Ints] | Ints) -> tuple[Ints, Ints, Ints]:
    """Sort sequences as a dictionary sorts words.

    Returns the order and, in that order, each sequence's length and the number of tokens that it
    shares with the one before it.
    """
    if not isinstance(sequences, np.ndarray) and len(set(map(len, sequences))) == 1:
        sequences = np.array(sequences)
    if isinstance(sequences, np.ndarray):
        keys = np.ascontiguousarray(sequences, dtype=">u4").view(f"V{4 * sequences.shape[1]}")
        order = np.argsort(keys.ravel(), kind="stable")
        ordered = sequences[order]
        differs = ordered[1:] != ordered[:-1]
        shared = np.where(differs.any(axis=1), differs.argmax(axis=1), sequences.shape[1])
        return order, np.full(len(order), sequences.shape[1]), np.concatenate([[0], shared])
    spelled = [sequence.astype(">u4").tobytes() for sequence in sequences]
    order = np.array(sorted(range(len(spelled)), key=spelled.__getitem__))
    shared = np.zeros(len(order), np.int64)
    for rank in range(1, len(order)):
        a, b = sequences[order[rank - 1]], sequences[order[rank]]
        common = min(len(a), len(b))
        shared[rank] = np.append(a[:common] != b[:common], True).argmax()
    return order, np.array([len(sequences[index]) for index in order]), shared


def prefix_ids(tokens: Ints, offsets: Ints) -> Ints:
    """Number the tokens of sequences laid end to end, so that equal prefixes end in one number."""
    order, lengths, shared = dictionary_order(np.split(tokens, offsets[1:-1]))
    ids, starts = np.arange(len(tokens)), offsets[order]
    for position in range(shared.max()):
        # In dictionary order, the sequences that share a prefix stand together.
        first = np.maximum.accumulate(np.where(shared <= position, np.arange(len(order)), 0))
        reaching = lengths > position
        ids[starts[reaching] + position] = starts[first[reaching]] + position
    return ids
