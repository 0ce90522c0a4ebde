"""What `track` was asked for, checked before any long work."""

from dataclasses import dataclass

from probekit.errors import ProbekitError, require_int
from probekit.models.model import Model
from probekit.processes.groups import Group

USUAL_SEQUENCES = 2000
ROLLOUTS_PER_ELEMENT = 30
MAX_TOKENS = 2**25
MAX_CENTROID_VALUES = 2**28  # 2 GB


@dataclass(frozen=True)
class Request:
    length: int
    horizon: int
    sequences: int
    rollouts: int
    frozen_at: int | None
    seed: int


def checked_request(
    model: Model,
    group: Group,
    *,
    seed: int,
    length: int | None = None,
    n_sequences: int | None = None,
    rollout_length: int | None = None,
    rollouts: int | None = None,
    frozen_at: int | None = None,
    horizon: int | None = None,
    sequences: int = USUAL_SEQUENCES,
) -> Request:
    if n_sequences is not None and sequences != USUAL_SEQUENCES:
        raise ProbekitError("sequences is another name for n_sequences. Give only n_sequences.")
    if rollout_length is not None and horizon is not None:
        raise ProbekitError("horizon is another name for rollout_length. Give only rollout_length.")
    count = ("sequences", sequences) if n_sequences is None else ("n_sequences", n_sequences)
    reach = ("rollout_length", rollout_length) if horizon is None else ("horizon", horizon)
    length = _within_context(model, "length", length, 1000)
    horizon = _within_context(model, *reach, length * 3 // 2)
    _check_outputs(model, group, horizon)
    if frozen_at is not None:
        frozen_at = require_int("frozen_at", frozen_at, 1, min(length, horizon))
    return Request(
        length,
        horizon,
        require_int(*count, 1, MAX_TOKENS // length),
        _enough_rollouts(group, rollouts, horizon),
        frozen_at,
        require_int("seed", seed, 0),
    )


def _within_context(model: Model, name: str, given: int | None, usual: int) -> int:
    if given is None:
        return min(usual, model.context or usual)
    model.check_length(require_int(name, given, 2, 100_000))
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
            f"Use a rollout_length of at most {MAX_TOKENS // rollouts:,}."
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
            f"The centroids of {group.n_states} states at {horizon:,} steps would pass the "
            f"limit of 2 GB. Use a rollout_length of at most {longest:,}."
        )
