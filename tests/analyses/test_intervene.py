import json

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import probekit as pk
from benchmarks.known_uses import NETWORKS, Filter, known_network
from probekit.analyses.intervene.codes import MemorySample, fit_sites
from probekit.analyses.intervene.trials import Windows, choose_donors, edited_target, make_trials
from probekit.evidence.dataset import Request, dataset_of_prefixes
from probekit.evidence.setup import set_up
from probekit.models.memory import Reader
from probekit.processes.rows import make_rows

QUICK = {"trials": 150, "untrained_draws": 2, "progress": False, "device": "cpu"}
BELIEFS, UNEXPLAINED = ("site", "beliefs"), ("site", "unexplained_belief")


def edited(process, length=10, **options):
    return pk.intervene(known_network(process, **options), process, "site", length=length, **QUICK)


def prepared(process, length, name="beliefs"):
    dataset = dataset_of_prefixes(Request(process=process, target=name), make_rows(process, length))
    return dataset, edited_target(dataset.targets[0], dataset, None, 1)


@pytest.fixture(scope="module")
def using():
    return edited(pk.rrxor(), carries=True, predicts=True)


def test_a_network_that_predicts_from_the_site_uses_it_and_steers_to_the_ideal(using):
    assert using.table["supported"].all()
    assert using.table["used"].all()
    assert list(using.table["prediction"]) == ["next", "later"]
    assert list(using.table["rank"]) == [4, 3]
    # By Pinsker's inequality, this keeps the probabilities within 1e-5 of the ideal on average.
    assert using.by_lag["steered_kl"].max() < 1e-10
    assert (using.table["random_closed"] < using.table["closed"]).all()
    assert (using.table["erased_kl"] > 0.05).all()
    assert "can be read" in using.summary
    assert "is used" in using.summary
    assert using.table["verdict"].tolist() == using.probe.table["verdict"].tolist()
    finding, *lines = using.summary.splitlines()
    assert ". " not in finding and "history" in lines[0]
    assert [check.passed for check in using.checks if "erased" not in check.name] == [True] * 5


def test_a_window_does_not_count_an_edit_twice_where_the_state_carries_it():
    process = pk.rrxor()
    model = known_network(process, carries=True, predicts=True)
    result = pk.intervene(model, process, window=3, length=8, **QUICK)
    assert result.by_lag["steered_kl"].max() < 1e-10 < result.table["unsteered_kl"].min()


def test_the_moves_of_a_window_follow_the_donor():
    process, rng = pk.mess3(), np.random.default_rng(0)
    dataset, target = prepared(process, 5)
    rows, chosen = dataset.rows, rng.integers(len(dataset.rows), size=60)
    donors, _ = choose_donors(process, target, Windows(dataset, 4), chosen, rng)
    for row, donor, moves in zip(chosen, donors.rows, donors.moves, strict=True):
        along = process.beliefs(rows.prefix(donor)) - process.beliefs(rows.prefix(row))
        np.testing.assert_allclose(moves, np.vstack([np.zeros((3, 3)), along])[-4:], atol=1e-12)


def test_a_perfect_belief_that_nothing_reads_is_supported_and_not_used():
    result = edited(pk.rrxor(), carries=False, predicts=False)
    assert result.table.loc[BELIEFS, "r2"] == pytest.approx(1)
    assert result.table["supported"].all()
    assert result.table["used"].tolist() == [False, False]
    np.testing.assert_allclose(result.table["closed"], 0, atol=1e-9)
    np.testing.assert_allclose(result.table["erased_kl"], 0, atol=1e-9)
    assert "is not shown to be used" in result.summary


def test_steering_the_unexplained_part_leaves_the_next_prediction(using):
    line = using.by_prediction.loc[(*UNEXPLAINED, "next")]
    assert line["cases"] > 20
    assert max(line["gap"], line["steered_kl"]) < 1e-9
    # It is uncorrelated with the prediction over all rows, and only nearly so within the folds.
    assert line["erased_kl"] < 0.01 * using.table.loc[BELIEFS, "erased_kl"]
    assert line["used"] is pd.NA
    assert using.by_prediction.loc[(*UNEXPLAINED, "later"), "gap"] > 0.1


