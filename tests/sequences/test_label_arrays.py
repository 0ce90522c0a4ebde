"""Labels in every form that users hold them."""

import numpy as np
import pandas as pd
import pytest
import torch

from probekit.data.labels import read_labels
from probekit.errors import ProbekitError

LENGTHS = np.array([3, 2])


def read(given, lengths=LENGTHS, per_row=False):
    labels = read_labels("labels", given, lengths, per_row)
    return np.where(labels.known, labels.values.astype(object), None).tolist(), labels.values.dtype


@pytest.mark.parametrize(
    "given",
    [
        [[0, None, 2], [1, 0]],
        [[0, np.nan, 2], [1, 0, -1]],
        np.array([[0, -100, 2], [1, 0, 0]]),
        np.array([[0, -100, 2, -100], [1, 0, -100, -100]]),
        np.ma.masked_equal([[0, 9, 2], [1, 0, 9]], 9),
        torch.tensor([[0, -100, 2], [1, 0, -100]]),
        [torch.tensor([0, -100, 2]), np.array([1, 0])],
        pd.Series([[0, None, 2], [1, 0]], index=[7, 3]),
        pd.DataFrame([[0, None, 2], [1, 0, None]], dtype="Int64"),
        [pd.Series([0, None, 2], dtype="Int64"), pd.Categorical([1, 0])],
    ],
)
def test_whole_numbers_with_a_gap(given):
    assert read(given) == ([0, None, 2, 1, 0], np.int64)


@pytest.mark.parametrize(
    "given",
    [
        ["a", None, "b"],
        ["a", -100, "b"],
        pd.Series(["a", np.nan, "b"]),
        pd.Series(["a", None, "b"], dtype="category"),
        np.ma.masked_equal(np.array([b"a", b"", b"b"]), b""),
    ],
)
def test_strings_with_a_gap(given):
    assert read(given, np.ones(3, int), per_row=True)[0] == ["a", None, "b"]


def test_minus_100_is_a_gap_unless_the_values_reach_that_far():
    assert read([[0.5, -100.0, 2], [1, 0]])[0][1] is None
    assert read([[-90, -100, 2], [1, 0]])[0][1] == -100


def test_a_string_is_a_label_for_each_character():
    assert read(["BIO", "OB"])[0] == list("BIOOB")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([0, 1], "2 sequences of up to 3 tokens"),
        (np.zeros((3, 2), int), r"shape \[3, 2\]"),
        (np.zeros((2, 3, 2, 2), int), r"shape \[2, 3, 2, 2\]"),
        ([[0, 1, 2], [1]], "Sequence 1 has 2 tokens and 1 labels"),
        (np.zeros((2, 4), int), "Sequence 0 has 3 tokens and 4 labels"),
        ("labels.csv", "type str"),
    ],
)
def test_the_wrong_shape_is_refused(given, message):
    with pytest.raises(ProbekitError, match=message):
        read(given)


def test_labels_padded_at_the_start_are_refused():
    with pytest.raises(ProbekitError, match="padding goes at the end"):
        read([[0, 1, 2], [-100, -100, 1], [-100, 1, 0]], np.array([3, 1, 2]))


@pytest.mark.parametrize(
    "given",
    [
        [[0, 0, 1, 1], [-100, 0, 1, 1], [-100, -100, 0, 1]],
        [[0, 2, 1, 1], [0, 2, 1, 1], [0, 0, 1, 1]],
        [[None, 1, None, None], [None, 0, None, None], [None, None, None, None]],
    ],
)
def test_padding_that_could_be_at_either_end_is_refused(given):
    with pytest.raises(ProbekitError, match="not clear which are spare"):
        read(given, np.array([4, 3, 2]))


def test_a_label_at_each_last_token_shows_that_the_padding_follows():
    given = np.where(np.arange(5) == [[4], [3], [2]], 1, -100)
    found = read(given, np.array([5, 4, 3]))[0]
    assert [cell for cell, label in enumerate(found) if label] == [4, 8, 11]


def test_minus_100_is_a_gap_after_numpy_has_made_it_a_string():
    labels = read_labels("tags", np.array([["noun", -100, "verb"]]), np.array([3]), per_row=False)
    assert labels.known.tolist() == [True, False, True]


def test_dozens_of_whole_numbers_could_be_classes_or_a_quantity():
    def of(values):
        return read_labels("y", values, np.ones(len(values), int), per_row=True)

    assert of(np.arange(100) % 17).are_classes("y") and not of(np.arange(100.0)).are_classes("y")
    with pytest.raises(ProbekitError, match=r"70 different.*classes=False"):
        of(np.arange(1950, 2020)).are_classes("year")
