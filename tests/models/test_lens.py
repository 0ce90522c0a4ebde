"""Live transformer-lens models and those handed to it, against its own hooks.

These run under whichever version is installed: `make test-oldest` runs them under 2.18.
"""

import copy
from importlib.metadata import version

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models

import probekit as pk
from probekit.models.devices import seeded
from tests.models.hooked_reference import tokens_for, worst_sum_error

IS_BRIDGE = not version("transformer-lens").startswith(("2.", "3."))
TOKENS = tokens_for()
SIZES = {"n_layers": 2, "d_model": 16, "d_head": 4, "n_heads": 4, "d_mlp": 8, "n_ctx": 7}
HUGGING_FACE = {
    "vocab_size": 3,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
EVERYWHERE = [
    {},
    {"attn_only": True, "normalization_type": None},
    {"positional_embedding_type": "shortformer", "act_fn": "solu_ln", "final_rms": True},
    {"positional_embedding_type": "rotary", "rotary_dim": 2, "normalization_type": "RMSPre"},
    {"positional_embedding_type": "rotary", "rotary_base": 50, "normalization_type": "RMS"},
    {"n_key_value_heads": 2, "eps": 0.1, "attn_scale": 3.0, "act_fn": "gelu", "d_vocab_out": 5},
    {"attention_dir": "bidirectional", "normalization_type": "LNPre", "act_fn": "gelu_new"},
    {"normalization_type": "RMS", "act_fn": "solu_ln"},
    {"attn_only": True, "parallel_attn_mlp": True},
]
NOT_IN_A_BRIDGE = [
    {"positional_embedding_type": "alibi"},
    {"parallel_attn_mlp": True},
    {"window_size": 2, "attn_types": ["global", "local"]},
    {"scale_attn_by_inverse_layer_idx": True},
    {"attn_scale": 1.0},
    {"gated_mlp": True, "act_fn": "silu"},
]


def small(**options):
    model = pk.transformer(pk.mess3(), **SIZES, **options)
    with seeded(0):
        for parameter in model.network.parameters():
            parameter.data.add_(0.2 * torch.randn_like(parameter))
    return model


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


def cached(lens):
    """Its own cache, with each head's output under our name for it."""
    if not IS_BRIDGE:
        lens.set_use_attn_result(True)
    with torch.no_grad():
        logits, cache = lens.run_with_cache(TOKENS)
    if IS_BRIDGE:
        cache.compute_head_results()  # a native bridge has no hook_result
    else:
        lens.set_use_attn_result(False)
    found = dict(cache.items())
    for name in [name for name in found if name.endswith("hook_result")]:
        found |= {f"{name}.{head}": x for head, x in enumerate(found[name].unbind(2))}
    return logits, found


@pytest.mark.parametrize("options", EVERYWHERE + NOT_IN_A_BRIDGE, ids=str)
def test_ours_the_exported_model_and_its_wrapper_agree(options):
    ours = small(**options)
    if IS_BRIDGE and options in NOT_IN_A_BRIDGE:
        with pytest.raises(pk.ProbekitError, match=next(iter(options))):
            ours.to_transformer_lens()
        return
    lens = ours.to_transformer_lens()
    live = pk.wrap(lens)
    assert set(live.sites) == set(ours.sites)
    assert live.missing_components is None
    logits, cache = cached(lens)
    for model in (ours, live):
        outputs = model.run(TOKENS, ours.sites[:-1])
        close(tuple(outputs), (logits, {site: cache[site] for site in ours.sites[:-1]}))
        patterns = {f"blocks.{i}": cache[f"blocks.{i}.attn.hook_pattern"] for i in range(2)}
        close(model.attention(TOKENS), patterns)
        assert worst_sum_error(model, TOKENS) < 1e-5
    close(live.unembedding(), ours.unembedding())

    middles = {site for site in ours.sites if site.endswith("_mid") and IS_BRIDGE}
    assert set(live.editable_sites) == set(ours.sites) - middles
    edits = [pk.Edit(site, torch.neg, i % 4, 5) for i, site in enumerate(live.editable_sites)]
    close(live.run(TOKENS, ours.sites, edits), ours.run(TOKENS, ours.sites, edits))


def test_handing_over_keeps_the_precision_and_the_random_state():
    ours, state = pk.transformer(pk.mess3(), **SIZES, gated_mlp=True), torch.get_rng_state()
    ours.network.double()
    close(ours.to_transformer_lens()(TOKENS), ours.logits(TOKENS))
    assert torch.equal(torch.get_rng_state(), state)


def test_what_cannot_be_handed_over_is_refused():
    with pytest.raises(pk.ProbekitError, match="cannot be handed"):
        pk.recurrent(pk.mess3(), "gru").to_transformer_lens()
    diverged = small()
    diverged.network.head.weight.data[0, 0] = torch.nan
    with pytest.raises(pk.ProbekitError, match="finite"):
        diverged.to_transformer_lens()


@pytest.fixture
def lens():
    return small().to_transformer_lens()


def test_the_users_hooks_run_and_the_sum_that_they_break_is_refused(lens):
    lens.add_hook("blocks.0.hook_resid_post", lambda x, hook: 2 * x, is_permanent=True)
    lens.add_hook("blocks.1.hook_attn_out", lambda x, hook: x.tanh(), is_permanent=True)
    logits, cache = cached(lens)
    model = pk.wrap(lens)
    sites = [site for site in model.sites if site != model.final_site]
    for adapter in (model, model.copy()):
        outputs = adapter.run(TOKENS, sites)
        close(tuple(outputs), (logits, {site: cache[site] for site in sites}))
    assert {"blocks.0.head.3", "blocks.1.attn"} <= model.components.keys()
    assert "heads of blocks.1 " in model.missing_components
    with pytest.raises(pk.ProbekitError, match="not the sum"):
        model.components_before("blocks.1.hook_resid_post")


def test_an_untrained_twin_has_heads_of_its_own(lens):
    model = pk.wrap(lens)
    twin = model.untrained(0)
    assert worst_sum_error(twin, TOKENS) < 1e-5
    ours, theirs = lens.state_dict(), twin.network.state_dict()
    matrices = [name for name, x in ours.items() if x.ndim > 1 and x.is_floating_point()]
    for name in matrices:
        assert not torch.equal(ours[name], theirs[name])
        close(ours[name].flatten().sort().values, theirs[name].flatten().sort().values)


def test_probing_leaves_the_model_as_it_was(lens):
    def state():
        hooks = [[*part._forward_hooks, *part._forward_pre_hooks] for part in lens.modules()]
        flags = {key: x for key, x in vars(lens.cfg).items() if isinstance(x, int | float | str)}
        return hooks, flags, [part.training for part in lens.modules()]

    weights, before = copy.deepcopy(lens.state_dict()), state()
    table = pk.probe(lens, pk.mess3(), length=6, progress=False).table
    assert list(table.index) == ["blocks.0.hook_resid_post", "blocks.1.hook_resid_post", "concat"]
    assert (table["r2"] != table["untrained_r2"]).all()
    torch.testing.assert_close(lens.state_dict(), weights, atol=0, rtol=0)
    assert state() == before
    assert pk.wrap(lens).to_transformer_lens() is lens


def test_a_symbol_that_is_also_the_padding_token_is_read(lens):
    tokens = torch.tensor([[0, 0, 1, 2], [0, 0, 0, 0]])
    expected = lens(tokens)
    lens.tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel({"a": 0, "b": 1, "c": 2}, "c")),
        pad_token="a",
        padding_side="left",
    )
    close(pk.wrap(lens).logits(tokens), expected)


