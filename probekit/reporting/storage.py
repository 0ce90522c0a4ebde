"""Stores results whole, as plain data in one .npz file, and builds them again from it.

The file has a member for each section, which holds that result as JSON, and a member for each
array. JSON's own values stand for themselves, and any other value is `{tag: content}`. An object
is tagged with its name in `KINDS`, so a file can name no other class, and nothing is unpickled.
"""

import dataclasses
import hashlib
import io
import json
from collections.abc import Mapping
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
import pandas as pd

from probekit.errors import ProbekitError, notify
from probekit.reporting.kinds import BUILD_PROCESS, KINDS, PROCESS

# Raise it, and add a migration, to rename or remove a stored field or to change its meaning. A new
# field that has a default needs neither.
FORMAT = 1
STORED_FILE = "stored-results.npz"
# As a field's metadata, it keeps the field out of the file. The field reopens with its default.
NOT_STORED = {"stored": False}

_NAMES = {place: name for name, place in KINDS.items()}


class _NotPlain(Exception):
    """A result holds something that has no stored form."""


def stored_bytes(results: Mapping[str, Any]) -> bytes:
    """Return the content of the file. A result of a class that `KINDS` lacks is left out."""
    members: dict[str, Any] = {"format": FORMAT}
    for section, result in results.items():
        if _place(type(result)) not in _NAMES:
            continue
        encoder = _Encoder()
        try:
            text = json.dumps(encoder.encode(result), separators=(",", ":"))
        except _NotPlain as error:
            notify(
                f"The result {section!r} holds a {error}, which cannot be stored. Its report is "
                "saved, and load_result will give what the report holds."
            )
            continue
        members |= {f"section.{section}": np.frombuffer(text.encode(), np.uint8), **encoder.arrays}
    file = io.BytesIO()
    np.savez_compressed(file, **members)
    return file.getvalue()


def read_stored(path: Path, section: str) -> Any:
    """Return the result of a section, or None if the file does not have it."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as members:
            if (version := int(members["format"])) > FORMAT:
                raise _LaterRelease(f"has format {version}")
            if f"section.{section}" not in members:
                return None
            tree = members[f"section.{section}"].tobytes()
            return json.loads(tree, object_hook=_Decoder(members).decode)
    except _LaterRelease as error:
        raise ProbekitError(
            f"{path} {error}, which this probekit does not know. Upgrade probekit."
        ) from None
    except ImportError:
        raise
    except Exception as error:  # zipfile, zlib, NumPy and pandas each raise kinds of their own
        raise ProbekitError(
            f"{path} is damaged: it is cut short, or not as probekit wrote it. Copy it again, or "
            "delete it to open what results.json and the figures hold."
        ) from error


class _LaterRelease(Exception):
    """A file holds something that this release does not know."""


def _place(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


class _Encoder:
    """Turns a value into JSON's types, and collects its arrays by member name."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}

    def encode(self, value: Any) -> Any:
        if isinstance(value, np.generic):  # before float and str, of which some are subclasses
            return {"scalar": [value.dtype.str, self.encode(value.item())]}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if value is pd.NA:
            return {"missing": None}
        if isinstance(value, list):
            return [self.encode(item) for item in value]
        if type(value) is tuple:
            return {"tuple": self.encode(list(value))}
        if isinstance(value, Mapping):
            return {"dict": [self.encode([key, item]) for key, item in value.items()]}
        if isinstance(value, np.ndarray):
            return self._array(value)
        if isinstance(value, pd.Index):
            return self._index(value)
        if isinstance(value, pd.Series):
            return {
                "series": [self.encode(value.name), self._index(value.index), *self._column(value)]
            }
        if isinstance(value, pd.DataFrame):
            columns = [self._column(cells) for _, cells in value.items()]
            return {"table": [self._index(value.index), self._index(value.columns), columns]}
        return self._object(value)

    def _array(self, array: np.ndarray) -> dict[str, Any]:
        if array.dtype.hasobject:
            return {"objects": [array.shape, self.encode(array.ravel().tolist())]}
        # The first bytes of all its numbers come first, and so on, since that compresses better.
        planes = np.frombuffer(array.tobytes(), np.uint8).reshape(-1, array.itemsize).T.copy()
        # It is named by its content, so that an array which many results share is stored once.
        name = f"array.{array.itemsize}.{hashlib.sha256(planes.tobytes()).hexdigest()[:24]}"
        self.arrays[name] = planes
        return {"array": [name, array.dtype.str, array.shape]}

    def _column(self, cells: pd.Series | pd.Index) -> list[Any]:
        return [str(cells.dtype), self.encode(cells.tolist())]

    def _index(self, index: pd.Index) -> dict[str, Any]:
        if isinstance(index, pd.RangeIndex):
            return {"range": [self.encode(index.name), index.start, index.stop, index.step]}
        if isinstance(index, pd.MultiIndex):
            levels = map(index.get_level_values, range(index.nlevels))
            return {"levels": [self._index(level) for level in levels]}
        return {"index": [self.encode(index.name), *self._column(index)]}

    def _object(self, value: Any) -> dict[str, Any]:
        if PROCESS in map(_place, type(value).__mro__):
            try:
                return {"process": self.encode(value._document())}
            except ProbekitError:  # a process of the user's own class has no file format
                raise _NotPlain(type(value).__name__) from None
        if _place(type(value)) not in _NAMES:
            raise _NotPlain(type(value).__name__)
        if dataclasses.is_dataclass(value):
            kept = (f for f in dataclasses.fields(value) if f.init and f.metadata != NOT_STORED)
            state = {field.name: getattr(value, field.name) for field in kept}
        else:
            state = vars(value)  # a fitted readout, as scikit-learn keeps it
        return {"object": [_NAMES[_place(type(value))], self.encode(state)]}


