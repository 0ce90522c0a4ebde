"""Intervals and tests from held-out losses.

Every argument named for a loss holds a weighted sum for each held-out group. [G]
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import stdtr

from probekit.arrays import Floats
from probekit.seeds import Draws, generator

SIGNIFICANCE = 0.05
LEAST_GAIN = 0.1
NOTHING_LEFT = 0.9999  # a control with this R² leaves nothing to explain
NOTHING_LEFT_OF_CLASSES = 0.999  # the last of a log-loss shows only how far the optimiser went
# Of the log of the loss, between untrained networks. It is taken where one draw cannot show it, and
# is above the largest that was measured: 0.31, for a GRU on Wing.
ASSUMED_SPREAD = 1 / 3
_RESAMPLES = 1000
_MAX_GROUPS = 4000  # more are pooled at random, which leaves the variance of a total as it was


class GroupBootstrap:
    """Resamples groups, the same way for everything that it is asked, so that tests are paired."""

    def __init__(self, n_groups: int, seed: int) -> None:
        rng, n = generator(seed, Draws.BOOTSTRAP), min(n_groups, _MAX_GROUPS)
        self._counts = np.empty((_RESAMPLES, n))
        for counts in self._counts:
            counts[:] = np.bincount(rng.integers(n, size=n), minlength=n)
        self._pool = rng.permutation(n_groups) % n if n < n_groups else None

    def totals(self, by_group: Floats) -> Floats:
        """The sum over groups of values [G, ...] in each resample. [resamples, ...]"""
        if self._pool is not None:
            pooled = np.zeros((_MAX_GROUPS, *by_group.shape[1:]))
            np.add.at(pooled, self._pool, by_group)
            by_group = pooled
        return self._counts @ by_group

    def ratio_interval(self, above: Floats, below: Floats) -> tuple[float, float]:
        """The 95% percentile interval of one total over another."""
        ratios = self.totals(above) / np.maximum(self.totals(below), 1e-300)
        low, high = np.quantile(ratios, [0.025, 0.975])
        return float(low), float(high)


@dataclass(frozen=True)
class ControlTest:
    """A site against one control.

    Attributes:
        control_r2: The control's score, the mean over its draws.
        gain: The share of the control's loss that the site removes. NaN if there is none left.
        p_value: Corrected for the number of sites.
        is_limited_by_draws: Whether the draws of the control vary more than the groups do.
    """

    control_r2: float
    gain: float
    p_value: float
    is_limited_by_draws: bool = False

    @property
    def is_decidable(self) -> bool:
        return not np.isnan(self.gain)

    @property
    def has_gain(self) -> bool:
        return self.gain >= LEAST_GAIN

    @property
    def is_passed(self) -> bool:
        return self.has_gain and self.p_value < SIGNIFICANCE


class LossTests:
    """The tests for one target. `baseline` is the loss of a readout that sees nothing."""

    def __init__(
        self,
        baseline: Floats,
        bootstrap: GroupBootstrap,
        n_sites: int,
        nothing_left: float = NOTHING_LEFT,
    ) -> None:
        self.baseline, self.bootstrap = baseline, bootstrap
        self.n_sites, self.nothing_left = n_sites, nothing_left
        self.n_groups = np.count_nonzero(baseline)  # a target may leave whole groups out
        self._floor = float(1e-20 * baseline.sum())  # an exact readout has no logarithm

    def r2(self, loss: Floats) -> float:
        return float(1 - loss.sum() / self.baseline.sum())

    def interval(self, loss: Floats) -> tuple[float, float]:
        """The 95% interval of R²."""
        low, high = self.bootstrap.ratio_interval(loss, self.baseline)
        return 1 - high, 1 - low

    def against(
        self, loss: Floats, control_draws: Sequence[Floats], spread: float = 0.0
    ) -> ControlTest:
        """A one-sided test that the control's loss is the larger, on the log of their ratio.

        `spread` is taken for the deviation of that log between draws, if there is only one.
        """
        control_r2 = float(np.mean([self.r2(draw) for draw in control_draws]))
        k, every = len(control_draws), np.column_stack([loss, *control_draws])
        logs = np.log(every.sum(axis=0).clip(min=self._floor))
        resampled = np.log(self.bootstrap.totals(every).clip(min=self._floor))
        advantage = logs[1:].mean() - logs[0]
        over_groups = np.var(resampled[:, 1:].mean(axis=1) - resampled[:, 0], ddof=1) + 1e-18
        # Were the model untrained, it would be one more draw: hence 1 + 1/k, not 1/k.
        over_draws = (1 + 1 / k) * (logs[1:].var(ddof=1) if k > 1 else spread**2)
        freedom = (over_groups + over_draws) ** 2 / (
            over_groups**2 / max(self.n_groups - 1, 1) + (over_draws**2 / (k - 1) if k > 1 else 0)
        )
        p_value = stdtr(freedom, -advantage / np.sqrt(over_groups + over_draws)) * self.n_sites
        # Seeing nothing scores 0, so a control below that does not lower the bar.
        bar = max(control_r2, 0.0)
        gain = (self.r2(loss) - bar) / (1 - bar) if bar < self.nothing_left else np.nan
        return ControlTest(control_r2, gain, float(min(p_value, 1)), bool(over_draws > over_groups))

    def against_all(self, loss: Floats, families: Sequence[Sequence[Floats]]) -> ControlTest | None:
        spread = ASSUMED_SPREAD if has_one_draw(families) else 0.0
        tests = [self.against(loss, draws, spread) for draws in families]
        return hardest(tests) if tests else None


def has_one_draw(families: Iterable[Sized]) -> bool:
    """Whether no family of untrained networks can show how much they vary."""
    return max(map(len, families), default=0) == 1


def hardest(tests: Sequence[ControlTest]) -> ControlTest:
    """The best control's score and gain, with the largest p-value of any."""
    best = max(tests, key=lambda test: test.control_r2)
    least_sure = max(tests, key=lambda test: test.p_value)
    return replace(least_sure, control_r2=best.control_r2, gain=best.gain)
