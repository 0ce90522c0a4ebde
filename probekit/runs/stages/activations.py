"""[activations]: a probe of saved activations, which needs no model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from probekit.analyses.probe.activations import probe_activations
from probekit.data.readers.array_files import read_activations
from probekit.data.readers.cells import Cells
from probekit.data.readers.label_files import LabelFiles, read_names
from probekit.data.readers.padding import MASKS, within_extents
from probekit.data.readers.sequence_files import read_sequences
from probekit.data.readers.tables import as_names
from probekit.errors import ProbekitError, notify
from probekit.files import as_path
from probekit.formats import about_file
from probekit.plans import Plan
from probekit.runs.analysis_table import ANALYSES
from probekit.runs.inputs import with_paths
from probekit.runs.stage import Options, Run, absolute, checked_options, keys_of, taken_out
from probekit.runs.stages.analysis import plan_of

_TOKENS = ("tokens", "input_ids")
# How to read the tokens. No default is filled in, so that a key without its file can be refused.
_READING = {
    name: key.replace(default=None)
    for name, key in keys_of(read_sequences, 1, without=["symbols"]).items()
}


def resolve(options: Options, base: Path) -> Options:
    analysis = ANALYSES["activations"]
    keys = keys_of(probe_activations, analysis.n_leading, analysis.not_keys)
    keys |= keys_of(plan, 1) | keys_of(LabelFiles) | _READING
    return with_paths(checked_options(options, "activations", keys), lambda p: absolute(p, base))


def plan(
    run: Run,
    /,
    path: str,
    *,
    tokens: str | None = None,
    untrained: Sequence[str] = (),
    **options: Any,
) -> Plan[Any]:
    """Read the files, and plan their probe.

    Args:
        path: The activations, as .npy, .npz or .safetensors.
        tokens: The file of their tokens.
        untrained: The activations of untrained networks on the same tokens, a file for each.
    """
    files = LabelFiles(**taken_out(options, keys_of(LabelFiles)))
    reading = taken_out(options, _READING)
    process, say = run.process, run.say
    if process is None and not files.has_labels:
        raise ProbekitError("There is nothing to read. Name the labels, or a process.")
    if tokens is None and reading:
        raise ProbekitError(
            f"{next(iter(reading))} says how to read the tokens. Name that file too."
        )
    sites, beside = read_activations(path, files.columns)
    say(f"Read {path}: " + ", ".join(f"{site} {list(x.shape)}" for site, x in sites.items()))
    twins = [_like(sites, read_activations(twin, files.columns)[0]) for twin in untrained]
    first = next(iter(sites.values()))
    if tokens is not None:
        beside = {name: x for name, x in beside.items() if name not in _TOKENS}
    if files.groups is not None or files.groups_column is not None:
        beside.pop("groups", None)
    try:
        found, used = _stored_beside(first, beside)
    except ProbekitError as error:
        raise about_file(as_path(path), error) from error
    if used:
        say(f"Also from {path}: {'; '.join(used)}.")
    shape, given, mask = first.shape, found.pop("tokens", None), found.pop("mask", None)
    per_row, column, format = len(shape) == 2, reading.get("column"), reading.get("format")
    lengths = np.full(shape[0], 1 if per_row else shape[1])
    if tokens is not None and per_row:
        if reading.keys() - {"column", "format"}:
            raise ProbekitError(
                "These activations are [rows, features], so each row has one token, and only "
                "column and format say how to read it. To hold sequences out, name them as groups."
            )
        given = read_names(tokens, column, "tokens", shape[0], format=format)
    elif tokens is not None and as_path(tokens).suffix.lower() in (".npy", ".safetensors"):
        given = read_names(tokens, column, "tokens", shape[0], format=format)  # padding and all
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
            words = read_names(tokens, column, "tokens", len(lengths), as_names(by), format)
            if isinstance(words[0][0], str) and list(map(len, words)) == lengths.tolist():
                given = words
        if "lengths" in beside and beside["lengths"].tolist() != lengths.tolist():
            raise ProbekitError(
                f"The lengths in {path} are not those of the sequences in {tokens}. Check that the "
                "two belong together."
            )
        # The reader has dropped the padding, and with a process a mask marks nothing else.
        is_needed = mask is not None and process is None
        mask = [row[:n] for row, n in zip(mask, lengths, strict=False)] if is_needed else None
    options |= found | files.read(
        tokens or path, lengths, per_row=per_row, group=reading.get("group"), format=format
    )
    options |= {"untrained": twins, "mask": mask}
    return plan_of(run, probe_activations, sites, given, process, **options)


def _stored_beside(
    site: np.ndarray, beside: Mapping[str, np.ndarray]
) -> tuple[dict[str, Any], list[str]]:
    """The tokens, mask and groups that the file of a site holds, and each of those in words."""
    found: dict[str, Any] = {}
    used, cells = [], site.shape[:-1]
    if name := next((name for name in MASKS if name in beside), None):
        found["mask"] = beside[name]
        used.append(f"{name}, as the positions to use")
    if (lengths := beside.get("lengths")) is not None:
        # As sequences of one feature, so that they are checked as a file of tokens is.
        feature = np.atleast_2d(site[..., 0])
        padded = Cells(feature.ravel(), np.full(len(feature), feature.shape[1]), [])
        mask = found.get("mask", np.ones(cells, bool))
        if mask.shape != cells:
            raise ProbekitError(f"{name} must have the shape {list(cells)}.")
        if site.ndim == 2 and "groups" not in beside:
            sizes = within_extents(padded, {"lengths": lengths}).lengths
            if sizes.sum() != len(site):
                raise ProbekitError(f"lengths must add up to the {len(site):,} rows.")
            found["groups"] = np.repeat(np.arange(len(sizes)), sizes)
            used.append("lengths, as runs of rows that are held out whole")
        elif site.ndim == 3 and not np.array_equal(mask.sum(axis=1), lengths):
            sizes = within_extents(padded, {"lengths": lengths}).lengths
            found["mask"] = mask * (np.arange(cells[1]) < sizes[:, None])
            used.append("lengths, as the number of positions before each sequence's padding")
    if "groups" in beside:
        found["groups"] = beside["groups"]
        used.append("groups, as what is held out whole")
    if name := next((name for name in _TOKENS if name in beside), None):
        if beside[name].shape != cells:
            notify(f"{name} was not read as the tokens, which must have the shape {list(cells)}.")
            return found, used
        found["tokens"] = beside[name]
        if site.ndim == 3 and "attention_mask" in beside and beside[name].dtype.kind != "U":
            found["tokens"] = {
                "input_ids": beside[name],
                "attention_mask": beside["attention_mask"],
            }
        used.append(f"{name}, as the tokens")
    return found, used


def _like(sites: Mapping[str, Any], twin: dict[str, Any]) -> dict[str, Any]:
    """A twin's arrays. Where each file has just one, the twin's takes the model's name."""
    return dict(zip(sites, twin.values(), strict=True)) if len(sites) == len(twin) == 1 else twin
