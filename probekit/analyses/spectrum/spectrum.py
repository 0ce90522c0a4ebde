"""`spectrum`: how many dimensions each site takes, beside untrained networks and the belief."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from probekit.analyses.spectrum.measuring import Measured, Measurer, d95
from probekit.analyses.spectrum.result import (
    D95,
    MEASURES,
    OVERLAP,
    Families,
    Spectrum,
    summary,
)
from probekit.arrays import Floats
from probekit.errors import ProbekitError, require_int
from probekit.evidence.checkpoints import Checkpoints
from probekit.evidence.dataset import Dataset, Request
from probekit.evidence.predictions import PredictionError, prediction_warnings
from probekit.evidence.setup import Setup, activations_at, set_up
from probekit.evidence.sources import split_concat
from probekit.evidence.untrained import UNTRAINED_DRAWS, for_each_untrained
from probekit.linear.moments import MAX_WIDTH
from probekit.models.checkpoints.loading import as_model, load_quietly
from probekit.models.checkpoints.series import is_series
from probekit.models.model import Model
from probekit.plans import Plan, planned
from probekit.plots.projection import Projection
from probekit.plots.projection_3d import Projection3D
from probekit.processes.process import Process
from probekit.progress import progress_bar
from probekit.threads import sharing_cores
from probekit.training.history import History

Untrained = Mapping[str, Sequence[Measured]]
_ROWS, _ROWS_IF_LARGE = 20_000, 5000
_TOKENS_A_DIMENSION = 20  # with fewer, a sample's leading components hold too much


@planned
def spectrum(
    model: Any,
    process: Process | None = None,
    *,
    sites: str | Sequence[str] | None = None,
    length: int | None = None,
    data: Any = None,
    texts: Any = None,
    pool: str | Sequence[str] | None = None,
    max_rows: int | None = None,
    directions: int | None = None,
    untrained: Any = None,
    untrained_draws: int = UNTRAINED_DRAWS,
    max_memory_gb: float | None = None,
    config: Any = None,
    bos: int | str | None = None,
    token_ids: Sequence[int | str] | None = None,
    causal: bool = True,
    dtype: Any = None,
    seed: int = 0,
    device: str | None = None,
    progress: bool = True,
) -> Plan[Spectrum]:
    """Count the dimensions that each site takes, beside untrained networks and the belief.

    For a product, it also measures how far the directions of its factors overlap.

    Args:
        model: A model or a checkpoint's path. For the figures across training too: a folder of
            checkpoints, a run folder, the result of `train`, or a mapping from step to model.
        process: Supplies the sequences and the beliefs. Without one, pass `texts` or `data`.
        sites: Where to read. Each block's output by default. The tests are at the last.
        pool: Makes one point of each whole text or sequence, from its "last" or "first" token or
            their "mean". Without it each token is a point, or each word's last token.
        max_rows: As in `probe`. By default 20,000, or 5,000 past ten million parameters.
        directions: For a product, how many of each factor's leading directions are compared. By
            default, the smaller d95 of the two factors' own beliefs.
        config: For a path, as in `load`; so are `bos`, `token_ids`, `causal` and `dtype`.

    The other arguments are those of `probe`.
    """
    if process is None and data is None and texts is None:
        raise ProbekitError("There are no sequences to read. Pass a process, texts= or data=.")
    if process is not None and pool is not None:
        raise ProbekitError("A process is read at each prefix. Leave pool out.")
    if split_concat(sites)[1]:
        raise ProbekitError("A spectrum is of one site at a time. Leave 'concat' out of sites.")
    series = _opened(model, config=config, bos=bos, token_ids=token_ids, causal=causal, dtype=dtype)
    if max_rows is None:
        max_rows = _ROWS_IF_LARGE if as_model(series.last).is_large else _ROWS
    ready = partial(
        set_up, sites=sites, length=length, data=data, max_rows=max_rows, untrained=untrained,
        untrained_draws=untrained_draws, max_memory_gb=max_memory_gb, device=device,
    )  # fmt: skip
    request = Request(
        process=process, target=None, seed=seed, is_scored=False, texts=texts, pool=pool,
        unit=None if pool is None else "text",
    )  # fmt: skip
    setup = ready(series.last, request)
    widths = setup.source.features.widths
    require_int("The width of the widest site", max(widths.values()), 1, MAX_WIDTH)
    return Plan(_run, series, Measurer(setup, max_rows, directions), ready, progress)


def _opened(model: Any, **loading: Any) -> Checkpoints:
    """Open the checkpoints of a training, or a lone model as the only one."""
    is_path = isinstance(model, str | os.PathLike)
    if not is_path and loading != dict.fromkeys(loading) | {"causal": True}:
        raise ProbekitError(
            "config, bos, token_ids, causal and dtype say how to open a path. For a model, pass "
            "them to load() or wrap()."
        )
    by_step = isinstance(model, Mapping) and all(isinstance(key, Integral) for key in model)
    if by_step or isinstance(model, History | list | tuple) or (is_path and is_series(model)):
        return Checkpoints.opened(model, same_sites=True, **loading)
    return Checkpoints(0, load_quietly(model, **loading) if is_path else model, {})


@sharing_cores()
def _run(
    series: Checkpoints, measurer: Measurer, ready: Callable[[Any, Dataset], Setup], progress: bool
) -> Spectrum:
    """`measurer` is set up for the last checkpoint, and `ready` sets another up on its rows."""
    setup = measurer.setup

    def measured(own: Setup) -> tuple[Measured, PredictionError | None]:
        return measurer.measure(own.model, own.source.features), own.prediction_error()

    rows, n_draws = setup.dataset.rows, sum(map(len, setup.untrained.values()))
    with progress_bar(n_draws * len(rows), "Counting untrained dimensions", progress) as bar:

        def measured_twin(twin: Model) -> Measured:
            end = bar.n + len(rows)  # a product's factors take further passes
            features = activations_at(twin, rows, setup.source.features)
            return measurer.measure(
                twin, features.counted(lambda n: bar.update(min(n, end - bar.n)))
            )

        untrained, notes = for_each_untrained(setup.untrained, measured_twin)
    found = series.analysed(
        partial(measured, setup),
        lambda model, _: measured(ready(model, setup.dataset)),
        "Counting dimensions",
        progress,
    )
    by_step = {step: own for step, (own, _) in found.items()}
    errors = {step: error for step, (_, error) in found.items()}
    return _result(measurer, by_step, errors, untrained, notes)


def _result(
    measurer: Measurer,
    by_step: Mapping[int, Measured],
    errors: Mapping[int, PredictionError | None],
    untrained: Untrained,
    notes: Sequence[str],
) -> Spectrum:
    setup, last = measurer.setup, list(by_step)[-1]
    own, site, widths = by_step[last], setup.sites[-1], setup.source.features.widths
    lines = {s: _line(own, untrained, s) | {"width": widths[s]} for s in setup.sites}
    table = pd.DataFrame.from_dict(lines, orient="index").rename_axis("site")
    tested = [measure for measure in MEASURES if measure.claim and measure.column in table]
    checks = tuple(m.check(own.line(site), _families(untrained, site), len(tested)) for m in tested)
    of_beliefs = {name: d95(shares) for name, shares in measurer.belief_shares.items()}
    kls = {step: None if error is None else error.mean for step, error in errors.items()}
    steps = None
    if len(by_step) > 1:
        found = {(k, s): at.line(s) | {"kl": kls[k]} for k, at in by_step.items() for s in lines}
        index = pd.MultiIndex.from_tuples(found, names=["step", "site"])
        steps = pd.DataFrame(list(found.values()), index).astype({"kl": float})
    least = {s: untrained[f] for s in lines if (f := D95.best_family(_families(untrained, s)))}
    colours, coloured_by = _colours(measurer)
    return Spectrum(
        summary=summary(
            site, lines[site], checks, of_beliefs,
            None if steps is None else steps.xs(site, level="site"),
        ),
        checks=checks,
        table=table,
        warnings=(*_warnings(measurer, errors[last], table, of_beliefs), *notes),
        settings=_settings(measurer, untrained),
        site=site,
        explained=_explained({s: [own.spectra[s].shares] for s in lines}),
        untrained_explained=_explained(
            {s: [draw.spectra[s].shares for draw in draws] for s, draws in least.items()}
        ),
        belief_explained=_explained({n: [shares] for n, shares in measurer.belief_shares.items()}),
        belief_d95=of_beliefs.get("belief"),
        factored_d95=of_beliefs.get("factors"),
        overlaps=_overlaps(measurer, own, untrained),
        by_step=steps,
        kl=kls[last],
        _spectra={None if steps is None else k: at.spectra for k, at in by_step.items()},
        _untrained={s: draws[0].spectra[s] for s, draws in least.items()},
        _colours=colours,
        _coloured_by=coloured_by,
    )  # fmt: skip


def _families(untrained: Untrained, site: str) -> Families:
    """Return each untrained draw's figures at one site, by family."""
    return {name: [draw.line(site) for draw in draws] for name, draws in untrained.items()}


