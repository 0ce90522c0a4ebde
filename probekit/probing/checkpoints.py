"""`probe_checkpoints`: the same probe at each stage of training."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.animation import FuncAnimation
from matplotlib.figure import Figure

from probekit.errors import ProbekitError, require_choice, require_int
from probekit.models.checkpoints.folders import checkpoint_files
from probekit.models.checkpoints.loading import load
from probekit.plots import beliefs, curves
from probekit.plots.movie import movie
from probekit.probing.assessment import assess
from probekit.probing.explorer import explorer_data
from probekit.probing.probe import prepared, rows_for
from probekit.probing.result import ProbeResult
from probekit.probing.study import Study, check_request
from probekit.probing.subjects import model_subject
from probekit.probing.targets import is_several
from probekit.processes.process import Process
from probekit.progress import progress_bar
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

    def animate(self, site: str | None = None, *, seconds: float = 0.6) -> FuncAnimation:
        """The readout through training. It plays in a notebook; `.save("movie.gif")` keeps it."""
        return movie(self._clouds(site, list(self.results)), self._last.projection(), seconds)

    def shown_table(self) -> pd.DataFrame:
        lines = {step: r.shown_table().loc[[self.site]] for step, r in self.results.items()}
        shown = pd.concat(lines, names=["step"]).droplevel("site")
        return pd.concat([self.table["kl"], shown], axis=1)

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
        return {
            "curve": Plot(f"Probe error at {self.site}, and KL, across training.", draw),
            "stages": Plot(
                f"The readout at {self.site} as training goes on.",
                self._draw_stages,
                several_panels=True,
            ),
        }

    def explorer(self) -> dict[str, Any]:
        return explorer_data(self.results)

    def record(self) -> dict[str, Any]:
        steps = {step: {"kl": r.kl, "sites": r.table} for step, r in self.results.items()}
        return {"site": self.site, "steps": steps}

    @property
    def _last(self) -> ProbeResult:
        return self.results[max(self.results)]

    def _clouds(self, site: str | None, steps: Sequence[int]) -> dict[str, Any]:
        site = self.site if site is None else site
        require_choice("site", site, self._last.table.index)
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


def probe_checkpoints(
    checkpoints: Any,
    process: Process,
    *,
    target: str | Any = "beliefs",
    sites: str | Sequence[str] | None = None,
    length: int | None = None,
    data: Any = None,
    max_rows: int = 10_000,
    protocol: str = "held_out",
    config: Any = None,
    bos: int | None = None,
    symbols: Sequence[int] | None = None,
    causal: bool = True,
    seed: int = 0,
    device: str | None = None,
    progress: bool = True,
) -> CheckpointsResult:
    """Probe every checkpoint on the same rows and folds, each against its own untrained twins.

    Args:
        checkpoints: A folder of checkpoints, taken in numeric order; a run folder; the result of
            `train`; or a mapping from step to model.
        config: For a folder, as in `load`; so are `bos`, `symbols` and `causal`.

    The other arguments are those of `probe`, with fewer rows by default.
    """
    check_request(process, protocol, "prefixes", seed)
    if is_several(target):
        raise ProbekitError("probe_checkpoints follows one target. Call it once for each.")
    openers = _openers(
        checkpoints, partial(load, config=config, bos=bos, symbols=symbols, causal=causal)
    )
    study, results = None, {}
    with progress_bar(len(openers), "Probing checkpoints", progress) as bar:
        for step in sorted(openers, reverse=True):
            model = prepared(openers[step](), process, device)
            if study is None:
                rows = rows_for(model, process, length, data, max_rows, protocol, seed)
                study = Study(
                    process, rows, target=target, protocol=protocol, split="prefixes", seed=seed
                )
            subject = model_subject(
                model, process, study.rows, sites=sites, concat=None, untrained=(), seed=seed
            )
            results[step] = assess(study, study.examine(subject, False), study.targets[0])
            bar.update()
    results = dict(sorted(results.items()))
    last = results[max(results)]
    if any(last.site not in result.table.index for result in results.values()):
        raise ProbekitError("These checkpoints have different sites. Pass those of one model.")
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


def _openers(checkpoints: Any, open_file: Callable[..., Any]) -> dict[int, Callable[[], Any]]:
    openers: dict[int, Callable[[], Any]]
    if isinstance(checkpoints, str | os.PathLike):
        openers = {step: partial(open_file, path) for step, path in checkpoint_files(checkpoints)}
    else:
        models = getattr(checkpoints, "checkpoints", checkpoints)
        models = dict(enumerate(models)) if isinstance(models, list | tuple) else models
        steps = models if isinstance(models, Mapping) else ()
        openers = {
            require_int("Each step", step, 0): partial(models.__getitem__, step) for step in steps
        }
    if not openers:
        raise ProbekitError(
            "There are no checkpoints here. Pass a folder of them, the result of train, or a "
            "mapping from step to model."
        )
    return openers


def _summary(table: pd.DataFrame, last: ProbeResult) -> str:
    start, end = table.iloc[0], table.iloc[-1]
    holds = table["supported"].fillna(False).to_numpy(bool)[::-1].cumprod().sum()
    verdict = "The last checkpoint is not supported."
    if pd.isna(end["supported"]):
        verdict = "There is no verdict on the last checkpoint."
    elif holds:
        doubt = ", but see the last one's warnings" * last._is_doubted
        verdict = f"It is supported from checkpoint {table.index[-holds]:,} on{doubt}."
    return (
        f"From checkpoint {table.index[0]:,} to {table.index[-1]:,}, {last.score_name} at "
        f"{last.site} goes from {format_cell(start['r2'])} to {format_cell(end['r2'])} (untrained "
        f"{format_cell(end['untrained_r2'])}), and KL from {format_cell(start['kl'])} to "
        f"{format_cell(end['kl'])} nats. {verdict}"
    )
