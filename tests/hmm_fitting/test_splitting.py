from itertools import islice

import numpy as np
import pytest

import probekit as pk
from probekit.data.corpus import Corpus
from probekit.hmm_fitting.forward_backward import Tables, mean_loss
from probekit.hmm_fitting.splitting import reuse_idle_states, split_rounds
from probekit.hmm_fitting.states import readable_order
from probekit.hmm_fitting.updates import baum_welch


@pytest.mark.parametrize("n_states", [2, 3, 40])
def test_a_move_shares_counts_out_and_loses_none(n_states):
    rng = np.random.default_rng(0)
    counts = Tables(*map(rng.random, [n_states, (n_states, n_states), (n_states, 5)]))
    for _ in range(10):
        moved = reuse_idle_states(counts, rng)
        assert [table.sum() for table in moved] == pytest.approx([table.sum() for table in counts])
        np.testing.assert_allclose(moved.emission.sum(axis=0), counts.emission.sum(axis=0))
        assert all((table >= 0).all() for table in moved)


def test_splitting_leaves_an_optimum_that_baum_welch_cannot():
    # In the cycle 0 1 2 3, one state emits both 0 and 2, and another is never used.
    corpus = Corpus.of([np.roll(np.tile(np.arange(4), 10), shift) for shift in range(40)])
    stuck = Tables(
        np.array([0.5, 0.25, 0.25, 0]),
        np.array([[0, 0.5, 0.5, 0], [1, 0, 0, 0], [1, 0, 0, 0], [1, 0, 0, 0]]),
        np.array([[0.5, 0, 0.5, 0], [0, 1, 0, 0], [0, 0, 0, 1], [0.25] * 4]),
    )
    *_, (_, plain_loss) = islice(baum_welch(stuck, corpus), 30)
    rounds = list(islice(split_rounds(stuck, corpus, corpus, np.random.default_rng(0)), 10))
    assert plain_loss == pytest.approx(np.log(2))
    assert mean_loss(rounds[-1][0], corpus) < 0.01
    assert np.diff([loss for _, loss in rounds]).max() <= 0


def test_the_default_fit_reaches_the_true_filter_where_the_plain_recipe_stops_short():
    process = pk.belief_net_process(12, n_states=20)
    tokens = process.sample(400, 128).tokens
    default, plain = (
        pk.fit_hmm(tokens, 20, symbols=12, restarts=2, split_states=split).against(process)
        for split in (True, False)
    )
    assert default.excess_loss < 0.03
    assert default.excess_loss < plain.excess_loss - 0.01


def test_a_shuffled_cycle_is_put_back_in_order():
    shuffle = np.random.default_rng(0).permutation(12)
    transition = (0.88 * np.roll(np.eye(12), 1, axis=1) + 0.01)[np.ix_(shuffle, shuffle)]
    order = readable_order(transition, np.full(12, 1 / 12))
    assert set(np.diff(shuffle[order]) % 12) == {1}
