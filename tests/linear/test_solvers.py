"""The kernel, sparse and conditional solvers, against least squares written out."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.linear_model import Ridge
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from probekit.linear import conditional, sparse_ridge
from probekit.linear.cross_validation import FoldMoments, cross_validate
from probekit.linear.kernel import FoldKernel
from probekit.linear.tables import held_out_tables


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
def test_a_conditional_fit_is_ridge_on_the_residuals_of_least_squares(n, d):
    x, y, *_ = problem(n, d)
    rng, fold = np.random.default_rng(1), np.arange(n) * 5 // n
    cell, columns = 3 * fold + rng.integers(3, size=n), y[:, :1] + rng.normal(size=(n, 2))
    removal = conditional.Removal(cell, fold, columns)
    design = np.hstack([np.eye(15)[cell], *(columns * (fold == f)[:, None] for f in range(5))])
    left_x, left_y = (v - design @ np.linalg.lstsq(design, v, None)[0] for v in (x, y))
    np.testing.assert_allclose(removal(x), left_x, atol=1e-9)
    assert removal.freedom == n - np.linalg.matrix_rank(design)

    def errors(penalty):
        fit = Ridge(penalty * (left_x**2).sum() / d, fit_intercept=False, solver="svd")
        found = cross_val_predict(fit, left_x, left_y, cv=PredefinedSplit(fold))
        return ((found - left_y) ** 2).sum(axis=0)

    found = conditional.held_out_errors(left_x, left_y, removal.folds, [slice(0, 1), slice(1, 2)])
    expected = np.min([(left_y**2).sum(axis=0), *map(errors, conditional._PENALTIES)], axis=0)
    np.testing.assert_allclose(found.sum(axis=0), expected, rtol=1e-6)


def test_a_table_reads_a_function_of_its_key_and_never_its_own_fold():
    rng, fold, weights = np.random.default_rng(0), np.arange(500) % 5, np.ones(500)
    key = rng.integers(4, size=500)
    y = np.c_[key**2, rng.normal(size=500)]
    coarse, fine = held_out_tables([key, np.arange(500)], y, weights, fold, are_classes=False)
    means = [y[(key == key[row]) & (fold != fold[row])].mean(axis=0) for row in range(500)]
    np.testing.assert_allclose(coarse, means, atol=0.01)
    np.testing.assert_array_equal(fine, coarse)  # no other row has its entry
