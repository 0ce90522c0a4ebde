"""Edits of any target, at chosen positions and over windows, against closed forms."""

import numpy as np
import pytest
import torch

import probekit as pk
from tests.analyses.copying import ENTROPY, LENGTH, copier, echo, previous

pytestmark = pytest.mark.filterwarnings("ignore::probekit.ProbekitWarning")
QUICK = {"trials": 60, "untrained_draws": 2, "progress": False, "device": "cpu"}
BEFORE, AFTER = "blocks.0.hook_resid_pre", "blocks.0.hook_resid_post"
COST = np.log(2) - ENTROPY  # of predicting without the previous token


def last(tokens):
    return tokens


def edited(**options):
    return pk.intervene(copier(), echo(), **QUICK | options)


def test_a_function_is_erased_and_steered_where_it_is_used():
    result = edited(target=previous, sites=[AFTER, "blocks.0.head.1"], positions=[5, 6])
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
        edited(target=last, sites=BEFORE, positions=2, window=k).by_prediction.iloc[0]
        for k in (1, 2)
    )
    assert one["erased_kl"] < 1e-9 and one["steered_kl"] == pytest.approx(one["unsteered_kl"])
    assert two["erased_kl"] == pytest.approx(COST, abs=1e-5) and two["steered_kl"] < 1e-6


def test_a_window_leaves_out_the_positions_without_a_value():
    def last_at_2(tokens):
        return np.where(np.arange(tokens.shape[1]) == 2, tokens, np.nan)

    result = edited(target=last_at_2, sites=BEFORE, window=3)
    assert list(result.by_position.index.unique("position")) == [2]
    np.testing.assert_allclose(result.by_lag["erased_kl"], [0, COST, 0, 0, 0], atol=1e-5)


def test_a_position_too_early_to_hold_out_is_edited_without_a_probe(tmp_path):
    result = edited(target=previous, positions=1)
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
    result = pk.intervene(copier(), process, data=tokens, labels=labels, mask=mask, **QUICK)
    assert list(result.by_position.index.unique("position")) == [1, 6]
    np.testing.assert_allclose(result.by_position["erased_kl"], COST, atol=0.05)
    assert result.table["closed"].iloc[0] > 0.99 and result.table["rank"].iloc[0] == 1
    assert ("unedited model" in result.summary) == (process is None)


def test_several_targets_each_have_their_own_positions():
    def early(tokens):
        return np.where(np.arange(tokens.shape[1]) == 2, tokens, np.nan)

    result = edited(target={"early": early, "previous": previous})
    assert result.table["r2"].isna().tolist() == [True, False]
    assert result.table["used"].tolist() == [False, True]


def test_the_coin_costs_where_it_is_used_and_not_where_it_is_only_retained(shared_data):
    folder = shared_data / "published" / "retained-coin"
    model, process = pk.load(folder / "mixture_h2_t2.pt"), pk.load_process(folder / "process.json")

    def coin(tokens):
        return np.where(np.arange(tokens.shape[1]) >= 2, tokens[:, 2:3], np.nan)

    used, retained = (
        pk.intervene(model, process, target=coin, positions=positions, **QUICK).table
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
