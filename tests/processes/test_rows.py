from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import probekit as pk
from probekit.processes.rows import in_sample_rows, make_rows

ragged = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=30)


def prefixes(rows):
    return [tuple(rows.prefix(row).tolist()) for row in range(len(rows))]


@given(ragged)
def test_rows_are_the_distinct_prefixes_weighted_by_count(data):
    process = pk.mess3()
    rows = make_rows(process, 6, data=data)
    counts = Counter(tuple(seq[:end]) for seq in data for end in range(1, len(seq) + 1))
    assert sorted(prefixes(rows)) == sorted(counts)
    for prefix, weight, belief in zip(prefixes(rows), rows.weight, rows.beliefs, strict=True):
        assert weight == pytest.approx(counts[prefix] / counts.total())
        np.testing.assert_allclose(belief, process.beliefs(prefix)[-1])
    np.testing.assert_array_equal(rows.gather(process.beliefs), rows.beliefs)


def test_enumerated_rows_weigh_their_probability_and_positions_equally():
    process = pk.rrxor()
    rows = make_rows(process, 10)
    assert (len(rows), rows.source) == (1046, "enumerated")
    chances = [np.exp(process.log_prob(prefix).sum()) for prefix in prefixes(rows)]
    np.testing.assert_allclose(rows.weight * 10, chances)


def ragged_sample():
    tokens = pk.mess3().sample(400, 12).tokens
    return [row[: 3 + index % 10] for index, row in enumerate(tokens)]


@pytest.mark.parametrize(
    "make",
    [
        lambda: make_rows(pk.mess3(), 7),
        lambda: make_rows(pk.rrxor(), 10),
        lambda: make_rows(pk.mess3(), 20, max_rows=4000),
        lambda: make_rows(pk.mess3(), 12, data=ragged_sample()),
        lambda: make_rows(pk.mess3(), 600, data=pk.mess3().sample(3, 600)),
    ],
    ids=["enumerated", "rrxor", "sampled", "ragged", "blocks"],
)
def test_no_held_out_prefix_is_among_the_rows_fitted_on(make):
    rows = make().with_folds(seed=0)
    every = prefixes(rows)
    assert set(rows.fold) - {-1} == set(range(5))
    for fold in range(5):
        held = {prefix for prefix, f in zip(every, rows.fold, strict=True) if f == fold}
        fitted = {prefix for prefix, f in zip(every, rows.fold, strict=True) if f != fold}
        assert not held & fitted
        if rows.split == "subtrees":  # nor does any fitted row pass through a held-out one
            assert not any(prefix[:end] in held for prefix in fitted for end in range(len(prefix)))


def test_groups_start_at_the_first_depth_with_fifty_prefixes():
    rows = make_rows(pk.mess3(), 8).with_folds(seed=0)
    assert rows.n_groups == 81
    np.testing.assert_array_equal(rows.fold == -1, rows.position < 3)


def test_blocks_of_one_long_sequence_have_gaps_between_them():
    rows = make_rows(pk.mess3(), 5000, data=pk.mess3().sample(1, 5000)).with_folds(seed=0)
    borders = np.diff(rows.group) != 0
    assert rows.split == "blocks" and borders.sum() >= 9
    assert np.diff(rows.position)[borders].min() > 32


def test_long_data_is_cut_only_where_the_process_allows():
    tokens = pk.mess3().sample(2, 20).tokens
    assert len(make_rows(pk.mess3(), 5, data=tokens).origin) > 2
    from_a = pk.HMM(pk.mess3().transitions, [1, 0, 0])
    rows = make_rows(from_a, 5, data=tokens)
    assert len(rows.origin) <= 2 and "first 5 tokens" in rows.notes[0]


def test_refusals():
    with pytest.raises(pk.ProbekitError, match="under ten different prefixes"):
        make_rows(pk.z1r(), 4).with_folds(seed=0)
    with pytest.raises(pk.ProbekitError, match="in_sample protocol lists every prefix"):
        in_sample_rows(pk.mess3(), 40)
    with pytest.raises(pk.ProbekitError, match=r"Sequence 1 is impossible.*position 3"):
        make_rows(pk.golden_mean(), 3, data=[[1, 1], [1, 1, 0, 0, 1]])


def test_a_state_that_fades_for_long_is_still_possible():
    process = pk.mixture([pk.golden_mean(), pk.HMM(np.full((2, 1, 1), 0.5))])
    tokens = np.append(pk.golden_mean().sample(1, 20_000).tokens, [0, 0])
    assert make_rows(process, 10, data=[tokens]).length == 10


def test_no_subtree_outweighs_a_fold_and_none_is_parted():
    rows = make_rows(pk.wing(), 12).with_folds(0)  # nearly half of its sequences begin 111111
    held_out = np.flatnonzero(rows.group >= 0)
    weights = np.bincount(rows.group[held_out], rows.weight[held_out])
    assert weights.min() > 0 and weights.max() <= weights.sum() / 5
    group_of = {rows.prefix(row).tobytes(): rows.group[row] for row in range(len(rows))}
    for row in held_out:
        assert group_of[rows.prefix(row)[..., :-1].tobytes()] in (-1, rows.group[row])
