"""From the outcomes of edits to their figures, and the rule for `used`.

Dimensions: n trials, E edits of one kind.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from probekit.analyses.intervene import edits
from probekit.analyses.intervene.edits import Effects, Outcome
from probekit.arrays import Floats, Ints
from probekit.evidence.statistics import ratio_interval, signed_ratio_interval

PREDICTIONS = {"next": slice(0, 1), "later": slice(1, None)}  # lags
LEAST_CASES = 20
_LEAST_GAP = 1e-3  # total variation between the ideal predictions from the two beliefs
_ROUNDING = 1e-4  # a share of the KL that rounding in the model could give
_CONTROLS = (edits.UNEDITED, edits.RANDOM, edits.OTHER, edits.AVERAGE)


@dataclass(frozen=True, eq=False)
class _Cases:
    """The predictions that count, among those of some trials at some lags."""

    outcome: Outcome
    cells: np.ndarray  # [n, 1 + H]
    group: Ints  # [n]

    @classmethod
    def of(cls, outcome: Outcome, kind: str, group: Ints, cells: Any) -> _Cases:
        """Select the `cells`, an index, at which a kind of edit was measured."""
        chosen = np.full(outcome.counted.shape, False)
        chosen[cells] = True
        return cls(outcome, chosen & ~np.isnan(outcome.of(kind)[0]), group)

    def __len__(self) -> int:
        return int(self.cells.sum())

    def means(self, kind: str, measure: int = edits.KL) -> Floats:
        """Return the mean [E] under each edit of a kind."""
        values = self.outcome.of(kind, measure)[:, self.cells]
        return values.mean(axis=1) if len(self) else np.full(len(values), np.nan)

    def by_group(self, values: Floats) -> Floats:
        """Return the sum in each independent unit of some values [n, 1 + H]."""
        return np.bincount(self.group, np.where(self.cells, values, 0).sum(axis=1)).astype(float)

    def closed(self, kind: str, measure: int = edits.KL) -> float:
        """Return the share of the unedited model's error that the best edit of a kind removes."""
        before = self.means(edits.UNEDITED, measure)[0]
        is_measurable = len(self) >= LEAST_CASES and before > 0
        return float(1 - self.means(kind, measure).min() / before) if is_measurable else np.nan

    def closed_interval(self, kind: str) -> tuple[float, float]:
        after, before = (self.by_group(self.outcome.of(k)[0]) for k in (kind, edits.UNEDITED))
        low, high = ratio_interval(after, before)
        return 1 - high, 1 - low

    def margin(self) -> float:
        """Return how much more steering closes than any control, at the lower end of 95%.

        Each control is compared on the same trials. Steering has to beat them all, so their number
        needs no correction.
        """
        steered, before = (self.outcome.of(k)[0] for k in (edits.STEERED, edits.UNEDITED))
        controls = np.concatenate([self.outcome.of(kind) for kind in _CONTROLS])
        # One case that a control ruins would widen the interval past 0. A cap only lowers the mean.
        leads = np.minimum(controls - steered, before[self.cells].max())
        total = self.by_group(before)
        return min(signed_ratio_interval(self.by_group(lead), total)[0] for lead in leads)


def line(effects: Effects, group: Ints, lags: slice) -> dict[str, Any]:
    """Return every figure, over the predictions at `lags`."""
    cases = _Cases.of(effects.steered, edits.STEERED, group, np.s_[:, lags])
    gap = effects.gap[cases.cells].mean() if len(cases) else np.nan
    shares = dict.fromkeys(_SHARES, np.nan)
    if gap >= _LEAST_GAP and not np.isnan(cases.closed(edits.STEERED)):
        shares = _shares(cases, patched(effects, group, edits.DONOR, lags))
    is_tested = effects.has_controls and not np.isnan(shares["closed"])
    return {
        **_erasing(effects, group, np.s_[:, lags]),
        "cases": len(cases),
        "gap": gap,
        **_steering(cases),
        **shares,
        "used": bool(shares["margin_low"] > _ROUNDING) if is_tested else None,
    }


