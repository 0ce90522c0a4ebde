"""Every analysis has a command, which runs as its task section does."""

import json
from pathlib import Path

import numpy as np
import pytest
import typer

import probekit as pk
from probekit.cli.declarations import declared
from probekit.cli.main import app
from probekit.cli.options import value_of
from probekit.reporting import report
from probekit.runs.analysis_table import ANALYSES
from probekit.runs.stage import keys_of

pytestmark = pytest.mark.filterwarnings("ignore::probekit.errors.ProbekitWarning")
COMMANDS = typer.main.get_command(app).commands


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr(report, "_save_figures", lambda *arguments: [])  # they take seconds


@pytest.mark.parametrize("section", ANALYSES)
def test_each_keyword_of_an_analysis_is_an_option_with_help(section):
    analysis, command = ANALYSES[section], COMMANDS[section.replace("_", "-")]
    keys = keys_of(analysis.function, analysis.n_leading, analysis.not_keys)
    assert keys.keys() <= {option.name for option in command.params}
    for option in command.params:
        assert not (option.help or "For several").startswith(("For several", "[")), option.name


@pytest.mark.parametrize(
    ("function", "name", "typed", "expected"),
    [
        ("probe", "sites", ["a, b", "0"], ["a", "b", "0"]),
        ("probe", "target", ["beliefs"], "beliefs"),
        ("compare", "measures", ["cka"], ["cka"]),
        ("intervene", "positions", ["2-4,7"], [2, 3, 4, 7]),
        ("fit_hmm", "validation", ".2", 0.2),
        ("load", "bos", "3", 3),
        ("load", "bos", "<|endoftext|>", "<|endoftext|>"),
        ("load", "token_ids", ["2, 0,1"], [2, 0, 1]),
        ("load", "token_ids", [" A, B"], [" A", " B"]),
        ("load", "token_ids", ['[",", "1"]'], [",", "1"]),
        ("read_sequences", "symbols", ["1,0"], ["1", "0"]),
        ("read_sequences", "group", ["name, first"], "name, first"),
        ("read_sequences", "column", "1", "1"),
    ],
)
def test_an_options_text_is_read_by_its_declared_type(function, name, typed, expected):
    (key,) = (key for key in declared(function) if key.name == name)
    assert value_of(key, typed) == expected


def test_intervene_gives_what_python_does_on_the_same_file(command):
    model = pk.recurrent(pk.mess3(), "gru", d_model=4, d_state=4)
    model.save("model.safetensors")
    np.savetxt("data.dat", pk.mess3().sample(120, 6).tokens, fmt="%d", delimiter=",")
    command(
        "intervene", "model.safetensors", "--process", "mess3", "--data", "data.dat", "--format",
        "csv", "--trials", 20, "--position", 2, "--untrained-draws", 2, "--seed", 3, "--out", "out",
    )  # fmt: skip
    expected = pk.intervene(
        model, pk.mess3(), data=pk.read_sequences("data.dat", format="csv"), trials=20,
        positions=2, untrained_draws=2, seed=3, progress=False,
    )  # fmt: skip
    assert pk.load_result("out").table.equals(expected.table)


def test_track_follows_an_exact_tracker_to_the_end(command):
    pk.exact_tracker(pk.group("C2")).save("c2.safetensors")
    command("track", "c2.safetensors", "--process", "C2", "--length", 100, "--out", "out")
    assert pk.load_result("out").max_passing_length == 100


FAILING = """\
process = "mess3"
model = { kind = "tanh", d_model = 4 }
train = { steps = 2, length = 4, checkpoints = 1 }
spectrum = { untrained_draws = 2 }
kl_not_similarity = { rhos = [-1.0] }
"""


def test_a_finished_analysis_is_printed_and_saved_though_a_later_one_fails(command):
    Path("task.toml").write_text(FAILING)
    for _ in range(2):  # the second time it is not taken for a finished run
        printed = " ".join(command("run", "task.toml", "--out", "out", status=2).split())
        assert "no result for [kl_not_similarity]" in printed and "stored result" not in printed
    assert pk.load_result("out").summary.split(".")[0] in printed
    assert list(json.loads(Path("out/results.json").read_text()))[1:3] == ["spectrum", "train"]
    stored = Path("out/task.toml")
    stored.write_text(stored.read_text().partition("[kl_not_similarity]")[0])
    assert "no result for" not in command("run", "out", "--out", "out")


def test_a_damaged_early_checkpoint_is_refused_before_any_work(command):
    for step in (1, 10, 100):
        pk.recurrent(pk.mess3(), "tanh", step, d_model=4).save(f"steps/step-{step}")
    Path("steps/step-10.safetensors").write_bytes(b"")
    printed = command("probe", "steps", "--process", "mess3", "--out", "out", status=2)
    assert printed.startswith("Error") and "step-10" in printed and not Path("out").exists()