def test_an_untrained_twin_has_an_output_bias_of_its_own():
    lens = small(d_vocab_out=20).to_transformer_lens()
    trained = lens.b_U.clone()
    drawn = pk.wrap(lens).untrained(0).network.b_U
    assert not torch.equal(drawn, trained)
    close(drawn.sort().values, trained.sort().values)
    assert torch.equal(lens.b_U, trained)


def test_any_hook_point_can_be_named_as_a_site(lens):
    sites = ["blocks.0.mlp.hook_post", "blocks.1.attn.hook_z"]
    model, (_, cache) = pk.wrap(lens, sites), cached(lens)
    close(model.activations(TOKENS), {site: cache[site].flatten(2) for site in sites})
    for site in sites:
        expected = lens.run_with_hooks(TOKENS, fwd_hooks=[(site, lambda x, hook: -x)])
        close(model.run(TOKENS, edits=[pk.Edit(site, torch.neg)]).logits, expected)


def bridge_of(config):
    sources = pytest.importorskip("transformer_lens.model_bridge.sources")
    with seeded(0):
        network = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return sources.build_bridge_from_module(
        network.eval(), type(network).__name__, hf_config=config
    )


def test_the_mlps_of_an_opt_bridge_are_components():
    lens = bridge_of(transformers.OPTConfig(**HUGGING_FACE, ffn_dim=8, word_embed_proj_dim=16))
    model, site = pk.wrap(lens), "blocks.0.hook_mlp_out"
    assert model.components_before("blocks.0.hook_resid_post")["blocks.0.mlp"] == site
    close(model.activations(TOKENS, site)[site], lens.run_with_cache(TOKENS)[1][site])
    factor = (torch.arange(TOKENS.shape[1]) == 2).float()[:, None] - 1
    expected = lens.run_with_hooks(TOKENS, fwd_hooks=[(site, lambda x, hook: x * factor)])
    edits = [pk.Edit(site, torch.neg), pk.Edit(site, torch.zeros_like, 2, 3)]
    close(model.run(TOKENS, edits=edits).logits, expected)


