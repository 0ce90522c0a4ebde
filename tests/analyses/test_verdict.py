"""The verdict, on networks whose contents are known by construction."""

from collections import Counter

import numpy as np
import pytest
import torch
from scipy.special import rel_entr

import probekit as pk
from benchmarks import known_labels
from benchmarks.known_networks import (
    Distractors,
    Filter,
    NgramTable,
    RecentTokens,
    WindowFilter,
    as_model,
)
from probekit.evidence import evaluation
from probekit.evidence.predictions import PredictionError
from probekit.processes.rows import make_rows

# The next token does not fix their beliefs, so every test can be run.
WING, ARCH = pk.wing(), pk.arch()
LENGTH, NOISE, RNG = 11, 0.01, np.random.default_rng(0)


def built(network, *arguments, **options):
    return as_model(network(*arguments, rng=np.random.default_rng(0), **options))


def outcomes(result):
    return {check.name: check.passed for check in result.checks}


def test_the_exact_filter_passes_every_test():
    result = pk.probe(built(Filter, WING, NOISE), WING, length=LENGTH)
    assert (result.verdict, result.untested, result.warnings) == ("held", (), ())
    assert list(outcomes(result).values()) == [True] * 7
    assert result.table["beyond_next_token"].item()
    finding, *lines = result.summary.splitlines()
    assert finding.startswith("Held: ") and all(line.startswith("  pass") for line in lines[:7])


@pytest.mark.parametrize(
    ("verdict", "failed", "process", "network", "arguments", "options"),
    [
        ("not_learned", "untrained", WING, Distractors, (2, NOISE), {}),
        ("not_learned", "untrained", WING, RecentTokens, (2, 6), {}),
        ("does_not_predict", "predictions", ARCH, Filter, (pk.arch(0.7), NOISE), {}),
        ("recent_tokens", "recent_tokens", WING, NgramTable, (WING, LENGTH), {}),
        ("recent_tokens", "recent_tokens", WING, WindowFilter, (WING, 8, NOISE), {}),
        ("next_token_only", "next_token", ARCH, Filter, (ARCH, NOISE), {"holds": "bent"}),
        ("partial", "whole", ARCH, Filter, (ARCH, NOISE), {"holds": "first_state"}),
    ],
)
def test_each_impostor_gets_its_own_name(verdict, failed, process, network, arguments, options):
    length = LENGTH if process is WING else 7
    model = built(network, *arguments, **options)
    result = pk.probe(model, process, length=length, untrained_draws=6)
    assert result.verdict == result.table["verdict"].item() == verdict
    assert outcomes(result)[failed] is False
    assert result.table["supported"].item() == (verdict != "not_learned")
    assert result.summary.lower().startswith(verdict.replace("_", " "))
    beyond = result.table["beyond_next_token"]
    if verdict == "does_not_predict":
        assert beyond.isna().item()
    if verdict == "next_token_only":
        assert not beyond.item()


LABELLED = {kind: (verdict, label, holds) for _, kind, verdict, label, holds in known_labels.CASES}


@pytest.mark.parametrize(
    "kind",
    ["parity", "depth, as classes on a line", "parity, 25% flipped", "label of the position",
     "label of the last 3 tokens", "a count", "one bit of twelve classes", "random labels"],
)  # fmt: skip
def test_each_kind_of_label_gets_its_own_name(kind):
    verdict, label, holds = LABELLED[kind]
    result = known_labels.probe_labels(label, holds, seed=0)
    assert result.verdict == verdict
    if kind == "a count":
        assert "no model could show more" in result.summary.splitlines()[0]
    for gain in result.table.filter(regex="gain$").dropna(axis=1):
        assert (result.table[f"{gain}_low"] <= result.table[gain]).all()
        assert (result.table[gain] <= result.table[f"{gain}_high"]).all()


def test_the_exact_belief_holds_all_that_can_be_known_of_the_hidden_state():
    batch = pk.mess3().sample(300, 10)
    twins = [np.random.default_rng(seed).normal(size=(3, 3))[batch.tokens] for seed in range(3)]
    result = pk.probe_activations(
        batch.beliefs, batch, pk.mess3(), target="hidden_state", untrained=twins
    )
    assert result.verdict == "held" and result.table["r2"].item() < 0.8
    assert result.table["share_of_ideal"].item() > 0.95


def among_noise(signal, rng, draws=3):
    """A site that holds a signal [n, L, k], and untrained ones that hold nothing."""
    site, *twins = rng.normal(size=(1 + draws, *signal.shape[:2], 8)) / 20
    site[..., : signal.shape[-1]] += signal
    return site, twins


def test_a_linear_site_is_named_where_one_fold_could_not_fit_the_history():
    rng = np.random.default_rng(0)
    tokens, tables = rng.integers(30, size=(200, 16)), rng.normal(size=(4, 16, 31, 4))
    lags = [np.pad(tokens, ((0, 0), (k, 0)), constant_values=30)[:, :16] for k in range(16)]
    site, *twins = (sum(t[k][lag] for k, lag in enumerate(lags)) for t in tables)
    result = pk.probe_activations(site, tokens, labels=site[..., 0] > 0, untrained=twins)
    assert result.verdict == "linear_in_tokens"


