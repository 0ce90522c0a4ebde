"""Whether stored activations belong to the tokens that they came with.

Take two sequences that begin alike. Up to where they part, a causal network's activations are the
same, and at the first token that differs they differ. Arrays cannot tell later tokens from noise,
so this warns where `probe` would refuse.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from probekit.analyses.probe.stored import StoredSite
from probekit.arrays import Floats, Ints, precision, to_numpy
from probekit.data.prefixes import dictionary_order
from probekit.data.rows import Rows

_PAIRS = 128
_NOISY = 1e-4  # of the difference that a token makes, as a variance
_UNRELATED = 0.4
_SAME_NETWORK = 0.01  # the squared distance between two draws, over their variance

Sites = Mapping[str, StoredSite]


@dataclass(frozen=True)
class _Response:
    """How one site answers the tokens.

    Attributes:
        follows: Whether anything changes with the current token.
        noise: The change where the tokens are the same, over that where they differ. From 0 to 1.
    """

    follows: bool
    noise: float


class AlignmentCheck:
    def __init__(self, sequences: Sequence[Ints]) -> None:
        order, lengths, shared = dictionary_order(sequences)
        parting = np.flatnonzero(shared[1:] < np.minimum(lengths[1:], lengths[:-1])) + 1
        # Those that share the most, since a common first token says little.
        deepest = parting[np.argsort(-shared[parting], kind="stable")][:_PAIRS]
        self.pairs, self.depth = (order[deepest - 1], order[deepest]), shared[deepest]

    def warnings(self, sites: Sites) -> list[str]:
        responses = {name: self._response(site) for name, site in sites.items()}
        for name, response in responses.items():
            if response.noise > _NOISY:
                return [
                    f"Sequences that begin alike have different activations there, at {name}. They "
                    "may depend on later tokens, be out of step with the tokens, or have been "
                    "taken with dropout on. If they depend on later tokens, these scores are void."
                ]
        if not any(response.follows for response in responses.values()):
            return [
                "The activations do not change with the current token, as when a BOS position is "
                "left in. If it is, every position is a token behind: drop it."
            ]
        return []

    def fault(self, twin: Sites, model: Sites) -> str | None:
        """Why an untrained network's activations cannot be those of the model's tokens."""
        for name in model:
            own, expected = self._response(twin[name]), self._response(model[name])
            if own.noise > _UNRELATED and own.noise > 2 * expected.noise:
                return f"do not follow the tokens at {name}, as if taken on other sequences"
            if expected.follows and not own.follows:
                return f"do not change with the current token at {name}, as with a BOS row left in"
        return None

    def _response(self, site: StoredSite) -> _Response:
        if not len(self.depth):
            return _Response(True, 0.0)
        parted, rounding = self._change(site, np.full(len(self.depth), True), 0, 1e-5)
        follows, has_common = bool((parted > rounding).any()), self.depth > 0
        if not has_common.any():
            return _Response(follows, 0.0)
        alike, rounding = self._change(site, has_common, -1, 1e-3)
        # Each feature is judged on its own scale, so that a huge one cannot hide the others.
        shares = (alike - rounding).clip(min=0) / np.maximum(np.maximum(parted, alike), 1e-300)
        moves = np.maximum(parted, alike) > 0
        return _Response(follows, float(shares[moves].mean()) if moves.any() else 0.0)

    def _change(
        self, site: StoredSite, chosen: np.ndarray, step: int, least_error: float
    ) -> tuple[Floats, Floats]:
        """For each feature, the mean squared difference within pairs, and that of rounding."""
        taken = [site.take(side[chosen], self.depth[chosen] + step) for side in self.pairs]
        x, y = (np.nan_to_num(to_numpy(side).astype(float), posinf=0, neginf=0) for side in taken)
        error = max(4 * precision(taken[0]), least_error)
        return ((x - y) ** 2).mean(axis=0), error**2 * (x**2).mean(axis=0)


def usable_untrained(
    twins: Sequence[Sites], model: Sites, rows: Rows, check: AlignmentCheck | None
) -> tuple[list[Sites], list[str]]:
    """The distinct untrained networks, or none if one is in doubt; and what was wrong."""
    chosen = np.unique(np.linspace(0, len(rows) - 1, 512).astype(int))
    cells = rows.origin[rows.sequence[chosen]], rows.position[chosen]

    def sample(sites: Sites) -> dict[str, Floats]:
        return {name: to_numpy(site.take(*cells)).astype(float) for name, site in sites.items()}

    varying = [name for name, x in sample(model).items() if np.ptp(x, axis=0).any()]
    samples = [sample(twin) for twin in twins]
    for number, (twin, found) in enumerate(zip(twins, samples, strict=True)):
        constant = [name for name in varying if not np.ptp(found[name], axis=0).any()]
        fault = f"are the same at every row of {constant[0]}" if constant else None
        if fault := fault or (check.fault(twin, model) if check else None):
            return [], [
                f"The activations of untrained[{number}] {fault}. Such a control is too easy to "
                "beat, so there is no verdict. Run untrained networks on the very same tokens."
            ]
    copies = {
        b for a, b in combinations(range(len(twins)), 2)
        if any(_are_alike(samples[a][name], samples[b][name]) for name in varying[-1:])
    }  # fmt: skip
    warning = (
        f"{len(copies)} of the {len(twins)} untrained networks repeat another, and were left out. "
        "Give each a seed of its own."
    )
    return [t for i, t in enumerate(twins) if i not in copies], [warning] * bool(copies)


def _are_alike(x: Floats, y: Floats) -> bool:
    with np.errstate(invalid="ignore"):
        variance = x.var(axis=0) + y.var(axis=0)
        varies = variance > 0
        return bool(np.mean(((x - y) ** 2).mean(axis=0)[varies] / variance[varies]) < _SAME_NETWORK)