def test_a_site_that_only_feeds_the_output_does_not_use_the_unexplained_part():
    result = edited(pk.rrxor(), carries=False, predicts=True)
    assert result.table["use"].tolist() == ["next_token_part", "not_shown"]
    assert "and its next-token part is used" in result.summary
    assert result.by_prediction.loc[(*BELIEFS, "later"), "closed"] == pytest.approx(0, abs=1e-9)


def test_a_site_that_only_feeds_the_next_step_is_used_later():
    line = edited(pk.rrxor(), carries=True, predicts=False).table.loc[BELIEFS]
    assert (line["used"], line["prediction"]) == (True, "later")


def test_mess3_has_no_unexplained_part_and_says_so():
    result = edited(pk.mess3(), length=6, carries=True, predicts=True)
    assert list(result.table.index) == [BELIEFS]
    assert result.table.loc[BELIEFS, "steered_kl"] < 1e-10
    assert "no edit can tell the two apart" in result.summary


def test_erasing_the_belief_leaves_the_prediction_without_context():
    process = pk.mess3()
    line = edited(process, length=6, carries=False, predicts=True).table.loc[BELIEFS]
    assert line["erased_kl"] == pytest.approx(np.log(3) - process.optimal_loss(6)[3], rel=0.15)


def test_the_verdict_is_missing_where_the_belief_changes_no_prediction():
    # The state is the last token, and the tokens are independent.
    coin = pk.HMM(np.array([[[0.5, 0], [0.5, 0]], [[0, 0.5], [0, 0.5]]]))
    result = edited(coin, length=8, carries=True, predicts=True)
    assert result.table["used"].isna().all()
    assert "no verdict on use" in result.summary


def test_logits_that_an_edit_makes_undefined_are_announced():
    result = edited(pk.mess3(alpha=0.98), length=6, carries=False, predicts=True, floor=-np.inf)
    assert result.table.loc[BELIEFS, "used"]
    assert np.isfinite(result.table["random_steered_kl"]).all()
    assert any("not numbers" in warning for warning in result.warnings)


@pytest.mark.parametrize("process", [pk.rrxor(), pk.random_hmm(6, 2, sparsity=0.3)])
@pytest.mark.parametrize("hidden", [False, True])
def test_trials_follow_the_ideal_observer_along_tokens_that_are_possible(process, hidden):
    dataset, target = prepared(process, 10, "unexplained_belief" if hidden else "beliefs")
    rows, rng = dataset.rows, np.random.default_rng(0)
    chosen = rows.draw(target.editable, 100, rng)
    donors, _ = choose_donors(process, target, Windows(dataset, 1), chosen, rng)
    trials, wanted = make_trials(process, rows, chosen, donors, 4, rng), donors.beliefs
    assert (rows.fold[chosen] >= 0).all()
    assert trials.counted[:, 1].sum() > 30
    assert wanted.min() >= 0
    np.testing.assert_allclose(wanted.sum(axis=1), 1)
    if hidden:
        np.testing.assert_allclose(trials.ideal[:, 0], trials.own[:, 0], atol=1e-9)
    for n in np.flatnonzero(trials.counted[:, 1]):
        later, belief = trials.continuation[n, trials.counted[n, 1:]], wanted[n]
        whole = np.concatenate([rows.prefix(chosen[n]), later])
        assert len(whole) <= 10
        np.testing.assert_allclose(process.next_token(whole)[-1], trials.own[n, len(later)])
        for token in later:
            belief = belief @ process.transitions[token]
        expected = (belief @ process.transitions).sum(axis=1) / belief.sum()
        np.testing.assert_allclose(trials.ideal[n, len(later)], expected, atol=1e-12)


