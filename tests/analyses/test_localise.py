import json
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import transformers
from torch import nn

import probekit as pk
from probekit.analyses.localise.attention import decay_table, predicted_decay
from probekit.analyses.localise.components import _reaches, ablation_means
from probekit.data.rows import every_position
from probekit.evidence.readouts.features import Features
from probekit.models.wrapping.replay import run_each
from tests.analyses.copying import ENTROPY, LENGTH, copier, echo, previous
from tests.models.modules import Encoder, built

pytestmark = pytest.mark.filterwarnings("ignore::probekit.ProbekitWarning")
QUICK = {"untrained_draws": 2, "progress": False, "device": "cpu"}
SMALL = {"n_ctx": 5, "n_layers": 2, "d_model": 8, "d_mlp": 8, "n_heads": 2}
HEADS = [f"blocks.0.head.{head}" for head in range(3)]
MESS3 = pk.mess3()


@pytest.fixture(scope="module")
def by_hand():
    return pk.localise(copier(), echo(), target=previous, **QUICK)


def test_the_worker_the_unread_copy_and_the_idle_head_are_told_apart(by_hand):
    heads = by_hand.table.loc[HEADS]
    assert heads["writes"].tolist() == [True, True, False]
    assert heads["needed"].tolist() == [True, False, False]
    np.testing.assert_allclose(heads["share"], [0.5, 0.5, 0], atol=1e-4)
    # Half of a perfect readout leaves a quarter of the variance.
    np.testing.assert_allclose(heads["ablated_r2"], [0.75, 0.75, 1], atol=1e-3)
    np.testing.assert_allclose(heads["ablated_kl"], [np.log(2) - ENTROPY, 0, 0], atol=1e-5)
    assert "Writes it, but is not needed for the predictions: blocks.0.head.1." in by_hand.summary
    assert "Needed, but writes little of it: " in by_hand.summary


def test_the_readout_comes_with_the_probes_verdict_and_controls(by_hand):
    line = by_hand.probe.table.loc[by_hand.site]
    assert by_hand.verdict == line["verdict"] == "recent_tokens"  # the last two tokens fix it
    assert by_hand.untrained_r2 == line["untrained_r2"] < 0.99
    assert "may read something simpler" in by_hand.summary.splitlines()[0]


def test_attention_by_lag(by_hand):
    np.testing.assert_allclose(by_hand.attention[HEADS[0]], [0, 1, 0, 0, 0, 0], atol=1e-6)
    np.testing.assert_allclose(by_hand.attention[HEADS[2]], (1 / 7 + 1 / 8) / 2, atol=1e-6)
    assert by_hand.decay.at[HEADS[2], "decay"] == 1
    assert by_hand.predicted_decay is None


def test_the_predicted_decay_is_the_second_eigenvalue_where_there_is_one():
    assert predicted_decay(pk.mess3(x=0.15, alpha=0.6)) == pytest.approx(1 - 3 * 0.15)
    assert predicted_decay(pk.mess3(x=0.5, alpha=0.6)) == pytest.approx(-0.5)
    assert predicted_decay(pk.rrxor()) is predicted_decay(pk.group("C3")) is None
    curve = np.array([0.9, *(0.2 * 0.55 ** np.arange(6))])
    line = decay_table(pd.DataFrame({"head": curve}), 0.55).loc["head"]
    assert line["decay"] == 0.55 and line["predicted_misfit"] < 1e-6 < 0.5 < line["even_misfit"]


def test_classes_without_a_process_are_measured_against_the_unedited_model():
    tokens = echo().sample(400, LENGTH).tokens
    labels = np.where(np.arange(LENGTH) >= 6, np.roll(tokens, 1, axis=1), -100)
    result = pk.localise(copier(), data=tokens, labels=labels, **QUICK)
    heads = result.table.loc[HEADS]
    np.testing.assert_allclose(heads["share"], [0.5, 0.5, 0], atol=0.03)
    np.testing.assert_allclose(heads["ablated_kl"], [np.log(2) - ENTROPY, 0, 0], atol=0.02)
    assert heads["needed_to_predict"].tolist() == [True, False, False]
    assert result.table["r2"].iloc[0] == pytest.approx(result.r2, abs=0.01)
    assert result.kl == pytest.approx(0, abs=1e-12) and "unedited model" in result.summary


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=3, n_positions=5, n_embd=8, n_layer=2, n_head=2, bos_token_id=None,
        eos_token_id=None, initializer_range=0.3,
    )  # fmt: skip
    return built(transformers.GPT2LMHeadModel, config)


@pytest.mark.parametrize(
    "make",
    [
        lambda: pk.transformer(MESS3, **SMALL),
        lambda: pk.transformer(
            MESS3, **SMALL, parallel_attn_mlp=True, positional_embedding_type="rotary"
        ),
        gpt2,
    ],
)
def test_the_shares_sum_to_one_and_the_readout_is_the_probes(make):
    result = pk.localise(make(), MESS3, **QUICK)
    table = result.table
    assert table["share"].sum() == pytest.approx(1, abs=1e-5)
    np.testing.assert_allclose(table["r2"], result.r2, atol=1e-6)
    assert (table["share_low"] <= table["share_high"]).all()
    assert set(table.index[table["mean"] == "overall"]) <= {"pos_embed"}


