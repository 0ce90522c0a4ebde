"""What `spectrum` returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from probekit.analyses.spectrum import drawing
from probekit.analyses.spectrum.summary import GLOSSARY
from probekit.analyses.spectrum.variance import LEVEL, SiteSpectrum
from probekit.arrays import Floats
from probekit.models.components import site_among
from probekit.plots import clouds_3d
from probekit.plots.explorer import Frame, View3D, page_data, shown_rows
from probekit.plots.projection_3d import principal_axes_3d, reach
from probekit.reporting.result import Plot, Result

_SHOWN = {
    "d95": "d95", "untrained_d95": "untrained d95", "d95_within_position": "within position",
    "belief_share": "belief share", "untrained_belief_share": "untrained share",
    "overlap": "overlap", "untrained_overlap": "untrained overlap",
}  # fmt: skip
_MAX_RECORDED = 256  # components in results.json
_WHERE, _WHEN = "How does it change from site to site?", "How does it change in training?"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Spectrum(Result):
    """How many dimensions each site takes, beside untrained networks. `table` has a line for each.

    Attributes:
        site: The one that the summary, the tests and the figures are about: the last that was read.
        explained: The share of the variance in the first 1, 2, ... components, for each site.
        untrained_explained: The same for untrained networks: the mean of the family of least d95.
        belief_explained: The same for the `"belief"`, and for a product's `"factors"` side by side.
            It has no columns without a process.
        belief_d95: The belief's own d95, which for a product is the joint belief's.
        factored_d95: For a product, that of its factors' beliefs side by side.
        overlaps: For a product, the vary-one overlap of each pair of factors at each site, beside
            that of untrained networks and of two random subspaces.
        by_step: For several checkpoints, each one's figures by step and site.
        kl: Mean KL(ideal ‖ model) in nats; None without logits or a process.
    """

    key = "spectrum"
    title = "Dimensions"

    site: str
    explained: pd.DataFrame
    untrained_explained: pd.DataFrame
    belief_explained: pd.DataFrame
    belief_d95: int | None
    factored_d95: int | None
    overlaps: pd.DataFrame | None
    by_step: pd.DataFrame | None
    kl: float | None
    _spectra: Mapping[int | None, Mapping[str, SiteSpectrum]]  # by step, the last one last
    _untrained: Mapping[str, SiteSpectrum]  # one draw
    _colours: Floats
    _coloured_by: str

    def view_3d(self, site: str | None = None) -> View3D:
        """The three leading components, beside an untrained network's, in a view that rotates."""
        return View3D(self._page_data(self._known(site)), partial(self._draw_comparison, site))

    def shown_table(self) -> pd.DataFrame:
        return self.table[[name for name in _SHOWN if name in self.table]].rename(columns=_SHOWN)

    def plots(self) -> dict[str, Plot]:
        plots = {
            "variance": Plot(
                f"The share of the variance in the leading components of {self.site}. Each curve "
                "reaches 95% at its d95.",
                self._draw_variance,
            ),
            "sites": Plot(
                "d95 at each site, beside untrained networks.",
                partial(
                    self._draw_sites, "d95", "Dimensions for 95% of the variance", self._levels
                ),
                question=_WHERE,
            ),
            "components": Plot(
                f"The three leading components, coloured by {self._coloured_by}.",
                self._draw_comparison,
                several_panels=True,
                in_report=False,
            ),
            "components_3d": Plot("The model's alone.", self._draw_components, in_report=False),
        }
        if self.belief_d95 is not None:
            plots["belief_share"] = Plot(
                "The share of each site's variance that is linear in the belief.",
                partial(self._draw_sites, "belief_share", "Share that the belief explains", {}),
                question=_WHERE,
            )
        if self.overlaps is not None:
            plots["overlap"] = Plot(
                "The overlap of the factors' subspaces: 0 if they are orthogonal, 1 if the same.",
                partial(self._draw_sites, "overlap", "Mean overlap of two factors", {}),
                question="Does each factor have directions of its own?",
            )
        if self.by_step is not None:
            for column in (c for c in ("d95", "belief_share", "overlap") if c in self.table):
                plots[f"{column}_by_step"] = Plot(
                    f"The {column.replace('_', ' ')} of {self.site} at each checkpoint, beside the "
                    "last one's untrained networks.",
                    partial(self._draw_steps, column),
                    question=_WHEN,
                )
        return plots

    def details(self) -> dict[str, pd.DataFrame | str]:
        tables = {"Each pair of factors": self.overlaps, "Each checkpoint": self.by_step}
        more = {heading: table for heading, table in tables.items() if table is not None}
        return {"How to read the table": GLOSSARY, "Every column": self.table, **more}

    def explorer(self) -> dict[str, Any]:
        return self._page_data(self.site)

    def record(self) -> dict[str, Any]:
        kept = ("site", "belief_d95", "factored_d95", "kl", "overlaps", "by_step")
        curves = ("explained", "untrained_explained", "belief_explained")
        return (
            {"sites": self.table, "checks": {check.name: check.passed for check in self.checks}}
            | {name: getattr(self, name) for name in kept}
            | {name: getattr(self, name).head(_MAX_RECORDED) for name in curves}
        )

    @property
    def _levels(self) -> dict[str, float]:
        levels = {"belief": self.belief_d95}
        if self.factored_d95 is not None:
            levels = {"joint belief": self.belief_d95, "factors side by side": self.factored_d95}
        return {name: level for name, level in levels.items() if level is not None}

    def _known(self, site: str | None) -> str:
        return site_among(self.site if site is None else site, self.table.index)

    def _draw_variance(self, site: str | None = None, ax: Axes | None = None) -> Axes:
        site = self._known(site)
        curves = {site: self.explained[site], "untrained": self.untrained_explained.get(site)}
        beliefs = (curve for _, curve in self.belief_explained.items())
        curves |= dict(zip(self._levels, beliefs, strict=True))
        drawn = {name: curve for name, curve in curves.items() if curve is not None}
        return drawing.explained_variance(drawn, level=LEVEL, ax=ax)

    def _draw_sites(
        self, column: str, label: str, levels: Mapping[str, float], ax: Axes | None = None
    ) -> Axes:
        values = {"model": self.table[column], "untrained": self.table[f"untrained_{column}"]}
        return drawing.by_site(list(self.table.index), values, levels, xlabel=label, ax=ax)

    def _draw_steps(self, column: str, site: str | None = None, ax: Axes | None = None) -> Axes:
        assert self.by_step is not None
        site = self._known(site)
        values = self.by_step[column].xs(site, level="site")
        levels = {"untrained": self.table.at[site, f"untrained_{column}"]}
        levels |= self._levels if column == "d95" else {}
        label = column if column == "d95" else column.replace("_", " ").capitalize()
        return drawing.by_step(values.index, values, levels, name=site, ylabel=label, ax=ax)

    def _draw_components(self, site: str | None = None, ax: Axes | None = None) -> Axes:
        site = self._known(site)
        return self._scatter(list(self._spectra.values())[-1][site], site, ax)

    def _draw_comparison(self, site: str | None = None) -> Figure:
        site = self._known(site)
        figure, axes = clouds_3d.panels_3d(1 + bool(self._untrained))
        self._draw_components(site, axes[0])
        if self._untrained:
            self._scatter(self._untrained[site], "Untrained network", axes[1])
        return figure

    def _scatter(self, found: SiteSpectrum, title: str, ax: Axes | None) -> Axes:
        guides = principal_axes_3d(np.pad(found.shares, (0, 3)))
        points = found.points / reach(found.points)
        return clouds_3d.scatter_3d(points, self._colours, *guides, title=title, ax=ax)

    def _page_data(self, site: str) -> dict[str, Any]:
        rows = shown_rows(len(self._colours), (len(self._spectra) + 1) * len(self.table))

        def frame(own: SiteSpectrum, site: str) -> Frame:
            both = [own, self._untrained[site]] if self._untrained else [own]
            shown = " and ".join(f"{found.shares[:3].sum():.0%}" for found in both)
            return Frame(
                [found.points[rows] / reach(found.points) / clouds_3d.MARGIN for found in both],
                f"The three leading components, which hold {shown} of the variance. Colour is by "
                f"{self._coloured_by}.",
            )

        return page_data(
            {step: {s: frame(at[s], s) for s in at} for step, at in self._spectra.items()},
            titles=("Model", "Untrained network")[: 1 + bool(self._untrained)],
            colours=self._colours[rows],
            site=site,
            question="What do the activations look like?",
            **clouds_3d.page_guides(*principal_axes_3d()),
        )
