"""probekit's own checkpoints: safetensors and JSON, never pickle.

The description travels inside the safetensors file too, so that file alone is enough to load.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from pydantic import BaseModel, PositiveInt
from torch import Tensor

from probekit import migrations
from probekit.errors import ProbekitError
from probekit.files import PathLike, as_path, read_file, refuse_to_overwrite, write_file

FORMAT = 1
MAX_FILE_BYTES = 8 * 2**30
_HEADER_KEY = "probekit"


class Attributes(BaseModel):
    """What a checkpoint keeps of a `Model` beside its architecture."""

    name: str = ""
    training_length: PositiveInt | None = None
    training_objective: str | None = None
    bos: int | None = None
    symbols: tuple[int, ...] | None = None
    assumptions: tuple[str, ...] = ()
    causal: bool = True


def write_tensors(path: PathLike, tensors: dict[str, Tensor], description: dict[str, Any]) -> Path:
    """Write a safetensors file, with the description as JSON in its header."""
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    header = {_HEADER_KEY: json.dumps({"format": FORMAT, **description})}
    return write_file(path, safetensors.torch.save(copies, metadata=header))


def check_weight_file(path: Path, max_bytes: int = MAX_FILE_BYTES) -> None:
    """Refuse, unread, a file that is empty, a pointer to the real one, or too large."""
    size = path.stat().st_size
    if not size:
        raise ProbekitError(f"{path} is empty. Copy or save it again.")
    if size > max_bytes:
        raise ProbekitError(
            f"{path} is {size / 1e9:,.1f} GB, past the limit of {max_bytes / 1e9:,.1f} GB. Load it "
            "yourself and pass it to wrap()."
        )
    if size < 1024:
        read_file(path, 1024)  # it refuses a Git LFS pointer


def read_metadata(path: PathLike) -> dict[str, str]:
    """Return the text in the header of a safetensors file, by key."""
    with _reading(path), safetensors.safe_open(path, "pt") as file:
        return file.metadata() or {}


def read_description(path: PathLike) -> dict[str, Any] | None:
    """Return what probekit recorded in a safetensors file, or None if it did not write it."""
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
    """Return a file's tensors, with those of an earlier recurrent layer in today's form."""
    description = read_description(path) or {}
    with _reading(path):
        tensors = safetensors.torch.load_file(path)
        if description.get("kind") == "recurrent":
            return migrations.recurrent_weights(description["architecture"], tensors)
    return tensors


@contextmanager
def _reading(path: PathLike) -> Iterator[None]:
    try:
        yield
    except (
        safetensors.SafetensorError,
        OSError,
        ValueError,
        TypeError,
        KeyError,
        RuntimeError,
    ) as error:
        raise ProbekitError(
            f"{path} is not a whole safetensors file: it is truncated or damaged ({error}). Copy "
            "or save it again."
        ) from error


def save_model(
    path: PathLike, tensors: dict[str, Tensor], description: dict[str, Any], overwrite: bool
) -> Path:
    """Write the .safetensors file, and the description again as readable JSON beside it."""
    path = as_path(path)
    weights = path if path.suffix == ".safetensors" else path.with_name(f"{path.name}.safetensors")
    for file in (weights, weights.with_suffix(".json")):
        refuse_to_overwrite(file, overwrite)
    readable = json.dumps({"format": FORMAT, **description}, indent=1) + "\n"
    write_file(weights.with_suffix(".json"), readable)
    return write_tensors(weights, tensors, description)
