import itertools
import warnings
from decimal import Decimal, localcontext

import numpy as np
import pytest
from hmmlearn.hmm import CategoricalHMM
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import chisquare

import probekit as pk
from probekit.processes.hmm import stationary

seeds, sizes = st.integers(0, 10**6), st.integers(1, 4)
COIN = [[0.5, 0.5], [0.5, 0.5]]


@given(seeds, sizes, sizes)
def test_beliefs_are_the_sum_over_hidden_paths(sum_over_paths, random_rows, seed, size, n_symbols):
    rng = np.random.default_rng(seed)
    rows = random_rows(rng, size, n_symbols * size)
    transitions = rows.reshape(size, n_symbols, size).swapaxes(0, 1)
    initial = random_rows(rng, 1, size)[0]
    process = pk.HMM(transitions, initial)
    batch = process.sample(1, 5, seed=seed)
    tokens = batch.tokens[0]
    for t in range(5):
        joint = sum_over_paths(transitions, initial, tokens[: t + 1])
        ahead = [
            sum_over_paths(transitions, initial, [*tokens[: t + 1], z]).sum()
            for z in range(n_symbols)
        ]
        for beliefs in (process.beliefs(tokens), batch.beliefs[0]):
            assert_allclose(beliefs[t], joint / joint.sum(), rtol=0, atol=1e-12)
        assert_allclose(batch.next_token[0, t], ahead / joint.sum(), rtol=0, atol=1e-12)
        assert_allclose(process.log_prob(tokens)[: t + 1].sum(), np.log(joint.sum()), atol=1e-12)


@given(seeds, st.integers(2, 7), st.integers(2, 5))
def test_from_matrices_agrees_with_hmmlearn(random_rows, seed, size, n_symbols):
    rng = np.random.default_rng(seed)
    peer = CategoricalHMM(size, n_features=n_symbols)
    peer.startprob_ = random_rows(rng, 1, size)[0]
    peer.transmat_ = random_rows(rng, size, size)
    peer.emissionprob_ = random_rows(rng, size, n_symbols)
    process = pk.HMM.from_matrices(peer.transmat_, peer.emissionprob_, peer.startprob_)
    tokens = process.sample(1, 60, seed=seed).tokens[0]
    beliefs, log_probs = process.beliefs(tokens), process.log_prob(tokens)
    for length in (1, 2, 7, 60):  # at the last token, smoothing is filtering
        score, smoothed = peer.score_samples(tokens[:length, None])
        assert_allclose(beliefs[length - 1], smoothed[-1], rtol=0, atol=1e-10)
        assert_allclose(log_probs[:length].sum(), score, rtol=0, atol=1e-10)


def test_100_000_steps_lose_no_precision():
    process = pk.random_hmm(3, 2, sparsity=0.3, seed=1)
    tokens = process.sample(1, 100_000).tokens[0]
    with localcontext(prec=40):  # and exponents wide enough that nothing needs normalising
        exact = np.vectorize(Decimal, otypes=[object])
        operators, joint = list(exact(process.transitions)), exact(process.initial)
        for token in tokens:
            joint = joint @ operators[token]
        belief, log_prob = (joint / joint.sum()).astype(float), float(joint.sum().ln())
    assert_allclose(process.beliefs(tokens)[-1], belief, rtol=0, atol=1e-14)
    assert_allclose(process.log_prob(tokens).sum(), log_prob, rtol=1e-13)


def test_a_state_survives_one_step_from_small_to_below_every_float():
    process = pk.HMM.from_matrices(np.eye(2), [[1e-200, 0.5, 0.5], [0.5, 0.5, 0]], [0.5, 0.5])
    assert_array_equal(process.beliefs([0, 0, 2])[-1], [1, 0])
    assert_allclose(process.log_prob([0, 0, 2]).sum(), np.log(0.25) + 2 * np.log(1e-200))


def test_filtering_can_go_on_from_a_belief():
    process = pk.mess3()
    batch = process.sample(4, 12)
    rest = process.beliefs(batch.tokens[:, 5:], start=batch.beliefs[:, 4])
    assert_allclose(rest, batch.beliefs[:, 5:], rtol=0, atol=1e-14)


def test_words_are_sampled_as_often_as_they_should_be(sum_over_paths):
    process, n = pk.random_hmm(3, 3, sparsity=0.7, seed=2), 50_000
    words = list(itertools.product(range(3), repeat=3))
    chances = np.array(
        [sum_over_paths(process.transitions, process.initial, word).sum() for word in words]
    )
    counts = np.bincount(process.sample(n, 3).tokens @ [9, 3, 1], minlength=27)
    assert (chances == 0).any()
    assert not counts[chances == 0].any()
    assert chisquare(counts[chances > 0], n * chances[chances > 0]).pvalue > 1e-3


def test_the_first_token_comes_from_initial_itself():
    process = pk.HMM.from_matrices([[0, 1], [0, 1]], np.eye(2), [1, 0])
    assert_array_equal(process.sample(3, 3).tokens, [[0, 1, 1]] * 3)
    assert not process.shift_invariant
    assert pk.mess3().shift_invariant


def test_the_seed_alone_decides_a_sample():
    first, again, other = (pk.mess3().sample(8, 8, seed=seed).tokens for seed in (1, 1, 2))
    assert_array_equal(first, again)
    assert (first != other).any()


