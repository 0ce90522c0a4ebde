"""Scores beside their controls."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from scipy.spatial.distance import pdist

from probekit.plots.style import MARKERS, PALETTE, axes_or_new, legend_beside, literal, panels

if TYPE_CHECKING:
    import pandas as pd

CONTROL_NAMES = {
    "untrained_r2": "untrained",
    "history_r2": "history",
    "ngram_r2": "n-gram",
    "next_token_r2": "next token",
    "shuffled_r2": "shuffled",
}
_OFFSETS = (-0.32, -0.2, 0.22, 0.32, 0)  # so that the model's dot hides no control that ties
_CLOSEST = 1e-5  # to 1, on the stretched axis


def site_scores(table: pd.DataFrame, *, xlabel: str, ax: Axes | None = None) -> Axes:
    """One line for each row of a probe's table: R² with its interval, and each control."""
    ax = axes_or_new(ax, size=(7.5, 1.5 + 0.5 * len(table)))
    is_crowded = table["r2"].max() > 0.97

    def place(column: str) -> Any:
        r2 = table[column].to_numpy(float).clip(min=-1)
        return -np.log10(np.maximum(1 - r2, _CLOSEST)) if is_crowded else r2

    line = np.arange(len(table))
    ax.hlines(line, place("r2_low"), place("r2_high"), color=PALETTE[0], linewidth=2)
    ax.plot(place("r2"), line, "o", color=PALETTE[0], markersize=8, label="model", zorder=3)
    for index, (column, name) in enumerate(CONTROL_NAMES.items(), 1):
        if table[column].notna().any():
            ax.plot(
                place(column), line + _OFFSETS[index - 1], MARKERS[index], label=name,
                color=PALETTE[index], markerfacecolor="none", markersize=6,
            )  # fmt: skip
    if is_crowded:
        top = int(np.ceil(min(ax.get_xlim()[1], 5) - 0.3))
        names = ["0", "0.9", "0.99", "0.999", "0.9999", "≥ 0.99999"]
        ax.set_xticks(range(top + 1), names[: top + 1])
    ax.set_yticks(line, [literal(name) for name in table.index])
    ax.set(xlabel=xlabel, ylim=(len(table) - 0.5, -0.5))
    for between in line[1:]:
        ax.axhline(between - 0.5, color="#dddddd", linewidth=0.6)
    ax.grid(axis="x", alpha=0.25)
    legend_beside(ax)
    return ax


def distance_scatter(
    readout: ArrayLike, truth: ArrayLike, next_token: ArrayLike, *, titles: tuple[str, str]
) -> Figure:
    """Pairwise distances between readouts, against those between two things that they might be."""
    figure, axes = panels(1, 2, size=(3.7, 3.2), sharey=True)
    others = {"true targets": truth, "next-token distributions": next_token}
    for ax, (name, values), title in zip(axes, others.items(), titles, strict=True):
        x, y = pdist(values), pdist(readout)
        ax.scatter(x, y, s=2, alpha=0.15, color=PALETTE[0], linewidths=0, rasterized=True)
        ax.set_xlabel(f"Distance between {name}")
        ax.set_title(title, fontsize="medium")
    axes[0].set_ylabel("Distance between readouts")
    return figure