def test_a_label_on_few_sequences_keeps_its_rivals():
    rng, label = np.random.default_rng(0), np.tile(np.arange(20) % 3, (60, 1))
    site, twins = among_noise(np.eye(3)[label], rng)
    some = {f"{k}": np.where(rng.permutation(60)[:, None] < 12, label, -100) for k in range(6)}
    result = pk.probe_activations(site, labels=some | {"all": label}, untrained=twins)
    assert set(result.ranking["verdict"]) == {"position_only"}


def test_a_site_that_lacks_one_small_coordinate_is_partial():
    rng = np.random.default_rng(0)
    labels = rng.normal(size=(100, 10, 2)) * [10, 2]  # the first has 96% of the variance
    results = []
    for held in (labels[..., :1], labels):
        site, twins = among_noise(held, rng)
        results.append(pk.probe_activations(site, labels=labels, untrained=twins))
    assert [result.verdict for result in results] == ["partial", "held"]
    assert results[0].table["r2_low"].item() > 0.9 and "along one direction" in results[0].summary


def test_a_site_does_not_add_to_the_token_by_naming_a_group():
    rng = np.random.default_rng(0)
    tokens, speaker = rng.integers(400, size=(100, 12)), np.arange(100) % 20
    of_word = rng.normal(size=400)[tokens]
    site = np.dstack([of_word, np.eye(20)[speaker][:, None].repeat(12, axis=1)])
    twins = [rng.normal(size=(400, 21))[tokens] for _ in range(3)]
    labels = of_word + rng.normal(size=20)[speaker, None] / 2
    result = pk.probe_activations(
        site, tokens, labels=labels, groups=speaker, untrained=twins, causal=False
    )
    assert result.verdict in ("recent_tokens", "inconclusive")


def test_a_label_of_a_texts_length_is_not_held_where_few_lengths_recur():
    rng = np.random.default_rng(0)
    lengths = rng.integers(10, 500, size=150)
    site, twins = among_noise(1.0 * (np.arange(500) > 250)[:, None] * np.ones((150, 1, 1)), rng)
    result = pk.probe_activations(site, lengths=lengths, labels=lengths > 251, untrained=twins)
    assert result.verdict in ("position_only", "inconclusive")


def test_dead_features_change_no_test():
    tokens = WING.sample(300, LENGTH).tokens
    model = built(WindowFilter, WING, 7, NOISE)
    found = [m.activations(tokens)["hiding.hidden"] for m in (model, *map(model.untrained, [1, 2]))]

    def table(dead):
        site, *twins = (np.pad(x, ((0, 0), (0, 0), (0, dead))) for x in found)
        result = pk.probe_activations(site, tokens, WING, untrained=twins)
        return result.table[["window", "window_gain", "history_gain", "ngram_r2"]].to_numpy(float)

    np.testing.assert_allclose(table(0), table(64), atol=1e-6)


@pytest.mark.parametrize("window", [2, 4])
def test_a_model_that_predicts_from_a_window_is_matched_by_that_observer(window):
    process = pk.mess3()
    rows = make_rows(process, 7)
    own = rows.gather(lambda t: WindowFilter(process, window, 0, RNG).beliefs(torch.tensor(t)))
    kl = rel_entr(*map(process.next_token_from, (rows.beliefs, own))).sum(axis=1)
    assert PredictionError.of(1.2 * kl, process, rows).observer_tokens == window


@pytest.mark.parametrize("has_tokens", [True, False])
@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda x: np.roll(x, 1, 1), "shifted by one"),
        (lambda x: np.roll(x, -1, 1), "too easy to beat"),
        (lambda x: x * (np.arange(12) < 8)[:, None], "all zero"),
    ],
)
def test_spoilt_untrained_activations_get_no_verdict(spoil, words, has_tokens):
    tokens = WING.sample(100, 12).tokens
    models = [pk.recurrent(WING, "gru", seed, d_model=16) for seed in range(3)]
    site, *twins = (
        model.activations(tokens)["blocks.0.hook_resid_post"].numpy() for model in models
    )

    def probe(untrained):
        return pk.probe_activations(
            site.reshape(-1, 16), tokens.ravel() if has_tokens else None,
            labels=WING.beliefs(tokens).reshape(-1, 3), groups=np.arange(1200) // 12,
            untrained=[x.reshape(-1, 16) for x in untrained],
        )  # fmt: skip

    assert probe(twins).verdict is not None
    spoilt = probe(map(spoil, twins))
    assert spoilt.verdict is None and words in " ".join(spoilt.warnings)


@pytest.mark.parametrize("shift", [0, 1, -1])
def test_untrained_networks_that_favour_the_token_before_are_not_taken_for_shifted(shift):
    tokens, rng = np.random.default_rng(0).integers(3, size=(200, 12)), np.random.default_rng(1)
    now, before = (np.eye(3)[np.pad(tokens, ((0, 0), (lag, 0)))[:, :12]] for lag in (0, 1))
    site, *twins = (np.dstack([now, 3 * before]) @ rng.normal(size=(6, 16)) for _ in range(3))
    twins = [np.roll(x, shift, axis=1) for x in twins]
    result = pk.probe_activations(site, tokens, labels=tokens == 0, untrained=twins)
    assert (result.verdict is None) == (shift != 0)


