import copy
import json
from unittest import mock

import numpy as np
import pytest
import torch
from scipy.special import log_softmax
from torch import nn

import probekit as pk
from probekit import similarity as sim
from probekit.models.devices import seeded
from probekit.similarity.covariances import Pair

MESS3 = pk.mess3()
LENGTH = 6


class Network(nn.Module):
    """A GRU whose final embedding can be changed at will."""

    def __init__(self, symbols=3, width=12):
        super().__init__()
        self.embed, self.gru = nn.Embedding(symbols, width), nn.GRU(width, width, batch_first=True)
        self.final, self.head = Change(), nn.Linear(width, symbols)

    def forward(self, tokens):
        return self.head(self.final(self.gru(self.embed(tokens))[0]))


class Change(nn.Module):
    change = staticmethod(lambda f: 1 * f)

    def forward(self, f):
        return self.change(f)


def network(seed=0, **sizes):
    with seeded(seed):
        return Network(**sizes)


def embeddings(*modules):
    """The weights of every prefix of every word, then each module's final embedding there."""
    words = MESS3.prefixes(LENGTH)
    found = (m.final(m.gru(m.embed(torch.tensor(words.tokens)))[0]) for m in modules)
    arrays = (f.detach().flatten(0, 1).double().numpy() for f in found)
    return np.repeat(words.probabilities, LENGTH) / LENGTH, *arrays


def compare(a, b, process=MESS3, **options):
    models = (pk.wrap(module, sites=["final"]) for module in (a, b))
    return pk.compare(*models, process, length=LENGTH, **options)


@pytest.fixture(scope="module")
def trained():
    models = [
        pk.recurrent(MESS3, layer, seed, d_model=width, d_state=width)
        for seed, (layer, width) in enumerate([("gru", 16), ("lstm", 12), ("gru", 16)])
    ]
    for model in models:
        pk.train(model, MESS3, 200, length=LENGTH, learning_rate=0.02, checkpoints=1)
    return models


def test_a_change_of_basis_lowers_cka_and_is_called_equivalent():
    a = network()
    b, matrix = copy.deepcopy(a), torch.randn(12, 12, generator=torch.Generator().manual_seed(0))
    b.final.change = lambda f: f @ matrix
    b.head.weight.data = a.head.weight.data @ matrix.inverse().T
    result = compare(a, b)
    assert result.verdict == "equivalent"
    assert result.summary.startswith("Equivalent: ") and "change of basis" in result.summary
    assert False not in [check.passed for check in result.checks if check.name != "beliefs"]
    assert result.identified_rank == 2
    assert max(result.kl) < 1e-10
    assert result.llv < 1e-4
    weights, *pair = embeddings(a, b)
    assert result.subspaces.at["final", "cka"] == pytest.approx(sim.cka(*pair, weights=weights))
    assert result.subspaces.at["final", "cka"] != pytest.approx(1, abs=1e-3)
    assert result.subspaces.at["final", "cca"] == pytest.approx(1)
    assert result.subspaces.at["identified", "cka"] == pytest.approx(1)
    assert compare(a, a).verdict == "equivalent"


@pytest.mark.parametrize("disturb", [lambda f: 3 * f.flip(-1), lambda f: torch.sin(9 * f)])
def test_a_change_in_unidentified_directions_is_reported_as_such(disturb):
    a = network()
    b, seen = copy.deepcopy(a), a.head.weight.data[1:] - a.head.weight.data[0]
    unseen = torch.eye(12) - seen.pinverse() @ seen
    b.final.change = lambda f: f + disturb(f) @ unseen
    result = compare(a, b)
    assert result.verdict == "unidentified_difference"
    assert "differ only in unidentified directions" in result.summary
    assert result.llv < 1e-4
    assert result.subspaces.at["identified", "cka"] == pytest.approx(1)

    def elsewhere(module, f):
        probe = pk.probe(pk.wrap(module, sites=["final"]), MESS3, length=LENGTH).readout()
        read = f @ np.vstack([seen, probe.coef_[:2]]).T
        return f - pk.LinearProbe().fit(read, f, weights).predict(read)

    weights, *pair = embeddings(a, b)
    expected = sim.cka(*map(elsewhere, (a, b), pair), weights=weights)
    assert result.subspaces.at["elsewhere", "cka"] == pytest.approx(expected, abs=1e-4)
    assert expected != pytest.approx(1, abs=1e-3)


