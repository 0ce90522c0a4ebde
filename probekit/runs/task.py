"""Task files: found, read, overridden, checked and resolved before anything runs."""

import copy
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from probekit import migrations
from probekit.errors import ProbekitError, require_int, unknown
from probekit.files import PathLike, as_path, read_text
from probekit.formats import about_file, parse_toml
from probekit.runs.analysis_table import ANALYSES
from probekit.runs.inputs import with_paths
from probekit.runs.stage import SECTIONS, WITH_RESULTS, absolute
from probekit.runs.stages.analysis import AnalysisStage

FORMAT = 1
MAX_TASK_BYTES = 10_000_000
Task = dict[str, Any]


def stage(section: str) -> Any:
    """The stage that serves a section. It is imported when needed, since most import torch."""
    if section in ANALYSES and ANALYSES[section].reads not in ("models", "activations"):
        return AnalysisStage(section)
    return import_module(f"probekit.runs.stages.{section}")


def builtin_tasks(kind: str = "") -> dict[str, Path]:
    """The files of the built-in tasks by name, or those in a subfolder `kind` such as "sweeps"."""
    package = Path(__file__).parents[1]
    folder = package / "tasks" if (package / "tasks").is_dir() else package.parent / "tasks"
    return {
        path.stem: path for path in sorted((folder / kind).glob("*.toml"), key=lambda p: p.stem)
    }


def find_task(source: PathLike, kind: str = "") -> Path:
    """The file that a built-in name, a path or a run's folder stands for."""
    builtin, path = builtin_tasks(kind), as_path(source)
    if isinstance(source, str) and source in builtin:
        return builtin[source]
    noun = kind.removesuffix("s") or "task"
    if (path / f"{noun}.toml").is_file():
        return path / f"{noun}.toml"
    if path.is_file() or path.suffix or len(path.parts) > 1:
        return path
    if source in builtin_tasks("" if kind else "sweeps"):
        verb = "run" if kind else "sweep"
        raise ProbekitError(f"{source} is not a {noun}. Use: probekit {verb} {source}")
    raise unknown(noun, str(source), builtin)


def default_folder(source: PathLike) -> Path:
    """The folder runs/NAME, named after the file, or after the folder that holds a task.toml."""
    path = Path(source).resolve()
    is_anonymous = path.name in ("task.toml", "sweep.toml")
    named = path.parent if is_anonymous else path
    return Path("runs") / named.name.removesuffix(".toml")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return parse_toml(read_text(path, MAX_TASK_BYTES))
    except ProbekitError as error:
        raise about_file(path, error) from None


def read_task(source: PathLike, overrides: Mapping[str, Any] | None = None) -> Task:
    """Read a built-in task by name, or a TOML file, with `overrides` like {"seed": 1}."""
    path = find_task(source)
    return resolve_task(overridden(read_toml(path), anchored(overrides or {}, Path())), path.parent)


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Read the `key=value` pairs of --set."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals and text):
            raise ProbekitError(f"--set takes key=value, such as train.steps=200: {assignment!r}.")
        overrides[key] = parse_value(text)
    return overrides


def parse_value(text: str) -> Any:
    """Read a value from the command line as TOML, or else as a bare string."""
    with suppress(ProbekitError):
        return parse_toml(f"value = {text}")["value"]
    with suppress(ValueError):
        return float(text)  # TOML has no .5
    return {"True": True, "False": False}.get(text, text)


def anchored(overrides: Mapping[str, Any], base: Path) -> dict[str, Any]:
    """`overrides` with their paths made absolute, since they are not relative to the task file."""

    def anchor(key: str, value: Any) -> Any:
        is_file = isinstance(value, str) and value.lower().endswith((".json", ".toml", ".npz"))
        key = "path" if key == "process" and is_file else key
        return with_paths(value, lambda path: absolute(path, base), key)

    return {key: anchor(key, value) for key, value in overrides.items()}


def overridden(task: Mapping[str, Any], overrides: Mapping[str, Any]) -> Task:
    """A copy of the task with each dotted key set. A number in a key indexes a list."""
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
    if not sections.keys() & {"process", *WITH_RESULTS}:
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
