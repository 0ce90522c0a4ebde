"""What a probe is asked to read: the beliefs, or another function of the tokens."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from probekit.arrays import Floats, Ints, to_numpy
from probekit.errors import ProbekitError, require_int, unknown
from probekit.linear.moments import Moments
from probekit.linear.ridge import RidgePath
from probekit.probing.controls import next_token_features
from probekit.processes.compositions import Mixture
from probekit.processes.hmm import HMM, stationary
from probekit.processes.operators import OperatorProcess
from probekit.processes.process import Process
from probekit.processes.rows import Rows

TargetSpec = str | Callable[[Ints], Any]
MAX_TARGET_WIDTH = 1024
UNEXPLAINED = "unexplained_belief"


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    values: Floats  # [R, k]; zero where the row is left out
    kept: np.ndarray  # [R]
    labels: tuple[str, ...] | None = None  # a name for each coordinate

    @classmethod
    def of(cls, name: str, values: Floats, labels: tuple[str, ...] | None = None) -> Target:
        """A row that is all NaN is left out."""
        kept = np.asarray(~np.isnan(values).all(axis=1))
        values = values if kept.all() else np.where(kept[:, None], values, 0.0)
        if not np.isfinite(values).all():
            raise ProbekitError(
                f"The target {name!r} is not finite at some rows. To leave a row out, make every "
                "coordinate of it NaN."
            )
        require_int(f"The width of the target {name!r}", values.shape[1], 1, MAX_TARGET_WIDTH)
        return cls(name, values, kept, labels)


def is_several(target: Any) -> bool:
    return isinstance(target, Mapping | list | tuple)


def make_targets(
    target: TargetSpec | Sequence[TargetSpec] | Mapping[str, TargetSpec],
    process: Process,
    rows: Rows,
) -> list[Target]:
    if isinstance(target, Mapping):
        named = [(str(name), spec) for name, spec in target.items()]
    else:
        specs: list[Any] = list(target) if isinstance(target, list | tuple) else [target]
        named = [(_name(spec), spec) for spec in specs]
    if not named or len(dict(named)) < len(named):
        raise ProbekitError(
            "Give at least one target, each with a name of its own: target={'name': f, ...}."
        )
    for name, spec in named:
        if not (callable(spec) or isinstance(spec, str)):
            raise ProbekitError(
                f"A target is a name or a function of the tokens, not {type(spec).__name__}. "
                "probekit chooses the rows, so pass f, where f(tokens) gives the values."
            )
        if name == "beliefs" and spec != name:
            raise ProbekitError("The name 'beliefs' is kept for the process's own. Choose another.")
    return [
        Target.of(name, _values(spec, process, rows), _labels(spec, process))
        for name, spec in named
    ]


def _name(spec: Any) -> str:
    if isinstance(spec, str):
        return spec
    name, owner = getattr(spec, "__name__", "<lambda>"), getattr(spec, "__self__", None)
    if isinstance(owner, Process):  # a rival process's beliefs must not pass for this one's
        return f"{name} of {owner.name}"
    return "target" if name in ("<lambda>", "beliefs") else name


def _labels(spec: Any, process: Process) -> tuple[str, ...] | None:
    """The names of a valid target's coordinates, which for a part are that part's own."""
    if callable(spec):
        return None
    while nested := re.match(r"(component|factor)\.(\d+)\.?", spec):
        process, spec = getattr(process, f"{nested[1]}s")[int(nested[2])], spec[nested.end() :]
    if isinstance(process, Mixture) and spec == "components":
        return tuple(f"component.{k}" for k in range(len(process.components)))
    if spec == "next_token" or spec.startswith("token_ahead."):
        return process.symbols
    over_states = ("", "beliefs", "weighted", "constrained_belief", UNEXPLAINED)
    return process.states if spec in over_states else None


def _values(spec: Any, process: Process, rows: Rows) -> Floats:
    if callable(spec):
        return rows.gather(lambda tokens: _checked(spec, tokens))
    of_belief = process.belief_targets()
    if isinstance(spec, str) and spec in of_belief:
        return of_belief[spec](rows.beliefs)
    if spec == UNEXPLAINED:
        if (residual := unexplained_belief(process, rows)) is not None:
            return residual
        raise ProbekitError(
            f"On {process.name} the next-token probabilities fix the belief, so no part of it is "
            "unexplained. Use a process such as RRXOR."
        )
    if spec == "constrained_belief" and isinstance(process, HMM):
        return rows.gather(lambda tokens: constrained_belief(process, tokens))
    ahead = re.fullmatch(r"token_ahead\.([1-9]\d{0,8})", str(spec))
    if ahead and isinstance(process, OperatorProcess):
        skipped = np.linalg.matrix_power(process.transitions.sum(axis=0), int(ahead[1]) - 1)
        return process.next_token_from(rows.beliefs @ skipped)
    others = ["constrained_belief"] * isinstance(process, HMM)
    others += ["token_ahead.2"] * isinstance(process, OperatorProcess)
    raise unknown("target", spec, [*of_belief, UNEXPLAINED, *others])


def _checked(function: Callable[[Ints], Any], tokens: Ints) -> np.ndarray:
    values = to_numpy(function(tokens))
    if values.shape[:2] != tokens.shape or values.ndim > 3 or values.dtype.kind not in "fiub":
        raise ProbekitError(
            f"A target function takes tokens {list(tokens.shape)} to numbers "
            f"[{tokens.shape[0]}, {tokens.shape[1]}, k], but this one gave {values.dtype} "
            f"{list(values.shape)}."
        )
    values = values.reshape(*tokens.shape, -1)
    # Repeats of a prefix are merged into one row, so they had better agree. They come sorted.
    shared = (tokens[1:] != tokens[:-1]).cumsum(axis=1) == 0
    a, b = values[1:][shared].astype(float), values[:-1][shared].astype(float)
    if not np.allclose(
        a, b, rtol=1e-3, atol=1e-4 * np.abs(np.nan_to_num(a)).max(initial=0), equal_nan=True
    ):
        raise ProbekitError(
            "The target function gives different values for the same prefix, so it looks at later "
            "tokens or is random. A target at position t may depend on tokens[:, :t + 1] alone; "
            "for what comes later, use 'next_token' or 'token_ahead.2'."
        )
    return values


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


def unexplained_belief(process: Process, rows: Rows) -> Floats | None:
    """The belief, less its regression on the next-token probabilities and their logarithms.

    None where those fix the belief.
    """
    features = next_token_features(process, rows.beliefs)
    moments = Moments.of(features, rows.beliefs, rows.weight)
    residual = rows.beliefs - RidgePath(moments).readout(0.0).predict(features)
    is_fixed = rows.weight @ (residual**2).sum(axis=1) <= 1e-9 * moments.yy.sum()
    return None if is_fixed else residual
