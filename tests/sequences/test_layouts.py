"""Random sequences, in every layout that the docs name, come back the same or are refused."""

import gzip
import io
import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest

import probekit as pk

pytestmark = pytest.mark.filterwarnings("ignore::probekit.ProbekitWarning")

ALPHABETS = [
    ["0", "1"],
    ["0", "1", "2"],
    ["1", "2", "3", "4"],
    [str(k) for k in range(25)],
    ["-1", "1"],
    list("LR"),
    list("ACGT"),
    list("aßé猫"),
    ["sun", "rain", "fog"],
    ["s1", "s2", "s10"],
]


def lines(rows, separator, end="\n"):
    return "".join(separator.join(row) + end for row in rows)


def typed(rows):
    return [[int(cell) if cell.lstrip("-").isdigit() else cell for cell in row] for row in rows]


def positions(rows):
    return [f"t{k}" for k in range(max(map(len, rows)))]


def padded(rows, filler, left=False):
    spare = [[filler] * (max(map(len, rows)) - len(row)) for row in rows]
    return [s + row if left else row + s for s, row in zip(spare, rows, strict=True)]


def long(rows, by=None):
    cells = [(k, t, cell) for k, row in enumerate(typed(rows)) for t, cell in enumerate(row)]
    table = pd.DataFrame(cells, columns=["subject", "trial", "choice"])
    return table if by is None else table.sort_values(by, kind="stable")


def column(cells):
    return pd.DataFrame({"label": [k % 2 for k in range(len(cells))], "tokens": cells}).to_csv()


def saved(save, *array, **arrays):
    save(file := io.BytesIO(), *array, **arrays)
    return file.getvalue()


def masked(rows, left=False):
    mask = padded([[1] * len(row) for row in rows], 0, left)
    return {"tokens": typed(padded(rows, rows[0][0], left)), "mask": mask}


def numbered(rows):
    symbols = sorted({cell for row in rows for cell in row}, reverse=True)
    return {"tokens": padded([list(map(symbols.index, r)) for r in rows], -1), "symbols": symbols}


def fasta(rows):
    wrapped = [["".join(row[at : at + 7]) for at in range(0, len(row), 7)] for row in rows]
    return lines([[f">r{k} a, b", *row] for k, row in enumerate(wrapped)], "\n")


def fastq(rows):
    return lines([["@r", "".join(row), "+", "@" * len(row)] for row in rows], "\n")


def counted(rows, *label):
    return lines([[str(len(rows)), "25"], *([*label, str(len(row)), *row] for row in rows)], " ")


def tagged(rows):
    return "\n".join(lines([[w, "XY"[k % 2]] for k, w in enumerate(row)], "\t") for row in rows)


def treebank(rows):
    words = [[[str(k), w, w, "X", *"______"] for k, w in enumerate(row, 1)] for row in rows]
    return "".join(f"# sent_id = {n}\n" + lines(own, "\t") + "\n" for n, own in enumerate(words))


def nan_padded(rows):
    cells = typed(rows)
    return padded(cells, np.nan) if isinstance(cells[0][0], int) else padded(cells, "")


