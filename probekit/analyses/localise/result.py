"""What `localise` returns."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from probekit.analyses.localise import drawing
from probekit.analyses.localise.table import GLOSSARY
from probekit.evidence.results.classes_result import ClassesResult
from probekit.evidence.results.probe_result import ProbeResult
from probekit.reporting.result import Plot, Result

_SHOWN = ["share", "writes", "ablated_r2", "ablated_kl", "needed"]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class LocalisationResult(Result):
    """Which components write a target (`writes`), and which are `needed` for it.

    `table` has a line for each component.

    Attributes:
        site: Where the readout is taken.
        verdict: The probe's, for that readout.
        r2: Its held-out R².
        untrained_r2: The same for untrained networks.
        kl: The unedited model's KL from the ideal observer, at the rows that are scored. It is 0
            without a process, and NaN without logits.
        probe: The probe at each step of the stream up to `site`, with all its controls.
        attention: Each head's mean attention, by lag. Empty where no pattern can be read.
        decay: For each head, the geometric decay that fits that, and how well.
        predicted_decay: The decay that theory predicts for the first layer, or None.
    """

    key = "localise"
    title = "Which components build it"

    site: str
    verdict: str | None
    r2: float
    untrained_r2: float
    kl: float
    probe: ProbeResult
    attention: pd.DataFrame
    decay: pd.DataFrame
    predicted_decay: float | None

    def shown_table(self) -> pd.DataFrame:
        return self.table[_SHOWN]

    def plots(self) -> dict[str, Plot]:
        building = "How is it built up?"
        plots = {
            "components": Plot(
                f"Each component's share of the readout at {self.site}, and what replacing it by "
                "its mean does, with 95% intervals. Filled marks pass their panel's test.",
                partial(drawing.component_effects, self.table, self.settings["reference"]),
                several_panels=True,
                question="What writes it, and what is needed for it?",
            )
        }
        if not isinstance(self.probe, ClassesResult):
            plots["steps"] = Plot(
                "The target, and what a probe reads at each step of the stream. Each point is a "
                "prefix, and keeps its colour in every panel.",
                self._draw_steps,
                several_panels=True,
                question=building,
            )
        plots["sites"] = replace(self.probe.plots()["sites"], question=building)
        if not self.attention.empty:
            plots["attention"] = Plot(
                "Each head's mean attention to the token that many steps back."
                + " Theory's decay is scaled to the nearest head, from lag 1 on."
                * (self.predicted_decay is not None),
                self._draw_attention,
                several_panels=True,
                question="Where do the heads look?",
            )
        return plots

    def details(self) -> dict[str, pd.DataFrame | str]:
        return {
            "How to read the table": GLOSSARY,
            "Every column": self.table,
            "The probe at each step": self.probe.shown_table(),
            **({} if self.decay.empty else {"The decay of attention": self.decay}),
        }

    def record(self) -> dict[str, Any]:
        kept = ("site", "verdict", "r2", "untrained_r2", "kl", "attention", "decay")
        figures = {name: getattr(self, name) for name in (*kept, "predicted_decay")}
        return figures | {"components": self.table, "probe": self.probe.table}

    def _draw_steps(self) -> Figure:
        points, table = self.probe.points, self.probe.table
        clouds = {"The target\n": points.truth}
        for site, line in table.iterrows():
            scores = f"R² {line['r2']:.3f} (untrained {line['untrained_r2']:.2f})"
            clouds[f"{site}\n{scores}"] = points.readout[str(site)]
        return drawing.steps(clouds, self.probe.projection())

    def _draw_attention(self) -> Figure:
        first = self.decay[self.decay.index.astype(str).str.startswith("blocks.0.")].dropna()
        if self.predicted_decay is None or first.empty:
            return drawing.attention_by_lag(self.attention)
        nearest = str(first["predicted_misfit"].idxmin())
        return drawing.attention_by_lag(self.attention, (nearest, abs(self.predicted_decay)))
