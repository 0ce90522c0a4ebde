import numpy as np
import pytest
import torch

import probekit as pk
from probekit.models.edit import Edit

MESS3 = pk.mess3()


@pytest.mark.parametrize("process", [MESS3, pk.belief_net_process(9, n_states=6)], ids=repr)
def test_it_is_the_exact_filter_of_its_process(process):
    network, batch = pk.BeliefNet.from_process(process, dtype=torch.float64), process.sample(8, 50)
    tokens = torch.tensor(batch.tokens)
    np.testing.assert_allclose(network.beliefs(tokens).detach(), batch.beliefs, atol=1e-12)
    np.testing.assert_allclose(network(tokens).exp().detach(), batch.next_token, atol=1e-12)
    np.testing.assert_allclose(network.to_process().transitions, process.transitions, atol=1e-12)


def test_its_gradient_is_right():
    network, tokens = (
        pk.BeliefNet(3, 4, seed=0).double(),
        torch.tensor([[0, 3, 1, 1], [2, 2, 0, 3]]),
    )
    names, weights = zip(*network.named_parameters(), strict=True)

    def run(*values):
        return torch.func.functional_call(network, dict(zip(names, values, strict=True)), tokens)

    assert torch.autograd.gradcheck(run, weights)


def test_impossible_tokens_leave_outputs_and_gradients_finite():
    network = pk.BeliefNet.from_process(pk.HMM.from_matrices([[0, 1], [1, 0]], np.eye(2, 3)))
    outputs = network(torch.tensor([[0, 0, 2, 2, 1, 1]]))
    outputs.sum().backward()
    assert outputs.isfinite().all()
    assert all(weight.grad.isfinite().all() for weight in network.parameters())


def test_a_process_that_emits_on_its_transitions_is_refused():
    with pytest.raises(pk.ProbekitError, match="only on the state it reaches"):
        pk.BeliefNet.from_process(pk.rrxor())


def test_it_trains_and_saves_like_any_model(tmp_path):
    model, tokens = pk.BeliefNet(3, 3, seed=0).as_model(), MESS3.sample(4, 30).tokens
    history = pk.train(model, MESS3, 150, length=10, learning_rate=0.2, checkpoints=0)
    assert history.kl < history.table["kl"].iloc[0] / 20
    loaded = pk.load(model.save(tmp_path / "filter"))
    torch.testing.assert_close(loaded.logits(tokens), model.logits(tokens), rtol=0, atol=0)


def test_an_edited_posterior_carries_forward():
    model, tokens = pk.BeliefNet.from_process(MESS3).as_model(), MESS3.sample(5, 9).tokens
    belief = [0.1, 0.2, 0.7]
    edit = Edit("posterior", lambda x: torch.tensor(belief).expand_as(x), 3, 4)
    edited = model.run(tokens, ["posterior"], [edit]).activations["posterior"]
    np.testing.assert_allclose(edited[:, 4:], MESS3.beliefs(tokens[:, 4:], belief), atol=1e-6)


def test_the_exact_filter_probes_perfectly_and_compares_as_itself():
    model = pk.BeliefNet.from_process(MESS3).as_model()
    assert pk.probe(model, MESS3, length=6).table.loc["posterior", "r2"] > 1 - 1e-6
    assert pk.compare(model, model.copy(), MESS3, length=6).table is not None


def test_the_bare_module_can_be_probed():
    result = pk.probe(pk.BeliefNet.from_process(MESS3), MESS3, length=6)
    assert result.table.at["posterior", "r2"] > 0.9999 and result.kl < 1e-6
