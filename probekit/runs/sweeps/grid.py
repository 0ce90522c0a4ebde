"""Sweep files: a base task and a grid over its keys, laid out as cells."""

import hashlib
import itertools
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from probekit.errors import ProbekitError, require_choice
from probekit.files import PathLike
from probekit.runs.stage import SECTIONS, absolute
from probekit.runs.task import (
    FORMAT,
    Task,
    anchored,
    builtin_tasks,
    find_task,
    overridden,
    read_toml,
    require_format,
    resolve_task,
)

MAX_CELLS = 10_000
SETTING = "setting"  # the key whose values are the names under [settings]
_LONGEST_NAME = 100
_TYPES: dict[str, tuple[type, str]] = {
    "format": (object, ""),
    "description": (str, "text in quotes"),
    "task": (str, "a built-in task's name, or a TOML file, in quotes"),
    "without": (list, 'a list of sections, such as ["checkpoints"]'),
    "highest": (str, 'a column of the table, such as "probe.gain"'),
    "lowest": (str, 'a column of the table, such as "train.kl"'),
    "set": (dict, "a section, begun by the line [set]"),
    "grid": (dict, "a section, begun by the line [grid]"),
    "settings": (dict, "sections, each begun by a line such as [settings.GRU]"),
    "together": (list, "a section, begun by the line [[together]]"),
}

Axis = dict[str, list[Any]]  # keys that take their first values together, then their second, ...


@dataclass(frozen=True, eq=False)
class Cell:
    """One run of a sweep: its folder's name, its value of each key that varies, and its task."""

    name: str
    values: dict[str, Any]
    task: Task

    def folder_in(self, sweep_folder: Path) -> Path:
        return sweep_folder / "cells" / self.name


@dataclass(frozen=True, eq=False)
class Plan:
    """The cells of a sweep, and the content of a sweep file that gives them from any folder."""

    cells: list[Cell]
    document: dict[str, Any]

    @property
    def keys(self) -> list[str]:
        return list(self.cells[0].values)


