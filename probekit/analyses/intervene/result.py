"""What `intervene` returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from probekit.analyses.intervene.edits import N_RANDOM
from probekit.analyses.intervene.effects import LEAST_CLOSED, PREDICTIONS, Effects, deciding
from probekit.analyses.intervene.summary import GLOSSARY, TargetSummary, capitalised, doubts
from probekit.evidence.dataset import Dataset
from probekit.evidence.named_targets import UNEXPLAINED
from probekit.evidence.results.several_targets import TargetsResult
from probekit.models.components import site_among
from probekit.plots import interventions
from probekit.reporting.checks import summary_of
from probekit.reporting.result import Plot, Result

_READ = {"r2": "float", "untrained_r2": "float", "history_r2": "float", "supported": "boolean"}
_SHOWN = [
    "verdict", "r2", "untrained_r2", "prediction", "erased_kl", "closed", "random_closed", "used",
]  # fmt: skip


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class InterventionResult(Result):
    """Whether a target can be read at each site (`supported`), and whether it is `used` there.

    `table` is indexed by site and target. Its effects are those on the prediction, "next" or
    "later", that the verdict rests on.

    Attributes:
        site: The site that the summary is about: where steering the first target does most.
        by_prediction: The effects on the next prediction, and on the later ones together.
        by_lag: The effects at each number of tokens after the edit.
        by_position: The effects on the next prediction, at each position edited.
        probe: The probe for the same sites, targets and positions, with all its controls. None
            where too few prefixes differ to hold any out.
    """

    key = "intervene"
    title = "Interventions"

    site: str
    by_prediction: pd.DataFrame
    by_lag: pd.DataFrame
    by_position: pd.DataFrame
    probe: TargetsResult | None

    def shown_table(self) -> pd.DataFrame:
        return self.table[_SHOWN].rename(columns={"untrained_r2": "untrained"})

    def plots(self) -> dict[str, Plot]:
        return {
            "effects": Plot(
                "Whether the target can be read, what steering it does, and what erasing it does. "
                f"Each random control is the strongest of {N_RANDOM}.",
                lambda: interventions.effects(self.table, LEAST_CLOSED, self.settings["reference"]),
                several_panels=True,
            ),
            "lags": Plot(
                f"How long steering lasts: KL from the {self.settings['reference']}, had it read "
                "the donor.",
                self._draw_lags,
                several_panels=True,
                question="How long does an edit last?",
            ),
        }

    def details(self) -> dict[str, pd.DataFrame | str]:
        return {
            "How to read the table": GLOSSARY,
            "The next prediction, and the later ones": self.by_prediction,
            "The next prediction, by the position edited": self.by_position,
            **({} if self.probe is None else {"The probe": self.probe.table}),
        }

    def record(self) -> dict[str, Any]:
        sites = {site: self.table.loc[site] for site in self.table.index.unique("site")}
        tables = {name: getattr(self, name) for name in ("by_prediction", "by_lag", "by_position")}
        probe = None if self.probe is None else self.probe.table
        return {"site": self.site, "sites": sites, **tables, "probe": probe}

    def _draw_lags(self, site: str | None = None) -> Figure:
        """Each target at `site`, or by default at the site where steering it does most."""
        if site is not None:
            site = site_among(site, self.table.index.unique("site"))
        targets = self.table.index.unique("target")
        places = {target: site or _headline_site(self.by_prediction, target) for target in targets}
        # Steering the unexplained part leaves the next ideal prediction as it was.
        lines = {
            (t, s): self.by_lag.xs(s).xs(t).iloc[int(t == UNEXPLAINED) :] for t, s in places.items()
        }
        return interventions.steering_by_lag(lines, self.settings["reference"])


def conclude(
    dataset: Dataset,
    reading: TargetsResult | None,
    effects: Mapping[tuple[str, str], Effects],
    settings: Mapping[str, Any],
    notes: Sequence[str],
) -> InterventionResult:
    probes = {} if reading is None else reading.results
    lines, by_prediction, by_lag, by_position = {}, {}, {}, {}
    for (site, target), found in effects.items():
        both = {name: found.line(lags) for name, lags in PREDICTIONS.items()}
        prediction = "later" if target == UNEXPLAINED else deciding(both)
        probed = probes[target].table.loc[site].to_dict() if target in probes else {}
        read = {column: probed.get(column) for column in _READ}
        edit = {"rank": found.rank, "prediction": prediction}
        lines[site, target] = read | edit | both[prediction] | {"verdict": probed.get("verdict")}
        for name, line in both.items():
            by_prediction[site, target, name] = line
        for lag in range(settings["horizon"] + 1):
            by_lag[site, target, lag] = found.line(slice(lag, lag + 1))
        for position, line in found.by_position().items():
            by_position[site, target, position] = line
    table = _frame(lines).astype(_READ | {"used": "boolean", "verdict": "string"})
    predictions = _frame(by_prediction, "prediction").astype({"used": "boolean"})

    summaries = []
    for target in settings["target"]:
        site = _headline_site(predictions, target)
        own: Any = table.xs(target, level="target"), predictions.xs(site).xs(target)
        summaries.append(TargetSummary(target, site, *own))
    checks = [check for words in summaries for check in words.checks(len(summaries) > 1)]
    finding = capitalised("; ".join(words.finding() for words in summaries)) + "."
    remarks = [*(words.remark() for words in summaries), *_remarks(dataset, table, settings)]
    is_undefined = any(e.erased.undefined or e.steered.undefined for e in effects.values())
    of_probes = [warning for probe in probes.values() for warning in probe.warnings]
    return InterventionResult(
        summary=summary_of(finding, checks, [" ".join(filter(None, remarks))]),
        checks=tuple(checks),
        table=table,
        warnings=tuple(dict.fromkeys([*doubts(table, is_undefined), *of_probes, *notes])),
        settings=settings,
        site=summaries[0].site,
        by_prediction=predictions,
        by_lag=_frame(by_lag, "lag").drop(columns="used"),
        by_position=_frame(by_position, "position"),
        probe=reading,
    )


def _frame(lines: Mapping[Any, dict[str, Any]], *levels: str) -> pd.DataFrame:
    index = pd.MultiIndex.from_tuples(list(lines), names=["site", "target", *levels])
    return pd.DataFrame(list(lines.values()), index)


def _headline_site(predictions: pd.DataFrame, target: str) -> str:
    """Where it is used for most predictions; then where steering closes, or erasing costs, most."""
    order = ["used", "closed", "erased_kl"]
    ranks = predictions.xs(target, level="target").groupby("site", sort=False)[order]
    return str(ranks.sum().sort_values(order, ascending=False, kind="stable").index[0])


def _remarks(dataset: Dataset, table: pd.DataFrame, settings: Mapping[str, Any]) -> list[str]:
    process, window = dataset.process, settings["window"]
    remarks = [f"Each edit covers the last {window} positions."] if window > 1 else []
    if process is None:
        remarks.append(
            "There is no ideal observer, so each KL is from the unedited model: for steering, "
            "after it has read the donor."
        )
    elif settings["target"] == ["beliefs"] and isinstance(dataset.request.target, str):
        remarks.append(
            f"On {process.name} the ideal prediction fixes the belief, so this cannot show that "
            "the model uses more than its next prediction."
        )
    if table["used"].notna().any():
        remarks.append(f"Use needs steering to close {LEAST_CLOSED:.0%}, and beat random edits.")
    if table["used"].any():
        remarks.append("An edit also moves whatever is correlated with the target at its site.")
    return remarks
