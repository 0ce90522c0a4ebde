"""Readouts fitted on a mixture's ordinary sequences, and run along ones that are made to switch.

Dimensions: n sequences, L positions, l of them held out.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from probekit.arrays import Floats, Ints
from probekit.data.folds import N_FOLDS, TRAIN_ONLY
from probekit.data.rows import MAX_ROWS, Rows, every_position
from probekit.errors import ProbekitError, require_int
from probekit.evidence.context import MAX_CONTROL_WIDTH
from probekit.evidence.controls import HISTORY
from probekit.evidence.readouts.features import Features, NonFiniteActivations
from probekit.evidence.statistics import mean_interval
from probekit.linear.cross_validation import FoldMoments, cross_validate, members_by_fold
from probekit.processes.compositions import Mixture
from probekit.processes.process import ImpossibleSequence

_CLEARLY = 3  # standard errors


@dataclass(frozen=True, eq=False)
class Reading:
    """One reader's view of the switching sequences, at the positions that are held out."""

    margin: Floats  # [n, l]: P(new component) - P(old)
    r2: float  # against the ideal posterior, from the switch on

    @classmethod
    def mean(cls, draws: Sequence[Reading]) -> Reading:
        margins, scores = [draw.margin for draw in draws], [draw.r2 for draw in draws]
        return cls(np.mean(margins, axis=0), float(np.mean(scores)))


class SwitchTrials:
    """Ordinary rows to fit readouts on, and switching sequences to read with them."""

    def __init__(
        self, mixture: Mixture, rows: Rows, position: int | None, trials: int, seed: int
    ) -> None:
        self.mixture, self.ordinary, self.seed = mixture, rows, seed
        self.depth = int(rows.position[rows.fold != TRAIN_ONLY].min()) + 1  # of a held-out subtree
        position = max(rows.length // 2, self.depth) if position is None else position
        self.position = require_int("position", position, self.depth, rows.length - 1)
        require_int("trials", trials, 20, MAX_ROWS * 100 // rows.length)
        try:
            batch = mixture.sample_with_switch(trials, rows.length, position=position, seed=seed)
        except ImpossibleSequence:
            raise ProbekitError(
                f"A switch is impossible under {mixture.name}, so the ideal observer has no belief "
                "after one. Give the mixture a switch_rate above 0."
            ) from None
        switching = every_position(batch.tokens, mixture.n_symbols)
        self.switching = replace(switching, fold=self._folds(batch.tokens)[switching.sequence])
        self._old, self._new = batch.components[:, 0], batch.components[:, -1]
        posterior = mixture.belief_targets()["components"]
        self._target, self._truth = posterior(rows.beliefs), posterior(batch.beliefs)
        if self._truth[:, position:].var(axis=(0, 1)).sum() < 1e-20:
            raise ProbekitError(
                "The ideal observer cannot tell these components apart, so there is no switch to "
                "follow. Mix processes that differ."
            )
        seen = np.arange(self.depth, rows.length + 1) - position
        self.tokens_since = pd.Index(seen, name="tokens_since")
        self.ideal = self._reading(self._truth)
        self.missing = Reading(np.full_like(self.ideal.margin, np.nan), np.nan)

    def follow(self, fitted_on: Features, read_on: Features) -> dict[str, Reading]:
        """Fit on the features of the ordinary rows, and read those of the switching ones."""
        rows, sites, k = self.ordinary, list(fitted_on.widths), self._target.shape[1]
        folds = {site: FoldMoments.empty(N_FOLDS, d, k) for site, d in fitted_on.widths.items()}
        for part, found in fitted_on.batches(sites):
            for site, x in found.items():
                folds[site].update(x, self._target[part], rows.weight[part], rows.fold[part])
                if not folds[site].is_finite:
                    raise NonFiniteActivations.at(site)
        maps = {site: cross_validate(folds[site]).maps for site in sites}
        read = {site: np.empty((len(self.switching), k)) for site in sites}
        for part, found in read_on.batches(sites):
            for fold, members in members_by_fold(self.switching.fold[part]):
                for site, x in found.items():
                    read[site][part][members] = maps[site][fold].predict(x[members])
        return {site: self._reading(read[site].reshape(self._truth.shape)) for site in sites}

    def history(self) -> Reading:
        if 2 * self.mixture.n_symbols > MAX_CONTROL_WIDTH:  # the two would not share their columns
            return self.missing
        both = (HISTORY.features(rows, None) for rows in (self.ordinary, self.switching))
        return self.follow(*(Features.of({HISTORY.name: x}) for x in both))[HISTORY.name]

    def delay(self, reading: Reading) -> float:
        """When the mean margin crosses 0. NaN for a reader that only hovers there."""
        margin = reading.margin[:, self.position - self.depth :]
        mean, noise = margin.mean(axis=0), _CLEARLY * margin.std(axis=0) / np.sqrt(len(margin))
        return _crossing(mean) if mean[0] < -noise[0] and (mean > noise).any() else np.nan

    def interval(self, reading: Reading) -> Floats:
        """The 95% interval of the delay over the sequences. NaN where it reaches past the end."""
        if np.isnan(self.delay(reading)):
            return np.full(2, np.nan)
        margin = reading.margin[:, self.position - self.depth :]
        ends = np.sort([_crossing(end) for end in mean_interval(margin)])
        return np.where(np.isfinite(ends), ends, np.nan)

    def _folds(self, tokens: Ints) -> Ints:
        """The fold of each sequence's subtree. Any will do for one that no ordinary row is in."""
        roots = np.flatnonzero(self.ordinary.position == self.depth - 1).tolist()
        known = {tuple(self.ordinary.prefix(row)): self.ordinary.fold[row] for row in roots}
        return np.array([known.get(tuple(root), 0) for root in tokens[:, : self.depth]])

    def _reading(self, posterior: Floats) -> Reading:
        each = np.arange(len(posterior))
        margin = posterior[each, :, self._new] - posterior[each, :, self._old]
        truth, read = self._truth[:, self.position :], posterior[:, self.position :]
        r2 = 1 - ((read - truth) ** 2).mean() / truth.var(axis=(0, 1)).mean()
        return Reading(margin[:, self.depth - 1 :], float(r2))


def _crossing(margin: Floats) -> float:
    """Where a curve first passes 0, between tokens."""
    after = int(np.argmax(margin > 0))
    if after == 0:
        return 0.0 if margin[0] > 0 else np.inf
    return float(after - margin[after] / (margin[after] - margin[after - 1]))
