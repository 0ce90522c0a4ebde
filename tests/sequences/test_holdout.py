import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from probekit.data.holdout import cut, hold_out

SEQUENCES = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=5), min_size=1, max_size=40)


@given(SEQUENCES, st.integers(1, 6))
def test_pieces_are_consecutive_slices(sequences, length):
    pieces, sources = cut([np.array(sequence) for sequence in sequences], length)
    assert [(k, piece.tolist()) for k, piece in zip(sources, pieces, strict=True)] == [
        (k, whole[start : start + length])
        for k, whole in enumerate(sequences)
        for start in range(0, len(whole), length)
    ]


@given(SEQUENCES, st.floats(0.01, 0.99), st.integers(0, 9))
def test_copies_never_fall_on_both_sides(sequences, share, seed):
    kept, held = hold_out(sequences, share, np.random.default_rng(seed))
    assert sorted([*kept, *held]) == list(range(len(sequences)))
    assert not {tuple(sequences[i]) for i in kept} & {tuple(sequences[i]) for i in held}
    assert len(kept) > 0
    assert (len(held) > 0) == (len(set(map(tuple, sequences))) > 1)


def test_without_copies_the_split_is_that_of_one_permutation():
    """Stored runs resume only if this holds."""
    kept, held = hold_out(np.arange(100).reshape(50, 2)[::-1], 0.1, np.random.default_rng(3))
    assert [*held, *kept] == np.random.default_rng(3).permutation(50).tolist()
    assert len(held) == 5


def test_a_sequence_that_is_most_of_the_data_stays_in_training():
    for seed in range(10):
        _, held = hold_out([[0, 1]] * 40 + [[0]], 0.1, np.random.default_rng(seed))
        assert held.tolist() == [40]
