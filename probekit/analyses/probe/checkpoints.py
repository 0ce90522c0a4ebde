"""`probe_checkpoints`: the same probe at each stage of training."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.animation import FuncAnimation
from matplotlib.figure import Figure

from probekit.analyses.probe.movie import movie
from probekit.errors import ProbekitError
from probekit.evidence.checkpoints import Checkpoints, true_since
from probekit.evidence.dataset import Dataset, Request
from probekit.evidence.evaluation import Scorer, evaluate
from probekit.evidence.results.assembly import target_result
from probekit.evidence.results.classes_result import ClassesResult
from probekit.evidence.results.explorer import explorer_data
from probekit.evidence.results.probe_result import ProbeResult
from probekit.evidence.setup import Setup, set_up
from probekit.evidence.targets import ClassesSpec
from probekit.evidence.untrained import UNTRAINED_DRAWS
from probekit.plans import Plan, planned
from probekit.plots import beliefs, curves
from probekit.plots.explorer import View3D
from probekit.processes.process import Process
from probekit.reporting.checks import opening, summary_of
from probekit.reporting.result import Plot, Result
from probekit.reporting.tables import format_cell


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class CheckpointsResult(Result):
    """The probe across training. `table` has the KL and the line of `site`, by step.

    Attributes:
        site: The best site of the last checkpoint.
        results: The whole `ProbeResult` of each checkpoint, by step.
    """

    key = "checkpoints"
    title = "The probe across training"

    site: str
    results: Mapping[int, ProbeResult]

    @property
    def verdict(self) -> str | None:
        """That of the last checkpoint."""
        return self._last.verdict

    @property
    def untested(self) -> tuple[str, ...]:
        return self._last.untested

    def animate(self, site: str | None = None, *, seconds: float = 0.6) -> FuncAnimation:
        """The readout through training. It plays in a notebook; `.save("movie.gif")` keeps it."""
        return movie(self._clouds(site, list(self.results)), self._last.projection(), seconds)

    def view_3d(self, site: str | None = None) -> View3D:
        """The target beside its readout, in a view that rotates and slides through training."""
        data = explorer_data(self.results, rotates=True, site=self._last._known(site))
        return View3D(data, partial(self._last._draw_comparison_3d, site))

    def shown_table(self) -> pd.DataFrame:
        lines = {step: r.shown_table().loc[[self.site]] for step, r in self.results.items()}
        shown = pd.concat(lines, names=["step"]).droplevel("site")
        return pd.concat([shown.iloc[:, :1], self.table["kl"], shown.iloc[:, 1:]], axis=1)

    def plots(self) -> dict[str, Plot]:
        table, name = self.table, self._last.score_name
        lines = {
            f"probe: 1 − {name}": 1 - table["r2"],
            "untrained control": 1 - table["untrained_r2"],
            "history control": 1 - table["history_r2"],
            "KL to the ideal (nats)": table["kl"],
        }
        draw = partial(
            curves.training_curves, table.index, lines, ylabel="Error", xlabel="Checkpoint"
        )
        curve = Plot(f"Probe error at {self.site}, and KL, across training.", draw)
        if isinstance(self._last, ClassesResult):
            return {"curve": curve}
        return {
            "curve": curve,
            "stages": Plot(
                f"The readout at {self.site} as training goes on.",
                self._draw_stages,
                several_panels=True,
                question="When does the shape appear?",
            ),
        }

    def explorer(self) -> dict[str, Any] | None:
        return None if isinstance(self._last, ClassesResult) else explorer_data(self.results)

    def record(self) -> dict[str, Any]:
        steps = {step: {"kl": r.kl, "sites": r.table} for step, r in self.results.items()}
        return {"site": self.site, "verdict": self.verdict, "steps": steps}

    @property
    def _last(self) -> ProbeResult:
        return self.results[max(self.results)]

    def _clouds(self, site: str | None, steps: Sequence[int]) -> dict[str, Any]:
        site = self._last._known(site)
        clouds = {}
        for step in steps:
            line = self.results[step].table.loc[site]
            scores = f"R² {format_cell(line['r2'])} (untrained {line['untrained_r2']:.2f})"
            in_sample = "in-sample " * (self.settings["protocol"] == "in_sample")
            clouds[f"Checkpoint {step:,}\n{in_sample}{scores}"] = self.results[step].points.readout[
                site
            ]
        return clouds

    def _draw_stages(self, site: str | None = None) -> Figure:
        steps = list(self.results)
        chosen = sorted({steps[round(third * (len(steps) - 1) / 3)] for third in range(4)})
        return beliefs.side_by_side(self._clouds(site, chosen), self._last.projection())


@planned
def probe_checkpoints(
    checkpoints: Any,
    process: Process | None = None,
    *,
    target: str | Any = "beliefs",
    labels: Any = None,
    classes: ClassesSpec = None,
    groups: Any = None,
    mask: Any = None,
    sites: str | Sequence[str] | None = None,
    length: int | None = None,
    data: Any = None,
    max_rows: int = 10_000,
    untrained: Any = None,
    untrained_draws: int = UNTRAINED_DRAWS,
    protocol: str = "held_out",
    max_memory_gb: float | None = None,
    config: Any = None,
    bos: int | None = None,
    token_ids: Sequence[int] | None = None,
    causal: bool = True,
    dtype: Any = None,
    seed: int = 0,
    device: str | None = None,
    progress: bool = True,
) -> Plan[CheckpointsResult]:
    """Probe every checkpoint on the same rows and folds, each against its own untrained twins.

    Args:
        checkpoints: A folder of checkpoints, taken in numeric order; a run folder; the result of
            `train`; or a mapping from step to model.
        config: For a folder, as in `load`; so are `bos`, `token_ids`, `causal` and `dtype`.

    The other arguments are those of `probe`, with fewer rows by default.
    """
    request = Request(
        process=process, target=target, labels=labels, classes=classes, groups=groups, mask=mask,
        protocol=protocol, seed=seed,
    )  # fmt: skip
    series = Checkpoints.opened(
        checkpoints, same_sites=True, config=config, bos=bos, token_ids=token_ids, causal=causal,
        dtype=dtype,
    )  # fmt: skip
    ready = partial(
        set_up, sites=sites, concat=None, length=length, data=data, max_rows=max_rows,
        untrained=untrained, untrained_draws=untrained_draws, max_memory_gb=max_memory_gb,
        device=device,
    )  # fmt: skip
    setup = ready(series.last, request)
    if setup.dataset.has_several_targets:
        raise ProbekitError("probe_checkpoints follows one target. Call it once for each.")
    return Plan(_run, series, setup, ready, progress)


def _run(
    series: Checkpoints, setup: Setup, ready: Callable[[Any, Dataset], Setup], progress: bool
) -> CheckpointsResult:
    """`setup` is that of the last checkpoint, and `ready` sets another up on the same rows."""
    dataset, scorer = setup.dataset, Scorer(setup.dataset)

    def probed(own: Setup) -> ProbeResult:
        return target_result(evaluate(scorer, own.source, False), dataset.targets[0])

    results = series.analysed(
        partial(probed, setup),
        lambda model: probed(ready(model, dataset)),
        "Probing checkpoints",
        progress,
    )
    last = results[series.last_step]
    table = pd.concat(
        {step: r.table.loc[[last.site]] for step, r in results.items()}, names=["step"]
    )
    table = table.droplevel("site")
    table.insert(0, "kl", pd.Series({step: r.kl for step, r in results.items()}, dtype=float))
    return CheckpointsResult(
        summary=_summary(table, last),
        table=table,
        warnings=last.warnings,
        settings=last.settings,
        site=last.site,
        results=results,
    )


def _summary(table: pd.DataFrame, last: ProbeResult) -> str:
    start, end = table.iloc[0], table.iloc[-1]
    since = ""
    if last.verdict is not None:
        since = f" from checkpoint {true_since(table['verdict'] == last.verdict):,} on"
    finding = (
        f"{opening(last.verdict)}{since}: from "
        f"checkpoint {table.index[0]:,} to {table.index[-1]:,}, {last.score_name} at {last.site} "
        f"goes from {format_cell(start['r2'])} to {format_cell(end['r2'])} (untrained "
        f"{format_cell(end['untrained_r2'])})"
    )
    if last.kl is not None:
        finding += f", and KL from {format_cell(start['kl'])} to {format_cell(end['kl'])} nats"
    return summary_of(f"{finding}.")
