"""`probe_switch`: how fast a readout follows a mixture from one component to another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from probekit.arrays import Floats
from probekit.errors import require_choice
from probekit.plots import interventions
from probekit.probing.checks import fit_warnings
from probekit.probing.controls import Stream
from probekit.probing.probe import prepared
from probekit.probing.scoring import NonFiniteActivations
from probekit.probing.study import check_request
from probekit.probing.subjects import model_subject
from probekit.probing.switch_course import Course, Reading
from probekit.processes.process import Process
from probekit.processes.rows import MAX_ROWS
from probekit.progress import progress_bar
from probekit.reporting.result import Plot, Result
from probekit.reporting.tables import format_cell as number


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SwitchResult(Result):
    """How many tokens each site's readout takes to favour the new component, beside its controls.

    Attributes:
        site: The site that the summary is about: the one that follows the ideal observer best.
        curves: The mean of P(new component) - P(old), by tokens seen from the new component. Its
            columns are (site, reader), and the readers are ideal, model, untrained and history.
    """

    key = "switch"
    title = "Following a switch"

    site: str
    curves: pd.DataFrame

    def plots(self) -> dict[str, Plot]:
        caption = (
            f"The posterior over components around a switch: the ideal observer's, and the "
            f"readouts of {self.site}, an untrained network and the raw tokens. Each changes its "
            "mind where it crosses 0."
        )
        return {"curves": Plot(caption, self._draw_curves)}

    def record(self) -> dict[str, Any]:
        return {"site": self.site, "sites": self.table, "curves": self.curves}

    def _draw_curves(self, site: str | None = None, ax: Axes | None = None) -> Axes:
        require_choice("site", site or self.site, self.table.index)
        curves = self.curves[site or self.site].dropna(axis=1)
        return interventions.switch_curves(curves.index, dict(curves), ax=ax)


def probe_switch(
    model: Any,
    mixture: Process,
    *,
    sites: str | Sequence[str] | None = None,
    position: int | None = None,
    length: int | None = None,
    trials: int = 1000,
    max_rows: int = MAX_ROWS,
    seed: int = 0,
    device: str | None = None,
    progress: bool = True,
) -> SwitchResult:
    """Read the posterior over a mixture's components along sequences that are made to switch.

    The readout is fitted on the mixture's ordinary sequences, never on a prefix that it reads.

    Args:
        model: A probekit model, or a live transformer-lens or Hugging Face one. It is not changed.
        mixture: From `mixture`, usually with a `switch_rate`.
        sites: Where to read. Each block's output by default.
        position: Of the first token from the new component. Half of the length by default.
        length: Tokens in a sequence, with the default of `probe`.
        trials: How many switching sequences to read.
        max_rows: How many prefixes the readout is fitted on, at most.
        seed: Sets the samples, the folds and the controls.
        device: Where to run the model; CUDA where present.
        progress: Whether to show a bar.
    """
    check_request(mixture, "held_out", "prefixes", seed)
    model = prepared(model, mixture, device)
    names = model.resolve_sites(sites)
    course = Course(model, mixture, position, length, trials, max_rows, seed)
    ordinary, switching = (
        model_subject(model, mixture, rows, sites=names, concat=False, untrained=(), seed=seed)
        for rows in (course.ordinary, course.switching)
    )
    n_networks = 1 + sum(map(len, ordinary.untrained.values()))
    with progress_bar(n_networks, "Following the switch", progress) as bar:

        def follow(fitted_on: Stream, read_on: Stream) -> dict[str, Reading]:
            found = course.follow(fitted_on, read_on)
            bar.update()
            return found

        trained = follow(ordinary.stream, switching.stream)
        families, warnings = [], []
        for family, draws in ordinary.untrained.items():
            pairs = zip(draws, switching.untrained[family], strict=True)
            try:
                families.append([follow(a(), b()) for a, b in pairs])
            except NonFiniteActivations:
                warnings.append(f"The {family} untrained networks overflowed, and were left out.")
    history, lines = course.history(), {}
    curves: dict[tuple[str, str], Floats] = {}
    for site in names:
        means = [Reading.mean([draw[site] for draw in draws]) for draws in families]
        untrained = max(means, key=lambda reading: reading.r2, default=course.missing)
        readers = {"ideal": course.ideal, "model": trained[site], "untrained": untrained}
        readers["history"] = history
        curves |= {(site, name): reading.margin.mean(axis=0) for name, reading in readers.items()}
        low, high = course.interval(trained[site])
        lines[site] = (
            {"delay": course.delay(trained[site]), "delay_low": low, "delay_high": high}
            | {f"{name}_delay": course.delay(r) for name, r in readers.items() if name != "model"}
            | {"r2": trained[site].r2, "untrained_r2": untrained.r2, "history_r2": history.r2}
        )
    table = pd.DataFrame.from_dict(lines, orient="index").rename_axis("site")
    best = str(table["r2"].idxmax())
    if ordinary.kl is not None:
        warnings += fit_warnings(ordinary.kl, mixture, course.ordinary)
    if not course.mixture.switch_rate:
        warnings.append(
            "This mixture never switches by itself, so the ideal observer does not expect it and "
            "the readout was fitted without one. Give it a switch_rate."
        )
    settings = {"model": model.name, "process": mixture.name, "length": course.ordinary.length}
    settings |= {"position": course.position, "trials": trials, "rows": len(course.ordinary)}
    return SwitchResult(
        summary=_summary(table.loc[best], best),
        table=table,
        warnings=(*warnings, *model.assumptions),
        settings=settings | {"seed": seed},
        site=best,
        curves=pd.DataFrame(curves, course.tokens_since).rename_axis(columns=["site", "reader"]),
    )


def _summary(line: Any, site: str) -> str:
    def tokens(column: str) -> str:
        if column == "untrained_delay" and np.isnan(line["untrained_r2"]):
            return "could not be run"
        if np.isnan(line[column]):
            return "does not clearly change its mind"
        return f"takes {line[column]:.1f} tokens"

    return (
        f"After a switch of component, the readout of {site} {tokens('delay')}, where the ideal "
        f"observer {tokens('ideal_delay')} and an untrained network {tokens('untrained_delay')}. "
        f"From the switch on, it matches the ideal posterior with R² {number(line['r2'])}, against "
        f"{number(line['untrained_r2'])} untrained and {number(line['history_r2'])} from the raw "
        "tokens. Sooner than the ideal observer is not better: a short memory does that."
    )
