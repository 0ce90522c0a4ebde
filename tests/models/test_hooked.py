"""A HookedTransformer checkpoint computes what it did before, or is refused by name."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import probekit as pk
from probekit.processes.rows import make_rows
from tests.models.hooked_reference import (
    ACTIVATIONS,
    forward,
    random_checkpoint,
    tokens_for,
    worst_error,
    worst_sum_error,
)

pytestmark = pytest.mark.filterwarnings("ignore::probekit.ProbekitWarning")
DATA = Path(__file__).parent / "data"


def check_variant(folder):
    expected = load_file(folder / "expected.safetensors")
    tokens = expected.pop("tokens")
    model = pk.load(folder / "model.pt")
    assert worst_error(model, tokens, expected) < 1e-4, folder.name
    assert worst_sum_error(model, tokens) < 1e-5, folder.name
    assert not model.assumptions
    # The reference must be right before it can judge combinations.
    config = json.loads((folder / "config.json").read_text())
    reference = forward(torch.load(folder / "model.pt"), config, tokens)
    assert max((reference[name] - x).abs().max() for name, x in expected.items()) < 1e-4
    assert worst_error(model, tokens, reference) < 1e-5, folder.name
    readable = {name for name in reference if "hook_" in name and not name.endswith("pattern")}
    assert set(model.sites) == {*readable, "ln_final.hook_out"}


@pytest.mark.parametrize("name", ["llama_like", "alibi"])
def test_matches_transformer_lens_2(name):
    check_variant(DATA / name)


def test_all_38_variants_match(shared_data):
    folders = list((shared_data / "hooked-transformer").iterdir())
    assert len(folders) == 38
    for folder in folders:
        check_variant(folder)


@st.composite
def architectures(draw):
    def one_of(*values):
        return draw(st.sampled_from(values))

    switches = "gated_mlp parallel_attn_mlp final_rms post_embedding_ln use_attn_scale "
    switches += "scale_attn_by_inverse_layer_idx rotary_adjacent_pairs use_local_attn"
    options = {name: draw(st.booleans()) for name in switches.split()}
    return options | {
        "attn_only": not options["parallel_attn_mlp"] and one_of(False, False, True),
        "act_fn": one_of(*ACTIVATIONS),
        "normalization_type": one_of("LN", "LNPre", "RMS", "RMSPre", None),
        "positional_embedding_type": one_of("standard", "shortformer", "rotary", "alibi"),
        "attention_dir": one_of("causal", "causal", "bidirectional"),
        "n_heads": one_of(2, 6),
        "n_key_value_heads": one_of(None, 1, 2),
        "attn_scale": one_of(8**0.5, 1.0, 2.0),
        "attn_types": one_of(["local", "global"], ["local", "local"]),
        "window_size": one_of(1, 3, 20),
        "rotary_dim": one_of(2, 4, 8),
        "rotary_base": one_of(100, 10_000),
        "eps": one_of(1e-5, 1e-2),
    }


@settings(max_examples=100)
@given(architectures())
def test_combinations_are_exact_on_every_path(tmp_path, options):
    weights, config = random_checkpoint(dtype=torch.float64, **options)
    torch.save({"model": weights, "config": config}, tmp_path / "model.pt")
    model = pk.load(pk.load(tmp_path / "model.pt").save(tmp_path / "own", overwrite=True))
    assert worst_error(model, tokens_for(), forward(weights, config, tokens_for())) < 1e-8

    batch = next(iter(make_rows(pk.mess3(), 5).batches(10_000)))  # shared prefixes: the tree
    expected = forward(weights, config, torch.tensor(batch.tokens))
    logits, found = model.read(batch, model.sites[:-1])
    for name, x in {"logits": logits, **found}.items():
        torch.testing.assert_close(x, batch.pick(expected[name]), atol=1e-8, rtol=0)


ROTARY = {"positional_embedding_type": "rotary"}


@pytest.mark.parametrize(
    "options",
    [
        {"attn_only": True},
        {"gated_mlp": True, "act_fn": "silu", "normalization_type": "RMS"},
        {"act_fn": "solu_ln", "final_rms": True, "post_embedding_ln": True},
        {"n_heads": 4, "n_key_value_heads": 2, "d_vocab_out": 5},
        {"use_local_attn": True, "attn_types": ["global", "local"], "window_size": 2},
        {"normalization_type": "LNPre"},
        ROTARY | {"rotary_dim": 4, "rotary_base": 250},
        ROTARY | {"rotary_adjacent_pairs": True, "rotary_base": 500_000},
    ],
)
def test_what_the_weights_show_needs_no_config(tmp_path, options):
    weights, config = random_checkpoint(**options)
    torch.save(weights, tmp_path / "bare.pt")
    model = pk.load(tmp_path / "bare.pt")
    assert worst_error(model, tokens_for(), forward(weights, config, tokens_for())) < 1e-4


def test_each_guess_is_reported_once(tmp_path):
    torch.save(random_checkpoint(normalization_type="LNPre")[0], tmp_path / "bare.pt")
    with pytest.warns(pk.ProbekitWarning) as caught:
        model = pk.load(tmp_path / "bare.pt")
    assert [str(warning.message) for warning in caught] == [" ".join(model.assumptions)]
    for guess in (
        "relu",
        "LNPre",
        "eps",
        "parallel",
        "use_attn_scale",
        "attention_dir",
        "standard",
    ):
        assert guess in str(caught[0].message)


def test_folded_weights_under_their_old_config(tmp_path):
    weights, config = random_checkpoint(normalization_type="RMSPre")
    torch.save(weights, tmp_path / "folded.pt")
    model = pk.load(tmp_path / "folded.pt", config=config | {"normalization_type": "RMS"})
    assert worst_error(model, tokens_for(), forward(weights, config, tokens_for())) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_computes_in_float32(tmp_path, dtype):
    weights, config = random_checkpoint(dtype=dtype, **ROTARY, rotary_base=100)
    torch.save(weights, tmp_path / "half.pt")
    model = pk.load(tmp_path / "half.pt")
    assert model.logits(tokens_for()).dtype == torch.float32
    assert worst_error(model, tokens_for(), forward(weights, config, tokens_for())) < 1e-4


@pytest.mark.parametrize(
    "option",
    [
        {"use_qk_norm": True},
        {"attn_scores_soft_cap": 50.0},
        {"output_logits_soft_cap": 30.0},
        {"use_normalization_before_and_after": True},
        {"use_NTK_by_parts_rope": True},
        {"rotary_scaling_factor": 0.5},
        {"num_experts": 4},
        {"attn_scale": float("nan")},
        {"act_fn": "xielu"},
        {"positional_embedding_type": "relative_positional_bias"},
        {"use_talking_heads": True},
        {"paralel_attn_mlp": True},
        {"parallel_attn_mlp": "false"},
        # and those that the weights contradict
        {"n_heads": 4},
        {"n_layers": 1},
        {"d_model": 10**9},
        {"n_ctx": 99},
        {"gated_mlp": True},
        {"final_rms": True},
        {"attn_only": True},
        {"normalization_type": "RMS"},
        {"normalization_type": None},
        {"post_embedding_ln": True},
        {"use_local_attn": True, "attn_types": ["local", "local"], "window_size": 2},
        ROTARY,
    ],
    ids=str,
)
def test_an_option_is_never_ignored(tmp_path, option):
    weights, config = random_checkpoint()
    torch.save(weights, tmp_path / "model.pt")
    with pytest.raises(pk.ProbekitError, match=next(iter(option))):
        pk.load(tmp_path / "model.pt", config=config | option)


def test_a_training_config_may_hold_other_things(tmp_path):
    weights, config = random_checkpoint()
    torch.save(weights, tmp_path / "model.pt")
    extras = {"learning_rate": 0.1, "max_grad_norm": 1.0, "alpha": 0.85}
    (tmp_path / "train_config.json").write_text(json.dumps(config | extras))
    (assumption,) = pk.load(tmp_path / "model.pt").assumptions
    assert assumption.endswith("not to affect the model: alpha.")

    (tmp_path / "train_config.json").write_text(json.dumps(config | {"activation_name": "gelu"}))
    with pytest.raises(pk.ProbekitError, match="activation_name"):
        pk.load(tmp_path / "model.pt")
    assert not pk.load(tmp_path / "model.pt", config={"activation_name": None}).assumptions


def test_a_wrong_rotary_base_is_caught_by_the_tables(tmp_path):
    weights, config = random_checkpoint(**ROTARY, rotary_base=100)
    torch.save(weights, tmp_path / "model.pt")
    with pytest.raises(pk.ProbekitError, match="rotary_base"):
        pk.load(tmp_path / "model.pt", config=config | {"rotary_base": 10_000})


def test_every_missing_weight_is_refused(tmp_path):
    weights, config = random_checkpoint(n_layers=1)
    for name in weights.keys() - {"blocks.0.attn.mask", "blocks.0.attn.IGNORE"}:
        torch.save({key: x for key, x in weights.items() if key != name}, tmp_path / "model.pt")
        with pytest.raises(pk.ProbekitError, match=f"{name} is missing"):
            pk.load(tmp_path / "model.pt", config=config)


@pytest.mark.parametrize(
    ("name", "weight", "message"),
    [
        ("blocks.0.attn.q_norm.w", torch.ones(8), "no place for: blocks.0.attn.q_norm.w"),
        ("blocks.1.mlp.b_in", torch.ones(3), "b_in has shape"),
        ("unembed.b_U", torch.full([3], torch.nan), "not finite"),
        ("unembed.b_U", torch.ones(3, dtype=torch.int8), "unquantised"),
        ("blocks.0.attn.mask", torch.ones(7, 7).bool(), "neither causal nor a local window"),
    ],
)
def test_a_strange_weight_is_refused(tmp_path, name, weight, message):
    torch.save(random_checkpoint()[0] | {name: weight}, tmp_path / "model.pt")
    with pytest.raises(pk.ProbekitError, match=message):
        pk.load(tmp_path / "model.pt")


def test_a_bos_token_is_prepended_and_its_row_dropped(tmp_path):
    weights, config = random_checkpoint(d_vocab=4, d_vocab_out=4)
    torch.save({"model": weights, "cfg": config}, tmp_path / "model.pt")
    with pytest.raises(pk.ProbekitError, match="bos="):
        pk.load(tmp_path / "model.pt").for_process(pk.mess3())
    model = pk.load(tmp_path / "model.pt", bos=0).for_process(pk.mess3())
    tokens = tokens_for(length=6)
    expected = forward(weights, config, torch.nn.functional.pad(tokens + 1, (1, 0)))["logits"]
    torch.testing.assert_close(model.logits(tokens), expected[:, 1:, 1:].float())
    assert model.context == 6
