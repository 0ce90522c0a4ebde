"""The vary-one overlap of a product's factors (arXiv 2602.02385).

Hold the tokens of every factor but one fixed, and resample that one. The leading principal
directions Q of what then varies are that factor's, and two factors overlap by ‖Q_i' Q_j‖²_F / k.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from probekit.analyses.spectrum.variance import GroupedMoments, finite_batches
from probekit.arrays import Floats, Ints
from probekit.data.rows import Rows, every_position
from probekit.evidence.dataset import Dataset
from probekit.evidence.readouts.features import Features
from probekit.evidence.setup import activations_at
from probekit.evidence.sources import within_budget
from probekit.models.model import Model
from probekit.processes.compositions import Product
from probekit.seeds import Draws, generator

_RESAMPLES = 16  # of the varied factor, for each setting of the others
_LEAST_SETTINGS, _MOST_SETTINGS = 8, 256


@dataclass(frozen=True, eq=False)
class VaryOne:
    """Rows in which one factor varies, the same for a model and its untrained networks.

    Attributes:
        rows: For each factor. A group is one position, with one setting of the other factors.
        directions: For each pair of factors, k.
    """

    rows: list[Rows]
    directions: dict[tuple[int, int], int]

    @classmethod
    def of(
        cls, process: Product, length: int, max_rows: int, dimensions: Sequence[int], seed: int
    ) -> VaryOne:
        """`dimensions` has a count for each factor. A pair is compared on the smaller of theirs."""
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
        """By site, the overlap of each pair. NaN where a factor moves fewer than k directions."""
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
    return float(np.square(a[:, :k].T @ b[:, :k]).sum() / k)
