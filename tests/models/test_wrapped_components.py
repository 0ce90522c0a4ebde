"""Heads, MLPs and embeddings of wrapped transformers, against the modules' own arithmetic."""

import copy
import math

import pytest
import torch
import transformers
from torch import nn

import probekit as pk
from tests.models.hooked_reference import tokens_for
from tests.models.modules import Encoder, NanoGpt, built

pytestmark = pytest.mark.filterwarnings("ignore::probekit.ProbekitWarning")
TOKENS = tokens_for(5, 6)
SIZES = {"vocab_size": 3, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"max_position_embeddings": 32, "initializer_range": 0.2}
SIZES |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
LLAMA = {"intermediate_size": 8, "num_key_value_heads": 2, "head_dim": 6}
OPT = {"ffn_dim": 8, "init_std": 0.2}
# The model type, its options, and the last layer's output projection and the end of its MLP.
FAMILIES = {
    "gpt2": ("gpt2", {}, "1.attn.c_proj", "1.mlp.c_proj"),
    "pythia": ("gpt_neox", {"intermediate_size": 8}, "1.attention.dense", "1.mlp.dense_4h_to_h"),
    "llama": ("llama", LLAMA, "1.self_attn.o_proj", "1.mlp.down_proj"),
    "qwen2": ("qwen2", LLAMA, "1.self_attn.o_proj", "1.mlp.down_proj"),
    "qwen3": ("qwen3", LLAMA, "1.self_attn.o_proj", "1.mlp.down_proj"),
    "mistral": ("mistral", LLAMA | {"sliding_window": 3}, "1.self_attn.o_proj", "1.mlp.down_proj"),
    "gemma": ("gemma", LLAMA, "1.self_attn.o_proj", "1.mlp.down_proj"),
    "gpt_neo": (
        "gpt_neo",
        {"attention_types": [[["global", "local"], 1]], "window_size": 3, "num_layers": 2},
        "1.attn.attention.out_proj",
        "1.mlp.c_proj",
    ),
    "opt": ("opt", OPT | {"word_embed_proj_dim": 8}, "1.self_attn.out_proj", "1.fc2"),
}


def close(a, b):
    torch.testing.assert_close(a, b, atol=1e-5, rtol=0)


def with_biases(network):
    generator = torch.Generator().manual_seed(0)
    for name, weight in network.named_parameters():
        if name.endswith("bias"):
            weight.data.normal_(0, 0.2, generator=generator)
    return network.eval()


def language_model(kind, options, **loading):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **options)
    return with_biases(built(transformers.AutoModelForCausalLM.from_config, config, **loading))


def layer(network, ending):
    return next(part for path, part in network.named_modules() if path.endswith(ending))


def assert_sums(model):
    for site in [site for site in model.sites if "hook_resid" in site]:
        found = model.activations(TOKENS, [site, *model.components_before(site).values()])
        rest = found.pop(site) - sum(found.values())
        close(rest, rest.mean((0, 1)).expand_as(rest))


def ablated(model, site):
    return model.run(TOKENS, edits=[pk.Edit(site, lambda x: x.zero_())]).logits


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_against_its_eager_attention(family):
    kind, options, projection, mlp = FAMILIES[family]
    network = language_model(kind, options)
    eager = language_model(kind, options, attn_implementation="eager")
    model, implementation = pk.wrap(network), network.config._attn_implementation
    positions = ["pos_embed"] if family in ("gpt2", "gpt_neo", "opt") else []
    parts = [*(f"head.{head}" for head in range(4)), "mlp"]
    names = ["embed", *positions, *(f"blocks.{n}.{part}" for n in (0, 1) for part in parts)]
    assert list(model.components) == names and model.missing_components is None
    assert not set(model.components.values()) & set(model.default_sites)
    assert_sums(model)

    close(tuple(model.attention(TOKENS).values()), eager(TOKENS, output_attentions=True).attentions)
    assert network.config._attn_implementation == implementation

    # Without head 2's rows of the projection, the layer writes less by what that head wrote.
    out, written = layer(eager, projection), []
    out.register_forward_hook(lambda _m, _args, output: written.append(output))
    eager(TOKENS)
    (out.weight.data if family == "gpt2" else out.weight.data.T).chunk(4)[2].zero_()
    close(ablated(model, "blocks.1.head.2"), eager(TOKENS).logits)
    close(model.activations(TOKENS, "blocks.1.head.2")["blocks.1.head.2"], written[0] - written[1])

    for weight in layer(network := copy.deepcopy(network), mlp).parameters():
        weight.data.zero_()
    close(ablated(model, "blocks.1.mlp"), network(TOKENS).logits)


def test_embeddings_are_read_and_edited_after_a_bos():
    network = language_model("gpt2", {})
    model, ids = pk.wrap(network, bos=2), nn.functional.pad(TOKENS % 2, (1, 0), value=2)
    found = model.activations(TOKENS % 2, ["embed", "pos_embed"])
    assert torch.equal(found["embed"], network.transformer.wte(TOKENS % 2))
    assert torch.equal(found["pos_embed"][3], network.transformer.wpe.weight[1:7])
    assert (model.attention(TOKENS % 2)["blocks.0"].sum(-1) < 1).all()
    edited = model.run(TOKENS % 2, edits=[pk.Edit("pos_embed", torch.zeros_like, 2, 4)]).logits
    network.transformer.wpe.weight.data[3:5] = 0
    close(edited, network(ids).logits[:, 1:, :2])


def test_heads_behind_a_norm_are_one_component():
    model = pk.wrap(language_model("gemma2", LLAMA))
    assert list(model.components)[:3] == ["embed", "blocks.0.attn", "blocks.0.mlp"]
    assert "separate heads of blocks 0, 1" in model.missing_components
    assert_sums(model)


