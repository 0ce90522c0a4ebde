"""The scores of classes that papers report, beside accuracy.

Dimensions: R rows, C classes.
"""

import numpy as np

from probekit.arrays import Floats, Ints


def balanced_accuracy(confusion: Floats) -> float:
    """Return the mean recall over the classes that occur. `confusion` is [true, predicted]."""
    of_class = confusion.sum(axis=1)
    return float(np.mean(np.diag(confusion)[of_class > 0] / of_class[of_class > 0]))


def macro_f1(confusion: Floats) -> float:
    """Return the mean of 2 TP / (2 TP + FP + FN) over the classes that occur or are predicted."""
    either = confusion.sum(axis=0) + confusion.sum(axis=1)
    return float(np.mean(2 * np.diag(confusion)[either > 0] / either[either > 0]))


def placements(classes: Ints, probabilities: Floats, weight: Floats) -> Floats:
    """For two classes, return the share of the other class that each row is rightly ranked against.

    Its weighted mean over either class is the AUROC (DeLong et al. 1988). Ties count half. [R]
    """
    with np.errstate(divide="ignore"):  # log-odds keep the order where a probability rounds to 1
        rank = np.unique(np.diff(np.log(probabilities))[:, 0], return_inverse=True)[1]

    def share_below(of_class: int) -> Floats:
        mass = np.bincount(rank, weight * (classes == of_class))
        return ((np.cumsum(mass) - mass / 2) / (mass.sum() or np.nan))[rank]

    return np.where(classes == 1, share_below(0), 1 - share_below(1))


def auroc(classes: Ints, probabilities: Floats, weight: Floats) -> float:
    """Return the chance that a row of the second class is ranked above one of the first."""
    of_second = weight * (classes == 1)
    total = of_second.sum() or np.nan
    return float(of_second @ placements(classes, probabilities, weight) / total)
