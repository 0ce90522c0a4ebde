import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.utils.estimator_checks import parametrize_with_checks

import probekit as pk
from probekit.linear.cross_validation import FoldMoments, cross_validate
from probekit.linear.moments import Moments


def problem(seed=0, n=300, d=12, k=3):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, d)) @ rng.normal(size=(d, d)) + rng.normal(size=d)
    return x, x @ rng.normal(size=(d, k)) + rng.normal(size=(n, k)), rng.uniform(0.1, 3, n)


@given(st.integers(0, 1000), st.integers(1, 299), st.sampled_from([np.asarray, torch.tensor]))
def test_moments_by_batch_are_those_of_the_whole(seed, cut, convert):
    x, y, w = problem(seed)
    moments = Moments.empty(12, 3)
    for part in (slice(cut), slice(cut, None)):
        moments.update(convert(x[part]), y[part], w[part])
    expected = np.cov(x.T, y.T, aweights=w, bias=True)
    np.testing.assert_allclose(moments.covariance, expected[:12, :12], atol=1e-10)
    np.testing.assert_allclose(moments.xy / w.sum(), expected[:12, 12:], atol=1e-10)
    np.testing.assert_allclose(moments.yy / w.sum(), np.diag(expected)[12:])


def test_sparse_moments_are_the_dense_ones():
    _, y, w = problem()
    x = np.eye(7)[np.random.default_rng(0).integers(7, size=300)]
    found = Moments.of(sparse.csr_array(x), y, w)
    expected = np.cov(x.T, y.T, aweights=w, bias=True) * w.sum()
    np.testing.assert_allclose(np.hstack([found.xx, found.xy]), expected[:7], atol=1e-9)


def test_moments_leave_their_input_alone():
    x, y, w = problem()
    tensor, before = torch.tensor(x), y.copy()
    Moments.of(tensor, y, w)
    assert (tensor.numpy() == x).all() and (y == before).all()


@given(st.integers(0, 1000), st.booleans())
def test_readouts_agree_with_scikit_learn(seed, weighted):
    x, y, w = problem(seed)
    w = w if weighted else None
    chosen = pk.RidgeProbe().fit(x, y, w)
    pairs = [
        (pk.LinearProbe().fit(x, y, w), LinearRegression()),
        (pk.RidgeProbe(alpha=3.0).fit(x, y, w), Ridge(alpha=3.0)),
        (chosen, Ridge(alpha=chosen.alpha_, solver="svd")),
    ]
    for ours, theirs in pairs:
        np.testing.assert_allclose(
            ours.predict(x), theirs.fit(x, y, w).predict(x), rtol=0, atol=1e-8
        )
    np.testing.assert_allclose(pairs[1][0].coef_, pairs[1][1].coef_, rtol=0, atol=1e-8)


@pytest.mark.parametrize("probe", [pk.LinearProbe, pk.RidgeProbe])
@pytest.mark.parametrize("spoil", ["offset", "constant and repeated"])
def test_float32_keeps_its_r2(probe, spoil):
    x, y, _ = problem(n=2000)
    spoiled = x + 1000 if spoil == "offset" else np.hstack([x, x[:, :4], np.full((2000, 2), 7.3)])
    spoiled = spoiled.astype(np.float32)
    expected = LinearRegression().fit(x[:1000], y[:1000]).score(x[1000:], y[1000:])
    found = probe().fit(spoiled[:1000], y[:1000]).score(spoiled[1000:], y[1000:])
    assert found == pytest.approx(expected, abs=1e-4)


def test_rounding_noise_is_not_a_feature():
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(40, 2)) @ rng.normal(size=(2, 30))).astype(np.float32)
    y = rng.normal(size=40)
    assert np.abs(pk.LinearProbe().fit(x, y).coef_).max() < 1


def test_the_penalty_is_chosen_across_groups():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(30), 10)
    x = rng.normal(size=(30, 40))[groups] + 0.01 * rng.normal(size=(300, 40))
    y = rng.normal(size=30)[groups]  # can be memorised, not predicted
    assert pk.RidgeProbe().fit(x, y).penalty_ < 0.01
    assert pk.RidgeProbe().fit(x, y, groups=groups).penalty_ >= 1


def folds_of(x, y, w):
    return FoldMoments([Moments.of(x[i::6], y[i::6], w[i::6]) for i in range(6)])


def test_a_folds_readout_owes_nothing_to_that_fold():
    x, y, w = problem(n=90)
    before = cross_validate(folds_of(x, y, w)).maps
    y[0::6] = 100 * np.random.default_rng(1).normal(size=y[0::6].shape)
    after = cross_validate(folds_of(x, y, w)).maps
    np.testing.assert_array_equal(before[0].coef, after[0].coef)
    assert not np.allclose(before[1].coef, after[1].coef)


def test_truncated_errors_are_those_of_principal_component_regression():
    x, y, _ = problem()
    folds = folds_of(x, y, np.ones(300))
    expected = 0
    for i in range(5):
        held = np.arange(300) % 6 == i
        z = x @ np.linalg.svd(x[~held] - x[~held].mean(axis=0))[2][:4].T
        expected += (
            (LinearRegression().fit(z[~held], y[~held]).predict(z[held]) - y[held]) ** 2
        ).sum()
    found = sum(
        folds.path({i}).errors_by_dimensions(folds.parts[i], 0.0, slice(None)) for i in range(5)
    )
    assert found[3] == pytest.approx(expected)


@parametrize_with_checks([pk.LinearProbe(), pk.RidgeProbe(), pk.LogisticProbe()])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_weight": -np.ones(300)}, "negative"),
        ({"groups": np.zeros(300)}, "two groups"),
        ({"groups": np.arange(3)}, "one label for each"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(pk.ProbekitError, match=message):
        pk.RidgeProbe().fit(*problem()[:2], **options)
