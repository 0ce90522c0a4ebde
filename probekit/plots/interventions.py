"""What edits do to a model's predictions, and how a readout follows a switch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from probekit.plots.curves import position_curves
from probekit.plots.heat_map import heat_map
from probekit.plots.style import (
    GREY,
    MARKERS,
    PALETTE,
    axes_or_new,
    legend_beside,
    literal,
    panels,
    series,
    set_title,
)

if TYPE_CHECKING:
    import pandas as pd

_LOWEST_SHARE = -0.25  # anything worse is drawn here
_LOWEST_KL = 1e-8
_READ = {"r2": "model", "untrained_r2": "untrained", "history_r2": "history"}
_STEERED = {
    "closed": "steered",
    "random_closed": "random, equal norm",
    "other_closed": "to another value",
    "average_closed": "to the mean",
}
_ERASED = {
    "erased_kl": "erased",
    "equal_norm_kl": "random, equal norm",
    "random_subspace_kl": "random subspace",
    "kl": "unedited",
}
_BY_LAG = {"steered_kl": "steered", "random_steered_kl": "best random", "unsteered_kl": "unedited"}


def effects(table: pd.DataFrame, reference: str) -> Figure:
    """Draw a line for each row of an intervention's table, across reading, steering and erasing."""
    figure, (read, steer, erase) = panels(1, 3, size=(3.5, 2.1 + 0.5 * len(table)), sharey=True)
    line = np.arange(len(table))
    columns = [*_READ, *_STEERED, "closed_low", "closed_high", "donor_closed"]
    shares = table[columns].clip(lower=_LOWEST_SHARE)
    steer.barh(line, shares["donor_closed"], 0.8, color="#e8e8e8", label="the donor's activations")
    steer.hlines(line, shares["closed_low"], shares["closed_high"], color=PALETTE[0], linewidth=2)
    _dots(read, shares, _READ)
    _dots(steer, shares, _STEERED)
    _dots(erase, table[list(_ERASED)].clip(lower=_LOWEST_KL), _ERASED)
    if table["r2"].isna().all():
        read.text(0.5, 0.5, "not tested", color=GREY, ha="center", transform=read.transAxes)
    read.set(title="Can it be read?", xlabel="Held-out R²")
    steer.set(title="Steering it", xlabel="Share of the KL closed")
    erase.set(title="Erasing it", xlabel=f"KL from the {reference} (nats)", xscale="log")
    erase.tick_params(axis="x", which="minor", labelbottom=False)
    for ax in (read, steer):
        ax.set_xlim(min(ax.get_xlim()[0], -0.05), 1.05)
    names = [
        f"{literal(site)}\n{literal(target)}, {prediction}"
        for (site, target), prediction in table["prediction"].items()
    ]
    read.set_yticks(line, names, fontsize="small")
    read.set_ylim(len(table) - 0.5, -0.5)
    return figure


def steering_by_lag(lines: Mapping[tuple[str, str], pd.DataFrame], reference: str) -> Figure:
    """Draw a panel for each (target, site), from its lines of an intervention's `by_lag`."""
    columns = min(len(lines), 2)
    figure, axes = panels(-(-len(lines) // columns), columns, size=(4.2 + 1.4 / columns, 3.4))
    for spare in axes[len(lines) :]:
        spare.remove()
    ylabel = f"KL from the {reference}\nthat read the donor (nats)"
    for ax, ((target, site), table) in zip(axes, lines.items(), strict=False):
        curves = {name: table[column].clip(lower=_LOWEST_KL) for column, name in _BY_LAG.items()}
        position_curves(table.index, curves, ylabel=ylabel, log=True, ax=ax)
        ax.set_xlabel("Tokens after the edit")
        ax.set_title(f"{literal(target)} at {literal(site)}", fontsize="medium")
        if ax is not axes[columns - 1]:
            ax.get_legend().remove()  # type: ignore[union-attr]
    return figure


def donor_by_block(shares: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Draw the share of the KL that each part of a donor's memory closes, at each lag."""
    lags = [str(lag + 1) for lag in range(shares.shape[1])]
    ax = heat_map(shares, list(shares.index), lags, ax=axes_or_new(ax, (5.6, 3.8)))
    ax.set(xlabel="Tokens after the edit", ylabel="Patched in from the donor")
    set_title(ax, "Share of the KL closed")
    return ax


def strengths(lines: pd.DataFrame, metric: str, title: str, *, ax: Axes | None = None) -> Axes:
    """Draw a metric against the strength of steering, from one site's lines of `by_strength`."""
    ax, before = axes_or_new(ax), lines["unedited"]
    random = before + lines["random_low"], before + lines["random_high"]
    ax.fill_between(lines.index, *random, color=GREY, alpha=0.25, lw=0, label="random directions")
    interval = before + lines["change_low"], before + lines["change_high"]
    ax.fill_between(lines.index, *interval, color=PALETTE[0], alpha=0.25, lw=0)
    ax.plot(lines.index, lines["metric"], label="steered", **series(0))
    name = metric.removeprefix("the ")
    ax.set(xlabel="Strength (1 goes all the way)", ylabel=literal(name[:1].upper() + name[1:]))
    ax.grid(alpha=0.25)
    set_title(ax, title)
    legend_beside(ax)
    return ax


def switch_curves(
    tokens_since: ArrayLike, curves: Mapping[str, ArrayLike], *, ax: Axes | None = None
) -> Axes:
    """Each reader's preference for the new component over the old, around a switch."""
    ax = position_curves(tokens_since, curves, ylabel="P(new component) − P(old)", ax=ax)
    ax.axhline(0, color=GREY, linewidth=0.8)
    ax.axvline(0, color=GREY, linewidth=0.8)
    ax.set_xlabel("Tokens from the new component")
    return ax


def _dots(ax: Axes, table: pd.DataFrame, columns: Mapping[str, str]) -> None:
    """The first column as filled dots, and the others as its controls."""
    line = np.arange(len(table))
    for index, (column, name) in enumerate(columns.items()):
        ax.plot(
            table[column].to_numpy(float), line + (0, -0.2, 0.2, 0)[index], MARKERS[index],
            label=name, color=PALETTE[index], markerfacecolor="none" if index else None,
            markersize=6 if index else 8, zorder=4 if index else 3,
        )  # fmt: skip
    for between in line[1:]:
        ax.axhline(between - 0.5, color="#dddddd", linewidth=0.6)
    ax.grid(axis="x", alpha=0.25)
    ax.legend(
        loc="upper center", bbox_to_anchor=(0.5, 0), borderaxespad=4.5, frameon=False,
        fontsize="small",
    )  # fmt: skip
