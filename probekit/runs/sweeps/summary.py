"""From the cells' results to the spread over seeds, the best cell and the words for both."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from pandas.api.types import is_numeric_dtype

from probekit.errors import ProbekitError, unknown
from probekit.evidence.controls import control_columns
from probekit.reporting.tables import format_cell
from probekit.runs.analysis_table import ANALYSES
from probekit.runs.stage import SECTIONS
from probekit.runs.sweeps.grid import Plan, described, is_seed
from probekit.runs.sweeps.result import SweepResult, controls_of, probes_in
from probekit.runs.sweeps.table import cell_table, warnings_of
from probekit.runs.sweeps.worker import Outcome

_OTHER_CRITERIA = {"train.kl": False, "fit_hmm.loss": False}  # whether higher is better


def check_criterion(plan: Plan) -> None:
    """Only its section is known before the cells have run."""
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
    failed = {c.name: outcomes[c.name] for c in plan.cells if c.name not in records}
    table = cell_table(plan.cells, records, {name: str(o.error) for name, o in failed.items()})
    keys = [key for key in plan.keys if not is_seed(key)]
    warnings: list[str] = []
    score, highest = _criterion(plan, table, warnings)
    spread = _spread(table, keys, score)
    summary = [f"{len(records)} of {len(table)} cells finished."]
    best = None
    if score is not None:
        values = table[score].astype(float)
        best = str(values.idxmax() if highest else values.idxmin())
        summary += _about_best(table, best, plan.keys, score, highest)
        summary += _about_seeds(spread, keys, score, highest)
    if failed:
        name, first = next(iter(failed.items()))
        warnings.append(
            f"{len(failed)} failed, and the figures leave them out, which may flatter a setting. "
            f"Running the sweep again tries them again. The first is {name}: {first.error}"
        )
    if "probe.protocol" in table and (table["probe.protocol"] == "in_sample").any():
        warnings.append("Where probe.protocol is in_sample, R² is not held out.")
    raised = Counter(warning for record in records.values() for warning in warnings_of(record))
    if raised:
        warnings.append(
            f"{(table['warnings'] > 0).sum()} of the cells have warnings of their own, which the "
            f"report lists. One of them: {raised.most_common(1)[0][0]}"
        )
    return SweepResult(
        summary=" ".join(summary),
        table=table,
        warnings=tuple(warnings),
        settings={k: v for k, v in plan.document.items() if k != "format" and v},
        folder=folder,
        keys=tuple(plan.keys),
        score=score,
        best=best,
        spread=spread,
        errors={name: o.traceback or str(o.error) for name, o in failed.items()},
        _cell_warnings={name: found for name, r in records.items() if (found := warnings_of(r))},
    )


def _criterion(plan: Plan, table: pd.DataFrame, warnings: list[str]) -> tuple[str | None, bool]:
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


def _spread(table: pd.DataFrame, keys: list[str], score: str | None) -> pd.DataFrame:
    """A line for each setting, over its seeds."""
    by = [table[key] for key in keys] or [pd.Series("all", table.index, name="setting")]

    def over_seeds(values: pd.Series) -> Any:
        return values.astype(float).groupby(by, sort=False)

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
        if f"{probe}verdict" in table:
            held = over_seeds(table[f"{probe}verdict"].astype("string") == "held")
            columns[f"{target}held"] = held.sum(min_count=1).astype("Int64")
        for name in ("r2", *control_columns()):
            if probe + name != score and probe + name in table:
                columns[target + name.removesuffix("_r2")] = over_seeds(table[probe + name]).mean()
        verdicts = over_seeds(table[f"{probe}supported"]).sum(min_count=1)
        columns[f"{target}supported"] = verdicts.astype("Int64")
    return pd.DataFrame(columns)


def _about_best(
    table: pd.DataFrame, best: str, keys: list[str], score: str, highest: bool
) -> list[str]:
    line = table.astype(object).loc[best]
    tied, scored = int((table[score] == line[score]).sum()), int(table[score].notna().sum())
    where = described({key: line[key] for key in keys})
    where = f"in {tied} cells, the first with {where}" if tied > 1 else f"with {where}"
    extreme = "highest" if highest else "lowest"
    sentences = [f"The {extreme} {score} is {format_cell(line[score])}, {where}."]
    if beside := [f"{format_cell(line[c])} ({k})" for k, c in controls_of(score, table).items()]:
        sentences.append(f"Its controls give {', '.join(beside)}.")
    for probe in probes_in(table):
        if pd.notna(line[f"{probe}r2"]):
            levels = {name: line.get(probe + c) for c, name in control_columns().items()}
            controls = [f"{name} {format_cell(r2)}" for name, r2 in levels.items() if pd.notna(r2)]
            sentences.append(
                f"There the {line['probe.protocol'].replace('_', '-')} {probe}r2 is "
                f"{format_cell(line[f'{probe}r2'])}, against {', '.join(controls)}."
            )
    if scored > 1:
        sentences.append(
            f"The best of {scored} is optimistic, since it was picked on the same figures that it "
            "is scored by: confirm it with new seeds."
        )
    return sentences


def _about_seeds(spread: pd.DataFrame, keys: list[str], score: str, highest: bool) -> list[str]:
    if spread["seeds"].max() < 2:
        return ["With one seed a setting, the spread over seeds is unknown."]
    means = spread[f"mean {score}"].reset_index(drop=True)
    line = spread.reset_index().astype(object).loc[means.idxmax() if highest else means.idxmin()]
    mean, low, high = (format_cell(line[name]) for name in (f"mean {score}", "min", "max"))
    seeds = f"{line['seeds']} seed{'s' * (line['seeds'] > 1)}, from {low} to {high}"
    if not keys:
        return [f"The mean is {mean} over {seeds}."]
    tied = int((means == line[f"mean {score}"]).sum())
    where = described({key: line[key] for key in keys})
    where = f"in {tied} settings, the first with {where}" if tied > 1 else f"with {where}"
    return [f"The best mean is {mean}, {where} ({seeds})."]
