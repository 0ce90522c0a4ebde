import pytest

import probekit as pk
from probekit import similarity as sim


def test_the_published_gap_slopes(tmp_path):
    result = sim.gap_without_cost(n_paths=128)
    assert list(result.table.gap_slope) == pytest.approx([0.5794, 0.7493, 0.8688], rel=0.03)
    assert list(result.table.final_gap_over_l) == pytest.approx([0.5419, 0.7315, 0.8728], rel=0.03)
    assert (result.table.log_kl_slope < 0).all()
    assert "No sampled path switched" in result.save(tmp_path).read_text()


@pytest.mark.parametrize(
    ("q", "length", "published"),
    [
        (2**-8, 7, [6.0e-3, 1.3e-3, 0.079, 0.084]),
        (2**-3, 4, [1.7e-4, 3.2e-3, 0.244, 0.915]),
        (2**-3, 64, [1.7e-4, 3.2e-3, 0.406, 10.3]),
    ],
)
def test_the_published_binary_controls(q, length, published):
    result = sim.compare_filters(sim.SwitchingHMM(2, q, means=[-1, 1]), length=length)
    table = result.table
    # Both sides are samples of this size, and the published one is rounded to two digits.
    allowed = 3 * 2**0.5 * table.standard_error + 0.03 * table.predictive_kl
    assert ((table.predictive_kl - published).abs() < allowed).all()
    assert len(result.plot().axes[0].collections) == 4


def test_mistakes_are_refused():
    with pytest.raises(pk.ProbekitError, match="use state_cost"):
        sim.compare_filters(pk.mess3())
    with pytest.raises(pk.ProbekitError, match="two different values"):
        sim.gap_without_cost(log_odds=[8, 8])
