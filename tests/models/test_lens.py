"""Live transformer-lens models, against their own hooks."""

import pytest
import torch
from transformer_lens.config import TransformerBridgeConfig
from transformer_lens.model_bridge import TransformerBridge

import probekit as pk
from probekit.models.checkpoints.loading import as_model
from probekit.models.devices import seeded
from tests.models.hooked_reference import tokens_for

TOKENS = tokens_for()
SIZES = {"n_layers": 2, "d_model": 16, "d_head": 4, "n_heads": 4, "d_mlp": 8, "n_ctx": 7}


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
