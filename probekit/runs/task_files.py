"""Finds task files: the built-in ones by name, and the user's by path."""

from pathlib import Path
from typing import Any

from probekit.errors import ProbekitError, unknown
from probekit.files import PathLike, as_path, read_text
from probekit.formats import about_file, parse_toml

MAX_TASK_BYTES = 10_000_000


def builtin_tasks(kind: str = "") -> dict[str, Path]:
    """`kind` names a subfolder, such as "sweeps"."""
    package = Path(__file__).parents[1]
    folder = package / "tasks" if (package / "tasks").is_dir() else package.parent / "tasks"
    return {
        path.stem: path for path in sorted((folder / kind).glob("*.toml"), key=lambda p: p.stem)
    }


def find_task(source: PathLike, kind: str = "") -> Path:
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
    """runs/NAME, where NAME is that of the file, or of the folder that holds a task.toml."""
    path = Path(source).resolve()
    is_anonymous = path.name in ("task.toml", "sweep.toml")
    named = path.parent if is_anonymous else path
    return Path("runs") / named.name.removesuffix(".toml")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return parse_toml(read_text(path, MAX_TASK_BYTES))
    except ProbekitError as error:
        raise about_file(path, error) from None
