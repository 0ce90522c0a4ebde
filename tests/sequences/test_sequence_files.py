import json
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest

import probekit as pk

pytestmark = pytest.mark.filterwarnings("ignore::probekit.ProbekitWarning")

RAGGED = [row[: 8 - k % 4] for k, row in enumerate(pk.mess3(0.3).sample(12, 8).tokens.tolist())]
ALPHABETS = {"numbers": "012", "letters": "ABC", "words": ["fog", "rain", "sun"]}
HEADER = [f"t{k}" for k in range(8)]


def table(rows, separator=",", end="\n"):
    return "".join(separator.join(row) + end for row in rows)


def frame(rows):
    return pd.DataFrame([dict(enumerate(row)) for row in rows])


LAYOUTS = {
    "spaces.txt": lambda rows: table(rows, "  "),
    "commas.txt": lambda rows: table(rows, ", "),
    "lists.txt": lambda rows: "".join(f"[{', '.join(row)}]\n" for row in rows),
    "title.txt": lambda rows: "Mess3 samples, run 2\n\nTokens\n" + table(rows, " "),
    "comment.txt": lambda rows: "# 0 1 2\n" + table(rows, " "),
    "fence.txt": lambda rows: "```\n" + table(rows, " ") + "```\n",
    "plain.csv": table,
    "tabs.tsv": lambda rows: table(rows, "\t"),
    "semicolons.csv": lambda rows: "sep=;\n" + table(rows, ";"),
    "trailing.csv": lambda rows: table(rows, end=",,\r\n") + ",,,\r\n",
    "blank.csv": lambda rows: "\n" + table(rows, end="\n \n"),
    "quoted.csv": lambda rows: table([[f'"{cell}"' for cell in row] for row in rows]),
    "header.csv": lambda rows: table([HEADER, *rows]),
    "title.csv": lambda rows: "Observed, in March\n;;\n" + table([HEADER, *rows], ";"),
    "one-name.csv": lambda rows: "sequence\n" + table(rows),
    "one-column.csv": lambda rows: "SEQUENCE\n" + table(rows, " "),
    "id.csv": lambda rows: table([["id", *HEADER], *([f"s{k}", *r] for k, r in enumerate(rows))]),
    "column.csv": lambda rows: "label,tokens\n" + "".join(f'x,"{",".join(r)}"\n' for r in rows),
    "pandas.csv": lambda rows: frame(rows).to_csv(),
    "pandas-bare.csv": lambda rows: frame(rows).to_csv(index=False),
    "lists.json": json.dumps,
    "object.json": lambda rows: json.dumps({"n": 12, "sequences": rows}, indent=1),
    "nested.json": lambda rows: json.dumps({"n": 12, "runs": [{"k": 1, "x": r} for r in rows]}),
    "strings.json": lambda rows: json.dumps([" ".join(row) for row in rows]),
    "lists.jsonl": lambda rows: "\n\n".join(map(json.dumps, rows)),
    "objects.jsonl": lambda rows: "\n".join(json.dumps({"id": 1, "tokens": r}) for r in rows),
}


def spelled(alphabet):
    return [[alphabet[token] for token in row] for row in RAGGED]


def write(path, content, encoding="utf-8"):
    path.write_bytes(content.encode(encoding))
    return path


def listed(path, **options):
    return [row.tolist() for row in pk.read_sequences(path, **options).tokens]


