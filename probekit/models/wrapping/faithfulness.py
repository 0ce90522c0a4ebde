"""Checks, against a wrapped module's own forward pass, that reading it changes nothing."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from probekit.errors import ProbekitError
from probekit.models.torch_state import attention_fast_path, reading
from probekit.models.wrapping.tapped import Tapped
from probekit.models.wrapping.taps import Visitor, close, tensors_in


def check_faithful(model: Tapped) -> None:
    """Refuse a module that hooks change, and note each way of running it that differs."""
    with reading(model.network, model.device) as overruled:
        if overruled:
            model.assume(
                f"{model.name}'s own eval() leaves {overruled[0] or 'it'} in training mode. It is "
                "read with every submodule in eval mode."
            )
        own = returned_by(model, ())
        hooked = returned_by(model, [(tap, lambda _: None) for tap in model.taps.values()])
        if not agree(returned_by(model, ()), own):
            return  # it depends on chance or keeps a state, which the causality check reports
        if not agree(hooked, own):
            raise ProbekitError(
                f"{model.name} returns other values when hooks read its submodules, so what they "
                "read is not what it computes. Turn off any fused or fast path that it has."
            )
        model.stops_early = True
        model._activations(model.trial_ids(), model.default_sites[:1], ())
        model.stops_early = agree(returned_by(model, ()), own)  # it may tidy up as a pass ends
        with suppress(ProbekitError), torch.enable_grad():  # it may be built for inference alone
            if not agree(returned_by(model, ()), own):
                model.assume(
                    f"{model.name} returns other values with gradients on, as in training, than "
                    "with them off. It is read with them off. Turn off any fast path that it has."
                )
        if any(isinstance(part, nn.MultiheadAttention) for part in model.network.modules()):
            with suppress(ProbekitError), attention_fast_path(True):
                if not agree(returned_by(model, ()), own):
                    model.assume(
                        f"torch's fast path for attention changes what {model.name} returns, as it "
                        "does with a float mask. It is read without that path, as it trains; your "
                        "own evaluation under no_grad may differ."
                    )


def returned_by(model: Tapped, visitors: Sequence[Visitor]) -> dict[Any, Tensor]:
    """Return the tensors that the network gives for a small input, with these visitors."""
    returned = model.call_tapped(model.trial_ids(), visitors)
    return {key: x.detach().clone() for key, x in tensors_in(returned).items()}


def agree(first: dict[Any, Tensor], second: dict[Any, Tensor]) -> bool:
    return first.keys() == second.keys() and all(close(first[key], second[key]) for key in first)
