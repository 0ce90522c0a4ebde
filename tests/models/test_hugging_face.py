"""Small models built here, so that nothing is downloaded."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import probekit as pk
from probekit.models.checkpoints.folders import checkpoint_files
from probekit.models.edit import Edit
from tests.models.hooked_reference import tokens_for
from tests.models.modules import built

TOKENS, SYMBOLS, BOS = tokens_for(), [30, 4, 17], 1
IDS = torch.nn.functional.pad(torch.tensor(SYMBOLS)[TOKENS], (1, 0), value=BOS)
SIZES = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 2, "initializer_range": 0.3}
SIZES |= {"bos_token_id": BOS, "eos_token_id": BOS, "pad_token_id": 0}
HEADS = {"num_attention_heads": 2, "max_position_embeddings": 32}
CONFIGS = {
    "gpt2": HEADS,
    "gpt_neox": HEADS | {"intermediate_size": 8},
    "gemma2": HEADS | {"intermediate_size": 8, "num_key_value_heads": 1, "head_dim": 8}
    | {"final_logit_softcapping": 1.0},
    "mamba": {"state_size": 4},
}  # fmt: skip


def language_model(kind="gpt2"):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **CONFIGS[kind])
    return built(transformers.AutoModelForCausalLM.from_config, config)


@pytest.mark.parametrize("kind", CONFIGS)
def test_sites_are_the_residual_stream_before_the_final_norm(kind):
    network = language_model(kind)  # fresh, so its dropout is on
    model = pk.wrap(network, token_ids=SYMBOLS, bos=BOS)
    logits, found = model.run(TOKENS, model.sites)
    expected = network.eval()(IDS, output_hidden_states=True)
    first = expected.hidden_states[0 if kind == "mamba" else 1]  # Mamba leaves out the embedding
    final_norm = [part for part in network.base_model.modules() if "Norm" in type(part).__name__][
        -1
    ]
    torch.testing.assert_close(found["blocks.0.hook_resid_post"], first[:, 1:])
    torch.testing.assert_close(found["blocks.1.hook_resid_pre"], first[:, 1:])
    last = final_norm(found["blocks.1.hook_resid_post"])
    torch.testing.assert_close(last, expected.hidden_states[-1][:, 1:])
    torch.testing.assert_close(found["ln_final.hook_out"], last)
    torch.testing.assert_close(logits, expected.logits[:, 1:, SYMBOLS])
    assert (model.unembedding() is None) == (kind == "gemma2")  # its cap is not linear


def test_distilgpt2_matches_hugging_faces_own_residuals():
    cached = try_to_load_from_cache("distilbert/distilgpt2", "model.safetensors")
    if not isinstance(cached, str):
        pytest.skip("needs distilgpt2 in the Hugging Face cache; the task mess3-gpt2 puts it there")
    model = pk.load(Path(cached).parent, token_ids=[" A", " B", " C"])
    logits, found = model.run(TOKENS, model.default_sites)
    with torch.no_grad():
        expected = model.network(torch.tensor([317, 347, 327])[TOKENS], output_hidden_states=True)
        *inner, last = found.values()
        ours = (*inner, model.network.transformer.ln_f(last))
    torch.testing.assert_close(ours, expected.hidden_states[1:], atol=1e-4, rtol=0)
    torch.testing.assert_close(logits, expected.logits[..., [317, 347, 327]], atol=1e-4, rtol=1e-6)


def test_the_head_computes_only_the_symbols():
    network = language_model()
    model, sizes = pk.wrap(network, token_ids=SYMBOLS), []
    network.lm_head.register_forward_hook(lambda _m, _args, output: sizes.append(output.numel()))
    logits, _ = model.run(TOKENS, edits=[Edit("ln_final.hook_out", torch.zeros_like, 3)])
    assert sizes == [0]
    assert logits[:, :3].all() and not logits[:, 3:].any()


def test_a_twin_draws_the_rows_in_use_from_the_whole_table():
    network = language_model()
    twin = pk.wrap(network, token_ids=SYMBOLS, bos=BOS).untrained(0).network
    assert twin.lm_head.weight is twin.transformer.wte.weight
    rows, table = twin.lm_head.weight[[BOS, *SYMBOLS]], network.lm_head.weight
    assert torch.isin(rows, table).all() and len(rows.unique()) == rows.numel()
    assert not torch.isin(rows, table[[BOS, *SYMBOLS]]).all()
    ours, theirs = (net.transformer.h[1].mlp.c_fc.weight.flatten() for net in (twin, network))
    assert torch.equal(ours.sort().values, theirs.sort().values) and not torch.equal(ours, theirs)


def test_a_live_model_probes_directly_and_by_submodule():
    network = language_model()
    result = pk.probe(network, pk.mess3(), length=6, progress=False)
    assert any("first 3" in warning for warning in result.warnings)
    assert network.training
    headless = pk.wrap(network.transformer, ["h.1.mlp"], token_ids=SYMBOLS)
    assert headless.activations(TOKENS)["h.1.mlp"].shape == (5, 7, 16)


@pytest.fixture
def folder(tmp_path):
    words = {"?": 0, "<s>": BOS, "A": 30, "B": 4, "C": 17}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="?")
    wrapped.save_pretrained(tmp_path)
    language_model().half().save_pretrained(tmp_path)
    return tmp_path


def test_a_folder_loads_with_strings_for_symbols(folder):
    model = pk.load(folder, token_ids=["A", "B", "C"], bos="<s>")
    expected = language_model().half().float().eval()(IDS).logits[:, 1:, SYMBOLS]
    torch.testing.assert_close(model.logits(TOKENS), expected)
    assert model.context == 31
    for symbols, message in [
        (["A", "B C"], "2 tokens"),
        (["D"], "vocabulary"),
        (["A", 30], "differ"),
    ]:
        with pytest.raises(pk.ProbekitError, match=message):
            pk.load(folder, token_ids=symbols)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n_embd": 10**7}, "memory is free"),
        ({"n_layer": 10**9}, "number of layers"),
        ({"n_layer": 1}, "unexpected weights"),
        ({"n_embd": 8}, "misshapen weights"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "custom code"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(folder, change, message):
    (folder / "mine.py").write_text(f"open({str(folder / 'marker')!r}, 'w').close()")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(pk.ProbekitError, match=message):
        pk.load(folder)
    assert not (folder / "marker").exists()


def test_a_missing_weight_is_not_filled_in(folder):
    weights = load_file(folder / "model.safetensors")
    kept = {name: x.clone() for name, x in weights.items() if name != "transformer.ln_f.bias"}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(pk.ProbekitError, match=r"missing weights: transformer\.ln_f\.bias"):
        pk.load(folder)


def predicts_as(model, network):
    return torch.allclose(
        model.logits(TOKENS), network.eval()(IDS).logits[:, 1:, SYMBOLS], atol=1e-5
    )


@pytest.mark.parametrize("kind", CONFIGS)
def test_shards_in_half_precision_load_as_transformers_loads_them(tmp_path, kind):
    language_model(kind).bfloat16().save_pretrained(tmp_path, max_shard_size="4KB")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert predicts_as(pk.load(tmp_path, token_ids=SYMBOLS, bos=BOS), theirs)


@pytest.mark.parametrize("zipped", [True, False])
def test_an_old_bin_file_loads(tmp_path, zipped):
    network = language_model()
    network.config.save_pretrained(tmp_path)
    weights = network.base_model.state_dict()  # the first GPT-2 files have no prefix and no head
    for layer in range(2):
        weights[f"h.{layer}.attn.masked_bias"] = torch.tensor(-1e4)
        weights[f"h.{layer}.attn.bias"] = torch.ones(1, 1, 32, 32).tril().byte()
    torch.save(weights, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert predicts_as(pk.load(tmp_path, token_ids=SYMBOLS, bos=BOS), network)


def test_a_trainers_folder_gives_its_highest_step(tmp_path):
    network = language_model()
    for step in (500, 1000):
        torch.nn.init.constant_(network.transformer.ln_f.weight, step / 1000)
        network.save_pretrained(tmp_path / f"checkpoint-{step}")
        (tmp_path / f"checkpoint-{step}" / "optimizer.pt").touch()
    (tmp_path / "runs").mkdir()
    assert [step for step, _ in checkpoint_files(tmp_path)] == [500, 1000]
    assert predicts_as(pk.load(tmp_path, token_ids=SYMBOLS, bos=BOS), network)
    network.config.save_pretrained(tmp_path)  # as scripts do before training
    assert predicts_as(pk.load(tmp_path, token_ids=SYMBOLS, bos=BOS), network)


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "module._orig_mod."])
def test_weights_saved_from_inside_a_wrapper(tmp_path, prefix):
    network = language_model()
    network.config.save_pretrained(tmp_path)
    torch.save(network.state_dict(prefix=prefix), tmp_path / "pytorch_model.bin")
    assert predicts_as(pk.load(tmp_path, token_ids=SYMBOLS, bos=BOS), network)


def test_an_older_file_is_not_read_in_place_of_the_shards(tmp_path):
    language_model().save_pretrained(tmp_path, max_shard_size="4KB")
    save_file({"older": torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(pk.ProbekitError, match=r"both model\.safetensors and shards"):
        pk.load(tmp_path)


def test_naming_the_weights_file_points_to_its_folder(folder):
    with pytest.raises(pk.ProbekitError, match="name its folder"):
        pk.load(folder / "model.safetensors")


def test_quantised_weights_are_not_read_as_whole_numbers(tmp_path):
    language_model().save_pretrained(tmp_path)
    file, key = tmp_path / "model.safetensors", "transformer.h.0.mlp.c_fc.weight"
    weights = {name: x.clone() for name, x in load_file(file).items()}
    save_file(weights | {key: (100 * weights[key]).to(torch.int8)}, file)
    with pytest.raises(pk.ProbekitError, match=f"{key} is torch.int8"):
        pk.load(tmp_path)
