"""Figures over seeds: for each setting, for each of its sites, and between two settings."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from probekit.evidence.controls import control_columns
from probekit.runs.headlines import Part

_CONFIDENCE = 0.95


def probes_in(table: pd.DataFrame) -> list[str]:
    """The prefix of each probe's columns: "probe.", or "probe.TARGET." for several targets."""
    return [
        name.removesuffix("untrained_r2")
        for name in table
        if name.endswith(".untrained_r2") and name.startswith("probe.")
    ]


def probe_controls(probe: str, table: pd.DataFrame) -> dict[str, str]:
    """The column of each control that some cell could run, by its label."""
    columns = {name: probe + column for column, name in control_columns().items()}
    return {name: c for name, c in columns.items() if c in table and table[c].notna().any()}


def controls_of(score: str, table: pd.DataFrame) -> dict[str, str]:
    """The columns that a score has to beat, by name. A probe's are shown whatever the score."""
    prefix, _, measure = score.rpartition(".")
    names = control_columns(measure) | {f"random_{measure}": "random"}
    columns = {name: f"{prefix}.{column}" for column, name in names.items()}
    return {k: c for k, c in columns.items() if c in table and not score.startswith("probe.")}


def prediction_of(figure: str | None, table: pd.DataFrame) -> str | None:
    """For an effect of `intervene`, the column that names the prediction it is measured on."""
    column = f"{str(figure).rpartition('.')[0]}.prediction"
    return column if column.startswith("intervene.") and column in table else None


def leading_part(table: pd.DataFrame, score: str | None) -> str:
    """The prefix of the columns that give a setting its site and verdict, the score's first."""
    parts = [*probes_in(table), f"{str(score).partition('.')[0]}."]
    has_sites = [part for part in parts if f"{part}site" in table]
    return next((part for part in has_sites if str(score).startswith(part)), parts[0])


def tally(verdicts: pd.Series) -> Any:
    """The verdict that the seeds agree on, or how many have each."""
    if verdicts.isna().all():
        return pd.NA
    counts = verdicts.astype("string").fillna("without a verdict").value_counts()
    return counts.index[0] if len(counts) == 1 else ", ".join(f"{n} {v}" for v, n in counts.items())


def by_setting(table: pd.DataFrame, settings: pd.Series, score: str | None) -> pd.DataFrame:
    """A line for each setting. In `table`, the seeds of a setting are at one site."""

    def over_seeds(values: pd.Series) -> Any:
        return values.astype(float).groupby(settings, sort=False)

    def in_words(column: str, describe: Any) -> pd.Series:
        finished = table.loc[table["error"].isna(), column]
        return finished.astype(object).groupby(settings, sort=False).agg(describe).astype("string")

    counted = table["error"].isna() if score is None else table[score].notna()
    columns = {"seeds": over_seeds(counted).sum().astype(int)}
    if table["error"].notna().any():
        columns["failed"] = over_seeds(table["error"].notna()).sum().astype(int)
    if score is not None:
        scores = over_seeds(table[score])
        columns |= {f"mean {score}": scores.mean(), "sd": scores.std()}
        columns |= {"min": scores.min(), "max": scores.max()}
        columns |= {k: over_seeds(table[c]).mean() for k, c in controls_of(score, table).items()}
    if "train.finished_curriculum" in table:
        columns["learned"] = over_seeds(table["train.finished_curriculum"]).sum().astype(int)
    for probe in probes_in(table):
        target = probe.removeprefix("probe.")
        for name in ("r2", *control_columns(), "gain"):
            if probe + name != score and probe + name in table:
                columns[target + name.removesuffix("_r2")] = over_seeds(table[probe + name]).mean()
        passes = over_seeds(table[f"{probe}supported"]).sum(min_count=1)
        columns[f"{target}supported"] = passes.astype("Int64")
    for part in dict.fromkeys([leading_part(table, score), *probes_in(table)]):
        for name, describe in (("verdict", tally), ("site", _distinct)):
            if part + name in table:
                columns[part.removeprefix("probe.") + name] = in_words(part + name, describe)
    if prediction := prediction_of(score, table):
        columns["prediction"] = in_words(prediction, _distinct)
    return pd.DataFrame(columns, pd.Index(settings.unique(), name="setting"))


def verdict_counts(table: pd.DataFrame, settings: pd.Series, part: str) -> pd.DataFrame:
    """For each setting, how many seeds have each verdict in the columns that begin with `part`."""
    verdicts = table.get(f"{part}verdict", pd.Series(index=table.index)).astype(object)
    counts = pd.get_dummies(verdicts, dtype=int).groupby(settings, sort=False).sum()
    return counts.rename_axis(index="setting")


def _distinct(sites: pd.Series) -> str:
    return " or ".join(sites.dropna().unique())


def by_site(records: Mapping[str, Part], settings: pd.Series) -> pd.DataFrame:
    """A line for each setting and site of the probe, and for each target if there are several."""
    probes = {cell: record["probe"] for cell, record in records.items() if "probe" in record}
    lines = pd.DataFrame(
        {**line, "setting": settings[cell], "target": target, "site": site}
        for cell, probe in probes.items()
        for target, found in probe.get("targets", {"": probe}).items()
        for site, line in found["sites"].items()
    )
    if lines.empty:
        return lines
    keys = ["setting", "target", "site"] if (lines["target"] != "").any() else ["setting", "site"]
    means = {**probe_controls("", lines), "gain": "gain"}
    lines = lines.reindex(columns=[*keys, "verdict", "r2", *means.values()])
    types = {"verdict": object} | dict.fromkeys(["r2", *means.values()], float)
    seeds = lines.astype(types).groupby(keys, sort=False)
    columns = {"verdict": seeds["verdict"].agg(tally).astype("string"), "seeds": seeds.size()}
    columns |= {"r2": seeds["r2"].mean(), "sd": seeds["r2"].std()}
    return pd.DataFrame(columns | {name: seeds[column].mean() for name, column in means.items()})


def welch_interval(ours: pd.Series, theirs: pd.Series) -> tuple[float, float]:
    """Welch's interval for a difference of means. It is NaN for one seed, or if no seed differs."""
    samples = [sample.dropna() for sample in (ours, theirs)]
    sizes = np.array([len(sample) for sample in samples])
    if sizes.min() < 2 or max(sample.nunique() for sample in samples) < 2:
        return np.nan, np.nan
    variances = np.array([sample.var() for sample in samples]) / sizes
    # The Welch-Satterthwaite degrees of freedom: (Σ vᵢ)² / Σ (vᵢ² / (nᵢ − 1)), with vᵢ = sᵢ² / nᵢ.
    freedom = variances.sum() ** 2 / (variances**2 / (sizes - 1)).sum()
    margin = stdtrit(freedom, (1 + _CONFIDENCE) / 2) * np.sqrt(variances.sum())
    difference = ours.mean() - theirs.mean()
    return difference - margin, difference + margin
