"""Reads that name what went wrong, and writes that never leave half a file."""

import codecs
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING

from probekit.errors import ProbekitError

if TYPE_CHECKING:
    import pandas as pd

PathLike = str | os.PathLike[str]
PARTIAL_SUFFIX = ".partial"
_before_write: ContextVar[Callable[[Path], None] | None] = ContextVar("before_write", default=None)


def as_path(path: PathLike) -> Path:
    """A path as the user's shell would read it, with ~ for their home."""
    if not isinstance(path, str | os.PathLike):
        raise ProbekitError(f"Expected a path, got {type(path).__name__}.")
    return Path(os.path.expanduser(path))  # noqa: PTH111, which raises on an unknown user


@contextmanager
def before_each_write(call: Callable[[Path], None]) -> Iterator[None]:
    """Within the block, and in this thread alone, pass `call` each path that `write_file` gets."""
    token = _before_write.set(call)
    try:
        yield
    finally:
        _before_write.reset(token)


def write_file(path: PathLike, content: bytes | str) -> Path:
    """Write under a temporary name and rename, so the old file stands until the new is whole."""
    path = as_path(path)
    if (call := _before_write.get()) is not None:
        call(path)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise ProbekitError(
            f"Could not write {path}: {error.strerror or error}. Files saved earlier are intact. "
            "Free some space or choose another place, then run again."
        ) from error
    return path


def refuse_to_overwrite(path: PathLike, overwrite: bool) -> None:
    if as_path(path).exists() and not overwrite:
        raise ProbekitError(
            f"{path} already exists. Choose another name, or pass overwrite=True (--overwrite)."
        )


def read_file(path: PathLike, limit: int) -> bytes:
    """The bytes of a user's file, refused unread when it is larger than `limit` bytes."""
    path = as_path(path)
    try:
        if path.is_dir():
            raise ProbekitError(f"{path} is a folder. Name a file.")
        size = path.stat().st_size
        if size > limit:
            raise ProbekitError(
                f"{path} is {size / 1e6:,.0f} MB, past the limit of {limit / 1e6:,.0f} MB for this "
                "kind of file. Check that it is the right file, or use a part of it."
            )
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise ProbekitError(
            f"Could not read {path}: {error.strerror or error}. Check the path."
        ) from error
    if content.startswith(b"version https://git-lfs"):
        raise ProbekitError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull`.")
    return content


def read_text(path: PathLike, limit: int) -> str:
    return decode_text(read_file(path, limit), path)


def decode_text(content: bytes, path: PathLike) -> str:
    """A user's text file, whichever byte-order mark and line endings their editor gave it."""
    try:
        text = content.decode(_encoding(content))
    except UnicodeDecodeError as error:
        raise ProbekitError(
            f"{path} is not UTF-8 or UTF-16 text (see byte {error.start:,}). Save it as UTF-8."
        ) from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _encoding(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    head = content[:1024]
    if head.count(0) > len(head) / 4:  # UTF-16 without a mark: every other byte of ASCII is 0
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    return "utf-8-sig"


def write_csv(path: PathLike, table: "pd.DataFrame") -> Path:
    """Write a table so that a spreadsheet shows its text as text and runs none as a formula."""
    flat = table.reset_index(drop=table.index.names == [None]).astype(object)
    flat = flat.apply(lambda column: column.map(spreadsheet_text)).rename(columns=spreadsheet_text)
    return write_file(path, flat.to_csv(index=False, lineterminator="\n"))


def spreadsheet_text(cell: object) -> object:
    """A cell, with a quote before any text that a spreadsheet would run as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
