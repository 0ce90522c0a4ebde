"""Figures of how well a model tracks a group, and of how its errors behave."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from probekit.plots.style import DASHES, GREY, PALETTE, axes_or_new, legend_beside, literal, series

_SIZE = (7.4, 3.8)
_WIDEST = (1e-16, 1e100)


def curriculum_curve(
    steps: ArrayLike, accuracy: ArrayLike, lengths: ArrayLike, *, ax: Axes | None = None
) -> Axes:
    """Accuracy against training, with the stretch of steps spent on each length marked above."""
    ax, steps, lengths = axes_or_new(ax), np.asarray(steps), np.asarray(lengths)
    ax.plot(steps, accuracy, **series(0))
    distinct = np.unique(lengths)
    ends = np.array([steps[lengths == length].max() for length in distinct])
    middles = (np.append(0, ends[:-1]) + ends) / 2
    for end in ends[:-1]:
        ax.axvline(end, color=GREY, linewidth=0.6, linestyle=":")
    roomy = np.diff(ends, prepend=0) > 0.04 * steps.max()
    top = ax.secondary_xaxis("top")
    top.set_xticks(middles[roomy], [str(length) for length in distinct[roomy]])
    top.tick_params(length=0)
    top.set_xlabel("Length trained on")
    ax.set(xlabel="Training step", ylabel="Accuracy at full length", ylim=(0, 1.03))
    return ax


def accuracy_curve(
    steps: ArrayLike,
    accuracy: ArrayLike,
    *,
    chance: float,
    threshold: float,
    marks: Mapping[str, float | None],
    ax: Axes | None = None,
) -> Axes:
    """Accuracy at each step and over all steps up to it. `marks` are vertical lines."""
    ax, steps, accuracy = axes_or_new(ax, _SIZE), np.asarray(steps), np.asarray(accuracy)
    running = np.cumsum(accuracy) / np.arange(1, len(accuracy) + 1)
    ax.plot(steps, accuracy, color=PALETTE[0], linewidth=1, label="At the step")
    ax.plot(steps, running, color=PALETTE[1], linestyle="--", label="Up to the step")
    ax.axhline(threshold, color=GREY, linewidth=0.8, label=f"Passing ({threshold:g})")
    ax.axhline(chance, color=GREY, linewidth=0.8, linestyle=(0, (8, 4)), label="Chance")
    ax.set(xlabel="Step (tokens read)", ylabel="Accuracy", ylim=(-0.02, 1.03))
    return _finish(ax, marks, steps.max())


def banded_curves(
    steps: ArrayLike,
    curves: Mapping[str, ArrayLike],
    *,
    ylabel: str,
    xlabel: str = "Step (tokens read)",
    bands: Mapping[str, tuple[ArrayLike, ArrayLike]] | None = None,
    level: tuple[str, float] | None = None,
    marks: Mapping[str, float | None] | None = None,
    span: tuple[float, float] = _WIDEST,
    log_x: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Positive quantities on a log scale, each with its quartile band if `bands` has one.

    `level` is a named horizontal line, and `marks` are named vertical ones. Values outside `span`
    are drawn at its edge.
    """
    ax, steps = axes_or_new(ax, _SIZE), np.asarray(steps)
    for index, (name, values) in enumerate(curves.items()):
        style: dict[str, Any] = series(index) | {"marker": "", "linewidth": 1.3}
        ax.plot(steps, _drawable(values, span), label=literal(name), **style)
        if bands and name in bands:
            low, high = (_drawable(edge, span) for edge in bands[name])
            ax.fill_between(steps, low, high, color=style["color"], alpha=0.18, linewidth=0)
    if level is not None:
        ax.axhline(level[1], color=GREY, linewidth=0.8, label=level[0])
    ax.set(xlabel=xlabel, ylabel=ylabel, yscale="log", xscale="log" if log_x else "linear")
    bottom, top = ax.get_ylim()
    widening = max(1.0, 30 * bottom / top) ** 0.5  # so that rounding noise never fills the axis
    ax.set_ylim(bottom / widening, top * widening)
    return _finish(ax, marks or {}, steps.max())


def gain_bars(
    layers: list[str],
    gains: Mapping[str, ArrayLike],
    quartiles: tuple[ArrayLike, ArrayLike],
    *,
    ax: Axes | None = None,
) -> Axes:
    """Each layer's gains round a return word. The first of `gains` has the quartile bars."""
    ax, rows = axes_or_new(ax, (7.4, 1.8 + 0.5 * len(layers))), np.arange(len(layers))
    offsets = np.linspace(-0.2, 0.2, len(gains))
    for index, (name, values) in enumerate(gains.items()):
        style: dict[str, Any] = series(index) | {"linestyle": "", "markersize": 6}
        ax.plot(_drawable(values), rows + offsets[index], label=literal(name), **style)
    low, high = map(_drawable, quartiles)
    ax.hlines(rows + offsets[0], low, high, color=PALETTE[0])
    ax.axvline(1, color=GREY, linewidth=0.8, label="Unchanged")
    ax.set(xscale="log", xlabel="Size after a return word / size before")
    left, right = ax.get_xlim()
    ax.set(xlim=(min(left, 0.08), max(right, 12)), ylim=(len(layers) - 0.5, -0.5))
    ax.set_yticks(rows, [literal(layer) for layer in layers])
    legend_beside(ax)
    return ax


def _drawable(values: ArrayLike, span: tuple[float, float] = _WIDEST) -> np.ndarray:
    """Zero and overflow, held at the edges of what a log axis can show."""
    return np.clip(np.asarray(values, dtype=float), *span)


def _finish(ax: Axes, marks: Mapping[str, float | None], last: float) -> Axes:
    for index, (name, step) in enumerate(marks.items()):
        if step is not None and step <= last:
            dashes = DASHES[::-1][index % len(DASHES)]
            label = f"{literal(name)} ({step:,.0f})"
            ax.axvline(step, color="black", linewidth=1, linestyle=dashes, label=label)
    ax.grid(alpha=0.25)
    legend_beside(ax)
    return ax
