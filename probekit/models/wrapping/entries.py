"""Which tensor to read, where a submodule returns several of one shape.

A block may return (branch, stream) with the branch added already, or leave the addition to the
next block, as Mamba's does. Nudging each tensor shows which of them the rest of the network uses.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from probekit.errors import ProbekitError
from probekit.models.wrapping.faithfulness import agree, returned_by
from probekit.models.wrapping.tapped import ROOT, Tapped
from probekit.models.wrapping.taps import Placement, Tap


class Choice(NamedTuple):
    """How a site that returns several tensors is read, and the keys of those tensors."""

    read_as: str
    keys: tuple[Any, ...]


def choose_entries(model: Tapped, found: Mapping[Tap, list[Placement]]) -> dict[str, Choice]:
    """Choose how to read each site with several tensors, and give each tensor its own site."""
    choices, added = {}, {}
    for site, tap in model.taps.items():
        placements = found.get(tap, [])
        if tap == ROOT or len(placements) < 2:
            continue
        for placement in placements:
            added[f"{site}[{placement.key}]"] = entry = replace(tap, entry=placement.key)
            model.placements[entry] = placement
        model.placements[tap], read_as = _choose(model, tap, placements)
        choices[site] = Choice(read_as, tuple(placement.key for placement in placements))
    model.name_sites(model.taps | added)
    return choices


def describe_choices(choices: Mapping[str, Choice], sites: Sequence[str]) -> list[str]:
    """Return a sentence for each kind of choice that was made among `sites`."""
    alike: dict[Choice, list[str]] = {}
    for site in sites:
        if site in choices:
            alike.setdefault(choices[site], []).append(site)
    return [
        f"{first}{f' (like {len(rest)} more)' if rest else ''} returns several tensors, and is "
        f"read as {read_as}. To choose, pass sites= with "
        + " or ".join(f"'{first}[{key}]'" for key in keys)
        + "."
        for (read_as, keys), (first, *rest) in alike.items()
    ]


def _choose(model: Tapped, tap: Tap, placements: list[Placement]) -> tuple[Placement, str]:
    """Return the placement that the rest of the network uses, and a phrase that describes it."""
    ids = model.trial_ids()

    def matters(*nudges: tuple[Placement, int]) -> bool:
        def visit(value: Any) -> Any:
            size = placements[0].cells(value, ids).abs().max()
            for placement, sign in nudges:
                cells = placement.cells(value, ids)
                value = placement.with_cells(value, cells + sign * size * _ripple(cells))
            return value

        try:
            return not agree(returned_by(model, [(tap, visit)]), usual)
        except ProbekitError:  # what it returns cannot be rebuilt with another tensor
            return True

    with model.evaluating():
        usual = returned_by(model, ())
        used = [placement for placement in placements if matters((placement, 1))]
        if len(used) == 1:
            return used[0], f"entry {used[0].key!r}, the one that the rest of the network uses"
        if len(used) == 2 and used[0].axes == used[1].axes:
            first, second = used
            if not matters((first, 1), (second, -1)):
                read_as = f"the sum of entries {first.key!r} and {second.key!r}, its stream"
                return replace(first, plus=second.key), read_as
    return placements[0], f"entry {placements[0].key!r}, the first"


def _ripple(cells: Tensor) -> Tensor:
    """Return a fixed change to the activations that no norm removes."""
    return torch.arange(cells.numel(), device="cpu").sin().view(cells.shape).to(cells)
