"""Edits of any target, at chosen positions and over windows, against closed forms."""

from functools import partial

import numpy as np
import pytest
import torch

import probekit as pk
from tests.analyses.copying import ENTROPY, LENGTH, REPEAT, copier, echo, previous

pytestmark = pytest.mark.filterwarnings("ignore::probekit.ProbekitWarning")
QUICK = {"trials": 60, "untrained_draws": 2, "progress": False, "device": "cpu"}
BEFORE, AFTER = "blocks.0.hook_resid_pre", "blocks.0.hook_resid_post"
COST = np.log(2) - ENTROPY  # of predicting without the previous token
GAMES = np.random.default_rng(0).random((400, 9)).argsort()[:, :6]


def last(tokens):
    return tokens


def edited(**options):
    return pk.intervene(copier(), echo(), **QUICK | options)


def test_a_function_is_erased_and_steered_where_it_is_used():
    result = edited(target=previous, site=[AFTER, "blocks.0.head.1"], positions=[5, 6])
    worked, unread = (line for _, line in result.table.iterrows())
    # Erasing leaves the mean of the other folds, which leans a little against the held-out one.
    assert COST < worked["erased_kl"] < 1.3 * COST
    assert worked["closed"] > 0.99 and worked["used"] and worked["r2"] == pytest.approx(1)
    assert unread["erased_kl"] < 1e-9 and not unread["used"]
    assert list(result.by_position.index.unique("position")) == [5, 6]
    assert result.site == AFTER


def test_a_window_reaches_what_one_position_cannot():
    # The next prediction comes from the token before last, which only a window of 2 covers.
    one, two = (
        edited(target=last, site=BEFORE, positions=2, window=k).by_prediction.iloc[0]
        for k in (1, 2)
    )
    assert one["erased_kl"] < 1e-9 and one["steered_kl"] == pytest.approx(one["unsteered_kl"])
    assert two["erased_kl"] == pytest.approx(COST, abs=1e-5) and two["steered_kl"] < 1e-6


def test_a_window_leaves_out_the_positions_without_a_value():
    def last_at_2(tokens):
        return np.where(np.arange(tokens.shape[1]) == 2, tokens, np.nan)

    result = edited(target=last_at_2, site=BEFORE, window=3)
    assert list(result.by_position.index.unique("position")) == [2]
    np.testing.assert_allclose(result.by_lag["erased_kl"], [0, COST, 0, 0, 0], atol=1e-5)


def test_a_position_too_early_to_hold_out_is_edited_without_a_probe(tmp_path):
    result = edited(target=previous, positions=1, site=AFTER)
    line = result.table.iloc[0]
    assert line["erased_kl"] == pytest.approx(COST, abs=1e-5) and line["used"]
    assert result.probe is None and np.isnan(line["r2"]) and "read" in result.untested
    assert any("position 1 to hold any out" in warning for warning in result.warnings)
    assert result.save(tmp_path).exists()


@pytest.mark.parametrize("process", [None, echo()])
def test_classes_of_ragged_data_with_a_mask(process):
    tokens = [row[: LENGTH - n % 2] for n, row in enumerate(echo().sample(400, LENGTH).tokens)]
    labels = [np.array(["no", "yes"])[np.roll(row, 1)] for row in tokens]
    mask = [np.isin(np.arange(len(row)), (1, 6)) for row in tokens]
    result = pk.intervene(copier(), process, AFTER, data=tokens, labels=labels, mask=mask, **QUICK)
    assert list(result.by_position.index.unique("position")) == [1, 6]
    np.testing.assert_allclose(result.by_position["erased_kl"], COST, atol=0.05)
    assert result.table["closed"].iloc[0] > 0.99 and result.table["rank"].iloc[0] == 1
    assert ("unedited model" in result.summary) == (process is None)


def test_several_targets_each_have_their_own_positions():
    def early(tokens):
        return np.where(np.arange(tokens.shape[1]) == 2, tokens, np.nan)

    result = edited(target={"early": early, "previous": previous})
    assert result.table.loc[AFTER, "r2"].isna().tolist() == [True, False]
    assert result.table.loc[AFTER, "used"].tolist() == [False, True]


def test_a_one_block_transformer_works_the_belief_out_again_from_its_cache():
    # The belief is the last two tokens, and the first later prediction needs the last of them.
    result = edited(site=["cache", "blocks.0.cache"], trials=100, horizon=2, target=["beliefs"])
    whole, block = (result.by_lag.xs(site).xs("beliefs") for site in ("cache", "blocks.0.cache"))
    assert whole["cases"][0] == 0 and result.probe is None
    for column in ("closed", "donor_closed", "replaced_closed"):
        assert whole[column][1] > 0.99 and block[column][1] == pytest.approx(whole[column][1])
    assert [(check.name, check.passed) for check in result.checks] == [
        ("moves_future", True), ("sufficient", True), ("carried", False),
    ]  # fmt: skip
    assert "worked out again" in result.summary.splitlines()[0]


