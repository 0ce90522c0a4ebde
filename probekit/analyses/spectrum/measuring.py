"""Measures any number of networks on the same rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from probekit.analyses.spectrum.factors import VaryOne
from probekit.analyses.spectrum.variance import SiteSpectrum, components, d95, site_spectra
from probekit.arrays import Floats
from probekit.errors import ProbekitError, require_int
from probekit.evidence.readouts.features import Features
from probekit.evidence.setup import Setup, activations_at
from probekit.linear.moments import Moments
from probekit.models.model import Model
from probekit.processes.compositions import Product
from probekit.seeds import Draws, generator

_DRAWN_ROWS = 3000


@dataclass(frozen=True, eq=False)
class Measured:
    """One network, by site. `overlaps` has a figure for each pair of factors, if there are any."""

    spectra: dict[str, SiteSpectrum]
    overlaps: dict[str, Floats]

    def line(self, site: str) -> dict[str, float]:
        overlap = {"overlap": float(self.overlaps[site].mean())} if self.overlaps else {}
        return self.spectra[site].figures | overlap


class Measurer:
    """What needs no network is done once, and kept.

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

    def measure(self, model: Model, features: Features | None = None) -> Measured:
        """`features` are the model's at these rows, where a set-up has made them already."""
        dataset, source = self.setup.dataset, self.setup.source
        features = features or activations_at(model, dataset.rows, source.features)
        spectra = site_spectra(features, dataset, self._regressors, self.drawn, source.memory_gb)
        if self.vary_one is None:
            return Measured(spectra, {})
        return Measured(spectra, self.vary_one.overlaps(model, features, dataset, source.memory_gb))

    def _shares(self, values: Floats) -> Floats:
        return components(Moments.of(values, weights=self.setup.dataset.rows.weight))[0]
