"""What the outputs of two softmax models fix about their final embeddings.

Dimensions: n inputs, V labels, d the embedding's width, M identified directions.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.linalg import solve

from probekit.arrays import Floats
from probekit.errors import ProbekitError, require_int
from probekit.plots.similarity import canonical_correlations
from probekit.processes.operators import as_numbers
from probekit.reporting.checks import Check, summary_of
from probekit.reporting.result import Plot, Result
from probekit.similarity.pivots import (
    Models,
    bound_conditions,
    choose_pivots,
    fg_distance,
    llv_of,
    llv_terms,
)
from probekit.similarity.predictions import Predictions, checked_predictions, mean_kl

_FAILURES = {
    "equal_ranks": "the two models' ranks are not both M",
    "positive_psi": "a label or an input cannot be told from its pivot",
    "labels_span": "the labels do not span M directions",
    "inputs_span": "the inputs do not span M directions",
}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Identifiability(Result):
    """What two models' outputs fix about their final embeddings, and how close they are there.

    Attributes:
        rank: M, the number of directions that the outputs fix: the larger of `ranks`.
        ranks: That number for each model.
        subspaces: For each model, an orthonormal basis [d, M] of those directions, or None
            without its unembedding. Its identified coordinates are `embedding @ basis`; without
            a basis, they are the principal components of its centred logits.
        linear_map: Takes B's centred identified coordinates to A's, as `b @ linear_map`.
        residual: The share of A's variance that the map misses, each direction counting alike.
        correlations: The canonical correlations between the two identified subspaces.
        kl: The mean KL(A ‖ B) and KL(B ‖ A), in nats.
        llv: d_LLV.
        fg: d_fg. NaN where a label or an input cannot be told from its pivot.
        conditions: Whether each condition of the bound holds, by name.
    """

    key = "identifiability"
    title = "What the outputs identify"

    rank: int
    ranks: tuple[int, int]
    subspaces: tuple[Floats | None, Floats | None]
    linear_map: Floats
    residual: float
    correlations: Floats
    kl: tuple[float, float]
    llv: float
    fg: float
    conditions: Mapping[str, bool]

    @property
    def bound(self) -> float:
        """2 M d_LLV, which d_fg cannot pass if the conditions hold."""
        return 2 * self.rank * self.llv

    @property
    def bound_is_informative(self) -> bool:
        """Whether the conditions hold and the bound is under 1, which d_fg always is."""
        return all(self.conditions.values()) and self.bound < 1

    def plots(self) -> dict[str, Plot]:
        caption = "Canonical correlations inside the identified subspace. At 1, a linear map fits."
        return {"correlations": Plot(caption, partial(canonical_correlations, self.correlations))}

    def record(self) -> dict[str, Any]:
        return {
            **self.table["value"].to_dict(),
            "ranks": self.ranks,
            "conditions": self.conditions,
            "correlations": self.correlations,
        }


def llv(
    log_probs_a: ArrayLike,
    log_probs_b: ArrayLike,
    rank: int | None = None,
    *,
    weights: ArrayLike | None = None,
    seed: int = 0,
) -> float:
    """d_LLV (Nielsen et al. 2025): unlike a small KL, a small one forces similar embeddings.

    Args:
        log_probs_a: [inputs, labels]
        log_probs_b: The second model's, on the same inputs.
        rank: How many directions the outputs identify. Measured by default.
        weights: How much each input counts.
        seed: Draws the sets of inputs that the pivot search tries.
    """
    models = checked_predictions(log_probs_a, log_probs_b, weights)
    pivots = choose_pivots(models, _rank(models, rank), require_int("seed", seed, 0))
    return llv_of(llv_terms(models, pivots))


def identifiability(
    log_probs_a: ArrayLike,
    log_probs_b: ArrayLike,
    *,
    unembeddings: Sequence[ArrayLike | None] = (None, None),
    rank: int | None = None,
    weights: ArrayLike | None = None,
    seed: int = 0,
) -> Identifiability:
    """Find the subspace that outputs fix, the map between two models there, d_LLV and d_fg.

    Args:
        log_probs_a: [inputs, labels]
        log_probs_b: The second model's, on the same inputs.
        unembeddings: Each model's output weights [labels, width], to place the subspace in its
            embedding. An output bias does not move it.
        rank: M for d_LLV and d_fg. Measured by default.
        weights: How much each input counts.
        seed: Draws the sets of inputs that the pivot search tries.
    """
    if not isinstance(unembeddings, Sequence) or len(unembeddings) != 2:
        raise ProbekitError("unembeddings must be a pair: one [labels, width] matrix a model.")
    models = checked_predictions(log_probs_a, log_probs_b, weights)
    matrices = [_checked(given, model) for given, model in zip(unembeddings, models, strict=True)]
    return identify(models, matrices, _rank(models, rank), require_int("seed", seed, 0))


def identify(
    models: Models, unembeddings: Sequence[Floats | None], rank: int, seed: int
) -> Identifiability:
    a, b = models
    pivots = choose_pivots(models, rank, seed)
    terms, conditions = llv_terms(models, pivots), bound_conditions(models, pivots, rank)
    distance = llv_of(terms)
    fg = fg_distance(models, pivots, rank, seed) if conditions["positive_psi"] else np.nan
    (basis_a, to_a), (basis_b, to_b) = map(_subspace, models, unembeddings)
    cross = b.coordinates().T @ (a.coordinates() * a.weights[:, None])
    correlations = np.linalg.svd(cross, compute_uv=False).clip(max=1)
    residual = max(0.0, 1 - float((correlations**2).sum()) / a.rank)
    kl = mean_kl(a.log_probs, b.log_probs, a.weights), mean_kl(b.log_probs, a.log_probs, a.weights)
    bound = 2 * rank * distance
    figures = {
        "rank": rank, "kl_a_b": kl[0], "kl_b_a": kl[1], "residual": residual, "llv": distance,
        **dict(zip(("t1", "t2", "t3", "t4"), terms, strict=True)), "fg": fg, "bound": bound,
        "conditions_hold": all(conditions.values()),
        "bound_is_informative": all(conditions.values()) and bound < 1,
    }  # fmt: skip
    finding = (
        f"{_fixed(models, unembeddings)}; there, a linear map from the second model to the first "
        f"leaves {residual:.2g} of the variance unexplained."
    )
    checks = (_guarantee(distance, fg, rank, conditions),)
    return Identifiability(
        summary=summary_of(finding, checks), checks=checks,
        table=pd.Series(figures, dtype=object).to_frame("value"),
        settings={"seed": seed, "labels": pivots.labels.tolist(), "inputs": len(a.weights)},
        rank=rank, ranks=(a.rank, b.rank), subspaces=(basis_a, basis_b),
        linear_map=solve(to_b, cross @ to_a), residual=residual,
        correlations=correlations, kl=kl, llv=distance, fg=fg, conditions=conditions,
    )  # fmt: skip


def _rank(models: Models, given: int | None) -> int:
    if given is None:
        return max(model.rank for model in models)
    return require_int("rank", given, 1, min(models[0].log_probs.shape) - 1)


def _checked(unembedding: Any, model: Predictions) -> Floats | None:
    if unembedding is None:
        return None
    matrix = as_numbers("An unembedding", unembedding, ("label", "width"))
    if not model.confine_to(matrix):
        raise ProbekitError(
            f"An unembedding of shape {matrix.shape} cannot have given log probabilities of rank "
            f"{model.rank} over {len(model.axes)} labels. Give it as [labels, width]."
        )
    return matrix


def _subspace(model: Predictions, unembedding: Floats | None) -> tuple[Floats | None, Floats]:
    """Return a basis of the identified subspace, and the map from whitened coordinates to it."""
    scale = np.diag(model.deviations)
    if unembedding is None:
        return None, scale
    basis, stretch = np.linalg.qr(unembedding.T @ model.axes)  # f W'U = f basis stretch
    return basis, scale @ np.linalg.pinv(stretch)


def _fixed(models: Models, unembeddings: Sequence[Floats | None]) -> str:
    a, b = (
        f"{model.rank}" if matrix is None else f"{model.rank} of the {matrix.shape[1]}"
        for model, matrix in zip(models, unembeddings, strict=True)
    )
    noun = "direction" if a == "1" else "directions"
    if a == b:
        return f"The outputs fix {a} {noun} of each final embedding"
    return f"The outputs fix {a} {noun} of the first final embedding, and {b} of the second"


def _guarantee(distance: float, fg: float, rank: int, conditions: Mapping[str, bool]) -> Check:
    failed = [_FAILURES[name] for name, holds in conditions.items() if not holds]
    passed, bound = None, 2 * rank * distance
    if failed:
        figures = f"but its bound does not apply: {'; '.join(failed)}"
    elif passed := bool(bound < 1):
        figures = f"which guarantees a d_fg of at most {bound:.2g}; it is {fg:.2g}"
    else:
        figures = f"and guarantees nothing unless it is under {0.5 / rank:.2g}; d_fg is {fg:.2g}"
    claim = "The outputs bound the difference in the directions that they fix"
    return Check("bound", claim, passed, f"d_LLV is {distance:.2g}, {figures}")
