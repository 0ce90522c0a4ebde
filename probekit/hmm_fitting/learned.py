"""The result of learning an HMM."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from probekit.arrays import Floats, Ints
from probekit.hmm_fitting import drawing
from probekit.hmm_fitting.forward_backward import Tables
from probekit.hmm_fitting.matching import HMMMatch, match
from probekit.hmm_fitting.states import likeliest_path
from probekit.hmm_fitting.validation import Holdout
from probekit.processes.hmm import HMM
from probekit.processes.process import Process
from probekit.reporting.result import Plot, Result

PROCESS_FILE = "process.npz"
_STRETCH = 240


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class HMMFit(Result):
    """A process learned from sequences. `table` has a row for each number of states tried.

    Losses are next-token cross-entropy in nats, the first token of each sequence unscored.

    Attributes:
        process: The best restart, with the others in `process.restarts`.
        loss: Its validation loss.
        baselines: The validation loss of `"unigram"` and `"bigram"` counts.
        restart_losses: The validation loss of every restart, the best first.
        curve: The best restart's `stage`, `step`, and `training` and `validation` losses.
        states: Each state's share of the tokens, emission entropy, likeliest successor and
            likeliest symbols. Like `curve`, it is empty for the spectral method.
        singular_values: For the spectral method, those of the table of symbol pairs.
        negative_share: For the spectral method, the share of predictions with a negative entry.
    """

    key = "fit_hmm"
    title = "The learned HMM"
    extra_files: ClassVar[tuple[str, ...]] = (PROCESS_FILE,)

    process: Process
    loss: float
    baselines: dict[str, float]
    restart_losses: tuple[float, ...]
    curve: pd.DataFrame
    states: pd.DataFrame
    singular_values: Floats | None = None
    negative_share: float | None = None
    _data: Holdout
    _match: HMMMatch | None = None

    @property
    def training(self) -> list[Ints]:
        """The sequences that the process was learned from, in chunks if they were cut."""
        return [sequence.copy() for sequence in self._data.training]

    @property
    def validation(self) -> list[Ints]:
        """The sequences that were held out."""
        return [sequence.copy() for sequence in self._data.validation]

    def against(self, known: Process) -> HMMMatch:
        """Return the error against a known process, in predictions and in matched matrices."""
        return match(self.process, known, self._data, self.baselines)

    def write_extra_files(self, folder: Path) -> None:
        """Write process.npz, which `load_process` reads."""
        self.process.save(folder / PROCESS_FILE)

    def shown_table(self) -> pd.DataFrame:
        hidden = ["above_best", "standard_error", "chosen"] * (len(self.table) == 1)
        return self.table.drop(columns=hidden + ["worst_restart"] * (len(self.restart_losses) == 1))

    def plots(self) -> dict[str, Plot]:
        plots = {}
        if len(self.table) > 1:
            plots["n_states"] = Plot(
                "Loss by number of states. The choice is the fewest that are not clearly worse "
                "than the best.",
                partial(
                    drawing.loss_by_states, self.table.index, self.table["training_loss"],
                    self.table["validation_loss"], self.process.n_states,
                ),
                question="How many states are there?",
            )  # fmt: skip
        if self.singular_values is not None:
            plots["spectrum"] = Plot(
                "Singular values of the table of symbol pairs. Each state needs one that stands "
                "clear of the noise.",
                partial(drawing.spectrum, self.singular_values, self.process.n_states),
                question="How many states are there?",
            )
        if isinstance(self.process, HMM) and self.process.matrices is not None:
            plots |= self._hmm_plots(Tables(self.process.initial, *self.process.matrices))
        if self._match is not None:
            plots |= {f"known_{name}": plot for name, plot in self._match.plots().items()}
        return plots

    def _hmm_plots(self, hmm: Tables) -> dict[str, Plot]:
        curve = [self.curve[column] for column in ("stage", "step", "training", "validation")]
        symbols = self.process.symbols
        stretch: list[Ints] = []
        for sequence in self._data.validation:
            stretch.append(sequence[: _STRETCH - sum(map(len, stretch))])
            if sum(map(len, stretch)) == _STRETCH:
                break
        names = [[symbols[token] for token in piece] for piece in stretch]
        paths = [likeliest_path(hmm, piece) for piece in stretch]
        return {
            "loss": Plot(
                "Loss while fitting the best restart. Belief Net and splitting measure the "
                "training loss on a fixed sample.",
                partial(drawing.loss_curve, *curve),
                question="Did the fit settle?",
            ),
            "transition": Plot(
                "Transitions. States are numbered along their busiest transitions.",
                partial(drawing.transition_map, hmm.transition),
                question="What was learned?",
            ),
            "emission": Plot(
                "Emissions. Symbols are ordered by the state that emits them most.",
                partial(
                    drawing.emission_map, hmm.emission, symbols, self.states["share"].to_numpy()
                ),
                question="What was learned?",
            ),
            "states": Plot(
                "Held-out data, with the likeliest path of states beneath it.",
                partial(drawing.coloured_stretch, names, paths),
                question="What was learned?",
            ),
        }

    def details(self) -> dict[str, pd.DataFrame | str]:
        tables = {"States": self.states}
        if len(self.restart_losses) > 1:
            tables["Restarts"] = pd.DataFrame({"validation_loss": self.restart_losses})
        if self._match is not None:
            tables["States matched to the known process"] = self._match.table
        return {heading: table for heading, table in tables.items() if not table.empty}

    def record(self) -> dict[str, Any]:
        return {
            "n_states": self.process.n_states,
            "loss": self.loss,
            "baselines": self.baselines,
            "restart_losses": self.restart_losses,
            "negative_share": self.negative_share,
            "by_n_states": self.table,
            "states": self.states,
            "curve": self.curve.to_dict(orient="list"),
            "known": None if self._match is None else self._match.record(),
        }


def with_match(fit: HMMFit, known: Process) -> HMMFit:
    """Return one result that reports both the fit and its error against `known`."""
    found = fit.against(known)
    summary, warnings = f"{fit.summary} {found.summary}", fit.warnings + found.warnings
    return replace(fit, summary=summary, warnings=warnings, _match=found)
