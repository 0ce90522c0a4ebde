"""The point clouds behind the report's slider over checkpoints and switch between sites."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np

from probekit.arrays import Floats
from probekit.reporting.tables import format_cell

_MAX_POINTS, _MAX_TOTAL = 4000, 150_000
_GRID = 1000  # the canvas's own units


def explorer_data(results: Mapping[Any, Any]) -> dict[str, Any]:
    """Probe results that share their rows, and are keyed by training step; a lone one by None."""
    last = list(results.values())[-1]
    projection, sites = last.projection(), list(last.table.index)
    count = min(_MAX_POINTS, _MAX_TOTAL // (len(results) * len(sites)), len(last.points.truth))
    chosen = np.random.default_rng(0).permutation(len(last.points.truth))[:count]
    low, high = projection.limits
    scale = _GRID / (np.full(2, (high - low).max()) if projection.is_to_scale else high - low)

    def on_canvas(xy: Floats) -> Floats:
        return (xy - (low + high) / 2) * scale * [1, -1] + _GRID / 2

    def packed(values: Floats) -> str:
        xy = on_canvas(projection(values)[chosen]).clip(-_GRID, 2 * _GRID)
        return base64.b64encode(xy.astype("<i2").tobytes()).decode()

    def frame(result: Any, site: str) -> dict[str, str]:
        line = result.table.loc[site]
        caption = (
            f"{result.score_name} {format_cell(line['r2'])}; untrained "
            f"{format_cell(line['untrained_r2'])}, history {format_cell(line['history_r2'])}; "
            f"verdict: {format_cell(line['verdict'])}; KL {format_cell(result.kl)}"
        )
        return {"points": packed(result.points.readout[site]), "caption": caption}

    colours = (projection.colours[chosen] * 255).astype(np.uint8)
    return {
        "steps": list(results),
        "sites": sites,
        "site": sites.index(last.site),
        "truth": packed(last.points.truth),
        "colours": base64.b64encode(colours.tobytes()).decode(),
        "outline": [] if projection.corners is None else on_canvas(projection.corners),
        "frames": [[frame(result, site) for site in sites] for result in results.values()],
    }