def _line(own: Measured, untrained: Untrained, site: str) -> dict[str, Any]:
    """Return a site's line of the table: each figure, followed by its untrained level."""
    figures, line = own.line(site), {}
    for measure in (m for m in MEASURES if m.column in figures):
        line[measure.column] = figures[measure.column]
        line[f"untrained_{measure.column}"] = measure.untrained_level(_families(untrained, site))
    return line | figures


def _explained(draws: Mapping[str, Sequence[Floats]]) -> pd.DataFrame:
    """Tabulate the cumulative shares of the variance under each name, as a mean over its draws."""
    n = max((len(shares) for own in draws.values() for shares in own), default=0)
    curves = {
        name: np.mean([np.pad(shares, (0, n - len(shares))).cumsum() for shares in own], axis=0)
        for name, own in draws.items()
    }
    return pd.DataFrame(curves, pd.RangeIndex(1, n + 1, name="components"))


def _overlaps(measurer: Measurer, own: Measured, untrained: Untrained) -> pd.DataFrame | None:
    """Tabulate each pair of factors at each site, beside untrained networks and chance."""
    if measurer.vary_one is None:
        return None
    lines = []
    for site, width in measurer.setup.source.features.widths.items():
        family = OVERLAP.best_family(_families(untrained, site))
        draws = [] if family is None else [draw.overlaps[site] for draw in untrained[family]]
        for pair, ((i, j), k) in enumerate(measurer.vary_one.directions.items()):
            level = np.mean([draw[pair] for draw in draws]) if draws else np.nan
            lines.append((site, i, j, own.overlaps[site][pair], level, k / width, k))
    keys, figures = ["site", "factor", "other"], ["overlap", "untrained_overlap", "random_overlap"]
    return pd.DataFrame(lines, columns=[*keys, *figures, "directions"]).set_index(keys)


