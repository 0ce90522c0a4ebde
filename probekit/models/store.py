"""probekit's own checkpoints: safetensors and JSON, never pickle.

The description travels inside the safetensors file too, so that file alone is enough to load.
"""

import json
from importlib import import_module
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from probekit.errors import ProbekitError, require_choice
from probekit.models.model import Model
from probekit.reporting.files import PathLike, refuse_to_overwrite, write_file

FORMAT = 1
_HEADER_KEY = "probekit"
_KINDS = {
    "transformer": ("transformer", "Transformer"),
    "recurrent": ("recurrent", "Recurrent"),
    "belief_net": ("belief_net", "BeliefNetModel"),
}
_ATTRIBUTES = ("name", "training_length", "training_objective", "bos", "symbols", "assumptions")


def write_tensors(path: PathLike, tensors: dict[str, Tensor], description: dict[str, Any]) -> Path:
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    header = {_HEADER_KEY: json.dumps({"format": FORMAT, **description})}
    return write_file(path, safetensors.torch.save(copies, metadata=header))


def read_description(path: PathLike) -> dict[str, Any] | None:
    """What probekit recorded in a safetensors file, or None if something else wrote it."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = (file.metadata() or {}).get(_HEADER_KEY)
        description = None if header is None else dict(json.loads(header))
    except (safetensors.SafetensorError, OSError, ValueError, TypeError) as error:
        raise ProbekitError(
            f"{path} is not a whole safetensors file ({error}). Copy or save it again."
        ) from error
    if description is not None and description.get("format") != FORMAT:
        raise ProbekitError(
            f"{path} has format {description.get('format')!r}, and this probekit reads format "
            f"{FORMAT}. Upgrade probekit."
        )
    return description


def read_tensors(path: PathLike) -> dict[str, Tensor]:
    return safetensors.torch.load_file(path)


def save_model(model: Model, path: PathLike, *, overwrite: bool = False) -> Path:
    path = Path(path)
    weights = path if path.suffix == ".safetensors" else path.with_name(f"{path.name}.safetensors")
    description = {"kind": model.kind, "architecture": model.architecture()}
    description |= {name: getattr(model, name) for name in _ATTRIBUTES}
    for file in (weights, weights.with_suffix(".json")):
        refuse_to_overwrite(file, overwrite)
    readable = json.dumps({"format": FORMAT, **description}, indent=1) + "\n"
    write_file(weights.with_suffix(".json"), readable)
    return write_tensors(weights, model.network.state_dict(), description)


def load_model(path: PathLike) -> Model:
    """Open a .safetensors file that `save_model` wrote."""
    description = read_description(path)
    if description is None or "architecture" not in description:
        raise ProbekitError(f"{path} is not a model that probekit saved.")
    require_choice("kind of model", description.get("kind"), _KINDS)
    module, name = _KINDS[description["kind"]]
    adapter = getattr(import_module(f"probekit.models.{module}"), name)
    model = adapter.from_architecture(description["architecture"])
    weights = read_tensors(path)
    if any(tensor.dtype == torch.float64 for tensor in weights.values()):
        model.network.double()
    try:
        model.network.load_state_dict(weights)
    except RuntimeError as error:
        raise ProbekitError(f"The weights in {path} do not fit its description: {error}") from error
    for attribute in _ATTRIBUTES:
        value = description.get(attribute, getattr(model, attribute))
        setattr(model, attribute, tuple(value) if isinstance(value, list) else value)
    return model
