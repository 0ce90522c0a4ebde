"""What `probe` returns for a target that is a class."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from probekit.evidence.controls import control_columns
from probekit.evidence.probe_results.probe_result import WHERE, ProbeResult
from probekit.evidence.probe_results.table import glossary
from probekit.plots import scores
from probekit.plots.style import set_title
from probekit.reporting.result import Plot


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ClassesResult(ProbeResult):
    """How well each site tells the classes apart, beside its controls.

    The table also has `accuracy`, `balanced_accuracy`, `macro_f1`, `log_loss`,
    `majority_accuracy`, each control's accuracy, and for two classes each `auroc`.
    Every R² is the share of the log-loss of guessing by class frequencies that
    a readout removes. `geometry` and `r2_by_direction` are empty.
    """

    title = "Probe for classes"

    _confusions: Mapping[str, Any]

    def confusion(self, site: str | None = None) -> pd.DataFrame:
        """Return the share of held-out rows with each true class (down) and prediction (across)."""
        counts, names = self._confusions[self._known(site)], self.points.labels
        axes = pd.Index(names, name="true"), pd.Index(names, name="predicted")
        return pd.DataFrame(counts / counts.sum(), *axes)

    def shown_table(self) -> pd.DataFrame:
        own = {"verdict": "verdict", "accuracy": "accuracy", "balanced_accuracy": "balanced"}
        own |= {"auroc": "auroc"} if "auroc" in self.table else {"macro_f1": "macro F1"}
        own |= {"log_loss": "log-loss"} | {c: c.removesuffix("_accuracy") for c in self._levels}
        return self._with_controls(own, "accuracy", {"gain": "gain", "p_value": "p"})

    def plots(self) -> dict[str, Plot]:
        levels = control_columns("accuracy") | {
            c: c.removesuffix("_accuracy") for c in self._levels
        }
        sites = partial(
            scores.site_scores, self.table, levels, score="accuracy", xlabel="Held-out accuracy"
        )
        return {
            **self._plot_by_layer("accuracy", "Held-out accuracy"),
            "confusion": Plot(
                f"For each true class, what the probe reads from {self.site} on held-out rows.",
                self._draw_confusion,
            ),
            "sites": Plot("Each site beside its controls.", sites, question=WHERE),
            **self._plots_along_the_sequence(),
        }

    def details(self) -> dict[str, pd.DataFrame | str]:
        return {"How to read the table": glossary(for_classes=True), "Every column": self.table}

    def explorer(self) -> None:
        return None

    def record(self) -> dict[str, Any]:
        return super().record() | {"confusion": self.confusion()}

    @property
    def _levels(self) -> list[str]:
        return [
            column for column in ("ideal_accuracy", "majority_accuracy") if column in self.table
        ]

    def _draw_confusion(self, site: str | None = None, ax: Axes | None = None) -> Axes:
        ax = scores.confusion_matrix(self.confusion(site), ax=ax)
        set_title(ax, f"Held out, at {self._known(site)}")
        return ax
