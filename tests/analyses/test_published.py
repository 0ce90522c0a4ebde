"""The figures of Shai et al. (2024), on their own checkpoints."""

import pytest

import probekit as pk

LAST = "blocks.3.hook_resid_post"
pytestmark = pytest.mark.filterwarnings("ignore::probekit.errors.ProbekitWarning")


@pytest.fixture(scope="module")
def paper(shared_data):
    return shared_data / "published" / "shai2024"


@pytest.mark.parametrize(("tokens", "mse"), [(64000, 0.011825), (629209600, 0.000386)])
def test_mess3_in_sample(paper, tokens, mse):
    model = pk.load(paper / "mess3" / f"{tokens}.pt")
    result = pk.probe(model, pk.mess3(), sites=LAST, protocol="in_sample")
    assert result.table.at[LAST, "mse"] == pytest.approx(mse, rel=0.01)


def test_mess3_held_out(paper):
    line = pk.probe(pk.load(paper / "mess3"), pk.mess3(), sites=LAST).table.loc[LAST]
    assert line["r2"] == pytest.approx(0.9982, abs=0.002) and line["supported"]
    assert line["history_r2"] == pytest.approx(0.966, abs=0.002)


def test_rrxor_in_sample(paper):
    model = pk.load(paper / "rrxor")
    sites = [site for site in model.sites if "resid" in site]
    result = pk.probe(model, pk.rrxor(), sites=sites, protocol="in_sample")
    errors = result.table.loc[list(model.default_sites), "mse"].tolist()
    assert errors == pytest.approx([0.0417, 0.0318, 0.0259, 0.0244], rel=0.01)
    found = result.geometry.loc["concat", ["distance_r2", "next_token_distance_r2"]].tolist()
    assert found == pytest.approx([0.95, 0.31], abs=0.02)


def test_rrxor_held_out(paper):
    line = pk.probe(pk.load(paper / "rrxor"), pk.rrxor(), sites=LAST).table.loc[LAST]
    assert line["r2"] == pytest.approx(0.48, abs=0.06)
    # A separate prototype of the rule also gave this verdict, and a gain of 0.18.
    assert line["verdict"] == "partial"
    assert line["next_token_gain"] == pytest.approx(0.18, abs=0.02)
