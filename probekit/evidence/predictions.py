"""Whether a model's predictions are the process's."""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import entr, rel_entr

from probekit.arrays import Floats
from probekit.data.rows import Rows
from probekit.errors import ProbekitError
from probekit.processes.process import Process

SHARE_MISSED = 0.05  # of what the context can tell about the output
NEGLIGIBLE_KL = 1e-3
OUTLIER = 10  # times the median over positions
_OBSERVER_ROWS, _OBSERVER_VALUES = 4000, 2**22


@dataclass(frozen=True, eq=False)
class PredictionError:
    """KL(ideal ‖ model) in nats.

    Attributes:
        mean: Over the rows.
        by_position: The same at each position.
        without_context: The KL of the best constant prediction.
        observer_tokens: How many recent tokens an exact observer needs to have as low a mean KL.
            None where an observer who misses the start of a sequence is not defined.
    """

    mean: float
    by_position: pd.Series
    without_context: float
    observer_tokens: int | None

    @classmethod
    def of(cls, kl: Floats, process: Process, rows: Rows) -> "PredictionError":
        """Summarise the KL at each row. [R]"""
        if np.isnan(kl).any():
            raise ProbekitError("The model's logits are not finite. Check for diverged weights.")
        mass = np.bincount(rows.position, rows.weight)
        positions = pd.Index(np.flatnonzero(mass), name="position")
        means = np.bincount(rows.position, rows.weight * kl)[positions] / mass[positions]
        by_position = pd.Series(means, positions, name="kl")
        mean, blind = float(rows.weight @ kl), kl_without_context(process, rows)
        return cls(mean, by_position, blind, _observer_tokens(mean, blind, process, rows))

    @property
    def median(self) -> float:
        """The median over positions, so that one never trained does not decide."""
        return float(self.by_position.median())

    @property
    def tolerated(self) -> float:
        return tolerated_kl(self.without_context)

    @property
    def is_small(self) -> bool:
        return self.median <= self.tolerated

    def in_words(self) -> str:
        words = (
            f"KL {self.median:.2g} nats at the median position, where up to {self.tolerated:.2g} "
            "passes"
        )
        if self.observer_tokens is None:
            return words
        if self.observer_tokens == 0:
            return f"{words}; it predicts no better than ignoring the context"
        needs = "1 token" if self.observer_tokens == 1 else f"{self.observer_tokens} tokens"
        return f"{words}; an exact observer needs the last {needs} to predict as well"


def _observer_tokens(kl: float, without_context: float, process: Process, rows: Rows) -> int | None:
    """Return the shortest window whose exact observer has at most this mean KL on these rows."""
    if not process.shift_invariant:
        return None
    if kl >= without_context:
        return 0
    count = min(_OBSERVER_ROWS, max(_OBSERVER_VALUES // (rows.length * process.n_states), 100))
    # Evenly spaced along the cumulative weight, so that each stands for an equal share of it.
    chosen = np.searchsorted(np.cumsum(rows.weight), (np.arange(count) + 0.5) / count)

    def is_as_good(window: int) -> bool:
        later = chosen[rows.position[chosen] >= window]  # it sees all that the other rows see
        if not len(later):
            return True
        tokens = rows.tokens[rows.cell[later, None] + np.arange(1 - window, 1)]
        ideal, own = (
            process.ideal_from(beliefs).clip(min=1e-300)
            for beliefs in (rows.beliefs[later], process.beliefs(tokens)[:, -1])
        )
        return bool(rel_entr(ideal, own).sum() / count <= kl)

    return 1 + bisect_left(range(1, rows.length), True, key=is_as_good)


def tolerated_kl(without_context: float) -> float:
    """Return the most KL that passes, where ignoring the context would cost `without_context`."""
    return max(SHARE_MISSED * without_context, NEGLIGIBLE_KL)


def prediction_warnings(error: PredictionError, process: Process, rows: Rows) -> list[str]:
    by_position, blind, tolerated = error.by_position, error.without_context, error.tolerated
    typical, mean = error.median, error.mean
    # Where few sequences reach a position, one hard prefix would pass for a bad position.
    mass = np.bincount(rows.position, rows.weight)[by_position.index]
    well_seen = (rows.source != "data") | (np.rint(mass * rows.n_tokens) >= 20)
    outliers = by_position[well_seen & (by_position > max(tolerated, OUTLIER * typical))]
    warnings = []
    if typical > tolerated or (mean > tolerated and outliers.empty):
        causes = (
            "That process was learned, so the model may know what it does not, or be undertrained."
            if process.estimated
            else "The process may not fit: check its parameters, any BOS token, the order of the "
            "symbols and whatever was assumed on loading. Or the model has not learned it."
        )
        if process.extracted:
            causes = "That process may have been extracted from another model."
        warnings.append(
            f"The model's predictions are far from those of {process.name}: KL is {mean:.2g} "
            f"nats, where ignoring the context costs {blind:.2g}. {causes}"
        )
    if len(outliers):
        listed = ", ".join(map(str, outliers.index[:8])) + (", ..." if len(outliers) > 8 else "")
        where = f"position{'s' * (len(outliers) > 1)} {listed} (counting from 0)"
        is_last = list(outliers.index) == [rows.length - 1]
        cure = (
            f"The last position may never have been trained; length={rows.length - 1} omits it."
            if is_last
            else "The model may not have been trained there, or may expect a BOS token."
        )
        warnings.append(
            f"Predictions are far worse at {where}: KL reaches {outliers.max():.2g} nats, against "
            f"a median of {typical:.2g}. {cure}"
        )
    return warnings


def kl_without_context(process: Process, rows: Rows) -> float:
    """Return the KL of the best constant prediction."""
    mean, entropy = np.zeros(process.n_outputs), 0.0
    for start in range(0, len(rows), 8192):
        part = slice(start, start + 8192)
        ideal = process.ideal_from(rows.beliefs[part]).clip(min=0)
        mean += rows.weight[part] @ ideal
        entropy += rows.weight[part] @ entr(ideal).sum(axis=1)
    return max(float(entr(mean).sum() - entropy), 0.0)
