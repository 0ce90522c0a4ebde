import numpy as np
import pytest
from scipy import stats

from probekit.evidence.statistics import gain_over, r2_interval


def test_with_no_noise_over_groups_the_test_is_students_prediction_interval():
    ones, levels = np.ones(40), np.array([0.2, 0.25, 0.3, 0.22])
    gain = gain_over(0.1 * ones, [[level * ones for level in levels]], ones, n_sites=3)
    lead, error = np.log(levels / 0.1).mean(), np.log(levels).std(ddof=1) * np.sqrt(1 + 1 / 4)
    assert gain.p_value == pytest.approx(3 * stats.t.sf(lead / error, 3))
    assert gain.value == pytest.approx(1 - 0.1 / stats.gmean(levels))
    ends = 1 - np.exp(-np.array(stats.t.interval(0.95, 3, lead, error)))
    assert (gain.low, gain.high) == pytest.approx(ends)


def test_one_more_untrained_draw_passes_about_one_time_in_twenty():
    rng, ones = np.random.default_rng(0), np.ones(50)
    errors = 0.1 * rng.lognormal(0, 0.2, (3000, 5, 1)) * rng.lognormal(0, 0.3, (3000, 5, 50))
    rate = np.mean([gain_over(case[0], [case[1:]], ones).p_value < 0.05 for case in errors])
    assert 0.035 < rate < 0.065


@pytest.mark.parametrize("n_groups", [10, 80])
def test_the_intervals_cover_the_truth_about_as_often_as_they_say(n_groups):
    rng = np.random.default_rng(0)
    sizes = rng.gamma(2, 1, (1000, 1, n_groups))  # groups differ in weight, and so in every loss
    cases = sizes * rng.gamma(4, 0.25, (1000, 6, n_groups)) * np.c_[[1, 0.2, *[0.5] * 4]]
    r2s = np.array([r2_interval(loss, baseline) for baseline, loss, *_ in cases])
    assert 0.9 < np.mean((r2s[:, 0] < 0.8) & (r2s[:, 1] > 0.8)) < 0.99
    gains = [gain_over(loss, [draws], baseline) for baseline, loss, *draws in cases]
    assert np.mean([gain.low < 0.6 < gain.high for gain in gains]) > 0.9


def test_a_control_that_does_worse_than_nothing_does_not_lower_the_bar():
    ones = np.ones(20)
    assert gain_over(1.2 * ones, [[2 * ones, 2.1 * ones]], ones).value == pytest.approx(-0.2)
