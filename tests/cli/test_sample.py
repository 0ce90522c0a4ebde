import numpy as np
import pytest

import probekit as pk


@pytest.mark.parametrize(
    ("arguments", "process", "length", "seed"),
    [
        (["mess3"], pk.mess3(), 10, 0),
        (["mess3", "--set", "process.x=0.15", "--seed", 3], pk.mess3(x=0.15), 10, 3),
        (["mess3:alpha=0.6", "--length", 7], pk.mess3(alpha=0.6), 7, 0),
        (["z1r"], pk.z1r(), 20, 0),
    ],
)
def test_the_archive_holds_the_processs_own_sample(command, arguments, process, length, seed):
    command("sample", *arguments, "--out", "data.npz", "-n", 5)
    with np.load("data.npz", allow_pickle=False) as archive:
        np.testing.assert_array_equal(archive["tokens"], process.sample(5, length, seed).tokens)
        np.testing.assert_allclose(archive["beliefs"], process.beliefs(archive["tokens"]))
        assert tuple(archive["symbols"]) == process.symbols


def test_a_file_is_replaced_only_when_asked(command, tmp_path):
    (tmp_path / "data.npz").write_text("mine")
    assert "already exists" in command("sample", "mess3", "--out", "data.npz", status=2)
    assert (tmp_path / "data.npz").read_text() == "mine"
    assert "tokens [4096, 10]" in command("sample", "mess3", "--out", "data.npz", "--overwrite")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mess3", "--out", "data.csv"], "must end in .npz"),
        (["mes3", "--out", "a.npz"], "Did you mean 'mess3'"),
        (["mess3", "--out", "a.npz", "-n", 0], "at least 1"),
        (["mess3", "--out", "a.npz", "--set", "seed=x"], "seed must be"),
        (["mess3", "--out", "a.npz", "--set", "train.steps=1"], "process, seed"),
    ],
)
def test_a_mistake_writes_nothing(command, tmp_path, arguments, message):
    assert message in command("sample", *arguments, status=2)
    assert not list(tmp_path.iterdir())
