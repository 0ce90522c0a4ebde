"""Reads what `torch.save` wrote, through torch's restricted loader, so that no code in it runs."""

import re
import threading
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from probekit.errors import ProbekitError
from probekit.models.checkpoints.store import MAX_FILE_BYTES

MAX_PICKLE_BYTES = 64 * 2**20  # the structure alone; the tensors lie beside it
MAX_COMPRESSION = 100  # torch does not compress, and zipping weights again saves little
SAFE_TORCH = "2.10"  # before it, a crafted file could corrupt memory (CVE-2026-24747)

# torch.save's format before version 1.6 opens with this number, pickled.
_OLD_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_ZIP_MAGIC = b"PK\x03\x04"
_LOADING = threading.Lock()  # torch keeps one list of allowed classes for the whole process


class Stub:
    """Stands for an object of a class that torch does not allow: its attributes, and no code."""

    __slots__ = ("__dict__", "arguments")

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        for part in state if isinstance(state, tuple) else [state]:  # __slots__ come second
            if isinstance(part, dict):
                vars(self).update(part)


def is_torch_file(path: Path) -> bool:
    """Return whether the file begins as either of torch.save's two formats does."""
    with path.open("rb") as file:
        start = file.read(32)
    return start.startswith(_ZIP_MAGIC) or _OLD_MAGIC in start


def read_torch_file(path: Path, max_bytes: int = MAX_FILE_BYTES) -> Any:
    """Return the file's containers, numbers and CPU tensors, with a `Stub` for any other object."""
    if not is_torch_file(path):
        raise ProbekitError(
            f"{path} was not written by torch.save or safetensors. Check that it is the "
            "checkpoint, and not a web page or an archive that holds it."
        )
    if torch.__version__ < SAFE_TORCH:
        raise ProbekitError(
            f"{path} is a pickle, which torch {torch.__version__} cannot open safely "
            f"(CVE-2026-24747). Upgrade torch to {SAFE_TORCH}, or use a safetensors file."
        )
    try:
        with _LOADING, path.open("rb") as file:  # given a path, torch would go by its ending
            names = []
            if zipfile.is_zipfile(path):
                _check_archive(path, max_bytes)
                names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            with torch.serialization.safe_globals([(_stand_in(name), name) for name in names]):
                return torch.load(file, map_location="cpu", weights_only=True, mmap=False)
    except ProbekitError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        reason = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
        raise ProbekitError(
            f"{path} is truncated or damaged, or holds more than torch can open safely "
            f"({reason[:100] or type(error).__name__}). Copy it again, or save the state dict "
            "alone, with torch.save's default options."
        ) from error


def _check_archive(path: Path, max_bytes: int) -> None:
    """Refuse an archive that is too large, is not a checkpoint, or fails its checksums."""
    with zipfile.ZipFile(path) as archive:
        sizes = {info.filename.partition("/")[2]: info.file_size for info in archive.infolist()}
        unpacked = sum(info.file_size for info in archive.infolist())
        limit = min(max_bytes, MAX_COMPRESSION * path.stat().st_size + 2**20)
        if unpacked > limit:
            raise ProbekitError(
                f"{path} would unpack to {unpacked / 1e6:,.0f} MB, past the limit of "
                f"{limit / 1e6:,.0f} MB for a file of its size. Save the state dict alone."
            )
        if "constants.pkl" in sizes:
            raise ProbekitError(
                f"{path} is a TorchScript program, which probekit does not run. Pass the "
                "original module to wrap()."
            )
        if "data.pkl" not in sizes:
            raise ProbekitError(f"{path} is a zip archive but not a checkpoint. Unpack it.")
        if sizes["data.pkl"] > MAX_PICKLE_BYTES:
            raise ProbekitError(
                f"{path} holds more than the limit of {MAX_PICKLE_BYTES // 2**20} MB of Python "
                "objects. Save the state dict alone."
            )
        if member := archive.testzip():  # torch itself does not test them
            raise zipfile.BadZipFile(f"the checksum of {member} differs")


def _stand_in(name: str) -> Any:
    """Return what torch is to call in place of the class or function of this name."""
    if re.fullmatch(r"numpy\._?core\.multiarray\.scalar", name):
        return _numpy_scalar
    if name == "torch._dynamo.eval_frame.OptimizedModule":  # torch.compile's wrapper
        return lambda module, *_: module
    if name.endswith((".defaultdict", ".AttributeDict")):  # torch fills only real dicts
        return _EmptyDict
    module, _, own_name = name.rpartition(".")
    return type(own_name, (Stub,), {"__module__": module})


class _EmptyDict:
    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


def _numpy_scalar(dtype: Stub, data: Any) -> Any:
    """Return a pickled NumPy scalar as a Python one. HookedTransformer's attn_scale is such."""
    is_plain = isinstance(data, bytes) and re.fullmatch(r"[biufU]\d+", dtype.arguments[0])
    return np.frombuffer(data, f"<{dtype.arguments[0]}").item() if is_plain else dtype
