"""Runs that are killed, interrupted, short of disk or started twice."""

import errno
import os
import random
import shutil
import signal
import time

import pytest

import probekit as pk
from probekit.models.checkpoints.store import read_description
from probekit.runs.run import run_task
from probekit.runs.task import read_task
from probekit.training import resume
from probekit.training.trainer import Trainer

# The command, saving so often that a kill may well fall in mid-save. It never gets past `limit`.
COMMAND = """
import signal, time
from probekit.cli.main import main
from probekit.training import resume, trainer

signal.signal(signal.SIGINT, signal.default_int_handler)
resume.SAVE_EVERY_SECONDS, resume._MOST_TIME_SAVING = 0.0, 1.0
update = trainer.Trainer._update

def held_back(self):
    time.sleep(600 if self.step >= limit else 0)
    update(self)

trainer.Trainer._update = held_back
main(["run", task, "--out", folder, "--device", "cpu"])
"""
# A curriculum and a plateau schedule, so that there is state beyond the optimiser's.
GROUP_TASK = """\
process = "C2"
model = { kind = "gru", d_model = 8, d_state = 8 }

[train]
steps = 120
batch_size = 16
curriculum = [2, 3, 4, 24]
pass_accuracy = 0.7
pass_streak = 12
schedule = "plateau"
learning_rate = 0.01
checkpoints = 6
"""


def saved_step(folder):
    file = folder / "checkpoints" / "resume.state"
    return read_description(file)["progress"]["step"] if file.exists() else -1


def products(folder):
    files = [*folder.glob("checkpoints/step-*"), *folder.glob("figures/*"), *folder.glob("re*.*")]
    return {file.name: file.read_bytes() for file in files}


@pytest.fixture
def steps_taken(monkeypatch):
    steps, update = [], Trainer._update
    monkeypatch.setattr(Trainer, "_update", lambda self: (steps.append(self.step), update(self)))
    return steps


def finish(task, folder):
    return run_task(read_task(task), folder, device="cpu", progress=False)


def test_a_run_killed_at_random_moments_ends_as_one_never_stopped(
    tmp_path, start, wait_for, steps_taken
):
    task = tmp_path / "group.toml"
    task.write_text(GROUP_TASK)
    record = finish(task, tmp_path / "whole")
    last = steps_taken[-1]
    assert len({line["length"] for line in record["train"]["steps"].values()}) > 1
    rng, folder = random.Random(0), tmp_path / "killed"
    for quarter in range(4):  # each kill falls on the rerun of the one before
        moment = rng.randint(1 + quarter * last // 4, (quarter + 1) * last // 4 - 3)
        limit = (quarter + 1) * last // 4
        child = start(COMMAND, task=str(task), folder=str(folder), limit=limit)
        wait_for(lambda moment=moment: saved_step(folder) >= moment)
        time.sleep(rng.uniform(0, 0.02))
        child.kill()
        child.join()
        assert child.exitcode == -signal.SIGKILL
        saved, copy = saved_step(folder), shutil.copytree(folder, tmp_path / f"rerun-{quarter}")
        steps_taken.clear()
        finish(task, copy)
        assert saved > 0 and steps_taken == list(range(saved, last + 1))
        assert products(copy) == products(tmp_path / "whole")
        assert not list(copy.rglob("*.partial"))


def test_a_second_command_is_refused_and_ctrl_c_leaves_a_run_to_go_on_with(
    tiny, tmp_path, start, wait_for, steps_taken
):
    folder = tmp_path / "run"
    child = start(COMMAND, task=str(tiny), folder=str(folder), limit=8)
    wait_for(lambda: saved_step(folder) >= 1)
    for overwrite in (False, True):
        with pytest.raises(pk.ProbekitError, match="Another probekit command"):
            run_task(read_task(tiny), folder, overwrite=overwrite)
    os.kill(child.pid, signal.SIGINT)
    child.join()
    assert child.exitcode == 130
    assert pk.load(folder).logits([[0, 1]]).shape == (1, 2, 3)
    record = finish(tiny, folder)
    assert steps_taken[0] >= 1
    assert record == finish(tiny, tmp_path / "whole")


@pytest.mark.parametrize("full_at", ["resume.state", "step-00000012.safetensors", "results.json"])
def test_a_full_disk_leaves_the_last_checkpoint_readable(
    tiny, tmp_path, monkeypatch, steps_taken, full_at
):
    folder, fsync = tmp_path / "run", os.fsync

    def full(descriptor):
        if len(steps_taken) > 5 and any(folder.rglob(f".{full_at}.*")):
            os.ftruncate(descriptor, 10)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(resume.ResumeFile, "is_due", lambda self: True)
        patch.setattr(os, "fsync", full)
        with pytest.raises(pk.ProbekitError, match="No space left"):
            finish(tiny, folder)
    assert saved_step(folder) >= 5
    assert not list(folder.rglob("*.partial")) and not (folder / "results.json").exists()
    assert pk.load(folder).logits([[0, 1]]).isfinite().all()
    finish(tiny, folder)
    finish(tiny, tmp_path / "whole")
    assert products(folder) == products(tmp_path / "whole")


def test_dropout_goes_on_with_the_same_random_numbers(tmp_path, monkeypatch):
    import torch

    def trained(folder):
        model = pk.recurrent(pk.mess3(), "tanh", d_model=8, n_layers=2)
        model.network.between = torch.nn.Dropout(0.5)
        pk.train(model, pk.mess3(), 8, length=4, folder=folder, checkpoints=0, device="cpu")
        return model.network.head.weight

    save = resume.ResumeFile.save

    def save_then_stop(self, progress):
        save(self, progress)
        if progress["step"] == 4:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(resume.ResumeFile, "is_due", lambda self: True)
        patch.setattr(resume.ResumeFile, "save", save_then_stop)
        trained(tmp_path / "stopped")
    assert torch.equal(trained(tmp_path / "stopped"), trained(None))
