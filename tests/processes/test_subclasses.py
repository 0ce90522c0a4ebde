import numpy as np
import pytest

import probekit as pk


class ByRules(pk.Process):
    """An HMM written with the public methods alone."""

    def __init__(self, hmm):
        self.symbols, self.initial, self.matrices = hmm.symbols, hmm.initial, hmm.transitions

    def next_token_from(self, beliefs):
        return beliefs @ self.matrices.sum(axis=2).T

    def next_belief_from(self, beliefs, tokens):
        joint = np.einsum("ni,nij->nj", beliefs, self.matrices[tokens])
        assert joint.any(axis=1).all()
        return joint / joint.sum(axis=1, keepdims=True)


class ByLoops(pk.Process):
    """The same, by a filter and a sampler of its own."""

    def __init__(self, hmm):
        self.name, self.symbols, self.states = hmm.name, hmm.symbols, hmm.states
        self.initial, self.hmm = hmm.initial, hmm

    def next_token_from(self, beliefs):
        return self.hmm.next_token_from(beliefs)

    def _filter(self, tokens, start):
        return self.hmm._filter(tokens, start)

    def _draw(self, uniform):
        return self.hmm._draw(uniform)


@pytest.mark.parametrize("kind", [ByRules, ByLoops])
def test_a_subclass_agrees_with_the_hmm_that_it_imitates(kind):
    hmm = pk.rrxor()
    process, batch = kind(hmm), hmm.sample(50, 9)
    assert (process.sample(50, 9).tokens == batch.tokens).all()
    for found, expected in [
        (process.sample(50, 9).beliefs, batch.beliefs),
        (process.log_prob(batch.tokens), hmm.log_prob(batch.tokens)),
        (process.next_belief_from(batch.beliefs[:, 3], batch.tokens[:, 4]), batch.beliefs[:, 4]),
        (process.optimal_loss(6), hmm.optimal_loss(6)),
    ]:
        np.testing.assert_allclose(found, expected, atol=1e-12)
    assert len(process.belief_graph()) == 36
    assert process.shift_invariant
    assert process.sample(1, 1).states is None
    with pytest.raises(pk.ProbekitError, match="position 1 has probability 0"):
        kind(pk.golden_mean()).beliefs([0, 0, 1])


def test_defaults_are_worked_out():
    process = ByRules(pk.HMM(pk.z1r().transitions, [1, 0, 0]))
    assert (process.name, process.states) == ("ByRules", ("0", "1", "2"))
    assert not process.shift_invariant


@pytest.mark.parametrize(
    ("method", "replacement", "message"),
    [
        ("next_belief_from", lambda self, b, z: b / 2, "next_belief_from returned.*distribution"),
        ("next_belief_from", lambda self, b, z: b[0], "returned shape"),
        ("next_token_from", lambda self, b: 2 * b, "next_token_from returned"),
        ("next_belief_from", pk.Process.next_belief_from, "Define next_belief_from"),
    ],
)
def test_a_faulty_rule_is_named(method, replacement, message):
    with pytest.raises(pk.ProbekitError, match=message):
        type("Faulty", (ByRules,), {method: replacement})(pk.mess3()).sample(4, 3)


def test_a_subclass_can_be_trained_on_and_probed_but_not_saved(tmp_path):
    process = ByRules(pk.mess3())
    model = pk.recurrent(process, "gru")
    pk.train(model, process, steps=3, length=6, progress=False)
    ours, theirs = (pk.probe(model, p, progress=False) for p in (process, pk.mess3()))
    assert list(ours.table["r2"]) == pytest.approx(list(theirs.table["r2"]))
    with pytest.raises(pk.ProbekitError, match="no file format for a ByRules"):
        process.save(tmp_path / "p.json")
