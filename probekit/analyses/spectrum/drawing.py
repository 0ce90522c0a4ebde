"""Explained variance, and counts of dimensions by site and by step."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter
from numpy.typing import ArrayLike

from probekit.plots.curves import training_curves
from probekit.plots.style import GREY, axes_or_new, legend_beside, literal, series


def explained_variance(
    curves: Mapping[str, ArrayLike], *, level: float, ax: Axes | None = None
) -> Axes:
    """Draw the share of the variance in the first 1, 2, ... components, for each curve."""
    ax = axes_or_new(ax, (7.4, 3.8))
    for index, (name, values) in enumerate(curves.items()):
        shares = np.asarray(values, float)
        marked = np.unique(np.geomspace(1, max(len(shares), 1), 14).round().astype(int)) - 1
        ax.plot(
            np.arange(1, len(shares) + 1), shares, label=literal(name),
            markevery=marked[: len(shares)].tolist(), **series(index),
        )  # fmt: skip
    ax.axhline(level, color=GREY, linewidth=0.8, label=f"{level:.0%}")
    ax.set(xscale="log", xlabel="Principal components", ylabel="Share of the variance")
    ax.set_ylim(0, 1.03)
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter(NullFormatter())
    ax.grid(alpha=0.25)
    legend_beside(ax)
    return ax


def by_site(
    sites: Sequence[str],
    values: Mapping[str, ArrayLike],
    levels: Mapping[str, float],
    *,
    xlabel: str,
    ax: Axes | None = None,
) -> Axes:
    """Draw each of `values` at each site, and each of `levels` as a line through all sites."""
    ax, line = axes_or_new(ax, (6.4, max(2.4, 1.2 + 0.3 * len(sites)))), np.arange(len(sites))
    for index, (name, found) in enumerate(values.items()):
        style: dict[str, Any] = series(index) | {"linestyle": "", "markersize": 7}
        fill = "none" if index else None
        ax.plot(found, line, label=name, markerfacecolor=fill, clip_on=False, **style)
    for index, (name, level) in enumerate(levels.items(), len(values)):
        ax.axvline(level, label=name, **_level_style(index))
    ax.set_yticks(line, [literal(site) for site in sites])
    ax.set(xlabel=xlabel, ylim=(len(sites) - 0.5, -0.5))
    ax.set_xlim(min(ax.dataLim.x0, 0), 1.08 * max(ax.dataLim.x1, 1e-3))
    ax.grid(axis="x", alpha=0.25)
    legend_beside(ax)
    return ax


def by_step(
    steps: ArrayLike,
    values: ArrayLike,
    levels: Mapping[str, float],
    *,
    name: str,
    ylabel: str,
    ax: Axes | None = None,
) -> Axes:
    """Draw one figure against training, with named horizontal lines."""
    ax = training_curves(steps, {name: values}, ylabel=ylabel, xlabel="Checkpoint", ax=ax)
    ax.set_yscale("linear")
    for index, (label, level) in enumerate(levels.items(), 1):
        ax.axhline(level, label=label, **_level_style(index))
    ax.set_ylim(min(ax.dataLim.y0, 0), 1.08 * max(ax.dataLim.y1, 1e-3))
    legend_beside(ax)
    return ax


def _level_style(index: int) -> dict[str, Any]:
    return series(index) | {"marker": "", "linewidth": 1.2}
