"""Scores beside their controls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike
from scipy.spatial.distance import pdist

from probekit.plots.heat_map import heat_map
from probekit.plots.style import (
    DASHES,
    GREY,
    MARKERS,
    PALETTE,
    axes_or_new,
    legend_beside,
    literal,
    panels,
)

if TYPE_CHECKING:
    import pandas as pd

_RANGE = ("least", "most")
_TIE = 0.002  # scores that differ by less cannot be told apart in a figure
_CLOSEST = 1e-5  # to 1, on the stretched axis


def site_scores(
    table: pd.DataFrame,
    controls: Mapping[str, str],
    *,
    xlabel: str,
    score: str = "r2",
    ax: Axes | None = None,
) -> Axes:
    """Draw each row of a probe's table. `controls` labels the columns beside the score."""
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
    # The first colour and marker are the model's alone.
    styles = zip(cycle(PALETTE[1:]), cycle([*MARKERS[1:], "<", ">"]), heights)
    for (column, name), (colour, marker, height) in zip(controls.items(), styles, strict=False):
        if table[column].notna().any():
            y = line + height
            ax.plot(
                place(table[column]), y, marker, label=literal(name),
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


def by_layer(
    table: pd.DataFrame,
    controls: Mapping[str, str],
    score: str,
    *,
    ylabel: str,
    ax: Axes | None = None,
) -> Axes:
    """Draw a probe's table against its column `layer`, with a curve for each `pool`."""
    ax, table = axes_or_new(ax), table.sort_values("layer")
    for index, (pool, own) in enumerate(table.groupby("pool", sort=False)):
        style: dict[str, Any] = {"linestyle": DASHES[index], "marker": MARKERS[index]}
        layer, suffix = own["layer"], f", {pool}" if pool else ""
        ax.plot(layer, own[score], color=PALETTE[0], label=f"model{suffix}", zorder=3, **style)
        if f"{score}_low" in own:
            ends = [own[f"{score}_low"], own[f"{score}_high"]]
            ax.fill_between(layer, *ends, color=PALETTE[0], alpha=0.2, linewidth=0)
        if own[f"untrained_{score}"].notna().any():
            label, ends = f"untrained{suffix}", [own[f"untrained_{score}_{e}"] for e in _RANGE]
            ax.plot(layer, own[f"untrained_{score}"], color=GREY, label=label, ms=3, **style)
            ax.fill_between(layer, *ends, color=GREY, alpha=0.25, linewidth=0)
    levels = table.groupby("layer")[list(controls)].max().drop(columns=f"untrained_{score}")
    lines = _without_ties(levels.dropna(axis=1).rename(columns=controls))
    for index, (label, level) in enumerate(lines.items()):
        colour, dashes = PALETTE[1 + index % (len(PALETTE) - 1)], DASHES[1 + index % 3]
        ax.plot(level, color=colour, linestyle=dashes, linewidth=1.2, label=label)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="Block", ylabel=ylabel)
    ax.grid(alpha=0.25)
    legend_beside(ax)
    return ax


def _without_ties(levels: pd.DataFrame) -> dict[str, pd.Series]:
    """Return the columns, highest first. Those that would hide each other share one line."""
    tied: dict[str, list[str]] = {}
    for name in levels.mean().sort_values(ascending=False, kind="stable").index:
        alike = (other for other in tied if np.allclose(levels[other], levels[name], atol=_TIE))
        tied.setdefault(next(alike, name), []).append(name)
    return {",\n".join(names): levels[first] for first, names in tied.items()}


def before_and_after(
    before: pd.Series,
    after: pd.Series,
    interval: tuple[float, float],
    *,
    xlabel: str,
    chance: float,
    ax: Axes | None = None,
) -> Axes:
    """Draw each readout's score at its source and on new data. `interval` is the first one's."""
    ax, line = axes_or_new(ax, size=(6.4, 1.2 + 0.38 * len(before))), np.arange(len(before))
    before, after = before.clip(lower=-1), after.clip(lower=-1)
    ax.hlines(line, before, after, color="#bbbbbb", linewidth=1)
    ax.hlines(0, *np.clip(interval, -1, 1), color=PALETTE[1], linewidth=3)
    ax.plot(before, line, "o", color=PALETTE[0], markerfacecolor="white", label="source, held out")
    ax.plot(after, line, "s", color=PALETTE[1], label="new data")
    ax.axvline(chance, color=GREY, linestyle="--", linewidth=1, label="constant guess")
    ax.set_yticks(line, [literal(name) for name in before.index])
    ax.set(xlabel=xlabel + " (lower than -1 is drawn at -1)" * bool((after == -1).any()))
    ax.set_ylim(len(line) - 0.5, -0.5)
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
    low, high = (np.asarray(end).clip(min=-0.25) for end in (low, high))
    ax.fill_between(
        windows, low, high, color=PALETTE[0], alpha=0.15, linewidth=0, label="95% interval"
    )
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
    """Draw true classes down and predicted ones across, each line as percentages of its class."""
    rates = shares.div(shares.sum(axis=1), axis=0).to_numpy()
    side = float(np.clip(0.3 * len(rates) + 1.4, 4.2, 9))
    ax = axes_or_new(ax, size=(side + 0.4, side))
    names = [f"{name!s:.22} ({share:.1%})" for name, share in shares.sum(axis=1).items()]
    heat_map(rates, names, list(shares.columns), annotated=False, ax=ax)
    for (row, column), rate in np.ndenumerate(rates if len(rates) <= 30 else []):
        if rate >= 0.005 or len(rates) <= 6:
            ax.text(
                column, row, f"{100 * rate:.0f}", ha="center", va="center",
                fontsize="small" if len(rates) <= 12 else "x-small",
                color="white" if rate > 0.55 else "black",
            )  # fmt: skip
    ax.set(xlabel="Predicted class (% of the true one)", ylabel="True class (share of the rows)")
    return ax


def distance_scatter(
    readout: ArrayLike, others: Mapping[str, ArrayLike], *, titles: Sequence[str], heading: str
) -> Figure:
    """Draw distances between readouts, against those between things that they might be."""
    figure, axes = panels(1, len(others), size=(3.7, 3.4), sharey=True)
    figure.suptitle(literal(heading, 90), fontsize="medium", wrap=True)
    for ax, (name, values), title in zip(axes, others.items(), titles, strict=False):
        x, y = pdist(values), pdist(readout)
        ax.scatter(x, y, s=2, alpha=0.15, color=PALETTE[0], linewidths=0, rasterized=True)
        ax.set_xlabel(f"Distance between {name}")
        ax.set_title(title, fontsize="medium")
    axes[0].set_ylabel("Distance between readouts")
    return figure
