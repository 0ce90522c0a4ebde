"""Reads what `torch.save` wrote without running any of it.

Every class and function that the pickle names becomes an inert `Pickled` record, so nothing is
imported or called. The records of tensors, dicts and numbers are then interpreted here. That also
opens files whose classes no longer exist, which `torch.load` cannot do in either of its modes.
"""

import io
import math
import pickle
import pickletools
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from probekit.errors import ProbekitError

MAX_UNPACKED_BYTES = 8 * 2**30
MAX_PICKLE_BYTES = 64 * 2**20  # the structure alone; the tensors lie beside it
MAX_COMPRESSION = 100  # torch does not compress, and zipping weights again saves little

_STORAGES = {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.BoolStorage": torch.bool,
    "torch.ByteStorage": torch.uint8,
    "torch.CharStorage": torch.int8,
    "torch.IntStorage": torch.int32,
    "torch.LongStorage": torch.int64,
}


class Pickled:
    """Stands for an object in a pickle: what it would have been built from, and no behaviour."""

    name = ""
    args: tuple[Any, ...]
    state: Any
    entries: dict[Any, Any]

    def __new__(cls, *args: Any, **_: Any) -> "Pickled":
        record = super().__new__(cls)
        record.args, record.state, record.entries = args, None, {}
        return record

    def __call__(self, *args: Any) -> "Pickled":
        return Pickled(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def extend(self, items: Any) -> None:
        self.entries.update(enumerate(items, len(self.entries)))

    def __repr__(self) -> str:
        return f"<{self.name}>"


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[Pickled]:
        return type("Pickled", (Pickled,), {"name": f"{module}.{name}"})

    def persistent_load(self, storage: Any) -> Any:
        return storage


def read_torch_file(path: Path) -> Any:
    """The file's dicts, lists, numbers and CPU tensors. Other objects come as `Pickled`."""
    try:
        with path.open("rb") as file:
            start = file.read(4)
        if start.startswith(b"\x80\x02\x8a"):  # the format before torch 1.6
            return torch.load(path, map_location="cpu", weights_only=True)
        if not start.startswith(b"PK"):
            raise ProbekitError(
                f"{path} was not written by torch.save or safetensors. Check that it is the "
                "checkpoint, and not a web page or an archive that holds it."
            )
        with zipfile.ZipFile(path) as archive:
            return _Archive(archive, path).contents()
    except ProbekitError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ProbekitError(
            f"{path} is truncated or damaged ({type(error).__name__}: {str(error)[:100]}). "
            "Copy or download it again."
        ) from error


class _Archive:
    def __init__(self, archive: zipfile.ZipFile, path: Path) -> None:
        self.archive, self.path = archive, path
        self.members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        self.storages: dict[tuple[str, torch.dtype], Tensor] = {}
        self.done: dict[int, Any] = {}

    def contents(self) -> Any:
        self._check_members()
        data = self.archive.read(self.members["data.pkl"])
        for opcode, argument, _ in pickletools.genops(data):  # checks lengths without allocating
            if opcode.name.endswith("PUT") and not 0 <= (argument or 0) <= len(data):
                raise pickle.UnpicklingError("memo index out of range")
            if opcode.name.startswith("EXT"):  # would fetch a real class from copyreg's cache
                raise pickle.UnpicklingError("extension codes are not read")
        return self._interpreted(_InertUnpickler(io.BytesIO(data)).load())

    def _check_members(self) -> None:
        unpacked = sum(info.file_size for info in self.archive.infolist())
        limit = min(MAX_UNPACKED_BYTES, MAX_COMPRESSION * self.path.stat().st_size + 2**20)
        if unpacked > limit:
            raise ProbekitError(
                f"{self.path} would unpack to {unpacked / 1e6:,.0f} MB, past the limit of "
                f"{limit / 1e6:,.0f} MB for a file of its size. Save the state dict alone."
            )
        if "constants.pkl" in self.members:
            raise ProbekitError(
                f"{self.path} is a TorchScript program, which probekit does not run. Pass the "
                "original module to wrap()."
            )
        if "data.pkl" not in self.members:
            raise ProbekitError(f"{self.path} is a zip archive but not a checkpoint. Unpack it.")
        if self.members["data.pkl"].file_size > MAX_PICKLE_BYTES:
            raise ProbekitError(
                f"{self.path} holds more than the limit of {MAX_PICKLE_BYTES // 2**20} MB of "
                "Python objects. Save the state dict alone."
            )
        if "byteorder" in self.members and self.archive.read(self.members["byteorder"]) == b"big":
            raise ProbekitError(f"{self.path} is big-endian. Save it again as safetensors.")

    def _interpreted(self, value: Any) -> Any:
        if not isinstance(value, Pickled | dict | list | tuple):
            return value.name if isinstance(value, type) and issubclass(value, Pickled) else value
        if id(value) not in self.done:
            self.done[id(value)] = None  # what a reference from inside the value itself becomes
            self.done[id(value)] = self._interpret(value)
        return self.done[id(value)]

    def _interpret(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._interpreted(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._interpreted(item) for item in value]
        if value.name == "torch._utils._rebuild_tensor_v2":
            return self._tensor(*value.args) if value.args[0][1].name in _STORAGES else value
        if value.name.startswith("torch._utils._rebuild_parameter"):
            return self._interpreted(value.args[0])
        if re.fullmatch(r"numpy\._?core\.multiarray\.scalar", value.name):
            return _numpy_scalar(*value.args)
        if value.entries or value.name == "collections.OrderedDict":
            return self._interpreted(value.entries)
        record = Pickled()
        record.name, record.state = value.name, self._interpreted(value.state)
        return record

    def _tensor(self, storage: Any, offset: int, shape: Any, stride: Any, *rest: Any) -> Tensor:
        _, kind, key, _device, _ = storage
        dtype = _STORAGES[kind.name]
        if (key, dtype) not in self.storages:
            data = bytearray(self.archive.read(self.members[f"data/{key}"]))
            flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
            self.storages[key, dtype] = flat
        flat = self.storages[key, dtype]
        # Strides of 0 let a few bytes pose as a huge tensor, which the first copy would allocate.
        if math.prod(int(size) for size in shape) > max(len(flat), 4096):
            raise ProbekitError(f"A tensor in {self.path} is far larger than its data. Save again.")
        tensor = flat.as_strided(shape, stride, offset)
        return -tensor if len(rest) > 2 and rest[2] and rest[2].get("neg") else tensor


def _numpy_scalar(dtype: Pickled, data: Any) -> Any:
    if isinstance(data, Pickled):  # protocol 2 writes bytes as a call to _codecs.encode
        data = data.args[0].encode("latin-1")
    code = dtype.args[0]
    if re.fullmatch(r"U\d+", code):
        return data.decode("utf-32-le")
    return np.frombuffer(data, f"<{code}").item() if re.fullmatch(r"[biuf]\d", code) else dtype
