"""An untrained twin keeps the network's constraints, and nothing that it learned."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import probekit as pk
from probekit.models.model import NoUntrainedTwin
from probekit.models.twins import permuting
from tests.models.hooked_reference import tokens_for
from tests.models.modules import Lstm, Mixed, built

pytestmark = pytest.mark.filterwarnings(
    "ignore::probekit.ProbekitWarning", "ignore::FutureWarning", "ignore::DeprecationWarning"
)
TOKENS = tokens_for(6, 6)


def wrapped(make):
    return pk.wrap(built(lambda: Mixed(make())), ["out"], logits=False, time_first=False)


def trained(model):
    optimizer = torch.optim.Adam(model.network.parameters(), 0.02)
    for _ in range(30):
        optimizer.zero_grad()
        (model.network(TOKENS) - 1).square().mean().backward()
        optimizer.step()
    model.network.eval()
    return model


def matrix(model):
    with torch.no_grad():
        return model.network.mix(torch.eye(8)) - model.network.mix(torch.zeros(8))


@pytest.mark.parametrize("constrain", [parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_spectral_norm_still_holds(constrain):
    model = trained(wrapped(lambda: constrain(nn.Linear(8, 8))))
    before = matrix(model)
    for seed in range(3):
        twin = matrix(model.untrained(seed))
        assert torch.linalg.matrix_norm(twin, 2) == pytest.approx(1, abs=0.05)
        assert not torch.allclose(twin, before, atol=0.1)
    assert torch.equal(matrix(model), before)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"orthogonal_map": "householder"},
        {"orthogonal_map": "householder", "use_trivialization": False},
        {"orthogonal_map": "cayley", "use_trivialization": False},
    ],
)
def test_an_orthogonal_weight_stays_so_and_is_drawn_by_the_seed_alone(options):
    model = wrapped(lambda: parametrizations.orthogonal(nn.Linear(8, 8), **options))
    state = torch.get_rng_state()
    twin = matrix(model.untrained(0))
    torch.testing.assert_close(twin @ twin.T, torch.eye(8))
    assert not torch.allclose(twin, matrix(model), atol=0.1)
    assert torch.equal(twin, matrix(model.untrained(0)))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("constrain", [parametrizations.weight_norm, nn.utils.weight_norm])
def test_weight_norm_keeps_the_lengths_of_the_rows(constrain):
    model = trained(wrapped(lambda: constrain(nn.Linear(8, 8))))
    twin, own = matrix(model.untrained(0)), matrix(model)
    torch.testing.assert_close(twin.norm(dim=0).sort().values, own.norm(dim=0).sort().values)
    assert not torch.allclose(twin, own, atol=0.1)


def test_a_pruning_mask_moves_with_its_weights():
    model = wrapped(lambda: prune.l1_unstructured(nn.Linear(8, 8, bias=False), "weight", 0.75))
    twin, own = matrix(model.untrained(0)).flatten(), matrix(model).flatten()
    assert torch.equal(twin.sort().values, own.sort().values)
    assert not torch.equal(twin == 0, own == 0)


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(8, 8), nn.BatchNorm1d(8, momentum=0.5, affine=False)

    def forward(self, x):
        return self.norm(self.linear(x).mT).mT


def test_batch_norm_has_the_twins_own_statistics_once_the_model_has_any():
    assert not wrapped(Normed).untrained(0).network.mix.norm.running_mean.any()
    twin = trained(wrapped(Normed)).untrained(0)
    out = twin.activations([0, 1, 2])["out"][0]
    assert out.mean(0).abs().max() < 0.15 and (out.std(0, correction=0) - 1).abs().max() < 0.15


def test_weights_that_share_memory_stay_tied_and_complex_ones_are_permuted():
    module = built(Lstm)
    module.transposed = nn.Parameter(module.head.weight.detach().T)
    module.view = module.head.weight.detach()
    module.poles = nn.Parameter(torch.arange(9) * 1j)
    twin = pk.wrap(module).untrained(0).network
    assert torch.equal(twin.transposed.T, twin.head.weight)
    assert torch.equal(twin.view, twin.head.weight)
    assert not torch.equal(twin.head.weight, module.head.weight)
    assert not torch.equal(twin.poles, module.poles)


@pytest.mark.parametrize("mask", [torch.ones(1, 6, 6).tril(), torch.full((6, 6), -1e9).triu(1)])
def test_a_finite_mask_stored_as_a_parameter_is_kept(mask):
    module = built(Lstm)
    module.mask = nn.Parameter(mask, requires_grad=False)
    assert torch.equal(pk.wrap(module).untrained(0).network.mask, mask)


def test_large_weights_of_one_size_are_permuted_differently():
    module = built(Lstm)
    entries = torch.arange(2.0**18).view(512, 512)
    module.a, module.b = nn.Parameter(entries.clone()), nn.Parameter(entries.clone())
    twin = pk.wrap(module).untrained(0).network
    assert torch.equal(twin.a.flatten().sort().values, entries.flatten())
    assert not (twin.a == twin.b).any() and (twin.a == entries).sum() < 10


class Cached(nn.Module):
    """Multiplies by a matrix made from a weight, and makes it again `when` something happens."""

    def __init__(self, when):
        super().__init__()
        self.factor, self.when = nn.Parameter(torch.randn(8, 2 if when != "never" else 8)), when
        self.register_buffer("constant", torch.arange(8.0))
        self.register_buffer("cache", self.product().detach())

    def product(self):
        return self.factor @ self.factor.T

    def train(self, mode=True):
        if self.when == "eval" and not mode:
            self.cache = self.product().detach()
        return super().train(mode)

    def forward(self, x):
        if not self.training or self.when == "never":
            return x @ self.cache + self.constant
        if self.when == "training":
            self.cache = self.product().detach()
        if self.when == "average":
            self.cache = self.cache.lerp(self.product().detach(), 0.1)
        return x @ self.product() + self.constant


@pytest.mark.parametrize("when", ["eval", "training"])
def test_a_cache_is_made_again(when):
    model = wrapped(lambda: Cached(when))
    twin = model.untrained(0).network.mix
    torch.testing.assert_close(twin.cache, twin.product())
    assert not torch.allclose(twin.cache, model.network.mix.cache)


def quantised():
    layer = nn.Identity()
    layer.weight = nn.Parameter(torch.ones(8, 8, dtype=torch.int8), requires_grad=False)
    return layer


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Cached("never"), "mix.cache seems to be computed from the trained weights"),
        (lambda: Cached("by hand"), "mix.cache seems to be computed from the trained weights"),
        (lambda: Cached("average"), "mix.cache is learned as the module runs"),
        (quantised, "quantised"),
    ],
)
def test_no_twin_is_better_than_an_unsound_one(make, cause):
    with pytest.raises(NoUntrainedTwin, match=cause):
        wrapped(make).untrained(0)


def test_constants_and_an_unused_head_are_no_obstacle():
    module = built(Mixed, None)
    module.table, module.value_head = torch.arange(8.0), built(nn.Linear, 8, 1)
    module.mix = lambda x: x + module.table
    assert torch.equal(pk.wrap(module).untrained(0).network.table, module.table)


def test_a_huge_weight_is_permuted_evenly(monkeypatch):
    monkeypatch.setattr(permuting, "LARGE_ENTRIES", 2**11)
    monkeypatch.setattr(permuting, "_HUGE_ENTRIES", 2**14)
    table = nn.Embedding.from_pretrained(torch.arange(256 * 64.0).view(256, 64))
    drawn = permuting.permuted(table, 0, {}).weight
    assert torch.equal(drawn.flatten().sort().values, table.weight.flatten())
    # Each row and column is a fair sample of the old rows, and of the old columns.
    for source, size in ((drawn // 64, 256), (drawn % 64, 64)):
        for axis in (0, 1):
            error = size / (12 * drawn.shape[axis]) ** 0.5
            assert 0.7 < source.mean(axis).std() / error < 1.3
