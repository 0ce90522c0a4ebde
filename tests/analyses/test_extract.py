"""Extraction, against exact filters whose process is known and the published checkpoints."""

import os
from itertools import product

import numpy as np
import pytest
import torch

import probekit as pk
from probekit.analyses.extract.basis import _cross_entropy
from probekit.analyses.extract.words import Words, thinned
from tests.device_rules import pretend_device
from tests.exact_filter import ExactFilter

pytestmark = pytest.mark.filterwarnings("ignore::probekit.errors.ProbekitWarning")

NAMED = [
    "mess3", "wing", "strata", "arch", "rrxor", "z1r", "even", "golden_mean", "simple_nonunifilar",
    "bloch_walk",
]  # fmt: skip


def words(n_symbols, length):
    return np.array(list(product(range(n_symbols), repeat=length)))


def chance_of(process, word):
    state = process.first[word[0]]
    for token in word[1:]:
        state = state @ process.transitions[token]
    return state @ process.ones


def hankel_values(process, depth):
    """The singular values of P(uv), over every past and future of up to `depth` tokens."""
    pasts, futures = [process.first], [process.ones[None]]
    for _ in range(depth):
        pasts.append(np.vstack([pasts[-1] @ operator for operator in process.transitions]))
        futures.append(np.vstack([futures[-1] @ operator.T for operator in process.transitions]))
    left, right = (np.linalg.qr(np.vstack(part), mode="r") for part in (pasts[:-1], futures))
    values = np.linalg.svd(left @ right.T, compute_uv=False)
    return values / values[0]


def assert_same_words(found, process, length=5, atol=1e-7):
    """Given the first token, which a model without a BOS token does not predict."""
    for word in words(process.n_symbols, length)[::3]:
        if (first := chance_of(process, word[:1])) > 0:
            given_first = chance_of(found, word) / chance_of(found, word[:1])
            assert given_first == pytest.approx(chance_of(process, word) / first, abs=atol)


def test_fifty_random_hmms_have_the_rank_of_their_hankel_matrix():
    clear = 0
    for seed in range(54):
        n_states, n_symbols = 2 + seed % 7, 2 + seed % 3
        process = pk.random_hmm(n_states, n_symbols, sparsity=(0.8, 0.5)[seed % 2], seed=seed)
        result = pk.extract(ExactFilter(process, 12), max_rows=20_000)
        values = hankel_values(process, 6)
        assert result.kl < 1e-6, process.name
        if not ((values > 1e-13) & (values < 1e-7)).any():
            clear += 1
            assert result.n_states == (values > 1e-10).sum(), process.name
    assert clear >= 50


@pytest.mark.parametrize("name", NAMED)
def test_named_processes_from_a_short_context(name):
    process = getattr(pk, name)()
    result = pk.extract(ExactFilter(process, 10 if name == "rrxor" else 8), process)
    assert not result.may_have_more_states and "at least" not in result.summary
    assert (
        result.verdict == "found" and result.n_states == (hankel_values(process, 5) > 1e-10).sum()
    )
    assert result.kl < 1e-8 and result.kl_from_process < 1e-8
    assert_same_words(result.process, process)
    expected = np.poly(process.transitions.sum(axis=0))
    assert np.poly(result.eigenvalues) == pytest.approx(expected, abs=1e-5)
    assert result.comparison.at["states", "given"] == process.n_states


@pytest.mark.parametrize(("length", "warns"), [(6, True), (8, False)])
def test_a_finding_gives_its_length_and_warns_if_that_is_short(length, warns):
    result = pk.extract(ExactFilter(pk.rrxor(), length))
    assert f"on words of up to {length} tokens" in result.summary.splitlines()[0]
    assert result.verdict != "found" and result.may_have_more_states
    assert (result.n_states < 5) == any("More states may" in w for w in result.warnings) == warns


class Urn(torch.nn.Module):
    """A Pólya urn, which no finite HMM gives."""

    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding.from_pretrained(torch.eye(2))

    def forward(self, tokens):
        return (self.embed(tokens).cumsum(1) + 1).log()


@pytest.mark.parametrize(
    ("length", "failing"), [(8, "two_tables"), (12, "two_tables"), (24, "gap")]
)
def test_no_number_of_states_is_found_where_there_is_none(length, failing):
    result = pk.extract(pk.wrap(Urn(), logits=True), length=length, max_rows=20_000)
    assert result.verdict == "approximate"
    assert [check.name for check in result.checks if check.passed is False] == [failing]


