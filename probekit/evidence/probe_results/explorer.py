"""The point clouds behind the report's slider over checkpoints and switch between sites."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from probekit.arrays import Floats
from probekit.plots.clouds_3d import MARGIN, page_guides
from probekit.plots.explorer import Frame, page_data, shown_rows
from probekit.plots.projection import Projection
from probekit.reporting.tables import format_cell


def explorer_data(
    results: Mapping[Any, Any], *, rotates: bool = False, site: str | None = None
) -> dict[str, Any]:
    """Probe results that share their rows, and are keyed by training step; a lone one by None.

    The view is flat where the target is, unless `rotates`.
    """
    last = list(results.values())[-1]
    flat, solid, sites = last.projection(), last.projection_3d(), list(last.table.index)
    # One-hot states are all equally far apart, so a polygon shows them best.
    rotates = rotates or (solid.has_depth and flat.corners is None)
    rows = shown_rows(len(last.points.truth), len(results) * len(sites))

    def placed(values: Floats) -> Floats:
        return solid(values[rows]) / MARGIN if rotates else _within_one(flat, flat(values)[rows])

    def frame(result: Any, site: str) -> Frame:
        line = result.table.loc[site]
        caption = (
            f"{result.score_name} {format_cell(line['r2'])}; untrained "
            f"{format_cell(line['untrained_r2'])}, history {format_cell(line['history_r2'])}; "
            f"verdict: {format_cell(line['verdict'])}; KL {format_cell(result.kl)}"
        )
        return Frame([truth, placed(result.points.readout[site])], caption)

    truth, is_one_step = placed(last.points.truth), len(results) == 1
    return page_data(
        {step: {s: frame(result, s) for s in sites} for step, result in results.items()},
        titles=("True", "Readout"),
        colours=(solid if rotates else flat).colours[rows],
        site=site or last.site,
        question="What does the readout look like at each " + ("site?" if is_one_step else "step?"),
        **(page_guides(solid.lines, solid.labels) if rotates else _outline(flat)),
    )


def _within_one(projection: Projection, xy: Floats) -> Floats:
    low, high = projection.limits
    span = (high - low).max() if projection.is_to_scale else high - low
    return (2 * xy - low - high) / span


def _outline(projection: Projection) -> dict[str, Any]:
    if projection.corners is None:
        return {}
    corners = _within_one(projection, projection.corners)
    places = _within_one(projection, 1.1 * projection.corners)
    return {
        "lines": list(np.stack([corners, np.roll(corners, 1, axis=0)], axis=1)),
        "labels": [
            (name[:10], at) for name, at in zip(projection.corner_labels, places, strict=False)
        ],
    }
