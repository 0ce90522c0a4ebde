"""What a model's state error costs in prediction, with its belief readout taken as the state.

Dimensions: n sequences, L positions, S states, V outputs.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from probekit.arrays import Floats
from probekit.data.rows import MAX_ROWS
from probekit.divergence import kl, log_probabilities
from probekit.errors import ProbekitError, require_int, require_number
from probekit.evidence.dataset import Request, require_process
from probekit.evidence.evaluation import Scorer, evaluate
from probekit.evidence.predictions import prediction_warnings
from probekit.evidence.setup import set_up
from probekit.evidence.untrained import UNTRAINED_DRAWS
from probekit.linear.ridge import AffineMap
from probekit.models.model import Model
from probekit.plots.similarity import error_and_cost
from probekit.processes.process import Batch, Process
from probekit.reporting.result import Plot, Result
from probekit.seeds import Draws, generator

_PAST_TRAINING = 4  # how many training lengths to run for, by default
_MAX_CELLS = 2**23
# Bins, each with its least value. Before the first rare token, the steps since are infinite.
_SINCE = {"0": 0, "1": 1, "2": 2, "3-4": 3, "5-8": 5, "9+": 9, "none yet": np.inf}
_SENSITIVITY = {"0-0.2": 0, "0.2-0.4": 0.2, "0.4-0.6": 0.4, "0.6-0.8": 0.6, "0.8+": 0.8}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class StateCost(Result):
    """A readout's error beside the model's KL. `table` splits them at the training length.

    Every table has these columns. `gap` is the total variation distance from the readout to the
    true belief, and `untrained_gap` is the untrained networks' mean. `decoded_gap` is the distance
    between the ideal predictions from those two, and `sensitivity` is `decoded_gap / gap`. `kl` is
    KL(ideal ‖ model), `reverse_kl` is KL(model ‖ ideal), and `tokens` is how many were averaged.

    Attributes:
        site: Where the state was read.
        by_position: The same at each position.
        by_steps_since_rare: By the steps since the latest rare token, within the training length.
        by_sensitivity: By each token's own sensitivity, within the training length.
    """

    key = "state_cost"
    title = "State error and predictive cost"
    table_key = "spans"

    site: str
    by_position: pd.DataFrame
    by_steps_since_rare: pd.DataFrame
    by_sensitivity: pd.DataFrame

    def plots(self) -> dict[str, Plot]:
        trained = self.settings["training_length"]
        boundary = trained - 0.5 if self.settings["length"] > trained else None
        views = {
            "positions": (self.by_position, "Position", boundary),
            "rare": (self.by_steps_since_rare, "Steps since a rare token", None),
            "sensitivity": (self.by_sensitivity, "Sensitivity of the decoder", None),
        }
        return {
            name: Plot(
                f"The error of the readout at {self.site} beside the model's KL, by "
                f"{view[1].lower()}.",
                lambda view=view: _draw(*view),
                several_panels=True,
            )
            for name, view in views.items()
            if len(view[0])
        }

    def details(self) -> dict[str, pd.DataFrame | str]:
        return {
            "By steps since a rare token": self.by_steps_since_rare,
            "By the decoder's sensitivity": self.by_sensitivity,
        }


def state_cost(
    model: Any,
    process: Process,
    *,
    sites: str | Sequence[str] | None = None,
    training_length: int | None = None,
    length: int | None = None,
    n_sequences: int = 2048,
    rare: float | None = None,
    max_rows: int = MAX_ROWS,
    untrained: Any = None,
    untrained_draws: int = UNTRAINED_DRAWS,
    seed: int = 0,
    device: str | None = None,
    progress: bool = True,
) -> StateCost:
    """Put the error of a model's belief readout beside what its predictions lose.

    Args:
        model: Any model of the process. It is not changed.
        process: Supplies the sequences and the beliefs.
        sites: Where to read the state; the best readout is used. Each block by default.
        training_length: The readout is fitted up to here. By default as for `probe`'s length.
        length: How far to run. By default four training lengths, or all that the context allows.
        n_sequences: How many fresh sequences to measure on.
        rare: A token is rare if the ideal observer gave it less than this chance. By default,
            half of what a uniform guess would.
        max_rows: The most prefixes to fit the readout on.
        untrained: Untrained models of your own, as a further control.
        untrained_draws: How many untrained networks to make, of each kind.
        seed: Sets the samples, the folds and the untrained networks.
        device: Where to run the model; CUDA where present.
        progress: Whether to show a bar.
    """
    require_process(process)
    rare = 0.5 / process.n_symbols if rare is None else require_number("rare", rare, 0, 1)
    setup = set_up(
        model, Request(process=process, seed=seed), sites=sites,
        length=training_length, max_rows=max_rows, untrained=untrained,
        untrained_draws=untrained_draws, device=device,
    )  # fmt: skip
    setup.require_logits("it has no predictive cost. Use probe.")
    model, rows = setup.model, setup.dataset.rows
    trained = rows.length
    if length is None:
        length = min(_PAST_TRAINING * trained, model.context or _PAST_TRAINING * trained)
    model.check_length(require_int("length", length, 1, _MAX_CELLS))
    n_sequences = require_int("n_sequences", n_sequences, 1, _MAX_CELLS // length)

    evaluation = evaluate(Scorer(setup.dataset), setup.source, progress, scores_only=True)
    scores, error = evaluation.model["beliefs"], evaluation.prediction_error
    site = max(scores, key=lambda name: scores[name].r2)
    assert error is not None
    warnings = [*prediction_warnings(error, process, rows), *evaluation.notes, *model.assumptions]

    def measured(network: Model, readout: AffineMap | None) -> pd.DataFrame:
        """Measure one network. Every network gets the same fresh sequences."""
        rng, size = generator(seed, Draws.FRESH_SEQUENCES), max(1, model.batch_cells // length)
        counts = [min(size, n_sequences - start) for start in range(0, n_sequences, size)]
        batches = (process.sample(count, length, int(rng.integers(2**62))) for count in counts)
        assert readout is not None
        return pd.concat(
            [_cells(network, readout, site, process, b, rare) for b in batches], ignore_index=True
        )

    family = evaluation.best_family("beliefs", site) or ""
    twins = zip(
        setup.untrained.get(family, ()),
        evaluation.families("beliefs", site).get(family, ()),
        strict=True,
    )
    cells = measured(model, scores[site].fitted)
    if (broken := ~np.isfinite(cells["gap"]) | cells["kl"].isna()).any():
        raise ProbekitError(
            f"The model's state is not finite from position {cells['position'][broken].min()}. Use "
            "a length of no more than that."
        )
    gaps = [measured(make(), score.fitted)["gap"] for make, score in twins]
    cells["untrained_gap"] = np.mean(gaps, axis=0) if gaps else np.nan
    if not process.on_simplex:
        cells[["gap", "untrained_gap"]] = np.nan
        warnings.append(
            f"{process.name} is a generalised process, whose state is fixed only up to a change of "
            "basis. A distance between its states means nothing, so the gaps are missing."
        )
    within = cells[cells["position"] < trained]
    spans = np.where(cells["position"] < trained, "within_training", "past_training")
    table = _means(cells, spans, "span").sort_index(ascending=False)
    by_rare = _means(within, _binned(within["since"], _SINCE), "steps_since_rare")
    ratio = (within["decoded_gap"] / within["gap"]).fillna(0).round(6)
    by_sensitivity = _means(within, _binned(ratio, _SENSITIVITY), "sensitivity_range")
    return StateCost(
        summary=_summary(site, table, by_rare, trained, length),
        table=table,
        warnings=(*warnings, *_limits(table, by_rare, rare, model)),
        settings={
            "model": model.name, "process": process.name, "training_length": trained,
            "length": length, "n_sequences": n_sequences, "rare": rare, "seed": seed,
        },
        site=site,
        by_position=_means(cells, cells["position"], "position"),
        by_steps_since_rare=by_rare,
        by_sensitivity=by_sensitivity if process.on_simplex else by_sensitivity.iloc[:0],
    )  # fmt: skip


def _cells(
    model: Model, readout: AffineMap, site: str, process: Process, batch: Batch, rare: float
) -> pd.DataFrame:
    """Return the readout's gap and the model's KL, with a line for each token of some sequences."""
    tokens, beliefs = batch.tokens, batch.beliefs
    position = np.broadcast_to(np.arange(tokens.shape[1]), tokens.shape)
    is_rare = np.exp(process.log_prob(tokens)) < rare - 1e-12
    latest = np.maximum.accumulate(np.where(is_rare, position, -1), axis=1)
    columns = {"position": position, "since": np.where(latest < 0, np.inf, position - latest)}
    ideal = process.ideal_from(beliefs)
    logits, found = model.run(tokens, [site])
    with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
        state = readout.predict(found[site])
        log_model, log_ideal = log_probabilities(logits), np.log(ideal.clip(min=0))
        columns["gap"] = _total_variation(state, beliefs)
        columns["decoded_gap"] = _total_variation(process.ideal_from(state), ideal)
        columns["kl"], columns["reverse_kl"] = kl(log_ideal, log_model), kl(log_model, log_ideal)
    return pd.DataFrame({name: values.ravel() for name, values in columns.items()})


def _total_variation(a: Floats, b: Floats) -> Floats:
    return np.abs(a - b).sum(axis=-1) / 2


def _binned(values: pd.Series, bins: Mapping[str, float]) -> pd.Categorical:
    index = np.searchsorted(list(bins.values()), values, side="right") - 1
    return pd.Categorical.from_codes(index, list(bins))


def _means(cells: pd.DataFrame, by: Any, name: str) -> pd.DataFrame:
    groups = cells.groupby(by, observed=True)
    columns = ["gap", "untrained_gap", "decoded_gap", "kl", "reverse_kl"]
    # Summed by NumPy, since pandas's compensated sums turn an infinite KL into NaN.
    means = groups[columns].agg(lambda values: values.to_numpy().mean())
    means.insert(3, "sensitivity", means["decoded_gap"] / means["gap"])
    return means.assign(tokens=groups.size()).set_axis(pd.Index(list(means.index), name=name))


def _draw(table: pd.DataFrame, xlabel: str, boundary: float | None) -> Figure:
    gaps = {"readout": table["gap"], "untrained": table["untrained_gap"]}
    gaps["after decoding"] = table["decoded_gap"]
    costs = {"ideal ‖ model": table["kl"], "model ‖ ideal": table["reverse_kl"]}
    return error_and_cost(table.index, gaps, costs, xlabel=xlabel, boundary=boundary)


def _summary(
    site: str, table: pd.DataFrame, by_rare: pd.DataFrame, trained: int, length: int
) -> str:
    line = table.loc["within_training"]
    distance = (
        f"is {line['gap']:.2g} from the true belief in total variation (untrained "
        f"{line['untrained_gap']:.2g}), and {line['sensitivity']:.0%} of that gap would reach the "
        "prediction"
    )
    if np.isnan(line["gap"]):
        distance = f"would put the prediction {line['decoded_gap']:.2g} from the ideal one"
    sentences = [
        f"Up to length {min(trained, length)}, the readout at {site} {distance}. The model's KL is "
        f"{line['kl']:.2g} nats from the ideal observer and {line['reverse_kl']:.2g} back."
    ]
    for label, frame, where in (
        ("0", by_rare, "At a rare token"),
        ("past_training", table, f"Past length {trained}, up to {length}"),
    ):
        if label in frame.index:
            gap, cost = frame.loc[label, ["gap", "kl"]]
            told = "" if np.isnan(gap) else f"the gap is {gap:.2g} and "
            sentences.append(f"{where}, {told}KL is {cost:.2g}.")
    return " ".join(sentences)


def _limits(table: pd.DataFrame, by_rare: pd.DataFrame, rare: float, model: Model) -> list[str]:
    notes = []
    if "past_training" not in table.index:
        why = f": the model's context is {model.context}" if model.context else ""
        notes.append(f"Nothing was measured past the training length{why}.")
    if "0" not in by_rare.index:
        notes.append(f"No sampled token had a chance under {rare:.2g}. Raise rare to split by it.")
    if np.isinf(table["reverse_kl"]).any():
        notes.append(
            "KL(model ‖ ideal) is infinite: the ideal observer rules some outputs out, and a "
            "softmax never does."
        )
    return notes
