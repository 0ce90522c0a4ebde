"""How a target is written at a site, or in a model's memory, as fitted without each fold.

A code says that the activations are about mean + (value - centre) E. The mean and the centre are
those of the position, so that rebuilding activations from a value does not lose where they stand.

Dimensions: R rows, m trials, k positions in a window, c coordinates, d features, L positions,
s sampled sequences, t entries of a memory, W their width.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

from probekit.analyses.intervene.trials import EditedTarget, Windows
from probekit.arrays import Floats, Ints, to_numpy
from probekit.data.folds import N_FOLDS
from probekit.data.rows import MIN_SEQUENCES, Rows
from probekit.evidence.readouts.features import Features, NonFiniteActivations
from probekit.evidence.readouts.ridge_fit import consecutive
from probekit.evidence.setup import Setup
from probekit.evidence.sources import within_budget
from probekit.evidence.steering import mean_and_precision
from probekit.linear.cross_validation import FoldMoments
from probekit.linear.leace import Eraser, leace_each
from probekit.models.memory import Reader
from probekit.models.resuming import CACHE
from probekit.progress import progress_bar
from probekit.seeds import Draws, generator

_SAMPLED_TOKENS = 20_000  # that a memory's code is fitted on, at most


@dataclass(frozen=True, eq=False)
class Code:
    """The code for some trials at one position, each from the fit that never saw its fold.

    Attributes:
        mean: Of the activations. [m, k, d], or [m, t, W] for a memory.
        centre: The target's mean. [m, k or 1, c]
        write: Takes moves of the target [m, k, c] to the shifts that make them, shaped as `mean`.
        is_fitted: False for a trial whose fit had no rows. [m]
    """

    mean: Floats
    centre: Floats
    write: Callable[[Floats], Floats]
    is_fitted: np.ndarray


@dataclass(frozen=True, eq=False)
class _FoldFit:
    encoding: Floats  # [c, d]
    eraser: Eraser
    means: Floats  # [positions, d]
    centres: Floats  # [positions, c]


@dataclass(frozen=True, eq=False)
class SiteFit:
    """One target at one site. E and the eraser are shared by all positions.

    Attributes:
        positions: Those that an edit can cover, in order.
    """

    positions: Ints
    by_fold: dict[int, _FoldFit]

    @property
    def rank(self) -> int:
        return max(1, *(fit.eraser.rank for fit in self.by_fold.values()))

    def code(self, fold: Ints, positions: Ints) -> Code:
        """Return the code for trials in the folds [m], over a window of positions [k]."""
        at, fits = np.searchsorted(self.positions, positions), [self.by_fold[own] for own in fold]
        return Code(
            np.stack([fit.means[at] for fit in fits]),
            np.stack([fit.centres[at] for fit in fits]),
            lambda moves: np.stack([x @ f.encoding for x, f in zip(moves, fits, strict=True)]),
            np.full(len(fold), True),
        )

    def erasing(self, fold: Ints, x: Floats) -> tuple[Floats, Floats]:
        """Return what LEACE adds to x [m, k, d], and what would take x to its mean."""
        pairs = [(self.by_fold[own].eraser, rows) for own, rows in zip(fold, x, strict=True)]
        shifts = np.stack([eraser.shift(rows) for eraser, rows in pairs])
        return shifts, np.stack([eraser.mean - rows for eraser, rows in pairs])


def fit_sites(
    setup: Setup, targets: Sequence[EditedTarget], positions: Ints, progress: bool
) -> dict[tuple[str, str], SiteFit]:
    """Return the fit of each target at each site, by their names.

    Targets that have values at the same rows share one covariance of a site, and only as many
    covariances are held at once as the memory budget allows.
    """
    alike: dict[bytes, list[EditedTarget]] = {}
    for target in targets:
        alike.setdefault(target.fitted.tobytes() + target.fold.tobytes(), []).append(target)
    rows, source = setup.dataset.rows, setup.source
    fits: dict[tuple[str, str], SiteFit] = {}
    with progress_bar(len(rows) * len(setup.sites) * len(alike), "Fitting edits", progress) as bar:
        for some in within_budget(source.features, setup.dataset, source.memory_gb):
            # A network is run once for all its sites. Stored features are read one site at a time.
            panels = [list(some.widths)] if some.stream else [[site] for site in some.widths]
            for sites, together in product(panels, alike.values()):
                fits |= _fit_together(some, sites, together, rows, positions, bar.update)
            del some  # so that the next sites are not read while these are still held
    return fits


def _fit_together(
    features: Features,
    sites: Sequence[str],
    targets: Sequence[EditedTarget],
    rows: Rows,
    positions: Ints,
    advance: Callable[[int], object],
) -> dict[tuple[str, str], SiteFit]:
    first, fitted = targets[0], [own for t in targets for own in (t.values, t.steered)]
    *columns, places = consecutive([*(own.shape[1] for own in fitted), len(positions)])
    moments = {s: FoldMoments.empty(N_FOLDS, features.widths[s], places.stop) for s in sites}
    for index, members, found in features.by_fold(sites, first.fold):
        used = members[first.fitted[members]]
        y = np.hstack([*(own[used] for own in fitted), rows.position[used, None] == positions])
        for site, x in zip(sites, found, strict=True):
            moments[site].parts[index].update(x[first.fitted[members]], y, rows.weight[used])
        advance(len(members) * len(sites))

    fits = {(site, t.name): SiteFit(positions, {}) for site in sites for t in targets}
    for fold in {fold for t in targets for fold in np.unique(t.fold[t.editable]).tolist()}:
        weight = rows.weight * first.trains(fold)
        precisions = [mean_and_precision(t.steered, weight)[1] for t in targets]
        centres = [_by_position(t.steered, weight, rows)[positions] for t in targets]
        for site in sites:
            if not moments[site].is_finite:
                raise NonFiniteActivations.at(site)
            both = moments[site].merged(without={fold})
            cross, share = both.xy.T / both.weight, both.mean_y[places, None]
            # The mean of x where an indicator is 1 is its mean + their covariance / that share.
            means = both.mean_x + cross[places] / np.where(share > 0, share, np.inf)
            erasers = leace_each(both, columns[::2])
            for number, target in enumerate(targets):
                encoding = precisions[number] @ cross[columns[2 * number + 1]]
                fit = _FoldFit(encoding, erasers[number], means, centres[number])
                fits[site, target.name].by_fold[fold] = fit
    return fits


def _by_position(values: Floats, weight: Floats, rows: Rows) -> Floats:
    """Return the mean [L, c] at each position, or the overall mean where there is no weight."""
    totals = np.bincount(rows.position, weight, rows.length)[:, None]
    sums = np.stack([np.bincount(rows.position, weight * v, rows.length) for v in values.T], 1)
    overall = np.tile(sums.sum(axis=0) / totals.sum(), (rows.length, 1))
    return np.divide(sums, totals, out=overall, where=totals > 0)


class MemorySample:
    """The memories of a sample of the sequences, on which a code is fitted for each prefix length.

    A whole cache is too wide for a covariance, and needs none. A least-squares fit is a weighted
    sum of the sampled memories, whose weights depend on the target alone.
    """

    def __init__(
        self, reader: Reader, windows: Windows, positions: Ints, room: float, seed: int
    ) -> None:
        """Sample as many sequences as fit in `room` bytes, for trials at some positions."""
        self.reader, self.windows, self.length = reader, windows, int(positions.max()) + 1
        rows, row_at = windows.rows, windows.row_at
        # A row's weight is shared among the sequences that pass through it.
        self._share = rows.weight / np.bincount(row_at[row_at >= 0], minlength=len(rows))
        is_wanted = (row_at >= 0) & np.isin(rows.position, positions)[row_at]
        mass = np.add.reduceat(self._share[row_at] * is_wanted, rows.offsets[:-1])

        # Priority sampling (Duffield et al. 2007): the weighted sample is unbiased, and is exact
        # where every sequence is taken.
        priority = mass / (1 - generator(seed, Draws.ROW_SAMPLE, 1).random(len(mass)))
        order = np.argsort(-priority)[: np.count_nonzero(mass)]
        self._lengths = np.minimum(np.diff(rows.offsets), self.length)
        tokens = np.cumsum(self._lengths[order])
        fits = np.cumsum(self.bytes_for(reader, self._lengths[order])) <= room
        count = int((fits & (tokens <= max(_SAMPLED_TOKENS, MIN_SEQUENCES * self.length))).sum())
        threshold = priority[order[count]] if count < len(order) else 0.0
        self.sequences = order[:count][np.argsort(self._lengths[order[:count]], kind="stable")]
        self._boost = np.maximum(1, threshold / mass[self.sequences])

    @staticmethod
    def bytes_for(reader: Reader, lengths: Ints) -> Ints:
        """Return the size of the memory that a sequence of each length leaves."""
        entries = lengths + 1 if reader.site == CACHE else np.ones_like(lengths)
        return 4 * reader.width * entries

    def code(self, target: EditedTarget, fold: Ints, position: int) -> Code:
        """Return the code of the whole memory after `position`, for trials in the folds [m]."""
        rows, reaches = self.windows.rows, self._lengths[self.sequences] > position
        row = self.windows.row_at[rows.offsets[self.sequences] + position * reaches]
        values, weight = target.steered[row], self._share[row] * self._boost * reaches * (row >= 0)
        folds, which = np.unique(fold, return_inverse=True)
        chances = np.stack([weight * target.trains(own)[row] for own in folds])
        is_fitted = chances.sum(axis=1) > 0
        chances[is_fitted] /= chances[is_fitted].sum(axis=1, keepdims=True)
        fits = [mean_and_precision(values, own) for own in chances]
        pieces = list(self._memories(position))

        def combined(weights: Floats) -> Floats:  # [m, s] to [m, t, W]
            terms = (weights[:, own].astype(x.dtype) @ x.reshape(len(x), -1) for own, x in pieces)
            return np.reshape(sum(terms, np.float32(0)), (len(weights), *pieces[0][1].shape[1:]))

        def write(moves: Floats) -> Floats:
            weights = np.empty((len(moves), len(row)))
            for number, (centre, precision) in enumerate(fits):
                own = which == number
                weights[own] = moves[own, -1] @ precision @ (values - centre).T * chances[number]
            return combined(weights)

        centres = np.stack([centre for centre, _ in fits])
        return Code(combined(chances)[which], centres[which, None], write, is_fitted[which])

    def reaches(self, position: int) -> bool:
        return bool(self._lengths[self.sequences[-1]] > position)

    def _memories(self, position: int) -> Iterator[tuple[Ints, np.ndarray]]:
        """Yield places in `sequences`, and the memories [some, t, W] there after a position."""
        if self.reader.site != CACHE:
            reaching = np.flatnonzero(self._lengths[self.sequences] > position)
            yield from self._read(reaching, position + 1)
            return
        for members, cache in self._caches:  # a prefix's cache is the start of its sequence's
            if (surplus := self._lengths[self.sequences[members[0]]] - position - 1) >= 0:
                yield members, cache[:, : cache.shape[1] - surplus]

    @cached_property
    def _caches(self) -> list[tuple[Ints, np.ndarray]]:
        lengths = self._lengths[self.sequences]
        alike = {int(length): np.flatnonzero(lengths == length) for length in np.unique(lengths)}
        return [piece for length, members in alike.items() for piece in self._read(members, length)]

    def _read(self, members: Ints, length: int) -> Iterator[tuple[Ints, np.ndarray]]:
        rows = self.windows.rows
        # A pass holds the memory several times over, so each reads only a part of the sample.
        size = min(
            self.reader.model.cells_per_batch(length, False) // length, len(self._boost) // 8
        )
        for some in np.array_split(members, -(-len(members) // max(size, 1))):
            tokens = rows.tokens[rows.offsets[self.sequences[some], None] + np.arange(length)]
            memory = to_numpy(self.reader.read(None, tokens).past.memory())
            yield some, memory.astype(np.promote_types(memory.dtype, np.float32), copy=False)
