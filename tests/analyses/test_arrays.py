import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import Ridge

import probekit as pk
from probekit.linear.ridge import PENALTIES
from probekit.processes.rows import make_rows

PROCESS = pk.mess3()
TOKENS = PROCESS.sample(300, 9, seed=1).tokens


def features(tokens, seed=0, process=PROCESS):
    """A causal, nonlinear function of the belief."""
    return np.tanh(process.beliefs(tokens) @ np.random.default_rng(seed).normal(size=(3, 4)) * 3)


def untrained(tokens):
    return [{"site": np.random.default_rng(seed).normal(size=(3, 4))[tokens]} for seed in range(4)]


@pytest.fixture(scope="module")
def result():
    return pk.probe_activations(
        {"site": features(TOKENS)}, TOKENS, PROCESS, untrained=untrained(TOKENS)
    )


def nested_cross_validation(x, rows):
    """The protocol, written out with scikit-learn."""

    def predict(train, test, penalty):
        w = rows.weight[train]
        alpha = penalty * np.trace(np.cov(x[train].T, aweights=w, bias=True)) / x.shape[1] * w.sum()
        ridge = Ridge(alpha=max(alpha, 1e-13), solver="svd")
        return ridge.fit(x[train], rows.beliefs[train], w).predict(x[test])

    def inner_error(outer, penalty):
        total = 0
        for inner in set(range(5)) - {outer}:
            test = rows.fold == inner
            error = predict(~test & (rows.fold != outer), test, penalty) - rows.beliefs[test]
            total += rows.weight[test] @ (error**2).sum(axis=1)
        return total

    predicted = np.zeros_like(rows.beliefs)
    for outer in range(5):
        penalty = min(PENALTIES, key=lambda penalty: inner_error(outer, penalty))
        predicted[rows.fold == outer] = predict(rows.fold != outer, rows.fold == outer, penalty)
    return predicted


def r2(predicted, rows, kept):
    y, w = rows.beliefs[kept], rows.weight[kept]
    return 1 - w @ ((predicted[kept] - y) ** 2).sum(1) / (w @ ((y - w @ y / w.sum()) ** 2).sum(1))


def test_scores_are_those_of_plain_nested_cross_validation(result):
    rows = make_rows(PROCESS, 9, data=TOKENS).with_folds(seed=0)
    predicted = nested_cross_validation(rows.gather(features), rows)
    line = result.table.loc["site"]
    assert line["r2"] == pytest.approx(r2(predicted, rows, rows.fold >= 0), abs=1e-8)
    last = r2(predicted, rows, rows.position == 8)
    assert result.r2_by_position.at[8, "site"] == pytest.approx(last, abs=1e-8)
    history = np.zeros((len(rows), 9, 3))
    for row in range(len(rows)):
        recent = rows.prefix(row)[::-1]
        history[row, np.arange(len(recent)), recent] = 1
    predicted = nested_cross_validation(history.reshape(len(rows), -1), rows)
    assert line["history_r2"] == pytest.approx(r2(predicted, rows, rows.fold >= 0), abs=1e-6)


def test_without_an_untrained_control_there_is_no_verdict(result):
    bare = pk.probe_activations({"site": features(TOKENS)}, TOKENS, PROCESS)
    assert bare.table["supported"].isna().all() and "untrained=" in bare.summary
    assert result.table["supported"].notna().all()


def test_tensors_and_memory_maps_read_like_arrays(result, tmp_path):
    np.save(tmp_path / "site.npy", features(TOKENS))
    tensor = torch.tensor(features(TOKENS), requires_grad=True)
    for array, tolerance in [
        (np.load(tmp_path / "site.npy", mmap_mode="r"), 1e-12),
        (tensor, 1e-9),
        (tensor.bfloat16(), 5e-3),
    ]:
        found = pk.probe_activations({"site": array}, torch.tensor(TOKENS), PROCESS)
        assert found.table["r2"].item() == pytest.approx(result.table["r2"].item(), abs=tolerance)


