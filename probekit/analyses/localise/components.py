"""Each component's share of a readout, what replacing it by its mean does, and the table of both.

Dimensions: m rows of a batch, G groups, L positions, d features, k coordinates or classes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from scipy.special import entr, softmax

from probekit.arrays import Floats, like, to_numpy
from probekit.data.rows import Rows
from probekit.evidence.dataset import Dataset
from probekit.evidence.readouts.features import Features
from probekit.evidence.setup import activations_at
from probekit.evidence.statistics import r2_interval, ratio_interval, signed_ratio_interval
from probekit.linear.cross_validation import members_by_fold
from probekit.linear.ridge import AffineMap
from probekit.models.edit import Edit
from probekit.models.model import Model
from probekit.models.wrapping.replay import run_each

_MAX_LOGITS = 2**24  # held at once
_CACHED_LOGITS = 2**18
_LEAST_LOG = -1e4  # stands for the log of 0, so that 0 log 0 is 0
# The share of its variance that makes a component nothing but position. A language model's huge
# activations at the first token can make up 99% of an ordinary head's.
_ALL_POSITION = 1 - 1e-6
_LEAST_SEQUENCES = 5  # with fewer at a position, their mean is too like each of them
Estimate = tuple[float, float, float]  # a figure, and the ends of its 95% interval
_UNKNOWN = (np.nan, np.nan, np.nan)

LEAST_SHARE = 0.05  # of the readout, of its R², or of what the context tells about the output
_LEAST_LOSS = 1e-3  # in R² or nats, however little there is to lose


@dataclass(frozen=True, eq=False)
class HeldOutReadout:
    """The probe's readout at one site, each row through the fit that never saw its fold."""

    dataset: Dataset
    site: str
    width: int
    by_fold: Sequence[AffineMap]

    def __call__(self, x: Any, part: slice) -> Floats:
        """Read activations [m, d] at some rows as the target's values, or its logits. [m, k]"""
        found = np.empty((len(x), len(self.by_fold[0].intercept)))
        for fold, members in members_by_fold(np.maximum(self.dataset.rows.fold[part], 0)):
            found[members] = self.by_fold[fold].predict(x[members])
        return found

    def change(self, x: Any, origin: Floats, part: slice) -> Floats:
        """Return what moving the activations from `origin` [d] to x adds to the readout. [m, k]"""
        x = to_numpy(x)
        added = self(x, part) - self(np.broadcast_to(origin, x.shape), part)
        # Adding the same to every logit changes nothing.
        return added - added.mean(axis=1, keepdims=True) * self.dataset.targets[0].is_classes


@dataclass(frozen=True, eq=False)
class Mean:
    """What an ablation puts in a component's place: a vector for each position. [L, d]"""

    values: Floats
    is_by_position: bool

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return like(x, self.values[: x.shape[1]])


def ablation_means(
    model: Model, rows: Rows, features: Features, keep_position: bool
) -> dict[str, Mean]:
    """Return the mean that replaces each site, over `rows` that cover every position.

    The mean at each position disturbs a model least. But it keeps whatever the position fixes, and
    so cannot show that to be needed. The mean over all positions is used without `keep_position`,
    and for a site that is nothing but position. Late positions that few sequences reach are pooled.
    """
    mass = np.bincount(rows.position, rows.weight)
    means = {site: np.zeros((len(mass), width)) for site, width in features.widths.items()}
    squares = dict.fromkeys(means, 0.0)
    for part, found in activations_at(model, rows, features).batches(list(means)):
        position = rows.position[part]
        cells = rows.weight[part] / mass[position], position, np.arange(len(position) + 1)
        averaging = sparse.csc_array(cells, (len(mass), len(position)))
        for site, x in found.items():
            x = to_numpy(x).astype(float)
            means[site] += averaging @ x
            squares[site] += rows.weight[part] @ np.einsum("md,md->m", x, x)
    is_common = (np.rint(mass * rows.n_tokens) >= _LEAST_SEQUENCES) | (rows.source == "enumerated")
    last_common = max(int(is_common.sum()) - 1, 0)
    chosen = {}
    for site, by_position in means.items():
        overall = mass @ by_position
        between = mass @ np.square(by_position - overall).sum(axis=1)
        is_position = between > _ALL_POSITION * (squares[site] - overall @ overall)
        first = last_common if keep_position and not is_position else 0
        by_position[first:] = np.average(by_position[first:], axis=0, weights=mass[first:])
        chosen[site] = Mean(by_position, first > 0)
    return chosen


def covariances(
    model: Model, readout: HeldOutReadout, sites: Sequence[str]
) -> tuple[dict[str, Floats], Floats]:
    """Return each site's covariance with the readout, and the readout's variance, by group.

    The readout is linear, so if the sites sum to the stream, the covariances sum to the variance.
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
        loss: The loss of the readout, which is not fitted again.
        kl: The KL from the ideal observer, or without a process from the unedited model. It is
            NaN without logits.
        context_kl: The mean KL of the best constant prediction.
    """

    loss: dict[str | None, Floats]
    kl: dict[str | None, Floats]
    context_kl: float