@pytest.mark.parametrize(("process", "length", "order"), [(pk.mess3(), 7, 3), (WING, LENGTH, 5)])
def test_a_table_of_n_tokens_reaches_past_one_fewer(process, length, order):
    result = pk.probe(built(NgramTable, process, length, order=order), process, length=length)
    assert result.memory == order - 1
    assert result.gain_by_window.loc[order:, "hidden"].max() < 0.1


def noisy_beliefs(batch, spread, seed):
    """The belief, with an error of a known size that depends on the prefix alone."""
    length = batch.tokens.shape[1]
    prefix = np.cumsum((batch.tokens + 1) * 3 ** np.arange(length), axis=1)
    distinct, which = np.unique(prefix, return_inverse=True)
    errors = np.random.default_rng(seed).normal(size=(len(distinct), 3))
    return batch.beliefs + spread * errors[which.reshape(prefix.shape)]


def probe_noisy(n_sequences, own, untrained):
    batch = WING.sample(n_sequences, 16)
    twins = [noisy_beliefs(batch, spread, seed) for seed, spread in enumerate(untrained, 1)]
    return pk.probe_activations(noisy_beliefs(batch, own, 0), batch.tokens, WING, untrained=twins)


def test_too_few_draws_are_inconclusive_and_more_settle_it():
    spreads = [0.02, 0.08]
    few, many = (probe_noisy(300, 0.003, spreads * repeats) for repeats in (1, 8))
    assert few.verdict == "inconclusive" and few.table["gain"].item() > 0.5
    assert "draws are too few" in few.summary and "pass more of them" in few.summary
    assert many.table["supported"].item()


@pytest.mark.parametrize(("spread", "supported"), [(0.0035, False), (0.03, True)])
def test_one_draw_supports_only_a_gain_that_draws_do_not_reach_by_chance(spread, supported):
    result = probe_noisy(300, 0.003, [spread])  # gains of 0.27 and 0.99
    assert result.table["supported"].item() == supported
    assert result.verdict == ("inconclusive" if supported else "not_learned")
    assert any("one untrained network" in warning for warning in result.warnings)


def test_too_few_rows_for_a_short_window_are_inconclusive_and_more_settle_it():
    model = built(Filter, ARCH, NOISE)
    few, many = (pk.probe(model, ARCH, length=8, max_rows=rows) for rows in (250, 3000))
    assert few.verdict == "inconclusive" and "raise max_rows" in few.summary
    assert many.verdict == "held"


def test_untrained_draws_sets_how_many_there_are():
    result = pk.probe(built(Filter, WING, NOISE), WING, length=8, untrained_draws=7)
    assert result.settings["untrained_draws"] == {"permuted": 7} and "7 draws" in result.summary
    assert result.table["untrained_sd"].item() > 0


def test_there_is_no_verdict_without_an_untrained_control():
    batch = WING.sample(300, LENGTH)
    result = pk.probe_activations(batch.beliefs, batch.tokens, WING)
    assert result.table["r2"].item() > 0.999
    assert result.verdict is None and result.memory is None
    assert result.table[["verdict", "supported", "beyond_next_token"]].isna().all(axis=None)
    assert result.summary.startswith("No verdict") and "untrained" in result.untested


def test_the_conditional_tests_add_no_pass_over_any_network(monkeypatch):
    rows_read, forward = Counter(), Filter.forward

    def counted(network, tokens):
        rows_read[network.transitions.detach().numpy().tobytes()] += len(tokens)
        return forward(network, tokens)

    def probe():
        rows_read.clear()
        return pk.probe(model, WING, length=LENGTH), rows_read.copy()

    model = built(Filter, WING, NOISE)
    probe()  # whatever is checked only once for a model
    monkeypatch.setattr(Filter, "forward", counted)
    tested, with_rivals = probe()
    monkeypatch.setattr(evaluation, "make_rivals", lambda *_: [])
    untested, without_rivals = probe()
    assert tested.untested == () and len(untested.untested) == 4
    assert with_rivals == without_rivals and len(with_rivals) == 5  # the model and four twins
    assert all(count // 2**LENGTH == 1 for count in with_rivals.values())


@pytest.mark.filterwarnings("ignore::probekit.errors.ProbekitWarning")
@pytest.mark.parametrize(
    ("process", "verdict"), [(pk.mess3(), "held"), (pk.mess3(0.15, 0.6), "does_not_predict")]
)
def test_the_published_mess3_model_holds_only_its_own_belief(shared_data, process, verdict):
    model = pk.load(shared_data / "published" / "shai2024" / "mess3")
    result = pk.probe(model, process, sites="blocks.3.hook_resid_post", max_rows=10_000)
    assert result.verdict == verdict
    assert result.table["supported"].item()  # so that alone would not tell them apart