BY_SUBJECT = {"column": "choice", "group": "subject"}
# The file's name: how it is written, and the options that leave no doubt about it.
LAYOUTS = {
    "spaces.txt": (lambda r: lines(r, " "), {}),
    "commas.txt": (lambda r: lines(r, ", "), {}),
    "comment.txt": (lambda r: "# 0 1 2\n```\n" + lines(r, " ") + "```\n", {}),
    "title.txt": (lambda r: "Observed in March\n\n" + lines(r, " "), {"skip_rows": 1}),
    "lists.txt": (lambda r: "\n".join(map(str, typed(r))), {}),
    "quoted.txt": (
        lambda r: lines([map(repr, row) for row in typed(r)], " ").replace("'", '"'),
        {},
    ),
    "dashes.txt": (lambda r: lines(r, "-"), {"separator": "-"}),
    "bars.csv": (lambda r: lines(r, "|"), {"separator": "|"}),
    "arrows.txt": (lambda r: lines(r, " -> "), {"separator": "->"}),
    "characters.txt": (lambda r: lines(r, ""), {"unit": "character", "skip_rows": 0}),
    "token a line.txt": (lambda r: lines(r, "\n", "\n\n"), {"unit": "line", "skip_rows": 0}),
    "series.csv": (lambda r: pd.Series(r[0]).to_csv(index=False), {"column": "0", "group": ""}),
    "plain.csv": (lambda r: lines(r, ",", ",,\r\n"), {"skip_rows": 0}),
    "tabs.tsv": (lambda r: lines(r, "\t"), {"skip_rows": 0}),
    "zipped.csv.gz": (lambda r: gzip.compress(lines(r, ";").encode()), {"skip_rows": 0}),
    "header.csv": (lambda r: lines([positions(r), *r], ","), {"skip_rows": 1}),
    "ids.csv": (
        lambda r: lines([["id", *positions(r)], *([f"n{k}", *x] for k, x in enumerate(r))], ","),
        {},
    ),
    "pandas.csv": (lambda r: pd.DataFrame(typed(r)).to_csv(), {}),
    "pandas bare.csv": (lambda r: pd.DataFrame(typed(r)).to_csv(index=False), {"skip_rows": 1}),
    "column of strings.csv": (lambda r: column([" ".join(row) for row in r]), {}),
    "column of lists.csv": (lambda r: column(typed(r)), {"column": "tokens"}),
    "column of arrays.csv": (lambda r: column([np.array(row) for row in typed(r)]), {}),
    "column of dashes.csv": (lambda r: column(["-".join(row) for row in r]), {"separator": "-"}),
    "right padded.csv": (lambda r: lines(padded(r, "-100"), ","), {"skip_rows": 0}),
    "left padded.csv": (lambda r: lines(padded(r, "-1", True), ","), {"skip_rows": 0}),
    "long.csv": (lambda r: long(r).to_csv(index=False), BY_SUBJECT),
    "long by trial.tsv": (lambda r: long(r, "trial").to_csv(sep="\t"), BY_SUBJECT),
    "long and narrow.csv": (lambda r: long(r).iloc[:, ::2].to_csv(index=False), BY_SUBJECT),
    "long.jsonl": (lambda r: long(r).to_json(orient="records", lines=True), BY_SUBJECT),
    "long.json": (lambda r: json.dumps(long(r).to_dict("list")), BY_SUBJECT),
    "long.npz": (lambda r: saved(np.savez, **long(r).to_dict("list")), BY_SUBJECT),
    "letters.fasta": (fasta, {}),
    "letters in fasta.txt": (fasta, {"format": "fasta"}),
    "letters.fq.gz": (lambda r: gzip.compress(fastq(r).encode()), {}),
    "counted.txt": (counted, {"format": "pautomac"}),
    "counted with labels.txt": (lambda r: counted(r, "1"), {"format": "abbadingo"}),
    "tagged.conll": (tagged, {}),
    "tagged.txt": (tagged, {"format": "conll"}),
    "tagged.tsv": (lambda r: "Form\tTag\n" + tagged(r), {}),
    "treebank.conllu": (treebank, {}),
    "treebank.txt": (treebank, {"format": "conllu"}),
    "lists.json": (lambda r: json.dumps(typed(r)), {}),
    "strings.json": (lambda r: json.dumps({"sequences": [" ".join(row) for row in r]}), {}),
    "symbols.json": (lambda r: json.dumps(numbered(r)), {}),
    "objects.jsonl": (lambda r: "\n".join(json.dumps({"id": 1, "tokens": x}) for x in r), {}),
    "masks.jsonl": (lambda r: pd.DataFrame(masked(r)).to_json(orient="records", lines=True), {}),
    "padded.npy": (lambda r: saved(np.save, nan_padded(r)), {}),
    "symbols.npz": (lambda r: saved(np.savez, **numbered(r)), {}),
    "mask.npz": (lambda r: saved(np.savez, **masked(r)), {}),
    "left mask.npz": (lambda r: saved(np.savez, **masked(r, left=True)), {}),
    "lengths.npz": (
        lambda r: saved(np.savez, tokens=masked(r)["tokens"], lengths=list(map(len, r))),
        {},
    ),
    "end to end.npz": (
        lambda r: saved(np.savez, tokens=np.concatenate(typed(r)), lengths=list(map(len, r))),
        {},
    ),
}


def can_hold(layout, alphabet):
    if "letters" in layout:
        return "".join(alphabet).isascii() and "".join(alphabet).isupper()
    if "characters" in layout:
        return set(map(len, alphabet)) == {1}
    return "-1" not in alphabet or not ("dashes" in layout or layout == "left padded.csv")


def random_cases(layout, count):
    rng = np.random.default_rng(list(layout.encode()))
    alphabets = [alphabet for alphabet in ALPHABETS if can_hold(layout, alphabet)]
    for case in range(count):
        alphabet = alphabets[case % len(alphabets)]
        n = 1 if layout == "series.csv" else rng.choice([1, 2, 3, 8, 30])
        lengths = rng.integers(4, 14, n) if rng.random() < 0.6 else np.full(n, rng.integers(4, 14))
        yield alphabet, [rng.choice(alphabet, length).tolist() for length in lengths]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sequences_come_back_the_same_or_are_refused(tmp_path, layout):
    write, settling = LAYOUTS[layout]
    path, read = tmp_path / layout, Counter()
    for alphabet, rows in random_cases(layout, 40):
        content = write(rows)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        both = {"symbols": alphabet, **settling}
        ways = {"bare": {}, "symbols": {"symbols": alphabet}, "options": settling, "both": both}
        for way, options in ways.items():
            try:
                found = pk.read_sequences(path, **options)
            except pk.ProbekitError:
                continue
            spelled = [[found.symbols[token] for token in row] for row in found.tokens]
            assert spelled == rows, (options, content)
            read[way] += 1
    assert read["both"] >= 30, read  # refusing everything would not do
