"""Weights that the twin of a large network draws each time they are used, and never holds."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from probekit.errors import ProbekitError
from probekit.models.copying import LARGE_BYTES, n_bytes

LARGE_ENTRIES = 2**18  # of one weight

Draw = Callable[..., Tensor]


def weights_not_to_hold(network: nn.Module) -> set[Tensor]:
    """Return the large weights of a large network that are looked up by name at each use."""
    if n_bytes(network) <= LARGE_BYTES:
        return set()
    return {
        weight
        for module in network.modules()
        if not isinstance(module, nn.RNNBase | parametrize.ParametrizationList)
        for weight in module.parameters(recurse=False)
        if weight.numel() >= LARGE_ENTRIES
    }


class DrawnOnDemand(nn.Module):
    """A parametrization that calls `draw`, for as long as any `source` has not changed.

    The parameter under it is a stand-in, which gives the weight only its device and dtype.
    """

    def __init__(self, draw: Draw, source: Tensor | None = None) -> None:
        super().__init__()

        def version() -> int:
            return 0 if source is None or source.is_inference() else source._version

        first = version()
        self.draw, self.is_outdated = draw, lambda: version() != first

    def forward(self, stand_in: Tensor) -> Tensor:
        if self.is_outdated() or (self.training and torch.is_grad_enabled()):
            raise ProbekitError(
                "The untrained twin of a large model holds no weights of its own, so neither can "
                "be trained while it is in use. Make another twin, or build a fresh network."
            )
        return self.draw().to(stand_in)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def draw_on_demand(twin: nn.Module, draws: Mapping[Tensor, DrawnOnDemand]) -> None:
    """Have the twin draw a weight wherever it holds one of these stand-ins."""
    for module in list(twin.modules()):
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight in draws:
                parametrize.register_parametrization(module, name, draws[weight], unsafe=True)
