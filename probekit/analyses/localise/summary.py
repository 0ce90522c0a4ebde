"""What writes the target and what is needed for it, in plain words."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pandas as pd

from probekit.analyses.localise.table import LEAST_SHARE, least_loss
from probekit.evidence.results.reading import reading_check
from probekit.reporting.checks import Check, summary_of

_MAX_NAMED = 6
_MAX_MISFIT = 0.1


@dataclass(frozen=True, eq=False, kw_only=True)
class Summary:
    """`probed` is the probe's line for `site`, and `context_kl` that of ignoring the context."""

    target: str
    site: str
    probed: Any
    table: pd.DataFrame
    context_kl: float
    has_process: bool
    decay: pd.DataFrame
    predicted_decay: float | None

    def text(self) -> str:
        return summary_of(self._finding(), self.checks(), [" ".join(self._remarks())])

    def checks(self) -> tuple[Check, ...]:
        theory = () if self.predicted_decay is None or self.decay.empty else (self._decays(),)
        return reading_check(self.probed), self._writing(), self._needing(), *theory

    def _where(self, mask: pd.Series, order: str = "share") -> pd.DataFrame:
        return self.table[mask.fillna(False)].sort_values(order, ascending=False, kind="stable")

    def _finding(self) -> str:
        things = {"beliefs": "the belief", "labels": "the label", "target": "the target"}
        thing = things.get(self.target, f"the target {self.target!r}")
        writers = self._where(self.table["writes"])
        written = f"is written by {_listed(writers) or 'many small parts'}"
        if self.table["share"].isna().all():
            written = "cannot be split into shares"
        needed = _listed(self._where(self.table["needed"], "ablated_kl")) or "no single component"
        needs = f"it needs {needed}"
        if self.table["kl"].isna().all():
            needs = "there are no logits to show what it needs"
        if reading_check(self.probed).passed:
            return f"At {self.site}, {thing} {written}; {needs}."
        return (
            f"At {self.site}, {thing} is not shown to be learned, so these figures may describe "
            f"any network of this shape: its readout {written}; {needs}."
        )

    def _writing(self) -> Check:
        name, claim, writers = (
            "writes",
            "Some component writes it",
            self._where(self.table["writes"]),
        )
        if self.table["share"].isna().all():
            return Check(name, claim, None, "the readout is not a sum of the components")
        figures = _listed(writers, lambda line: f"{line['share']:.0%}")
        return Check(name, claim, bool(figures), figures or f"none has {LEAST_SHARE:.0%}")

    def _needing(self) -> Check:
        name, claim, first = "needed", "Some component is needed for it", self.table.iloc[0]
        if pd.isna(first["kl"]):
            return Check(name, claim, None, "there are no logits")
        needed = _listed(
            self._where(self.table["needed"], "ablated_kl"),
            lambda line: f"KL {line['ablated_kl']:.2g}, R² {line['ablated_r2']:.2f}",
        )
        unedited = f"KL is {first['kl']:.2g} nats" if self.has_process else "KL is 0"
        figures = f"when ablated, {needed}" if needed else "no ablation costs enough"
        return Check(name, claim, bool(needed), f"{figures}; unedited, {unedited}")

    def _decays(self) -> Check:
        assert self.predicted_decay is not None
        name, rate = "decay", self.predicted_decay
        claim = f"First-layer attention falls by theory's factor of {abs(rate):.2f} a step"
        heads = self.decay[self.decay.index.str.startswith("blocks.0.")].dropna()
        if not reading_check(self.probed).passed:
            figures = "the target is not shown to be learned, and a random head can fit by chance"
            return Check(name, claim, None, figures)
        if rate < 0:
            figures = "the eigenvalue is negative, so heads have to share out odd and even lags"
            return Check(name, claim, None, figures)
        if heads.empty:
            return Check(name, claim, False, "none attends to earlier tokens")
        head = heads["predicted_misfit"].idxmin()
        line: Any = heads.loc[head]
        figures = (
            f"{head} has {line['decay']:.2f}; theory's curve is off by "
            f"{line['predicted_misfit']:.0%}, and even attention by {line['even_misfit']:.0%}"
        )
        fits = line["predicted_misfit"] < min(_MAX_MISFIT, line["even_misfit"])
        return Check(name, claim, bool(fits), figures)

    def _remarks(self) -> list[str]:
        writes, needed = self.table["writes"], self.table["needed"]
        kinds = {
            "Writes it, but is not needed": writes & ~needed,
            "Needed, but writes little of it": needed & ~writes,
            "Needed for the predictions, but not for the readout": (
                self.table["needed_to_predict"] & ~self.table["needed_to_read"]
            ),
        }
        named = {kind: _listed(self._where(mask)) for kind, mask in kinds.items()}
        remarks = [f"{kind}: {names}." for kind, names in named.items() if names]
        if self.table["kl"].notna().any():
            remarks.append(
                f"Needed means that ablating it alone costs {least_loss(self.context_kl):.2g} nats "
                f"and {LEAST_SHARE:.0%} of the R²."
            )
            if not self.has_process:
                remarks.append("There is no ideal observer, so KL is from the unedited model.")
        return remarks


def _listed(lines: pd.DataFrame, figures: Callable[[Any], str] | None = None) -> str:
    """The first few components, each perhaps with its figures."""
    names = [
        f"{name} ({figures(line)})" if figures else str(name)
        for name, line in lines.head(_MAX_NAMED).iterrows()
    ]
    names += [f"{len(lines) - _MAX_NAMED} more"] * (len(lines) > _MAX_NAMED)
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
