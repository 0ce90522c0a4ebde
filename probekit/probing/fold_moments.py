"""The moments of each site with some targets, kept apart by fold."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from probekit.arrays import Floats
from probekit.data.folds import N_FOLDS
from probekit.linear.moments import Moments
from probekit.probing.scoring import NonFiniteActivations
from probekit.processes.rows import Rows


def moments_by_fold(
    batches: Iterable[tuple[slice, Mapping[str, Any]]], rows: Rows, targets: Floats
) -> dict[str, list[Moments]]:
    """By site, then by fold. The last holds the rows that only train, whose fold is -1."""
    folds: dict[str, list[Moments]] = {}
    for part, found in batches:
        for site, x in found.items():
            if site not in folds:
                shape = x.shape[1], targets.shape[1]
                folds[site] = [Moments.empty(*shape) for _ in range(N_FOLDS + 1)]
            for fold in np.unique(rows.fold[part]):
                members = np.flatnonzero(rows.fold[part] == fold)
                batch = Moments.of(x[members], targets[part][members], rows.weight[part][members])
                if not np.isfinite(batch.xx).all():
                    raise NonFiniteActivations(
                        f"The activations at {site} are not finite. Check for diverged weights."
                    )
                folds[site][fold].add(batch)
    return folds