def test_mess3_comes_back_in_its_own_basis():
    process = pk.mess3(0.15, 0.6)
    found = pk.extract(ExactFilter(process, dtype=torch.float32)).process
    assert isinstance(found, pk.HMM) and found.shift_invariant
    assert found.transitions == pytest.approx(process.transitions, abs=1e-5)


@pytest.mark.parametrize("bos", [False, True])
@pytest.mark.parametrize(
    "process",
    [
        pk.HMM(pk.mess3().transitions, [0.9, 0.1, 0]),
        pk.HMM(pk.rrxor().transitions, [1, 0, 0, 0, 0]),
        pk.HMM(pk.z1r().transitions, [1, 0, 0]),  # 1 cannot come first
    ],
)
def test_a_start_that_is_not_stationary(process, bos):
    result = pk.extract(ExactFilter(process, 11, bos=bos))
    assert result.n_states == process.n_states and not result.process.shift_invariant
    assert_same_words(result.process, process)
    if bos:
        assert result.process.first_token == pytest.approx(process.first_token, abs=1e-7)


def test_a_start_that_is_never_returned_to_is_a_state():
    transitions = np.pad(pk.golden_mean().transitions, ((0, 0), (0, 1), (0, 1)))
    transitions[0, 2, 0], transitions[1, 2, 1] = 0.3, 0.7  # the opposite of every later step
    process = pk.HMM(transitions, [0, 0, 1])
    result = pk.extract(ExactFilter(process, bos=True))
    assert result.n_states == 3 and "One state is the start" in result.summary
    assert_same_words(result.process, process)


def test_a_mixture_keeps_both_eigenvalues_of_one():
    process = pk.mixture([pk.mess3(), pk.mess3(0.15, 0.6)])
    result = pk.extract(ExactFilter(process), process)
    assert result.n_states == 6 and result.kl_from_process < 1e-8
    assert result.eigenvalues == pytest.approx([1, 1, 0.85, 0.85, 0.55, 0.55], abs=1e-4)


def test_many_symbols_are_sampled():
    process = pk.random_hmm(12, 24, seed=1)
    result = pk.extract(ExactFilter(process, 8), process, max_rows=20_000)
    assert result.n_states == 12 and result.kl_from_process < 1e-8


def test_a_model_that_ignores_the_context_has_one_state():
    result = pk.extract(ExactFilter(pk.HMM([[[0.3]], [[0.7]]])))
    assert result.n_states == 1 and "barely depend on the context" in result.summary
    assert result.process.first_token == pytest.approx([0.3, 0.7])


@pytest.fixture(scope="module")
def untrained():
    return pk.transformer(pk.mess3(), n_layers=1, d_model=16, d_mlp=16, n_ctx=7)


def test_a_poor_fit_is_no_finding(untrained, tmp_path):
    result = pk.extract(untrained)
    assert result.verdict == "no_fit" and result.summary.startswith("No fit")
    assert result.process is None and result.n_states is None and result.eigenvalues is None
    assert not result.table["fits"].any() and next(iter(result.plots())) == "kl"
    family = pk.extract(untrained, family="mess3")
    assert family.verdict == "no_fit" and family.parameters is None and family.process is None
    family.save(tmp_path)
    assert not (tmp_path / "extracted.json").exists()


def test_a_column_is_exported_under_either_name(untrained):
    result = pk.extract(untrained, max_rows=3000)
    assert len(result.shown_table()) < len(result.table)
    assert result.to_latex(columns={"kl": "KL"}) == result.to_latex(columns=["KL"])
    assert result.to_csv(columns=["KL", "kl_short"]).startswith("n_states,KL,kl_short\n1,")


