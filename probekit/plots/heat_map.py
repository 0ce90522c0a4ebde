"""A matrix of numbers as shaded cells."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from probekit.plots.style import axes_or_new, literal

MAX_ANNOTATED = 12
_MAX_NAMED = 64


def heat_map(
    scores: ArrayLike,
    rows: Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    *,
    top: float = 1.0,
    distance: bool = False,
    gamma: float = 1.0,
    annotated: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Scores [rows, columns] from 0 to `top`. Darker is more alike, for a `distance` too.

    A `gamma` under 1 keeps small values visible. Rows and columns without names are numbered.
    """
    ax, scores = axes_or_new(ax, size=(4.8, 4.2)), np.asarray(scores, dtype=float)
    norm, colours = PowerNorm(gamma, 0, top), "Blues_r" if distance else "Blues"
    ax.imshow(scores, norm=norm, cmap=colours, aspect="auto", interpolation="nearest")
    for axis, names in ((ax.yaxis, rows), (ax.xaxis, columns)):
        if names is None or len(names) > _MAX_NAMED:
            axis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
        else:
            axis.set_ticks(range(len(names)), [literal(n, 32) for n in names], fontsize="small")
    if columns is not None and max(len(str(name)) for name in columns) > 4:
        for label in ax.get_xticklabels():
            label.set(rotation=35, ha="right", rotation_mode="anchor")
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    if annotated and max(scores.shape) <= MAX_ANNOTATED:
        size = "small" if max(scores.shape) <= 6 else "x-small"
        for (row, column), score in np.ndenumerate(scores):
            is_dark = np.isfinite(score) and (norm(score) > 0.55) != distance
            ax.text(
                column, row, cell_text(score, top), ha="center", va="center", fontsize=size,
                color="white" if is_dark else "black",
            )  # fmt: skip
    return ax


def cell_text(score: float, top: float, decimals: int = 2) -> str:
    if np.isnan(score):
        return "n/a"
    return f"{score:.{decimals}f}" if 0.1 <= top < 10 else f"{score:.2g}"
