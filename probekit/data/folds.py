"""Groups of rows that are held out together, and the folds that they are dealt into."""

from typing import Any

import numpy as np

from probekit.arrays import Floats, Ints, to_numpy
from probekit.errors import ProbekitError

N_FOLDS = 5
TRAIN_ONLY = -1
MIN_GROUPS = 10
WANTED_GROUPS = 50
_GAP = 32  # rows dropped between blocks: twice what the history control looks back


def subtree_depth(distinct: Ints) -> int | None:
    """Return the shortest prefix length that gives enough groups, or None if none does.

    `distinct` has the number of different prefixes at each position.
    """
    counts = distinct[: max(1, 2 * len(distinct) // 3)]
    enough = np.flatnonzero(counts >= WANTED_GROUPS)
    # The last maximum: for one length that is the deepest allowed, while ragged data thins out.
    depth = 1 + int(enough[0] if len(enough) else len(counts) - 1 - counts[::-1].argmax())
    return depth if counts[depth - 1] >= MIN_GROUPS else None


def subtree_groups(sequence: Ints, position: Ints, tokens: Ints, offsets: Ints, depth: int) -> Ints:
    """Group the rows that begin with the same `depth` tokens. Shorter rows are only trained on."""
    reaching = np.flatnonzero(np.diff(offsets) >= depth)
    roots = tokens[offsets[reaching, None] + np.arange(depth)]
    subtree = np.full(len(offsets) - 1, TRAIN_ONLY)
    subtree[reaching] = np.unique(roots, axis=0, return_inverse=True)[1].ravel()
    return np.where(position >= depth - 1, subtree[sequence], TRAIN_ONLY)


def split_heavy_subtrees(
    group: Ints, weight: Floats, position: Ints, start: Ints, tokens: Ints
) -> Ints:
    """Split each subtree that outweighs a fold by its next token. Its root then only trains.

    A process that often repeats itself has such a subtree, and every interval would rest on it.
    `start` is where each row's sequence begins in `tokens`.
    """
    group = group.copy()
    while True:
        is_grouped = group != TRAIN_ONLY
        weights = np.bincount(group[is_grouped], weight[is_grouped])
        heavy = np.flatnonzero(group == weights.argmax())
        root = position[heavy].min()
        below = heavy[position[heavy] > root]
        if weights.max() <= weights.sum() / N_FOLDS or not len(below):
            group[is_grouped] = np.unique(group[is_grouped], return_inverse=True)[1]
            return group
        group[heavy] = TRAIN_ONLY
        group[below] = len(weights) + tokens[start[below] + root + 1]


def block_groups(sequence: Ints, position: Ints) -> tuple[Ints, np.ndarray] | None:
    """Group the rows of a few long sequences into blocks, with a gap between neighbours.

    Returns each row's block and whether the row is outside the gaps, or None if blocks are too few.
    """
    span = max(3 * _GAP, len(position) // WANTED_GROUPS)
    kept = position % span < span - _GAP
    block = sequence * (position.max() // span + 1) + position // span
    names, group = np.unique(block[kept], return_inverse=True)
    if len(names) < MIN_GROUPS or position.max() < span:
        return None
    groups = np.full(len(position), TRAIN_ONLY)
    groups[kept] = group
    return groups, kept


def numbered_groups(groups: Any, count: int, of: str = "rows") -> Ints:
    """Turn the user's names for the groups of `count` rows or sequences into numbers from 0."""
    names = to_numpy(groups)
    if names.shape != (count,):
        raise ProbekitError(
            f"groups must hold one label for each of {count:,} {of}, but its shape is "
            f"{list(names.shape)}."
        )
    return np.unique(names.astype(str) if names.dtype == object else names, return_inverse=True)[1]


def deal(group: Ints, seed: int, n_folds: int = N_FOLDS) -> Ints:
    """Deal the groups into folds at random, and return each row's fold."""
    fold_of_group = np.random.default_rng(seed).permutation(group.max() + 1) % n_folds
    return np.append(fold_of_group, TRAIN_ONLY)[group]  # TRAIN_ONLY, as an index, is the last
