"""Whether stored activations belong to the tokens that they came with.

Take two sequences that begin alike. Up to where they part, a causal network's activations are the
same, and at the first token that differs they differ. Arrays cannot tell later tokens from noise,
so this withholds the verdict where `probe` would refuse.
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
_ROW_PAIRS, _LEAST_ROW_PAIRS, _LEAST_TOKEN_PAIRS = 1024, 10, 100
_STEP_ROWS, _STEP_FEATURES, _OUT_OF_STEP = 2048, 64, 1.5
_FOLLOWS, _IGNORES = 0.8, 0.9  # the share of the variance that is left among rows of one kind
_UNCHECKED = (
    "It could not be checked that the untrained activations come from the same inputs, in the same "
    "order. If they do not, they are too easy to beat, and the verdict is void."
)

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

    @property
    def has_shared_prefixes(self) -> bool:
        return bool(self.depth.any())

    def warnings(self, sites: Sites) -> list[str]:
        responses = {name: self._response(site) for name, site in sites.items()}
        for name, response in responses.items():
            if response.noise > _NOISY:
                return [
                    f"Sequences that begin alike have different activations there, at {name}. They "
                    "may depend on later tokens, be out of step with the tokens, or have been "
                    "taken with dropout on. For a model that looks both ways, pass causal=False."
                ]
        if not any(response.follows for response in responses.values()):
            return [
                "The activations do not change with the current token, as when a BOS position is "
                "left in. If it is, every position is a token behind: drop it."
            ]
        return []

    def fault(self, twin: Sites, model: Sites) -> str | None:
        """Say why an untrained network's activations cannot be those of the model's tokens."""
        for name in model:
            own, expected = self._response(twin[name]), self._response(model[name])
            if own.noise > max(_NOISY, 2 * expected.noise):
                return (
                    f"do not follow the tokens at {name}, as if taken on other sequences, a step "
                    "ahead, or with dropout on"
                )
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
        """Return each feature's mean squared difference within pairs, and that of rounding."""
        taken = [site.take(side[chosen], self.depth[chosen] + step) for side in self.pairs]
        x, y = (np.nan_to_num(to_numpy(side).astype(float), posinf=0, neginf=0) for side in taken)
        error = max(4 * precision(taken[0]), least_error)
        return ((x - y) ** 2).mean(axis=0), error**2 * (x**2).mean(axis=0)


class RowCheck:
    """Where no prefixes can be compared: rows with one token, or equal in the model, are paired.

    An untrained network's rows should be closer within those pairs than across them.
    """

    def __init__(self, model: Sites, rows: Rows, alike: Ints, has_tokens: bool) -> None:
        self.rows = rows
        self.same_token = _pairs(rows.tokens[rows.cell], _LEAST_TOKEN_PAIRS) if has_tokens else None
        # Coarse values, such as one-hots, are equal for different inputs too.
        some = np.unique(alike, return_index=True)[1][:_ROW_PAIRS]
        ordered = np.sort(np.hstack([_values(site, rows, some) for site in model.values()]), axis=0)
        is_fine = (np.diff(ordered, axis=0) > 0).sum(axis=0).max() > max(1, len(some) / 2)
        self.same_row = _pairs(alike, _LEAST_ROW_PAIRS) if is_fine else None
        self.model_follows = self._spread(model, self.same_token) < _FOLLOWS

    def fault(self, twin: Sites, model: Sites) -> str | None:
        if self._spread(twin, self.same_row) > _UNRELATED:
            return "differ where the model's are equal, as if taken on other inputs"
        if self.model_follows and self._spread(twin, self.same_token) > _IGNORES:
            return "do not follow the tokens as the model's do, as if taken on other inputs"
        return None

    def confirms(self, twin: Sites) -> bool:
        return any(
            self._spread(twin, pairs) < _FOLLOWS for pairs in (self.same_row, self.same_token)
        )

    def _spread(self, network: Sites, pairs: Ints | None) -> float:
        """Return the variance within pairs over that across them, at the best site, or NaN."""
        if pairs is None:
            return np.nan
        found = []
        for site in network.values():
            x, y = (_values(site, self.rows, side) for side in pairs)
            across = x.var(axis=0) + y.var(axis=0) + (x - y).mean(axis=0) ** 2
            if (varies := across > 1e-10 * (x**2).mean(axis=0)).any():
                found.append(np.mean(((x - y) ** 2).mean(axis=0)[varies] / across[varies]))
        return float(min(found, default=np.nan))


