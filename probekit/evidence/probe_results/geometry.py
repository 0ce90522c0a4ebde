"""The shape of a readout: a sample of its points, their distances, and its directions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.spatial.distance import pdist

from probekit.arrays import Floats, Ints
from probekit.evidence.readouts.score import Score

_DISTANCE_ROWS = 1500
_ENOUGH = 0.99  # of a site's R², for counting the dimensions that it needs


@dataclass(frozen=True, eq=False)
class Points:
    """A sample of the scored rows, with each site's held-out readout of them. Arrays are [P, k].

    The readouts are for figures, so they are rounded to within 1/8,000 of the target's range. That
    is finer than a pixel, and makes a saved result several times smaller.
    """

    truth: Floats
    weight: Floats
    position: Ints
    next_token: Floats | None  # None without a process
    readout: Mapping[str, Floats]
    shuffled: Mapping[str, Floats]
    untrained: Mapping[str, Floats]
    labels: tuple[str, ...] | None

    def __post_init__(self) -> None:
        span = np.ptp(self.truth, axis=0) if len(self.truth) else 0.0
        step = np.ldexp(1.0, np.frexp(span)[1] - 13)  # a power of two leaves the low bits at 0
        for name in ("readout", "shuffled", "untrained"):
            rounded = {site: np.round(x / step) * step for site, x in getattr(self, name).items()}
            object.__setattr__(self, name, rounded)

    def subsample(self, count: int) -> tuple[Ints, Floats]:
        """At most `count` of the rows, with weights that stand for all of them."""
        if len(self.weight) <= count:
            return np.arange(len(self.weight)), self.weight
        drawn = np.random.default_rng(0).multinomial(count, self.weight / self.weight.sum())
        return np.flatnonzero(drawn), drawn[drawn > 0].astype(float)


def r2_by_direction(
    scatter: Floats, scores: dict[str, Score], controls: dict[str, list[Score]]
) -> pd.DataFrame:
    variances, axes = np.linalg.eigh(scatter)
    real = np.flatnonzero(variances > 1e-10 * variances[-1])[::-1]
    variances, axes = variances[real], axes[:, real]
    # Among directions of equal variance, rounding chooses the axes. So they share one score.
    tie = np.cumsum(np.diff(variances, prepend=variances[:1]) < -1e-9 * variances)

    def r2(*draws: Score) -> Floats:
        errors = np.mean([draw.scatter for draw in draws if draw.scatter is not None], axis=0)
        shares = (axes * (errors @ axes)).sum(axis=0) / variances
        return 1 - (np.bincount(tie, shares) / np.bincount(tie))[tie]

    columns = {"variance_share": variances / variances.sum()}
    columns |= {site: r2(score) for site, score in scores.items()}
    columns |= {f"{name}_r2": r2(*draws) for name, draws in controls.items() if draws}
    return pd.DataFrame(columns, pd.RangeIndex(1, len(real) + 1, name="direction"))


def geometry_table(scores: dict[str, Score], points: Points, spread: float) -> pd.DataFrame:
    chosen, weight = points.subsample(_DISTANCE_ROWS)
    pair_weight = np.outer(weight, weight)[np.triu_indices(len(chosen), 1)]
    pair_weight /= pair_weight.sum()

    def distances(values: Floats) -> Floats:
        """Standardised, so that a weighted inner product of two is their correlation."""
        found = pdist(values[chosen])
        found -= pair_weight @ found
        deviation = np.sqrt(pair_weight @ found**2)
        return found / deviation if deviation > 1e-12 else np.full_like(found, np.nan)

    to_target = pair_weight * distances(points.truth)
    to_next_token = pair_weight * (
        np.nan if points.next_token is None else distances(points.next_token)
    )
    lines = {}
    for site, score in scores.items():
        readout, untrained = distances(score.points), points.untrained.get(site)
        dimensions = None
        if score.by_dimensions is not None and score.r2 > 0:
            r2 = 1 - score.by_dimensions / spread
            dimensions = 1 + int(np.argmax(r2 >= _ENOUGH * r2[-1]))
        lines[site] = {
            "distance_r2": (readout @ to_target) ** 2,
            "untrained_distance_r2": (
                np.nan if untrained is None else (distances(untrained) @ to_target) ** 2
            ),
            "next_token_distance_r2": (readout @ to_next_token) ** 2,
            "identity_r2": score.identity_r2,
            "dimensions": dimensions,
            "width": score.probe.n_features_in_,
        }
    geometry = pd.DataFrame.from_dict(lines, orient="index").rename_axis("site")
    return geometry.astype({"dimensions": "Int64"})
