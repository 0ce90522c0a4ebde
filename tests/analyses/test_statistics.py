import numpy as np
import pytest
from scipy import stats

from probekit.evidence.statistics import GroupBootstrap, LossTests


def loss_tests(baseline, n_sites=1):
    return LossTests(baseline, GroupBootstrap(len(baseline), seed=0), n_sites)


def test_with_no_noise_over_groups_the_test_is_students_prediction_interval():
    spread, levels = np.ones(40), np.array([0.2, 0.25, 0.3, 0.22])
    test = loss_tests(spread, n_sites=3).against(0.1 * spread, [c * spread for c in levels])
    t = (np.log(levels).mean() - np.log(0.1)) / (np.log(levels).std(ddof=1) * np.sqrt(1 + 1 / 4))
    assert test.p_value == pytest.approx(3 * stats.t.sf(t, 3))
    assert test.gain == pytest.approx(1 - 0.1 / levels.mean())


def test_one_more_untrained_draw_passes_about_one_time_in_twenty():
    rng, spread = np.random.default_rng(0), np.ones(50)
    tests = loss_tests(spread)
    errors = 0.1 * rng.lognormal(0, 0.2, (4000, 5, 1)) * rng.lognormal(0, 0.3, (4000, 5, 50))
    rate = np.mean([tests.against(case[0], case[1:]).p_value < 0.05 for case in errors])
    assert 0.035 < rate < 0.065


def test_the_interval_covers_the_truth_about_as_often_as_it_says():
    rng, tests = np.random.default_rng(0), loss_tests(np.ones(80))
    intervals = np.array([tests.interval(rng.gamma(4, 0.05, 80)) for _ in range(400)])
    assert 0.91 < np.mean((intervals[:, 0] < 0.8) & (intervals[:, 1] > 0.8)) < 0.98


def test_a_control_below_zero_does_not_lower_the_bar():
    spread = np.ones(20)
    assert not loss_tests(spread).against(1.2 * spread, [2 * spread]).is_passed
