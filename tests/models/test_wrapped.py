import threading
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import probekit as pk
from probekit.models.edit import Edit
from tests.models.hooked_reference import tokens_for
from tests.models.modules import Encoder, Lstm, Mixed, NanoGpt, Stepped, built

pytestmark = pytest.mark.filterwarnings("ignore::probekit.ProbekitWarning")
TOKENS = tokens_for(6, 6)  # square, so that a shape cannot tell the axes apart


def probe(model, **options):
    return pk.probe(model, pk.mess3(), length=6, progress=False, **options)


@pytest.mark.parametrize(
    ("kind", "options", "sites"),
    [
        (Lstm, {}, ["lstm"]),
        (Encoder, {}, ["encoder.layers.0", "encoder.layers.1", "concat"]),
        (NanoGpt, {"bos": 3}, ["transformer.h.0", "transformer.h.1", "concat"]),
    ],
)
def test_one_call_is_enough_to_probe(kind, options, sites):
    result = probe(pk.wrap(built(kind), **options))
    assert list(result.table.index) == sites
    assert result.table[["r2", "untrained_r2"]].gt(0.5).all(axis=None)
    assert len(result.kl_by_position) == 6


def test_an_encoder_without_its_mask_is_refused_until_prefixes_run_alone():
    module = built(Encoder, masked=False).eval()
    with pytest.raises(pk.ProbekitError, match=r"later tokens.*causal=False"):
        probe(pk.wrap(module))
    model = pk.wrap(module, causal=False)
    torch.testing.assert_close(model.logits(TOKENS), module(TOKENS))
    matched = model.for_process(pk.mess3())
    torch.testing.assert_close(matched.logits(TOKENS)[:, 2], module(TOKENS[:, :3])[:, -1])
    assert (model.reading, matched.reading) == ("whole sequences", "by prefix")
    assert "masked model" in matched.assumptions[-1]
    assert not pk.wrap(module, causal=False, logits=False).has_logits
    assert probe(model).table["r2"].notna().all()


@dataclass(frozen=True)
class Returned:
    hidden: torch.Tensor
    logits: torch.Tensor


@pytest.mark.parametrize(
    "pack",
    [
        lambda logits, hidden: logits,
        lambda logits, hidden: (logits.sum(), hidden, logits),
        lambda logits, hidden: {"hidden": hidden, "logits": logits},
        lambda logits, hidden: Returned(hidden, logits),
        lambda logits, hidden: logits.transpose(1, 2),  # as cross_entropy takes them
        lambda logits, hidden: logits.log_softmax(-1),
        lambda logits, hidden: logits.softmax(-1),
    ],
)
def test_logits_are_found_in_any_output(pack):
    model = pk.wrap(built(Lstm, pack=pack))
    expected = built(Lstm).eval()(TOKENS)
    torch.testing.assert_close(model.logits(TOKENS).softmax(-1), expected.softmax(-1))
    assert not model.assumptions


def test_hidden_states_are_not_taken_for_logits():
    model = pk.wrap(built(Lstm, pack=lambda logits, hidden: hidden))
    assert model.run(TOKENS).logits is None
    result = probe(model)
    assert result.table["r2"].notna().all()
    assert any("logits=True" in warning for warning in result.warnings)


def test_a_last_linear_layer_is_not_always_a_head():
    module = built(lambda: nn.Sequential(nn.Embedding(4, 8), nn.Linear(8, 8)))
    assert pk.wrap(module, bos=3).for_process(pk.mess3()).run(TOKENS).logits is None
    insisted = pk.wrap(module, bos=3, logits=True).for_process(pk.mess3())
    assert torch.equal(insisted.logits(TOKENS), module(TOKENS)[..., :3])


def test_time_first_input_is_found_and_reported():
    module = built(Lstm, batch_first=False).eval()
    with pytest.warns(pk.ProbekitWarning, match="first axis of its input as time"):
        model = pk.wrap(module)
    hidden, _ = module.lstm(module.embed(TOKENS.T))
    torch.testing.assert_close(model.activations(TOKENS)["lstm"], hidden.transpose(0, 1))
    torch.testing.assert_close(model.logits(TOKENS), module(TOKENS.T).transpose(0, 1))
    with pytest.raises(pk.ProbekitError, match="other sequences of the batch"):
        probe(pk.wrap(module, time_first=False))


def test_time_first_layers_inside_and_a_context_that_is_not_declared():
    module = built(Encoder).eval()
    model = pk.wrap(module, ["encoder.layers.1"])
    (hidden,) = model.activations(TOKENS).values()
    torch.testing.assert_close(module.head(hidden), module(TOKENS))
    assert model.context == 6


def test_bos_and_a_larger_vocabulary():
    module = built(Lstm, 10).eval()
    ids = nn.functional.pad(torch.tensor([7, 2, 5])[TOKENS], (1, 0), value=9)
    model = pk.wrap(module, bos=9, token_ids=[7, 2, 5]).for_process(pk.mess3())
    torch.testing.assert_close(model.logits(TOKENS), module(ids)[:, 1:, [7, 2, 5]])
    weight, bias = model.unembedding()
    final = model.activations(TOKENS, model.final_site)[model.final_site]
    torch.testing.assert_close(final @ weight.T + bias, model.logits(TOKENS))
    assert "first 3" in pk.wrap(module).for_process(pk.mess3()).assumptions[0]


def test_nanogpt_gives_logits_at_every_position():
    module = built(NanoGpt)
    logits = pk.wrap(module, bos=3).logits(TOKENS)
    last, _ = module(nn.functional.pad(TOKENS[:, :4], (1, 0), value=3))
    torch.testing.assert_close(logits[:, 3], last[:, 0, :3])


