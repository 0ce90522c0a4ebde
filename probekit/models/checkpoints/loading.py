"""Opens a model from a file, a folder, a Hugging Face name, or the user's own code."""

import os
import re
import runpy
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from probekit.errors import ProbekitError, require_choice, unknown
from probekit.files import PathLike, read_file
from probekit.models.belief_net import BeliefNet
from probekit.models.checkpoints import store
from probekit.models.checkpoints.containers import is_safetensors
from probekit.models.checkpoints.folders import SUFFIXES, last_checkpoint
from probekit.models.checkpoints.hooked import load_hooked
from probekit.models.checkpoints.hugging_face import is_hugging_face, load_hugging_face
from probekit.models.checkpoints.restore import load_model
from probekit.models.model import Model
from probekit.models.torch_state import isolated
from probekit.models.wrapping.wrap import configured, wrap

_HUB = "hf://"  # says that a name is to be looked up at Hugging Face
_DTYPES = ("float32", "bfloat16", "float16", "float64")


def load(
    source: PathLike,
    *,
    config: Mapping[str, Any] | PathLike | None = None,
    bos: int | str | None = None,
    token_ids: Sequence[int | str] | None = None,
    sites: Sequence[str] | None = None,
    causal: bool = True,
    dtype: str | torch.dtype | None = None,
) -> Model:
    """Load a model exactly, or refuse it by name. No code in the file is ever run.

    Args:
        source: A checkpoint of probekit's or of a HookedTransformer; a run folder or a folder of
            checkpoints, which gives its last; or the folder or name of a Hugging Face language
            model or encoder.
        config: HookedTransformerConfig's options, as a dict or a JSON, TOML or YAML file. They
            stand above a config found in the checkpoint or beside it.
        bos: The token that starts every sequence, if the model was trained with one.
        token_ids: The model's token for each of the process's symbols: ids or, for a Hugging Face
            model, strings. Without them, write a Hugging Face name as `hf://owner/name`.
        sites: The sites to read by default, instead of each block's output.
        causal: False runs each prefix alone, for a model that looks at later tokens.
        dtype: The precision to compute in: `"float32"`, `"bfloat16"`, `"float16"` or `"float64"`.
            By default float32, or float64 for a checkpoint file that was saved in it.

    Returns:
        The model. Whatever had to be guessed is in its `assumptions`.
    """
    model = load_quietly(
        source, config=config, bos=bos, token_ids=token_ids, sites=sites, causal=causal, dtype=dtype
    )
    model.announce_assumptions()
    return model


def load_quietly(
    source: PathLike,
    *,
    config: Any = None,
    bos: int | str | None = None,
    token_ids: Sequence[int | str] | None = None,
    sites: Sequence[str] | None = None,
    causal: bool = True,
    dtype: str | torch.dtype | None = None,
) -> Model:
    """Do what `load` does, without its warning, for a caller that reports the assumptions."""
    if not isinstance(source, str | os.PathLike) or not str(source):
        raise ProbekitError(
            f"load() takes a path or a Hugging Face name, got {type(source).__name__} "
            f"{str(source)[:40]!r}. Pass a module to wrap() instead."
        )
    if dtype is not None:
        require_choice("dtype", name := str(dtype).removeprefix("torch."), _DTYPES)
        dtype = getattr(torch, name)
    try:
        with isolated():
            model = _open(source, config, dtype, may_be_hub_name=token_ids is not None)
    except OSError as error:
        raise ProbekitError(
            f"Could not read {source}: {error.strerror or error}. Check the path."
        ) from error
    return configured(model, bos=bos, token_ids=token_ids, sites=sites, causal=causal)


def as_model(model: Any) -> Model:
    """Return the model or module that an analysis was given as a `Model`."""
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


def build_from_file(
    target: str,
    *,
    bos: int | str | None = None,
    token_ids: Sequence[int | str] | None = None,
    sites: Sequence[str] | None = None,
    causal: bool = True,
) -> Model:
    """Run the user's `my_file.py:build`, which takes nothing and returns a module or a `Model`."""
    file, _, name = target.rpartition(":")
    if not file or not name.isidentifier():
        raise ProbekitError(f"Name a file and a function, as in my_file.py:build, not {target!r}.")
    path = Path(file).expanduser()
    read_file(path, 10_000_000)
    folder, working = str(path.resolve().parent), Path.cwd()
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
        os.chdir(working)  # the user's code may have moved, and other paths may be relative
    if isinstance(built, Model):
        return configured(built, bos=bos, token_ids=token_ids, sites=sites, causal=causal)
    if not isinstance(built, nn.Module):
        raise ProbekitError(f"{target} returned {type(built).__name__}. Return the model.")
    return wrap(built, sites, bos=bos, token_ids=token_ids, causal=causal)


def _open(source: PathLike, config: Any, dtype: Any, may_be_hub_name: bool = False) -> Model:
    """Open a name, a folder or a file with the loader of its kind."""
    if isinstance(source, str) and source.startswith(_HUB):
        _refuse_config(config, source)
        return load_hugging_face(source.removeprefix(_HUB), dtype)
    path = Path(os.path.expanduser(source))  # noqa: PTH111, which raises on an unknown user
    if not path.exists() and not (may_be_hub_name and _could_be_hub_name(source)):
        raise _not_found(source, path)
    if not path.exists() or is_hugging_face(path):
        _refuse_config(config, source)
        return load_hugging_face(str(path) if path.exists() else str(source), dtype)
    if path.is_dir():
        last, notes = last_checkpoint(path)
        model = _open(last, config, dtype)
        model.assumptions = (*model.assumptions, *notes)
        return model
    if path.suffix == ".json":
        if not path.with_suffix(".safetensors").is_file():
            raise ProbekitError(f"{path} holds no weights. Name the checkpoint that it describes.")
        path = path.with_suffix(".safetensors")
    store.check_weight_file(path)
    if is_safetensors(path) and store.read_description(path) is not None:
        _refuse_config(config, path)
        model = load_model(path)
    else:
        model = load_hooked(path, config)
    return model if dtype is None else _in_dtype(model, dtype)


def _in_dtype(model: Model, dtype: torch.dtype) -> Model:
    """Cast a model's weights in place, unless it cannot compute in that precision."""
    model.network.to(dtype)
    try:
        model.logits([0])
    except RuntimeError as error:  # torch has no complex numbers in bfloat16
        raise ProbekitError(f"The {model.name} cannot run in {dtype}. Leave dtype out.") from error
    return model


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
            "Check the path. If it is a Hugging Face name, pass token_ids= too, such as ' A', "
            f"' B', or write {_HUB}{source}."
        )
    return ProbekitError(f"There is no file or folder {source}. {cure}")
