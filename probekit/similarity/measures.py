"""Measures of how alike two representations of the same rows are.

Each takes X [n, d] and Y [n, e] as arrays, memory maps or tensors, and `weights` [n].
"""

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import pdist, squareform

from probekit.arrays import Floats
from probekit.data.folds import MIN_GROUPS, N_FOLDS, deal, numbered_groups
from probekit.errors import ProbekitError, notify, require_int, require_number
from probekit.linear.cross_validation import FoldMoments, cross_validate
from probekit.linear.moments import Moments
from probekit.similarity.covariances import GULP_PENALTY, Pair, Representation
from probekit.similarity.paired_rows import PairedRows, effective_rows, weighted_sample

IGNORES: Mapping[str, tuple[str, ...]] = MappingProxyType(
    {
        "cka": ("shift", "rotation", "overall scale"),
        "cca": ("shift", "rotation", "overall scale", "coordinate scale", "invertible map"),
        "gulp": ("shift", "rotation"),
        "procrustes": ("shift", "rotation"),
        "shape_angle": ("shift", "rotation", "overall scale"),
        "svd_distance": ("shift", "overall scale", "coordinate scale"),
        "rsa": ("shift", "rotation", "overall scale"),
        "predictivity": ("shift", "rotation", "overall scale"),
    }
)
"""For each measure, the changes to either representation that leave it as it was."""

ROWS_PER_DIMENSION = 10  # with fewer, unrelated representations have a CCA of 0.25 or more
_HIGH_CHANCE = 0.2


def cka(
    X: ArrayLike, Y: ArrayLike, debiased: bool = False, *, weights: ArrayLike | None = None
) -> float:
    """Linear centred kernel alignment, from 0 to 1. Ignores shift, rotation and overall scale.

    Args:
        X: [rows, features]
        Y: [rows, features], of any width.
        debiased: Use the unbiased HSIC estimator, which averages 0 on unrelated representations
            however few the rows. It can be negative.
        weights: How much each row counts.
    """
    rows = PairedRows(X, Y, weights).narrowed()
    pair = _pair(rows)
    if debiased:
        return _debiased_cka(rows, pair)
    norms = np.linalg.norm(pair.unit[0]) * np.linalg.norm(pair.unit[1])
    n = effective_rows(rows.weights)
    chance = min(1.0, 1 / (n * norms))
    if chance > _HIGH_CHANCE:
        notify(
            f"With {n:,.0f} effective rows, unrelated representations like these have a CKA of "
            f"about {chance:.2f}. Use more rows, or debiased=True."
        )
    return pair.cka()


def cca(
    X: ArrayLike, Y: ArrayLike, *, squared: bool = False, weights: ArrayLike | None = None
) -> float:
    """The mean canonical correlation, from 0 to 1. Ignores any invertible affine map.

    The mean is over as many directions as the lower of the two ranks.

    Args:
        X: [rows, features]
        Y: [rows, features], of any width.
        squared: Average the squared correlations instead.
        weights: How much each row counts.
    """
    rows = PairedRows(X, Y, weights)
    pair = _pair(rows)
    ranks = pair.x.rank, pair.y.rank
    if not pair.has_enough_rows(len(rows.used)):
        raise ProbekitError(
            f"{len(rows.used):,} rows are too few for representations of rank {ranks[0]} and "
            f"{ranks[1]}: canonical correlations of 1 would be found for any pair. Use at least "
            f"{ROWS_PER_DIMENSION * max(rows.widths):,} rows, or cka(X, Y, debiased=True)."
        )
    n = effective_rows(np.bincount(rows.repeats(), rows.weights[rows.used]))
    if n < ROWS_PER_DIMENSION * max(ranks):
        notify(
            f"There are only {n:,.0f} effective distinct rows for a rank of {max(ranks)}, so "
            f"unrelated representations have a CCA near {min(1, max(ranks) / n) ** 0.5:.1f}. "
            "Use more rows, and compare with the score of shuffled rows."
        )
    return float((pair.correlations**2).mean()) if squared else pair.cca()


def gulp(
    X: ArrayLike, Y: ArrayLike, *, penalty: float = GULP_PENALTY, weights: ArrayLike | None = None
) -> float:
    """How differently ridge readouts from X and Y can predict. A metric; ignores shift, rotation.

    Args:
        X: [rows, features]
        Y: [rows, features], of any width.
        penalty: The ridge penalty, in the units of the features' variance.
        weights: How much each row counts.
    """
    penalty = require_number("penalty", penalty)
    return _flagged_pair(PairedRows(X, Y, weights)).gulp(penalty)


def procrustes(X: ArrayLike, Y: ArrayLike, *, weights: ArrayLike | None = None) -> float:
    """The root mean square distance between rows, at the best shift and rotation. A metric.

    It equals the Bures distance between the two linear kernels, and is in the features' units.
    """
    return _flagged_pair(PairedRows(X, Y, weights)).procrustes()


def shape_angle(X: ArrayLike, Y: ArrayLike, *, weights: ArrayLike | None = None) -> float:
    """The angle, from 0 to π/2, at the best shift, rotation and overall scale. A metric."""
    return _flagged_pair(PairedRows(X, Y, weights)).shape_angle()


def svd_distance(X: ArrayLike, Y: ArrayLike, *, weights: ArrayLike | None = None) -> float:
    """d_SVD: 1 minus the mean singular value of the cross-correlation, from 0 to 1.

    Ignores shift and the scale of each coordinate. The widths must be equal.
    """
    rows = PairedRows(X, Y, weights)
    if rows.widths[0] != rows.widths[1]:
        raise ProbekitError(
            f"svd_distance needs equal widths, got {rows.widths[0]} and {rows.widths[1]}. "
            "Use cca, which takes any."
        )
    pair = _flagged_pair(rows)
    for name, side in zip(rows.names, (pair.x, pair.y), strict=True):
        if not side.varies.all():
            raise ProbekitError(
                f"Column {side.varies.argmin()} of {name} is constant, so it cannot be "
                "standardised. Drop it and one of the other array's, or use cca."
            )
    return pair.svd_distance()


