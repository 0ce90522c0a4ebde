"""Removes what a rival explains from a site and a target, by matching rows and by least squares.

Dimensions: n rows of one rival, d features, k coordinates or classes, G groups.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from probekit.arrays import Floats, Ints
from probekit.data.folds import MIN_GROUPS, N_FOLDS, deal
from probekit.evidence import context
from probekit.evidence.context import paired
from probekit.evidence.readouts.target_set import TargetSet
from probekit.evidence.statistics import NOTHING_LEFT
from probekit.evidence.targets import Target
from probekit.linear.conditional import Removal, held_out_errors
from probekit.seeds import Draws, generator

RivalName = int | str  # the size of a window, or a name

TOGETHER = "together"  # the linear function of the tokens, with a table of a short window
SHORT_WINDOW = 3
SAMPLE_ROWS = 8192  # each test costs as much as a probe of this many rows
_LEAST_FREEDOM = 30
_LARGE_CELL = 25  # rows, on average


@dataclass(frozen=True, eq=False)
class Remainder:
    """What a rival leaves of one target.

    Attributes:
        values: [n, k]
        baseline: Its sum of squares by group. [G]
        share: About what share of the target's variance that is.
        follows_belief: As in `Target`.
        has_faded: Whether a window leaves too little to test, without fixing the target outright.
    """

    values: Floats
    baseline: Floats
    share: float
    follows_belief: bool
    has_faded: bool = False

    @property
    def is_nothing(self) -> bool:
        return self.share <= 1 - NOTHING_LEFT


@dataclass(frozen=True, eq=False)
class Rival:
    """One rival, ready to be removed from any site.

    Attributes:
        rows: The rows that it is tested on, fold by fold. [n]
        group: Each one's unit for the jackknife. [n]
        remainders: What it leaves of each target that it is tested for.
        coverage: The share of the rows that could have a match and do.
        power: The independent rows that are left, as a share of those sampled.
        knows_position: Whether a window's rows were matched on their position too.
        is_stand_in: Whether only the rival's prediction of the target is removed, and not all that
            it explains of the site. A site can then fail against it, but not be cleared.
        is_approximate: Whether matched rows are only nearly alike.
    """

    name: RivalName
    rows: Ints
    group: Ints
    removal: Removal
    remainders: dict[str, Remainder]
    coverage: float
    power: float
    knows_position: bool = False
    is_stand_in: bool = False
    is_approximate: bool = False

    def is_fair(self, target: str, error: float) -> bool:
        """Return whether a site that leaves the share `error` can be asked to add to the rival.

        It cannot if the rival leaves nothing. Nor can it if a window leaves under a quarter of the
        site's own error, since a fading memory always has such a window.
        """
        left = self.remainders[target]
        if left.is_nothing or left.has_faded:
            return False
        if not isinstance(self.name, int) and self.name != TOGETHER:
            return True
        is_short = self.name in (TOGETHER, *range(SHORT_WINDOW + 1)) and not left.follows_belief
        return is_short or left.share >= error / 4

    def losses(self, x: np.ndarray, targets: Sequence[str]) -> dict[str, Floats]:
        """Return each target's held-out loss by group, from a site x [n, d] at `rows`."""
        values = [self.remainders[name].values for name in targets]
        edges = np.cumsum([0, *(v.shape[1] for v in values)])
        blocks = list(map(slice, edges[:-1], edges[1:]))
        errors = held_out_errors(self.removal(x), np.hstack(values), self.removal.folds, blocks)
        return dict(zip(targets, (_by_group(self.group, own) for own in errors.T), strict=True))


def _by_group(group: Ints, values: Floats) -> Floats:
    return np.asarray(np.bincount(group, values), float)


