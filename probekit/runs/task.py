"""Task files: read, overridden, checked and resolved before anything runs."""

import copy
from collections.abc import Iterable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from probekit import migrations
from probekit.errors import ProbekitError, require_int, unknown
from probekit.files import PathLike
from probekit.formats import parse_toml
from probekit.runs.analysis_table import ANALYSES
from probekit.runs.inputs import with_paths
from probekit.runs.stage import SECTIONS, absolute
from probekit.runs.stages.analysis import AnalysisStage
from probekit.runs.task_files import find_task, read_toml

FORMAT = 1
Task = dict[str, Any]


def stage(section: str) -> Any:
    """What serves a section. It is imported when needed, since most of them import torch."""
    if section in ANALYSES and ANALYSES[section].stage is None:
        return AnalysisStage(section)
    module = ANALYSES[section].stage if section in ANALYSES else section
    return import_module(f"probekit.runs.stages.{module}")


def read_task(source: PathLike, overrides: Mapping[str, Any] | None = None) -> Task:
    """A built-in task by name, or a TOML file, with `overrides` such as {"train.steps": 200}."""
    path = find_task(source)
    return resolve_task(overridden(read_toml(path), anchored(overrides or {}, Path())), path.parent)


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """`key=value` pairs. A value is read as TOML, or else as a bare string."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals and text):
            raise ProbekitError(f"--set takes key=value, such as train.steps=200: {assignment!r}.")
        try:
            overrides[key] = parse_toml(f"value = {text}")["value"]
        except ProbekitError:
            overrides[key] = {"True": True, "False": False}.get(text, _number_or_text(text))
    return overrides


def anchored(overrides: Mapping[str, Any], base: Path) -> dict[str, Any]:
    """`overrides` with their paths made absolute, since they are not relative to the task file."""

    def anchor(key: str, value: Any) -> Any:
        is_file = isinstance(value, str) and value.lower().endswith((".json", ".toml", ".npz"))
        key = "path" if key == "process" and is_file else key
        return with_paths(value, lambda path: absolute(path, base), key)

    return {key: anchor(key, value) for key, value in overrides.items()}


def overridden(task: Mapping[str, Any], overrides: Mapping[str, Any]) -> Task:
    """A copy with dotted keys set. A number in a key indexes a list."""
    changed = copy.deepcopy(dict(task))
    for dotted, value in overrides.items():
        holder: Any = changed
        *parents, last = dotted.split(".")
        try:
            for key in parents:
                holder = (
                    holder[int(key)] if isinstance(holder, list) else holder.setdefault(key, {})
                )
            holder[int(last) if isinstance(holder, list) else last] = copy.deepcopy(value)
        except (AttributeError, TypeError, ValueError, IndexError):
            raise ProbekitError(f"Cannot set {dotted}: the task has no such place.") from None
    return changed


def resolve_task(task: Mapping[str, Any], base: Path) -> Task:
    """The task with every key checked, its defaults filled in and its paths absolute."""
    require_format(task)
    task = migrations.task(task)
    if task.keys() & {"grid", "together"}:
        raise ProbekitError("This file has a grid, so it is a sweep. Run it with `probekit sweep`.")
    resolved: Task = {
        "format": FORMAT,
        "description": str(task.get("description", "")),
        "seed": require_int("seed", task.get("seed", 0), 0, 2**63 - 1),
    }
    sections = {key: value for key, value in task.items() if key not in resolved}
    for section, options in sections.items():
        if section not in SECTIONS:
            raise unknown("task key", section, [*resolved, *SECTIONS])
        if not isinstance(options, Mapping) and (
            section != "process" or not isinstance(options, str)
        ):
            raise ProbekitError(f"{section} must be a section, begun by the line [{section}].")
    if not sections.keys() & {"train", "fit_hmm", "process", *ANALYSES}:
        raise ProbekitError("This task has nothing in it. `probekit tasks mess3` shows an example.")
    for section, options in sections.items():
        resolved[section] = stage(section).resolve(copy.deepcopy(options), base)
    return resolved


def require_format(document: Mapping[str, Any]) -> None:
    if document.get("format", FORMAT) != FORMAT:
        raise ProbekitError(
            f"This file has format {document['format']!r}, and this probekit reads format "
            f"{FORMAT}. Upgrade probekit."
        )


def _number_or_text(text: str) -> float | str:
    try:
        return float(text)  # TOML has no .5
    except ValueError:
        return text
