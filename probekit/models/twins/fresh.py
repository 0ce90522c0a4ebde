"""A copy of a Hugging Face network with its weights as they were drawn before training."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

from probekit.errors import ProbekitError
from probekit.models.copying import copy_module
from probekit.models.torch_state import seeded
from probekit.models.twins.on_demand import Draw, DrawnOnDemand, draw_on_demand, weights_not_to_hold

_SAMPLE_SIZE = 2**16  # entries, which give the spread to within half a per cent


def initialised_afresh(network: Any) -> nn.Module:
    """Return a copy whose weights the network's own initialiser has drawn, from torch's generator.

    Building the class anew would draw each weight two or three times, and lose the user's hooks.
    In a large network only a few rows of each large matrix are initialised. The matrix is then
    drawn at each use, from the normal distribution with their mean and spread.
    """
    tables = {part.weight for part in network.modules() if isinstance(part, nn.Embedding)}
    sampled = weights_not_to_hold(network) - tables  # a table's padding row may be any
    blank = {w: _blank(w, w in sampled) for w in network.parameters()}
    twin: Any = copy_module(network, blank)
    for module in twin.modules():
        module._is_hf_initialized = False
    twin.initialize_weights()
    # Some classes leave a few weights as their constructor made them.
    left = {name: weight for name, weight in twin.named_parameters() if weight.sum().isnan()}
    built = type(network)(copy.deepcopy(network.config)).state_dict() if left else {}
    for name, weight in left.items():
        if name not in built:
            raise ProbekitError(f"Its class does not say how to initialise {name}.")
        weight.copy_(built[name][: len(weight)] if weight.ndim else built[name])
    large = [weight for weight in blank if weight in sampled]  # in an order that does not vary
    draws = {blank[w]: DrawnOnDemand(_normal_like(blank[w], w.shape)) for w in large}
    draw_on_demand(twin, draws)
    return twin


def _blank(weight: Tensor, is_sampled: bool) -> Tensor:
    """Return a parameter of NaN, which shows whether the initialiser has filled it."""
    if not weight.is_floating_point():
        raise ProbekitError("Its weights are quantised.")
    like = weight[: math.ceil(_SAMPLE_SIZE / weight[0].numel())] if is_sampled else weight
    return nn.Parameter(torch.full_like(like, torch.nan), weight.requires_grad)


def _normal_like(sample: Tensor, shape: torch.Size) -> Draw:
    """Return a function that always draws the same matrix, with the sample's mean and spread."""
    spread, mean = map(float, torch.std_mean(sample.float()))
    seed = int(torch.randint(2**62, (), device="cpu"))

    def draw() -> Tensor:
        with seeded(seed, sample.device):
            return sample.new_empty(shape).normal_(mean, spread)

    return draw