@pytest.mark.parametrize("alphabet", ALPHABETS.values(), ids=ALPHABETS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_sequences(tmp_path, layout, alphabet):
    path = write(tmp_path / layout, LAYOUTS[layout](spelled(alphabet)))
    assert listed(path) == listed(path, symbols=alphabet) == RAGGED
    assert pk.read_sequences(path).symbols == tuple(alphabet)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("layout", ["header.csv", "lists.json"])
def test_encodings_make_no_difference(tmp_path, layout, encoding):
    content = LAYOUTS[layout](spelled("abé"))
    assert listed(write(tmp_path / layout, content, encoding)) == RAGGED


@pytest.mark.parametrize("heading", ["", "sequence\n", "My first run\n\nsequence\n"])
@pytest.mark.parametrize("alphabet", ["012", "ABC"])
@pytest.mark.parametrize("name", ["s.txt", "s.csv"])
def test_lines_without_separators_are_characters(tmp_path, name, alphabet, heading):
    path = write(tmp_path / name, heading + table(spelled(alphabet), ""))
    assert listed(path) == listed(path, symbols=alphabet) == RAGGED
    assert listed(path, unit="character") == RAGGED


@pytest.mark.parametrize("alphabet", ALPHABETS.values(), ids=ALPHABETS)
@pytest.mark.parametrize("heading", ["", "token\n"])
def test_one_token_a_line_is_one_sequence(tmp_path, alphabet, heading):
    path = write(tmp_path / "s.csv", heading + table(spelled(alphabet), "\n"))
    expected = [np.concatenate(RAGGED).tolist()]
    assert listed(path, symbols=alphabet) == listed(path, unit="word") == expected


def test_numbers_as_numpy_and_pandas_write_them(tmp_path):
    tokens = np.array([row[:5] for row in RAGGED])
    np.savetxt(tmp_path / "a.txt", tokens, header="tokens")
    np.save(tmp_path / "b.npy", np.asfortranarray(tokens, dtype=">i2"))
    np.save(tmp_path / "c.npy", np.array(list("abc"))[tokens])
    np.savez(tmp_path / "d.npz", tokens=tokens, beliefs=np.zeros(3))
    for path in tmp_path.iterdir():
        assert listed(path) == tokens.tolist()
        assert pk.read_sequences(path).tokens[0].dtype == np.int64
    frame(RAGGED).to_csv(tmp_path / "ragged.csv")
    assert listed(tmp_path / "ragged.csv") == RAGGED


@pytest.mark.parametrize("filler", [-1, -100, np.nan])
def test_padding_adds_no_tokens(tmp_path, filler):
    np.save(tmp_path / "s.npy", [row + [filler] * (8 - len(row)) for row in RAGGED])
    with pytest.warns(pk.ProbekitWarning, match="pad"):
        assert listed(tmp_path / "s.npy") == RAGGED


def test_minus_one_in_mid_sequence_is_a_symbol(tmp_path):
    found = pk.read_sequences(write(tmp_path / "s.json", "[[1, -1, 1], [1, -1]]"))
    assert found.symbols == ("-1", "1")
    assert [row.tolist() for row in found.tokens] == [[1, 0, 1], [1, 0]]


def test_stored_symbols_name_the_tokens(tmp_path):
    np.savez(tmp_path / "s.npz", tokens=[[0, 1, 1]], symbols=["1", "0"])
    write(tmp_path / "s.json", '{"tokens": [[0, 1, 1]], "symbols": ["1", "0"]}')
    for path in tmp_path.iterdir():
        assert listed(path, symbols=["0", "1"]) == [[1, 0, 0]]


def test_prose_is_one_sequence_with_its_newlines(tmp_path):
    prose = "It rained, so we stayed.\n\n  Then, as it cleared, we left the house. We ran on.\n"
    path = write(tmp_path / "s.txt", prose.replace("\n", "\r\n"))
    found = pk.read_sequences(path, unit="text")
    assert ["".join(found.symbols[z] for z in row) for row in found.tokens] == [prose]
    assert list(map(len, listed(path, unit="word"))) == [5, 11]
    assert list(map(len, listed(path, unit="character"))) == [24, 52]
    with pytest.raises(pk.ProbekitError, match="unit='text'"):
        pk.read_sequences(path)


def test_what_is_skipped_or_doubtful_gets_a_notice(tmp_path):
    with pytest.warns(pk.ProbekitWarning, match="Skipped up to line 1"):
        listed(write(tmp_path / "s.csv", "t1,t2\n0,1\n1,1"))
    with pytest.warns(pk.ProbekitWarning, match="'Sun' and 'sun'"):
        listed(write(tmp_path / "s.csv", "sun,rain,sun\nSun,rain,rain"))


def test_options_settle_what_the_file_does_not(tmp_path):
    path = write(tmp_path / "s.csv", "0,1,2\n2,1,0\n1,1,2")
    assert listed(path, skip_rows=0) == [[0, 1, 2], [2, 1, 0], [1, 1, 2]]
    assert listed(path, skip_rows=1) == [[2, 1, 0], [1, 1, 2]]
    assert listed(write(path, "10\n11"), unit="word") == [[10, 11]]
    assert listed(path, unit="character") == [[1, 0], [1, 1]]
    assert listed(write(path, "a,b\n0 1,1 1 0\n0 0,1 0"), column="b") == [[1, 1, 0], [1, 0]]
    path = write(tmp_path / "s.jsonl", '{"x": [0, 1], "y": [1, 1]}')
    assert listed(path, column="y") == [[1, 1]]


def test_an_accent_typed_apart_is_the_same_symbol(tmp_path):
    assert listed(write(tmp_path / "s.txt", "caf\u00e9 tea cafe\u0301")) == [[0, 1, 0]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("s.csv", "0,1,2\n2,1,0\n1,1,2", "Line 1.*a header.*skip_rows=1"),
        ("s.csv", "a,b\nc,d", "title or a header"),
        ("s.csv", "sun,rain\nfog,fog\nfog,fog,fog", "title or a header"),
        ("s.csv", "0;1;1\n1,5;0,5;1", "'1,5' in line 2"),
        ("s.json", '["sun", "rain", "sun"]', "unit='word'"),
        ("s.txt", "10\n11\n12", "one token or a sequence of characters"),
        ("s.txt", "sun\nsun\nrain\nsun\nrain", "unit='word'"),
        ("s.csv", "0,1,1\n1,,0", "Line 2 has an empty cell"),
        ("s.csv", "0,1,1\n1,n/a,0", "'n/a' in line 2"),
        ("s.csv", "0,1,1\n1,0,0\nTotal,1,1", "'Total' in line 3"),
        ("s.csv", "0.5,1.25\n1,0", "'0.5' in line 1"),
        ("s.csv", '0,1,1\n1,"0,0', "Line 2.*quotes"),
        ("s.csv", "t0,t1,t2", "no sequences"),
        ("s.csv", "t0,t1,t2,label\n0,1,1,0\n1,0,0,1", "title or a header"),
        ("s.csv", "t1,t10,t2\n0,1,1\n1,0,0", "title or a header"),
        ("s.csv", "id,t,token\n0,0,1\n0,1,0\n1,0,1", "one token a row"),
        ("s.csv", "id,t,value\n0,0,1\n0,1,0\n1,0,1", "group="),
        ("s.csv", "".join(f"{k},1,0,1\n" for k in range(6)), "looks like labels"),
        ("s.csv", "1,0 1 1 0\n1,0 0 1 0\n1,0 1 1 0", "column="),
        ("s.txt", "\n \n", "no sequences"),
        ("s.txt", "abcdefgh\0ijkl", "not text"),
        ("s.json", "[[0, null]]", "list of numbers or strings"),
        ("s.json", '{"x": [0], "y": [1]}', "column="),
        ("s.jsonl", "[0, 1]\n[0, 1", "line 2"),
        ("s.npy", "0 1 1", "another format"),
        ("s.npy", "version https://git-lfs.github.com/spec/v1", "Git LFS"),
    ],
)
def test_a_doubtful_file_is_refused_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(pk.ProbekitError, match=f"{name}.*{message}"):
        pk.read_sequences(write(tmp_path / name, content))


