"""Modules that pack or flatten their activations, or do their work where no hook can see it."""

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import probekit as pk
from tests.models.hooked_reference import tokens_for
from tests.models.modules import Lstm, Mixed, built

pytestmark = pytest.mark.filterwarnings("ignore::probekit.ProbekitWarning")
TOKENS = tokens_for(5, 7)


class Packing(Lstm):
    """Takes each sequence's length from its padding, which is id 0."""

    def __init__(self, batch_first):
        super().__init__(4, batch_first)
        self.embed.padding_idx = 0

    def forward(self, ids):
        first = self.lstm.batch_first
        packed = pack_padded_sequence(self.embed(ids), ids.ne(0).sum(int(first)), first, False)
        return self.head(pad_packed_sequence(self.lstm(packed)[0], first)[0])


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_packed_sequence_is_read_and_edited(batch_first):
    module = built(Packing, batch_first)
    model = pk.wrap(module, token_ids=[1, 2, 3])
    expected = torch.stack([module.lstm(module.embed(ids + 1))[0] for ids in TOKENS])
    torch.testing.assert_close(model.activations(TOKENS), {"lstm": expected})
    logits = model.run(TOKENS, edits=[pk.Edit("lstm", lambda x: x.flip(0), 2, 4)]).logits
    expected[:, 2:4] = expected[:, 2:4].flip(0)
    torch.testing.assert_close(logits, module.head(expected)[..., 1:])


class Flattening(Lstm):
    def __init__(self, batch_first, turned):
        super().__init__(batch_first=batch_first)
        self.turned = turned

    def forward(self, ids):
        hidden = self.lstm(self.embed(ids))[0]
        return self.head((hidden.transpose(0, 1) if self.turned else hidden).flatten(0, 1))


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("batch_first", [True, False])
def test_flattened_logits_are_read_in_their_own_order(batch_first, turned):
    module = built(Flattening, batch_first, turned)
    model = pk.wrap(module)
    hidden = torch.stack([module.lstm(module.embed(ids))[0] for ids in TOKENS])
    torch.testing.assert_close(model.logits(TOKENS), module.head(hidden))
    edits = [pk.Edit("head.input", torch.zeros_like, 2, 3)]
    hidden[:, 2] = 0
    torch.testing.assert_close(model.run(TOKENS, edits=edits).logits, module.head(hidden))


class Looped(Lstm):
    def forward(self, ids):
        return self.head(self.lstm(self.lstm(self.embed(ids))[0][..., :8])[0])


class ByHand(Lstm):
    def forward(self, ids):
        return self.head(self.embed(ids).cumsum(1) @ self.lstm.weight_ih_l0[:12].T)


@pytest.mark.parametrize("kind", [Looped, ByHand])
def test_the_embedding_never_stands_in_for_a_layer_that_cannot_be_read(kind):
    module = built(kind)
    torch.testing.assert_close(pk.wrap(module).logits(TOKENS), module(TOKENS))
    with pytest.raises(pk.ProbekitError, match=r"cannot be read.*sites=\['head.input'\]"):
        pk.probe(module, pk.mess3())
    found = pk.wrap(module, sites=["head.input"]).activations(TOKENS)["head.input"]
    torch.testing.assert_close(module.head(found), module(TOKENS))


def test_logits_are_not_advised_where_there_are_none_to_take():
    (note,) = pk.wrap(built(Lstm, pack=lambda logits, _: logits[:, -1])).assumptions
    assert "logits=True" not in note


def test_a_read_without_logits_ends_at_its_last_site():
    module, built_in = built(Lstm).eval(), pk.transformer(pk.mess3(), n_layers=2, d_model=8)
    recurrent = pk.recurrent(pk.mess3(), n_layers=2, d_model=4)
    stacks = [(model, model.network.layers[1]) for model in (built_in, recurrent)]
    for model, later in [(pk.wrap(module), module.head), *stacks]:
        site = model.default_sites[0]
        expected = model.run(TOKENS, site).activations
        later.register_forward_pre_hook(lambda *_: pytest.fail("it ran on"))
        torch.testing.assert_close(model.activations(TOKENS, site), expected, atol=0, rtol=0)


def test_a_module_that_tidies_up_after_itself_runs_to_its_end():
    class Tidy(Mixed):
        depth = 0

        def forward(self, ids):
            self.depth += 1
            found = super().forward(ids)
            self.depth = 0
            return found

    module = built(Tidy, None)
    module.mix = lambda x: x.cumsum(1) * module.depth
    model = pk.wrap(module, ["out"], logits=False)
    for _ in range(2):
        assert torch.equal(model.activations(TOKENS)["out"], module(TOKENS))


@pytest.mark.parametrize(
    ("after", "narrows"), [(lambda x: x.tanh(), True), (lambda x: x.log_softmax(-1), False)]
)
def test_a_large_head_computes_only_the_symbols_where_that_is_exact(after, narrows):
    module = built(Lstm, 1000, pack=lambda logits, _: logits).eval()
    model, sizes, kept = pk.wrap(module), [], [900, 5, 17]
    module.pack = lambda logits, _: after(logits)
    model, expected = model.translated(symbols=kept), module(torch.tensor(kept)[TOKENS])
    module.head.register_forward_hook(lambda _m, _args, output: sizes.append(output.numel()))
    torch.testing.assert_close(model.logits(TOKENS), expected[..., kept])
    assert (sizes == [0]) == narrows
    assert model.run(TOKENS, "head").activations["head"].shape == (5, 7, 1000)


def test_the_built_in_transformers_large_head_computes_only_the_symbols():
    model, kept = pk.transformer(pk.mess3(), n_layers=1, d_vocab=1000, d_vocab_out=1000), [9, 5, 7]
    expected = model.network(torch.tensor(kept)[TOKENS])[..., kept]
    model.network.head.register_forward_pre_hook(lambda *_: pytest.fail("it ran whole"))
    torch.testing.assert_close(model.translated(symbols=kept).logits(TOKENS), expected)
