"""Named arrays from .npy, .npz and .safetensors files. No code in a file is ever run."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import safetensors

from probekit.data.readers.padding import EXTENTS
from probekit.errors import ProbekitError
from probekit.files import PathLike, as_path, read_file
from probekit.formats import MAX_ARRAY_BYTES, about_file, read_npy, read_npz

ARRAY_SUFFIXES = (".npy", ".npz", ".safetensors")
_BESIDE = ("groups", "tokens", "input_ids", *EXTENTS)
_NOT_SITES = ("labels", "logits", *_BESIDE)


def read_activations(
    path: PathLike, besides: Collection[str] = ()
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Return the sites, and any groups, tokens, lengths or mask that are stored beside them.

    Each array of floats is a site, unless its name says otherwise or is among `besides`.
    """
    path = as_path(path)
    try:
        arrays = _read_arrays(path)
        sites = {
            name: array
            for name, array in arrays.items()
            if array.dtype.kind == "f" and array.ndim in (2, 3) and array.size
            if name not in (*_NOT_SITES, *besides)
        }
        if not sites:
            raise ProbekitError(
                "It holds no activations: floats [rows, features] or [sequences, length, features]."
            )
    except ProbekitError as error:
        raise about_file(path, error) from error
    return sites, {name: arrays[name] for name in _BESIDE if name in arrays and name not in besides}


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    suffix = path.suffix.lower()
    if suffix not in ARRAY_SUFFIXES:
        raise ProbekitError(f"Save the arrays as one of {', '.join(ARRAY_SUFFIXES)}.")
    if suffix == ".npy":
        return {"activations": read_npy(path)}
    return read_npz(path) if suffix == ".npz" else read_safetensors(path)


def read_safetensors(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays by name, with bfloat16 widened to float32."""
    try:
        stored = safetensors.deserialize(read_file(path, MAX_ARRAY_BYTES))
    except safetensors.SafetensorError as error:
        raise ProbekitError(f"This is not a whole .safetensors file ({error}).") from error
    arrays = {}
    for name, entry in sorted(stored, key=lambda pair: pair[0]):
        kind, data = entry["dtype"], entry["data"]
        if kind == "BF16":  # the high half of a float32; NumPy has no such type
            flat = (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
        elif kind == "BOOL":
            flat = np.frombuffer(data, bool)
        elif kind[0] in "FIU" and kind[1:] in ("8", "16", "32", "64"):
            flat = np.frombuffer(data, f"<{kind[0].lower()}{int(kind[1:]) // 8}")
        else:
            raise ProbekitError(f"{name!r} is stored as {kind}. Save it as float16 or float32.")
        arrays[name] = flat.reshape(entry["shape"])
    return arrays
