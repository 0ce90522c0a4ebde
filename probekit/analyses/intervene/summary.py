"""What the edits show, in plain words."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import pandas as pd

from probekit.analyses.intervene.edits import N_RANDOM
from probekit.analyses.intervene.effects import LEAST_CASES, LEAST_CLOSED
from probekit.evidence.named_targets import UNEXPLAINED
from probekit.evidence.results.reading import reading_check
from probekit.reporting.checks import Check

_LEAST_COST = 1e-3  # nats
_PREDICTIONS = {"next": "the next prediction", "later": "later predictions"}
_THINGS = {
    "beliefs": "the belief",
    UNEXPLAINED: "the part of the belief that the next token does not reveal",
    "labels": "the label",
    "target": "the target",
}


@dataclass(frozen=True, eq=False)
class TargetSummary:
    """The words for one target at its headline `site`.

    Attributes:
        table: Its line at every site.
        by_prediction: Its lines at `site`.
    """

    name: str
    site: str
    table: pd.DataFrame
    by_prediction: pd.DataFrame

    @property
    def _line(self) -> Any:
        return self.table.loc[self.site]

    @property
    def _thing(self) -> str:
        return _THINGS.get(self.name, f"the target {self.name!r}")

    def finding(self) -> str:
        """A clause."""
        line = self._line
        read = _word(
            reading_check(line).passed, "can be read", "is not shown to beat the probe's controls",
            "gets no verdict from the probe",
        )  # fmt: skip
        used_for = [
            _PREDICTIONS[str(name)]
            for name, used in self.by_prediction["used"].dropna().items()
            if used
        ]
        use = _word(
            line["used"], f"is used for {' and '.join(used_for)}", "is not shown to be used",
            "has no verdict on use",
        )  # fmt: skip
        cost = line["erased_kl"] - line["kl"]
        nats = f"{cost:.2g}" if cost >= _LEAST_COST else f"under {_LEAST_COST}"
        erasing = "" if pd.isna(cost) else f" costs {nats} nats to erase,"
        return f"at {self.site}, {self._thing} {read},{erasing} and {use}"

    def checks(self, is_one_of_several: bool) -> list[Check]:
        # Steering the unexplained part leaves the next ideal prediction as it was.
        predictions = ["later"] if self.name == UNEXPLAINED else list(_PREDICTIONS)
        checks = [reading_check(self._line), self._erasing(), *map(self._steering, predictions)]
        if not is_one_of_several:
            return checks
        return [
            Check(f"{self.name}.{c.name}", f"{c.claim} ({self.name})", c.passed, c.figures)
            for c in checks
        ]

    def remark(self) -> str:
        used = self.table["used"]
        if len(used) == 1 or not used.any():
            return ""
        return f"{capitalised(self._thing)} is used at {used.sum()} of the {len(used)} sites."

    def _erasing(self) -> Check:
        claim, line = "Erasing it costs more than random edits", self._line
        random = max(line["random_subspace_kl"], line["equal_norm_kl"])
        if pd.isna(random):
            return Check("erased", claim, None, "no token follows the edit")
        figures = (
            f"for {_PREDICTIONS[line['prediction']]}, KL goes from {_nats(line['kl'])} to "
            f"{_nats(line['erased_kl'])} nats, and under random edits to at most {_nats(random)}"
        )
        costs = line["erased_kl"] > random and line["erased_kl"] - line["kl"] >= _LEAST_COST
        return Check("erased", claim, bool(costs), figures)

    def _steering(self, prediction: str) -> Check:
        line: Any = self.by_prediction.loc[prediction]
        if line["cases"] < LEAST_CASES:
            figures = (
                f"only {line['cases']} could be compared; more trials, or a longer length or "
                "horizon, may find more"
            )
        elif pd.isna(line["closed"]):
            figures = "the donors call for the same prediction, so there is nothing to aim at"
        elif pd.isna(line["used"]):
            figures = "the site has one feature, so there is no random direction to compare with"
        elif abs(line["closed"]) < 1e-5 and abs(line["random_closed"]) < 1e-5:
            figures = "neither it nor a random edit there changes anything"
        else:
            figures = (
                f"it closes {_share(line['closed'])} of the KL, and the best of {N_RANDOM} random "
                f"edits {_share(line['random_closed'])}"
            )
        claim = f"Steering it moves {_PREDICTIONS[prediction]}"
        return Check(f"steered_{prediction}", claim, _decided(line["used"]), figures)


def capitalised(text: str) -> str:
    return text[0].upper() + text[1:]


def _decided(verdict: Any) -> bool | None:
    return None if pd.isna(verdict) else bool(verdict)


def _word(verdict: Any, yes: str, no: str, missing: str) -> str:
    return missing if pd.isna(verdict) else yes if verdict else no


def _share(closed: float) -> str:
    return "none" if closed < 0.0005 else f"{closed:.1%}"


def _nats(kl: float) -> str:
    return f"{kl:.2g}" if kl >= 1e-9 else "0"


def doubts(table: pd.DataFrame, is_undefined: bool) -> list[str]:
    def where(mask: pd.Series) -> str:
        return ", ".join(f"{target} at {site}" for site, target in table.index[mask.fillna(False)])

    found = []
    if rough := where(table["used"] & (table["distance_closed"] < LEAST_CLOSED)):
        found.append(
            f"Steering closes under half of the total variation distance for {rough}. KL also "
            "falls when an edit only makes a confident prediction vague, so the model may not be "
            "predicting from the new value."
        )
    if poor := where(~table["used"] & (table["kl"] > (1 - LEAST_CLOSED) * table["unsteered_kl"])):
        found.append(
            f"The model's own error is over half of the KL that steering has to close for {poor}, "
            "so even a perfect edit might not pass."
        )
    if is_undefined:
        found.append("Some edits gave logits that are not numbers, which count as a uniform guess.")
    return found


GLOSSARY = f"""\
r2, untrained_r2, history_r2, supported, verdict: the probe's, at the positions edited. They say \
whether the target can be read, and nothing about use.
kl, erased_kl: KL from the ideal observer to the model, before and after LEACE. Without a process, \
the unedited model stands in for that observer.
random_subspace_kl, equal_norm_kl: the largest KL after projecting out any of {N_RANDOM} random \
subspaces of the same rank, and after any of {N_RANDOM} random edits of the same rank and norm.
unsteered_kl, steered_kl, random_steered_kl: KL from the ideal observer who has read the donor, \
to the model without an edit, after steering, and after the best of {N_RANDOM} random edits of the \
same rank and norm.
closed, random_closed: the share of unsteered_kl that those remove. closed_low and closed_high \
are a 95% interval over the held-out groups. distance_closed is the share in total variation.
cases, gap: how many predictions were compared, and the mean total variation between the ideal \
ones after the prefix and after its donor.
used: for the next prediction or the later ones, closed is at least {LEAST_CLOSED} and above \
random_closed. It means that information correlated with the target is used.
n/a: the ideal prediction hardly changes, or there are too few cases."""
