import numpy as np
import pytest
import torch
from torch import nn

import probekit as pk
from probekit.analyses.switch.readings import SwitchTrials
from probekit.analyses.switch.switch import probe_switch
from probekit.processes.rows import make_rows

QUICK = {"length": 12, "trials": 300, "max_rows": 3000, "progress": False}


def coin(heads):
    return pk.HMM(np.array([[[1 - heads]], [[heads]]]))


def coins(switch_rate=0.1):
    return pk.mixture([coin(0.2), coin(0.8)], switch_rate=switch_rate)


class Observer(nn.Module):
    """The exact filter of `process`, beside a site that holds nothing but the position."""

    def __init__(self, process):
        super().__init__()
        self.transitions = nn.Parameter(torch.tensor(process.transitions))
        self.belief, self.clock = nn.Identity(), nn.Identity()

    def forward(self, ids):
        belief, outputs = torch.full((len(ids), 2), 0.5, dtype=torch.float64), []
        for t, token in enumerate(ids.T):
            belief = torch.einsum("ni,nij->nj", belief, self.transitions[token])
            belief = self.belief(belief / belief.sum(-1, keepdim=True))
            self.clock(torch.full_like(belief, t))
            outputs.append(belief @ self.transitions.sum(-1).T)
        return torch.stack(outputs, 1).log()


def observer(process):
    return pk.wrap(Observer(process), ["belief", "clock"], context=12, logits=True)


@pytest.fixture(scope="module")
def exact():
    return probe_switch(observer(coins()), coins(), **QUICK)


def test_the_exact_filter_follows_as_the_ideal_observer_does(exact):
    line = exact.table.loc["belief"]
    assert exact.site == "belief"
    assert line["delay"] == pytest.approx(line["ideal_delay"], abs=1e-6)
    assert line["delay_low"] < line["delay"] < line["delay_high"]
    assert line["r2"] == pytest.approx(1)
    assert max(line["untrained_r2"], line["history_r2"]) < 0.99
    assert not exact.warnings and exact.checks[0].passed


def test_the_ideal_curve_is_that_of_a_filter_written_out(exact):
    rng, new, margins = np.random.default_rng(1), np.full(100_000, 0.5), []
    for heads in [0.2] * 6 + [0.8] * 6:
        likelihood = np.where(rng.random(len(new)) < heads, 0.8, 0.2)
        new = 0.9 * new + 0.05
        new = new * likelihood / (new * likelihood + (1 - new) * (1 - likelihood))
        margins.append(2 * new.mean() - 1)
    assert exact.settings["position"] == 6
    np.testing.assert_allclose(exact.curves["belief", "ideal"].loc[0:], margins[5:], atol=0.1)
    assert exact.table.at["belief", "ideal_delay"] == pytest.approx(
        np.interp(0, margins[5:], range(7)), abs=0.35
    )


def test_a_site_that_knows_nothing_has_no_delay(exact):
    assert exact.table.loc["clock", ["delay", "delay_low", "delay_high"]].isna().all()
    assert exact.table.at["clock", "p_value"] > 0.05


def test_a_filter_that_expects_more_switches_is_sooner_and_worse():
    line = probe_switch(observer(coins(0.7)), coins(), sites="belief", **QUICK).table.iloc[0]
    assert line["delay_high"] < line["ideal_delay"]
    assert line["r2"] < line["history_r2"]


def test_no_prefix_is_read_by_a_readout_that_was_fitted_on_it():
    switches = SwitchTrials(
        coins(), make_rows(coins(), 9, max_rows=3000).with_folds(0), None, 100, 0
    )
    ordinary, switching = switches.ordinary, switches.switching
    fold_of = {tuple(ordinary.prefix(row)): ordinary.fold[row] for row in range(len(ordinary))}
    shown = np.flatnonzero(switching.position >= switches.position + switches.tokens_since[0] - 1)
    assert [fold_of[tuple(switching.prefix(row))] for row in shown] == list(switching.fold[shown])


def test_it_saves_its_curves(exact, tmp_path):
    exact.save(tmp_path)
    assert (tmp_path / "figures" / "switch-curves.png").is_file()


def test_a_mixture_that_never_switches_warns():
    result = probe_switch(observer(coins(0)), coins(0), sites="belief", **QUICK)
    assert any("switch_rate" in warning for warning in result.warnings)
    # Permuting a diagonal operator divides 0 by 0, so that control is missing.
    assert np.isnan(result.table.at["belief", "untrained_r2"])
    assert "could not be run" in result.summary


@pytest.mark.parametrize(
    ("process", "options", "message"),
    [
        (pk.even(), {}, "no components"),
        (coins(), {"position": 12}, "position is 12"),
        (pk.mixture([coin(0.3), coin(0.3)], switch_rate=0.1), {}, "cannot tell"),
        (pk.mixture([pk.even(), pk.golden_mean()]), {}, "switch_rate above 0"),
    ],
)
def test_mistakes_are_refused(process, options, message):
    with pytest.raises(pk.ProbekitError, match=message):
        probe_switch(pk.recurrent(process, d_model=4), process, **QUICK, **options)
