"""The readout of classes: multinomial logistic regression, on features held in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from probekit.evidence.readouts.features import Features, NonFiniteActivations
from probekit.evidence.readouts.score import Score, Scores, Wanted
from probekit.evidence.readouts.target_set import TargetSet
from probekit.evidence.targets import Target
from probekit.linear.estimators import LogisticProbe
from probekit.linear.logistic import Design, HeldOutClasses, cross_validate_classes, fit_classes
from probekit.threads import parallel_map


def score_classes(sets: Sequence[TargetSet], features: Features, wanted: Wanted) -> Scores:
    """Return the score of every target at every site."""
    scores: Scores = {target.name: {} for targets in sets for target in targets.targets}
    for site in features.sites:
        try:
            with np.errstate(invalid="ignore", over="ignore"):
                design = Design(features.matrix(site), sets[0].rows.weight)
        except FloatingPointError:
            raise NonFiniteActivations.at(site) from None
        jobs = [(design, targets, t, wanted) for targets in sets for t in targets.targets]
        # Several labels are fitted side by side. A lone one has its own fits side by side.
        each = parallel_map if len(jobs) > 1 else map
        for job, score in zip(jobs, each(lambda job: _score(*job), jobs), strict=True):
            scores[job[2].name][site] = score
    return scores


def _score(design: Design, targets: TargetSet, target: Target, wanted: Wanted) -> Score:
    every_row, fitted = slice(0, len(targets.rows)), [target]
    if Wanted.EXTRAS in wanted:
        fitted.append(replace(target, values=target.values[targets.shuffles[0]], ideal=None))

    def held_out(own: Target) -> HeldOutClasses:
        return cross_validate_classes(
            design, own.values, own.width, targets.weight, targets.rows.fold,
            own_penalties=Wanted.NESTED in wanted,
        )  # fmt: skip

    found, *shuffled = parallel_map(held_out, fitted)
    score = targets.empty_score(target, wanted)
    targets.record(score, target, every_row, found.probabilities)
    if Wanted.REFIT in wanted:
        assert target.class_values is not None
        score.fitted = fit_classes(
            design, target.values, target.width, targets.weight, found.penalty, found.mean_fit
        )
        score.by_fold = [design.on_features(fit, found.penalty) for fit in found.fits]
        total = float(targets.weight.sum())
        score.probe = LogisticProbe()._keep_logits(score.fitted, target.class_values, total)
    if shuffled:
        score.shuffled = targets.empty_score(fitted[1])
        targets.record(score.shuffled, fitted[1], every_row, shuffled[0].probabilities)
    return score
