"""`probe_checkpoints`: the same probe at each stage of training."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.animation import FuncAnimation
from matplotlib.figure import Figure

from probekit.analyses.probe.movie import movie
from probekit.arrays import Floats, to_numpy
from probekit.data.rows import Rows
from probekit.errors import ProbekitError
from probekit.evidence.checkpoints import Checkpoints, true_since
from probekit.evidence.dataset import Dataset, Request
from probekit.evidence.evaluation import Scorer, evaluate
from probekit.evidence.probe_results.assembly import target_result
from probekit.evidence.probe_results.classes_result import ClassesResult
from probekit.evidence.probe_results.explorer import explorer_data
from probekit.evidence.probe_results.probe_result import ProbeResult
from probekit.evidence.readouts.features import CONCAT
from probekit.evidence.setup import Setup, activations_at, set_up
from probekit.evidence.targets import ClassesSpec
from probekit.evidence.untrained import UNTRAINED_DRAWS
from probekit.plans import Plan, planned
from probekit.plots import beliefs, curves
from probekit.plots.explorer import View3D
from probekit.plots.projection import Projection
from probekit.processes.process import Process
from probekit.processes.rows import make_rows, rows_of
from probekit.reporting.checks import opening, summary_of
from probekit.reporting.result import Plot, Result
from probekit.reporting.tables import format_cell
from probekit.seeds import Draws, generator

_PANELS = 5
_DRAWN_ROWS, _MOST_DRAWN_STATES = 12_000, 10
_DENSE_CAPTION = (
    " To show its shape, it is drawn at more prefixes than were scored, rare ones among them. Some "
    "are those that it was fitted on."
)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class CheckpointsResult(Result):
    """The probe across training. `table` has the KL and the line of `site`, by step.

    `plot("stages", steps=[...])` draws the readout at chosen checkpoints; by default, at five.

    Attributes:
        site: The best site of the last checkpoint.
        results: The whole `ProbeResult` of each checkpoint, by step.
    """

    key = "checkpoints"
    title = "The probe across training"

    site: str
    results: Mapping[int, ProbeResult]
    _drawn: Floats | None  # beliefs at more prefixes than were scored, for the figures
    _read: Mapping[int, Floats]  # the readout of those at `site`, by step

    @property
    def verdict(self) -> str | None:
        """The verdict on the last checkpoint."""
        return self._last.verdict

    @property
    def untested(self) -> tuple[str, ...]:
        return self._last.untested

    def animate(self, site: str | None = None, *, seconds: float = 0.6) -> FuncAnimation:
        """Animate the readout through training. It plays in a notebook, or `.save("movie.gif")`."""
        return movie(*self._clouds(site, list(self.results)), seconds)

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
                f"The readout at {self.site} as training goes on."
                + (_DENSE_CAPTION if self._drawn is not None else ""),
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

    def _clouds(self, site: str | None, steps: Sequence[int]) -> tuple[dict[str, Any], Projection]:
        """Return the readout at each step, by title, and the projection that they share."""
        site, clouds = self._last._known(site), {}
        is_dense = self._drawn is not None and site == self.site
        in_sample = "in-sample " if self.settings["protocol"] == "in_sample" else ""
        for step in steps:
            result = self.results[step]
            line = result.table.loc[site]
            scores = (
                f"{in_sample}R² {format_cell(line['r2'])}\nuntrained {line['untrained_r2']:.2f}"
            )
            points = self._read[step] if is_dense else result.points.readout[site]
            clouds[f"Checkpoint {step:,}\n{scores}"] = points
        if self._drawn is not None and is_dense:
            return clouds, Projection(self._drawn, self._last.points.labels)
        return clouds, self._last.projection()

    def _draw_stages(self, site: str | None = None, steps: Sequence[int] | None = None) -> Figure:
        known = list(self.results)
        if steps is None:
            spaced = np.linspace(0, len(known) - 1, _PANELS).round().astype(int)
            steps = [known[index] for index in np.unique(spaced)]
        chosen = np.ravel(steps).tolist()
        if not chosen or any(step not in known for step in chosen):
            listed = ", ".join(map(str, known))
            raise ProbekitError(f"steps is {steps!r}. Choose from the checkpoints: {listed}.")
        return beliefs.side_by_side(*self._clouds(site, chosen))


@planned
def probe_checkpoints(
    checkpoints: Any,
    process: Process | None = None,
    *,
    target: str | Any = "beliefs",
    texts: Any = None,
    labels: Any = None,
    pool: str | Sequence[str] | None = None,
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
        protocol=protocol, seed=seed, texts=texts, pool=pool,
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
    return Plan(_run, series, setup, ready, _rows_to_draw(setup.dataset, max_rows), progress)


def _rows_to_draw(dataset: Dataset, max_rows: int) -> Rows | None:
    """Choose further prefixes for the figures of beliefs, if only a sample is scored.

    A small sample misses the rare prefixes that fill in a fractal. These are taken evenly from all
    the distinct ones of a far larger sample, or from every prefix.
    """
    process, rows = dataset.process, dataset.rows
    is_sample_of_beliefs = rows.source == "sampled" and dataset.targets[0].name == "beliefs"
    if process is None or not is_sample_of_beliefs or process.n_states > _MOST_DRAWN_STATES:
        return None
    count = min(_DRAWN_ROWS, 2 * max_rows)
    if len(rows) >= count or dataset.targets[0].is_classes:
        return None
    many = make_rows(process, rows.length, max_rows=8 * count, seed=dataset.seed)
    words = generator(dataset.seed, Draws.ROW_SAMPLE).permutation(
        many.tokens.reshape(-1, rows.length)
    )
    return rows_of(process, words[: max(1, len(words) * count // len(many))])


def _run(
    series: Checkpoints,
    setup: Setup,
    ready: Callable[[Any, Dataset], Setup],
    drawn: Rows | None,
    progress: bool,
) -> CheckpointsResult:
    """`setup` is that of the last checkpoint, and `ready` sets another up on the same rows."""
    dataset, scorer = setup.dataset, Scorer(setup.dataset)

    def probed(own: Setup, site: str | None) -> tuple[ProbeResult, Floats | None]:
        result = target_result(evaluate(scorer, own.source, False), dataset.targets[0])
        return result, None if drawn is None else _read_at(own, result, site or result.site, drawn)

    found = series.analysed(
        partial(probed, setup, None),
        lambda model, last: probed(ready(model, dataset), last[0].site),
        "Probing checkpoints",
        progress,
    )
    results = {step: result for step, (result, _) in found.items()}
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
        _drawn=None if drawn is None else drawn.beliefs,
        _read={step: read for step, (_, read) in found.items() if read is not None},
    )


def _read_at(setup: Setup, result: ProbeResult, site: str, rows: Rows) -> Floats:
    """Apply a site's fitted readout to the model's activations at other rows."""
    sites = setup.sites if site == CONCAT else [site]
    batches = activations_at(setup.model, rows, setup.source.features).batches(sites)
    joined = (np.hstack([to_numpy(found[name]) for name in sites]) for _, found in batches)
    return np.concatenate([result.readout(site).predict(x) for x in joined], dtype=np.float32)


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
