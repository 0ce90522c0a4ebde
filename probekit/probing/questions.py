"""Targets that share their rows, laid side by side with the decoys that control for them.

Dimensions: R rows, G groups, L positions, k coordinates of one target.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from probekit.arrays import Floats, Ints
from probekit.data.folds import MIN_GROUPS, TRAIN_ONLY
from probekit.errors import ProbekitError
from probekit.probing.targets import Target
from probekit.processes.rows import Rows

N_SHUFFLES = 10
_MAX_POINTS, _MAX_POINT_VALUES = 20_000, 200_000


@dataclass(frozen=True, eq=False)
class Block:
    """Columns of the joint target matrix that share a penalty and a score."""

    target: str
    role: str  # "real", or a decoy: "shuffled" or "identity"
    columns: slice
    values: Callable[[slice], Floats]


@dataclass(frozen=True, eq=False)
class Spread:
    """A target's own weighted sums of squares over the scored rows: what R² divides by."""

    by_group: Floats  # [G]
    by_position: Floats  # [L], about each position's own mean
    scatter: Floats  # [k, k]
    weight: float


@dataclass(eq=False)
class Question:
    """Targets that keep the same rows, and so share one covariance of the activations."""

    rows: Rows
    targets: Sequence[Target]
    seed: int
    identities: Ints | None = None  # [R]: each row's belief, where there are finitely many
    spreads: dict[str, Spread] = field(init=False)

    def __post_init__(self) -> None:
        rows, self.kept = self.rows, self.targets[0].kept
        self.in_sample = rows.split == "none"
        self.weight = rows.weight * self.kept
        self.scored = self.kept & (self.in_sample | (rows.fold != TRAIN_ONLY))
        self.group = np.maximum(rows.group, 0)
        self.n_groups = max(rows.n_groups, 1)
        if not self.scored.any() or not (self.in_sample or self._scored_groups() >= MIN_GROUPS):
            raise ProbekitError(
                f"The target {self.targets[0].name!r} leaves out so many rows that under ten "
                "groups remain. Use more rows, or a target that is defined more often."
            )
        self.spreads = {target.name: self._spread(target) for target in self.targets}
        widest = max(target.values.shape[1] for target in self.targets)
        count = min(_MAX_POINTS, max(1500, _MAX_POINT_VALUES // widest), int(self.scored.sum()))
        rng = np.random.default_rng([self.seed, 4])
        self.points = np.sort(rng.choice(np.flatnonzero(self.scored), count, replace=False))
        self._shuffles = [self._shuffle(rng) for _ in range(N_SHUFFLES)]

    def blocks(self, with_decoys: bool) -> list[Block]:
        blocks: list[Block] = []

        def add(target: Target, role: str, table: Floats, index: Ints | None = None) -> None:
            start = blocks[-1].columns.stop if blocks else 0
            columns = slice(start, start + table.shape[1])
            blocks.append(
                Block(target.name, role, columns, lambda p: table[p if index is None else index[p]])
            )

        for target in self.targets:
            add(target, "real", target.values)
        for target in self.targets if with_decoys else ():
            if target.name.startswith(RESTART):
                continue
            for shuffle in self._shuffles:
                add(target, "shuffled", target.values, shuffle)
            if self.identities is not None and target.name == "beliefs":
                shape = (N_SHUFFLES, self.identities.max() + 1, target.values.shape[1])
                for vectors in np.random.default_rng([self.seed, 5]).normal(size=shape):
                    add(target, "identity", vectors, self.identities)
        return blocks

    def _scored_groups(self) -> int:
        return len(np.unique(self.group[self.scored]))

    def _shuffle(self, rng: np.random.Generator) -> np.ndarray:
        index = np.arange(len(self.kept), dtype=np.int32)
        index[self.kept] = rng.permutation(index[self.kept])
        return index

    def _spread(self, target: Target) -> Spread:
        weight, position = self.weight * self.scored, self.rows.position
        mean = weight @ target.values / weight.sum()
        centred = target.values - mean
        squares = weight * (centred**2).sum(axis=1)
        if squares.sum() <= 1e-20 * weight.sum() * max(mean @ mean, 1e-250):
            raise ProbekitError(
                f"The target {target.name!r} is the same at every scored row, so there is nothing "
                "to read. Use a process or a target that varies with the tokens."
            )
        mass = np.bincount(position, weight)
        sums = np.array([np.bincount(position, weight * column) for column in centred.T])
        about_mean = np.bincount(position, squares)
        by_position = about_mean - (sums**2).sum(axis=0) / np.where(mass > 0, mass, 1)
        return Spread(
            by_group=np.bincount(self.group, squares, self.n_groups).astype(float),
            by_position=np.where(by_position > 1e-9 * about_mean, by_position, np.nan),
            scatter=(centred.T * weight) @ centred,
            weight=float(weight.sum()),
        )


RESTART = "\0restart "  # begins the name of a target that only checks another; no user's can


def group_by_rows(
    rows: Rows, targets: Sequence[Target], seed: int, identities: Ints | None
) -> list[Question]:
    alike: dict[bytes, list[Target]] = {}
    for target in targets:
        alike.setdefault(target.kept.tobytes(), []).append(target)
    return [Question(rows, members, seed, identities) for members in alike.values()]
