import json

import pandas as pd
import pytest

TASK = """\
process = "mess3"
model = { kind = "tanh", d_model = 8 }
train = { length = 6, checkpoints = 1, optimizer = "sgd", clip = 0.0 }
probe = {}
"""
SWEEP = 'task = "base.toml"\n[grid]\ntrain.learning_rate = [0.1, 1e30]\n'


def test_a_failed_cell_sets_the_status_and_a_score_stands_beside_its_controls(command, tmp_path):
    (tmp_path / "base.toml").write_text(TASK)
    (tmp_path / "rates.toml").write_text(SWEEP)
    sweep = ["sweep", "rates.toml", "--workers", 1, "--set", "train.steps=10"]
    printed = " ".join(command(*sweep, status=1).split())
    assert "1 of 2 cells finished" in printed and "Training diverged" in printed

    folder = tmp_path / "runs" / "rates"
    table = pd.read_csv(folder / "table.csv", index_col="cell")
    assert table["error"].notna().tolist() == [False, True]
    probe = json.loads((folder / "cells" / table.index[0] / "results.json").read_text())["probe"]
    for name in ("r2", "shuffled_r2", "untrained_r2", "history_r2", "ngram_r2", "next_token_r2"):
        assert table[f"probe.{name}"].iloc[0] == pytest.approx(probe["sites"][probe["site"]][name])
    assert "1 of 1 cells finished" in command(*sweep, "--set", "grid.train.learning_rate=[0.1]")


def test_a_mistake_offers_the_nearest_and_writes_nothing(command, tmp_path):
    assert "Did you mean 'state-tracking'" in command("sweep", "state-traking", status=2)
    assert "probekit run mess3" in command("sweep", "mess3", status=2)
    assert "'steps'" in command("sweep", "state-tracking", "--set", "train.stpes=1", status=2)
    assert not list(tmp_path.iterdir())
