from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

import probekit as pk
from probekit.data.corpus import Corpus
from probekit.data.tokens import Sequences
from probekit.hmm_fitting.validation import baseline_surprisals, process_surprisals, split_data


def split(data, symbols=None, validation=0.1, chunk_length=None):
    return split_data(data, symbols, validation, chunk_length, seed=0)


def spelled(corpus):
    return [sequence.tolist() for sequence in corpus]


def test_chunks_and_windows_never_cross_a_boundary():
    corpus = Corpus.of([np.arange(5), np.arange(5, 7), np.arange(7, 10)])
    assert spelled(corpus.cut(3)) == [[0, 1, 2], [3, 4], [5, 6], [7, 8, 9]]
    assert corpus.windows(3).T.tolist() == [[0, 1, 2], [1, 2, 3], [2, 3, 4], [7, 8, 9]]


def test_a_long_sequence_is_dealt_out_whole_and_without_overlap():
    data = split(np.arange(10_240))
    assert (len(data.training), len(data.validation)) == (36, 4)
    assert (data.chunk_length, data.mid_stream) == (256, True)
    assert sorted(np.concatenate([*data.training, *data.validation])) == list(range(10_240))


def test_many_sequences_stay_whole():
    data = split(pk.mess3().sample(20, 600))
    assert set(data.training.lengths) == {600}
    assert (data.chunk_length, data.mid_stream) == (None, False)


@pytest.mark.parametrize(
    ("data", "symbols", "expected"),
    [
        ("banana" * 9, None, ("a", "b", "n")),
        (list("banana" * 9), None, ("a", "b", "n")),
        (["ba", "", "nana"], None, ("a", "b", "n")),
        ([["to", "be"], ["or", "not", "to"]], None, ("be", "not", "or", "to")),
        (["to", "be"] * 20, ["to", "be"], ("to", "be")),
        ([[0, 3], [1, 1, 0]], None, ("0", "1", "2", "3")),
        ([[0, 1], [1, 1, 0]], 3, ("0", "1", "2")),
        (Sequences([np.array([1, 0, 1])] * 2, ("y", "x", "z")), None, ("y", "x", "z")),
        (["ba", "ab"], "cba", ("c", "b", "a")),
    ],
)
def test_the_alphabet(data, symbols, expected):
    assert split(data, symbols).symbols == expected


def test_baselines_are_smoothed_counts():
    training, held = "abracadabra", "cabbad"
    data = split([training], validation=[held])
    pairs = Counter(pairwise(training))
    single = {z: (training[1:].count(z) + 1 / 5) / 11 for z in "abcdr"}
    bigram = [(pairs[a, b] + single[b]) / (training[:-1].count(a) + 1) for a, b in pairwise(held)]
    found = baseline_surprisals(data)
    assert found["unigram"] == pytest.approx(-np.log([single[z] for z in held[1:]]).sum())
    assert found["bigram"] == pytest.approx(-np.log(bigram).sum())


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([], {}, "no data"),
        ("", {}, "no data"),
        (None, {}, "no data"),
        ([[], []], {}, "empty"),
        ("a" * 500, {}, "only the symbol 'a'"),
        (np.full((30, 9), 2), {"symbols": 3}, "only the symbol '2'"),
        ([[0], [1], [0]], {}, "has two tokens"),
        ("corpus.txt", {}, "read_sequences"),
        (Path("corpus.txt"), {}, "read_sequences"),
        ([[0, -1], [1, 0]], {}, "outside the alphabet"),
        ([[0.5, 1.0], [1.0, 0.0]], {}, "whole numbers"),
        ([[0, 10**9], [1, 0]], {}, "past the limit"),
        ([[0, 1], ["a", "b"]], {}, "mixes integers with names"),
        ("abc" * 50, {"symbols": "ab"}, "'c' at position 2"),
        ("abc" * 50, {"symbols": "abca"}, "different names"),
        ("abc" * 50, {"validation": 0}, "share above 0"),
        ("abc" * 50, {"validation": float("nan")}, "share above 0"),
        ("abc" * 50, {"chunk_length": 1}, "chunk_length"),
    ],
)
def test_bad_data_is_refused(data, options, message):
    with pytest.raises(pk.ProbekitError, match=message):
        split(data, **options)


def test_copies_count_once_in_the_split_and_in_the_standard_error():
    few = pk.mess3().sample(40, 30).tokens
    once, repeated = split(few), split(np.repeat(few, 20, axis=0))
    assert spelled(repeated.validation)[::20] == spelled(once.validation)
    errors = [
        data.standard_error(baseline_surprisals(once)["bigram"].repeat(copies))
        for data, copies in [(once, 1), (repeated, 20)]
    ]
    assert errors[1] == pytest.approx(errors[0])
    assert not once.warnings
    assert "760 of the 800" in repeated.warnings[0]


def test_copies_do_not_buy_states():
    copies = np.repeat(pk.mess3().sample(25, 30, seed=2).tokens, 8, axis=0)
    fit = pk.fit_hmm(copies, [3, 12], method="baum_welch", restarts=1, progress=False)
    assert fit.process.n_states == 3
    assert "175 of the 200" in fit.warnings[0]


def test_validation_that_repeats_the_training_data_is_reported():
    tokens = pk.mess3().sample(30, 30).tokens
    assert "4 of the 5 validation" in split(tokens[:29], validation=tokens[25:]).warnings[0]
    assert "All 20 sequences are the same" in split("ab" * 1000).warnings[0]


def test_short_sequences_that_coincide_leave_the_validation_loss_near_the_true_one():
    process = pk.mess3()
    true_loss = -process.log_prob(process.sample(20_000, 6, seed=9).tokens)[:, 1:].mean()
    for seed in range(4):
        data = split_data(process.sample(2000, 6, seed=seed).tokens, None, 0.1, None, seed)
        surprisals = process_surprisals(process, data.validation)
        assert len(data.validation) == 200 and not data.warnings
        assert abs(data.loss(surprisals) - true_loss) < 3 * data.standard_error(surprisals) < 0.12
