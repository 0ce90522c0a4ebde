"""The principal components of each site, what beliefs explain of them, and how factors overlap.

Dimensions: R rows, d features, P rows kept for figures.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
from scipy import sparse

from probekit.arrays import Floats, Ints, to_numpy
from probekit.data.folds import MIN_GROUPS, N_FOLDS, TRAIN_ONLY
from probekit.data.rows import Rows, every_position
from probekit.errors import ProbekitError, require_int
from probekit.evidence.dataset import Dataset
from probekit.evidence.readouts.features import Features, NonFiniteActivations
from probekit.evidence.setup import Setup, activations_at
from probekit.evidence.sources import within_budget
from probekit.linear.cross_validation import FoldMoments
from probekit.linear.moments import Moments
from probekit.linear.ridge import PENALTIES, principal_axes
from probekit.models.model import Model
from probekit.processes.compositions import Product
from probekit.seeds import Draws, generator

LEVEL = 0.95
_LEAST_SEQUENCES = 5  # at the average position, for its mean to be subtracted
_RESAMPLES = 16  # of the varied factor, for each setting of the others
_LEAST_SETTINGS, _MOST_SETTINGS = 8, 256
_DRAWN_ROWS = 3000


def d95(shares: Floats) -> int:
    """Return the fewest leading components that hold 95% of the variance, or 0 if there is none."""
    return int(np.searchsorted(np.cumsum(shares), LEVEL - 1e-12)) + 1 if len(shares) else 0


def components(moments: Moments) -> tuple[Floats, Floats]:
    """Return each principal component's share of the variance [r] and direction [d, r]."""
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
        """Return the `components` within groups, and the share of all the variance they hold."""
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
    """What is measured of one network at one site.

    Attributes:
        shares: The share of the variance along each principal component. [r]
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
    """Measure one network at every site, in as few passes as the memory allows.

    `regressors` [R, k] are keyed by the column that each fills. `drawn` are the rows for figures.
    """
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
    """Return the share of a sample's variance that centring by position leaves by chance.

    NaN if there are too few sequences to have a mean at each position.
    """
    if rows.source == "enumerated":
        return 1.0
    n_tokens, n_positions = rows.n_tokens, len(np.unique(rows.position))
    if n_tokens < _LEAST_SEQUENCES * n_positions:
        return np.nan
    return float((n_tokens - n_positions) / (n_tokens - 1))


def _folds(rows: Rows) -> Ints:
    """Deal a sample's rows into folds, since in sample a wide belief would explain some noise.

    Sequences are held out, except for the prefixes that several share, which any fit would have
    seen. Where every prefix is listed the fit is exact, and nothing is held out.
    """
    if rows.source == "enumerated" or len(rows) < MIN_GROUPS:
        return np.full(len(rows), TRAIN_ONLY)
    stretch = np.arange(len(rows)) * N_FOLDS // len(rows)
    fold = rows.sequence % N_FOLDS if len(rows.origin) >= MIN_GROUPS else stretch
    return np.where(rows.weight * rows.n_tokens < 1.5, fold, TRAIN_ONLY)


def _errors(fit: FoldMoments) -> Floats:
    """Return the squared error of regressing each feature on the beliefs, by penalty. [p, d]"""
    errors = fit.path().errors(fit.parts[TRAIN_ONLY], PENALTIES)
    for fold, held_out in enumerate(fit.held_out):
        if held_out.weight:
            errors += fit.path({fold}).errors(held_out, PENALTIES)
    return errors


@dataclass(frozen=True, eq=False)
class VaryOne:
    """The rows for the vary-one overlap of a product's factors (arXiv 2602.02385).

    The tokens of every factor but one are held fixed, and that one is resampled. The leading
    principal directions Q of what then varies are that factor's.

    Attributes:
        rows: The rows in which each factor varies. A group is one position, with one setting of
            the other factors.
        directions: For each pair of factors, how many leading directions are compared.
    """

    rows: list[Rows]
    directions: dict[tuple[int, int], int]

    @classmethod
    def of(
        cls, process: Product, length: int, max_rows: int, dimensions: Sequence[int], seed: int
    ) -> VaryOne:
        """Draw the rows. A pair of factors is compared on the smaller of their `dimensions`."""
        factors = process.factors
        n = max_rows // (_RESAMPLES * length * len(factors))
        n = min(max(n, _LEAST_SETTINGS), _MOST_SETTINGS)
        rng, rows = generator(seed, Draws.VARY_ONE), []

        def tokens_of(factor: int, repeats: int) -> Ints:
            drawn = factors[factor]._draw(rng.random((n * _RESAMPLES // repeats, length)))[0]
            return np.repeat(drawn, repeats, axis=0)

        for varied in range(len(factors)):
            own = [tokens_of(k, 1 if k == varied else _RESAMPLES) for k in range(len(factors))]
            tokens = np.ravel_multi_index(own, [factor.n_symbols for factor in factors])
            laid_out = every_position(np.asarray(tokens), process.n_symbols)
            setting = laid_out.origin[laid_out.sequence] // _RESAMPLES
            rows.append(replace(laid_out, group=setting * length + laid_out.position))
        pairs = combinations(range(len(factors)), 2)
        return cls(rows, {(i, j): max(1, min(dimensions[i], dimensions[j])) for i, j in pairs})

    def overlaps(
        self, model: Model, like: Features, dataset: Dataset, memory_gb: float | None
    ) -> dict[str, Floats]:
        """Return each pair's overlap by site, or NaN where a factor moves too few directions."""
        leading: dict[str, list[Floats]] = {site: [] for site in like.widths}
        for rows in self.rows:
            features = activations_at(model, rows, like)
            for some in within_budget(features, replace(dataset, rows=rows), memory_gb):
                for site, axes in _varying_directions(some, rows).items():
                    leading[site].append(axes[:, : max(self.directions.values())].copy())
        return {
            site: np.array([_overlap(axes[i], axes[j], k) for (i, j), k in self.directions.items()])
            for site, axes in leading.items()
        }


