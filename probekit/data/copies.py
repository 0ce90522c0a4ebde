"""Tells copies of a sequence from independent draws that coincide, as short ones often do."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np
import pandas as pd
from scipy.special import gammainc

from probekit.arrays import Floats, Ints

_LONGEST_CONTEXT = 8
_SLACK = 4.0  # a Markov chain may underrate a sequence by this factor
_FEW_PAIRS = 16
_FALSE_DISCOVERIES = 0.01
_MOST_TOKENS = 2**21  # of distinct sequences, the commonest first. Repeats past them are copies.


def content_ids(sequences: Iterable[Ints]) -> Ints:
    """Number the sequences in order of first appearance, giving equal ones the same number."""
    seen: dict[bytes, int] = {}
    keys = (np.asarray(sequence, np.int64).tobytes() for sequence in sequences)
    return np.array([seen.setdefault(key, len(seen)) for key in keys], np.int64)


def draw_ids(sequences: Sequence[Ints]) -> Ints:
    """Number the sequences, giving equal ones the same number only if chance cannot explain it."""
    content = content_ids(sequences)
    _, first, counts = np.unique(content, return_index=True, return_counts=True)
    is_copied = counts > 1
    commonest = np.argsort(-counts, kind="stable")
    lengths = np.array([len(sequences[i]) for i in first[commonest]], int)
    judged = commonest[(np.cumsum(lengths) <= _MOST_TOKENS) & (lengths > 0)]
    if is_copied[judged].any():
        is_copied[judged] = _is_too_common([sequences[i] for i in first[judged]], counts[judged])
    return pd.factorize(np.where(is_copied[content], first[content], np.arange(len(content))))[0]


def _is_too_common(distinct: Sequence[Ints], counts: Ints) -> np.ndarray:
    """Return whether each sequence repeats more often than any Markov chain makes plausible."""
    from scipy.stats import false_discovery_control  # slow to import, and seldom needed

    def tail(expected: Floats) -> Floats:
        """Return the chance that a Poisson count reaches the observed number of repeats."""
        return gammainc(np.maximum(counts - 1, 1), _SLACK * expected)

    p_values, tokens = (counts == 1).astype(float), np.concatenate(list(distinct))
    # A very common sequence is most of the evidence for itself. A small table of pairs may use
    # that evidence, since it has no room to memorise.
    if len(np.unique(tokens)) ** 2 <= max(len(tokens), _FEW_PAIRS):
        for expected in islice(_expected_repeats(distinct, counts, leave_out=False), 2):
            p_values = np.maximum(p_values, tail(expected))
    for expected in _expected_repeats(distinct, counts, leave_out=True):
        p_values = np.maximum(p_values, tail(expected))
        is_copied = false_discovery_control(p_values) < _FALSE_DISCOVERIES
        if not expected[is_copied].any():  # a longer context cannot explain what was never seen
            break
    return is_copied


def _expected_repeats(distinct: Sequence[Ints], counts: Ints, leave_out: bool) -> Iterator[Floats]:
    """Yield how often each sequence should recur under a Markov chain of order 0, then 1, and on.

    With `leave_out`, a sequence's chain is fitted to the others alone, so cannot memorise it.
    """
    lengths = np.array([len(sequence) for sequence in distinct])
    starts, owner = np.cumsum(lengths) - lengths, np.repeat(np.arange(len(counts)), lengths)
    position = np.arange(len(owner)) - starts[owner]
    tokens = pd.factorize(np.concatenate(list(distinct)))[0]

    def counted(ids: Ints, owners: Ints) -> np.ndarray:
        own, weight = _pair_ids(ids, owners), counts[owners]
        return np.bincount(ids, weight)[ids] - leave_out * np.bincount(own, weight)[own]

    alike = _pair_ids(lengths, tokens[starts])  # the chain explains neither of these
    n_alike: np.ndarray = np.bincount(alike, counts)[alike] - 1
    context, chance = np.zeros(len(tokens), np.int64), np.ones(len(tokens))
    for order in range(min(_LONGEST_CONTEXT + 1, lengths.max())):
        at = np.flatnonzero(position >= order)  # earlier tokens keep their shorter context
        gram = _pair_ids(context[at], tokens[at])
        chance[at] = counted(gram, owner[at]) / counted(context[at], owner[at]).clip(min=1)
        chance[starts] = 1
        yield n_alike * np.multiply.reduceat(chance, starts)
        context[at] = gram
        context = np.roll(context, 1)


def _pair_ids(first: Ints, second: Ints) -> Ints:
    """Number the distinct pairs (first[i], second[i])."""
    return pd.factorize(first * (second.max() + 1) + second)[0]
