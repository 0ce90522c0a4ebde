"""What `load` makes of a folder that `save_pretrained` wrote, against the model that was saved."""

import json
import shutil
from types import SimpleNamespace

import psutil
import pytest
import torch
import transformers

import probekit as pk
from tests.models.modules import built

pytestmark = pytest.mark.filterwarnings("ignore::probekit.ProbekitWarning")
IDS = torch.tensor([[3, 5, 7, 4, 6, 3]])
SIZES = {"vocab_size": 9, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"max_position_embeddings": 12, "initializer_range": 0.5, "intermediate_size": 8}
SIZES |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 1}


def network_of(kind, auto="ForCausalLM", **options):
    config = transformers.AutoConfig.for_model(kind, **SIZES | options)
    return built(getattr(transformers, f"AutoModel{auto}").from_config, config).eval()


def test_a_loaded_model_does_not_follow_its_file(tmp_path):
    network = network_of("gpt2")
    network.save_pretrained(tmp_path / "latest")
    model, state = pk.load(tmp_path / "latest"), torch.get_rng_state()
    network_of("gpt2", initializer_range=0.1).save_pretrained(tmp_path / "newer")
    shutil.copyfile(tmp_path / "newer/model.safetensors", tmp_path / "latest/model.safetensors")
    torch.testing.assert_close(model.logits(IDS), network(IDS).logits)
    assert model.network.lm_head.weight is model.network.transformer.wte.weight
    pk.load(tmp_path / "latest")
    assert torch.equal(torch.get_rng_state(), state)


def test_a_head_that_was_untied_in_training_stays_untied(tmp_path):
    network = network_of("gpt2")
    network.lm_head.weight = torch.nn.Parameter(network.lm_head.weight.detach().flip(0))
    network.save_pretrained(tmp_path)
    torch.testing.assert_close(pk.load(tmp_path).logits(IDS), network(IDS).logits)


def test_gemma_2_keeps_its_cap_on_attention(tmp_path):
    options = {"num_key_value_heads": 1, "head_dim": 4, "query_pre_attn_scalar": 1}
    network = network_of("gemma2", attn_logit_softcapping=0.1, **options)
    network.set_attn_implementation("eager")
    network.save_pretrained(tmp_path)
    torch.testing.assert_close(pk.load(tmp_path).logits(IDS), network(IDS).logits)


@pytest.mark.parametrize(
    ("kind", "auto", "context"),
    [
        ("bert", "ForPreTraining", 12),
        ("bert", "", 12),
        ("distilbert", "ForSequenceClassification", 12),
        ("roberta", "ForMaskedLM", 10),  # its positions start after the padding id
    ],
)
def test_an_encoder_opens_without_its_head(tmp_path, kind, auto, context):
    network = network_of(kind, auto, **{"hidden_dim": 8} if kind == "distilbert" else {})
    network.save_pretrained(tmp_path)
    model = pk.load(tmp_path)
    assert (model.context, model.causal) == (context, False)
    found = model.activations(IDS)["blocks.1.hook_resid_post"]
    torch.testing.assert_close(found[:, -1], network.base_model(IDS).last_hidden_state[:, -1])
    assert model.reinitialised(1).n_parameters == model.n_parameters

    config = json.loads((tmp_path / "config.json").read_text())
    config["n_layers" if kind == "distilbert" else "num_hidden_layers"] = 1
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(pk.ProbekitError, match="unexpected weights"):
        pk.load(tmp_path)


def test_the_limit_is_the_free_memory_in_the_chosen_dtype(tmp_path, monkeypatch):
    network = network_of("gpt2")
    network.save_pretrained(tmp_path)
    memory = SimpleNamespace(available=3 * network.num_parameters())
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    with pytest.raises(pk.ProbekitError, match="smaller dtype"):
        pk.load(tmp_path)
    logits = pk.load(tmp_path, dtype="bfloat16").logits(IDS)
    torch.testing.assert_close(logits, network.bfloat16()(IDS).logits)