def test_a_post_norm_stream_is_not_a_sum_but_has_its_heads():
    opt = language_model("opt", OPT | {"do_layer_norm_before": False})
    for model in (pk.wrap(opt), pk.wrap(built(Encoder))):
        assert {"embed", "pos_embed", "blocks.1.head.1", "blocks.1.mlp"} <= {*model.components}
        with pytest.raises(pk.ProbekitError, match=r"blocks.0.hook_resid_post.*post-norm"):
            model.components_before("blocks.1.hook_resid_post")


def test_berts_heads_are_read_through_the_projection_that_follows_its_attention():
    network = language_model("bert", {"intermediate_size": 8, "is_decoder": True})
    model = pk.wrap(network)
    without = ablated(model, "blocks.1.head.2")
    layer(network, "1.attention.output.dense").weight.data[:, 8:12] = 0
    close(without, network(TOKENS).logits)
    without = ablated(model, "blocks.1.mlp")
    for weight in layer(network, "1.output.dense").parameters():
        weight.data.zero_()
    close(without, network(TOKENS).logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["mixtral", "qwen2_moe"])  # the second has a shared expert too
def test_experts_are_a_blocks_mlp_in_any_precision(kind, dtype):
    options = {"num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 2}
    options |= {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    config = transformers.AutoConfig.for_model(
        kind, **SIZES | LLAMA | options | {"initializer_range": 0.02, "head_dim": 4}
    )
    network, written = built(transformers.AutoModelForCausalLM.from_config, config).to(dtype), []
    model = pk.wrap(network)
    experts = next(part for part in network.model.layers[1].children() if hasattr(part, "experts"))
    experts.register_forward_hook(lambda _m, _args, output: written.append(output))
    found = model.activations(TOKENS, "blocks.1.mlp")["blocks.1.mlp"]
    assert torch.equal(found, written[0][0] if isinstance(written[0], tuple) else written[0])
    assert model.missing_components is None


class PreNorm(nn.Module):
    """Scales its embeddings and adds sinusoids, as torch's tutorial does."""

    def __init__(self, batch_first, n_layers=2):
        super().__init__()
        self.table, self.batch_first = nn.Embedding(3, 16), batch_first
        nn.init.normal_(self.table.weight, std=0.2)
        block = nn.TransformerEncoderLayer(16, 4, 8, batch_first=batch_first, norm_first=True)
        self.stack = nn.TransformerEncoder(block, n_layers, nn.LayerNorm(16), False)
        self.head = nn.Linear(16, 3)

    def forward(self, ids):
        length = ids.shape[1]
        x = (
            self.table(ids) * math.sqrt(16)
            + (torch.arange(length)[:, None] * torch.arange(16)).sin()
        )
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        x = self.stack(x, mask) if self.batch_first else self.stack(x.transpose(0, 1), mask)
        return self.head(x if self.batch_first else x.transpose(0, 1))


@pytest.mark.parametrize(("batch_first", "n_layers"), [(True, 2), (False, 2), (True, 1)])
def test_torchs_encoder(batch_first, n_layers):
    module = with_biases(built(PreNorm, batch_first, n_layers))
    model, block = pk.wrap(module), module.stack.layers[0]
    assert len(model.components) == 2 + 5 * n_layers and model.missing_components is None
    assert list(model.components_before("stack.layers.0"))[-1] == "blocks.0.mlp"
    assert_sums(model)
    assert_sums(model.untrained(0))

    found = model.activations(TOKENS, ["embed", "blocks.0.hook_resid_pre", "blocks.0.head.1"])
    close(found["embed"], 4 * module.table(TOKENS))
    attention, x = block.self_attn, block.norm1(found["blocks.0.hook_resid_pre"])
    q, k, v = (x @ attention.in_proj_weight.T + attention.in_proj_bias).split(4, -1)[1::4]
    pattern = (q @ k.mT / 2 + torch.full((6, 6), -torch.inf).triu(1)).softmax(-1)
    close(model.attention(TOKENS)["blocks.0"][:, 1], pattern)
    close(found["blocks.0.head.1"], pattern @ v @ attention.out_proj.weight[:, 4:8].T)

    without = ablated(model, "blocks.0.head.1")
    attention.out_proj.weight.data[:, 4:8] = 0
    close(without, module(TOKENS))


class Attention(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)

    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(x, x, super().forward(x), is_causal=True)


class HandWritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn, self.mlp = Attention(), nn.Sequential(nn.Linear(8, 5), nn.Linear(5, 8))

    def forward(self, x):
        x = x + self.attn(x)
        return x + self.mlp(x)


class Flat(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.attn = nn.Embedding(3, 8), nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, ids):
        x = self.embed(ids)
        return x + self.attn(x, x, value=x)[0]


def test_elsewhere_what_is_found_is_offered_and_the_rest_is_named():
    model = pk.wrap(built(lambda: nn.Sequential(nn.Embedding(3, 8), HandWritten())))
    assert list(model.components) == ["embed", "blocks.0.attn", "blocks.0.mlp"]
    assert "separate heads of block 0" in model.missing_components
    assert_sums(model)

    model = pk.wrap(built(Flat))
    assert list(model.components) == ["blocks.0.head.0", "blocks.0.head.1"]
    assert "the stream of block 0" in model.missing_components
    assert model.attention(TOKENS)["blocks.0"].shape == (5, 2, 6, 6)

    model = pk.wrap(built(NanoGpt))
    assert not model.components and model.missing_components
    with pytest.raises(pk.ProbekitError, match="No attention layer"):
        model.attention(TOKENS)
