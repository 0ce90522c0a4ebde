"""The model layer on a pretend device. tests/test_devices.py is for real ones."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import probekit as pk
from probekit.models.causality import check_causal
from probekit.models.devices import on_device, seeded
from probekit.models.twins import on_demand
from tests.device_rules import pretend_device
from tests.models.modules import Encoder, Lstm, Mixed, built
from tests.models.test_causality import by_fourier
from tests.models.test_hugging_face import language_model

pytestmark = pytest.mark.filterwarnings("ignore::probekit.ProbekitWarning")
TOKENS = pk.mess3().sample(4, 6, seed=0).tokens


@pytest.mark.parametrize(
    "breach",
    [
        lambda x: x + torch.ones(2),
        lambda x: torch.ones(2)[x.long()],
        lambda x: x[:1].numpy(),
        np.asarray,
        lambda x: x.double(),
        lambda x: x.sum(dtype=torch.float64),
        lambda x: nn.Linear(2, 2).to("mps")(x.cpu()),
    ],
)
def test_the_rules_are_enforced(breach):
    with pretend_device(), pytest.raises((TypeError, RuntimeError), match=r"(?i)mps"):
        breach(torch.ones(2, device="mps"))


def constrained():
    module = built(Lstm)
    nn.utils.parametrizations.spectral_norm(module.head)
    return pk.wrap(module)


@pytest.mark.parametrize(
    "make",
    [
        lambda: pk.transformer(pk.mess3(), n_layers=1, d_model=16),
        lambda: pk.recurrent(pk.mess3(), d_model=8),
        constrained,
        lambda: pk.wrap(language_model(), token_ids=[30, 4, 17], bos=1),
    ],
)
def test_a_model_and_its_twin_give_the_same_on_the_device(make):
    model = make()
    edits = [pk.Edit(model.default_sites[0], torch.neg, 2)]
    expected = [m.run(TOKENS, edits=edits).logits for m in (model, model.untrained(0))]
    with pretend_device():
        moved = on_device(model, "mps")
        assert (moved.device.type, model.device.type) == ("mps", "cpu")
        assert on_device(moved, None) is on_device(moved, "mps") is moved
        check_causal(moved, TOKENS, moved.default_sites)
        found = [m.run(TOKENS, edits=edits).logits.cpu() for m in (moved, moved.untrained(0))]
    torch.testing.assert_close(found, expected)


def test_components_and_patterns_on_the_device():
    model = pk.wrap(language_model(), token_ids=[30, 4, 17], bos=1)
    edits = [pk.Edit(name, torch.neg) for name in ("pos_embed", "blocks.0.head.1")]

    def read(model):
        found = model.run(TOKENS, list(model.components), edits).activations
        return {name: x.cpu() for name, x in (found | model.attention(TOKENS)).items()}

    expected = read(model)
    with pretend_device():
        torch.testing.assert_close(read(on_device(model, "mps")), expected)


def test_a_leak_under_rounding_is_found_on_a_device_without_float64():
    def mix(x):
        return by_fourier(x.cpu() + 1e-8 * x.cpu().flip(1)).to(x.device)

    model = pk.wrap(built(Mixed, mix), logits=False, time_first=False)
    with pretend_device(), pytest.raises(pk.ProbekitError, match="later tokens"):
        check_causal(on_device(model, "mps"), TOKENS, ["out"])


@pytest.mark.parametrize("kind", ["mps", "cuda"])
def test_the_devices_generator_is_seeded_and_given_back(kind):
    with pretend_device(kind) as rules:
        rules.random_state = "the user's"
        with seeded(7, rules.device):
            assert rules.random_state == 7
        assert rules.random_state == "the user's"


def test_a_module_that_makes_cpu_tensors_stays_there_or_is_told_why_not():
    model = pk.wrap(built(Encoder))  # it makes its mask on the CPU
    with pretend_device("cuda"):
        with pytest.warns(pk.ProbekitWarning, match="so it runs on the CPU"):
            staying = on_device(on_device(model, None), None)
        assert staying.network is model.network and len(staying.assumptions) == 1
        assert not model.assumptions
        with pytest.raises(pk.ProbekitError, match=r"device=ids.device. Or pass device='cpu'"):
            on_device(model, "cuda")
        with pytest.raises(pk.ProbekitError, match=r"device=ids.device"):
            pk.wrap(built(Encoder).to("cuda"))


def test_moving_takes_attributes_along_and_copies_nothing_on_the_host(monkeypatch):
    module = built(Mixed, None)
    module.table = torch.ones(8)
    module.mix = lambda x: x + module.table
    model = pk.wrap(module)
    for kind in (nn.Parameter, torch.Tensor):
        monkeypatch.setattr(kind, "__deepcopy__", lambda *_: pytest.fail("copied on the host"))
    with pretend_device():
        assert on_device(model, "mps").activations(TOKENS)["out"].device.type == "mps"


def test_what_accelerate_has_placed_is_not_moved():
    module = built(Lstm)
    module.head._hf_hook = SimpleNamespace(offload=False)
    model = pk.wrap(module)
    with pretend_device("cuda"):
        assert on_device(model, None) is model
        with pytest.raises(pk.ProbekitError, match="Leave device out"):
            on_device(model, "cuda")
    module.head.to("meta")._hf_hook.offload = True
    with pytest.raises(pk.ProbekitError, match="accelerate has offloaded"):
        pk.wrap(module)


def test_a_module_spread_over_devices_hands_out_everything_on_the_first():
    module = built(Lstm).eval()
    expected = module(torch.tensor(TOKENS))
    with pretend_device():
        module.head.to("mps").register_forward_pre_hook(lambda _, args: args[0].to("mps"))
        model = on_device(pk.wrap(module), None)
        weight, bias = model.unembedding()
        logits, found = model.untrained(0).run(TOKENS, model.sites)
        assert {x.device.type for x in (weight, bias, logits, *found.values())} == {"cpu"}
        torch.testing.assert_close(model.logits(TOKENS), expected)


def test_the_twin_of_a_large_model_is_no_second_copy(monkeypatch):
    def deep():
        layers = (nn.Linear(512, 512) for _ in range(16))
        return nn.Sequential(nn.Embedding(3, 512), *layers, nn.Linear(512, 3))

    model = pk.wrap(built(deep))
    expected = model.untrained(0).logits(TOKENS)
    monkeypatch.setattr(on_demand, "LARGE_BYTES", 2**20)
    with pretend_device("cuda") as rules:
        moved = on_device(model, None)
        weights = rules.held_bytes
        twin = moved.untrained(0)
        torch.testing.assert_close(twin.logits(TOKENS).cpu(), expected)
        assert rules.peak_bytes < 1.25 * weights
        torch.testing.assert_close(on_device(twin, "cpu").logits(TOKENS), expected)
        with pytest.raises(pk.ProbekitError, match="neither can be trained"):
            pk.train(twin, pk.mess3(), 1, length=3, progress=False, device="cpu")
        nn.init.zeros_(moved.network[1].weight)
        with pytest.raises(pk.ProbekitError, match="neither can be trained"):
            twin.logits(TOKENS)


PRECISION = """
import torch
from probekit.models.torch_state import full_precision
b = torch.backends
def state():
    return [op.fp32_precision for op in (b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn)]
for setting in ("none", "tf32", "ieee"):
    b.fp32_precision = setting
    before = state()
    assert setting == "none" or before[0] == setting, "it has stopped following"
    with full_precision(torch.device("cuda")):
        assert "tf32" not in state()
    assert state() == before
b.fp32_precision = "none"
b.cuda.matmul.allow_tf32 = True
with full_precision(torch.device("cuda")):
    assert "tf32" not in state()
    with b.cudnn.flags(enabled=False):  # as a forward pass may
        pass
    assert "tf32" not in state()
assert b.cuda.matmul.allow_tf32 and b.cudnn.allow_tf32
torch.set_float32_matmul_precision("medium")
with full_precision(torch.device("cpu")):
    assert b.mkldnn.matmul.fp32_precision == "ieee"
assert torch.get_float32_matmul_precision() == "medium"
"""


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
def test_tf32_is_off_however_it_was_turned_on():
    subprocess.run([sys.executable, "-c", PRECISION], check=True)  # the settings are global