def ablate(
    model: Model,
    readout: HeldOutReadout,
    means: Mapping[str, Mean],
    on_rows: Callable[[int], Any],
) -> Ablations:
    """Replace each site of `means` in turn by its mean, all along the sequence, and score that."""
    dataset = readout.dataset
    rows, process, targets = dataset.rows, dataset.process, dataset.target_sets[0]
    (target,), (pool,) = dataset.targets, rows.pools
    scores = {site: targets.empty_score(target) for site in (None, *means)}
    some_logits = model.run(rows.prefix(0)).logits
    n_outputs = 1 if some_logits is None else some_logits.shape[-1]
    kl = {
        site: np.full(targets.n_groups, np.nan if some_logits is None else 0.0) for site in scores
    }
    share = targets.scored_weight / targets.scored_weight.sum()
    mean_prediction, entropy = np.zeros(n_outputs), 0.0
    edits = [Edit(site, mean) for site, mean in means.items()]

    batches = rows.batches(min(model.cells_per_batch(rows.length), _MAX_LOGITS // n_outputs))
    # Short texts make small, slow batches. They come last, so that the first estimate is true.
    for batch in reversed(list(batches)):
        part, reference = batch.rows, None
        runs = run_each(model, batch.tokens, readout.site, edits)
        for (site, score), (logits, activations) in zip(scores.items(), runs, strict=True):
            found = readout(batch.pooled(activations[readout.site], pool), part)
            if target.is_classes:  # floored, so that one confident mistake has a finite loss
                found = softmax(found, axis=1).clip(min=1 / (len(rows) * target.width))
            targets.record(score, target, part, found)
            on_rows(len(found))
            if logits is None:
                continue
            logits = batch.pick(logits)
            if reference is None:  # the unedited run comes first
                if process is None:
                    reference = logits.cpu().double().softmax(dim=1)
                    floor = _cross_entropy(reference, logits)
                else:
                    reference = torch.from_numpy(process.ideal_from(rows.beliefs[part]).clip(min=0))
                    floor = entr(reference.numpy()).sum(axis=1)
                mean_prediction += share[part] @ reference.numpy()
                entropy += share[part] @ floor
            # KL is the cross-entropy less the reference's own entropy.
            excess = (_cross_entropy(reference, logits) - floor).clip(min=0)
            kl[site] += targets.sum_by_group(part, excess)
    losses = {site: score.by_group for site, score in scores.items()}
    return Ablations(losses, kl, float(entr(mean_prediction).sum() - entropy))


def _cross_entropy(chances: torch.Tensor, logits: torch.Tensor) -> Floats:
    """Return -Σ p log q for each row, taking as many rows at once as fit the processor's cache."""
    size = max(1, _CACHED_LOGITS // logits.shape[1])
    sums = [
        part.double().log_softmax(dim=1).clamp_(min=_LEAST_LOG).mul_(p).sum(dim=1)
        for p, part in zip(chances.split(size), logits.cpu().split(size), strict=True)
    ]
    return -torch.cat(sums).numpy()


def component_table(
    dataset: Dataset,
    components: Mapping[str, str],
    shares: tuple[Mapping[str, Floats], Floats] | None,
    means: Mapping[str, Mean],
    ablations: Ablations,
    untrained_r2: float,
) -> pd.DataFrame:
    """Tabulate the components. `shares` is from `covariances`, or None if the site is no sum."""
    targets, loss, kl = dataset.target_sets[0], ablations.loss, ablations.kl
    baseline = dataset.baseline(dataset.targets[0].name).by_group
    weight = targets.sum_by_group(slice(None), np.ones(len(targets.rows)))
    r2 = 1 - loss[None].sum() / baseline.sum()
    lines: dict[str, dict[str, Any]] = {}
    for name, site in components.items():
        share = _UNKNOWN if shares is None else _ratio(shares[0][site], shares[1])
        ablated_r2 = 1 - loss[site].sum() / baseline.sum(), *r2_interval(loss[site], baseline)
        to_read = _reaches(_ratio(loss[site] - loss[None], baseline), least_loss(r2))
        to_predict = _reaches(_ratio(kl[site] - kl[None], weight), least_loss(ablations.context_kl))
        lines[name] = {
            **_columns("share", share),
            **_columns("ablated_r2", ablated_r2),
            **_columns("ablated_kl", _ratio(kl[site], weight, ratio_interval)),
            "mean": "by position" if means[site].is_by_position else "overall",
            "r2": r2,
            "untrained_r2": untrained_r2,
            "kl": kl[None].sum() / weight.sum(),
            "writes": _reaches(share, LEAST_SHARE),
            "needed_to_read": to_read,
            "needed_to_predict": to_predict,
        }
    table = pd.DataFrame.from_dict(lines, orient="index").rename_axis("component")
    table = table.astype(dict.fromkeys(table.columns[-3:], "boolean"))
    return table.assign(needed=table["needed_to_read"] & table["needed_to_predict"])


def _ratio(
    above: Floats,
    below: Floats,
    interval: Callable[[Floats, Floats], tuple[float, float]] = signed_ratio_interval,
) -> Estimate:
    if np.isnan(above).any() or not below.any():
        return _UNKNOWN
    return above.sum() / below.sum(), *interval(above, below)


def _reaches(estimate: Estimate, least: float) -> bool | None:
    """Return whether a figure reaches `least`, or None if its interval leaves that open."""
    value, low, high = estimate
    if value >= least and low > 0:
        return True
    return False if high < least else None


def _columns(name: str, estimate: Estimate) -> dict[str, float]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), estimate, strict=True))


def least_loss(whole: float) -> float:
    """Return how much of `whole` an ablation must cost, for its component to be needed."""
    return max(LEAST_SHARE * whole, _LEAST_LOSS)