def read_plan(
    source: PathLike,
    grid: Mapping[str, Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Plan:
    """The cells of a sweep file or, given a `grid`, of that grid over the task `source`."""
    for name, given in (("grid", grid), ("overrides", overrides)):
        if not isinstance(given, Mapping | None):
            raise ProbekitError(f"{name} must be a dict from task keys, got {given!r:.60}.")
    if grid is None:
        path = find_task(source, "sweeps")
        document, base = read_toml(path), path.parent
    else:
        task = source if source in builtin_tasks() else str(find_task(source).absolute())
        document, base = {"task": task, "grid": _as_toml(grid)}, Path()
        document["settings"] = document["grid"].pop("settings", {})
    _check_keys(document)
    fixed = anchored(_dotted(document.pop("set", {})), base)
    axes = [{key: values} for key, values in _dotted(document.pop("grid", {})).items()]
    axes = [_checked(axis, base) for axis in (*map(_dotted, document.pop("together", [])), *axes)]
    named = _named_settings(document.pop("settings", {}), base)
    axes = [{SETTING: list(named)}, *axes] if named else axes
    for changes in named.values() or [{}]:
        _refuse_repeats([*fixed, *changes, *(key for axis in axes for key in axis)])
    for key, value in _as_toml(overrides or {}).items():
        axes = _override(key, value, fixed, axes)
        for changes in named.values():
            changes.pop(key.removeprefix("grid."), None)
    _check_size(axes)

    if document["task"] not in builtin_tasks():
        is_name = (
            re.fullmatch(r"[\w-]+", document["task"]) and not (base / document["task"]).exists()
        )
        document["task"] = document["task"] if is_name else absolute(document["task"], base)
    task_file = find_task(document["task"])
    whole, without = read_toml(task_file), document.get("without", [])
    kept = {key: value for key, value in whole.items() if key not in without}
    cells = [_cell(values, kept, fixed, named, task_file.parent) for values in _combinations(axes)]
    _refuse_twins(cells)
    single = {key: values for axis in axes if len(axis) == 1 for key, values in axis.items()}
    sections = {
        "set": fixed,
        "settings": {name: named[name] for name in single.pop(SETTING, [])},
        "grid": single,
        "together": [axis for axis in axes if len(axis) > 1],
    }
    return Plan(cells, {"format": FORMAT} | document | {k: v for k, v in sections.items() if v})


def label(value: Any) -> Any:
    """A value of the grid as it stands in a table."""
    return json.dumps(value, default=str) if isinstance(value, list | dict) else value


def described(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} = {label(value)!s:.80}" for key, value in values.items())


def is_seed(key: str) -> bool:
    return key.rpartition(".")[2] == "seed"


@contextmanager
def about_cell(values: Mapping[str, Any]) -> Iterator[None]:
    """Say which cell a mistake is in."""
    try:
        yield
    except ProbekitError as error:
        raise ProbekitError(f"In the cell with {described(values)}: {error}") from error


def _check_keys(document: dict[str, Any]) -> None:
    require_format(document)
    if "task" not in document:
        raise ProbekitError(
            'A sweep file names its base task above every section, as in task = "mess3". '
            "`probekit tasks mess3-parameters` shows an example; a task runs with `probekit run`."
        )
    if isinstance(document.get("together"), dict):
        document["together"] = [document["together"]]
    for key, value in document.items():
        if key in (*SECTIONS, "seed"):
            raise ProbekitError(
                f"In a sweep file, put {key} under [grid] to vary it, or under [set] to fix it."
            )
        require_choice("sweep key", key, _TYPES)
        kind, expected = _TYPES[key]
        fits = isinstance(value, kind)
        if not fits or (key == "together" and not all(isinstance(axis, dict) for axis in value)):
            raise ProbekitError(f"{key} must be {expected}, got {value!r:.60}.")
    if "highest" in document and "lowest" in document:
        raise ProbekitError("Rank the cells by highest or by lowest, not by both.")
    for section in document.get("without", []):
        require_choice("section to leave out", section, SECTIONS)


def _as_toml(value: Any) -> Any:
    """Convert what Python users write, such as ranges and arrays, to TOML's types."""
    if isinstance(value, Mapping):
        return {str(key): _as_toml(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return _as_toml(value.tolist())
    if isinstance(value, list | tuple | range):
        if len(value) > 100 * MAX_CELLS:
            raise _too_many(len(value))
        return [_as_toml(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not isinstance(value, bool | int | float | str):
        raise ProbekitError(
            f"A task cannot hold {value!r:.60}. Use numbers, strings, booleans, lists and dicts."
        )
    return value


def _dotted(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested tables to dotted keys, since TOML reads `train.steps = ...` as nested."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        is_table = isinstance(value, dict) and value
        found = _dotted(value, f"{prefix}{key}.") if is_table else {prefix + key: value}
        _refuse_repeats([*flat, *found])
        flat |= found
    return flat


def _named_settings(settings: Mapping[str, Any], base: Path) -> dict[str, dict[str, Any]]:
    for name, changes in settings.items():
        if not isinstance(changes, dict) or name in SECTIONS:
            raise ProbekitError(
                f"{name} is not a setting's name with its keys under it. Begin each setting with a "
                'line such as [settings.GRU], and follow it with lines such as model.kind = "gru".'
            )
    return {name: anchored(_dotted(changes), base) for name, changes in settings.items()}


def _checked(axis: Axis, base: Path) -> Axis:
    for key, values in axis.items():
        if not isinstance(values, list) or not values:
            raise ProbekitError(
                f"{key} needs a list of one value or more to vary over, got {values!r:.60}. To fix "
                "it for every cell, put it under [set]."
            )
        if len(values) > MAX_CELLS:
            raise _too_many(len(values))
    if len({len(values) for values in axis.values()}) != 1:
        lengths = ", ".join(f"{key} has {len(values)}" for key, values in axis.items())
        raise ProbekitError(
            f"Keys that vary together need as many values each: {lengths or 'none'}."
        )
    return {key: [anchored({key: v}, base)[key] for v in values] for key, values in axis.items()}


def _refuse_repeats(keys: list[str]) -> None:
    if len(set(keys)) < len(keys):
        repeated = next(key for key in keys if keys.count(key) > 1)
        raise ProbekitError(f"The sweep gives {repeated} twice. Keep one.")


def _override(key: str, value: Any, fixed: dict[str, Any], axes: list[Axis]) -> list[Axis]:
    """Apply one override, and return the new axes. `grid.KEY` varies a key, and `KEY` fixes it."""
    name = key.removeprefix("grid.")
    fixed.pop(name, None)
    new = [] if name == key else [_checked({name: value}, Path())]
    if not new:
        fixed |= anchored({name: value}, Path())
    place = next((i for i, axis in enumerate(axes) if name in axis), len(axes))
    axes = [{k: values for k, values in axis.items() if k != name} for axis in axes]
    return [axis for axis in (*axes[:place], *new, *axes[place:]) if axis]


def _check_size(axes: list[Axis]) -> None:
    if not axes:
        raise ProbekitError(
            "This sweep varies nothing. Add a [grid] section, with a line such as seed = [0, 1, 2]."
        )
    size = math.prod(len(next(iter(axis.values()))) for axis in axes)
    if size > MAX_CELLS:
        raise _too_many(size)


def _too_many(size: int) -> ProbekitError:
    count = f"{size:,}" if size < 10**15 else "more than 10¹⁵"
    return ProbekitError(
        f"This grid has {count} cells, past the limit of {MAX_CELLS:,}. Use fewer values, vary "
        "some keys together, or split it into several sweeps."
    )


def _combinations(axes: list[Axis]) -> Iterator[dict[str, Any]]:
    """Yield each cell's values. Seeds vary fastest, so that a setting's cells stand together."""
    steps = [
        [dict(zip(axis, values, strict=True)) for values in zip(*axis.values(), strict=True)]
        for axis in sorted(axes, key=lambda axis: all(map(is_seed, axis)))
    ]
    for parts in itertools.product(*steps):
        yield {key: value for part in parts for key, value in part.items()}


def _cell(
    values: dict[str, Any], task: Task, fixed: dict[str, Any], named: dict[str, Any], base: Path
) -> Cell:
    with about_cell(values):
        given = fixed | values
        if named and SETTING in values:
            require_choice("setting", values[SETTING], named)
            given = named[given.pop(SETTING)] | given
        changes = sorted(given.items(), key=lambda item: item[0].count("."))  # wholes first
        return Cell(_name(values), values, resolve_task(overridden(task, dict(changes)), base))


def _name(values: Mapping[str, Any]) -> str:
    """Name a cell by its values alone, so that a grid can grow around its finished cells."""
    parts = [(key.rpartition(".")[2], str(label(values[key]))) for key in sorted(values)]
    whole = ",".join(f"{key}={value}" for key, value in parts)
    short = ",".join(f"{key}={value.rpartition('/')[2]}" for key, value in parts)
    name = re.sub(r"[^\w.,=+-]+", "_", short, flags=re.ASCII)[:_LONGEST_NAME].strip(".")
    return name if name == whole else f"{name}-{hashlib.sha256(whole.encode()).hexdigest()[:8]}"


def _refuse_twins(cells: list[Cell]) -> None:
    """Refuse the same run twice, which would count as two seeds that agree."""
    seen: dict[str, Cell] = {}
    for cell in cells:
        for mark in (cell.name.lower(), json.dumps(cell.task, sort_keys=True, default=str)):
            if (twin := seen.setdefault(mark, cell)) is not cell:
                raise ProbekitError(
                    f"Two cells are the same: ({described(twin.values)}) and "
                    f"({described(cell.values)}). Remove the repeated value."
                )
