"""Stored tasks, checkpoints and stopped runs that use what has since been removed.

The files were written by the releases themselves, and are never regenerated.
"""

import json
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import probekit as pk
from probekit import migrations
from probekit.runs.made_from import refuse_stale, task_digest
from probekit.runs.run import run_task
from probekit.runs.task import read_task

DATA = Path(__file__).with_name("data")
EARLIER = DATA / "earlier-layers"
EXPECTED = json.loads((EARLIER / "expected.json").read_text())
TOKENS, C2 = [[0, 1, 2, 2, 1, 0]], pk.group("C2")
SETTINGS = {"curriculum": [2, 3], "pass_streak": 5, "pass_accuracy": 0.1, "checkpoints": 2}


@pytest.mark.parametrize("layer", migrations.EARLIER_LAYERS)
def test_a_checkpoint_of_an_earlier_layer_computes_what_it_did(layer, tmp_path):
    opened = pk.load(EARLIER / f"{layer}.safetensors")
    for model in (opened, pk.load(opened.save(tmp_path / "again"))):
        logits, found = model.run(TOKENS, "blocks.1.state")
        for ours, key in ((logits, "logits"), (found["blocks.1.state"], "state")):
            # The release's own float32 figures differ by 4e-6 of their size between processors.
            assert ours[0, -1].tolist() == pytest.approx(EXPECTED[layer][key], abs=2e-6, rel=1e-5)


def test_renamed_keys_of_a_task():
    stored = {
        "model": {"kind": "load", "symbols": [2, 0]},
        "data": {"symbols": "ab"},
        "fit_hmm": {"patience": 2},
        "train": {"patience": 3},
        "track": {"horizon": 8, "sequences": 20},
        "intervene": {"sites": "a", "horizon": 2},
        "localise": {"sites": ["a"]},
        "compare": {"model": {"kind": "tanh", "legacy": True}, "train": {"patience": 2}},
    }
    assert migrations.task(stored) == stored | {
        "model": {"kind": "load", "token_ids": [2, 0]},
        "train": {"pass_streak": 3},
        "track": {"rollout_length": 8, "n_sequences": 20},
        "intervene": {"site": "a", "horizon": 2},
        "localise": {"site": "a"},
        "compare": {
            "model": {"kind": "tanh", "output_matrix": True, "d_state": 64},
            "train": {"pass_streak": 2},
        },
    }


def test_the_command_of_an_earlier_run_still_finds_it_with_every_section(tmp_path):
    tasks = DATA / "written-by-71aae1b" / "every-section"
    shutil.copy(tasks / "task.toml", tmp_path)
    for name in ("results.json", "report.html"):  # so that it is finished
        shutil.copy(tasks.parent / "saved" / "switch" / name, tmp_path)
    record = json.loads((tmp_path / "results.json").read_text())
    record["switch"]["settings"]["made_from"] = {"task": task_digest(tmp_path)}
    (tmp_path / "results.json").write_text(json.dumps(record))

    for source in (tasks / "given.toml", tmp_path):
        assert run_task(read_task(source), tmp_path) == record
    assert (tmp_path / "task.toml").read_bytes() == (tasks / "task.toml").read_bytes()
    with pytest.raises(pk.ProbekitError, match="another run"):
        run_task(read_task(tasks / "given.toml", {"intervene.trials": 50}), tmp_path)


def test_an_earlier_run_is_checked_by_the_digest_of_its_models_weights(tmp_path):
    def check(layer, digest):
        (tmp_path / "task.toml").write_text("")
        record = json.loads((DATA / "written-by-71aae1b/saved/switch/results.json").read_text())
        record["switch"]["settings"]["made_from"] = {"task": task_digest(tmp_path), "model": digest}
        (tmp_path / "results.json").write_text(json.dumps(record))
        model = {"kind": "load", "path": str(DATA / "files-format-1" / f"{layer}.safetensors")}
        refuse_stale([(tmp_path, {"seed": 0, "model": model})])

    of_gru, of_linear = "ebb94b964f1457d0", "53293ebda3d2e798"  # as 71aae1b computed them
    with warnings.catch_warnings(action="error"):
        check("gru", of_gru)
    with pytest.raises(pk.ProbekitError, match="has since changed"):
        check("lstm", of_gru)
    with pytest.warns(pk.ProbekitWarning, match="cannot be checked"):
        check("linear", of_linear)  # its weights are converted on opening


def test_a_stopped_run_of_the_first_release_ends_where_that_release_ended_it(tmp_path):
    folder = shutil.copytree(DATA / "recurrent-run-format-1", tmp_path / "run")
    found = run_task(read_task(folder), folder)["train"]
    assert found["kl"] == pytest.approx(0.664633, rel=1e-4)
    assert "earlier form" in found["warnings"][0]


def test_a_stopped_run_with_renamed_keys_goes_on(tmp_path):
    folder = shutil.copytree(EARLIER / "linear-run", tmp_path / "run")
    found = run_task(read_task(folder), folder, progress=False)
    assert found["train"]["kl"] == pytest.approx(EXPECTED["linear-run"]["kl"], rel=0.01)
    assert found["track"]["settings"]["rollout_length"] == 8


@pytest.mark.parametrize(("layer", "d_state"), [("linear", 4), ("mamba3", 2), ("aussm", 2)])
def test_only_the_same_training_goes_on_with_an_earlier_layer(layer, d_state, tmp_path):
    stored = EARLIER / f"{layer}-run" / "checkpoints"
    folder = shutil.copytree(stored, tmp_path / "checkpoints")

    def train(steps):
        model = pk.recurrent(C2, layer, d_model=4, d_state=d_state)
        return pk.train(model, C2, steps, folder=folder, progress=False, **SETTINGS)

    with pytest.raises(pk.ProbekitError, match="another training run"):
        train(13)
    assert (folder / "resume.state").read_bytes() == (stored / "resume.state").read_bytes()
    for history in (train(12), train(12)):
        # Converted parameters take slightly other steps than the earlier ones would have.
        assert history.table["kl"].iloc[-1] == pytest.approx(EXPECTED[f"{layer}-run"]["kl"], 0.01)
        start = load_file(stored / "step-00000000.safetensors")["embed.weight"]
        assert torch.equal(history.checkpoints[0].network.embed.weight, start)


def test_fine_tuning_of_an_earlier_layer_goes_on_from_the_same_checkpoint_alone(tmp_path):
    folder = shutil.copytree(EARLIER / "fine-tuning", tmp_path / "checkpoints")
    start = EARLIER / "fine-tuning" / "step-00000000.safetensors"
    other = pk.load(start)
    other.network.head.bias.data += 1
    options = {"length": 4, "checkpoints": 2, "folder": folder, "progress": False}
    with pytest.raises(pk.ProbekitError, match="another training run"):
        pk.train(other, pk.mess3(), 8, **options)
    history = pk.train(pk.load(start), pk.mess3(), 8, **options)
    assert history.table["kl"].iloc[-1] == pytest.approx(0.278966, rel=1e-4)  # as it was
