"""Clouds of beliefs and of their readouts."""

from collections.abc import Mapping, Sequence

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Polygon
from numpy.typing import ArrayLike

from probekit.arrays import Floats, Ints, to_numpy
from probekit.errors import ProbekitError
from probekit.plots.clouds_3d import MARGIN, cloud_3d, page_guides
from probekit.plots.explorer import Frame, View3D, page_data, shown_rows
from probekit.plots.projection import Limits, Projection
from probekit.plots.projection_3d import Projection3D
from probekit.plots.style import (
    axes_or_new,
    figure_of,
    label_box,
    literal,
    marker_for,
    panels_in_rows,
    set_title,
)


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
        ax: Where to draw. On 3-D axes, four states fill a tetrahedron, and more are shown by
            three principal components.
    """
    values = _checked(beliefs, labels)
    position = np.indices(values.shape[:-1])[-1].ravel()
    values = values.reshape(-1, values.shape[-1])
    if ax is not None and ax.name == "3d":
        return cloud_3d(values, Projection3D(values, labels), title=title, ax=ax)
    return cloud(values, Projection(values, labels, position), title=title, ax=ax)


def view_3d(beliefs: ArrayLike, *, labels: Sequence[str] | None = None, title: str = "") -> View3D:
    """Beliefs [..., S], or any vectors, in a view that rotates. `.save("view.html")` keeps it.

    Args:
        beliefs: Four states fill a tetrahedron. Anything else is shown by three principal
            components. Of more than 4,000 points, a sample is shown.
        labels: A name for each state.
        title: Goes above the view.
    """
    values = _checked(beliefs, labels)
    values = values.reshape(-1, values.shape[-1])
    projection, rows = Projection3D(values, labels), shown_rows(len(values), 1)
    data = page_data(
        {None: {"": Frame([projection(values[rows]) / MARGIN])}},
        titles=[title],
        colours=projection.colours[rows],
        **page_guides(projection.lines, projection.labels),
    )
    return View3D(data, lambda: figure_of(cloud_3d(values, projection, title=title)))


def _checked(beliefs: ArrayLike, labels: Sequence[str] | None) -> Floats:
    values = np.asarray(to_numpy(beliefs), dtype=float)
    if values.ndim < 2 or values.size == 0 or not np.isfinite(values).all():
        raise ProbekitError(f"beliefs must be finite, [..., states]; got shape {values.shape}.")
    if labels is not None and len(labels) != values.shape[-1]:
        raise ProbekitError(f"Give one label for each of the {values.shape[-1]} states.")
    return values


def cloud(
    values: ArrayLike,
    projection: Projection,
    *,
    title: str = "",
    limits: Limits | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw values [n, k] in a projection, each in the colour of its row's true value.

    Where the true values are few, a ringed dot marks the mean of each one's rows.
    """
    ax = axes_or_new(ax, size=(4.0, 3.9))
    xy = projection(values)
    order = np.random.default_rng(0).permutation(len(xy))  # so that no colour is always on top
    x, y = xy[order].T
    marker = marker_for(xy)
    points = ax.scatter(x, y, c=projection.colours[order], zorder=2, **marker)
    if projection.which is not None:
        points.set(sizes=[min(marker["s"], 4)], alpha=0.5)
        _mark_means(xy, projection.which, projection.colours, ax)
    (left, bottom), (right, top) = limits or projection.limits_round([values])
    headroom = 0.12 * bool(projection.corner_labels)  # keeps the top label clear of the title
    ax.set(xlim=(left, right), ylim=(bottom, top + headroom))
    set_title(ax, title)
    if projection.is_to_scale:
        ax.set_aspect("equal")
    if projection.corners is None:
        xlabel, ylabel = map(literal, projection.axis_labels)
        ax.set(xlabel=xlabel, ylabel=ylabel)
        return ax
    ax.set_axis_off()
    ax.add_patch(Polygon(projection.corners, fill=False, edgecolor="#999999", linewidth=0.7))
    has_margins = min(-left, right) > 1.3 * projection.corners[:, 0].max()
    for (x, y), label in zip(projection.corners, projection.corner_labels, strict=False):
        text, up = literal(label, 10), 1 if y > 1e-9 else -1
        # A triangle's long labels run inwards, away from the next panel's.
        is_inward = len(projection.corners) == 3 and up < 0 and len(text) > 3 and not has_margins
        across = "center" if not is_inward else "left" if x < 0 else "right"
        ax.annotate(
            text, (x, y), (4 * np.sign(x) if is_inward else 6 * x, 3 * up),
            textcoords="offset points", ha=across, va="bottom" if up > 0 else "top",
            fontsize="small" if len(text) > 3 else None, bbox=label_box(), zorder=4,
        )  # fmt: skip
    return ax


def _mark_means(xy: Floats, which: Ints, colours: Floats, ax: Axes) -> None:
    x, y = (np.bincount(which, along) / np.bincount(which) for along in xy.T)
    first = np.unique(which, return_index=True)[1]
    size = (0.45 * mpl.rcParams["font.size"]) ** 2
    ax.scatter(x, y, s=size, c=colours[first], edgecolors="black", linewidths=0.4, zorder=3)


def side_by_side(clouds: Mapping[str, ArrayLike], projection: Projection) -> Figure:
    """Draw several readouts of the same rows, by title, up to five abreast."""
    figure, axes = panels_in_rows(len(clouds), 5, (2.8, 3.0 if projection.which is None else 3.5))
    figure.set_layout_engine("compressed")  # leaves room for titles round axes of fixed aspect
    limits = projection.limits_round(clouds.values())
    for ax, (title, values) in zip(axes, clouds.items(), strict=True):
        cloud(values, projection, title=title, limits=limits, ax=ax)
        if not ax.get_subplotspec().is_first_col():  # type: ignore[union-attr]
            ax.set_ylabel("")
            ax.tick_params(labelleft=False)
    if projection.which is not None:
        key = "Each true value has a colour. Ringed dots are the means of its rows."
        figure.supxlabel(key, fontsize="small", wrap=True)
    return figure
