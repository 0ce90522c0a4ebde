import pandas as pd
import pytest
import torch

import probekit as pk
from probekit.training import resume, schedules
from probekit.training.trainer import Trainer

MESS3, C2 = pk.mess3(), pk.group("C2")
CURRICULUM = {"curriculum": [2, 3, 5], "pass_streak": 7, "pass_accuracy": 0.3}
RUNS = {
    "next token": (MESS3, {"length": 4}),
    "data": (MESS3, {"data": MESS3.sample(9, 6).tokens, "optimizer": "sgd"}),
    "curriculum": (C2, CURRICULUM),
    "epochs": (C2, {"curriculum": [3], "epoch_steps": 2, "learning_rate": 1.0, "beta2": 0.999}),
    "plateau": (C2, {"curriculum": [20], "schedule": "plateau", "learning_rate": 1e-4}),
}


def run(process, folder, seed=0, **options):
    model = pk.recurrent(process, "tanh", seed, d_model=8, d_state=8)
    return model, pk.train(model, process, 24, checkpoints=3, folder=folder, **options)


@pytest.mark.parametrize("name", RUNS)
def test_an_interrupted_run_goes_on_from_its_last_save_to_the_same_end(name, tmp_path, monkeypatch):
    monkeypatch.setattr(resume.ResumeFile, "is_due", lambda self: True)
    monkeypatch.setattr(schedules, "_PLATEAU_WINDOW", 2)
    process, options = RUNS[name]
    expected, expected_history = run(process, None, **options)

    update, stops, taken = Trainer._update, [7, 11], []

    def interruptible(trainer):
        if trainer.step in stops:
            stops.remove(trainer.step)
            raise KeyboardInterrupt
        taken.append(trainer.step)
        update(trainer)

    monkeypatch.setattr(Trainer, "_update", interruptible)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            run(process, tmp_path, **options)
    for _ in range(2):  # the second finds the run finished
        model, history = run(process, tmp_path, **options)
        assert taken == list(range(expected_history.table.index[-1]))
        torch.testing.assert_close(
            model.network.state_dict(), expected.network.state_dict(), atol=0, rtol=0
        )
        pd.testing.assert_frame_equal(history.table, expected_history.table, check_exact=True)
        assert model.training_length == expected.training_length
        assert history.finished_curriculum == expected_history.finished_curriculum


@pytest.mark.parametrize(
    "change",
    [{"seed": 1}, {"pass_streak": 8}, {"learning_rate": 0.1}, {"beta2": 0.9}, {"epoch_steps": 3}],
)
def test_a_folder_that_holds_another_run_is_refused(change, tmp_path):
    run(C2, tmp_path, **CURRICULUM)
    with pytest.raises(pk.ProbekitError, match="another training run"):
        run(C2, tmp_path, **CURRICULUM | change)


def test_a_callback_is_not_part_of_the_run(tmp_path):
    _, first = run(C2, tmp_path, pass_streak=3)
    rows = []
    _, again = run(C2, tmp_path, pass_streak=3, callback=rows.append)
    pd.testing.assert_frame_equal(again.table, first.table)
    assert rows == []  # nothing is logged twice


def test_a_folder_that_holds_the_users_files_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(pk.ProbekitError, match="something else"):
        run(C2, tmp_path, **CURRICULUM)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("part", ["weights", "progress", "name"])
def test_damage_that_leaves_the_file_its_size_is_refused(part, tmp_path):
    model, _ = run(MESS3, tmp_path, length=4)
    sound, damaged = {
        "weights": (model.network.embed.weight.detach().cpu().numpy().tobytes(), bytes(3 * 8 * 4)),
        "progress": (rb"{\"step\": 24", rb"{\"step\": 14"),
        "name": (b"network/", b"netwprk/"),
    }[part]
    file = tmp_path / resume.RESUME_FILE
    file.write_bytes(file.read_bytes().replace(sound, damaged, 1))
    with pytest.raises(pk.ProbekitError, match="is damaged"):
        run(MESS3, tmp_path, length=4)


@pytest.mark.parametrize("change", ["activation", "symbols", "frozen weights"])
def test_another_model_with_the_same_trainable_weights_is_refused(change, tmp_path):
    def model(change=None):
        act_fn = "gelu" if change == "activation" else "relu"
        made = pk.transformer(MESS3, n_layers=1, n_ctx=4, d_model=8, act_fn=act_fn)
        frozen = next(made.network.parameters()).requires_grad_(False)
        frozen.mul_(-1 if change == "frozen weights" else 1)
        return made.translated(symbols=[2, 0, 1]) if change == "symbols" else made

    for _ in range(2):
        pk.train(model(), MESS3, 2, folder=tmp_path)
    with pytest.raises(pk.ProbekitError, match="another training run"):
        pk.train(model(change), MESS3, 2, folder=tmp_path)
