"""results.json."""

import json
import math
import platform
from collections.abc import Mapping
from importlib import metadata
from typing import Any

import numpy as np
import pandas as pd

FORMAT = 1
_LIBRARIES = ("belief-probekit", "numpy", "scipy", "scikit-learn", "torch", "transformer-lens")


def results_json(sections: Mapping[str, Any]) -> str:
    record = {"format": FORMAT, **sections, "versions": _versions()}
    return json.dumps(plain(record), indent=1, allow_nan=False) + "\n"


def plain(value: Any) -> Any:
    """`value` in JSON's types. A table becomes {row: {column: cell}}; missing becomes null."""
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
