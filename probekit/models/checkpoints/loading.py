"""The door for models: from a file, a folder, a Hugging Face name, or the user's own code."""

import os
import re
import runpy
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from probekit.errors import ProbekitError, notify, unknown
from probekit.files import PathLike, read_file
from probekit.models.belief_net import BeliefNet
from probekit.models.checkpoints import store
from probekit.models.checkpoints.containers import is_safetensors
from probekit.models.checkpoints.hooked import load_hooked
from probekit.models.checkpoints.hooked_options import read_config_file
from probekit.models.checkpoints.hugging_face import load_hugging_face
from probekit.models.model import Model
from probekit.models.wrapping.wrap import configured, wrap

SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin")
_COMPANIONS = re.compile(r"optim|schedul|scaler|rng|training_args|history|losses|metrics")
_STEP = re.compile(r"(?:step|iter|iteration|tokens)s?[-_=]?(\d+)")
_METRIC = re.compile(r"\d+\.\d+(?![\dkm])")  # a loss in the name


def load(
    source: PathLike,
    *,
    config: Mapping[str, Any] | PathLike | None = None,
    bos: int | str | None = None,
    symbols: Sequence[int | str] | None = None,
    sites: Sequence[str] | None = None,
    causal: bool = True,
) -> Model:
    """Load a model exactly, or refuse it by name. No code in the file is ever run.

    Args:
        source: A checkpoint of probekit's or of a HookedTransformer; a run folder or a folder of
            checkpoints, which gives its last; or a Hugging Face folder or name.
        config: HookedTransformerConfig's options, as a dict or a JSON or TOML file. They stand
            above a config found in the checkpoint or beside it.
        bos: The token that starts every sequence, if the model was trained with one.
        symbols: The model's token for each of the process's symbols: ids or, for a Hugging Face
            model, strings. A Hugging Face name needs them.
        sites: The sites to read by default, instead of each block's output.
        causal: False runs each prefix alone, for a model that looks at later tokens.

    Returns:
        The model. Whatever had to be guessed is in its `assumptions`.
    """
    if not isinstance(source, str | os.PathLike) or not str(source):
        raise ProbekitError(
            f"load() takes a path or a Hugging Face name, got {type(source).__name__} "
            f"{str(source)[:40]!r}. Pass a module to wrap() instead."
        )
    try:
        model = _open(source, config, named=symbols is not None)
    except OSError as error:
        raise ProbekitError(
            f"Could not read {source}: {error.strerror or error}. Check the path."
        ) from error
    model = configured(model, bos=bos, symbols=symbols, sites=sites, causal=causal)
    if model.assumptions:
        notify(" ".join(model.assumptions))
    return model


def as_model(model: Any) -> Model:
    """What an analysis was handed, as a `Model`."""
    if isinstance(model, Model):
        return model
    if isinstance(model, BeliefNet):
        return model.as_model()
    if isinstance(model, nn.Module):
        return wrap(model)
    cure = "Open a file with load() first."
    if not isinstance(model, str | os.PathLike):
        cure = "Use load() for a checkpoint, or probe_activations() for arrays."
    raise ProbekitError(
        f"Expected a probekit model or a torch.nn.Module, got {type(model).__name__}. {cure}"
    )


def checkpoint_files(folder: PathLike) -> list[tuple[int, Path]]:
    """The checkpoints of a run folder or any other, each with the number in its name, in order.

    Files without a number, such as `best.pt`, are left out.
    """
    files = _weight_files(Path(folder).expanduser())
    numbered: dict[int, Path] = {}
    for file, number in _numbers(files).items():
        if numbered.setdefault(number, file) != file:
            raise ProbekitError(
                f"{numbered[number].name} and {file.name} in {folder} are both number {number}. "
                "Keep one run in a folder, or name one file."
            )
    if not numbered:
        raise ProbekitError(
            f"No checkpoint in {folder} has a step in its name, so they have no order. Name one "
            f"of them: {', '.join(file.name for file in files[:10])}."
        )
    return sorted(numbered.items())


def build_from_file(
    target: str,
    *,
    bos: int | str | None = None,
    symbols: Sequence[int | str] | None = None,
    sites: Sequence[str] | None = None,
    causal: bool = True,
) -> Model:
    """Run the user's `my_file.py:build`, which takes nothing and returns a module or a `Model`."""
    file, _, name = target.rpartition(":")
    if not file or not name.isidentifier():
        raise ProbekitError(f"Name a file and a function, as in my_file.py:build, not {target!r}.")
    path = Path(file).expanduser()
    read_file(path, 10_000_000)
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)  # as for a script, so that it can import its neighbours
    try:
        names = runpy.run_path(str(path), run_name=f"_probekit_{path.stem}")
        if not callable(names.get(name)):
            functions = [key for key, value in names.items() if callable(value)]
            raise unknown(f"function in {file}:", name, functions)
        built = names[name]()
    except ProbekitError:
        raise
    except (Exception, SystemExit) as error:
        raise ProbekitError(
            f"{target} raised {type(error).__name__}: {error}. Run it by itself to see where."
        ) from error
    finally:
        sys.path.remove(folder)
    if isinstance(built, Model):
        return configured(built, bos=bos, symbols=symbols, sites=sites, causal=causal)
    if not isinstance(built, nn.Module):
        raise ProbekitError(f"{target} returned {type(built).__name__}. Return the model.")
    return wrap(built, sites, bos=bos, symbols=symbols, causal=causal)


