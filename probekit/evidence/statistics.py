"""Intervals, and the one test against untrained networks.

Every argument named for a loss holds a weighted sum for each held-out group. [G]

An interval is a jackknife over groups, with a t distribution whose degrees of freedom follow the
groups' effective number. With ten groups a percentile bootstrap covers only about 83%.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr, stdtrit

from probekit.arrays import Floats

SIGNIFICANCE = 0.05
NOTHING_LEFT = 0.9999  # a control with this R² leaves nothing to explain
NOTHING_LEFT_OF_CLASSES = 0.999  # the last of a log-loss shows only how far the optimiser went
# One draw cannot show how much the log of the loss varies between untrained networks, so this
# deviation is assumed. It is above the largest that was measured: 0.31, for a GRU on Wing.
ASSUMED_SPREAD = 1 / 3
_EXACT = 1e-12  # this share of the baseline is added to each loss, since 0 has no logarithm


@dataclass(frozen=True)
class Gain:
    """The share of a control's loss that a site removes: 1 - loss / the control's loss.

    Attributes:
        value: The control's loss is the geometric mean over its draws.
        low: The lower end of the 95% interval.
        high: The upper end.
        p_value: Of the one-sided test that the gain is positive, times the number of sites tried.
        uncorrected_p_value: The same for this site alone.
        is_limited_by_draws: Whether the draws of the control vary more than the groups do.
    """

    value: float
    low: float
    high: float
    p_value: float
    uncorrected_p_value: float
    is_limited_by_draws: bool

    def is_shown(self, level: float) -> bool | None:
        """Return True if the gain is significant, False if there is none, and otherwise None."""
        return True if self.p_value < level else False if self.value <= 0 else None

    @property
    def with_interval(self) -> str:
        """The gain and its interval in words, with enough digits that none is rounded up to 1."""
        ends = self.value, self.low, self.high
        value, low, high = (
            "under -99" if x < -99 else f"{x:z.2f}" if x < 0.99 else f"{x:.4f}" for x in ends
        )
        return f"gain {value} ({low} to {high})"

    def __str__(self) -> str:
        p_value = "p < 0.001" if self.p_value < 0.001 else f"p = {self.p_value:.2g}"
        return f"{self.with_interval}, {p_value}"


def gain_over(
    loss: Floats,
    families: Sequence[Sequence[Floats]],
    baseline: Floats,
    n_sites: int = 1,
    least_spread: float = 0.0,
) -> Gain:
    """Test a loss against each family of untrained networks, and return the hardest of the tests.

    Args:
        loss: The model's. With a single group, only the spread of the draws counts.
        families: For each family, the loss of each draw.
        baseline: The loss of a readout that sees nothing. It stands in for any draw that does
            worse, so that a control which overfits does not lower the bar.
        n_sites: How many sites get this test.
        least_spread: The least deviation of the log of the loss between draws that is believed.
    """
    spread = ASSUMED_SPREAD if has_one_draw(families) else least_spread
    gains = [gain_over_draws(loss, draws, baseline, n_sites, spread) for draws in families]
    least_sure = max(gains, key=lambda gain: gain.uncorrected_p_value)
    return Gain(
        value=min(gain.value for gain in gains),
        low=min(gain.low for gain in gains),
        high=min(gain.high for gain in gains),
        p_value=least_sure.p_value,
        uncorrected_p_value=least_sure.uncorrected_p_value,
        is_limited_by_draws=least_sure.is_limited_by_draws,
    )


def gain_over_draws(
    loss: Floats, draws: Sequence[Floats], baseline: Floats, n_sites: int = 1, spread: float = 0.0
) -> Gain:
    """Test a loss against one control. `spread` is the least deviation between its draws."""
    draws = [min(draw, baseline, key=np.sum) for draw in draws]
    logs, left_out = _log_totals(np.column_stack([loss, *draws]), baseline)
    advantage = logs[1:].mean() - logs[0]
    over_groups = _jackknife_variance(left_out[:, 1:].mean(axis=1) - left_out[:, 0]) + 1e-18
    # Were the model untrained, it would be one more draw: hence 1 + 1/k, not 1/k.
    k = len(draws)
    over_draws = (1 + 1 / k) * max(logs[1:].var(ddof=1) if k > 1 else 0.0, spread**2)
    # The Welch-Satterthwaite degrees of freedom of the sum of those two variances.
    freedom = (over_groups + over_draws) ** 2 / (
        over_groups**2 / _freedom(baseline) + (over_draws**2 / (k - 1) if k > 1 else 0)
    )
    error = np.sqrt(over_groups + over_draws)
    margin = stdtrit(freedom, 0.975) * error
    value, low, high = -np.expm1(np.minimum(-advantage + np.array([0, margin, -margin]), 50))
    p_value = float(stdtr(freedom, -advantage / error))
    return Gain(
        value=float(value),
        low=float(low),
        high=float(high),
        p_value=min(p_value * n_sites, 1.0),
        uncorrected_p_value=p_value,
        is_limited_by_draws=bool(over_draws > over_groups),
    )


def has_one_draw(families: Iterable[Sized]) -> bool:
    """Return whether no family of untrained networks can show how much they vary."""
    return max(map(len, families), default=0) == 1


def ratio_interval(loss: Floats, baseline: Floats) -> tuple[float, float]:
    """Return the 95% interval of one total loss over another."""
    logs, left_out = _log_totals(np.column_stack([loss, baseline]), baseline)
    error = np.sqrt(_jackknife_variance(left_out[:, 0] - left_out[:, 1]))
    margin = stdtrit(_freedom(baseline), 0.975) * error
    low, high = np.exp(np.minimum(logs[0] - logs[1] + np.array([-margin, margin]), 50))
    return float(low), float(high)


def signed_ratio_interval(values: Floats, baseline: Floats) -> tuple[float, float]:
    """Return the 95% interval of one total over another, where the first may be negative."""
    values, baseline = (x[(values != 0) | (baseline > 0)] for x in (values, baseline))
    rest = (baseline.sum() - baseline).clip(min=_EXACT * baseline.sum())
    error = np.sqrt(_jackknife_variance((values.sum() - values) / rest))
    ratio, margin = values.sum() / baseline.sum(), stdtrit(_freedom(baseline), 0.975) * error
    return float(ratio - margin), float(ratio + margin)


def r2_interval(loss: Floats, baseline: Floats) -> tuple[float, float]:
    """Return the 95% interval of the share of the baseline's loss that a readout removes."""
    low, high = ratio_interval(loss, baseline)
    return 1 - high, 1 - low


def mean_interval(values: Floats) -> tuple[Floats, Floats]:
    """Return the ends of the 95% interval of the mean of independent values [G, ...]."""
    error = values.std(axis=0, ddof=1) / np.sqrt(len(values))
    margin = stdtrit(len(values) - 1, 0.975) * error
    return values.mean(axis=0) - margin, values.mean(axis=0) + margin


def _log_totals(losses: Floats, baseline: Floats) -> tuple[Floats, Floats]:
    """Return the log of each total of losses [G, m], and the same without each group in turn."""
    floor = _EXACT * baseline.sum() + np.finfo(float).tiny
    losses = losses[losses.any(axis=1) | (baseline > 0)]  # a target may leave whole groups out
    totals = losses.sum(axis=0)
    return np.log(totals + floor), np.log((totals - losses).clip(min=0) + floor)


def _jackknife_variance(left_out: Floats) -> float:
    return float((len(left_out) - 1) * left_out.var()) if len(left_out) > 1 else 0.0


def _freedom(baseline: Floats) -> float:
    """Return one less than Kish's effective number of groups, (Σ b)² / Σ b², and at least 1."""
    shares = baseline / (baseline.sum() or 1.0)
    return max(1 / (shares @ shares or 1.0) - 1, 1.0)
