"""Each component's share of a readout, and what replacing it by its mean does.

Dimensions: m rows of a batch, G groups, L positions, d features, k coordinates or classes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy import sparse
from scipy.special import entr, softmax

from probekit.arrays import Floats, like, to_numpy
from probekit.data.rows import RowBatch, Rows
from probekit.divergence import kl_from_ideal, log_probabilities
from probekit.evidence.dataset import Dataset
from probekit.evidence.readouts.features import Features
from probekit.evidence.setup import activations_at
from probekit.linear.cross_validation import members_by_fold
from probekit.linear.ridge import AffineMap
from probekit.models.edit import Edit
from probekit.models.model import Model

_MAX_LOGITS = 2**24  # held at once


@dataclass(frozen=True, eq=False)
class HeldOutReadout:
    """The probe's readout at one site, each row through the fit that never saw its fold."""

    dataset: Dataset
    site: str
    width: int
    by_fold: Sequence[AffineMap]

    def __call__(self, x: Any, part: slice) -> Floats:
        """The values, or for classes the logits, of activations [m, d] at some rows. [m, k]"""
        found = np.empty((len(x), len(self.by_fold[0].intercept)))
        for fold, members in members_by_fold(np.maximum(self.dataset.rows.fold[part], 0)):
            found[members] = self.by_fold[fold].predict(x[members])
        return found

    def change(self, x: Any, origin: Floats, part: slice) -> Floats:
        """What moving the activations from `origin` [d] to x adds to the readout. [m, k]"""
        x = to_numpy(x)
        added = self(x, part) - self(np.broadcast_to(origin, x.shape), part)
        # Adding the same to every logit changes nothing.
        return added - added.mean(axis=1, keepdims=True) * self.dataset.targets[0].is_classes


def means_by_position(model: Model, rows: Rows, features: Features) -> dict[str, Floats]:
    """The mean [L, d] at each site, for `rows` that cover every position."""
    mass = np.bincount(rows.position, rows.weight)
    means = {site: np.zeros((len(mass), width)) for site, width in features.widths.items()}
    for part, found in activations_at(model, rows, features).batches(list(means)):
        position = rows.position[part]
        cells = rows.weight[part] / mass[position], position, np.arange(len(position) + 1)
        averaging = sparse.csc_array(cells, (len(mass), len(position)))
        for site, x in found.items():
            means[site] += averaging @ to_numpy(x).astype(float)
    return means


def covariances(
    model: Model, readout: HeldOutReadout, sites: Sequence[str]
) -> tuple[dict[str, Floats], Floats]:
    """Of each site's part of the readout with the whole, and of the whole with itself. [G]

    The readout is linear, so where the sites sum to the stream, so do these.
    """
    dataset = readout.dataset
    targets = dataset.target_sets[0]
    every = [*sites, readout.site]
    features = activations_at(model, dataset.rows, Features(dict.fromkeys(every, readout.width)))
    means = {site: np.zeros(readout.width) for site in every}
    share = targets.scored_weight / targets.scored_weight.sum()
    for part, found in features.batches(every):
        for site, x in found.items():
            means[site] += share[part] @ to_numpy(x).astype(float)
    sums = {site: np.zeros(targets.n_groups) for site in every}
    for part, found in features.batches(every):
        whole = readout.change(found[readout.site], means[readout.site], part)
        for site, x in found.items():
            products = (readout.change(x, means[site], part) * whole).sum(axis=1)
            sums[site] += targets.sum_by_group(part, products)
    variance = sums.pop(readout.site)
    return sums, variance


@dataclass(frozen=True, eq=False)
class Ablations:
    """Weighted sums over the scored rows of each group [G], by the site ablated or None.

    Attributes:
        loss: Of the readout, which is not fitted again.
        kl: From the ideal observer, or without a process from the unedited model. It is NaN
            without logits.
        context_kl: The mean KL of the best constant prediction.
    """

    loss: dict[str | None, Floats]
    kl: dict[str | None, Floats]
    context_kl: float


def ablate(
    model: Model,
    readout: HeldOutReadout,
    means: Mapping[str, Floats],
    on_rows: Callable[[int], Any],
) -> Ablations:
    """Replace each site of `means` in turn by its mean at each position, all along the sequence."""
    dataset = readout.dataset
    rows, process, targets = dataset.rows, dataset.process, dataset.target_sets[0]
    target = dataset.targets[0]
    scores = {site: targets.empty_score(target) for site in (None, *means)}
    some_logits = model.run(rows.prefix(0)).logits
    n_outputs = 1 if some_logits is None else some_logits.shape[-1]
    kl = {
        site: np.full(targets.n_groups, np.nan if some_logits is None else 0.0) for site in scores
    }
    share = targets.scored_weight / targets.scored_weight.sum()
    mean_prediction, entropy = np.zeros(n_outputs), 0.0

    for batch in rows.batches(min(model.batch_cells, _MAX_LOGITS // n_outputs)):
        part, reference = batch.rows, None
        for site, score in scores.items():
            edits = [] if site is None else [Edit(site, partial(_mean, means[site]))]
            logits, x = _run(model, batch, readout.site, edits)
            found = readout(x, part)
            if target.is_classes:  # floored, so that one confident mistake has a finite loss
                found = softmax(found, axis=1).clip(min=1 / (len(rows) * target.width))
            targets.record(score, target, part, found)
            if logits is None:
                continue
            if reference is None:  # the unedited run comes first
                reference = (
                    np.exp(log_probabilities(logits))
                    if process is None
                    else process.ideal_from(rows.beliefs[part]).clip(min=0)
                )
                mean_prediction += share[part] @ reference
                entropy += share[part] @ entr(reference).sum(axis=1)
            kl[site] += targets.sum_by_group(part, kl_from_ideal(reference, logits))
        on_rows(part.stop - part.start)
    losses = {site: score.by_group for site, score in scores.items()}
    return Ablations(losses, kl, float(entr(mean_prediction).sum() - entropy))


def _run(model: Model, batch: RowBatch, site: str, edits: list[Edit]) -> tuple[Any, Any]:
    """The logits and the activations at the batch's rows."""
    logits, found = model.run(batch.tokens, site, edits)
    return None if logits is None else batch.pick(logits), batch.pick(found[site])


def _mean(by_position: Floats, x: torch.Tensor) -> torch.Tensor:
    return like(x, by_position[: x.shape[1]])