def test_too_few_states_are_given_back_as_a_poor_fit():
    result = pk.extract(ExactFilter(pk.mess3()), n_states=2)
    assert (result.verdict, result.n_states) == ("no_fit", 2)
    assert not result.process.extracted and "poor fit" in result.process.name
    batch = result.process.sample(50, 300)
    assert batch.next_token.min() > 0 and np.isfinite(batch.beliefs).all()


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("mess3", {"x": 0.15, "alpha": 0.6}),
        ("wing", {"alpha": 0.8, "x": 0.3}),
        ("arch", {"alpha": 0.7}),
        ("rrxor", {"p1": 0.3, "p2": 0.6}),
        ("golden_mean", {"p": 0.8}),
        ("bloch_walk", {"a": 2.0, "b": 51**0.5}),
    ],
)
def test_a_family_gives_its_parameters(name, parameters):
    result = pk.extract(ExactFilter(getattr(pk, name)(**parameters), 6), family=name)
    assert result.parameters == pytest.approx(parameters, abs=1e-3) and result.process.extracted


def test_the_wrong_family_does_not_fit():
    assert pk.extract(ExactFilter(pk.even(), 6), family="golden_mean").parameters is None


@pytest.mark.parametrize("share", [0.5, 0.1])
def test_a_family_that_forbids_some_of_the_models_words_does_not_fit(share):
    both = pk.mixture([pk.z1r(), pk.rrxor()], [1 - share, share])
    result = pk.extract(ExactFilter(both, 32), family="z1r", max_rows=8000)
    assert result.verdict == "no_fit" and result.process is None
    assert [check.passed for check in result.checks] == [True, False]
    forbidden = float(result.checks[1].figures.split()[2].removesuffix("%")) / 100
    assert forbidden == pytest.approx(share, abs=0.02)


def test_a_steady_leak_to_forbidden_words_still_fits():
    exact = pk.z1r().transitions
    leaky = pk.HMM(0.99 * exact + 0.01 * exact[::-1])  # one token in a hundred is flipped
    result = pk.extract(ExactFilter(leaky, 32), family="z1r", max_rows=8000)
    assert result.verdict == "found" and [check.name for check in result.checks] == ["fit", "words"]


@pytest.fixture(scope="module")
def belief_net():
    return pk.BeliefNet.from_process(pk.mess3())


@pytest.mark.parametrize("suffix", [".json", ".npz"])
def test_the_process_is_still_the_models_own_after_saving(belief_net, tmp_path, suffix):
    found = pk.extract(belief_net, length=6).process
    again = pk.load_process(found.save(tmp_path / f"own{suffix}"))
    assert again.extracted and np.array_equal(again.transitions, found.transitions)
    result = pk.probe(belief_net, again, length=6, untrained_draws=2)
    assert "predictions" in result.untested and "hidden states of an HMM" in result.summary


def test_another_models_process_is_not_taken_for_its_own(belief_net):
    theirs = pk.extract(pk.BeliefNet.from_process(pk.mess3(0.07, 0.7)), length=6).process
    result = pk.probe(belief_net, theirs, length=7)
    assert result.verdict == "does_not_predict" and "model's own" not in result.summary
    assert any("predictions are" in warning for warning in result.warnings)


def test_a_probe_says_which_parameters_the_model_does_fit(belief_net):
    result = pk.probe(belief_net, pk.mess3(0.07, 0.7), length=7)
    assert result.verdict == "does_not_predict"
    assert "do fit Mess3 with x = 0.05, alpha = 0.85" in result.summary


def test_a_probe_says_when_no_parameters_fit(untrained):
    from probekit.evidence.family_fit import family_remarks

    assert "No parameters of Mess3 fit" in family_remarks(untrained, pk.mess3(), 7, 0)[0]
    assert family_remarks(untrained, pk.random_hmm(3, 3), 7, 0) == []


def test_states_appear_across_checkpoints(untrained):
    result = pk.extract_checkpoints({0: untrained, 50: ExactFilter(pk.mess3(), 7)})
    assert result.table["verdict"].tolist() == ["no_fit", "found"]
    assert "the last shows 3 states" in result.summary
    assert result.singular_values.at[50, 4] < 1e-9 < result.singular_values.at[0, 4]


@pytest.mark.parametrize("analysis", ["extract_checkpoints", "probe_checkpoints", "spectrum"])
def test_a_damaged_early_checkpoint_is_refused_before_any_work(untrained, analysis, tmp_path):
    for step in (1, 2):
        untrained.save(tmp_path / f"step-{step}")
    os.truncate(tmp_path / "step-1.safetensors", 3000)
    with pytest.raises(pk.ProbekitError, match="step-1"):
        getattr(pk, analysis).plan(tmp_path, pk.mess3())


