"""Labels from files. Each label is its own token, so any slip out of step shows in the score."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import save_file

import probekit as pk
from probekit.runs.stage import Run
from probekit.runs.task import stage

pytestmark = pytest.mark.filterwarnings("ignore::probekit.errors.ProbekitWarning")
TOKENS = np.random.default_rng(0).integers(3, size=(40, 12))
NAMES = np.array(["red", "green", "blue"])[TOKENS]
QUICK = ("--untrained-draws", 2, "--quiet")


@pytest.fixture
def files(command):
    pk.recurrent(pk.mess3(), "tanh", d_model=2, d_state=2).save("model.safetensors")
    np.savetxt("data.txt", TOKENS, fmt="%d", delimiter="|")
    np.savetxt("labels.txt", NAMES, fmt="%s")
    game = np.tile(np.arange(40), 12)  # the games' rows take turns
    columns = {"game": game, "move": TOKENS.T.ravel(), "colour": NAMES.T.ravel(), "who": game // 2}
    pd.DataFrame(columns).to_csv("long.csv", index=False)


def recorded(section="probe"):
    found = json.loads(Path("out/results.json").read_text())[section]
    return found["sites"][found["site"]] | found["settings"]


def test_a_long_table(command, files):
    table = ("--data", "long.csv", "--column", "move", "--group", "game")
    command(
        "probe", "model.safetensors", *table, "--label-column", "colour", "--groups-column", "who",
        "--max-memory-gb", 1, "--out", "out", *QUICK,
    )  # fmt: skip
    line = recorded()
    assert (line["token_accuracy"], line["groups"], line["process"]) == (1, 20, None)
    assert line["untrained_draws"]["permuted"] == 2


def test_a_file_of_labels(command, files):
    reading = ("--data", "data.txt", "--separator", "|", "--labels", "labels.txt")
    assert "Not learned" in command("probe", "model.safetensors", *reading, *QUICK)


def test_an_empty_group_makes_one_sequence(command, files):
    reading = ("--data", "long.csv", "--column", "move", "--group", "", "--label-column", "colour")
    assert "1 sequence of 480 tokens" in command("probe", "model.safetensors", *reading, status=2)


def test_a_task_keeps_labels_in_step_with_chunks_that_it_holds_back(command, files):
    Path("task.toml").write_text(
        '[data]\npath = "data.txt"\nseparator = "|"\nlabels = "labels.txt"\nchunk = 7\n'
        'held_back = 0.5\n[model]\npath = "model.safetensors"\n[probe]\nuntrained_draws = 2\n'
    )
    command("run", "task.toml", "--out", "out", "--quiet")
    line = recorded()
    assert line["token_accuracy"] == 1 and line["rows"] < 280 and line["split"] == "groups"
    np.savetxt("labels.txt", NAMES[::-1], fmt="%s")
    assert "--overwrite" in command("run", "task.toml", "--out", "out", status=2)


def test_stored_sequences(command, files):
    tables = np.random.default_rng(0).normal(size=(3, 3, 4))
    np.savez("model.npz", h=tables[0][TOKENS], labels=TOKENS)
    np.save("a.npy", tables[1][TOKENS])
    save_file({"h": tables[2][TOKENS]}, "b.safetensors")
    printed = command(
        "probe", "--activations", "model.npz", "--labels", "model.npz", "--tokens", "data.txt",
        "--separator", "|", "--untrained", "a.npy", "--untrained", "b.safetensors",
    )  # fmt: skip
    assert "Not learned" in printed and "accuracy 1.0000 (2 draws" in printed


def test_stored_rows_in_a_task(command, files):
    rng, table = np.random.default_rng(0), pd.read_csv("long.csv")
    for name, strength in (("x", 9), ("a", 0), ("b", 0)):
        np.save(f"{name}.npy", rng.normal(size=(480, 3)) + strength * np.eye(3)[table["move"]])
    Path("task.toml").write_text(
        '[activations]\npath = "x.npy"\nuntrained = ["a.npy", "b.npy"]\nlabels = "long.csv"\n'
        'label_column = "colour"\ngroups_column = "game"\ntokens = "long.csv"\ncolumn = "who"\n'
    )
    command("run", "task.toml", "--out", "out", "--quiet")
    line = recorded("activations")
    assert (line["accuracy"], line["verdict"], line["groups"]) == (1, "held", 40)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model.safetensors --labels labels.txt", "Name those with --data"),
        ("model.safetensors --activations x.npy", "Name either"),
        ("--activations x.npy", "nothing to read"),
        ("--activations x.npy --labels labels.txt --max-rows 9", "--max-rows is for a model"),
        ("--activations x.npy --labels labels.txt", "x.npy: No such file"),
    ],
)
def test_refusals(command, arguments, message):
    assert message in command("probe", *arguments.split(), status=2)


def stored(path, say=print, tokens=None, **reading):
    """As the command does, without the time that saving a report takes."""
    run = Run({"seed": 0}, progress=False, say=say)
    options = {"tokens": tokens, "label_column": "labels", "classes": False, **reading}
    result = stage("activations").plan(run, path, **options).run()
    return result.table.iloc[0].to_dict() | result.settings


def test_the_tokens_of_a_long_table_keep_their_spaces(command):
    words = np.array(["a", " a", "b"])[TOKENS.ravel()]
    table = {"game": np.arange(480) // 12, "word": words, "labels": TOKENS.ravel()}
    pd.DataFrame(table).to_csv("long.csv", index=False)
    np.save("x.npy", np.eye(3)[TOKENS])
    assert stored("x.npy", tokens="long.csv", column="word", group="game")["token_r2"] > 0.99


ENDS = 6 + np.arange(40) % 7
AT_THE_END = np.arange(12) >= 12 - ENDS[:, None]


@pytest.mark.parametrize(
    ("shape", "beside", "expected"),
    [
        ((40, 12), {"lengths": ENDS, "groups": np.arange(40) // 2}, (ENDS.sum(), 20)),
        ((480,), {"lengths": np.full(24, 20), "tokens": TOKENS.ravel()}, (480, 24)),
        (
            (40, 12),
            {"input_ids": TOKENS, "attention_mask": AT_THE_END, "lengths": ENDS},
            None,
        ),
    ],
)
def test_what_lies_beside_activations_is_used(command, shape, beside, expected):
    labels = TOKENS.reshape(shape)
    noise = np.random.default_rng(0).normal(size=(*shape, 2))
    np.savez("x.npz", h=noise, labels=labels, **beside)
    printed = []
    line = stored("x.npz", printed.append)
    assert "Also from x.npz" in printed[1] and expected in (None, (line["rows"], line["groups"]))
    assert line["rows"] <= beside["lengths"].sum()
    assert (line.get("token_r2", 0) > 0.99) == ("groups" not in beside)


def test_lengths_cannot_mark_activations_padded_at_the_start(command):
    x = np.random.default_rng(0).normal(size=(40, 12, 2)) * AT_THE_END[..., None]
    np.savez("x.npz", h=x, labels=TOKENS, lengths=ENDS)
    asked = ("probe", "--activations", "x.npz", "--label-column", "labels")
    assert "padded at the start" in command(*asked, status=2)
