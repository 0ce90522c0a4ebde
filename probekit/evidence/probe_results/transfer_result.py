"""What `transfer` returns: a probe's score on new data, beside its score where it was fitted."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from probekit.arrays import Floats
from probekit.evidence.class_scores import balanced_accuracy, macro_f1, placements
from probekit.evidence.controls import CONTROLS, UNTRAINED
from probekit.evidence.origin import HeldOut, Places
from probekit.evidence.readouts.score import Score
from probekit.evidence.reuse import Transferred
from probekit.evidence.statistics import mean_interval, r2_interval
from probekit.plots import scores
from probekit.reporting.checks import Check, opening, summary_of
from probekit.reporting.result import Plot, Result
from probekit.reporting.tables import format_cell as number

KEPT_SHARE = 0.9  # of the source's lead over chance, for a probe that holds
_WORDS = {"r2": "R²", "auroc": "AUROC", "accuracy": "accuracy"}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class TransferResult(Result):
    """A probe on data that it was not fitted on. `table` has a line for it and for each control.

    Each score has a column for the new data, and one that begins `source_` for the held-out rows
    of the data that it was fitted on.

    Attributes:
        verdict: `"holds"` if the probe surely keeps nine tenths of its lead over a constant guess,
            `"reverses"` if it is surely the wrong way round, `"falls"` if it surely keeps less,
            and otherwise `"inconclusive"`. None if it had no lead at the source.
        measure: The score that this rests on: `"auroc"` for two classes, `"accuracy"` for
            more, and `"r2"` for a quantity.
        score: That score on the new data.
        interval: Its 95% interval over the new data's groups.
        source_score: The same score where the probe was fitted.
        overlap: The share of the new rows whose input the source also has, if that is known.
        predictions: The probe's reading of each new labelled row. None for a process's prefixes.
    """

    key = "transfer"
    title = "Transfer of a probe"

    site: str
    verdict: str | None
    measure: str
    score: float
    interval: tuple[float, float]
    source_score: float
    overlap: float | None
    predictions: pd.DataFrame | None

    def shown_table(self) -> pd.DataFrame:
        shown = dict.fromkeys([self.measure, *{"accuracy"} & set(self.table)])
        return self.table[[f"{data}{name}" for name in shown for data in ("source_", "")]]

    def plots(self) -> dict[str, Plot]:
        draw = partial(
            scores.before_and_after,
            self.table[f"source_{self.measure}"],
            self.table[self.measure],
            self.interval,
            xlabel=_WORDS[self.measure][0].upper() + _WORDS[self.measure][1:],
            chance=self.settings["chance"],
        )
        caption = "The probe and each control, where they were fitted and on the new data."
        return {"transfer": Plot(caption, draw)}

    def record(self) -> dict[str, Any]:
        kept = ("site", "verdict", "measure", "score", "interval", "source_score", "overlap")
        return {name: getattr(self, name) for name in kept} | {"scores": self.table}


def transfer_result(
    found: Transferred, site: str, source: Mapping[str, float], settings: Mapping[str, Any]
) -> TransferResult:
    """`source` is the site's line in the probe's own table."""
    dataset, (target,) = found.dataset, found.dataset.targets
    measure, chance, source_chance = "r2", 0.0, 0.0
    if target.is_classes and target.width == 2:
        measure, chance, source_chance = "auroc", 0.5, 0.5
    elif target.is_classes:
        shares = np.bincount(target.values, dataset.target_sets[0].scored_weight)
        measure, chance = "accuracy", float(shares.max() / shares.sum())
        source_chance = source["majority_accuracy"]
    table = _table(found, source, measure)
    score, before = table.loc["probe", [measure, f"source_{measure}"]]
    low, high = _interval(found, measure, score)

    # Chance may differ between the two sets, so the lead is a share of the room above it.
    lead = (before - source_chance) / (1 - source_chance) * max(1 - chance, 1e-12)
    needed = chance + KEPT_SHARE * lead
    is_reversed = high < chance if measure == "auroc" else _covaries_negatively(found)
    verdict: str | None
    verdict, reason = "inconclusive", "The new data is too little to tell whether it holds."
    if lead <= 0 or source["r2"] <= 0:
        verdict, reason = None, "There it did no better than a constant guess."
    elif is_reversed:
        verdict, reason = "reverses", "On the new data the probe reverses: it points the wrong way."
    elif low >= needed:
        verdict, reason = (
            "holds",
            f"It keeps over {KEPT_SHARE:.0%} of its lead over a constant guess.",
        )
    elif high < needed:
        kept = max((score - chance) / lead, 0)
        verdict, reason = "falls", f"It keeps {kept:.0%} of its lead over a constant guess."
    finding = (
        f"{opening(verdict)}: the probe at {site} has {_WORDS[measure]} {number(score)} on the new "
        f"data (95% interval {number(low)} to {number(high)}), against {number(before)} on "
        f"held-out rows of its source. {reason}"
    )
    remarks = [] if found.overlap is None else ["The source has none of the new inputs."]
    if found.overlap:
        remarks = [f"The source has the very same input for {found.overlap:.0%} of the new rows."]
    if measure == "auroc":
        now, then = table.loc["probe", ["accuracy", "source_accuracy"]]
        remarks.insert(0, f"At its own threshold, accuracy goes from {then:.2f} to {now:.2f}.")
    controls = table.drop("probe")[measure]
    if controls.notna().any():
        remarks.insert(0, _best_control(controls, _WORDS[measure]))
    checks = _checks(controls, low, _WORDS[measure])
    places, readout = Places.of(dataset), found.probe.predictions
    return TransferResult(
        summary=summary_of(finding, checks, remarks),
        checks=checks,
        table=table,
        warnings=(*dataset.doubts, *found.notes, *dataset.rows.notes),
        settings={**settings, "rows": int(dataset.target_sets[0].scored.sum()), "chance": chance},
        site=site,
        verdict=verdict,
        measure=measure,
        score=float(score),
        interval=(low, high),
        source_score=float(before),
        overlap=found.overlap,
        predictions=None
        if places is None
        else HeldOut(places, target, target.compact(readout)).table(),
    )


def _table(found: Transferred, source: Mapping[str, float], measure: str) -> pd.DataFrame:
    def line(before: Mapping[str, float], after: Score) -> dict[str, float]:
        scored = _figures(after)
        return {f"source_{name}": before[name] for name in scored} | scored

    lines = {"probe": line(source, found.probe)}
    families = [
        pd.DataFrame([line(_figures(before), after) for before, after in draws]).mean()
        for draws in found.untrained.values()
    ]
    if families:
        lines[UNTRAINED.label] = dict(max(families, key=lambda means: means[measure]))
    for control in CONTROLS:
        if control.name in found.controls:
            before, after = found.controls[control.name]
            lines[control.label] = line(_figures(before), after)
    return pd.DataFrame.from_dict(lines, orient="index").rename_axis("readout")


def _figures(score: Score) -> dict[str, float]:
    if score.confusion is None or score.scatter is not None:
        return {"r2": score.r2}
    figures = {"accuracy": score.accuracy, "balanced_accuracy": balanced_accuracy(score.confusion)}
    figures |= {"macro_f1": macro_f1(score.confusion), "r2": score.r2}
    return figures | ({"auroc": score.auroc} if len(score.confusion) == 2 else {})


def _interval(found: Transferred, measure: str, score: float) -> tuple[float, float]:
    """Return the 95% interval of the probe's score, over the groups of the new data."""
    (target,), (targets,) = found.dataset.targets, found.dataset.target_sets
    if measure == "r2":
        return r2_interval(found.probe.by_group, targets.baselines[target.name].by_group)
    weight, classes, chances = targets.scored_weight, target.values, found.probe.predictions
    assert chances is not None
    # The score's error is about the weighted sum of each row's influence on it.
    if measure == "auroc":
        of_class = np.bincount(classes, weight)[classes]
        influence = (placements(classes, chances, weight) - score) / of_class
    else:
        influence = ((chances.argmax(axis=1) == classes) - score) / weight.sum()
    low, high = _total_interval(found, influence)
    # A perfect score has no spread, so Clopper and Pearson's bound for no errors limits each end.
    surest = 0.025 ** (1 / targets.scored.sum())
    return float(np.clip(score + low, 0, surest)), float(np.clip(score + high, 1 - surest, 1))


