import numpy as np
from scipy.special import rel_entr

from probekit.divergence import kl, kl_from_ideal


def test_it_is_scipys_even_where_something_is_ruled_out():
    p = np.array([[0.2, 0.3, 0.5], [0.5, 0.5, 0.0], [0.5, 0.5, 0.0]])
    q = np.array([[0.6, 0.3, 0.1], [0.9, 0.1, 0.0], [1.0, 0.0, 0.0]])
    with np.errstate(divide="ignore"):
        log_p, log_q = np.log(p), np.log(q)
    expected = rel_entr(p, q).sum(axis=1)
    assert np.isinf(expected[2])
    np.testing.assert_allclose(kl(log_p, log_q), expected)
    np.testing.assert_allclose(kl_from_ideal(p, log_q + 3), expected)
