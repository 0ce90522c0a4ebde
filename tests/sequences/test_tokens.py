import numpy as np
import pytest

import probekit as pk
from probekit.data.tokens import as_sequences


def read(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    return pk.read_sequences(tmp_path / name)


def listed(data, symbols):
    return [sequence.tolist() for sequence in as_sequences(data, symbols)]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (np.array([[0, 1], [1, 1]]), [[0, 1], [1, 1]]),
        ([[0, 1], [], [1]], [[0, 1], [1]]),
        ([0, 1, 1], [[0, 1, 1]]),
        ("abb", [[0, 1, 1]]),
        (["ab", "b"], [[0, 1], [1]]),
        ([["b", "a"]], [[1, 0]]),
    ],
)
def test_data_comes_in_many_shapes(data, expected):
    assert listed(data, "ab") == expected


@pytest.mark.parametrize("data", [[], [[]], 3, [[0], 1], [[[0]]], [[0, 2]], "abc"])
def test_bad_data_is_refused(data):
    with pytest.raises(pk.ProbekitError):
        as_sequences(data, "ab")


@pytest.mark.parametrize(
    ("content", "symbols", "expected"),
    [
        ("rain sun sun", ["sun", "fog", "rain"], [2, 0, 0]),
        ("1 2 2", ["1", "2", "3"], [0, 1, 1]),
        ("0 1 1", ["1", "0"], [1, 0, 0]),
        ("0 2 2", ["sun", "fog", "rain"], [0, 2, 2]),
        ("0 5 5", pk.group("S3").symbols, [0, 5, 5]),
        ("021 210 210", pk.group("S3").symbols, [1, 5, 5]),
    ],
)
def test_a_file_read_alone_follows_the_alphabet_it_meets(tmp_path, content, symbols, expected):
    assert listed(read(tmp_path, "s.txt", content), symbols) == [expected]


@pytest.mark.parametrize(
    ("name", "content", "symbols", "message"),
    [
        ("s.txt", "a b b\nb c a", ["a", "b"], "Sequence 1: Symbol 'c' at position 1"),
        ("s.txt", "a b b", ["0", "1"], "Symbol 'a'"),
        ("s.txt", "0 1 3", ["a", "b", "c"], "Symbol '3' at position 2"),
        ("s.txt", "1 0 2", ["1", "2", "3"], "Symbol '0' at position 1"),
        ("s.json", "[1, 2, 2]", ["1", "2", "3"], "could be tokens, or names"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(tmp_path, name, content, symbols, message):
    sequences = read(tmp_path, name, content)
    with pytest.raises(pk.ProbekitError, match=message):
        as_sequences(sequences, symbols)
