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


@dataclass(frozen=True, eq=False)
class Labels:
    """One label for each position of the user's sequences, laid end to end."""

    values: np.ndarray  # [cells] or [cells, k]
    known: np.ndarray  # the same shape; false where a label is missing

    @property
    def are_floats(self) -> bool:
        return self.values.dtype.kind == "f"

    @property
    def present(self) -> np.ndarray:
        """[cells]"""
        return np.asarray(self.known.reshape(len(self.known), -1).any(axis=1))

    def __getitem__(self, index: Any) -> Labels:
        return Labels(self.values[index], self.known[index])


def named_labels(labels: Any) -> dict[str, Any]:
    if not isinstance(labels, Mapping | pd.DataFrame):
        return {"labels": labels}
    named = {str(name): labels[name] for name in labels}
    if not named:
        raise ProbekitError("labels is empty. Give at least one.")
    return named


def read_labels(name: str, given: Any, lengths: Ints, per_row: bool) -> Labels:
    """`lengths` are the sequences'. With `per_row` there are no sequences, only rows."""
    cells = _cells(given, lengths, per_row)
    if cells is None or cells.ndim > 2 or 0 in cells.shape:
        n, longest = len(lengths), int(lengths.max())
        wanted = (
            f"There are {n:,} rows, so it must be [{n}] or [{n}, k]."
            if per_row
            else f"There are {n:,} sequences of up to {longest:,} tokens, so it must be "
            f"[{n}, {longest}] or [{n}, {longest}, k], or a list with one label for each token."
        )
        raise ProbekitError(f"{name} has {_shape_of(given)}. {wanted}")
    known = ~np.ma.getmaskarray(cells) & ~pd.isna(np.ma.getdata(cells))
    values = np.ma.getdata(cells)
    if values.dtype == object:
        values = _typed(name, values, known)
    if values.dtype.kind not in "biufUS":
        raise ProbekitError(f"{name} must be numbers, booleans or strings, not {values.dtype}.")
    return Labels(values, known & (values != IGNORED) if values.dtype.kind == "i" else known)


def _cells(given: Any, lengths: Ints, per_row: bool) -> np.ndarray | None:
    if isinstance(given, str) or not hasattr(given, "__len__") or _shape_of(given) == "shape []":
        return None
    if len(given) != len(lengths):
        return None
    if per_row:
        return _array(given)
    if getattr(given, "ndim", 1) > 1 and given.shape[1] == lengths.max():
        return _array(given)[np.arange(lengths.max()) < lengths[:, None]]
    rows = [_array(list(row) if isinstance(row, str) else row) for row in given]
    fits = all(
        row.ndim and len(row) in (length, lengths.max())
        for row, length in zip(rows, lengths, strict=True)
    )
    rows = [row[:length] for row, length in zip(rows, lengths, strict=True) if fits and length]
    return np.ma.concatenate(rows) if len({row.shape[1:] for row in rows}) == 1 else None


def _array(values: Any) -> np.ndarray:
    if isinstance(values, np.ma.MaskedArray):
        return values
    if isinstance(values, pd.Series) and not isinstance(values.dtype, np.dtype):
        return values.to_numpy(object)  # nullable integers would otherwise become floats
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
    return np.where(known, values, kind()).astype(kind)


def _shape_of(given: Any) -> str:
    if hasattr(given, "shape"):
        return f"shape {list(given.shape)}"
    if isinstance(given, str) or not hasattr(given, "__len__"):
        return f"type {type(given).__name__}"
    sizes = sorted({len(row) for row in given if hasattr(row, "__len__")})
    span = " to ".join(f"{size:,}" for size in dict.fromkeys(sizes[:1] + sizes[-1:]))
    return f"{len(given):,} entries" + (f" of length {span}" if sizes else "")
