import copy
import json

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LinearRegression

import probekit as pk
from benchmarks.known_networks import Filter, NgramTable, RecentTokens

LAST = "blocks.1.hook_resid_post"


def small_transformer():
    return pk.transformer(pk.mess3(), n_ctx=6, n_layers=2, d_model=32, d_mlp=64)


def exact_filter(process, **options):
    network = Filter(process, 0.01, np.random.default_rng(0), **options)
    return pk.wrap(network, sites=["hiding.hidden"], logits=True)


@pytest.fixture(scope="module")
def trained():
    model = small_transformer()
    return model, pk.train(model, pk.mess3(), 300, checkpoints=3)


@pytest.fixture(scope="module")
def result(trained):
    return pk.probe(trained[0], pk.mess3())


def test_training_makes_the_belief_readable(result):
    assert (result.verdict, result.untested) == ("held", ("next_token",))
    assert list(result.table.index) == ["blocks.0.hook_resid_post", LAST, "concat"]
    line = result.table.loc[LAST]
    assert line["supported"] and line["r2_low"] < line["r2"] < line["r2_high"]
    assert line["r2"] > 0.99 > line["history_r2"] > line["untrained_r2"] > 0.8
    assert line["shuffled_r2"] < 0.01
    assert line["beyond_next_token"] is pd.NA and "fixed by the next prediction" in result.summary
    assert result.settings["training_targets"] == "exact"


def test_an_untrained_transformer_scores_high_and_is_not_supported():
    result = pk.probe(pk.transformer(pk.mess3()), pk.mess3(), length=7)
    assert result.table["r2"].between(0.85, 0.97).all()
    assert result.table["supported"].tolist() == [False] * 5
    assert (
        result.summary.startswith("Not learned") and "untrained" in result.summary.splitlines()[0]
    )


def test_kl_by_position_is_the_sum_over_every_sequence(trained, result):
    process = pk.mess3()
    words = process.prefixes(6)
    ideal = process.next_token(words.tokens)
    model = trained[0].logits(words.tokens).double().log_softmax(-1).numpy()
    expected = words.probabilities @ (ideal * (np.log(ideal) - model)).sum(axis=-1)
    np.testing.assert_allclose(result.kl_by_position, expected, rtol=0.01)


def test_the_readout_can_be_taken_away(trained, result):
    batch = pk.mess3().sample(200, 6, seed=5)
    found = trained[0].activations(batch.tokens)
    beliefs = batch.beliefs.reshape(-1, 3)
    assert result.readout(LAST).score(found[LAST].flatten(0, 1), beliefs) > 0.99
    joined = torch.cat(list(found.values()), dim=-1).flatten(0, 1)
    assert result.readout("concat").score(joined, beliefs) > 0.99


def test_in_sample_is_least_squares_on_every_word(trained):
    process, sites = pk.mess3(), ["blocks.1.hook_resid_mid"]
    tokens = process.prefixes(5).tokens
    x = trained[0].activations(tokens, sites)[sites[0]].flatten(0, 1).double().numpy()
    y = process.beliefs(tokens).reshape(-1, 3)
    result = pk.probe(trained[0], process, length=5, sites=sites, protocol="in_sample")
    expected = ((LinearRegression().fit(x, y).predict(x) - y) ** 2).mean()
    assert result.table["mse"].iloc[0] == pytest.approx(expected, rel=1e-3)
    assert result.table["supported"].isna().all() and "in-sample" in repr(result)


def test_the_same_seed_gives_the_same_figures(trained, result):
    pd.testing.assert_frame_equal(
        result.table, pk.probe(trained[0], pk.mess3()).table, check_exact=True
    )
    assert not result.table.equals(pk.probe(trained[0], pk.mess3(), seed=1).table)


def test_save_writes_a_report_and_never_over_another(result, tmp_path):
    page = result.save(tmp_path).read_text()
    record = json.loads((tmp_path / "results.json").read_text())
    assert record["format"] == 1 and record["versions"]["torch"]
    assert record["probe"]["sites"][LAST]["r2"] == result.table.at[LAST, "r2"]
    assert record["probe"]["sites"][LAST]["beyond_next_token"] is None
    assert page.index("Held: a linear probe") < page.index("<table")
    assert (tmp_path / "figures" / "probe-beliefs.pdf").exists()
    with pytest.raises(pk.ProbekitError, match="already exists"):
        result.save(tmp_path)


def test_checkpoints_show_the_geometry_appear(trained):
    curve = pk.probe_checkpoints(trained[1], pk.mess3())
    assert curve.table["supported"].iloc[[0, -1]].tolist() == [False, True]
    assert curve.table["kl"].iloc[-1] < curve.table["kl"].iloc[0] / 50
    assert "image/gif" in curve.animate()._repr_html_()


