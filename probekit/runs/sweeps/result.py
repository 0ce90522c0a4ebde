"""What `sweep` returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from probekit.errors import ProbekitError, require_choice
from probekit.evidence.controls import control_columns
from probekit.files import write_csv
from probekit.reporting.result import Plot, Result
from probekit.reporting.storage import NOT_STORED
from probekit.reporting.tables import unrounded
from probekit.runs.sweeps.drawing import quality_against_loss, seed_spread
from probekit.runs.sweeps.grid import SETTING, is_seed
from probekit.runs.sweeps.settings import joined
from probekit.runs.sweeps.spread import (
    controls_of,
    leading_part,
    prediction_of,
    probe_controls,
    probes_in,
    welch_interval,
)

_MOST_SETTINGS_DRAWN = 60
TABLE_FILE = "table.csv"
_MOST_PANELS, _MOST_SERIES = 6, 8


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SweepResult(Result):
    """A task over a grid. `table` has a line for each cell, under the name of its run folder.

    Its columns are the grid's keys, each section's figures (`train.kl`, `probe.r2`,
    `probe.untrained_r2`, ...), the number of `warnings`, and the `error` of a cell that failed.
    A cell's line is about the site that its own report leads with, which `probe.site` names.

    Attributes:
        folder: It holds each cell's run folder under cells/. After `load_result`, it is the folder
            that was opened.
        keys: The task keys that the grid varies.
        score: The column that cells are ranked by; None if there is none to rank by.
        best: The name of the best cell.
        spread: A line for each setting, with all its seeds read at one `site`: the `verdict`, the
            score's mean, standard deviation and range, and the means of a probe's R² and controls.
        verdicts: For each setting, how many of its seeds have each verdict at that site.
        by_site: The probe's verdict, R² and controls over seeds, for each setting and every site.
        errors: By cell, the error of each that failed, with its traceback if it was unexpected.
        stored: The cells that had finished before this call, and were not run again.
    """

    key = "sweep"
    title = "Sweep"
    extra_files: ClassVar[tuple[str, ...]] = (TABLE_FILE,)

    folder: Path = field(default=Path(), metadata=NOT_STORED)
    keys: tuple[str, ...]
    score: str | None
    best: str | None
    spread: pd.DataFrame
    verdicts: pd.DataFrame
    by_site: pd.DataFrame
    errors: Mapping[str, str]
    _lines: pd.DataFrame  # `table`, with each cell at its setting's site and prediction
    _names: pd.DataFrame  # from `setting_names`
    _ranked: tuple[str, ...]  # the settings that have a score, the best first
    _cell_warnings: Mapping[str, list[str]]
    stored: tuple[str, ...] = field(default=(), metadata=NOT_STORED)

    def write_extra_files(self, folder: Path) -> None:
        write_csv(folder / TABLE_FILE, self.table)

    def difference(self, setting: str | None = None, other: str | None = None) -> pd.DataFrame:
        """One setting's means less another's, with Welch's 95% interval over seeds.

        It has a line for the score, and for a probe's R², gain and controls. Settings go by the
        names in the printed table, and are by default the two with the best mean scores. An
        effect of `intervene` has its `prediction` beside it.
        """
        settings, lines = joined(self._names), self._lines
        given = [name for name in (setting, other) if name is not None]
        for name in given:
            require_choice("setting", name, settings.unique())
        rest = (name for name in self._ranked if name not in given)
        pair = [next(rest, None) if name is None else name for name in (setting, other)]
        if self.score is None or None in pair or pair[0] == pair[1]:
            raise ProbekitError("A difference needs two different settings that have a score.")
        figures = [self.score, *controls_of(self.score, lines).values()]
        for probe in probes_in(lines):
            figures += [f"{probe}r2", f"{probe}gain", *probe_controls(probe, lines).values()]
        values = lines[list(dict.fromkeys(figures))].astype(float)
        # Cells that share the main seed are not independent, so they count as one.
        seeds = [key for key in self.keys if is_seed(key) and lines[key].nunique() > 1]
        seed = lines[min(seeds, key=lambda key: key != "seed")] if seeds else settings
        ours, theirs = (values[settings == name].groupby(seed).mean() for name in pair)
        low, high = zip(*(welch_interval(ours[c], theirs[c]) for c in values), strict=True)
        columns = {f"{pair[0]} (mean)": ours.mean(), f"{pair[1]} (mean)": theirs.mean()}
        columns |= {"difference": ours.mean() - theirs.mean(), "low": low, "high": high}
        if prediction_of(self.score, lines):
            named = {c: lines[p].dropna().iloc[0] for c in values if (p := prediction_of(c, lines))}
            columns["prediction"] = pd.Series(named, values.columns, "string")
        return pd.DataFrame(columns).rename_axis("figure")

    def shown_table(self) -> pd.DataFrame:
        table, leading = self._by_name, ("verdict", "site", "prediction")
        for probe in probes_in(self._lines):  # its controls need the room
            target = probe.removeprefix("probe.")
            labels = {
                target + c.removesuffix("_r2"): target + n for c, n in control_columns().items()
            }
            hidden = ["min", "max"]
            if (
                self._lines.filter([f"{probe}verdict"]).count().sum()
                >= self._lines[f"{probe}supported"].count()
            ):
                hidden.append(f"{target}supported")  # the verdict says more
            hidden += [c for c in labels if c in table and table[c].isna().all()]
            table = table.drop(columns=hidden, errors="ignore").rename(columns=labels)
        return table[sorted(table, key=lambda name: not name.endswith(leading))]

    def plots(self) -> dict[str, Plot]:
        plots, probes = {}, probes_in(self._lines)
        cut = f" Only the first {_MOST_SETTINGS_DRAWN} settings are drawn."
        cut *= len(self.spread) > _MOST_SETTINGS_DRAWN
        is_probe_score = any(self.score in (f"{p}r2", f"{p}r2_low", f"{p}r2_high") for p in probes)
        if self.score is not None and not is_probe_score:
            plots["spread"] = Plot(
                f"{self.score} for each setting: every seed, and their mean.{cut}",
                partial(self._draw_spread, self.score, controls_of(self.score, self._lines)),
                question="Which setting scores best?",
            )
        for probe in probes:
            suffix = probe.removeprefix("probe").removesuffix(".")
            plots[f"controls{suffix}"] = Plot(
                f"{probe}r2 at each setting's site, beside the mean of each control.{cut}",
                partial(self._draw_spread, f"{probe}r2", probe_controls(probe, self._lines)),
                question="Does each setting beat its controls?",
            )
            if (self.table["probe.kl"] > 0).any():
                plots[f"loss{suffix}"] = Plot(
                    f"The error of the probe (1 − {probe}r2) against the model's loss above the "
                    "optimum. Each cell is joined to the best of the controls that it must "
                    "beat. Lower is better on both axes.",
                    partial(self._draw_loss, probe),
                    several_panels=True,
                    question="Does a lower loss go with a better readout?",
                )
        return plots

    def details(self) -> dict[str, pd.DataFrame | str]:
        details: dict[str, pd.DataFrame | str] = {"How to read the table": _GLOSSARY}
        if len(self._ranked) > 1:
            details["The best two settings, with 95% intervals over seeds"] = self.difference()
        if len(self.by_site):
            details["Every setting at every site"] = self.by_site
        details["Every cell"] = cells = unrounded(self.table, self.keys)
        if self.best is not None:
            details["The best cell"] = cells.astype(object).loc[[self.best]].T
        warnings = {name: "\n".join(found) for name, found in self._cell_warnings.items()}
        for heading, texts in (("Failed cells", self.errors), ("Each cell's warnings", warnings)):
            if texts:
                details[heading] = "\n\n".join(f"{name}\n{text}" for name, text in texts.items())
        return details

    def record(self) -> dict[str, Any]:
        kept = {name: getattr(self, name) for name in ("keys", "score", "best", "spread", "errors")}
        difference = self.difference() if len(self._ranked) > 1 else None
        return kept | {"by_site": self.by_site, "difference": difference, "cells": self.table}

    def _unrounded_columns(self) -> tuple[str, ...]:
        return self.keys

    @property
    def _by_name(self) -> pd.DataFrame:
        return self.spread.set_axis(pd.Index(joined(self._names).unique(), name=SETTING))

    def _draw_spread(self, column: str, controls: dict[str, str], ax: Axes | None = None) -> Axes:
        settings = joined(self._names)
        drawn = settings.isin(settings.unique()[:_MOST_SETTINGS_DRAWN])
        table, part = self._lines[drawn], leading_part(self._lines, column)
        verdict, site = (part.removeprefix("probe.") + name for name in ("verdict", "site"))
        # A site goes beside each setting, or under the axis if they all have the same.
        notes = self._by_name.filter([verdict, site] if column.startswith(part) else [verdict])
        if verdict in notes:
            notes[verdict] = notes[verdict].str.replace("_", " ")
        xlabel = column
        if column in (f"{probe}r2" for probe in probes_in(table)):
            xlabel = f"{self._protocol.capitalize()} R²"
            xlabel += f" of {part.removeprefix('probe.')[:-1]}" * (part != "probe.")
        if prediction := prediction_of(column, self._lines):
            xlabel += f" ({self._lines[prediction].dropna().iloc[0]} prediction)"
        if site in notes and notes[site].nunique() == 1:
            xlabel += f" at {notes.pop(site).dropna().iloc[0]}"
        return seed_spread(
            settings[drawn].tolist(),
            table[column].astype(float),
            controls={name: table[control] for name, control in controls.items()},
            notes={name: line.dropna().tolist() for name, line in notes.iterrows()},
            xlabel=xlabel,
            ylabel="" if list(self._names) == [SETTING] else ", ".join(self._names),
            ax=ax,
        )

    def _draw_loss(self, probe: str) -> Figure:
        names, table = self._names, self._lines
        by_panel = [key for key in names.columns[:-1] if names[key].nunique() <= _MOST_PANELS][:1]
        others = [key for key in names if key not in by_panel]
        by_series = [key for key in others if names[key].nunique() <= _MOST_SERIES][:1]
        to_beat = [f"{probe}{name}_r2" for name in ("untrained", "history", "token")]
        panel, group = (["".join(v) for v in names[k].to_numpy()] for k in (by_panel, by_series))
        return quality_against_loss(
            table["probe.kl"],
            table[f"{probe}r2"],
            table.filter(to_beat).max(axis=1),
            panel=panel,
            group=group,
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
site: where every seed of the setting is read. It has the strongest verdicts; after that a single \
site comes before concat, and then the one that most seeds lead with.
prediction: for an effect of intervene, whether every cell is read on the next prediction or on \
the later ones.
verdict: the one that all the seeds have there, or else how many have each.
r2, gain, and the name of each control: the probe's figures there, as means over seeds.
supported: in how many seeds the probe beat its untrained and history controls."""
