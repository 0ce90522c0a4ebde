"""What `intervene` returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from probekit.analyses.intervene import edits, effects, summary
from probekit.analyses.intervene.edits import Effects, Outcome
from probekit.analyses.intervene.effects import PREDICTIONS
from probekit.arrays import Ints
from probekit.errors import require_choice
from probekit.evidence.named_targets import UNEXPLAINED
from probekit.evidence.probe_results.several_targets import TargetsResult
from probekit.models.components import site_among
from probekit.plots import interventions
from probekit.reporting.result import Plot, Result

_READ = {
    "r2": "float", "untrained_r2": "float", "history_r2": "float", "supported": "boolean",
    "verdict": "string",
}  # fmt: skip
_SHOWN = {
    "verdict": "verdict", "r2": "r2", "prediction": "prediction", "erased_kl": "erased_kl",
    "closed": "closed", "donor_closed": "donor", "replaced_closed": "replaced", "use": "use",
}  # fmt: skip


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class InterventionResult(Result):
    """Whether a target can be read at each site (`supported`), and whether it is `used` there.

    `table` is indexed by site and target. Its effects are those on the prediction, "next" or
    "later", that the verdict rests on. `details()` explains each column.

    Attributes:
        site: The site that the summary leads with: where steering the first target does most.
        by_prediction: The effects on the next prediction, and on the later ones together.
        by_lag: The effects at each number of tokens after the edit.
        by_position: The effects on the next prediction at each position edited, or for a memory
            those on the later ones.
        by_block: The share of the KL that each part of the donor's memory closes, over the later
            predictions and at each lag. None unless "cache" or "state" was edited.
        probe: The probe for the same sites, targets and positions, with all its controls. None
            where too few prefixes differ to hold any out. A memory is not probed.
    """

    key = "intervene"
    title = "Interventions"

    site: str
    by_prediction: pd.DataFrame
    by_lag: pd.DataFrame
    by_position: pd.DataFrame
    by_block: pd.DataFrame | None
    probe: TargetsResult | None

    def shown_table(self) -> pd.DataFrame:
        return self.table[list(_SHOWN)].rename(columns=_SHOWN)

    def plots(self) -> dict[str, Plot]:
        reference = self.settings["reference"]
        plots = {
            "effects": Plot(
                "Whether the target can be read, what steering it does, and what erasing it does. "
                f"Each random control is the strongest of {self.settings['random_edits']}.",
                lambda: interventions.effects(self.table, reference),
                several_panels=True,
            ),
            "lags": Plot(
                f"How long steering lasts: KL from the {reference}, had it read the donor.",
                self._draw_lags,
                several_panels=True,
                question="How long does an edit last?",
            ),
        }
        if self.by_block is not None:
            plots["blocks"] = Plot(
                "The share of the KL that each part of the donor's memory closes when it is "
                "patched in alone. Block 0's cache is made from the tokens themselves. The last "
                "position is patched only where the donor ends in the same token.",
                self._draw_blocks,
                question="Where does the model keep its past?",
            )
        return plots

    def details(self) -> dict[str, pd.DataFrame | str]:
        return {
            "How to read the table": summary.GLOSSARY,
            "The next prediction, and the later ones": self.by_prediction,
            "By the position edited": self.by_position,
            **({} if self.by_block is None else {"The donor's memory, by part": self.by_block}),
            **({} if self.probe is None else {"The probe": self.probe.table}),
        }

    def record(self) -> dict[str, Any]:
        names = ("by_prediction", "by_lag", "by_position", "by_block")
        return _record(self.table, self.site, self.probe) | {n: getattr(self, n) for n in names}

    def _draw_lags(self, site: str | None = None) -> Figure:
        """Draw each target at `site`, or by default at its leading site and in the whole memory."""
        memory, lines = self.settings["memory"], {}
        for target in self.table.index.unique("target"):
            sites = [_leading_site(self.by_prediction, target, memory), *memory[:1]]
            for own in sites if site is None else [site_among(site, self.table.index.unique(0))]:
                # Steering the unexplained part leaves the next ideal prediction as it was.
                first = int(target == UNEXPLAINED or own in memory)
                lines[target, own] = self.by_lag.xs(own).xs(target).iloc[first:]
        return interventions.steering_by_lag(lines, self.settings["reference"])

    def _draw_blocks(self, target: str | None = None, ax: Axes | None = None) -> Axes:
        assert self.by_block is not None
        targets = list(self.by_block.index.unique("target"))
        require_choice("target", target or targets[0], targets)
        table: Any = self.by_block.xs(target or targets[0])
        return interventions.donor_by_block(table.drop(columns="later"), ax=ax)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SteeringResult(Result):
    """What steering a target `to` one value does to a metric, beside random directions.

    `table` is indexed by site and target, and is for the strength nearest to 1. The metric is that
    of the next prediction, or for a memory that of the one after it.

    Attributes:
        site: The site where the metric moves most.
        by_strength: The same figures at each strength.
        probe: The probe for the same sites and positions, or None, as in `InterventionResult`.
    """

    key = "intervene"
    title = "Steering"

    site: str
    by_strength: pd.DataFrame
    probe: TargetsResult | None

    def shown_table(self) -> pd.DataFrame:
        shown = ["verdict", "r2", "unedited", "metric", "random_low", "random_high", "beats_random"]
        return self.table[shown]

    def plots(self) -> dict[str, Plot]:
        caption = (
            "The metric against the strength of steering, with the 95% interval of its change. The "
            f"grey band spans {self.settings['random_edits']} random directions of the same norm."
        )
        return {"strengths": Plot(caption, self._draw_strengths)}

    def details(self) -> dict[str, pd.DataFrame | str]:
        return {
            "How to read the table": summary.STEERING_GLOSSARY,
            "Every strength": self.by_strength,
            **({} if self.probe is None else {"The probe": self.probe.table}),
        }

    def record(self) -> dict[str, Any]:
        return _record(self.table, self.site, self.probe) | {"by_strength": self.by_strength}

    def _draw_strengths(self, site: str | None = None, ax: Axes | None = None) -> Axes:
        site = site_among(site or self.site, self.table.index.unique("site"))
        lines: Any = self.by_strength.xs(site)
        title = f"{self.settings['target'][0]} to {self.settings['to']}, at {site}"
        return interventions.strengths(lines, self.settings["metric"], title, ax=ax)


def _record(table: pd.DataFrame, site: str, probe: TargetsResult | None) -> dict[str, Any]:
    sites = {name: table.loc[name] for name in table.index.unique("site")}
    return {"site": site, "sites": sites, "probe": None if probe is None else probe.table}


class Tables:
    """Collects the lines of an `InterventionResult`, so that each target's trials can be let go."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings, self.is_undefined = settings, False
        self.ranks: dict[tuple[str, str], int] = {}
        self.lines: dict[str, dict[Any, dict[str, Any]]] = {
            level: {} for level in ("prediction", "lag", "position", "part")
        }

    def add(self, target: str, found: Mapping[str, Effects], position: Ints, group: Ints) -> None:
        """Take in a target's effects by site, with each trial's position and independent unit."""
        lags = {lag: slice(lag, lag + 1) for lag in range(self.settings["horizon"] + 1)}
        for site, own in found.items():
            self.ranks[site, target] = own.rank
            for level, spans in (("prediction", PREDICTIONS), ("lag", lags)):
                for name, span in spans.items():
                    self.lines[level][site, target, name] = effects.line(own, group, span)
            first = PREDICTIONS["later" if site in self.settings["memory"] else "next"]
            for at in np.unique(position).tolist():
                line = effects.position_line(own, group, position == at, first)
                self.lines["position"][site, target, at] = line
            later = {"later": PREDICTIONS["later"]} | {f"lag_{n}": lags[n] for n in lags if n}
            for part in [edits.DONOR, *own.parts] if own.parts else ():
                shares = {name: effects.patched(own, group, part, at) for name, at in later.items()}
                self.lines["part"][target, "all" if part == edits.DONOR else part] = shares
            self.is_undefined |= own.erased.has_undefined or own.steered.has_undefined

    def result(
        self, probe: TargetsResult | None, remarks: Sequence[str], notes: Sequence[str]
    ) -> InterventionResult:
        memory, targets, sites = (self.settings[name] for name in ("memory", "target", "sites"))
        both = self.lines["prediction"]

        def by_site(level: str) -> pd.DataFrame:
            lines = sorted(self.lines[level].items(), key=lambda item: sites.index(item[0][0]))
            return _frame(dict(lines), "site", "target", level)

        lines = {}
        for site in sites:
            for target in targets:
                used = {name: both[site, target, name]["used"] for name in PREDICTIONS}
                # The verdict rests on the first prediction to pass, else on the first to fail.
                prediction = max(used, key=lambda name: (used[name] is True, used[name] is False))
                prediction = "later" if target == UNEXPLAINED or site in memory else prediction
                rest = both.get((site, UNEXPLAINED, "later"), {}) if target == "beliefs" else {}
                line = both[site, target, prediction]
                lines[site, target] = {
                    **_reading(probe, site, target),
                    "rank": self.ranks[site, target],
                    "prediction": prediction,
                    **line,
                    "use": _use(line["used"], used["later"] or rest.get("used")),
                }
        table = _frame(lines, "site", "target").astype(_READ | {"used": "boolean", "use": "string"})
        by_prediction = by_site("prediction").astype({"used": "boolean"})
        by_block = _frame(self.lines["part"], "target", "part") if self.lines["part"] else None
        leading = {target: _leading_site(by_prediction, target, memory) for target in targets}
        words = summary.Summary(table, by_prediction, by_block, leading, self.settings)
        return InterventionResult(
            summary=words.text(remarks),
            checks=words.checks,
            table=table,
            warnings=_warnings(summary.doubts(table, self.is_undefined), probe, notes),
            settings=self.settings,
            site=leading[targets[0]],
            by_prediction=by_prediction,
            by_lag=by_site("lag").drop(columns="used"),
            by_position=by_site("position"),
            by_block=by_block,
            probe=probe,
        )


