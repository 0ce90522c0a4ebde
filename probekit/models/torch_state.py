"""Blocks that change torch's global settings or a network's modes, and put them back."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from probekit.errors import require_int

_LIBRARIES = ("torch", "transformers", "transformer_lens")  # their `train` changes no weight


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch inside the block, and give the user their own random state back afterwards."""
    seed = require_int("seed", seed, 0, 2**63 - 1)
    with ExitStack() as restore:
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(seed)
        if device is not None and device.type != "cpu":
            backend = torch.get_device_module(device.type)
            restore.callback(backend.set_rng_state, backend.get_rng_state(device), device)
            # A backend's manual_seed acts on its current device. MPS has only one.
            with backend.device(device) if hasattr(backend, "device") else nullcontext():
                backend.manual_seed(seed)
        yield


@contextmanager
def eval_mode(network: nn.Module) -> Iterator[list[str]]:
    """Call the network's own `eval`, and give each submodule its mode back afterwards.

    Yields the submodules that it would have left training. Dropout is off in those too.
    """
    modes = {module: module.training for module in network.modules()}
    if not any(modes.values()):
        yield []
        return
    # A `train` that merges and unmerges weights, as LoRA's does, would leave rounding behind.
    saved = {weight: weight.detach().to("cpu", copy=True) for weight in _at_risk(network)}
    try:
        network.eval()
        overruled = [path for path, module in network.named_modules() if module.training]
        for module in modes:
            module.training = False
        yield overruled
    finally:
        restore_modes(modes)
        for weight, value in saved.items():
            weight.data.copy_(value)


def restore_modes(modes: Mapping[nn.Module, bool]) -> None:
    """Through each module's own `train`, which may reach parts that `modules` does not list."""
    for module, mode in modes.items():  # parents come first, and set their children too
        if module.training != mode:
            module.train(mode)
            module.training = mode


def _at_risk(network: nn.Module) -> set[Tensor]:
    """The weights of submodules that are training and have a `train` of their own."""
    return {
        weight
        for module in network.modules()
        if module.training
        and getattr(module.train, "__module__", "").partition(".")[0] not in _LIBRARIES
        for weight in module.parameters()
    }


@contextmanager
def one_thread(wanted: bool = True) -> Iterator[None]:
    """For small operations, where torch's threads gain little and stall beside other programs."""
    before = torch.get_num_threads()
    if not wanted or before == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def uncompiled() -> AbstractContextManager[Any]:
    """Run compiled modules as written: compiled code skips hooks that were added after it."""
    if "torch._dynamo" not in sys.modules:  # nothing is compiled, and it is slow to import
        return nullcontext()
    return torch.compiler.set_stance("force_eager")


@contextmanager
def attention_fast_path(enabled: bool) -> Iterator[None]:
    """torch's fused encoder runs only in inference, skips hooks, and misreads a float mask."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(enabled)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Keep CUDA from rounding float32 to TF32, which has ten bits."""
    backends: Any = torch.backends
    with ExitStack() as restore:
        if device.type == "cuda" and not hasattr(backends, "fp32_precision"):  # before torch 2.9
            restore.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            matmul = torch.get_float32_matmul_precision()
            restore.callback(torch.set_float32_matmul_precision, matmul)
            backends.cudnn.allow_tf32 = backends.cuda.matmul.allow_tf32 = False
        elif device.type == "cuda":  # `allow_tf32` raises once anything has used these settings
            # The first covers all of CUDA. Those that follow it are then left untouched.
            cudnn = backends.cudnn
            for scope in (cudnn, backends.cuda.matmul, cudnn.conv, cudnn.rnn):
                if scope.fp32_precision != "ieee":
                    restore.callback(_restore_precision, scope, scope.fp32_precision)
                    scope.fp32_precision = "ieee"
        yield


def _restore_precision(scope: Any, precision: str) -> None:
    scope.fp32_precision = "none"  # if it followed a wider setting, it goes on following it
    if scope.fp32_precision != precision:
        scope.fp32_precision = precision
