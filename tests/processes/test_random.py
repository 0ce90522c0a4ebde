import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import probekit as pk


@given(st.integers(1, 20), st.integers(1, 20), st.floats(0, 1), st.integers(0, 10**6))
def test_every_state_and_symbol_occurs_at_any_sparsity(n_states, n_symbols, sparsity, seed):
    process = pk.random_hmm(n_states, n_symbols, sparsity=sparsity, seed=seed)
    assert process.transitions.shape == (n_symbols, n_states, n_states)
    assert (process.initial > 0).all()
    assert (process.first_token > 0).all()
    assert_allclose(process.initial @ process.transitions.sum(axis=0), process.initial)


@pytest.mark.parametrize("sparsity", [0, 0.5, 0.95])
def test_sparsity_is_the_share_of_zeros(sparsity):
    assert (pk.random_hmm(20, 10, sparsity=sparsity).transitions == 0).mean() == sparsity


@pytest.mark.parametrize("make", [lambda **k: pk.random_hmm(5, 4, **k), pk.belief_net_process])
def test_the_seed_decides_the_process(make):
    first, again, other = (make(seed=seed).transitions for seed in (1, 1, 2))
    assert_array_equal(first, again)
    assert (first != other).any()


@pytest.mark.parametrize(("n_symbols", "published"), [(128, 1.368), (32, 0.737)])
def test_the_belief_net_process_is_as_predictable_as_the_papers_draw(n_symbols, published):
    losses = []
    for seed in range(4):
        process = pk.belief_net_process(n_symbols, seed=seed)
        losses.append(-process.log_prob(process.sample(20, 256).tokens)[:, 1:].mean())
        assert (np.diag(process.matrices[0], 1) >= 0.9).all()
    assert np.mean(losses) == pytest.approx(published, abs=0.12)


@pytest.mark.parametrize("size", [(0, 2), (2, 2.0), (10**9, 2), (2, 10**12)])
def test_bad_sizes_are_refused_before_allocating(size):
    with pytest.raises(pk.ProbekitError):
        pk.random_hmm(*size)
    with pytest.raises(pk.ProbekitError):
        pk.belief_net_process(size[1], n_states=size[0])
