import itertools
import json

import numpy as np
import pytest
import torch
from torch import nn

import probekit as pk
from probekit.analyses.track.perturbation import layer_verdict, return_gains, return_words
from probekit.analyses.track.rollouts import Rollouts, separation

C2, C6, S3 = map(pk.group, ["C2", "C6", "S3"])
QUICK = {"length": 200, "rollout_length": 200, "n_sequences": 50}


def with_step(group, change):
    """The exact tracker of a cyclic group, with `change` applied to each new state."""
    model = pk.exact_tracker(group)
    model.network.layers[0].step = lambda h, turn: change(turn * h)
    return model


@pytest.fixture(scope="module")
def drifting():
    return pk.track(pk.exact_tracker(C6, drift=0.01), C6, **QUICK)


@pytest.mark.parametrize(("name", "ranks"), [("C2", [1]), ("C3", [2]), ("C6", [2]), ("S3", [1, 2])])
def test_an_exact_tracker_carries_errors_with_a_gain_of_one(name, ranks):
    group = pk.group(name)
    result = pk.track(pk.exact_tracker(group), group, **QUICK)
    gains = result.return_words[["gain", "jacobian_norm", "separation_gain", "relative_gain"]]
    np.testing.assert_allclose(gains, 1, atol=1e-5)
    np.testing.assert_allclose(result.recovery, 1, atol=1e-9)
    assert result.return_words["rank"].tolist() == ranks
    assert result.by_step[["q", "q_frozen", "q_U", "q_perp"]].max().max() < 1e-6
    assert (result.max_passing_length, result.verdict) == (200, "carries")
    assert result.crossing_time is result.drift_estimate is result.failure_time is None
    assert "merely carries" in result.summary
    assert not result.warnings


@pytest.mark.parametrize(("order", "drift"), [(3, 0.02), (6, 0.01), (6, -0.004), (12, 0.005)])
def test_a_phase_drift_crosses_where_the_closed_form_says(order, drift):
    group = pk.group(f"C{order}")
    result = pk.track(pk.exact_tracker(group, drift=drift), group, **QUICK)
    gap = 2 * np.sin(np.pi / order)
    closed_form = 2 * np.arcsin(gap / 4) / abs(drift)
    assert result.frozen_crossing_time == 1 + np.ceil(closed_form)  # frozen after one token
    assert result.drift_estimate == pytest.approx(1 + 0.5 * gap / abs(drift), rel=0.02)
    assert result.moving_crossing_time is None
    assert result.failure_time == np.ceil(np.pi / order / abs(drift))
    assert f"By step {result.crossing_time}, rollouts have strayed" in result.summary


def test_the_summary_leads_with_the_failure_that_a_mean_over_steps_hides():
    result = pk.track(pk.exact_tracker(C6, drift=np.pi / 6 / 189.5), C6, **QUICK)
    assert result.max_passing_length == 200
    finding = result.summary.splitlines()[0]
    assert "first fails on C6 at step 190" in finding and "0.0% at step 200" in finding


def test_parity_crosses_at_a_quarter_turn_because_its_readout_sees_only_the_cosine():
    result = pk.track(pk.exact_tracker(C2, drift=0.01), C2, **QUICK)
    assert result.crossing_time == result.failure_time == np.ceil(np.pi / 2 / 0.01)
    assert result.max_passing_length == 100


def test_a_tracker_that_pulls_its_state_to_the_nearest_centroid_corrects():
    def half_way_home(h):
        home = torch.exp(1j * torch.round(h.angle() * 3 / np.pi) * np.pi / 3)
        return home + (h - home) / 2

    result = pk.track(with_step(C6, half_way_home), C6, **QUICK)
    assert result.verdict == "corrects"
    assert result.return_gain == pytest.approx(0.5**16, rel=1e-3)
    assert result.contraction_rate == pytest.approx(0.5, rel=1e-2)
    assert "It corrects small errors" in result.summary