def test_a_folds_edits_are_fitted_without_it():
    process = pk.mess3()
    model, (dataset, target) = pk.recurrent(process, "gru", d_model=8), prepared(process, 6)
    rows, site = dataset.rows, "blocks.0.hook_resid_post"
    setup = set_up(model, dataset, sites=site)
    fit = fit_sites(setup, [target], np.array([2, 4]), False)[site, "beliefs"]
    editor = fit.by_fold[2]
    kept = rows.fold != 2
    x = rows.gather(lambda tokens: model.activations(tokens)[site])[kept]
    beliefs, weight = rows.beliefs[kept], rows.weight[kept]
    root = np.sqrt(weight)[:, None]
    expected = np.linalg.lstsq(root * beliefs, root * x)[0]
    move = np.array([1.0, -1.0, 0.0])
    np.testing.assert_allclose(move @ editor.encoding, move @ expected, atol=1e-6)
    erased = x + editor.eraser.shift(x)
    np.testing.assert_allclose(np.cov(erased.T, beliefs.T, aweights=weight)[:8, 8:], 0, atol=1e-7)
    code, at_4 = fit.code(np.array([2]), np.array([4])), rows.position[kept] == 4
    for found, values in ((code.mean, x), (code.centre, beliefs)):
        np.testing.assert_allclose(
            found[0, 0], np.average(values[at_4], 0, weight[at_4]), atol=1e-6
        )


@pytest.mark.parametrize("build", [pk.transformer, pk.recurrent])
def test_a_memorys_code_is_least_squares_on_the_other_folds(build):
    process = pk.mess3()
    reader, (dataset, target) = Reader(build(process, n_layers=2, d_model=8)), prepared(process, 6)
    rows, move = dataset.rows, np.array([[[1.0, -1.0, 0.0]]])
    kept = np.flatnonzero((rows.fold != 2) & (rows.position == 4))
    x = reader.read(None, rows.prefixes(kept)).past.memory().flatten(1).numpy()
    root = np.sqrt(rows.weight[kept])[:, None]
    expected = np.linalg.lstsq(root * rows.beliefs[kept], root * x)[0]

    def code(room):
        sample = MemorySample(reader, Windows(dataset, 1), np.array([3, 4, 5]), room, 0)
        return sample.code(target, np.array([2]), 4), len(sample.sequences)

    whole, count = code(2**30)
    assert count == 3**6
    np.testing.assert_allclose(whole.write(move).ravel(), move[0, 0] @ expected, atol=1e-5)
    np.testing.assert_allclose(whole.mean.ravel(), whole.centre[0, 0] @ expected, atol=1e-5)
    part, count = code(300 * MemorySample.bytes_for(reader, np.array(6)))
    assert count == 300
    error = part.write(move) - whole.write(move)
    assert 0 < np.linalg.norm(error) < 0.2 * np.linalg.norm(whole.write(move))


@pytest.mark.parametrize(
    ("does", "window"),
    [
        ("carries it in four copies", 6),
        ("predicts from four copies", 1),
        ("holds only its prediction", 6),
        ("holds it unused, and reads the rest", 1),
    ],
)
def test_a_network_built_by_hand_gets_the_right_words(does, window):
    process, (options, expected) = pk.wing(), NETWORKS[does]
    model = known_network(process, **options)
    line = pk.intervene(model, process, length=8, window=window, **QUICK).table.loc[BELIEFS]
    assert line["use"] == expected
    if "copies" in options and window == 1:  # a copy is all belief, so the donor's can do no more
        assert line["closed"] == pytest.approx(line["donor_closed"]) == line["replaced_closed"]
        assert line["closed"] < 0.7


def test_a_recurrent_model_is_edited_in_its_state_and_left_as_it_was():
    process = pk.mess3()
    model = pk.recurrent(process, "gru", d_model=8, d_state=8)
    pk.train(model, process, steps=150, length=6, learning_rate=0.03, progress=False)
    tokens = process.sample(4, 6).tokens
    before = model.logits(tokens)
    result = pk.intervene(model, process, **QUICK)
    assert result.site == "blocks.0.state"
    assert result.by_prediction.loc[(result.site, "beliefs", "later"), "used"]
    assert torch.equal(model.logits(tokens), before)
    passed = {check.name: check.passed for check in result.checks}
    assert passed["moves_future"] and passed["sufficient"] and passed["carried"]
    # With one layer, its state is the whole of what it remembers.
    later = result.by_prediction.xs("later", level="prediction")["donor_closed"]
    assert later["state"].item() == pytest.approx(later["blocks.0.state"].item(), abs=1e-4)
    # The output is read for the next prediction alone, so the summary is about the state.
    both = pk.intervene(model, process, model.sites[::-1], **QUICK)
    assert both.table["used"].all()
    assert both.site == "blocks.0.state"


