"""What `spectrum` returns, with its tests against untrained networks and its words."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from probekit.analyses.spectrum import drawing
from probekit.analyses.spectrum.measuring import LEVEL, SiteSpectrum
from probekit.arrays import Floats
from probekit.evidence.statistics import gain_over
from probekit.evidence.verdict import LEARNED_P
from probekit.models.components import site_among
from probekit.plots import clouds_3d
from probekit.plots.explorer import Frame, View3D, page_data, shown_rows
from probekit.plots.projection_3d import principal_axes_3d, reach
from probekit.reporting.checks import Check, summary_of
from probekit.reporting.result import Plot, Result
from probekit.reporting.tables import format_cell

_SHOWN = {
    "d95": "d95", "untrained_d95": "untrained d95", "d95_within_position": "within position",
    "belief_share": "belief share", "untrained_belief_share": "untrained share",
    "overlap": "overlap", "untrained_overlap": "untrained overlap",
}  # fmt: skip
_MAX_RECORDED = 256  # components in results.json
_WHERE, _WHEN = "How does it change from site to site?", "How does it change in training?"
Families = Mapping[str, Sequence[Mapping[str, float]]]  # each untrained draw's line of the table
# A few draws often agree by chance, above all on a count, and a t test then gives p-values that are
# far too small. So the log of a figure is taken to vary by at least this much between draws, and a
# count by at least half a dimension.
_LEAST_SPREAD, _LEAST_COUNT_SPREAD = 0.05, 0.5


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
        factored_d95: For a product, the d95 of its factors' beliefs side by side.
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
                f"The share of the variance in the leading components of {self.site}. d95 is "
                "where a curve reaches 95%. The untrained curve is a mean over draws.",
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


@dataclass(frozen=True)
class Measure:
    """A column that stands beside its untrained level. Those with a `claim` are tested.

    Attributes:
        is_share: Whether more is better, up to 1. Otherwise less is better, down to 0.
        is_count: Whether it is a number of dimensions.
    """

    column: str
    claim: str = ""
    label: str = ""
    is_share: bool = False
    is_count: bool = False

    def shortfalls(self, lines: Sequence[Mapping[str, float]]) -> Floats:
        """Return how far each network is from the best possible figure."""
        values = np.array([line[self.column] for line in lines], float)
        return (1 - values).clip(min=0) if self.is_share else values

    def best_family(self, families: Families) -> str | None:
        means = {name: self.shortfalls(draws).mean() for name, draws in families.items()}
        return min((n for n in means if np.isfinite(means[n])), key=means.__getitem__, default=None)

    def untrained_level(self, families: Families) -> float:
        best = self.best_family(families)
        return np.nan if best is None else float(np.mean([d[self.column] for d in families[best]]))

    def check(self, line: Mapping[str, float], families: Families, n_tests: int) -> Check:
        """Test a network's line against every family, as one of `n_tests` tests."""
        own, level = self.shortfalls([line]), self.untrained_level(families)
        shown = f"{self.label} {_number(line[self.column])}"
        if line["d95"] == 0 or np.isnan(own[0]):
            return Check(self.column, self.claim, None, "too few directions vary here")
        if np.isnan(level):
            return Check(self.column, self.claim, None, f"{shown}, without untrained networks")
        draws = [x for x in map(self.shortfalls, families.values()) if np.isfinite(x).all()]
        spread, worst = _LEAST_SPREAD, np.ones(1)
        if self.is_count:
            spread = max(spread, _LEAST_COUNT_SPREAD / max(level, 1))
            worst = np.concatenate(draws).max(keepdims=True)
        p_value = gain_over(own, [list(x[:, None]) for x in draws], worst, n_tests, spread).p_value
        p_shown = "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"
        figures = f"{shown} against {_number(level)}, {p_shown}"
        return Check(self.column, self.claim, p_value < LEARNED_P, figures)


D95 = Measure("d95", "Takes fewer dimensions than untrained networks", "d95", is_count=True)
OVERLAP = Measure("overlap", "The factors overlap less than in untrained networks", "overlap")
MEASURES = (
    D95,
    Measure("d95_within_position", is_count=True),
    Measure(
        "belief_share",
        "The belief explains more of it than of untrained networks",
        "a share of",
        is_share=True,
    ),
    Measure("factored_share", is_share=True),
    OVERLAP,
)


def summary(
    site: str,
    line: Mapping[str, float],
    checks: Sequence[Check],
    of_beliefs: Mapping[str, int],
    by_step: pd.DataFrame | None,
) -> str:
    """Word the finding. `of_beliefs` has the d95 of the `"belief"`, and of any `"factors"`."""
    count = int(line["d95"])
    finding = (
        f"At {site}, {count} of {line['width']:.0f} dimensions hold{'s' * (count == 1)} 95% of the "
        f"variance (untrained {_number(line['untrained_d95'])})"
    )
    if not count:
        finding = f"At {site}, the activations do not vary"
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
    """Format a figure, with one decimal for a count or a mean of counts."""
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
The tests are at one site, the last of those read. Each is the probe's test against every family \
of untrained networks, on d95, on the unexplained variance or on the overlap. p is multiplied by \
the number of tests, and passes under 0.01."""
