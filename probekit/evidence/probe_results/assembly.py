"""From the scores of a model and its controls to the result for each target."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from probekit.arrays import Floats
from probekit.evidence.controls import HISTORY, NGRAM, UNTRAINED
from probekit.evidence.evaluation import Evaluation
from probekit.evidence.origin import HeldOut, Origin, Places
from probekit.evidence.predictions import prediction_warnings
from probekit.evidence.probe_results.classes_result import ClassesResult
from probekit.evidence.probe_results.geometry import Points, geometry_table, r2_by_direction
from probekit.evidence.probe_results.probe_result import ProbeResult
from probekit.evidence.probe_results.several_targets import TargetsResult, targets_result
from probekit.evidence.probe_results.summary import SiteSummary, basis_of, caveats
from probekit.evidence.probe_results.table import headline_site, site_table
from probekit.evidence.readouts.score import Score
from probekit.evidence.targets import Target
from probekit.evidence.verdict import SiteTests, is_models_own, run_tests
from probekit.reporting.checks import opening, summary_of
from probekit.threads import sharing_cores

Remarks = Callable[[str | None], list[str]]  # further sentences for a summary, given its verdict


@sharing_cores()
def result_of(
    evaluation: Evaluation, remarks: Remarks | None = None
) -> ProbeResult | TargetsResult:
    """Return the result, which is a `TargetsResult` if the targets came as a list or mapping."""
    dataset = evaluation.dataset
    results = {t.name: target_result(evaluation, t, remarks) for t in dataset.targets}
    if dataset.has_several_targets:
        return targets_result(evaluation, results)
    return next(iter(results.values()))


@sharing_cores()
def target_result(
    evaluation: Evaluation, target: Target, remarks: Remarks | None = None
) -> ProbeResult:
    dataset, source = evaluation.dataset, evaluation.source
    scores = evaluation.model[target.name]
    baseline = dataset.baseline(target.name)
    tests, table = _tested(evaluation, target)
    site = headline_site(table, tests)
    controls = {c.name: evaluation.draws(c, target.name, site) for c in (UNTRAINED, HISTORY)}

    def by_position(draws: Mapping[str, list[Score]]) -> pd.DataFrame:
        def r2(own: list[Score]) -> Floats:
            return 1 - np.mean([draw.by_position for draw in own], axis=0) / baseline.by_position

        curves = {name: r2(own) for name, own in draws.items() if own}
        return pd.DataFrame(curves).rename_axis("position").dropna()

    points, error = _points(evaluation, target), evaluation.prediction_error
    restarts = _restarts(evaluation, table, site) if target.name == "beliefs" else None
    doubts = [*_leaks(table, tests), *source.doubts, *dataset.doubts]
    misfit = []
    if error is not None and dataset.process is not None and not is_models_own(evaluation):
        misfit = prediction_warnings(error, dataset.process, dataset.rows)
    words, verdict = SiteSummary(evaluation, target, table, site, tests[site]), tests[site].verdict
    finding, checks = words.finding(), words.checks()
    closing = [*(remarks(verdict.value) if remarks else []), *words.remarks()]
    shared: dict[str, Any] = {
        "summary": summary_of(f"{opening(verdict.value)}: {finding}", checks, closing),
        "checks": checks,
        "table": table,
        "warnings": (
            *doubts, *misfit, *caveats(evaluation, site, restarts), *evaluation.notes,
            *source.notes, *dataset.rows.notes,
        ),
        "settings": _settings(evaluation, target),
        "site": site,
        "verdict": verdict.value,
        "memory": tests[site].memory,
        "gain_by_window": _gain_by_window(tests, "value"),
        "gain_by_window_low": _gain_by_window(tests, "low"),
        "gain_by_window_high": _gain_by_window(tests, "high"),
        "observer_tokens": None if error is None else error.observer_tokens,
        "kl": None if error is None else error.mean,
        "kl_by_position": None if error is None else error.by_position,
        "r2_by_position": by_position({name: [score] for name, score in scores.items()}),
        "controls_by_position": by_position(controls),
        "restarts": restarts,
        "points": points,
        "graph": dataset.graph if target.name == "beliefs" else None,
        "_readouts": {name: score.probe.fitted_state() for name, score in scores.items()},
        "_strength": tests[site].strength,
        "_finding": finding,
        "_origin": Origin.of(dataset, target, source.identity),
        "_held_out": _held_out(evaluation, target, site),
    }  # fmt: skip
    if baseline.scatter is None:
        confusions = {name: score.confusion for name, score in scores.items()}
        empty = pd.DataFrame()
        return ClassesResult(
            **shared, r2_by_direction=empty, geometry=empty, _confusions=confusions
        )
    return ProbeResult(
        **shared,
        r2_by_direction=r2_by_direction(baseline.scatter, scores, controls),
        geometry=geometry_table(scores, points, baseline.by_group.sum()),
    )


def _tested(evaluation: Evaluation, target: Target) -> tuple[dict[str, SiteTests], pd.DataFrame]:
    tests = {site: run_tests(evaluation, target, site) for site in evaluation.model[target.name]}
    return tests, site_table(evaluation, target, tests)


def _points(evaluation: Evaluation, target: Target) -> Points:
    dataset, scores = evaluation.dataset, evaluation.model[target.name]
    rows, process, chosen = dataset.rows, dataset.process, dataset.set_of(target.name).points
    untrained = {site: evaluation.draws(UNTRAINED, target.name, site) for site in scores}
    values = target.values[chosen]
    return Points(
        truth=np.eye(target.width)[values] if target.is_classes else values,
        weight=rows.weight[chosen],
        position=rows.position[chosen],
        next_token=None if process is None else process.next_token_from(rows.beliefs[chosen]),
        readout={site: score.points for site, score in scores.items()},
        shuffled={site: score.shuffled.points for site, score in scores.items() if score.shuffled},
        untrained={site: draws[0].points for site, draws in untrained.items() if draws},
        labels=target.labels,
    )


def _held_out(evaluation: Evaluation, target: Target, site: str) -> HeldOut | None:
    places, readings = Places.of(evaluation.dataset), evaluation.model[target.name][site].readings
    if places is None or readings is None:
        return None
    kept = evaluation.dataset.set_of(target.name).scored
    return HeldOut(places, replace(target, kept=kept, of_belief=None, ideal=None), readings)


def _gain_by_window(tests: Mapping[str, SiteTests], figure: str) -> pd.DataFrame:
    gains = {
        site: {test.name: getattr(test.gain, figure) for test in own.windows if test.gain}
        for site, own in tests.items()
    }
    return pd.DataFrame(gains, dtype=float).sort_index().rename_axis("window")


def _leaks(table: pd.DataFrame, tests: Mapping[str, SiteTests]) -> list[str]:
    if below := [site for site, own in tests.items() if own.withheld == "below_chance"]:
        return [
            f"Untrained networks are far below chance at {', '.join(below)}. That happens when "
            "near copies have different labels, such as a true and a false claim about one thing, "
            "and one is fitted on while the other is held out. Pass groups= to keep them together."
        ]
    leaking = [site for site, own in tests.items() if own.withheld == "leak"]
    if not leaking:
        return []
    accuracy, ideal = table.loc[leaking[0], ["accuracy", "ideal_accuracy"]]
    return [
        f"There is a leak at {', '.join(leaking)}: accuracy is {accuracy:.3f}, where the ideal "
        f"observer gets {ideal:.3f}, and no causal model can beat that. The activations have seen "
        "later tokens or the states themselves, or the data is not this process's."
    ]


def _restarts(evaluation: Evaluation, table: pd.DataFrame, site: str) -> pd.DataFrame | None:
    if not evaluation.dataset.restarts:
        return None
    tables = [table, *(_tested(evaluation, other)[1] for other in evaluation.dataset.restarts)]
    levels = ["untrained_r2", "history_r2", "ngram_r2", "token_r2"]
    lines = pd.concat(
        [found.loc[[site], ["r2", *levels, "gain", "p_value", "supported"]] for found in tables]
    )
    return lines.set_axis(pd.RangeIndex(len(lines), name="restart"))


def _settings(evaluation: Evaluation, target: Target) -> dict[str, Any]:
    dataset, source = evaluation.dataset, evaluation.source
    process, rows = dataset.process, dataset.rows
    table = evaluation.controls[target.name].get(NGRAM.name) if evaluation.controls else None
    return {
        "model": source.name,
        **source.settings,
        "process": None if process is None else process.name,
        **({"basis": basis_of(process)} if process is not None and process.extracted else {}),
        "target": target.name,
        **({} if rows.unit == "token" else {"unit": rows.unit, "pool": ", ".join(rows.pools)}),
        "protocol": dataset.protocol,
        "length": rows.length,
        "rows": int(target.kept.sum()),
        "row_source": rows.source,
        "split": rows.split,
        "groups": rows.n_groups,
        "untrained_draws": {family: len(draws) for family, draws in evaluation.untrained.items()},
        "ngram_order": None if table is None else table.order,
        "seed": dataset.seed,
    }
