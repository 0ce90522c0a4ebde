"""Config files: where training scripts leave them, and what they hold as plain values."""

import re
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any

from probekit.errors import ProbekitError
from probekit.files import read_text
from probekit.formats import about_file, parse_json, parse_toml, parse_yaml

MAX_CONFIG_BYTES = 10_000_000

_PARSERS = {".json": parse_json, ".toml": parse_toml, ".yaml": parse_yaml, ".yml": parse_yaml}
_NAMES = (
    "hooked_model_config", "model_config", "config", "cfg", "train_config", "hparams",
    ".hydra/config",
)  # fmt: skip
_OWN_ENDINGS = ("", "_config", ".config")
_INSIDE_A_RUN = re.compile(r"checkpoints|(checkpoint|ckpt|(global_)?step|epoch)[-_=]?\d+")
_DEPTH = 8
_REFERENCE = re.compile(r"\$\{([\w.]+)\}")


def config_files_beside(checkpoint: Path) -> list[Path]:
    """Return the files that may hold a checkpoint's config, with any named after it first.

    They lie in its folder or, if that is a step's folder or checkpoints/, in the run's above it.
    """
    places = [checkpoint.parent]
    while _INSIDE_A_RUN.fullmatch(places[-1].absolute().name):
        places.append((places[-1] if places[-1].name else places[-1].absolute()).parent)
    stems = [checkpoint.with_name(checkpoint.stem + ending) for ending in _OWN_ENDINGS]
    stems += [place / name for place in places for name in _NAMES]
    files = (Path(f"{stem}{suffix}") for stem in stems for suffix in _PARSERS)
    return list(filter(Path.is_file, dict.fromkeys(files)))


def is_named_after(config: Path, checkpoint: Path) -> bool:
    """Return whether a config file has the checkpoint's name, as step-5.json has."""
    return any(config.stem == checkpoint.stem + ending for ending in _OWN_ENDINGS)


def read_config_file(path: Path) -> Any:
    """Return what a JSON, TOML or YAML file holds, without wandb's and Hydra's indirection."""
    parse = _PARSERS.get(path.suffix.lower(), parse_json)
    try:
        root = parse(read_text(path, MAX_CONFIG_BYTES))
    except ProbekitError as error:
        raise about_file(path, error) from error
    return _plain(root, root, {}, _DEPTH)


def _plain(value: Any, root: Any, done: dict[int, Any], depth: int) -> Any:
    """Return a value with references followed and wandb's wrappers removed, down to `depth`.

    `done` holds each table once, however many YAML aliases lead to it.
    """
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
