"""The kernel, sparse and conditional solvers, against least squares written out."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.linear_model import Ridge

from probekit.linear import conditional, sparse_ridge
from probekit.linear.cross_validation import FoldMoments, cross_validate
from probekit.linear.kernel import FoldKernel


def problem(n, d, k=2):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, d)) * rng.uniform(0.2, 3, d) + 5
    y = x[:, :k] + rng.normal(size=(n, k))
    return x, y, rng.uniform(0.1, 3, n), np.arange(n) % 6 - 1


def moments(x, y, weights, fold):
    folds = FoldMoments.empty(5, x.shape[1], y.shape[1])
    folds.update(x, y, weights, fold)
    return folds


@pytest.mark.parametrize("penalty", [0.0, 1e-3, 1.0])
def test_the_kernel_fit_is_scikit_learns(penalty):
    x, y, w, fold = problem(60, 90)
    kernel, fitted = FoldKernel(x, y, w, fold, 5), fold != 2
    found = kernel.on_features(kernel.path({2}).fit(penalty))
    scatter = np.trace(np.cov(x[fitted].T, aweights=w[fitted], bias=True)) * w[fitted].sum()
    peer = Ridge(max(penalty * scatter / 90, 1e-10), solver="svd")
    expected = peer.fit(x[fitted], y[fitted], w[fitted]).predict(x)
    np.testing.assert_allclose(found.predict(x), expected, atol=1e-6)


def test_rows_and_covariances_choose_alike():
    x, y, w, fold = problem(60, 90)
    by_rows, by_moments = (
        cross_validate(f(x, y, w, fold)) for f in (lambda *a: FoldKernel(*a, 5), moments)
    )
    np.testing.assert_allclose(by_rows.errors, by_moments.errors, rtol=1e-7)
    assert by_rows.penalty.tolist() == by_moments.penalty.tolist()


def test_the_sparse_fit_is_scikit_learns_at_its_best_penalty():
    rng, fold, w = np.random.default_rng(0), np.arange(600) % 5, np.ones(600)
    tokens = rng.integers(80, size=(600, 2)) + np.array([0, 80])
    x, y = np.eye(160)[tokens].sum(axis=1), rng.normal(size=(160, 2))[tokens[:, 0]]
    y += rng.normal(size=y.shape)

    def predictions(alpha):
        found = np.empty_like(y)
        for held in fold == np.arange(5)[:, None]:
            found[held] = Ridge(alpha).fit(x[~held], y[~held]).predict(x[held])
        return found

    expected = min(map(predictions, (100, 10, 3, 1, 0.1)), key=lambda p: ((p - y) ** 2).sum())
    found = sparse_ridge.held_out_predictions(sparse.csr_array(x), y, w, fold, 5)
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize(("n", "d"), [(240, 6), (120, 150)])
def test_a_conditional_fit_penalises_the_features_alone(n, d):
    x, y, w, fold = problem(n, d)
    rng = np.random.default_rng(1)
    history = np.eye(3)[rng.integers(3, size=n)]  # collinear with the intercept, as one-hots are
    rivals = y[:, :1] + rng.normal(size=(n, 2))
    u = np.hstack([history, rivals, y])
    folds = moments(x, u, w, fold) if d < n else FoldKernel(x, u, w, fold, 5)
    fits = [conditional.ConditionalFit(np.array([5, 6]), np.array([given])) for given in (3, 4)]
    paths = [folds.path({index}) for index in range(5)]
    solved = conditional.conditional_residuals(
        paths, folds.held_out, slice(None), moments(u, u[:, :0], w, fold), 3, fits
    )
    read = x if d < n else folds.kernel

    def written_out(given, penalty):
        design, loss = np.hstack([x, history, u[:, [given]]]), 0
        for held in fold == np.arange(5)[:, None]:
            root = np.sqrt(w[~held] / w[~held].sum())[:, None]
            variance = np.trace(np.cov(x[~held].T, aweights=w[~held], bias=True)) / d
            prior = np.sqrt(penalty * variance) * np.eye(d, design.shape[1])
            stacked = np.vstack([root * design[~held], prior])
            coef = np.linalg.lstsq(stacked, np.vstack([root * y[~held], np.zeros((d, 2))]), None)[0]
            loss += w[held] @ ((design[held] @ coef - y[held]) ** 2).sum(axis=1)
        return loss

    errors = sum(
        w[fold == i] @ (u @ fit.mix - read @ fit.coef - fit.intercept)[fold == i] ** 2
        for i, fit in enumerate(solved)
    )
    expected = [min(written_out(given, p) for p in conditional.PENALTIES) for given in (3, 4)]
    np.testing.assert_allclose(errors.reshape(2, 2).sum(axis=1), expected, rtol=1e-5)
