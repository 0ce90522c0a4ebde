import json
import subprocess
import sys

import pytest

import probekit as pk

SMALL = ["--set", "model.d_model=8", "--set", "train.steps=5", "--set", "train.length=4"]


def test_a_run_fills_its_folder_and_prints_the_same_again(command, tmp_path):
    (tmp_path / "mine.toml").write_text('process = "mess3"\nmodel.kind = "tanh"\n[train]\n')
    printed = command("run", "mine.toml", *SMALL)
    folder = tmp_path / "runs" / "mine"
    names = {path.name for path in folder.glob("[!.]*")}
    assert names >= {"task.toml", "checkpoints", "figures", "results.json", "report.html"}
    record = json.loads((folder / "results.json").read_text())
    assert record["format"] == 1 and record["train"]["settings"]["steps"] == 5
    assert pk.load(folder).training_length == 4
    note, again = command("run", "mine.toml", *SMALL).split("\n\n", 1)
    assert "stored result" in note and again == printed
    assert command("run", "runs/mine").endswith(printed)
    assert "holds another run" in command("run", "mine.toml", status=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mess"], "Did you mean 'mess3'"),
        (["mess3", "--set", "train.stpes=5"], "Did you mean 'steps'"),
        (["mess3", "--device", "abacus"], "not available"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(command, tmp_path, arguments, message):
    printed = command("run", *arguments, status=2)
    assert printed.startswith("Error: ") and message in printed and printed.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_help_and_import_load_neither_torch_nor_numpy():
    source = (
        "import contextlib, sys, probekit\n"
        "from probekit.cli.main import COMMANDS, main\n"
        "for words in [[], *([name] for name in COMMANDS)]:\n"
        "    with contextlib.suppress(SystemExit):\n"
        "        main([*words, '--help'])\n"
        "print('Loaded:', {'torch', 'numpy'} & sys.modules.keys())"
    )
    printed = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True).stdout
    assert "--scheduler" in printed and printed.endswith("Loaded: set()\n")
