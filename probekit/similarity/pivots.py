"""d_LLV and d_fg of Nielsen et al. (2025), with the search for their pivots.

With l = log p, the coordinates L'f(x) are l(y|x) - l(y0|x), and N'g(y) are l(y|x) - l(y|x0) up to
a constant. So both distances follow from log probabilities alone, an output bias included.

Dimensions: n inputs, V labels, M identified directions.
"""

from dataclasses import dataclass
from itertools import combinations
from math import comb

import numpy as np
from scipy.linalg import qr

from probekit.arrays import Floats, Ints
from probekit.linear.moments import Moments
from probekit.similarity.covariances import Pair, svd_distance_of
from probekit.similarity.predictions import Predictions

SCALE_WEIGHT = 1e-5  # the paper's λ, which weighs the scale terms of d_LLV
_INPUT_SETS = 200
_LABEL_SUBSETS = 200
_SPANS = 1e-4  # the least singular value, in standard deviations, of a set that spans

Models = tuple[Predictions, Predictions]


@dataclass(frozen=True, eq=False)
class Pivots:
    """The labels and the inputs that the distances are measured on, each with its pivot first."""

    labels: Ints
    inputs: Ints  # [M + 1]


def choose_pivots(models: Models, rank: int, seed: int) -> Pivots:
    return Pivots(_choose_labels(models, rank), _choose_inputs(models, rank, seed))


def llv_terms(models: Models, pivots: Pivots) -> Floats:
    """Return the four terms of d_LLV: two for directions (t1, t2) and two for scales (t3, t4)."""
    t1, t3 = _terms(models, *_over_inputs(models, pivots.labels))
    t2, t4 = _terms(models, *_over_labels(models, pivots.inputs))
    return np.array([t1, t2, t3, t4])


def llv_of(terms: Floats) -> float:
    """Return d_LLV = max(t1, t2, λ t3, λ t4)."""
    return float((terms * [1, 1, SCALE_WEIGHT, SCALE_WEIGHT]).max())


def bound_conditions(models: Models, pivots: Pivots, rank: int) -> dict[str, bool]:
    """Return whether each condition of the bound d_fg <= 2 M d_LLV holds.

    Sets that span also give the nonsingular covariances that the bound needs.
    """
    views = _over_inputs(models, pivots.labels), _over_labels(models, pivots.inputs)
    positive = (
        (_psi(table, weights) > model.noise).all()
        for tables, weights in views
        for model, table in zip(models, tables, strict=True)
    )
    return {
        "equal_ranks": all(model.rank == rank for model in models),
        "positive_psi": all(positive),
        "labels_span": all(_spans(model.axes[pivots.labels], rank) for model in models),
        "inputs_span": all(_spans(model.coordinates(pivots.inputs), rank) for model in models),
    }


def fg_distance(models: Models, pivots: Pivots, rank: int, seed: int) -> float:
    """Return d_fg, for pivots with positive psi. Of many subsets of labels, a sample is tried."""
    embeddings = _correlation(*_over_inputs(models, pivots.labels))
    size = len(embeddings)
    if comb(size, rank) <= _LABEL_SUBSETS:
        subsets = list(map(np.array, combinations(range(size), rank)))
    else:
        rng = np.random.default_rng(seed)
        subsets = [rng.choice(size, rank, replace=False) for _ in range(_LABEL_SUBSETS)]
    worst = max(svd_distance_of(embeddings[np.ix_(subset, subset)]) for subset in subsets)
    return max(worst, svd_distance_of(_correlation(*_over_labels(models, pivots.inputs))))


def _over_inputs(models: Models, labels: Ints) -> tuple[list[Floats], Floats]:
    return [model.log_probs[:, labels] for model in models], models[0].weights


def _over_labels(models: Models, inputs: Ints) -> tuple[list[Floats], Floats]:
    n_labels = models[0].log_probs.shape[1]
    return [model.log_probs[inputs].T for model in models], np.full(n_labels, 1 / n_labels)


def _deviation(columns: Floats, weights: Floats) -> Floats:
    return np.sqrt(weights @ (columns - weights @ columns) ** 2)


def _psi(table: Floats, weights: Floats) -> Floats:
    """Return the paper's psi: the deviation of each column's difference from the pivot column."""
    return _deviation(table[:, 1:] - table[:, :1], weights)