class Sample:
    """The scored rows of some targets, or a sample of them drawn by weight.

    In a test each of these rows counts once. Whether a site knows more than a rival does not depend
    on how often a row occurs, and a few heavy rows would take most of the test's power.
    """

    def __init__(self, targets: TargetSet) -> None:
        self.targets, rows = targets, targets.rows
        # Priority sampling (Duffield, Lund and Thorup 2007). All targets share the draws, so that
        # their samples overlap and few activations are kept.
        draws = 1 - generator(targets.seed, Draws.RIVAL_ROWS).random(len(rows))
        priority = targets.scored_weight / draws
        threshold = np.sort(priority)[-SAMPLE_ROWS - 1] if len(rows) > SAMPLE_ROWS else 0.0
        self.index = np.flatnonzero(priority > threshold)
        self.weight = np.maximum(rows.weight[self.index], threshold)
        self.position, self.fold = rows.position[self.index], rows.fold[self.index]
        self.group = np.unique(rows.group[self.index], return_inverse=True)[1]
        if len(np.unique(self.fold)) < N_FOLDS:  # a label with gaps may miss a fold
            self.fold = deal(self.group, targets.seed)
        # Matching makes a fold's groups dependent. With few, the jackknife leaves out whole folds.
        if self.group.max() + 1 < 4 * N_FOLDS:
            self.group = self.fold
        # A speaker's or a game's rows may share more than their tokens, so they are never parted.
        self.keeps_groups = rows.split == "groups"

    def __len__(self) -> int:
        return len(self.index)

    @cached_property
    def inputs(self) -> Ints:
        return context.inputs(self.targets.rows)[self.index]

    def has_match(self, cell: Ints) -> np.ndarray:
        """Return which rows share their cell with a row that had another input."""
        distinct = np.unique(paired(cell, self.inputs), return_index=True)[1]
        return np.asarray(np.bincount(cell[distinct])[cell] > 1)

    def count_matched(self, cell: Ints) -> int:
        """Return how many rows a rival with these cells could be tested on."""
        return int(self.has_match(paired(cell, self.fold) if self.keeps_groups else cell).sum())

    def rival(
        self,
        name: RivalName,
        cell: Ints,
        columns: Floats | None = None,
        *,
        targets: Sequence[Target] | None = None,
        eligible: np.ndarray | None = None,
        knows_position: bool = False,
        in_one_fit: bool = False,
    ) -> Rival | None:
        """Match the rows that share a cell, and fit the columns. None if too little is left.

        `eligible` marks the rows that could have a match. The rival fixes the target at the others.
        """
        matched, within_fold = self.has_match(cell), paired(cell, self.fold)
        n_columns = 0 if columns is None or in_one_fit else columns.shape[1]
        taken = len(np.unique(within_fold[matched])) + N_FOLDS * n_columns
        n_cells, fold, group = len(np.unique(cell[matched])), self.fold, self.group
        if taken <= matched.sum() / 2 or n_cells < 2 * MIN_GROUPS or self.keeps_groups:
            # A large cell may span the folds, since its mean tells next to nothing of any one row.
            if matched.sum() < _LARGE_CELL * n_cells:
                cell, matched = within_fold, self.has_match(within_fold)
        else:  # splitting cells this small among the folds would lose most matches
            group = np.cumsum(np.bincount(cell, matched) > 0, dtype=np.int64)[cell]
            fold = deal(group, self.targets.seed)
        kept = np.flatnonzero(matched)
        kept = kept[np.argsort(fold[kept], kind="stable")]
        if len(np.unique(fold[kept])) < 3:
            return None
        weight, rows = self.weight[kept], self.index[kept]
        columns = None if columns is None else columns[kept]
        removal = Removal(cell[kept], fold[kept], columns, in_one_fit)
        if removal.freedom < _LEAST_FREEDOM:
            return None
        group = np.unique(group[kept], return_inverse=True)[1]
        eligible = np.full(len(self), True) if eligible is None else eligible | matched
        # Scale up to all eligible rows, and correct for the degrees of freedom that the fit used.
        scale = self.weight[eligible].sum() / weight.sum() * len(kept) / removal.freedom

        def remainder(target: Target) -> Remainder:
            whole = target.expected(self.index)
            variance = self.weight @ (whole - np.average(whole, 0, self.weight)) ** 2
            values = removal(whole[kept])
            squares = np.einsum("nk,nk->n", values, values)
            share = scale * (weight @ squares) / (variance.sum() or 1.0)
            return Remainder(values, _by_group(group, squares), share, target.follows_belief)

        remainders = {t.name: remainder(t) for t in targets or self.targets.targets}
        coverage, power = len(kept) / eligible.sum(), removal.freedom / len(self)
        return Rival(name, rows, group, removal, remainders, coverage, power, knows_position)
