"""A process file as nested tables, whether it is JSON, TOML or .npz."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from probekit.errors import ProbekitError
from probekit.files import read_text
from probekit.formats import SPREADSHEETS, parse_json, parse_toml, read_npz

FORMAT = 1
SUFFIXES = (".json", ".toml", ".npz")
TABLE_SUFFIXES = (*SPREADSHEETS, ".csv", ".tsv")  # refused, but recognised as paths
# TOML is parsed in Python, many times slower than JSON.
MAX_TEXT_BYTES = {".json": 100_000_000, ".toml": 30_000_000}


def read_document(path: Path) -> dict[str, Any]:
    """Return the table that describes the process, without its format number."""
    if path.suffix.lower() in TABLE_SUFFIXES:
        raise ProbekitError(
            "This is a spreadsheet, and a process file is .json, .toml or .npz. Copy its matrices "
            "into one, as transition = [[0.9, 0.1], [0.3, 0.7]] and emission = [...]. If it holds "
            "sequences, pass it as data."
        )
    suffix = _suffix(path)
    if suffix == ".npz":
        document = _unflatten(read_npz(path))
    else:
        text = read_text(path, MAX_TEXT_BYTES[suffix])
        document = parse_json(text) if suffix == ".json" else parse_toml(text)
    if isinstance(document, dict) and isinstance(document.get("process"), dict):
        document = document["process"]  # a task file
    if not isinstance(document, dict):
        raise ProbekitError(
            "A process file holds named entries: transitions, or transition and emission."
        )
    document.pop("description", None)  # JSON has no comments
    version = document.pop("format", FORMAT)
    if str(version) not in (f"{FORMAT}", f"{FORMAT}.0"):
        raise ProbekitError(
            f"Its format is {version!r}, and this probekit reads format {FORMAT}. Upgrade probekit."
        )
    return document


def encode_document(document: dict[str, Any], path: Path) -> bytes:
    """Return the bytes of a file from which `read_document` gives `document` back exactly."""
    suffix, document = _suffix(path), {"format": FORMAT, **document}
    if suffix == ".npz":
        archive = io.BytesIO()
        np.savez_compressed(archive, **dict(_flatten(document)))
        return archive.getvalue()
    n_numbers = sum(np.size(value) for _, value in _flatten(document))
    if 4 * n_numbers <= MAX_TEXT_BYTES[suffix]:
        text = (
            _json(document) + "\n"
            if suffix == ".json"
            else tomli_w.dumps(json.loads(_json(document)))
        )
        if len(content := text.encode()) <= MAX_TEXT_BYTES[suffix]:
            return content
    raise ProbekitError(f"This process is too large to read back from {suffix}. Save it as .npz.")


def _suffix(path: Path) -> str:
    if path.suffix.lower() not in SUFFIXES:
        raise ProbekitError(f"{path} must end in .json, .toml or .npz to be a process file.")
    return path.suffix.lower()


def _is_tables(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def _flatten(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the nested entries under names like components.0.transitions."""
    for key, value in table.items():
        if _is_tables(value):
            for number, part in enumerate(value):
                yield from _flatten(part, f"{prefix}{key}.{number}.")
        else:
            yield prefix + key, value


def _unflatten(arrays: dict[str, np.ndarray], depth: int = 0) -> dict[str, Any]:
    table: dict[str, Any] = {}
    nested: dict[str, dict[str, dict[str, np.ndarray]]] = {}
    for name, array in arrays.items():
        if name.count(".") >= 2 and depth < 50:
            key, number, rest = name.split(".", 2)
            nested.setdefault(key, {}).setdefault(number, {})[rest] = array
        else:
            table[name] = array.tolist() if array.ndim == 0 or array.dtype.kind == "U" else array
    for key, parts in nested.items():
        if set(parts) != set(map(str, range(len(parts)))):
            raise ProbekitError(f"The arrays named {key}.N.* must be numbered from 0, with no gap.")
        table[key] = [_unflatten(parts[str(number)], depth + 1) for number in range(len(parts))]
    return table


def _json(value: Any, indent: str = "") -> str:
    """Write JSON with each row of a matrix on one line."""
    inner = indent + "  "
    if isinstance(value, dict):
        lines = [f'{inner}"{key}": {_json(item, inner)}' for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    is_array = isinstance(value, np.ndarray)
    if _is_tables(value) or (is_array and value.ndim > 1):
        return "[\n" + ",\n".join(inner + _json(item, inner) for item in value) + f"\n{indent}]"
    return json.dumps(value.tolist() if is_array else value, ensure_ascii=False)
