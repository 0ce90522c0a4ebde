import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import entropy

import probekit as pk


@pytest.mark.parametrize("seed", range(3))
def test_prefixes_and_optimal_loss_match_brute_force(sum_over_paths, seed):
    process = pk.random_hmm(3, 3, sparsity=0.7, seed=seed)
    block_entropies = []
    for length in range(1, 5):
        words = np.array(list(itertools.product(range(3), repeat=length)))
        joint = np.array([sum_over_paths(process.transitions, process.initial, w) for w in words])
        chances = joint.sum(axis=1)
        possible, found = chances > 0, process.prefixes(length)
        assert_array_equal(found.tokens, words[possible])
        assert_allclose(found.probabilities, chances[possible], rtol=1e-12)
        assert_allclose(found.beliefs, joint[possible] / chances[possible, None], atol=1e-12)
        block_entropies.append(entropy(chances))
    assert_allclose(process.optimal_loss(3), np.diff(block_entropies), atol=1e-12)


@pytest.mark.parametrize(
    "process",
    [pk.rrxor(), pk.z1r(), pk.HMM.from_matrices([[0, 1], [0.5, 0.5]], np.eye(2), [1, 0])],
    ids=["rrxor", "z1r", "own first step"],
)
def test_walking_the_belief_graph_is_filtering(process):
    graph, tokens = process.belief_graph(), process.sample(200, 12).tokens
    beliefs, chances = process.beliefs(tokens), np.exp(process.log_prob(tokens))
    node = np.zeros(200, int)
    for t, token in enumerate(tokens.T):
        assert_allclose(graph.probabilities[node, token], chances[:, t])
        node = graph.successors[node, token]
        assert_allclose(graph.beliefs[node], beliefs[:, t], atol=1e-10)
    assert_array_equal(graph.successors < 0, graph.probabilities == 0)


def test_endless_enumerations_are_refused():
    with pytest.raises(pk.ProbekitError, match="perhaps infinitely many"):
        pk.mess3().belief_graph(max_beliefs=50)
    wide = pk.random_hmm(2, 1000, sparsity=0)
    for method in (wide.prefixes, wide.optimal_loss):
        with pytest.raises(pk.ProbekitError, match="shorter length"):
            method(10)
