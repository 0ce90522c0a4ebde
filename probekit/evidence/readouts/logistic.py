"""The readout of classes: multinomial logistic regression, on features held in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from probekit.arrays import Floats
from probekit.evidence.readouts.features import Features, NonFiniteActivations
from probekit.evidence.readouts.score import Rival, Rivals, Score, Scores, Wanted
from probekit.evidence.readouts.target_set import TargetSet, log_loss
from probekit.evidence.targets import Target
from probekit.linear.estimators import LogisticProbe
from probekit.linear.logistic import Design, HeldOutClasses, cross_validate_classes, fit_classes
from probekit.threads import parallel_map


class LogisticReadout:
    """In a conditional test, the site adds to the logits of a fit on the history and the rival."""

    def __init__(self, sets: Sequence[TargetSet], rivals: Rivals) -> None:
        self.sets = sets
        self.offsets: dict[str, dict[Rival, Floats]] = {}
        for targets in sets:
            for target in targets.targets:
                self.offsets[target.name] = {}
                for rival, features in rivals.features.get(target.name, {}).items():
                    both = np.hstack([rivals.history[target.name], features])
                    found = _held_out(Design(both, targets.weight), targets, target)
                    self.offsets[target.name][rival] = np.log(found.probabilities, dtype=np.float32)

    def score(self, features: Features, wanted: Wanted) -> Scores:
        scores: Scores = {name: {} for name in self.offsets}
        for site in features.sites:
            try:
                with np.errstate(invalid="ignore", over="ignore"):
                    design = Design(features.whole(site), self.sets[0].rows.weight)
            except FloatingPointError:
                raise NonFiniteActivations.at(site) from None
            jobs = [(design, targets, t, wanted) for targets in self.sets for t in targets.targets]
            # Several labels are fitted side by side. A lone one has its own fits side by side.
            each = parallel_map if len(jobs) > 1 else map
            for job, score in zip(jobs, each(lambda job: self._score(*job), jobs), strict=True):
                scores[job[2].name][site] = score
        return scores

    def _score(self, design: Design, targets: TargetSet, target: Target, wanted: Wanted) -> Score:
        every_row, offsets = slice(0, len(targets.rows)), self.offsets[target.name]
        fits: list[tuple[Target, Floats | None, bool]] = [(target, None, Wanted.NESTED in wanted)]
        fits += [(target, offset, False) for offset in offsets.values()]
        if Wanted.EXTRAS in wanted:
            shuffled = replace(target, values=target.values[targets.shuffles[0]])
            fits.append((shuffled, None, True))
        found, *others = parallel_map(lambda fit: _held_out(design, targets, *fit), fits)
        score = targets.empty_score(target, Wanted.PREDICTIONS in wanted)
        targets.record(score, target, every_row, found.probabilities)
        for rival, added in zip(offsets, others, strict=False):
            loss = log_loss(target.values, added.probabilities)
            score.given[rival] = targets.sum_by_group(every_row, loss)
        if Wanted.REFIT in wanted:
            assert target.class_values is not None
            score.fitted = fit_classes(
                design, target.values, target.width, targets.weight, found.penalty, found.mean_fit
            )
            score.by_fold = [design.on_features(fit, found.penalty) for fit in found.fits]
            total = float(targets.weight.sum())
            score.probe = LogisticProbe()._keep_logits(score.fitted, target.class_values, total)
        if Wanted.EXTRAS in wanted:
            score.shuffled = targets.empty_score(target)
            targets.record(score.shuffled, shuffled, every_row, others[-1].probabilities)
        return score


def _held_out(
    design: Design,
    targets: TargetSet,
    target: Target,
    offset: Floats | None = None,
    own_penalties: bool = False,
) -> HeldOutClasses:
    return cross_validate_classes(
        design, target.values, target.width, targets.weight, targets.rows.fold, offset=offset,
        own_penalties=own_penalties,
    )  # fmt: skip
