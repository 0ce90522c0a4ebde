"""Every command that writes a folder keeps the earlier result and the user's files whole."""

import json
import os
import shutil
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

import probekit as pk
from probekit.reporting import report
from probekit.reporting.folder import STATE, locked
from probekit.runs.folder import claimed, stored_process
from probekit.runs.run import run_task
from probekit.runs.task import read_task

TASK = """\
process = "mess3"
model = { kind = "tanh", d_model = 4 }
train = { steps = 2, length = 3, checkpoints = 1 }
"""
MODEL = ["--process", "mess3", "--length", 5]
FIT = ["--states", 2, "--restarts", 1, "--no-split-states", "--steps", 3]
# The command, what makes its result another, and a mistake that shows only once it is under way.
COMMANDS = {
    "run": (["task.toml"], ["--set", "seed=1"], ["--set", "train.optimizer=adam"]),
    "probe": (["a.safetensors", *MODEL], ["--seed", 1], ["--site", "nowhere"]),
    "compare": (
        ["a.safetensors", "b.safetensors", *MODEL, "--measure", "cka"],
        ["--seed", 1],
        ["--site", "nowhere"],
    ),
    "fit-hmm": (["tokens.csv", *FIT], ["--seed", 1], ["--method", "guess"]),
    "sweep": (["grid.toml"], ["--set", "train.steps=3"], ["--set", "train.optimizer=adam"]),
}
MINE = ("notes.txt", "figures/train-loss_final.pdf", "figures/probe-mine.png")


class Killed(BaseException):
    pass


@pytest.fixture(autouse=True)
def inputs(command, monkeypatch, cells_in_this_process):
    Path("task.toml").write_text(TASK)
    Path("grid.toml").write_text('task = "task.toml"\n[grid]\nseed = [0]\n')
    np.savetxt("tokens.csv", pk.mess3().sample(60, 12).tokens, fmt="%d", delimiter=",")
    for seed, name in enumerate("ab"):
        pk.recurrent(pk.mess3(), "tanh", d_model=4, seed=seed).save(name)

    def blank(self):
        return Figure((0.1, 0.1))

    monkeypatch.setattr("probekit.reporting.result.Plot.figure", blank)  # drawing is slow


def files(folder="out"):
    found = (file for file in Path(folder).rglob("*") if file.is_file())
    named = {file.relative_to(folder): file.read_bytes() for file in found}
    return {name.as_posix(): content for name, content in named.items() if STATE not in name.parts}


def add_users_files():
    Path("out/figures").mkdir(parents=True, exist_ok=True)
    for name in MINE:
        Path("out", name).write_text("mine")


