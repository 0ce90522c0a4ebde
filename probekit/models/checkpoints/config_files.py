"""Config files: where training scripts leave them, and what they hold as plain values."""

import re
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any

from probekit.errors import ProbekitError
from probekit.files import read_text
from probekit.formats import about_file, parse_json, parse_toml, parse_yaml
from probekit.models.checkpoints.folders import STEP_FOLDER

MAX_CONFIG_BYTES = 10_000_000

_PARSERS = {".json": parse_json, ".toml": parse_toml, ".yaml": parse_yaml, ".yml": parse_yaml}
_NAMES = ("hooked_model_config", "model_config", "config", "cfg", "train_config", "hparams")
_DEPTH = 8
_REFERENCE = re.compile(r"\$\{([\w.]+)\}")


def config_files_beside(checkpoint: Path) -> list[Path]:
    """The files that may hold its config, the likeliest first."""
    stem, folder = checkpoint.stem, checkpoint.parent
    places = [folder]
    while (name := places[-1].absolute().name) == "checkpoints" or STEP_FOLDER.fullmatch(name):
        places.append((places[-1] if places[-1].name else places[-1].absolute()).parent)
    stems = [folder / name for name in (stem, f"{stem}_config", f"{stem}.config")]
    stems += [place / name for place in places for name in (*_NAMES, ".hydra/config")]
    files = [Path(f"{start}{suffix}") for start in stems for suffix in _PARSERS]
    # YAML is last, since loggers write their own beside the config that the script saved.
    return sorted(filter(Path.is_file, files), key=lambda f: _PARSERS[f.suffix] is parse_yaml)


def read_config_file(path: Path) -> Any:
    """The contents of a JSON, TOML or YAML file, without wandb's and Hydra's indirection."""
    parse = _PARSERS.get(path.suffix.lower(), parse_json)
    try:
        root = parse(read_text(path, MAX_CONFIG_BYTES))
    except ProbekitError as error:
        raise about_file(path, error) from error
    return _plain(root, root, {}, _DEPTH)


def _plain(value: Any, root: Any, done: dict[int, Any], depth: int) -> Any:
    """`done` holds each table once, however many YAML aliases lead to it."""
    if not depth:
        return value
    if isinstance(value, str) and (reference := _REFERENCE.fullmatch(value)):  # Hydra's ${a.b}
        with suppress(KeyError, TypeError):
            target = root
            for key in reference[1].split("."):
                target = target[key]
            return _plain(target, root, done, depth - 1)
    match value:
        case [{"args": ["f8", *_]}, bytes(data)] if len(data) == 8:  # yaml.dump's NumPy float
            return struct.unpack("<d", data)[0]
    if not isinstance(value, dict):
        return value
    if value.keys() - {"desc"} == {"value"}:  # wandb's layout
        return _plain(value["value"], root, done, depth - 1)
    if id(value) not in done:
        done[id(value)] = {key: _plain(item, root, done, depth - 1) for key, item in value.items()}
    return done[id(value)]
