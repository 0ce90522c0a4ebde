import numpy as np
import pytest

import probekit as pk
from probekit.hmm_fitting.spectral import observable_operators


def test_exact_frequencies_give_the_exact_process():
    rng = np.random.default_rng(0)
    process = pk.HMM.from_matrices(rng.dirichlet([0.5] * 3, 3), rng.dirichlet([0.5] * 5, 3))
    runs = process.prefixes(3)
    operators, initial, ones, _ = observable_operators(runs.tokens.T, runs.probabilities, 5, 3)
    learned = pk.GeneralisedProcess(operators, initial, ones=ones, floor=1e-30)
    tokens = process.sample(50, 30).tokens
    np.testing.assert_allclose(learned.log_prob(tokens), process.log_prob(tokens), atol=1e-8)


def test_it_learns_mess3_as_a_generalised_process():
    process = pk.mess3()
    fit = pk.fit_hmm(process.sample(2000, 100), 3, method="spectral")
    assert isinstance(fit.process, pk.GeneralisedProcess) and fit.process.estimated
    assert abs(fit.against(process).excess_loss) < 2e-3
    assert fit.negative_share == 0


def test_negative_predictions_are_counted_and_floored():
    tokens = pk.belief_net_process(16, n_states=8).sample(100, 50).tokens
    fit = pk.fit_hmm(tokens, 8, method="spectral", symbols=16)
    held = np.array(fit.validation)
    raw = fit.process.beliefs(held)[:, :-1] @ (fit.process.transitions @ fit.process.ones).T
    assert 0 < fit.negative_share == pytest.approx((raw < -1e-12).any(axis=2).mean())
    assert any("negative entry" in warning for warning in fit.warnings)
    assert fit.process.next_token(held).min() > 0


@pytest.mark.parametrize(
    ("data", "n_states", "message"),
    [
        ("abc" * 100, 4, r"more states \(4\) than there are symbols \(3\)"),
        ("abac" * 100, 3, "rank 2"),
        (["ab", "ba"] * 50, 2, "at least three tokens"),
    ],
)
def test_what_it_cannot_do_is_refused(data, n_states, message):
    with pytest.raises(pk.ProbekitError, match=message):
        pk.fit_hmm(data, n_states, method="spectral")
