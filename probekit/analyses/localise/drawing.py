"""What a transformer's components write, what they are needed for, and where its heads look."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from probekit.plots.style import GREY, PALETTE, literal, panels, panels_in_rows, series

if TYPE_CHECKING:
    import pandas as pd

_MAX_COMPONENTS, _MAX_BLOCKS = 40, 12
_LOWEST_R2, _LOWEST_KL = -1.0, 1e-6  # anything lower is drawn here
_FACES = {"writes, or is needed": PALETTE[0], "under the threshold": "white", "undecided": "silver"}


def component_effects(table: pd.DataFrame, reference: str) -> Figure:
    """Draw a line for each component of a localisation's table, or for those that matter most."""
    size = table["share"].abs().fillna(0) + (table["r2"] - table["ablated_r2"]).abs()
    shown = table[size.rank(ascending=False, method="first") <= _MAX_COMPONENTS]
    figure, (writes, reads, predicts) = panels(
        1, 3, size=(3.6, 1.9 + 0.24 * len(shown)), sharey=True
    )
    _marks(writes, shown, "share", "writes", -np.inf)
    _marks(reads, shown, "ablated_r2", "needed_to_read", _LOWEST_R2)
    _marks(predicts, shown, "ablated_kl", "needed_to_predict", _LOWEST_KL)
    r2, untrained, kl = table[["r2", "untrained_r2", "kl"]].iloc[0]
    writes.axvline(0, color=GREY, linewidth=0.8)
    reads.axvline(r2, color=GREY, label="unedited")
    reads.axvline(untrained, color=PALETTE[1], linestyle="--", label="probe of untrained networks")
    if kl > _LOWEST_KL:
        predicts.axvline(kl, color=GREY)
    if shown["ablated_kl"].max() > 30 * kl:
        predicts.set_xscale("log")
        predicts.tick_params(axis="x", which="minor", labelbottom=False)
    for label, face in _FACES.items():
        writes.plot([], [], "o", color=PALETTE[0], markerfacecolor=face, label=label)
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize="small")
    writes.set(title="What it writes", xlabel="Share of the readout")
    floor = f" (cut off at {_LOWEST_R2:g})" * bool(shown["ablated_r2"].min() < _LOWEST_R2)
    reads.set(title="The readout without it", xlabel=f"Held-out R²{floor}")
    predicts.set(title="The predictions without it", xlabel=f"KL from the {reference} (nats)")
    writes.set_yticks(range(len(shown)), map(literal, shown.index), fontsize="small")
    writes.set_ylim(len(shown) - 0.5, -0.5)
    if len(shown) < len(table):
        writes.set_ylabel(f"The {len(shown)} of {len(table)} components that matter most")
    return figure


def _marks(ax: Axes, table: pd.DataFrame, column: str, test: str, lowest: float) -> None:
    """Draw a column with its intervals, each marker filled by the outcome of `test`."""
    value, low, high = (table[column + end].clip(lower=lowest) for end in ("", "_low", "_high"))
    line = np.arange(len(table))
    outcomes = table[test].fillna(False), ~table[test].fillna(True), table[test].isna()
    ax.hlines(line, low, high, color=PALETTE[0], linewidth=1.5)
    for outcome, face in zip(outcomes, _FACES.values(), strict=True):
        chosen = outcome.to_numpy(bool)
        ax.plot(value[chosen], line[chosen], "o", color=PALETTE[0], markerfacecolor=face, zorder=3)
    ax.grid(alpha=0.25)


def attention_by_lag(attention: pd.DataFrame, theory: tuple[str, float] | None = None) -> Figure:
    """Draw a panel for each early block. `theory` is a head, and a decay to scale to it."""
    blocks: dict[str, list[str]] = {}
    for head in attention.columns:
        blocks.setdefault(head.partition(".head.")[0], []).append(head)
    figure, axes = panels_in_rows(
        min(len(blocks), _MAX_BLOCKS), 4, (4.4 if len(blocks) < 3 else 3.2, 3.0)
    )
    for ax, (block, heads) in zip(axes, blocks.items(), strict=False):
        for index, head in enumerate(heads):
            ax.plot(attention[head], label=f"head {index}", **series(index))
        if theory is not None and theory[0] in heads:
            curve = attention[theory[0]].iloc[1:]
            shape = theory[1] ** curve.index.to_numpy()
            ax.plot(
                curve.index, shape * (shape @ curve) / (shape @ shape), color="black", alpha=0.3,
                linewidth=5, zorder=1, label=f"theory: × {theory[1]:.2f} a step",
            )  # fmt: skip
        ax.set(title=literal(block), xlabel="Lag")
        ax.set_ylim(0, 1.1 * max(ax.get_ylim()[1], 1e-9))
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.grid(alpha=0.25)
    axes[0].set_ylabel("Mean attention")
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside lower center", frameon=False,
        ncols=3 * min(len(axes), 3), fontsize="small",
    )  # fmt: skip
    return figure