@pytest.mark.parametrize(
    "name",
    ["title.csv", "column.csv", "spaces.txt", "object.json", "objects.jsonl", "s.npy", "s.npz"],
)
@pytest.mark.filterwarnings("ignore:Reading `.npy`")
def test_damaged_copies_are_read_or_refused(tmp_path, damaged_copies, name):
    path, array = tmp_path / name, np.array([row[:5] for row in RAGGED], np.int8)
    if name == "s.npy":
        np.save(path, array)
    elif name == "s.npz":
        np.savez_compressed(path, tokens=array, symbols=list("012"))
    else:
        write(path, LAYOUTS[name](spelled("012")))
    for number, copy in enumerate(damaged_copies(path.read_bytes(), 300)):
        path.write_bytes(copy)
        unit = ["auto", "auto", "word", "character", "text"][number % 5]
        with suppress(pk.ProbekitError):
            found = pk.read_sequences(path, symbols=[None, "012"][number % 2], unit=unit)
            assert found.tokens
            assert all(0 <= row.min() <= row.max() < len(found.symbols) for row in found.tokens)


def test_a_long_table_is_read_by_group_and_summed_up(tmp_path):
    path = write(tmp_path / "s.csv", "who,choice\nb,L\na,R\nb,R\nb,R\na,L\n")
    found = pk.read_sequences(path, column="choice", group="who")
    assert [row.tolist() for row in found.tokens] == [[0, 1, 1], [1, 0]]
    assert found.summary == "2 sequences of 2 to 3 tokens, over 2 symbols ('L', 'R')"
