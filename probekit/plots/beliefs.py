"""Clouds of beliefs, and the graph of a finite set of them."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch, Polygon
from numpy.typing import ArrayLike
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components, shortest_path

from probekit.errors import ProbekitError
from probekit.plots.projection import Projection
from probekit.plots.style import DASHES, GREY, PALETTE, axes_or_new, literal, panels

_MAX_CORNER_LABELS = 12


def simplex(
    beliefs: ArrayLike,
    *,
    labels: Sequence[str] | None = None,
    title: str = "",
    ax: Axes | None = None,
) -> Axes:
    """Draw beliefs [..., S]: in a triangle for three states, else by their principal components.

    Args:
        beliefs: Such as `process.sample(...).beliefs`.
        labels: A name for each state.
        title: Goes above the plot.
        ax: Where to draw.
    """
    values = np.asarray(beliefs, dtype=float)
    if values.ndim < 2 or values.size == 0 or not np.isfinite(values).all():
        raise ProbekitError(f"beliefs must be finite, [..., states]; got shape {values.shape}.")
    if labels is not None and len(labels) != values.shape[-1]:
        raise ProbekitError(f"Give one label for each of the {values.shape[-1]} states.")
    position = np.indices(values.shape[:-1])[-1].ravel()
    values = values.reshape(-1, values.shape[-1])
    return cloud(values, Projection(values, labels, position), title=title, ax=ax)


def cloud(
    values: ArrayLike, projection: Projection, *, title: str = "", ax: Axes | None = None
) -> Axes:
    """Values [n, k] in a projection, each in the colour of its row's true value."""
    ax = axes_or_new(ax, size=(4.0, 3.9))
    xy = projection(values)
    places = len(np.unique(xy.round(3), axis=0))
    size = float(np.clip(6000 / places, 0.6, 28))
    order = np.random.default_rng(0).permutation(len(xy))  # so that no colour is always on top
    ax.scatter(
        *xy[order].T, s=size, c=projection.colours[order], linewidths=0, rasterized=True, zorder=2
    )
    (left, bottom), (right, top) = projection.limits
    ax.set(xlim=(left, right), ylim=(bottom, top))
    ax.set_title("\n".join(literal(line, 60) for line in title.split("\n")), fontsize="medium")
    if projection.is_to_scale:
        ax.set_aspect("equal")
    if projection.corners is None:
        xlabel, ylabel = map(literal, projection.axis_labels)
        ax.set(xlabel=xlabel, ylabel=ylabel)
        return ax
    ax.set_axis_off()
    ax.add_patch(Polygon(projection.corners, fill=False, edgecolor="#999999", linewidth=0.7))
    if len(projection.corners) <= _MAX_CORNER_LABELS:
        for corner, label in zip(projection.corners, projection.labels, strict=True):
            ax.text(*corner * 1.13, literal(label, 10), ha="center", va="center", color=GREY)
    return ax


def side_by_side(clouds: Mapping[str, ArrayLike], projection: Projection) -> Figure:
    """Several readouts of the same rows, by title."""
    figure, axes = panels(1, len(clouds), size=(2.8, 3.0))
    for index, (ax, (title, values)) in enumerate(zip(axes, clouds.items(), strict=True)):
        cloud(values, projection, title=title, ax=ax)
        if index:
            ax.set_ylabel("")
            ax.tick_params(labelleft=False)
    return figure


def belief_graph(
    beliefs: ArrayLike,
    successors: ArrayLike,
    *,
    symbols: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a finite set of beliefs, in columns by how many tokens it takes to reach them.

    Args:
        beliefs: [B, S], the prior first, as from `process.belief_graph()`.
        successors: [B, V]: where each token leads, or -1.
        symbols: A name for each token.
        ax: Where to draw.
    """
    values, successors = np.asarray(beliefs), np.asarray(successors)
    source, token = np.nonzero(successors >= 0)
    target = successors[source, token]
    edges = csr_array((np.ones(len(source)), (source, target)), shape=(len(values),) * 2)
    depth = shortest_path(edges, unweighted=True, indices=0)
    _, component = connected_components(edges, connection="strong")
    is_transient = np.isin(component, component[source[component[source] != component[target]]])
    height = np.zeros(len(values))
    for level in np.unique(depth):
        column = np.flatnonzero(depth == level)
        height[column] = (len(column) - 1) / 2 - np.arange(len(column))
    xy, is_small = np.column_stack([depth, height]), len(values) <= 10 and values.shape[1] <= 4
    ax = axes_or_new(ax, size=(7.5, 3.2 if is_small else 4.8))

    def style(symbol: int) -> dict:
        return {"color": PALETTE[symbol % len(PALETTE)], "linestyle": DASHES[symbol % len(DASHES)]}

    for a, b, symbol in zip(source, target, token, strict=True):
        bend = 0.08 if depth[b] > depth[a] else 0.25
        loop = np.array([0.05, 0.0]) * (a == b)
        arrow = FancyArrowPatch(
            xy[a] - loop, xy[b] + loop, arrowstyle="-|>", mutation_scale=9, linewidth=0.9,
            connectionstyle=f"arc3,rad={-2.5 if a == b else bend + 0.12 * symbol}", alpha=0.8,
            shrinkA=7 * (a != b), shrinkB=7 * (a != b), **style(symbol),
        )  # fmt: skip
        ax.add_patch(arrow)
    faces = np.where(is_transient, "white", "#333333")
    ax.scatter(*xy.T, s=110, c=faces, edgecolors="#333333", zorder=3)
    for place, belief in zip(xy, values, strict=True) if is_small else ():
        text = f"({', '.join(f'{p:.2g}' for p in belief)})"
        box = {"facecolor": "white", "edgecolor": "none", "pad": 1, "alpha": 0.85}
        ax.annotate(
            text, place, (0, -19), textcoords="offset points", ha="center", size=8, bbox=box
        )
    names = symbols or range(successors.shape[1])
    keys = [Line2D([], [], label=f"token {literal(n)}", **style(z)) for z, n in enumerate(names)]
    for face, label in (("white", "left for good"), ("#333333", "returned to")):
        keys.append(Line2D([], [], ls="", marker="o", mfc=face, mec="#333333", label=label))
    ax.legend(
        handles=keys[-12:], loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8
    )
    ax.set(xlabel="Fewest tokens from the prior", xticks=np.unique(depth), yticks=[])
    ax.set(xlim=(-0.5, depth.max() + 0.5), ylim=(height.min() - 0.7, height.max() + 0.7))
    ax.spines["left"].set_visible(False)
    return ax
