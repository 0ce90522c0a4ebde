"""Labels as users hold them, turned into one array with an entry for each position."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from probekit.arrays import Ints, to_numpy
from probekit.errors import ProbekitError

IGNORED = -100  # the label that PyTorch's losses skip
_MAX_PRESUMED_CLASSES = 24  # more whole numbers than this may as well be years or counts


@dataclass(frozen=True, eq=False)
class Labels:
    """One label for each position of the user's sequences, laid end to end."""

    values: np.ndarray  # [cells] or [cells, k]
    known: np.ndarray  # the same shape; false where a label is missing

    @property
    def are_floats(self) -> bool:
        return self.values.dtype.kind == "f"

    @property
    def are_whole_floats(self) -> bool:
        """Whether all are whole numbers stored as floats, as pandas stores classes with a gap."""
        return self.are_floats and bool((np.modf(self.values[self.known])[0] == 0).all())

    @property
    def is_constant(self) -> bool:
        values = self.values[self.known]
        return bool((values == values[:1]).all())

    @property
    def present(self) -> np.ndarray:
        """Whether each cell has a label in any of its coordinates."""
        return np.asarray(self.known.reshape(len(self.known), -1).any(axis=1))

    def are_classes(self, name: str) -> bool:
        """Return whether these are classes, for a user who has not said. Floats are a quantity.

        Whole numbers with dozens of values could be either, so they are refused.
        """
        if self.values.dtype.kind not in "iu":
            return not self.are_floats
        values, known = (a.reshape(len(a), -1).T for a in (self.values, self.known))
        count = max(len(np.unique(own[kept])) for own, kept in zip(values, known, strict=True))
        if count > _MAX_PRESUMED_CLASSES:
            raise ProbekitError(
                f"{name!r} holds {count:,} different whole numbers, which could be classes or a "
                "quantity. Pass classes=True (--classes) if they name categories, or classes=False "
                "(--quantities) if their order and size matter, as with years or counts."
            )
        return True

    def __getitem__(self, index: Any) -> Labels:
        return Labels(self.values[index], self.known[index])


def by_character(name: str, example: str) -> str:
    """Return the notice that strings of labels were read a character at a time."""
    return (
        f"{name} has a string for each sequence, such as {example[:40]!r}, and each character was "
        "read as the label of one token. For one label a sequence, use names of other lengths."
    )


def are_named(labels: Any) -> bool:
    """Return whether these are several labels by name. A frame of numbered columns is an array."""
    if isinstance(labels, pd.DataFrame):
        return not pd.api.types.is_integer_dtype(labels.columns)
    return isinstance(labels, Mapping)


def named_labels(labels: Any) -> dict[str, Any]:
    """Return the labels by name. One without a name is called "labels"."""
    if not are_named(labels):
        return {"labels": labels}
    named = {str(name): labels[name] for name in labels}
    if not named:
        raise ProbekitError("labels is empty. Give at least one.")
    return named


def read_labels(name: str, given: Any, lengths: Ints, per_row: bool) -> Labels:
    """Check the user's labels against sequences of these `lengths`, and lay them end to end.

    With `per_row` there are no sequences, only rows with one label each.
    """
    n, longest = len(lengths), int(lengths.max())
    wanted = (
        f"There are {n:,} rows, so it must be [{n}] or [{n}, k]."
        if per_row
        else f"There are {n:,} sequences of up to {longest:,} tokens, so it must be "
        f"[{n}, {longest}] or [{n}, {longest}, k], or a list with one label for each token. For "
        "several labels on each whole sequence, pass a dict."
    )
    misshapen = ProbekitError(f"{name} has {_shape_of(given)}. {wanted}")
    if not _is_sized(given) or len(given) != n:
        raise misshapen
    if per_row or getattr(given, "ndim", 1) > 1:
        cells, sizes = _array(given), lengths
        if not per_row:
            cells, sizes = cells.reshape(n * cells.shape[1], *cells.shape[2:]), cells.shape[1]
    else:
        rows = [_array(list(row) if isinstance(row, str) else row) for row in given]
        if not all(row.ndim for row in rows) or len({r.shape[1:] for r in rows if len(r)}) != 1:
            raise misshapen
        cells, sizes = (
            np.ma.concatenate([r for r in rows if len(r)]),
            np.array(list(map(len, rows))),
        )
    if cells.ndim > 2 or 0 in cells.shape:
        raise misshapen
    labels, sizes = _with_gaps(name, cells), np.broadcast_to(sizes, n)
    is_real = np.arange(len(cells)) < np.repeat(np.cumsum(sizes) - sizes + lengths, sizes)
    is_padded = (sizes == sizes[0]).all() and sizes[0] >= longest
    if (sizes != lengths).any() and not (is_padded and _is_padded_at_end(labels, lengths)):
        odd = int((sizes != lengths).argmax())
        counts = f"Sequence {odd} has {lengths[odd]:,} tokens and {sizes[odd]:,} labels"
        if not is_padded:
            raise ProbekitError(f"{misshapen} {counts}.")
        raise ProbekitError(
            f"{name} has {_shape_of(given)}. {counts}, and it is not clear which are spare. Any "
            f"padding goes at the end, as {IGNORED} or None; or give each sequence's labels "
            "without padding."
        )
    return labels[is_real]


