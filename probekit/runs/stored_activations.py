"""Probing activations that a user has saved in files."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from probekit.analyses.probe.activations import probe_activations
from probekit.data.readers.array_files import read_activations
from probekit.data.readers.label_files import LabelFiles, read_names
from probekit.data.readers.sequence_files import read_sequences
from probekit.errors import ProbekitError
from probekit.files import PathLike, as_path
from probekit.processes.process import Process


def probe_stored(
    path: PathLike,
    process: Process | None,
    files: LabelFiles,
    *,
    untrained: Sequence[PathLike] = (),
    tokens: PathLike | None = None,
    reading: Mapping[str, Any],
    say: Callable[[str], None],
    **options: Any,
) -> Any:
    """`reading` is for `read_sequences` on the tokens, and `options` for `probe_activations`."""
    if process is None and not files.has_labels:
        raise ProbekitError("There is nothing to read. Name the labels, or a process.")
    if tokens is None and reading:
        raise ProbekitError(
            f"{next(iter(reading))} says how to read the tokens. Name that file too."
        )
    mask: Any
    sites, mask = read_activations(path, files.columns)
    say(f"Read {path}: " + ", ".join(f"{site} {list(x.shape)}" for site, x in sites.items()))
    twins = [_like(sites, read_activations(twin, files.columns)[0]) for twin in untrained]
    shape, given = next(iter(sites.values())).shape, None
    per_row = len(shape) == 2
    lengths = np.full(shape[0], 1 if per_row else shape[1])
    if tokens is not None and per_row:
        if reading.keys() - {"column"}:
            raise ProbekitError(
                "These activations are [rows, features], so each row has one token, and only "
                "column says how to read it. To hold sequences out whole, name them as groups."
            )
        given = read_names(tokens, reading.get("column"), "tokens", shape[0])
    elif tokens is not None and as_path(tokens).suffix.lower() in (".npy", ".safetensors"):
        given = read_names(tokens, reading.get("column"), "tokens", shape[0])  # padding and all
    elif tokens is not None:
        given = read_sequences(tokens, symbols=getattr(process, "symbols", None), **reading)
        say(f"Read {tokens}: {given.summary}")
        if mask is not None and (np.diff(mask.astype(int)) > 0).any():
            raise ProbekitError(
                "The mask of the activations is false before some of their tokens. Save the tokens "
                "as .npy, padded as the activations are."
            )
        lengths = np.array(list(map(len, given.tokens)))
        if process is None and (by := reading.get("group")):  # that reader strips a word's spaces
            by = [by] if isinstance(by, str) else by
            words = read_names(tokens, reading["column"], "tokens", len(lengths), by)
            if isinstance(words[0][0], str) and list(map(len, words)) == lengths.tolist():
                given = words
        # The reader has dropped the padding, and with a process a mask marks nothing else.
        is_needed = mask is not None and process is None
        mask = [row[:n] for row, n in zip(mask, lengths, strict=False)] if is_needed else None
    options |= files.read(tokens or path, lengths, per_row=per_row, group=reading.get("group"))
    return probe_activations(sites, given, process, untrained=twins, mask=mask, **options)


def _like(sites: Mapping[str, Any], twin: dict[str, Any]) -> dict[str, Any]:
    """Where each file has one array, their names need not agree."""
    return dict(zip(sites, twin.values(), strict=True)) if len(sites) == len(twin) == 1 else twin
