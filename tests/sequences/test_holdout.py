import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import probekit as pk
from probekit.data import copies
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
def test_every_sequence_falls_on_one_side(sequences, share, seed):
    split = hold_out(sequences, share, np.random.default_rng(seed))
    assert sorted([*split.kept, *split.held]) == list(range(len(sequences)))
    assert not set(split.draws[split.kept]) & set(split.draws[split.held])
    assert len(split.kept) > 0 and (len(split.held) > 0) == (len(sequences) > 1)


@given(SEQUENCES)
def test_expected_repeats_are_those_of_a_chain_counted_by_hand(sequences):
    whole = list(map(tuple, sequences))
    distinct = list(dict.fromkeys(whole))
    counts = np.array([whole.count(own) for own in distinct])
    for order, found in enumerate(copies._expected_repeats(distinct, counts, leave_out=True)):
        for own, value in zip(distinct, found, strict=True):
            expected = sum(len(s) == len(own) and s[0] == own[0] for s in whole) - 1
            for t in range(1, len(own)):
                k = min(order, t)
                after = [
                    s[i]
                    for s in whole
                    for i in range(k, len(s))
                    if s != own and s[i - k : i] == own[t - k : t]
                ]
                expected *= after.count(own[t]) / max(len(after), 1)
            assert value == pytest.approx(expected)


@pytest.mark.parametrize("process", [pk.mess3(), pk.mess3(0.005, 0.99), pk.rrxor(), pk.z1r()])
@pytest.mark.parametrize("length", [2, 4, 6, 12, 30])
def test_independent_draws_are_split_by_one_permutation_though_they_coincide(process, length):
    """Stored runs resume only if this holds."""
    split = hold_out(process.sample(2000, length).tokens, 0.1, np.random.default_rng(3))
    assert [*split.held, *split.kept] == np.random.default_rng(3).permutation(2000).tolist()
    assert len(split.held) == 200 and not split.notes


@pytest.mark.parametrize(("n", "length", "times"), [(25, 30, 20), (300, 60, 2)])
def test_copies_never_fall_on_both_sides(n, length, times):
    tokens = np.tile(pk.mess3().sample(n, length).tokens, (times, 1))
    split = hold_out(tokens, 0.2, np.random.default_rng(0))
    assert not set(split.kept % n) & set(split.held % n)
    assert f"{n * (times - 1)} of the {n * times} sequences repeat" in split.notes[0]


def test_copies_among_coincidences_are_the_only_ones_kept_together():
    short, long = pk.mess3().sample(1000, 4).tokens, pk.mess3().sample(5, 40).tokens
    draws = copies.draw_ids([*short, *long, *long])
    assert draws.tolist() == [*range(1005), *range(1000, 1005)]


def test_repeats_past_the_limit_count_as_copies(monkeypatch):
    monkeypatch.setattr(copies, "_MOST_TOKENS", 2)
    assert copies.draw_ids([[0], [1], [2], [0], [1], [2]]).tolist() == [0, 1, 2, 3, 4, 2]


def test_a_sequence_that_is_most_of_the_data_stays_in_training():
    for seed in range(10):
        split = hold_out(
            [[0, 1, 1, 0, 0, 0, 1, 0, 1, 1]] * 40 + [[0]], 0.1, np.random.default_rng(seed)
        )
        assert split.held.tolist() == [40]
