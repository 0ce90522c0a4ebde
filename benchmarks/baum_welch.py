"""One Baum-Welch iteration with 64 states, against hmmlearn."""

import time
from functools import partial

import numpy as np
from hmmlearn.hmm import CategoricalHMM

import probekit as pk
from probekit.data.corpus import Corpus
from probekit.hmm_fitting.forward_backward import Tables
from probekit.hmm_fitting.updates import baum_welch_step, probabilities, random_logits

N_STATES, N_SYMBOLS, N_SEQUENCES, LENGTH = 64, 128, 256, 256


def probekit_step(start, tokens):
    return baum_welch_step(start, Corpus.of(tokens))[0]


def hmmlearn_step(start, tokens, implementation):
    peer = CategoricalHMM(
        N_STATES, n_features=N_SYMBOLS, n_iter=1, init_params="", implementation=implementation
    )
    peer.startprob_, peer.transmat_, peer.emissionprob_ = start
    peer.fit(tokens.reshape(-1, 1), [LENGTH] * len(tokens))
    return Tables(peer.startprob_, peer.transmat_, peer.emissionprob_)


def seconds(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def compare_baum_welch():
    """Ours and the faster of hmmlearn's two, both in float64, once they are seen to agree."""
    tokens = pk.belief_net_process(N_SYMBOLS, n_states=N_STATES).sample(N_SEQUENCES, LENGTH).tokens
    start = probabilities(random_logits(N_STATES, N_SYMBOLS, np.random.default_rng(0)))
    trials = {name: partial(hmmlearn_step, start, tokens[:48], name) for name in ("scaling", "log")}
    faster = min(trials, key=lambda name: seconds(trials[name]))
    ours = partial(probekit_step, start, tokens)
    peers = partial(hmmlearn_step, start, tokens, faster)
    for mine, theirs in zip(ours(), peers(), strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=0, atol=1e-8)
    return ours, peers


if __name__ == "__main__":
    ours, peers = (min(seconds(step) for _ in range(3)) for step in compare_baum_welch())
    print(f"probekit {ours:.3f} s, hmmlearn {peers:.3f} s: {peers / ours:.1f}x faster")
