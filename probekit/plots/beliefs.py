"""Clouds of beliefs and of their readouts."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Polygon
from numpy.typing import ArrayLike

from probekit.errors import ProbekitError
from probekit.plots.projection import Projection
from probekit.plots.style import axes_or_new, literal, panels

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
    x, y = xy[order].T
    ax.scatter(x, y, s=size, c=projection.colours[order], linewidths=0, rasterized=True, zorder=2)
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
            side = "bottom" if corner[1] > 0 else "top"
            place = corner + np.array([0.03 * corner[0], 0.04 if corner[1] > 0 else -0.06])
            ax.text(place[0], place[1], literal(label, 10), ha="center", va=side)
    return ax


def side_by_side(clouds: Mapping[str, ArrayLike], projection: Projection) -> Figure:
    """Several readouts of the same rows, by title."""
    figure, axes = panels(1, len(clouds), size=(2.8, 3.0))
    figure.set_layout_engine("compressed")  # leaves room for titles round axes of fixed aspect
    for index, (ax, (title, values)) in enumerate(zip(axes, clouds.items(), strict=True)):
        cloud(values, projection, title=title, ax=ax)
        if index:
            ax.set_ylabel("")
            ax.tick_params(labelleft=False)
    return figure
