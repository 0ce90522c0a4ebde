"""Scores beside their controls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike
from scipy.spatial.distance import pdist

from probekit.plots.heat_map import heat_map
from probekit.plots.style import GREY, MARKERS, PALETTE, axes_or_new, legend_beside, literal, panels

if TYPE_CHECKING:
    import pandas as pd

_CLOSEST = 1e-5  # to 1, on the stretched axis


def site_scores(
    table: pd.DataFrame,
    controls: Mapping[str, str],
    *,
    xlabel: str,
    score: str = "r2",
    ax: Axes | None = None,
) -> Axes:
    """One line for each row of a probe's table. `controls` labels the columns beside the score."""
    ax = axes_or_new(ax, size=(7.5, max(2.4, 1.5 + 0.5 * len(table))))
    is_crowded = table[score].max() > 0.97

    def place(values: pd.Series) -> Any:
        scores = values.to_numpy(float).clip(min=-1)
        return -np.log10(np.maximum(1 - scores, _CLOSEST)) if is_crowded else scores

    line, low, high = np.arange(len(table)), f"{score}_low", f"{score}_high"
    if low in table:
        ax.hlines(line, place(table[low]), place(table[high]), color=PALETTE[0], linewidth=2)
    ax.plot(place(table[score]), line, "o", color=PALETTE[0], markersize=8, label="model", zorder=3)
    # Each control has a height of its own, so that none hides another that ties.
    heights = np.linspace(-0.36, 0.36, len(controls) + len(controls) % 2)
    for index, (column, name) in enumerate(controls.items(), 1):
        if table[column].notna().any():
            y, colour = line + heights[index - 1], PALETTE[index % len(PALETTE)]
            ax.plot(
                place(table[column]), y, MARKERS[index % len(MARKERS)], label=literal(name),
                color=colour, markerfacecolor="none", markersize=6,
            )  # fmt: skip
            if (spread := column.removesuffix("_r2") + "_sd") in table:
                ends = (place(table[column] + sign * table[spread]) for sign in (-1, 1))
                ax.hlines(y, *ends, color=colour, linewidth=1.2)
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


def gain_by_window(
    windows: ArrayLike,
    gains: ArrayLike,
    low: ArrayLike,
    high: ArrayLike,
    *,
    memory: int | None,
    ax: Axes | None = None,
) -> Axes:
    """Draw what a site adds to the last 1, 2, ... tokens. Filled marks are its memory."""
    ax, windows, gains = axes_or_new(ax), np.asarray(windows), np.asarray(gains).clip(min=-0.25)
    ends = (np.asarray(end).clip(min=-0.25) for end in (low, high))
    ax.fill_between(windows, *ends, color=PALETTE[0], alpha=0.15, linewidth=0, label="95% interval")
    ax.plot(windows, gains, "o-", color=PALETTE[0], markerfacecolor="white")
    if memory:
        reached = windows <= memory
        label = f"memory: at least {memory}"
        ax.plot(windows[reached], gains[reached], "o", color=PALETTE[0], label=label)
    ax.axhline(0, color=GREY, linewidth=1)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="Recent tokens that are accounted for", ylabel="Gain over untrained networks")
    ax.set_ylim(min(gains.min(), 0) - 0.05, 1.05)
    ax.grid(alpha=0.25)
    legend_beside(ax)
    return ax


def confusion_matrix(shares: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """True classes down and predicted ones across. Each line is scaled to sum to 1."""
    rates = shares.div(shares.sum(axis=1), axis=0)
    ax = heat_map(rates, list(shares.index), list(shares.columns), ax=ax)
    ax.set(xlabel="Predicted class (share of the true one)", ylabel="True class")
    return ax


def distance_scatter(
    readout: ArrayLike, others: Mapping[str, ArrayLike], *, titles: Sequence[str]
) -> Figure:
    """Pairwise distances between readouts, against those between things that they might be."""
    figure, axes = panels(1, len(others), size=(3.7, 3.2), sharey=True)
    for ax, (name, values), title in zip(axes, others.items(), titles, strict=False):
        x, y = pdist(values), pdist(readout)
        ax.scatter(x, y, s=2, alpha=0.15, color=PALETTE[0], linewidths=0, rasterized=True)
        ax.set_xlabel(f"Distance between {name}")
        ax.set_title(title, fontsize="medium")
    axes[0].set_ylabel("Distance between readouts")
    return figure
