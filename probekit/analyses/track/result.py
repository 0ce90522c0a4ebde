"""The result of `track`."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd

from probekit.analyses.track.perturbation import PERTURBED_AT, contraction_rate
from probekit.analyses.track.rollouts import PASSING, earliest, first_step
from probekit.analyses.track.separation import CROSSING
from probekit.analyses.track.verdict import deciding_site
from probekit.plots.tracking import accuracy_curve, banded_curves, gain_bars
from probekit.reporting.result import Plot, Result

_RATIOS = (1e-3, 1e2)
_CLIPPED = "Values below 0.001 or above 100 are drawn at that edge."
_FIGURES = (
    "max_passing_length", "failure_time", "crossing_time", "moving_crossing_time",
    "frozen_crossing_time", "crossing_time_past_training", "drift_estimate", "overflow_time",
    "verdict", "return_gain", "contraction_rate", "q_at_max_passing_length",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Tracking(Result):
    """How far a model tracks a group, and why it fails when it does.

    `table` has, for each length, the accuracy over all steps up to it, and the accuracy and q
    at it. A step counts the tokens read. A figure is None where the event never came, or where
    the model does not allow the measurement.

    Attributes:
        by_step: `accuracy`; `R`, `M` and `q`; `q_frozen`; `q_U` and `q_perp`. Columns that end
            in `_low` and `_high` are quartiles over rollouts.
        max_passing_length: The longest length in `table` with an accuracy of at least 0.9, or 0.
        failure_time: The first step at which accuracy is below 0.9.
        moving_crossing_time: The first step at which q is at least 0.5.
        frozen_crossing_time: The same for `q_frozen`.
        drift_estimate: Where the frozen crossing would come, were the early drift to go on.
        overflow_time: The first step with an output that is not finite.
        verdict: `"corrects"`, `"carries"` or `"amplifies"`: what the model does with errors.
        recovery: By step, the size of a perturbation over its first size.
        return_words: For each layer's state, what a word whose product is the identity does to it.
        left_out: What could not be measured on this model, and why.
    """

    key = "track"
    title = "State tracking"

    by_step: pd.DataFrame
    max_passing_length: int
    failure_time: int | None
    moving_crossing_time: int | None
    frozen_crossing_time: int | None
    drift_estimate: float | None
    overflow_time: int | None
    verdict: str | None
    recovery: pd.DataFrame | None
    return_words: pd.DataFrame | None
    left_out: tuple[str, ...]

    @property
    def crossing_time(self) -> int | None:
        """The earlier of the two crossings: where the model is expected to start failing."""
        return earliest(self.moving_crossing_time, self.frozen_crossing_time)

    @property
    def crossing_time_past_training(self) -> int | None:
        """The first step past the training length at which q is at least 0.5, as in the paper."""
        if (trained := self.settings["training_length"]) is None:
            return None
        q = self.by_step["q"]
        return first_step((q >= CROSSING).to_numpy() & (q.index > trained))

    @property
    def q_at_max_passing_length(self) -> float | None:
        """How far the states have spread at the last length that passes."""
        q = self.by_step["q"].get(self.max_passing_length)
        return None if pd.isna(q) else float(q)

    @property
    def return_gain(self) -> float | None:
        """The return-word gain of the layer that decides the verdict."""
        if self.return_words is None:
            return None
        return float(self.return_words.loc[deciding_site(self.return_words), "gain"])

    @property
    def contraction_rate(self) -> float | None:
        """The factor by which a perturbation of the first layer changes at each step."""
        return (
            None if self.recovery is None else contraction_rate(self.recovery["error"].to_numpy())
        )

    def details(self) -> dict[str, pd.DataFrame | str]:
        figures = pd.Series({name: getattr(self, name) for name in _FIGURES}, dtype=object)
        details: dict[str, pd.DataFrame | str] = {"Figures": figures.to_frame("value")}
        if self.return_words is not None:
            details["Return words"] = self.return_words
        return details

    def record(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _FIGURES} | {
            "lengths": self.table,
            "by_step": _columns(self.by_step),
            "recovery": None if self.recovery is None else _columns(self.recovery),
            "return_words": self.return_words,
            "left_out": self.left_out,
        }

    def plots(self) -> dict[str, Plot]:
        marks = {
            "Training length": self.settings["training_length"],
            "Crossing": self.crossing_time,
            "Overflow": self.overflow_time,
        }
        accuracy = self.by_step["accuracy"].dropna()
        plots = {
            "accuracy": Plot(
                "How often the model has the product right, along fresh sequences.",
                partial(
                    accuracy_curve, accuracy.index, accuracy, marks=marks, threshold=PASSING,
                    chance=1 / self.settings["order"],
                ),
            )
        }  # fmt: skip
        return plots | self._separation_plots(marks) | self._error_plots()

    def _separation_plots(self, marks: dict[str, int | None]) -> dict[str, Plot]:
        # After one token, all rollouts in a state are the same, and a log axis cannot show 0.
        draw = partial(_curves, self.by_step.iloc[1:], marks=marks, span=_RATIOS)
        plots = {
            "q": Plot(
                "The spread within a state over the least distance between states, in the logits. "
                f"Bands are quartiles over rollouts. {_CLIPPED}",
                partial(
                    draw, {"q": "Moving centroids", "q_frozen": "Frozen centroids"},
                    ylabel="q = R / M", level=(f"q = {CROSSING}", CROSSING),
                ),
                question="Do the states stay apart?",
            ),
            "separation": Plot(
                "The two parts of q: whether states spread out, or come together.",
                partial(
                    draw, {"R": "R, spread within a state", "M": "M, gap between states"},
                    ylabel="Distance in the logits", span=(1e-6, 1e100),
                ),
                question="Do the states stay apart?",
            ),
        }  # fmt: skip
        if "q_U" in self.by_step:
            names = {"q_U": "In the state subspace", "q_perp": "Outside it"}
            plots["subspace"] = Plot(
                "Deviations of the readout's input, inside and outside the span of the centroids. "
                + _CLIPPED,
                partial(draw, names, ylabel="RMS deviation / gap between states"),
                question="Do the states stay apart?",
            )
        return plots

    def _error_plots(self) -> dict[str, Plot]:
        plots = {}
        if self.recovery is not None:
            plots["recovery"] = Plot(
                f"What is left of noise added to the first layer's state at step "
                f"{PERTURBED_AT}: the median, with quartiles. Rounding sets a floor near 1e-14.",
                partial(
                    _curves, self.recovery, {"error": "Perturbation"}, level=("Unchanged", 1.0),
                    ylabel="Size / first size", log_x=False,
                ),
                question="Are errors corrected?",
            )  # fmt: skip
        if (words := self.return_words) is not None:
            gains = {
                "A small error": words["gain"],
                "The worst small error": words["jacobian_norm"],
                "The gap between states": words["separation_gain"],
            }
            plots["gain"] = Plot(
                "Medians over words whose product is the identity. A layer corrects errors when "
                "they shrink and the gap between states does not.",
                partial(gain_bars, list(words.index), gains, (words.gain_low, words.gain_high)),
                question="Are errors corrected?",
            )
        return plots


def _curves(table: pd.DataFrame, labels: dict[str, str], **options: Any) -> Any:
    curves = {label: table[column] for column, label in labels.items()}
    bands = {
        label: (table[f"{column}_low"], table[f"{column}_high"])
        for column, label in labels.items()
        if f"{column}_low" in table
    }
    return banded_curves(table.index, curves, bands=bands, **options)


def _columns(table: pd.DataFrame) -> dict[str, list[float]]:
    return table.reset_index().to_dict(orient="list")
