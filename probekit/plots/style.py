"""Figures and axes in one style, made without pyplot so that no global state changes."""

from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from probekit.plots.figure import PlotFigure

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
_OURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "*")
DASHES = ("-", "--", "-.", ":")
GREY = "#666666"


def users_colours() -> list[Any] | None:
    """The colours of matplotlib's cycle, if the user has changed it."""
    theirs, default = (
        [mpl.colors.to_hex(c) for c in settings["axes.prop_cycle"].by_key().get("color", ["k"])]
        for settings in (mpl.rcParams, mpl.rcParamsDefault)
    )
    return None if theirs == default else theirs


class _Palette(Sequence[Any]):
    """The user's colours as they are at each use, else ours. A short cycle repeats up to eight."""

    def __getitem__(self, index: Any) -> Any:
        colours = users_colours() or _OURS
        return [colours[i % len(colours)] for i in range(len(self))][index]

    def __len__(self) -> int:
        return max(len(users_colours() or ()), len(_OURS))


PALETTE = _Palette()


def panels(
    rows: int = 1, columns: int = 1, size: tuple[float, float] = (5.4, 3.5), **options: Any
) -> tuple[PlotFigure, list[Axes]]:
    """A figure and its axes, row by row. `size` is that of one panel, in inches."""
    figure = PlotFigure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    axes = list(np.ravel(figure.subplots(rows, columns, squeeze=False, **options)))
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def axes_or_new(ax: Axes | None, size: tuple[float, float] = (6.4, 3.8)) -> Axes:
    if ax is None:
        figure, (ax,) = panels(size=size)
        ax._repr_png_ = figure._repr_png_  # type: ignore[attr-defined]  # shows in a notebook too
    return ax


def figure_of(ax: Axes) -> Figure:
    return ax.figure.figure  # through a subfigure, if there is one


def series(index: int) -> dict[str, Any]:
    """Colour, marker and dashes for one line of several, so that colour is never the only code."""
    return {
        "color": PALETTE[index % len(PALETTE)],
        "marker": MARKERS[index % len(MARKERS)],
        "linestyle": DASHES[index % len(DASHES)],
        "markersize": 4,
    }


def legend_beside(ax: Axes) -> None:
    ax.legend(loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize="small")


def set_title(ax: Axes, title: str) -> None:
    """A title of one or more lines, which may hold a user's names."""
    ax.set_title("\n".join(literal(line, 60) for line in title.split("\n")), fontsize="medium")


def marker_for(points: np.ndarray) -> dict[str, Any]:
    """Options of `scatter` for a cloud: the more distinct points, the smaller each."""
    size = float(np.clip(6000 / len(np.unique(points.round(3), axis=0)), 0.6, 28))
    size *= min(mpl.rcParams["font.size"] / 10, 1) ** 3  # small text means a small figure
    # Under a point across, a square looks like a disc, and is quicker to draw.
    return {"s": size, "marker": "s" if size < 1 else "o", "linewidths": 0, "rasterized": True}


def label_box() -> dict[str, Any]:
    """The backing of a label that points may run under."""
    return {"facecolor": mpl.rcParams["axes.facecolor"], "linewidth": 0, "pad": 0.8, "alpha": 0.85}


def literal(text: object, limit: int = 48) -> str:
    """A user's name as a label: never parsed as mathematics, never hidden from a legend."""
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))
    if len(shown) > limit:
        shown = shown[: limit - 1] + "…"
    if shown.startswith("_"):
        shown = " " + shown
    return shown.replace("$", r"\$")


def panels_in_rows(
    count: int, abreast: int, size: tuple[float, float]
) -> tuple[Figure, list[Axes]]:
    """Return a figure of `count` panels, in rows of at most `abreast`, and its axes."""
    rows = -(-count // abreast)
    figure, axes = panels(rows, -(-count // rows), size=size)
    for spare in axes[count:]:
        spare.remove()
    return figure, axes[:count]
