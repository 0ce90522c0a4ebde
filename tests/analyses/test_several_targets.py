import json

import numpy as np
import pytest

import probekit as pk


def probe(features, tokens, process, target):
    rng = np.random.default_rng(0)
    twins = [
        {"site": rng.normal(size=(process.n_symbols, features.shape[-1]))[tokens]} for _ in range(2)
    ]
    return pk.probe_activations(
        {"site": features}, tokens, process, target=target, untrained=twins, progress=False
    )


@pytest.fixture(scope="module")
def factors():
    """Two planes of beliefs, the second at 30° and 90° to the first, listed after a decoy."""
    process = pk.product([pk.mess3(), pk.mess3(0.1, 0.9)])
    batch, named = process.sample(1500, 6), process.belief_targets()
    plane = np.linalg.svd(np.ones((1, 3)))[2][1:].T
    first, second = (named[f"factor.{k}"](batch.beliefs) @ plane for k in (0, 1))
    tilted = np.array([[np.sqrt(3) / 2, 0, 0.5, 0], [0, 0, 0, 1]])
    features = first @ np.eye(2, 4) + second @ tilted
    return probe(features, batch.tokens, process, ["beliefs", "factor.0", "factor.1"])


def test_the_targets_that_are_there_rank_first(factors):
    assert list(factors.ranking.index)[-1] == "beliefs"
    assert factors.ranking["verdict"].eq("held").tolist() == [True, True, False]
    assert factors["factor.1"].table.at["site", "r2"] == pytest.approx(1)


def test_the_angles_are_those_that_were_planted(factors):
    line = factors.angles.loc["site", "factor.0", "factor.1"]
    assert (line["smallest"], line["largest"]) == pytest.approx((30, 90), abs=4)


def test_a_part_with_three_states_is_drawn_in_its_own_triangle(factors):
    projection = factors["factor.0"].projection()
    assert projection.corners.shape == (3, 2)
    assert projection.labels == list(pk.mess3().states)


def test_every_target_is_saved(factors, tmp_path):
    factors.save(tmp_path)
    record = json.loads((tmp_path / "results.json").read_text())["probe"]
    assert record["targets"]["factor.0"]["sites"]["site"]["supported"] is True
    assert len(list((tmp_path / "figures").glob("*.png"))) == 4


def test_left_out_rows_are_neither_fitted_nor_scored_and_leave_other_targets_alone():
    process = pk.mess3()
    batch = process.sample(500, 6)
    features = batch.beliefs.copy()
    features[batch.tokens == 0] = 7.0

    def some(tokens):
        return np.where(tokens[..., None] == 0, np.nan, process.beliefs(tokens))

    both = probe(features, batch.tokens, process, {"some": some, "all": "beliefs"})
    alone = probe(features, batch.tokens, process, "beliefs")
    assert both["some"].table.at["site", "r2"] == pytest.approx(1)
    assert both["some"].settings["rows"] < both["all"].settings["rows"]
    assert both["all"].table.at["site", "r2"] == pytest.approx(alone.table.at["site", "r2"])
    assert alone.table.at["site", "r2"] < 0.999
