"""Targets of one kind that keep the same rows, and the loss of a readout on them.

Dimensions: R rows, G groups, L positions, k coordinates or classes.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.special import entr, rel_entr

from probekit.arrays import Floats, Ints
from probekit.data.folds import MIN_GROUPS, TRAIN_ONLY
from probekit.data.rows import Rows
from probekit.errors import ProbekitError
from probekit.evidence.class_scores import auroc
from probekit.evidence.readouts.score import Score, Wanted
from probekit.evidence.targets import Target
from probekit.seeds import Draws, generator

N_SHUFFLES = 10
_LEAST_POINTS, _MAX_POINTS, _MAX_POINT_VALUES = 1500, 20_000, 200_000


@dataclass(frozen=True, eq=False)
class Baseline:
    """The loss of a readout that sees nothing: what R² divides by."""

    by_group: Floats  # [G]
    by_position: Floats  # [L], knowing the position
    scatter: Floats | None  # [k, k], for a quantity
    weight: float  # of the scored rows
    tested: Floats  # [G]: as `Score.tested`


class TargetSet:
    """Such targets share one covariance of the features."""

    def __init__(self, rows: Rows, targets: Sequence[Target], seed: int) -> None:
        self.rows, self.targets, self.seed, self.kept = rows, targets, seed, targets[0].kept
        self.is_classes, self.in_sample = targets[0].is_classes, rows.split == "none"
        self.weight = rows.weight * self.kept
        self.scored = self.kept & (self.in_sample | (rows.fold != TRAIN_ONLY))
        self.scored_weight = rows.weight * self.scored
        self.group, self.n_groups = np.maximum(rows.group, 0), max(rows.n_groups, 1)
        count = len(np.unique(self.group[self.scored]))
        if count < (1 if self.in_sample else MIN_GROUPS):
            raise ProbekitError(
                f"The target {targets[0].name!r} leaves out so many rows that under ten groups "
                f"remain: {self.scored.sum():,} rows in {count}. Use more rows, or a target that "
                "is defined more often."
            )
        self.baselines = {target.name: self._baseline(target) for target in targets}
        widest = max(target.width for target in targets)
        most = 0 if self.is_classes else min(_MAX_POINTS, _MAX_POINT_VALUES // widest)
        count = min(max(_LEAST_POINTS, most), int(self.scored.sum()))
        self._rng = generator(seed, Draws.SHUFFLES)
        self.points = np.sort(self._rng.choice(np.flatnonzero(self.scored), count, replace=False))

    @cached_property
    def shuffles(self) -> list[np.ndarray]:
        """Permutations of the rows that have a value."""
        rng = copy.deepcopy(self._rng)  # two threads may both ask first
        orders = [np.arange(len(self.kept), dtype=np.int32) for _ in range(N_SHUFFLES)]
        for order in orders:
            order[self.kept] = rng.permutation(order[self.kept])
        return orders

    def empty_score(self, target: Target, wanted: Wanted = Wanted.LOSS) -> Score:
        n, k, has_classes = len(self.rows), target.width, target.is_classes or target.is_one_hot
        return Score(
            r2=1.0,
            by_group=np.zeros(self.n_groups),
            by_position=np.zeros(len(self.baselines[target.name].by_position)),
            points=np.zeros((len(self.points), k)),
            scatter=None if target.is_classes else np.zeros((k, k)),
            confusion=np.zeros((k, k)) if has_classes else None,
            correct_by_group=np.zeros(self.n_groups) if has_classes else None,
            excess=None if target.ideal is None else np.zeros(self.n_groups),
            predictions=np.zeros((n, k)) if Wanted.PREDICTIONS in wanted else None,
            readings=target.compact(np.zeros((n, k), "f4")) if Wanted.READINGS in wanted else None,
        )

    def record(self, score: Score, target: Target, part: slice | Ints, predicted: Floats) -> None:
        """Add some rows' held-out readouts [m, k], which for classes are probabilities."""
        truth, weight = target.values[part], self.scored_weight[part]
        if target.is_classes:
            loss = log_loss(truth, predicted)
        else:
            error = predicted - truth
            loss = np.einsum("nk,nk->n", error, error)
            assert score.scatter is not None
            score.scatter += (error.T * weight) @ error
        score.by_group += self.sum_by_group(part, loss)
        position = self.rows.position[part]
        score.by_position += np.bincount(position, weight * loss, len(score.by_position))
        score.r2 = float(1 - score.by_group.sum() / self.baselines[target.name].by_group.sum())
        if score.confusion is not None and score.correct_by_group is not None:
            actual = truth if target.is_classes else truth.argmax(axis=1)
            guess, k = predicted.argmax(axis=1), target.width
            score.confusion += np.bincount(actual * k + guess, weight, k * k).reshape(k, k)
            score.correct_by_group += self.sum_by_group(part, actual == guess)
        if score.excess is not None:
            score.excess += self._excess(target, part, predicted)
        if score.predictions is not None:
            score.predictions[part] = predicted
        if score.readings is not None:
            score.readings[part] = target.compact(predicted)
        if target.is_classes and target.width == 2:  # classes are recorded all at once
            score.auroc = auroc(truth, predicted, weight)
        self.keep_points(score, part, predicted)

    def keep_points(self, score: Score, part: slice | Ints, predicted: Floats) -> None:
        place = self._place_among_points[part]
        score.points[place[place >= 0]] = predicted[place >= 0]

    @cached_property
    def _place_among_points(self) -> Ints:
        place = np.full(len(self.rows), -1)
        place[self.points] = np.arange(len(self.points))
        return place

    def sum_by_group(self, part: slice | Ints, values: np.ndarray) -> Floats:
        """The weighted sum of values [m, ...] over the scored ones of some rows. [G, ...]"""
        weight = self.scored_weight[part]
        if values.ndim == 1:
            return np.bincount(self.group[part], weight * values, self.n_groups).astype(float)
        cells = weight, self.group[part], np.arange(len(weight) + 1)
        return sparse.csc_array(cells, (self.n_groups, len(weight))) @ values

    def _baseline(self, target: Target) -> Baseline:
        find = self._entropy if target.is_classes else self._variance
        loss, by_position, scatter = find(target)
        whole = np.bincount(self.rows.position, self.scored_weight * loss)
        by_group = tested = self.sum_by_group(slice(None), loss)
        if target.ideal is not None:
            mean = np.average(target.ideal, 0, self.scored_weight)
            tested = self._excess(target, slice(None), mean)
        by_position = np.where(by_position > 1e-9 * whole, by_position, np.nan)
        return Baseline(by_group, by_position, scatter, float(self.scored_weight.sum()), tested)

    def _excess(self, target: Target, part: slice | Ints, predicted: Floats) -> Floats:
        """Return KL(ideal ‖ predicted) by group: the log-loss that an ideal observer would save."""
        assert target.ideal is not None
        kl = rel_entr(target.ideal[part].clip(min=0), predicted).sum(axis=1)
        return self.sum_by_group(part, kl.clip(min=0))

    def _variance(self, target: Target) -> tuple[Floats, Floats, Floats | None]:
        weight, position = self.scored_weight, self.rows.position
        mean = weight @ target.values / weight.sum()
        centred = target.values - mean
        loss = (centred**2).sum(axis=1)
        if weight @ loss <= 1e-20 * weight.sum() * max(mean @ mean, 1e-250):
            raise _constant(target)
        mass = np.bincount(position, weight)
        sums = np.array([np.bincount(position, weight * column) for column in centred.T])
        explained = (sums**2).sum(axis=0) / np.where(mass > 0, mass, 1)
        return (
            loss,
            np.bincount(position, weight * loss) - explained,
            (centred.T * weight) @ centred,
        )

    def _entropy(self, target: Target) -> tuple[Floats, Floats, Floats | None]:
        counts = np.zeros((self.rows.position.max() + 1, target.width))
        np.add.at(counts, (self.rows.position, target.values), self.scored_weight)
        shares = counts.sum(axis=0) / counts.sum()
        if np.count_nonzero(shares) < 2:
            raise _constant(target)
        by_position = entr(counts).sum(axis=1) - entr(counts.sum(axis=1))
        return -np.log(shares.clip(min=1e-300))[target.values], by_position, None


def log_loss(classes: Ints, probabilities: Floats) -> Floats:
    return -np.log(probabilities[np.arange(len(classes)), classes].clip(min=1e-300))


def _constant(target: Target) -> ProbekitError:
    return ProbekitError(
        f"The target {target.name!r} is the same at every scored row, so there is nothing to "
        "read. Use a process or a target that varies with the tokens."
    )


def target_sets(rows: Rows, targets: Sequence[Target], seed: int) -> list[TargetSet]:
    alike: dict[tuple[bool, bytes], list[Target]] = {}
    for target in targets:
        alike.setdefault((target.is_classes, target.kept.tobytes()), []).append(target)
    return [TargetSet(rows, members, seed) for members in alike.values()]
