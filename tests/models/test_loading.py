"""The forms that checkpoints come in, whole and damaged."""

import argparse
import contextlib
import json
import os
import sys
import warnings
import zipfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch.torch_version import TorchVersion

import probekit as pk
from probekit.models.checkpoints import loading, store
from probekit.models.checkpoints.folders import checkpoint_files
from probekit.models.checkpoints.loading import as_model, build_from_file
from probekit.models.checkpoints.torch_files import read_torch_file
from tests.models.hooked_reference import forward, random_checkpoint, tokens_for, worst_error

pytestmark = pytest.mark.filterwarnings("ignore::probekit.ProbekitWarning")
DATA = Path(__file__).parent / "data"

# Neither option shows in the weights, so a match shows that the config was found.
WEIGHTS, CONFIG = random_checkpoint(act_fn="gelu", parallel_attn_mlp=True)


def is_exact(model):
    return worst_error(model, tokens_for(), forward(WEIGHTS, CONFIG, tokens_for())) < 1e-4


def prefixed(prefix):
    return {prefix + name: x for name, x in WEIGHTS.items()}


OPTIMISER = {"state": {0: {"exp_avg": torch.ones(3)}}, "param_groups": [{"eps": 1e-8}]}


@dataclass(slots=True)
class Slotted:
    act_fn: str = "gelu"
    parallel_attn_mlp: bool = True


AVERAGED = {"n_averaged": torch.tensor(3), **prefixed("module.")}
FORMS = {
    "averaged.pt": {"model": AVERAGED, "cfg": CONFIG},
    "slots.pt": {"model": WEIGHTS, "cfg": Slotted(), "note": np.str_("")},
    "model.pt": {"model": WEIGHTS, "config": CONFIG | {"attn_scale": np.sqrt(8)}},
    "trained.pth": {"model_state_dict": prefixed("module."), "optim": OPTIMISER, "cfg": CONFIG},
    "logged.pt": {"model": WEIGHTS, "cfg": CONFIG, "log": defaultdict(list, loss=[np.ones(2)])},
    "lightning.ckpt": {"state_dict": prefixed("net._orig_mod."), "hyper_parameters": CONFIG},
    "args.bin": {"weights": WEIGHTS, "args": argparse.Namespace(**CONFIG, out=Path("a"))},
    "ema.pt": {"ema": random_checkpoint(1)[0], "model": WEIGHTS, "arch": CONFIG},
    "pair.pt": (WEIGHTS, CONFIG),
    "misnamed.safetensors": {"model": WEIGHTS, **CONFIG},
}