def test_correction_is_seen_where_each_element_has_two_opposite_clusters():
    c4 = pk.group("C4")

    def snap(h):
        return torch.exp(1j * torch.round(h.angle() * 2 / np.pi) * np.pi / 2) + 1e-3 * h

    model, rng = with_step(c4, snap), np.random.default_rng(0)
    counted = Rollouts.draw(c4, 200, 9, rng)
    parity = Rollouts(counted.tokens, counted.products % 2, 2)  # both centroids are near 0
    gains = return_gains(model, "blocks.0.state", parity, 9, return_words(c4, rng), rng)
    assert gains["separation_gain"] == pytest.approx(1)
    assert layer_verdict(gains) == "corrects"


def test_shrinking_errors_are_no_correction_when_the_states_shrink_too():
    result = pk.track(with_step(C6, lambda h: 0.97 * h), C6, **QUICK)
    assert result.return_gain == pytest.approx(0.97**16)
    assert result.verdict == "carries"
    assert "not shown to correct" in result.summary


def test_a_growing_state_amplifies_and_its_overflow_is_a_finding(tmp_path):
    model = with_step(C6, lambda h: 2 * h)
    model.network.float()
    result = pk.track(model, C6, **QUICK)
    assert result.verdict == "amplifies"
    assert result.return_gain == pytest.approx(2**16)
    assert result.overflow_time in (128, 129)  # float32 ends at 2^128
    assert "not finite at step" in result.summary
    assert (result.by_step["accuracy"].loc[130:] == 0).all()
    assert result.by_step["q"].loc[130:].isna().all()
    result.save(tmp_path)
    record = json.loads((tmp_path / "results.json").read_text())["track"]
    assert (record["overflow_time"], record["max_passing_length"]) == (result.overflow_time, 100)
    assert len(list((tmp_path / "figures").glob("*.png"))) == 6


@pytest.mark.parametrize("kept_values", [0, 2**26])
def test_separation_matches_its_definitions(kept_values, monkeypatch):
    monkeypatch.setattr("probekit.analyses.track.rollouts._KEPT_VALUES", kept_values)
    monkeypatch.setattr("probekit.analyses.track.rollouts._RECURRENT_CELLS", 500)
    model = pk.recurrent(S3, "tanh", d_model=12, d_state=8)
    model.network.double()
    rollouts = Rollouts.draw(S3, 200, 9, np.random.default_rng(0))
    found = separation(model, rollouts, 4, lambda done: None).table.loc[9]

    hidden = model.activations(rollouts.tokens)[model.final_site].numpy()
    W, labels = model.unembedding()[0].numpy(), S3.beliefs(rollouts.tokens).argmax(-1)
    c, frozen = (np.array([hidden[labels[:, t] == g, t].mean(0) for g in range(6)]) for t in (8, 3))

    def least(points):
        return min(np.linalg.norm(a - b) for a, b in itertools.combinations(points, 2))

    deviation = hidden[:, 8] - c[labels[:, 8]]
    inside = deviation @ np.linalg.pinv(c[1:] - c[0]) @ (c[1:] - c[0])
    R, M = np.linalg.norm(deviation @ W.T, axis=1).mean(), least(c @ W.T)
    frozen_R = np.linalg.norm((hidden[:, 8] - frozen[labels[:, 8]]) @ W.T, axis=1).mean()
    expected = {
        "R": R,
        "M": M,
        "q": R / M,
        "q_frozen": frozen_R / least(frozen @ W.T),
        "q_U": np.sqrt((inside**2).sum(1).mean()) / least(c),
        "q_perp": np.sqrt(((deviation - inside) ** 2).sum(1).mean()) / least(c),
    }
    assert found[list(expected)].to_dict() == pytest.approx(expected)


