"""What was learned from sequences: losses, matrices and states."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from probekit.plots.heat_map import heat_map
from probekit.plots.style import GREY, PALETTE, axes_or_new, figure_of, literal, panels, series

_LOSS = "Loss (nats a token)"
_STAGES = {
    "belief_net": ("Belief Net", "steps"),
    "baum_welch": ("Baum-Welch", "iterations"),
    "splitting": ("Splitting", "rounds"),
    "polishing": ("Polishing", "iterations"),
}
_MOST_SYMBOLS = 100  # columns of an emission map that can still be labelled
_LINE = 48  # cells in a line of coloured data


def loss_curve(
    stages: ArrayLike,
    steps: ArrayLike,
    training: ArrayLike,
    validation: ArrayLike,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Draw the training and validation losses by step, with each stage given the same width."""
    ax, stages, steps = axes_or_new(ax), np.asarray(stages), np.asarray(steps)
    curves = {"Training": np.asarray(training), "Validation": np.asarray(validation)}
    names, labels = list(dict.fromkeys(stages)), []
    for place, name in enumerate(names):
        inside = stages == name
        x = steps[inside]
        title, unit = _STAGES.get(name, (literal(name), "steps"))
        labels.append(f"{title}\n({x[-1]:,} {unit})")
        for index, (label, losses) in enumerate(curves.items()):
            ax.plot(
                x if len(names) == 1 else place + x / (x[0] + x[-1]), losses[inside],
                label=None if place else label, markevery=max(1, len(x) // 8), **series(index),
            )  # fmt: skip
        if place:
            ax.axvline(place, color=GREY, linewidth=0.6)
    if len(names) > 1:
        ax.set_xticks(np.arange(len(names)) + 0.5, labels)
        ax.tick_params(axis="x", length=0)
        ax.set(xlabel="Stage", xlim=(0, len(names)))
    else:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.set(xlabel=f"{unit.capitalize()} of {title}")
    ax.set(ylabel=_LOSS)
    ax.grid(alpha=0.25, axis="y")
    ax.legend(frameon=False)
    return ax


def loss_by_states(
    n_states: ArrayLike,
    training: ArrayLike,
    validation: ArrayLike,
    chosen: int,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Draw the training and validation losses by number of states, and mark the choice."""
    ax, n_states = axes_or_new(ax), np.asarray(n_states)
    ax.plot(n_states, training, label="Training", **series(0))
    ax.plot(n_states, validation, label="Validation", **series(1))
    ax.axvline(chosen, color=GREY, linestyle=":", label=f"Chosen: {chosen}")
    if np.ptp(np.diff(n_states)) > 0 and n_states.max() >= 8 * n_states.min():
        ax.set_xscale("log")
        ax.minorticks_off()
    shown = n_states[:: -(-len(n_states) // 12)]
    ax.set_xticks(shown, [str(size) for size in shown])
    ax.set(xlabel="Number of states", ylabel=_LOSS)
    ax.grid(alpha=0.25)
    ax.legend(frameon=False)
    return ax


def loss_bars(losses: Mapping[str, float], *, ax: Axes | None = None) -> Axes:
    """Draw one labelled bar for each predictor."""
    ax = axes_or_new(ax, (6.4, 2.4))
    bars = ax.barh([literal(name) for name in losses], list(losses.values()), color=PALETTE[0])
    ax.bar_label(bars, fmt="%.4f", padding=3)
    ax.margins(x=0.14)
    ax.invert_yaxis()
    ax.set(xlabel="Validation loss (nats a token)", ylabel="Predictor")
    return ax


def spectrum(singular_values: ArrayLike, kept: int, *, ax: Axes | None = None) -> Axes:
    """Draw singular values on a log axis, with those that were kept set apart."""
    ax, values = axes_or_new(ax), np.asarray(singular_values)
    values = values[values > 1e-10 * values[0]]
    ranks = np.arange(1, len(values) + 1)
    for index, (label, part) in enumerate({"Kept": ranks <= kept, "Dropped": ranks > kept}.items()):
        if part.any():
            ax.semilogy(ranks[part], values[part], label=label, **series(index))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="Rank", ylabel="Singular value")
    ax.grid(alpha=0.25)
    ax.legend(frameon=False)
    return ax


def transition_map(transition: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """Draw a heat map of a transition matrix [from, to]."""
    ax = axes_or_new(ax, (5.6, 4.6))
    _probabilities(ax, np.asarray(transition), "To state", "From state")
    return ax


def emission_map(
    emission: ArrayLike,
    symbols: Sequence[str],
    shares: ArrayLike | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Draw emissions [S, V] as a heat map, each symbol by the state that emits it most.

    `shares` [S] is how much each state is visited. Of a large alphabet, the commonest are shown.
    """
    emission = np.asarray(emission)
    joint = emission if shares is None else np.asarray(shares)[:, None] * emission
    shown = np.argsort(-joint.sum(axis=0), kind="stable")[:_MOST_SYMBOLS]
    shown = shown[np.argsort(joint[:, shown].argmax(axis=0), kind="stable")]
    ax = axes_or_new(ax, (max(5.6, 1.8 + 0.1 * len(shown)), 4.6))
    which = "" if len(shown) == len(symbols) else f" (the commonest {len(shown)} of {len(symbols)})"
    _probabilities(ax, emission[:, shown], f"Symbol{which}", "State")
    labels = [_visible(symbols[z], 10) for z in shown]
    is_crowded, longest = len(shown) > 24, max(len(symbols[z]) for z in shown)
    is_wide = longest > 1 and longest * len(shown) > 40
    ax.set_xticks(
        range(len(shown)), labels, fontsize="x-small" if is_crowded else None, rotation=90 * is_wide
    )
    return ax


def matched_matrices(matrices: Mapping[str, tuple[ArrayLike, ArrayLike]]) -> Figure:
    """Draw each named pair of matrices (known, learned), and their difference."""
    figure, axes = panels(len(matrices), 3, size=(3.7, 3.1))
    for row, (name, pair) in enumerate(matrices.items()):
        known, learned = map(np.asarray, pair)
        across = "To state" if name == "transition" else "Symbol"
        shown = {
            f"Known {name}s": known,
            f"Learned {name}s": learned,
            "Absolute difference": np.abs(learned - known),
        }
        for ax, (title, values) in zip(axes[3 * row :], shown.items(), strict=False):
            _probabilities(ax, values, across, "State")
            ax.set_title(title, fontsize="medium")
    return figure


def coloured_stretch(
    symbols: Sequence[Sequence[str]], states: Sequence[ArrayLike], *, ax: Axes | None = None
) -> Axes:
    """Draw sequences of symbols as lines of cells, each coloured and numbered by its state."""
    longest = min(10, max(len(symbol) for sequence in symbols for symbol in sequence))
    per_line = _LINE if longest <= 2 else 2 * _LINE // longest
    cells: list[tuple[int, str, int]] = []
    place = 0
    for sequence, path in zip(symbols, states, strict=True):
        cells += zip(range(place, place + len(sequence)), sequence, np.asarray(path), strict=True)
        place += len(sequence) + 1  # a gap between sequences
    n_lines = cells[-1][0] // per_line + 1
    ax = axes_or_new(ax, (9.6, 0.5 + 0.42 * n_lines))
    are_few = max(state for _, _, state in cells) < 6
    colours = PALETTE if are_few else colormaps["tab20"](np.arange(20))
    for place, symbol, state in cells:
        line, x = divmod(place, per_line)
        ax.add_patch(Rectangle((x, line), 1, 0.55, facecolor=colours[state % 20], alpha=0.45))
        centred = {"ha": "center", "va": "center"}
        ax.text(
            x + 0.5, line + 0.29, _visible(symbol, 10), centred, family="monospace", size="small"
        )
        ax.text(x + 0.5, line + 0.73, str(state), centred, size="x-small", color="#333333")
    ax.set(xlim=(0, per_line), ylim=(n_lines, 0), xticks=[], yticks=[])
    ax.set_xlabel("Symbols in reading order, each above the number of its state")
    ax.spines[:].set_visible(False)
    return ax


def _probabilities(ax: Axes, values: np.ndarray, xlabel: str, ylabel: str) -> None:
    image = heat_map(values, gamma=0.5, ax=ax).images[-1]
    figure_of(ax).colorbar(image, ax=ax, label="Probability", ticks=[0, 0.01, 0.1, 0.25, 0.5, 1])
    ax.set(xlabel=xlabel, ylabel=ylabel)


def _visible(symbol: str, limit: int) -> str:
    return literal(symbol.replace(" ", "␣").replace("\n", "↵"), limit)
