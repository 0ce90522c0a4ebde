"""Figures for the two counterexamples: a small KL with unrelated embeddings, a free state error."""

from collections.abc import Iterable, Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from probekit.plots.style import GREY, axes_or_new, legend_beside, literal, panels, series


def permuted_classes(
    embeddings: ArrayLike, rhos: ArrayLike, curves: Mapping[str, ArrayLike]
) -> Figure:
    """Draw two models' embeddings [2, classes, inputs, 2], and some distances against rho."""
    figure, (*planes, ax) = panels(1, 3, size=(3.4, 3.2))
    for plane, name, classes in zip(planes, "AB", np.asarray(embeddings), strict=True):
        centres = classes.mean(axis=1)
        plane.plot(*centres.T, color=GREY, linewidth=0.6, zorder=0)
        for index, (points, centre) in enumerate(zip(classes, centres, strict=True)):
            plane.plot(*points.T, "o", markersize=4, color=series(index)["color"], rasterized=True)
            plane.annotate(str(index), 1.2 * centre, ha="center", va="center")
        reach = 1.35 * np.abs(classes).max()
        plane.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal")
        plane.set(title=f"Model {name}, by class", xlabel="Embedding 1", ylabel="Embedding 2")
    for index, (name, values) in enumerate(curves.items()):
        ax.plot(rhos, values, label=name, **series(index))
    ax.set_yscale("log", nonpositive="mask")
    ax.set(xlabel="Norm of the unembeddings, ρ", ylabel="Distance from A to B")
    ax.grid(alpha=0.25)
    ax.legend(frameon=False)
    return figure


def gap_and_cost(
    log_odds: ArrayLike, n_states: Iterable[int], gaps: ArrayLike, kls: ArrayLike
) -> Figure:
    """Draw state errors and KLs, each [log odds, numbers of states], side by side."""
    figure, (left, right) = panels(1, 2, size=(4.2, 3.2))
    for index, k in enumerate(n_states):
        for ax, values in ((left, gaps), (right, kls)):
            ax.plot(log_odds, np.asarray(values)[:, index], label=f"{k} states", **series(index))
    left.set(ylabel="Gap between centred logits", ylim=(0, None))
    right.set(ylabel="KL(exact ‖ radial) (nats)")
    right.set_yscale("log", nonpositive="mask")
    for ax in (left, right):
        ax.set(xlabel="Log odds against a switch, L")
        ax.grid(alpha=0.25)
    left.legend(frameon=False)
    return figure


def filter_costs(
    names: Iterable[str], gaps: ArrayLike, kls: ArrayLike, *, ax: Axes | None = None
) -> Axes:
    """Draw one point for each filter: its state error against its predictive cost."""
    ax = axes_or_new(ax)
    for index, (name, gap, kl) in enumerate(zip(names, np.ravel(gaps), np.ravel(kls), strict=True)):
        style = series(index)
        ax.scatter(gap, kl, s=60, label=literal(name), color=style["color"], marker=style["marker"])
    if np.min(gaps) > 0 and np.min(kls) > 0:
        ax.set(xscale="log", yscale="log")
    ax.set(xlabel="Gap between centred logits", ylabel="Predictive KL (nats)")
    ax.grid(alpha=0.25)
    legend_beside(ax)
    return ax
