"""From what was measured to a `Spectrum`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from probekit.analyses.spectrum.measuring import Measured, Measurer
from probekit.analyses.spectrum.result import Spectrum
from probekit.analyses.spectrum.summary import (
    D95,
    MEASURES,
    OVERLAP,
    UNROUNDED_D95,
    Families,
    summary,
)
from probekit.analyses.spectrum.variance import d95, unrounded_d95
from probekit.arrays import Floats
from probekit.evidence.predictions import prediction_warnings
from probekit.plots.projection import Projection
from probekit.plots.projection_3d import Projection3D

Untrained = Mapping[str, Sequence[Measured]]
_TOKENS_A_DIMENSION = 20  # with fewer, a sample's leading components hold too much


def spectrum_result(
    measurer: Measurer,
    by_step: Mapping[int | None, Measured],
    kls: Mapping[int | None, float | None],
    untrained: Untrained,
    notes: Sequence[str],
) -> Spectrum:
    setup, last = measurer.setup, list(by_step)[-1]
    own, site, widths = by_step[last], setup.sites[-1], setup.source.features.widths
    lines = {s: _line(own, untrained, s) | {"width": widths[s]} for s in setup.sites}
    table = pd.DataFrame.from_dict(lines, orient="index").rename_axis("site")
    tested = [measure for measure in MEASURES if measure.claim and measure.column in table]
    checks = tuple(m.check(_tested_line(own, site), _families(untrained, site)) for m in tested)
    of_beliefs = {name: d95(shares) for name, shares in measurer.belief_shares.items()}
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
        warnings=(*_warnings(measurer, table, of_beliefs), *notes),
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
        _spectra={step: at.spectra for step, at in by_step.items()},
        _untrained={s: draws[0].spectra[s] for s, draws in least.items()},
        _colours=colours,
        _coloured_by=coloured_by,
    )  # fmt: skip


def _families(untrained: Untrained, site: str) -> Families:
    return {name: [_tested_line(draw, site) for draw in draws] for name, draws in untrained.items()}


def _tested_line(network: Measured, site: str) -> dict[str, float]:
    return network.line(site) | {UNROUNDED_D95.column: unrounded_d95(network.spectra[site].shares)}


def _line(own: Measured, untrained: Untrained, site: str) -> dict[str, Any]:
    """Each figure, followed by its untrained level."""
    figures, line = own.line(site), {}
    for measure in (m for m in MEASURES if m.column in figures):
        line[measure.column] = figures[measure.column]
        line[f"untrained_{measure.column}"] = measure.untrained_level(_families(untrained, site))
    return line | figures


def _explained(draws: Mapping[str, Sequence[Floats]]) -> pd.DataFrame:
    """The cumulative shares under each name, as a mean over its draws."""
    n = max((len(shares) for own in draws.values() for shares in own), default=0)
    curves = {
        name: np.mean([np.pad(shares, (0, n - len(shares))).cumsum() for shares in own], axis=0)
        for name, own in draws.items()
    }
    return pd.DataFrame(curves, pd.RangeIndex(1, n + 1, name="components"))


def _overlaps(measurer: Measurer, own: Measured, untrained: Untrained) -> pd.DataFrame | None:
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
    rows, drawn = measurer.setup.dataset.rows, measurer.drawn
    if measurer.setup.dataset.process is None:
        return Projection(rows.position[drawn, None]).colours, "position"
    solid = Projection3D(rows.beliefs[drawn])
    return (solid if solid.has_depth else Projection(rows.beliefs[drawn])).colours, "belief"


def _warnings(measurer: Measurer, table: pd.DataFrame, of_beliefs: Mapping[str, int]) -> list[str]:
    dataset, source = measurer.setup.dataset, measurer.setup.source
    rows, process, error = dataset.rows, dataset.process, measurer.setup.prediction_error()
    warnings = list(dataset.doubts)
    if error is not None and process is not None:
        warnings += prediction_warnings(error, process, rows)
    most = np.nanmax([*table["d95"], *table["untrained_d95"], *of_beliefs.values()])
    if rows.source != "enumerated" and rows.n_tokens < _TOKENS_A_DIMENSION * most:
        warnings.append(
            f"{rows.n_tokens:,.0f} tokens are few for counting {most:.0f} dimensions, so d95 may "
            "be too low. Raise max_rows, or pass more data."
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
