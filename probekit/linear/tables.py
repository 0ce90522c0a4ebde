"""A look-up table as a readout: each row gets the mean target of the other folds' rows like it.

Dimensions: R rows, k coordinates of the target.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from scipy import sparse

from probekit.arrays import Floats, Ints

# An entry that n rows filled has the weight n / (n + prior), and the coarser table has the rest.
_PRIORS = (1e-3, 0.1, 0.5, 2.0, 8.0, 50.0)
_LEAST_SEEN = 0.02  # a finer table cannot help once under this share of rows find their entry


def held_out_tables(
    keys: Iterable[Ints], y: Floats, weights: Floats, fold: Ints, are_classes: bool
) -> Iterator[Floats]:
    """Yield the held-out predictions [R, k] of ever finer tables, each backing off to the last.

    Args:
        keys: For each table, the number of each row's entry. [R]
        y: The targets, with classes as one-hots. [R, k]
        weights: Zero for a row that has no target. [R]
        fold: -1 for a row that only trains. If all rows do, the predictions are in sample. [R]
        are_classes: Whether to choose the prior by log-loss, and not by squared error.
    """
    is_held_out = fold >= 0
    scored = weights * is_held_out if is_held_out.any() else weights
    sums = np.column_stack([weights > 0, weights, weights[:, None] * y])

    def totals(entry: Ints) -> Floats:
        entry = entry - entry.min()  # SciPy takes these as addresses, and does not check them
        ones = np.ones(len(entry)), entry, np.arange(len(entry) + 1)
        return (sparse.csc_array(ones) @ sums)[entry]

    def looked_up(entry: Ints) -> tuple[Floats, Floats]:
        own_fold = np.unique(entry * (fold.max() + 2) + fold + 1, return_inverse=True)[1]
        others = totals(own_fold)
        others *= -1.0 * is_held_out[:, None]
        others += totals(entry)
        counts, means = others[:, 0], others[:, 2:]
        means /= np.where(counts > 0, others[:, 1], np.inf)[:, None]
        return counts, means

    def best_step(predicted: Floats, change: Floats, counts: Floats) -> Floats:
        """Return how far each row should go towards the finer table, under the best prior. [R]"""
        steps = counts / (counts + np.array(_PRIORS)[:, None])
        if are_classes:
            chances = _dots(predicted, y) + steps * _dots(change, y)
            losses = -np.log(chances.clip(min=1e-300))
        else:  # |predicted + step change - y|², less the term that no step changes
            slope = _dots(change, predicted) - _dots(change, y)
            losses = 2 * steps * slope + steps**2 * _dots(change, change)
        return steps[(losses @ scored).argmin()]

    def refined(predicted: Floats, counts: Floats, means: Floats) -> Floats:
        means -= predicted
        means *= best_step(predicted, means, counts)[:, None]
        return np.add(means, predicted, out=means)

    predicted = looked_up(np.zeros(len(y), np.int64))[1]
    for number, entry in enumerate(keys):
        counts, means = looked_up(entry)
        if number == 0 and not counts.all():  # an unseen token is like others that are unseen
            predicted = refined(predicted, *looked_up((counts > 0).astype(np.int64)))
        predicted = refined(predicted, counts, means)
        # As in the logistic readout, a class never seen costs what one row among all would.
        yield predicted.clip(min=1 / y.size) if are_classes else predicted
        if scored @ (counts > 0) < _LEAST_SEEN * scored.sum():
            return


def _dots(a: Floats, b: Floats) -> Floats:
    return np.einsum("rk,rk->r", a, b)
