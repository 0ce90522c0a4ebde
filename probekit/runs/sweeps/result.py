"""What `sweep` returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from probekit.errors import ProbekitError
from probekit.evidence.controls import control_columns
from probekit.files import write_csv
from probekit.plots.sweeps import quality_against_loss, seed_spread
from probekit.reporting.result import Plot, Result
from probekit.runs.sweeps.grid import is_seed

_MOST_SETTINGS_DRAWN = 60
TABLE_FILE = "table.csv"
_MOST_PANELS, _MOST_SERIES = 6, 8
_KINDS_OF_CONTROL = ("untrained", "history", "shuffled", "random")


def probes_in(table: pd.DataFrame) -> list[str]:
    """How the columns of each probe begin: "probe.", or "probe.TARGET." for several targets."""
    return [
        name.removesuffix("untrained_r2")
        for name in table
        if name.endswith(".untrained_r2") and name.startswith("probe.")
    ]


def controls_of(score: str, table: pd.DataFrame) -> dict[str, str]:
    """The columns that a score has to beat, by name. A probe's are shown whatever the score."""
    prefix, _, name = score.rpartition(".")
    columns = {kind: f"{prefix}.{kind}_{name}" for kind in _KINDS_OF_CONTROL}
    return {k: c for k, c in columns.items() if c in table and not score.startswith("probe.")}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SweepResult(Result):
    """A task over a grid. `table` has a line for each cell, under the name of its run folder.

    Its columns are the grid's keys, each section's figures (`train.kl`, `probe.r2`,
    `probe.untrained_r2`, ...), the number of `warnings`, and the `error` of a cell that failed.

    Attributes:
        folder: It holds each cell's run folder under cells/.
        keys: The task keys that the grid varies.
        score: The column that cells are ranked by; None if there is none to rank by.
        best: The name of the best cell.
        spread: A line for each setting: the score's mean, standard deviation and range over seeds,
            and the means of a probe's R² and controls.
        errors: By cell, the error of each that failed, with its traceback if it was unexpected.
        stored: The cells that had finished before this call, and were not run again.
    """

    key = "sweep"
    title = "Sweep"
    extra_files: ClassVar[tuple[str, ...]] = (TABLE_FILE,)

    folder: Path
    keys: tuple[str, ...]
    score: str | None
    best: str | None
    spread: pd.DataFrame
    errors: Mapping[str, str]
    _cell_warnings: Mapping[str, list[str]]
    stored: tuple[str, ...] = ()

    def write_extra_files(self, folder: Path) -> None:
        write_csv(folder / TABLE_FILE, self.table)

    def shown_table(self) -> pd.DataFrame:
        return self.spread

    def plots(self) -> dict[str, Plot]:
        plots, probes = {}, probes_in(self.table)
        cut = f" Only the first {_MOST_SETTINGS_DRAWN} settings are drawn."
        cut *= len(self.spread) > _MOST_SETTINGS_DRAWN
        is_probe_score = any(self.score in (f"{p}r2", f"{p}r2_low", f"{p}r2_high") for p in probes)
        if self.score is not None and not is_probe_score:
            plots["spread"] = Plot(
                f"{self.score} for each setting: every seed, and their mean.{cut}",
                partial(self._draw_spread, self.score, controls_of(self.score, self.table)),
            )
        for probe in probes:
            suffix = probe.removeprefix("probe").removesuffix(".")
            controls = {
                n: probe + c for c, n in control_columns().items() if probe + c in self.table
            }
            plots[f"controls{suffix}"] = Plot(
                f"{probe}r2 at each cell's headline site, beside the mean of each control.{cut}",
                partial(self._draw_spread, f"{probe}r2", controls),
            )
            if (self.table["probe.kl"] > 0).any():
                plots[f"loss{suffix}"] = Plot(
                    f"The error of the probe (1 − {probe}r2) against the model's loss above the "
                    "optimum. Each cell is joined to the better of its untrained and history "
                    "controls. Lower is better on both axes.",
                    partial(self._draw_loss, probe),
                    several_panels=True,
                )
        return plots

    def plot(self, kind: str | None = None, *, ax: Axes | None = None, **options: Any) -> Figure:
        """Draw the score's `"spread"`, or a probe's `"controls"` or its error against `"loss"`."""
        if not self.plots():
            raise ProbekitError("No cell of this sweep has a score to draw. See its table.")
        return super().plot(kind, ax=ax, **options)

    def details(self) -> dict[str, pd.DataFrame | str]:
        details: dict[str, pd.DataFrame | str] = {
            "How to read the table": _GLOSSARY,
            "Every cell": self.table,
        }
        if self.best is not None:
            details["The best cell"] = self.table.astype(object).loc[[self.best]].T
        warnings = {name: "\n".join(found) for name, found in self._cell_warnings.items()}
        for heading, texts in (("Failed cells", self.errors), ("Each cell's warnings", warnings)):
            if texts:
                details[heading] = "\n\n".join(f"{name}\n{text}" for name, text in texts.items())
        return details

    def record(self) -> dict[str, Any]:
        kept = {name: getattr(self, name) for name in ("keys", "score", "best", "spread", "errors")}
        return kept | {"cells": self.table}

    @property
    def _varied(self) -> list[str]:
        """The keys that tell one setting from another."""
        return [key for key in self.keys if not is_seed(key) and self.table[key].nunique() > 1]

    def _named(self, keys: list[str], with_keys: bool = True) -> list[str]:
        """Each cell's values of `keys`, as a label."""
        names = [f"{key.rpartition('.')[2]} = " * with_keys for key in keys]
        lines = self.table[keys].astype(object).to_numpy()
        return [", ".join(f"{n}{v}" for n, v in zip(names, line, strict=True)) for line in lines]

    def _draw_spread(self, column: str, controls: dict[str, str], ax: Axes | None = None) -> Axes:
        settings = pd.Series(self._named(self._varied, with_keys=False), self.table.index)
        drawn = settings.isin(settings.unique()[:_MOST_SETTINGS_DRAWN])
        table = self.table[drawn]
        return seed_spread(
            settings[drawn].tolist(),
            table[column].astype(float),
            controls={name: table[control] for name, control in controls.items()},
            xlabel=f"{column} ({self._protocol} R²)"
            if controls and column.startswith("probe.")
            else column,
            ylabel=", ".join(self._varied),
            ax=ax,
        )

    def _draw_loss(self, probe: str) -> Figure:
        keys, table = self._varied, self.table
        by_panel = [key for key in keys[:-1] if table[key].nunique() <= _MOST_PANELS][:1]
        others = [key for key in keys if key not in by_panel]
        by_series = [key for key in others if table[key].nunique() <= _MOST_SERIES][:1]
        return quality_against_loss(
            table["probe.kl"],
            table[f"{probe}r2"],
            table[[f"{probe}untrained_r2", f"{probe}history_r2"]].max(axis=1),
            panel=self._named(by_panel),
            group=self._named(by_series),
            ylabel=f"1 − {self._protocol} R²",
        )

    @property
    def _protocol(self) -> str:
        return " or ".join(self.table["probe.protocol"].dropna().unique()).replace("_", "-")


_GLOSSARY = """\
A setting is a cell of the grid, over all its seeds. table.csv has every cell.
seeds: how many have a score. failed: how many ended in an error.
mean, sd, min, max: of the score, over those seeds. sd is the sample standard deviation.
learned: how many finished their curriculum.
held: in how many seeds the verdict was held.
r2, and the name of each control: the probe's R² and its controls, as means \
over seeds, each at the site that the cell's own report leads with.
supported: in how many seeds the probe beat its untrained and history controls."""
