import random
import warnings

import matplotlib
import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info

import probekit as pk
from probekit.runs.folder import claimed
from probekit.runs.run import run_task
from probekit.runs.task import read_task

FRESH_MODULE = """\
from torch import nn

def build():
    return nn.Sequential(nn.Embedding(3, 8), nn.Linear(8, 3))
"""


def run(task, folder, overrides=None, **options):
    return run_task(read_task(task, overrides), folder, device="cpu", progress=False, **options)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_is_repeatable_and_never_taken_by_another(tiny, tmp_path):
    folder = tmp_path / "run"
    first = run(tiny, folder)
    run(folder, tmp_path / "again")  # from the resolved task.toml
    results = [(place / "results.json").read_bytes() for place in (folder, tmp_path / "again")]
    assert results[0] == results[1]

    (folder / "checkpoints-kept").mkdir()
    for name in ("notes.txt", "figures/mine.png", "checkpoints-kept/step-00000012.safetensors"):
        (folder / name).write_text("mine")
    before, written = snapshot(folder), (folder / "results.json").stat().st_mtime_ns
    assert run(tiny, folder, {"description": "reworded"}) == first
    with pytest.raises(pk.ProbekitError, match=r"train\.steps is 12 there and 7 here"):
        run(tiny, folder, {"train.steps": 7})
    with pytest.raises(pk.ProbekitError, match="--overwrite would delete"):
        run(tiny, folder, {"model": {"path": str(folder)}}, overwrite=True)
    assert snapshot(folder) == before and (folder / "results.json").stat().st_mtime_ns == written

    other = run(tiny, folder, {"train.steps": 7, "seed": 1}, overwrite=True)
    assert other["train"]["kl"] != first["train"]["kl"]
    assert not (folder / "checkpoints/step-00000012.safetensors").exists()
    assert list(snapshot(folder).values()).count(b"mine") == 3


def test_a_folder_of_the_users_is_left_as_it_was(tiny, tmp_path):
    before = snapshot(tmp_path)
    with pytest.raises(pk.ProbekitError, match=r"not a run's \(tiny.toml\)"):
        run(tiny, tmp_path)
    with pytest.raises(pk.ProbekitError, match="as a folder"):
        run(tiny, tiny)
    assert snapshot(tmp_path) == before


def test_overwrite_keeps_the_users_own_task_and_checkpoints(tiny, tmp_path):
    theirs = tmp_path / "checkpoints" / "step-00000005.safetensors"
    theirs.parent.mkdir()
    theirs.write_text("mine")
    with pytest.raises(pk.ProbekitError, match="safetensors is a file of your own"):
        run(tiny, tmp_path, overwrite=True)
    own = tiny.rename(tmp_path / "task.toml")
    text = own.read_text()
    with pytest.raises(pk.ProbekitError, match="toml is a file of your own"):
        run(own, tmp_path, overwrite=True)
    assert own.read_text() == text and theirs.read_text() == "mine"


def test_a_changed_input_is_another_run_even_behind_a_process_file(tiny, tmp_path):
    (tmp_path / "outer.json").write_text('{"components": ["inner.json", "mess3"]}')
    (tmp_path / "inner.json").write_text('{"kind": "mess3", "x": 0.1}')
    task = read_task(tiny, {"process": str(tmp_path / "outer.json")})
    with claimed(tmp_path / "run", task, overwrite=False):
        pass
    (tmp_path / "inner.json").write_text('{"kind": "mess3", "x": 0.25}')
    with pytest.raises(pk.ProbekitError, match="since changed"):
        run_task(task, tmp_path / "run")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"probe.sites": ["blocks.0.hook_resid_pots"]}, "hook_resid_post"),
        ({"probe.target": "belief"}, "Did you mean 'beliefs'"),
        ({"train.optimizer": "adam"}, "Did you mean 'adamw'"),
        ({"track": {}}, "group"),
        ({"process.x": 2.0}, "x must be"),
    ],
)
def test_a_mistake_is_refused_before_training_and_leaves_the_folder_free(
    tiny, tmp_path, mistake, message
):
    with pytest.raises(pk.ProbekitError, match=message):
        run(tiny, tmp_path / "run", mistake)
    assert not (tmp_path / "run").exists()


def test_a_run_changes_no_global_state(tiny, tmp_path):
    def state():
        return (
            random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist(),  # noqa: NPY002
            torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype(),
            [pool["num_threads"] for pool in threadpool_info()], np.geterr(),
            dict(dict.items(matplotlib.rcParams)), list(warnings.filters),
        )  # fmt: skip

    run(tiny, tmp_path / "imports", {"train.steps": 1})
    before = state()
    run(tiny, tmp_path / "run", {"train.steps": 2})
    assert state() == before


def test_a_builder_that_sets_no_seed_gets_the_tasks_and_so_resumes(tiny, tmp_path):
    (tmp_path / "mine.py").write_text(FRESH_MODULE)
    own = {"model": {"kind": "python", "path": str(tmp_path / "mine.py")}}
    first = run(tiny, tmp_path / "run", own)
    (tmp_path / "run" / "results.json").unlink()
    assert run(tiny, tmp_path / "run", own) == first
    run(tiny, tmp_path / "other", own | {"seed": 1})
    initial = "checkpoints/step-00000000.safetensors"
    assert len({(tmp_path / name / initial).read_bytes() for name in ("run", "other")}) == 2
