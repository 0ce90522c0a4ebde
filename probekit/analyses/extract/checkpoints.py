"""`extract_checkpoints`: the states appearing during training."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from probekit.analyses.extract import drawing
from probekit.analyses.extract.extract import extract
from probekit.analyses.extract.result import ExtractionResult
from probekit.models.checkpoints.loading import load
from probekit.models.checkpoints.series import checkpoint_openers
from probekit.plots import curves
from probekit.processes.process import Process
from probekit.progress import progress_bar
from probekit.reporting.checks import summary_of
from probekit.reporting.result import Plot, Result

_PAST_THE_STATES = 3  # how many more singular values to show than the last checkpoint has states
_WITHOUT_STATES, _SHOWN = 8, 6


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ExtractionCheckpointsResult(Result):
    """Extraction across training. `table` has the verdict, the states and the KL, by step.

    Attributes:
        singular_values: A line for each step, and a column for each value, from 1.
        results: The whole `ExtractionResult` of each checkpoint, by step.
    """

    key = "extract_checkpoints"
    title = "The model's process across training"

    singular_values: pd.DataFrame
    results: Mapping[int, ExtractionResult]

    def shown_table(self) -> pd.DataFrame:
        values = self._leading().iloc[:, 1:].iloc[:, -_SHOWN:].add_prefix("σ")
        return pd.concat([self.table[["verdict", "n_states", "kl"]], values], axis=1)

    def plots(self) -> dict[str, Plot]:
        values, table = self._leading(), self.table
        lines = {"closest process": table["kl"], "no context": table["kl_without_context"]}
        return {
            "singular_values": Plot(
                "The canonical correlations between past and future, across training. A state "
                "appears as a value that rises clear of the rest. The first is always 1.",
                partial(drawing.across_training, values.index, values, n_states=self._n_states),
            ),
            "kl": Plot(
                "KL from each checkpoint to its own process, and to a constant prediction.",
                partial(
                    curves.training_curves, table.index, lines, ylabel="KL (nats)",
                    xlabel="Checkpoint",
                ),
                question="When does a small process fit?",
            ),
        }  # fmt: skip

    def record(self) -> dict[str, Any]:
        return {"steps": self.table, "singular_values": self.singular_values}

    @property
    def _n_states(self) -> int | None:
        return self.results[max(self.results)].n_states

    def _leading(self) -> pd.DataFrame:
        count = self._n_states + _PAST_THE_STATES if self._n_states else _WITHOUT_STATES
        return self.singular_values.iloc[:, :count]


def extract_checkpoints(
    checkpoints: Any,
    process: Process | None = None,
    *,
    length: int | None = None,
    max_rows: int | None = None,
    config: Any = None,
    bos: int | str | None = None,
    token_ids: Sequence[int | str] | None = None,
    causal: bool = True,
    seed: int = 0,
    device: str | None = None,
    progress: bool = True,
) -> ExtractionCheckpointsResult:
    """Extract the process of every checkpoint, to see its states appear.

    Args:
        checkpoints: A folder of checkpoints, taken in numeric order; a run folder; the result of
            `train`; or a mapping from step to model.
        config: For a folder, as in `load`; so are `bos`, `token_ids` and `causal`.

    The other arguments are those of `extract`.
    """
    loading = partial(load, config=config, bos=bos, token_ids=token_ids, causal=causal)
    openers, results = checkpoint_openers(checkpoints, loading), {}
    with progress_bar(len(openers), "Extracting from checkpoints", progress) as bar:
        for step in sorted(openers):
            results[step] = extract(
                openers[step](), process, length=length, max_rows=max_rows, seed=seed,
                device=device, progress=False,
            )  # fmt: skip
            bar.update()
    steps, last = pd.Index(list(results), name="step"), results[max(results)]
    columns = ["verdict", "n_states", "kl", "kl_without_context"]
    columns += ["kl_from_process"] * (process is not None)
    table = pd.DataFrame([{c: getattr(r, c) for c in columns} for r in results.values()], steps)
    table = table.astype({"n_states": "Int64"} | dict.fromkeys(columns[2:], float))
    values = pd.DataFrame([pd.Series(r.singular_values) for r in results.values()], steps)
    return ExtractionCheckpointsResult(
        summary=summary_of(_finding(table, last)),
        table=table,
        warnings=last.warnings,
        settings=last.settings,
        singular_values=values.set_axis(np.arange(1, values.shape[1] + 1), axis=1),
        results=results,
    )


def _finding(table: pd.DataFrame, last: ExtractionResult) -> str:
    span = f"{len(table)} checkpoints from {table.index[0]:,} to {table.index[-1]:,}"
    if last.verdict != "found":
        return f"No clear number of states is found at the last of {span}."
    is_same = (table["verdict"] == "found") & (table["n_states"] == last.n_states).fillna(False)
    since = table.index[-is_same.to_numpy(bool)[::-1].cumprod().sum()]
    count = "one state" if last.n_states == 1 else f"{last.n_states} states"
    which = "only the last" if since == table.index[-1] else f"every one from {since:,} on"
    return f"Of {span}, {which} follows a process of {count}."
