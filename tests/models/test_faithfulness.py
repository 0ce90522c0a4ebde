"""A wrapped module is read as the function that its owner trained, and each choice is stated."""

import pytest
import torch
from torch import nn

import probekit as pk
from tests.models.hooked_reference import tokens_for
from tests.models.modules import Lstm, Mixed, NanoGpt, built
from tests.models.test_hugging_face import language_model

pytestmark = pytest.mark.filterwarnings("ignore::probekit.ProbekitWarning")
TOKENS = tokens_for(5, 6)


def stated(model, words):
    return sum(words in sentence for sentence in model.assumptions) == 1


class Penalised(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        lag = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
        return self.layer(x, (-0.5 * lag).masked_fill(lag < 0, -torch.inf))


def test_a_float_mask_is_read_as_it_trains():
    layer = built(nn.TransformerEncoderLayer, 8, 2, 16, dropout=0.0, batch_first=True)
    module = built(Mixed, Penalised(layer))
    model = pk.wrap(module, ["out"], logits=False)
    torch.testing.assert_close(model.activations(TOKENS)["out"], module(TOKENS))
    assert stated(model, "fast path") and torch.backends.mha.get_fastpath_enabled()


def compile_whole(module):
    return torch.compile(module, backend="eager")


def compile_in_place(module):
    module.compile(backend="eager")
    return module


def compile_a_block(module):
    module.mix = compile_whole(module.mix)
    return module


@pytest.mark.parametrize("compiled", [compile_whole, compile_in_place, compile_a_block])
def test_a_compiled_module_that_has_run_is_read_inside(compiled):
    module = built(lambda: Mixed(nn.Sequential(nn.Linear(8, 5), nn.Tanh()))).eval()
    expected = module.mix[0](module.embed(TOKENS))
    module = compiled(module)
    with torch.no_grad():
        module(TOKENS), module(TOKENS[:3, :4])
    model = pk.wrap(module, ["mix.0"])
    torch.testing.assert_close(model.activations(TOKENS, "mix.0")["mix.0"], expected)
    assert not torch.allclose(model.untrained(0).activations(TOKENS, "mix.0")["mix.0"], expected)


def test_a_compiled_language_model_is_still_a_language_model():
    assert "blocks.1.hook_resid_post" in pk.wrap(compile_whole(language_model())).sites


class Merging(nn.Linear):
    """Adds its update to its weight for evaluation, as LoRA layers do."""

    def __init__(self):
        super().__init__(8, 8)
        self.update = nn.Parameter(torch.randn(8, 8))

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -self.update if mode else self.update
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (x @ self.update.T if self.training else 0)


def test_a_modules_own_train_is_called_and_leaves_no_trace():
    module = built(lambda: Mixed(Merging()))
    expected, weight = module(TOKENS), module.mix.weight.clone()
    torch.testing.assert_close(pk.wrap(module, ["out"]).activations(TOKENS)["out"], expected)
    assert module.mix.training and torch.equal(module.mix.weight, weight)


def test_dropout_that_eval_leaves_on_is_turned_off_with_a_note():
    module = built(Lstm)
    module.drop.train = lambda mode: module.drop
    model = pk.wrap(module)
    assert torch.equal(model.logits(TOKENS), model.logits(TOKENS))
    assert stated(model, "leaves drop in training mode")


class Pair(nn.Linear):
    def __init__(self, deferred):
        super().__init__(8, 8)
        self.deferred = deferred

    def forward(self, branch, stream):
        stream = stream + branch if self.deferred else stream
        branch = super().forward(stream).tanh()
        return branch, stream if self.deferred else stream + branch


class Pairs(nn.Module):
    def __init__(self, deferred):
        super().__init__()
        self.blocks, self.deferred = nn.ModuleList([Pair(deferred), Pair(deferred)]), deferred

    def forward(self, x):
        branch, stream = torch.zeros_like(x), x
        for block in self.blocks:
            branch, stream = block(branch, stream)
        return stream + branch if self.deferred else stream


@pytest.mark.parametrize(("deferred", "words"), [(True, "sum of entries"), (False, "entry 1,")])
def test_a_block_that_returns_branch_and_stream_is_read_as_the_stream(deferred, words):
    module, last = built(lambda: Mixed(Pairs(deferred))), "mix.blocks.1"
    model = pk.wrap(module, logits=False)
    torch.testing.assert_close(model.activations(TOKENS)[last], module(TOKENS))
    assert len(model.assumptions) == 1 and stated(model, words)
    assert not model.run(TOKENS, "out", [pk.Edit(last, torch.zeros_like)]).activations["out"].any()
    chosen = pk.wrap(module, [f"{last}[0]"], logits=False)
    assert chosen.activations(TOKENS)[f"{last}[0]"].abs().max() < 1 and not chosen.assumptions


def test_a_module_that_hooks_change_is_refused():
    module = built(Mixed, None)
    module.mix = lambda x: x * (1 + len(module.out._forward_hooks))
    with pytest.raises(pk.ProbekitError, match="other values when hooks read"):
        pk.wrap(module)


def test_other_choices_are_stated_once():
    assert stated(pk.wrap(built(Mixed, lambda x: x + torch.is_grad_enabled())), "gradients on")
    assert stated(pk.wrap(built(NanoGpt), bos=3), "targets= all zero")
    assert stated(pk.wrap(built(Lstm, pack=lambda x, _: (x, -x))), "could be its logits")
    model = pk.wrap(language_model()).for_process(pk.mess3()).for_process(pk.mess3())
    assert stated(model, "Pass bos=1") and stated(model, "first 3")
    assert not pk.wrap(language_model(), bos=1).assumptions
