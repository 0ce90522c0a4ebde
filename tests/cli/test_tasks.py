from probekit.runs.task import builtin_tasks, read_task


def test_every_task_and_sweep_is_listed(command):
    names = [line.split()[0] for line in command("tasks").splitlines() if line.startswith(" ")]
    assert names == [*builtin_tasks(), *builtin_tasks("sweeps")]
    assert {"mess3", "state-tracking", "mess3-parameters"} <= set(names)


def test_a_printed_task_is_one_to_copy(command, tmp_path):
    (tmp_path / "mine.toml").write_text(command("tasks", "mess3"), encoding="utf-8")
    assert read_task("mine.toml") == read_task("mess3")
    assert "Did you mean 'rrxor'" in command("tasks", "rxor", status=2)
