"""JSON, TOML, YAML, .npy and .npz as plain values. No code is run, and sizes are checked first."""

import io
import json
import math
import re
import tomllib
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import IO, Any

import numpy as np
import yaml
from numpy.lib import format as npy

from probekit.errors import ProbekitError
from probekit.files import read_file

SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
MAX_ARRAY_BYTES = 2**30  # unpacked, counting every number as 8 bytes
_MAX_ARRAYS = 10_000
_HEADER_BYTES = 12_000
# Cures, by what the faulty text holds.
_PASTING_HINTS = {
    "^```": "Remove the lines of backticks around it.",
    "\u00a0": "Replace the no-break space with a plain one.",
}
_YAML_HINTS = _PASTING_HINTS | {r"^ *\t": "Indent with spaces, not tabs."}
_TOML_HINTS = _PASTING_HINTS | {
    "[“”‘’]": "Use straight quotes.",
    r"\\": "Write a path with / or in single quotes.",
    r"=\s*-?\d+,\d": "Write decimals with a point.",
    r"=\s*-?\.\d": "Write a 0 before the point.",
    r"[\[,=]\s*\d+\s*/\s*\d": "Write a fraction as a decimal, such as 0.333333 for 1/3.",
    r"=\s*(True|False)": "Write true and false in lower case.",
}


def parse_json(text: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ProbekitError(
            f"This is not valid JSON: {error.msg} (line {first_line - 1 + error.lineno}, column "
            f"{error.colno}). Correct it; JSON allows no comments, no fractions such as 1/3, and "
            "no comma after a last item."
        ) from error
    except ProbekitError:
        raise
    except (ValueError, RecursionError) as error:
        raise ProbekitError("This JSON is nested too deeply, or has too long a number.") from error


def parse_toml(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        line = re.search(r"line (\d+)", str(error))
        typed = text.split("\n")[int(line[1]) - 1] if line else ""
        shown = f" The line is: {typed.strip()[:80]}\n" if typed else " "
        cure = _hint(_TOML_HINTS, typed)
        raise ProbekitError(f"This is not valid TOML: {error}.{shown}{cure}") from error


def parse_yaml(text: str) -> Any:
    """A Python object in it comes as its plain attributes, and no class is looked up."""
    try:
        return yaml.load(text, _PlainLoader)
    except ProbekitError:
        raise
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        reason = " ".join(re.sub(r'in "<unicode string>", ', "at ", str(error)).split())[:300]
        cure = _hint(_YAML_HINTS, text)
        raise ProbekitError(f"This is not valid YAML: {reason}. {cure}") from error


def _hint(hints: dict[str, str], text: str) -> str:
    found = (hint for pattern, hint in hints.items() if re.search(pattern, text, re.MULTILINE))
    return next(found, "Correct it.")


class _PlainLoader(yaml.SafeLoader):
    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Refuses a key given twice, and keeps `<<` from multiplying the merged ones."""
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
    file = io.BytesIO(read_file(path, MAX_ARRAY_BYTES + _HEADER_BYTES))
    try:
        _check_unpacked(_claimed_bytes(file))
        return npy.read_array(file, allow_pickle=False)
    except ProbekitError:
        raise
    except Exception as error:  # NumPy's header parser raises many kinds on a damaged file
        raise _damaged(".npy") from error


def read_npz(path: Path, only: Collection[str] | None = None) -> dict[str, np.ndarray]:
    """The arrays of an archive. Those not in `only` are never unpacked, whatever their size."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {m.filename.removesuffix(".npy"): m for m in archive.infolist()}
            wanted = {name: m for name, m in members.items() if only is None or name in only}
            if len(wanted) > _MAX_ARRAYS:
                raise ProbekitError(f"It holds more than the limit of {_MAX_ARRAYS:,} arrays.")
            total = 0
            for member in wanted.values():
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise zipfile.BadZipFile("other methods cannot be unpacked a piece at a time")
                with archive.open(member) as file:
                    total += max(_claimed_bytes(file), member.file_size)
                _check_unpacked(total)
            return {name: _unpack(archive, member) for name, member in wanted.items()}
    except ProbekitError:
        raise
    except Exception as error:  # so do zipfile and zlib
        read_file(path, MAX_ARRAY_BYTES)  # names a missing file, a folder or a Git LFS pointer
        raise _damaged(".npz") from error


def about_file(path: Path, error: ProbekitError) -> ProbekitError:
    return error if str(path) in str(error) else ProbekitError(f"{path}: {error}")


def _unpack(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(member) as file:
        array = npy.read_array(file, allow_pickle=False)
        if file.read(1):  # only reading to the end tests the checksum
            raise zipfile.BadZipFile("the array is shorter than its member")
    return array


def _claimed_bytes(file: IO[bytes]) -> int:
    head = io.BytesIO(file.read(_HEADER_BYTES))
    file.seek(0)
    is_old = npy.read_magic(head) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0)(head)
    if dtype.hasobject:
        raise ProbekitError(
            "It holds pickled Python objects, which could run code and are never loaded. Save "
            "plain arrays; for sequences of unequal length, pad with -1 or use JSON Lines."
        )
    if dtype.kind not in "biufU":
        raise ProbekitError(f"It holds an array of {dtype}. Save real numbers or str.")
    return math.prod(max(abs(size), 1) for size in shape) * max(dtype.itemsize, 8)


def _check_unpacked(size: int) -> None:
    if size > MAX_ARRAY_BYTES:
        raise ProbekitError(
            f"Its arrays would unpack to more than the limit of {MAX_ARRAY_BYTES // 2**30} GB. "
            "Check that it is the right file, or use a part of it."
        )


def _damaged(suffix: str) -> ProbekitError:
    return ProbekitError(
        f"This is not a whole {suffix} file: it is truncated, damaged or of another format. "
        "Copy it again, or save it again with NumPy."
    )


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ProbekitError(f"The key {key!r} is given twice. Keep one.")
        table[key] = value
    return table
