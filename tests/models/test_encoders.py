"""Hugging Face models that look both ways, and the fresh twins of any Hugging Face model."""

import pytest
import torch
import transformers

import probekit as pk
from probekit.models.causality import check_causal
from probekit.models.twins import on_demand
from tests.models.modules import built
from tests.models.test_hugging_face import CONFIGS, IDS, language_model

pytestmark = pytest.mark.filterwarnings("ignore::probekit.ProbekitWarning")
SIZES = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 8, "hidden_dim": 8, "max_position_embeddings": 12}


def encoder(kind="bert", auto=transformers.AutoModelForMaskedLM):
    return built(auto.from_config, transformers.AutoConfig.for_model(kind, **SIZES)).eval()


@pytest.mark.parametrize(
    ("kind", "auto", "context"),
    [
        ("bert", transformers.AutoModelForMaskedLM, 12),
        ("distilbert", transformers.AutoModel, 12),
        ("roberta", transformers.AutoModelForTokenClassification, 10),
    ],
)
def test_an_encoder_is_read_as_transformers_reads_it(kind, auto, context):
    network = encoder(kind, auto)
    model = pk.wrap(network)
    expected = network(IDS, output_hidden_states=True).hidden_states[1:]
    torch.testing.assert_close(tuple(model.activations(IDS).values()), expected)
    assert model.sees_later_tokens and not model.has_logits and model.context == context
    check_causal(model, IDS, model.default_sites)
    model.activations(torch.full((1, context), 5))
    with pytest.raises((IndexError, RuntimeError)):
        network(torch.full((1, context + 1), 5))


def test_beliefs_are_read_by_prefix_and_a_masked_head_predicts_nothing():
    network, tokens = encoder(), torch.tensor([[0, 1, 2, 2]])
    model = pk.wrap(network, token_ids=[3, 4, 5]).for_process(pk.mess3())
    logits, found = model.run(tokens, "blocks.1.hook_resid_post")
    alone = network.bert(tokens[:, :2] + 3).last_hidden_state[:, -1]
    torch.testing.assert_close(found["blocks.1.hook_resid_post"][:, 1], alone)
    assert logits is None and model.untrained(0).reading == "by prefix"


def test_an_encoder_inside_a_module_of_the_users_own_is_known_too():
    class Own(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = encoder()

        def forward(self, ids):
            return self.inner(ids).logits

    model = pk.wrap(Own())
    assert not model.causal and not model.has_logits


@pytest.mark.parametrize("kind", ["bert", *CONFIGS])
def test_a_fresh_twin_is_drawn_as_a_new_network_is(kind):
    new = encoder() if kind == "bert" else language_model(kind)
    trained = type(new)(new.config)
    for weight in trained.parameters():
        torch.nn.init.constant_(weight, 7)
    model, state = pk.wrap(trained), torch.get_rng_state()
    first, again, other = (model.reinitialised(seed).network for seed in (0, 0, 1))
    assert model.has_fresh_twins and torch.equal(state, torch.get_rng_state())
    assert all(weight.eq(7).all() for weight in trained.parameters())
    torch.testing.assert_close(first.state_dict(), again.state_dict())
    assert not torch.equal(first.get_input_embeddings().weight, other.get_input_embeddings().weight)
    for (name, ours), theirs in zip(first.named_parameters(), new.parameters(), strict=True):
        assert 0.6 * theirs.norm() <= ours.norm() <= 1.6 * theirs.norm(), name


def test_the_fresh_twin_of_a_large_model_is_no_second_copy(monkeypatch):
    monkeypatch.setattr(on_demand, "LARGE_BYTES", 0)
    config = transformers.GPT2Config(**SIZES | {"hidden_size": 256, "n_inner": 4096})
    new = built(transformers.GPT2LMHeadModel, config)
    model = pk.wrap(new)
    twin = model.reinitialised(0)
    assert twin.n_parameters < model.n_parameters / 4
    assert torch.equal(twin.logits(IDS), twin.logits(IDS))
    for name in ("0.mlp.c_fc", "1.mlp.c_proj"):  # GPT-2 makes the second smaller
        ours, theirs = (n.transformer.h.get_submodule(name).weight for n in (twin.network, new))
        assert ours.shape == theirs.shape and abs(ours.std() / theirs.std() - 1) < 0.02
