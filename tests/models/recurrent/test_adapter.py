import json

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import probekit as pk
from probekit.models.edit import Edit
from probekit.models.recurrent import Recurrent
from probekit.models.recurrent.layer_names import LAYERS

MESS3 = pk.mess3()
TOKENS = MESS3.sample(3, 150).tokens  # longer than two chunks
SMALL = {"d_model": 8, "d_state": 4}


class Leaky(pk.RecurrentLayer):
    def __init__(self, d_model, d_state, keep=0.9):
        super().__init__(d_model, d_state)
        self.keep, self.drive = keep, nn.Linear(d_model, d_state)

    def step(self, h, x):
        return self.keep * h + self.drive(x)


@pytest.mark.parametrize("layer", ["linear", "token_gated", "state_gated", "negative_mamba"])
def test_preparing_each_token_once_changes_neither_logits_nor_gradients(layer):
    model, ids = pk.recurrent(MESS3, layer, **SMALL), torch.tensor(TOKENS[:, :9])
    stack = model.network.double()
    x = stack.embed(ids.T)
    expected = stack.head(x + stack.layers[0](stack.norms[0](x))[0]).transpose(0, 1)
    found = model.forward(ids).logits
    torch.testing.assert_close(found, expected)
    gradients = (
        torch.autograd.grad(logits.square().sum(), stack.parameters())
        for logits in (found, expected)
    )
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("layer", [*LAYERS, Leaky])
def test_every_layer_trains_on_next_tokens_then_saves_and_loads(layer, tmp_path):
    model = pk.recurrent(MESS3, layer, **SMALL)
    history = pk.train(model, MESS3, 25, length=4, learning_rate=0.03, checkpoints=0)
    assert history.kl < history.table["kl"].iloc[0] / 2
    loaded = pk.load(model.save(tmp_path / "model"))
    assert torch.equal(loaded.logits(TOKENS[:, :9]), model.logits(TOKENS[:, :9]))
    assert (loaded.training_length, loaded.name) == (4, model.name)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_state_can_be_read_and_an_edit_to_it_carries_forward(layer):
    model, site, tokens = pk.recurrent(MESS3, layer, n_layers=2, **SMALL), "blocks.1.state", TOKENS
    clean = model.run(tokens, [site])
    torch.testing.assert_close(clean.logits, model.logits(tokens), atol=1e-4, rtol=1e-4)
    edited = model.run(tokens, [site], [Edit(site, lambda h: h + 1, 63, 64)])
    change = edited.activations[site] - clean.activations[site]
    assert not change[:, :63].any()
    torch.testing.assert_close(change[:, 63], torch.ones_like(change[:, 63]))
    assert (edited.logits - clean.logits)[:, 64].abs().max() > 1e-4


def test_the_stack_is_as_documented_however_it_is_cut_in_time():
    model = pk.recurrent(MESS3, "mamba", n_layers=2, **SMALL)
    network = model.network
    x = network.embed(torch.tensor(TOKENS.T))
    first = x + network.layers[0](network.norms[0](x))[0]
    second = F.gelu(first) + network.layers[1](network.norms[1](F.gelu(first)))[0]
    found = model.activations(TOKENS)
    torch.testing.assert_close(found["blocks.0.hook_resid_post"], first.transpose(0, 1))
    torch.testing.assert_close(found[model.final_site], second.transpose(0, 1))
    torch.testing.assert_close(
        model.logits(TOKENS), F.linear(found[model.final_site], *model.unembedding())
    )


def test_an_edit_to_a_state_decays_as_the_users_step_says():
    model, site = pk.recurrent(MESS3, Leaky, keep=0.5, **SMALL), "blocks.0.state"
    edited = model.run(TOKENS, [site], [Edit(site, lambda h: h + 1, 2, 3)]).activations[site]
    change = edited - model.activations(TOKENS, site)[site]
    assert change[0, :6, 0].tolist() == pytest.approx([0, 0, 1, 0.5, 0.25, 0.125], abs=1e-5)


def test_an_edit_to_the_residual_stream_covers_its_positions_and_no_others():
    model = pk.recurrent(MESS3, "gru", **SMALL)
    edited = model.run(TOKENS, edits=[Edit(model.final_site, torch.zeros_like, 60, 130)]).logits
    expected = model.logits(TOKENS)
    expected[:, 60:130] = model.unembedding()[1]
    torch.testing.assert_close(edited, expected)


def test_seeds_set_the_weights_and_leave_the_users_random_state_alone():
    before = torch.get_rng_state()
    first, second = (pk.recurrent(MESS3, "tanh", seed, **SMALL) for seed in (0, 1))
    assert torch.equal(first.reinitialised(1).logits(TOKENS), second.logits(TOKENS))
    assert not torch.equal(first.logits(TOKENS), second.logits(TOKENS))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("options", "size"),
    [({}, 7), ({"d_state": 5}, 5), ({"nonlinearity": "max"}, 8)],
)
def test_a_dense_state_is_as_wide_as_the_model_unless_it_is_told_otherwise(options, size):
    model = pk.recurrent(MESS3, "linear", d_model=7, **options)
    assert model.activations([0], "blocks.0.state")["blocks.0.state"].shape[-1] == size


def test_a_checkpoint_of_an_undefined_layer_says_what_to_define():
    architecture = json.loads(json.dumps(pk.recurrent(MESS3, Leaky).architecture()))
    with pytest.raises(pk.ProbekitError, match=r"'Elsewhere'\. Define or import"):
        Recurrent.from_architecture(architecture | {"layer": "custom:Elsewhere"})


@pytest.mark.parametrize(
    ("layer", "options", "message"),
    [
        ("mamba2", {}, "Did you mean"),
        (nn.GRU, {}, "subclass of RecurrentLayer"),
        ("gru", {"nonlinearity": "relu"}, "no choice of nonlinearity"),
        ("linear", {"nonlinearity": "rleu"}, "Did you mean 'relu'"),
        ("linear", {"nonlinearity": "max", "d_state": 5}, "even"),
        ("gru", {"n_layer": 2}, "Did you mean 'n_layers'"),
        ("gru", {"d_model": 0}, "at least 1"),
        ("deltanet", {"d_state": 24}, "divides"),
        ("mamba3", {"d_state": 5}, "even"),
        ("tanh", {"legacy": True}, "Unknown option"),
        ("tanh", {"output_matrix": "yes"}, "true or false"),
        ("deltaproduct", {"n_updates": 0}, "at least 1"),
        ("aussm", {"d_model": 4096, "d_state": 4096}, "past the limit"),
    ],
)
def test_bad_input_is_refused(layer, options, message):
    with pytest.raises(pk.ProbekitError, match=message):
        pk.recurrent(MESS3, layer, **options)


def test_choosing_the_default_sites_changes_no_activation(tmp_path):
    model, tokens = pk.recurrent(pk.mess3(), n_layers=2, d_model=4), [[0, 2, 1]]
    chosen = pk.load(model.save(tmp_path / "model.safetensors"), sites=["blocks.1.state"])
    torch.testing.assert_close(chosen.run(tokens, model.sites), model.run(tokens, model.sites))