def _colours(measurer: Measurer) -> tuple[Floats, str]:
    """Return a colour for each drawn row, and the name of what the colours show."""
    rows, drawn = measurer.setup.dataset.rows, measurer.drawn
    if measurer.setup.dataset.process is None:
        return Projection(rows.position[drawn, None]).colours, "position"
    solid = Projection3D(rows.beliefs[drawn])
    return (solid if solid.has_depth else Projection(rows.beliefs[drawn])).colours, "belief"


def _warnings(
    measurer: Measurer,
    error: PredictionError | None,
    table: pd.DataFrame,
    of_beliefs: Mapping[str, int],
) -> list[str]:
    dataset, source = measurer.setup.dataset, measurer.setup.source
    rows, process = dataset.rows, dataset.process
    warnings = list(dataset.doubts)
    if error is not None and process is not None:
        warnings += prediction_warnings(error, process, rows)
    most = np.nanmax([*table["d95"], *table["untrained_d95"], *of_beliefs.values()])
    if rows.source != "enumerated" and rows.n_tokens < _TOKENS_A_DIMENSION * most:
        warnings.append(
            f"{rows.n_tokens:,.0f} {rows.unit}s are few for counting {most:.0f} dimensions, so d95 "
            "may be too low. Raise max_rows, or pass more data."
        )
    return [*warnings, *source.notes, *rows.notes]


def _settings(measurer: Measurer, untrained: Untrained) -> dict[str, Any]:
    dataset, source = measurer.setup.dataset, measurer.setup.source
    return {
        "model": source.name,
        **source.settings,
        "process": None if dataset.process is None else dataset.process.name,
        "length": dataset.rows.length,
        "rows": len(dataset.rows),
        "row_source": dataset.rows.source,
        "untrained_draws": {family: len(draws) for family, draws in untrained.items()},
        "seed": dataset.seed,
    }
