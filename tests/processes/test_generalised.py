import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import chisquare

import probekit as pk


@pytest.mark.parametrize("hmm", [pk.mess3(), pk.rrxor()], ids=["mess3", "rrxor"])
def test_an_hmm_in_another_basis_is_the_same_process(hmm):
    basis = np.random.default_rng(0).normal(size=(hmm.n_states,) * 2) + 2 * np.eye(hmm.n_states)
    operators = np.linalg.inv(basis) @ hmm.transitions @ basis
    batch, expected = hmm.sample(20, 30), hmm.prefixes(6)
    for process in (
        pk.GeneralisedProcess(operators),
        pk.GeneralisedProcess(operators, hmm.initial @ basis),
    ):
        assert not process.on_simplex
        assert_allclose(process.next_token(batch.tokens), batch.next_token, atol=1e-10)
        assert_array_equal(process.prefixes(6).tokens, expected.tokens)
        assert_allclose(process.prefixes(6).probabilities, expected.probabilities)
    assert_allclose(process.beliefs(batch.tokens), batch.beliefs @ basis, atol=1e-10)


@pytest.mark.parametrize(("a", "b"), [(1, 51**0.5), (2, 3)])
def test_the_bloch_walk_is_a_weakly_measured_qubit(a, b):
    x, z = np.array([[0, 1], [1, 0]]), np.diag([1, -1])
    kraus = [(a * np.eye(2) + s * b * axis) for axis in (z, x) for s in (1, -1)]
    kraus = np.array(kraus) / (2 * np.hypot(a, b))
    process = pk.bloch_walk(a, b)
    tokens = process.sample(1, 50).tokens[0]
    beliefs, log_probs, state = process.beliefs(tokens), process.log_prob(tokens), np.eye(2) / 2
    for t, token in enumerate(tokens):
        state = kraus[token] @ state @ kraus[token].T
        assert log_probs[t] == pytest.approx(np.log(np.trace(state)), abs=1e-12)
        state /= np.trace(state)
        assert_allclose(beliefs[t], [1, np.trace(state @ x), np.trace(state @ z)], atol=1e-12)


def test_a_sharp_measurement_forbids_the_opposite_outcome():
    with pytest.raises(pk.ProbekitError, match=r"impossible.*position 1"):
        pk.bloch_walk(1, 1).beliefs([0, 1, 2])


@given(st.integers(0, 10**6), st.sampled_from([1e-40, 1, 1e40]), st.floats(0, 1))
def test_with_a_floor_any_operators_filter_any_sequence(seed, scale, share_of_zeros):
    rng = np.random.default_rng(seed)
    operators = scale * rng.integers(-2, 3, (3, 3, 3)) * (rng.random((3, 3, 3)) > share_of_zeros)
    process = pk.GeneralisedProcess(operators, [1, 0, 0], ones=[1, -1, 0], floor=1e-6)
    tokens = rng.integers(3, size=(3, 2000))
    log_probs, predicted = process.log_prob(tokens), process.next_token(tokens)
    assert np.isfinite(log_probs).all()
    assert np.isfinite(process.beliefs(tokens)).all()
    assert (predicted > 0).all()
    assert_allclose(predicted.sum(axis=-1), 1)


def test_floored_predictions_sampling_and_log_prob_agree():
    operators = np.random.default_rng(0).normal(size=(3, 2, 2))
    process = pk.GeneralisedProcess(operators, [1, 0], ones=[1, 0.5], floor=0.1)
    words = np.array(list(itertools.product(range(3), repeat=3)))
    chances = np.exp(process.log_prob(words).sum(axis=1))

    belief, expected = np.array([1, 0]), 1
    for token in words[5]:
        raw = belief @ operators @ [1, 0.5]
        expected *= max(raw[token], 0.1) / np.maximum(raw, 0.1).sum()
        belief = belief @ operators[token] / raw[token]
    assert chances[5] == pytest.approx(expected)
    assert_allclose(process.prefixes(3).probabilities, chances)

    batch = process.sample(100_000, 3)
    assert (process.unfloored_next_token_from(batch.beliefs) < 0).any()
    assert_allclose(process.beliefs(batch.tokens), batch.beliefs)
    counts = np.bincount(batch.tokens @ [9, 3, 1], minlength=27)
    assert chisquare(counts, 100_000 * chances).pvalue > 1e-3


def test_a_negative_probability_deep_in_a_sequence_is_an_error():
    # P(1) is 0.5 - c / 100, and the second coordinate c grows by a fifth or so with each token.
    operators = [[[0.5, 0], [0.01, 0.6]], [[0.5, 0], [-0.01, 0.6]]]
    process = pk.GeneralisedProcess(operators, [1, 0.1], ones=[1, 0])
    with pytest.raises(pk.ProbekitError, match="not a valid process"):
        process.sample(5, 500)
    with pytest.raises(pk.ProbekitError, match="not a valid process"):
        process.beliefs([1] * 500)


@pytest.mark.parametrize(
    ("operators", "options", "message"),
    [
        ([[[0.4]], [[0.4]]], {}, "no eigenvalue 1"),
        ([[[1.2]], [[-0.2]]], {}, "probability -0.2"),
        ([np.eye(2)], {}, "no unique choice of initial"),
        (pk.mess3().transitions, {"ones": [1, 2, 3]}, "does not leave ones unchanged"),
        (pk.mess3().transitions, {"ones": [1, 1]}, "2 entries for 3 states"),
        (pk.mess3().transitions, {"initial": [1, -1, 0]}, "initial @ ones is 0"),
        (pk.mess3().transitions, {"floor": 1e-6}, "give initial= and ones="),
        (pk.mess3().transitions, {"floor": 0}, "floor must be"),
        ([[[1e300]]], {}, "overflow"),
    ],
)
def test_invalid_processes_are_refused(operators, options, message):
    with pytest.raises(pk.ProbekitError, match=message):
        pk.GeneralisedProcess(operators, **options)
