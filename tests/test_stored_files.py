"""What the first release wrote still opens. These files are never regenerated."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest

import probekit as pk
from probekit.reporting import report
from probekit.runs.run import read_results, run_task
from probekit.runs.task import read_task
from probekit.training.trainer import Trainer

DATA = Path(__file__).with_name("data")
RUN, FILES = DATA / "run-format-1", DATA / "files-format-1"
TOKENS = [[0, 1, 2, 2, 1, 0]]
# For each file, the last logits or the last belief after those tokens.
EXPECTED = json.loads((FILES / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
def test_it_computes_what_it_did(name):
    if name == "run" or name.endswith(".safetensors"):
        found = pk.load(RUN if name == "run" else FILES / name).logits(TOKENS)
    else:
        found = pk.load_process(FILES / name).beliefs(TOKENS)
    assert found[0, -1].tolist() == pytest.approx(EXPECTED[name], abs=1e-5)


def test_the_run_goes_on_to_the_same_figures_without_training_again(tmp_path):
    folder = shutil.copytree(RUN, tmp_path / "run")  # it was stored without its report
    stored, again = read_results(RUN), run_task(read_task(folder), folder)
    assert again["train"]["steps"] == stored["train"]["steps"]
    assert (folder / "report.html").exists()
    line = stored["probe"]["sites"]["blocks.0.hook_resid_post"]
    found = again["probe"]["sites"]["blocks.0.hook_resid_post"]
    assert line.keys() <= found.keys()
    # The intervals, the table of n-grams and the tests are computed otherwise than they were.
    for column in ("r2", "mse", "shuffled_r2", "untrained_r2", "history_r2", "next_token_r2"):
        assert found[column] == pytest.approx(line[column], abs=1e-3)


def test_a_stopped_run_goes_on_to_the_weights_of_one_that_was_never_stopped(tmp_path):
    earlier = DATA / "written-by-71aae1b"
    folder = shutil.copytree(earlier / "stopped-run", tmp_path / "run")
    with (
        mock.patch.object(report, "_save_figures", return_value=[]),
        mock.patch.object(Trainer, "_update", autospec=True, side_effect=Trainer._update) as update,
    ):
        run_task(read_task(folder), folder, progress=False)
    assert update.call_count == 60  # it was stopped at step 40 of 100
    whole = pk.load(earlier / "run").logits(TOKENS[0][:5])
    assert pk.load(folder).logits(TOKENS[0][:5]).numpy() == pytest.approx(whole.numpy(), abs=1e-4)
    assert pk.load_result(folder).readout().coef_.shape == (3, 8)
