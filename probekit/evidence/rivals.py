"""The rivals of the conditional tests (Hewitt et al. 2021): what a site has to add to.

A network holds many things at once, so beating a rival's score shows little. Instead the readout is
given the rival and the history outright, and the site must lower the loss that is left by more than
an untrained site does.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import cache
from typing import Any

import numpy as np
from scipy import sparse

from probekit.arrays import Floats
from probekit.data.rows import Rows
from probekit.evidence.controls import (
    HISTORY,
    HISTORY_TOKENS,
    NEXT_TOKEN,
    NGRAM,
    Control,
    ngram_order,
)
from probekit.evidence.dataset import Dataset
from probekit.evidence.readouts.score import Rival, Rivals, Score
from probekit.evidence.targets import Target
from probekit.processes.process import Process

NEXT_PREDICTION = "next_token"
# A wider control stands in by its held-out predictions: unpenalised, so many columns would overfit.
MAX_GIVEN_WIDTH = 256
_MEMORY_COLUMNS = 128  # for the windows that only measure memory
_BATCH_VALUES = 2**22

ControlScore = Callable[[Control, int, str], Score | None]  # by size and target


def make_rivals(dataset: Dataset, windows: Collection[int], scored: ControlScore) -> Rivals:
    """`windows` are those that some site's verdict rests on."""
    rows, process, rivals = dataset.rows, dataset.process, Rivals()
    if not rows.n_symbols:
        return rivals

    @cache
    def dense(control: Control, size: int) -> Floats | None:
        x = control.features(rows, process, size)
        if x is None or x.shape[1] > MAX_GIVEN_WIDTH:
            return None
        return x.toarray() if sparse.issparse(x) else x[:]

    @cache
    def recent_beliefs(window: int) -> Floats:
        assert process is not None
        return window_beliefs(process, rows, window)

    def given(control: Control, size: int, target: Target) -> Any:
        if not target.is_classes and dense(control, size) is not None:
            return dense(control, size)
        score = scored(control, size, target.name)
        if score is None or score.predictions is None:
            return None
        return np.log(score.predictions) if target.is_classes else score.predictions

    def table(window: int, target: Target) -> Floats:
        if not target.is_classes and dense(NGRAM, window) is not None:
            return given(NGRAM, window, target)
        # The shorter tables too, for the entries that a long one has never seen.
        shortest = 1 if target.is_classes else min(window, ngram_order(rows, MAX_GIVEN_WIDTH))
        return np.hstack([given(NGRAM, size, target) for size in range(shortest, window + 1)])

    for target in dataset.targets:
        features: dict[Rival, Floats] = {}
        if process is not None and process.shift_invariant and target.of_belief is not None:
            longest = min(HISTORY_TOKENS, rows.length - 1, _MEMORY_COLUMNS // process.n_states)
            for window in sorted({*windows, *range(1, longest + 1)}):
                features[window] = np.nan_to_num(target.of_belief(recent_beliefs(window)))
        else:
            # Each window costs a fit of its own for classes, so they get only the verdict's.
            longest = 1 if target.is_classes else ngram_order(rows, _MEMORY_COLUMNS // 2)
            for window in sorted({*windows, *range(1, longest + 1)}):
                features[window] = table(window, target)
        if (prediction := given(NEXT_TOKEN, 1, target)) is not None:
            features[NEXT_PREDICTION] = prediction
        rivals.history[target.name] = given(HISTORY, 1, target)
        rivals.features[target.name] = features
    return rivals


def window_beliefs(process: Process, rows: Rows, window: int) -> Floats:
    """The belief of an observer who sees only the last `window` tokens of each row. [R, S]"""
    beliefs, longer = rows.beliefs.copy(), np.flatnonzero(rows.position >= window)
    step = max(1, _BATCH_VALUES // (window * process.n_states))
    last = rows.cell[longer]
    for start in range(0, len(longer), step):
        tokens = rows.tokens[last[start : start + step, None] + np.arange(1 - window, 1)]
        beliefs[longer[start : start + step]] = process.beliefs(tokens)[:, -1]
    return beliefs
