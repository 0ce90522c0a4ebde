import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import probekit as pk


@pytest.mark.parametrize("n_classes", [2, 5])
@pytest.mark.parametrize("strength", [0.01, 1.0, 100.0])
@pytest.mark.parametrize("weighted", [False, True])
def test_probabilities_are_scikit_learns(n_classes, strength, weighted):
    rng = np.random.default_rng(n_classes)
    y = rng.integers(n_classes, size=300)
    x = (rng.normal(size=(300, 8)) + rng.normal(size=(n_classes, 8))[y]) * np.logspace(-2, 1, 8) + 3
    weights = rng.exponential(size=300) * (rng.random(300) > 0.1) if weighted else None
    names = np.array(list("edcba"))[y]
    theirs = LogisticRegression(C=strength, solver="newton-cholesky", tol=1e-12, max_iter=1000)
    ours = pk.LogisticProbe(strength).fit(x, names, weights)
    expected = theirs.fit(x, names, weights).predict_proba(x)
    np.testing.assert_allclose(ours.predict_proba(x), expected, rtol=0, atol=1e-4)
    assert list(ours.classes_) == list(theirs.classes_) and ours.coef_.shape == theirs.coef_.shape


def test_the_penalty_is_chosen_across_groups():
    rng, groups = np.random.default_rng(0), np.arange(60).repeat(5)
    x = rng.normal(size=(60, 50))[groups] + rng.normal(size=(300, 50)) / 20
    y = rng.integers(2, size=60)[groups]
    assert pk.LogisticProbe().fit(x, y, groups=groups).C_ < pk.LogisticProbe().fit(x, y).C_ / 100
