"""probekit's transformer, and live models, against transformer-lens's own forward pass."""

import pytest
import torch
from transformer_lens.config import TransformerBridgeConfig
from transformer_lens.model_bridge import TransformerBridge

import probekit as pk
from probekit.models.checkpoints.loading import as_model
from probekit.models.devices import seeded
from probekit.models.model import Edit
from tests.models.hooked_reference import tokens_for

TOKENS = tokens_for()
SIZES = {"n_layers": 2, "d_model": 16, "d_head": 4, "n_heads": 4, "d_mlp": 8, "n_ctx": 7}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"attn_only": True, "normalization_type": None},
        {"positional_embedding_type": "shortformer", "act_fn": "solu_ln", "final_rms": True},
        {"positional_embedding_type": "rotary", "rotary_dim": 2, "normalization_type": "RMSPre"},
        {"positional_embedding_type": "rotary", "rotary_base": 50, "normalization_type": "RMS"},
        {"gated_mlp": True, "act_fn": "silu", "n_key_value_heads": 2, "eps": 0.1},
        {"attention_dir": "bidirectional", "normalization_type": "LNPre", "act_fn": "gelu_new"},
    ],
    ids=str,
)
def test_the_walk_equals_the_native_forward(options):
    model = pk.transformer(pk.mess3(), **SIZES, **options)
    with seeded(0):
        for parameter in model.network.parameters():
            parameter.data.add_(0.2 * torch.randn_like(parameter))
    torch.testing.assert_close(model.logits(TOKENS), model.network(TOKENS))
    live = as_model(model.network)
    assert live.sites == model.sites
    torch.testing.assert_close(live.run(TOKENS, live.sites), model.run(TOKENS, model.sites))
    edits = [Edit("blocks.1.hook_resid_pre", torch.neg, 2, 4)]
    torch.testing.assert_close(live.run(TOKENS, (), edits), model.run(TOKENS, (), edits))


@pytest.mark.parametrize(
    "options",
    [
        {"n_key_value_heads": 3},
        {"window_size": 3},
        {"attn_types": ["local"], "window_size": 3},
        {"rotary_dim": 3, "positional_embedding_type": "rotary"},
        {"n_ctx": 16_384, "n_layers": 200},
        {"n_head": 2},
    ],
    ids=str,
)
def test_options_that_do_not_fit_are_refused(options):
    with pytest.raises(pk.ProbekitError, match=next(iter(options))):
        pk.transformer(pk.mess3(), **options)


@pytest.fixture
def bridge():
    with seeded(0):
        config = TransformerBridgeConfig(**SIZES, d_vocab=3, act_fn="relu")
        return TransformerBridge.boot_native(config)


def test_a_bridge_is_read_as_its_own_cache_reads_it(bridge):
    bridge.add_hook("blocks.0.hook_resid_post", lambda x, hook: 2 * x, is_permanent=True)
    logits, cache = bridge.run_with_cache(TOKENS)
    model = as_model(bridge)
    for adapter in (model, model.copy()):
        outputs = adapter.run(TOKENS, model.sites)
        torch.testing.assert_close(outputs.logits, logits)
        torch.testing.assert_close(outputs.activations, {site: cache[site] for site in model.sites})
    assert len(model.sites) == 7
    assert "blocks.0.hook_resid_mid" not in model.editable_sites


def test_probing_a_bridge_leaves_it_as_it_was(bridge):
    def hooks():
        return [[*part._forward_hooks, *part._forward_pre_hooks] for part in bridge.modules()]

    before, its_own_hooks = bridge(TOKENS), hooks()
    table = pk.probe(bridge, pk.mess3(), length=6, progress=False).table
    assert list(table.index) == ["blocks.0.hook_resid_post", "blocks.1.hook_resid_post", "concat"]
    assert (table["r2"] != table["untrained_r2"]).all()
    assert torch.equal(bridge(TOKENS), before)
    assert hooks() == its_own_hooks
