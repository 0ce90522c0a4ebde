"""At which rows a target is edited, and on which its edits are fitted.

Dimensions: R rows, n trials, k positions in a window, c coordinates or classes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from probekit.arrays import Floats, Ints
from probekit.data.folds import MIN_GROUPS, TRAIN_ONLY
from probekit.data.prefixes import prefix_ids
from probekit.data.rows import Rows
from probekit.errors import ProbekitError, require_int
from probekit.evidence.dataset import Dataset
from probekit.evidence.named_targets import UNEXPLAINED
from probekit.evidence.targets import Target


@dataclass(frozen=True, eq=False)
class EditedTarget:
    """A target, with the rows that its edits use.

    Attributes:
        of_process: The process's own name for it, unless it is a function or a label.
        values: What is erased. Classes are one-hot. [R, c]
        steered: What steering moves: the same, or the belief for a part of it. [R, c]
        fitted: The rows that the edits are fitted on: all that a window can cover. [R]
        chosen: The rows at the positions asked for. [R]
        editable: Those of them where a trial may be made. [R]
        fold: TRAIN_ONLY where a row cannot be held out. [R]
    """

    name: str
    of_process: str | None
    values: Floats
    steered: Floats
    fitted: np.ndarray
    chosen: np.ndarray
    editable: np.ndarray
    fold: Ints

    @property
    def is_held_out(self) -> bool:
        return bool((self.fold != TRAIN_ONLY).any())


def edited_target(
    target: Target, dataset: Dataset, positions: Sequence[int] | None, window: int
) -> EditedTarget:
    rows = dataset.rows
    values = np.eye(target.width)[target.values] if target.is_classes else target.values
    chosen = fitted = target.kept
    if positions is not None:
        chosen = target.kept & np.isin(rows.position, positions)
        covered = np.subtract.outer(positions, np.arange(window))
        fitted = target.kept & np.isin(rows.position, covered)
    _require_variation(target, values[chosen], rows)

    has_groups = len(np.unique(rows.group[chosen & (rows.fold != TRAIN_ONLY)])) >= MIN_GROUPS
    fold = rows.fold if has_groups else np.full(len(rows), TRAIN_ONLY)
    held_out = chosen & (fold != TRAIN_ONLY)
    has_gaps = dataset.request.is_by_position and len(rows) < len(rows.tokens)
    if positions is not None or has_gaps or not target.kept.all() or not has_groups:
        # The user has said where to edit, so a position too early to hold out is edited too.
        editable = held_out | (chosen & ~np.isin(rows.position, rows.position[held_out]))
    else:
        with_later_token = held_out & (rows.position < rows.length - 1)
        editable = with_later_token if with_later_token.any() else held_out
    spec = dataset.request.specs.get(target.name)
    named = spec if isinstance(spec, str) else None
    steered = rows.beliefs if named == UNEXPLAINED else values
    return EditedTarget(target.name, named, values, steered, fitted, chosen, editable, fold)


def _require_variation(target: Target, values: Floats, rows: Rows) -> None:
    if not len(values):
        known = np.unique(rows.position[target.kept]).tolist()
        listed = ", ".join(map(str, known[:12])) + ", ..." * (len(known) > 12)
        raise ProbekitError(
            f"The target {target.name!r} has no value at any position to be edited. "
            + (f"It has one at {listed}, counting from 0." if known else "It is NaN everywhere.")
        )
    if np.ptp(values, axis=0).max() <= 1e-10 * np.abs(values).max():
        raise ProbekitError(
            f"The target {target.name!r} is the same at every position to be edited, so there is "
            "nothing to erase or steer. Choose positions where it varies with the tokens."
        )


def checked_positions(positions: Any, length: int) -> list[int] | None:
    if positions is None:
        return None
    listed = np.ravel(np.array(positions, object)).tolist()
    if not listed:
        raise ProbekitError("positions is empty. Name at least one, or leave it out.")
    return sorted({require_int("A position, counted from 0,", p, 0, length - 1) for p in listed})


def probed_dataset(dataset: Dataset, edited: Sequence[EditedTarget]) -> Dataset:
    """For the probe: each target that can be held out, at the positions where it is edited."""
    rows, request = dataset.rows, replace(dataset.request, is_scored=True)
    # A labelled row without a group may repeat a held-out prefix, so it must not train the probe.
    usable = (rows.group != TRAIN_ONLY) | (not request.is_by_position)
    kept = {own.name: own.chosen & usable for own in edited if own.is_held_out}
    targets = [replace(t, kept=kept[t.name]) for t in dataset.targets if t.name in kept]
    restarts = [replace(t, kept=kept["beliefs"]) for t in dataset.restarts if "beliefs" in kept]
    return replace(dataset, request=request, targets=targets, restarts=restarts)


class Windows:
    """Finds the rows at the last k positions of any row's prefix."""

    def __init__(self, dataset: Dataset, size: int) -> None:
        self.rows, self.size = dataset.rows, size
        self._row_at = np.full(len(self.rows.tokens), -1)
        if size == 1 or dataset.request.is_by_position:
            self._row_at[self.rows.cell] = np.arange(len(self.rows))
        else:  # a prefix that sequences share is a row of only one of them
            prefix = prefix_ids(self.rows.tokens, self.rows.offsets)
            self._row_at[prefix[self.rows.cell]] = np.arange(len(self.rows))
            self._row_at = self._row_at[prefix]

    def ending_at(self, last: Ints, target: EditedTarget) -> Ints:
        """The rows [n, k] in order, and -1 before the start or where the target has no value."""
        back = np.arange(self.size)[::-1]
        exists = back <= self.rows.position[last, None]
        found = self._row_at[self.rows.cell[last, None] - back * exists]
        return np.where(exists & (found >= 0) & target.fitted[found], found, -1)