def _covaries_negatively(found: Transferred) -> bool:
    weight = found.dataset.target_sets[0].scored_weight
    pair = found.probe.predictions, found.dataset.targets[0].expected(np.arange(len(weight)))
    readout, truth = (x - np.average(x, 0, weight) for x in map(np.asarray, pair))
    return _total_interval(found, (readout * truth).sum(axis=1))[1] < 0


def _total_interval(found: Transferred, values: Floats) -> tuple[float, float]:
    """Return the 95% interval of the weighted sum of values [R] over the scored rows."""
    (targets,) = found.dataset.target_sets
    by_group = targets.sum_by_group(slice(None), values)[np.unique(targets.group[targets.scored])]
    low, high = mean_interval(by_group * len(by_group))
    return float(low), float(high)


def _checks(controls: pd.Series, low: float, measure: str) -> tuple[Check, ...]:
    """The other controls are no test, since a table of tokens outscores any belief that fades."""
    name, claim = "untrained", "Beats untrained networks on the new data"
    if UNTRAINED.label not in controls:
        return (Check(name, claim, None, "there are none that can be used"),)
    level = controls[UNTRAINED.label]
    figures = f"{measure} {number(level)}, and the probe's interval starts at {number(low)}"
    return (Check(name, claim, bool(low > level), figures),)


def _best_control(controls: pd.Series, measure: str) -> str:
    label = controls.idxmax()
    words = next(control.words for control in CONTROLS if control.label == label)
    return f"The best control on the new data, {words}, has {measure} {number(controls[label])}."
