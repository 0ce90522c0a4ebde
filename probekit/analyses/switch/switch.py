"""`probe_switch`: how fast a readout follows a mixture from one component to another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from probekit.analyses.switch.readings import TARGET, Reading, SwitchTrials
from probekit.data.rows import MAX_ROWS
from probekit.errors import ProbekitError
from probekit.evidence.dataset import Request, dataset_with_targets, require_process
from probekit.evidence.evaluation import Evaluation, Scorer, evaluate
from probekit.evidence.predictions import prediction_warnings
from probekit.evidence.readouts.score import Scores
from probekit.evidence.setup import Setup, activations_at, set_up
from probekit.evidence.statistics import Gain, gain_over
from probekit.evidence.untrained import UNTRAINED_DRAWS, for_each_untrained
from probekit.evidence.verdict import LEARNED_P
from probekit.models.components import site_among
from probekit.models.model import Model
from probekit.plans import Plan, planned
from probekit.plots import interventions
from probekit.processes.compositions import Mixture
from probekit.processes.process import Process
from probekit.reporting.checks import Check, summary_of
from probekit.reporting.result import Plot, Result
from probekit.reporting.tables import format_cell as number


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SwitchResult(Result):
    """How many tokens each site's readout takes to favour the new component, beside its controls.

    Attributes:
        site: The site that the summary is about: the one that follows the ideal observer best.
        curves: The mean of P(new component) - P(old), by tokens seen from the new component. Its
            columns are (site, reader), and the readers are ideal, model, untrained and history.
    """

    key = "switch"
    title = "Following a switch"
    table_key = "sites"

    site: str
    curves: pd.DataFrame

    def plots(self) -> dict[str, Plot]:
        caption = (
            f"The posterior over components around a switch: the ideal observer's, and the "
            f"readouts of {self.site} and of its controls, as means over the sequences. Each "
            "changes sides where it crosses 0."
        )
        return {"curves": Plot(caption, self._draw_curves)}

    def _draw_curves(self, site: str | None = None, ax: Axes | None = None) -> Axes:
        curves = self.curves[site_among(site or self.site, self.table.index)].dropna(axis=1)
        return interventions.switch_curves(curves.index, dict(curves), ax=ax)


@planned
def probe_switch(
    model: Any,
    mixture: Process,
    *,
    sites: str | Sequence[str] | None = None,
    position: int | None = None,
    length: int | None = None,
    trials: int = 1000,
    max_rows: int = MAX_ROWS,
    untrained: Any = None,
    untrained_draws: int = UNTRAINED_DRAWS,
    seed: int = 0,
    device: str | None = None,
    progress: bool = True,
) -> Plan[SwitchResult]:
    """Read the posterior over a mixture's components along sequences that are made to switch.

    The readout is fitted on the mixture's ordinary sequences, never on a prefix that it reads.

    Args:
        model: A probekit model, or a live transformer-lens or Hugging Face one. It is not changed.
        mixture: From `mixture`, usually with a `switch_rate`.
        sites: Where to read. Each block's output by default.
        position: Of the first token from the new component. Half of the length by default.
        length: Tokens in a sequence, with the default of `probe`.
        trials: How many switching sequences to read.
        max_rows: How many prefixes the readout is fitted on, at most.
        untrained: Untrained models of your own, as a further control.
        untrained_draws: How many untrained networks to make, of each kind.
        seed: Sets the samples, the folds and the controls.
        device: Where to run the model; CUDA where present.
        progress: Whether to show a bar.
    """
    if not isinstance(require_process(mixture), Mixture):
        raise ProbekitError(
            f"{mixture.name} has no components to switch between. Pass a mixture, such as "
            "pk.mixture([a, b], switch_rate=0.05)."
        )
    assert isinstance(mixture, Mixture)
    setup = set_up(
        model, Request(process=mixture, target=None, seed=seed), sites=sites, length=length,
        max_rows=max_rows, untrained=untrained, untrained_draws=untrained_draws, device=device,
    )  # fmt: skip
    switches = SwitchTrials(mixture, setup.dataset.rows, position, trials, seed)
    return Plan(_run, setup, switches, progress)


def _run(setup: Setup, switches: SwitchTrials, progress: bool) -> SwitchResult:
    scorer = Scorer(dataset_with_targets(setup.dataset, TARGET))
    evaluation = evaluate(scorer, setup.source, progress, scores_only=True)

    def follow(scores: Scores, make: Callable[[], Model]) -> dict[str, Reading]:
        features = activations_at(make(), switches.switching, setup.source.features)
        return switches.follow(scores[TARGET], features)

    trained, history = follow(evaluation.model, lambda: setup.model), switches.history(scorer)
    draws = {
        family: [partial(follow, *draw) for draw in zip(own, setup.untrained[family], strict=True)]
        for family, own in evaluation.untrained.items()
    }
    families, notes = for_each_untrained(draws, lambda readings: readings)
    curves: dict[tuple[str, str], Any] = {}
    lines, gains = {}, {}
    for site, own in trained.items():
        twins = [[draw[site] for draw in family] for family in families.values()]
        twin = max(map(Reading.mean, twins), key=switches.r2, default=switches.missing)
        readers = {"ideal": switches.ideal, "model": own, "untrained": twin, "history": history}
        curves |= {(site, name): reading.margin.mean(axis=0) for name, reading in readers.items()}
        low, high = switches.interval(own)
        lines[site] = (
            {"delay": switches.delay(own), "delay_low": low, "delay_high": high}
            | {f"{name}_delay": switches.delay(r) for name, r in readers.items() if r is not own}
            | {"r2": switches.r2(own)}
            | {f"{name}_r2": switches.r2(readers[name]) for name in ("untrained", "history")}
        )
        if twins:  # each sequence is a group
            losses = [[reading.loss for reading in family] for family in twins]
            gains[site] = gain_over(own.loss, losses, switches.baseline, len(trained))
            lines[site] |= {"gain": gains[site].value, "p_value": gains[site].p_value}
        else:
            lines[site] |= {"gain": np.nan, "p_value": np.nan}
    table = pd.DataFrame.from_dict(lines, orient="index").rename_axis("site")
    best, mixture, rows = str(table["r2"].idxmax()), switches.mixture, switches.ordinary
    checks = (_untrained_check(table.loc[best], gains.get(best)),)
    return SwitchResult(
        summary=_summary(table.loc[best], best, checks),
        checks=checks,
        table=table,
        warnings=(*notes, *_warnings(evaluation, mixture)),
        settings={
            "model": setup.model.name, "process": mixture.name, "length": rows.length,
            "position": switches.position, "trials": len(switches.baseline), "rows": len(rows),
            "seed": switches.seed,
        },
        site=best,
        curves=pd.DataFrame(curves, switches.tokens_since).rename_axis(columns=["site", "reader"]),
    )  # fmt: skip


def _untrained_check(line: Any, gain: Gain | None) -> Check:
    claim = "Follows the ideal posterior better than untrained networks"
    if gain is None:
        return Check("untrained", claim, None, "they could not be run")
    figures = f"R² {number(line['r2'])} against {number(line['untrained_r2'])}; {gain}"
    passed = gain.is_shown(LEARNED_P)
    return Check("untrained", claim, passed, figures, is_undecided=passed is None)


def _summary(line: Any, site: str, checks: Sequence[Check]) -> str:
    def delay(column: str) -> str:
        if np.isnan(line[column]):
            return "is not seen to change sides before the sequence ends"
        return f"changes sides after {line[column]:.1f} tokens"

    interval = ""
    if not np.isnan(line["delay"]):
        high = "past the end" if np.isnan(line["delay_high"]) else f"{line['delay_high']:.1f}"
        interval = f" (95% interval {line['delay_low']:.1f} to {high})"
    finding = (
        f"After a switch of component, the mean readout of {site} {delay('delay')}{interval}, and "
        f"the ideal observer's mean belief {delay('ideal_delay')}."
    )
    remarks = []
    if not np.isnan(line["history_r2"]):
        remarks.append(f"A linear function of the tokens has R² {number(line['history_r2'])}.")
    if line["delay"] < line["ideal_delay"] - 0.05:  # by enough to show in the sentence
        remarks.append("Sooner than the ideal observer is not better: a short memory can do that.")
    return summary_of(finding, checks, [" ".join(remarks)])


def _warnings(evaluation: Evaluation, mixture: Mixture) -> list[str]:
    dataset, error = evaluation.dataset, evaluation.prediction_error
    warnings = [*dataset.doubts, *evaluation.notes]
    if error is not None:
        warnings += prediction_warnings(error, mixture, dataset.rows)
    if not mixture.switch_rate:
        warnings.append(
            "This mixture never switches by itself, so the ideal observer does not expect it and "
            "the readout was fitted without one. Give it a switch_rate."
        )
    return [*warnings, *evaluation.source.notes]