def test_an_attention_only_model_lacks_no_mlp():
    lens = small(attn_only=True).to_transformer_lens()
    lens.add_hook("blocks.0.hook_resid_post", lambda x, hook: 2 * x, is_permanent=True)
    assert pk.wrap(lens).missing_components is None


def test_components_that_a_bridge_does_not_show_are_named():
    model = pk.wrap(bridge_of(transformers.GraniteConfig(**HUGGING_FACE, intermediate_size=8)))
    assert "blocks.0.mlp" not in model.components
    assert "blocks.0.attn, blocks.0.mlp" in model.missing_components


@pytest.mark.skipif(IS_BRIDGE, reason="version 4 cannot build it")
def test_a_model_without_blocks_is_read_at_its_final_norm():
    from transformer_lens import HookedTransformer

    with seeded(0):
        lens = HookedTransformer(SIZES | {"n_layers": 0, "d_vocab": 3, "attn_only": True})
    table = pk.probe(lens, pk.mess3(), length=5, progress=False).table
    assert list(table.index) == ["ln_final.hook_out"]


@pytest.mark.parametrize("site", ["blocks.0.hook_resid_post", "blocks.0.head.1"])
def test_an_error_in_an_edit_is_not_blamed_on_the_model(lens, site):
    model = pk.wrap(lens)
    with pytest.raises(pk.ProbekitError, match="Edit's change raised RuntimeError"):
        model.run(TOKENS, edits=[pk.Edit(site, lambda x: x + torch.ones(5))])
    close(model.logits(TOKENS), lens(TOKENS))


def test_training_gives_a_bridge_its_modes_back():
    """A bridge's `modules()` omits some that its `train()` reaches, as GPT-2's first dropout."""
    lens = bridge_of(transformers.GPT2Config(**HUGGING_FACE, bos_token_id=0, eos_token_id=0)).eval()
    pk.train(pk.wrap(lens), pk.mess3(), 2, length=4, progress=False)
    assert torch.equal(lens(TOKENS), lens(TOKENS))


def test_a_large_head_computes_only_the_symbols():
    lens, kept = small(d_vocab=1000, d_vocab_out=1000).to_transformer_lens(), [900, 5, 17]
    model, sizes, tokens = pk.wrap(lens, token_ids=kept), [], torch.tensor([[0, 2, 1]])
    expected = lens(torch.tensor(kept)[tokens])[..., kept]
    lens.unembed.register_forward_hook(lambda _m, _args, output: sizes.append(output.numel()))
    close(model.logits(tokens), expected)
    assert sizes == [0]
