import os
import signal
from importlib import import_module

import pandas as pd
import psutil
import pytest

import probekit as pk
from probekit.runs.run import read_results, run_task
from probekit.runs.sweep import sweep
from probekit.runs.sweeps import folder as sweep_folder
from probekit.runs.sweeps import workers
from probekit.runs.sweeps.grid import read_plan
from probekit.runs.task import read_task

QUIETLY = {"device": "cpu", "progress": False}
SWEEP_THAT_HANGS = """
import os, signal
from probekit.runs.sweep import sweep

signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ.update(SIGNALS=signals, TEST_PID=str(os.getpid()))
try:
    sweep(task, {"model.function": ["hanging"]}, folder=folder, device="cpu", threads=2)
except KeyboardInterrupt:
    raise SystemExit(130)
"""


def test_failed_cells_are_recorded_and_a_rerun_tries_only_them(own_model_task, tmp_path):
    folder, grid = tmp_path / "out", {"model.function": ["faulty", "dying", "sound"]}
    (tmp_path / "armed").touch()
    import_module("torch._dynamo")  # torch sets a variable of its own when this first loads
    environment = dict(os.environ)
    first = sweep(own_model_task, grid, folder=folder, workers=2, **QUIETLY)
    assert dict(os.environ) == environment
    faulty, dying, sound = first.table["error"]
    assert "ZeroDivisionError" in faulty and "process died" in dying and sound is pd.NA
    assert "Traceback" in first.errors["function=faulty"]
    assert "SIGKILL" in first.errors["function=dying"]
    assert first.best == "function=sound" and first.summary.startswith("1 of 3 cells finished")
    assert pd.read_csv(folder / "table.csv")["error"].notna().tolist() == [True, True, False]

    finished = folder / "cells" / "function=sound" / "results.json"
    written = finished.stat().st_mtime_ns
    (tmp_path / "armed").unlink()
    second = sweep(own_model_task, grid, folder=folder, workers=1, **QUIETLY)
    assert not second.errors and finished.stat().st_mtime_ns == written
    alone = read_task(own_model_task, {"model.function": "sound"})
    kl = run_task(alone, tmp_path / "alone", device="cpu")["train"]["kl"]
    assert second.table["train.kl"].tolist() == pytest.approx([kl] * 3, rel=1e-4)
    assert read_results(folder)["sweep"]["errors"] == {}


def test_an_overwrite_whose_cells_all_fail_keeps_the_earlier_sweep(own_model_task, tmp_path):
    folder, grid = tmp_path / "out", {"model.function": ["faulty"]}
    sweep(own_model_task, {"model.function": ["sound"]}, folder=folder, **QUIETLY)
    earlier, cell = (folder / "table.csv").read_bytes(), folder / "cells" / "function=sound"
    (tmp_path / "armed").touch()
    with pytest.warns(pk.ProbekitWarning, match="was kept"):
        failed = sweep(own_model_task, grid, folder=folder, overwrite=True, **QUIETLY)
    assert (folder / "table.csv").read_bytes() == earlier and "train" in read_results(cell)
    assert failed.errors and read_results(failed.folder)["sweep"]["errors"]
    (tmp_path / "armed").unlink()
    assert not sweep(own_model_task, grid, folder=folder, **QUIETLY).errors
    assert (folder / "table.csv").read_bytes() != earlier and not cell.exists()


@pytest.mark.parametrize(
    ("grid", "options", "message"),
    [
        ({"train.optimizer": ["sgd", "adam"]}, {}, "optimizer = adam: .*'adamw'"),
        ({"train.steps": [5, 0]}, {}, "steps = 0"),
        ({"process.x": [0.1, 7.0]}, {}, "x = 7.0"),
        ({"model.d_sate": [4]}, {}, "Did you mean 'd_state'"),
        ({"probe.sites": ["blocks.0.state", "blocks.1.state"]}, {}, "blocks.1.state"),
        ({"seed": [0]}, {"device": "abacus"}, "not available"),
        ({"seed": [0]}, {"workers": 0}, "workers must be"),
        ({"seed": [0]}, {"scheduler": ""}, "must be an address"),
    ],
)
def test_a_mistake_in_any_cell_is_refused_before_one_runs(tiny, tmp_path, grid, options, message):
    with pytest.raises(pk.ProbekitError, match=message):
        sweep(tiny, grid, folder=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_folder_takes_a_grown_grid_and_no_other_sweep(tiny, tmp_path):
    folder, small = tmp_path / "out", read_plan(tiny, {"seed": [0]})
    cell = folder / "cells" / "seed=0"
    with sweep_folder.claimed(folder, small, overwrite=False) as held:
        sweep_folder.store_plan(held, small)
        run_task(small.cells[0].task, cell)
        with pytest.raises(pk.ProbekitError, match="Another probekit command"):
            sweep(tiny, {"seed": [0]}, folder=folder)
    with sweep_folder.claimed(folder, read_plan(tiny, {"seed": [0, 1]}), overwrite=False):
        pass
    refusals = {
        "holds another sweep": lambda: sweep(tiny, {"seed": [1]}, folder=folder),
        "is 12 there and 5 here": lambda: sweep(
            tiny, {"seed": [0]}, folder=folder, overrides={"train.steps": 5}
        ),
        "not a sweep's": lambda: sweep(tiny, {"seed": [0]}, folder=tmp_path),
        "a single run": lambda: sweep(tiny, {"seed": [0]}, folder=cell, overwrite=True),
        "holds a sweep": lambda: run_task(read_task(tiny), folder, overwrite=True),
    }
    for message, attempt in refusals.items():
        with pytest.raises(pk.ProbekitError, match=message):
            attempt()
    (cell / "notes.txt").write_text("mine")
    other = read_plan(tiny, {"seed": [1]})
    with sweep_folder.claimed(folder, other, overwrite=True) as held:
        sweep_folder.store_plan(held, other)
        run_task(other.cells[0].task, other.cells[0].folder_in(held.path))
        assert (cell / "results.json").exists()
    assert [path.name for path in cell.rglob("*")] == ["notes.txt"]


def test_the_default_pool_fills_the_cores_and_no_more(monkeypatch):
    monkeypatch.setattr(workers, "cpu_count", lambda: 8)
    assert [workers.pool_size(None, threads, "cpu") for threads in (1, 3, 8)] == [8, 2, 1]
    with pytest.warns(pk.ProbekitWarning, match="contend for 8 cores"):
        workers.pool_size(3, 3, "cpu")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_sweep_leaves_no_worker_behind(own_model_task, tmp_path, start, wait_for, stop):
    (tmp_path / "armed").touch()
    names = {"task": own_model_task, "folder": tmp_path / "out", "signals": str(tmp_path)}
    parent = start(SWEEP_THAT_HANGS, **names)
    wait_for((tmp_path / "hanging").exists)
    worker = psutil.Process(int((tmp_path / "hanging").read_text().split()[0]))
    assert worker.environ()["OMP_NUM_THREADS"] == worker.environ()["OPENBLAS_NUM_THREADS"] == "2"
    os.kill(parent.pid, stop)
    parent.join()
    assert parent.exitcode == (130 if stop == signal.SIGINT else -stop)

    def is_gone():
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(is_gone)
