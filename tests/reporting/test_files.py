import csv
import json

import numpy as np
import pandas as pd
import pytest

import probekit as pk
from probekit.files import read_text, write_csv, write_file
from probekit.reporting.record import results_json
from probekit.reporting.tables import format_cell


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("é 1\r\n0 2\r".encode(encoding))
    assert read_text(tmp_path / "a.txt", 1000) == "é 1\n0 2\n"


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16-be", "utf-32"])
def test_another_encoding_is_refused(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("é 1".encode(encoding))
    with pytest.raises(pk.ProbekitError, match="Save it as UTF-8"):
        read_text(tmp_path / "a.txt", 1000)


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path = write_file(tmp_path / "a.txt", "old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(pk.ProbekitError, match="No space left"):
        write_file(path, "new")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_spreadsheet_runs_no_name_as_a_formula(tmp_path):
    table = pd.DataFrame({"=a": [-1.5], "b": ["@x"]}, pd.Index(["+1"], name="site"))
    lines = write_csv(tmp_path / "t.csv", table).read_text().splitlines()
    assert list(csv.reader(lines)) == [["site", "'=a", "b"], ["'+1", "-1.5", "'@x"]]


def test_a_carriage_return_stays_in_its_cell(tmp_path):
    table = pd.DataFrame({"site": ["a\r=1+1"], "r2": [np.nan]})
    with write_csv(tmp_path / "t.csv", table).open(newline="") as file:
        assert list(csv.reader(file)) == [["site", "r2"], ["a\r=1+1", ""]]


def test_missing_figures_are_null():
    text = results_json({"a": [np.nan, pd.NA, np.float32(0.5), np.True_]})
    assert json.loads(text)["a"] == [None, None, 0.5, True]


@pytest.mark.parametrize(
    ("value", "text"), [(0.99996, "0.999960"), (0.5, "0.5000"), (3e-5, "3.0e-05"), (pd.NA, "n/a")]
)
def test_a_score_short_of_one_is_not_shown_as_one(value, text):
    assert format_cell(value) == text
