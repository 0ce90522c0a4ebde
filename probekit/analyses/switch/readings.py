"""Readouts fitted on a mixture's ordinary sequences, and run along ones that are made to switch.

Dimensions: n sequences, L positions, l of them held out.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from probekit.arrays import Floats, Ints
from probekit.data.folds import TRAIN_ONLY
from probekit.data.rows import MAX_ROWS, Rows, every_position
from probekit.errors import ProbekitError, require_int
from probekit.evidence.context import MAX_CONTROL_WIDTH, history_depth
from probekit.evidence.controls import HISTORY
from probekit.evidence.evaluation import Scorer
from probekit.evidence.readouts.features import Batches, Features, NonFiniteActivations
from probekit.evidence.readouts.score import Score, Wanted
from probekit.evidence.statistics import mean_interval
from probekit.linear.cross_validation import members_by_fold
from probekit.processes.compositions import Mixture
from probekit.processes.process import ImpossibleSequence

TARGET = "components"  # a mixture's name for the posterior over its components
_CLEARLY = 3  # standard errors


@dataclass(frozen=True, eq=False)
class Reading:
    """One reader's view of the switching sequences, at the positions that are held out."""

    margin: Floats  # [n, l]: P(new component) - P(old)
    loss: Floats  # [n]: the squared error against the ideal posterior, from the switch on

    @classmethod
    def mean(cls, draws: Sequence[Reading]) -> Reading:
        margins, losses = [draw.margin for draw in draws], [draw.loss for draw in draws]
        return cls(np.mean(margins, axis=0), np.mean(losses, axis=0))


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
        self._truth = mixture.belief_targets()[TARGET](batch.beliefs)
        if self._truth[:, position:].var(axis=(0, 1)).sum() < 1e-20:
            raise ProbekitError(
                "The ideal observer cannot tell these components apart, so there is no switch to "
                "follow. Mix processes that differ."
            )
        seen = np.arange(self.depth, rows.length + 1) - position
        self.tokens_since = pd.Index(seen, name="tokens_since")
        self.ideal = self._reading(self._truth)
        self.missing = Reading(np.full_like(self.ideal.margin, np.nan), np.full(trials, np.nan))
        mean = self._truth[:, position:].mean(axis=(0, 1))
        self.baseline = self._reading(np.broadcast_to(mean, self._truth.shape)).loss

    def follow(self, readouts: Mapping[str, Score], features: Features) -> dict[str, Reading]:
        """Read each site of the switching rows with the readout that never saw their fold."""
        read = {site: np.empty((len(self.switching), self._truth.shape[-1])) for site in readouts}
        for part, found in features.batches(list(readouts)):
            for fold, members in members_by_fold(self.switching.fold[part]):
                for site, x in found.items():
                    read[site][part][members] = readouts[site].by_fold[fold].predict(x[members])
        for site, values in read.items():
            if not np.isfinite(values).all():
                raise NonFiniteActivations.at(site)
        return {site: self._reading(x.reshape(self._truth.shape)) for site, x in read.items()}

    def history(self, scorer: Scorer) -> Reading:
        """Return the reading of a linear function of the tokens, or `missing` if there is none."""
        n_symbols, depth = self.mixture.n_symbols, history_depth(self.ordinary)
        if depth * n_symbols > MAX_CONTROL_WIDTH:
            return self.missing
        both = [HISTORY.features(rows, None) for rows in (self.ordinary, self.switching)]
        if any(x.shape[1] not in (depth * n_symbols, (depth + 1) * n_symbols) for x in both):
            return self.missing  # each keeps its own commonest symbols, so their columns differ
        fitted_on, read_on = (Features.of({HISTORY.name: x}) for x in both)

        def dense(sites: Sequence[str]) -> Batches:  # the solver for sparse features keeps no fit
            for part, found in fitted_on.batches(sites):
                yield part, {name: x.toarray() for name, x in found.items()}

        scores = scorer.score(Features(fitted_on.widths, stream=dense), Wanted.REFIT)
        return self.follow(scores[TARGET], read_on)[HISTORY.name]

    def r2(self, reading: Reading) -> float:
        """Return the R² against the ideal posterior, from the switch on."""
        return float(1 - reading.loss.sum() / self.baseline.sum())

    def delay(self, reading: Reading) -> float:
        """Return when the mean margin crosses 0. NaN for a reader that only hovers there."""
        margin = reading.margin[:, self.position - self.depth :]
        mean, noise = margin.mean(axis=0), _CLEARLY * margin.std(axis=0) / np.sqrt(len(margin))
        return _crossing(mean) if mean[0] < -noise[0] and (mean > noise).any() else np.nan

    def interval(self, reading: Reading) -> Floats:
        """Return the delay's 95% interval over the sequences. NaN where it reaches past the end."""
        if np.isnan(self.delay(reading)):
            return np.full(2, np.nan)
        margin = reading.margin[:, self.position - self.depth :]
        ends = np.sort([_crossing(end) for end in mean_interval(margin)])
        return np.where(np.isfinite(ends), ends, np.nan)

    def _folds(self, tokens: Ints) -> Ints:
        """Return the fold of each sequence's subtree. Any will do if no ordinary row is in it."""
        roots = np.flatnonzero(self.ordinary.position == self.depth - 1).tolist()
        known = {tuple(self.ordinary.prefix(row)): self.ordinary.fold[row] for row in roots}
        return np.array([known.get(tuple(root), 0) for root in tokens[:, : self.depth]])

    def _reading(self, posterior: Floats) -> Reading:
        each = np.arange(len(posterior))
        margin = posterior[each, :, self._new] - posterior[each, :, self._old]
        truth, read = self._truth[:, self.position :], posterior[:, self.position :]
        return Reading(margin[:, self.depth - 1 :], ((read - truth) ** 2).sum(axis=(1, 2)))


def _crossing(margin: Floats) -> float:
    """Return where a curve first passes 0, between tokens. Infinite if it never does."""
    after = int(np.argmax(margin > 0))
    if after == 0:
        return 0.0 if margin[0] > 0 else np.inf
    return float(after - margin[after] / (margin[after] - margin[after - 1]))
