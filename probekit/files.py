"""Reads that name what went wrong, and writes that never leave half a file."""

import csv
import io
import os
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import webencodings

from probekit.errors import FileError, ProbekitError

if TYPE_CHECKING:
    import pandas as pd

PathLike = str | os.PathLike[str]
PARTIAL_SUFFIX = ".partial"


def as_path(path: PathLike) -> Path:
    """Return the path as the user's shell would read it, with ~ for their home."""
    if not isinstance(path, str | os.PathLike):
        raise ProbekitError(f"Expected a path, got {type(path).__name__}.")
    return Path(os.path.expanduser(path))  # noqa: PTH111, which raises on an unknown user


def write_file(path: PathLike, content: bytes | str) -> Path:
    """Write under a temporary name and rename, so the old file stands until the new is whole."""
    path = as_path(path)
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
    """Return the bytes of a user's file. One larger than `limit` bytes is refused unread."""
    path = as_path(path)
    try:
        if path.is_dir():
            raise FileError(f"{path} is a folder. Name a file.")
        size = path.stat().st_size
        if size > limit:
            raise FileError(
                f"{path} is {size / 1e6:,.0f} MB, past the limit of {limit / 1e6:,.0f} MB for this "
                "kind of file. Check that it is the right file, or use a part of it."
            )
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise FileError(
            f"Could not read {path}: {error.strerror or error}. Check the path."
        ) from error
    if content.startswith(b"version https://git-lfs"):
        raise FileError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull`.")
    return content


def read_text(path: PathLike, limit: int) -> str:
    """Return the text of a user's file, which may take at most `limit` bytes."""
    return decode_text(read_file(path, limit), path)


def decode_text(content: bytes, path: PathLike) -> str:
    """Decode UTF-8, or UTF-16 with its byte-order mark, and end every line with a newline alone."""
    not_text = f"{path} is not text in UTF-8, or in UTF-16 with a byte-order mark"
    try:
        text, _ = webencodings.decode(content, webencodings.UTF8, errors="strict")
    except UnicodeDecodeError as error:
        raise FileError(f"{not_text} (see byte {error.start:,}). Save it as UTF-8.") from error
    if "\0" in text:
        raise FileError(f"{not_text}. Save it as UTF-8.")
    return str(text).replace("\r\n", "\n").replace("\r", "\n")


def write_csv(path: PathLike, table: "pd.DataFrame") -> Path:
    """Write a table so that a spreadsheet shows its text as text and runs none as a formula."""
    flat = table.reset_index(drop=table.index.names == [None]).astype(object)
    rows = [flat.columns, *flat.where(flat.notna(), "").to_numpy()]
    return write_file(path, csv_text(map(spreadsheet_text, row) for row in rows))


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    """Return CSV whose lines end in a newline. A cell with either kind of line end is quoted."""
    lines = []
    for row in rows:
        # The writer quotes only the line ends that it would write itself, so it is given both.
        csv.writer(line := io.StringIO(), lineterminator="\r\n").writerow(row)
        lines.append(line.getvalue().removesuffix("\r\n") + "\n")
    return "".join(lines)


def spreadsheet_text(cell: object) -> object:
    """Put a quote before any text that a spreadsheet would run as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
