"""`probe_switch`: how fast a readout follows a mixture from one component to another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from probekit.analyses.switch.readings import Reading, SwitchTrials
from probekit.arrays import Floats
from probekit.data.rows import MAX_ROWS
from probekit.errors import ProbekitError
from probekit.evidence.dataset import Request, require_process
from probekit.evidence.predictions import prediction_warnings
from probekit.evidence.readouts.features import Features
from probekit.evidence.setup import Setup, activations_at, set_up
from probekit.evidence.untrained import UNTRAINED_DRAWS, for_each_untrained
from probekit.models.components import site_among
from probekit.models.model import Model
from probekit.plans import Plan, planned
from probekit.plots import interventions
from probekit.processes.compositions import Mixture
from probekit.processes.process import Process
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
            f"readouts of {self.site}, an untrained network and the history. Each changes its "
            "mind where it crosses 0."
        )
        return {"curves": Plot(caption, self._draw_curves)}

    def record(self) -> dict[str, Any]:
        return {"site": self.site, "sites": self.table, "curves": self.curves}

    def _draw_curves(self, site: str | None = None, ax: Axes | None = None) -> Axes:
        curves = self.curves[site_among(site or self.site, self.table.index)].dropna(axis=1)
        return interventions.switch_curves(curves.index, dict(curves), ax=ax)


@planned
def probe_switch(
    model: Any,
    mixture: Process,
    *,
    sites: str | Sequence[str] | None = None,
    position: int | None = None,
    length: int | None = None,
    trials: int = 1000,
    max_rows: int = MAX_ROWS,
    untrained: Any = None,
    untrained_draws: int = UNTRAINED_DRAWS,
    seed: int = 0,
    device: str | None = None,
    progress: bool = True,
) -> Plan[SwitchResult]:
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
        untrained: Untrained models of your own, as a further control.
        untrained_draws: How many untrained networks to make, of each kind.
        seed: Sets the samples, the folds and the controls.
        device: Where to run the model; CUDA where present.
        progress: Whether to show a bar.
    """
    if not isinstance(require_process(mixture), Mixture):
        raise ProbekitError(
            f"{mixture.name} has no components to switch between. Pass a mixture, such as "
            "pk.mixture([a, b], switch_rate=0.05)."
        )
    assert isinstance(mixture, Mixture)
    setup = set_up(
        model, Request(process=mixture, target=None, seed=seed), sites=sites, length=length,
        max_rows=max_rows, untrained=untrained, untrained_draws=untrained_draws, device=device,
    )  # fmt: skip
    switches = SwitchTrials(mixture, setup.dataset.rows, position, trials, seed)
    return Plan(_run, setup, switches, progress)


def _run(setup: Setup, switches: SwitchTrials, progress: bool) -> SwitchResult:
    model, names, features = setup.model, setup.sites, setup.source.features
    mixture, trials, seed = switches.mixture, len(switches.ideal.margin), switches.seed
    n_networks = 1 + sum(map(len, setup.untrained.values()))
    with progress_bar(n_networks, "Following the switch", progress) as bar:

        def follow(network: Model, ordinary: Features | None = None) -> dict[str, Reading]:
            ordinary = ordinary or activations_at(network, switches.ordinary, features)
            found = switches.follow(ordinary, activations_at(network, switches.switching, features))
            bar.update()
            return found

        trained = follow(model, features)
        families, warnings = for_each_untrained(setup.untrained, follow)
    history, lines = switches.history(), {}
    curves: dict[tuple[str, str], Floats] = {}
    for site in names:
        means = [Reading.mean([draw[site] for draw in draws]) for draws in families.values()]
        twin = max(means, key=lambda reading: reading.r2, default=switches.missing)
        readers = {"ideal": switches.ideal, "model": trained[site], "untrained": twin}
        readers["history"] = history
        curves |= {(site, name): reading.margin.mean(axis=0) for name, reading in readers.items()}
        low, high = switches.interval(trained[site])
        lines[site] = (
            {"delay": switches.delay(trained[site]), "delay_low": low, "delay_high": high}
            | {f"{name}_delay": switches.delay(r) for name, r in readers.items() if name != "model"}
            | {"r2": trained[site].r2, "untrained_r2": twin.r2, "history_r2": history.r2}
        )
    table = pd.DataFrame.from_dict(lines, orient="index").rename_axis("site")
    best = str(table["r2"].idxmax())
    if (error := setup.prediction_error()) is not None:
        warnings += prediction_warnings(error, mixture, switches.ordinary)
    if not switches.mixture.switch_rate:
        warnings.append(
            "This mixture never switches by itself, so the ideal observer does not expect it and "
            "the readout was fitted without one. Give it a switch_rate."
        )
    settings = {"model": model.name, "process": mixture.name, "length": switches.ordinary.length}
    settings |= {"position": switches.position, "trials": trials, "rows": len(switches.ordinary)}
    return SwitchResult(
        summary=_summary(table.loc[best], best),
        table=table,
        warnings=(*warnings, *model.assumptions),
        settings=settings | {"seed": seed},
        site=best,
        curves=pd.DataFrame(curves, switches.tokens_since).rename_axis(columns=["site", "reader"]),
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
        f"{number(line['untrained_r2'])} untrained and {number(line['history_r2'])} from the "
        "history. Sooner than the ideal observer is not better: a short memory does that."
    )
