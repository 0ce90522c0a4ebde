import numpy as np
import pytest
import torch

import probekit as pk
from probekit.training.curriculum import Curriculum
from probekit.training.schedules import Plateau

MESS3, C2, S3 = pk.mess3(), pk.group("C2"), pk.group("S3")


def small(process, layer="tanh", seed=0):
    return pk.recurrent(process, layer, seed, d_model=16, d_state=16)


def test_exact_targets_reach_the_optimal_loss_and_beat_sampled_ones():
    exact, sampled = (
        pk.train(small(MESS3), MESS3, 120, length=5, targets=targets, checkpoints=0)
        for targets in ("exact", "sampled")
    )
    assert exact.table["loss"].iloc[-1] == pytest.approx(MESS3.optimal_loss(5).mean(), abs=0.01)
    assert exact.kl < sampled.kl < sampled.table["kl"].iloc[0] / 10
    assert exact.finished_curriculum is None


def test_the_reported_kl_is_that_of_all_prefixes_by_brute_force():
    model = small(MESS3)
    history, words = pk.train(model, MESS3, 3, length=4), MESS3.prefixes(4)
    ideal, predicted = MESS3.next_token(words.tokens), model.logits(words.tokens).softmax(-1)
    kl = (ideal * np.log(ideal / predicted.numpy())).sum(-1).mean(-1) @ words.probabilities
    assert history.kl == pytest.approx(kl, rel=0.05)


def test_data_is_learned_in_place_of_the_process():
    model, data = small(MESS3), [[0, 1, 2] * 4, [1, 2, 0, 1], [2, 0]]
    history = pk.train(model, MESS3, 50, data=data, length=6, learning_rate=0.03)
    assert model.logits([0, 1, 2, 0]).argmax(-1).tolist() == [[1, 2, 0, 1]]
    assert "training data" in history.summary
    assert (model.training_length, model.training_objective) == (6, "sampled")


def test_validation_data_is_what_is_measured():
    options = {"data": [[0, 1] * 4], "validation": [[0, 0, 0, 0]], "learning_rate": 0.03}
    history = pk.train(small(MESS3), MESS3, 30, **options)
    assert history.table["loss"].iloc[-1] > 2
    assert "validation data" in history.summary


def test_a_share_of_the_data_is_held_out_with_all_of_its_copies():
    data = [[0, 1] * 12, [0, 0] * 12] * 10  # whichever is held out contradicts the other
    history = pk.train(small(MESS3), MESS3, 30, data=data, validation=0.1, learning_rate=0.03)
    assert history.table["loss"].iloc[-1] > 2
    assert "validation data" in history.summary
    assert "18 of the 20 sequences repeat" in history.warnings[0]


class ReadsAhead(torch.nn.Module):
    def __init__(self, share):
        super().__init__()
        self.table, self.share = torch.nn.Parameter(torch.eye(3)), torch.nn.Parameter(share)
        self.site = torch.nn.Identity()

    def forward(self, ids):
        x = self.site(self.table[ids])
        return x + self.share * x.roll(-1, dims=1)


@pytest.mark.parametrize(("share", "causal"), [(1.0, True), (1.0, False), (0.0, True)])
def test_a_model_that_sees_later_tokens_is_refused(share, causal):
    module = ReadsAhead(torch.tensor(share))
    with pytest.raises(pk.ProbekitError, match="read the answers"):
        pk.train(pk.wrap(module, sites=["site"], logits=True, causal=causal), MESS3, 3, length=5)
    assert share == 0 or torch.equal(module.table, torch.eye(3))  # before any step, if it shows


def test_the_callback_gets_each_row_of_the_table_as_a_plain_dict():
    rows = []
    history = pk.train(small(C2), C2, 6, callback=lambda row: (rows.append(dict(row)), row.clear()))
    assert rows == history.table.reset_index().to_dict(orient="records")
    assert {type(value) for row in rows for value in row.values()} == {int, float}


def test_checkpoints_run_from_the_untrained_model_to_the_last(tmp_path):
    tokens = MESS3.sample(2, 4).tokens
    for folder in (None, tmp_path):
        model = small(MESS3)
        kept = pk.train(model, MESS3, 20, length=4, checkpoints=4, folder=folder).checkpoints
        assert list(kept) == [0, 1, 4, 20]
        assert torch.equal(kept[0].logits(tokens), small(MESS3).logits(tokens))
        assert torch.equal(kept[20].logits(tokens), model.logits(tokens))