def test_the_users_arrays_are_neither_changed_nor_kept():
    transition = np.full((3, 3), 0.333)
    with pytest.warns(pk.ProbekitWarning):
        process = pk.HMM.from_matrices(transition, np.eye(3))
    assert (transition == 0.333).all()
    transition[:] = 0
    assert_allclose(process.matrices[0], 1 / 3)


@pytest.mark.parametrize(
    ("transition", "expected"),
    [
        ([[0, 1], [1, 0]], [0.5, 0.5]),
        ([[0.5, 0.5], [0, 1]], [0, 1]),
        ([[1, 1e-18], [3e-18, 1]], [0.75, 0.25]),
    ],
)
def test_stationary_start_of_periodic_transient_and_nearly_split_chains(transition, expected):
    assert_allclose(stationary(np.array(transition, float)), expected, rtol=1e-14)


def test_stationary_start_of_a_long_one_sided_chain():
    transition = np.eye(100, k=1) * (1 - 1e-6) + np.eye(100, k=-1) * 1e-6
    transition += np.diag(1 - transition.sum(axis=1))
    assert_allclose(stationary(transition)[-1], 1 - 1e-6 / (1 - 1e-6), rtol=1e-12)


@pytest.mark.parametrize(("entry", "count"), [(0.333, 3), (0.167, 6), (0.143, 7), (0.083, 12)])
def test_rows_rounded_to_three_decimals_are_renormalised_with_a_notice(entry, count):
    with pytest.warns(pk.ProbekitWarning, match="Row 0 of emission sums to"):
        process = pk.HMM.from_matrices([[1]], [[entry] * count])
    assert_allclose(process.first_token, 1 / count, rtol=1e-14)


def test_float32_rows_pass_without_a_word():
    with warnings.catch_warnings(action="error"):
        process = pk.HMM(pk.mess3().transitions.astype(np.float32))
    assert_allclose(process.transitions.sum(axis=(0, 2)), 1, rtol=1e-13)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[0.5, 0.5], [0.5, 0.4]], COIN), "Row 1 of transition sums to 0.9, not 1"),
        (([[1]], [[0.33] * 3]), "sums to 0.99.*three decimals"),
        (([[1]], [[0.5, 0.497]]), "sums to 0.997"),
        (([[1]], [[0.01] * 98]), "sums to 0.98"),
        (([[1]], [[1e308, 1e308]]), "sums to inf"),
        (([[0.9, 0.3], [0.1, 0.7]], COIN), "columns do sum to 1"),
        ((COIN, np.full((3, 2), 1 / 3)), "transpose"),
        ((COIN, [[0.5, 0.5], [1.2, -0.2]]), r"emission\[1, 1\] is -0.2.*Row 1 of emission sums"),
        ((COIN, [[0.5, np.nan], [0.5, 0.5]]), r"emission\[0, 1\] is nan"),
        (([[np.inf, 0], [0, 1]], COIN), "finite"),
        ((COIN, [[0.5, 0.5], [1]]), "equal length"),
        ((COIN, [[1j, 1], [1, 0]]), "real numbers"),
        ((COIN, []), "laid out"),
        ((np.eye(2), COIN), "no unique stationary start.*initial="),
        ((COIN, COIN, [0.5, 0.6]), "initial sums to 1.1"),
        ((COIN, COIN, [1, 0, 0]), "3 entries for 2 states"),
        ((np.eye(1000), np.full((1000, 100), 0.01)), "past the limit"),
    ],
)
def test_bad_matrices_are_refused(arguments, message):
    with pytest.raises(pk.ProbekitError, match=message):
        pk.HMM.from_matrices(*arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transitions": COIN}, r"\[symbol, from, to\]"),
        ({"transitions": np.full((1, 2, 4), 0.25)}, "square"),
        ({"transitions": [COIN, COIN]}, r"Row 0 of transitions \(over all symbols\) sums to 2"),
        ({"transitions": [COIN], "states": ["a", "a"]}, "2 different names"),
        ({"transitions": [COIN], "symbols": 1}, "list of names"),
    ],
)
def test_bad_operators_and_names_are_refused(options, message):
    with pytest.raises(pk.ProbekitError, match=message):
        pk.HMM(**options)


@pytest.mark.parametrize("method", ["beliefs", "log_prob", "next_token"])
@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([[1, 1, 1], [1, 2, 1]], "Token 2 at position 1 of sequence 1 is outside"),
        ([1, -1], "Token -1 at position 1"),
        ([1, 0.5], "Token 0.5"),
        ([1, np.nan], "Token nan"),
        (["1", "0"], "encode"),
        ([[1, 1], [1]], "differ in length"),
        ([], "not empty"),
        ([[1, 1, 1, 1], [1, 0, 0, 1]], "Sequence 1 is impossible.*position 2"),
    ],
)
def test_bad_tokens_are_refused(method, tokens, message):
    with pytest.raises(pk.ProbekitError, match=message):
        getattr(pk.golden_mean(), method)(tokens)


@pytest.mark.parametrize("size", [(0, 5), (5, 2.5), (10**6, 10**6), (5, 5, -1)])
def test_bad_sample_sizes_are_refused(size):
    with pytest.raises(pk.ProbekitError):
        pk.mess3().sample(*size)