def _varying_directions(features: Features, rows: Rows) -> dict[str, Floats]:
    moments = {s: GroupedMoments(d, rows.weight, rows.group) for s, d in features.widths.items()}
    for part, found in finite_batches(features):
        for site, x in found.items():
            moments[site].update(part, x)
    return {site: grouped.within_groups()[1] for site, grouped in moments.items()}


def _overlap(a: Floats, b: Floats, k: int) -> float:
    if min(a.shape[1], b.shape[1]) < k:
        return np.nan
    # ‖Q_i' Q_j‖²_F / k: the mean squared cosine of the principal angles.
    return float(np.square(a[:, :k].T @ b[:, :k]).sum() / k)


@dataclass(frozen=True, eq=False)
class Measured:
    """One network's spectrum at each site, and there the overlap of each pair of factors."""

    spectra: dict[str, SiteSpectrum]
    overlaps: dict[str, Floats]

    def line(self, site: str) -> dict[str, float]:
        """Return its figures at one site, by column of the table."""
        overlap = {"overlap": float(self.overlaps[site].mean())} if self.overlaps else {}
        return self.spectra[site].figures | overlap


class Measurer:
    """Measures any number of networks on the same rows.

    Attributes:
        belief_shares: The shares of the principal components of the `"belief"`, and of a product's
            `"factors"` side by side.
        drawn: The rows that figures show.
    """

    def __init__(self, setup: Setup, max_rows: int, directions: int | None) -> None:
        self.setup, dataset = setup, setup.dataset
        process, rows = dataset.process, dataset.rows
        self.vary_one: VaryOne | None = None
        self._regressors = {} if process is None else {"belief_share": rows.beliefs}
        if isinstance(process, Product) and len(process.factors) > 1:
            offered, numbers = process.belief_targets(), range(len(process.factors))
            factors = [offered[f"factor.{k}"](rows.beliefs) for k in numbers]
            self._regressors["factored_share"] = np.hstack(factors)
            counts = [d95(self._shares(beliefs)) for beliefs in factors]
            if directions is not None:
                narrowest = min(setup.source.features.widths.values())
                counts = [require_int("directions", directions, 1, narrowest)] * len(factors)
            self.vary_one = VaryOne.of(process, rows.length, max_rows, counts, dataset.seed)
        elif directions is not None:
            raise ProbekitError("directions is for the factors of a product. Leave it out.")
        shares = map(self._shares, self._regressors.values())
        self.belief_shares = dict(zip(("belief", "factors"), shares, strict=False))
        chosen = generator(dataset.seed, Draws.ROW_SAMPLE).permutation(len(rows))
        self.drawn = np.sort(chosen[:_DRAWN_ROWS])

    def measure(self, model: Model, features: Features) -> Measured:
        """Measure a network, whose activations are `features`."""
        dataset, source = self.setup.dataset, self.setup.source
        spectra = site_spectra(features, dataset, self._regressors, self.drawn, source.memory_gb)
        if self.vary_one is None:
            return Measured(spectra, {})
        return Measured(spectra, self.vary_one.overlaps(model, features, dataset, source.memory_gb))

    def _shares(self, values: Floats) -> Floats:
        return components(Moments.of(values, weights=self.setup.dataset.rows.weight))[0]
