"""Tables for a paper."""

import io
import shutil
import subprocess
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

from probekit.errors import ProbekitError
from probekit.reporting.export import latex_text
from probekit.reporting.result import Result
from probekit.reporting.tables import format_column

AWKWARD = ["=1+1", r"\input{x} 5% & $a_b^c$ #~", "[a]*", "*é中ζ²\n\n<|>", 'a--b, "c"']


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Scores(Result):
    key, title = "scores", "Scores"
    other: pd.DataFrame

    def shown_table(self):
        return self.table[["r2", "p_value"]].rename(columns={"p_value": "p"})

    def plots(self):
        return {}

    def record(self):
        return {}


@pytest.fixture
def scores():
    columns = {"r2": [0.99991, 0.9993], "p_value": [1e-9, np.nan], "gain": [-0.25, 0.5]}
    table = pd.DataFrame(columns | {"ok": [True, False]}, pd.Index(["a_0", "b"], name="site"))
    other = pd.DataFrame(dict.fromkeys(AWKWARD, AWKWARD), pd.Index(AWKWARD, name="@key"))
    return Scores(summary="Fine.", table=table, other=other, settings={})


@pytest.mark.parametrize(
    ("cells", "texts"),
    [
        ([0.99991, 0.9993, np.nan], ["0.999910", "0.999300", "n/a"]),
        ([0.02, 0.00031], ["0.02000", "0.00031"]),
        ([0.5, 1e-12], ["0.5000", "1.0e-12"]),
        ([3e-4, 2e-6], ["3.0e-04", "2.0e-06"]),
        ([0.5, -2e-6, -0.0003], ["0.5000", "0.0000", "-0.0003"]),
        ([27.5, 3.25], ["27.50", "3.25"]),
        ([120.0, 4500.2], ["120", "4500"]),
        ([3, True, "x", None, np.inf], ["3", "yes", "x", "n/a", "inf"]),
    ],
)
def test_a_column_has_one_number_of_decimals(cells, texts):
    assert format_column(cells) == texts


def test_the_printed_table_and_the_latex_have_the_same_digits(scores):
    assert "0.999300" in repr(scores)
    assert [" ".join(line.split()) for line in scores.to_latex().splitlines()] == [
        r"\begin{tabular}{lrr}",
        r"\toprule",
        r"site & r2 & p \\",
        r"\midrule",
        r"a\_0 & $0.999910$ & $1.0 \times 10^{-9}$ \\",
        r"b & $0.999300$ & n/a \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


def test_csv_reads_back_with_its_numbers_and_runs_no_formula(scores):
    pd.testing.assert_frame_equal(
        pd.read_csv(io.StringIO(scores.to_csv()), index_col=0), scores.table
    )
    read = pd.read_csv(io.StringIO(scores.to_csv(table="other")), index_col=0)
    assert read.index.name == "'@key"
    assert list(read.index) == list(read.columns) == list(read.iloc[:, 1])
    assert list(read.index) == ["'=1+1", *AWKWARD[1:]]


def test_columns_are_chosen_and_renamed_and_mistakes_are_refused(scores, tmp_path):
    text = scores.to_csv(tmp_path / "t.csv", columns={"gain": "Gain", "p": "p"}, digits=1)
    assert text == (tmp_path / "t.csv").read_text() == "site,Gain,p\na_0,-0.2,1.0e-09\nb,0.5,\n"
    for options, words in [
        ({"path": tmp_path / "t.csv"}, "overwrite=True"),
        ({"columns": ["gian"]}, "gain"),
        ({"table": "summary"}, "other"),
        ({"digits": -1}, "digits"),
        ({"label": "a}b"}, "label"),
    ]:
        with pytest.raises(ProbekitError, match=words):
            scores.to_latex(**options)


def test_text_stays_text_in_latex():
    assert latex_text(r"\x{1} 5%") == r"\textbackslash{}x\{1\} 5\%"
    assert latex_text("[é中ζ a--b") == r"{[}\'{e}{[}U+4E2D{]}$\zeta$ a-{}-b"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles_with_booktabs_alone(scores, tmp_path):
    every_character = "".join(map(chr, [*range(0x400), *range(0x2000, 0x2270)]))
    body = scores.to_latex(caption=AWKWARD[1], label="tab:a_b") + scores.to_latex(table="other")
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}"
        + f"{body}\n{latex_text(every_character)}\n\\end{{document}}"
    )
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-2000:]
