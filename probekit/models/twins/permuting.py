"""A copy of a network with each weight's entries permuted: the same scale, nothing learned."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from probekit.errors import ProbekitError
from probekit.models.copying import LARGE_BYTES, copy_module, held_tensors, n_bytes

_LARGE_ENTRIES = 2**18  # of one weight
_HUGE_ENTRIES = 2**23

Draw = Callable[..., Tensor]


def permuted(network: nn.Module, seed: int, rows: Mapping[Tensor, list[int]]) -> nn.Module:
    """A copy with the entries of each parameter permuted. Tied weights stay tied.

    Of a large network it holds no large weight, but permutes the original's each time it is used.

    Args:
        network: Left as it is.
        seed: Sets the permutations.
        rows: For tables of which only some rows are used: those. The others are left at zero.
    """
    _check_weights(network)
    shuffler, masks = _Shuffler(seed), _pruning_masks(network)
    aliases: dict[tuple[Any, ...], list[Tensor]] = {}
    for tensor in (*network.parameters(), *held_tensors(network).values()):
        aliases.setdefault(_memory(tensor), []).append(tensor)
    on_demand = _plain_weights(network) if n_bytes(network) > LARGE_BYTES else set()
    replacing: dict[Tensor, Tensor] = {}
    deferred: dict[Tensor, _DrawnOnDemand] = {}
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
            deferred[replacing[weight]] = _DrawnOnDemand(draw, source)
            continue
        drawn = draw()
        for alias in shared:
            view = drawn if alias.stride() == weight.stride() else drawn.T
            view = view.view(alias.shape)
            is_parameter = isinstance(alias, nn.Parameter)
            replacing[alias] = nn.Parameter(view, alias.requires_grad) if is_parameter else view
    twin = copy_module(network, replacing)
    for module in list(twin.modules()):
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight in deferred:
                parametrize.register_parametrization(module, name, deferred[weight], unsafe=True)
    return twin


class _Shuffler:
    def __init__(self, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)
        self.random = np.random.default_rng(seed)
        self.orders: dict[tuple[int, torch.device], Tensor] = {}

    def permutation(self, weight: Tensor) -> Draw:
        """Return a function that permutes the entries of `weight`, or those of its mask alike."""
        size = weight.numel()
        if size >= _HUGE_ENTRIES:
            return self._in_piles(weight)
        if size < _LARGE_ENTRIES:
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
        counts = itertools.count(min(size // _LARGE_ENTRIES, 128))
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


class _DrawnOnDemand(nn.Module):
    """A parametrization of an empty tensor, which gives the weight only its device and dtype."""

    def __init__(self, draw: Draw, source: Tensor) -> None:
        super().__init__()

        def version() -> int:
            return 0 if source.is_inference() else source._version  # such tensors keep none

        first = version()
        self.draw, self.is_outdated = draw, lambda: version() != first

    def forward(self, empty: Tensor) -> Tensor:
        if self.is_outdated() or (self.training and torch.is_grad_enabled()):
            raise ProbekitError(
                "The untrained twin of a large model reads that model's weights, so neither can "
                "be trained while it is in use. Make another twin, or build a fresh network."
            )
        return self.draw().to(empty)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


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
    """The mask that torch's pruning keeps for each weight. It was learned, and moves with it."""
    return {
        weight: mask
        for module in network.modules()
        for name, weight in module.named_parameters(recurse=False)
        if name.endswith("_orig")
        and (mask := getattr(module, name.removesuffix("orig") + "mask", None)) is not None
    }


def _plain_weights(network: nn.Module) -> set[Tensor]:
    """The large weights that their modules look up by name each time they are used."""
    return {
        weight
        for module in network.modules()
        if not isinstance(module, nn.RNNBase | parametrize.ParametrizationList)
        for weight in module.parameters(recurse=False)
        if weight.numel() >= _LARGE_ENTRIES
    }
