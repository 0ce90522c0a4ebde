"""The counterexample of Nielsen et al. (2025): KL tends to 0, the embeddings stay unrelated."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import log_softmax

from probekit.arrays import Floats
from probekit.errors import ProbekitError, require_int, require_number
from probekit.reporting.result import Plot, Result
from probekit.similarity.counterexamples.drawing import permuted_classes
from probekit.similarity.identification import identifiability
from probekit.similarity.measures import cca, svd_distance

_PERMUTATION = np.array([5, 0, 2, 4, 6, 1, 3])
_INPUTS_PER_CLASS = 500


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class PermutedClasses(Result):
    """Two classifiers that predict alike and represent differently.

    `table` has, for each norm rho of the embeddings: kl, llv, cca, svd_distance and fg.

    Attributes:
        embeddings: Each model's. [2, classes, inputs, 2]
    """

    key = "kl_not_similarity"
    title = "A small KL does not make representations similar"
    table_key = "rho"

    embeddings: Floats

    def plots(self) -> dict[str, Plot]:
        names = {"kl": "KL (nats)", "llv": "$d_{LLV}$", "svd_distance": "$d_{SVD}$"}
        curves = {label: self.table[column].to_numpy() for column, label in names.items()}
        draw = partial(permuted_classes, self.embeddings, self.table.index.to_numpy(), curves)
        caption = (
            "Two models place the same seven classes round a circle in different orders. As their "
            "unembeddings grow, KL vanishes, and the embeddings stay exactly where they were."
        )
        return {"circles": Plot(caption, draw, several_panels=True)}


def kl_not_similarity(
    *, rhos: Sequence[float] = (3, 6, 9, 12, 15, 18), seed: int = 0
) -> PermutedClasses:
    """Show two classifiers whose KL vanishes while no linear map relates their embeddings.

    Args:
        rhos: The norms of the unembedding vectors to try. Larger makes both models more certain.
        seed: Draws the inputs.
    """
    if np.ndim(rhos) != 1 or not len(rhos):
        raise ProbekitError(f"rhos must be a list of one norm or more, got {rhos!r}.")
    norms = sorted({require_number("Each rho", rho, 0.01, 1000) for rho in rhos})
    rng, shape = np.random.default_rng(require_int("seed", seed, 0)), (7, _INPUTS_PER_CLASS)
    angles = 2 * np.pi * np.arange(7) / 7
    spread = angles[:, None] + rng.uniform(-np.pi / 64, np.pi / 64, shape)
    lengths = 2 + np.abs(0.01 * rng.standard_normal((*shape, 1)))
    embeddings = lengths * _on_circle(np.stack([spread, spread[_PERMUTATION]]))
    f, g = embeddings.reshape(2, -1, 2), _on_circle(np.stack([angles, angles[_PERMUTATION]]))
    fixed = {"cca": cca(*f), "svd_distance": svd_distance(*f)}
    figures = {}
    for rho in norms:
        found = identifiability(*log_softmax(rho * f @ g.swapaxes(-1, -2), axis=-1), seed=seed)
        figures[rho] = {"kl": found.kl[0], "llv": found.llv, **fixed, "fg": found.fg}
    table = pd.DataFrame.from_dict(figures, orient="index").rename_axis("rho")
    first, last = table.iloc[0], table.iloc[-1]
    return PermutedClasses(
        summary=f"From rho = {norms[0]:g} to {norms[-1]:g}, KL between the two models goes from "
        f"{first.kl:.2g} to {last.kl:.2g} nats. Their embeddings stay unrelated, with a mean "
        f"canonical correlation of {last.cca:.4f}. d_LLV, which does bound their distance, goes "
        f"from {first.llv:.2f} to {last.llv:.2f}.",
        table=table,
        settings={"rhos": norms, "seed": seed},
        embeddings=embeddings,
    )


def _on_circle(angles: Floats) -> Floats:
    return np.stack([np.cos(angles), np.sin(angles)], axis=-1)