def _terms(models: Models, tables: list[Floats], weights: Floats) -> tuple[float, float]:
    """Return t1 and t3 for tables [inputs, labels], or t2 and t4 for [labels, inputs].

    The first column of each table is the pivot.
    """
    (a, b), (psi_a, psi_b) = tables, (_psi(table, weights) for table in tables)
    scale_term = float(np.abs(psi_a - psi_b).max())
    # A twin of the pivot in both models says nothing. In one alone, the term grows without limit.
    moves = psi_a > models[0].noise
    if (moves != (psi_b > models[1].noise)).any():
        return np.inf, scale_term
    psi_a, psi_b = psi_a[moves], psi_b[moves]
    own = _deviation(a[:, 1:][:, moves] / psi_a - b[:, 1:][:, moves] / psi_b, weights)
    pivot = _deviation(a[:, :1] / psi_a - b[:, :1] / psi_b, weights)
    return float(np.maximum(own, pivot).max(initial=0)), scale_term


def _correlation(tables: list[Floats], weights: Floats) -> Floats:
    a, b = (table[:, 1:] - table[:, :1] for table in tables)
    pair = Pair.of(a, b, weights)
    return pair.cross / pair.x.deviations[:, None] / pair.y.deviations


def _spans(points: Floats, rank: int) -> bool:
    """Return whether the points' differences from the first fill `rank` dimensions."""
    return bool(np.linalg.matrix_rank(points[1:] - points[0], tol=_SPANS) >= rank)


def _choose_labels(models: Models, rank: int) -> Ints:
    """Return the labels that span and give the least t1, the pivot first and one left out."""
    costs = _label_costs(models)
    n_labels = len(costs)
    # Leaving out a label of leverage 1 would lose a direction, and hide any change along it.
    leverage = np.max([(model.axes**2).sum(axis=1) for model in models], axis=0) + 1 / n_labels
    spare = (leverage < 1 - 1e-6) & (rank < n_labels - 1)

    def best_for(pivot: int) -> tuple[float, Ints]:
        others = np.delete(np.arange(n_labels), pivot)
        removable = others[spare[others]]
        if len(removable):
            others = others[others != removable[costs[pivot, removable].argmax()]]
        return costs[pivot, others].max(), np.concatenate([[pivot], others])

    return min(map(best_for, range(n_labels)), key=lambda option: option[0])[1]


def _label_costs(models: Models) -> Floats:
    """Return the square of t1's term for each [pivot, label], from one pass over the inputs."""
    joint = Moments.of(np.hstack([model.log_probs for model in models]), None, models[0].weights)
    (aa, ab), (_, bb) = (np.hsplit(half, 2) for half in np.vsplit(joint.covariance, 2))
    va, vb, vab = np.diag(aa), np.diag(bb), np.diag(ab)
    squares = va + va[:, None] - 2 * aa, vb + vb[:, None] - 2 * bb
    moves = (squares[0] > models[0].noise ** 2) & (squares[1] > models[1].noise ** 2)
    psi_a, psi_b = (np.sqrt(np.where(moves, square, 1)) for square in squares)
    own = va / psi_a**2 + vb / psi_b**2 - 2 * vab / (psi_a * psi_b)
    return np.where(moves, np.maximum(own, own.T), np.inf)


def _choose_inputs(models: Models, rank: int, seed: int) -> Ints:
    """Return the random set of inputs with the least t2, among those that span in both models."""
    rng, n = np.random.default_rng(seed), len(models[0].weights)
    sets = [rng.choice(n, rank + 1, replace=False) for _ in range(_INPUT_SETS)]
    sets.sort(key=lambda inputs: _terms(models, *_over_labels(models, inputs))[0])
    for inputs in sets:
        if all(_spans(model.coordinates(inputs), min(rank, model.rank)) for model in models):
            return inputs
    # Where few inputs differ, a random set seldom spans. Pivoted QR builds one that does.
    points = max(models, key=lambda model: model.rank).coordinates()
    order = qr(np.vstack([points.T, np.ones(n)]), mode="r", pivoting=True)[1]
    return order[: rank + 1].astype(np.int64)
