"""`probe_activations`: the same probe, on activations that were computed elsewhere."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from probekit.arrays import Ints, is_tensor, precision, to_numpy
from probekit.data.tokens import Sequences, as_sequences
from probekit.errors import ProbekitError, require_choice
from probekit.probing.controls import Stream
from probekit.probing.rivals import conclude
from probekit.probing.study import Study, check_request
from probekit.probing.subjects import Subject, check_same_widths, split_concat, wants_concat
from probekit.probing.targets import is_several
from probekit.processes.process import Process
from probekit.processes.rows import Rows, rows_of

_BATCH_VALUES = 2**22
_CHECKED_PAIRS = 64


def probe_activations(
    activations: Mapping[str, Any] | Any,
    tokens: Any,
    process: Process,
    *,
    untrained: Sequence[Mapping[str, Any]] | None = None,
    lengths: Sequence[int] | None = None,
    mask: Any = None,
    target: Any = "beliefs",
    sites: str | Sequence[str] | None = None,
    concat: bool | None = None,
    protocol: str = "held_out",
    split: str = "prefixes",
    seed: int = 0,
    progress: bool = True,
) -> Any:
    """Probe arrays from any framework, with the folds, controls and report of `probe`.

    Args:
        activations: For each site, an array or tensor [n, L, d], or a list of [length, d].
            Memory-mapped arrays are read a batch at a time. Leave out any BOS position.
        tokens: The process's tokens [n, L], or a list of sequences. Padding may be negative;
            any other padding needs `lengths` or `mask`.
        process: Supplies the beliefs.
        untrained: The activations of a few untrained networks on the same tokens, laid out
            likewise. Without them there is no verdict.
        lengths: How many tokens of each sequence are real; the rest is padding.
        mask: [n, L], true at real tokens. Padding may be on either side.

    The other arguments, and the result, are those of `probe`.
    """
    check_request(process, protocol, split, seed)
    arrays = _by_site(activations)
    asked, demanded = split_concat(sites)
    for site in asked or ():
        require_choice("site", site, arrays)
    arrays = {site: arrays[site] for site in asked or arrays}
    sequences, layout = _unpadded(tokens, lengths, mask, process)
    widths = {site: layout.width(site, array) for site, array in arrays.items()}
    concat = wants_concat(widths, demanded, concat)
    given = untrained if isinstance(untrained, list | tuple) else [untrained]
    twins = [_by_site(twin) for twin in given if twin is not None]
    for twin in twins:
        check_same_widths({s: layout.width(s, twin[s]) for s in widths if s in twin}, widths)
    doubts = _alignment_warnings(arrays, sequences, layout)

    rows = rows_of(process, sequences, numbers=layout.used)
    study = Study(process, rows, target=target, protocol=protocol, split=split, seed=seed)

    def stream(source: Mapping[str, Any]) -> Stream:
        return partial(_read, {site: source[site] for site in widths}, study.rows, layout, widths)

    families = {"given": [partial(stream, twin) for twin in twins]} if twins else {}
    subject = Subject("activations", widths, concat, stream(arrays), families, doubts=doubts)
    return conclude(study, study.examine(subject, progress), is_several(target))


class _Layout:
    """Where each real token's activation stands in the user's arrays."""

    def __init__(self, padded: Ints, starts: Ints, lengths: Ints) -> None:
        self.padded, self.used = padded, np.flatnonzero(lengths)
        self.starts, self.lengths = starts, lengths

    def width(self, site: str, array: Any) -> int:
        is_list = not hasattr(array, "shape")
        shapes = [np.shape(item) for item in array] if is_list else [array.shape[1:]] * len(array)
        fits = len(shapes) == len(self.padded) and all(
            len(shape) == 2 and shape[1] == shapes[0][1] > 0 and shape[0] in allowed
            for shape, allowed in zip(shapes, self._allowed_lengths(), strict=True)
        )
        if not fits:
            got = [len(shapes), *shapes[0]] if shapes else []
            raise ProbekitError(
                f"The activations at {site} are {got}, but the tokens are [{len(self.padded)}, "
                f"{self.padded.max()}]. They must be [sequences, length, features], with one "
                "position for each token: drop any BOS position, and put the sequences first."
            )
        if "complex" in str(getattr(array[0], "dtype", "")):
            raise ProbekitError(
                f"The activations at {site} are complex. Put their real and imaginary parts side "
                "by side."
            )
        return int(shapes[0][1])

    def _allowed_lengths(self) -> Iterator[tuple[int, int]]:
        longest = self.padded.max()
        return ((own, longest) for own in self.padded)

    def take(self, array: Any, sequence: Ints, position: Ints) -> Any:
        """The activations [m, d] at cells counted without padding or empty sequences."""
        sequence = self.used[sequence]
        position = position + self.starts[sequence]
        if hasattr(array, "shape"):
            taken = array[sequence, position]
            return taken.detach() if is_tensor(taken) else np.asarray(taken)
        runs = np.split(np.arange(len(sequence)), np.flatnonzero(np.diff(sequence)) + 1)
        return np.concatenate([to_numpy(array[sequence[run[0]]])[position[run]] for run in runs])


def _by_site(activations: Any) -> dict[str, Any]:
    if hasattr(activations, "keys"):
        arrays = {str(site): activations[site] for site in activations.keys()}  # noqa: SIM118
    else:
        arrays = {"activations": activations}
    if not arrays or "concat" in arrays or not all(hasattr(a, "__len__") for a in arrays.values()):
        raise ProbekitError(
            "Pass activations as {site: array [n, L, d]}, with at least one site and none named "
            "'concat'."
        )
    return arrays


def _unpadded(tokens: Any, lengths: Any, mask: Any, process: Process) -> tuple[list[Ints], _Layout]:
    if isinstance(tokens, Sequences | os.PathLike) or not isinstance(
        getattr(tokens, "tokens", tokens), Iterable
    ):
        tokens = as_sequences(tokens, process.symbols)  # matches symbols by name, or says why not
    tokens = getattr(tokens, "tokens", tokens)
    given = [np.array(list(row)) if isinstance(row, str) else to_numpy(row) for row in tokens]
    if not given or any(row.ndim != 1 for row in given):
        raise ProbekitError("tokens must be [sequences, length], or a list of sequences.")
    padded = np.array([len(row) for row in given])
    if lengths is not None:
        lengths = to_numpy(lengths)
        valid = lengths.shape == padded.shape and lengths.dtype.kind in "iu" and mask is None
        if not valid or ((lengths < 0) | (lengths > padded)).any():
            raise ProbekitError(
                f"lengths must be {len(given)} whole numbers, none past its sequence's end, and "
                "cannot be given with mask."
            )
        real = [np.arange(size) < length for size, length in zip(padded, lengths, strict=True)]
    elif mask is not None:
        real = [to_numpy(row).astype(bool) for row in mask]
        if [row.shape for row in real] != [row.shape for row in given]:
            raise ProbekitError("mask must have the shape of tokens.")
    else:
        real = [~(row < 0) if row.dtype.kind in "if" else np.ones(len(row), bool) for row in given]
    starts = np.array([row.argmax() if len(row) else 0 for row in real])
    sizes = np.array([row.sum() for row in real])
    for number, (row, start, size) in enumerate(zip(real, starts, sizes, strict=True)):
        if not row[start : start + size].all():
            raise ProbekitError(
                f"Sequence {number} has padding between its tokens. It may only be at the ends."
            )
    unpadded = [row[kept] for row, kept in zip(given, real, strict=True)]
    return as_sequences(unpadded, process.symbols), _Layout(padded, starts, sizes)


def _read(
    arrays: Mapping[str, Any], rows: Rows, layout: _Layout, widths: Mapping[str, int]
) -> Iterator[tuple[slice, dict[str, Any]]]:
    stride = max(1, _BATCH_VALUES // sum(widths.values()))
    for start in range(0, len(rows), stride):
        part = slice(start, start + stride)
        cells = rows.origin[rows.sequence[part]], rows.position[part]
        yield part, {site: layout.take(array, *cells) for site, array in arrays.items()}


def _alignment_warnings(
    arrays: Mapping[str, Any], sequences: list[Ints], layout: _Layout
) -> list[str]:
    """At position 0, activations should follow the first token and nothing else.

    Arrays cannot tell later tokens from noise, so this warns where `probe` would refuse.
    """
    first = np.array([sequence[0] for sequence in sequences])
    order = np.argsort(first, kind="stable")
    is_alike = first[order[1:]] == first[order[:-1]]

    def differ(array: Any, pairs: Ints) -> bool:
        pairs = pairs[:: max(1, len(pairs) // _CHECKED_PAIRS)]
        taken = [layout.take(array, order[side], 0 * pairs) for side in (pairs, pairs + 1)]
        x, y = (to_numpy(side).astype(float) for side in taken)
        return bool(np.linalg.norm(x - y) > max(4 * precision(taken[0]), 1e-3) * np.linalg.norm(x))

    for site, array in arrays.items():
        if is_alike.any() and differ(array, np.flatnonzero(is_alike)):
            return [
                f"Sequences with the same first token have different activations there, at {site}. "
                "They may depend on later tokens, be out of step with the tokens, or have been "
                "taken with dropout on. If they depend on later tokens, these scores are void."
            ]
    if not is_alike.all() and not any(
        differ(a, np.flatnonzero(~is_alike)) for a in arrays.values()
    ):
        return [
            "The activations at position 0 are the same whatever the first token, as at a BOS "
            "position. If it is one, every position is a token behind: drop it."
        ]
    return []
