import json
import random
import sys
import types
import warnings

import matplotlib
import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info

import probekit as pk
from probekit.models.fingerprint import fingerprint, has_fingerprint
from probekit.runs.folder import claimed
from probekit.runs.run import run_task
from probekit.runs.task import read_task

FRESH_MODULE = """\
from torch import nn

def build():
    return nn.Sequential(nn.Embedding(3, 8), nn.Linear(8, 3))
"""


def run(task, folder, overrides=None, **options):
    return run_task(read_task(task, overrides), folder, device="cpu", progress=False, **options)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_is_repeatable_and_never_taken_by_another(tiny, tmp_path):
    folder = tmp_path / "run"
    first = run(tiny, folder)
    run(folder, tmp_path / "again")  # from the resolved task.toml
    results = [(place / "results.json").read_bytes() for place in (folder, tmp_path / "again")]
    assert results[0] == results[1]

    (folder / "checkpoints-kept").mkdir()
    for name in ("notes.txt", "figures/mine.png", "checkpoints-kept/step-00000012.safetensors"):
        (folder / name).write_text("mine")
    before, written = snapshot(folder), (folder / "results.json").stat().st_mtime_ns
    assert run(tiny, folder, {"description": "reworded"}) == first
    with pytest.raises(pk.ProbekitError, match=r"train\.steps is 12 there and 7 here"):
        run(tiny, folder, {"train.steps": 7})
    with pytest.raises(pk.ProbekitError, match="--overwrite would delete"):
        run(tiny, folder, {"model": {"path": str(folder)}}, overwrite=True)
    assert snapshot(folder) == before and (folder / "results.json").stat().st_mtime_ns == written

    other = run(tiny, folder, {"train.steps": 7, "seed": 1}, overwrite=True)
    assert other["train"]["kl"] != first["train"]["kl"]
    assert not (folder / "checkpoints/step-00000012.safetensors").exists()
    assert list(snapshot(folder).values()).count(b"mine") == 3


def test_a_folder_of_the_users_is_left_as_it_was(tiny, tmp_path):
    before = snapshot(tmp_path)
    with pytest.raises(pk.ProbekitError, match=r"not a run's \(tiny.toml\)"):
        run(tiny, tmp_path)
    with pytest.raises(pk.ProbekitError, match="as a folder"):
        run(tiny, tiny)
    assert snapshot(tmp_path) == before


def test_overwrite_keeps_the_users_own_task_and_checkpoints(tiny, tmp_path):
    theirs = tmp_path / "checkpoints" / "step-00000005.safetensors"
    theirs.parent.mkdir()
    theirs.write_text("mine")
    with pytest.raises(pk.ProbekitError, match="safetensors is a file of your own"):
        run(tiny, tmp_path, overwrite=True)
    own = tiny.rename(tmp_path / "task.toml")
    text = own.read_text()
    with pytest.raises(pk.ProbekitError, match="toml is a file of your own"):
        run(own, tmp_path, overwrite=True)
    assert own.read_text() == text and theirs.read_text() == "mine"


def test_a_changed_input_is_another_run_even_behind_a_process_file(tiny, tmp_path):
    (tmp_path / "outer.json").write_text('{"components": ["inner.json", "mess3"]}')
    (tmp_path / "inner.json").write_text('{"kind": "mess3", "x": 0.1}')
    task = read_task(tiny, {"process": str(tmp_path / "outer.json")})
    with claimed(tmp_path / "run", task, overwrite=False):
        pass
    (tmp_path / "inner.json").write_text('{"kind": "mess3", "x": 0.25}')
    with pytest.raises(pk.ProbekitError, match="since changed"):
        run_task(task, tmp_path / "run")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"probe.sites": ["blocks.0.hook_resid_pots"]}, "hook_resid_post"),
        ({"probe.target": "belief"}, "Did you mean 'beliefs'"),
        ({"train.optimizer": "adam"}, "Did you mean 'adamw'"),
        ({"track": {}}, "group"),
        ({"process.x": 2.0}, "x must be"),
    ],
)
def test_a_mistake_is_refused_before_training_and_leaves_the_folder_free(
    tiny, tmp_path, mistake, message
):
    with pytest.raises(pk.ProbekitError, match=message):
        run(tiny, tmp_path / "run", mistake)
    assert not (tmp_path / "run").exists()