def test_rounding_is_not_counted_among_the_directions_that_are_left():
    rng = np.random.default_rng(0)
    for _ in range(20):
        x = rng.normal(size=(200, 12)) * np.logspace(0, -4, 12) @ rng.normal(size=(12, 12))
        pair = Pair.of(x, x, np.ones(200))
        left = pair.without(
            *(side.remover([rng.normal(size=(12, 4))]) for side in (pair.x, pair.y))
        )
        assert left.x.rank == left.y.rank == 8


def test_every_figure_matches_a_direct_computation_on_all_words(trained):
    a, b, _ = trained
    sites, measures = ["blocks.0.state"], ["cca", "gulp", "procrustes", "shape_angle"]
    result = pk.compare(a, b, MESS3, sites=sites, measures=measures)
    words = MESS3.prefixes(LENGTH)
    weights = np.repeat(words.probabilities, LENGTH) / LENGTH

    def flat(x):
        return np.asarray(x, dtype=float).reshape(len(weights), -1)

    for (site_a, site_b), line in result.table.iterrows():
        x, y = (m.activations(words.tokens, s)[s] for m, s in ((a, site_a), (b, site_b)))
        for name in ("cka", *measures):
            with pytest.warns() if name == "cca" else np.errstate():
                expected = getattr(sim, name)(x.flatten(0, 1), y.flatten(0, 1), weights=weights)
            assert line[name] == pytest.approx(expected, abs=1e-3)
    p, q = (log_softmax(flat(model.logits(words.tokens)), axis=1) for model in (a, b))
    assert result.kl[0] == pytest.approx(weights @ (np.exp(p) * (p - q)).sum(1), rel=1e-4)
    assert result.kl[1] == pytest.approx(weights @ (np.exp(q) * (q - p)).sum(1), rel=1e-4)
    loss = -weights @ (flat(MESS3.next_token(words.tokens)) * p).sum(1)
    assert result.models.at["A", "loss"] == pytest.approx(loss)
    probed = pk.probe(a, MESS3, sites=result.models.at["A", "belief_site"])
    assert result.models.at["A", "belief_r2"] == pytest.approx(probed.table["r2"].item())


def test_two_families_predict_alike_and_hold_the_same_beliefs(trained, tmp_path):
    result = pk.compare(*trained[:2], MESS3, measures="cka")
    assert result.verdict == "similar_predictions"
    finding, *lines = result.summary.splitlines()
    assert finding.startswith("Similar predictions: on 1,092 prefixes, the two models make nearly")
    assert lines[:-1] == list(map(str, result.checks))
    passed = {check.name: check.passed for check in result.checks}
    assert passed["predictions"] and passed["elsewhere"] is False
    assert passed["beliefs"] is None  # untrained networks read Mess3 nearly as well
    beliefs = result.subspaces.loc["beliefs"]
    assert beliefs.cka > beliefs.untrained_cka > 0.5 > 0.1 > beliefs.shuffled_cka
    assert result.subspaces.at["elsewhere", "cka"] < result.subspaces.at["identified", "cka"]
    result.save(tmp_path)
    record = json.loads((tmp_path / "results.json").read_text())["compare"]
    assert record["identified_rank"] == 2
    assert record["subspaces"]["beliefs"]["cka"] == beliefs.cka


def test_an_untrained_model_differs_and_is_warned_about(trained):
    result = pk.compare(trained[0], pk.recurrent(MESS3, "gru", d_model=8), MESS3)
    assert result.verdict == "different_predictions"
    assert result.checks[0].passed is False and result.summary.startswith("Different predictions")
    assert "Model B: The model's predictions are far" in result.warnings[0]
    assert result.settings["length"] == LENGTH


