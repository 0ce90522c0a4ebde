"""The principal components of each site, and the share of its variance that beliefs explain.

Dimensions: R rows, d features, P rows kept for figures.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from probekit.arrays import Floats, Ints, to_numpy
from probekit.data.folds import MIN_GROUPS, N_FOLDS, TRAIN_ONLY
from probekit.data.rows import Rows
from probekit.evidence.dataset import Dataset
from probekit.evidence.readouts.features import Features, NonFiniteActivations
from probekit.evidence.sources import within_budget
from probekit.linear.cross_validation import FoldMoments
from probekit.linear.moments import Moments
from probekit.linear.ridge import PENALTIES, principal_axes

LEVEL = 0.95
_LEAST_SEQUENCES = 5


def d95(shares: Floats) -> int:
    """The fewest leading components that hold 95% of the variance, and 0 if there is none."""
    return int(np.searchsorted(np.cumsum(shares), LEVEL - 1e-12)) + 1 if len(shares) else 0


def unrounded_d95(shares: Floats) -> float:
    """With only as much of the last component as it takes. `d95` is this, rounded up."""
    return float(np.interp(LEVEL, np.cumsum([0, *shares]), np.arange(len(shares) + 1)))


def components(moments: Moments) -> tuple[Floats, Floats]:
    """Each principal component's share of the variance [r] and direction [d, r], largest first."""
    variances, axes = principal_axes(moments)
    return variances[::-1] / (variances.sum() or 1), axes[:, ::-1]


class GroupedMoments:
    """The moments of some features, about their mean and about the mean of each row's group."""

    def __init__(self, width: int, weight: Floats, group: Ints) -> None:
        self.whole, self._weight, self._group = Moments.empty(width), weight, group
        self._mass = np.bincount(group, weight).astype(float)
        self._sums = np.zeros((len(self._mass), width))

    def update(self, part: slice, x: Floats) -> None:
        self.whole.update(x, weights=self._weight[part])
        cells = self._weight[part], self._group[part], np.arange(len(x) + 1)
        self._sums += sparse.csc_array(cells, (len(self._mass), len(x))) @ x

    def within_groups(self) -> tuple[Floats, Floats, float]:
        """The `components` within groups, and the share of all the variance that they hold."""
        seen, total = self._mass > 0, np.trace(self.whole.xx)
        between = Moments.of(self._sums[seen] / self._mass[seen, None], weights=self._mass[seen])
        variances, axes = np.linalg.eigh(self.whole.xx - between.xx)
        # The subtraction leaves rounding in proportion to the whole.
        squares = total + self.whole.weight * self.whole.mean_x @ self.whole.mean_x
        real = np.flatnonzero(variances > 1e-13 * squares)[::-1]
        left = variances[real].sum()
        return variances[real] / (left or 1), axes[:, real], left / total if total else np.nan


@dataclass(frozen=True, eq=False)
class SiteSpectrum:
    """One network at one site.

    Attributes:
        shares: Of the variance, along each principal component. [r]
        figures: Its line of the table.
        points: Some rows along the three leading components. [P, 3]
    """

    shares: Floats
    figures: dict[str, float]
    points: Floats


def site_spectra(
    features: Features,
    dataset: Dataset,
    regressors: Mapping[str, Floats],
    drawn: Ints,
    memory_gb: float | None,
) -> dict[str, SiteSpectrum]:
    """`regressors` [R, k] are named for their columns. `drawn` are the sorted rows for figures."""
    found: dict[str, SiteSpectrum] = {}
    for some in within_budget(features, dataset, memory_gb):
        found |= _one_pass(some, dataset, regressors, drawn)
        del some  # so that the next sites are not read while these are still held
    return found


def finite_batches(features: Features) -> Iterator[tuple[slice, dict[str, Floats]]]:
    for part, found in features.batches(list(features.widths)):
        arrays = {site: to_numpy(found[site]) for site in features.widths}
        for site, x in arrays.items():
            if not np.isfinite(x).all():
                raise NonFiniteActivations.at(site)
        yield part, arrays


def _one_pass(
    features: Features, dataset: Dataset, regressors: Mapping[str, Floats], drawn: Ints
) -> dict[str, SiteSpectrum]:
    rows, widths, fold = dataset.rows, features.widths, _folds(dataset.rows)
    moments = {s: GroupedMoments(d, rows.weight, rows.position) for s, d in widths.items()}
    kept = {site: np.zeros((len(drawn), d), np.float32) for site, d in widths.items()}
    edges = np.cumsum([0, *widths.values()])
    fits = {n: FoldMoments.empty(N_FOLDS, x.shape[1], edges[-1]) for n, x in regressors.items()}
    for part, found in finite_batches(features):
        inside = slice(*np.searchsorted(drawn, [part.start, part.stop]))
        for site, x in found.items():
            moments[site].update(part, x)
            kept[site][inside] = x[drawn[inside] - part.start]
        for name, fit in fits.items():
            every_site = np.hstack(list(found.values()))
            fit.update(regressors[name][part], every_site, rows.weight[part], fold[part])
    errors = {name: _errors(fit) for name, fit in fits.items()}

    spectra, freedom = {}, _left_by_centring(rows)
    for site, start, stop in zip(widths, edges, edges[1:], strict=False):
        whole = moments[site].whole
        shares, axes = components(whole)
        within, _, share_within = moments[site].within_groups()
        total = np.trace(whole.xx) if len(shares) else np.nan
        figures: dict[str, float] = {"d95": d95(shares), "d95_within_position": d95(within)}
        figures |= {n: 1 - e[:, start:stop].sum(axis=1).min() / total for n, e in errors.items()}
        figures["position_share"] = max(1 - share_within / freedom, 0) if len(shares) else np.nan
        if np.isnan(freedom):
            figures |= {"d95_within_position": np.nan, "position_share": np.nan}
        points = (kept[site] - whole.mean_x) @ axes[:, :3]
        points = np.pad(points, ((0, 0), (0, 3 - points.shape[1])))
        spectra[site] = SiteSpectrum(shares, figures, points)
    return spectra


def _left_by_centring(rows: Rows) -> float:
    """The share of a sample's variance that centring at each position leaves by chance alone.

    NaN if there are too few sequences to have a mean at each position.
    """
    if rows.source == "enumerated":
        return 1.0
    n_tokens, n_positions = rows.n_tokens, len(np.unique(rows.position))
    if n_tokens < _LEAST_SEQUENCES * n_positions:
        return np.nan
    return float((n_tokens - n_positions) / (n_tokens - 1))


def _folds(rows: Rows) -> Ints:
    """Over every prefix, a fit is exact. Over a sample, a wide belief would explain some noise.

    So sequences are held out, but for prefixes that several share, which any fit would have seen.
    """
    if rows.source == "enumerated" or len(rows) < MIN_GROUPS:
        return np.full(len(rows), TRAIN_ONLY)
    stretch = np.arange(len(rows)) * N_FOLDS // len(rows)
    fold = rows.sequence % N_FOLDS if len(rows.origin) >= MIN_GROUPS else stretch
    return np.where(rows.weight * rows.n_tokens < 1.5, fold, TRAIN_ONLY)


def _errors(fit: FoldMoments) -> Floats:
    """The squared error of regressing each feature on the beliefs, at each penalty. [p, d]"""
    errors = fit.path().errors(fit.parts[TRAIN_ONLY], PENALTIES)
    for fold, held_out in enumerate(fit.held_out):
        if held_out.weight:
            errors += fit.path({fold}).errors(held_out, PENALTIES)
    return errors
