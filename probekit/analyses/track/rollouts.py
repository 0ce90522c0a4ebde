"""Random words of a group with their running products, and a model's passes over them.

Dimensions, throughout this package: n rollouts, T steps, G elements, D features. A step
counts the tokens read, so step 1 is position 0.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from probekit.arrays import Floats, Ints, to_numpy
from probekit.models.model import Model, Outputs
from probekit.processes.groups import Group

PASSING = 0.9  # the accuracy that counts as tracking
MIN_COUNT = 5  # rollouts in a state, for it to have a centroid at that step
_RECURRENT_CELLS = 2**17


@dataclass(frozen=True, eq=False)
class Rollouts:
    tokens: Ints  # [n, T]
    products: Ints  # [n, T]
    order: int

    @classmethod
    def draw(cls, group: Group, n: int, length: int, rng: np.random.Generator) -> Rollouts:
        tokens = rng.integers(group.n_symbols, size=(n, length))
        return cls(tokens, group._products(tokens), group.n_states)

    def counts(self) -> Ints:
        """How many rollouts are in each state at each step. [T, G]"""
        return np.stack([np.bincount(column, minlength=self.order) for column in self.products.T])

    def passes(
        self, model: Model, sites: Sequence[str], advance: Callable[[int], object]
    ) -> Iterator[tuple[slice, Outputs]]:
        """The model's outputs, a batch at a time. `advance` is told how many tokens were read."""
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
    """The share right [T], and the first step with an overflow, which counts as wrong."""
    right = np.zeros(rollouts.tokens.shape[1])
    overflowed = np.zeros(len(right), bool)
    for rows, outputs in rollouts.passes(model, (), advance):
        logits = to_numpy(outputs.logits)
        finite = np.isfinite(logits).all(axis=-1)
        right += (finite & (logits.argmax(axis=-1) == rollouts.products[rows])).sum(axis=0)
        overflowed |= ~finite.all(axis=0)
    return right / len(rollouts.tokens), first_step(overflowed)


def first_step(flags: np.ndarray | np.bool_) -> int | None:
    return int(flags.argmax()) + 1 if flags.any() else None


def earliest(*steps: int | None) -> int | None:
    return min((step for step in steps if step is not None), default=None)


def state_subspace(centroids: Floats, precision: float) -> Floats:
    """Orthonormal rows [r, D] that span the centred centroids [G, D], by numerical rank."""
    _, sizes, directions = np.linalg.svd(centroids - centroids.mean(axis=0), full_matrices=False)
    rounding = max(precision * max(centroids.shape), 1e-9) * np.abs(centroids).max()
    return directions[: min(int((sizes > rounding).sum()), len(centroids) - 1)]
