"""What `probe` returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from probekit.arrays import Floats, Ints
from probekit.errors import require_choice
from probekit.linear.estimators import RidgeProbe
from probekit.plots import beliefs, curves, graph, scores
from probekit.plots.projection import Projection
from probekit.probing.explorer import explorer_data
from probekit.processes.enumeration import BeliefGraph
from probekit.reporting.result import Plot, Result
from probekit.reporting.tables import format_cell

_MAX_DRAWN_BELIEFS = 60


@dataclass(frozen=True, eq=False)
class Points:
    """A sample of the scored rows, with each site's held-out readout of them. Arrays are [P, k]."""

    truth: Floats
    weight: Floats
    position: Ints
    next_token: Floats
    readout: Mapping[str, Floats]
    shuffled: Mapping[str, Floats]
    untrained: Mapping[str, Floats]
    labels: tuple[str, ...] | None

    def subsample(self, count: int) -> tuple[Ints, Floats]:
        """At most `count` of the rows, with weights that stand for all of them."""
        if len(self.weight) <= count:
            return np.arange(len(self.weight)), self.weight
        drawn = np.random.default_rng(0).multinomial(count, self.weight / self.weight.sum())
        return np.flatnonzero(drawn), drawn[drawn > 0].astype(float)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ProbeResult(Result):
    """How well each site reads the target, beside its controls. `table` has a line for each site.

    Attributes:
        site: The site that the summary and figures are about: the best of those supported.
        kl: Mean KL(ideal ‖ model) in nats; None without logits.
        kl_by_position: The same at each position.
        r2_by_position: R² at each scored position, for each site.
        controls_by_position: The same for the untrained and history controls of `site`.
        r2_by_direction: R² along each principal direction of the target, largest first.
        geometry: By site: squared correlations of pairwise distances; the R² of a random vector
            for each belief; how many principal components give 99% of the site's R².
        restarts: For a learned process, the line of `site` under each restart of the fit.
        points: Readouts of a sample of rows, for figures of your own.
    """

    key = "probe"
    title = "Belief probe"

    site: str
    kl: float | None
    kl_by_position: pd.Series | None
    r2_by_position: pd.DataFrame
    controls_by_position: pd.DataFrame
    r2_by_direction: pd.DataFrame
    geometry: pd.DataFrame
    restarts: pd.DataFrame | None
    points: Points
    graph: BeliefGraph | None
    _readouts: Mapping[str, RidgeProbe]
    _is_doubted: bool

    def readout(self, site: str | None = None) -> RidgeProbe:
        """A site's probe, fitted on every row. For "concat", join the sites in table order."""
        return self._readouts[self._known(site)]

    @property
    def score_name(self) -> str:
        return "in-sample R²" if self.settings["protocol"] == "in_sample" else "held-out R²"

    def shown_table(self) -> pd.DataFrame:
        in_sample = self.settings["protocol"] == "in_sample"
        hidden = ["gain", "p_value", "supported", "beyond_next_token"] if in_sample else ["mse"]
        shown = self.table.drop(columns=["r2_low", "r2_high", *hidden])
        names = {"r2": "in-sample r2", "mse": "in-sample mse"} if in_sample else {}
        return shown.rename(columns=lambda name: names.get(name, name.removesuffix("_r2")))

    def plots(self) -> dict[str, Plot]:
        plots = {
            "beliefs": Plot(
                f"The true target beside what the probe reads from {self.site}, from an untrained "
                "network, and after shuffling the targets. Each point is a prefix, and keeps its "
                "colour in every panel.",
                self._draw_comparison,
                several_panels=True,
            ),
            "sites": Plot(
                "Each site beside its controls. The axis is stretched where scores crowd 1.",
                partial(scores.site_scores, self.table, xlabel=_capital(self.score_name)),
            ),
            "distances": Plot(
                f"Distances between readouts at {self.site}, against distances between the true "
                "targets and between next-token distributions. Untrained networks correlate too.",
                self._draw_distances,
                several_panels=True,
            ),
            "readout": Plot("The readout alone.", self._draw_readout, in_report=False),
        }
        if len(self.r2_by_position) > 1:
            plots["positions"] = Plot(
                f"R² at each scored position, for {self.site} and its controls.",
                self._draw_positions,
            )
        if self.kl_by_position is not None:
            kl = self.kl_by_position
            plots["kl"] = Plot(
                "KL from the ideal observer's prediction to the model's. The optimum is 0.",
                partial(curves.position_curves, kl.index, {"": kl}, ylabel="KL (nats)", log=True),
            )
        if len(self.r2_by_direction) > 2:
            plots["directions"] = Plot(
                "R² along each principal direction of the target, the largest variance first.",
                self._draw_directions,
            )
        if self.graph is not None and len(self.graph) <= _MAX_DRAWN_BELIEFS:
            plots["graph"] = Plot(
                "The process's beliefs, and the tokens that lead from one to another.",
                partial(graph.belief_graph, self.graph),
            )
        return plots

    def details(self) -> dict[str, pd.DataFrame | str]:
        details: dict[str, pd.DataFrame | str] = {
            "How to read the table": _GLOSSARY,
            f"Every column ({self.score_name})": self.table,
            "Geometry": self.geometry,
        }
        return details | ({} if self.restarts is None else {"Restarts of the HMM": self.restarts})

    def explorer(self) -> dict[str, Any]:
        return explorer_data({None: self})

    def record(self) -> dict[str, Any]:
        kept = ("site", "kl", "kl_by_position", "r2_by_position", "controls_by_position")
        kept_too = ("r2_by_direction", "geometry", "restarts")
        return {"sites": self.table} | {name: getattr(self, name) for name in (*kept, *kept_too)}

    def projection(self) -> Projection:
        return Projection(self.points.truth, self.points.labels, self.points.position)

    def _known(self, site: str | None) -> str:
        require_choice("site", self.site if site is None else site, self._readouts)
        return self.site if site is None else site

    def _title(self, name: str, site: str, column: str) -> str:
        return f"{name}\n{self.score_name} {format_cell(self.table.at[site, column])}"

    def _draw_comparison(self, site: str | None = None) -> Figure:
        site, points = self._known(site), self.points
        name = self.settings["target"]
        clouds = {
            "True beliefs\n" if name == "beliefs" else f"True {name}\n": points.truth,
            self._title(site, site, "r2"): points.readout[site],
        }
        if site in points.untrained:
            clouds[self._title("Untrained network", site, "untrained_r2")] = points.untrained[site]
        clouds[self._title("Shuffled targets", site, "shuffled_r2")] = points.shuffled[site]
        return beliefs.side_by_side(clouds, self.projection())

    def _draw_readout(self, site: str | None = None, ax: Axes | None = None) -> Axes:
        site = self._known(site)
        control = format_cell(self.table.at[site, "untrained_r2"])
        title = f"{self._title(site, site, 'r2')} (untrained {control})"
        return beliefs.cloud(self.points.readout[site], self.projection(), title=title, ax=ax)

    def _draw_distances(self, site: str | None = None) -> Figure:
        site, (chosen, _) = self._known(site), self.points.subsample(250)
        line = self.geometry.loc[site].astype(float)
        titles = (
            f"r² {line['distance_r2']:.2f} (untrained {line['untrained_distance_r2']:.2f})",
            f"r² {line['next_token_distance_r2']:.2f}",
        )
        points = self.points
        arrays = (points.readout[site], points.truth, points.next_token)
        return scores.distance_scatter(*(array[chosen] for array in arrays), titles=titles)

    def _draw_positions(self, ax: Axes | None = None) -> Axes:
        lines = {self.site: self.r2_by_position[self.site], **self.controls_by_position}
        ylabel = _capital(self.score_name)
        return curves.position_curves(self.r2_by_position.index, lines, ylabel=ylabel, ax=ax)

    def _draw_directions(self, ax: Axes | None = None) -> Axes:
        table = self.r2_by_direction
        names = [self.site, *(f"{name}_r2" for name in self.controls_by_position)]
        lines = {name.removesuffix("_r2"): table[name] for name in names}
        ax = curves.position_curves(table.index, lines, ylabel=_capital(self.score_name), ax=ax)
        ax.set_xlabel("Principal direction of the target")
        return ax


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]


_GLOSSARY = """\
r2, r2_low, r2_high: the share of the target's variance that a ridge readout explains on prefixes \
that it was not fitted on, with a 95% interval over the held-out groups.
shuffled_r2: the same with the targets shuffled. It rules out the readout inventing the shape, and \
is easy to beat.
untrained_r2: the same network with each parameter's entries permuted (or freshly initialised, if \
that scores higher). It rules out random features of the input.
history_r2: the last 16 tokens, each one-hot. It rules out a linear function of the raw input.
ngram_r2: the best look-up table of recent tokens that would fit in the site.
next_token_r2: the true next-token probabilities and their logarithms.
gain: the share of the error left by the better of the untrained and history controls that the \
site removes. p_value tests against both, and is corrected for the number of sites.
supported: gain is at least 0.1 and p is under 0.05. It means that training made the target more \
readable here than in an untrained network or the raw tokens, and no more.
beyond_next_token: supported, and the same test is passed against the next-token control.
n/a: a control could not be run, or leaves nothing to explain."""
