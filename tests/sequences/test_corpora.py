"""Tagged corpora, tables of texts and the counted lines of automata learning."""

import json

import numpy as np
import pytest

import probekit as pk
from probekit.data.readers.label_files import LabelFiles

pytestmark = pytest.mark.filterwarnings("ignore::probekit.ProbekitWarning")

WORDS = [["We", "do", "n't", '"', "sing", '"'], ["#", "1.0", ","], ["_", "word"], ["Yes"]]
TAGS = [["P", "V", "R", "Q", "V", "Q"], ["S", "N", "Q"], ["S", "N"], ["I"]]


def tagged(separator):
    pairs = map(zip, WORDS, TAGS)
    return "\n".join("".join(f"{w}{separator}{t}\n" for w, t in sentence) for sentence in pairs)


def treebank():
    text = ""
    for words, tags in zip(WORDS, TAGS, strict=True):
        text += "# text = as it was typed\n"
        for k, (word, tag) in enumerate(zip(words, tags, strict=True), 1):
            if word == "do":
                text += "1.1\tunsaid" + "\t_" * 8 + "\n2-3\tdon't" + "\t_" * 8 + "\n"
            text += f"{k}\t{word}\t_\t{tag}\t_\t_\t{k - 1}\tdep\t_\t_\n"
        text += "\n"
    return text


CORPORA = {
    "a.conllu": (treebank(), "UPOS", None),
    "a.conll": ("-DOCSTART- O\n\n" + tagged(" "), "tag", None),
    "a.iob": (tagged("\tx\t").replace("\n", "\r\n"), "3", None),
    "a.tsv": ("A title\n\nWord\tTag\n" + tagged("\t"), "tag", "word"),
    "a.jsonl": (
        "\n".join(json.dumps({"tokens": w, "tags": t}) for w, t in zip(WORDS, TAGS, strict=True)),
        "tags",
        "tokens",
    ),
}


def write(path, text):
    path.write_bytes(text.encode())
    return path


@pytest.mark.parametrize("name", CORPORA)
def test_a_corpus_gives_words_and_tags_together(tmp_path, name):
    text, tags, column = CORPORA[name]
    path = write(tmp_path / name, text)
    assert pk.read_texts(path, tags, column=column) == (WORDS, TAGS)
    data = pk.read_sequences(path, column=column)
    assert [[data.symbols[token] for token in row] for row in data.tokens] == WORDS
    labels = LabelFiles(label_column=tags).of_sequences(path, data, None)["labels"]
    assert [row.tolist() for row in labels] == TAGS


def test_a_treebank_has_numbers_and_gaps(tmp_path):
    path = write(tmp_path / "a.dev", treebank())
    _, labels = pk.read_texts(path, ["head", "xpos"], format="conllu")
    assert labels["head"][1] == [0, 1, 2] and labels["xpos"][1] == [None] * 3


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'Statement,label\n"One, ""two""\nthree",1\n\n Four.,0\nFive,\n'),
        ("a.csv", 'Facts;;\nid;statement;Label\n1;"One, ""two""\nthree";1\n2; Four.;0\n3;Five;NA'),
        (
            "a.jsonl",
            '{"statement": "One, \\"two\\"\\nthree", "label": 1}\n'
            '{"statement": " Four.", "label": 0}\n{"statement": "Five"}',
        ),
    ],
)
def test_texts_come_back_as_written(tmp_path, name, text):
    found = pk.read_texts(write(tmp_path / name, text), "label", column="statement")
    assert found == (['One, "two"\nthree', " Four.", "Five"], [1, 0, None])


def test_words_are_joined_by_their_group(tmp_path):
    path = write(tmp_path / "a.csv", "s,text,y\n1,a,0\n2,b,1\n1,c,2\n")
    assert pk.read_texts(path, "y", group="s") == ([["a", "c"], ["b"]], [[0, 2], [1]])


def test_labels_take_a_format(tmp_path):
    path = write(tmp_path / "a.lab", "[[0, 1], [1]]")
    found = LabelFiles(labels=path, label_format="json").read("data.txt", np.array([2, 1]))
    assert [row.tolist() for row in found["labels"]] == [[0, 1], [1]]


def test_counted_lines_hold_no_counts(tmp_path):
    with pytest.warns(pk.ProbekitWarning, match="1 empty"):
        found = pk.read_sequences(write(tmp_path / "a.pautomac", "3 2\n3 0 1 1\n0\n1 0\n"))
    assert [row.tolist() for row in found.tokens] == [[0, 1, 1], [0]]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.pautomac", "3 2\n2 0 1\n1 0", "2 sequences follow"),
        ("a.abbadingo", "2 2\n1 2 0 1\n0 2 0", "Line 3"),
        ("a.conll", "a X\nb\n", "Line 2 has 1 columns"),
        ("a.conllu", tagged("\t"), "Sentence 1 is not CoNLL-U"),
        ("a.conllu", treebank().replace("\n\n", "\n"), "not numbered from 1"),
        ("a.conllu", treebank()[:-8], "under ten columns"),
    ],
    ids=lambda value: value[:12],
)
def test_a_damaged_corpus_is_refused(tmp_path, name, text, message):
    with pytest.raises(pk.ProbekitError, match=message):
        pk.read_sequences(write(tmp_path / name, text))