class NoHead(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn = torch.nn.Embedding(3, 8), torch.nn.GRU(8, 8, batch_first=True)

    def forward(self, tokens):
        return self.rnn(self.embed(tokens))[0]


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: pk.wrap(NoHead(), logits=False), {}, "has no logits"),
        (lambda: pk.exact_tracker(pk.group("C2")), {}, "model of a group"),
        (lambda: pk.recurrent(pk.group("C2"), "gru"), {"process": pk.group("C2")}, "group's state"),
        (lambda: pk.BeliefNet(2, 65), {}, "limit is 2 to 64"),
        (lambda: pk.BeliefNet(2, 2), {"n_states": 65}, "limit of 64"),
        (lambda: pk.BeliefNet(2, 2), {"family": "mess3"}, "vocabulary has 2"),
        (lambda: pk.BeliefNet(2, 2), {"family": "random_hmm"}, "Unknown family"),
        (lambda: pk.BeliefNet(2, 2), {"family": "even", "n_states": 2}, "Leave n_states out"),
        (lambda: ExactFilter(pk.even(), 4), {}, "need 5"),
        (lambda: ExactFilter(pk.even()), {"length": 11}, "past the model's context"),
        (lambda: ExactFilter(pk.even()), {"n_states": 5}, "at most 2 states"),
    ],
)
def test_refusals(make, options, message):
    with pytest.raises(pk.ProbekitError, match=message):
        pk.extract(make(), **options)


def test_diverged_weights_are_refused(untrained):
    model = untrained.copy()
    torch.nn.init.constant_(model.network.head.bias, np.nan)
    with pytest.raises(pk.ProbekitError, match="not finite"):
        pk.extract(model)


@pytest.mark.parametrize("kind", ["mps", "cuda"])
def test_on_a_device(untrained, kind):
    model = pk.transformer(pk.mess3(), n_layers=1, d_model=8, d_mlp=8).translated(bos=2)
    expected = pk.extract(model, length=5, device="cpu").singular_values
    with pretend_device(kind):
        found = pk.extract(model, length=5, device=kind).singular_values
    assert found == pytest.approx(expected, abs=1e-5)


def test_thinning_keeps_each_weight_on_average():
    rng, weights = np.random.default_rng(0), np.array([0.5, 0.2, 0.1, 0.1, 0.05, 0.03, 0.02])
    draws = [thinned(weights, 3, rng) for _ in range(2000)]
    assert max(len(kept) for kept, _ in draws) == 3
    assert np.mean([np.bincount(*draw, 7) for draw in draws], 0) == pytest.approx(weights, abs=0.01)


def test_the_gradient_that_refines_an_hmm():
    rng, tokens = np.random.default_rng(0), words(2, 3)
    sample = Words(tokens, rng.dirichlet(np.ones(8)), np.log(rng.dirichlet([1, 1], (8, 3))))
    moves, step, start = rng.random((2, 3, 3)), rng.normal(size=(2, 3, 3)) * 1e-6, np.ones(3) / 3
    above, below = (_cross_entropy(moves + sign * step, start, sample)[0] for sign in (1, -1))
    slope = _cross_entropy(moves, start, sample)[1]
    assert (above - below) / 2 == pytest.approx((slope * step).sum(), rel=1e-5)


def test_the_papers_mess3(shared_data):
    model = pk.load(shared_data / "published" / "shai2024" / "mess3")
    result = pk.extract(model)
    assert result.n_states == 3 and result.eigenvalues == pytest.approx([1, 0.85, 0.85], abs=0.01)
    assert result.verdict == "found" and "at least 3 states" in result.summary
    found = pk.extract(model, family="mess3").parameters
    assert found["x"] == pytest.approx(0.05, abs=0.005)
    assert found["alpha"] == pytest.approx(0.85, abs=0.01)


def test_the_papers_rrxor(shared_data):
    result = pk.extract(pk.load(shared_data / "published" / "shai2024" / "rrxor"), pk.rrxor())
    assert result.n_states == 5 and result.kl_from_process < 5e-3
    assert isinstance(result.process, pk.HMM)


def test_a_last_position_that_was_never_trained(shared_data):
    result = pk.extract(pk.load(shared_data / "published" / "wrapped-checkpoint" / "mess3_fast.pt"))
    assert result.n_states == 3 and result.settings["length"] == 9
    assert "never have been trained" in result.warnings[0]
