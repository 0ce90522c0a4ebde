import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil
import pytest

import probekit as pk
from probekit.reporting.folder import OutputFolder
from probekit.runs.sweep import sweep
from probekit.runs.sweeps import cluster as transfer

ON_LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def with_children(pid):
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


@pytest.fixture
def cluster(own_model_task, tmp_path, wait_for):
    """The address of a real scheduler, and its process and those of two workers by id."""
    pytest.importorskip("distributed")
    processes, file = {}, tmp_path / "scheduler.json"

    def dask(*arguments):
        command = [sys.executable, "-m", "dask", *map(str, arguments), *ON_LOOPBACK]
        process = subprocess.Popen(command, cwd=tmp_path)
        processes[process.pid] = process

    try:
        dask("scheduler", "--port", 0, "--scheduler-file", file)
        wait_for(lambda: file.exists() and file.read_text().rstrip().endswith("}"))
        address = json.loads(file.read_text())["address"]
        for name in "ab":
            disk = tmp_path / f"disk-{name}"
            dask("worker", address, "--nthreads", 1, "--local-directory", disk)
        yield address, processes
    finally:
        for process in processes.values():
            for own in with_children(process.pid):
                with suppress(psutil.NoSuchProcess):
                    own.kill()
            process.wait()


def test_a_cluster_that_loses_a_worker_gives_the_table_of_the_local_pool(
    own_model_task, tmp_path, cluster, wait_for
):
    address, processes = cluster
    grid = {"model.function": ["sound", "hanging", "wide"]}
    options = {"device": "cpu", "progress": False}
    local = sweep(own_model_task, grid, folder=tmp_path / "local", workers=1, **options)
    assert not local.errors and local.table["train.kl"].nunique() == 2

    (tmp_path / "armed").touch()
    threads = ThreadPoolExecutor(1)
    running = threads.submit(
        sweep, own_model_task, grid, folder=tmp_path / "remote", scheduler=address, **options
    )
    threads.shutdown(wait=False)
    wait_for(lambda: (tmp_path / "hanging").exists() or running.done())
    assert not running.done(), running.result()
    _, worker, builder = (tmp_path / "hanging").read_text().split(maxsplit=2)
    assert Path(builder).relative_to(tmp_path).parts[0].startswith("disk-")  # a copy that was sent
    started = {p.pid: p for pid in processes for p in with_children(pid)}
    sockets = [s for process in started.values() for s in process.net_connections()]
    assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    started[int(worker)].kill()

    pd.testing.assert_frame_equal(running.result(600).table, local.table, check_exact=True)
    for file in (tmp_path / "local").rglob("[!.]*.*"):
        if file.is_file() and file.name != "resume.state":
            twin = tmp_path / "remote" / file.relative_to(tmp_path / "local")
            assert twin.read_bytes() == file.read_bytes(), file


def test_an_address_where_no_scheduler_answers_is_refused(tiny, tmp_path):
    dask = pytest.importorskip("dask")
    with socket.socket() as silent, dask.config.set({"distributed.comm.timeouts.connect": "200ms"}):
        silent.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(pk.ProbekitError, match="No dask scheduler answers"):
            sweep(tiny, {"seed": [0]}, folder=tmp_path / "out", scheduler=address)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "name", ["../out.txt", "a/../../out.txt", "{tmp}/out.txt", "link/out.txt", "task.toml", ".lock"]
)
def test_nothing_that_comes_back_lands_outside_the_cell(tmp_path, name):
    cell = tmp_path / "cell"
    cell.mkdir()
    (cell / "link").symlink_to(tmp_path)
    with pytest.raises(pk.ProbekitError, match="not a file inside"):
        transfer.unpack_run(
            {"report.html": b"", name.format(tmp=tmp_path): b""}, OutputFolder(cell, "run")
        )
    assert [*tmp_path.iterdir(), *cell.iterdir()] == [cell, cell / "link"]


def test_a_checkpoint_travels_with_its_config_and_no_other_neighbour(tmp_path, monkeypatch):
    for name in ("model.pt", "model.json", "config.json", "private.json", "other.pt"):
        (tmp_path / name).write_text("12345")
    task = {"model": {"path": str(tmp_path / "model.pt")}}
    sent = [file.name for file in transfer.travelling_inputs(task)]
    assert sent == ["config.json", "model.json", "model.pt"]
    monkeypatch.setattr(transfer, "MAX_BYTES", 14)
    with pytest.raises(pk.ProbekitError, match="past the limit"):
        transfer.travelling_inputs(task)


def test_a_trainers_folder_travels_whole_enough_to_load_without_its_optimiser(tmp_path):
    for step in (5, 10):
        place = tmp_path / "trainer" / f"checkpoint-{step}"
        pk.recurrent(pk.mess3(), "tanh", step, d_model=4).save(place / "model")
        (place / "optimizer.pt").write_text("large")
    (tmp_path / "trainer" / "logs").mkdir()
    (tmp_path / "trainer" / "logs" / "private.txt").write_text("mine")
    sent = transfer.travelling_inputs({"model": {"path": str(tmp_path / "trainer")}})
    names = {file.relative_to(tmp_path / "trainer").as_posix() for file in sent}
    assert names == {
        f"checkpoint-{n}/model.{end}" for n in (5, 10) for end in ("json", "safetensors")
    }
