"""Rows and folds for labels that the user gives position by position.

Equal prefixes may carry different labels, so each position is a row of its own. No fold may then
split a group or a prefix.
"""

from dataclasses import replace

import numpy as np

from probekit.arrays import Ints
from probekit.data.folds import (
    MIN_GROUPS,
    N_FOLDS,
    TRAIN_ONLY,
    WANTED_GROUPS,
    block_groups,
    subtree_depth,
    subtree_groups,
)
from probekit.data.prefixes import prefix_ids
from probekit.data.rows import Rows
from probekit.errors import ProbekitError
from probekit.seeds import Draws, generator

_WHY_LEFT_OUT = {
    "groups": "share their prefix with another group, which keeps it",
    "blocks": "lie between blocks",
    "subtrees": "are too early to tell groups apart",
}


def split_labelled(
    rows: Rows, labelled: np.ndarray, group: Ints | None, seed: int
) -> tuple[np.ndarray, Rows]:
    """Return which of the `labelled` rows can be used, and those rows dealt into folds.

    `labelled` and the user's `group` have an entry for each row.
    """
    kept, group, split = _grouped(rows, labelled, group, seed)
    reason = _WHY_LEFT_OUT[split]
    names, numbers = np.unique(group[kept], return_inverse=True)
    dropped = int(labelled.sum() - kept.sum())
    if len(names) < MIN_GROUPS:
        raise ProbekitError(
            f"The {labelled.sum():,} labelled rows fall in {len(names)} group"
            f"{'s' * (len(names) != 1)}, and {N_FOLDS} folds need at least {MIN_GROUPS}. "
            + (f"{dropped:,} rows {reason}. " if dropped else "")
            + (_cure(rows) if split == "subtrees" else "Use more sequences, or finer groups.")
        )
    note = f"{dropped:,} of {labelled.sum():,} labelled rows were left out: they {reason}."
    is_noted = dropped > labelled.sum() * (0.1 if rows.source == "data" else 0.5)
    rows = replace(rows, notes=(*rows.notes, note)) if is_noted else rows
    return kept, rows.where(kept).with_groups(numbers, split, seed)


def every_labelled(rows: Rows, labelled: np.ndarray, group: Ints | None, seed: int) -> Rows:
    """Deal all labelled rows into folds. One that cannot be held out is only trained on."""
    kept, group, split = _grouped(rows, labelled, group, seed)
    numbers = np.full(len(rows), TRAIN_ONLY)
    numbers[kept] = np.unique(group[kept], return_inverse=True)[1]
    return rows.where(labelled).with_groups(numbers[labelled], split, seed)


def _grouped(
    rows: Rows, labelled: np.ndarray, group: Ints | None, seed: int
) -> tuple[np.ndarray, Ints, str]:
    """Return which labelled rows can be held out, each row's group, and the name of the split."""
    if group is not None:
        return labelled & _owns_its_prefix(rows, labelled, group, seed), group, "groups"
    group, split = _default_groups(rows)
    return labelled & (group != TRAIN_ONLY), group, split


def _default_groups(rows: Rows) -> tuple[Ints, str]:
    """Group the sequences that begin alike. A row from before they part is in no group."""
    if not rows.is_causal:  # a shared beginning no longer means shared activations
        return prefix_ids(rows.tokens, rows.offsets)[rows.last_seen], "groups"
    is_first = prefix_ids(rows.tokens, rows.offsets)[rows.cell] == rows.cell
    distinct = np.bincount(rows.position[is_first])
    if depth := subtree_depth(distinct):
        # Rows before this depth are lost, so it is not worth going deeper for a few more groups.
        enough = max(min(WANTED_GROUPS, 0.8 * distinct[depth - 1]), MIN_GROUPS)
        depth = 1 + int((distinct >= enough).argmax())
        groups = subtree_groups(rows.sequence, rows.position, rows.tokens, rows.offsets, depth)
        return groups, "subtrees"
    if blocks := block_groups(rows.sequence, rows.position):
        return blocks[0], "blocks"
    raise ProbekitError(
        f"There are {len(rows.origin):,} sequences, and two thirds of the way through them at most "
        f"{distinct[: max(1, 2 * len(distinct) // 3)].max()} differ. {N_FOLDS} folds need at least "
        f"{MIN_GROUPS} groups. {_cure(rows)}"
    )


def _cure(rows: Rows) -> str:
    if rows.source != "data" or len(rows.origin) < MIN_GROUPS:
        return "Use more sequences."
    return "If they share a template, name each sequence as groups=; if not, use more sequences."


def _owns_its_prefix(rows: Rows, labelled: np.ndarray, group: Ints, seed: int) -> np.ndarray:
    """Give each shared prefix to one of its groups at random, and return which rows are kept."""
    if rows.length == 1:  # a row's own token is not its whole prefix
        return np.full(len(rows), True)
    prefix = prefix_ids(rows.tokens, rows.offsets)[rows.last_seen]
    order = generator(seed, Draws.SHARED_PREFIXES).permutation(np.flatnonzero(labelled))
    owner = np.full(len(rows.tokens), TRAIN_ONLY)
    owner[prefix[order]] = group[order]
    return np.asarray(owner[prefix] == group)
