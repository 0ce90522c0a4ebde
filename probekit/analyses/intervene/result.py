"""What `intervene` returns, and its finding in plain words."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from probekit.analyses.intervene.edits import N_RANDOM
from probekit.analyses.intervene.effects import LEAST_CLOSED, PREDICTIONS, Effects, deciding
from probekit.errors import require_choice
from probekit.evidence.named_targets import UNEXPLAINED
from probekit.evidence.results.several_targets import TargetsResult
from probekit.plots import interventions
from probekit.processes.process import Process
from probekit.reporting.result import Plot, Result
from probekit.reporting.tables import format_cell as number

_READ = ["r2", "untrained_r2", "history_r2", "supported"]
_SHOWN = ["r2", "untrained_r2", "supported", "prediction", "closed", "random_closed", "used"]
_THINGS = {
    "beliefs": "the belief",
    UNEXPLAINED: "the part of the belief that the next token does not reveal",
}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class InterventionResult(Result):
    """Whether the belief can be read at each site (`supported`), and whether it is `used` there.

    `table` is indexed by site and target. Its effects are those on the prediction, "next" or
    "later", that the verdict rests on.

    Attributes:
        site: The site that the summary is about: where steering the belief does most.
        by_prediction: The effects on the next prediction, and on the later ones together.
        by_lag: The effects at each number of tokens after the edit.
        probe: The probe for the same sites and targets, with all its controls.
    """

    key = "intervene"
    title = "Interventions"

    site: str
    by_prediction: pd.DataFrame
    by_lag: pd.DataFrame
    probe: TargetsResult

    def shown_table(self) -> pd.DataFrame:
        return self.table[_SHOWN].rename(columns={"untrained_r2": "untrained"})

    def plots(self) -> dict[str, Plot]:
        return {
            "effects": Plot(
                "Whether the target can be read, what steering it does, and what erasing it does. "
                f"Each random control is the strongest of {N_RANDOM}.",
                lambda: interventions.effects(self.table, threshold=LEAST_CLOSED),
                several_panels=True,
            ),
            "lags": Plot(
                "How long steering lasts: KL from the ideal observer who holds the new belief.",
                self._draw_lags,
                several_panels=True,
            ),
        }

    def details(self) -> dict[str, pd.DataFrame | str]:
        return {
            "How to read the table": _GLOSSARY,
            "The next prediction, and the later ones": self.by_prediction,
            "The probe": self.probe.table,
        }

    def record(self) -> dict[str, Any]:
        sites = {site: self.table.loc[site] for site in self.table.index.unique("site")}
        tables = {"by_prediction": self.by_prediction, "by_lag": self.by_lag}
        return {"site": self.site, "sites": sites, **tables, "probe": self.probe.table}

    def _draw_lags(self, site: str | None = None) -> Figure:
        """Each target at `site`, or by default at the site where steering it does most."""
        if site is not None:
            require_choice("site", site, self.table.index.unique("site"))
        targets = self.table.index.unique("target")
        places = {target: site or _headline_site(self.by_prediction, target) for target in targets}
        # Steering the unexplained part leaves the next ideal prediction as it was.
        lines = {
            (t, s): self.by_lag.xs(s).xs(t).iloc[int(t == UNEXPLAINED) :] for t, s in places.items()
        }
        return interventions.steering_by_lag(lines)


def conclude(
    process: Process,
    reading: TargetsResult,
    effects: Mapping[tuple[str, str], Effects],
    ranks: Mapping[tuple[str, str], int],
    settings: Mapping[str, Any],
) -> InterventionResult:
    lines, by_prediction, by_lag = {}, {}, {}
    for (site, target), found in effects.items():
        both = {name: found.line(lags) for name, lags in PREDICTIONS.items()}
        prediction = "later" if target == UNEXPLAINED else deciding(both)
        read = reading[target].table.loc[site, _READ].to_dict()
        edit = {"rank": ranks[site, target], "prediction": prediction}
        lines[site, target] = read | edit | both[prediction]
        for name, line in both.items():
            by_prediction[site, target, name] = line
        for lag in range(settings["horizon"] + 1):
            by_lag[site, target, lag] = found.line(slice(lag, lag + 1))
    table = _frame(lines).astype({"supported": "boolean"})
    predictions = _frame(by_prediction, "prediction")
    is_undefined = any(e.erased.undefined or e.steered.undefined for e in effects.values())
    shared = {k: v for k, v in reading.settings.items() if k != "ngram_order"}
    return InterventionResult(
        summary=_summary(process, table, predictions),
        table=table,
        warnings=(*_warnings(table, is_undefined), *reading["beliefs"].warnings),
        settings=shared | dict(settings),
        site=_headline_site(predictions, "beliefs"),
        by_prediction=predictions,
        by_lag=_frame(by_lag, "lag").drop(columns="used"),
        probe=reading,
    )


def _frame(lines: Mapping[Any, dict[str, Any]], *levels: str) -> pd.DataFrame:
    index = pd.MultiIndex.from_tuples(list(lines), names=["site", "target", *levels])
    return pd.DataFrame(list(lines.values()), index).astype({"used": "boolean"})


def _headline_site(predictions: pd.DataFrame, target: str) -> str:
    """Where the target is used for the most predictions, and then where steering closes most."""
    ranks = predictions.xs(target, level="target").groupby("site", sort=False)[["used", "closed"]]
    return str(ranks.sum().sort_values(["used", "closed"], ascending=False, kind="stable").index[0])


def _summary(process: Process, table: pd.DataFrame, predictions: pd.DataFrame) -> str:
    sentences = []
    targets = table.index.unique("target")
    for target in targets:
        lines, site = table.xs(target, level="target"), _headline_site(predictions, target)
        line = lines.loc[site]
        sentences += [_verdicts(line, _THINGS[target], site), _steering(line)]
        later = predictions.at[(site, target, "later"), "closed"]
        if line["prediction"] == "next" and pd.notna(later):
            sentences.append(f"For later predictions it closes {_share(later)}.")
        sentences.append(_erasing(line))
        if len(lines) > 1 and lines["used"].any():
            sentences.append(f"It is used at {lines['used'].sum()} of the {len(lines)} sites.")
    if UNEXPLAINED not in targets:
        sentences.append(
            f"On {process.name} the ideal prediction fixes the belief, so this cannot show that "
            "the model uses more than its next prediction."
        )
    if table["used"].any():
        sentences.append("An edit also moves whatever is correlated with the belief at its site.")
    return " ".join(filter(None, sentences))


def _verdicts(line: Any, thing: str, site: str) -> str:
    def word(verdict: Any, yes: str, no: str, missing: str) -> str:
        return missing if pd.isna(verdict) else yes if verdict else no

    read = word(
        line["supported"], "can be read", "cannot be read better than from the controls",
        "gets no verdict from the probe",
    )  # fmt: skip
    use = word(line["used"], "is used", "is not shown to be used", "has no verdict on use")
    scores = (
        f"R² {number(line['r2'])}; untrained {number(line['untrained_r2'])}, raw tokens "
        f"{number(line['history_r2'])}"
    )
    return f"At {site}, {thing} {read} ({scores}), and {use}."


def _predictions(line: Any) -> str:
    return "the next prediction" if line["prediction"] == "next" else "later predictions"


def _steering(line: Any) -> str:
    if pd.isna(line["closed"]):
        return (
            "Too few other beliefs were found that change the ideal prediction, so steering has "
            "nothing to aim at. More trials, or a longer length or horizon, may find some."
        )
    if pd.isna(line["used"]):
        return "The site has one feature, so there is no random direction to compare with."
    if abs(line["closed"]) < 1e-5 and abs(line["random_closed"]) < 1e-5:
        return f"Neither steering it nor a random edit there changes {_predictions(line)}."
    return (
        f"For {_predictions(line)}, steering it closes {_share(line['closed'])} of the KL to the "
        f"ideal from the new belief, and the best of {N_RANDOM} random edits "
        f"{_share(line['random_closed'])}"
        + ("." if line["used"] else f"; use needs {LEAST_CLOSED:.0%}, and more than they do.")
    )


def _share(closed: float) -> str:
    return "none" if closed < 0.0005 else f"{closed:.1%}"


def _erasing(line: Any) -> str:
    random = max(line["random_subspace_kl"], line["equal_norm_kl"])
    if not max(abs(line["erased_kl"] - line["kl"]), random - line["kl"]) > 1e-7:
        return ""
    return (
        f"Erasing it takes the model's own KL from {line['kl']:.2g} to {line['erased_kl']:.2g} "
        f"nats, against at most {random:.2g} for random edits."
    )


def _warnings(table: pd.DataFrame, is_undefined: bool) -> list[str]:
    def where(mask: pd.Series) -> str:
        return ", ".join(f"{target} at {site}" for site, target in table.index[mask.fillna(False)])

    found = []
    if rough := where(table["used"] & (table["distance_closed"] < LEAST_CLOSED)):
        found.append(
            f"Steering closes under half of the total variation distance for {rough}. KL also "
            "falls when an edit only makes a confident prediction vague, so the model may not be "
            "predicting from the new belief."
        )
    if poor := where(~table["used"] & (table["kl"] > (1 - LEAST_CLOSED) * table["unsteered_kl"])):
        found.append(
            f"The model's own error is over half of the KL that steering has to close for {poor}, "
            "so even a perfect edit might not pass."
        )
    if is_undefined:
        found.append("Some edits gave logits that are not numbers, which count as a uniform guess.")
    return found


_GLOSSARY = f"""\
r2, untrained_r2, history_r2, supported: the probe's figures and verdict. They say whether the \
target can be read, and nothing about use.
kl, erased_kl: KL from the ideal observer to the model, before and after LEACE at one position.
random_subspace_kl, equal_norm_kl: the largest KL after projecting out any of {N_RANDOM} random \
subspaces of the same rank, and after any of {N_RANDOM} random edits of the same rank and norm.
unsteered_kl, steered_kl, random_steered_kl: KL from the ideal observer who holds the new belief, \
to the model without an edit, after steering, and after the best of {N_RANDOM} random edits of the \
same rank and norm.
closed, random_closed: the share of unsteered_kl that those remove. closed_low and closed_high \
are a 95% interval over the held-out groups. distance_closed is the share in total variation.
cases, gap: how many predictions were compared, and the mean total variation between the ideal \
ones from the old and the new belief.
used: for the next prediction or the later ones, closed is at least {LEAST_CLOSED} and above \
random_closed. It means that information correlated with the target is used.
n/a: the ideal prediction hardly changes, or there are too few cases."""