def steering_result(
    outcomes: Mapping[str, Outcome],
    group: Ints,
    probe: TargetsResult | None,
    settings: Mapping[str, Any],
    notes: Sequence[str],
) -> SteeringResult:
    strengths, (target,) = settings["strengths"], settings["target"]
    main = min(strengths, key=lambda strength: (strength == 0, abs(strength - 1)))
    lines = {}
    by_strength: dict[tuple[str, float], dict[str, Any]] = {}
    for site, outcome in outcomes.items():
        lag = int(site in settings["memory"])
        found = effects.strength_lines(outcome, group, lag, len(strengths))
        by_strength |= {(site, size): line for size, line in zip(strengths, found, strict=True)}
        edit = {"strength": main, "lag": lag}
        lines[site, target] = _reading(probe, site, target) | edit | by_strength[site, main]
    table = _frame(lines, "site", "target").astype(_READ | {"beats_random": "boolean"})
    site = max(outcomes, key=lambda name: _merit(lines[name, target]))
    text, checks = summary.steering_summary(site, table.xs(target, level="target"), settings)
    return SteeringResult(
        summary=text,
        checks=checks,
        table=table,
        warnings=_warnings([], probe, notes),
        settings=settings,
        site=site,
        by_strength=_frame(by_strength, "site", "strength").astype({"beats_random": "boolean"}),
        probe=probe,
    )