def test_blocks_before_an_ablation_are_skipped_without_changing_its_outputs():
    network, calls = gpt2(), []
    model, site = pk.wrap(network), "blocks.1.hook_resid_post"
    tokens = MESS3.sample(4, 5).tokens
    edits = [pk.Edit(name, lambda x: 0 * x) for name in model.components.values()]
    expected = [model.run(tokens, site, own).logits for own in ([], *([e] for e in edits))]
    network.transformer.h[0].mlp.register_forward_hook(lambda *_: calls.append(1))
    found = [outputs.logits for outputs in run_each(model, tokens, site, edits)]
    np.testing.assert_allclose(np.stack(found), np.stack(expected), atol=1e-6)
    assert len(calls) == len(expected) - 3  # the second block has two heads and an MLP
    assert "forward" not in vars(network.transformer.h[0])


def test_whatever_supplies_a_target_that_is_the_position_is_needed_to_read_it():
    def position(tokens):
        return np.broadcast_to(np.arange(tokens.shape[1], dtype=float), tokens.shape)

    model = pk.transformer(MESS3, n_ctx=8, n_layers=1, d_model=16, d_mlp=16)
    table = pk.localise(model, MESS3, target=position, max_rows=1500, **QUICK).table
    assert table.at["pos_embed", "needed_to_read"] and (table["mean"] == "overall").all()
    assert table.at["pos_embed", "ablated_r2"] < 0.1 < 0.5 < table.at["pos_embed", "r2"]


def test_a_component_is_spare_only_where_its_interval_shows_that():
    outcomes = [_reaches(x, 0.05) for x in [(0.1, 0.02, 0.2), (0.1, -0.1, 0.3), (0.04, 0.0, 0.08)]]
    assert outcomes == [True, None, None] and _reaches((0.01, -0.02, 0.04), 0.05) is False


def test_the_decay_of_a_network_that_learned_nothing_is_not_tested():
    model = pk.transformer(MESS3, **SMALL | {"n_ctx": 8, "n_layers": 1})
    result = pk.localise(model, MESS3, max_rows=800, **QUICK)
    assert result.untested == ("decay",) and list(result.decay.index) == HEADS[:2]


def test_an_earlier_site_has_only_the_components_before_it():
    site = "blocks.0.hook_resid_mid"
    result = pk.localise(pk.transformer(MESS3, **SMALL), MESS3, site=site, **QUICK)
    assert list(result.table.index) == ["embed", "pos_embed", *HEADS[:2]]
    assert list(result.probe.table.index) == ["blocks.0.hook_resid_pre", site]
    assert result.table["share"].sum() == pytest.approx(1, abs=1e-5)


def test_a_stream_that_is_not_a_sum_has_ablations_but_no_shares():
    result = pk.localise(pk.wrap(built(Encoder), context=5), MESS3, **QUICK)
    assert result.table["share"].isna().all() and result.table["ablated_kl"].notna().all()
    assert result.untested[0] == "writes"
    assert any("no shares" in warning for warning in result.warnings)


def test_the_report(by_hand, tmp_path):
    by_hand.save(tmp_path)
    record = json.loads((tmp_path / "results.json").read_text())["localise"]
    assert record["components"][HEADS[1]]["needed"] is False
    assert len(list((tmp_path / "figures").glob("*.png"))) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": ["beliefs", "next_token"]}, "one target"),
        ({"site": "blocks.0.mlp"}, "is a component"),
        ({"site": "blocks.7.hook_resid_post"}, "Unknown site"),
        ({"site": ["blocks.0.hook_resid_mid", "blocks.0.hook_resid_post"]}, "one site"),
    ],
)
def test_mistakes_are_refused(options, message):
    with pytest.raises(pk.ProbekitError, match=message):
        pk.localise(pk.transformer(MESS3, **SMALL), MESS3, **options)


def test_a_model_without_components_is_refused():
    with pytest.raises(pk.ProbekitError, match="for transformers"):
        pk.localise(nn.Sequential(nn.Embedding(3, 8), nn.Linear(8, 3)), MESS3)


def test_a_result_takes_the_short_name_of_a_site():
    process, short, full = pk.mess3(), "blocks.0.mlp", "blocks.0.hook_mlp_out"
    model = pk.transformer(process, n_ctx=5, n_layers=1, n_heads=2, d_model=8, d_mlp=8)
    sites, options = [short, "embed"], {"untrained_draws": 2, "progress": False}
    spectrum = pk.spectrum(model, process, sites=sites, **options)
    assert full in spectrum.plot("components_3d", site=short).axes[0].get_title()
    edits = pk.intervene(model, process, site=sites, trials=20, **options)
    assert "hook_embed" in edits.plot("lags", site="embed").axes[0].get_title()
    probe = edits.probe.results["beliefs"]
    np.testing.assert_array_equal(probe.readout(short).coef_, probe.readout(full).coef_)
    with pytest.raises(pk.ProbekitError, match="Unknown site"):
        spectrum.view_3d("blocks.0.head.0")


def test_huge_activations_at_the_first_token_are_not_spread_over_the_others():
    model, site = pk.transformer(MESS3, **SMALL), "hook_embed"
    rows = every_position([*MESS3.sample(30, 4).tokens, np.array([0, 1, 2, 0, 1])], 3)
    x = rows.gather(lambda tokens: model.activations(tokens, site)[site]).astype(float)
    x[rows.position == 0] += 100 * np.abs(x).max()
    with mock.patch("probekit.analyses.localise.components.activations_at") as activations_at:
        activations_at.return_value = Features.of({site: x})
        mean = ablation_means(model, rows, Features({site: 8}), keep_position=True)[site]
    np.testing.assert_allclose(mean.values[1], x[rows.position == 1].mean(axis=0))
    np.testing.assert_allclose(mean.values[4], x[rows.position >= 3].mean(axis=0))
