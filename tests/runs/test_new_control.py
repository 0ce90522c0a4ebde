"""The control in CONTRIBUTING.md is one class and one line, and then appears everywhere."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import probekit as pk
from probekit.evidence.controls import CONTROLS
from probekit.reporting import report

GUIDE = (Path(__file__).parents[2] / "CONTRIBUTING.md").read_text("utf-8")


@pytest.fixture(autouse=True)
def first_token(monkeypatch):
    names = {"np": np}
    exec(re.search(r"## Add a control.*?```python\n(.*?)```", GUIDE, re.DOTALL)[1], names)
    monkeypatch.setattr(report, "_save_figures", lambda *arguments: [])  # it takes seconds
    CONTROLS.append(names["FirstToken"]())  # in place, since modules import the list by name
    yield
    CONTROLS.pop()


def drawn(figure):
    (line,) = (line for line in figure.axes[0].lines if line.get_label() == "opening")
    return line.get_xdata()


def test_it_is_in_a_probes_tables_figure_and_report(tmp_path):
    def start(tokens):
        return np.broadcast_to(tokens[:, :1] ** 2.0, tokens.shape)

    model = pk.recurrent(pk.mess3(), "tanh", d_model=4)
    result = pk.probe(model, pk.mess3(), target=start, length=7, progress=False)
    assert result.table["opening_r2"].min() > 0.999  # the first token fixes this target
    assert result.shown_table()["opening"].equals(result.table["opening_r2"])
    assert " opening " in repr(result) and "& opening" in result.to_latex()
    assert len(drawn(result.plot("sites"))) == len(result.table)
    page = result.save(tmp_path).read_text("utf-8")
    assert ">opening</th>" in page and "the start gives away" in page


def test_it_is_in_a_sweeps_tables_figure_and_report(tiny, tmp_path, cells_in_this_process):
    options = {"overrides": {"probe.length": 5}, "workers": 1, "progress": False}
    result = pk.sweep(tiny, {"seed": [0, 1]}, folder=tmp_path / "out", **options)
    mean = pytest.approx([pd.read_csv(tmp_path / "out/table.csv")["probe.opening_r2"].mean()])
    for table in (result.spread, result.shown_table(), result.by_site):
        assert table["opening"].tolist() == mean
    assert drawn(result.plot("controls")).tolist() == mean
    assert ">opening</th>" in (tmp_path / "out/report.html").read_text("utf-8")