class _Decoder:
    """Turns each `{tag: content}` back into its value. The JSON parser calls it innermost first."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.arrays = arrays

    def decode(self, tagged: dict[str, Any]) -> Any:
        ((tag, content),) = tagged.items()
        match tag, content:
            case "scalar", [dtype, number]:
                return np.dtype(dtype).type(number)
            case "missing", None:
                return pd.NA
            case "tuple", items:
                return tuple(items)
            case "dict", pairs:
                return dict(pairs)
            case "array", [name, dtype, shape]:
                return np.frombuffer(bytearray(self.arrays[name].T.tobytes()), dtype).reshape(shape)
            case "objects", [shape, items]:
                return np.fromiter(items, object).reshape(shape)
            case "range", [name, start, stop, step]:
                return pd.RangeIndex(start, stop, step, name=name)
            case "levels", levels:
                return pd.MultiIndex.from_arrays(levels)
            case "index", [name, dtype, keys]:
                return pd.Index(keys, dtype, name=name, tupleize_cols=False)
            case "series", [name, index, dtype, cells]:
                return pd.Series(cells, index, dtype, name)
            case "table", [index, headings, columns]:
                series = [pd.Series(cells, dtype=dtype) for dtype, cells in columns]
                table = pd.DataFrame(dict(enumerate(series)), pd.RangeIndex(len(index)))
                return table.set_axis(index).set_axis(headings, axis="columns")
            case "process", document:
                return resolve_name(BUILD_PROCESS)(document)
            case "object", [kind, state]:
                return _built(kind, state)
        raise _LaterRelease(f"holds a value of the form {tag!r}")


def _built(kind: str, state: dict[str, Any]) -> Any:
    if kind not in KINDS:
        raise _LaterRelease(f"holds a {kind!r}")
    cls = resolve_name(KINDS[kind])
    if not dataclasses.is_dataclass(cls):
        readout = cls()
        vars(readout).update(state)
        return readout
    if extra := state.keys() - {field.name for field in dataclasses.fields(cls)}:
        raise _LaterRelease(f"holds a {kind!r} with the field {min(extra)!r}")
    return cls(**state)  # type: ignore[operator]
