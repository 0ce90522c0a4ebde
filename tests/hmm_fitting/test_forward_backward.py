from itertools import islice, product

import numpy as np
import pytest
import torch
from hmmlearn.hmm import CategoricalHMM
from hypothesis import given
from hypothesis import strategies as st

import probekit as pk
from probekit.data.corpus import Corpus
from probekit.hmm_fitting import forward_backward
from probekit.hmm_fitting.forward_backward import Tables, expected_counts, mean_loss, surprisals
from probekit.hmm_fitting.updates import (
    baum_welch,
    baum_welch_step,
    belief_net,
    loss_gradient,
    probabilities,
    random_logits,
)


def problem(n_states, n_symbols, lengths, seed=0):
    rng = np.random.default_rng(seed)
    sequences = [rng.integers(n_symbols, size=length) for length in lengths]
    return random_logits(n_states, n_symbols, rng), sequences


def plain_loss(logits, sequences):
    """The paper's recursion, one token at a time."""
    mu, a, c = (table.softmax(-1) for table in logits)
    terms = []
    for sequence in sequences:
        prior = mu
        for z in sequence:
            terms.append(-(prior @ c)[z].log())
            posterior = prior * c[:, z]
            prior = posterior / posterior.sum() @ a
    return torch.stack(terms).mean()


def peer_of(hmm):
    peer = CategoricalHMM(
        len(hmm.initial), n_features=hmm.emission.shape[1], n_iter=1, init_params=""
    )
    peer.startprob_, peer.transmat_, peer.emissionprob_ = hmm
    return peer


def stacked(sequences):
    return np.concatenate(sequences)[:, None], [len(sequence) for sequence in sequences]


@given(
    st.integers(1, 9), st.integers(2, 6), st.lists(st.integers(1, 12), max_size=5), st.integers(0)
)
def test_the_gradient_is_that_of_autograd_through_the_plain_recursion(
    n_states, n_symbols, lengths, seed
):
    logits, sequences = problem(n_states, n_symbols, [*lengths, 7], seed)
    leaves = [torch.tensor(table, requires_grad=True) for table in logits]
    loss = plain_loss(leaves, sequences)
    corpus = Corpus.of(sequences)
    first_tokens = plain_loss(leaves, [sequence[:1] for sequence in sequences])
    rest = (loss * corpus.n_tokens - first_tokens * len(corpus)).item() / corpus.n_scored
    assert mean_loss(probabilities(logits), corpus) == pytest.approx(rest, abs=1e-12)
    expected = torch.autograd.grad(loss, leaves)
    for ours, theirs in zip(loss_gradient(logits, corpus), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-12)


def test_belief_net_takes_the_steps_of_torchs_adamw():
    logits, sequences = problem(4, 5, [9, 6, 12])
    leaves = [torch.tensor(table, requires_grad=True) for table in logits]
    optimizer = torch.optim.AdamW(leaves, lr=0.1, weight_decay=0.01)
    steps = belief_net(
        logits, Corpus.of(sequences), np.random.default_rng(0),
        batch_size=3, learning_rate=0.1, dropout=0.0, dtype=np.float64,
    )  # fmt: skip
    for hmm in islice(steps, 15):
        optimizer.zero_grad()
        plain_loss(leaves, sequences).backward()
        optimizer.step()
        for ours, theirs in zip(hmm, leaves, strict=True):
            np.testing.assert_allclose(ours, theirs.detach().softmax(-1), atol=1e-9)


@pytest.mark.parametrize(("n_states", "n_symbols"), [(2, 2), (7, 3), (64, 32)])
def test_one_baum_welch_step_is_hmmlearns(n_states, n_symbols, monkeypatch):
    monkeypatch.setattr(forward_backward, "_BLOCK_VALUES", 1)  # so that there are several blocks
    lengths = np.random.default_rng(1).integers(1, 300, size=40)
    logits, sequences = problem(n_states, n_symbols, lengths)
    start = probabilities(logits)
    peer = peer_of(start).fit(*stacked(sequences))
    expected = peer.startprob_, peer.transmat_, peer.emissionprob_
    for ours, theirs in zip(baum_welch_step(start, Corpus.of(sequences))[0], expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-10)


@pytest.mark.parametrize("process", [pk.mess3(), pk.rrxor()], ids=["mess3", "rrxor"])
def test_the_likelihood_never_falls(process):
    sequences = [row[: 5 + k] for k, row in enumerate(process.sample(30, 40).tokens)]
    start = probabilities(random_logits(5, process.n_symbols, np.random.default_rng(0)))
    hmms = [start, *(hmm for hmm, _ in islice(baum_welch(start, Corpus.of(sequences)), 80))]
    likelihoods = [peer_of(hmm).score(*stacked(sequences)) for hmm in hmms]
    assert np.diff(likelihoods).min() > -1e-9
    assert likelihoods[-1] > likelihoods[0] + 20


def test_counts_are_those_of_summing_over_every_path():
    logits, (tokens,) = problem(3, 2, [5])
    mu, a, c = hmm = probabilities(logits)
    expected = Tables(*map(np.zeros_like, hmm))
    for path in map(np.array, product(range(3), repeat=5)):
        chance = mu[path[0]] * a[path[:-1], path[1:]].prod() * c[path, tokens].prod()
        expected.initial[path[0]] += chance
        np.add.at(expected.transition, (path[:-1], path[1:]), chance)
        np.add.at(expected.emission, (path, tokens), chance)
    for ours, theirs in zip(expected_counts(hmm, Corpus.of([tokens]))[0], expected, strict=True):
        np.testing.assert_allclose(ours, theirs / expected.initial.sum(), atol=1e-14)


def test_single_precision_stays_close_over_long_sequences():
    logits, sequences = problem(16, 9, [16_000, 3_000])
    hmm, corpus = probabilities(logits), Corpus.of(sequences)
    single, double = (expected_counts(hmm, corpus, dtype) for dtype in (np.float32, np.float64))
    np.testing.assert_allclose(single[1], double[1], rtol=1e-6)
    for ours, exact in zip(single[0], double[0], strict=True):
        np.testing.assert_allclose(ours, exact, rtol=1e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_unvisited_state_and_an_impossible_token_give_no_nan(dtype):
    hmm = Tables(np.array([1.0, 0, 0]), np.eye(3)[[1, 0, 2]], np.eye(4)[:3])
    corpus = Corpus.of([np.array([0, 1] * 50), np.array([0, 3, 3, 0, 0, 1])])
    assert np.isfinite(surprisals(hmm, corpus, dtype)).all()
    for table in baum_welch_step(hmm, corpus, dtype)[0]:
        np.testing.assert_allclose(table.sum(axis=-1), 1)
