"""A spectrum's finding, and its tests against untrained networks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import stdtr

from probekit.evidence.statistics import SIGNIFICANCE
from probekit.reporting.checks import Check, summary_of
from probekit.reporting.tables import format_cell

Families = Mapping[str, Sequence[Mapping[str, float]]]  # each untrained draw's line of the table
LEAST_GAIN = 0.1
_ROUNDING = 1e-9  # nothing beats a shortfall as small as this


@dataclass(frozen=True)
class Measure:
    """A column that stands beside its untrained level. Those with a `claim` are tested."""

    column: str
    is_share: bool = False  # more is better, up to 1. Otherwise less is, down to 0
    claim: str = ""
    label: str = ""
    finer: Measure | None = None  # for the p-value of a count, whose draws may all be equal

    def shortfalls(self, lines: Sequence[Mapping[str, float]]) -> np.ndarray:
        values = np.array([line[self.column] for line in lines], float)
        return 1 - values if self.is_share else values

    def best_family(self, families: Families) -> str | None:
        means = {name: self.shortfalls(draws).mean() for name, draws in families.items()}
        return min((n for n in means if np.isfinite(means[n])), key=means.__getitem__, default=None)

    def untrained_level(self, families: Families) -> float:
        best = self.best_family(families)
        return np.nan if best is None else float(np.mean([d[self.column] for d in families[best]]))

    def check(self, line: Mapping[str, float], families: Families) -> Check:
        """It must remove a tenth of each family's shortfall, and lie outside its draws."""
        own, level = self.shortfalls([line])[0], self.untrained_level(families)
        usable = [d for d in families.values() if np.isfinite(self.shortfalls(d)).all()]
        shown = f"{self.label} {_number(line[self.column])}"
        if line["d95"] == 0 or np.isnan(own):
            return Check(self.column, self.claim, None, "too few directions vary here")
        if not any(len(draws) > 1 for draws in usable):
            return Check(self.column, self.claim, None, f"{shown}, without untrained networks")
        tested = (self.finer or self).shortfalls
        p_value = max(_p_value(tested([line])[0], tested(d)) for d in usable if len(d) > 1)
        least = min(self.shortfalls(draws).mean() for draws in usable)
        has_gain = max(own, _ROUNDING) <= (1 - LEAST_GAIN) * least
        figures = f"{shown} against {_number(level)}"
        if has_gain:
            figures += ", p < 0.001" if p_value < 0.001 else f", p = {p_value:.3f}"
        return Check(self.column, self.claim, bool(has_gain and p_value < SIGNIFICANCE), figures)


UNROUNDED_D95 = Measure("unrounded_d95")
D95 = Measure("d95", False, "Takes fewer dimensions than untrained networks", "d95", UNROUNDED_D95)
WITHIN_POSITION = Measure("d95_within_position")
BELIEF_SHARE = Measure(
    "belief_share", True, "The belief explains more of it than of untrained networks", "a share of"
)
OVERLAP = Measure(
    "overlap", False, "The factors overlap less than in untrained networks", "overlap"
)
MEASURES = (D95, WITHIN_POSITION, BELIEF_SHARE, Measure("factored_share", True), OVERLAP)


def _p_value(own: float, draws: np.ndarray) -> float:
    """One-sided, on the logarithms. Were the model untrained, it would be one more draw."""
    k, logs = len(draws), np.log(np.maximum([own, *draws], 1e-12))
    spread = np.sqrt((1 + 1 / k) * logs[1:].var(ddof=1)) + 1e-12
    return float(stdtr(k - 1, (logs[0] - logs[1:].mean()) / spread))


def summary(
    site: str,
    line: Mapping[str, float],
    checks: Sequence[Check],
    of_beliefs: Mapping[str, int],
    by_step: pd.DataFrame | None,
) -> str:
    """`of_beliefs` has the d95 of the `"belief"`, and for a product of its `"factors"`."""
    count = int(line["d95"])
    finding = (
        f"At {site}, {count} of {line['width']:.0f} dimensions hold{'s' * (count == 1)} 95% of the "
        f"variance (untrained {_number(line['untrained_d95'])})"
    )
    if "factors" in of_beliefs:
        finding += (
            f"; the joint belief takes {of_beliefs['belief']}, and the factors side by side "
            f"{of_beliefs['factors']}"
        )
    elif of_beliefs:
        finding += f"; the belief takes {of_beliefs['belief']}"
    remarks = []
    if line["position_share"] >= 0.05:
        remarks.append(
            f"Position alone explains {line['position_share']:.0%} of the variance. Centred at "
            f"each position, d95 is {line['d95_within_position']:.0f} (untrained "
            f"{_number(line['untrained_d95_within_position'])})."
        )
    if by_step is not None:
        steps, counts = by_step.index, by_step["d95"]
        remarks.append(
            f"From checkpoint {steps[0]:,} to {steps[-1]:,}, d95 goes from {counts.iloc[0]} to "
            f"{counts.iloc[-1]}."
        )
    return summary_of(f"{finding}.", checks, remarks)


def _number(value: float) -> str:
    """A count, or the mean of some, has no need of four decimals."""
    return f"{round(value, 1):g}" if value >= 1 or value == 0 else format_cell(value)


GLOSSARY = """\
d95: the fewest principal components that hold 95% of a site's variance, with each prefix weighted \
by its probability. It counts what is large, and a small direction can still hold the belief.
d95_within_position: the same after centring at each position, which removes a positional embedding.
position_share: the share of the variance that this centring removes.
belief_share: the share of the variance that a linear function of the belief explains. \
factored_share: the same for a product's factors side by side.
overlap: ‖Q_i' Q_j‖²/k, where Q_i holds the k leading directions that move when factor i alone is \
resampled; the mean over pairs. It is 0 for orthogonal subspaces, and 1 for the same one.
untrained: the mean over the draws of the family of untrained networks that does best.
The tests are at one site, the last of those read. A pass needs a tenth less than every family of \
untrained networks, in d95, in unexplained variance or in overlap, and p under 0.05 over their \
draws."""
