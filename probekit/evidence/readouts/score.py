"""What a readout gives back: held-out loss by group, and what the figures need.

A loss is a weighted squared error for a quantity, and a weighted log-loss for classes.
Dimensions: R rows, G groups, L positions, d features, k coordinates or classes, P plotted rows.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Any

import numpy as np

from probekit.arrays import Floats
from probekit.linear.ridge import AffineMap


@dataclass(eq=False)
class Score:
    """How well one site reads one target.

    Attributes:
        r2: The share of the baseline's loss that it removes.
        by_group: The held-out loss. [G]
        by_position: The same. [L]
        points: Held-out readouts of the plotted rows. [P, k]
        scatter: Of the errors, for a quantity. [k, k]
        confusion: For classes, the weight of each true class and predicted class. [k, k]
        correct_by_group: For classes, the weight of the rows that it gets right. [G]
        excess: Where the ideal observer's probabilities are known, the KL from them. [G]
        given: For each rival, the held-out loss on what it leaves, by that rival's groups.
        covariance: Of the features with a quantity. [d, k]

    The rest are there only where they were `Wanted`.
    """

    r2: float = np.nan
    by_group: Floats = field(default_factory=lambda: np.zeros(0))
    by_position: Floats = field(default_factory=lambda: np.zeros(0))
    points: Floats = field(default_factory=lambda: np.zeros((0, 0)))
    scatter: Floats | None = None
    confusion: Floats | None = None
    correct_by_group: Floats | None = None
    excess: Floats | None = None
    given: dict[int | str, Floats] = field(default_factory=dict)
    covariance: Floats | None = None
    auroc: float = np.nan  # for two classes

    fitted: AffineMap | None = None  # on every row
    probe: Any = None  # the same, as a scikit-learn estimator
    by_fold: list[AffineMap] = field(default_factory=list)  # each fitted without that fold
    predictions: Floats | None = None  # [R, k], held out
    readings: Floats | None = None  # the same, as `Target.compact` gives them
    shuffled: Score | None = None
    embedding: Score | None = None  # of the site's mean for each row's token
    order: int = 0  # for a look-up table, how many tokens it sees
    identity_r2: float = np.nan  # of a random vector for each belief
    by_dimensions: Floats | None = None  # [d]: the loss with the 1, 2, ... leading components

    @property
    def tested(self) -> Floats:
        """The loss that the tests use. It leaves out chance that is known to be irreducible."""
        return self.by_group if self.excess is None else self.excess

    @property
    def accuracy(self) -> float:
        if self.confusion is None:
            return np.nan
        return float(np.trace(self.confusion) / self.confusion.sum())


Scores = dict[str, dict[str, Score]]  # by target, then by site


class Wanted(Flag):
    """Work beyond the held-out loss."""

    LOSS = 0
    NESTED = auto()  # no fold chooses its own penalty, whatever that costs
    REFIT = auto()  # a last fit on every row
    EXTRAS = auto()  # shuffled targets, random vectors and dimensions
    PREDICTIONS = auto()
    READINGS = auto()
    EVERYTHING = NESTED | REFIT | EXTRAS
