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
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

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
    "torch.ShortStorage": torch.int16,
    "torch.IntStorage": torch.int32,
    "torch.LongStorage": torch.int64,
    "torch.ComplexFloatStorage": torch.complex64,
    "torch.ComplexDoubleStorage": torch.complex128,
}
# The format before torch 1.6 opens with this number, pickled.
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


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
    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data), encoding="utf-8")
        self.storage_types: dict[str, str] = {}  # by key

    def find_class(self, module: str, name: str) -> type[Pickled]:
        module = "torch" if module == "torch.cuda" and name.endswith("Storage") else module
        return type("Pickled", (Pickled,), {"name": f"{module}.{name}"})

    def persistent_load(self, reference: Any) -> Any:
        if reference[0] == "module":  # the legacy format keeps a module's class with its source
            return reference[1]
        self.storage_types[reference[2]] = reference[1].name
        return reference


def is_torch_file(start: bytes) -> bool:
    """Whether a file with these first 32 bytes is in either of torch.save's formats."""
    return start.startswith(b"PK\x03\x04") or _LEGACY_MAGIC in start


def read_torch_file(path: Path) -> Any:
    """The file's dicts, lists, numbers and CPU tensors. Other objects come as `Pickled`."""
    try:
        with path.open("rb") as file:
            start = file.read(32)
            if _LEGACY_MAGIC in start:
                return _read_legacy(file, path)
        if not start.startswith(b"PK"):
            raise ProbekitError(
                f"{path} was not written by torch.save or safetensors. Check that it is the "
                "checkpoint, and not a web page or an archive that holds it."
            )
        with zipfile.ZipFile(path) as archive:
            return _read_archive(archive, path)
    except ProbekitError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ProbekitError(
            f"{path} is truncated or damaged ({type(error).__name__}: {str(error)[:100]}). "
            "Copy or download it again."
        ) from error


def _read_archive(archive: zipfile.ZipFile, path: Path) -> Any:
    members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    unpacked = sum(info.file_size for info in archive.infolist())
    limit = min(MAX_UNPACKED_BYTES, MAX_COMPRESSION * path.stat().st_size + 2**20)
    if unpacked > limit:
        raise ProbekitError(
            f"{path} would unpack to {unpacked / 1e6:,.0f} MB, past the limit of "
            f"{limit / 1e6:,.0f} MB for a file of its size. Save the state dict alone."
        )
    if "constants.pkl" in members:
        raise ProbekitError(
            f"{path} is a TorchScript program, which probekit does not run. Pass the "
            "original module to wrap()."
        )
    if "data.pkl" not in members:
        raise ProbekitError(f"{path} is a zip archive but not a checkpoint. Unpack it.")
    if members["data.pkl"].file_size > MAX_PICKLE_BYTES:
        raise _too_many_objects(path)
    if "byteorder" in members and archive.read(members["byteorder"]) == b"big":
        raise ProbekitError(f"{path} is big-endian. Save it again as safetensors.")
    saved = _next_pickle(io.BytesIO(archive.read(members["data.pkl"]))).load()
    return _Interpreter(lambda key: archive.read(members[f"data/{key}"]), path).interpreted(saved)


def _read_legacy(file: BinaryIO, path: Path) -> Any:
    """Three pickles of header, the object, the storages' keys, then each one's length and data."""
    file.seek(0)
    head = io.BytesIO(file.read(MAX_PICKLE_BYTES))
    try:
        *_, objects, keys = [_next_pickle(head) for _ in range(5)]
    except ValueError:
        if head.tell() == MAX_PICKLE_BYTES:
            raise _too_many_objects(path) from None
        raise
    saved, size = objects.load(), path.stat().st_size
    file.seek(head.tell())
    storages = {}
    for key in keys.load():
        if (kind := objects.storage_types[key]) not in _STORAGES:
            raise ProbekitError(f"{path} holds a {kind}. Save its tensors as float32.")
        length = file.read(8)
        n_bytes = int.from_bytes(length, "little") * _STORAGES[kind].itemsize
        if len(length) < 8 or n_bytes > size - file.tell():
            raise EOFError("a tensor ends early")
        storages[key] = file.read(n_bytes)
    return _Interpreter(storages.pop, path).interpreted(saved)