def rsa(
    X: ArrayLike,
    Y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    max_rows: int = 2000,
    seed: int = 0,
) -> float:
    """The Pearson correlation of the Euclidean distances between rows, from -1 to 1.

    Ignores shift, rotation and overall scale.

    Args:
        X: [rows, features]
        Y: [rows, features], of any width.
        weights: How much each row counts. A pair counts as the product of its two.
        max_rows: Of more rows, a sample of this many is used. At most 10,000.
        seed: Draws that sample.
    """
    rows = PairedRows(X, Y, weights)
    max_rows, seed = require_int("max_rows", max_rows, 3, 10_000), require_int("seed", seed, 0)
    _pair(rows)  # checks the rows outside the sample too
    kept, shares = weighted_sample(rows.weights[rows.used], max_rows, seed)
    both = rows.read(rows.used[kept])
    x, y = (pdist(both[:, columns])[:, None] for columns in rows.columns)
    pair = Pair.of(x, y, squareform(np.outer(shares, shares), checks=False))
    if not pair.is_defined:
        raise ProbekitError(
            "Every two rows are equally far apart, so the distances have no correlation. "
            "Use more rows, or cka."
        )
    return float(pair.unit[2].item())


def predictivity(
    X: ArrayLike,
    Y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    seed: int = 0,
) -> float:
    """The held-out R² of a ridge readout of Y from X. Swap the two for the other way.

    Ignores shift, rotation and overall scale.

    Args:
        X: [rows, features]
        Y: [rows, features], of any width.
        weights: How much each row counts.
        groups: A label for each row. Rows of one group are held out together. By default,
            identical rows of X are.
        seed: Deals the groups into five folds.
    """
    rows = PairedRows(X, Y, weights)
    if groups is None:
        group = rows.repeats(rows.columns[0])
    else:
        named = numbered_groups(groups, len(rows.weights))
        group = np.unique(named[rows.used], return_inverse=True)[1]
    fold = deal(group, require_int("seed", seed, 0))
    joints = [rows.moments(rows.used[fold == index]) for index in range(N_FOLDS)]
    pair = _pair(rows, Moments.merged(joints))
    if group.max() + 1 < MIN_GROUPS:
        raise ProbekitError(
            f"Holding rows out needs {MIN_GROUPS} distinct rows or groups, and there are "
            f"{group.max() + 1}. Use more."
        )
    x, y = rows.columns
    folds = [
        replace(
            joint.select(x), mean_y=joint.mean_x[y], xy=joint.xx[x, y], yy=np.diag(joint.xx)[y],
            epsilon=rows.epsilons[0],
        )
        for joint in joints
    ]  # fmt: skip
    error = cross_validate(FoldMoments([*folds, Moments.empty(*rows.widths)])).errors.sum()
    return float(1 - error / pair.y.variance)


def _pair(rows: PairedRows, joint: Moments | None = None) -> Pair:
    joint = rows.moments() if joint is None else joint
    sides = [Representation(joint, *side) for side in zip(rows.columns, rows.epsilons, strict=True)]
    for name, side in zip(rows.names, sides, strict=True):
        if side.is_constant:
            raise ProbekitError(
                f"{name} is constant: every row is the same, so there is nothing to compare. "
                "Check the site and the inputs that it came from."
            )
    return Pair(*sides)


def _flagged_pair(rows: PairedRows) -> Pair:
    pair, n = _pair(rows), effective_rows(rows.weights)
    if n <= sum(rows.widths):
        notify(
            f"{n:,.0f} effective rows are few for widths of {rows.widths[0]} and {rows.widths[1]}: "
            "unrelated representations look close. Compare with the score of shuffled rows."
        )
    return pair


def _debiased_cka(rows: PairedRows, pair: Pair) -> float:
    """Return the cosine between two Gram matrices off their diagonals, less effects aᵢ + aⱼ.

    Entry (i, j) has the weight wᵢwⱼ. With equal weights that is the U-centring of the unbiased
    HSIC, and with any weights it averages 0 on unrelated rows. It needs only each row's norm.
    """
    w = rows.weights[rows.used]
    if effective_rows(w) < 4 - 1e-9:
        raise ProbekitError("Debiased CKA needs at least four effective rows. Use more.")
    squares = ((batch - pair.x.joint.mean_x) ** 2 for _, batch in rows.batches())
    norms = np.vstack([np.add.reduceat(s, [0, rows.widths[0]], axis=1) for s in squares])
    kx, ky = norms[:, 0] / pair.x.variance, norms[:, 1] / pair.y.variance
    slack = 1 - 2 * w

    def hsic(cross: Floats, k: Floats, m: Floats) -> Any:
        off_diagonal = (cross**2).sum() - w**2 @ (k * m)
        # The additive part solves a diagonal plus rank-one system, by Sherman and Morrison.
        mixed = (w**2 / slack @ k) * (w**2 / slack @ m) / (1 + (w / slack).sum())
        return off_diagonal - 2 * (w**3 / slack @ (k * m) - mixed)

    xx, yy, xy = pair.unit
    own = hsic(xx, kx, kx), hsic(yy, ky, ky)
    if min(own) < 1e-12:
        raise ProbekitError(
            "One representation has no structure left once each row's own norm is set aside, so "
            "debiased CKA is undefined. Use more rows."
        )
    return float(hsic(xy, kx, ky) / np.sqrt(own[0] * own[1]))
