"""Labelled input that could give a plausible wrong number."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

import probekit as pk
from probekit.data.rows import pieces_within
from probekit.evidence.dataset import Request

pytestmark = pytest.mark.filterwarnings("ignore::probekit.errors.ProbekitWarning")
TOKENS = np.random.default_rng(0).integers(4, size=(40, 6))
PARITY = (TOKENS == 0).cumsum(axis=1) % 2
NOISE = np.random.default_rng(1).normal(size=(40, 6, 2))


def probe(*arguments, **options):
    return pk.probe_activations(*arguments, progress=False, **options)


def said(result, words):
    return any(words in warning for warning in result.warnings)


def test_copies_of_a_few_rows_are_held_out_together_unless_they_are_the_tokens():
    rng, kind = np.random.default_rng(0), np.arange(40).repeat(4)
    x, labels = rng.normal(size=(40, 48))[kind], rng.normal(size=40)[kind]
    result = probe(x, labels=labels)
    assert result.table["r2"].item() < 0.3 and said(result, "held out with its copies")
    for result in (probe(x, kind, labels=labels), probe(x[:36], labels=labels[:36])):
        assert result.table["r2"].item() > 0.7 and said(result, "split across folds")


def test_pairs_with_opposite_labels_get_no_verdict_until_they_are_grouped():
    rng, pair, labels = np.random.default_rng(0), np.arange(60).repeat(2), np.arange(120) % 2
    site, *twins = rng.normal(size=(3, 60, 200))[:, pair] + 0.3 * rng.normal(size=(3, 120, 200))
    apart = probe(site, labels=labels, untrained=twins)
    assert apart.verdict is None and said(apart, "Pass groups=")
    assert probe(site, labels=labels, untrained=twins, groups=pair).verdict == "not_learned"


def never_trained(seed, tokens):
    rng, states = np.random.default_rng(seed), [np.zeros((len(tokens), 8))]
    table, mixing = rng.normal(size=(4, 8)), rng.normal(size=(8, 8)) / 5
    for column in tokens.T:
        states.append(np.tanh(table[column] / 2 + states[-1] @ mixing))
    return np.stack(states[1:], axis=1)


@pytest.mark.parametrize("layout", ["sequences", "rows", "later rows and their tokens"])
@pytest.mark.parametrize("is_aligned", [True, False])
def test_untrained_arrays_from_other_inputs_leave_no_verdict(layout, is_aligned):
    tokens, other = np.random.default_rng(0).integers(4, size=(2, 40, 16))

    def laid_out(x):
        x = x[:, 10:] if "later" in layout else x  # where no two rows are equal
        return x if layout == "sequences" else x.reshape(-1, *x.shape[2:])

    result = probe(
        laid_out(never_trained(0, tokens)),
        laid_out(tokens) if "tokens" in layout else None,
        labels=laid_out(np.roll(tokens, 1, axis=1) / 2),
        untrained=[laid_out(never_trained(s, tokens if is_aligned else other)) for s in (1, 2)],
    )
    assert (result.verdict is not None) == is_aligned != said(result, "taken on other inputs")
    assert not said(result, "could not be checked")


def test_it_is_said_where_untrained_arrays_cannot_be_checked():
    result = probe(NOISE, labels=PARITY / 2, untrained=[NOISE[::-1], np.roll(NOISE, 7, axis=0)])
    assert said(result, "could not be checked")


def test_labels_do_not_replace_the_states_of_a_batch():
    process = pk.mess3()
    batch = process.sample(40, 5)
    request = Request(process=process, target="hidden_state", labels=batch.tokens % 2)
    labels = request.with_states_of(batch).labels
    assert labels["hidden_state"] is batch.states and labels["labels"] is request.labels
    with pytest.warns(UserWarning, match="read as the true hidden states"):
        assert list(request.with_states_of(batch.tokens).labels) == ["hidden_state"]


@pytest.mark.parametrize(
    ("function", "classes", "has_gaps"),
    [
        (lambda t: np.where(t == 3, -100, t % 2), True, True),
        (lambda t: np.ma.array(np.where(t % 2, "a", "b"), mask=t == 3), None, True),
        (lambda t: np.ma.masked_equal(t, 3), None, True),
        (lambda t: np.where(t == 3, -100, t % 2), None, False),
    ],
)
def test_the_gaps_of_a_function(function, classes, has_gaps):
    tokens = TOKENS[:, 0].repeat(2)[:, None]
    result = probe(
        NOISE[:, :2].reshape(80, 1, 2), tokens, target=function, classes=classes, groups=range(80)
    )
    assert result.settings["rows"] == 80 - has_gaps * (tokens == 3).sum()
    assert said(result, "read as a value") != has_gaps


@pytest.mark.parametrize("scale", [1e4, 1e5])
def test_classes_are_read_beside_much_larger_coordinates(scale):
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=300)
    x = (rng.normal(size=(300, 8)) + 8 * np.eye(8)[labels]) * np.where(np.arange(8) < 3, 1, scale)
    assert probe(x, labels=labels).table["r2"].item() > 0.95


def test_it_is_said_that_a_string_is_a_label_for_each_character():
    assert said(probe(NOISE, labels=["honest", "untrue"] * 20), "each character")


def test_activations_in_a_series_or_an_array_of_objects():
    ragged = [x[: 3 + k % 4] for k, x in enumerate(NOISE)]
    for x in (pd.Series(ragged, index=range(5, 45)), np.array(ragged, object)):
        result = probe(x, labels=[own[:, 0] for own in ragged])
        assert result.settings["rows"] == 180 and result.table["r2"].item() > 0.99


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (sparse.csr_array(NOISE[:, 0]), "toarray"),
        (torch.tensor(NOISE[:, 0]).to_sparse(), "to_dense"),
        (pd.DataFrame(NOISE[:, 0]).assign(word="the"), "column of text"),
    ],
)
def test_activations_that_are_not_dense_numbers_are_refused(x, message):
    with pytest.raises(pk.ProbekitError, match=message):
        probe(x, labels=PARITY[:, 0])


@pytest.mark.parametrize("kind", [list, pd.Categorical])
def test_words_may_begin_with_a_gap(kind):
    words, values = kind([None, "None", "the"] * 20), np.array([0.5, 2, 1] * 20)
    result = probe(NOISE.reshape(-1, 2)[:60], words, labels=values)
    assert result.table["token_r2"].item() > 0.99


def test_prompts_that_share_a_template_are_told_of_groups():
    tokens = np.c_[np.tile(np.arange(5), (40, 1)), np.arange(40)]
    with pytest.raises(pk.ProbekitError, match=r"share a template.*groups="):
        probe(NOISE, tokens, labels=PARITY)


def test_an_id_that_the_model_lacks_is_reported_where_it_stands():
    tokens = TOKENS % 3
    tokens[7, 0], tokens[7, 5] = -1, 9
    model = pk.recurrent(pk.mess3(), "tanh", d_model=2, d_state=2)
    with pytest.raises(pk.ProbekitError, match="Token 9 at position 5 of sequence 7"):
        pk.probe(model, data=tokens, labels=PARITY, length=3, untrained_draws=2)


def test_pieces_are_not_counted_as_sequences():
    note = pieces_within(list(TOKENS), 3, 90, 0, merged=False).notes[-1]
    assert "30 of the 80 pieces of the data's 40 sequences" in note


def test_one_constant_label_does_not_stop_the_others():
    labels = pd.DataFrame({"a": NOISE[:, 0, 0], "flat": 1, "level": 0.5})
    result = probe(NOISE[:, 0], labels=labels)
    assert list(result.ranking.index) == ["a"] and said(result["a"], "only: flat, level")
