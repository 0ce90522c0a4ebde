"""Where the work runs, and torch's random state while it does."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from probekit.errors import ProbekitError, require_int
from probekit.models.model import Model


def resolve_device(device: str | torch.device | None) -> torch.device:
    """The device asked for, else CUDA where present, else the CPU."""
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
    """The model itself if it is there already, else a copy that is. The original never moves."""
    target = resolve_device(device)
    already_accelerated = device is None and model.device.type != "cpu"
    if already_accelerated or torch.zeros(0, device=target).device == model.device:
        return model
    moved = model.copy()
    moved.network.to(target)
    return moved


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch inside the block, and give the user their own random state back afterwards."""
    seed = require_int("seed", seed, 0, 2**63 - 1)
    gpus = [device] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield
