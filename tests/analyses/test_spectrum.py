"""Dimensions and overlaps, against scikit-learn, hand-built networks and the published count."""

import json

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from torch import nn

import probekit as pk
from probekit.cli.main import main

MESS3 = pk.mess3()
PAIR = pk.product([pk.mess3(), pk.mess3(0.15, 0.6)])
QUICK = {"untrained_draws": 2, "progress": False}
pytestmark = pytest.mark.filterwarnings("ignore::probekit.ProbekitWarning")


def gru(process=MESS3, seed=0, width=12):
    return pk.recurrent(process, "gru", d_model=width, d_state=width, seed=seed)


class Table(nn.Module):
    """Its one site is a row of a table for each token."""

    def __init__(self, table):
        super().__init__()
        self.embed = nn.Embedding.from_pretrained(torch.tensor(table).float(), freeze=False)
        self.head = nn.Linear(table.shape[1], len(table))

    def forward(self, tokens):
        return self.head(self.embed(tokens))


def table_model(table):
    return pk.wrap(Table(np.asarray(table)), sites=["embed"])


def factors_at_an_angle(degrees):
    """Each factor's token is a corner of a triangle. The planes meet at this angle, twice."""
    corners = np.array([[np.cos(a), np.sin(a)] for a in 2 * np.pi * np.arange(3) / 3])
    axes, angle = np.eye(24), np.radians(degrees)
    first, second = axes[:2], np.cos(angle) * axes[:2] + np.sin(angle) * axes[2:4]
    return table_model([a @ first + b @ second + 5 for a in corners for b in corners])


def test_explained_variance_on_data_alone_is_scikit_learns():
    model = pk.transformer(MESS3, n_ctx=6, n_layers=1, d_model=16)
    tokens = MESS3.sample(150, 6).tokens
    result = pk.spectrum(model, data=tokens, **QUICK)
    x = model.activations(tokens)[result.site].double().numpy()
    line = result.table.loc[result.site]
    for values, column in ((x - x.mean(axis=0), "d95_within_position"), (x, "d95")):
        peer = PCA(0.95).fit(values.reshape(-1, 16))
        assert line[column] == peer.n_components_
    found = result.explained[result.site].iloc[: peer.n_components_]
    np.testing.assert_allclose(found, peer.explained_variance_ratio_.cumsum(), rtol=1e-5)
    adjusted_r2 = 1 - x.var(0, ddof=1).mean(0).sum() / x.var((0, 1), ddof=1).sum()
    assert line["position_share"] == pytest.approx(adjusted_r2)
    alone = pk.spectrum(gru(), data=MESS3.sample(1, 60).tokens, **QUICK)
    assert alone.table[["d95_within_position", "position_share"]].isna().all(axis=None)
    assert result.belief_d95 is None and [check.name for check in result.checks] == ["d95"]


def test_the_beliefs_share_is_a_regression_weighted_by_probability():
    model, words = gru(), MESS3.prefixes(5)
    result = pk.spectrum(model, MESS3, length=5, **QUICK)
    tokens = np.indices((3,) * 5).reshape(5, -1).T
    x = model.activations(tokens)[result.site].double().flatten(0, 1).numpy()
    beliefs = MESS3.beliefs(tokens)[..., :2].reshape(-1, 2)
    weights = np.repeat(words.probabilities, 5)
    error = x - LinearRegression().fit(beliefs, x, weights).predict(beliefs)
    spread = x - np.average(x, 0, weights)
    share = 1 - weights @ (error**2).sum(1) / (weights @ (spread**2).sum(1))
    assert result.table.at[result.site, "belief_share"] == pytest.approx(share, abs=1e-6)
    assert result.belief_d95 == 2
    sampled = pk.spectrum(model, MESS3, length=5, data=MESS3.sample(3000, 5), **QUICK)
    assert sampled.table.at[result.site, "belief_share"] == pytest.approx(share, abs=0.02)
    assert not any(check.passed for check in result.checks)  # it is untrained


def test_data_that_repeats_every_prefix_gives_the_exact_shares():
    process = pk.z1r()
    words = process.prefixes(4)
    tokens = np.repeat(words.tokens, np.rint(words.probabilities * 1200).astype(int), axis=0)
    model = pk.transformer(process, n_ctx=4, n_layers=1, d_model=16, d_mlp=16)
    exact, found = (pk.spectrum(model, process, data=data, **QUICK) for data in (None, tokens))
    columns = ["belief_share", "position_share"]
    np.testing.assert_allclose(found.table[columns], exact.table[columns], atol=1e-3)
    assert not any("few" in warning for warning in found.warnings)


def test_a_process_extracted_from_another_model_is_still_warned_of():
    owner = pk.BeliefNet.from_process(MESS3)
    process = pk.extract(owner, length=5, progress=False).process
    for model, warns in ((owner, False), (gru(), True)):
        warnings = pk.spectrum(model, process, length=4, **QUICK).warnings
        assert any("predictions are far from" in warning for warning in warnings) == warns


def test_a_wide_belief_explains_nothing_of_noise():
    process = pk.random_hmm(60, 40)

    class Noise(Table):
        def forward(self, tokens):
            hashed = 1 + (tokens.cumsum(1) * 7919 + tokens * tokens) % 39
            return super().forward(hashed * (torch.arange(tokens.shape[1]) > 0))

    table = np.random.default_rng(0).normal(size=(40, 8))
    table[0] = table[1:].mean(axis=0)  # for the first token, which the belief does give away
    model = pk.wrap(Noise(table), sites=["embed"])
    result = pk.spectrum(model, process, length=30, max_rows=600, **QUICK)
    assert abs(result.table.at["embed", "belief_share"]) < 0.03  # in sample, about 59 / 600


@pytest.mark.parametrize("degrees", [90, 60, 0])
def test_overlap_is_the_squared_cosine_between_the_factors_planes(degrees):
    result = pk.spectrum(factors_at_an_angle(degrees), PAIR, length=4, max_rows=1500, **QUICK)
    pair = result.overlaps.loc["embed", 0, 1]
    assert pair["overlap"] == pytest.approx(np.cos(np.radians(degrees)) ** 2, abs=1e-6)
    assert (pair["directions"], pair["random_overlap"], result.factored_d95) == (2, 2 / 24, 4)
    assert result.table.at["embed", "d95"] == (4 if degrees else 2)
    assert 0 < pair["untrained_overlap"] < 1
    assert not (degrees == 0 and result.checks[-1].passed)


def test_draws_that_tie_in_d95_are_no_proof():
    def with_tail(tail):
        """Two components of equal variance, and a third with this share."""
        axes = np.diag(np.sqrt([(1 - tail) / 2, (1 - tail) / 2, tail]))
        return table_model(np.vstack([axes, -axes] * 20))

    tokens = np.random.default_rng(0).permuted(np.arange(600) % 120).reshape(-1, 5)
    twins = [with_tail(tail) for tail in (0.051, 0.06, 0.1, 0.2)]
    result = pk.spectrum(with_tail(0.049), data=tokens, untrained=twins, progress=False)
    assert result.table.loc["embed", ["d95", "untrained_d95"]].tolist() == [2, 3]
    assert not result.checks[0].passed


def test_factors_in_planes_of_their_own_beat_untrained_networks():
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(24, 24)))[0]
    table = factors_at_an_angle(90).network.embed.weight.detach().numpy() @ axes
    result = pk.spectrum(table_model(table - table.mean(0)), PAIR, length=3, progress=False)
    assert result.checks[-1].name == "overlap" and result.checks[-1].passed


def test_a_constant_site_has_no_dimensions_and_passes_nothing():
    result = pk.spectrum(table_model(np.full((9, 4), 0.3)), PAIR, length=3, **QUICK)
    assert result.table.at["embed", "d95"] == 0
    assert result.table.loc["embed", ["belief_share", "overlap"]].isna().all()
    assert result.untested == ("d95", "belief_share", "overlap")
    assert result.plot().axes and result.explorer()


def test_the_five_factor_product_has_the_published_dimensions():
    process = pk.product([pk.mess3(0.15, 0.6)] * 3 + [pk.bloch_walk(1, 3)] * 2)
    model = table_model(np.random.default_rng(0).normal(size=(432, 4)))
    result = pk.spectrum(model, process, length=8, max_rows=8000, **QUICK)
    assert abs(result.belief_d95 - 135) <= 2 and result.factored_d95 in (9, 10)
    assert len(result.overlaps) == 10


def test_each_checkpoint_is_measured_as_it_would_be_alone():
    models = {10: gru(PAIR, 1), 0: gru(PAIR, 2)}
    options = {"length": 3, "max_rows": 900, **QUICK}
    result, alone = pk.spectrum(models, PAIR, **options), pk.spectrum(models[0], PAIR, **options)
    columns = ["d95", "belief_share", "overlap"]
    np.testing.assert_allclose(result.by_step.loc[0][columns], alone.table[columns])
    np.testing.assert_allclose(result.by_step.loc[10][columns], result.table[columns])
    assert result.by_step.at[(0, alone.site), "kl"] == alone.kl and alone.by_step is None
    assert result.explorer()["steps"] == [0, 10]


@pytest.mark.parametrize(
    ("process", "options", "words"),
    [
        (None, {}, "data="),
        (MESS3, {"directions": 2}, "product"),
        (PAIR, {"directions": 13}, "past the limit of 12"),
        (MESS3, {"sites": "concat"}, "one site at a time"),
        (MESS3, {"bos": 3}, "load()"),
    ],
)
def test_mistakes_are_refused(process, options, words):
    with pytest.raises(pk.ProbekitError, match=words):
        pk.spectrum(gru(process or MESS3), process, length=4, **options)


def test_the_task_section_and_the_command_agree(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("probekit.analyses.spectrum.result.Spectrum.plots", lambda self: {})
    monkeypatch.setattr("probekit.training.history.History.plots", lambda self: {})
    (tmp_path / "task.toml").write_text(
        'process = "mess3"\n[model]\nkind = "gru"\nd_model = 8\nd_state = 8\n'
        "[train]\nsteps = 4\nlength = 5\ncheckpoints = 2\n[spectrum]\ncheckpoints = true\n"
    )
    run, again = tmp_path / "run", tmp_path / "again"
    np.savetxt(tmp_path / "tokens.csv", 2 * (MESS3.sample(50, 5).tokens > 0), "%d", ",")
    for arguments in (
        ["run", tmp_path / "task.toml", "--out", run],
        ["spectrum", run, "--out", again],
        [
            "spectrum",
            run / "checkpoints",
            "--data",
            tmp_path / "tokens.csv",
            "--out",
            tmp_path / "data",
        ],
    ):
        with pytest.raises(SystemExit) as stop:
            main([*map(str, arguments), "--quiet"])
        assert stop.value.code == 0, capsys.readouterr().err
    first, second, on_data = (
        json.loads((folder / "results.json").read_text())["spectrum"]
        for folder in (run, again, tmp_path / "data")
    )
    assert first["by_step"] == second["by_step"] and len(first["by_step"]) > 1
    assert "95% of the variance (untrained" in capsys.readouterr().out
    # The file's numbers are the model's ids, though 1 is not among them.
    direct = pk.spectrum(run, data=np.loadtxt(tmp_path / "tokens.csv", int, delimiter=","), **QUICK)
    assert on_data["explained"]["1"] == pytest.approx(direct.explained.loc[1].to_dict())
