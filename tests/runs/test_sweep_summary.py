"""The table, the spread and the best cell, from results whose answers are known."""

from dataclasses import replace
from pathlib import Path

import pytest

import probekit as pk
from probekit.reporting import report
from probekit.runs.run import run_task
from probekit.runs.sweeps.grid import read_plan
from probekit.runs.sweeps.summary import conclude
from probekit.runs.sweeps.worker import Outcome

GAINS = [0.1, 0.2, 0.9, 0.5, 0.7, None]  # the best cell is not in the best setting
CONTROLS = ("shuffled_r2", "untrained_r2", "history_r2", "ngram_r2", "next_token_r2")


def record(gain, several=False):
    line = {"r2": 0.8 + 0.2 * gain, **dict.fromkeys(CONTROLS, 0.8), "gain": gain}
    sites = {"a": dict.fromkeys(line, 0.0), "b": line | {"supported": gain > 0.15}}
    found = {"site": "b", "sites": sites, "kl": 1 - gain}
    part = {"summary": "", "warnings": [], "settings": {"protocol": "held_out", "target": "t"}}
    return {"probe": part | ({"targets": {"x": found, "y": found}} if several else found)}


@pytest.fixture
def concluded(tiny):
    def result(several=False, **document):
        plan = read_plan(tiny, {"description": ["$a", "<b>"], "seed": range(3)})
        pairs = zip(plan.cells, GAINS, strict=True)
        records = {cell.name: record(gain, several) for cell, gain in pairs if gain is not None}
        outcomes = {plan.cells[-1].name: Outcome("=1+1")}
        return conclude(replace(plan, document=document), Path(), records, outcomes)

    return result


def test_the_spread_leaves_out_a_failed_seed_and_says_so(concluded):
    result = concluded()
    expected = {"seeds": [3, 2], "failed": [0, 1], "mean probe.gain": [0.4, 0.6]}
    expected |= {"sd": [0.19**0.5, 0.02**0.5], "min": [0.1, 0.5], "max": [0.9, 0.7]}
    expected |= {"r2": [0.88, 0.92], "untrained": [0.8, 0.8], "supported": [2, 2]}
    for column, values in expected.items():
        assert result.spread[column].tolist() == pytest.approx(values), column
    assert result.best == result.table.index[2]
    assert "0.9800, against 0.8000 untrained" in result.summary
    assert "best of 5 is optimistic" in result.summary
    assert "best mean is 0.6000, with description = <b> (2 seeds" in result.summary
    assert "1 failed" in result.warnings[0]


def test_cells_are_ranked_as_the_file_asks(concluded):
    lowest = concluded(lowest="probe.r2")
    assert lowest.best == lowest.table.index[0]
    misspelt = concluded(highest="probe.gian")
    assert misspelt.score == "probe.gain" and "Did you mean 'probe.gain'" in misspelt.warnings[0]


def test_each_target_stands_beside_its_own_controls(concluded):
    result = concluded(several=True, highest="probe.y.r2")
    assert {f"probe.{t}.{name}" for t in "xy" for name in ("r2", *CONTROLS)} <= set(result.table)
    assert list(result.plots()) == ["controls.x", "loss.x", "controls.y", "loss.y"]


def test_the_figures_show_the_tables_numbers_and_the_report_keeps_text_as_text(concluded, tmp_path):
    result = concluded()
    seeds, means = result.plot("spread").axes[0].lines[:2]
    assert seeds.get_xdata()[:5].tolist() == GAINS[:5]
    assert means.get_xdata() == pytest.approx([0.4, 0.6])
    controls, models = result.plot("loss").axes[0].lines[:2]
    assert models.get_xdata() == pytest.approx([0.9, 0.8, 0.1])
    assert models.get_ydata() == pytest.approx([0.18, 0.16, 0.02])
    assert controls.get_ydata() == pytest.approx([0.2] * 3)
    page = result.save(tmp_path / "out").read_text()
    assert "&lt;b&gt;" in page and "<b>" not in page


def test_any_score_that_has_controls_is_shown_beside_them(tiny):
    plan = replace(read_plan(tiny, {"seed": [0]}), document={"lowest": "switch.delay"})
    line = {"delay": 3.0, "untrained_delay": 4.0, "r2": 0.5, "untrained_r2": 0.4}
    part = {"summary": "", "warnings": [], "site": "a", "sites": {"a": line}}
    result = conclude(plan, Path(), {"seed=0": {"switch": part}}, {})
    assert result.spread["untrained"].tolist() == [4.0] and "4.0000 (untrained)" in result.summary
    assert result.plot().axes[0].lines[2].get_xdata().tolist() == [4.0]


def test_a_sweep_with_no_finished_cell_says_so(tiny):
    plan = read_plan(tiny, {"seed": [0]})
    result = conclude(plan, Path(), {}, {"seed=0": Outcome("No luck.")})
    assert result.best is None and "0 of 1 cells finished" in repr(result)
    with pytest.raises(pk.ProbekitError, match="No cell"):
        result.plot()


@pytest.mark.parametrize(
    ("sections", "columns"),
    [
        (
            {"fit_hmm": {"n_states": 2, "method": "baum_welch", "n_sequences": 60, "length": 12}},
            ["fit_hmm.loss", "fit_hmm.baseline.bigram"],
        ),
        (
            {"compare": {}, "intervene": {"trials": 50}, "switch": {"trials": 50}},
            ["compare.final.cka", "compare.final.untrained_cka", "intervene.site", "switch.site"],
        ),
    ],
)
def test_the_table_reads_what_other_analyses_record(tiny, tmp_path, monkeypatch, sections, columns):
    monkeypatch.setattr(report, "_save_figures", lambda *arguments: [])
    mixture = {"components": ["mess3", "mess3:x=0.4"]}
    plan = read_plan(tiny, {"seed": [0]}, {"process": mixture} | sections)
    record = run_task(plan.cells[0].task, tmp_path / "run")
    table = conclude(plan, Path(), {"seed=0": record}, {}).table
    assert table[columns].notna().all(axis=None)
