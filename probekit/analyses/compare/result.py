"""What `compare` returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from probekit.errors import require_choice
from probekit.plots.similarity import heat_maps, level_bars
from probekit.reporting.result import Plot, Result
from probekit.similarity.identification import Identifiability
from probekit.similarity.measures import IGNORES

MEASURES = {
    "cka": "CKA",
    "cca": "Mean canonical correlation",
    "gulp": "GULP distance",
    "procrustes": "Procrustes distance",
    "shape_angle": "Shape angle (radians)",
    "svd_distance": "SVD distance",
}
_LEVELS = {"": "The models", "untrained_": "Untrained twins", "shuffled_": "Shuffled rows"}
_SUBSPACES = {
    "final": "Whole final embedding",
    "identified": "Fixed by the outputs",
    "beliefs": "Belief readouts",
    "elsewhere": "Elsewhere",
}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Comparison(Result):
    """Two models side by side. `table` has each measure and its levels for every two sites.

    Attributes:
        verdict: `"equivalent"`, `"unidentified_difference"`, `"similar_predictions"` or
            `"different_predictions"`. The first two mean that the outputs are the same, and need
            both unembeddings.
        models: Each one's loss, KL from the ideal observer and to the other, and belief R².
        subspaces: The measures on the `final` embeddings, inside the `identified` subspace,
            between the readouts of the `beliefs`, and `elsewhere`.
        identifiability: The identified subspaces, the map between them, d_fg and the bound.
    """

    key = "compare"
    title = "Two models compared"

    verdict: str
    models: pd.DataFrame
    subspaces: pd.DataFrame
    identifiability: Identifiability

    @property
    def identified_rank(self) -> int:
        """How many directions of the final embedding the outputs fix."""
        return self.identifiability.rank

    @property
    def kl(self) -> tuple[float, float]:
        """KL(A ‖ B) and KL(B ‖ A), in nats."""
        return self.identifiability.kl

    @property
    def llv(self) -> float:
        """d_LLV (Nielsen et al. 2025), a distance between the two models' predictions."""
        return self.identifiability.llv

    def matrix(self, column: str = "cka") -> pd.DataFrame:
        """Return one column of `table`, with A's sites down and B's across."""
        require_choice("column", column, self.table.columns)
        down, across = (self.table.index.unique(level) for level in (0, 1))
        return self.table[column].unstack().loc[down, across]

    def shown_table(self) -> pd.DataFrame:
        return self.subspaces[[name for name in self.subspaces if name.endswith(("cka", "cca"))]]

    def plots(self) -> dict[str, Plot]:
        plots = {}
        for measure in self.settings["measures"]:
            caption = f"{MEASURES[measure]} for every two sites. It ignores: "
            draw = partial(self._draw_sites, measure, MEASURES[measure])
            plots[measure] = Plot(
                f"{caption}{', '.join(IGNORES[measure])}.",
                draw,
                True,
                question="Which sites are alike?",
            )
        plots["beliefs"] = Plot(
            "CKA between held-out readouts of the belief, for every two sites.",
            partial(self._draw_sites, "belief_cka", "CKA of belief readouts"),
            several_panels=True,
            question="Do they agree on the belief?",
        )
        plots["subspaces"] = Plot(
            "CKA in each part of the two models, beside its untrained and shuffled levels.",
            self._draw_subspaces,
            question="Do they agree on the belief?",
        )
        return plots

    def details(self) -> dict[str, pd.DataFrame | str]:
        return {
            "How to read the tables": _GLOSSARY,
            "Each model": self.models,
            "What the outputs identify": self.identifiability.table,
            "Subspaces": self.subspaces,
            "Every two sites": self.table,
        }

    def record(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "identified_rank": self.identified_rank,
            "models": self.models,
            "identifiability": self.identifiability.record(),
            "subspaces": self.subspaces,
            "sites": self.table,
        }

    def _draw_sites(self, column: str, label: str) -> Figure:
        scores = {title: self.matrix(level + column) for level, title in _LEVELS.items()}
        a, b = (f"{key}: {name}" for key, name in self.models["model"].items())
        first = self.matrix(column)
        return heat_maps(
            scores, first.index, first.columns, label=label, ylabel=a, xlabel=b,
            distance=not column.endswith(("cka", "cca")),
        )  # fmt: skip

    def _draw_subspaces(self, ax: Axes | None = None) -> Axes:
        levels = {title: self.subspaces[f"{level}cka"] for level, title in _LEVELS.items()}
        return level_bars(list(_SUBSPACES.values()), levels, label="CKA", ax=ax)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ComparisonMatrix(Result):
    """Every two of several models. `table` has a line for each pair.

    Attributes:
        models: Each one's loss, KL from the ideal observer, and belief R².
        pairs: The whole `Comparison` of each pair, by their names, such as `("0", "2")`.
    """

    key = "compare"
    title = "Models compared"

    models: pd.DataFrame
    pairs: Mapping[tuple[str, str], Comparison]

    def matrix(self, column: str = "final_cka") -> pd.DataFrame:
        """Return a column of `table` for every two models, or for `"kl"`, KL(row ‖ column)."""
        require_choice("column", column, ["kl", "llv", *self.table.filter(like="cka")])
        above, below = ("kl_a_b", "kl_b_a") if column == "kl" else (column, column)
        matrix = pd.DataFrame(np.nan, self.models.index, self.models.index)
        for (a, b), line in self.table.iterrows():
            matrix.loc[a, b], matrix.loc[b, a] = line[above], line[below]
        if not column.startswith(("shuffled", "untrained")):
            return matrix.mask(np.eye(len(matrix), dtype=bool), float(column.endswith("cka")))
        return matrix

    def shown_table(self) -> pd.DataFrame:
        scores = [
            f"{level}{part}_cka" for part in ("final", "beliefs") for level in ("", "untrained_")
        ]
        return self.table[["kl_a_b", "llv", *scores]]

    def plots(self) -> dict[str, Plot]:
        draw = partial(
            heat_maps,
            rows=self.models.index,
            columns=self.models.index,
            xlabel="Model",
            ylabel="Model",
        )
        plots = {}
        for part, name in _SUBSPACES.items():
            scores = {title: self.matrix(f"{level}{part}_cka") for level, title in _LEVELS.items()}
            caption = f"{name}: CKA for every two models."
            plots[part] = Plot(
                caption,
                partial(draw, scores, label="CKA"),
                several_panels=True,
                question="Where do they agree?",
            )
        for column, label in (("kl", "KL(row ‖ column) (nats)"), ("llv", "$d_{LLV}$")):
            distances = partial(draw, {"": self.matrix(column)}, label=label, distance=True)
            plots[column] = Plot(
                "How far apart the predictions are.",
                distances,
                True,
                question="Do they predict alike?",
            )
        return plots

    def details(self) -> dict[str, pd.DataFrame | str]:
        return {"How to read the tables": _GLOSSARY, "Each model": self.models, "Pairs": self.table}

    def record(self) -> dict[str, Any]:
        return {"models": self.models, "pairs": self.table}


_GLOSSARY = """\
cka: 1 for representations that differ by a shift, a rotation and an overall scale. Another change \
of basis lowers it, though no output could show that change.
cca: 1 for representations that differ by any invertible affine map.
shuffled: the same score with the rows of the two models paired at random.
untrained: the same score between untrained twins of the two models, of the kind that is most \
alike. Networks that read the same tokens are alike before any training.
final: the input of the unembedding, or the last site where that is unknown.
identified: the directions of the final embedding that the outputs fix, in the logits' coordinates.
beliefs: held-out readouts of the ideal observer's belief, at each model's best site.
elsewhere: the final embedding, less all that the unembedding and the belief probe read from it."""
