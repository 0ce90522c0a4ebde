"""Line plots over training steps and positions."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from probekit.plots.style import axes_or_new, legend_beside, literal, series


def training_curves(
    steps: ArrayLike,
    curves: Mapping[str, ArrayLike],
    *,
    ylabel: str,
    xlabel: str = "Training step",
    ax: Axes | None = None,
) -> Axes:
    """Positive quantities against training, on log axes that still show step 0."""
    ax, steps = axes_or_new(ax), np.asarray(steps)
    _lines(ax, steps, curves)
    first = steps[steps > 0].min() if (steps > 0).any() else 1
    ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(first)), linscale=0.4)
    if any((np.asarray(values, dtype=float) > 0).any() for values in curves.values()):
        ax.set_yscale("log", nonpositive="mask")
    ax.set(xlabel=xlabel, ylabel=ylabel)
    return ax


def position_curves(
    positions: ArrayLike,
    curves: Mapping[str, ArrayLike],
    *,
    ylabel: str,
    log: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """One line for each curve, along the sequence."""
    ax = axes_or_new(ax)
    _lines(ax, np.asarray(positions), curves)
    if log and any((np.asarray(values, dtype=float) > 0).any() for values in curves.values()):
        ax.set_yscale("log", nonpositive="mask")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="Position", ylabel=ylabel)
    return ax


def _lines(ax: Axes, x: np.ndarray, curves: Mapping[str, ArrayLike]) -> None:
    for index, (name, values) in enumerate(curves.items()):
        ax.plot(x, values, label=literal(name), markevery=max(1, len(x) // 16), **series(index))
    ax.grid(alpha=0.25)
    if len(curves) > 1:
        legend_beside(ax)
