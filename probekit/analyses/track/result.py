"""The result of `track`, with its figures and its sentences."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from probekit.analyses.track.perturbation import (
    FOLLOWED_TO,
    PERTURBED_AT,
    SHRINKS,
    contraction_rate,
    deciding_site,
    gain_at_states,
)
from probekit.analyses.track.rollouts import CROSSING, PASSING, earliest, first_step
from probekit.arrays import Floats
from probekit.plots.tracking import accuracy_curve, banded_curves, gain_bars
from probekit.reporting.checks import summary_of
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
        max_passing_length: The longest length in `table` whose accuracy over all steps up to it is
            at least 0.9, or 0. This is the paper's score, and the model may be wrong at that step.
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
        """The first step at which `q` or `q_frozen` is at least 0.5."""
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
    """Draw the columns named in `labels`, each with its quartile band if the table has one."""
    curves = {label: table[column] for column, label in labels.items()}
    bands = {
        label: (table[f"{column}_low"], table[f"{column}_high"])
        for column, label in labels.items()
        if f"{column}_low" in table
    }
    return banded_curves(table.index, curves, bands=bands, **options)


def _columns(table: pd.DataFrame) -> dict[str, list[float]]:
    return table.reset_index().to_dict(orient="list")


def worded(result: Tracking, name: str, unlearned: Floats | None) -> Tracking:
    """Add the summary and the warnings to a result of the model called `name`.

    `unlearned` is the accuracy at the first steps, for a model that fails even there.
    """
    group = result.settings["process"]
    if unlearned is not None:
        return replace(
            result,
            summary=f"The {name} does not track {group}: only {unlearned.mean():.1%} of its "
            f"answers up to step {len(unlearned)} are right, so its handling of errors is not "
            "judged.",
        )
    return replace(
        result,
        summary=summary_of(_reach(result, name), (), [_errors(result), _margin(result)]),
        warnings=(*_doubts(result), *result.warnings),
    )


def _reach(result: Tracking, name: str) -> str:
    """Say where the model first fails. A mean over steps would hide that."""
    group, last, failure = (
        result.settings["process"],
        result.settings["length"],
        result.failure_time,
    )
    accuracy = result.by_step["accuracy"]
    if failure is None:
        return (
            f"The {name} tracks {group} to step {last:,}, the last that was scored: at every step, "
            f"at least {np.floor(1000 * accuracy.min()) / 1000:.1%} of its answers are right."
        )
    later = f", and is {accuracy[last]:.1%} at step {last:,}" if failure < last else ""
    return (
        f"The {name} first fails on {group} at step {failure:,}: its accuracy falls below "
        f"{PASSING:.0%} there{later}."
    )


def _errors(result: Tracking) -> str:
    """Say what a return word does to a small error, and what is left of noise."""
    if result.return_words is None or result.recovery is None:
        return "Whether it corrects errors was not measured."
    site = deciding_site(result.return_words)
    gains = result.return_words.loc[site]
    gain = gains["gain"]
    if result.verdict == "corrects" and gain >= SHRINKS:  # the centroid lies between attractors
        gain = gain_at_states(gains)
    if result.verdict != "carries":
        finding = f"It {result.verdict} small errors"
    elif gain < SHRINKS:  # the states shrink too, or the errors only a little more than they do
        finding = "It is not shown to correct errors"
    else:
        finding = "It merely carries errors"
    where = f"at {site}, " if len(result.return_words) > 1 else ""
    left = result.recovery["error"].iloc[-1]
    size = "below 1e-12 of" if left < 1e-12 else f"{left:.3g} times"
    return (
        f"{finding}: {where}the median word that returns to the same state multiplies a small "
        f"error by {gain:.3g}, and the distance between states by {gains['separation_gain']:.3g}. "
        f"Noise in its first layer is typically {size} its size {FOLLOWED_TO - PERTURBED_AT} steps "
        "later."
    )


def _margin(result: Tracking) -> str:
    """Say when the rollouts have strayed half way to another state."""
    crossing, measured = result.crossing_time, result.by_step["q"].last_valid_index()
    if crossing is not None:
        origin = "their state's centroid"
        if crossing != result.moving_crossing_time:
            origin = f"where their state was at step {result.settings['frozen_at']:,}"
        margin = (
            f"By step {crossing:,}, rollouts have strayed from {origin} by half the least distance "
            "between states, on average."
        )
        if result.failure_time is None and crossing > result.settings["length"]:
            margin += " Raise length to see whether it fails there."
    elif measured is None:
        margin = "No step has two centroids, so whether its states stay apart was not measured."
    else:
        margin = f"Its states stay apart, on average, as far as step {measured:,}."
        if result.verdict != "corrects" and (result.drift_estimate or 0) > measured:
            margin += (
                " If their early drift went on, they would move half the distance between them by "
                f"step {result.drift_estimate:,.0f}."
            )
    if result.overflow_time is not None:
        margin += f" Its outputs are first not finite at step {result.overflow_time:,}."
    return margin


def _doubts(result: Tracking) -> list[str]:
    """Return a warning for each way in which q and the accuracy disagree."""
    doubts = []
    crossing, failure = result.crossing_time, result.failure_time
    measured = result.by_step["q"].last_valid_index() or 0
    if crossing is not None and result.moving_crossing_time is None:
        doubts.append(
            f"q passes {CROSSING} at step {crossing:,} against frozen centroids, but not by step "
            f"{measured:,} against moving ones, which absorb a drift that all rollouts share."
        )
    if crossing is not None and (failure or result.settings["length"]) > 2 * crossing:
        doubts.append(
            f"Accuracy holds to over twice the crossing time of {crossing:,}, which is therefore "
            "no forecast here. States can drift or grow without changing the answer."
        )
    if failure is not None and failure <= measured and (crossing is None or crossing > 2 * failure):
        doubts.append(
            f"Accuracy fails at step {failure:,} before q gives any warning. q is a mean, so "
            "it can miss a minority of rollouts that jump to a wrong state."
        )
    if result.overflow_time is not None:
        doubts.append(
            "Outputs that are not finite count as wrong, and R, M and q stop at the first step "
            "where a rollout has one."
        )
    return doubts
