"""Reading on from a memory, against whole passes of the same network."""

from functools import partial

import pytest
import torch
import transformers

import probekit as pk
from probekit.models.memory import Reader
from tests.models.modules import built
from tests.models.test_lens import IS_BRIDGE, bridge_of, small

TOKENS = torch.tensor(pk.mess3(alpha=0.4).sample(4, 7).tokens)
SIZES = {"vocab_size": 9, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0, "initializer_range": 0.3}
WIDE = {"intermediate_size": 8, "num_key_value_heads": 1, "head_dim": 8}
FAMILIES = {
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 8},
    "opt": {"ffn_dim": 8, "word_embed_proj_dim": 16, "init_std": 0.3},
    "bloom": {},
    "llama": WIDE,
    "qwen3": WIDE,
    "gemma2": WIDE | {"sliding_window": 3, "final_logit_softcapping": 1.0},
}


def config_of(family):
    return transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES.get(family, {}))


def hugging_face(family):
    network = built(transformers.AutoModelForCausalLM.from_config, config_of(family))
    return pk.wrap(network, token_ids=[5, 3, 7], bos=1)


def bridged(family):
    return pk.wrap(bridge_of(config_of(family)), token_ids=[5, 3, 7])


def recurrent(layer):
    return pk.recurrent(pk.mess3(), layer, n_layers=2, d_model=8, d_state=4)


MODELS = {
    "built-in": small,
    "rotary": partial(small, positional_embedding_type="rotary", n_key_value_heads=2),
    "alibi": partial(small, positional_embedding_type="alibi"),
    "shortformer": partial(small, positional_embedding_type="shortformer"),
    "local": partial(small, window_size=2, attn_types=["global", "local"]),
    "lens": lambda: pk.wrap(small(positional_embedding_type="rotary").to_transformer_lens()),
    **{family: partial(hugging_face, family) for family in FAMILIES},
    **{f"{f} bridge": partial(bridged, f) for f in ("gpt2", "llama") if IS_BRIDGE},
    **{layer: partial(recurrent, layer) for layer in ("gru", "lstm", "mamba", "mamba3", "s4d")},
}


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", MODELS)
def test_a_donors_memory_gives_the_donors_later_logits(kind):
    model = MODELS[kind]()
    reader, donors = Reader(model), TOKENS.roll(1, 0)
    own, theirs = (reader.read(None, tokens[:, :4]).past for tokens in (TOKENS, donors))
    patched = own.repeated(1, theirs.memory())
    expected = model.logits(donors)[:, 4:]
    close(reader.read(patched, donors[:, 4:], predictions=3).logits, expected)
    assert (reader.read(own, donors[:, 4:], predictions=3).logits - expected).abs().max() > 1e-4

    edit = pk.Edit("blocks.0.hook_resid_post", torch.neg, 1, 2)
    first = reader.read(None, TOKENS, edits=[edit], predictions=7).logits
    close(first, model.run(TOKENS, edits=[edit]).logits)
    later = reader.read(own, TOKENS[:, 4:], edits=[edit], predictions=2).logits
    close(later, model.run(TOKENS, edits=[edit.shifted(4)]).logits[:, 5:])


def test_block_0s_cache_is_the_tokens_and_the_other_blocks_keep_theirs():
    model, donors = small(), TOKENS.roll(1, 0)
    reader = Reader(model)
    own, theirs = (reader.read(None, tokens[:, :4]).past for tokens in (TOKENS, donors))
    memory, columns = own.memory(), reader.columns("blocks.0.cache", own)
    memory[..., columns] = theirs.memory()[..., columns]
    found = reader.read(own.repeated(1, memory), TOKENS[:, 4:], predictions=3).logits
    # The same by hand: read the donor, and give block 1 what it had from the prefix itself.
    site = "blocks.1.hook_resid_pre"
    edit = pk.Edit(site, lambda _: model.activations(TOKENS[:, :4], site)[site], 0, 4)
    spliced = torch.cat([donors[:, :4], TOKENS[:, 4:]], dim=1)
    close(found, model.run(spliced, edits=[edit]).logits[:, 4:])


def test_a_model_without_a_memory_to_show_reads_the_prefix_again():
    both_ways = small(attention_dir="bidirectional").by_prefix()
    for model in (hugging_face("mamba"), both_ways):
        reader = Reader(model)
        past = reader.read(None, TOKENS[:, :4]).past
        assert reader.memory_sites == []
        close(reader.read(past, TOKENS[:, 4:], predictions=2).logits, model.logits(TOKENS)[:, 5:])
