"""Writes and reads results.json, which holds the figures of results for other tools to read."""

import json
import math
import platform
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from typing import Any

import numpy as np
import pandas as pd

from probekit.errors import ProbekitError
from probekit.files import PathLike, as_path, read_file

FORMAT = 1
RESULTS_FILE = "results.json"
_LIBRARIES = ("belief-probekit", "numpy", "scipy", "scikit-learn", "torch", "transformer-lens")


def results_json(sections: Mapping[str, Any]) -> str:
    record = {"format": FORMAT, **sections, "versions": _versions()}
    return json.dumps(plain(record), indent=1, allow_nan=False) + "\n"


def read_results(folder: PathLike) -> dict[str, Any]:
    path = as_path(folder) / RESULTS_FILE
    content = read_file(path, 2**30)
    try:
        record = dict(json.loads(content))
        version = int(record["format"])
    except (ValueError, TypeError, KeyError, RecursionError):
        record, version = {}, FORMAT
    if version > FORMAT:
        raise ProbekitError(f"{path} has format {version}. Upgrade probekit.")
    sections = sections_of(record).values()
    if not sections or not all(map(_is_printable, sections)):
        raise ProbekitError(
            f"{path} is damaged: it is cut short, or not as probekit wrote it. Delete it, and run "
            "the same command again. Training is kept."
        )
    return record


def sections_of(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return the results in a results.json by their keys, the leading one first."""
    return {key: part for key, part in record.items() if key not in ("format", "versions")}


def _is_printable(section: Any) -> bool:
    with suppress(TypeError, KeyError, ValueError):
        shown_table(section)
        return isinstance(section["summary"], str) and isinstance(section["warnings"], list)
    return False


def shown_table(section: Mapping[str, Any]) -> pd.DataFrame:
    """Return the table that a section of results.json prints."""
    shown = section["shown_table"]
    return pd.DataFrame(shown["data"], shown["index"], shown["columns"], dtype=object)


def table_record(table: pd.DataFrame) -> dict[str, Any]:
    """Return a table in a form for JSON that keeps the order of its lines and columns."""
    labels = {"index": map(_key, table.index), "columns": map(_key, table.columns)}
    return {axis: list(names) for axis, names in labels.items()} | {
        "data": table.astype(object).values
    }


def plain(value: Any) -> Any:
    """Convert to JSON's types. A table becomes {row: {column: cell}}, and a missing value null."""
    if isinstance(value, pd.DataFrame):
        return plain(value.astype(object).to_dict(orient="index"))
    if isinstance(value, Mapping | pd.Series):
        return {_key(key): plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if value is pd.NA or (isinstance(value, float) and not math.isfinite(value)):
        return None
    return value


def _key(key: object) -> str:
    return "/".join(map(str, key)) if isinstance(key, tuple) else str(key)


def _versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {"python": platform.python_version()}
    for library in _LIBRARIES:
        try:
            versions[library] = metadata.version(library)
        except metadata.PackageNotFoundError:
            versions[library] = None
    return versions