@pytest.mark.parametrize(
    "group",
    [pk.group("S3", generators=["102", "021"]), pk.group("C6", generators=[0, 1])],
    ids=["half the states at each step", "states reached late"],
)
def test_only_the_states_that_can_be_reached_have_centroids(group):
    result = pk.track(pk.exact_tracker(group), group, **QUICK)
    assert result.by_step["q"].max() < 1e-9
    assert result.by_step["q_frozen"].loc[20:].lt(1e-9).all()
    assert result.return_gain == pytest.approx(1, abs=1e-5)


def test_states_that_are_never_reached_get_a_message():
    group = pk.group("C30", generators=[0, 1])
    result = pk.track(pk.exact_tracker(group), group, length=10, n_sequences=10)
    assert any("never held 5 rollouts" in item for item in result.left_out)


def test_an_untrained_model_is_not_judged():
    result = pk.track(pk.recurrent(S3, "tanh", d_model=8, d_state=8), S3, length=20, n_sequences=50)
    assert (result.max_passing_length, result.verdict) == (0, None)
    assert "does not track S3" in result.summary


class Parity(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding.from_pretrained(torch.tensor([[1.0], [-1.0]]))

    def forward(self, ids):
        sign = self.embed(ids).cumprod(dim=1)
        return torch.cat([sign, -sign], dim=-1)


@pytest.mark.filterwarnings("ignore::probekit.ProbekitWarning")
def test_a_wrapped_module_is_tracked_as_far_as_it_allows():
    result = pk.track(pk.wrap(Parity(), ["embed"], context=150), C2, n_sequences=20)
    assert (result.max_passing_length, result.crossing_time) == (150, None)
    assert result.by_step["M"].to_numpy() == pytest.approx(8**0.5)
    assert result.verdict is result.recovery is result.return_words is None
    left_out = " ".join(result.warnings)
    assert all(part in left_out for part in ("return-word gain", "q_U", "context"))
    assert list(result.plots()) == ["accuracy", "q", "separation"]


def test_the_belief_probe_works_on_a_group():
    result = pk.probe(pk.exact_tracker(pk.group("C3")), pk.group("C3"), length=7)
    assert result.table["r2"].iloc[0] == pytest.approx(1)
    assert result.table["history_r2"].iloc[0] < 0.1


def test_the_result_prints_and_its_figures_have_labels(drifting):
    assert "frozen centroids" in repr(drifting)
    assert all(drifting.plot(kind).axes[0].get_xlabel() for kind in drifting.plots())


@pytest.mark.parametrize(
    ("group", "options", "message"),
    [
        (C6, {"rollouts": 100}, "too few.*at least 180"),
        (C6, {"rollouts": 10**6}, "limit"),
        (C6, {"n_sequences": 10**9}, "limit"),
        (C6, {"length": 10**7}, "limit"),
        (C6, {"frozen_at": 2000}, "limit"),
        (C6, {"length": 0}, "at least 2"),
        (C2, {}, "vocabulary"),
        (pk.mess3(), {}, "use probe"),
    ],
)
def test_bad_input_is_refused(group, options, message):
    with pytest.raises(pk.ProbekitError, match=message):
        pk.track(pk.exact_tracker(C6), group, **options)


def test_q_is_not_blamed_for_a_failure_past_the_rollouts():
    result = pk.track(pk.exact_tracker(C6, drift=0.01), C6, **QUICK | {"rollout_length": 25})
    assert (result.failure_time, result.crossing_time) == (53, None)
    assert "as far as step 25" in result.summary and not result.warnings


def test_the_papers_crossing_time_is_sought_only_past_the_training_length():
    model = pk.recurrent(S3, "tanh", d_model=8)  # untrained, so its states overlap at once
    assert pk.track(model, S3, length=20, n_sequences=9).crossing_time_past_training is None
    model.training_length = 12
    result = pk.track(model, S3, length=20, n_sequences=9)
    assert result.moving_crossing_time < 12
    assert result.crossing_time_past_training == 13
