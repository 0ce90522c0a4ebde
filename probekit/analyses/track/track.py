"""`track`: runs each diagnostic that the model allows, and reports."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from probekit.analyses.track import perturbation
from probekit.analyses.track.result import Tracking, worded
from probekit.analyses.track.rollouts import (
    MIN_COUNT,
    PASSING,
    Rollouts,
    accuracy_by_step,
    earliest,
    first_step,
    separation,
)
from probekit.arrays import Floats
from probekit.errors import ProbekitError, require_int
from probekit.evidence.setup import ready_model
from probekit.models.model import Model
from probekit.plans import Plan, planned
from probekit.processes.groups import Group
from probekit.progress import progress_bar
from probekit.seeds import Draws, generator

_ROLLOUTS_PER_ELEMENT = 30
_MAX_TOKENS = 2**25
_MAX_CENTROID_VALUES = 2**28  # 2 GB
_LATEST_FREEZE = 60
_FEWEST_TO_TRACK = 4  # steps that it must get right, where its training length is unknown


@dataclass(frozen=True)
class _Request:
    """The arguments of `track`, checked, with the defaults that depend on the model filled in."""

    length: int
    n_sequences: int
    rollouts: int
    rollout_length: int
    frozen_at: int | None
    seed: int


@planned
def track(
    model: Any,
    group: Group,
    *,
    length: int | None = None,
    n_sequences: int = 2000,
    rollouts: int | None = None,
    rollout_length: int | None = None,
    frozen_at: int | None = None,
    seed: int = 0,
    device: str | None = None,
    progress: bool = True,
) -> Plan[Tracking]:
    """Find how far `model` tracks the running product of `group`, and what it does with errors.

    Args:
        model: Any that `probe` takes, with a logit for each element. Only those from `recurrent`
            and `exact_tracker` expose a recurrent state to perturb.
        group: From `group`.
        length: The longest length at which to score accuracy; 1,000, or the model's context.
        n_sequences: How many sequences to score accuracy on.
        rollouts: How many to take centroids from: at least 30 for each element, and 200 by default.
        rollout_length: How far to follow R, M and q; 1.5 times `length`, or the model's context.
        frozen_at: The step at which centroids are frozen and return words start. By default
            half the training length or, where that is unknown, as soon as every state is reached.
        seed: Sets the sequences and the noise.
        device: Where to run the model; CUDA where present.
        progress: Whether to show a bar.
    """
    if not isinstance(group, Group):
        raise ProbekitError(
            "track takes a model and then a group, such as group('S3'). For any other process, use "
            "probe."
        )
    model = ready_model(model, group, device)
    length = _within_context(model, "length", length, 1000)
    rollout_length = _within_context(model, "rollout_length", rollout_length, length * 3 // 2)
    _check_outputs(model, group, rollout_length)
    if frozen_at is not None:
        frozen_at = require_int("frozen_at", frozen_at, 1, min(length, rollout_length))
    request = _Request(
        length=length,
        n_sequences=require_int("n_sequences", n_sequences, 1, _MAX_TOKENS // length),
        rollouts=_enough_rollouts(group, rollouts, rollout_length),
        rollout_length=rollout_length,
        frozen_at=frozen_at,
        seed=require_int("seed", seed, 0),
    )
    return Plan(_run, model, group, request, progress)


def _within_context(model: Model, name: str, given: int | None, usual: int) -> int:
    """Return the given length if the model can read it, or else as much of the usual one."""
    if given is None:
        return min(usual, model.context or usual)
    model.check_length(require_int(name, given, 2, 100_000))
    return int(given)


def _enough_rollouts(group: Group, given: int | None, rollout_length: int) -> int:
    needed = _ROLLOUTS_PER_ELEMENT * group.n_states
    rollouts = max(200, needed) if given is None else require_int("rollouts", given)
    if rollouts < needed:
        raise ProbekitError(
            f"{rollouts:,} rollouts are too few to place a centroid for each of the "
            f"{group.n_states} states of {group.name}. Use at least {needed:,}."
        )
    if rollouts * rollout_length > _MAX_TOKENS:
        raise ProbekitError(
            f"{rollouts:,} rollouts of {rollout_length:,} tokens pass the limit of "
            f"{_MAX_TOKENS:,} tokens. Use a rollout_length of at most {_MAX_TOKENS // rollouts:,}."
        )
    return rollouts


def _check_outputs(model: Model, group: Group, rollout_length: int) -> None:
    """Refuse a model of another group, or centroids that would not fit in memory."""
    width = model.logits([[0]]).shape[-1]
    if width != group.n_states:
        raise ProbekitError(
            f"The model has {width} outputs, but {group.name} has {group.n_states} elements. "
            "Check the group."
        )
    if model.final_site is not None:
        width += model.activations([[0]], model.final_site)[model.final_site].shape[-1]
    longest = _MAX_CENTROID_VALUES // (group.n_states * width)
    if rollout_length > longest:
        raise ProbekitError(
            f"The centroids of {group.n_states} states at {rollout_length:,} steps would pass the "
            f"limit of 2 GB. Use a rollout_length of at most {longest:,}."
        )


def _run(model: Model, group: Group, request: _Request, progress: bool) -> Tracking:
    length, rollout_length, seed = request.length, request.rollout_length, request.seed
    scored = Rollouts.draw(
        group, request.n_sequences, length, generator(seed, Draws.ACCURACY_ROLLOUTS)
    )
    followed = Rollouts.draw(
        group, request.rollouts, rollout_length, generator(seed, Draws.CENTROID_ROLLOUTS)
    )
    seen = np.maximum.accumulate(followed.counts() >= MIN_COUNT)  # [T, G]: by each step
    frozen_at = request.frozen_at or min(_usual_freeze(model, seen), length, rollout_length)

    with progress_bar(scored.tokens.size + 2 * followed.tokens.size, "Tracking", progress) as bar:
        accuracy, overflow = accuracy_by_step(model, scored, bar.update)
        apart = separation(model, followed, frozen_at, bar.update)
        recovery, gains, left_out = _errors(model, group, followed, frozen_at, seed)
    left_out += _not_seen(model, group, seen[-1], length)

    by_step = pd.Series(accuracy, range(1, length + 1), name="accuracy").to_frame()
    by_step = by_step.join(apart.table, how="outer").rename_axis("step")
    table = _by_length(by_step, accuracy, model.training_length)
    early = accuracy[: model.training_length or _FEWEST_TO_TRACK]
    learned = early.mean() >= PASSING
    judged = gains if learned else None
    result = Tracking(
        summary="",
        table=table,
        settings={"process": group.name, "order": group.n_states}
        | vars(request)
        | {"frozen_at": frozen_at, "training_length": model.training_length},
        by_step=by_step,
        max_passing_length=int(max(table.index[table["accuracy"] >= PASSING], default=0)),
        failure_time=first_step(accuracy < PASSING),
        moving_crossing_time=apart.moving_crossing,
        frozen_crossing_time=apart.frozen_crossing,
        drift_estimate=apart.drift_estimate,
        overflow_time=earliest(overflow, apart.overflow),
        verdict=None if judged is None else judged["verdict"][perturbation.deciding_site(judged)],
        recovery=recovery,
        return_words=gains,
        left_out=tuple(left_out),
        warnings=(*model.assumptions, *(f"Left out: {item}" for item in left_out)),
    )
    return worded(result, model.name, None if learned else early)


def _usual_freeze(model: Model, seen: np.ndarray) -> int:
    """Choose the step for freezing centroids. A readout fits best half way along its training."""
    if model.training_length is not None:
        return max(1, model.training_length // 2)
    return first_step(seen.all(axis=1)) or _LATEST_FREEZE


def _errors(
    model: Model, group: Group, rollouts: Rollouts, step: int, seed: int
) -> tuple[pd.DataFrame | None, pd.DataFrame | None, list[str]]:
    """Return the recovery from noise, the return-word gains, and what was left out of them."""
    both = "perturbation recovery and return-word gain"
    if not model.state_sites:
        return None, None, [f"{both}, which need the editable state of a model from recurrent."]
    precise, rng = perturbation.in_float64(model), generator(seed, Draws.PERTURBATIONS)
    try:
        precise.logits([[0]])
    except RuntimeError as error:
        return None, None, [f"{both}, because the {model.name} does not run in float64 ({error})."]
    recovery = perturbation.recovery(precise, group, model.state_sites[0], rng)
    words = perturbation.return_words(group, rng)
    rows: dict[str, dict[str, Any]] = {}
    left_out = []
    for site in model.state_sites:
        if gains := perturbation.return_gains(precise, site, rollouts, step, words, rng):
            rows[site] = gains | {"verdict": perturbation.layer_verdict(gains)}
        else:
            left_out.append(
                f"the return-word gain of {site}, which has no two distinct, finite centroids at "
                f"step {step}."
            )
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("site") if rows else None
    return recovery, table, left_out


def _not_seen(model: Model, group: Group, seen: np.ndarray, length: int) -> list[str]:
    """Name what the model or the rollouts did not allow to be measured."""
    left_out = []
    if model.final_site is None:
        left_out.append("q_U and q_perp, because the input of the model's readout is not known.")
    if length == model.context:
        left_out.append(f"lengths past {length:,}, which is the model's context.")
    if not seen.all():
        left_out.append(
            f"{(~seen).sum()} of the {len(seen)} states, such as {group.states[seen.argmin()]!r}, "
            f"which never held {MIN_COUNT} rollouts at once. Use more rollouts, or longer ones."
        )
    return left_out


def _by_length(by_step: pd.DataFrame, accuracy: Floats, trained: int | None) -> pd.DataFrame:
    """Tabulate the training length, every hundredth step and the last."""
    longest = len(accuracy)
    lengths = sorted({*range(100, longest, 100), min(trained or longest, longest), longest})
    at_length = by_step.loc[lengths].filter(["accuracy", "q", "q_frozen", "q_U", "q_perp"])
    table = at_length.rename(columns={"accuracy": "accuracy_at_end"}).rename_axis("length")
    table.insert(0, "accuracy", [accuracy[:length].mean() for length in lengths])
    return table
