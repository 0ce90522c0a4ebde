"""The figures of a process that was read off a model's predictions."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Circle
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from probekit.plots.curves import position_curves, training_curves
from probekit.plots.style import GREY, PALETTE, axes_or_new, legend_beside, literal

_MOST_VALUES = 20  # more are drawn only where there are that many states
_LEAST = 1e-16  # stands for 0 on a log axis


def singular_values(values: ArrayLike, *, n_states: int | None, ax: Axes | None = None) -> Axes:
    """Draw the singular values, filled for the states that were kept and open for the rest."""
    ax, kept = axes_or_new(ax, size=(5.4, 3.5)), n_states or 0
    values = np.asarray(values)[: max(_MOST_VALUES, kept + 8)].clip(min=_LEAST)
    number = np.arange(1, len(values) + 1)
    ax.plot(number[:kept], values[:kept], "o", color=PALETTE[0], label="kept as a state")
    ax.plot(number[kept:], values[kept:], "o", color=GREY, markerfacecolor="none", label="left out")
    if kept:
        ax.legend(frameon=False)
    ax.set(yscale="log", xlabel="Number", ylabel="Singular value")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.grid(alpha=0.25)
    return ax


def kl_by_size(
    sizes: ArrayLike,
    curves: Mapping[str, ArrayLike],
    *,
    threshold: float,
    n_states: int | None,
    ax: Axes | None = None,
) -> Axes:
    """Draw KL against the number of states, with the most that counts as a fit."""
    lines = {name: np.asarray(values).clip(min=_LEAST) for name, values in curves.items()}
    ax = position_curves(sizes, lines, ylabel="KL (nats)", log=True, ax=ax)
    ax.axhline(threshold, color=GREY, linestyle=":", label="a fit lies below")
    if n_states is not None:
        ax.axvline(n_states, color=GREY, linewidth=0.8, label=f"{n_states} kept")
    ax.set_xlabel("Number of states")
    legend_beside(ax)
    return ax


def eigenvalues(spectra: Mapping[str, ArrayLike], *, ax: Axes | None = None) -> Axes:
    """Draw one or two sets of eigenvalues in the complex plane, with the unit circle."""
    ax = axes_or_new(ax, size=(5.0, 3.8))
    ax.add_patch(Circle((0, 0), 1, fill=False, edgecolor=GREY, linewidth=0.7))
    for (name, values), marker, colour in zip(spectra.items(), "ox", PALETTE, strict=False):
        points = np.asarray(values)
        ax.plot(
            points.real, points.imag, marker, color=colour, mfc="none", ms=8, label=literal(name)
        )
    ax.set(xlabel="Real part", ylabel="Imaginary part", aspect="equal")
    ax.grid(alpha=0.25)
    if len(spectra) > 1:
        legend_beside(ax)
    return ax


def across_training(
    steps: ArrayLike, values: ArrayLike, *, n_states: int | None, ax: Axes | None = None
) -> Axes:
    """Draw singular values [steps, k] from the second on, in grey past `n_states`."""
    columns = np.asarray(values, dtype=float).T
    lines = {f"σ{number}": column for number, column in enumerate(columns, 1) if number > 1}
    ax = training_curves(steps, lines, ylabel="Singular value", xlabel="Checkpoint", ax=ax)
    for line in ax.lines[-len(lines) :][n_states - 1 :] if n_states else ():
        line.set(color=GREY, alpha=0.6)
    if len(lines) > 1:
        legend_beside(ax)
    return ax
