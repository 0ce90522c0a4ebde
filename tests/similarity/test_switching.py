import numpy as np
import pytest
from hmmlearn.hmm import GaussianHMM
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import rel_entr, softmax

import probekit as pk
from probekit.similarity.counterexamples.switching import (
    SwitchingHMM,
    margin_bound,
    quotient_distance,
)


def test_the_exact_filter_matches_hmmlearn():
    hmm = SwitchingHMM(4, 0.1, means=[-2, 0, 0.5, 3], sigma=1.5)
    peer = GaussianHMM(4)
    peer.startprob_, peer.transmat_ = np.full(4, 0.25), np.where(np.eye(4), 0.9, 0.1 / 3)
    peer.means_, peer.covars_ = hmm.means[:, None], np.full((4, 1), 1.5**2)
    _, observations = hmm.sample(1, 30)
    expected = [peer.predict_proba(observations.T[: t + 1])[-1] for t in range(30)]
    np.testing.assert_allclose(softmax(hmm.filter(observations)[0], axis=1), expected, atol=1e-12)


def test_paths_switch_and_emit_as_stated():
    hmm = SwitchingHMM(3, 0.2, sigma=2)
    states, observations = hmm.sample(2000, 50)
    moves = np.bincount((np.diff(states) % 3).ravel()) / (2000 * 49)
    np.testing.assert_allclose(moves, [0.8, 0.1, 0.1], atol=0.005)
    assert np.std(observations - (states - 1)) == pytest.approx(2, abs=0.02)


def test_two_state_filters_are_the_closed_forms_in_the_log_odds():
    q, h = 2.0**-3, np.linspace(-9, 9, 19)
    limit, affine = np.log((1 - q) / q), (1 - 2 * q) * h
    for kind, expected in {
        "exact": 2 * np.arctanh((1 - 2 * q) * np.tanh(h / 2)),
        "radial": limit * np.tanh(affine / limit),
        "clipped": affine.clip(-limit, limit),
        "affine": affine,
        "identity": h,
    }.items():
        mixed = SwitchingHMM(2, q).mix(np.column_stack([h, 0 * h]), kind)
        np.testing.assert_allclose(mixed[:, 0] - mixed[:, 1], expected, atol=1e-12)


@pytest.mark.parametrize("k", [2, 4, 8])
def test_the_gap_at_the_witness_tends_to_its_limit_and_costs_nothing(k):
    hmm = SwitchingHMM(k, np.exp(-128))
    z = hmm.log_odds * np.array([0.25, -0.25, *[0] * (k - 2)])
    exact, radial = hmm.mix(z), hmm.mix(z, "radial")
    gap = (exact - radial) @ np.sign(z)
    assert gap / hmm.log_odds == pytest.approx(0.5 - np.tanh(0.5), abs=1e-9)
    assert margin_bound(exact, radial) < 1e-9


@given(seed=st.integers(0, 2**32 - 1), k=st.integers(2, 8), scale=st.floats(0.1, 10))
def test_the_margin_bound_holds_both_ways(seed, k, scale):
    rng = np.random.default_rng(seed)
    u = scale * rng.normal(size=(200, k))
    v = u + rng.normal(size=u.shape)
    bound, (p, q) = margin_bound(u, v), softmax([u, v], axis=-1)
    assert (np.maximum(rel_entr(p, q).sum(1), rel_entr(q, p).sum(1)) <= bound + 1e-15).all()
    assert (np.isfinite(bound) == (u.argmax(1) == v.argmax(1))).all()
    np.testing.assert_allclose(quotient_distance(u + 7, v), quotient_distance(v, u))


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda: SwitchingHMM(2, 0), "strictly between"),
        (lambda: SwitchingHMM(2, 0.5), "strictly between"),
        (lambda: SwitchingHMM(2, means=[1, 1]), "different numbers"),
        (lambda: SwitchingHMM().mix([0, 1], "clip"), "Did you mean 'clipped'"),
        (lambda: SwitchingHMM().mix([0, 1, 2]), r"\[..., 2\]"),
        (lambda: SwitchingHMM().filter([[0, np.nan]]), "finite"),
        (lambda: SwitchingHMM().sample(10**6, 10**6), "past the limit"),
        (lambda: quotient_distance([0, 1], [0, 1, 2]), "one shape"),
    ],
)
def test_mistakes_are_refused(mistake, cause):
    with pytest.raises(pk.ProbekitError, match=cause):
        mistake()
