"""What a network keeps beside its parameters, brought into line with permuted ones.

Left alone, it would carry training into the twin, or break the twin and flatter the model.
"""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.utils.parametrizations import _Orthogonal, _SpectralNorm
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm

from probekit.errors import ProbekitError
from probekit.models.copying import held_tensors, operands

_POWER_ITERATIONS = 100
_TRIAL_ROWS, _STATISTICS_ROWS = 2, 64

Run = Callable[[int], object]  # runs the twin on that many random sequences


def rederive(twin: nn.Module, original: nn.Module, run: Run) -> None:
    """Recompute what the twin derives from its weights, and leave it in eval mode."""
    twin.train()  # with `eval`, this is where a module drops or rebuilds its caches
    twin.eval()
    for path, module in twin.named_modules():
        if isinstance(module, ParametrizationList):
            _redo_parametrizations(module)
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                _redo_spectral_norm(hook, module, original.get_submodule(path))
    if _unexplained(twin):
        _redo_caches(twin, original, run)
    _redo_running_statistics(twin, run)


def _redo_parametrizations(chain: ParametrizationList) -> None:
    """Draw a new orthogonal weight, and estimate each spectral norm again."""
    if any(isinstance(step, _Orthogonal) for step in chain):
        # Its parameter holds signs on the diagonal, and its buffer holds an orthogonal matrix.
        with suppress(NotImplementedError):  # then it has neither, and any parameter will do
            chain.right_inverse(torch.randn_like(chain()))
    for step in chain:
        if isinstance(step, _SpectralNorm):
            step.train()  # each call then takes a step towards the leading singular vectors
            for _ in range(_POWER_ITERATIONS):
                chain()
            step.eval()


def _redo_spectral_norm(hook: SpectralNorm, twin: nn.Module, original: nn.Module) -> None:
    """Redo torch's older spectral norm, whose estimate is arbitrary until it has trained."""

    def parts(module: nn.Module) -> tuple[Tensor, Tensor, Tensor]:
        weight, u, v = (getattr(module, f"{hook.name}_{part}") for part in ("orig", "u", "v"))
        return hook.reshape_weight_to_matrix(weight), u, v

    matrix, u, v = parts(original)
    left, right = _leading_vectors(matrix, v)
    error = (u @ matrix @ v) / (left @ matrix @ right)  # the twin's is made to be off by as much
    matrix, u, v = parts(twin)
    left, right = _leading_vectors(matrix, v)
    u.copy_(error * left)
    v.copy_(right)
    setattr(twin, hook.name, hook.compute_weight(twin, do_power_iteration=False))


def _leading_vectors(matrix: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    for _ in range(_POWER_ITERATIONS):
        left = F.normalize(matrix @ right, dim=0)
        right = F.normalize(left @ matrix, dim=0)
    return left, right


def _redo_running_statistics(twin: nn.Module, run: Run) -> None:
    """Measure the twin's own mean and variance, in each batch norm that has measured any."""
    momenta = {
        norm: norm.momentum
        for norm in twin.modules()
        if isinstance(norm, _NormBase) and norm.running_mean is not None and norm.running_mean.any()
    }
    for norm in momenta:
        norm.training, norm.momentum = True, 1.0
    if momenta:
        run(_STATISTICS_ROWS)
    for norm, momentum in momenta.items():
        norm.training, norm.momentum = False, momentum


def _unexplained(network: nn.Module) -> dict[str, Tensor]:
    """Return the tensors that are not parameters: constants, caches or something learned."""
    known = set()
    for module in network.modules():
        spectral = any(
            isinstance(hook, SpectralNorm) for hook in module._forward_pre_hooks.values()
        )
        if spectral or isinstance(module, _NormBase | _SpectralNorm | _Orthogonal):
            known |= set(module.buffers(recurse=False))
    return {
        name: x
        for name, x in held_tensors(network).items()
        if (x.is_floating_point() or x.is_complex()) and x.numel() > 1 and x not in known
    }


def _redo_caches(twin: nn.Module, original: nn.Module, run: Run) -> None:
    """Let a pass in training mode refresh what it will, and refuse what still holds training."""

    def used() -> set[str]:
        names = {x: name for name, x in (*_unexplained(twin).items(), *twin.named_parameters())}
        with operands(lambda x: x in names) as found:
            run(_TRIAL_ROWS)
        return {names[x] for x in found}

    twin.train()
    for module in twin.modules():
        if isinstance(module, _NormBase | _SpectralNorm | nn.Dropout) or module._forward_pre_hooks:
            module.training = False  # what these would change is settled separately
    in_training, moving = None, set()
    with suppress(ProbekitError):  # it may need targets in order to train
        in_training = used()
        before = {name: x.clone() for name, x in _unexplained(twin).items()}
        run(_TRIAL_ROWS)
        moving = {name for name, x in _unexplained(twin).items() if not _same(x, before.get(name))}
    twin.eval()

    in_eval, trained = used(), held_tensors(original)
    in_training = in_eval if in_training is None else in_training
    idle = {name: x for name, x in twin.named_parameters() if name not in in_eval}
    for name, x in _unexplained(twin).items():
        if name in in_eval and name in moving:
            raise ProbekitError(f"{name} is learned as the module runs, and is not a parameter.")
        if name not in in_eval or not _same(x, trained.get(name)):
            continue
        # A cache shows itself by standing in for a parameter.
        beside = [p for other, p in idle.items() if other.startswith(name[: name.rfind(".") + 1])]
        if (
            not trained[name].is_leaf
            or (name not in in_training and in_training & idle.keys())
            or any(sorted(p.shape) == sorted(x.shape) for p in beside)
        ):
            raise ProbekitError(
                f"{name} seems to be computed from the trained weights, and the module's train() "
                "and eval() do not compute it again."
            )


def _same(a: Tensor, b: Tensor | None) -> bool:
    return b is not None and a.shape == b.shape and bool(a.isclose(b.to(a), equal_nan=True).all())
