"""Each main call once, at a small size.

`make test-oldest` runs this against a wheel, with transformer-lens 2.18 and the oldest libraries
that pyproject.toml allows. What the calls compute is tested elsewhere.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import probekit as pk

pytestmark = pytest.mark.filterwarnings("ignore::probekit.ProbekitWarning")
MESS3 = pk.mess3()
SIZES = {"n_layers": 1, "d_model": 16, "d_mlp": 32, "n_ctx": 6}
QUIET = {"progress": False}
TASK = """
[process]
kind = "mess3"
[model]
kind = "transformer"
n_layers = 1
d_model = 8
n_ctx = 5
[train]
steps = 5
checkpoints = 1
[probe]
"""


@pytest.fixture(scope="module")
def trained():
    model = pk.transformer(MESS3, **SIZES)
    pk.train(model, MESS3, 150, learning_rate=0.02, checkpoints=0, **QUIET)
    return model


@pytest.fixture(scope="module")
def live(trained):
    return trained.to_transformer_lens()


def saved(result, folder):
    """Saving draws every figure and renders the report."""
    result.save(folder / "result")
    assert json.loads((folder / "result" / "results.json").read_text())
    assert "<table" in (folder / "result" / "report.html").read_text()
    return result


def test_a_live_model_is_probed(trained, live, tmp_path):
    theirs = saved(pk.probe(live, MESS3, **QUIET), tmp_path).table
    ours = pk.probe(trained, MESS3, **QUIET).table
    assert list(theirs["r2"]) == pytest.approx(list(ours["r2"]), abs=1e-4)
    assert (theirs["r2"] > theirs["untrained_r2"]).all()


def test_a_live_model_is_steered(trained, live, tmp_path):
    theirs = saved(pk.intervene(live, MESS3, **QUIET), tmp_path).table
    ours = pk.intervene(trained, MESS3, **QUIET).table
    for column in ("erased_kl", "steered_kl", "closed"):
        assert list(theirs[column]) == pytest.approx(list(ours[column]), abs=1e-4, nan_ok=True)


def test_a_live_model_is_localised(trained, live, tmp_path):
    theirs = saved(pk.localise(live, MESS3, **QUIET), tmp_path).table
    ours = pk.localise(trained, MESS3, **QUIET).table
    for column in ("share", "ablated_kl"):
        assert dict(theirs[column]) == pytest.approx(dict(ours[column]), abs=2e-3)


def test_its_process_and_its_dimensions_are_found(trained, tmp_path):
    assert saved(pk.extract(trained, **QUIET), tmp_path / "process").n_states == 3
    saved(pk.spectrum(trained, MESS3, **QUIET), tmp_path)


def test_labels_are_probed(trained, tmp_path):
    tokens = MESS3.sample(200, 6).tokens
    result = pk.probe(trained, data=tokens, labels=tokens == 0, untrained_draws=2, **QUIET)
    assert saved(result, tmp_path).verdict == "not_learned"


def test_checkpoints_load(trained, tmp_path):
    tokens = MESS3.sample(4, 6, seed=0).tokens
    again = pk.load(trained.save(tmp_path / "model"))
    assert torch.equal(again.logits(tokens), trained.logits(tokens))
    hooked = pk.load(Path(__file__).parent / "models" / "data" / "whole_model.pt")
    assert hooked.logits(tokens).isfinite().all()


def test_a_hugging_face_model_is_read():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=3, n_positions=6, n_embd=8, n_layer=1, n_head=2)
    network, tokens = GPT2LMHeadModel(config).eval(), torch.tensor([[0, 1, 2, 1]])
    torch.testing.assert_close(pk.wrap(network).logits(tokens), network(tokens).logits)


def test_two_models_are_compared(trained, tmp_path):
    gru = pk.recurrent(MESS3, "gru", d_model=8)
    saved(pk.train(gru, MESS3, 5, length=6, checkpoints=0, **QUIET), tmp_path / "training")
    saved(pk.compare(trained, gru, MESS3, length=5, **QUIET), tmp_path)


def test_an_hmm_is_fitted(tmp_path):
    tokens = pk.golden_mean().sample(20, 50, seed=0).tokens
    saved(pk.fit_hmm(tokens, 2, **QUIET), tmp_path)


def test_a_task_runs_from_the_command_line(tmp_path):
    (tmp_path / "task.toml").write_text(TASK)
    command = [sys.executable, "-m", "probekit"]
    subprocess.run([*command, "run", "task.toml", "--out", "run"], cwd=tmp_path, check=True)
    assert (tmp_path / "run" / "report.html").is_file()
    listed = subprocess.run([*command, "tasks"], cwd=tmp_path, capture_output=True, text=True)
    assert "mess3" in listed.stdout
