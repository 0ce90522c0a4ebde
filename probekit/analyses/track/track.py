"""`track`: runs each diagnostic that the model allows, and reports."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from probekit.analyses.track import perturbation, summary, verdict
from probekit.analyses.track.request import USUAL_SEQUENCES, checked_request
from probekit.analyses.track.result import Tracking
from probekit.analyses.track.rollouts import (
    MIN_COUNT,
    PASSING,
    Rollouts,
    accuracy_by_step,
    earliest,
    first_step,
)
from probekit.analyses.track.separation import separation
from probekit.arrays import Floats
from probekit.errors import ProbekitError
from probekit.evidence.dry_run import end_of_checks
from probekit.evidence.setup import ready_model
from probekit.models.model import Model
from probekit.processes.groups import Group
from probekit.progress import progress_bar
from probekit.seeds import Draws, generator

_LATEST_FREEZE = 60
_FEWEST_TO_TRACK = 4  # steps that it must get right, where its training length is unknown


def track(
    model: Any,
    group: Group,
    *,
    length: int | None = None,
    n_sequences: int | None = None,
    rollouts: int | None = None,
    rollout_length: int | None = None,
    frozen_at: int | None = None,
    seed: int = 0,
    device: str | None = None,
    progress: bool = True,
    horizon: int | None = None,
    sequences: int = USUAL_SEQUENCES,
) -> Tracking:
    """Find how far `model` tracks the running product of `group`, and what it does with errors.

    Args:
        model: Any that `probe` takes, with a logit for each element. Only those from `recurrent`
            and `exact_tracker` expose a recurrent state to perturb.
        group: From `group`.
        length: The longest length at which to score accuracy; 1,000, or the model's context.
        n_sequences: How many sequences to score accuracy on; 2,000 by default.
        rollouts: How many to take centroids from: at least 30 for each element, and 200 by default.
        rollout_length: How far to follow R, M and q; 1.5 times `length`, or the model's context.
        frozen_at: The step at which centroids are frozen and return words start. By default
            half the training length or, where that is unknown, as soon as every state is reached.
        seed: Sets the sequences and the noise.
        device: Where to run the model; CUDA where present.
        progress: Whether to show a bar.
        horizon: Another name for `rollout_length`. In `intervene`, it counts from the edit.
        sequences: Another name for `n_sequences`. In `fit_hmm`, it is the data itself.
    """
    if not isinstance(group, Group):
        raise ProbekitError(
            "track takes a model and then a group, such as group('S3'). For any other process, use "
            "probe."
        )
    model = ready_model(model, group, device)
    request = checked_request(
        model, group, length=length, n_sequences=n_sequences, rollouts=rollouts,
        rollout_length=rollout_length, frozen_at=frozen_at, seed=seed, horizon=horizon,
        sequences=sequences,
    )  # fmt: skip
    end_of_checks()
    length, horizon = request.length, request.horizon
    scored = Rollouts.draw(
        group, request.sequences, length, generator(seed, Draws.ACCURACY_ROLLOUTS)
    )
    followed = Rollouts.draw(
        group, request.rollouts, horizon, generator(seed, Draws.CENTROID_ROLLOUTS)
    )
    seen = np.maximum.accumulate(followed.counts() >= MIN_COUNT)  # [T, G]: by each step
    frozen_at = request.frozen_at or min(_usual_freeze(model, seen), length, horizon)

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
        | {"n_sequences": request.sequences, "rollout_length": horizon}
        | {"frozen_at": frozen_at, "training_length": model.training_length},
        by_step=by_step,
        max_passing_length=int(max(table.index[table["accuracy"] >= PASSING], default=0)),
        failure_time=first_step(accuracy < PASSING),
        moving_crossing_time=apart.moving_crossing,
        frozen_crossing_time=apart.frozen_crossing,
        drift_estimate=apart.drift_estimate,
        overflow_time=earliest(overflow, apart.overflow),
        verdict=None if judged is None else judged["verdict"][verdict.deciding_site(judged)],
        recovery=recovery,
        return_words=gains,
        left_out=tuple(left_out),
    )
    doubts = summary.warnings(result) if learned else []
    return replace(
        result,
        summary=summary.summary(result, model.name, group.name)
        if learned
        else summary.unlearned_summary(early, model.name, group.name),
        warnings=(*model.assumptions, *doubts, *(f"Left out: {item}" for item in left_out)),
    )


def _usual_freeze(model: Model, seen: np.ndarray) -> int:
    """The readout fits best half way along the sequences that it was trained on."""
    if model.training_length is not None:
        return max(1, model.training_length // 2)
    return first_step(seen.all(axis=1)) or _LATEST_FREEZE


def _errors(
    model: Model, group: Group, rollouts: Rollouts, step: int, seed: int
) -> tuple[pd.DataFrame | None, pd.DataFrame | None, list[str]]:
    """Perturbation recovery, the return-word gains, and what had to be left out of them."""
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
            rows[site] = gains | {"verdict": verdict.layer_verdict(gains)}
        else:
            left_out.append(
                f"the return-word gain of {site}, which has no two distinct, finite centroids at "
                f"step {step}."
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
            f"which never held {MIN_COUNT} rollouts at once. Use more rollouts, or longer ones."
        )
    return left_out


def _by_length(by_step: pd.DataFrame, accuracy: Floats, trained: int | None) -> pd.DataFrame:
    longest = len(accuracy)
    lengths = sorted({*range(100, longest, 100), min(trained or longest, longest), longest})
    at_length = by_step.loc[lengths].filter(["accuracy", "q", "q_frozen", "q_U", "q_perp"])
    table = at_length.rename(columns={"accuracy": "accuracy_at_end"}).rename_axis("length")
    table.insert(0, "accuracy", [accuracy[:length].mean() for length in lengths])
    return table
