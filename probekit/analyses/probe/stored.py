"""Activations that the user has stored, read a batch of rows at a time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from probekit.arrays import Ints, LazyRows, is_tensor, to_numpy
from probekit.data.layout import Layout
from probekit.data.rows import Rows
from probekit.errors import ProbekitError
from probekit.evidence.readouts.features import CONCAT


@dataclass(frozen=True, eq=False)
class StoredSite:
    """An array or tensor [n, L, d], or a list of [length, d], and where its real tokens are."""

    name: str
    array: Any
    layout: Layout

    @property
    def width(self) -> int:
        return int(np.shape(self.array[0])[1])

    @property
    def dtype(self) -> str:
        return str(getattr(self.array[0], "dtype", "float64")).removeprefix("torch.")

    def __post_init__(self) -> None:
        padded, shapes = self.layout.padded, shapes_of(self.array)
        longest = padded.max()
        fits = len(shapes) == len(padded) and all(
            len(shape) == 2 and shape[1] == shapes[0][1] > 0 and shape[0] in (own, longest)
            for shape, own in zip(shapes, padded.tolist(), strict=True)
        )
        if not fits:
            got = [len(shapes), *shapes[0]] if shapes else []
            raise ProbekitError(
                f"The activations at {self.name} are {got}, but the tokens are [{len(padded)}, "
                f"{longest}]. They must be [sequences, length, features], with one position for "
                "each token: drop any BOS position, and put the sequences first."
            )
        if "complex" in self.dtype:
            raise ProbekitError(
                f"The activations at {self.name} are complex. Put their real and imaginary parts "
                "side by side."
            )

    def take(self, sequence: Ints, position: Ints) -> Any:
        """Return the activations [m, d] at cells counted without padding or empty sequences."""
        sequence, position = self.layout.locate(sequence, position)
        if hasattr(self.array, "shape"):
            taken = self.array[sequence, position]
            return taken.detach() if is_tensor(taken) else np.asarray(taken)
        runs = np.split(np.arange(len(sequence)), np.flatnonzero(np.diff(sequence)) + 1)
        return np.concatenate([to_numpy(self.array[sequence[r[0]]])[position[r]] for r in runs])

    def at(self, rows: Rows, pool: str = "last") -> LazyRows:
        """Return the activations at some rows, each pooled over its span when it is read."""
        sequence, start = rows.origin[rows.sequence], rows.start

        def read(part: slice | Ints) -> Any:
            if pool != "mean":
                return self.take(sequence[part], (rows.position if pool == "last" else start)[part])
            spans = zip(sequence[part], start[part], rows.position[part] + 1, strict=True)
            taken = (self.take(np.full(b - a, n), np.arange(a, b)) for n, a, b in spans)
            return np.array([to_numpy(x).mean(axis=0, dtype=np.float32) for x in taken])

        return LazyRows((len(rows), self.width), read)


def by_site(activations: Any) -> dict[str, Any]:
    if hasattr(activations, "keys") and not hasattr(activations, "shape"):
        arrays = {str(site): activations[site] for site in activations.keys()}  # noqa: SIM118
    else:
        arrays = {"activations": activations}
    if not arrays or CONCAT in arrays or not all(hasattr(a, "__len__") for a in arrays.values()):
        raise ProbekitError(
            "Pass activations as {site: array [n, L, d]}, with at least one site and none named "
            "'concat'."
        )
    return {site: _of_numbers(site, x) for site, x in arrays.items()}


def _of_numbers(site: str, x: Any) -> Any:
    x = x.to_numpy() if hasattr(x, "to_numpy") else x
    if isinstance(x, np.ndarray) and x.dtype == object and x.ndim == 1:
        x = list(x)  # an array for each sequence or row
    first = x[0] if isinstance(x, list | tuple) and x else x
    if sparse.issparse(first) or "sparse" in str(getattr(first, "layout", "")):
        raise ProbekitError(
            f"The activations at {site} are sparse. Pass their .toarray(), or in torch .to_dense()."
        )
    if not isinstance(x, np.ndarray) or x.dtype.kind not in "OUS":
        return x
    try:
        return x.astype(float)
    except (TypeError, ValueError) as error:
        raise ProbekitError(
            f"The activations at {site} must all be numbers ({str(error)[:100]}). Leave out any "
            "column of text, and any row with a gap."
        ) from None


def shapes_of(array: Any) -> list[tuple[int, ...]]:
    """Return each sequence's shape."""
    if hasattr(array, "shape"):
        return [tuple(array.shape[1:])] * len(array)
    return [tuple(np.shape(item)) for item in array]


def has_only_rows(arrays: Mapping[str, Any]) -> bool:
    """Return whether the arrays are [rows, features], with no axis of positions."""
    return all(len(array) and np.ndim(array[0]) == 1 for array in arrays.values())


def as_sequences_of_one(array: Any) -> Any:
    return (array if hasattr(array, "shape") else np.array(list(map(to_numpy, array))))[:, None]
