import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import probekit as pk

seeds = st.integers(0, 10**6)


def assert_close(found, expected):
    assert_allclose(found, expected, rtol=0, atol=1e-12)


def target(process, name, tokens):
    return process.belief_targets()[name](process.beliefs(tokens))


def coin(heads):
    return pk.HMM([[[1 - heads]], [[heads]]])


@pytest.fixture(scope="module")
def random_matrices(random_rows):
    """Transition, emission and start, for an HMM whose first step has its own operator."""

    def matrices(rng, size, n_symbols):
        shapes = (size, size), (size, n_symbols), (1, size)
        transition, emission, [start] = (random_rows(rng, *shape) for shape in shapes)
        return transition, emission, start

    return matrices


@given(seeds, st.sampled_from([0, 0.2, 1]))
def test_a_mixture_matches_the_sum_over_its_hidden_paths(random_matrices, seed, rate):
    rng, weights = np.random.default_rng(seed), [0.3, 0.7]
    parts = [random_matrices(rng, size, 3) for size in (2, 3)]
    process = pk.mixture([pk.HMM.from_matrices(*part) for part in parts], weights, switch_rate=rate)
    tokens = process.sample(1, 4, seed=seed).tokens[0]

    hidden = [(0, 0), (0, 1), (1, 0), (1, 1), (1, 2)]  # (component, state)
    joint = np.zeros(5)
    for path in itertools.product(hidden, repeat=4):
        chance = 1
        for t, (k, state) in enumerate(path):
            transition, emission, start = parts[k]
            afresh = weights[k] * start[state]
            stay = transition[path[t - 1][1], state] if t and path[t - 1][0] == k else 0
            chance *= emission[state, tokens[t]] * (
                rate * afresh + (1 - rate) * stay if t else afresh
            )
        joint[hidden.index(path[-1])] += chance
    belief = joint / joint.sum()

    assert_close(process.beliefs(tokens)[-1], belief)
    assert_close(process.log_prob(tokens).sum(), np.log(joint.sum()))
    assert_close(target(process, "components", tokens)[-1], [belief[:2].sum(), belief[2:].sum()])
    assert_close(target(process, "component.1.weighted", tokens)[-1], belief[2:])
    with np.errstate(invalid="ignore"):
        assert_close(target(process, "component.1", tokens)[-1], belief[2:] / belief[2:].sum())


@given(seeds)
def test_a_product_filters_each_factor_apart(random_matrices, seed):
    hmm = pk.HMM.from_matrices(*random_matrices(np.random.default_rng(seed), 2, 3))
    factors = [hmm, pk.bloch_walk(), pk.z1r()]
    process = pk.product(factors)
    tokens = process.sample(3, 8, seed=seed).tokens
    own = np.unravel_index(tokens, (3, 4, 2))
    beliefs = [factor.beliefs(z) for factor, z in zip(factors, own, strict=True)]
    joint = np.einsum("nti,ntj,ntk->ntijk", *beliefs).reshape(3, 8, -1)
    assert_close(process.beliefs(tokens), joint)
    log_probs = [factor.log_prob(z) for factor, z in zip(factors, own, strict=True)]
    assert_close(process.log_prob(tokens), sum(log_probs))
    for k in range(3):
        assert_close(target(process, f"factor.{k}", tokens), beliefs[k])
    assert not process.on_simplex
    assert process.symbols[:3] == ("0|0|0", "0|0|1", "0|1|0")


def test_nested_targets_reach_the_innermost_process():
    inner = pk.mixture([pk.mess3(), pk.mess3(0.15, 0.6)])
    process = pk.mixture([pk.product([coin(0.3), inner]), pk.product([coin(0.6), pk.mess3()])])
    tokens = process.sample(4, 10).tokens
    expected = pk.mess3(0.15, 0.6).beliefs(tokens % 3)
    assert_close(target(process, "component.0.factor.1.component.1", tokens), expected)
    assert_close(
        target(process, "component.0.factor.1.components", tokens),
        target(inner, "components", tokens % 3),
    )


def test_a_component_that_is_ruled_out_has_no_belief():
    found = target(pk.mixture([pk.golden_mean(), coin(0.5)]), "component.0", [1, 0, 0, 1])
    assert_array_equal(found, [[1, 0], [0, 1], [np.nan] * 2, [np.nan] * 2])


def test_alphabets_are_matched_by_name():
    left = pk.HMM([[[0.9]], [[0.1]]], symbols="ab")
    right = pk.HMM([[[0.3]], [[0.7]]], symbols="ca")
    process = pk.mixture([left, right])
    assert process.symbols == ("a", "b", "c")
    assert_close(process.first_token, [0.8, 0.05, 0.15])


def test_a_component_that_underflows_comes_back():
    tokens = np.repeat([0, 1], [2000, 2010])
    process = pk.mixture([coin(0.1), coin(0.9)])
    expected = expit(np.log(9) * np.cumsum(2 * tokens - 1))
    assert expected.min() == 0
    assert_close(target(process, "components", tokens)[:, 1], expected)
    evidence = np.logaddexp(*(coin(p).log_prob(tokens).sum() for p in (0.1, 0.9))) - np.log(2)
    assert process.log_prob(tokens).sum() == pytest.approx(evidence, rel=1e-13)


def test_a_generalised_component_that_underflows_comes_back():
    no_threes = pk.HMM([[[0.98]], [[0.01]], [[0.01]]])
    process, tokens = pk.mixture([no_threes, pk.bloch_walk()]), [0] * 3000 + [3, 1]
    assert target(process, "components", tokens)[2999, 1] == 0
    assert_close(target(process, "component.1", tokens)[-1], pk.bloch_walk().beliefs(tokens)[-1])


def test_a_forced_switch_happens_where_it_is_asked_for():
    counter = pk.HMM.from_matrices([[0, 1], [1, 0]], np.eye(2), [1, 0], symbols="ab")
    process = pk.mixture([coin(0), counter, coin(1)], [0.8, 0.2, 0], switch_rate=0.1)
    batch = process.sample_with_switch(400, 6, position=3)
    spelled = {
        ("".join(process.symbols[z] for z in tokens), tuple(active))
        for tokens, active in zip(batch.tokens, batch.components.tolist(), strict=True)
    }
    assert spelled == {("000aba", (0, 0, 0, 1, 1, 1)), ("aba000", (1, 1, 1, 0, 0, 0))}
    assert batch.components[:, 0].mean() == pytest.approx(0.5, abs=0.1)  # as for natural switches
    assert_close(batch.beliefs, process.beliefs(batch.tokens))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pk.mixture([]), "one or more"),
        (lambda: pk.product(pk.mess3()), "list"),
        (lambda: pk.mixture([pk.mess3(), "z1r"]), r"components\[1\]"),
        (lambda: pk.product([pk.group("S3")]), "cannot be composed"),
        (lambda: pk.mixture([pk.mess3()] * 2, [1]), "1 entries for 2"),
        (lambda: pk.mixture([pk.mess3()] * 2, [1, 2]), "weights sums to 3"),
        (lambda: pk.mixture([pk.mess3()], switch_rate=2), "switch_rate"),
        (lambda: pk.product([pk.mess3()] * 40), "past the limit"),
        (lambda: pk.mixture([pk.z1r()]).sample_with_switch(1, 4, position=2), "two components"),
        (lambda: pk.mixture([pk.z1r()] * 2).sample_with_switch(1, 4, position=4), "position"),
    ],
)
def test_bad_compositions_are_refused(make, message):
    with pytest.raises(pk.ProbekitError, match=message):
        make()
