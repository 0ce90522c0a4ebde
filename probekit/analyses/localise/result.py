"""What `localise` returns, and its words."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from probekit.analyses.localise import drawing
from probekit.analyses.localise.components import LEAST_SHARE, least_loss
from probekit.evidence.probe_results.classes_result import ClassesResult
from probekit.evidence.probe_results.probe_result import ProbeResult
from probekit.evidence.probe_results.reading import reading_check
from probekit.plots.beliefs import side_by_side
from probekit.reporting.checks import Check, summary_of
from probekit.reporting.result import Plot, Result

_SHOWN = ["share", "writes", "ablated_r2", "ablated_kl", "needed"]
_MAX_NAMED = 6
_MAX_MISFIT = 0.1


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class LocalisationResult(Result):
    """Which components write a target (`writes`), and which are `needed` for it.

    `table` has a line for each component.

    Attributes:
        site: Where the readout is taken.
        verdict: The probe's verdict on that readout.
        r2: Its held-out R².
        untrained_r2: The same for untrained networks.
        kl: The unedited model's KL from the ideal observer, at the rows that are scored. It is 0
            without a process, and NaN without logits.
        probe: The probe at each step of the stream up to `site`, with all its controls.
        attention: Each head's mean attention, by lag. Empty where no pattern can be read.
        decay: For each head, the geometric decay that fits that, and how well.
        predicted_decay: The decay that theory predicts for the first layer, or None.
    """

    key = "localise"
    title = "Which components build it"

    site: str
    verdict: str | None
    r2: float
    untrained_r2: float
    kl: float
    probe: ProbeResult
    attention: pd.DataFrame
    decay: pd.DataFrame
    predicted_decay: float | None

    def shown_table(self) -> pd.DataFrame:
        return self.table[_SHOWN]

    def plots(self) -> dict[str, Plot]:
        building = "How is it built up?"
        plots = {
            "components": Plot(
                f"Each component's share of the readout at {self.site}, and what replacing it by "
                "its mean does, with 95% intervals.",
                partial(drawing.component_effects, self.table, self.settings["reference"]),
                several_panels=True,
                question="What writes it, and what is needed for it?",
            )
        }
        if not isinstance(self.probe, ClassesResult):
            plots["steps"] = Plot(
                "The target, and what a probe reads at each step of the stream. Each point is a "
                "prefix, and keeps its colour in every panel.",
                self._draw_steps,
                several_panels=True,
                question=building,
            )
        plots["sites"] = replace(self.probe.plots()["sites"], question=building)
        if not self.attention.empty:
            plots["attention"] = Plot(
                "Each head's mean attention to the token that many steps back."
                + " Theory's decay is scaled to the nearest head, from lag 1 on."
                * (self.predicted_decay is not None),
                self._draw_attention,
                several_panels=True,
                question="Where do the heads look?",
            )
        return plots

    def details(self) -> dict[str, pd.DataFrame | str]:
        return {
            "How to read the table": GLOSSARY,
            "Every column": self.table,
            "The probe at each step": self.probe.shown_table(),
            **({} if self.decay.empty else {"The decay of attention": self.decay}),
        }

    def record(self) -> dict[str, Any]:
        kept = ("site", "verdict", "r2", "untrained_r2", "kl", "attention", "decay")
        figures = {name: getattr(self, name) for name in (*kept, "predicted_decay")}
        return figures | {"components": self.table, "probe": self.probe.table}

    def _draw_steps(self) -> Figure:
        points, table = self.probe.points, self.probe.table
        clouds = {"The target\n": points.truth}
        for site, line in table.iterrows():
            scores = f"R² {line['r2']:.3f} (untrained {line['untrained_r2']:.2f})"
            clouds[f"{site}\n{scores}"] = points.readout[str(site)]
        return side_by_side(clouds, self.probe.projection())

    def _draw_attention(self) -> Figure:
        first = self.decay[self.decay.index.astype(str).str.startswith("blocks.0.")].dropna()
        if self.predicted_decay is None or first.empty:
            return drawing.attention_by_lag(self.attention)
        nearest = str(first["predicted_misfit"].idxmin())
        return drawing.attention_by_lag(self.attention, (nearest, abs(self.predicted_decay)))


@dataclass(frozen=True, eq=False, kw_only=True)
class Summary:
    """Words what writes a target and what is needed for it.

    Attributes:
        probed: The line of the probe's table for `site`.
        context_kl: The KL of the best prediction that ignores the context.
    """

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
        written = f"has no component that is shown to write {LEAST_SHARE:.0%} of it"
        if writers := _listed(self._where(self.table["writes"])):
            written = f"is written by {writers}"
        elif self.table["share"].isna().all():
            written = "cannot be split into shares"
        needs = "no single component is shown to be needed by both it and the predictions"
        if needed := _listed(self._where(self.table["needed"], "ablated_kl")):
            needs = f"both it and the predictions need {needed}"
        elif self.table["kl"].isna().all():
            needs = "there are no logits to show what the predictions need"
        if not reading_check(self.probed).passed:
            return (
                f"At {self.site}, {thing} is not shown to be learned, so these figures may "
                f"describe any network of this shape: its readout {written}; {needs}."
            )
        finding = f"At {self.site}, the readout of {thing} {written}; {needs}."
        if str(self.probed["verdict"]) in ("held", "partial"):
            return finding
        return f"{finding} The probe does not find {thing} held, so it may read something simpler."

    def _writing(self) -> Check:
        name, claim, writers = (
            "writes",
            "Some component writes it",
            self._where(self.table["writes"]),
        )
        if self.table["share"].isna().all():
            return Check(name, claim, None, "the readout is not a sum of the components")
        figures = _listed(writers, lambda line: f"{line['share']:.0%}")
        figures = figures or f"none is shown to have {LEAST_SHARE:.0%}"
        return Check(name, claim, _any(self.table["writes"]), figures)

    def _needing(self) -> Check:
        name, claim, first = "needed", "Some component is needed for it", self.table.iloc[0]
        if pd.isna(first["kl"]):
            return Check(name, claim, None, "there are no logits")
        needed = _listed(
            self._where(self.table["needed"], "ablated_kl"),
            lambda line: f"KL {line['ablated_kl']:.2g}, R² {line['ablated_r2']:.2f}",
        )
        unedited = f"KL is {first['kl']:.2g} nats" if self.has_process else "KL is 0"
        figures = f"when ablated, {needed}" if needed else "no ablation is shown to cost enough"
        return Check(name, claim, _any(self.table["needed"]), f"{figures}; unedited, {unedited}")

    def _decays(self) -> Check:
        assert self.predicted_decay is not None
        name, rate = "decay", self.predicted_decay
        claim = f"A first-layer head is within {_MAX_MISFIT:.0%} of theory's decay, {abs(rate):.2f}"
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
        writes, to_read, to_predict = (
            self.table[column] for column in ("writes", "needed_to_read", "needed_to_predict")
        )
        kinds = {
            "Writes it, but is not needed for the predictions": writes & ~to_predict,
            "Needed, but writes little of it": self.table["needed"] & ~writes,
            "Needed for the predictions, but not for the readout": to_predict & ~to_read,
            "Needed for the readout, but not for the predictions": to_read
            & ~to_predict
            & ~writes.fillna(False),
        }
        if self.table["kl"].isna().all():
            kinds = {"Needed for the readout": to_read}
        named = {kind: _listed(self._where(mask)) for kind, mask in kinds.items()}
        remarks = [f"{kind}: {names}." for kind, names in named.items() if names]
        if self.table["kl"].notna().any():
            remarks.append(
                f"Needed means that ablating it alone costs {least_loss(self.context_kl):.2g} nats "
                f"and {LEAST_SHARE:.0%} of the R², so two that can stand in for each other both "
                "look spare."
            )
            if not self.has_process:
                remarks.append("There is no ideal observer, so KL is from the unedited model.")
        return remarks


def _any(flags: pd.Series) -> bool | None:
    """Return whether any is true, or None if none is but some are undecided."""
    return True if flags.any() else None if flags.isna().any() else False


def _listed(lines: pd.DataFrame, figures: Callable[[Any], str] | None = None) -> str:
    """Name the first few components, each perhaps with its figures."""
    names = [
        f"{name} ({figures(line)})" if figures else str(name)
        for name, line in lines.head(_MAX_NAMED).iterrows()
    ]
    names += [f"{len(lines) - _MAX_NAMED} more"] * (len(lines) > _MAX_NAMED)
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


GLOSSARY = f"""\
share: the covariance of the component's part of the held-out readout with the whole, over the \
variance of the whole. Shares sum to 1, and one is negative where it cancels others.
ablated_r2, r2: the held-out R² of that same readout, with the component replaced by its mean, \
and without an edit. untrained_r2 is what a readout of untrained networks gets.
mean: whether that mean is taken at each position, or over all of them. It is overall where the \
position alone gives the component, or part of the target.
ablated_kl, kl: the same for the KL from the ideal observer to the model, in nats. Without a \
process, the unedited model stands in for that observer.
_low, _high: a 95% interval over the held-out groups.
writes: its share is at least {LEAST_SHARE}, with an interval above 0.
needed_to_read: ablating it loses at least {LEAST_SHARE:.0%} of the R².
needed_to_predict: ablating it costs at least {LEAST_SHARE:.0%} of the KL of ignoring the context.
needed: both. A component that another can stand in for is not needed, and nor is that other. \
"no" means that the whole interval is under the threshold, and n/a that it could not be decided.
decay: the factor by which a head's attention falls with each step of lag, fitted from lag 1 on.
misfit, predicted_misfit, even_misfit: the relative error of that decay, of the one that theory \
predicts, and of attending evenly."""
