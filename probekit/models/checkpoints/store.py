"""probekit's own checkpoints: safetensors and JSON, never pickle.

The description travels inside the safetensors file too, so that file alone is enough to load.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from pydantic import BaseModel, PositiveInt
from torch import Tensor

from probekit.errors import ProbekitError, require_choice
from probekit.files import PathLike, as_path, read_file, refuse_to_overwrite, write_file
from probekit.models.model import Model
from probekit.models.transformer.config import TransformerConfig

FORMAT = 1
MAX_FILE_BYTES = 8 * 2**30
_HEADER_KEY = "probekit"
_KINDS = {
    "transformer": ("transformer.adapter", "Transformer"),
    "recurrent": ("recurrent", "Recurrent"),
    "belief_net": ("belief_net", "BeliefNetModel"),
}


class _Attributes(BaseModel):
    """What a checkpoint keeps of a `Model` beside its architecture."""

    name: str = ""
    training_length: PositiveInt | None = None
    training_objective: str | None = None
    bos: int | None = None
    symbols: tuple[int, ...] | None = None
    assumptions: tuple[str, ...] = ()
    causal: bool = True


def write_tensors(path: PathLike, tensors: dict[str, Tensor], description: dict[str, Any]) -> Path:
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    header = {_HEADER_KEY: json.dumps({"format": FORMAT, **description})}
    return write_file(path, safetensors.torch.save(copies, metadata=header))


def check_weight_file(path: Path) -> None:
    """Refuse, unread, a file that is empty, a pointer to the real one, or too large."""
    size = path.stat().st_size
    if not size:
        raise ProbekitError(f"{path} is empty. Copy or save it again.")
    if size < 1024 or size > MAX_FILE_BYTES:
        read_file(path, MAX_FILE_BYTES)


def read_metadata(path: PathLike) -> dict[str, str]:
    with _reading(path), safetensors.safe_open(path, "pt") as file:
        return file.metadata() or {}


def read_description(path: PathLike) -> dict[str, Any] | None:
    """What probekit recorded in a safetensors file, or None if something else wrote it."""
    header = read_metadata(path).get(_HEADER_KEY)
    with _reading(path):
        description = None if header is None else dict(json.loads(header))
    if description is not None and description.get("format") != FORMAT:
        raise ProbekitError(
            f"{path} has format {description.get('format')!r}, and this probekit reads format "
            f"{FORMAT}. Upgrade probekit."
        )
    return description


def read_tensors(path: PathLike) -> dict[str, Tensor]:
    with _reading(path):
        return safetensors.torch.load_file(path)


@contextmanager
def _reading(path: PathLike) -> Iterator[None]:
    try:
        yield
    except (safetensors.SafetensorError, OSError, ValueError, TypeError, RuntimeError) as error:
        raise ProbekitError(
            f"{path} is not a whole safetensors file: it is truncated or damaged ({error}). Copy "
            "or save it again."
        ) from error


def save_model(model: Model, path: PathLike, *, overwrite: bool = False) -> Path:
    path = as_path(path)
    weights = path if path.suffix == ".safetensors" else path.with_name(f"{path.name}.safetensors")
    description = {"kind": model.kind, "architecture": model.architecture()}
    description |= {name: getattr(model, name) for name in _Attributes.model_fields}
    for file in (weights, weights.with_suffix(".json")):
        refuse_to_overwrite(file, overwrite)
    readable = json.dumps({"format": FORMAT, **description}, indent=1) + "\n"
    write_file(weights.with_suffix(".json"), readable)
    return write_tensors(weights, model.network.state_dict(), description)


def load_model(path: PathLike) -> Model:
    """Open a .safetensors file that `save_model` wrote."""
    description = read_description(path)
    if description is None or "architecture" not in description:
        raise ProbekitError(
            f"{path} holds weights but no architecture, as the checkpoints of a wrapped module do. "
            "Load them into your module with safetensors.torch.load_file, and pass it to wrap()."
        )
    require_choice("kind of model", description.get("kind"), _KINDS)
    weights = read_tensors(path)
    module, name = _KINDS[description["kind"]]
    adapter = getattr(import_module(f"probekit.models.{module}"), name)
    try:
        recorded = _Attributes.model_validate(description)
        if description["kind"] == "transformer":  # before a damaged size is allocated
            claimed = TransformerConfig.checked(description["architecture"]).n_weights
            if claimed > sum(tensor.numel() for tensor in weights.values()):
                raise ProbekitError("it describes more weights than there are")
        model = adapter.from_architecture(description["architecture"])
        if any(tensor.dtype == torch.float64 for tensor in weights.values()):
            model.network.double()
        model.network.load_state_dict(weights)
        for attribute in recorded.model_fields_set - {"bos", "symbols"}:
            setattr(model, attribute, getattr(recorded, attribute))
        return model.translated(recorded.bos, recorded.symbols)
    except (RuntimeError, ValueError, TypeError, KeyError) as error:
        raise ProbekitError(
            f"The weights in {path} do not fit its description. Copy or save it again. ({error})"
        ) from error
