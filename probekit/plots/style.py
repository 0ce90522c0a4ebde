"""Figures and axes in one style, made without pyplot so that no global state changes."""

import io
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "*")
DASHES = ("-", "--", "-.", ":")
GREY = "#666666"


class NotebookFigure(Figure):
    """A figure that shows itself when it is the value of a notebook cell."""

    def _repr_png_(self) -> bytes:
        return png_bytes(self, dpi=100)


def png_bytes(figure: Figure, dpi: int = 150) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi, metadata={"Software": None})
    return buffer.getvalue()


def panels(
    rows: int = 1, columns: int = 1, size: tuple[float, float] = (5.4, 3.5), **options: Any
) -> tuple[Figure, list[Axes]]:
    """A figure and its axes, row by row. `size` is that of one panel, in inches."""
    figure = NotebookFigure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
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


def literal(text: object, limit: int = 48) -> str:
    """A user's name as a label: never parsed as mathematics, never hidden from a legend."""
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))
    if len(shown) > limit:
        shown = shown[: limit - 1] + "…"
    if shown.startswith("_"):
        shown = " " + shown
    return shown.replace("$", r"\$")
