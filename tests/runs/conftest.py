import multiprocessing
import os
import time

import pytest

TINY = """\
description = "Small enough to run in a moment"

[process]
kind = "mess3"

[model]
kind = "tanh"
d_model = 8
d_state = 8

[train]
steps = 12
length = 5
batch_size = 8
checkpoints = 2
"""

# Models that misbehave only while the file `armed` exists.
BUILDERS = """\
import os, signal, time
from pathlib import Path

import probekit as pk
from sizes_beside_builders import WIDTH

SIGNALS = Path(os.environ["SIGNALS"])
ARMED = os.getpid() != int(os.environ["TEST_PID"]) and (SIGNALS / "armed").exists()

def sound():
    print("a line that is no reply")
    return pk.recurrent(pk.mess3(), "tanh", d_model=WIDTH, d_state=WIDTH)

def wide():
    return pk.recurrent(pk.mess3(), "tanh", d_model=2 * WIDTH, d_state=WIDTH)

def faulty():
    model = sound()
    if (SIGNALS / "armed").exists():
        model.network.head.forward = lambda x: 1 / 0
    return model

def dying():
    if ARMED:
        os.kill(os.getpid(), signal.SIGKILL)
    return sound()

def hanging():
    if ARMED:
        (SIGNALS / "armed").write_text(f"{os.getpid()} {os.getppid()} {__file__}")
        (SIGNALS / "armed").rename(SIGNALS / "hanging")
        time.sleep(600)
    return sound()
"""


@pytest.fixture
def tiny(tmp_path):
    (tmp_path / "tiny.toml").write_text(TINY)
    return tmp_path / "tiny.toml"


@pytest.fixture
def own_model_task(tmp_path, monkeypatch):
    """A task on the user's own code and data. Vary model.function to choose a builder."""
    monkeypatch.setenv("SIGNALS", str(tmp_path))
    monkeypatch.setenv("TEST_PID", str(os.getpid()))
    inputs = tmp_path / "inputs"
    inputs.mkdir()
    (inputs / "builders.py").write_text(BUILDERS)
    (inputs / "sizes_beside_builders.py").write_text("WIDTH = 8\n")
    (inputs / "process.json").write_text('{"kind": "mess3", "x": 0.1}')
    (inputs / "task.toml").write_text(
        'process = "process.json"\n[model]\nkind = "python"\npath = "builders.py"\n'
        + TINY[TINY.index("[train]") :]
    )
    return inputs / "task.toml"


@pytest.fixture(scope="session")
def wait_for():
    def wait(condition):
        deadline = time.monotonic() + 300
        while not (found := condition()):
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.01)
        return found

    return wait


@pytest.fixture
def start():
    """Runs Python source in a new process, forked from one that has done the slow imports."""
    context = multiprocessing.get_context("forkserver")
    stages = [f"probekit.runs.stages.{name}" for name in ("model", "train")]
    context.set_forkserver_preload(["torch._dynamo", "probekit.runs.sweep", *stages])
    processes = []

    def started(source, **names):
        processes.append(context.Process(target=exec, args=(source, names)))
        processes[-1].start()
        return processes[-1]

    yield started
    for process in processes:
        process.kill()
        process.join()
