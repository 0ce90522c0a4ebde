"""From the outcomes of edits to their effects, and the rule for `used`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from probekit.analyses.intervene.edits import EDITED, EQUAL_NORM, RANDOM_SUBSPACE, UNEDITED, Outcome
from probekit.arrays import Floats, Ints
from probekit.evidence.statistics import ratio_interval

LEAST_CLOSED = 0.5
PREDICTIONS = {"next": slice(0, 1), "later": slice(1, None)}  # lags
LEAST_CASES = 20
_LEAST_GAP = 1e-3  # total variation between the ideal predictions from the two beliefs


@dataclass(frozen=True, eq=False)
class Effects:
    """Erasing and steering one target at one site."""

    erased: Outcome
    steered: Outcome
    rank: int
    position: Ints  # [n]: of each trial
    group: Ints  # [n]: its held-out group, or else its prefix
    has_controls: bool  # a site of one feature has no random directions
    seed: int

    def line(self, lags: slice) -> dict[str, Any]:
        """Every figure, over the predictions at `lags`."""
        trials = self.steered.trials
        erased = _means(self.erased.kl, self.erased, lags)
        kl = _means(self.steered.kl, self.steered, lags)
        distance = _means(self.steered.distance, self.steered, lags)
        gaps = np.abs(trials.ideal - trials.own).sum(axis=-1) / 2
        gap = _means(gaps[None], self.steered, lags)[0]
        cases = int(trials.counted[:, lags].sum())
        is_measurable = cases >= LEAST_CASES and gap >= _LEAST_GAP and kl[UNEDITED] > 0
        closed, nearer = (
            1 - values / values[UNEDITED] if is_measurable else np.full(len(values), np.nan)
            for values in (kl, distance)
        )
        low, high = self._interval(lags) if is_measurable else (np.nan, np.nan)
        wins = closed[EDITED] >= LEAST_CLOSED and closed[EDITED] > closed[EQUAL_NORM].max()
        return {
            **_erasing(erased),
            "cases": cases,
            "gap": gap,
            **_steering(kl),
            "closed": closed[EDITED],
            "closed_low": low,
            "closed_high": high,
            "random_closed": closed[EQUAL_NORM].max(),
            "distance_closed": nearer[EDITED],
            "used": bool(wins) if is_measurable and self.has_controls else None,
        }

    def by_position(self) -> dict[int, dict[str, float]]:
        """The KL of the next prediction, for the trials at each position."""
        lines = {}
        for position in np.unique(self.position).tolist():
            here = self.position == position
            erased = _means(self.erased.kl, self.erased, PREDICTIONS["next"], here)
            steered = _means(self.steered.kl, self.steered, PREDICTIONS["next"], here)
            lines[position] = {"trials": int(here.sum())} | _erasing(erased) | _steering(steered)
        return lines

    def _interval(self, lags: slice) -> tuple[float, float]:
        """The 95% interval of `closed`, resampling the held-out groups."""
        counted = self.steered.trials.counted[:, lags]
        live = counted.any(axis=1)
        group = np.unique(self.group[live], return_inverse=True)[1]
        before, after = (
            np.bincount(group, (self.steered.kl[edit, :, lags] * counted).sum(axis=1)[live]).astype(
                float
            )
            for edit in (UNEDITED, EDITED)
        )
        low, high = ratio_interval(after, before)
        return 1 - high, 1 - low


def deciding(lines: dict[str, dict[str, Any]]) -> str:
    """The prediction that a verdict rests on: the first to pass, else the first to fail."""
    return max(lines, key=lambda name: (lines[name]["used"] is True, lines[name]["used"] is False))


def _erasing(kl: Floats) -> dict[str, float]:
    return {
        "kl": kl[UNEDITED],
        "erased_kl": kl[EDITED],
        "random_subspace_kl": kl[RANDOM_SUBSPACE].max(),
        "equal_norm_kl": kl[EQUAL_NORM].max(),
    }


def _steering(kl: Floats) -> dict[str, float]:
    return {
        "unsteered_kl": kl[UNEDITED],
        "steered_kl": kl[EDITED],
        "random_steered_kl": kl[EQUAL_NORM].min(),
    }


def _means(values: Floats, outcome: Outcome, lags: slice, trials: Any = True) -> Floats:
    counted = outcome.trials.counted[:, lags] & np.reshape(trials, (-1, 1))
    if not counted.any():
        return np.full(len(values), np.nan)
    return values[:, :, lags][:, counted].mean(axis=1)