class StepCheck:
    """Whether an untrained network's rows are a step away from their inputs, or not filled in.

    What is new in a token, given the one before it, shows first in that token's own row. Without
    tokens, what is new in the model's row stands in. A site that favours the token before looks
    shifted too, so `is_in_step` leaves this test out where shared prefixes settle it exactly.
    """

    def __init__(self, rows: Rows, has_tokens: bool, is_in_step: bool) -> None:
        self.is_in_step = is_in_step
        given = np.lexsort((rows.position, rows.origin[rows.sequence]))  # as the user laid them out
        inner = np.arange(1, len(rows) - 1)
        chosen = np.random.default_rng(0).permutation(inner)[:_STEP_ROWS]
        self.rows, self.steps = rows, given[chosen + np.c_[[0, -1, 1]]]
        ids, tokens = np.unique(rows.tokens[rows.cell[self.steps[:2]]], return_inverse=True)
        codes = np.random.default_rng(0).normal(size=(len(ids), _STEP_FEATURES))
        self.codes = codes[tokens.reshape(2, -1)] if has_tokens else None  # now, and a row before

    def fault(self, twin: Sites, model: Sites) -> str | None:
        if len(self.steps[0]) < _LEAST_TOKEN_PAIRS:
            return None
        for name in model:
            own, *neighbours = (_values(twin[name], self.rows, at) for at in self.steps)
            expected = [_values(model[name], self.rows, at) for at in self.steps[:2]]
            is_blank, should_be = (~x.any(axis=1) for x in (own, expected[0]))
            if own.shape[1] > 1 and is_blank.any() and not should_be.any():
                return f"are all zero at some rows of {name}, as if never filled in"
            if self.is_in_step:
                continue
            now, before = map(_some_features, expected if self.codes is None else self.codes)
            news = now - before @ np.linalg.lstsq(before, now, rcond=1e-6)[0]
            in_step, *out_of_step = (_likeness(news, _some_features(x)) for x in (own, *neighbours))
            if max(out_of_step) > _OUT_OF_STEP * in_step + 0.03:
                return f"fit the rows beside their own better at {name}, as if shifted by one"
        return None


TwinCheck = AlignmentCheck | RowCheck | StepCheck


def _values(site: StoredSite, rows: Rows, chosen: Ints) -> Floats:
    """Return a site at some rows, with 0 for what is not finite, which the readout refuses."""
    taken = to_numpy(site.take(rows.origin[rows.sequence[chosen]], rows.position[chosen]))
    return np.nan_to_num(taken.astype(float), posinf=0, neginf=0)


def _some_features(x: Floats) -> Floats:
    """Return evenly spaced features of x [n, d], standardised, and far fewer than the rows."""
    x = x[:, :: -(-x.shape[1] // min(_STEP_FEATURES, len(x) // 10))]
    return (x - x.mean(axis=0)) / (x.std(axis=0) + 1e-300)


def _likeness(x: Floats, y: Floats) -> float:
    """Return the linear CKA of two sets of centred features."""
    norms = [np.linalg.norm(a.T @ b) for a, b in ((x, y), (x, x), (y, y))]
    return float(norms[0] ** 2 / (norms[1] * norms[2] or 1.0))


def _pairs(kind: Ints, least: int) -> Ints | None:
    """Return random pairs of rows of one kind [2, m], or None if they are too few to judge by."""
    rng = np.random.default_rng(0)
    order = np.lexsort((rng.random(len(kind)), kind))
    _, starts, counts = np.unique(kind[order], return_index=True, return_counts=True)
    if (counts > 1).sum() < 2:
        return None
    # Padding or a BOS token is alike on any input, so no one kind may supply most pairs.
    most = np.minimum(counts, np.sort(counts[counts > 1])[-2])
    rank = np.arange(len(kind)) - np.repeat(starts, counts)
    later = rng.permutation(np.flatnonzero((rank > 0) & (rank < np.repeat(most, counts))))
    return order[np.stack([later - 1, later])][:, :_ROW_PAIRS] if len(later) >= least else None


def usable_untrained(
    twins: Sequence[Sites], model: Sites, rows: Rows, checks: Sequence[TwinCheck]
) -> tuple[list[Sites], list[str]]:
    """Return the distinct untrained networks, or none if one is in doubt, with what was wrong."""
    chosen = np.unique(np.linspace(0, len(rows) - 1, 512).astype(int))
    cells = rows.origin[rows.sequence[chosen]], rows.position[chosen]

    def sample(sites: Sites) -> dict[str, Floats]:
        return {name: to_numpy(site.take(*cells)).astype(float) for name, site in sites.items()}

    varying = [name for name, x in sample(model).items() if np.ptp(x, axis=0).any()]
    samples = [sample(twin) for twin in twins]
    for number, (twin, found) in enumerate(zip(twins, samples, strict=True)):
        constant = [name for name in varying if not np.ptp(found[name], axis=0).any()]
        fault = f"are the same at every row of {constant[0]}" if constant else None
        for check in checks:
            fault = fault or check.fault(twin, model)
        if fault:
            return [], [
                f"The activations of untrained[{number}] {fault}. Such a control is too easy to "
                "beat, so there is no verdict. Run untrained networks on the very same tokens."
            ]
    copies = {
        b for a, b in combinations(range(len(twins)), 2)
        if any(_are_alike(samples[a][name], samples[b][name]) for name in varying[-1:])
    }  # fmt: skip
    if copies and len(copies) == len(twins) - 1:
        return [], [
            "The untrained networks all repeat one, so there is no verdict. Give each a seed of "
            "its own."
        ]
    warning = (
        f"{len(copies)} of the {len(twins)} untrained networks repeat another, and were left out. "
        "Give each a seed of its own."
    )
    notes = [warning] * bool(copies)
    if any(isinstance(c, RowCheck) and not all(map(c.confirms, twins)) for c in checks):
        notes.append(_UNCHECKED)
    return [t for i, t in enumerate(twins) if i not in copies], notes


def _are_alike(x: Floats, y: Floats) -> bool:
    with np.errstate(invalid="ignore"):
        variance = x.var(axis=0) + y.var(axis=0)
        varies = variance > 0
        return bool(np.mean(((x - y) ** 2).mean(axis=0)[varies] / variance[varies]) < _SAME_NETWORK)
