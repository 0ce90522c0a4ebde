"""Probing for a user's own labels: what is read, held out and concluded."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, log_loss
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.preprocessing import OneHotEncoder

import probekit as pk
from probekit.data.folds import deal
from probekit.evidence.dataset import Request
from probekit.evidence.row_choice import make_dataset

pytestmark = pytest.mark.filterwarnings("ignore::probekit.errors.ProbekitWarning")
GROUPS = np.arange(600) // 10


def probe(*arguments, **options):
    return pk.probe_activations(*arguments, progress=False, **options)


def line_of(result):
    return result.table.loc[result.site]


def three_classes(seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.choice(3, 600, p=[0.6, 0.3, 0.1])
    return rng.normal(size=(600, 6)) + rng.normal(size=(3, 6))[labels] / 2, labels


def best_of_scikit_learn(x, labels, groups, strengths):
    folds = PredefinedSplit(deal(groups, 0))
    fits = (LogisticRegression(C=c, max_iter=1000, tol=1e-6) for c in strengths)
    found = [cross_val_predict(fit, x, labels, cv=folds, method="predict_proba") for fit in fits]
    return min(found, key=lambda chances: log_loss(labels, chances))


def test_the_table_is_scikit_learns_on_the_same_folds():
    x, labels = three_classes()
    result = probe(x, labels=labels, groups=GROUPS)
    chances, line = best_of_scikit_learn(x, labels, GROUPS, [0.02, 0.2, 2]), line_of(result)
    guess = chances.argmax(axis=1)
    assert line["log_loss"] == pytest.approx(log_loss(labels, chances), rel=0.01)
    assert line["accuracy"] == pytest.approx((guess == labels).mean(), abs=0.01)
    balanced = balanced_accuracy_score(labels, guess)
    assert line["balanced_accuracy"] == pytest.approx(balanced, abs=0.03)
    assert line["majority_accuracy"] == pytest.approx((labels == 0).mean())
    np.testing.assert_allclose(result.confusion().sum(axis=1), np.bincount(labels) / 600)
    assert result.verdict is None and {"untrained", "history"} <= set(result.untested)


def zipf_text(rng, n=80, length=40, vocabulary=50_000):
    chances = 1 / np.arange(1, vocabulary + 1)
    tokens = rng.choice(vocabulary, (n, length), p=chances / chances.sum())
    tokens[:, 0] = vocabulary - 1 - np.arange(n)
    return tokens


def with_context(x, weight=0.3):
    return x + weight * np.pad(x, ((0, 0), (1, 0), (0, 0)))[:, :-1, ::-1]


@pytest.mark.parametrize("noise", [0, 2])
def test_the_token_control_is_fitted_as_well_as_scikit_learn_fits_it(noise):
    rng = np.random.default_rng(1)
    tokens, groups = zipf_text(rng, 40), np.arange(40).repeat(40)
    logits = rng.normal(size=(50_000, 3))[tokens] + noise * rng.gumbel(size=(40, 40, 3))
    labels = logits.argmax(axis=2)
    x = rng.normal(size=(50_000, 2))[tokens]
    line = line_of(probe(x, tokens, labels=labels, groups=np.arange(40)))
    one_hot, labels = OneHotEncoder().fit_transform(tokens.reshape(-1, 1)), labels.ravel()
    theirs = log_loss(
        labels, best_of_scikit_learn(one_hot, labels, groups, [0.1, 1] if noise else [1, 10, 100])
    )
    entropy = -np.log(np.bincount(labels) / len(labels))[labels].mean()
    assert 0.9 * theirs < (1 - line["token_r2"]) * entropy < 1.01 * theirs


@pytest.mark.parametrize("kind", ["classes", "noisy classes", "quantity"])
def test_a_label_of_the_token_is_not_held_where_many_tokens_are_new(kind):
    rng = np.random.default_rng(0)
    tokens, (trained, *others) = zipf_text(rng), rng.normal(size=(4, 50_000, 12))
    labels = trained[tokens, 0] if kind == "quantity" else trained[tokens, 0] > 0
    if kind == "noisy classes":
        labels = labels ^ (rng.random(labels.shape) < 0.05)
    untrained = [with_context(table[tokens]) for table in others]
    result = probe(with_context(trained[tokens], 0.1), tokens, labels=labels, untrained=untrained)
    assert line_of(result)["supported"], "the embedding does beat a table of tokens"
    assert (result.verdict, result.memory) == ("recent_tokens", 0)


def test_a_label_of_the_token_is_not_held_where_a_few_tokens_are_rare():
    rng, classes = np.random.default_rng(0), np.arange(11) % 2
    tokens = rng.integers(3, size=(100, 12))
    tokens[:80:10, 6:] = np.arange(3, 11)[:, None]  # each rare token is in one sequence
    trained, *others = rng.normal(size=(5, 11, 128))
    trained[:, 0] = 30 * classes
    untrained = [table[tokens] for table in others]
    result = probe(trained[tokens], tokens, labels=classes[tokens], untrained=untrained)
    assert line_of(result)["window"] == 1 and result.verdict == "recent_tokens"


def test_a_label_of_the_context_is_held_with_a_large_vocabulary():
    rng = np.random.default_rng(0)
    tokens, tables = zipf_text(rng), rng.normal(size=(4, 50_000, 12))
    labels = (tokens < 5).cumsum(axis=1) % 2
    model, *untrained = (with_context(table[tokens]) for table in tables)
    model[..., 0] += 10 * labels
    assert probe(model, tokens, labels=labels, untrained=untrained).verdict == "held"


def test_the_history_reaches_back_whatever_the_vocabulary():
    rng = np.random.default_rng(0)
    tokens = zipf_text(rng)
    labels = np.pad(tokens, ((0, 0), (9, 0)), constant_values=99)[:, :40] < 5
    result = probe(rng.normal(size=(50_000, 2))[tokens], tokens, labels=labels)
    assert line_of(result)["history_accuracy"] > 0.99


@pytest.mark.parametrize("n", [20, 100])
def test_a_label_of_the_token_is_named_so_among_few_tokens(n):
    rng = np.random.default_rng(0)
    tokens, (trained, *others) = rng.integers(12, size=(n, 12)), rng.normal(size=(4, 12, 3))
    untrained = [with_context(table[tokens]) for table in others]
    result = probe(
        trained[tokens], 4000 * tokens, labels=trained[tokens, 0] > 0, untrained=untrained
    )
    assert result.verdict == "recent_tokens" and line_of(result)["token_accuracy"] == 1


def test_labels_of_groups_score_chance_on_features_of_groups():
    rng, groups = np.random.default_rng(0), np.arange(200).repeat(4)
    labels = rng.integers(2, size=200)[groups]
    x, *untrained = rng.normal(size=(3, 200, 100))[:, groups] + rng.normal(size=(3, 800, 100)) / 20
    result = probe(x, labels=labels, groups=groups, untrained=untrained)
    assert result.verdict == "not_learned" and abs(line_of(result)["accuracy"] - 0.5) < 0.1
    unaware = probe(x, labels=labels)
    assert line_of(unaware)["accuracy"] > 0.7 and "groups=" in " ".join(unaware.warnings)


@pytest.mark.parametrize("groups", [None, np.arange(300) % 25])
def test_no_fold_splits_a_group_or_a_prefix(groups):
    rng = np.random.default_rng(0)
    data = [rng.integers(3, size=rng.integers(1, 12)) for _ in range(300)]
    request = Request(labels=[row % 2 for row in data], groups=groups)
    rows = make_dataset(pk.recurrent(pk.mess3(), "gru", d_model=4), request, None, data, 10**5).rows
    table = pd.DataFrame({"prefix": [tuple(rows.prefix(r)) for r in range(len(rows))]})
    sequence = rows.origin[rows.sequence]
    table = table.assign(fold=rows.fold, group=sequence if groups is None else groups[sequence])
    assert table["fold"].nunique() == 5
    for key in ("prefix", "group"):
        assert table.groupby(key)["fold"].nunique().max() == 1


def test_copies_in_different_groups_do_not_leak_without_tokens():
    rng = np.random.default_rng(0)
    x, labels = rng.normal(size=(50, 4, 100)), rng.integers(2, size=(50, 4))
    result = probe(np.tile(x, (4, 1, 1)), labels=np.tile(labels, (4, 1)), groups=range(200))
    assert line_of(result)["accuracy"] < 0.62 and result.settings["rows"] == 200


def test_a_few_different_sequences_keep_all_their_rows():
    rng = np.random.default_rng(0)
    result = probe(rng.normal(size=(20, 30, 2)), labels=rng.integers(2, size=(20, 30)))
    assert (result.settings["rows"], result.settings["groups"]) == (600, 20)


def test_a_weak_direction_is_found_behind_misleading_strong_ones():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=60)[GROUPS]
    x = np.c_[3 * rng.normal(size=(60, 9))[GROUPS], 0.1 * labels + 0.01 * rng.normal(size=600)]
    assert line_of(probe(x, labels=labels, groups=GROUPS))["accuracy"] > 0.99


def test_a_class_that_one_group_has_costs_only_its_own_rows():
    rng = np.random.default_rng(0)
    labels = rng.choice(["a", "b"], 600).astype(object)
    labels[:2] = "rare"
    result = probe(np.c_[labels == "a", labels == "b"] * 1.0, labels=labels, groups=GROUPS)
    line = line_of(result)
    assert line["accuracy"] == pytest.approx(598 / 600) and line["log_loss"] < 0.05
    assert line["balanced_accuracy"] == pytest.approx(2 / 3)


def test_the_squares_of_a_board_are_each_a_label():
    rng = np.random.default_rng(0)
    board = rng.integers(3, size=(200, 64))
    board[:, 63] = 0
    x = np.eye(3)[board[:, :2]].reshape(200, 6)
    result = probe(x, labels=board, groups=range(200))
    accuracy = result.ranking["accuracy"]
    assert set(accuracy.index[accuracy > 0.6]) == {"labels.0", "labels.1"} and len(accuracy) == 63
    assert any("labels.63" in warning for warning in result.warnings)


def test_the_kind_of_a_label_follows_its_type():
    x, labels = three_classes()
    for given, classes, is_classes in [
        (pd.Series(labels), None, True), (labels > 0, None, True), (labels / 1, None, False),
        (labels, False, False), (labels / 1, True, True),
    ]:  # fmt: skip
        result = probe(x, labels=given, groups=GROUPS, classes=classes)
        assert result.site == "activations" and ("accuracy" in result.table) == is_classes
        assert bool(result.warnings) == (classes is None and not is_classes)
    assert list(result.confusion()) == ["0", "1", "2"]


def test_words_do_as_tokens_and_a_mask_leaves_rows_out():
    x, labels = three_classes()
    words = pd.Series(np.array(["the", "cat", "sat"])[labels])
    result = probe(x, words, labels=labels, groups=GROUPS.astype(str), mask=labels < 2)
    assert result.settings["rows"] == (labels < 2).sum() and line_of(result)["token_accuracy"] == 1


def test_class_names_stay_text(tmp_path):
    x, labels = three_classes()
    names = np.array([r"$\frac{$", "<script>alert(1)</script>", "=1+1"])
    result = probe(x, labels=names[labels], groups=GROUPS)
    result.save(tmp_path / "out")
    assert "<script>alert" not in (tmp_path / "out" / "report.html").read_text()
    assert sorted(result.confusion()) == sorted(names)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": np.zeros(599, int)}, r"shape \[599\]. There are 600 rows"),
        ({"labels": ["x"] * 600}, "All 600 usable rows of 'labels' have the one class 'x'"),
        ({"labels": np.arange(600) % 70}, "70 different whole numbers, which could be classes"),
        ({"labels": np.arange(600) % 550, "classes": True}, "550 classes in 600 rows"),
        ({"groups": np.arange(600) % 4}, "600 labelled rows fall in 4 groups"),
        ({"groups": np.arange(60)}, "each of 600 rows"),
        ({"groups": [None, *GROUPS[1:]]}, "1 of the 600 labelled rows have no group"),
        ({"labels": [None] * 600}, "None of the 600 rows has a label"),
        ({"labels": ["a", 1] * 300}, "type int and str"),
        ({"labels": ["a", "b"] * 300, "classes": False}, "can only be classes"),
        ({"mask": GROUPS}, "mask must be true or false"),
        ({"labels": None}, "nothing to read"),
    ],
)
def test_bad_input(options, message):
    x, labels = three_classes()
    with pytest.raises(pk.ProbekitError, match=message):
        probe(x, **{"labels": labels, "groups": GROUPS} | options)


class Net(torch.nn.Module):
    def __init__(self, width=24):
        super().__init__()
        self.embed = torch.nn.Embedding(4, width)
        self.rnn = torch.nn.GRU(width, width, batch_first=True)
        self.head = torch.nn.Linear(width, 4)

    def forward(self, tokens):
        return self.head(self.rnn(self.embed(tokens))[0])


def brackets(n, length, rng, deepest=3):
    """Tokens 0 and 1 open, and 2 and 3 close them. Also the top of the stack after each."""
    tokens, tops = np.zeros((n, length), int), np.zeros((n, length), object)
    for row in range(n):
        stack = []
        for t, (opens, kind) in enumerate(rng.integers(2, size=(length, 2))):
            if not stack or (opens and len(stack) < deepest):
                stack.append(kind)
                tokens[row, t] = kind
            else:
                tokens[row, t] = 2 + stack.pop()
            tops[row, t] = "(["[stack[-1]] if stack else "empty"
    return tokens, tops


def test_a_gru_from_a_plain_loop_learns_the_top_of_the_stack():
    rng = np.random.default_rng(0)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net, fresh = Net(), Net()
    optimizer, corpus = torch.optim.Adam(net.parameters(), 0.02), brackets(1000, 20, rng)[0]
    for _ in range(400):
        batch = torch.tensor(corpus[rng.integers(1000, size=32)])
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(batch[:, :-1]).mT, batch[:, 1:]).backward()
        optimizer.step()
    tokens, tops = brackets(200, 20, rng)
    result = pk.probe(net, data=tokens, labels=tops, progress=False)
    # Depth has the parity of the position, so weights by position read so shallow a stack.
    assert line_of(result)["accuracy"] >= 0.99 and result.verdict == "linear_in_tokens"
    untrained = pk.probe(fresh, data=tokens, labels=tops, progress=False)
    assert untrained.verdict == "not_learned"


def test_labels_stay_in_step_when_sequences_are_padded_cut_and_sampled():
    rng = np.random.default_rng(0)
    tokens = rng.integers(4, size=(120, 14))
    is_real = np.arange(14) >= rng.integers(5, size=(120, 1))
    encoded = {"input_ids": torch.tensor(tokens * is_real), "attention_mask": torch.tensor(is_real)}
    for data in (encoded, pd.DataFrame(np.where(is_real, tokens, -1))):
        request = Request(labels=pd.DataFrame(tokens))
        dataset = make_dataset(pk.wrap(Net(4)), request, 8, data, 900)
        assert (dataset.targets[0].values == dataset.rows.tokens[dataset.rows.cell]).all()


def test_a_function_is_a_quantity_unless_marked():
    model, data = Net(4), np.random.default_rng(0).integers(4, size=(60, 8))
    options = {"target": lambda t: t.cumsum(axis=1) % 2, "untrained_draws": 2, "progress": False}
    assert "mse" in pk.probe(model, data=data, **options).table
    assert "log_loss" in pk.probe(model, data=data, classes=True, **options).table


def test_named_symbols_are_not_guessed_to_be_ids(tmp_path):
    (tmp_path / "data.txt").write_text("a b a\nb b a\n")
    with pytest.raises(pk.ProbekitError, match="model's own ids"):
        pk.probe(Net(4), data=pk.read_sequences(tmp_path / "data.txt"), labels=[[0, 1, 0]] * 2)


def test_hidden_states_reach_the_ideal_observer_and_more_is_a_leak():
    process = pk.mess3()
    batch = process.sample(400, 12)
    logs = np.log(batch.beliefs)
    honest = line_of(probe(logs, batch, process, target="hidden_state"))
    by_hand = (softmax(logs, axis=2).argmax(axis=2) == batch.states)[:, 4:].mean()
    assert honest["ideal_accuracy"] == pytest.approx(by_hand, abs=0.01)
    assert honest["accuracy"] == pytest.approx(honest["ideal_accuracy"], abs=0.01)
    leaky = probe(np.eye(3)[batch.states], batch, process, target="hidden_state")
    assert leaky.verdict is None and "There is a leak" in leaky.warnings[0]


def test_a_published_model_retains_its_first_coin(shared_data):
    model = pk.load(shared_data / "published" / "retained-coin" / "mixture_h2_t2.pt")
    epochs = [[a, b, coin, coin] for a in (0, 1) for b in (0, 1) for coin in (0, 1)]
    tokens = np.array([first + second for first in epochs for second in epochs])
    at_the_end = np.where(np.arange(8) == 7, tokens[:, 2:3], -100)
    table = pk.probe(model, data=tokens, labels=at_the_end, groups=range(64), concat=False).table
    assert table["accuracy"].max() == pytest.approx(1)  # as its author found
    assert table["untrained_accuracy"].min() > 0.9 and "held" not in set(table["verdict"])


def test_the_papers_mess3_model_reads_the_hidden_state(shared_data):
    model = pk.load(shared_data / "published" / "shai2024" / "mess3")
    result = pk.probe(
        model, pk.mess3(), target="hidden_state", sites="blocks.3.hook_resid_post", max_rows=10_000,
        untrained_draws=2,
    )  # fmt: skip
    assert line_of(result)["accuracy"] == pytest.approx(line_of(result)["ideal_accuracy"], abs=0.01)
