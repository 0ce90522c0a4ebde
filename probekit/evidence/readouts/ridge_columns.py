"""Everything that one ridge fit predicts, as the columns of one matrix.

First come the targets. Then, for the model alone, their decoys: shuffled copies, and random vectors
that only name the belief. Last come the columns of the conditional tests.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from probekit.arrays import Floats, Ints
from probekit.data.folds import N_FOLDS
from probekit.evidence.readouts.score import Rival, Rivals
from probekit.evidence.readouts.target_set import N_SHUFFLES, TargetSet
from probekit.evidence.targets import Target
from probekit.linear.conditional import ConditionalFit
from probekit.linear.cross_validation import FoldMoments
from probekit.seeds import Draws, generator


@dataclass(frozen=True, eq=False)
class Block:
    """Columns that share a penalty and a score. Row r of them is `table[index[r]]`."""

    target: Target
    role: str  # "real", "shuffled" or "identity"
    columns: slice
    table: Floats
    index: Ints | None = None

    def values(self, part: slice | Ints) -> Floats:
        return self.table[part] if self.index is None else self.table.take(self.index[part], 0)


def blocks_of(targets: TargetSet, with_decoys: bool, belief_ids: Ints | None) -> list[Block]:
    """`belief_ids` [R] number the beliefs, where there are finitely many."""
    tables: list[tuple[Target, str, Floats, Ints | None]]
    tables = [(target, "real", target.values, None) for target in targets.targets]
    for target in targets.targets if with_decoys else ():
        tables += [(target, "shuffled", target.values, order) for order in targets.shuffles]
        if belief_ids is not None and target.name == "beliefs":
            shape = N_SHUFFLES, belief_ids.max() + 1, target.width
            drawn = generator(targets.seed, Draws.IDENTITY_VECTORS).normal(size=shape)
            tables += [(target, "identity", vectors, belief_ids) for vectors in drawn]
    columns = consecutive([target.width for target, *_ in tables])
    return [Block(t, role, at, *rest) for (t, role, *rest), at in zip(tables, columns, strict=True)]  # type: ignore[arg-type]


class ConditionalColumns:
    """The history, the rivals and the targets side by side. They are the same for every network.

    Attributes:
        values: [R, z]
        moments: Theirs, by fold.
        n_common: How many leading columns every fit is given.
        fits: By target and rival.
    """

    def __init__(self, targets: TargetSet, rivals: Rivals) -> None:
        parts: list[Floats] = []
        placed: dict[int, Ints] = {}  # several targets may share a rival's features

        def place(features: Floats, scaled: bool = True) -> Ints:
            if id(features) not in placed:
                start = sum(part.shape[1] for part in parts)
                parts.append(_standardised(features, targets.weight) if scaled else features)
                placed[id(features)] = np.arange(start, start + parts[-1].shape[1])
            return placed[id(features)]

        tested = [target for target in targets.targets if rivals.features.get(target.name)]
        histories = [rivals.history[target.name] for target in tested]
        is_common = all(history is histories[0] for history in histories)
        self.n_common = len(place(histories[0])) if is_common else 0
        self.fits: dict[tuple[str, Rival], ConditionalFit] = {}
        for target, history in zip(tested, histories, strict=True):
            for rival, features in rivals.features[target.name].items():
                given = np.concatenate([place(features), place(history)[self.n_common :]])
                self.fits[target.name, rival] = ConditionalFit(place(target.values, False), given)
        self.values = np.hstack(parts)
        self.moments = FoldMoments.empty(N_FOLDS, self.values.shape[1])
        self.moments.update(self.values, self.values[:, :0], targets.weight, targets.rows.fold)


def consecutive(widths: Sequence[int]) -> list[slice]:
    edges = np.cumsum([0, *widths]).tolist()
    return [slice(start, stop) for start, stop in pairwise(edges)]


def _standardised(features: Floats, weights: Floats) -> Floats:
    """With mean 0 and variance 1, and without the columns that never vary."""
    mean = np.average(features, axis=0, weights=weights)
    centred = features - mean
    deviation = np.sqrt(weights @ centred**2 / weights.sum())
    varies = deviation > 1e-7 * np.abs(mean) + 1e-12
    return centred[:, varies] / deviation[varies]
