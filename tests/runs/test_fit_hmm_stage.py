import numpy as np
import pytest

import probekit as pk
from probekit.runs.stage import Run
from probekit.runs.task import read_task, resolve_task, stage

QUICK = {"fit_hmm.n_states": 4, "fit_hmm.restarts": 2, "fit_hmm.steps": 100}
QUICK |= {"fit_hmm.split_rounds": 2}


def prepared(task, folder):
    run = Run(task, folder, progress=False)
    for section in ("process", "data", "fit_hmm"):
        if section in task:
            stage(section).execute(run, **task[section])
    return run, run.results["fit_hmm"]


def test_the_belief_net_task_samples_its_process_and_measures_the_fit_against_it(tmp_path):
    small = {"process.n_states": 4, "fit_hmm.n_sequences": 200, "fit_hmm.length": 40}
    run, fit = prepared(read_task("belief-net", QUICK | small), tmp_path)
    assert run.process is fit.process and (len(run.data), len(run.held_back)) == (180, 20)
    assert abs(fit.record()["known"]["excess_loss"]) < 0.05
    assert "known_matrices" in fit.plots()
    saved = pk.load_process(tmp_path / "process.npz")
    np.testing.assert_array_equal(saved.transitions, fit.process.transitions)


def test_the_text_task_never_shows_the_hmm_what_is_held_back(tmp_path):
    (tmp_path / "book.txt").write_text("".join(np.random.default_rng(0).choice(list("ab\n"), 9000)))
    task = read_task("text", QUICK | {"data.path": str(tmp_path / "book.txt")})
    run, fit = prepared(task, tmp_path)
    seen = {chunk.tobytes() for chunk in fit.training + fit.validation}
    assert seen == {chunk.tobytes() for chunk in run.data.tokens}
    assert not seen & {chunk.tobytes() for chunk in run.held_back.tokens}
    assert run.process.shift_invariant and run.process.symbols == ("\n", "a", "b")


def test_it_needs_something_to_learn_from(tmp_path):
    with pytest.raises(pk.ProbekitError, match="nothing to learn from"):
        prepared(resolve_task({"fit_hmm": {"n_states": 2}}, tmp_path), tmp_path)
