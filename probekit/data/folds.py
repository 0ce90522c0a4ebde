"""Groups of rows that are held out together, and the folds that they are dealt into."""

import numpy as np

from probekit.arrays import Ints

N_FOLDS = 5
TRAIN_ONLY = -1
MIN_GROUPS = 10
_WANTED_GROUPS = 50
_GAP = 32  # rows dropped between blocks: twice what the history control looks back


def subtree_groups(sequence: Ints, position: Ints, tokens: Ints, offsets: Ints) -> Ints | None:
    """Each row's subtree, at the shallowest depth with enough of them. None if too few."""
    counts = np.bincount(position)  # rows are distinct prefixes
    counts = counts[: max(1, 2 * len(counts) // 3)]
    enough = np.flatnonzero(counts >= _WANTED_GROUPS)
    # The last maximum: for one length that is the deepest allowed, while ragged data thins out.
    depth = 1 + (enough[0] if len(enough) else len(counts) - 1 - counts[::-1].argmax())
    if counts[depth - 1] < MIN_GROUPS:
        return None
    reaching = np.flatnonzero(np.diff(offsets) >= depth)
    roots = tokens[offsets[reaching, None] + np.arange(depth)]
    subtree = np.full(len(offsets) - 1, TRAIN_ONLY)
    subtree[reaching] = np.unique(roots, axis=0, return_inverse=True)[1].ravel()
    return np.where(position >= depth - 1, subtree[sequence], TRAIN_ONLY)


def block_groups(sequence: Ints, position: Ints) -> tuple[Ints, np.ndarray] | None:
    """For a few long sequences: each row's contiguous block, and which rows are not in a gap."""
    span = max(3 * _GAP, len(position) // _WANTED_GROUPS)
    kept = position % span < span - _GAP
    block = sequence * (position.max() // span + 1) + position // span
    names, group = np.unique(block[kept], return_inverse=True)
    if len(names) < MIN_GROUPS or position.max() < span:
        return None
    groups = np.full(len(position), TRAIN_ONLY)
    groups[kept] = group
    return groups, kept


def deal(group: Ints, seed: int) -> Ints:
    fold_of_group = np.random.default_rng(seed).permutation(group.max() + 1) % N_FOLDS
    return np.where(group == TRAIN_ONLY, TRAIN_ONLY, fold_of_group[group])
