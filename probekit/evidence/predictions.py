"""Whether a model's predictions are the process's."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import entr

from probekit.arrays import Floats
from probekit.data.rows import Rows
from probekit.errors import ProbekitError
from probekit.processes.process import Process

SHARE_MISSED = 0.05  # of what the context can tell about the output
NEGLIGIBLE_KL = 1e-3
OUTLIER = 10  # times the median over positions


@dataclass(frozen=True, eq=False)
class PredictionError:
    """KL(ideal ‖ model) in nats.

    Attributes:
        mean: Over the rows.
        by_position: The same at each position.
        without_context: The KL of the best constant prediction.
    """

    mean: float
    by_position: pd.Series
    without_context: float

    @classmethod
    def of(cls, kl: Floats, process: Process, rows: Rows) -> "PredictionError":
        """From the KL at each row. [R]"""
        if np.isnan(kl).any():
            raise ProbekitError("The model's logits are not finite. Check for diverged weights.")
        mass = np.bincount(rows.position, rows.weight)
        positions = pd.Index(np.flatnonzero(mass), name="position")
        means = np.bincount(rows.position, rows.weight * kl)[positions] / mass[positions]
        by_position = pd.Series(means, positions, name="kl")
        return cls(float(rows.weight @ kl), by_position, kl_without_context(process, rows))

    @property
    def median(self) -> float:
        """Over positions, so that one position that was never trained does not decide."""
        return float(self.by_position.median())

    @property
    def tolerated(self) -> float:
        return tolerated_kl(self.without_context)

    @property
    def is_small(self) -> bool:
        return self.median <= self.tolerated


def tolerated_kl(without_context: float) -> float:
    """The most KL that passes, where ignoring the context would cost `without_context`."""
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
    """The KL of the best constant prediction."""
    mean, entropy = np.zeros(process.n_outputs), 0.0
    for start in range(0, len(rows), 8192):
        part = slice(start, start + 8192)
        ideal = process.ideal_from(rows.beliefs[part]).clip(min=0)
        mean += rows.weight[part] @ ideal
        entropy += rows.weight[part] @ entr(ideal).sum(axis=1)
    return max(float(entr(mean).sum() - entropy), 0.0)