def test_a_tanh_model_finishes_the_curriculum_on_s3_and_corrects_its_errors():
    model = pk.recurrent(S3, "tanh")
    history = pk.train(model, S3, checkpoints=0)
    assert history.finished_curriculum
    assert history.table["length"].unique().tolist() == [2, 4, 8, 16, 32, 60]
    assert (model.training_length, model.training_objective) == (60, "labels")
    result = pk.track(model, S3, rollout_length=100, n_sequences=100)
    assert (result.max_passing_length, result.verdict) == (1000, "corrects")
    assert result.recovery["error"].iloc[-1] < 0.01


def test_each_length_takes_exactly_the_streak_for_a_model_that_is_always_right():
    options = {"curriculum": [3, 5, 9], "pass_streak": 4, "learning_rate": 0.0}
    history = pk.train(pk.exact_tracker(S3), S3, 100, **options)
    assert history.table["length"].loc[[4, 8, 12]].tolist() == [3, 5, 9]
    assert history.table.index[-1] == max(history.checkpoints) == 12
    assert history.plot().axes[0].get_ylabel() == "Accuracy at full length"


def test_by_epochs_five_good_tests_pass_a_length_and_one_at_the_last_finishes():
    options = {"curriculum": [3, 5], "epoch_steps": 2, "learning_rate": 0.0, "batch_size": 4}
    whole, one_test, none = (pk.train(pk.exact_tracker(S3), S3, n, **options) for n in (99, 12, 11))
    tests = whole.table.dropna()
    assert tests.index.tolist() == list(range(2, 21, 2))
    assert tests["length"].tolist() == [3] * 5 + [5] * 5
    assert [run.finished_curriculum for run in (whole, one_test, none)] == [True, True, False]


def test_by_epochs_the_weights_of_the_best_epoch_are_restored():
    model, seen = small(S3), {}

    def keep(row):
        seen[row["step"]] = model.logits([1, 2, 3])

    options = {"curriculum": [3], "epoch_steps": 2, "learning_rate": 1.0, "callback": keep}
    history = pk.train(model, S3, 21, device="cpu", **options)
    best = history.table["test_accuracy"].idxmax()
    assert not torch.equal(seen[best], seen[20])
    assert torch.equal(model.logits([1, 2, 3]), seen[best])
    assert f"ended at step {best}" in history.summary


def test_an_unfinished_curriculum_warns_and_records_the_length_reached():
    model = pk.exact_tracker(C2, drift=0.3)  # wrong from the sixth token
    history = pk.train(model, C2, 20, pass_streak=2, learning_rate=0.0, checkpoints=0)
    assert history.finished_curriculum is False
    assert "had not passed length 8" in history.warnings[0]
    assert model.training_length == 8


@pytest.mark.parametrize("epoch_steps", [None, 3])
def test_a_stalled_run_is_stopped_and_stays_stopped_when_resumed(epoch_steps, tmp_path):
    options = {"pass_streak": 2, "stall_streak": 4, "epoch_steps": epoch_steps, "folder": tmp_path}
    for _ in range(2):
        model = pk.exact_tracker(C2, drift=0.3)  # wrong from the sixth token
        history = pk.train(model, C2, 99, learning_rate=0.0, checkpoints=0, **options)
        # Two tests pass each of the lengths 2 and 4, one sets the mark at 8, and four miss it.
        assert history.table.index[-1] == (2 + 2 + 1 + 4) * (epoch_steps or 1)
        assert history.finished_curriculum is False
        assert "stalled at length 8" in history.summary


def test_a_run_is_not_stalled_while_its_error_falls_or_its_tests_are_good():
    lesson = Curriculum(C2, [2, 4], pass_accuracy=0.95, pass_streak=3, stall_streak=2)
    for accuracy in [0.5, 0.53, 0.56, 0.96, 0.9, 0.96, 0.96, 0.96, 0.5, 0.6, 0.61]:
        lesson._count(accuracy)
        assert not lesson.is_stalled
    lesson._count(0.62)
    assert lesson.is_stalled


def test_a_group_can_be_learned_from_the_users_sequences_of_any_lengths():
    data = [*C2.sample(30, 3).tokens, [1], [1, 1]]
    history = pk.train(small(C2), C2, 80, data=data, learning_rate=0.02, checkpoints=0)
    assert history.table["accuracy"].iloc[-1] == 1


def test_a_transformer_trains_on_a_group_within_its_context():
    model = pk.transformer(C2, n_ctx=3, n_layers=1, d_model=16, d_mlp=32)
    history = pk.train(model, C2, pass_streak=5, checkpoints=0)
    assert history.finished_curriculum
    assert history.settings["curriculum"] == [2, 3]
    result = pk.track(model, C2, n_sequences=100)
    assert (result.max_passing_length, result.verdict) == (3, None)
    with pytest.raises(pk.ProbekitError, match="past the model's context"):
        pk.train(model, C2, length=60)


