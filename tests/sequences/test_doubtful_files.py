"""Files that have a plausible wrong reading are read rightly, or refused until it is settled."""

import gzip
import json

import numpy as np
import pytest

import probekit as pk
from probekit.data.readers import tables

pytestmark = pytest.mark.filterwarnings("ignore::probekit.ProbekitWarning")

DRAWS = np.random.default_rng(0).integers(3, size=60).tolist()
WORDS = [["sun", "rain", "fog"][k] for k in DRAWS]
LONG = "".join(f"{k // 10},{k % 10},{token}\n" for k, token in enumerate(DRAWS))


def read(tmp_path, name, content, **options):
    if isinstance(content, dict):
        np.savez(tmp_path / name, **content)
    else:
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    found = pk.read_sequences(tmp_path / name, **options)
    return [[found.symbols[token] for token in row] for row in found.tokens]


@pytest.mark.parametrize(
    ("name", "content", "message", "options", "expected"),
    [
        ("s.csv", "1,1,-1\n1,-1,-1", "a symbol", {"symbols": ["1", "-1"]}, "1 1 -1/1 -1 -1"),
        ("s.csv", "-1,0,1\n1,1,0", "starts", {"symbols": "01"}, "0 1/1 1 0"),
        ("s.txt", "a|b|a\nb|b", r"separator='\|'", {"separator": "|"}, "a b a/b b"),
        ("s.txt", "a - b - a\nb - b", "separator='-'", {"separator": "-"}, "a b a/b b"),
        ("s.json", '["a-b-a", "b-b"]', "separator='-'", {"separator": "-"}, "a b a/b b"),
        ("s.txt", "3-1\n2-2", "unit='character'", {"unit": "character"}, "3 - 1/2 - 2"),
        ("s.dat", "0 1\n1 1", "format=", {"format": "text"}, "0 1/1 1"),
        ("s.txt", ">a\nACAC\n>b\nCCAA", "'fasta'", {"format": "fasta"}, "A C A C/C C A A"),
        ("s.txt", "My first run\n\na b a\nb a", "skip_rows=1", {"skip_rows": 1}, "a b a/b a"),
        ("s.txt", "My first run\n0110\n0101", "skip_rows=", {"skip_rows": 1}, "0 1 1 0/0 1 0 1"),
        ("s.csv", "walks\n0 1 1\n1 0", "column=", {"column": "Walks"}, "0 1 1/1 0"),
        ("s.csv", "0\n1\n1\n0", "skip_rows=0", {"skip_rows": 0}, "0 1 1 0"),
        ("s.csv", "seq1,seq2\n0,1\n1,1", "column=", {"column": "seq2"}, "1 1"),
        ("s.csv", "h,token\n1,a\n1,b\n0,a", "group=''", {"column": "token", "group": ""}, "a b a"),
        (
            "s.csv", "who,day,trial,x\na,1,1,L\na,1,2,R\na,2,1,R", "group=",
            {"column": "x", "group": ["who", "day"]}, "L R/R",
        ),
        (
            "s.txt", "\n".join([*WORDS, "1,000"]), "unit='line'", {"unit": "line"},
            " ".join([*WORDS, "1,000"]),
        ),
    ],
)  # fmt: skip
def test_the_option_that_a_refusal_names_settles_it(
    tmp_path, name, content, message, options, expected
):
    with pytest.raises(pk.ProbekitError, match=message):
        read(tmp_path, name, content)
    assert read(tmp_path, name, content, **options) == [row.split() for row in expected.split("/")]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("s.csv", LONG, {}, "one token a row"),
        ("s.csv", "who,when,what\n" + LONG, {}, "when.*column=.*group="),
        ("s.json", json.dumps([[k // 10, t] for k, t in enumerate(DRAWS)]), {}, "one token a row"),
        ("s.txt", "".join(f"{w} {w.upper()[:2]}\n" for w in WORDS), {}, "one token a row"),
        ("s.txt", "\n".join(["rains", *WORDS]), {"unit": "word"}, "title or a header"),
        ("s.csv", "g,trial,x\n1,2,a\n1,1,b", {"column": "x", "group": "g"}, "goes back.*line 3"),
        ("s.csv", "g,x\n1,a\n1,\n1,b", {"column": "x", "group": "g"}, "'x' is empty in line 3"),
        ("s.csv", "g,x\n1,a\n,b", {"column": "x", "group": "g"}, "'g' is empty in line 3"),
        ("s.csv", "who,x\n1,a", {"column": "x", "group": "whom"}, "Did you mean 'who'"),
        ("s.csv", "g,x\n1,a\nn/a,b", {"column": "x", "group": "g"}, "'n/a' in line 3"),
        ("s.csv", "g,x\n1,a\nl,b\n1,a", {"column": "x", "group": "g"}, "'l' in line 3"),
        ("s.csv", "so\n,\nso\nso", {"unit": "word"}, "only a comma"),
        ("s.csv", "NaN,1,0\n1,1,0", {}, "only at the starts"),
        ("s.csv", "g,x\n1,a", {"group": "g"}, "needs column="),
        ("s.txt", "['a' 'b' ... 'b' 'a']", {}, "shortened"),
        ("s.json", "[[1, -100, 0], [0, 1, 1]]", {}, "masked"),
        ("s.npz", {"tokens": np.eye(3)[DRAWS]}, {}, "one-hot"),
        ("s.npz", {"tokens": [[1, 2, 0], [2, 1, 1]], "mask": [[0, 0, 1], [0, 0, 0]]}, {}, "be 1"),
        ("s.npz", {"tokens": [[1, 2, 0]], "mask": [1, 1]}, {}, "shape of the tokens"),
        ("s.npz", {"tokens": [[1, 2, 0]], "lengths": [4]}, {}, "lengths must"),
        ("s.npz", {"tokens": [[0, 0, 1, 2], [0, 2, 1, 1]], "lengths": [2, 3]}, {}, "at the start"),
        ("s.fastq", "@a\nACGT\n+\nII", {}, "not whole FASTQ"),
        ("s.fasta", "ACGT\n>a\nAC", {}, ">name"),
        ("s.xlsx", b"PK\3\4", {}, "spreadsheet"),
        ("s.csv", b"PK\3\4\0", {}, "not text"),
        ("s.dat", "0 1 1", {}, "format=.*text, csv"),
        ("s.txt", "0 1 1", {"format": "xml"}, "Unknown format"),
        ("s.csv", 'g,x\n1,"\n1,a\n1,"', {"column": "x", "group": "g"}, "several lines"),
        ("s.tsv", 'text\tn\n"a b\nc"\t1', {}, "Line 2 ends inside a quote"),
        ("s.csv.gz", gzip.compress(b"0,1,1" * 50, mtime=0)[:-9], {}, "not a whole .gz"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_an_implausible_reading_is_refused(tmp_path, name, content, options, message):
    with pytest.raises(pk.ProbekitError, match=message):
        read(tmp_path, name, content, **options)


def test_a_word_a_line_keeps_its_punctuation(tmp_path):
    rows = [["so", ",", "it", "rained", ";", '"', "so", '"'], ["it", "rained,", "#", "so", "."]]
    content = "\n\n".join("\n".join(row) for row in rows)
    for unit in ("word", "line"):
        assert read(tmp_path, "s.txt", content, unit=unit) == rows


def test_brackets_can_be_symbols(tmp_path):
    assert read(tmp_path, "s.json", '["( ( ) )", "( )"]') == [list("(())"), list("()")]


def test_every_word_in_order_is_no_long_table(tmp_path):
    rows = [list(f"{k:04b}") for k in range(16)]
    assert read(tmp_path, "s.txt", "\n".join(map(" ".join, rows))) == rows


def test_a_table_of_modular_sums_is_no_long_table(tmp_path):
    rows = [[str(a), str(b), str((a + b) % 113)] for a in range(113) for b in range(113)]
    assert read(tmp_path, "s.txt", "\n".join(map(" ".join, rows))) == rows


def test_a_word_that_occurs_once_gets_a_notice(tmp_path):
    with pytest.warns(pk.ProbekitWarning, match="'rian' occurs only once"):
        read(tmp_path, "s.txt", " ".join([*WORDS, "rian"]))


def test_a_lone_blank_row_among_tokens_gets_a_notice(tmp_path):
    with pytest.warns(pk.ProbekitWarning, match="above line 5"):
        assert read(tmp_path, "s.csv", "token\na\nb\n\nb\na") == [["a", "b"], ["b", "a"]]


def test_soft_masked_letters_are_the_same_bases(tmp_path):
    with pytest.warns(pk.ProbekitWarning, match="capitals"):
        assert read(tmp_path, "s.fa", ">a\nACgt\n") == [list("ACGT")]
    assert read(tmp_path, "s.fa", ">a\nACgt\n", symbols="ACGTacgt") == [list("ACgt")]


def test_padding_with_a_symbol_gets_a_notice(tmp_path):
    rows = [[1, 2, 1, 2, 2, 1][: 2 + k % 5] + [0] * (4 - k % 5) for k in range(20)]
    with pytest.warns(pk.ProbekitWarning, match="'0' occurs only at the ends"):
        read(tmp_path, "s.json", json.dumps(rows))


def test_millions_of_lines_can_be_one_sequence(tmp_path):
    (tmp_path / "s.txt").write_text("0\n1\n1\n" * 700_000)
    [tokens] = pk.read_sequences(tmp_path / "s.txt").tokens
    assert np.array_equal(tokens, np.tile([0, 1, 1], 700_000))


def test_a_gz_is_refused_by_its_unpacked_size(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_TEXT_BYTES", 1_000_000)
    with pytest.raises(pk.ProbekitError, match="unpacks to more than the limit of 1 MB"):
        read(tmp_path, "s.txt.gz", gzip.compress(b"0 " * 500_001))
