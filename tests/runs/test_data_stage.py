import numpy as np
import pytest

import probekit as pk
from probekit.reporting import report
from probekit.runs.run import run_task
from probekit.runs.stage import Run
from probekit.runs.task import read_task, stage

TOKENS = np.tile(pk.mess3().sample(20, 30).tokens, (3, 1))


@pytest.fixture
def task(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "_save_figures", lambda *arguments: [])
    np.save(tmp_path / "copies.npy", TOKENS)
    return read_task(tiny, {"data.path": str(tmp_path / "copies.npy")})


def test_copies_are_held_back_together_and_the_result_says_so(task, tmp_path):
    first = run_task(task, tmp_path / "run", progress=False)["train"]
    assert "40 of the 60 sequences repeat" in first["warnings"][0]
    (tmp_path / "run" / "results.json").unlink()
    assert run_task(task, tmp_path / "run", progress=False)["train"] == first


def test_a_run_that_began_with_a_split_by_index_goes_on_with_it(task, tmp_path, monkeypatch):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("probekit.data.holdout.draw_ids", lambda rows: np.arange(len(rows)))
        run = Run(task, tmp_path)
        run.process = pk.mess3()
        stage("data").execute(run, **task["data"])
        began = run_task(task, tmp_path / "run", progress=False)["train"]
    order = np.random.default_rng(0).permutation(60)
    np.testing.assert_array_equal([*run.held_back.tokens, *run.data.tokens], TOKENS[order])

    (tmp_path / "run" / "results.json").unlink()
    resumed = run_task(task, tmp_path / "run", progress=False)["train"]
    assert resumed["steps"] == began["steps"]
    assert ["--overwrite starts again" in warning for warning in resumed["warnings"]] == [True]
