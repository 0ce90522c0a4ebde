"""Readouts fitted on a mixture's ordinary sequences, and run along ones that are made to switch.

Dimensions: n sequences, L positions, l of them held out.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from probekit.arrays import Floats, Ints
from probekit.data.folds import TRAIN_ONLY
from probekit.errors import ProbekitError, require_int
from probekit.linear.ridge import nested_readouts
from probekit.models.model import Model
from probekit.probing import controls
from probekit.probing.controls import Stream
from probekit.probing.fold_moments import moments_by_fold
from probekit.probing.probe import rows_for
from probekit.processes.compositions import Mixture, SwitchBatch
from probekit.processes.process import ImpossibleSequence, Process
from probekit.processes.rows import MAX_ROWS, Rows

_HISTORY = "history"
_RESAMPLES = 500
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


class Course:
    """Ordinary rows to fit readouts on, and switching sequences to read with them."""

    def __init__(
        self,
        model: Model,
        mixture: Process,
        position: int | None,
        length: int | None,
        trials: int,
        max_rows: int,
        seed: int,
    ) -> None:
        if not isinstance(mixture, Mixture):
            raise ProbekitError(
                f"{mixture.name} has no components to switch between. Pass a mixture, such as "
                "pk.mixture([a, b], switch_rate=0.05)."
            )
        self.mixture, self.seed = mixture, seed
        rows = rows_for(model, mixture, length, None, max_rows, seed=seed)
        self.ordinary = rows = rows.with_folds(seed)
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
        self.switching = _every_cell(batch, self._folds(batch.tokens))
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

    def follow(self, fitted_on: Stream, read_on: Stream) -> dict[str, Reading]:
        """Fit on the stream of the ordinary rows, and read that of the switching ones."""
        folds = moments_by_fold(fitted_on(), self.ordinary, self._target)
        readouts = {s: nested_readouts(f[:-1], f[-1], [slice(None)])[0] for s, f in folds.items()}
        read = {site: np.empty((len(self.switching), self._target.shape[1])) for site in folds}
        for part, found in read_on():
            for site, x in found.items():
                for fold in np.unique(self.switching.fold[part]):
                    members = np.flatnonzero(self.switching.fold[part] == fold)
                    read[site][part.start + members] = readouts[site][fold].predict(x[members])
        return {site: self._reading(read[site].reshape(self._truth.shape)) for site in read}

    def history(self) -> Reading:
        n_symbols = self.mixture.n_symbols
        if n_symbols > controls.MAX_CONTROL_WIDTH:
            return self.missing
        streams = (
            controls.stream_of(
                _HISTORY, partial(controls.history_features, rows, n_symbols=n_symbols), len(rows)
            )
            for rows in (self.ordinary, self.switching)
        )
        return self.follow(*streams)[_HISTORY]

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
        rng, n = np.random.default_rng([self.seed, 11]), len(margin)
        means = (margin[rng.integers(n, size=n)].mean(axis=0) for _ in range(_RESAMPLES))
        ends = np.quantile(list(map(_crossing, means)), [0.025, 0.975], method="nearest")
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


def _every_cell(batch: SwitchBatch, folds: Ints) -> Rows:
    """A row for each token, repeats and all, so that they can be laid out as [n, L] again."""
    n, length = batch.tokens.shape
    sequence, position = np.divmod(np.arange(n * length), length)
    return Rows(
        batch.tokens.ravel(), np.arange(n + 1) * length, np.arange(n), sequence, position,
        np.full(n * length, 1 / (n * length)), batch.beliefs.reshape(n * length, -1), sequence,
        folds[sequence], "sampled",
    )  # fmt: skip


def _crossing(margin: Floats) -> float:
    """Where a curve first passes 0, between tokens."""
    after = int(np.argmax(margin > 0))
    if after == 0:
        return 0.0 if margin[0] > 0 else np.inf
    return float(after - margin[after] / (margin[after] - margin[after - 1]))
