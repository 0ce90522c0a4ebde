"""Figures drawn to a width in inches, such as a paper's column, with text that can still be read.

Shrinking a figure would shrink its text. Instead the panels wrap onto more rows, legends move
underneath, and long labels break into lines.
"""

import re
from collections.abc import Callable
from itertools import pairwise
from math import ceil
from typing import Any

import matplotlib as mpl
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.text import Text

from probekit.errors import require_number

_WIDEST_PAGE = 7.5  # inches of text. A figure within that is for a paper
_PAPER = {"font.size": 8.0, "lines.linewidth": 1.1, "axes.linewidth": 0.6}
_NARROWEST, _LOWEST = 0.48, 0.64  # shares of its usual width and height that a panel can do with


def drawn_to_width(draw: Callable[[], Figure], inches: float) -> Figure:
    """Draw a figure in a paper's sizes of text and line, and lay it out again at this width."""
    inches = require_number("width, in inches,", inches, 2, 30)
    unset: Any = {k: v for k, v in _PAPER.items() if mpl.rcParams[k] == mpl.rcParamsDefault[k]}  # type: ignore[index]
    with mpl.rc_context(unset if inches <= _WIDEST_PAGE else {}):
        figure = draw()
        _wrap_panels(figure, inches)
        _fit(figure)
    return figure


def _wrap_panels(figure: Figure, width: float) -> None:
    """Resize the figure, and break each row of panels into as many rows as the width needs."""
    places = {ax: place for ax in figure.axes if (place := ax.get_subplotspec()) is not None}
    rows, columns, *_ = next(iter(places.values())).get_geometry()
    usual_width, usual_height = figure.get_size_inches() / (columns, rows)  # of one panel
    fitting = max(1, int(width / (_NARROWEST * usual_width)))
    # Only a divisor keeps several rows whole. A single row is split as evenly as it can be.
    across = max(n for n in range(1, min(columns, fitting) + 1) if columns % n == 0)
    if rows == 1:
        across = ceil(columns / ceil(columns / fitting))
    down = ceil(rows * columns / across)
    scale = _LOWEST if across < columns else max(width / across / usual_width, _LOWEST)
    figure.set_size_inches(width, down * usual_height * scale)
    if across == columns:
        return
    grid, ylabel = figure.add_gridspec(down, across), ""
    for ax, place in places.items():
        ylabel = ax.get_ylabel() if place.is_first_col() else ylabel
        ax.set_subplotspec(grid[place.num1])
        # A panel that leaned on the y axis of the first in its row may now begin a row itself.
        if place.num1 % across == 0 and not ax.yaxis.get_tick_params().get("labelleft", True):
            ax.tick_params(labelleft=True)
            ax.set_ylabel(ylabel)


def _fit(figure: Figure) -> None:
    axes = [ax for ax in figure.axes if ax.get_visible()]
    legends = [legend for ax in axes if (legend := ax.get_legend()) is not None]
    if len(legends) == 1 and not figure.legends and _is_in_the_way(legends[0], figure):
        _move_underneath(legends[0], figure)
    else:
        for legend in list(figure.legends):
            if _extent(legend).width > figure.bbox.width:
                _move_underneath(legend, figure)
    for ax in axes:
        _wrap_ticks(ax, 0.33 * figure.bbox.width)
    figure.draw_without_rendering()
    for ax in axes:
        _clear_of_each_other(ax)
        # A label is centred on its axes, so it has as much room as the nearer edge leaves.
        middle = (ax.bbox.x0 + ax.bbox.x1) / 2
        room = min(2 * middle, 2 * (figure.bbox.width - middle), 1.1 * ax.bbox.width)
        for text in (ax.title, ax.xaxis.label):
            text.set_text(_wrapped(text, _extent(text).width, room))
        label = ax.yaxis.label
        label.set_text(_wrapped(label, _extent(label).height, 1.15 * ax.bbox.height))


def _is_in_the_way(legend: Legend, figure: Figure) -> bool:
    assert legend.axes is not None
    box, panel = _extent(legend), legend.axes.bbox
    is_beside = box.x0 >= panel.x1 and figure.get_figwidth() < 5
    return bool(is_beside or box.width > 0.6 * figure.bbox.width)


def _move_underneath(legend: Legend, figure: Figure) -> None:
    """In as many columns as fit. The figure grows to make room."""
    handles: Any = legend.legend_handles
    labels = [text.get_text() for text in legend.get_texts()]
    for columns in range(min(len(labels), 4), 0, -1):
        legend.remove()
        legend = figure.legend(
            handles, labels, loc="outside lower center", ncols=columns, frameon=False,
            fontsize="small", columnspacing=1.2, handletextpad=0.5,
        )  # fmt: skip
        if _extent(legend).width <= 0.98 * figure.bbox.width:
            break
    figure.set_figheight(figure.get_figheight() + _extent(legend).height / figure.dpi)


def _wrap_ticks(ax: Axes, room: float) -> None:
    labels = ax.get_yticklabels()
    if any(_extent(label).width > room for label in labels):
        texts = [_wrapped(label, _extent(label).width, room) for label in labels]
        ax.set_yticks(ax.get_yticks(), texts)


def _clear_of_each_other(ax: Axes) -> None:
    """Turn the labels along the x axis if they touch."""
    labels = [label for label in ax.get_xticklabels() if label.get_text()]
    boxes = [_extent(label).padded(1) for label in labels if label.get_rotation() == 0]
    if ax.axison and ax.name != "3d" and any(a.overlaps(b) for a, b in pairwise(boxes)):
        for label in labels:
            label.set(rotation=45, ha="right", rotation_mode="anchor")


def _wrapped(text: Text, length: float, room: float) -> str:
    words = text.get_text()
    if length <= room or "$" in words:
        return words
    limit = max(8, int(max(map(len, words.split("\n"))) * room / length))
    lines = []
    for given in words.split("\n"):
        lines.append("")
        # A site's name has no spaces, so it breaks after a dot.
        for word in re.split(r"(?<= )|(?<=\.)(?=[a-z])", given):
            if lines[-1] and len(lines[-1] + word.rstrip()) > limit:
                lines.append("")
            lines[-1] += word
    return "\n".join(line.rstrip() for line in lines)


def _extent(artist: Artist) -> Any:
    return artist.get_window_extent()
