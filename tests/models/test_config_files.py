"""YAML configs, as Hydra, Lightning and wandb write them."""

import argparse

import numpy as np
import pytest
import torch
import yaml

import probekit as pk
from probekit.formats import parse_yaml
from probekit.models.checkpoints.config_files import read_config_file
from tests.models.hooked_reference import forward, random_checkpoint, tokens_for, worst_error

pytestmark = pytest.mark.filterwarnings("ignore::probekit.ProbekitWarning")

# None of these shows in the weights, so a match shows that all three were read.
OPTIONS = {"act_fn": "gelu", "parallel_attn_mlp": True, "eps": 0.01}
WEIGHTS, CONFIG = random_checkpoint(**OPTIONS)
HYDRA = """
shared: {kind: gelu}
model:
  _target_: transformer_lens.HookedTransformerConfig
  act_fn: ${shared.kind}
  parallel_attn_mlp: yes
  eps: 1e-2
optimizer: {lr: 3e-4, eps: 1e-8}
"""
WANDB = {key: {"desc": None, "value": value} for key, value in OPTIONS.items()}
LAYOUTS = {
    "checkpoints/model.yml": yaml.safe_dump(OPTIONS),
    ".hydra/config.yaml": HYDRA,
    "hparams.yaml": yaml.dump({"cfg": argparse.Namespace(**OPTIONS)}),
    "config.yaml": yaml.safe_dump(WANDB | {"wandb_version": 1, "_wandb": {"value": {"t": 1}}}),
    "model_config.yaml": yaml.dump(OPTIONS | {"attn_scale": np.sqrt(8), "eps": np.float64(0.01)}),
    "cfg.yaml": yaml.safe_dump({"model": {"value": OPTIONS}}),
    "train_config.yaml": "a: &a {act_fn: gelu}\nb: {<<: *a, eps: 1.e-2, parallel_attn_mlp: true}",
}


def run_folder(folder, name, text):
    (folder / "checkpoints").mkdir()
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(text)
    torch.save(WEIGHTS, folder / "checkpoints/model.pt")
    return folder


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_is_found_and_read(tmp_path, name):
    model = pk.load(run_folder(tmp_path, name, LAYOUTS[name]))
    assert worst_error(model, tokens_for(), forward(WEIGHTS, CONFIG, tokens_for())) < 1e-4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("act_fn: gelu\nact_fn: relu", "config.yaml.*given twice"),
        ("model:\n\tact_fn: gelu", "config.yaml.*not valid YAML.*line 2.*not tabs"),
        ("act_fn: ${oc.env:ACT}", "only Hydra"),
        ("act_fn: ${act_fn}", "only Hydra"),
    ],
)
def test_what_cannot_be_read_is_refused(tmp_path, text, message):
    with pytest.raises(pk.ProbekitError, match=message):
        pk.load(run_folder(tmp_path, "config.yaml", text))


def test_a_number_that_the_script_read_as_text_agrees_with_its_file(tmp_path):
    (tmp_path / "config.yaml").write_text(HYDRA)
    torch.save({"model": WEIGHTS, "cfg": OPTIONS | {"eps": "1e-2"}}, tmp_path / "m.pt")
    assert pk.load(tmp_path / "m.pt").architecture()["eps"] == 0.01


def test_two_files_that_disagree_are_refused_until_one_is_chosen(tmp_path):
    run_folder(tmp_path, "hparams.yaml", HYDRA)
    (tmp_path / "config.json").write_text('{"act_fn": "relu"}')
    with pytest.raises(pk.ProbekitError, match=r"'relu' in .*json but 'gelu' in .*yaml"):
        pk.load(tmp_path)
    assert pk.load(tmp_path, config=tmp_path / "config.json").architecture()["act_fn"] == "relu"
    assert pk.load(tmp_path, config={"act_fn": "relu"}).architecture()["parallel_attn_mlp"]
    (tmp_path / "checkpoints/model.json").write_text('{"act_fn": "silu"}')
    assert pk.load(tmp_path).architecture()["act_fn"] == "silu"


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("{n_layers: 2, act_fn: gelu, lr: 1e-3, eps: 1e-8}", ["eps=1e-08 in"]),
        ("{model: {n_layers: 2}, data: {n_ctx: 7, eps: 0.1}}", ["eps=1e-05", "under 'data'"]),
        ("{model: {n_layers: 2}, sae: {act_fn: relu}}", ["guessed", "under 'sae'"]),
    ],
)
def test_an_option_that_may_be_something_elses_is_named(tmp_path, text, named):
    assumptions = " ".join(pk.load(run_folder(tmp_path, "config.yaml", text)).assumptions)
    assert all(words in assumptions for words in named)


def test_the_runs_config_is_found_from_inside_and_below(tmp_path, monkeypatch):
    monkeypatch.chdir(run_folder(tmp_path, "config.yaml", HYDRA) / "checkpoints")
    (tmp_path / "checkpoints/step_5").mkdir()
    torch.save(WEIGHTS, "step_5/model.pt")
    for source in ("model.pt", "step_5", tmp_path):
        assert pk.load(source).architecture()["act_fn"] == "gelu"


def test_a_tag_calls_nothing(tmp_path):
    marker = tmp_path / "marker"
    assert parse_yaml(f"!!python/object/apply:os.mkdir ['{marker}']") == [str(marker)]
    assert not marker.exists()


def test_aliases_do_not_multiply(tmp_path):
    lines = [f"a{k + 1}: &a{k + 1} {{<<: [*a{k}, *a{k}], x: *a{k}, y: *a{k}}}" for k in range(60)]
    (tmp_path / "c.yaml").write_text("\n".join(["a0: &a0 {z: 1}", *lines]))
    assert read_config_file(tmp_path / "c.yaml")["a60"]["z"] == 1