def _is_padded_at_end(labels: Labels, lengths: Ints) -> bool:
    """Return whether the cells past the ends are padding, and not labels that are out of step."""
    n, width = len(lengths), len(labels.values) // len(lengths)
    at_end = np.arange(width) >= lengths[:, None]
    end, start = labels[at_end.ravel()], labels[at_end[:, ::-1].ravel()]
    fillers, rivals = (np.unique(side.values[side.known]).tolist() for side in (end, start))
    is_marked = fillers in ([], [-1])
    if not is_marked and (len(fillers) > 1 or width > lengths.max() or rivals in ([], [-1])):
        return False
    if len(rivals) > 1 or (rivals and (is_marked or start.known.sum() == 1)):
        return True
    # Either side could be the padding. It is the end only if the labels stop with their tokens.
    is_label = (labels.known & ~np.isin(labels.values, fillers)).reshape(n, width, -1).any(axis=2)
    beyond = is_label[:, ::-1].argmax(axis=1) + lengths
    return len(np.unique(beyond[is_label.any(axis=1)])) <= 1


def _with_gaps(name: str, cells: np.ndarray) -> Labels:
    values = np.ma.getdata(cells)
    known = ~np.ma.getmaskarray(cells) & ~pd.isna(values)
    if values.dtype == object:
        if str in set(map(type, values[known])):
            known[known] = values[known] != IGNORED
        values = _typed(name, values, known)
    if values.dtype.kind == "S":
        values = np.char.decode(values, "utf-8", "replace")
    if values.dtype.kind not in "biufU":
        raise ProbekitError(f"{name} must be numbers, booleans or strings, not {values.dtype}.")
    if values.dtype.kind == "U":  # NumPy turns a number among strings into a string
        known &= values != str(IGNORED)
    elif values.dtype.kind in "if":
        others = known & (values != IGNORED)
        if not (values[others] < IGNORED / 2).any():  # else it is one more value of a quantity
            known = others
    return Labels(values, known)


def _array(values: Any) -> np.ndarray:
    if isinstance(values, np.ma.MaskedArray):
        return values
    if hasattr(values, "isna") and not isinstance(getattr(values, "dtype", None), np.dtype):
        return np.asarray(values.astype(object))  # pandas would turn whole numbers into floats
    if hasattr(values, "shape"):
        return to_numpy(values)
    if not hasattr(values, "__iter__"):
        return np.array(values)
    # As objects, so that a missing entry among strings or integers does not change their type.
    return np.array([x.tolist() if hasattr(x, "tolist") else x for x in values], object)


def _typed(name: str, values: np.ndarray, known: np.ndarray) -> np.ndarray:
    kinds: dict[str, Any] = {"boolean": bool, "integer": np.int64, "string": str, "empty": float}
    kinds |= {"floating": float, "mixed-integer-float": float}
    kind = kinds.get(pd.api.types.infer_dtype(values[known]))
    if kind is None:
        found = sorted({type(value).__name__ for value in values[known]})
        raise ProbekitError(
            f"{name} holds values of type {' and '.join(found)}. Make them all whole numbers, all "
            "floats, all booleans or all strings."
        )
    try:
        return np.where(known, values, kind()).astype(kind)
    except OverflowError:
        raise ProbekitError(f"{name} holds a number past 64 bits. Pass it as a string.") from None


def _is_sized(given: Any) -> bool:
    is_scalar = isinstance(given, str | Mapping) or getattr(given, "ndim", 1) == 0
    return hasattr(given, "__len__") and not is_scalar


def _shape_of(given: Any) -> str:
    if hasattr(given, "shape"):
        return f"shape {list(given.shape)}"
    if not _is_sized(given):
        return f"type {type(given).__name__}"
    sizes = sorted({len(row) for row in given if _is_sized(row)})
    span = " to ".join(f"{size:,}" for size in dict.fromkeys(sizes[:1] + sizes[-1:]))
    return f"{len(given):,} entries" + (f" of length {span}" if sizes else "")
