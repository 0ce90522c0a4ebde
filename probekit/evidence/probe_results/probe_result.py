"""What `probe` returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from probekit.errors import ProbekitError, require_int
from probekit.evidence import reuse
from probekit.evidence.controls import control_columns
from probekit.evidence.dataset import Request
from probekit.evidence.origin import HeldOut, Origin
from probekit.evidence.probe_results.explorer import explorer_data
from probekit.evidence.probe_results.geometry import Points
from probekit.evidence.probe_results.table import glossary
from probekit.evidence.probe_results.transfer_result import TransferResult, transfer_result
from probekit.evidence.readouts.features import CONCAT
from probekit.evidence.steering import steering_edit
from probekit.evidence.untrained import UNTRAINED_DRAWS
from probekit.linear.estimators import fitted_probe
from probekit.models.components import site_among
from probekit.models.edit import Edit
from probekit.plots import beliefs, clouds_3d, curves, graph, scores
from probekit.plots.explorer import View3D
from probekit.plots.projection import Projection
from probekit.plots.projection_3d import Projection3D
from probekit.processes.enumeration import BeliefGraph
from probekit.processes.process import Process
from probekit.reporting.result import Plot, Result
from probekit.reporting.tables import format_cell

_MAX_DRAWN_BELIEFS = 60
_LEAST_AT_A_POSITION = 20
WHERE = "Where is it read best?"
_SHAPE, _ALONG = "Is the whole shape there?", "Does it hold along the sequence?"
_DISTANCES_HELD_OUT = (
    "Each readout is of a prefix that the probe was not fitted on. In sample, as in Shai et al. "
    "(2024), a wide probe can fit the targets by heart, so their panel can look far better there."
)
_DISTANCES_IN_SAMPLE = (
    "The probe was fitted on these very prefixes, and a wide one can fit their targets by heart. "
    "Held out, the readouts may follow the next token more closely than the target."
)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ProbeResult(Result):
    """How well each site reads the target, beside its controls. `table` has a line for each site.

    Attributes:
        site: The site that the summary and figures are about: the one with the strongest verdict,
            and among those the best-read single site.
        verdict: That site's: `"held"`, `"partial"`, `"inconclusive"`, `"next_token_only"`,
            `"linear_in_tokens"`, `"recent_tokens"`, `"position_only"`, `"does_not_predict"` or
            `"not_learned"`. None without untrained networks, or where the input is in doubt.
        memory: The readout is shown to reach past this many tokens. None if that was not tested.
        gain_by_window: What each site adds to the last 1, 2, ... tokens.
        gain_by_window_low: The lower ends of the 95% intervals of those gains.
        gain_by_window_high: The upper ends.
        kl: Mean KL(ideal ‖ model) in nats; None without logits.
        kl_by_position: The same at each position.
        observer_tokens: How many recent tokens an exact observer needs to have as low a mean KL.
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
    verdict: str | None
    memory: int | None
    gain_by_window: pd.DataFrame
    gain_by_window_low: pd.DataFrame
    gain_by_window_high: pd.DataFrame
    observer_tokens: int | None
    kl: float | None
    kl_by_position: pd.Series | None
    r2_by_position: pd.DataFrame
    controls_by_position: pd.DataFrame
    r2_by_direction: pd.DataFrame
    geometry: pd.DataFrame
    restarts: pd.DataFrame | None
    points: Points
    graph: BeliefGraph | None
    _readouts: Mapping[str, Mapping[str, Any]]
    _strength: int
    _finding: str
    _origin: Origin
    _held_out: HeldOut | None

    @property
    def predictions(self) -> pd.DataFrame | None:
        """Each labelled row beside what `site` read there while it was held out.

        None for a process's own prefixes, of which `points` has a sample.
        """
        return None if self._held_out is None else self._held_out.table()

    def predict(
        self,
        model: Any,
        *,
        texts: Any = None,
        data: Any = None,
        site: str | None = None,
        any_model: bool = False,
        device: str | None = None,
    ) -> pd.DataFrame:
        """Read new texts or sequences with this probe, tokenised and pooled as it was fitted.

        Args:
            model: The model that was probed. Another is refused.
            texts: As for `probe`.
            data: Sequences of token ids, in place of texts.
            site: Whose readout to use; by default that of `result.site`.
            any_model: Use the readout on another model all the same.
            device: Where to run the model.

        Returns:
            A line for each text, word or token, with what is `predicted`, and for classes the
            `probability` of each.
        """
        return reuse.predict(self._fitted(site), model, texts, data, any_model, device)

    def transfer(
        self,
        model: Any,
        process: Process | None = None,
        *,
        texts: Any = None,
        data: Any = None,
        labels: Any = None,
        target: Any = None,
        groups: Any = None,
        mask: Any = None,
        length: int | None = None,
        first_position: int = 0,
        site: str | None = None,
        max_rows: int | None = None,
        untrained: Any = None,
        untrained_draws: int = UNTRAINED_DRAWS,
        max_memory_gb: float | None = None,
        any_model: bool = False,
        device: str | None = None,
        progress: bool = True,
    ) -> TransferResult:
        """Score this probe on other texts, positions or lengths, or on another process.

        Nothing is fitted to the new data. Every control is fitted where the probe was, and scored
        on the new data too.

        Args:
            model: The model that was probed. Another is refused.
            target: By default the one that was probed, if it has a name such as "beliefs".
            first_position: Score only from this position on, counting from 0.
            site: Whose readout to use; by default that of `result.site`.
            any_model: Use the readout on another model all the same.

        The other arguments describe the new data, and are those of `probe`.
        """
        probe, old = self._fitted(site), self._origin
        if old.rows.split == "none":
            raise ProbekitError("An in-sample probe has no held-out score to set beside a new one.")
        if labels is None and (target := target or old.target_name) is None:
            raise ProbekitError("Pass the new data's labels=, or as target= their function.")
        request = Request(
            process=process, target=target or "beliefs", labels=labels, groups=groups, mask=mask,
            classes=old.target.is_classes, texts=texts, seed=self.settings["seed"],
        )  # fmt: skip
        setup = probe.set_up(
            model, any_model, request, data=data, length=length, max_rows=max_rows,
            untrained=untrained, untrained_draws=untrained_draws, max_memory_gb=max_memory_gb,
            device=device,
        )  # fmt: skip
        first_position = require_int("first_position", first_position, 0)
        found = reuse.score_transfer(probe, setup, first_position, progress)
        settings = {
            "model": setup.source.name,
            "process": None if process is None else process.name,
            "target": self.settings["target"],
            "length": setup.dataset.rows.length,
            "first_position": first_position,
            "seed": request.seed,
        }
        return transfer_result(found, probe.site, self.table.loc[probe.site], settings)

    def edit(
        self,
        model: Any,
        to: Any,
        *,
        site: str | None = None,
        strength: float = 1.0,
        start: int = 0,
        stop: int | None = None,
        any_model: bool = False,
    ) -> Edit:
        """Return the `Edit` that steers the target to a value, for use in `model.run`.

        It moves the activations in the way that they vary with the target, by the difference
        between `to` and what this probe reads there. `intervene(..., to=)` adds the controls.

        Args:
            model: The model that was probed. It is run once on the probe's rows.
            to: A class, a value, or the name of a state.
            site: Where to edit. By default, the result's `site`.
            strength: The share of the way to go.
            start: The first position to edit.
            stop: The position after the last. None edits to the end.
            any_model: Allow a model other than the one that was probed.
        """
        return steering_edit(self._fitted(site), model, to, strength, start, stop, any_model)

    def _fitted(self, site: str | None) -> reuse.FittedProbe:
        site = self._known(site)
        parts = [name for name in self._readouts if name != CONCAT] if site == CONCAT else [site]
        widths = {part: self._readouts[part]["n_features_in_"] for part in parts}
        return reuse.FittedProbe(self._origin, site, widths, self.readout(site))

    def readout(self, site: str | None = None) -> Any:
        """Return a site's `RidgeProbe` or `LogisticProbe`, fitted on every row.

        For "concat", join the sites in table order.
        """
        return fitted_probe(self._readouts[self._known(site)])

    def view_3d(self, site: str | None = None) -> View3D:
        """The target beside its readout, in a view that rotates and switches between sites."""
        data = explorer_data({None: self}, rotates=True, site=self._known(site))
        return View3D(data, partial(self._draw_comparison_3d, site))

    @property
    def _is_in_sample(self) -> bool:
        return bool(self.settings["protocol"] == "in_sample")

    @property
    def score_name(self) -> str:
        return "in-sample R²" if self._is_in_sample else "held-out R²"

    def shown_table(self) -> pd.DataFrame:
        if self._is_in_sample:
            own = {"r2": "in-sample r2", "mse": "in-sample mse"}
            return self._with_controls(own, "r2", {})
        return self._with_controls(
            {"verdict": "verdict", "r2": "r2"}, "r2", {"gain": "gain", "p_value": "p"}
        )

    def _with_controls(
        self, before: dict[str, str], measure: str, after: dict[str, str]
    ) -> pd.DataFrame:
        """Those columns of the table, renamed, around the controls that could be run."""
        names = dict(before)
        for column, label in control_columns(measure).items():
            if self.table[column].notna().any() or column.startswith("untrained"):
                names[column] = label
            if column == "untrained_r2" and self.table["untrained_sd"].notna().any():
                names["untrained_sd"] = "sd"
        return self.table[[*names, *after]].rename(columns=names | after)

    def plots(self) -> dict[str, Plot]:
        target = "The true target"
        if "basis" in self.settings and self.settings["target"] == "beliefs":
            target = f"The state of the model's own process ({self.settings['basis']}),"
        plots = {
            "beliefs": Plot(
                f"{target} beside what the probe reads from {self.site}, from an untrained "
                "network, and after shuffling the targets. Each point is a prefix, and keeps its "
                "colour in every panel. Any ringed dot is the mean over one true value's prefixes.",
                self._draw_comparison,
                several_panels=True,
            ),
            "sites": Plot(
                "Each site beside its controls, with the standard deviation of the untrained "
                "draws. The axis is stretched where scores crowd 1.",
                partial(
                    scores.site_scores,
                    self.table,
                    control_columns(),
                    xlabel=_capital(self.score_name),
                ),
                question=WHERE,
            ),
            "distances": Plot(
                f"Distances between readouts at {self.site}, against distances between the true "
                "targets and between next-token distributions. Untrained networks correlate too. "
                + (_DISTANCES_IN_SAMPLE if self._is_in_sample else _DISTANCES_HELD_OUT),
                self._draw_distances,
                several_panels=True,
                question=_SHAPE,
            ),
            "readout": Plot("The readout alone.", self._draw_readout, in_report=False),
            "beliefs_3d": Plot(
                "The true target, the readout and its controls, in three dimensions.",
                self._draw_comparison_3d,
                several_panels=True,
                in_report=False,
            ),
            "readout_3d": Plot(
                "The readout alone, in three dimensions.", self._draw_readout_3d, in_report=False
            ),
        }
        plots |= self._plots_along_the_sequence()
        layers = self._plot_by_layer("r2", _capital(self.score_name))
        plots = layers | plots if self.settings["process"] is None else plots | layers
        if len(self.r2_by_direction) > 2:
            plots["directions"] = Plot(
                "R² along each principal direction of the target, the largest variance first.",
                self._draw_directions,
                question=_SHAPE,
            )
        if self.graph is not None and len(self.graph) <= _MAX_DRAWN_BELIEFS:
            plots["graph"] = Plot(
                "The process's beliefs, and the tokens that lead from one to another.",
                partial(graph.belief_graph, self.graph),
                question="Which beliefs does the process have?",
            )
        return plots

    def _plot_by_layer(self, measure: str, ylabel: str) -> dict[str, Plot]:
        """Return the curve by layer, if the sites are the same site of three blocks or more."""
        parts = self.table.index.str.extract(r"^blocks\.(\d+)\.([^:]*):?(.*)$").dropna()
        if parts[0].nunique() < 3 or parts[1].nunique() > 1:
            return {}
        table = self.table.iloc[parts.index].assign(
            layer=parts[0].astype(int).to_numpy(), pool=parts[2].to_numpy()
        )
        draw = partial(scores.by_layer, table, control_columns(measure), measure, ylabel=ylabel)
        caption = "The score at each block, beside its controls. The grey band spans the untrained "
        caption += "draws, and the other is the 95% interval." if measure == "r2" else "draws."
        return {"layers": Plot(caption, draw, question=WHERE)}

    def _plots_along_the_sequence(self) -> dict[str, Plot]:
        plots = {}
        if self.gain_by_window[self.site].count() > 1:
            plots["memory"] = Plot(
                f"What {self.site} adds to the last few tokens, over what an untrained network "
                "adds, with its 95% interval. The curve ends where those tokens leave too little, "
                "or too few rows share them.",
                self._draw_memory,
                question="How far back does it remember?",
            )
        if len(self._drawn_positions()) > 1:
            plots["positions"] = Plot(
                f"R² at each scored position, for {self.site} and its controls.",
                self._draw_positions,
                question=_ALONG,
            )
        if self.kl_by_position is not None:
            kl = self.kl_by_position
            plots["kl"] = Plot(
                "KL from the ideal observer's prediction to the model's. The optimum is 0.",
                partial(curves.position_curves, kl.index, {"": kl}, ylabel="KL (nats)", log=True),
                question=_ALONG,
            )
        return plots

    def details(self) -> dict[str, pd.DataFrame | str]:
        details: dict[str, pd.DataFrame | str] = {
            "How to read the table": glossary(for_classes=False),
            f"Every column ({self.score_name})": self.table,
            "Geometry": self.geometry,
        }
        return details | ({} if self.restarts is None else {"Restarts of the HMM": self.restarts})

    def explorer(self) -> dict[str, Any] | None:
        return explorer_data({None: self})

    def record(self) -> dict[str, Any]:
        kept = (
            "site", "verdict", "untested", "memory", "gain_by_window", "kl", "kl_by_position",
            "r2_by_position", "controls_by_position", "r2_by_direction", "geometry", "restarts",
            "observer_tokens",
        )  # fmt: skip
        return {"sites": self.table} | {name: getattr(self, name) for name in kept}

    def projection(self) -> Projection:
        return Projection(self.points.truth, self.points.labels, self.points.position)

    def projection_3d(self) -> Projection3D:
        return Projection3D(self.points.truth, self.points.labels)

    def _known(self, site: str | None) -> str:
        return site_among(self.site if site is None else site, self._readouts)

    def _title(self, name: str, site: str, column: str) -> str:
        return f"{name}\n{self.score_name} {format_cell(self.table.at[site, column])}"

    def _draw_comparison(self, site: str | None = None) -> Figure:
        return beliefs.side_by_side(self._clouds(site), self.projection())

    def _draw_comparison_3d(self, site: str | None = None) -> Figure:
        return clouds_3d.side_by_side_3d(self._clouds(site), self.projection_3d())

    def _clouds(self, site: str | None) -> dict[str, Any]:
        site, points = self._known(site), self.points
        name = self.settings["target"]
        clouds = {
            f"{'Extracted' if 'basis' in self.settings else 'True'} {name}\n": points.truth,
            self._title(site, site, "r2"): points.readout[site],
        }
        if site in points.untrained:
            clouds[self._title("Untrained network", site, "untrained_r2")] = points.untrained[site]
        if site in points.shuffled:
            clouds[self._title("Shuffled targets", site, "shuffled_r2")] = points.shuffled[site]
        return clouds

    def _draw_readout(self, site: str | None = None, ax: Axes | None = None) -> Axes:
        if ax is not None and ax.name == "3d":
            return self._draw_readout_3d(site, ax)
        values, title = self._readout_cloud(site)
        return beliefs.cloud(values, self.projection(), title=title, ax=ax)

    def _draw_readout_3d(self, site: str | None = None, ax: Axes | None = None) -> Axes:
        values, title = self._readout_cloud(site)
        return clouds_3d.cloud_3d(values, self.projection_3d(), title=title, ax=ax)

    def _readout_cloud(self, site: str | None) -> tuple[Any, str]:
        site = self._known(site)
        control = format_cell(self.table.at[site, "untrained_r2"])
        return self.points.readout[site], f"{self._title(site, site, 'r2')} (untrained {control})"

    def _draw_distances(self, site: str | None = None) -> Figure:
        site, (chosen, _) = self._known(site), self.points.subsample(250)
        line = self.geometry.loc[site].astype(float)
        titles = (
            f"r² {line['distance_r2']:.2f} (untrained {line['untrained_distance_r2']:.2f})",
            f"r² {line['next_token_distance_r2']:.2f}",
        )
        others = {"true targets": self.points.truth[chosen]}
        if self.points.next_token is not None:
            others["next-token distributions"] = self.points.next_token[chosen]
        heading = f"{site}, {'in sample' if self._is_in_sample else 'held out'}"
        readout = self.points.readout[site][chosen]
        return scores.distance_scatter(readout, others, titles=titles, heading=heading)

    def _draw_memory(self, site: str | None = None, ax: Axes | None = None) -> Axes:
        site = self._known(site)
        gains, memory = self.gain_by_window[site].dropna(), self.table.at[site, "memory"]
        reach = None if pd.isna(memory) else int(memory)
        low, high = (e[site].dropna() for e in (self.gain_by_window_low, self.gain_by_window_high))
        return scores.gain_by_window(gains.index, gains, low, high, memory=reach, ax=ax)

    def _drawn_positions(self) -> pd.Index:
        """Leave out the far positions that few of the user's texts reach, whose R² is noise."""
        positions, rows = self.r2_by_position.index, self._origin.rows
        if rows.unit == "text":
            return positions[:0]
        if self.settings["process"] is not None:
            return positions
        counts = pd.Series(rows.position).value_counts().reindex(positions)
        return positions[counts >= min(_LEAST_AT_A_POSITION, counts.max() / 2)]

    def _draw_positions(self, ax: Axes | None = None) -> Axes:
        shown, ylabel = self._drawn_positions(), _capital(self.score_name)
        lines = {self.site: self.r2_by_position[self.site], **self.controls_by_position}
        lines = {name: line.loc[shown] for name, line in lines.items()}
        return curves.position_curves(shown, lines, ylabel=ylabel, ax=ax)

    def _draw_directions(self, ax: Axes | None = None) -> Axes:
        table = self.r2_by_direction
        names = [self.site, *(f"{name}_r2" for name in self.controls_by_position)]
        lines = {name.removesuffix("_r2"): table[name] for name in names}
        ax = curves.position_curves(table.index, lines, ylabel=_capital(self.score_name), ax=ax)
        ax.set_xlabel("Principal direction of the target")
        return ax


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]
