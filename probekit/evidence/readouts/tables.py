"""The readout of a control that is a look-up table."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from probekit.evidence.controls import Control
from probekit.evidence.readouts.score import Scores, Wanted
from probekit.evidence.readouts.target_set import TargetSet
from probekit.linear.tables import held_out_tables
from probekit.processes.process import Process

_WORTHWHILE = 0.98  # a finer table is preferred if it leaves under this share of the loss


def score_tables(
    sets: Sequence[TargetSet],
    control: Control,
    process: Process | None,
    wanted: Wanted = Wanted.LOSS,
) -> Scores:
    """Return each target's score under the control's best table, if it has any tables."""
    keys = list(control.tables(sets[0].rows, process))
    scores: Scores = {}
    for targets in sets if keys else ():
        for target in targets.targets:
            y = np.eye(target.width)[target.values] if target.is_classes else target.values
            tables = held_out_tables(keys, y, targets.weight, targets.rows.fold, target.is_classes)
            best = None
            for order, predicted in enumerate(tables, 1):
                score = targets.empty_score(target, wanted)
                targets.record(score, target, slice(0, len(y)), predicted)
                if best is None or 1 - score.r2 < _WORTHWHILE * (1 - best.r2) - 1e-6:
                    best, score.order = score, order
                    scores[target.name] = {control.name: best}
    return scores
