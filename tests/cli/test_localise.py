import json
from pathlib import Path

import pytest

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