def position_line(effects: Effects, group: Ints, here: np.ndarray, lags: slice) -> dict[str, float]:
    """Return the KL at `lags`, for some of the trials [n]."""
    cases = _Cases.of(effects.steered, edits.STEERED, group, (here, lags))
    return {"trials": int(here.sum())} | _erasing(effects, group, (here, lags)) | _steering(cases)


def patched(effects: Effects, group: Ints, part: str, lags: slice) -> float:
    """Return the share of the KL that patching in a part of the donor's activations closes."""
    return _Cases.of(effects.steered, part, group, np.s_[:, lags]).closed(part)


_SHARES = (
    "closed", "closed_low", "closed_high", "random_closed", "other_closed", "average_closed",
    "margin_low", "distance_closed", "donor_closed", "replaced_closed", "replaced_low",
    "mean_closed",
)  # fmt: skip


def _shares(cases: _Cases, donor_closed: float) -> dict[str, float]:
    low, high = cases.closed_interval(edits.STEERED)
    return {
        "closed": cases.closed(edits.STEERED),
        "closed_low": low,
        "closed_high": high,
        "random_closed": cases.closed(edits.RANDOM),
        "other_closed": cases.closed(edits.OTHER),
        "average_closed": cases.closed(edits.AVERAGE),
        "margin_low": cases.margin(),
        "distance_closed": cases.closed(edits.STEERED, edits.DISTANCE),
        "donor_closed": donor_closed,
        "replaced_closed": cases.closed(edits.REPLACED),
        "replaced_low": cases.closed_interval(edits.REPLACED)[0],
        "mean_closed": cases.closed(edits.MEAN),
    }


def _erasing(effects: Effects, group: Ints, cells: Any) -> dict[str, float]:
    cases = _Cases.of(effects.erased, edits.UNEDITED, group, cells)
    return {
        "kl": cases.means(edits.UNEDITED)[0],
        "erased_kl": cases.means(edits.ERASED)[0],
        "random_subspace_kl": cases.means(edits.SUBSPACE).max(),
        "equal_norm_kl": cases.means(edits.RANDOM).max(),
    }


def _steering(cases: _Cases) -> dict[str, float]:
    return {
        "unsteered_kl": cases.means(edits.UNEDITED)[0],
        "steered_kl": cases.means(edits.STEERED)[0],
        "random_steered_kl": cases.means(edits.RANDOM).min(),
    }


def strength_lines(
    outcome: Outcome, group: Ints, lag: int, n_strengths: int
) -> list[dict[str, Any]]:
    """Return the metric at one lag under each strength of steering, beside the random edits."""
    cases = _Cases.of(outcome, edits.STEERED, group, np.s_[:, lag : lag + 1])
    if len(cases) < LEAST_CASES:
        figures = dict.fromkeys(("metric", "change", "change_low", "change_high"), np.nan)
        random = {"random_low": np.nan, "random_high": np.nan, "beats_random": None}
        return [{"cases": len(cases), "unedited": np.nan, **figures, **random}] * n_strengths
    before, counts = outcome.of(edits.UNEDITED)[0], cases.by_group(np.ones(cases.cells.shape))
    unedited, lines = cases.means(edits.UNEDITED)[0], []
    randoms = cases.means(edits.RANDOM).reshape(n_strengths, -1) - unedited
    for after, changes in zip(outcome.of(edits.STEERED), randoms, strict=True):
        low, high = signed_ratio_interval(cases.by_group(after - before), counts)
        metric = after[cases.cells].mean()
        # A random direction is as likely to have the other sign, so only its size counts.
        bar = np.abs(changes).max() + _ROUNDING * np.abs(before[cases.cells]).mean() + 1e-9
        lines.append({
            "cases": len(cases), "unedited": unedited, "metric": metric,
            "change": metric - unedited, "change_low": low, "change_high": high,
            "random_low": changes.min(), "random_high": changes.max(),
            "beats_random": bool(low > bar or high < -bar),
        })  # fmt: skip
    return lines
