"""The rule that turns held-out errors into an interval and two verdicts.

Every argument named for errors holds a weighted sum of squares for each held-out group. [G]
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr

from probekit.arrays import Floats

SIGNIFICANCE = 0.05
LEAST_GAIN = 0.1
NOTHING_LEFT = 0.9999  # a control this good leaves nothing to explain
_RESAMPLES = 1000


@dataclass(frozen=True)
class Contest:
    """A site against one control."""

    control_r2: float
    p_value: float  # corrected for the number of sites
    gain: float

    @property
    def is_decidable(self) -> bool:
        return self.control_r2 < NOTHING_LEFT

    @property
    def is_won(self) -> bool:
        return self.p_value < SIGNIFICANCE and self.gain >= LEAST_GAIN


class Jury:
    """Resamples the groups, the same way for every site and control, so that tests are paired."""

    def __init__(self, spread: Floats, n_sites: int, seed: int) -> None:
        self.spread, self.n_sites = spread, n_sites
        self.n_groups = np.count_nonzero(spread)  # a target may leave whole groups out
        rng, n = np.random.default_rng([seed, 6]), len(spread)
        self.counts = np.empty((_RESAMPLES, n), np.float32)
        for counts in self.counts:
            counts[:] = np.bincount(rng.integers(n, size=n), minlength=n)

    def r2(self, errors: Floats) -> float:
        return float(1 - errors.sum() / self.spread.sum())

    def interval(self, errors: Floats) -> tuple[float, float]:
        """The 95% percentile interval of R²."""
        low, high = np.quantile(
            1 - self._totals(errors) / self._totals(self.spread), [0.025, 0.975]
        )
        return float(low), float(high)

    def contest(self, errors: Floats, control_draws: Sequence[Floats]) -> Contest:
        """A one-sided test that the control's error is the larger, on the log of their ratio."""
        control_r2 = float(np.mean([self.r2(draw) for draw in control_draws]))
        k = len(control_draws)
        logs = np.log([max(draw.sum(), self._floor) for draw in control_draws])
        advantage = logs.mean() - np.log(max(errors.sum(), self._floor))
        resampled = np.mean([np.log(self._totals(draw)) for draw in control_draws], axis=0)
        over_groups = np.var(resampled - np.log(self._totals(errors)), ddof=1) + 1e-18
        # Were the model untrained, it would be one more draw: hence 1 + 1/k, not 1/k.
        over_draws = (1 + 1 / k) * logs.var(ddof=1) if k > 1 else 0.0
        freedom = (over_groups + over_draws) ** 2 / (
            over_groups**2 / max(self.n_groups - 1, 1) + over_draws**2 / max(k - 1, 1)
        )
        p_value = stdtr(freedom, -advantage / np.sqrt(over_groups + over_draws))
        # Predicting the mean scores 0, so a control below that does not lower the bar.
        bar = max(control_r2, 0.0)
        gain = (self.r2(errors) - bar) / (1 - bar) if bar < NOTHING_LEFT else np.nan
        return Contest(control_r2, float(min(1.0, p_value * self.n_sites)), float(gain))

    @property
    def _floor(self) -> float:
        return float(1e-20 * self.spread.sum())  # an exact readout has no logarithm

    def _totals(self, errors: Floats) -> Floats:
        return np.maximum(np.einsum("bg,g->b", self.counts, errors), self._floor)


def hardest(contests: Sequence[Contest]) -> Contest:
    """The best control's score and gain, with the largest p-value of any."""
    best = max(contests, key=lambda contest: contest.control_r2)
    return Contest(best.control_r2, max(contest.p_value for contest in contests), best.gain)


def verdicts(basic: Contest | None, next_token: Contest | None) -> tuple[bool | None, bool | None]:
    """`supported` and `beyond_next_token`. None means that it cannot be decided."""
    if basic is None or not basic.is_decidable:
        return None, None
    if next_token is None or not next_token.is_decidable:
        return basic.is_won, None
    return basic.is_won, basic.is_won and next_token.is_won
