"""From the cells' results to a sweep's result: their ranking, and the words for it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from pandas.api.types import is_numeric_dtype

from probekit import migrations
from probekit.errors import ProbekitError, unknown
from probekit.evidence.verdict import VERDICTS
from probekit.reporting.checks import Check, opening, summary_of
from probekit.reporting.tables import format_cell
from probekit.runs.analysis_table import ANALYSES
from probekit.runs.stage import SECTIONS
from probekit.runs.sweeps.grid import SETTING, Plan, is_seed
from probekit.runs.sweeps.result import SweepResult
from probekit.runs.sweeps.settings import (
    at_shared_predictions,
    at_shared_sites,
    joined,
    setting_names,
)
from probekit.runs.sweeps.spread import (
    by_setting,
    by_site,
    controls_of,
    leading_part,
    prediction_of,
    probe_controls,
    probes_in,
    tally,
    verdict_counts,
)
from probekit.runs.sweeps.table import cell_table, warnings_of
from probekit.runs.sweeps.workers import Outcome

_OTHER_CRITERIA = {"train.kl": False, "fit_hmm.loss": False}  # whether higher is better
_MOST_NAMED = 6  # settings in the first sentence


def check_criterion(plan: Plan) -> None:
    """Refuse to rank by a column of a section that no cell has. The rest shows once they run."""
    name = plan.document.get("highest", plan.document.get("lowest"))
    sections = [s for s in SECTIONS if any(s in cell.task for cell in plan.cells)]
    if name is not None and name.partition(".")[0] not in sections:
        raise ProbekitError(
            f"The cells cannot be ranked by {name!r}. Name a column such as train.kl, which "
            f"begins with one of the task's sections: {', '.join(sections)}."
        )


def conclude(
    plan: Plan,
    folder: Path,
    records: Mapping[str, Mapping[str, Any]],
    outcomes: Mapping[str, Outcome],
) -> SweepResult:
    """Make a sweep's result from the finished cells' results.json, and the errors of the others."""
    failed = {c.name: outcomes[c.name] for c in plan.cells if c.name not in records}
    errors = {name: str(outcome.error) for name, outcome in failed.items()}
    table, names = cell_table(plan.cells, records, errors), setting_names(plan.cells)
    settings = joined(names)
    lines = cell_table(
        plan.cells, at_shared_predictions(at_shared_sites(records, settings)), errors
    )
    warnings: list[str] = []
    score, highest = _criterion(plan, table, warnings)
    spread = by_setting(lines, settings, score)
    best, ranked = None, []
    prediction = prediction_of(score, lines)
    compared = lines if prediction else table  # the cells' own effects are not comparable
    if score is not None:
        values = compared[score].astype(float)
        best = str(values.idxmax() if highest else values.idxmin())
        means = spread[f"mean {score}"].dropna()
        ranked = list(means.sort_values(ascending=not highest, kind="stable").index)
    keys = [key for key in plan.keys if not is_seed(key)]
    by_keys = table[~settings.duplicated()].set_index(keys).index if keys else spread.index
    result = SweepResult(
        summary="",
        table=table,
        warnings=(*warnings, *_warnings(table, records, errors)),
        settings={k: v for k, v in plan.document.items() if k != "format" and v},
        folder=folder,
        keys=tuple(plan.keys),
        score=score,
        best=best,
        spread=spread.set_axis(by_keys),
        verdicts=verdict_counts(lines, settings, leading_part(lines, score)),
        by_site=by_site(records, settings),
        errors={name: o.traceback or str(o.error) for name, o in failed.items()},
        _lines=lines,
        _names=names,
        _ranked=tuple(ranked),
        _cell_warnings={name: found for name, r in records.items() if (found := warnings_of(r))},
    )

    sentences = _about_verdicts(lines, settings, leading_part(lines, score))
    sentences.append(f"{len(records)} of {len(table)} cells finished.")
    checks, remarks = [], _about_sites(table, lines)
    if prediction:
        remarks.append(f"These are effects on the {lines[prediction].dropna().iloc[0]} prediction.")
    if score is not None and best is not None:
        checks = [_comparison(result.difference(), ranked, highest)] if len(ranked) > 1 else []
        remarks.append(_about_seeds(spread, ranked[0], score))
        seeds = [f"{key} {table.at[best, key]}" for key in plan.keys if is_seed(key)]
        where = ", ".join([*names.loc[best], *seeds]) or best
        remarks += _about_best(compared, where, best, score, highest)
    summary = summary_of(" ".join(sentences), checks, [" ".join(remarks)])
    return replace(result, summary=summary, checks=tuple(checks))


def _warnings(
    table: pd.DataFrame, records: Mapping[str, Mapping[str, Any]], errors: Mapping[str, str]
) -> list[str]:
    warnings = []
    if errors:
        name, first = next(iter(errors.items()))
        warnings.append(
            f"{len(errors)} failed, and the figures leave them out, which may flatter a setting. "
            f"Running the sweep again tries them again. The first is {name}: {first}"
        )
    if "probe.protocol" in table and (table["probe.protocol"] == "in_sample").any():
        warnings.append("Where probe.protocol is in_sample, R² is not held out.")
    if n_old := sum(map(migrations.has_earlier_verdict, records.values())):
        warnings.append(
            f"{n_old} of the cells were probed by an earlier release, whose verdicts and "
            "`supported` follow another rule. For today's, delete the cell's results.json and run "
            "again. Training is kept."
        )
    raised = Counter(warning for record in records.values() for warning in warnings_of(record))
    if raised:
        warnings.append(
            f"{(table['warnings'] > 0).sum()} of the cells have warnings of their own, which the "
            f"report lists. One of them: {raised.most_common(1)[0][0]}"
        )
    return warnings


def _criterion(plan: Plan, table: pd.DataFrame, warnings: list[str]) -> tuple[str | None, bool]:
    """The column that ranks the cells, and whether higher is better. It may add to `warnings`."""
    figures = [
        name
        for name in table.columns.drop([*plan.keys, "warnings"])
        if is_numeric_dtype(table[name]) and table[name].notna().any()
    ]
    asked = plan.document.get("highest", plan.document.get("lowest"))
    if asked in figures:
        return asked, "highest" in plan.document
    if asked is not None and figures:
        cause = (
            "No cell has a number there." if asked in table else unknown("column", asked, figures)
        )
        warnings.append(f"The cells are not ranked by {asked}. {cause}")
    usual = {f"{s}.{c}": up for s, entry in ANALYSES.items() for c, up in entry.ranks_by.items()}
    return next(
        (item for item in (usual | _OTHER_CRITERIA).items() if item[0] in figures), (None, True)
    )


def _about_verdicts(lines: pd.DataFrame, settings: pd.Series, part: str) -> list[str]:
    """A sentence for each verdict, the strongest first, naming the settings whose seeds have it."""
    if f"{part}verdict" not in lines or lines[f"{part}verdict"].isna().all():
        return []
    verdicts = lines.loc[lines["error"].isna(), f"{part}verdict"].astype("string")
    found: dict[str, list[str]] = {opening(verdict): [] for verdict in reversed(VERDICTS)}
    for name, seeds in verdicts.groupby(settings, sort=False):
        if seeds.nunique(dropna=False) == 1:
            heading, count = opening(seeds.fillna("").iloc[0]), _count(len(seeds), "seed")
        else:
            heading, count = "The seeds disagree", tally(seeds)
        found.setdefault(heading, []).append(count if name == "all" else f"{name} ({count})")
    has_room = settings.nunique() <= _MOST_NAMED
    target = part.removeprefix("probe.")[:-1]
    about = f", for {target}" if target else ""
    return [
        f"{heading}{about}: {'; '.join(names) if has_room else _count(len(names), SETTING)}."
        for heading, names in found.items()
        if names
    ]


def _about_sites(table: pd.DataFrame, lines: pd.DataFrame) -> list[str]:
    sites = [column for column in table if column.endswith(".site")]
    own, shared = (t[sites].astype("string").fillna("") for t in (table, lines))
    if not (n_moved := int((own != shared).any(axis=1).sum())):
        return []
    return [
        f"A setting's seeds are all read at one site, which for {_count(n_moved, 'cell')} is not "
        "the one in the cell's own line."
    ]


def _comparison(difference: pd.DataFrame, ranked: list[str], highest: bool) -> Check:
    """Test the best setting against the second best, on the first line of `difference`."""
    score = difference.index[0]
    ours, theirs, gap, low, high = difference.iloc[0, :5]
    claim = f"{ranked[0]} has a {'higher' if highest else 'lower'} {score} than {ranked[1]}"
    figures = f"{format_cell(ours)} against {format_cell(theirs)}"
    part, _, measure = score.rpartition(".")
    if (control := f"{part}.untrained_{measure}") in difference.index:
        figures += f" (untrained {' and '.join(map(format_cell, difference.loc[control][:2]))})"
    if pd.isna(low):
        return Check("difference", claim, None, f"{figures}; an interval needs seeds that differ")
    figures += (
        f"; the difference is {format_cell(gap)}, with a 95% interval over seeds of "
        f"{format_cell(low)} to {format_cell(high)}"
    )
    if len(ranked) > 2:
        figures += f", which does not allow for picking the best two of {len(ranked)}"
    return Check("difference", claim, bool(low > 0 or high < 0), figures)


def _about_seeds(spread: pd.DataFrame, leader: str, score: str) -> str:
    if spread["seeds"].max() < 2:
        return "With one seed a setting, the spread over seeds is unknown."
    line = spread.astype(object).loc[leader]
    mean, low, high = (format_cell(line[name]) for name in (f"mean {score}", "min", "max"))
    seeds = f"{_count(line['seeds'], 'seed')}, from {low} to {high}"
    if len(spread) == 1:
        return f"The mean {score} is {mean} over {seeds}."
    tied = int((spread[f"mean {score}"] == line[f"mean {score}"]).sum())
    where = f"in {tied} settings, the first being {leader}" if tied > 1 else f"for {leader}"
    return f"The best mean is {mean}, {where} ({seeds})."


def _about_best(table: pd.DataFrame, where: str, best: str, score: str, highest: bool) -> list[str]:
    line = table.astype(object).loc[best]
    tied, scored = int((table[score] == line[score]).sum()), int(table[score].notna().sum())
    where = f"in {tied} cells, the first being {where}" if tied > 1 else f"for {where}"
    extreme = "highest" if highest else "lowest"
    sentences = [f"The {extreme} {score} is {format_cell(line[score])}, {where}."]
    if beside := [f"{format_cell(line[c])} ({k})" for k, c in controls_of(score, table).items()]:
        sentences.append(f"Its controls give {', '.join(beside)}.")
    for probe in probes_in(table):
        if pd.notna(line[f"{probe}r2"]):
            levels = {name: line[c] for name, c in probe_controls(probe, table).items()}
            controls = [f"{name} {format_cell(r2)}" for name, r2 in levels.items() if pd.notna(r2)]
            sentences.append(
                f"There the {line['probe.protocol'].replace('_', '-')} {probe}r2 is "
                f"{format_cell(line[f'{probe}r2'])} at {line[f'{probe}site']}, against "
                f"{', '.join(controls)}."
            )
    if scored > 1:
        sentences.append(
            f"The best of {scored} is optimistic, since it was picked on the same figures that it "
            "is scored by: confirm it with new seeds."
        )
    return sentences


def _count(n: int, noun: str) -> str:
    return f"{n} {noun}{'s' * (n != 1)}"
