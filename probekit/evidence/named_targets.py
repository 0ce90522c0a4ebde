"""The targets that a process offers by name."""

from __future__ import annotations

import re
from collections.abc import Callable

import numpy as np

from probekit.arrays import Floats, Ints
from probekit.data.rows import Rows
from probekit.errors import ProbekitError, unknown
from probekit.evidence.controls import next_token_features
from probekit.linear.moments import Moments
from probekit.linear.ridge import RidgePath
from probekit.processes.compositions import Mixture
from probekit.processes.hmm import HMM, stationary
from probekit.processes.operators import OperatorProcess
from probekit.processes.process import Process

UNEXPLAINED, CONSTRAINED, HIDDEN_STATE = "unexplained_belief", "constrained_belief", "hidden_state"
OfBelief = Callable[[Floats], Floats]  # beliefs [R, S] to values [R, k]


def function_of_belief(name: str, process: Process, rows: Rows) -> OfBelief:
    offered = process.belief_targets()
    if name in offered:
        return offered[name]
    if name == UNEXPLAINED:
        if (residual := unexplained_belief(process, rows)) is not None:
            return residual
        raise ProbekitError(
            f"On {process.name} the next-token probabilities fix the belief, so no part of it is "
            "unexplained. Use a process such as RRXOR."
        )
    ahead = re.fullmatch(r"token_ahead\.([1-9]\d{0,8})", name)
    if ahead and isinstance(process, OperatorProcess):
        skipped = np.linalg.matrix_power(process.transitions.sum(axis=0), int(ahead[1]) - 1)
        return lambda beliefs: process.next_token_from(beliefs @ skipped)
    others = [CONSTRAINED] * isinstance(process, HMM) + [HIDDEN_STATE] * process.on_simplex
    others += ["token_ahead.2"] * isinstance(process, OperatorProcess)
    raise unknown("target", name, [*offered, UNEXPLAINED, *others])


def coordinate_names(spec: str, process: Process) -> tuple[str, ...] | None:
    """The names of a valid target's coordinates, which for a part are that part's own."""
    while nested := re.match(r"(component|factor)\.(\d+)\.?", spec):
        process, spec = getattr(process, f"{nested[1]}s")[int(nested[2])], spec[nested.end() :]
    if isinstance(process, Mixture) and spec == "components":
        return tuple(f"component.{k}" for k in range(len(process.components)))
    if spec == "next_token" or spec.startswith("token_ahead."):
        return process.symbols
    over_states = ("", "beliefs", "weighted", CONSTRAINED, UNEXPLAINED)
    return process.states if spec in over_states else None


def constrained_belief(process: HMM, tokens: Ints) -> Floats:
    """What one attention layer can compute (Piotrowski et al. 2025): each token's own update of
    the stationary belief, decayed by the steps since, and added up. [n, L, S]"""
    step = process.transitions.sum(axis=0)
    prior = stationary(step)
    seen = prior @ process.transitions
    chances = seen.sum(axis=1, keepdims=True)
    update = np.divide(seen, chances, out=np.tile(prior, (len(seen), 1)), where=chances > 0) - prior
    shift = update[tokens]
    for t in range(1, tokens.shape[1]):
        shift[:, t] += shift[:, t - 1] @ step
    return prior + shift


def unexplained_belief(process: Process, rows: Rows) -> OfBelief | None:
    """The belief, less its regression on the next-token probabilities and their logarithms.

    None where those fix the belief.
    """
    moments = Moments.of(next_token_features(process, rows.beliefs), rows.beliefs, rows.weight)
    explained = RidgePath.of(moments).fit(0.0)

    def residual(beliefs: Floats) -> Floats:
        return beliefs - explained.predict(next_token_features(process, beliefs))

    is_fixed = rows.weight @ (residual(rows.beliefs) ** 2).sum(axis=1) <= 1e-9 * moments.yy.sum()
    return None if is_fixed else residual
