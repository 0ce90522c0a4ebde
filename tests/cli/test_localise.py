import json
from pathlib import Path

import numpy as np
import pytest

import probekit as pk

TASK = """
process = "mess3"
model = { kind = "transformer", n_ctx = 5, n_layers = 1, n_heads = 2, d_model = 8, d_mlp = 8 }
train = { steps = 2 }
localise = { untrained_draws = 2 }
intervene = { target = "next_token", positions = [3, 4], window = 2, trials = 20 }
"""


def test_the_task_section_and_the_command_agree(command):
    Path("task.toml").write_text(TASK)
    command("run", "task.toml", "--out", "run", "--quiet")
    record = json.loads(Path("run/results.json").read_text())
    assert record["intervene"]["settings"]["positions"] == [3, 4]
    shares = {name: line["share"] for name, line in record["localise"]["components"].items()}
    assert sum(shares.values()) == pytest.approx(1, abs=1e-5)
    printed = command("localise", "run", "--quiet")
    assert f"{shares['embed']:.4f}" in printed and "untrained" in printed


def test_a_model_must_be_named(command):
    assert "Name either" in command("localise", "--process", "mess3", status=2)


@pytest.mark.filterwarnings("ignore::probekit.ProbekitWarning")
def test_the_options_that_probe_has(command, monkeypatch):
    for name, seed in (("model", 0), ("twin", 1)):
        sizes = {"n_ctx": 6, "n_layers": 1, "n_heads": 1, "d_model": 8, "d_mlp": 8}
        pk.transformer(pk.mess3(), seed=seed, **sizes).save(f"{name}.safetensors")
    tokens = np.random.default_rng(0).integers(3, size=(60, 6))
    np.savetxt("data.txt", tokens, fmt="%d")
    np.savetxt("labels.txt", tokens == 1, fmt="%d")
    shared = ("model.safetensors", "--data", "data.txt", "--untrained", "twin.safetensors")
    shared += ("--untrained-draws", 2, "--quiet")
    labelled = ("localise", *shared, "--labels", "labels.txt", "--quantities")
    assert "blocks.0.mlp" in command(*labelled, "--site", "embed,blocks.0.mlp", status=2)
    settings = []
    monkeypatch.setattr(pk.Result, "__repr__", lambda r: settings.append(r.settings) or r.site)
    site = "blocks.0.hook_resid_mid"
    assert site in command(*labelled, "--site", site)
    command("spectrum", *shared)
    assert settings[0]["target"] == "labels"
    draws = {"permuted": 2, "given": 1}
    assert [found["untrained_draws"] for found in settings] == [draws, draws]