@pytest.mark.parametrize("name", COMMANDS)
def test_a_refusal_a_second_command_and_a_kill_cost_nothing(command, monkeypatch, name):
    arguments, change, mistake = COMMANDS[name]
    first = [name, *arguments, "--out", "out"]
    second = [*first, *change, "--overwrite"]
    command(*first, *mistake, status=2)
    assert not Path("out").exists()
    command(*first)
    add_users_files()
    earlier = files()

    assert "--overwrite" in command(*first, *change, status=2)
    command(*second, *mistake, status=2)
    with locked("out", "result"):
        assert "Another probekit command" in command(*second, status=2)
    assert files() == earlier

    # A kill leaves the disk as it is at that moment, so keep a copy from before each rename.
    copies, numbers = [], count()

    def copying(rename):
        def renamed(*paths):
            copies.append(shutil.copytree("out", f"killed-{next(numbers)}"))
            rename(*paths)

        return renamed

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", copying(os.rename))
        patch.setattr(os, "replace", copying(os.replace))
        command(*second)
    later = files()
    assert later["results.json"] != earlier["results.json"]
    assert all(later[name] == b"mine" for name in MINE)

    cut_short = [copy for copy in copies if files(copy) not in (earlier, later)]
    assert not any(Path(copy, "results.json").exists() for copy in cut_short)
    for moment, copy in enumerate([copies[0], cut_short[len(cut_short) // 2], copies[-1]]):
        again = shutil.copytree(copy, f"again-{moment}")
        command(name, *arguments, *change, "--out", again, "--overwrite")
        assert files(again).keys() == later.keys()
        assert files(again)["results.json"] == later["results.json"]
    for copy in copies:
        with locked(copy, "result"):  # as the next command does
            assert files(copy) == earlier


@pytest.mark.parametrize("name", COMMANDS)
def test_a_first_save_that_is_killed_needs_no_overwrite(command, monkeypatch, name):
    arguments, rename = [name, *COMMANDS[name][0], "--out"], os.rename

    def copying(source, target):
        if Path(target) == Path("out/results.json"):
            shutil.copytree("out", "killed")
        rename(source, target)

    monkeypatch.setattr(os, "rename", copying)
    command(*arguments, "out")
    command(*arguments, "killed")
    assert files("killed") == files()


@pytest.mark.parametrize("name", COMMANDS)
def test_a_folder_that_cannot_be_used_is_refused_before_the_work(command, name):
    arguments, _, mistake = COMMANDS[name]
    asked = [name, *arguments, *mistake, "--overwrite", "--out"]
    assert "as a folder" in command(*asked, "task.toml/out", status=2)
    Path("out").mkdir()
    Path("out/report.html").write_text("mine")
    assert "a file of your own" in command(*asked, "out", status=2)
    assert list(Path("out").iterdir()) == [Path("out/report.html")]


@pytest.mark.parametrize("name", COMMANDS)
def test_a_folder_with_no_record_is_overwritten_as_one_with(command, name):
    arguments, change, _ = COMMANDS[name]
    command(name, *arguments, "--out", "out")
    add_users_files()
    shutil.copytree("out", "old", ignore=shutil.ignore_patterns(STATE))
    for folder in ("out", "old"):
        command(name, *arguments, *change, "--out", folder, "--overwrite")
    assert files("old") == files()


@pytest.mark.parametrize("name", ["run", "sweep"])
def test_a_stored_result_says_so_and_a_replaced_one_is_refused(command, name):
    asked = [name, *COMMANDS[name][0], "--out", "out"]
    assert "stored result" not in command(*asked)
    assert "stored result" in command(*asked)
    own = files()
    command("probe", *COMMANDS["probe"][0], "--out", "out", "--overwrite")
    assert "another command saved" in command(*asked, status=2)
    Path("out/results.json").unlink()
    command(*asked)
    assert files() == own


@pytest.mark.parametrize("name", ["run", "sweep"])
def test_a_stopped_overwrite_goes_on_without_the_flag(command, monkeypatch, name):
    arguments, change, mistake = COMMANDS[name]
    asked = [name, *arguments, "--out", "out"]
    command(*asked)
    earlier = files()

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(report, "results_json", interrupt)
        command(*asked, *change, "--overwrite", status=130)
    command(*asked, *mistake, "--overwrite", status=2)
    assert files() == earlier
    monkeypatch.setattr("probekit.training.trainer.Trainer._update", None)  # it has all been done
    command(*asked, *change)
    assert files()["results.json"] != earlier["results.json"]


def test_only_what_was_recorded_is_removed(command):
    command("run", "task.toml", "--out", "other")
    add_users_files()
    figure = next(Path("other/figures").glob("*.pdf"))
    Path("out/figures", figure.name).write_text("mine too")
    with pytest.warns(pk.ProbekitWarning, match=f"kept as {figure.stem}-yours-1.pdf"):
        run_task(read_task("task.toml"), "out", overwrite=True, progress=False)
    command("run", "task.toml", "--out", "out", "--overwrite")
    assert [*files().values()].count(b"mine") == 3 and b"mine too" in files().values()
    Path("out/checkpoints/step-00000099.safetensors").write_text("mine")
    assert "your own" in command("run", "task.toml", "--out", "out", "--overwrite", status=2)


def test_a_result_is_saved_though_it_cannot_be_printed(command, monkeypatch):
    def closed(*_, **__):
        raise Killed

    monkeypatch.setattr("builtins.print", closed)
    with pytest.raises(Killed):
        command("probe", *COMMANDS["probe"][0], "--out", "out")
    assert "probe" in json.loads(files()["results.json"])


NO_TABLE = b'{"format": 1, "train": {"summary": "", "warnings": [], "shown_table": {}}}'


@pytest.mark.parametrize(
    "damage", [b"", b'{"format": 1, "tr', b"\xff\xfe\x00", b"{}", b"[1]", NO_TABLE]
)
def test_the_cure_for_a_damaged_file_works(command, damage):
    asked = ["run", "task.toml", "--out", "out"]
    command(*asked)
    whole = files()
    for name in ("results.json", "checkpoints/resume.state"):
        Path("out", name).write_bytes(damage)
    assert "results.json is damaged" in command(*asked, status=2)
    Path("out/results.json").unlink()
    assert "move the folder out/checkpoints away" in command(*asked, status=2)
    Path("out/checkpoints").rename("away")
    command(*asked)
    assert files() == whole


@pytest.mark.parametrize("name", COMMANDS)
def test_a_long_table_is_read_by_group_and_summed_up(command, name):
    rows = [f"{i},{t}" for i, row in enumerate(pk.mess3().sample(60, 12).tokens) for t in row]
    Path("long.csv").write_text("\n".join(["trial,choice", *rows]))
    table = '[data]\npath = "long.csv"\ncolumn = "choice"\ngroup = "trial"\n'
    Path("task.toml").write_text(TASK + table)
    flags = ["--column", "choice", "--group", "trial"]
    arguments = COMMANDS[name][0]
    if name == "fit-hmm":
        arguments = ["long.csv", *FIT, *flags]
    elif name in ("probe", "compare"):
        assert "--data" in command(name, *arguments, *flags, status=2)
        arguments = [*arguments, "--data", "long.csv", *flags]
    assert "long.csv: 60 sequences of 12 tokens, over 3 symbols" in command(name, *arguments)


def test_token_ids_reach_the_model(command):
    def probed(*flags):
        return command("probe", *COMMANDS["probe"][0], *flags)

    assert probed("--token-ids", "2,0,1") != probed()


@pytest.mark.parametrize("name", ["run", "sweep"])
def test_a_stopped_overwrite_cannot_replace_work_that_began_after_it(command, monkeypatch, name):
    arguments, change, _ = COMMANDS[name]
    asked = [name, *arguments, "--out", "out"]
    command(*asked)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(report, "results_json", interrupt)
        command(*asked, *change, "--overwrite", status=130)
    Path("away").mkdir()
    for entry in list(Path("out").glob("[!.]*")):  # as `mv out/* away` does
        entry.rename(Path("away", entry.name))
    assert "work that was stopped" in command(*asked, status=2)
    command(*asked, "--overwrite")
    later = files()
    command(*asked, *change, status=2)
    assert files() == later


LEARNING = (
    "fit_hmm = { n_states = 2, steps = 3, split_states = false, n_sequences = 60, length = 12 }\n"
)


def test_fit_hmm_does_not_change_the_process_of_a_run(command):
    fitting = ["fit-hmm", *COMMANDS["fit-hmm"][0], "--overwrite", "--out"]
    command("run", "task.toml", "--out", "known")
    command(*fitting, "known")
    assert stored_process("known")["kind"] == "mess3"

    Path("task.toml").write_text(TASK + LEARNING)
    command("run", "task.toml", "--out", "out")
    earlier = files()
    assert "holds a run" in command(*fitting, "out", status=2)
    assert files() == earlier and pk.load_process(stored_process("out")["path"]).n_states == 2


def test_a_run_that_goes_on_keeps_the_users_process_file(command):
    Path("task.toml").write_text(TASK + LEARNING)
    with claimed(Path("out"), read_task("task.toml"), overwrite=False):
        pass  # as a run that was killed while fitting
    Path("out/process.npz").write_text("mine")
    assert "a file of your own" in command("run", "task.toml", "--out", "out", status=2)


@pytest.mark.parametrize("name", ["run", "sweep"])
def test_overwrite_keeps_an_input_that_a_process_file_names(command, name):
    command("fit-hmm", *COMMANDS["fit-hmm"][0], "--out", "out")
    Path("outer.json").write_text('{"kind": "file", "path": "out/process.npz"}')
    asked = [name, *COMMANDS[name][0], "--set", "process=outer.json", "--out", "out"]
    assert "would delete" in command(*asked, "--overwrite", status=2)


@pytest.mark.parametrize(
    "asked",
    [
        ["run", "task.toml", "--set", "model={kind='python', path='code/mine.py'}"],
        ["probe", "--model", "code/mine.py:build", *MODEL],
    ],
)
def test_a_builder_that_changes_directory_does_not_move_the_output(command, tmp_path, asked):
    Path("code").mkdir()
    Path("code/mine.py").write_text(
        "import os, probekit as pk\nos.chdir('code')\n"
        "def build(): return pk.load('../a.safetensors')\n"
    )
    command(*asked, "--out", "out")
    assert (tmp_path / "out/results.json").exists() and not (tmp_path / "code/out").exists()
