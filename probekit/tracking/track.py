"""`track`: checks the request, runs each diagnostic that the model allows, and reports."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from probekit.errors import ProbekitError, require_int
from probekit.linear.arrays import Floats
from probekit.models.devices import on_device
from probekit.models.model import Model
from probekit.processes.groups import Group
from probekit.reporting.progress import progress_bar
from probekit.tracking import findings, perturbation
from probekit.tracking.result import Tracking
from probekit.tracking.rollouts import (
    MIN_COUNT,
    Rollouts,
    accuracy_by_position,
    earliest,
    first_position,
    state_sites,
)
from probekit.tracking.separation import separation

ROLLOUTS_PER_ELEMENT = 30
MAX_TOKENS = 2**25
MAX_CENTROID_VALUES = 2**28  # 2 GB
_LATEST_FREEZE = 60
_ACCURACY, _CENTROIDS, _ERRORS = 4, 5, 6  # random streams that training does not use


def track(
    model: Model,
    group: Group,
    *,
    length: int | None = None,
    horizon: int | None = None,
    sequences: int = 2000,
    rollouts: int | None = None,
    frozen_at: int | None = None,
    seed: int = 0,
    device: str | None = None,
    progress: bool = True,
) -> Tracking:
    """Find how far `model` tracks the running product of `group`, and what it does with errors.

    Args:
        model: From `recurrent`, `exact_tracker`, `transformer`, `load` or `wrap`, with a logit for
            each element. Only the first two expose a recurrent state to perturb.
        group: From `group`.
        length: The longest length at which to score accuracy; 1,000, or the model's context.
        horizon: How far to follow R, M and q; 1.5 times `length`, or the model's context.
        sequences: How many to score accuracy on.
        rollouts: How many to take centroids from: at least 30 for each element, and 200 by default.
        frozen_at: The position at which centroids are frozen and return words start. By default
            half the training length or, where that is unknown, as soon as every state is reached.
        seed: Sets the sequences and the noise.
        device: Where to run the model; CUDA where present.
        progress: Whether to show a bar.
    """
    if not isinstance(model, Model) or not isinstance(group, Group):
        raise ProbekitError(
            "track takes a probekit model and then a group, such as group('S3'). For your own "
            "module, use wrap first. For any other process, use probe."
        )
    model = on_device(model.for_process(group), device)
    length = _within_context(model, "length", length, 1000)
    horizon = _within_context(model, "horizon", horizon, length * 3 // 2)
    sequences = require_int("sequences", sequences, 1, MAX_TOKENS // length)
    rollouts, seed = _enough_rollouts(group, rollouts, horizon), require_int("seed", seed, 0)
    _check_outputs(model, group, horizon)
    scored = Rollouts.draw(group, sequences, length, np.random.default_rng([seed, _ACCURACY]))
    followed = Rollouts.draw(group, rollouts, horizon, np.random.default_rng([seed, _CENTROIDS]))
    seen = np.maximum.accumulate(followed.counts() >= MIN_COUNT)  # [T, G]: by each position
    if frozen_at is None:
        reached = first_position(seen.all(axis=1)) or _LATEST_FREEZE
        usual = max(1, model.training_length // 2) if model.training_length else reached
        frozen_at = min(usual, length, horizon)
    frozen_at = require_int("frozen_at", frozen_at, 1, min(length, horizon))

    with progress_bar(scored.tokens.size + 2 * followed.tokens.size, "Tracking", progress) as bar:
        accuracy, overflow = accuracy_by_position(model, scored, bar.update)
        apart = separation(model, followed, frozen_at, bar.update)
        recovery, gains, left_out = _errors(model, group, followed, frozen_at, seed)
    left_out += _not_seen(model, group, seen[-1], length)

    by_position = pd.Series(accuracy, range(1, length + 1), name="accuracy").to_frame()
    by_position = by_position.join(apart.table, how="outer").rename_axis("position")
    table = _by_length(by_position, accuracy, model.training_length)
    learned = accuracy[:frozen_at].mean() >= findings.PASSING
    judged = gains is not None and learned
    result = Tracking(
        summary="",
        table=table,
        settings={
            "process": group.name, "order": group.n_states, "length": length, "horizon": horizon,
            "training_length": model.training_length, "sequences": sequences, "rollouts": rollouts,
            "frozen_at": frozen_at, "seed": seed,
        },
        by_position=by_position,
        max_passing_length=int(max(table.index[table["accuracy"] >= findings.PASSING], default=0)),
        failure_position=first_position(accuracy < findings.PASSING),
        moving_crossing_time=apart.moving_crossing,
        frozen_crossing_time=apart.frozen_crossing,
        drift_estimate=apart.drift_estimate,
        overflow_position=earliest(overflow, apart.overflow),
        verdict=gains["verdict"][findings.deciding_site(gains)] if judged else None,
        recovery=recovery,
        return_words=gains,
        left_out=tuple(left_out),
    )  # fmt: skip
    doubts = findings.warnings(result) if learned else []
    return replace(
        result,
        summary=findings.summary(result, model.name, group.name, learned),
        warnings=(*model.assumptions, *doubts, *(f"Left out: {item}" for item in left_out)),
    )


def _within_context(model: Model, name: str, given: int | None, usual: int) -> int:
    if given is None:
        return min(usual, model.context or usual)
    model.check_length(require_int(name, given, 1, 100_000))
    return int(given)


def _enough_rollouts(group: Group, given: int | None, horizon: int) -> int:
    needed = ROLLOUTS_PER_ELEMENT * group.n_states
    rollouts = max(200, needed) if given is None else require_int("rollouts", given)
    if rollouts < needed:
        raise ProbekitError(
            f"{rollouts:,} rollouts are too few to place a centroid for each of the "
            f"{group.n_states} states of {group.name}. Use at least {needed:,}."
        )
    if rollouts * horizon > MAX_TOKENS:
        raise ProbekitError(
            f"{rollouts:,} rollouts of {horizon:,} tokens pass the limit of {MAX_TOKENS:,} tokens. "
            f"Use a horizon of at most {MAX_TOKENS // rollouts:,}."
        )
    return rollouts


def _check_outputs(model: Model, group: Group, horizon: int) -> None:
    width = model.logits([[0]]).shape[-1]
    if width != group.n_states:
        raise ProbekitError(
            f"The model has {width} outputs, but {group.name} has {group.n_states} elements. "
            "Check the group."
        )
    if model.final_site is not None:
        width += model.activations([[0]], model.final_site)[model.final_site].shape[-1]
    longest = MAX_CENTROID_VALUES // (group.n_states * width)
    if horizon > longest:
        raise ProbekitError(
            f"The centroids of {group.n_states} states at {horizon:,} positions would pass the "
            f"limit of 2 GB. Use a horizon of at most {longest:,}."
        )


def _errors(
    model: Model, group: Group, rollouts: Rollouts, position: int, seed: int
) -> tuple[pd.DataFrame | None, pd.DataFrame | None, list[str]]:
    """Perturbation recovery, the return-word gains, and what had to be left out of them."""
    both = "perturbation recovery and return-word gain"
    if not state_sites(model):
        return None, None, [f"{both}, because the {model.name} has no recurrent state to edit."]
    precise, rng = perturbation.in_float64(model), np.random.default_rng([seed, _ERRORS])
    try:
        precise.logits([[0]])
    except RuntimeError as error:
        return None, None, [f"{both}, because the {model.name} does not run in float64 ({error})."]
    recovery = perturbation.recovery(precise, group, state_sites(model)[0], rng)
    words = perturbation.return_words(group, rng)
    rows: dict[str, dict[str, Any]] = {}
    left_out = []
    for site in state_sites(model):
        if gains := perturbation.return_gains(precise, site, rollouts, position, words, rng):
            rows[site] = gains | {"verdict": findings.layer_verdict(gains)}
        else:
            left_out.append(
                f"the return-word gain of {site}, which has no two distinct, finite centroids at "
                f"position {position}."
            )
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("site") if rows else None
    return recovery, table, left_out


def _not_seen(model: Model, group: Group, seen: np.ndarray, length: int) -> list[str]:
    left_out = []
    if model.final_site is None:
        left_out.append("q_U and q_perp, because the input of the model's readout is not known.")
    if length == model.context:
        left_out.append(f"lengths past {length:,}, which is the model's context.")
    if not seen.all():
        left_out.append(
            f"{(~seen).sum()} of the {len(seen)} states, such as {group.states[seen.argmin()]!r}, "
            f"which never held {MIN_COUNT} rollouts at once. Use more rollouts or a longer horizon."
        )
    return left_out


def _by_length(by_position: pd.DataFrame, accuracy: Floats, trained: int | None) -> pd.DataFrame:
    longest = len(accuracy)
    lengths = sorted({*range(100, longest, 100), min(trained or longest, longest), longest})
    at_length = by_position.loc[lengths].filter(["accuracy", "q", "q_frozen", "q_U", "q_perp"])
    table = at_length.rename(columns={"accuracy": "accuracy_at_end"}).rename_axis("length")
    table.insert(0, "accuracy", [accuracy[:length].mean() for length in lengths])
    return table
