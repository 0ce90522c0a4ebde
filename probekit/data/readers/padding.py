"""Removes padding, whether a file marks it by a filler, by lengths or by a mask."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from probekit.data.readers.cells import Cells
from probekit.errors import ProbekitError, notify

FILLERS = ("-1", "-100", "nan", "NaN", "NA", "<pad>", "<PAD>", "[PAD]", "")
MASKS = ("mask", "attention_mask")
EXTENTS = ("lengths", *MASKS)


def without_fillers(cells: Cells, alphabet: Collection[str] | None) -> Cells:
    """Remove a filler such as -1 if it keeps to one end of every row. Else it is a symbol."""
    fillers = [name for name in cells.names if name in FILLERS and name not in (alphabet or ())]
    if not fillers:
        return cells
    if len(fillers) > 1 and "-1" in fillers:
        fillers.remove("-1")  # one filler is enough, so this is a symbol
    padded = cells.among(fillers)
    side = None if padded.all() else padded_side(cells, padded)
    if side is None:
        return cells
    listed = " or ".join(map(repr, fillers))
    if alphabet is None:
        if side == "start" and _is_constant(cells.count(padded)[cells.lengths > 0]):
            return cells  # it makes no rows equal in length, so it is a symbol
        others = [name for name in cells.names if name not in fillers]
        is_signed = others == ["1"] or any(name.startswith("-") for name in others)
        if side == "start" or (fillers == ["-1"] and is_signed):
            raise ProbekitError(
                f"{listed} occurs only at the {side}s of sequences, and could be padding or a "
                "symbol. List the alphabet with symbols=, leaving it out if it is padding."
            )
    notify(f"Left out {padded.sum():,} cells of {listed} that pad the {side}s of sequences.")
    return cells.keep(~padded)


def within_extents(cells: Cells, beside: Mapping[str, Any]) -> Cells:
    """Keep the cells that are real according to the `lengths` or the mask stored beside them."""
    masks = [name for name in MASKS if name in beside]
    if masks:
        cells = _masked(cells, masks[0], beside[masks[0]])
    if "lengths" not in beside:
        return cells
    lengths = np.array(beside["lengths"], object).ravel()
    if all(isinstance(n, int | float) and 0 <= n < 2**31 and n == int(n) for n in lengths):
        lengths = lengths.astype(np.int32)
        if len(cells.lengths) == 1 and lengths.sum() == len(cells.codes):
            return replace(cells, lengths=lengths)  # end to end, as hmmlearn keeps them
        if lengths.shape == cells.lengths.shape and (lengths <= cells.lengths).all():
            return _shortened(cells, lengths)
    raise ProbekitError(
        "lengths must give the length of each row of tokens, or add up to the length of one "
        "flat list of them. Correct it, or remove it."
    )


def _shortened(cells: Cells, lengths: np.ndarray) -> Cells:
    """Cut each row to its length. Rows that seem to be padded at the start are refused."""
    spare = cells.lengths - lengths
    at_end = np.repeat(np.tile([False, True], len(spare)), np.c_[lengths, spare].ravel())
    at_start = np.repeat(np.tile([True, False], len(spare)), np.c_[spare, lengths].ravel())
    if _is_constant(cells.codes[at_start]) and not _is_constant(cells.codes[at_end]):
        raise ProbekitError(
            "These rows seem to be padded at the start, and lengths cannot say so. Store a mask, "
            "with 1 for each real token."
        )
    return replace(cells, codes=cells.codes[~at_end], lengths=lengths)


def _masked(cells: Cells, name: str, mask: Any) -> Cells:
    if isinstance(mask, np.ndarray):
        fits = mask.size == len(cells.codes) and (mask.ndim == 1 or len(mask) == len(cells.lengths))
        flat = mask.ravel()
    else:
        rows = mask if isinstance(mask, list) and mask and isinstance(mask[0], list) else [mask]
        fits = [len(r) if isinstance(r, list) else -1 for r in rows] == cells.lengths.tolist()
        flat = np.fromiter((cell for row in rows for cell in row) if fits else (), object)
    if not fits or not ((flat == 0) | (flat == 1)).all():
        raise ProbekitError(f"{name} must have the shape of the tokens, and hold only 0 and 1.")
    real = flat == 1
    side = padded_side(cells, ~real)
    is_filled = _is_constant(cells.codes[~real]) and not _is_constant(cells.codes[real])
    if side is None or not (is_filled or real.all() or (side == "end" and cells.count(real).all())):
        raise ProbekitError(
            f"{name} does not seem to mark padding. It must be 1 for each real token, and 0 only "
            "at one end of the rows. Correct it, or remove it."
        )
    return cells.keep(real)


def padded_side(cells: Cells, padded: np.ndarray) -> str | None:
    """Return "start" or "end" if all `padded` cells keep to that end of their rows."""
    same_row = np.ones(len(padded), bool)
    same_row[cells.starts[cells.lengths > 0]] = False
    if not (padded[:-1] & ~padded[1:] & same_row[1:]).any():
        return "end"
    return None if (~padded[:-1] & padded[1:] & same_row[1:]).any() else "start"


def _is_constant(codes: np.ndarray) -> bool:
    return bool((codes == codes[:1]).all())
