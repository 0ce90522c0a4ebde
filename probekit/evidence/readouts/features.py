"""What a readout reads: some sites at every row, held in memory or streamed from a network."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from probekit.arrays import Ints, to_numpy
from probekit.errors import ProbekitError
from probekit.linear.cross_validation import members_by_fold

CONCAT = "concat"  # the name of all sites side by side
KL = "\0kl"  # asked for like a site, it makes a model's stream give each row's KL [m] too
_BATCH_VALUES = 2**21
_LEAST_BATCH_ROWS = 2048

Batches = Iterator[tuple[slice, dict[str, Any]]]  # some rows, and their features [m, d] by site
Stream = Callable[[Sequence[str]], Batches]  # each call is one pass over a network, at those sites


class NonFiniteActivations(ProbekitError):
    @classmethod
    def at(cls, site: str) -> NonFiniteActivations:
        return cls(
            f"The activations at {site} are not finite, so they cannot be scored. Check for "
            "diverged weights, half-precision overflow, or a length that is too long."
        )


@dataclass(frozen=True, eq=False)
class Features:
    """Some sites, as a `stream` or as `matrices`: arrays, sparse or `LazyRows`, each [R, d]."""

    widths: Mapping[str, int]
    concat: bool = False
    stream: Stream | None = None
    matrices: Mapping[str, Any] | None = None

    @classmethod
    def of(cls, matrices: Mapping[str, Any], concat: bool = False) -> Features:
        return cls({site: x.shape[1] for site, x in matrices.items()}, concat, matrices=matrices)

    @property
    def sites(self) -> dict[str, int]:
        """The width of each thing that is scored."""
        return with_concat(self.widths, self.concat)

    def batches(self, sites: Sequence[str]) -> Batches:
        if self.stream is not None:
            return self.stream(sites)
        assert self.matrices is not None
        chosen = {site: self.matrices[site] for site in sites}
        n_rows = chosen[sites[0]].shape[0]
        step = max(_LEAST_BATCH_ROWS, _BATCH_VALUES // sum(self.widths[site] for site in sites))
        parts = (slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step))
        return ((part, {site: x[part] for site, x in chosen.items()}) for part in parts)

    def counted(self, count: Callable[[int], object]) -> Features:
        """Return the same features, which tell `count` the size of each batch that they stream."""

        def stream(sites: Sequence[str]) -> Batches:
            for part, found in self.batches(sites):
                count(part.stop - part.start)
                yield part, found

        return self if self.stream is None else replace(self, stream=stream)

    def by_fold(self, sites: Sequence[str], fold: Ints) -> Iterator[tuple[int, Ints, list[Any]]]:
        """Yield batches that each lie in one fold: its number, their rows, and their features.

        They are large enough that work on their covariance does not outweigh work on their rows.
        """
        size = max(_LEAST_BATCH_ROWS, 2 * max(self.widths[site] for site in sites))
        if self.matrices is not None:
            size *= 16 if sparse.issparse(self.matrices[sites[0]]) else 1
            for index in np.unique(fold).tolist():
                members = np.flatnonzero(fold == index)
                for rows in np.array_split(members, -(-len(members) // size)):
                    yield index, rows, [_on_host(self.matrices[site][rows]) for site in sites]
            return
        waiting: dict[int, list[list[np.ndarray]]] = {}  # by fold: rows, then each site's features

        def taken(index: int) -> tuple[int, Ints, list[Any]]:
            rows, *found = map(np.concatenate, zip(*waiting.pop(index), strict=True))
            return index, rows, found

        for part, found in self.batches(sites):
            columns = [np.arange(part.start, part.stop), *(to_numpy(found[s]) for s in sites)]
            for index, members in members_by_fold(fold[part]):
                waiting.setdefault(index, []).append([column[members] for column in columns])
                if sum(len(piece[0]) for piece in waiting[index]) >= size:
                    yield taken(index)
        yield from map(taken, list(waiting))

    def matrix(self, site: str) -> Any:
        """Return one site [R, d] as it is held, so that a stored one is still read in batches."""
        assert self.matrices is not None
        return self.whole(site) if site == CONCAT else self.matrices[site]

    def whole(self, site: str) -> Any:
        """Return one site at every row, as an array or a sparse matrix."""
        assert self.matrices is not None
        if site == CONCAT:
            return np.hstack([self.whole(name) for name in self.widths])
        return _on_host(self.matrices[site][:])

    def kept(self, n_rows: int) -> Features:
        """Return the same features in memory, for the price of one pass."""
        matrices: dict[str, np.ndarray] = {}
        for part, found in self.batches(list(self.widths)):
            for site, x in found.items():
                x = to_numpy(x)
                if site not in matrices:
                    matrices[site] = np.empty((n_rows, x.shape[1]), x.dtype)
                matrices[site][part] = x
        return Features.of(matrices, self.concat)


def _on_host(x: Any) -> Any:
    return x if sparse.issparse(x) else to_numpy(x)


def with_concat(widths: Mapping[str, int], concat: bool) -> dict[str, int]:
    return dict(widths) | ({CONCAT: sum(widths.values())} if concat else {})


def has_few_rows(n_rows: int, width: int) -> bool:
    """Return whether a fit on four of five folds has fewer rows than a wide site's features."""
    return width > 256 and 0.8 * n_rows < width