def _next_pickle(stream: io.BytesIO) -> _InertUnpickler:
    """Checks the pickle that starts here, and leaves the stream at its end."""
    start, highest_memo = stream.tell(), 0
    for opcode, argument, _ in pickletools.genops(stream):  # checks lengths without allocating
        if opcode.name.endswith("PUT"):
            highest_memo = max(highest_memo, abs(argument or 0))
        if opcode.name.startswith("EXT"):  # would fetch a real class from copyreg's cache
            raise pickle.UnpicklingError("extension codes are not read")
    if highest_memo > stream.tell() - start:
        raise pickle.UnpicklingError("memo index out of range")
    return _InertUnpickler(stream.getvalue()[start : stream.tell()])


def _too_many_objects(path: Path) -> ProbekitError:
    return ProbekitError(
        f"{path} holds more than the limit of {MAX_PICKLE_BYTES // 2**20} MB of Python objects. "
        "Save the state dict alone."
    )


class _Interpreter:
    """Turns the records of tensors, dicts and numbers into the things themselves."""

    def __init__(self, read_storage: Callable[[str], bytes], path: Path) -> None:
        self.read_storage, self.path = read_storage, path
        self.storages: dict[tuple[str, torch.dtype], Tensor] = {}
        self.done: dict[int, Any] = {}

    def interpreted(self, value: Any) -> Any:
        if not isinstance(value, Pickled | dict | list | tuple):
            return value.name if isinstance(value, type) and issubclass(value, Pickled) else value
        if id(value) not in self.done:
            self.done[id(value)] = None  # what a reference from inside the value itself becomes
            self.done[id(value)] = self._interpret(value)
        return self.done[id(value)]

    def _interpret(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.interpreted(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.interpreted(item) for item in value]
        if value.name in ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2"):
            return self._tensor(*value.args) if value.args[0][1].name in _STORAGES else value
        if value.name.startswith("torch._utils._rebuild_parameter"):
            return self.interpreted(value.args[0])
        if re.fullmatch(r"numpy\._?core\.multiarray\.scalar", value.name):
            return _numpy_scalar(*value.args)
        if value.name == "torch._dynamo.eval_frame.OptimizedModule" and value.args:
            return self.interpreted(value.args[0])  # the module that was compiled
        if value.name.startswith(("omegaconf.", "ml_collections.")) and value.state:
            return self.interpreted(_held_by(value))
        if value.entries or value.name == "collections.OrderedDict":
            pairs = value.args[0] if value.args and not value.entries else ()  # Python 2's form
            return self.interpreted(value.entries) or {k: self.interpreted(x) for k, x in pairs}
        record = Pickled()
        record.name, record.state = value.name, self.interpreted(value.state)
        match record.state:
            case [None, dict(slots)]:  # an object with __slots__
                record.state = slots
        return record

    def _tensor(self, storage: Any, offset: int, shape: Any, stride: Any, *rest: Any) -> Tensor:
        _, kind, key, _device, _, *view = storage
        if view and view[0]:  # before torch 0.4, a storage could be a part of another
            offset += view[0][1]
        dtype = _STORAGES[kind.name]
        if (key, dtype) not in self.storages:
            data = bytearray(self.read_storage(key))
            flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
            self.storages[key, dtype] = flat
        flat = self.storages[key, dtype]
        # Strides of 0 let a few bytes pose as a huge tensor, which the first copy would allocate.
        if math.prod(int(size) for size in shape) > max(len(flat), 4096):
            raise ProbekitError(f"A tensor in {self.path} is far larger than its data. Save again.")
        tensor = flat.as_strided(shape, stride, offset)
        return -tensor if len(rest) > 2 and rest[2] and rest[2].get("neg") else tensor


def _held_by(node: Pickled) -> Any:
    """The table or value inside a node of an OmegaConf or ml_collections config."""
    state = node.state if isinstance(node.state, dict) else {}
    held = next((state[key] for key in ("_content", "_val", "_fields") if key in state), None)
    if isinstance(held, str) and (reference := re.fullmatch(r"\$\{([\w.]+)\}", held)):
        with suppress(KeyError, TypeError):
            target = _root_of(node)
            for key in reference[1].split("."):
                target = target.state["_content"][key]
            return target
    return held


def _root_of(node: Pickled) -> Pickled:
    parent = node.state["_parent"]
    return _root_of(parent) if isinstance(parent, Pickled) else node


def _numpy_scalar(dtype: Pickled, data: Any) -> Any:
    if isinstance(data, Pickled):  # protocol 2 writes bytes as a call to _codecs.encode, or bytes()
        data = data.args[0].encode("latin-1") if data.args else b""
    code = dtype.args[0]
    if re.fullmatch(r"U\d+", code):
        return data.decode("utf-32-le")
    return np.frombuffer(data, f"<{code}").item() if re.fullmatch(r"[biuf]\d", code) else dtype
