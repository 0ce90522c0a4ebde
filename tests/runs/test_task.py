import pytest

import probekit as pk
from probekit.runs.task import builtin_tasks, default_folder, parse_overrides, read_task


@pytest.mark.parametrize("name", builtin_tasks())
def test_every_built_in_task_resolves(name):
    assert read_task(name)["description"]


@pytest.mark.parametrize(
    ("source", "overrides", "message"),
    [
        ("mess4", {}, "Did you mean 'mess3'"),
        ("state-tracking", {}, "probekit sweep state-tracking"),
        ("absent.toml", {}, "Could not read"),
        ("mess3", {"trian.steps": 5}, "Did you mean 'train'"),
        ("mess3", {"train.step": 5}, "Did you mean 'steps'"),
        ("mess3", {"process.alhpa": 0.5}, "Did you mean 'alpha'"),
        ("mess3", {"model.kind": "grru"}, "Did you mean 'gru'"),
        ("mess3", {"train.steps": "many"}, "train.steps cannot be 'many'"),
        ("mess3", {"train.steps.x": 1}, "no such place"),
        ("mess3", {"seed": -1}, "seed must be"),
        ("mess3", {"format": 2}, "Upgrade"),
        ("mess3", {"grid.seed": [1]}, "probekit sweep"),
    ],
)
def test_a_mistake_names_its_cure(source, overrides, message):
    with pytest.raises(pk.ProbekitError, match=message):
        read_task(source, overrides)


def test_assignments_are_read_as_toml_or_as_text():
    typed = ["a=1", "b = .5", "c=1e-3", "d=gru", "e=[1, 2]", "f=True", "g=x=y"]
    expected = {"a": 1, "b": 0.5, "c": 0.001, "d": "gru", "e": [1, 2], "f": True, "g": "x=y"}
    assert parse_overrides(typed) == expected
    with pytest.raises(pk.ProbekitError, match="key=value"):
        parse_overrides(["train.steps"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tiny, tmp_path, encoding):
    (tmp_path / "saved.toml").write_bytes(tiny.read_text().replace("\n", "\r\n").encode(encoding))
    assert read_task(tmp_path / "saved.toml") == read_task(tiny)


def test_a_path_is_relative_to_where_it_was_written(tmp_path, monkeypatch):
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks" / "t.toml").write_text('process = "p.json"\ndata.path = "d.txt"\n')
    monkeypatch.chdir(tmp_path)
    task = read_task("tasks/t.toml", {"data.path": "typed.txt"})
    assert task["process"]["path"] == str(tmp_path / "tasks" / "p.json")
    assert task["data"]["path"] == str(tmp_path / "typed.txt")


def test_the_default_folder_is_named_after_the_task():
    sources = ("mess3", "a/lr0.1.toml", "runs/x/task.toml", "runs/lr0.1")
    assert [default_folder(s).name for s in sources] == ["mess3", "lr0.1", "x", "lr0.1"]
