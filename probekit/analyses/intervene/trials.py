"""Where a target is edited, what it is steered to, and which tokens follow each edit.

Dimensions: R rows, n trials, p prefixes in a pool, k positions in a window, c coordinates or
classes, S states, H later tokens, O outputs.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from probekit.arrays import Floats, Ints
from probekit.data.folds import MIN_GROUPS, TRAIN_ONLY
from probekit.data.prefixes import prefix_ids
from probekit.data.rows import Rows
from probekit.errors import ProbekitError, require_int
from probekit.evidence.dataset import Dataset
from probekit.evidence.named_targets import UNEXPLAINED
from probekit.evidence.targets import Target
from probekit.processes.process import Process

_SAME = 1e-9
_POOL = 512  # prefixes at one position, from which a donor is taken
_POSSIBLE = 1e-9  # below this, a token's probability may be a 0 with rounding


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

    @property
    def tolerance(self) -> float:
        """Values that are nearer than this are the same."""
        is_of_belief = self.of_process in ("beliefs", UNEXPLAINED)
        return _SAME if is_of_belief else _SAME * float(np.abs(self.values).max())

    def trains(self, fold: int) -> np.ndarray:
        """Return which rows [R] the edits made in a fold are fitted on."""
        return self.fitted & ((self.fold != fold) | (fold == TRAIN_ONLY))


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
    """Return what the probe reads: each target that can be held out, where it is edited."""
    rows, request = dataset.rows, replace(dataset.request, is_scored=True)
    # A labelled row without a group may repeat a held-out prefix, so it must not train the probe.
    usable = (rows.group != TRAIN_ONLY) | (not request.is_by_position)
    kept = {own.name: own.chosen & usable for own in edited if own.is_held_out}
    targets = [replace(t, kept=kept[t.name]) for t in dataset.targets if t.name in kept]
    restarts = [replace(t, kept=kept["beliefs"]) for t in dataset.restarts if "beliefs" in kept]
    return replace(dataset, request=request, targets=targets, restarts=restarts)


class Windows:
    """Finds the rows at the last k positions of any row's prefix.

    Attributes:
        row_at: The row of each of `rows.tokens`, or -1 if it has none.
    """

    def __init__(self, dataset: Dataset, size: int) -> None:
        self.rows, self.size = dataset.rows, size
        self.row_at = np.full(len(self.rows.tokens), -1)
        if dataset.request.is_by_position:
            self.row_at[self.rows.cell] = np.arange(len(self.rows))
        else:  # a prefix that sequences share is a row of only one of them
            prefix = prefix_ids(self.rows.tokens, self.rows.offsets)
            self.row_at[prefix[self.rows.cell]] = np.arange(len(self.rows))
            self.row_at = self.row_at[prefix]

    def ending_at(self, last: Ints, target: EditedTarget) -> Ints:
        """Return the rows [n, k] in order, with -1 before the start and where there is no value."""
        back = np.arange(self.size)[::-1]
        exists = back <= self.rows.position[last, None]
        found = self.row_at[self.rows.cell[last, None] - back * exists]
        return np.where(exists & (found >= 0) & target.fitted[found], found, -1)


@dataclass(frozen=True, eq=False)
class Donors:
    """For each trial, another prefix of the same length, whose value the target is steered to.

    Attributes:
        rows: Those of the donors. [n]
        beliefs: What the ideal observer would hold after the edit. [n, S]
        moves: What the edit adds to the target. [n, k, c]
        known: Where both prefixes have a value. [n, k]
        is_reached: False where the edit stops at a belief other than the donor's. [n]
    """

    rows: Ints
    beliefs: Floats
    moves: Floats
    known: np.ndarray
    is_reached: np.ndarray

    @property
    def differ(self) -> np.ndarray:
        """False where no donor with another value was found. [n]"""
        return np.asarray(self.moves[:, -1].any(axis=1))


def choose_donors(
    process: Process | None,
    target: EditedTarget,
    windows: Windows,
    chosen: Ints,
    rng: np.random.Generator,
) -> tuple[Donors, Donors]:
    """Return each trial's donor and, as a control, a prefix whose value is not the donor's."""
    donors = _unlike(process, target, windows.rows, chosen, rng)
    others = _unlike(process, target, windows.rows, donors, rng)
    first, second = (_towards(process, target, windows, chosen, to) for to in (donors, others))
    return first, second


def _unlike(
    process: Process | None, target: EditedTarget, rows: Rows, given: Ints, rng: np.random.Generator
) -> Ints:
    """For each of some rows [n], return one at the same position that has another value."""
    found, tolerance = np.empty_like(given), target.tolerance
    for position in np.unique(rows.position[given]):
        here = rows.position[given] == position
        own, pool = given[here], rows.draw(target.fitted & (rows.position == position), _POOL, rng)
        differs = cdist(target.steered[own], target.steered[pool], "chebyshev") > tolerance
        best = _preferring(np.full(differs.shape, True), differs)
        if process is not None and target.of_process == UNEXPLAINED:
            ideal = process.ideal_from(rows.beliefs[own]), process.ideal_from(rows.beliefs[pool])
            best = _preferring(best, cdist(*ideal, "chebyshev") < _SAME)
        # A donor that the edit was fitted on would lend it some of its own activations.
        best = _preferring(best, target.fold[own, None] == target.fold[pool])
        if target.of_process not in ("beliefs", UNEXPLAINED):
            purity = best * _change_for_what_else_changes(target.values, rows, own, pool)
            best = _preferring(best, purity > 0.75 * purity.max(axis=1, keepdims=True))
        found[here] = pool[(best + rng.random(best.shape)).argmax(axis=1)]
    return found


def _preferring(candidates: np.ndarray, preferred: np.ndarray) -> np.ndarray:
    """Keep each trial's preferred candidates [n, p], or all of them if it has none."""
    both = candidates & preferred
    return np.where(both.any(axis=1, keepdims=True), both, candidates)


