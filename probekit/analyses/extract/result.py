"""What `extract` and `extract_checkpoints` return."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from probekit.analyses.extract import drawing
from probekit.arrays import Floats
from probekit.evidence.probe_results.summary import basis_of
from probekit.plots import beliefs
from probekit.plots.curves import position_curves, training_curves
from probekit.plots.style import panels
from probekit.processes.operators import OperatorProcess
from probekit.processes.process import Process
from probekit.reporting.result import Plot, Result

PROCESS_FILE = "extracted.json"
_DRAWN_VALUES = 300_000  # coordinates of beliefs in a figure
_LISTED_EIGENVALUES = 6
_SHOWN_LINES = 8
_PAST_THE_STATES = 3  # how many more singular values to show than the last checkpoint has states
_WITHOUT_STATES = 8  # how many singular values to show if it has no number of states
_SHOWN_COLUMNS = 6
_HOW_MANY = "How many states are there?"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ExtractionResult(Result):
    """The process that a model's predictions follow. `table` has a line for each number of states.

    Attributes:
        verdict: `"found"`; `"approximate"` where the process fits, but the singular values of
            two tables do not both mark its number of states; or `"no_fit"`.
        may_have_more_states: Whether faint states or a short context could hide more than
            `n_states`. It is False only where the fit is exact, on words of 8 tokens or more.
        process: An `HMM` where one was found, else a `GeneralisedProcess`. None with `"no_fit"`,
            unless `n_states` was given.
        singular_values: The canonical correlations between past and future. None for a family.
        parameters: For a family that fits, the arguments of its maker.
        kl: KL(model ‖ process) of the next token in nats, after words longer than any that was
            used. With `"no_fit"`, that of the closest process. For a family it is
            KL(process ‖ model) at the median position, as in a probe.
        kl_by_position: The same at every position.
        kl_without_context: The KL of the best constant prediction.
        tolerated_kl: The most that counts as a fit.
        kl_from_process: KL from the process that was given to the extracted one.
        comparison: The states and eigenvalues of those two processes, side by side.
    """

    key = "extract"
    title = "The model's own process"
    extra_files = (PROCESS_FILE,)

    verdict: str
    process: Process | None
    may_have_more_states: bool
    singular_values: Floats | None = None
    parameters: Mapping[str, float] | None = None
    kl: float
    kl_by_position: pd.Series
    kl_without_context: float
    tolerated_kl: float
    kl_from_process: float | None
    comparison: pd.DataFrame | None
    _given_eigenvalues: np.ndarray | None = None
    _given_beliefs: Floats | None = None  # along some of the given process's words
    _given_states: tuple[str, ...] = ()

    @property
    def n_states(self) -> int | None:
        """The number of states, or None if no process was found."""
        return None if self.process is None else self.process.n_states

    @property
    def eigenvalues(self) -> np.ndarray | None:
        """The eigenvalues of the summed operators, which no change of basis alters."""
        return eigenvalues_of(self.process)

    def shown_table(self) -> pd.DataFrame:
        if self.singular_values is None:
            return self.table
        count = self.n_states or self.table[["kl", "kl_short"]].max(axis=1).idxmin()
        sizes = self.table.index
        is_doubling = (sizes.to_numpy() & (sizes.to_numpy() - 1)) == 0
        is_far = is_doubling & (self.process is None or sizes < count)
        shown = self.table[(sizes <= _SHOWN_LINES) | (abs(sizes - count) <= 2) | is_far]
        return shown.rename(
            columns={"singular_value": "singular value", "kl": "KL", "kl_short": "KL, short words"}
        )

    def plots(self) -> dict[str, Plot]:
        plots, process = {}, self.process
        if process is not None and process.n_states > 1:
            plots["states"] = Plot(
                f"The states of {process.name}, as {basis_of(process)}. Each point is a prefix."
                if self.parameters is None
                else f"The beliefs of {process.name}. Each point is a prefix.",
                self._draw_states,
            )
        if self.singular_values is not None:
            plots["kl"] = Plot(
                "KL from the model's predictions to those of a process of each size. A fit needs "
                "both lines under the threshold.",
                self._draw_kl,
                question=_HOW_MANY,
            )
            plots["singular_values"] = Plot(
                "The canonical correlations between past and future. A process of S states has at "
                "most S that are not 0.",
                partial(drawing.singular_values, self.singular_values, n_states=self.n_states),
                question=_HOW_MANY,
            )
        if "states" in plots:
            plots["eigenvalues"] = Plot(
                "The eigenvalues of the summed operators. The modulus is how much of a state "
                "outlasts one step, and the angle gives its period.",
                self._draw_eigenvalues,
                question="How do the states move?",
            )
            if self._given_beliefs is not None:
                plots["comparison"] = Plot(
                    "The states of the two processes, each in its own basis.",
                    self._draw_comparison,
                    several_panels=True,
                    question="Is it the process that was given?",
                )
        plots["positions"] = Plot("KL at each position.", self._draw_positions, in_report=not plots)
        return plots

    def details(self) -> dict[str, pd.DataFrame | str]:
        details: dict[str, pd.DataFrame | str] = {}
        if self.comparison is not None:
            details["Beside the given process"] = self.comparison
        if self.singular_values is not None:
            details["Every number of states"] = self.table
        return details

    def record(self) -> dict[str, Any]:
        kept = (
            "verdict", "n_states", "parameters", "kl", "kl_without_context", "tolerated_kl",
            "kl_from_process", "kl_by_position", "singular_values", "comparison",
            "may_have_more_states",
        )  # fmt: skip
        values = self.eigenvalues
        pairs = None if values is None else np.column_stack([values.real, values.imag])
        return {name: getattr(self, name) for name in kept} | {
            "eigenvalues": pairs,
            "table": self.table,
        }

    def write_extra_files(self, folder: Path) -> None:
        if self.process is not None:
            self.process.save(folder / PROCESS_FILE, overwrite=True)

    def _draw_states(self, ax: Axes | None = None) -> Axes:
        assert self.process is not None
        states = drawn_beliefs(self.process, self.settings["length"], self.settings["seed"])
        title = f"Extracted\n{self.n_states} states"
        return beliefs.simplex(states, labels=self.process.states, title=title, ax=ax)

    def _draw_comparison(self) -> Figure:
        assert self._given_beliefs is not None
        figure, (left, right) = panels(1, 2, size=(4.0, 3.9))
        figure.set_layout_engine("compressed")  # leaves room for titles round axes of fixed aspect
        self._draw_states(left)
        title = f"{self.settings['process']}\n{len(self._given_states)} states"
        beliefs.simplex(self._given_beliefs, labels=self._given_states, title=title, ax=right)
        return figure

    def _draw_kl(self, ax: Axes | None = None) -> Axes:
        table = self.table if self.n_states is None else self.table.loc[: self.n_states + 12]
        lines = {"longer words, not used": table["kl"], "short words": table["kl_short"]}
        return drawing.kl_by_size(
            table.index, lines, threshold=self.tolerated_kl, n_states=self.n_states, ax=ax
        )

    def _draw_eigenvalues(self, ax: Axes | None = None) -> Axes:
        spectra = {"extracted": self.eigenvalues, "given": self._given_eigenvalues}
        return drawing.eigenvalues({k: v for k, v in spectra.items() if v is not None}, ax=ax)

    def _draw_positions(self, ax: Axes | None = None) -> Axes:
        kl = self.kl_by_position
        return position_curves(kl.index, {"": kl}, ylabel="KL (nats)", log=True, ax=ax)


def drawn_beliefs(process: Process, length: int, seed: int) -> Floats:
    """Return the beliefs [n, L, S] along as many sampled words as a figure needs."""
    return process.sample(
        max(_DRAWN_VALUES // (length * process.n_states), 1), length, seed
    ).beliefs


def eigenvalues_of(process: Process | None) -> np.ndarray | None:
    """Return the eigenvalues of a process's summed operators: 1, then the rest by modulus."""
    if not isinstance(process, OperatorProcess):
        return None
    values = np.linalg.eigvals(process.transitions.sum(axis=0))
    is_other = np.arange(len(values)) != np.abs(values - 1).argmin()
    return values[np.lexsort((-values.imag, -np.abs(values).round(9), is_other))]


def listed(eigenvalues: np.ndarray | None) -> str:
    """Write the first few eigenvalues as text, with a conjugate pair as one."""
    if eigenvalues is None:
        return "n/a"
    values = [v for v in eigenvalues.round(3) + 0.0 if v.imag >= 0]  # adding 0 turns -0 into 0
    texts = [f"{v.real:g} ± {v.imag:g}i" if v.imag else f"{v.real:g}" for v in values]
    return ", ".join(texts[:_LISTED_EIGENVALUES]) + " and more" * (len(texts) > _LISTED_EIGENVALUES)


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
        values = self._leading().iloc[:, 1:].iloc[:, -_SHOWN_COLUMNS:].add_prefix("σ")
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
                    training_curves, table.index, lines, ylabel="KL (nats)",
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