def test_activations_are_read_before_a_later_change_in_place():
    module = built(Mixed, lambda x: x.relu_())
    assert torch.equal(
        pk.wrap(module, ["embed"]).activations(TOKENS)["embed"], module.embed(TOKENS)
    )


@pytest.mark.parametrize(
    ("kind", "site"),
    [(Lstm, "lstm"), (Lstm, "head.input"), (Encoder, "encoder"), (Stepped, "cell")],
)
def test_an_edit_changes_its_own_positions_and_reaches_the_logits(kind, site):
    module = built(kind)
    model = pk.wrap(module)
    logits, found = model.run(TOKENS, [site], [Edit(site, torch.zeros_like, 2, 3)])
    assert not found[site][:, 2].any()
    torch.testing.assert_close(logits[:, 2], module.head.bias.expand(6, 3))
    torch.testing.assert_close(logits[:, :2], model.logits(TOKENS)[:, :2])


def test_a_cell_that_is_stepped_by_hand():
    module = built(Stepped)
    assert torch.equal(pk.wrap(module).activations(TOKENS)["cell"], module.states(TOKENS))


def test_the_module_comes_back_as_it_went_in():
    module = built(Lstm)
    module.lstm.eval()
    module.head.bias.requires_grad_(False)
    module.embed.register_forward_hook(lambda _module, _args, output: 2 * output)
    module(TOKENS).sum().backward()

    def state():
        parts = [(m.training, [*m._forward_hooks, *m._forward_pre_hooks]) for m in module.modules()]
        grads = [None if p.grad is None else p.grad.tolist() for p in module.parameters()]
        weights = [(p.tolist(), p.requires_grad, p.dtype) for p in module.parameters()]
        return parts, grads, weights, torch.get_rng_state().tolist()

    before, model = state(), pk.wrap(module)
    probe(model)
    with pytest.raises(pk.ProbekitError, match="ZeroDivisionError"):
        model.run(TOKENS, edits=[Edit("lstm", lambda x: 1 / 0)])
    assert state() == before
    assert torch.equal(model.logits(TOKENS), model.logits(TOKENS))  # dropout is off


def with_closure(module):
    module.head.register_forward_hook(lambda _m, _args, out: out + module.embed.weight.sum())


def with_patched_forward(module):
    original = module.head.forward
    module.head.forward = lambda x: 2 * original(x)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "complicate",
    [
        lambda module: nn.utils.weight_norm(module.head),
        lambda module: nn.utils.parametrizations.weight_norm(module.head),
        lambda module: setattr(module, "last_output", module(TOKENS)),
        lambda module: setattr(module, "lock", threading.Lock()),
        with_closure,
        with_patched_forward,
    ],
)
def test_a_copy_is_equal_and_independent(complicate):
    module = built(Lstm)
    complicate(module)
    model = pk.wrap(module)
    twin, expected = model.copy(), model.logits(TOKENS)
    assert not torch.allclose(model.untrained(0).logits(TOKENS), expected)
    assert torch.equal(model.logits(TOKENS), expected)
    for parameter in module.parameters():
        parameter.data.add_(1)
    assert torch.equal(twin.logits(TOKENS), expected)


def test_a_twin_keeps_a_mask_that_is_stored_as_a_parameter():
    module = built(Lstm)
    module.mask = nn.Parameter(nn.Transformer.generate_square_subsequent_mask(6), False)
    assert torch.equal(pk.wrap(module).untrained(0).network.mask, module.mask)


def test_a_twin_keeps_weights_tied():
    twin = pk.wrap(built(NanoGpt)).untrained(0).network
    assert twin.lm_head.weight is twin.transformer.wte.weight


def test_a_twin_that_would_use_the_trained_weights_is_refused():
    module = built(Lstm)
    module.head.forward = lambda x, weight=module.head.weight: x @ weight.T
    with pytest.raises(pk.ProbekitError, match="original's weights"):
        pk.wrap(module).untrained(0)


def test_training_changes_the_users_module():
    module, process = built(Lstm), pk.mess3()
    batch = process.sample(200, 6, seed=0)

    def error():
        predicted = module.eval()(torch.tensor(batch.tokens)).softmax(-1).detach().numpy()
        return abs(predicted - batch.next_token).mean()

    before = error()
    pk.train(pk.wrap(module), process, steps=60, length=6, learning_rate=0.03, progress=False)
    assert error() < before / 3


def test_wide_modules_run_fewer_tokens_at_once():
    assert pk.wrap(built(Lstm, 20_000)).batch_cells * 20_000 <= 2**24


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pk.wrap(built(Lstm), ["lsmt"]), "Did you mean 'lstm'"),
        (lambda: pk.wrap(built(NanoGpt), ["transformer.h.0.norm"]), "several times"),
        (lambda: pk.wrap(built(nn.LSTM, 3, 4)), "tensor of ids"),
        (lambda: pk.wrap(built(Lstm), bos=3), "bos is 3"),
        (lambda: pk.wrap(built(Lstm), token_ids=["A", "B"]), "no tokenizer"),
        (lambda: pk.wrap(built(Lstm), token_ids=3), "must be a list"),
        (lambda: pk.wrap(built(Lstm), bos=0, token_ids=[0, 1]), "differ"),
        (lambda: pk.wrap(built(Lstm).state_dict()), "load"),
        (lambda: pk.wrap(built(Lstm).to("meta")), "without values"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(pk.ProbekitError, match=message):
        call()
