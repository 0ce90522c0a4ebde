"""A copy of a network with each weight's entries permuted: the same scale, nothing learned."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from probekit.errors import ProbekitError
from probekit.models.copying import copy_module, held_tensors
from probekit.models.twins.on_demand import (
    LARGE_ENTRIES,
    Draw,
    DrawnOnDemand,
    draw_on_demand,
    weights_not_to_hold,
)

_HUGE_ENTRIES = 2**23  # of one weight


def permuted(network: nn.Module, seed: int, rows: Mapping[Tensor, list[int]]) -> nn.Module:
    """Return a copy with the entries of each parameter permuted. Tied weights stay tied.

    The copy of a large network holds no large weight, but permutes the original's as it is used.

    Args:
        network: Left as it is.
        seed: Sets the permutations.
        rows: The rows in use, of each table that is used in part. The others are left at zero.
    """
    _check_weights(network)
    shuffler, masks = _Shuffler(seed), _pruning_masks(network)
    aliases: dict[tuple[Any, ...], list[Tensor]] = {}
    for tensor in (*network.parameters(), *held_tensors(network).values()):
        aliases.setdefault(_memory(tensor), []).append(tensor)
    on_demand = weights_not_to_hold(network)
    replacing: dict[Tensor, Tensor] = {}
    deferred: dict[Tensor, DrawnOnDemand] = {}
    for weight in network.parameters():
        if weight in replacing or not _is_learned(weight):
            continue
        source, shared = weight.detach(), aliases[_memory(weight)]
        if weight in rows:
            draw = shuffler.rows_of(source, rows[weight])
        else:
            draw = shuffler.permutation(source)
            if weight in masks:
                replacing[masks[weight]] = draw(masks[weight])
        if weight in on_demand and len(shared) == 1:
            replacing[weight] = nn.Parameter(source.new_empty(0), requires_grad=False)
            deferred[replacing[weight]] = DrawnOnDemand(draw, source)
            continue
        drawn = draw()
        for alias in shared:
            view = drawn if alias.stride() == weight.stride() else drawn.T
            view = view.view(alias.shape)
            is_parameter = isinstance(alias, nn.Parameter)
            replacing[alias] = nn.Parameter(view, alias.requires_grad) if is_parameter else view
    twin = copy_module(network, replacing)
    draw_on_demand(twin, deferred)
    return twin


class _Shuffler:
    """Draws the permutations of one twin, from one seed."""

    def __init__(self, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)
        self.random = np.random.default_rng(seed)
        self.orders: dict[tuple[int, torch.device], Tensor] = {}

    def permutation(self, weight: Tensor) -> Draw:
        """Return a function that permutes the entries of `weight`, or those of its mask alike."""
        size = weight.numel()
        if size >= _HUGE_ENTRIES:
            return self._in_piles(weight)
        if size < LARGE_ENTRIES:
            order = torch.randperm(size, generator=self.generator, device="cpu").to(weight.device)
            return lambda x=weight: x.flatten()[order].view(x.shape)
        order, shift = self._shared_order(size, weight.device), int(self.random.integers(size))
        return lambda x=weight: x.flatten().roll(shift).index_select(0, order).view(x.shape)

    def _shared_order(self, size: int, device: torch.device) -> Tensor:
        """Return the one random order for this size, as drawing it costs more than applying it.

        Whatever it is applied to is first rotated by its own amount, so that no two are aligned.
        """
        if (size, device) not in self.orders:
            order = torch.randperm(size, generator=self.generator, dtype=torch.int32, device="cpu")
            self.orders[size, device] = order.to(device)
        return self.orders[size, device]

    def _in_piles(self, weight: Tensor) -> Draw:
        """Deal the entries into piles that fit the processor's cache, and permute each pile.

        The number of piles has no factor in common with a row's length, so each pile is an even
        sample of all the rows and columns.
        """
        size = weight.numel()
        counts = itertools.count(min(size // LARGE_ENTRIES, 128))
        n_piles = next(n for n in counts if math.gcd(n, size) == 1)
        height = size // n_piles
        order = self._shared_order(height, weight.device)
        start, *shifts = self.random.integers(size, size=n_piles + 1).tolist()

        def draw(x: Tensor = weight) -> Tensor:
            entries = x.flatten().roll(start)  # this alone moves the few that fill no pile
            dealt = entries[: n_piles * height]
            piles = dealt.view(height, n_piles).T.contiguous()
            for pile, shift, out in zip(piles, shifts, dealt.view_as(piles), strict=True):
                torch.index_select(pile.roll(shift), 0, order, out=out)
            return entries.view(x.shape)

        return draw

    def rows_of(self, table: Tensor, rows: list[int]) -> Draw:
        """Return a function that draws only these rows of a permuted table, and zeros elsewhere."""
        chosen = self.random.choice(table.numel(), table[rows].shape, replace=False)
        values = table.flatten()[torch.from_numpy(chosen).to(table.device)]

        def draw() -> Tensor:
            if table.device.type == "cpu":  # NumPy's zeros take no memory until they are written to
                drawn = torch.from_numpy(np.zeros(table.nbytes, np.uint8)).view(table.dtype)
            else:
                drawn = table.new_zeros(table.numel())
            drawn = drawn.view(table.shape)
            drawn[rows] = values
            return drawn

        return draw


def _check_weights(network: nn.Module) -> None:
    for path, module in network.named_modules():
        own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        in_bytes = ("weight" in name and x.dtype in (torch.int8, torch.uint8) for name, x in own)
        if hasattr(module, "_packed_params") or any(in_bytes):
            raise ProbekitError(
                f"The weights of {path or 'the module'} are quantised, and cannot be permuted "
                "apart from their scales."
            )


def _is_learned(weight: Tensor) -> bool:
    """Return whether a parameter is a weight, and not an index or an attention mask."""
    if not (weight.is_floating_point() or weight.is_complex()):
        return False
    is_square = weight.dim() > 1 and weight.shape[-1] == weight.shape[-2] > 1
    if is_square and not weight.requires_grad and not weight.is_complex():
        seen, hidden = weight.flatten()[0], weight.flatten()[weight.shape[-1] - 1]
        is_seen = weight == seen
        if not is_seen.triu(1).any() and (is_seen | (weight == hidden)).all():
            return False
    return bool(weight.sum().isfinite() or not weight.isinf().any())  # the sum is far quicker


def _memory(tensor: Tensor) -> tuple[Any, ...]:
    """Return a key that tensors share if they are one matrix, or its transpose."""
    if tensor.layout == torch.strided and tensor.numel():
        dense = tensor.is_contiguous() or (tensor.dim() == 2 and tensor.T.is_contiguous())
        if dense:
            return tensor.device, tensor.data_ptr(), tensor.dtype, *sorted(tensor.shape)
    return (id(tensor),)


def _pruning_masks(network: nn.Module) -> dict[Tensor, Tensor]:
    """Return torch's pruning mask for each weight. It was learned, so it is permuted too."""
    return {
        weight: mask
        for module in network.modules()
        for name, weight in module.named_parameters(recurse=False)
        if name.endswith("_orig")
        and (mask := getattr(module, name.removesuffix("orig") + "mask", None)) is not None
    }
