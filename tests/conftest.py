from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("quick")


# torch starts each process from a new seed, so it is seeded before each module, fixture and test.
# The seeds differ, or a test's fresh network would be the same as its fixture's.
def pytest_collectstart():
    torch.manual_seed(1001)


def pytest_fixture_setup():
    torch.manual_seed(1002)


def pytest_runtest_call():
    torch.manual_seed(1003)


@pytest.fixture(scope="session")
def shared_data():
    """Published checkpoints and texts, which are not ours to commit."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the published data in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def damaged_copies():
    """Seeded copies of a file: cut short, or with bytes changed, lost, added or repeated."""
    intruders = [b"\0", b'"', b",", b"\n", b"[", b"{", b"-", b"1e999", b"null", b"\xff", b"9" * 30]

    def copies(content, count):
        rng = np.random.default_rng(len(content))
        for _ in range(count):
            copy = content
            for _ in range(rng.integers(1, 4)):
                at, size = rng.integers(len(copy) + 1), rng.integers(1, 20)
                head, tail = copy[:at], copy[at:]
                copy = [
                    head,
                    head + rng.bytes(1) + tail[1:],
                    head + bytes([rng.integers(32, 127)]) + tail[1:],
                    head + tail[size:],
                    head + tail[:size] + tail,
                    head + intruders[rng.integers(len(intruders))] + tail,
                ][rng.integers(6)]
            yield copy

    return copies


@pytest.fixture
def cells_in_this_process(monkeypatch):
    """Starts no child for a sweep's cells, which is quicker, and lets them see other patches."""
    from concurrent.futures import Future

    from probekit.runs.sweeps.workers import Worker, attempt

    def start(self, task, folder):
        future = Future()
        future.set_result(attempt(task, folder, "cpu"))
        return future

    monkeypatch.setattr(Worker, "start", start)