def test_a_list_gives_the_matrix_of_its_pairs(trained):
    result = pk.compare(trained, MESS3)
    alone = pk.compare(trained[0], trained[2], process=MESS3)
    assert result.matrix().loc["2", "0"] == pytest.approx(alone.subspaces.at["final", "cka"])
    assert result.matrix("kl").loc["2", "0"] == pytest.approx(alone.kl[1])
    assert list(result.pairs) == [("0", "1"), ("0", "2"), ("1", "2")]
    assert all(result.plot(kind).axes for kind in result.plots())
    assert result.summary.startswith("Similar predictions: among 3 models")
    assert result.checks[0].passed and result.checks[0].figures.startswith("3 of 3 pairs")


def test_readouts_that_agree_exactly_beat_untrained_ones(trained):
    result = pk.compare(trained[0], trained[0], MESS3, measures="cka", length=5)
    assert result.checks[1].name == "beliefs" and result.checks[1].passed


@pytest.mark.parametrize(("process", "rank"), [(pk.rrxor(), 1), (pk.group("S4"), 8)])
def test_the_rank_is_limited_by_the_labels_or_the_width(process, rank):
    models = [pk.recurrent(process, "gru", seed, d_model=8) for seed in (0, 1)]
    result = pk.compare(*models, process, length=8, max_rows=2000)
    assert result.identified_rank == rank
    assert np.isfinite(result.llv)


def test_cca_is_left_out_when_the_rows_are_too_few():
    process = pk.rrxor()
    models = [pk.recurrent(process, "gru", seed, d_model=128) for seed in (0, 1)]
    result = pk.compare(*models, process, length=6)
    assert result.table["cca"].isna().all()
    assert any("rows are few" in warning for warning in result.warnings)


def test_mistakes_are_refused_with_their_cause():
    good, constant, diverged = network(), network(), network()
    constant.final.change = lambda f: 0 * f + 1
    diverged.head.bias.data[0] = torch.nan
    for other, options, cause in [
        (network(symbols=2), {}, "Model B: .* 2 symbols"),
        (constant, {}, "Model B is constant"),
        (diverged, {}, "not finite"),
        (good, {"measures": ["ckaa"]}, "Did you mean 'cka'"),
        (good, {"sites_b": "nowhere"}, "Model B: Unknown site"),
    ]:
        with pytest.raises(pk.ProbekitError, match=cause):
            compare(good, other, **options)
    for arguments, cause in [
        ((good, MESS3), "Call compare"),
        (([good], MESS3), "from 2 to"),
        ((good, good, "mess3"), "Expected a process"),
    ]:
        with pytest.raises(pk.ProbekitError, match=cause):
            pk.compare(*arguments)


def test_rounding_is_no_difference_between_embeddings():
    a = network()
    b = copy.deepcopy(a)
    b.final.change = lambda f: f.half().float()
    assert compare(a, b).verdict == "equivalent"


def test_too_few_rows_cannot_show_that_embeddings_are_equivalent():
    """With fewer rows than features, a linear map relates any two embeddings."""
    a = network(symbols=2, width=96)
    b, unseen = copy.deepcopy(a), torch.eye(96) - a.head.weight.data.pinverse() @ a.head.weight.data
    b.final.change = lambda f: 2 * f + torch.sin(9 * f) @ unseen
    b.head.weight.data /= 2
    models = (pk.wrap(module, sites=["final"]) for module in (a, b))
    assert pk.compare(*models, pk.rrxor(), length=6).verdict == "similar_predictions"


def test_nothing_is_said_of_final_embeddings_that_were_not_read():
    models = (pk.wrap(network(), sites=["embed"]) for _ in range(2))
    with mock.patch.object(type(pk.wrap(network())), "unembedding", return_value=None):
        result = pk.compare(*models, MESS3, length=5)
    assert result.verdict == "similar_predictions"
    assert {"final", "elsewhere"} <= set(result.untested)