def _merit(line: Mapping[str, Any]) -> tuple[bool, float]:
    return bool(line["beats_random"]), float(np.nan_to_num(abs(line["change"]), nan=-1))


def _use(is_used: bool | None, goes_past_next_token: bool | None) -> str | None:
    if not is_used:
        return None if is_used is None else summary.NOT_SHOWN
    return summary.USED if goes_past_next_token else summary.NEXT_TOKEN_PART


def _reading(probe: TargetsResult | None, site: str, target: str) -> dict[str, Any]:
    is_probed = probe is not None and (target, site) in probe.table.index
    line = probe.results[target].table.loc[site].to_dict() if probe and is_probed else {}
    return {column: line.get(column) for column in _READ}


def _warnings(
    doubts: Sequence[str], probe: TargetsResult | None, notes: Sequence[str]
) -> tuple[str, ...]:
    of_probes = [w for own in (probe.results.values() if probe else ()) for w in own.warnings]
    return tuple(dict.fromkeys([*doubts, *of_probes, *notes]))


def _frame(lines: Mapping[Any, dict[str, Any]], *levels: str) -> pd.DataFrame:
    return pd.DataFrame(list(lines.values()), pd.MultiIndex.from_tuples(list(lines), names=levels))


def _leading_site(predictions: pd.DataFrame, target: str, memory: Sequence[str]) -> str:
    """Return where a target is used for most predictions, then where steering closes most.

    A memory leads only if nothing else was edited, since the summary has other lines for it.
    """
    order = ["used", "closed", "erased_kl"]
    ranks = predictions.xs(target, level="target").groupby("site", sort=False)[order].sum()
    sites = ranks.sort_values(order, ascending=False, kind="stable").index
    return str(next((site for site in sites if site not in memory), memory[0] if memory else ""))
