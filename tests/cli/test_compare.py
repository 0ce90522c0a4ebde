import json

import pytest

import probekit as pk
from probekit.cli.main import main

SMALL = """
process = "mess3"
model = {kind = "gru", d_model = 8}
train = {steps = 3, length = 5, checkpoints = 1}
[compare]
measures = ["cka"]
"""


def run(*arguments):
    with pytest.raises(SystemExit) as stopped:
        main([*map(str, arguments)])
    return stopped.value.code


def results(folder):
    return json.loads((folder / "results.json").read_text())


def test_the_command_repeats_the_comparison_of_a_task(tmp_path, capsys):
    task, first, second = tmp_path / "task.toml", tmp_path / "run", tmp_path / "again"
    task.write_text(SMALL + 'model = {kind = "lstm", d_model = 6}')
    assert run("run", task, "--out", first) == 0
    assert (
        run("compare", first, first / "checkpoints-seed-1", "--measure", "cka", "--out", second)
        == 0
    )
    assert "Different predictions" in " ".join(capsys.readouterr().out.split())
    assert results(second)["compare"]["models"] == results(first)["compare"]["models"]
    assert results(first)["compare"]["models"]["B"]["model"] == "lstm model"
    assert run("compare", first, first, "--out", second) == 2
    assert "already exists" in capsys.readouterr().err


def test_seeds_give_the_matrix(tmp_path):
    (tmp_path / "task.toml").write_text(SMALL + "seeds = [1, 2]")
    assert run("run", tmp_path / "task.toml", "--out", tmp_path / "run") == 0
    pairs = results(tmp_path / "run")["compare"]["pairs"]
    assert list(pairs) == ["main/seed 1", "main/seed 2", "seed 1/seed 2"]
    assert all(pair["kl_a_b"] > 0 for pair in pairs.values())


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('sites_b = "nowhere"', "Unknown site"),
        ("seeds = [1, 1]", "repeats"),
        ("model = 3", "compare.model cannot be 3"),
    ],
)
def test_a_mistake_shows_before_training(tmp_path, capsys, line, cause):
    (tmp_path / "task.toml").write_text(SMALL + line)
    assert run("run", tmp_path / "task.toml", "--out", tmp_path / "run") == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "run" / "checkpoints").exists()


def test_different_alphabets_are_refused(tmp_path, capsys):
    files = [
        pk.recurrent(process, d_model=4).save(tmp_path / f"{process.n_symbols}.safetensors")
        for process in (pk.mess3(), pk.rrxor())
    ]
    assert run("compare", *files, "--process", "mess3") == 2
    assert "Model B: The model's vocabulary has 2 symbols" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("task", "smaller"), [("kl-not-similarity", "rhos=[3, 18]"), ("gap-without-cost", "n_paths=16")]
)
def test_the_counterexample_tasks_draw_their_figures(tmp_path, task, smaller):
    section = task.replace("-", "_")
    assert run("run", task, "--out", tmp_path, "--set", f"{section}.{smaller}") == 0
    assert section in results(tmp_path)
    assert list(tmp_path.glob(f"figures/{section}-*.png"))