def test_a_wrong_process_is_warned_about(trained, result):
    assert not result.warnings
    assert "may not fit" in pk.probe(trained[0], pk.mess3(0.15, 0.6)).warnings[0]


def test_one_bad_position_is_warned_about(trained):
    model = trained[0].copy()
    with torch.no_grad():
        model.network.pos.weight[-1] = 5 * torch.linspace(-1, 1, 32)
    warning = pk.probe(model, pk.mess3(), sites=LAST).warnings[0]
    assert "position 5" in warning and "length=5" in warning


def test_the_exact_filter_is_beyond_the_next_token_and_its_prediction_is_not():
    process = pk.rrxor()
    whole = pk.probe(exact_filter(process), process, length=10)
    assert whole.table["beyond_next_token"].all() and not whole.warnings
    assert whole.geometry["identity_r2"].iloc[0] < whole.table["r2"].iloc[0] - 0.05
    part = pk.probe(exact_filter(process, holds="next_token"), process, length=10)
    assert not part.table["beyond_next_token"].any()


def test_geometry_carries_over_to_unseen_beliefs_and_identity_does_not():
    process = pk.rrxor()
    tokens = process.prefixes(10).tokens
    beliefs = process.beliefs(tokens)
    _, which = np.unique(beliefs.reshape(-1, 5).round(9), axis=0, return_inverse=True)
    sites = {"geometry": beliefs, "identity": np.eye(36)[which].reshape(*tokens.shape, 36)}
    seen = pk.probe_activations(sites, tokens, process, concat=False)
    unseen = pk.probe_activations(sites, tokens, process, concat=False, split="beliefs")
    assert (seen.table["r2"] > 0.95).all() and seen.geometry.at["identity", "identity_r2"] > 0.9
    assert unseen.table.at["geometry", "r2"] > 0.99 and unseen.table.at["identity", "r2"] < 0.1
    assert seen.geometry.at["geometry", "dimensions"] == 4


def test_a_look_up_table_is_supported_and_adds_nothing_to_recent_tokens():
    network = NgramTable(pk.mess3(), 7, np.random.default_rng(0))
    result = pk.probe(pk.wrap(network, sites=["hidden"], logits=False), pk.mess3(), length=7)
    assert result.table["supported"].all() and result.verdict == "recent_tokens"


def test_a_control_that_leaves_nothing_is_not_beaten():
    network = RecentTokens(2, 2, np.random.default_rng(0))
    result = pk.probe(pk.wrap(network, sites=["hidden"], logits=False), pk.golden_mean(), length=12)
    assert result.table["supported"].isna().all() and "nothing to explain" in result.summary
    assert result.verdict == "not_learned"


def test_an_untrained_network_of_the_users_can_only_raise_the_bar():
    model = exact_filter(pk.rrxor())
    twins = [copy.deepcopy(model.network) for _ in range(2)]
    result = pk.probe(model, pk.rrxor(), length=10, untrained=twins)
    assert result.table["untrained_r2"].iloc[0] == pytest.approx(result.table["r2"].iloc[0])
    assert not result.table["supported"].fillna(False).any()


def test_own_sequences_of_unequal_length(trained):
    data = [row[: 2 + index % 5] for index, row in enumerate(pk.mess3().sample(600, 6).tokens)]
    result = pk.probe(trained[0], pk.mess3(), data=data)
    distinct = {tuple(row[:end]) for row in data for end in range(1, len(row) + 1)}
    assert result.settings["rows"] == len(distinct) and result.table.at[LAST, "supported"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 7}, "past the model's context of 6"),
        ({"sites": ["blocks.1.hook_resid_pots"]}, f"Did you mean '{LAST}'"),
        ({"protocol": "heldout"}, "Did you mean 'held_out'"),
        ({"target": "belief"}, "Did you mean 'beliefs'"),
        ({"target": lambda tokens: tokens * 0}, "same at every scored row"),
        ({"target": lambda tokens: np.roll(tokens, -1, axis=1)}, "looks at later tokens"),
        ({"data": [[0, 1, 3]]}, "outside the alphabet"),
        ({"split": "beliefs"}, "such as RRXOR"),
        ({"length": 2}, "Too few distinct"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(pk.ProbekitError, match=message):
        pk.probe(small_transformer(), pk.mess3(), **options)


def test_a_vocabulary_that_does_not_fit():
    with pytest.raises(pk.ProbekitError, match="vocabulary has 3 symbols, but RRXOR has 2"):
        pk.probe(small_transformer(), pk.rrxor())


def test_activations_that_are_not_finite_are_never_scored():
    model = small_transformer()
    with torch.no_grad():
        model.network.pos.weight[-1] = torch.inf
    with pytest.raises(pk.ProbekitError, match="not finite"):
        pk.probe(model, pk.mess3())
