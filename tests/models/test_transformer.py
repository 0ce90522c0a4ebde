"""The built-in transformer. test_hooked.py holds each architecture to a reference."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import probekit as pk
from probekit.models.devices import seeded
from tests.models.hooked_reference import tokens_for

TOKENS = tokens_for()
CHECKPOINT = Path(__file__).parent / "data" / "llama_like" / "model.pt"
SIZES = {"n_layers": 2, "d_model": 16, "d_head": 4, "n_heads": 4, "d_mlp": 8, "n_ctx": 7}


def small(**options):
    """In float64, and with biases that are not zero."""
    model = pk.transformer(pk.mess3(), **SIZES, **options)
    with seeded(0):
        for parameter in model.network.double().parameters():
            parameter.data.add_(0.2 * torch.randn_like(parameter))
    return model


def test_building_and_loading_need_no_transformer_lens():
    program = (
        "import sys; sys.modules['transformer_lens'] = None; import probekit as pk; "
        f"pk.transformer(pk.mess3()).logits([0, 1]); pk.load({str(CHECKPOINT)!r}).logits([0, 1])"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_seed_gives_the_weights_that_earlier_runs_started_from():
    """A resume file is refused if they differ. The figures are from probekit 0.1."""
    model = pk.transformer(pk.mess3(), seed=7)
    sums = []
    for network in (model.network, model.untrained(3).network):
        weights = torch.cat([x.detach().flatten() for x in network.parameters()]).double()
        sums.append(float(weights @ torch.arange(len(weights)).double().sin()))
    assert sums == pytest.approx([-36.0648, 14.177], abs=1e-3)


def test_ablating_a_component_is_zeroing_its_weights():
    model, zeroed = small(), small()
    weights = zeroed.network.state_dict()
    weights["layers.0.attn.o.weight"][:, 8:12] = 0
    for name in ("pos.weight", "layers.1.mlp.fc_out.weight", "layers.1.mlp.fc_out.bias"):
        weights[name].zero_()
    parts = ("pos_embed", "blocks.0.head.2", "blocks.1.mlp")
    edits = [pk.Edit(part, torch.zeros_like) for part in parts]
    expected = zeroed.run(TOKENS, model.sites)
    torch.testing.assert_close(model.run(TOKENS, model.sites, edits), expected)


def test_an_edit_at_any_site_starts_where_it_is_told_to():
    model = small().translated(bos=2)
    tokens = TOKENS[:, :6] % 2
    for site in model.editable_sites:
        logits = model.run(tokens, edits=[pk.Edit(site, torch.neg, 3, 4)]).logits
        change = (logits - model.logits(tokens)).abs().amax(dim=(0, 2))
        assert change[:3].max() < 1e-12 < 1e-4 < change[3], site


@pytest.mark.parametrize("positions", ["standard", "shortformer", "rotary", "alibi"])
@pytest.mark.parametrize("length", [1, 2, 5])
def test_sharing_prefixes_changes_neither_logits_nor_gradients(positions, length):
    model, tokens = small(positional_embedding_type=positions), tokens_for(100, length)
    rows, results = [], []
    model.network.head.register_forward_hook(lambda _, x, y: rows.append(y.shape[:-1].numel()))
    for logits in (model.forward(tokens).logits, model.network(tokens)):
        loss = logits.log_softmax(-1).gather(-1, tokens.roll(1, 0)[..., None]).sum()
        results.append((logits, torch.autograd.grad(loss, list(model.network.parameters()))))
    torch.testing.assert_close(*results)
    assert rows[0] < rows[1] / 2


def test_its_network_alone_makes_the_same_model():
    model = small(parallel_attn_mlp=True)
    again = pk.wrap(model.network)
    torch.testing.assert_close(again.run(TOKENS, again.sites), model.run(TOKENS, model.sites))


@pytest.mark.parametrize(
    "options",
    [
        {"n_key_value_heads": 3},
        {"window_size": 3},
        {"attn_types": ["local"], "window_size": 3},
        {"rotary_dim": 3, "positional_embedding_type": "rotary"},
        {"n_ctx": 16_384, "n_layers": 200},
        {"n_head": 2},
    ],
    ids=str,
)
def test_options_that_do_not_fit_are_refused(options):
    with pytest.raises(pk.ProbekitError, match=next(iter(options))):
        pk.transformer(pk.mess3(), **options)