def test_a_run_changes_no_global_state(tiny, tmp_path):
    def state():
        return (
            random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist(),  # noqa: NPY002
            torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype(),
            [pool["num_threads"] for pool in threadpool_info()], np.geterr(),
            dict(dict.items(matplotlib.rcParams)), list(warnings.filters),
        )  # fmt: skip

    run(tiny, tmp_path / "imports", {"train.steps": 1})
    before = state()
    run(tiny, tmp_path / "run", {"train.steps": 2})
    assert state() == before


def test_a_builder_that_sets_no_seed_gets_the_tasks_and_so_resumes(tiny, tmp_path):
    (tmp_path / "mine.py").write_text(FRESH_MODULE)
    own = {"model": {"kind": "python", "path": str(tmp_path / "mine.py")}}
    first = run(tiny, tmp_path / "run", own)
    (tmp_path / "run" / "results.json").unlink()
    assert run(tiny, tmp_path / "run", own) == first
    run(tiny, tmp_path / "other", own | {"seed": 1})
    initial = "checkpoints/step-00000000.safetensors"
    assert len({(tmp_path / name / initial).read_bytes() for name in ("run", "other")}) == 2


def test_an_edited_task_file_does_not_get_the_results_of_the_old_one(tiny, tmp_path):
    folder = tmp_path / "run"
    first, file = run(tiny, folder), folder / "task.toml"
    file.write_text(file.read_text().replace("Small enough", "Reworded") + "# a comment\n")
    assert run(folder, folder) == first
    file.write_text(file.read_text() + "[spectrum]\n")
    with pytest.raises(pk.ProbekitError, match="was edited"):
        run(folder, folder)
    (folder / "results.json").unlink()
    assert run(folder, folder)["train"]["kl"] == first["train"]["kl"]
    assert "spectrum" in run(folder, folder)


@pytest.fixture
def change_model(tmp_path, monkeypatch):
    """Writes, by seed, files that loading reads and that no task below names."""
    monkeypatch.chdir(tmp_path)
    source = "import probekit as pk\ndef build(): return pk.load('w.safetensors')\n"
    (tmp_path / "mine.py").write_text(source)
    shapes = {"embed.W_E": (3, 4), "pos_embed.W_pos": (5, 4), "unembed.W_U": (4, 3)}
    shapes |= {"unembed.b_U": (3,), "blocks.0.attn.b_O": (4,)}
    shapes |= {f"blocks.0.attn.W_{part}": (1, 4, 4) for part in "QKVO"}
    shapes |= {f"blocks.0.attn.b_{part}": (1, 4) for part in "QKV"}
    rng = torch.Generator().manual_seed(0)
    torch.save({name: torch.randn(s, generator=rng) for name, s in shapes.items()}, "hooked.pt")

    def change(seed):
        for name in ("w", "trainer/checkpoint-5/model"):
            pk.recurrent(pk.mess3(), "tanh", seed, d_model=4).save(name, overwrite=True)
        config = {"d_head": 4, "normalization_type": None, "use_attn_scale": bool(seed)}
        (tmp_path / "config.json").write_text(json.dumps(config))

    change(0)
    return change


BUILT = {"kind": "python", "path": "mine.py"}


@pytest.mark.parametrize(
    "own",
    [
        {"model": BUILT},
        {"model": {"path": "w.json"}},
        {"model": {"path": "trainer"}},
        {"model": {"path": "hooked.pt"}},
        {"compare": {"model": BUILT, "measures": ["cka"], "train": {"steps": 1, "length": 5}}},
    ],
)
@pytest.mark.filterwarnings("ignore:Neither the weights nor a config")
def test_a_stored_result_is_refused_once_its_model_has_changed(tiny, change_model, own):
    first = run(tiny, "run", own)
    assert run(tiny, "run", own) == first
    change_model(1)
    with pytest.raises(pk.ProbekitError, match="model that has since changed"):
        run(tiny, "run", own)


