"""Where the work runs."""

import copy

import torch

from probekit.errors import ProbekitError, notify
from probekit.models.model import Model
from probekit.models.torch_state import seeded

__all__ = ["on_device", "resolve_device", "seeded"]


def resolve_device(device: str | torch.device | None) -> torch.device:
    """Return the device asked for, else CUDA where present, else the CPU."""
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        chosen = torch.device(device)
        torch.zeros(1, device=chosen).item()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ProbekitError(
            f"The device {device!r} is not available to this build of torch. Use 'cpu', or leave "
            "device out."
        ) from error
    return chosen


def on_device(model: Model, device: str | torch.device | None) -> Model:
    """Return the model if it is on the device, else a copy that is. The original never moves.

    With no device named, a model stays where it is if it was put there or cannot run elsewhere.
    """
    target = torch.zeros(0, device=resolve_device(device)).device  # with its index
    places = {weight.device for weight in model.network.parameters()} | {model.device}
    dispatched = any(hasattr(part, "_hf_hook") for part in model.network.modules())
    if places == {target} or (device is None and (dispatched or places != {torch.device("cpu")})):
        return model
    if dispatched:
        raise ProbekitError(
            f"accelerate has placed {model.name} on {', '.join(sorted(map(str, places)))}, and "
            "its hooks would undo a move. Leave device out, or load it without a device_map."
        )
    try:
        return model.moved(target)
    except (ProbekitError, RuntimeError, TypeError) as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        if device is not None:
            raise ProbekitError(
                f"{model.name} cannot run on {target}: {cause}. If its forward makes tensors, give "
                f"them device=ids.device. Or pass device='{model.device}'."
            ) from error
    note = f"{model.name} cannot run on {target} ({cause}), so it runs on the CPU."
    notify(note)
    staying = copy.copy(model)
    staying.assume(note)
    return staying
