import json

import numpy as np
import pytest

import probekit as pk
from probekit.cli.main import main
from probekit.hmm_fitting.learned import HMMFit

QUICK = ["--restarts", "2", "--split-rounds", "3", "--steps", "200"]


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr(HMMFit, "plots", lambda self: {})  # slow, and tested with the result


def run(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["fit-hmm", *map(str, arguments)])
    return stop.value.code


def test_it_learns_from_a_file_and_saves_a_process(tmp_path, capsys):
    file, out = tmp_path / "tokens.csv", tmp_path / "out"
    np.savetxt(file, pk.mess3().sample(300, 60).tokens, fmt="%d", delimiter=",")
    assert run(file, "--states", "2-3", "--against", "mess3", "--out", out, *QUICK) == 0
    assert "Learned 3 states" in capsys.readouterr().out
    record = json.loads((out / "results.json").read_text())["fit_hmm"]
    assert abs(record["known"]["excess_loss"]) < 0.005
    assert len(pk.load_process(out / "process.npz").restarts) == 1
    assert run(file, "--states", "3", "--out", out) == 2
    assert "already exists" in capsys.readouterr().err


def test_a_text_keeps_its_symbols(tmp_path):
    (tmp_path / "book.txt").write_text("to be\n" * 300)
    options = ["--states", 3, "--unit", "text", "--out", tmp_path / "out", *QUICK]
    assert run(tmp_path / "book.txt", *options) == 0
    process = pk.load_process(tmp_path / "out" / "process.npz")
    assert process.symbols == tuple("\n beot") and process.shift_invariant


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", ["--states", "2"], "no sequences"),
        ("0 0 0 0\n" * 30, ["--states", "2"], "only the symbol"),
        ("0 1 0 1\n" * 30, ["--states", "many"], "--states takes"),
        ("0 1 0 1\n" * 30, ["--states", "40"], "more than the data can support"),
        ("0 1 0 1\n" * 30, ["--states", "3", "--method", "spectral"], "more states (3) than"),
    ],
)
def test_a_mistake_is_one_message(tmp_path, capsys, text, options, message):
    (tmp_path / "data.txt").write_text(text)
    assert run(tmp_path / "data.txt", *options) == 2
    assert message in capsys.readouterr().err