def test_a_cache_that_does_not_fit_is_left_out_of_the_default_sites():
    model = pk.transformer(echo(), n_ctx=LENGTH, n_layers=1, d_model=4, d_mlp=4, d_head=128)
    options = QUICK | {"trials": 20, "random_edits": 1, "max_memory_gb": 0.001}
    result = pk.intervene(model, echo(), target=last, **options)
    assert result.settings["sites"] == [AFTER]
    assert any("so it was left out" in warning for warning in result.warnings)
    with pytest.raises(
        pk.ProbekitError, match=r"prefixes of 7 tokens needs a max_memory_gb of 0.0024"
    ):
        pk.intervene(model, echo(), "cache", **options)


class Board(torch.nn.Module):
    """Its logits are -12 at each square that has been played."""

    def __init__(self):
        super().__init__()
        self.squares = torch.nn.Parameter(torch.eye(9))
        self.board = torch.nn.Identity()

    def forward(self, moves):
        return -12 * self.board(self.squares[moves].cumsum(1))


@pytest.fixture(scope="module")
def on_a_board():
    model = pk.wrap(Board(), sites=["board"], logits=True)
    return partial(pk.intervene, model, data=GAMES, labels=(GAMES == 4).cumsum(1) > 0, **QUICK)


def test_one_square_is_used_though_the_donor_differs_in_others(on_a_board):
    line = on_a_board(trials=200).table.iloc[0]
    assert line["used"] and line["closed"] < 0.7 and line["donor_closed"] == pytest.approx(1)


def test_steering_to_a_class_moves_a_metric_in_proportion(on_a_board):
    result = on_a_board(to=True, strengths=[0, 0.5, 1], metric=lambda logits: logits[:, 4])
    np.testing.assert_allclose(result.by_strength["metric"], [0, -6, -12], atol=1e-4)
    assert result.by_strength["beats_random"].tolist() == [False, True, True]
    assert "from 0 to -12" in result.summary.replace("-0 ", "0 ")


def test_a_probes_edit_sets_the_square_for_model_run():
    model, labels = pk.wrap(Board(), sites=["board"], logits=True), (GAMES == 4).cumsum(1) > 0
    result = pk.probe(model, data=GAMES, labels=labels, untrained_draws=2, progress=False)
    for to, logit in ((True, -12), (False, 0)):
        found = model.run(GAMES, edits=[result.edit(model, to, start=3)]).logits
        np.testing.assert_allclose(found[:, 3:, 4], logit, atol=0.05)
        assert torch.equal(found[:, :3], model.logits(GAMES)[:, :3])
    with pytest.raises(pk.ProbekitError, match="Unknown class"):
        result.edit(model, "X")


def test_a_cache_is_steered_to_a_value_one_token_later():
    result = edited(site="cache", target=last, to=1, metric=[1, 0], positions=[4, 5])
    odds = np.log(REPEAT / (1 - REPEAT))
    np.testing.assert_allclose(result.table[["unedited", "metric"]], [[-odds, odds]], atol=1e-3)


def test_the_coin_costs_where_it_is_used_and_not_where_it_is_only_retained(shared_data):
    folder = shared_data / "published" / "retained-coin"
    model, process = pk.load(folder / "mixture_h2_t2.pt"), pk.load_process(folder / "process.json")

    def coin(tokens):
        return np.where(np.arange(tokens.shape[1]) >= 2, tokens[:, 2:3], np.nan)

    used, retained = (
        pk.intervene(
            model, process, model.default_sites, target=coin, positions=positions, **QUICK
        ).table
        for positions in (2, range(4, 8))
    )
    assert (used["erased_kl"] - used["kl"]).min() > 0.5 and used["used"].all()
    assert retained["erased_kl"].max() < 0.05 and retained["r2"].max() > 0.9

    # On all eight prefixes, LEACE just moves each coin's mean activation to the common one.
    tokens, site = process.prefixes(3).tokens, used.index[-1][0]
    x, heads = model.activations(tokens, site)[site][:, 2:], torch.tensor(tokens[:, 2] == 1)
    shift = torch.where(heads[:, None, None], x[heads].mean(0), x[~heads].mean(0)) - x.mean(0)
    logits = model.run(tokens, edits=[pk.Edit(site, lambda x: x - shift, 2)]).logits[:, 2]
    losses = -logits.log_softmax(-1)[range(8), tokens[:, 2]]
    assert used["erased_kl"].iloc[-1] == pytest.approx(
        float(losses.mean()), rel=0.3
    )  # of 60 trials
