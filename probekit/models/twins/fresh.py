"""A copy of a Hugging Face network with its weights as they were drawn before training."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from probekit.errors import ProbekitError
from probekit.models.copying import copy_module


def initialised_afresh(network: Any) -> nn.Module:
    """Return a copy whose weights the network's own initialiser has drawn, from torch's generator.

    Building the class anew would draw each weight two or three times, and lose the user's hooks.
    """
    blank = {weight: _blank(weight) for weight in network.parameters()}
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
        weight.copy_(built[name])
    return twin


def _blank(weight: Tensor) -> Tensor:
    """Return a parameter of NaN, which shows whether the initialiser has filled it."""
    if not weight.is_floating_point():
        raise ProbekitError("Its weights are quantised.")
    return nn.Parameter(torch.full_like(weight, torch.nan), weight.requires_grad)