def test_the_plateau_schedule_halves_the_rate_only_when_the_loss_stalls():
    falling, flat = Plateau(), Plateau()
    for step in range(700):
        falling.observe(1 / (step + 1))
        flat.observe(1.0)
    assert (falling.share, flat.share) == (1, 0.25)


def test_divergence_is_an_error_that_names_the_cure():
    with pytest.raises(pk.ProbekitError, match=r"diverged.*learning_rate below"):
        pk.train(small(MESS3, "linear"), MESS3, 50, learning_rate=1e6, optimizer="sgd", clip=0)


def test_training_leaves_the_users_random_state_and_modes_alone():
    model, before = small(MESS3), torch.get_rng_state()
    model.network.eval()
    pk.train(model, MESS3, 2, length=3)
    assert torch.equal(torch.get_rng_state(), before)
    assert not model.network.training


@pytest.mark.parametrize(
    ("process", "options", "message"),
    [
        (MESS3, {"steps": 0}, "at least 1"),
        (MESS3, {"learning_rate": float("nan")}, "finite"),
        (MESS3, {"batch_size": 10**9}, "limit"),
        (MESS3, {"schedule": "cosin"}, "Did you mean 'cosine'"),
        (MESS3, {"targets": "labels"}, "Unknown targets"),
        (MESS3, {"pass_streak": 5}, "only to a group"),
        (MESS3, {"data": [[0, 7]]}, "outside the alphabet"),
        (MESS3, {"data": [[0], [1]]}, "two tokens"),
        (MESS3, {"validation": 0.1}, "there is no data"),
        (MESS3, {"data": [[0, 1], [1, 1]], "validation": 10}, "validation must be a share"),
        (MESS3, {"data": [[0, 1], [0, 1]], "validation": 0.5}, "one distinct sequence"),
        (MESS3, {"data": [[0, 1]], "validation": [[7]]}, "validation data cannot"),
        (MESS3, {"callback": "wandb"}, "callback must be a function"),
        (MESS3, {"epoch_steps": 40}, "only to a group"),
        (MESS3, {"beta2": 0.9, "optimizer": "sgd"}, "only to the optimizer"),
        (C2, {"stall_streak": 0}, "at least 1"),
        (MESS3, {"stall_streak": 5}, "only to a group"),
        (C2, {"epoch_steps": 0}, "at least 1"),
        (C2, {"targets": "sampled"}, "labels"),
        (C2, {"curriculum": [4, 2]}, "rising"),
        (C2, {"curriculum": 8}, "rising"),
        (C2, {"curriculum": [2, 4], "length": 8}, "only one"),
        (C2, {"pass_accuracy": 95}, "from 0 to 1"),
        (C2, {"length": 10**9}, "limit"),
    ],
)
def test_bad_input_is_refused(process, options, message):
    with pytest.raises(pk.ProbekitError, match=message):
        pk.train(small(process), process, **options)


def test_the_wrong_kind_of_model_or_process_is_refused():
    with pytest.raises(pk.ProbekitError, match="wrap"):
        pk.train(torch.nn.Linear(2, 2), MESS3)
    with pytest.raises(pk.ProbekitError, match="vocabulary"):
        pk.train(small(C2), MESS3)


GAMES = [[0, 1], [1, 2, 3, 0], [2, 0, 2]]  # the first move settles the rest


@pytest.mark.parametrize(
    "build",
    [lambda: pk.transformer(4, n_layers=1, d_model=16), lambda: pk.recurrent(4, d_model=16)],
)
def test_games_of_unequal_length_need_no_process(build, tmp_path):
    model = build()
    history = pk.train(model, data=GAMES, steps=40, learning_rate=0.03, progress=False)
    for game in GAMES:
        assert model.logits([game[:-1]])[0].argmax(-1).tolist() == game[1:]
    assert list(history.table) == ["loss"] and "loss of" in history.summary
    assert list(history.plots()) == ["loss"]


def test_padding_is_no_part_of_a_game_and_the_loss_is_that_of_the_real_tokens():
    model = pk.recurrent(4, d_model=4)
    expected = -model.logits([[1, 2]])[0].log_softmax(-1)[[0, 1], [2, 3]].mean().item()
    history = pk.train(model, data=GAMES, validation=[[1, 2, 3, -100]], steps=1, progress=False)
    assert history.table["loss"].iloc[0] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "nothing to train on"),
        ({"process": GAMES}, "sequences as data="),
        ({"data": [[0, 1], [2, 4]]}, "Sequence 1 has the token 4"),
        ({"data": [[0, 1] * 6]}, "n_ctx=12"),
        ({"data": GAMES, "targets": "exact"}, "without a process"),
    ],
)
def test_bad_requests_without_a_process(options, message):
    with pytest.raises(pk.ProbekitError, match=message):
        pk.train(pk.transformer(4, n_layers=1, d_model=8), **options)
