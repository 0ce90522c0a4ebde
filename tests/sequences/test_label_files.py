import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import probekit as pk
from probekit.data.readers.array_files import read_activations
from probekit.data.readers.label_files import LabelFiles, read_label_file, read_names

pytestmark = pytest.mark.filterwarnings("ignore::probekit.errors.ProbekitWarning")
LENGTHS = np.array([3, 2])


def read(tmp_path, name, text, column=None, lengths=LENGTHS, **options):
    (tmp_path / name).write_text(text)
    found = read_label_file(tmp_path / name, column, lengths, **options)
    return (
        [np.ma.array(row).tolist() for row in found] if isinstance(found, list) else found.tolist()
    )


@pytest.mark.parametrize(
    ("name", "text", "column"),
    [
        ("a.txt", "0 NA 2\n\n1 0\n", None),
        ("a.txt", "0\n-100\n2\n\n1\n0\n", None),
        ("a.txt", "[0, -100, 2]\n[1, 0]\n", None),
        ("a.csv", "0;;2\n1;0;\n", None),
        ("a.csv", 'A title\nid,depth\n1,"0, NA, 2"\n2,"1, 0"\n', "depth"),
        ("a.csv", "depth\n0 NA 2\n1 0\n", "depth"),
        ("a.tsv", "token\tdepth\na\t0\nb\t\nc\t2\na\t1\nb\t0\n", "depth"),
        ("a.json", "[[0, null, 2], [1, 0]]", None),
        ("a.json", '{"tokens": [], "labels": [[0, -100, 2], [1, 0, -100]]}', None),
        ("a.jsonl", '{"y": [0, null, 2]}\n{"y": [1, 0]}\n', "y"),
    ],
)
def test_layouts(tmp_path, name, text, column):
    found = read(tmp_path, name, text, column)
    assert json.dumps(found) == "[[0, null, 2], [1, 0]]"


def test_types(tmp_path):
    assert read(tmp_path, "a.txt", "BIO\nOB") == [list("BIO"), list("OB")]
    assert read(tmp_path, "a.txt", "None 1 x\n1 x")[0] == ["None", "1", "x"]
    assert read(tmp_path, "a.txt", "0.5 1 2\n1e3 4")[1] == [1000.0, 4.0]
    rows = {"lengths": np.ones(3, int), "per_row": True}
    assert read(tmp_path, "a.txt", "in string\n\ncode", **rows) == ["in string", None, "code"]
    assert read(tmp_path, "a.csv", "0,1\n1,2\n2,0", **rows) == [[0, 1], [1, 2], [2, 0]]


def test_a_long_table_is_sorted_as_its_tokens_are(tmp_path):
    rows = [f"{9 - k % 3},{k},{k},{'ab'[k % 3 == 1]}" for k in range(11)]
    (path := tmp_path / "long.csv").write_text("\n".join(["game,move,label,player", *rows]))
    data = pk.read_sequences(path, column="move", group="game")
    found = LabelFiles(label_column="label", groups_column="player").of_sequences(
        path, data, "game"
    )
    assert [row.tolist() for row in found["labels"]] == [row.tolist() for row in data.tokens]
    assert [set(row.tolist()) for row in found["groups"]] == [{"a"}, {"b"}, {"a"}]
    with pytest.raises(pk.ProbekitError, match="out of step"):
        LabelFiles(labels=path).of_sequences(path, data, "game")


@pytest.mark.parametrize(
    ("name", "text", "column", "message"),
    [
        ("a.txt", "depth\n0 1 2\n1 0", None, "3 entries, but there are 2 sequences"),
        ("a.txt", "0 1\n2 1 0", None, "Sequence 0 has 3 tokens and 2 labels"),
        ("a.csv", "0,5;1,5;2\n1;0,5", None, "decimals with a point"),
        ("a.csv", "id,depth\n1,0 1 2\n2,1 0", "dept", "Did you mean 'depth'"),
        ("a.json", '{"labels": 3}', None, "must be a list"),
        ("a.txt", "", None, "0 entries"),
        ("a.npy", "0 1 2", None, "not a whole .npy"),
        ("a.safetensors", "0 1 2", None, "not a whole .safetensors"),
    ],
)
def test_refusals(tmp_path, name, text, column, message):
    with pytest.raises(pk.ProbekitError, match=message):
        read(tmp_path, name, text, column)


