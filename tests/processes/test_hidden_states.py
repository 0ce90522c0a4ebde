import dataclasses
import pickle

import numpy as np
import pytest
from scipy.stats import chisquare

import probekit as pk

PROCESSES = [
    pk.wing(0.6, 0.4),
    pk.rrxor(),
    pk.HMM.from_matrices([[0.7, 0.3], [0.4, 0.6]], [[0.9, 0.1], [0.3, 0.7]], [0.2, 0.8]),
    pk.mixture([pk.even(), pk.golden_mean()], [0.3, 0.7], switch_rate=0.3),
    pk.product([pk.even(), pk.simple_nonunifilar()]),
]


@pytest.mark.parametrize("process", PROCESSES, ids=lambda process: process.name)
def test_tokens_and_states_have_the_exact_joint_distribution(process):
    joint = np.einsum("ai,bij,cjk->abcijk", process.first, *[process.transitions] * 2)
    batch = process.sample(50_000, 3)
    cells = np.ravel_multi_index((*batch.tokens.T, *batch.states.T), joint.shape)
    counts, possible = np.bincount(cells, minlength=joint.size), joint.ravel() > 0
    assert not counts[~possible].any()
    assert chisquare(counts[possible], 50_000 * joint.ravel()[possible]).pvalue > 1e-4


def test_states_are_drawn_on_request_and_depend_on_the_seed_alone():
    process = pk.mess3()
    batch = process.sample(20, 30, seed=4)
    assert callable(batch._states)
    assert (pickle.loads(pickle.dumps(batch)).states == batch.states).all()
    assert (process.sample_states(batch.tokens, seed=4) == batch.states).all()
    assert (process.sample_states(batch.tokens, seed=5) != batch.states).any()
    assert batch.states is batch.states
    assert (
        list(vars(batch)) == list(dataclasses.asdict(batch)) == ["tokens", "beliefs", "next_token"]
    )
    assert process.sample_states([0, 1]).shape == (2,)


def test_a_state_that_underflowed_can_be_the_true_one():
    coins = pk.HMM.from_matrices(np.eye(2), [[1, 0], [0.01, 0.99]], [0.5, 0.5])
    for process in (coins, pk.product([coins, coins])):
        states = process.sample_states([0] * 400 + [process.n_symbols - 1])
        assert (states == process.n_states - 1).all()


def test_a_groups_state_is_its_running_product():
    batch = pk.group("C5").sample(4, 9)
    assert (batch.states == batch.tokens.cumsum(axis=1) % 5).all()


def test_states_follow_a_forced_switch():
    either = pk.mixture([pk.mess3(0.2, 1), pk.mess3(0.3, 1)], switch_rate=0.01)
    batch = either.sample_with_switch(30, 8, position=3)
    assert (batch.states == 3 * batch.components + batch.tokens).all()


def test_generalised_processes_have_none():
    process = pk.bloch_walk()
    assert process.sample(2, 3).states is None
    for compose in (pk.mixture, pk.product):
        assert compose([process, pk.mess3()]).sample(2, 3).states is None
    with pytest.raises(pk.ProbekitError, match="no hidden states"):
        pk.bloch_walk().sample_states([0, 1])
