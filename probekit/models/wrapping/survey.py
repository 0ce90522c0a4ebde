"""Runs small inputs through a wrapped network, to find where it has a vector for each token."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from probekit.models.wrapping.tapped import ROOT, Tapped
from probekit.models.wrapping.taps import (
    Placement,
    Tap,
    find_flat_placement,
    find_placement,
    tensors_in,
)


def survey(model: Tapped, taps: Sequence[Tap]) -> dict[Tap, list[Placement]]:
    """Return the placement of every such tensor at each tap, and record the first in the model."""
    inputs = model.trial_ids(0, -1), model.trial_ids(-1, 0)
    tall, wide = (_watch(model, ids, taps, _shapes) for ids in inputs)
    size, n_cells = len(model.trial_ids()), inputs[0].numel()
    found: dict[Tap, list[Placement]] = {}
    flat = {}  # the entries that may be [n * l, d]
    for tap, calls in tall.items():
        shapes = calls[0] if calls else {}
        found[tap] = list(filter(None, (find_placement(calls, wide[tap], size, k) for k in shapes)))
        if len(calls) == 1 and wide[tap]:
            same = [key for key, shape in shapes.items() if wide[tap][0].get(key) == shape]
            flat[tap] = [key for key in same if shapes[key][:-1] == (n_cells,)]
    if watched := [tap for tap in flat if flat[tap]]:
        runs = [(ids, _watch(model, ids, watched, _copies)) for ids in (model.trial_ids(), *inputs)]
        for tap in watched:
            given = [(ids, seen[tap][0] if len(seen[tap]) == 1 else {}) for ids, seen in runs]
            found[tap] += filter(None, (find_flat_placement(key, given) for key in flat[tap]))
    model.called = {tap.path for tap, calls in tall.items() if calls}
    model.placements = {tap: placements[0] for tap, placements in found.items() if placements}
    model.widths = {
        tap: max(map(math.prod, tall[tap][0].values())) * len(tall[tap]) // n_cells
        for tap in model.placements
    }
    return found


def _watch(
    model: Tapped, ids: Tensor, taps: Sequence[Tap], note: Callable[[Any], Any]
) -> dict[Tap, list[Any]]:
    """Run the ids, and return a note of each call at each tap and of what the network returns."""
    notes: dict[Tap, list[Any]] = {tap: [] for tap in (*taps, ROOT)}

    def visit(tap: Tap, value: Any) -> None:
        notes[tap].append(note(value))

    with model.evaluating():
        visitors = [(tap, partial(visit, tap)) for tap in notes if tap != ROOT]
        visit(ROOT, model.call_tapped(ids, visitors))
    return notes


def _shapes(value: Any) -> dict[Any, tuple[int, ...]]:
    return {key: tuple(x.shape) for key, x in tensors_in(value).items()}


def _copies(value: Any) -> dict[Any, Tensor]:
    return {key: x.clone() for key, x in tensors_in(value).items()}
