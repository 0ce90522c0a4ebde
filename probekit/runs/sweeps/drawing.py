"""The cells of a sweep, side by side."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter
from numpy.typing import ArrayLike

from probekit.plots.style import GREY, MARKERS, PALETTE, axes_or_new, legend_beside, literal, panels

_LEAST_ERROR = 1e-6


def seed_spread(
    settings: Sequence[str],
    values: ArrayLike,
    *,
    controls: Mapping[str, ArrayLike] | None = None,
    notes: Mapping[str, Sequence[str]] | None = None,
    xlabel: str,
    ylabel: str = "",
    ax: Axes | None = None,
) -> Axes:
    """A line for each setting: a dot for each of its cells, and their mean.

    The mean of each of `controls` stands beside them, on an axis that stretches towards 1 where
    scores crowd it. A setting's `notes`, such as its verdict, go under its name.
    """
    names, values = list(dict.fromkeys(settings)), np.asarray(values, dtype=float)
    members = [np.flatnonzero(np.array(settings) == name) for name in names]
    labels = [[name, *(notes or {}).get(name, ())] for name in names]
    room = max(0.42 if controls else 0, 0.08 + 0.16 * max(map(len, labels)))
    ax = axes_or_new(ax, size=(7.0, 1.5 + room * len(names)))
    lines = np.arange(len(names))

    def means(of: ArrayLike) -> np.ndarray:
        found = np.ma.masked_invalid(np.asarray(of, dtype=float))
        return np.array([found[m].mean() if found[m].count() else np.nan for m in members])

    height = np.empty(len(values))
    for line, cells in zip(lines, members, strict=True):  # apart, so that equal seeds all show
        height[cells] = line + np.linspace(-0.4, 0.4, len(cells) + 2)[1:-1]
    ax.plot(values, height, "o", color=PALETTE[0], markersize=4, label="one seed", zorder=3)
    ax.plot(means(values), lines, "|", color="black", markersize=13, label="mean", zorder=4)
    offsets = np.linspace(-0.5, 0.5, len(controls or ()) + 2)  # so that controls that tie all show
    for index, (name, control) in enumerate((controls or {}).items(), 1):
        if np.isfinite(found := means(control)).any():
            ax.plot(
                found, lines + offsets[index], MARKERS[index % len(MARKERS)], label=literal(name),
                color=PALETTE[index % len(PALETTE)], markerfacecolor="none", markersize=5,
            )  # fmt: skip
    finite = values[np.isfinite(values)]
    if controls and 0.99 < finite.max(initial=0) <= ax.dataLim.x1 <= 1 + 1e-6:
        _stretch_towards_one(ax)
    elif not controls and len(finite) and 0 < 100 * finite.min() < finite.max():
        ax.set_xscale("log")
    for line in lines[1::2]:
        ax.axhspan(line - 0.5, line + 0.5, color="#f2f2f2", linewidth=0, zorder=0)
    ax.set_yticks(lines, ["\n".join(map(literal, label)) for label in labels], fontsize="small")
    ax.set(xlabel=literal(xlabel, 80), ylim=(len(names) - 0.5, -0.5))
    ax.set_title(literal(ylabel and f"By {ylabel}", 80), fontsize="medium", loc="left")
    ax.grid(axis="x", alpha=0.25)
    legend_beside(ax)
    return ax


def quality_against_loss(
    kl: ArrayLike,
    r2: ArrayLike,
    control_r2: ArrayLike,
    *,
    panel: Sequence[str],
    group: Sequence[str],
    ylabel: str,
) -> Figure:
    """Each cell's probe error against its KL, joined to the error of its control.

    `panel` and `group` name, for each cell, its panel and its kind of marker.
    """
    kl = np.asarray(kl, dtype=float)
    error, control = (np.maximum(1 - np.asarray(v, float), _LEAST_ERROR) for v in (r2, control_r2))
    titles, groups = list(dict.fromkeys(panel)), list(dict.fromkeys(group))
    columns = len(titles) if len(titles) <= 3 else -(-len(titles) // 2)
    size = (3.5, 3.6) if columns > 1 else (6.0, 4.2)
    figure, axes = panels(-(-len(titles) // columns), columns, size, sharex=True, sharey=True)
    styles = [(PALETTE[i % len(PALETTE)], MARKERS[i % len(MARKERS)]) for i in range(len(groups))]
    for ax, title in zip(axes, titles, strict=False):
        for name, (colour, marker) in zip(groups, styles, strict=True):
            here = (np.array(panel) == title) & (np.array(group) == name) & (kl > 0)
            ax.vlines(kl[here], error[here], control[here], color=colour, linewidth=0.6, alpha=0.5)
            ax.plot(kl[here], control[here], marker, color=colour, markerfacecolor="white", ms=5)
            ax.plot(kl[here], error[here], marker, color=colour, ms=5, zorder=3)
        ax.set_title(literal(title), fontsize="medium")
        ax.set_xlabel("Loss above the optimum (KL, nats)")
        ax.grid(alpha=0.25)
    axes[0].set(xscale="log", yscale="log")
    for axis in (axes[0].xaxis, axes[0].yaxis):
        low, high = axis.get_view_interval()
        if 5 < high / low < 40:  # too narrow for powers of ten alone, too wide for every digit
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(NullFormatter())
    for ax in axes[::columns]:
        ax.set_ylabel(ylabel)
    for ax in axes[len(titles) :]:
        ax.set_visible(False)
    keys = [
        _key(literal(name), colour, marker, colour)
        for name, (colour, marker) in zip(groups, styles, strict=True)
        if name
    ]
    shade = GREY if keys else PALETTE[0]
    keys += [_key("filled: model", shade, "o", shade), _key("hollow: control", shade, "o", "white")]
    figure.legend(
        handles=keys, loc="outside upper center", ncols=min(len(keys), 2 * columns + 1),
        frameon=False, fontsize="small",
    )  # fmt: skip
    return figure


def _stretch_towards_one(ax: Axes) -> None:
    """A log axis in 1 − R², eased so that 1 itself has a place."""
    end = 1 + 1e-4
    scale = (lambda r2: -np.log10(np.maximum(end - r2, 1e-9)), lambda x: end - 10.0**-x)
    ax.set_xscale("function", functions=scale)
    ax.set_xticks([0, 0.5, 0.9, 0.99, 0.999, 1], ["0", "0.5", "0.9", "0.99", "0.999", "1"])
    ax.autoscale(axis="x")


def _key(label: str, colour: str, marker: str, fill: str) -> Line2D:
    return Line2D([], [], ls="", marker=marker, color=colour, markerfacecolor=fill, label=label)