@pytest.mark.parametrize("name", FORMS)
def test_wrapped_with_a_config_inside(tmp_path, name):
    torch.save(FORMS[name], tmp_path / name)
    assert is_exact(pk.load(tmp_path / name))


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize(
    "options", [{"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}]
)
def test_objects_in_a_format_that_torch_cannot_open_safely_are_refused(tmp_path, options):
    torch.save(FORMS["args.bin"], tmp_path / "m.pt", **options)
    with pytest.raises(pk.ProbekitError, match="default options"):
        pk.load(tmp_path / "m.pt")


def test_a_torch_with_a_published_flaw_opens_no_pickle(tmp_path, monkeypatch):
    torch.save(WEIGHTS, tmp_path / "m.pt")
    save_file(WEIGHTS, tmp_path / "m.safetensors")
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.9.1+cpu"))
    assert is_exact(pk.load(tmp_path / "m.safetensors", config=CONFIG))
    with pytest.raises(pk.ProbekitError, match="Upgrade torch"):
        pk.load(tmp_path / "m.pt")


def test_a_changed_byte_in_a_weight_is_refused(tmp_path):
    torch.save(WEIGHTS, path := tmp_path / "m.pt")
    sound = WEIGHTS["embed.W_E"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(sound, bytes(4) + sound[4:]))
    with pytest.raises(pk.ProbekitError, match="damaged"):
        pk.load(path)


def test_another_layout_under_the_same_names_is_another_architecture(tmp_path):
    weights = WEIGHTS | {"embed.W_E": WEIGHTS["embed.W_E"].T}
    torch.save({"model": weights, "cfg": CONFIG}, tmp_path / "m.pt")
    with pytest.raises(pk.ProbekitError, match=r"another architecture.*wrap"):
        pk.load(tmp_path / "m.pt")


def test_dtype_sets_the_precision(tmp_path):
    path = small_model().save(tmp_path / "model")
    exact = pk.load(path, dtype=torch.float64).logits(tokens_for())
    rough = pk.load(path, dtype="bfloat16").logits(tokens_for())
    assert (exact.dtype, rough.dtype) == (torch.float64, torch.bfloat16)
    torch.testing.assert_close(rough.double(), exact, atol=0.05, rtol=0)
    with pytest.raises(pk.ProbekitError, match="Unknown dtype 'int8'"):
        pk.load(path, dtype=torch.int8)
    pk.recurrent(pk.mess3(), "s4d", d_model=4).save(tmp_path / "complex")
    with pytest.raises(pk.ProbekitError, match="cannot run in"):
        pk.load(tmp_path / "complex.json", dtype="bfloat16")


def test_a_config_beside_passed_or_in_the_header(tmp_path):
    save_file(WEIGHTS, tmp_path / "header.safetensors", {"config": json.dumps(CONFIG)})
    assert is_exact(pk.load(tmp_path / "header.safetensors"))
    torch.save(WEIGHTS, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    assert not is_exact(pk.load(tmp_path / "old.pt"))
    assert is_exact(pk.load(tmp_path / "old.pt", config=CONFIG))
    (tmp_path / "mine.toml").write_text('[model]\nact_fn = "gelu"\nparallel_attn_mlp = true')
    assert is_exact(pk.load(tmp_path / "old.pt", config=tmp_path / "mine.toml"))
    (tmp_path / "config.json").write_text('{"parallel_attn_mlp": true}', encoding="utf-16")
    assert is_exact(pk.load(tmp_path / "old.pt", config={"act_fn": "gelu"}))


def test_a_header_that_holds_each_option_as_text(tmp_path):
    save_file(WEIGHTS, tmp_path / "m.safetensors", {key: str(x) for key, x in CONFIG.items()})
    assert is_exact(pk.load(tmp_path / "m.safetensors"))


def rewrite(path, change, compression=zipfile.ZIP_STORED):
    """Change the members of a torch file and keep its checksums right."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, change(name, content))


def test_saved_on_a_gpu(tmp_path):
    torch.save(FORMS["model.pt"], tmp_path / "gpu.pt")
    cpu, cuda = b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:1"
    rewrite(tmp_path / "gpu.pt", lambda _, content: content.replace(cpu, cuda))
    assert cuda in (tmp_path / "gpu.pt").read_bytes()
    assert is_exact(pk.load(tmp_path / "gpu.pt"))


def test_a_whole_pickled_model_whose_classes_are_gone():
    allowed = set(torch.serialization.get_safe_globals())
    model, expected = pk.load(DATA / "whole_model.pt"), load_file(DATA / "whole_model.safetensors")
    assert worst_error(model, expected["tokens"], expected) < 1e-4
    assert not model.assumptions
    assert set(torch.serialization.get_safe_globals()) == allowed


class Compiled:
    """Is pickled as torch.compile's wrapper is."""

    def __init__(self, module):
        self.module = module

    def __reduce__(self):
        return Compiled, (self.module, None)


def test_a_compiled_module_is_read_as_the_one_inside(tmp_path):
    torch.save(Compiled(torch.nn.Linear(1, 1)), tmp_path / "m.pt")
    names = f"{__name__}\nCompiled".encode(), b"torch._dynamo.eval_frame\nOptimizedModule"
    rewrite(tmp_path / "m.pt", lambda _, content: content.replace(*names))
    assert type(read_torch_file(tmp_path / "m.pt")).__name__ == "Linear"


class Node:
    """Is pickled as OmegaConf's nodes are."""

    def __init__(self, value, parent=None):
        self._parent = parent
        if isinstance(value, dict):
            self._content = {key: Node(item, self) for key, item in value.items()}
        else:
            self._val = value


class Fields:
    """Keeps its keys as ml_collections' ConfigDict does."""

    n_layers = 2

    def __init__(self, fields):
        self._fields = fields

    def to_dict(self):
        return self._fields


@pytest.mark.parametrize(
    ("config", "package"),
    [
        (Node(CONFIG), "omegaconf.nodes"),
        (Node({"a": {"b": 1}, "model": CONFIG}), "omegaconf.nodes"),
        (Fields({"model": Fields(CONFIG)}), "ml_collections.config_dict"),
    ],
)
def test_a_config_librarys_object_inside(tmp_path, config, package):
    torch.save({"state_dict": WEIGHTS, "hyper_parameters": {"cfg": config}}, tmp_path / "m.ckpt")
    rewrite(tmp_path / "m.ckpt", lambda _, x: x.replace(__name__.encode(), package.encode()))
    assert is_exact(pk.load(tmp_path / "m.ckpt"))


def test_a_config_librarys_object_passed(tmp_path):
    torch.save(WEIGHTS, tmp_path / "m.pt")
    assert is_exact(pk.load(tmp_path / "m.pt", config=Fields(CONFIG)))


def test_a_pickled_subclass_may_compute_anything_so_is_refused(tmp_path):
    path = tmp_path / "model.pt"
    path.write_bytes((DATA / "whole_model.pt").read_bytes())
    theirs = b"transformer_lens.components.mlps.mlp\nMLP"
    rewrite(path, lambda _, content: content.replace(theirs, b"my_project\nSparseMLP"))
    with pytest.raises(pk.ProbekitError, match=r"my_project\.SparseMLP"):
        pk.load(path)


def test_the_five_containers(shared_data):
    expected = load_file(shared_data / "hooked-transformer/relu/expected.safetensors")
    files = list((shared_data / "containers").iterdir())
    assert len(files) == 5
    for file in files:
        assert worst_error(pk.load(file), expected["tokens"], expected) < 1e-4, file.name


def test_the_published_checkpoints_predict_their_processes(shared_data):
    for folder, process in [
        ("shai2024/mess3", pk.mess3()),
        ("shai2024/rrxor", pk.rrxor()),
        ("wrapped-checkpoint", pk.mess3()),
    ]:
        batch = process.sample(200, 9, seed=0)
        predicted = pk.load(shared_data / "published" / folder).logits(batch.tokens).softmax(-1)
        assert np.abs(predicted.numpy() - batch.next_token).mean() < 0.02, folder


class MakesFolder:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_cannot_call_a_function(tmp_path, zipped):
    marker, path = tmp_path / "marker", tmp_path / "model.pt"
    saved = FORMS["model.pt"] | {"extra": MakesFolder(marker)}
    torch.save(saved, path, _use_new_zipfile_serialization=zipped)
    with contextlib.suppress(pk.ProbekitError):
        pk.load(path)
    assert not marker.exists()
    torch.load(path, weights_only=False)
    assert marker.exists()  # so the file would have called it


@pytest.mark.parametrize("tensor", [torch.empty(0), torch.ones(1), torch.ones(256).bool()])
def test_a_file_of_torchs_old_format_cut_anywhere_in_its_last_tensor_is_refused(tmp_path, tensor):
    # torch orders tensors by their address in memory, so only one alone is sure to come last.
    path = tmp_path / "old.pt"
    torch.save(tensor, path, _use_new_zipfile_serialization=False)
    content = path.read_bytes()
    for lost in range(1, tensor.nbytes + 10):
        path.write_bytes(content[:-lost])
        with pytest.raises(pk.ProbekitError, match="truncated"):
            read_torch_file(path)


def test_checkpoints_left_out_of_the_order_are_named(tmp_path):
    for name in ("step-1", "step-2", "final"):
        small_model().save(tmp_path / name)
    (note,) = pk.load(tmp_path).assumptions
    assert note.startswith("step-2.safetensors was read")
    assert note.endswith("final.safetensors.")


@pytest.mark.parametrize(
    ("read", "other", "named"),
    [
        ("checkpoints/step-1", "final", "final.safetensors"),
        ("checkpoint-5/model", "final/model", "final"),
    ],
)
def test_weights_elsewhere_in_the_folder_are_named(tmp_path, read, other, named):
    for name in (read, other):
        small_model().save(tmp_path / name)
    (note,) = pk.load(tmp_path).assumptions
    assert note.endswith(f"order: {named}.")


def test_an_empty_checkpoints_folder_hides_nothing(tmp_path):
    (tmp_path / "a/checkpoints").mkdir(parents=True)
    small_model().save(tmp_path / "a/final")
    assert not pk.load(tmp_path / "a").assumptions
    with pytest.raises(pk.ProbekitError, match=r"folders in it that do: a\.$"):
        pk.load(tmp_path)


def test_each_bad_file_has_its_own_message(tmp_path):
    torch.save(WEIGHTS, tmp_path / "good.pt")
    save_file(WEIGHTS, tmp_path / "good.safetensors")
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
    contents = {
        "cut.pt": ((tmp_path / "good.pt").read_bytes()[:5000], "truncated"),
        "cut.safetensors": ((tmp_path / "good.safetensors").read_bytes()[:-9], "truncated"),
        "lfs.pt": (pointer, "git lfs pull"),
        "lfs.safetensors": (pointer, "git lfs pull"),
        "empty.pt": (b"", "empty"),
        "page.pt": (b"<!DOCTYPE html>", "web page"),
    }
    for name, (content, message) in contents.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(pk.ProbekitError, match=message):
            pk.load(tmp_path / name)
    for saved, message in [
        (torch.nn.LSTM(2, 2).state_dict(), "unknown architecture.*weight_ih_l0"),
        ({"loss": [1.0]}, "no weights"),
        ({"teacher": WEIGHTS, "student": dict(WEIGHTS)}, "several models"),
        (WEIGHTS | {"embed.W_E": torch.zeros(1).expand(10**9, 12)}, "larger than its data"),
    ]:
        torch.save(saved, tmp_path / "other.pt")
        with pytest.raises(pk.ProbekitError, match=message):
            pk.load(tmp_path / "other.pt")


def test_an_archive_that_unpacks_to_far_more_is_refused(tmp_path):
    torch.save({"embed.W_E": torch.zeros(2_000_000)}, tmp_path / "model.pt")
    rewrite(tmp_path / "model.pt", lambda _, content: content, zipfile.ZIP_DEFLATED)
    with pytest.raises(pk.ProbekitError, match="would unpack to 8 MB"):
        pk.load(tmp_path / "model.pt")


def small_model(seed=0):
    return pk.transformer(pk.mess3(), seed, n_layers=1, d_model=8, d_mlp=8, n_heads=1)


@pytest.mark.parametrize("change", [{"d_model": 10**9}, {"d_model": 10**7}, {"n_layers": 2}])
def test_a_description_that_outgrows_its_weights_is_refused(tmp_path, change):
    model = small_model()
    description = {"kind": "transformer", "architecture": model.architecture() | change}
    path = store.write_tensors(tmp_path / "m.safetensors", model.network.state_dict(), description)
    with pytest.raises(pk.ProbekitError, match="do not fit"):
        pk.load(path)


@pytest.fixture(scope="module")
def good_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("good")
    weights, config = random_checkpoint(n_layers=1, positional_embedding_type="rotary")
    torch.save({"model": weights, "config": config}, folder / "torch.pt")
    save_file(weights, folder / "bare.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    small_model().save(folder / "own")
    files = {file.name: file.read_bytes() for file in folder.iterdir() if file.name != "own.json"}
    return files | {"whole.pt": (DATA / "whole_model.pt").read_bytes()}


def damaged(content, random):
    content = bytearray(content)
    for _ in range(random.randint(1, 3)):
        at = random.randrange(min(len(content), random.choice([300, 3000, len(content)])) or 1)
        patch = random.choice([b"", random.randbytes(1), b"9", b"0", b"-", b"99999999", b"\xff"])
        content[at : at + random.choice([0, 1, 1, 1, 1, 8, len(content)])] = patch
    return bytes(content)


@settings(max_examples=300)
@given(
    st.sampled_from(["torch.pt", "whole.pt", "bare.safetensors", "own.safetensors", "config.json"]),
    st.randoms(use_true_random=True),
)
def test_damage_gives_a_model_or_a_probekit_error(tmp_path, good_files, name, random):
    for other in ("bare.safetensors", "config.json", name):
        (tmp_path / other).write_bytes(good_files[other])
    path = tmp_path / name
    if name.endswith(".pt") and random.random() < 0.8:  # get past the checksums
        rewrite(path, lambda member, x: damaged(x, random) if member.endswith("data.pkl") else x)
    else:
        path.write_bytes(damaged(good_files[name], random))
    with contextlib.suppress(pk.ProbekitError):
        model = pk.load(tmp_path / "bare.safetensors" if name == "config.json" else path)
        assert model.logits([0]).shape[:2] == (1, 1)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "LN", "local"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("a"), inner),
    max_leaves=3,
)


@settings(max_examples=150)
@given(st.dictionaries(st.sampled_from(list(CONFIG)), JSON, max_size=2), st.booleans())
def test_any_value_in_a_config_gives_a_model_or_a_probekit_error(tmp_path, changes, has_tables):
    weights, config = random_checkpoint(
        positional_embedding_type="rotary", normalization_type="LNPre", use_local_attn=True,
        attn_types=["local", "global"], window_size=3,
    )  # fmt: skip
    kept = {
        k: x for k, x in weights.items() if has_tables or not k.endswith(("mask", "sin", "cos"))
    }
    torch.save(kept, tmp_path / "model.pt")
    with contextlib.suppress(pk.ProbekitError):
        assert pk.load(tmp_path / "model.pt", config=config | changes).logits([0]).shape == (
            1,
            1,
            3,
        )


def test_own_checkpoints_and_run_folders(tmp_path):
    models = {step: small_model(step) for step in (9, 1000)}
    models[1000].training_length = 6
    for step, model in models.items():
        model.save(tmp_path / "checkpoints" / f"step-{step:08}")
    for stray in ("resume.state", ".step-00002000.safetensors"):
        (tmp_path / "checkpoints" / stray).write_bytes(b"partial")
    last = tmp_path / "checkpoints/step-00001000.safetensors"
    for source in (tmp_path, tmp_path / "checkpoints", last, last.with_suffix(".json")):
        loaded = pk.load(source)
        assert torch.equal(loaded.logits(tokens_for()), models[1000].logits(tokens_for()))
        assert loaded.training_length == 6
    with pytest.raises(pk.ProbekitError, match="own architecture"):
        pk.load(tmp_path, config={"act_fn": "gelu"})
    assert pk.load(last, sites=["ln_final.hook_out"]).default_sites == ("ln_final.hook_out",)


@pytest.mark.parametrize(
    ("names", "steps"),
    [
        ("6400.pt 64000.pt 3187200.pt", [6400, 64000, 3187200]),
        ("mess3_step9_seed1.pt mess3_step10_seed1.pt mess3_best.pt optim_step9.pt", [9, 10]),
        ("epoch=0-step=50-loss=0.91.ckpt epoch=1-step=100-loss=0.85.ckpt last.ckpt", [50, 100]),
        ("500.pt 1.5k.pt 2M.pt", [500, 1500, 2_000_000]),
        ("tokens_500M.pt tokens_1.5B.pt", [500_000_000, 1_500_000_000]),
        ("ckpt_5.pt ckpt_40.pt", [5, 40]),
        ("Step5_Epoch1.pt Step40_Epoch2.pt", [5, 40]),
        ("epoch1_loss1.2e-03.pt epoch2_loss9.1e-04.pt", [1, 2]),
        ("epoch=1-loss=0.52.ckpt epoch=2-loss=0.4.ckpt epoch=3-loss=nan.ckpt", [1, 2, 3]),
        ("optimal_step1.pt optimal_step2.pt", [1, 2]),
    ],
)
def test_checkpoints_come_in_numeric_order(tmp_path, names, steps):
    for name in names.split():
        (tmp_path / name).touch()
    in_order = [tmp_path / name for name in names.split()]
    assert checkpoint_files(tmp_path) == list(zip(steps, in_order, strict=False))


@pytest.mark.parametrize(
    "names",
    [
        "",
        "best.pt last.pt",
        "a_step5.pt b_step5.pt",
        "s0_10.pt s1_20.pt",
        "a1.pt a2.pt b3.pt b4.pt",
        "epoch=3.ckpt epoch=3-v1.ckpt",
        "lr1e-3.pt lr1e-4.pt",
        "model_d64.pt model_d128.pt",
        "rank0.pt rank1.pt",
        "run1.pt run2.pt",
        "epoch_1_step_100.pt epoch_0_step_900.pt",
        "gelu_step100.pt gelu_step200.pt relu_step150.pt",
        "step100_seed0.pt step150_seed1.pt",
        "lr0.1_step100.pt lr0.3_step150.pt",
        "step_1_000.pt step_2_000.pt",
        "step_1e4.pt step_2e4.pt",
        "step_500.pt step_2,500.pt",
        "model-00001-of-00002.safetensors model-00002-of-00002.safetensors",
    ],
)
def test_a_folder_without_one_order_is_refused(tmp_path, names):
    for name in names.split():
        (tmp_path / name).touch()
    with pytest.raises(pk.ProbekitError, match=r"no checkpoint|order|both number"):
        pk.load(tmp_path)


@pytest.mark.parametrize(
    ("source", "symbols"),
    [
        ("nowhere/mess3", None),
        ("runs/mess4", [0]),
        ("model.pt", [0]),
        ("./a/b", [0]),
        ("a/b/c", [0]),
    ],
)
def test_a_mistyped_path_is_not_taken_for_a_hub_name(tmp_path, monkeypatch, source, symbols):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loading, "load_hugging_face", pytest.fail)
    (tmp_path / "runs").mkdir()
    with pytest.raises(pk.ProbekitError, match="no file or folder"):
        pk.load(source, token_ids=symbols)


def test_a_model_from_the_users_own_file(tmp_path):
    (tmp_path / "my_sizes.py").write_text("WIDTH = 5")
    (tmp_path / "mine.py").write_text(
        "from torch import nn\nfrom my_sizes import WIDTH\n"
        "class Net(nn.Sequential):\n"
        "    def forward(self, ids): return self[1](self[0](ids).tanh().mul(WIDTH))\n"
        "def build(): return Net(nn.Embedding(4, WIDTH), nn.Linear(WIDTH, 4))\n"
        "def broken(): return 1 / 0\n"
        "if __name__ == '__main__': raise SystemExit\n"
    )
    before = list(sys.path)
    model = build_from_file(f"{tmp_path}/mine.py:build", bos=3, sites=["0"])
    assert model.activations([0, 1])["0"].shape == (1, 2, 5)
    assert model.copy().logits([0, 1]).shape == (1, 2, 3)
    for name, message in [
        (":biuld", "mean 'build'"),
        (":broken", "ZeroDivision"),
        ("", "py:build"),
    ]:
        with pytest.raises(pk.ProbekitError, match=message):
            build_from_file(f"{tmp_path}/mine.py{name}")
    assert sys.path == before


def test_what_is_not_a_model_says_which_door_to_use():
    with pytest.raises(pk.ProbekitError, match="load"):
        as_model("model.pt")
    with pytest.raises(pk.ProbekitError, match="wrap"):
        pk.load(torch.nn.Linear(1, 1))


def test_a_name_is_looked_up_without_token_ids_only_when_it_says_so(monkeypatch):
    asked, model = [], pk.transformer(pk.mess3(), n_layers=1)
    monkeypatch.setattr(loading, "load_hugging_face", lambda name, _: asked.append(name) or model)
    with pytest.raises(pk.ProbekitError, match="or write hf://owner/name"):
        pk.load("owner/name")
    pk.load("hf://owner/name")
    assert asked == ["owner/name"]


def test_a_folder_of_two_architectures_gives_no_curve(tmp_path):
    for step, act_fn in enumerate(["relu", "gelu"]):
        model = pk.transformer(pk.mess3(), n_layers=1, d_model=8, act_fn=act_fn)
        model.save(tmp_path / f"step-{step}")
    with pytest.raises(pk.ProbekitError, match="different architectures"):
        pk.probe_checkpoints(tmp_path, pk.mess3())


def test_what_was_assumed_of_a_folder_is_said_once(tmp_path):
    for step in (1, 2):
        torch.save(WEIGHTS, tmp_path / f"{step}.pt")
    with warnings.catch_warnings():
        warnings.simplefilter("error", pk.ProbekitWarning)
        result = pk.probe_checkpoints(tmp_path, pk.mess3(), length=5, untrained_draws=2)
    assert repr(result).count("activation function") == 1
