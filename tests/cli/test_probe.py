import json

import pytest

import probekit as pk
from probekit.cli.main import main

BUILDER = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn = torch.nn.Embedding(4, 8), torch.nn.GRU(8, 8, batch_first=True)
        self.head = torch.nn.Linear(8, 4)

    def forward(self, tokens):
        return self.head(self.rnn(self.embed(tokens))[0])

def build():
    return Net()
"""


def probe(capsys, *arguments, status=0):
    with pytest.raises(SystemExit) as stopped:
        main(["probe", *map(str, arguments)])
    printed = capsys.readouterr()
    assert stopped.value.code == status, printed.err
    return " ".join((printed.out + printed.err).split())


def test_a_folder_of_checkpoints_gives_the_curve(capsys, tmp_path):
    model = pk.recurrent(pk.mess3(), "gru", d_model=8)
    pk.train(model, pk.mess3(), 12, length=6, checkpoints=3, folder=tmp_path / "steps")
    probe(capsys, tmp_path / "steps", "--process", "mess3", "--out", tmp_path / "out")
    record = json.loads((tmp_path / "out" / "results.json").read_text())
    assert list(record["checkpoints"]["steps"]) == ["0", "1", "12"]
    assert record["checkpoints"]["steps"]["12"]["sites"] == record["probe"]["sites"]
    again = probe(
        capsys, tmp_path / "steps", "--process", "mess3", "--out", tmp_path / "out", status=2
    )
    assert "--overwrite" in again


def test_a_users_own_class_and_sequences(capsys, tmp_path):
    (tmp_path / "net.py").write_text(BUILDER)
    lines = (" ".join(map(str, row)) for row in pk.mess3().sample(200, 6).tokens)
    (tmp_path / "data.txt").write_text("\n".join(lines))
    printed = probe(
        capsys, "--model", f"{tmp_path / 'net.py'}:build", "--process", "mess3:x=0.15,alpha=0.6",
        "--bos", 3, "--site", "rnn", "--data", tmp_path / "data.txt",
    )  # fmt: skip
    assert "Mess3 (x 0.15, alpha 0.6) from rnn" in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name either a checkpoint or --model"),
        (["x.pt"], "no file or folder"),
        (["x.pt", "--process", "mes3"], "Did you mean 'mess3'"),
        (["x.pt", "--process", "mess3"], "no file or folder"),
    ],
)
def test_a_mistake_is_printed_alone(capsys, arguments, message):
    printed = probe(capsys, *arguments, status=2)
    assert message in printed and "Traceback" not in printed


def test_a_last_position_that_was_never_trained(capsys, shared_data):
    checkpoint = shared_data / "published" / "wrapped-checkpoint" / "mess3_fast.pt"
    printed = probe(capsys, checkpoint, "--process", "mess3", "--max-rows", 4000)
    assert "position 9" in printed and "may not fit" not in printed


def test_the_papers_model_against_another_mess3(capsys, shared_data):
    checkpoint = shared_data / "published" / "shai2024" / "mess3" / "629209600.pt"
    assert "may not fit" in probe(
        capsys, checkpoint, "--process", "mess3:x=0.15,alpha=0.6", "--length", 6
    )
