"""The table, the spread and the best cell, from results whose answers are known."""

from dataclasses import replace
from pathlib import Path

import pytest
from scipy import stats

import probekit as pk
from probekit.reporting import report
from probekit.runs.run import run_task
from probekit.runs.sweeps.grid import read_plan
from probekit.runs.sweeps.summary import conclude
from probekit.runs.sweeps.workers import Outcome
from probekit.runs.task import find_task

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
    assert "0.9800 at b, against shuffled 0.8000, untrained 0.8000" in result.summary
    assert "best of 5 is optimistic" in result.summary
    assert "best mean is 0.6000, for <b> (2 seeds" in result.summary
    assert "1 failed" in result.warnings[0]
    assert "5 of the cells were probed by an earlier release" in result.warnings[1]
    assert result.shown_table()["supported"].tolist() == [2, 2]


def judged(site, **sites):
    """A probe that leads with `site`, from each site's R² and verdict."""
    lines = {
        name: {"r2": r2, **dict.fromkeys(CONTROLS, 0.1), "gain": r2 - 0.1, "verdict": verdict}
        | {"supported": verdict == "held"}
        for name, (r2, verdict) in sites.items()
    }
    found = {"site": site, "sites": lines, "verdict": lines[site]["verdict"]}
    return {"probe": record(0)["probe"] | found}


@pytest.fixture
def two_models(tiny):
    models = [{"kind": "gru", "d_model": 8}, {"kind": "transformer", "n_layers": 2}]
    plan = read_plan(tiny, {"model": models, "seed": range(3)})
    records = [
        *(judged("last", last=(r2, "held"), concat=(0.99, "held")) for r2 in (0.9, 0.92, 0.97)),
        judged("concat", last=(0.2, "not_learned"), concat=(0.5, "held")),
        judged("last", last=(0.4, "held"), concat=(0.6, "held")),
        judged("last", last=(0.45, "held"), concat=(0.7, "held")),
    ]
    by_cell = dict(zip((cell.name for cell in plan.cells), records, strict=True))
    return conclude(replace(plan, document={"highest": "probe.r2"}), Path(), by_cell, {})


def test_a_settings_line_is_about_one_site_whichever_its_seeds_lead_with(two_models):
    assert two_models.table["probe.r2"].tolist()[3:] == [0.5, 0.4, 0.45]
    assert two_models.spread["site"].tolist() == ["last", "concat"]
    assert two_models.spread["mean probe.r2"].tolist() == pytest.approx([0.93, 0.6])
    assert two_models.plot().axes[0].lines[0].get_xdata().tolist()[3:] == [0.5, 0.6, 0.7]
    assert "for 2 cells is not the one in the cell's own line" in two_models.summary
    line = two_models.by_site.loc["transformer", "last"]
    assert line["verdict"] == "2 held, 1 not_learned"
    assert two_models.verdicts["held"].to_dict() == {"gru": 3, "transformer": 3}
    assert [line["r2"], line["sd"], line["n-gram"]] == pytest.approx([0.35, 0.0175**0.5, 0.1])


def steered(**closed):
    """An intervention, from the share that steering closes on each prediction."""
    effects = {
        p: {"closed": c, "random_closed": c / 10, "used": c >= 0.5} for p, c in closed.items()
    }
    own = "later" if closed["later"] >= 0.5 > closed["next"] else "next"
    part = {"summary": "", "warnings": [], "site": "a"}
    part["sites"] = {"a": {"beliefs": {"prediction": own, **effects[own]}}}
    part["by_prediction"] = {f"a/beliefs/{name}": line for name, line in effects.items()}
    return {"intervene": part}


def test_an_effect_is_averaged_and_subtracted_on_one_named_prediction(tiny):
    score = "intervene.beliefs.closed"
    plan = read_plan(tiny, {"process.x": [0.1, 0.2], "seed": range(2)})
    pairs = zip(plan.cells, [(0.6, 0.9), (0.1, 0.8), (0.5, 0.6), (0.7, 0.4)], strict=True)
    records = {cell.name: steered(next=a, later=b + 0.1) for cell, (a, b) in pairs}
    result = conclude(replace(plan, document={"highest": score}), Path(), records, {})
    assert result.table[score].tolist() == [0.6, 0.9, 0.5, 0.7]
    assert result.best == result.table.index[0]
    assert result.spread[f"mean {score}"].tolist() == pytest.approx([0.95, 0.6])
    assert result.spread["random"].tolist() == pytest.approx([0.095, 0.06])
    assert result.shown_table()["prediction"].tolist() == ["later", "later"]
    line = result.difference().loc[score]
    assert (line["difference"], line["prediction"]) == (pytest.approx(0.35), "later")
    assert "(later prediction)" in result.plot().axes[0].get_xlabel()


