"""JSON, TOML, YAML, .npy and .npz as plain values. No code in a file is ever run."""

import io
import json
import re
import tomllib
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from numpy.lib import format as npy

from probekit.errors import FileError, ProbekitError
from probekit.files import read_file

SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
MAX_ARRAY_BYTES = 2**30  # once unpacked


def parse_json(text: str, first_line: int = 1) -> Any:
    """Parse JSON that starts on `first_line` of its file. A key given twice is refused."""
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ProbekitError(
            f"This is not valid JSON: {error.msg} (line {first_line - 1 + error.lineno}, column "
            f"{error.colno}). Correct it; JSON allows no comments, no fractions such as 1/3, and "
            "no comma after a last item."
        ) from error
    except (ValueError, RecursionError) as error:
        raise ProbekitError(f"This is not valid JSON: {error}") from error


def parse_toml(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise ProbekitError(
            f"This is not valid TOML: {error}. Use straight quotes and plain spaces, / in paths, "
            "and true and false in lower case. Write a fraction as a decimal with a point, such "
            "as 0.25."
        ) from error


def parse_yaml(text: str) -> Any:
    """Parse YAML. A Python object in it comes as its attributes, and no class is looked up."""
    try:
        return yaml.load(text, _PlainLoader)
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        reason = " ".join(str(error).split())[:300]
        raise ProbekitError(
            f"This is not valid YAML: {reason}. Correct it, and indent with spaces, not tabs."
        ) from error


class _PlainLoader(yaml.SafeLoader):
    """The safe loader, made to read the Python objects in a training config as plain values."""

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Refuse a key given twice, and keep `<<` from multiplying the merged ones."""
        own = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        _without_repeats([(key, None) for key in own if key != "<<"])
        super().flatten_mapping(node)
        node.value = list({str(key.value): (key, value) for key, value in node.value}.values())

    def construct_tagged(self, tag: str, node: Any) -> Any:
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node, deep=True)
        if isinstance(node, yaml.SequenceNode):
            return self.construct_sequence(node, deep=True)
        return node.value or tag


_PlainLoader.add_multi_constructor("", _PlainLoader.construct_tagged)
# PyYAML follows YAML 1.1, in which 1e-5 is a string. Hydra and people mean a number.
_PlainLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def read_npy(path: Path) -> np.ndarray:
    """Open an array, which stays on disk until its rows are read."""
    with _read_by_numpy(path, ".npy"):
        array = npy.open_memmap(path, "r")
    return _plain(array)


def read_npz(path: Path, wanted: Callable[[str], bool] | None = None) -> dict[str, np.ndarray]:
    """Return an archive's arrays by name. Those that are not `wanted` are never unpacked."""
    with _read_by_numpy(path, ".npz"), zipfile.ZipFile(path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        members = {name: members[name] for name in filter(wanted, members)}
        if sum(member.file_size for member in members.values()) > MAX_ARRAY_BYTES:
            raise ProbekitError(
                f"Its arrays would unpack to more than the limit of {MAX_ARRAY_BYTES // 2**30} GB. "
                "Check that it is the right file, or use a part of it."
            )
        # Reading a member whole tests its checksum, which np.load may stop short of.
        return {
            name: _plain(npy.read_array(io.BytesIO(archive.read(member)), allow_pickle=False))
            for name, member in members.items()
        }


def about_file(path: Path, error: ProbekitError) -> ProbekitError:
    """Return the error with the file's name in front, unless it names a file already."""
    return error if isinstance(error, FileError) else FileError(f"{path}: {error}")


@contextmanager
def _read_by_numpy(path: Path, suffix: str) -> Iterator[None]:
    """Turn the many errors that NumPy, zipfile and zlib raise on a bad file into one."""
    try:
        yield
    except ProbekitError:
        raise
    except Exception as error:
        read_file(path, MAX_ARRAY_BYTES)  # names a missing file, a folder or a Git LFS pointer
        raise ProbekitError(
            f"This is not a whole {suffix} file of plain arrays ({str(error)[:100]}). If it is "
            "damaged or of another format, save it again with NumPy. No pickled object is ever "
            "loaded: for sequences of unequal length, pad with -1 or use JSON Lines."
        ) from error


def _plain(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind not in "biufU":
        raise ProbekitError(f"It holds an array of {array.dtype}. Save real numbers or str.")
    if array.nbytes == 0 and max(array.shape, default=0) > 2**20:
        raise ProbekitError(f"It holds an empty array of shape {array.shape}. Save it again.")
    return array


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ProbekitError(f"The key {key!r} is given twice. Keep one.")
        table[key] = value
    return table
