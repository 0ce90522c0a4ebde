import json

import pytest

import probekit as pk

FILTER = """
import probekit as pk

def build():
    return pk.BeliefNet.from_process(pk.mess3()).as_model()
"""


def results(folder):
    return json.loads((folder / "results.json").read_text())


@pytest.fixture
def steps(tmp_path):
    """A folder in which a random filter becomes Mess3's."""
    (tmp_path / "steps").mkdir()
    for step, network in enumerate([pk.BeliefNet(3, 3), pk.BeliefNet.from_process(pk.mess3())]):
        network.as_model().save(tmp_path / "steps" / f"step-{step}.safetensors")
    return tmp_path / "steps"


def test_a_folder_gives_the_process_and_its_states_across_training(command, steps, tmp_path):
    command("extract", steps, "--length", 6, "--out", "out")
    record = results(tmp_path / "out")
    assert record["extract"]["n_states"] == 3
    assert record["extract_checkpoints"]["steps"]["1"]["n_states"] == 3
    saved = pk.load_process(tmp_path / "out" / "extracted.json")
    assert saved.extracted and saved.transitions == pytest.approx(pk.mess3().transitions, abs=1e-5)


def test_a_family_for_a_users_own_code(command, tmp_path):
    (tmp_path / "net.py").write_text(FILTER)
    printed = command("extract", "--model", "net.py:build", "--family", "mess3", "--length", 6)
    assert "x = 0.05, alpha = 0.85" in printed


def test_probing_with_no_process_extracts_one(command, steps):
    printed = " ".join(command("probe", steps, "--length", 6).split())
    assert "Of the checkpoints from 0 to 1" in printed and "from checkpoint 0 to 1" in printed
    assert "an HMM of 3," in printed and "not tested Predicts this process" in printed


def test_nothing_is_probed_after_a_poor_fit(command):
    pk.transformer(pk.mess3(), n_layers=1, d_model=16, d_mlp=16, n_ctx=7).save("fresh.safetensors")
    printed = " ".join(command("probe", "fresh.safetensors").split())
    assert printed.startswith("No fit") and "nothing was probed" in printed


def test_a_model_that_defines_no_process_needs_one_named(command):
    pk.exact_tracker(pk.group("C2")).save("tracker.safetensors")
    printed = command("probe", "tracker.safetensors", status=2)
    assert "model of a group" in printed and "--process" in printed


def test_a_task_needs_no_process(command, steps, tmp_path):
    task = '[model]\npath = "steps"\n[extract]\nlength = 6\nfamily = "mess3"\n'
    (tmp_path / "task.toml").write_text(task)
    command("run", "task.toml", "--out", "out")
    assert results(tmp_path / "out")["extract"]["parameters"]["x"] == pytest.approx(0.05, abs=1e-3)
