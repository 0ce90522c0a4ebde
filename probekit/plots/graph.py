"""The graph of a finite set of beliefs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components, shortest_path

from probekit.plots.style import DASHES, PALETTE, axes_or_new, literal

_INK = "#333333"


def belief_graph(
    graph: Any, *, symbols: Sequence[str] | None = None, ax: Axes | None = None
) -> Axes:
    """Draw the beliefs of `process.belief_graph()`, and the tokens that lead between them.

    A few beliefs stand in a ring with their values. More stand in columns, by how many tokens it
    takes to reach them.

    Args:
        graph: Has `.beliefs` [B, S], the prior first, and `.successors` [B, V].
        symbols: A name for each token.
        ax: Where to draw.
    """
    beliefs, successors = graph.beliefs, graph.successors
    source, token = np.nonzero(successors >= 0)
    target = successors[source, token]
    edges = csr_array((np.ones(len(source)), (source, target)), shape=(len(beliefs),) * 2)
    _, component = connected_components(edges, connection="strong")
    is_transient = np.isin(component, component[source[component[source] != component[target]]])
    ax = axes_or_new(ax, size=(7.5, 4.6))
    is_few = len(beliefs) <= 10 and beliefs.shape[1] <= 5
    xy = _ring(ax, beliefs) if is_few else _columns(ax, edges)

    for a, b, symbol in zip(source, target, token.tolist(), strict=True):
        loop = np.array([0.05, 0.0]) * (a == b)
        bend = -2.5 - symbol if a == b else 0.1 + 0.14 * symbol
        arrow = FancyArrowPatch(
            xy[a] - loop, xy[b] + loop, arrowstyle="-|>", mutation_scale=12 if is_few else 9,
            connectionstyle=f"arc3,rad={bend}", linewidth=1.2 if is_few else 0.9, alpha=0.85,
            shrinkA=7 * (a != b), shrinkB=7 * (a != b), **_style(symbol),
        )  # fmt: skip
        ax.add_patch(arrow)
    ax.scatter(
        xy[:, 0],
        xy[:, 1],
        s=110,
        c=np.where(is_transient, "white", _INK),
        edgecolors=_INK,
        zorder=3,
    )
    names = list(symbols or range(successors.shape[1]))[:8]
    keys = [Line2D([], [], label=f"token {literal(n)}", **_style(z)) for z, n in enumerate(names)]
    for face, label in (("white", "transient"), (_INK, "recurrent")):
        keys.append(Line2D([], [], ls="", marker="o", mfc=face, mec=_INK, label=label))
    ax.legend(
        handles=keys, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small"
    )
    return ax


def _style(symbol: int) -> dict[str, Any]:
    return {"color": PALETTE[symbol % len(PALETTE)], "linestyle": DASHES[symbol % len(DASHES)]}


def _ring(ax: Axes, beliefs: NDArray[np.float64]) -> NDArray[np.float64]:
    angles = np.pi - 2 * np.pi * np.arange(len(beliefs)) / len(beliefs)
    xy = np.column_stack([np.cos(angles), np.sin(angles)])
    for number, ((x, y), belief) in enumerate(zip(xy, beliefs, strict=True)):
        text = "prior\n" * (number == 0) + f"({', '.join(f'{p:.2g}' for p in belief)})"
        side = "left" if x > 0.2 else "right" if x < -0.2 else "center"
        ax.annotate(
            text,
            (x, y),
            (14 * x, 16 * y),
            textcoords="offset points",
            ha=side,
            va="center",
            size="small",
        )
    ax.set(xlim=(-2, 2), ylim=(-1.3, 1.3), aspect="equal")
    ax.set_axis_off()
    return xy


def _columns(ax: Axes, edges: Any) -> NDArray[np.float64]:
    depth = shortest_path(edges, unweighted=True, indices=0)
    height = np.zeros(len(depth))
    for level in np.unique(depth):
        column = np.flatnonzero(depth == level)
        height[column] = (len(column) - 1) / 2 - np.arange(len(column))
    ax.set(xlabel="Fewest tokens from the prior", xticks=np.unique(depth), yticks=[])
    ax.set(xlim=(-0.5, depth.max() + 0.5), ylim=(height.min() - 0.7, height.max() + 0.7))
    ax.spines["left"].set_visible(False)
    return np.column_stack([depth, height])
