"""Random words of a group, how often a model gets their product right, and how its states spread.

The diagnostics are those of Chung, Choi and Kim (2026). With h the readout's input and W the
readout, W(h - c) is a difference of logits. So R, M and q need only the logits; the split into the
state subspace U and the rest needs h.

Dimensions, throughout this package: n rollouts, T steps, G elements, D features. A step
counts the tokens read, so step 1 is position 0.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.spatial.distance import pdist

from probekit.arrays import Floats, Ints, precision, to_numpy
from probekit.models.model import Model, Outputs
from probekit.processes.groups import Group

PASSING = 0.9  # the accuracy that counts as tracking
MIN_COUNT = 5  # rollouts in a state, for it to have a centroid at that step
_RECURRENT_CELLS = 2**17
CROSSING = 0.5  # the q at which a rollout could be as near to another state's centroid
_DRIFT_WINDOW = 16  # steps after freezing, or as many as came before it
_DRIFT_EVIDENCE = 10  # how many times its sampling variance a drift's square must be
_KEPT_VALUES = 2**26  # past this, the model is run twice instead of its outputs being kept

Batch = tuple[slice, np.ndarray, np.ndarray | None]  # rows, logits, and h where it is known


@dataclass(frozen=True, eq=False)
class Rollouts:
    """Uniformly random words, with the running product after each token."""

    tokens: Ints  # [n, T]
    products: Ints  # [n, T]
    order: int

    @classmethod
    def draw(cls, group: Group, n: int, length: int, rng: np.random.Generator) -> Rollouts:
        tokens = rng.integers(group.n_symbols, size=(n, length))
        return cls(tokens, group._products(tokens), group.n_states)

    def counts(self) -> Ints:
        """Return how many rollouts are in each state at each step. [T, G]"""
        return np.stack([np.bincount(column, minlength=self.order) for column in self.products.T])

    def passes(
        self, model: Model, sites: Sequence[str], advance: Callable[[int], object]
    ) -> Iterator[tuple[slice, Outputs]]:
        """Yield the model's outputs by batch, and tell `advance` how many tokens were read."""
        n, length = self.tokens.shape
        # A loop over time needs many sequences at once to be worth each step's overhead.
        cells = _RECURRENT_CELLS if model.state_sites else model.batch_cells
        size = max(1, cells // length)
        for start in range(0, n, size):
            rows = slice(start, start + size)
            yield rows, model.run(self.tokens[rows], sites)
            advance(self.tokens[rows].size)


def accuracy_by_step(
    model: Model, rollouts: Rollouts, advance: Callable[[int], object]
) -> tuple[Floats, int | None]:
    """Return the accuracy at each step [T], and the first step with a logit that is not finite.

    Such an answer counts as wrong.
    """
    right = np.zeros(rollouts.tokens.shape[1])
    overflowed = np.zeros(len(right), bool)
    for rows, outputs in rollouts.passes(model, (), advance):
        logits = to_numpy(outputs.logits)
        finite = np.isfinite(logits).all(axis=-1)
        right += (finite & (logits.argmax(axis=-1) == rollouts.products[rows])).sum(axis=0)
        overflowed |= ~finite.all(axis=0)
    return right / len(rollouts.tokens), first_step(overflowed)


def first_step(flags: np.ndarray | np.bool_) -> int | None:
    """Return the first step at which `flags` [T] is true, or None."""
    return int(flags.argmax()) + 1 if flags.any() else None


def earliest(*steps: int | None) -> int | None:
    return min((step for step in steps if step is not None), default=None)


def state_subspace(centroids: Floats, precision: float) -> Floats:
    """Return orthonormal rows [r, D] that span the centred centroids [G, D], by numerical rank."""
    _, sizes, directions = np.linalg.svd(centroids - centroids.mean(axis=0), full_matrices=False)
    rounding = max(precision * max(centroids.shape), 1e-9) * np.abs(centroids).max()
    return directions[: min(int((sizes > rounding).sum()), len(centroids) - 1)]


@dataclass(frozen=True, eq=False)
class Separation:
    """R, M and q by step, with the steps at which q crosses 0.5 and outputs overflow."""

    table: pd.DataFrame
    moving_crossing: int | None
    frozen_crossing: int | None
    drift_estimate: float | None
    overflow: int | None


@np.errstate(all="ignore")  # an overflow is a finding
def separation(
    model: Model, rollouts: Rollouts, frozen_at: int, advance: Callable[[int], object]
) -> Separation:
    """Measure how far rollouts stray from their centroids, against how far apart those are.

    One pass finds the centroids, and a second the deviations from them.
    """
    n, length = rollouts.tokens.shape
    batches = _batches(model, rollouts, advance)
    centroids = _Centroids(rollouts, batches())
    frozen = centroids.frozen(frozen_at)
    subspaces = centroids.subspaces()
    window = slice(frozen_at - 1, frozen_at + max(frozen_at, _DRIFT_WINDOW))

    moving_gap, frozen_gap, inside, outside = np.full((4, n, length), np.nan)
    times, after_freezing = np.arange(length), []
    for rows, logits, hidden in batches():
        products = rollouts.products[rows]
        moving_gap[rows] = np.linalg.norm(logits - centroids.logits[times, products], axis=-1)
        frozen_gap[rows] = np.linalg.norm(logits - frozen[products], axis=-1)
        after_freezing.append(logits[:, window].copy())
        if hidden is not None:
            deviation = (hidden - centroids.hidden[times, products]).swapaxes(0, 1)  # [T, b, D]
            inside[rows] = np.square(deviation @ subspaces.swapaxes(-1, -2)).sum(axis=-1).T
            outside[rows] = (np.square(deviation).sum(axis=-1).T - inside[rows]).clip(min=0)

    # R = mean ‖W(h - c_g)‖, M = min ‖W(c_g - c_g')‖ over pairs of states, and q = R / M.
    R, M = _mean(moving_gap), np.array([_least_distance(step) for step in centroids.logits])
    frozen_M = _least_distance(frozen)
    frozen_gap[:, : frozen_at - 1] = np.nan
    columns = {"R": R, "M": M} | _ratios("q", moving_gap, M)
    columns |= _ratios("q_frozen", frozen_gap, frozen_M)
    if subspaces.size:
        least = np.array([_least_distance(step) for step in centroids.hidden])
        columns |= {"q_U": _mean(inside) ** 0.5 / least, "q_perp": _mean(outside) ** 0.5 / least}
    table = pd.DataFrame(columns, index=pd.RangeIndex(1, length + 1, name="step"))
    if centroids.overflow is not None:
        table.loc[centroids.overflow :] = np.nan

    drift = _drift(np.concatenate(after_freezing), rollouts.products[:, window])
    drifts = drift is not None and drift > 1e-9 * frozen_M
    return Separation(
        table,
        first_step(table["q"].to_numpy() >= CROSSING),
        first_step(table["q_frozen"].to_numpy() >= CROSSING),
        frozen_at + CROSSING * frozen_M / drift if drift and drifts else None,
        centroids.overflow,
    )


def _batches(
    model: Model, rollouts: Rollouts, advance: Callable[[int], object]
) -> Callable[[], Iterator[Batch]]:
    """Return a function that yields the model's outputs, which are kept if they are small."""
    sites = [] if model.final_site is None else [model.final_site]
    kept: list[Batch] = []

    def run() -> Iterator[Batch]:
        if kept:
            yield from kept
            advance(rollouts.tokens.size)
            return
        for rows, outputs in rollouts.passes(model, sites, advance):
            logits = to_numpy(outputs.logits)
            hidden = to_numpy(outputs.activations[sites[0]]) if sites else None
            width = logits.shape[-1] + (0 if hidden is None else hidden.shape[-1])
            if rollouts.tokens.size * width <= _KEPT_VALUES:
                kept.append((rows, logits, hidden))
            yield rows, logits, hidden

    return run


class _Centroids:
    """The mean logits and h [T, G, ...] of each state; NaN where too few rollouts are in it."""

    def __init__(self, rollouts: Rollouts, batches: Iterator[Batch]) -> None:
        counts, times = rollouts.counts(), np.arange(rollouts.tokens.shape[1])
        sums, self.precision = None, 0.0
        for rows, logits, hidden in batches:
            values = logits if hidden is None else np.concatenate([logits, hidden], axis=-1)
            self.precision = precision(values)
            sums = np.zeros((*counts.shape, values.shape[-1])) if sums is None else sums
            for products, row in zip(rollouts.products[rows], values, strict=True):
                sums[times, products] += row
        assert sums is not None
        self.overflow = first_step(~np.isfinite(sums).all(axis=(1, 2)))
        self.seen = counts >= MIN_COUNT
        if self.overflow is not None:
            self.seen[self.overflow - 1 :] = False
        sums /= np.where(self.seen, counts, np.nan)[..., None]
        self.logits, self.hidden = np.split(sums, [rollouts.order], axis=-1)

    def frozen(self, step: int) -> Floats:
        """Return each state's last centroid up to `step`, or else its first one. [G, G]"""
        early = self.seen[:step]
        last_early = step - 1 - early[::-1].argmax(axis=0)
        when = np.where(early.any(axis=0), last_early, self.seen.argmax(axis=0))
        return self.logits[when, np.arange(len(when))]

    def subspaces(self) -> Floats:
        """Return the basis of U at each step, padded with rows of zeros. [T, r, D]"""
        length, order, width = self.hidden.shape
        bases = np.zeros((length, min(order - 1, width), width))
        for t in np.flatnonzero(self.seen.any(axis=1)) if width else ():
            basis = state_subspace(self.hidden[t, self.seen[t]], self.precision)
            bases[t, : len(basis)] = basis
        return bases


def _least_distance(centroids: Floats) -> float:
    present = centroids[~np.isnan(centroids).any(axis=1)]
    return float(pdist(present).min()) if len(present) > 1 else np.nan


def _mean(values: Floats) -> Floats:
    """Average values [n, T] over the rollouts whose state has a centroid at that step."""
    return np.nansum(values, axis=0) / (~np.isnan(values)).sum(axis=0)


def _ratios(name: str, gaps: Floats, least: Floats | float) -> dict[str, Floats]:
    """Divide the mean and the quartiles of gaps [n, T] by the least distance between states."""
    low, high = pd.DataFrame(gaps).quantile([0.25, 0.75]).to_numpy()
    q = np.where(least == 0, np.inf, _mean(gaps) / least)  # merged states cannot be told apart
    return {name: q, f"{name}_low": low / least, f"{name}_high": high / least}


def _drift(logits: np.ndarray, products: Ints) -> float | None:
    """Return ‖W eta‖, the speed of the centroids, or None where it is lost in sampling noise.

    Slopes from two halves of the rollouts are multiplied, so that noise does not add to it.
    """
    times = np.broadcast_to(np.arange(products.shape[1]), products.shape)

    def slope(state: int, half: slice) -> Floats:
        there = products[half] == state
        centred = times[half][there] - times[half][there].sum() / there.sum()
        values = logits[half][there].astype(np.float64)
        return centred @ (values - values[:1].sum(axis=0)) / (centred @ centred)

    halves = slice(0, None, 2), slice(1, None, 2)
    slopes = np.array([[slope(state, half) for half in halves] for state in np.unique(products)])
    a, b = slopes[np.isfinite(slopes).all(axis=(1, 2))].swapaxes(0, 1)
    signal, noise = (a * b).sum(), np.square(a - b).sum() / 4
    return float((signal / len(a)) ** 0.5) if signal > _DRIFT_EVIDENCE * noise else None
