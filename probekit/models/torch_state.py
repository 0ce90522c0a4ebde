"""Blocks that change torch's settings or a network's modes, and put them back.

Threads take turns in the blocks that change something that they share.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from probekit.errors import require_int
from probekit.threads import taking_turns

CPU = torch.device("cpu")
_LIBRARIES = ("torch", "transformers", "transformer_lens")  # their `train` changes no weight


@contextmanager
def isolated(device: torch.device = CPU) -> Iterator[None]:
    """Leave the caller's inference mode and autocast, for work on `device`.

    If the caller has set a default device, `device` takes its place, since their own modules may
    count on there being one. All three settings belong to the calling thread alone.
    """
    with ExitStack() as blocks:
        if torch.is_inference_mode_enabled():
            blocks.enter_context(torch.inference_mode(False))
            blocks.enter_context(torch.no_grad())
        for kind in {"cpu", device.type}:
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                blocks.enter_context(torch.autocast(kind, enabled=False))
        if torch.empty(0).device not in (CPU, device):
            blocks.enter_context(torch.device(device))
        yield


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Run the block `isolated` and seeded, and give the user their own random state back."""
    seed = require_int("seed", seed, 0, 2**63 - 1)
    with taking_turns(), isolated(device), ExitStack() as restore:
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            backend = torch.get_device_module(device.type)
            restore.callback(backend.set_rng_state, backend.get_rng_state(device), device)
            # A backend's manual_seed acts on its current device. MPS has only one.
            with backend.device(device) if hasattr(backend, "device") else nullcontext():
                backend.manual_seed(seed)
        yield


@contextmanager
def reading(network: nn.Module, device: torch.device) -> Iterator[list[str]]:
    """Run a network with the arithmetic that it trained with, without gradients or dropout.

    Yields the submodules that its own `eval` would have left in training mode.
    """
    with (
        taking_turns(),
        isolated(device),
        torch.no_grad(),
        uncompiled(),
        attention_fast_path(False),
        full_precision(device),
        unscaled(network),
        _eval_mode(network) as overruled,
    ):
        yield overruled


@contextmanager
def unscaled(network: nn.Module) -> Iterator[None]:
    """Keep RWKV's weights as they are in training.

    In eval mode it would divide some of them, in place, and its residual stream by powers of two.
    """
    parts: list[Any] = [part for part in network.modules() if "layers_are_rescaled" in vars(part)]
    with ExitStack() as restore:
        for part in parts:
            mode, part.training = part.training, True
            with torch.inference_mode(next(part.parameters()).is_inference()):
                part._rescale_layers()  # undoes what the user's own evaluation has left
            part.training = mode
            restore.callback(setattr, part, "layers_are_rescaled", False)
            restore.callback(setattr, part.config, "rescale_every", part.config.rescale_every)
            part.config.rescale_every = 0
        yield


@contextmanager
def _eval_mode(network: nn.Module) -> Iterator[list[str]]:
    """Call the network's own `eval`, and give each submodule its mode back afterwards."""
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
    """Put modes back through each module's own `train`, which may reach unlisted parts."""
    for module, mode in modes.items():  # parents come first, and set their children too
        if module.training != mode:
            module.train(mode)
            module.training = mode


def _at_risk(network: nn.Module) -> set[Tensor]:
    """Return the weights of submodules that are training and have a `train` of their own."""
    return {
        weight
        for module in network.modules()
        if module.training
        and getattr(module.train, "__module__", "").partition(".")[0] not in _LIBRARIES
        for weight in module.parameters()
    }


@contextmanager
def one_thread(wanted: bool = True) -> Iterator[None]:
    """Run torch on one thread. On small operations more gain little, and stall when busy."""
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
    """Switch torch's fused encoder on or off. It skips hooks, and misreads a float mask."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(enabled)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


def rounds_float32(device: torch.device) -> bool:
    """Return whether torch may compute float32 products on this device in TF32 or bfloat16."""
    matmul = getattr(torch.backends.mkldnn, "matmul", None)  # from torch 2.9
    on_cpu = matmul.fp32_precision if matmul else torch.get_float32_matmul_precision()
    return device.type == "cuda" or on_cpu not in ("none", "ieee", "highest")


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Keep torch from rounding float32 to TF32 or bfloat16, which have ten and seven bits."""
    backends: Any = torch.backends
    cudnn = backends.cudnn
    with ExitStack() as restore:
        if rounds_float32(device) and not hasattr(backends, "fp32_precision"):  # before torch 2.9
            restore.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            matmul = torch.get_float32_matmul_precision()
            restore.callback(torch.set_float32_matmul_precision, matmul)
            cudnn.allow_tf32 = False
            torch.set_float32_matmul_precision("highest")
        elif rounds_float32(device):
            # The first covers all of CUDA. Those that follow it are then left untouched.
            scopes = [cudnn, backends.cuda.matmul, cudnn.conv, cudnn.rnn]
            _allow_cudnn_flags(restore)
            for scope in scopes if device.type == "cuda" else [backends.mkldnn.matmul]:
                if scope.fp32_precision != "ieee":
                    restore.callback(_restore_precision, scope, scope.fp32_precision)
                    scope.fp32_precision = "ieee"
        yield


def _allow_cudnn_flags(restore: ExitStack) -> None:
    """Let a forward pass enter `torch.backends.cudnn.flags` while `fp32_precision` is changed.

    That reads the older setting `allow_tf32`, which raises once the two disagree. Changing it too
    would cut its tie to the newer one for good, so it is only made to answer False.
    """
    cudnn, core = torch.backends.cudnn, torch._C
    with suppress(RuntimeError):  # the caller has made them disagree already
        before = cudnn.allow_tf32

        def answer() -> bool:
            restore.callback(setattr, cudnn, "allow_tf32", before)  # `flags` will overwrite it
            return False

        restore.callback(setattr, core, "_get_cudnn_allow_tf32", core._get_cudnn_allow_tf32)
        core._get_cudnn_allow_tf32 = answer


def _restore_precision(scope: Any, precision: str) -> None:
    scope.fp32_precision = "none"  # if it followed a wider setting, it goes on following it
    if scope.fp32_precision != precision:
        scope.fp32_precision = precision