def test_an_edit_after_a_transformers_last_block_reaches_no_later_prediction():
    process = pk.rrxor()
    model = pk.transformer(process, n_layers=2, d_model=16, d_mlp=16, n_ctx=8)
    result = pk.intervene(model, process, **QUICK | {"trials": 40})
    later = result.by_prediction.xs(("beliefs", "later"), level=[1, 2])
    change = (later["steered_kl"] - later["unsteered_kl"]).abs()
    assert change["blocks.1.hook_resid_post"] < 1e-7 < change["blocks.0.hook_resid_post"]
    assert list(result.table.index.unique("site")) == [*model.default_sites, "cache"]
    assert any("own error" in warning for warning in result.warnings)


def test_a_groups_state_is_steered_to_another_element():
    group = pk.group("C3")
    result = pk.intervene(pk.exact_tracker(group), group, length=6, **QUICK)
    assert list(result.table.index.unique("target")) == ["beliefs"]
    assert result.by_prediction["used"].tolist() == [True, True, pd.NA, True]


def test_the_report_keeps_reading_apart_from_use(using, tmp_path):
    using.save(tmp_path)
    record = json.loads((tmp_path / "results.json").read_text())["intervene"]
    line = record["sites"]["site"]["beliefs"]
    assert (line["supported"], line["used"]) == (True, True)
    assert record["by_prediction"]["site/unexplained_belief/next"]["used"] is None
    assert len(list((tmp_path / "figures").glob("*.png"))) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"site": "blocks.0.stat"}, "Did you mean 'blocks.0.state'"),
        ({"trials": 3}, "trials must be"),
        ({"trials": 10**9}, "past the limit"),
        ({"site": "blocks.0.cache"}, "no cache of keys and values.*Edit its 'state'"),
        ({"site": "state", "max_memory_gb": 1e-6}, "needs"),
        ({"metric": 1}, "Name it as to="),
        ({"to": [1, 0]}, "3 finite numbers"),
        ({"to": "nowhere"}, "Unknown coordinate"),
        ({"to": [1, 0, 0], "strengths": [0]}, "not 0"),
        ({"to": [1, 0, 0], "metric": 3}, "past the limit of 2"),
        ({"to": [1, 0, 0], "metric": lambda logits: logits[0, :2]}, "one number for each row"),
        ({"to": 1, "target": ["beliefs", "next_token"]}, "steers one target"),
        ({"horizon": 0}, "horizon must be"),
        ({"window": 0}, "window must be"),
        ({"window": 7}, "window is 7, past the limit of 6"),
        ({"positions": [2, 6]}, "is 6, past the limit of 5"),
        ({"positions": -1}, "counted from 0"),
        ({"positions": []}, "positions is empty"),
        ({"target": lambda t: np.where(t >= 0, np.nan, 0)}, "NaN everywhere"),
        ({"target": lambda t: 0 * t + np.arange(t.shape[1]), "positions": 3}, "same at every"),
    ],
)
def test_mistakes_are_refused(options, message):
    with pytest.raises(pk.ProbekitError, match=message):
        pk.intervene(pk.recurrent(pk.mess3(), d_model=4), pk.mess3(), length=6, **options)


def test_a_wrapped_module_with_a_bos_token_is_edited_at_the_right_position():
    class AfterBos(Filter):
        def forward(self, ids):
            self.site(torch.zeros(len(ids), 11, dtype=torch.float64))
            return nn.functional.pad(super().forward(ids[:, 1:] % 3), (0, 0, 1, 0))

    process = pk.mess3()
    module = AfterBos(process, carries=True, predicts=True)
    model = pk.wrap(module, ["site"], bos=3, context=7, time_first=False, logits=True)
    ragged = [tokens[: 4 + n % 3] for n, tokens in enumerate(process.sample(300, 6).tokens)]
    result = pk.intervene(model, process, data=ragged, **QUICK)
    assert result.by_lag["steered_kl"].max() < 1e-10 < result.by_lag["unsteered_kl"].min()


def test_a_module_without_logits_is_refused():
    model = pk.wrap(nn.Sequential(nn.Embedding(3, 8), nn.Tanh()), logits=False)
    with pytest.raises(pk.ProbekitError, match="no logits"):
        pk.intervene(model, pk.mess3())
