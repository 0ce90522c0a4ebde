"""Figures that compare models: heat maps of scores, and state error beside predictive cost."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from probekit.plots.heat_map import MAX_ANNOTATED, cell_text, heat_map
from probekit.plots.style import GREY, PALETTE, axes_or_new, literal, panels, series


def heat_maps(
    scores: Mapping[str, ArrayLike],
    rows: Sequence[str],
    columns: Sequence[str],
    *,
    label: str,
    distance: bool = False,
    ylabel: str = "",
    xlabel: str = "",
) -> Figure:
    """A score beside its control levels, by title, all on one scale."""
    values = np.array(list(scores.values()), dtype=float)
    top = (values[np.isfinite(values)].max(initial=0) if distance else 0) or 1.0
    width = max(1.8, 0.5 * min(len(columns), MAX_ANNOTATED)) + 2.8 / len(scores)
    height = max(1.4, 0.38 * min(len(rows), 24)) + 1.8
    figure, axes = panels(1, len(scores), size=(width, height), sharey=True)
    for ax, title, panel in zip(axes, scores, values, strict=True):
        heat_map(panel, rows, columns, top=top, distance=distance, ax=ax)
        ax.set_title(title, fontsize="medium")
        ax.set_xlabel(literal(xlabel))
    axes[0].set_ylabel(literal(ylabel))
    figure.colorbar(axes[0].images[0], ax=axes, label=label)
    return figure


def level_bars(
    groups: Sequence[str], levels: Mapping[str, ArrayLike], *, label: str, ax: Axes | None = None
) -> Axes:
    """For each group, a score from 0 to 1 above its control levels."""
    ax = axes_or_new(ax, size=(6.4, 1.2 + 0.8 * len(groups)))
    thickness = 0.8 / len(levels)
    styles = ((PALETTE[0], ""), (PALETTE[4], "//"), (PALETTE[7], ".."))
    for index, (name, values) in enumerate(levels.items()):
        colour, hatch = styles[index % len(styles)]
        places = np.arange(len(groups)) + (index + 0.5) * thickness - 0.4
        scores = np.asarray(values, dtype=float)
        bars = ax.barh(
            places, np.nan_to_num(scores), thickness, label=literal(name), color=colour,
            hatch=hatch, edgecolor="white",
        )  # fmt: skip
        ax.bar_label(bars, [cell_text(s, 1, 3) for s in scores], padding=3, fontsize="small")
    ax.set_yticks(range(len(groups)), [literal(group) for group in groups])
    ax.set(xlabel=label, xlim=(0, 1.12), ylim=(len(groups) - 0.5, -0.5))
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=len(levels), frameon=False)
    return ax


def canonical_correlations(correlations: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """One bar for each canonical correlation."""
    ax, values = axes_or_new(ax, size=(4.8, 3.2)), np.asarray(correlations)
    ax.bar(np.arange(1, len(values) + 1), values, color=PALETTE[0])
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="Identified direction", ylabel="Canonical correlation", ylim=(0, 1.02))
    return ax


def error_and_cost(
    x: ArrayLike,
    gaps: Mapping[str, ArrayLike],
    costs: Mapping[str, ArrayLike],
    *,
    xlabel: str,
    boundary: float | None = None,
) -> Figure:
    """State errors and KLs side by side. `boundary` marks where the training length ends."""
    figure, axes = panels(1, 2, size=(4.6, 3.5))
    x, first_style = np.asarray(x), 0
    for ax, curves, ylabel in zip(axes, (gaps, costs), ("State error", "KL (nats)"), strict=True):
        shown = {name: np.asarray(values, dtype=float) for name, values in curves.items()}
        shown = {name: values for name, values in shown.items() if np.isfinite(values).any()}
        for index, (name, values) in enumerate(shown.items(), first_style):
            ax.plot(x, values, label=name, markevery=max(1, len(x) // 16), **series(index))
        first_style += len(curves)
        if boundary is not None:
            ax.axvline(boundary, color=GREY, linestyle=":", label="training length")
        if x.dtype.kind == "i":
            ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.set(xlabel=xlabel, ylabel=ylabel, ylim=(0, None))
        ax.grid(alpha=0.25)
        ax.legend(
            loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False, fontsize="small"
        )
    return figure
