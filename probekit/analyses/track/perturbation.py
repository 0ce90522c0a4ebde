"""What becomes of a small error in the recurrent state: is it corrected, carried or amplified?

A return word is a run of tokens whose product is the identity. An affine layer that brings every
state back after one is the identity on the state subspace U, so it cannot correct an error there
(Chung, Choi and Kim 2026).

The model is run in float64, so that an error can be followed down through many orders of magnitude.
Further dimensions: k return words, r directions of U.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from scipy.spatial.distance import cdist
from torch import Tensor

from probekit.analyses.track.rollouts import MIN_COUNT, Rollouts, state_subspace
from probekit.arrays import Floats, Ints, precision, to_numpy
from probekit.models.edit import Edit
from probekit.models.model import Model
from probekit.processes.groups import Group

NOISE, PERTURBED_AT, FOLLOWED_TO = 0.01, 20, 200
_SEQUENCES, _BATCH_VALUES = 200, 2**22
_FLOOR = 1e-12  # an error this much smaller than it began is rounding
_WORDS, _WORD_LENGTH, _DIRECTIONS = 64, 16, 16
_SMALL = 1e-6  # the size of d, as a share of the distance between centroids
SHRINKS, _GROWS = 0.9, 1.1  # the gains that count as a change in an error's size
_BEATS_AFFINE = 0.5  # the relative gain that counts as correction; an affine layer has 1
_STAYS_APART = 0.25  # two states also differ by their last tokens, which a tracker may forget
_BEST_FIRST = ("corrects", "carries", "amplifies")


def in_float64(model: Model) -> Model:
    twin = model.copy()
    twin.network.to("cpu" if model.device.type == "mps" else model.device).double()
    return twin


@np.errstate(all="ignore")
def recovery(model: Model, group: Group, site: str, rng: np.random.Generator) -> pd.DataFrame:
    """Add noise to a state, and return the median and quartiles of ‖e_t‖ / ‖e_20‖ by step."""
    tokens = rng.integers(group.n_symbols, size=(_SEQUENCES, FOLLOWED_TO))
    width = model.activations(tokens[:1, :1], site)[site].shape[-1]
    size, errors = max(1, _BATCH_VALUES // (FOLLOWED_TO * width)), []
    for batch in np.split(tokens, range(size, len(tokens), size)):
        noise = torch.tensor(rng.normal(0, NOISE, (len(batch), 1, width)), device=model.device)
        edit = Edit(site, noise.add, PERTURBED_AT - 1, PERTURBED_AT)
        clean, perturbed = (model.run(batch, [site], e).activations[site] for e in ([], [edit]))
        after = (perturbed - clean)[:, PERTURBED_AT - 1 :].norm(dim=-1)
        errors.append(to_numpy(after / noise.norm(dim=-1)))
    ratios = np.nan_to_num(np.concatenate(errors), nan=np.inf, posinf=np.inf)
    return pd.DataFrame(
        np.quantile(ratios, [0.5, 0.25, 0.75], axis=0, method="nearest").T,
        columns=["error", "error_low", "error_high"],
        index=pd.RangeIndex(PERTURBED_AT, FOLLOWED_TO + 1, name="step"),
    )


def contraction_rate(errors: Floats) -> float:
    """Return the factor by which the error changes at each step, while it can be measured."""
    measurable = (errors[1:] > _FLOOR) & np.isfinite(errors[1:])
    steps = len(measurable) if measurable.all() else max(1, int(measurable.argmin()))
    return float(errors[steps] ** (1 / steps))


def return_words(group: Group, rng: np.random.Generator) -> Ints:
    """Draw words [k, l] whose product is the identity, at the first length that has enough."""
    n = 2 * _WORDS * group.n_states
    products = np.full(n, group.identity)
    columns: list[np.ndarray] = []
    while len(columns) < _WORD_LENGTH or (products == group.identity).sum() < _WORDS:
        columns.append(rng.integers(group.n_symbols, size=n, dtype=np.int16))
        products = group._times_token[products, columns[-1]]
    chosen = np.flatnonzero(products == group.identity)[:_WORDS]
    return np.stack([column[chosen] for column in columns], axis=1).astype(np.int64)


@dataclass(frozen=True, eq=False)
class ReturnMap:
    """The map F_s from a state that is set after a prefix to the state after a return word s."""

    model: Model
    site: str
    prefixes: Ints  # [k, T]
    words: Ints  # [k, l]

    def __call__(self, states: Floats) -> Floats:
        step = self.prefixes.shape[1]
        given = torch.tensor(states[:, None], device=self.model.device)
        edit = Edit(self.site, lambda _: given, step - 1, step)
        return _last_state(self.model, self.site, np.hstack([self.prefixes, self.words]), edit)


@np.errstate(all="ignore")
def return_gains(
    model: Model,
    site: str,
    rollouts: Rollouts,
    step: int,
    words: Ints,
    rng: np.random.Generator,
) -> dict[str, float] | None:
    """Return the median gains of return words that start at `step`, or None if U is empty.

    `separation_gain` is what a word does to the distance between two states. `relative_gain` is
    the gain of a small error along that same line, over it: exactly 1 for an affine layer.
    """
    prefixes, products = rollouts.tokens[:, :step], rollouts.products[:, step - 1]
    states = _last_state(model, site, prefixes)
    present = np.flatnonzero(np.bincount(products) >= MIN_COUNT)
    if len(present) < 2 or not np.isfinite(states).all():
        return None
    centroids = np.stack([states[products == state].mean(axis=0) for state in present])
    basis = state_subspace(centroids, precision(states))
    if not len(basis):
        return None

    starts = rng.choice(np.flatnonzero(np.isin(products, present)), len(words))
    c = centroids[np.searchsorted(present, products[starts])]
    F = ReturnMap(model, site, prefixes[starts], words)
    small = _SMALL * _norm(centroids - centroids.mean(axis=0)).max()
    home = F(c)
    jacobian = np.stack([(F(c + small * u) - home) / small for u in basis], axis=1)  # [k, r, D]
    d = rng.normal(size=(len(words), _DIRECTIONS, len(basis)))
    # ‖F_s(c + d) - F_s(c)‖ / ‖d‖, for small d in U.
    gains = _norm(d @ jacobian) / _norm(d)

    # Real states, since the mean of an element's several clusters may be no state at all.
    h, distances = states[starts], cdist(states[starts], states)
    apart = (products[starts, None] != products) & (distances > small)
    line = states[(rng.random(apart.shape) * apart).argmax(axis=1)] - h
    end = F(h)
    secant, tangent = _norm(F(h + line) - end), _norm(F(h + _SMALL * line) - end) / _SMALL
    finite = np.isfinite(jacobian).all()
    return {
        "gain": np.median(gains) if finite else np.inf,
        "gain_low": np.quantile(gains, 0.25),
        "gain_high": np.quantile(gains, 0.75),
        "jacobian_norm": np.median(np.linalg.norm(jacobian, 2, (1, 2))) if finite else np.inf,
        "separation_gain": np.median(secant / _norm(line)),
        "relative_gain": np.median(tangent / secant),
        "rank": len(basis),
    }


def _norm(x: Floats) -> Floats:
    return np.linalg.norm(x, axis=-1)


def _last_state(model: Model, site: str, tokens: Ints, *edits: Edit) -> Floats:
    """Return the state after the last token [n, D]. An edit reads it, so no other is kept."""
    seen = []

    def keep(state: Tensor) -> Tensor:
        seen.append(to_numpy(state[:, 0]))
        return state

    model.run(tokens, (), [*edits, Edit(site, keep, tokens.shape[1] - 1)])
    return seen[0]


def layer_verdict(gains: Mapping[str, float]) -> str:
    """Say whether a layer `corrects`, `carries` or `amplifies` errors, from its gains."""
    shrinks = gains["relative_gain"] < _BEATS_AFFINE and gain_at_states(gains) < SHRINKS
    if shrinks and gains["separation_gain"] >= _STAYS_APART:
        return "corrects"
    return "amplifies" if gains["gain"] > _GROWS else "carries"


def gain_at_states(gains: Mapping[str, float]) -> float:
    """Return the gain of a small error at real states, as opposed to at their centroids."""
    return gains["relative_gain"] * gains["separation_gain"]


def deciding_site(gains: pd.DataFrame) -> str:
    """Return the layer with the worst verdict, among those that keep the states apart."""
    holding = gains[~(gains["separation_gain"] < _STAYS_APART)]
    if holding.empty:
        return str(gains["separation_gain"].idxmax())
    return str(holding["verdict"].map(_BEST_FIRST.index).idxmax())
