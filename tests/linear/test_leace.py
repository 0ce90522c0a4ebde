import numpy as np
import pytest
import torch
from concept_erasure import LeaceFitter

from probekit.linear.leace import leace
from probekit.linear.moments import Moments


def sample(width, rank=None, n=600):
    """Correlated features with an offset, and a concept that sums to one."""
    rng = np.random.default_rng(width)
    concept = rng.dirichlet(np.ones(4), n)
    sources = np.hstack([concept, rng.normal(size=(n, (rank or width + 3) - 3))])
    return sources @ rng.normal(size=(sources.shape[1], width)) + 5, concept


@pytest.mark.parametrize(("width", "rank"), [(6, None), (40, None), (24, 9)])
def test_matches_concept_erasure(width, rank):
    x, concept = sample(width, rank)
    peer = LeaceFitter.fit(
        torch.tensor(x), torch.tensor(concept), shrinkage=False, constrain_cov_trace=False,
        svd_tol=1e-6,
    ).eraser  # fmt: skip
    eraser = leace(Moments.of(x, concept))
    assert eraser.rank == 3
    np.testing.assert_allclose(x + eraser.shift(x), peer(torch.tensor(x)), atol=1e-9, rtol=0)


def test_leaves_no_weighted_covariance_and_is_a_projection():
    x, concept = sample(10)
    weights = np.random.default_rng(0).exponential(size=len(x))
    eraser = leace(Moments.of(x, concept, weights))
    erased = x + eraser.shift(x)
    covariance = np.cov(erased.T, concept.T, aweights=weights)[:10, 10:]
    np.testing.assert_allclose(covariance, 0, atol=1e-12)
    np.testing.assert_allclose(eraser.shift(erased), 0, atol=1e-12)


def test_does_not_depend_on_units():
    x, concept = sample(10)
    scaled = leace(Moments.of(1e-6 * x, 1e-5 * concept)).shift(1e-6 * x)
    np.testing.assert_allclose(1e6 * scaled, leace(Moments.of(x, concept)).shift(x), atol=1e-9)


def test_erases_nothing_from_constant_features():
    x, concept = np.ones((50, 3)), np.random.default_rng(0).random((50, 2))
    eraser = leace(Moments.of(x, concept))
    assert eraser.rank == 0
    assert not eraser.shift(x).any()