def test_a_sweep_does_not_mix_cells_of_two_models(tiny, change_model, cells_in_this_process):
    options = {"folder": "out", "overrides": {"model": BUILT}, "workers": 1, "progress": False}
    pk.sweep(tiny, {"seed": [0]}, **options)
    assert pk.sweep(tiny, {"seed": [0]}, **options).stored
    change_model(1)
    with pytest.raises(pk.ProbekitError, match="model that has since changed"):
        pk.sweep(tiny, {"seed": [0, 1]}, **options)


def test_a_builder_that_never_repeats_itself_keeps_its_stored_result(tiny, tmp_path):
    unseeded = FRESH_MODULE.replace("    return", "    import torch; torch.seed()\n    return")
    (tmp_path / "mine.py").write_text(unseeded)
    own = {"model": BUILT | {"path": str(tmp_path / "mine.py")}}
    first = run(tiny, tmp_path / "run", own)
    with pytest.warns(pk.ProbekitWarning, match="cannot be checked"):
        assert run(tiny, tmp_path / "run", own) == first


def test_a_moved_input_is_named_and_mending_its_path_keeps_the_run(tiny, tmp_path):
    old, new = (tmp_path / name for name in ("old.json", "new.json"))
    old.write_text('{"kind": "mess3"}')
    first = run(tiny, tmp_path / "run", {"process": str(old)})
    old.rename(new)
    with pytest.raises(pk.ProbekitError, match=r"old\.json' there and .*new\.json' here"):
        run(tiny, tmp_path / "run", {"process": str(new)})
    file = tmp_path / "run" / "task.toml"
    file.write_text(file.read_text().replace(old.name, new.name))
    assert run(tiny, tmp_path / "run", {"process": str(new)}) == first


@pytest.mark.parametrize("is_finished", [True, False])
def test_a_change_in_code_that_a_builder_imports_is_seen(tiny, tmp_path, monkeypatch, is_finished):
    neighbour = types.SimpleNamespace(Layer=torch.nn.Tanh)  # neither layer has weights
    monkeypatch.setitem(sys.modules, "neighbour", neighbour)
    source = FRESH_MODULE.replace("nn.Linear", "Layer(), nn.Linear")
    (tmp_path / "mine.py").write_text(f"from neighbour import Layer\n{source}")
    own = {"model": BUILT | {"path": str(tmp_path / "mine.py")}}
    run(tiny, tmp_path / "run", own)
    if not is_finished:
        (tmp_path / "run" / "results.json").unlink()
    neighbour.Layer = torch.nn.ReLU
    with pytest.raises(pk.ProbekitError, match="model that has since changed"):
        run(tiny, tmp_path / "run", own)


def test_a_change_behind_a_hugging_face_name_is_seen(tiny, tmp_path, monkeypatch):
    def publish(seed):
        monkeypatch.setattr(
            "probekit.models.checkpoints.loading.load_hugging_face",
            lambda *_, **__: pk.recurrent(pk.mess3(), "tanh", seed, d_model=4),
        )

    own = {"model": {"name": "hf://someone/model"}}
    publish(0)
    assert run(tiny, tmp_path / "run", own) == run(tiny, tmp_path / "run", own)
    publish(1)
    with pytest.raises(pk.ProbekitError, match="model that has since changed"):
        run(tiny, tmp_path / "run", own)


def test_rounding_is_not_a_change_of_model():
    model = pk.recurrent(pk.mess3(), "gru", d_model=8)
    earlier = fingerprint(model)
    assert has_fingerprint(model.moved(torch.device("cpu"), double=True), earlier)
    with torch.no_grad():
        model.network.head.weight *= 1.01
    assert not has_fingerprint(model, earlier)


def test_a_stopped_run_takes_a_new_option_for_reading_its_data(tiny, tmp_path):
    np.savetxt(tmp_path / "data.txt", pk.mess3().sample(40, 5).tokens, fmt="%d")
    own = {"data.path": str(tmp_path / "data.txt")}
    first = run(tiny, tmp_path / "run", own)
    own["data.unit"] = "word"
    with pytest.raises(pk.ProbekitError, match="holds another run"):
        run(tiny, tmp_path / "run", own)
    (tmp_path / "run" / "results.json").unlink()
    assert run(tiny, tmp_path / "run", own)["train"]["steps"] == first["train"]["steps"]
    assert read_task(tmp_path / "run")["data"]["unit"] == "word"
