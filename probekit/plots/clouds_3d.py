"""Clouds in three dimensions: still, on matplotlib's axes, or in a view that rotates."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from probekit.arrays import Floats
from probekit.errors import ProbekitError
from probekit.plots.projection_3d import Projection3D
from probekit.plots.style import label_box, literal, marker_for, panels, set_title

MARGIN = 1.14  # room round the unit sphere, for labels


def cloud_3d(
    values: ArrayLike, projection: Projection3D, *, title: str = "", ax: Axes | None = None
) -> Axes:
    """Values [n, k] in a projection, each in the colour of its row's true value."""
    guides = projection.lines, projection.labels
    return scatter_3d(projection(values), projection.colours, *guides, title=title, ax=ax)


def scatter_3d(
    points: Floats,
    colours: Floats,
    lines: Sequence[Floats],
    labels: Sequence[tuple[str, Floats]],
    *,
    title: str = "",
    ax: Any = None,
) -> Axes:
    """Points [n, 3] within 1 of the origin, with lines and labels in place of a box."""
    if ax is None:
        figure, (ax,) = panels_3d(1, 4.2)
        ax._repr_png_ = figure._repr_png_  # type: ignore[attr-defined]
    if ax.name != "3d":
        raise ProbekitError('This plot needs 3-D axes: figure.add_subplot(projection="3d").')
    ax.computed_zorder = False  # or labels would be sorted in among the points
    for ends in lines:
        ax.plot(*ends.T, color="#999999", linewidth=0.7, zorder=1)
    ax.scatter(*points.T, c=colours, depthshade=False, zorder=2, **marker_for(points))
    for text, place in labels:
        lines_of_text = literal(text, 14).replace(" (", "\n(")
        ax.text(
            *place, lines_of_text, ha="center", va="center", fontsize="small", zorder=4,
            bbox=label_box(),
        )  # fmt: skip
    ax.set(xlim=(-1, 1), ylim=(-1, 1), zlim=(-1, 1))
    ax.set_box_aspect((1, 1, 1), zoom=1.42)
    ax.set_axis_off()
    set_title(ax, title)
    return ax


def panels_3d(count: int, inches: float = 2.9) -> tuple[Figure, list[Axes]]:
    options = {"projection": "3d", "proj_type": "ortho", "elev": 25, "azim": -52}
    return panels(1, count, size=(inches, inches + 0.3), subplot_kw=options)


def side_by_side_3d(clouds: Mapping[str, ArrayLike], projection: Projection3D) -> Figure:
    """Several readouts of the same rows, by title."""
    figure, axes = panels_3d(len(clouds))
    for ax, (title, values) in zip(axes, clouds.items(), strict=True):
        cloud_3d(values, projection, title=title, ax=ax)
    return figure


def page_guides(lines: Sequence[Floats], labels: Sequence[tuple[str, Floats]]) -> dict[str, Any]:
    """Lines and labels for `page_data`, shrunk by `MARGIN` as the points are."""
    return {
        "lines": [np.asarray(ends) / MARGIN for ends in lines],
        "labels": [(str(text)[:14], place / MARGIN) for text, place in labels],
    }