def test_padding_never_adds_rows():
    lengths = 4 + np.arange(300) % 6
    real, whole = np.arange(9) < lengths[:, None], features(TOKENS)
    padded = np.where(real[..., None], whole, np.nan)
    ragged = [[row[:n] for row, n in zip(a, lengths, strict=True)] for a in (whole, TOKENS)]
    expected = pk.probe_activations({"site": ragged[0]}, ragged[1], PROCESS).table

    def to_the_left(array):
        return np.array(
            [np.roll(row, 9 - n, axis=0) for row, n in zip(array, lengths, strict=True)]
        )

    for array, tokens, options in [
        (padded, np.where(real, TOKENS, -1), {}),
        (padded, TOKENS * real, {"lengths": lengths}),
        (to_the_left(padded), to_the_left(TOKENS * real), {"mask": to_the_left(real)}),
    ]:
        found = pk.probe_activations({"site": array}, tokens, PROCESS, **options)
        pd.testing.assert_frame_equal(found.table, expected)


def test_activations_that_look_ahead_are_warned_about():
    ahead = np.roll(features(TOKENS), -1, axis=1)
    assert "later tokens" in pk.probe_activations({"a": ahead}, TOKENS, PROCESS).warnings[-1]


def test_a_users_names_stay_text(tmp_path):
    name = r"<script>alert(1)</script> $\bad{$"
    process = pk.HMM(PROCESS.transitions, name=name, states=[name, "_b", "c"])
    result = pk.probe_activations({name: features(TOKENS)}, TOKENS, process)
    assert "<script>alert" not in result.save(tmp_path).read_text() + result._repr_html_()


@pytest.mark.parametrize(
    ("array", "options", "message"),
    [
        (np.zeros((300, 10, 4)), {}, "drop any BOS position"),
        (np.zeros((9, 300, 4)), {}, "sequences first"),
        (np.broadcast_to(0.0, (300, 9, 10**6)), {}, "needs about 11 GB"),
        (features(TOKENS), {"untrained": [{"site": np.zeros((300, 9, 5))}]}, "same architecture"),
        (features(TOKENS), {"lengths": [3]}, "300 whole numbers"),
        (features(TOKENS) * 1j, {}, "complex"),
        (features(TOKENS), {"untrained": 4}, "Pass activations as"),
        (features(TOKENS), {"sites": 0}, "Unknown site"),
        (features(TOKENS), {"target": features(TOKENS)}, "name or a function"),
        (features(TOKENS) * np.nan, {}, "not finite"),
    ],
)
def test_bad_input(array, options, message):
    with pytest.raises(pk.ProbekitError, match=message):
        pk.probe_activations({"site": array}, TOKENS, PROCESS, **options)


def test_a_bos_position_left_in_is_warned_about():
    behind = np.pad(features(TOKENS), ((0, 0), (1, 0), (0, 0)), constant_values=1)[:, :-1]
    assert "BOS" in pk.probe_activations({"a": behind}, TOKENS, PROCESS).warnings[0]


def test_integer_tensors_read_like_floats():
    one_hot = torch.nn.functional.one_hot(torch.tensor(TOKENS))
    found, expected = (
        pk.probe_activations(x, TOKENS, PROCESS) for x in (one_hot, one_hot.double())
    )
    pd.testing.assert_frame_equal(found.table, expected.table)


def test_a_files_symbols_are_matched_by_name(tmp_path):
    process = pk.HMM(pk.random_hmm(4, 3, sparsity=0).transitions, symbols=["up", "flat", "down"])
    batch = process.sample(300, 8)
    lines = (" ".join(process.symbols[token] for token in row) for row in batch.tokens)
    (tmp_path / "words.txt").write_text("\n".join(lines))
    result = pk.probe_activations(batch.beliefs, pk.read_sequences(tmp_path / "words.txt"), process)
    assert result.table["r2"].item() == pytest.approx(1)


def test_a_rival_processs_beliefs_are_named_as_its_own():
    result = pk.probe_activations(features(TOKENS), TOKENS, PROCESS, target=pk.mess3(0.1).beliefs)
    assert "'beliefs of Mess3 (x 0.1, alpha 0.85)'" in result.summary


def test_the_home_folder_is_written_where_it_is_read(result, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert result.save("~/out") == tmp_path / "out" / "report.html"