def _change_for_what_else_changes(values: Floats, rows: Rows, own: Ints, pool: Ints) -> Floats:
    """Return how far each donor changes the target, over how much else it changes. [n, p]

    An edit of the target alone cannot make up for any other difference. That is measured in the
    part of the belief which the target does not explain, or without a process in tokens.
    """
    if rows.beliefs.shape[1]:
        x, y = (a[pool] - a[pool].mean(axis=0) for a in (values, rows.beliefs))
        explained = np.linalg.lstsq(x, y, rcond=1e-7)[0]
        rest = (rows.beliefs[some] - values[some] @ explained for some in (own, pool))
        other = cdist(*rest) + 0.05 * np.linalg.norm(y, axis=1).mean()
    else:
        other = cdist(rows.prefixes(own), rows.prefixes(pool), "hamming")
    return np.asarray(cdist(values[own], values[pool]) / np.where(other > 0, other, np.inf))


def _towards(
    process: Process | None, target: EditedTarget, windows: Windows, chosen: Ints, donors: Ints
) -> Donors:
    mine, theirs = windows.ending_at(chosen, target), windows.ending_at(donors, target)
    known = (mine >= 0) & (theirs >= 0)
    moves = (target.values[theirs] - target.values[mine]) * known[..., None]
    own, beliefs = windows.rows.beliefs[chosen], windows.rows.beliefs[donors]
    is_reached = np.full(len(chosen), True)
    if process is not None and target.of_process == UNEXPLAINED:
        # Where the donor's next prediction is another, go as far its way as the simplex allows.
        # Off the simplex, nothing says whether a point between two states is a state.
        is_reached = abs(process.ideal_from(own) - process.ideal_from(beliefs)).max(1) < _SAME
        last = moves[:, -1]
        room = np.divide(own, -last, out=np.ones_like(last), where=last < -_SAME).min(axis=1)
        moves *= np.where(is_reached, 1.0, room.clip(max=1) * process.on_simplex)[:, None, None]
        partway = (own + moves[:, -1]).clip(min=0) if process.on_simplex else own
        beliefs = np.where(is_reached[:, None], beliefs, partway)
        moves[:, -1] = beliefs - own
    moves[np.abs(moves[:, -1]).max(axis=1) <= target.tolerance] = 0
    return Donors(donors, beliefs, moves, known, is_reached)


@dataclass(frozen=True, eq=False)
class Trials:
    """Prefixes to edit, and the tokens after them.

    Attributes:
        rows: Those of the prefixes. [n]
        continuation: The tokens that follow. [n, H]
        counted: Which predictions are compared: the next, and one after each token. [n, 1 + H]
        ideal: What the edit should make those. None without a process. [n, 1 + H, O]
        own: The same for the prefix as it is.
    """

    rows: Ints
    continuation: Ints
    counted: np.ndarray
    ideal: Floats | None = None
    own: Floats | None = None


def make_trials(
    process: Process | None,
    rows: Rows,
    chosen: Ints,
    donors: Donors | None,
    horizon: int,
    rng: np.random.Generator,
) -> Trials:
    """Continue each prefix as from its donor's belief, or with None as from its own.

    Only tokens that are possible from both beliefs are drawn, and a trial ends where there is none.
    Otherwise the model would be judged on a sequence that its process never makes. Without a
    process, each prefix goes on as it does in the data.
    """
    alive = np.full(len(chosen), True) if donors is None else donors.differ
    if process is None:
        cells = rows.cell[chosen, None] + np.arange(horizon + 1)
        last = rows.offsets[rows.sequence[chosen] + 1, None] - 1
        later = rows.tokens[np.minimum(cells, last)][:, 1:]
        return Trials(chosen, later, (cells <= last) & alive[:, None])

    own = rows.beliefs[chosen]
    beliefs = np.stack([own if donors is None else donors.beliefs, own])
    continuation = np.zeros((len(own), horizon), np.int64)
    predictions, counted = [process.ideal_from(beliefs).copy()], [alive]
    for lag in range(horizon):
        chances = process.next_token_from(beliefs)
        shared = np.where((chances > _POSSIBLE).all(axis=0), chances[0], 0.0)
        alive = alive & shared.any(axis=1) & (rows.position[chosen] + lag + 1 < rows.length)
        if alive.any():
            tokens = rng.multinomial(1, shared[alive] / shared[alive].sum(axis=1, keepdims=True))
            continuation[alive, lag] = tokens.argmax(axis=1)
            for held in beliefs:
                held[alive] = process.beliefs(continuation[alive, lag, None], held[alive])[:, 0]
        predictions.append(process.ideal_from(beliefs).copy())
        counted.append(alive)
    ideal, from_own = np.stack(predictions, axis=2).clip(min=0)
    return Trials(chosen, continuation, np.stack(counted, axis=1), ideal, from_own)


def trial_groups(rows: Rows, chosen: Ints) -> Ints:
    """Number the trials' independent units, over which intervals are taken.

    A process's prefixes are drawn independently. The user's data is only a sample, whose units are
    its sequences, or its groups of them.
    """
    if rows.source != "data":
        return np.arange(len(chosen))
    units = rows.group if rows.split in ("groups", "blocks") else rows.sequence
    return np.unique(units[chosen], return_inverse=True)[1]
