"""Finds task files: the built-in ones by name, and the user's by path."""

import re
import tomllib
from pathlib import Path
from typing import Any

from probekit.errors import ProbekitError, unknown
from probekit.files import PathLike, as_path, read_text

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
    text = read_text(path, MAX_TASK_BYTES)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        line = re.search(r"line (\d+)", str(error))
        typed = text.split("\n")[int(line[1]) - 1] if line else ""
        hints = {
            "^```": "Remove the lines of backticks around it.",
            "[“”‘’]": "Use straight quotes.",
            r"\\": "Write a path with / or in single quotes.",
            r"=\s*-?\d+,\d": "Write decimals with a point.",
            r"=\s*-?\.\d": "Write a 0 before the point.",
            r"=\s*(True|False)": "Write true and false in lower case.",
            "\u00a0": "Replace the no-break space with a plain one.",
        }
        hint = next((h for found, h in hints.items() if re.search(found, typed)), "Correct it.")
        shown = f" The line is: {typed.strip()[:80]}\n" if typed else " "
        raise ProbekitError(f"{path} is not valid TOML: {error}.{shown}{hint}") from None