def test_labels_beside_activations_are_never_a_site(tmp_path):
    x = np.arange(12, dtype=np.float16).reshape(2, 3, 2)
    save_file({"h": x, "labels": x, "y": x, "ids": x.astype(int)}, tmp_path / "a.safetensors")
    sites, _ = read_activations(tmp_path / "a.safetensors", ["y"])
    assert list(sites) == ["h"] and (sites["h"] == x).all()


def test_bfloat16(tmp_path):
    header = json.dumps({"h": {"dtype": "BF16", "shape": [1, 2], "data_offsets": [0, 4]}}).encode()
    content = len(header).to_bytes(8, "little") + header + bytes.fromhex("803f20c0")
    (tmp_path / "a.safetensors").write_bytes(content)
    assert read_activations(tmp_path / "a.safetensors")[0]["h"].tolist() == [[1.0, -2.5]]


@pytest.mark.parametrize(
    ("text", "column"),
    [
        (' the\nthe\n \n\n,"\n', None),
        ('word\n the\nthe\n \n","""\n', "word"),
        ('n,word\n1, the\n2,the\n\n3, \n4,","""\n', "word"),
        ('"word","n"\r\n" the",1\r\n"the",2\r\n" ",3\r\n",""",4\r\n', "word"),
        ('n, word\n"1,", " the"\n2, the\n3, " "\n4, ","""', "word"),
        ('n\tword\n1\t the\n2\tthe\n3\t \n4\t,"\n', "word"),
    ],
)
def test_tokens_keep_their_spaces(tmp_path, text, column):
    (tmp_path / "a.csv").write_bytes(text.encode())
    assert read_names(tmp_path / "a.csv", column, "tokens", 4) == [" the", "the", " ", ',"']


def test_a_files_mask_is_applied_to_its_labels(tmp_path):
    stored = {
        "input_ids": [[1, 2, 3], [0, 3, 2]],
        "attention_mask": [[1, 1, 1], [0, 1, 1]],
        "labels": [[5, 6, 7], [-100, 7, 6]],
    }
    np.savez(tmp_path / "a.npz", **stored)
    (tmp_path / "a.json").write_text(json.dumps(stored))
    for path in tmp_path.iterdir():
        data = pk.read_sequences(path, column="input_ids")
        found = LabelFiles(label_column="labels").of_sequences(path, data, None)["labels"]
        assert [row.tolist() for row in found] == [[5, 6, 7], [7, 6]]


def test_classes_that_are_one_number_stay_apart(tmp_path):
    with pytest.warns(UserWarning, match="read as classes"):
        assert read(tmp_path, "a.txt", "0 00 1\n01 1") == [["0", "00", "1"], ["01", "1"]]
    with pytest.warns(UserWarning, match="read as one"):
        assert read(tmp_path, "a.txt", "0.5 0.50 2\n2 0.5") == [[0.5, 0.5, 2], [2, 0.5]]
    assert read(tmp_path, "a.txt", "1 1.0 -0.0\n0 -0") == [[1, 1, 0], [0, 0]]


@pytest.mark.parametrize("symbols", [None, ["0", "1", "2"]])
def test_a_long_table_whose_ids_are_symbols_is_remarked_on(tmp_path, symbols):
    tokens = np.random.default_rng(0).integers(3, size=150)
    np.savetxt(tmp_path / "a.csv", np.c_[np.arange(150) // 50, tokens], "%d", ",")
    with pytest.warns(UserWarning, match="column 1 comes in runs"):
        pk.read_sequences(tmp_path / "a.csv", symbols=symbols)