def test_settings_go_by_name_and_lead_with_their_verdict(two_models):
    assert two_models.summary.startswith("Held: gru (3 seeds); transformer (3 seeds).")
    assert two_models.to_latex().splitlines()[2].split()[:5:2] == ["setting", "verdict", "site"]
    labels = [label.get_text() for label in two_models.plot().axes[0].get_yticklabels()]
    assert labels == ["gru\nheld\nlast", "transformer\nheld\nconcat"]
    assert two_models.spread.index[0] == two_models.table["model"].iloc[0]
    assert two_models.to_csv(table="by_site").splitlines()[1].startswith("gru,last,held,3,0.93")


@pytest.mark.parametrize(
    ("grid", "names"),
    [
        (
            {"model": [{"kind": "gru", "d_model": 8}, {"kind": "gru"}, {"kind": "tanh"}]},
            ["gru d_model=8", "gru", "tanh"],
        ),
        ({"process.x": [0.1, 0.2], "model.kind": ["gru"]}, ["x=0.1", "x=0.2"]),
        ({"data.path": ["/a/x.txt", "/a/y.txt"]}, ["x.txt", "y.txt"]),
        ({"data.path": ["/a/x.txt", "/b/x.txt"]}, ['path="/a/x.txt"', 'path="/b/x.txt"']),
        ({"settings": {"Usual": {}, "Wide": {"model.d_model": 9}}}, ["Usual", "Wide"]),
    ],
)
def test_a_name_holds_what_tells_its_setting_apart(tiny, grid, names):
    plan = read_plan(tiny, grid)
    result = conclude(plan, Path(), {cell.name: record(0.5) for cell in plan.cells}, {})
    assert result.shown_table().index.tolist() == names
    assert result.untested == ("difference",)


def test_an_export_keeps_the_grids_values_and_takes_either_name_of_a_column(tiny):
    key = "train.learning_rate"
    plan = read_plan(tiny, {key: [0.00125, 0.01], "seed": range(2)})
    records = {cell.name: record(0.3 + cell.values["seed"] / 3) for cell in plan.cells}
    result = conclude(plan, Path(), records, {})
    assert ",0.00125,0," in result.to_csv()
    assert "$0.00125$ & $0.63$" in result.to_latex(columns={key: "r", "probe.gain": "g"}, digits=2)
    assert result.to_csv(columns=["sd"]).splitlines()[1] == "learning_rate=0.00125,0.2357"
    without_probe = conclude(plan, Path(), dict.fromkeys(records, steered(next=1, later=1)), {})
    with pytest.raises(pk.ProbekitError, match="empty"):
        without_probe.to_latex(table="by_site")


def test_a_difference_has_welchs_interval(two_models, concluded):
    test = stats.ttest_ind([0.9, 0.92, 0.97], [0.5, 0.6, 0.7], equal_var=False)
    low, high = test.confidence_interval()
    assert two_models.difference().loc["probe.r2"].tolist() == pytest.approx(
        [0.93, 0.6, 0.33, low, high]
    )
    backwards = two_models.difference("transformer")
    assert backwards.at["probe.r2", "low"] == pytest.approx(-high)
    assert backwards.loc["probe.untrained_r2", ["low", "high"]].isna().all()
    assert [two_models.checks[0].passed, concluded().checks[0].passed] == [True, False]
    with pytest.raises(pk.ProbekitError, match="Did you mean 'gru'"):
        two_models.difference("GRU")
    with pytest.raises(pk.ProbekitError, match="two different settings"):
        two_models.difference("gru", "gru")


def test_probing_a_model_again_does_not_narrow_the_interval(tiny):
    def interval(probe_seeds):
        plan = read_plan(tiny, {"process.x": [0.1, 0.2], "probe.seed": probe_seeds, "seed": [0, 1]})
        gains = {c.name: c.values["process.x"] + c.values["seed"] / 2 for c in plan.cells}
        result = conclude(plan, Path(), {name: record(gain) for name, gain in gains.items()}, {})
        return result.difference().iloc[0].tolist()

    assert interval([0, 1, 2]) == pytest.approx(interval([0]))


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
    with pytest.raises(pk.ProbekitError, match="nothing to draw"):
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


def test_the_manuals_page_goes_from_its_sweep_to_a_table_and_a_figure(tmp_path, monkeypatch):
    def without_training(name):
        plan = read_plan(name)
        records = {c.name: judged("a", a=(0.5 + 0.1 * c.task["seed"], "held")) for c in plan.cells}
        return conclude(plan, Path(), records, {})

    page = (Path(__file__).parents[2] / "docs" / "sweeps.md").read_text("utf-8")
    monkeypatch.setattr(pk, "sweep", without_training)
    monkeypatch.chdir(tmp_path)
    exec(page.partition("```py\n")[2].partition("```")[0], {})
    assert "Transformer & held" in Path("table.tex").read_text()
    assert Path("figure.pdf").read_bytes().startswith(b"%PDF")
    assert find_task("gru-or-transformer", "sweeps").read_text().partition("\n")[2] in page