def _open(source: PathLike, config: Any, named: bool) -> Model:
    path = Path(os.path.expanduser(source))  # noqa: PTH111, which raises on an unknown user
    if not path.exists() and not (named and _could_be_hub_name(source)):
        raise _not_found(source, path)
    if not path.exists() or _is_hugging_face(path):
        _refuse_config(config, source)
        return load_hugging_face(str(path) if path.exists() else str(source))
    if path.is_dir():
        files = _weight_files(path)
        path = files[0] if len(files) == 1 else checkpoint_files(path)[-1][1]
    elif path.suffix == ".json":
        if not path.with_suffix(".safetensors").is_file():
            raise ProbekitError(f"{path} holds no weights. Name the checkpoint that it describes.")
        path = path.with_suffix(".safetensors")
    store.check_weight_file(path)
    if is_safetensors(path) and store.read_description(path) is not None:
        _refuse_config(config, path)
        return store.load_model(path)
    return load_hooked(path, config)


def _refuse_config(config: Any, source: PathLike) -> None:
    if config is not None:
        raise ProbekitError(f"{source} carries its own architecture. Leave config out.")


def _could_be_hub_name(source: PathLike) -> bool:
    return (
        isinstance(source, str)
        and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source) is not None
        and not source.endswith((*SUFFIXES, ".json"))
        and not Path(source.partition("/")[0]).exists()
    )


def _not_found(source: PathLike, path: Path) -> ProbekitError:
    cure = "Check the path."
    if path.with_name(f"{path.name}.safetensors").is_file():
        cure = f"Did you mean {path}.safetensors?"
    elif _could_be_hub_name(source):
        cure = (
            "Check the path. If it is a Hugging Face name, pass symbols= too, such as ' A', ' B'."
        )
    return ProbekitError(f"There is no file or folder {source}. {cure}")


def _is_hugging_face(path: Path) -> bool:
    if not (path / "config.json").is_file():
        return False
    config = read_config_file(path / "config.json")
    return isinstance(config, dict) and "model_type" in config and "d_head" not in config


def _weight_files(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise ProbekitError(f"{folder} is not a folder. Name a folder of checkpoints.")
    inner = folder / "checkpoints"
    files = sorted(
        file
        for file in (inner if inner.is_dir() else folder).iterdir()
        if file.suffix in SUFFIXES
        and file.is_file()
        and not file.name.startswith(".")
        and not _COMPANIONS.match(file.name)
    )
    if not files:
        raise ProbekitError(
            f"{folder} holds no checkpoint ({', '.join(SUFFIXES)}). Check that it is the right "
            "folder, and that training got far enough to save one."
        )
    return files


def _numbers(files: list[Path]) -> dict[Path, int]:
    """Each file's step: the number named so, or else the one number that varies among them."""
    stems = {file: _spelled_out(_METRIC.sub("", file.stem.lower())) for file in files}
    steps = {file: _STEP.search(stem) for file, stem in stems.items()}
    if any(steps.values()):
        return {file: int(match[1]) for file, match in steps.items() if match}
    # Split into text and numbers, and keep the commonest pattern: "mess3_best" is not step 3.
    patterns: dict[tuple[str, ...], dict[Path, list[int]]] = {}
    for file, stem in stems.items():
        parts = re.split(r"(\d+)", stem)
        if len(parts) > 1:
            patterns.setdefault(tuple(parts[::2]), {})[file] = list(map(int, parts[1::2]))
    if not patterns:
        return {}
    series = max(patterns.values(), key=len)
    columns = list(zip(*series.values(), strict=True))
    varying = [column for column in columns if len(set(column)) > 1] or columns[-1:]
    rivals = sum(len(other) > 1 or len(other) == len(series) for other in patterns.values())
    if len(varying) > 1 or rivals > 1:
        raise ProbekitError(
            f"The names in {files[0].parent} do not show one order: "
            f"{', '.join(file.name for file in files[:6])}. Keep one run in a folder, with names "
            "such as step-100.pt, or name one file."
        )
    return dict(zip(series, varying[0], strict=True))


def _spelled_out(stem: str) -> str:
    """With 1.5k as 1500 and 2m as 2000000."""
    units = {"k": 1e3, "m": 1e6}
    pattern = r"(\d+(?:\.\d+)?)([km])(?![a-z])"
    return re.sub(pattern, lambda match: str(round(float(match[1]) * units[match[2]])), stem)
