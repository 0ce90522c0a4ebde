import numpy as np
import pytest
import tomli_w

import probekit as pk
from probekit.runs.sweeps.grid import read_plan
from probekit.runs.task import builtin_tasks

SWEEP = """\
task = "tiny.toml"

[set]
train.batch_size = 4

[grid]
seed = [0, 1]
process.x = [0.1, 0.2]

[[together]]
train.steps = [10, 20]
"train.learning_rate" = [0.02, 0.01]
"""


@pytest.fixture
def plan(tiny):
    def read(text=SWEEP, **overrides):
        tiny.with_name("grid.toml").write_text(text)
        return read_plan(tiny.with_name("grid.toml"), overrides=overrides)

    return read


def settings(plan):
    tasks = [cell.task for cell in plan.cells]
    return [
        (t["train"]["steps"], t["train"]["learning_rate"], t["process"]["x"], t["seed"])
        for t in tasks
    ]


def test_cells_are_the_product_of_the_axes(plan):
    pairs = (10, 0.02), (20, 0.01)
    assert settings(plan()) == [(*p, x, seed) for p in pairs for x in (0.1, 0.2) for seed in (0, 1)]
    assert plan().cells[0].name == "x=0.1,seed=0,learning_rate=0.02,steps=10"
    assert {cell.task["train"]["batch_size"] for cell in plan().cells} == {4}


def test_an_override_fixes_or_varies_a_key_whatever_the_file_says(plan):
    changed = plan(**{"seed": 7, "train.steps": 5, "grid.process.x": [0.3]})
    assert settings(changed) == [(5, 0.02, 0.3, 7), (5, 0.01, 0.3, 7)]
    assert len(plan(**{"grid.train.batch_size": [1, 2, 3]}).cells) == 24


def test_the_recorded_sweep_gives_the_same_cells_from_elsewhere(plan, tmp_path):
    original = plan(SWEEP + 'data.path = ["a.txt", "b/a.txt"]\n', **{"train.clip": 0.5})
    assert original.cells[0].task["data"]["path"] == str(tmp_path / "a.txt")
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "sweep.toml").write_text(tomli_w.dumps(original.document))
    again = read_plan(tmp_path / "out")
    assert [(c.name, c.task) for c in again.cells] == [(c.name, c.task) for c in original.cells]


def test_a_grid_from_python_takes_arrays_ranges_and_whole_sections(tiny):
    grid = {"model": [{"kind": "gru"}, {"kind": "tanh"}], "model.d_model": np.array([4, 8])}
    cells = read_plan(tiny, grid | {"seed": range(2)}).cells
    found = [(cell.task["model"]["kind"], cell.task["model"]["d_model"]) for cell in cells[::2]]
    assert found == [("gru", 4), ("gru", 8), ("tanh", 4), ("tanh", 8)]


NAMED = """
[settings.GRU]
model = { kind = "gru", d_model = 4 }

[settings."Wide tanh"]
model.d_model = 16
"""


def test_a_named_setting_changes_its_own_keys_and_is_recorded(plan, tmp_path):
    def models(found):
        named = ((cell.values["setting"], cell.task["model"]) for cell in found.cells)
        return {name: (model["kind"], model["d_model"]) for name, model in named}

    both, one = plan(SWEEP + NAMED), plan(SWEEP + NAMED, **{"grid.setting": ["GRU"]})
    assert len(both.cells) == 16 and models(both) == {"GRU": ("gru", 4), "Wide tanh": ("tanh", 16)}
    assert models(one) == {"GRU": ("gru", 4)}
    assert models(plan(SWEEP + NAMED, **{"model.d_model": 5}))["GRU"] == ("gru", 5)
    for original in (both, one):
        (tmp_path / "sweep.toml").write_text(tomli_w.dumps(original.document))
        again = read_plan(tmp_path).cells
        assert [(c.name, c.task) for c in again] == [(c.name, c.task) for c in original.cells]
    with pytest.raises(pk.ProbekitError, match="Did you mean 'GRU'"):
        plan(SWEEP + NAMED, **{"grid.setting": ["gru"]})


def test_any_text_makes_a_distinct_name_for_one_folder(tiny):
    texts = ["../../up", "a/b", "c/b", "a b", "a?b", "x" * 300, "é", ".."]
    names = [cell.name for cell in read_plan(tiny, {"description": texts}).cells]
    assert len(set(names)) == len(texts)
    assert all("/" not in name and name.isascii() and len(name) < 120 for name in names)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[grid]", "[gird]", "Did you mean 'grid'"),
        ("process.x", "process.alhpa", "process.alhpa = 0.1.*Did you mean 'alpha'"),
        ("[10, 20]", '[10, "20"]', "train.steps cannot be '20'"),
        ("[10, 20]", "[10]", "train.steps has 1, train.learning_rate has 2"),
        ("[0, 1]", "3", "needs a list"),
        ("[0, 1]", "[]", "needs a list"),
        ("[0, 1]", "[0, 0]", "Two cells are the same"),
        ("batch_size", "steps", "gives train.steps twice"),
        ("[grid]", "[settings.a]\nprocess.x = 0.3\n[grid]", "gives process.x twice"),
        ("[grid]", '[settings]\nmodel.kind = "gru"\n[grid]', r"such as \[settings.GRU\]"),
        ("[set]\ntrain.", "[train]\n", r"under \[grid\] to vary it"),
        ('task = "tiny.toml"', "", "names its base task"),
        ('"tiny.toml"', '"mess4"', "Did you mean 'mess3'"),
        ("[set]", 'without = ["prob"]\n[set]', "Did you mean 'probe'"),
        ("[set]", 'highest = "a"\nlowest = "b"\n[set]', "not by both"),
        ("[0, 1]", str(list(range(2501))), "10,004 cells, past the limit of 10,000"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_names_its_cure(plan, old, new, message):
    with pytest.raises(pk.ProbekitError, match=message):
        plan(SWEEP.replace(old, new))


def test_a_vast_grid_is_refused_without_being_laid_out(tiny):
    for grid in ({f"model.k{i}": range(100) for i in range(30)}, {"seed": range(10**12)}):
        with pytest.raises(pk.ProbekitError, match="past the limit"):
            read_plan(tiny, grid)


@pytest.mark.parametrize("name", builtin_tasks("sweeps"))
def test_a_built_in_sweep_has_as_many_cells_as_it_says(name):
    plan = read_plan(name)
    assert f"({len(plan.cells)} cells)" in plan.document["description"]
