"""Copies of modules that `copy.deepcopy` refuses, or leaves tied to the original."""

import copy
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

LARGE_BYTES = (
    2**30
)  # a network with more weights than this is not copied just to check or control it


def n_bytes(module: nn.Module) -> int:
    return sum(weight.numel() * weight.element_size() for weight in module.parameters())


def held_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return a module's buffers and the tensors in its other attributes, but no parameters."""
    found = dict(module.named_buffers())
    for path, part in module.named_modules():
        for name, value in vars(part).items():
            if name in ("_parameters", "_buffers"):
                continue
            tensors = (x for x in _reachable([value]) if isinstance(x, Tensor))
            for index, tensor in enumerate(x for x in tensors if not isinstance(x, nn.Parameter)):
                label = name if tensor is value else f"{name}[{index}]"
                found[f"{path}.{label}".lstrip(".")] = tensor
    return found


def moved_module(module: nn.Module, device: torch.device, double: bool = False) -> nn.Module:
    """Return a copy on a device, perhaps in float64. Each tensor goes straight there."""

    def move(x: Tensor) -> Tensor:
        there = x.detach().to(device, copy=True)
        there = there.double() if double and x.is_floating_point() else there
        return nn.Parameter(there, x.requires_grad) if isinstance(x, nn.Parameter) else there

    tensors = (*module.parameters(), *held_tensors(module).values())
    twin = copy_module(module, {x: move(x) for x in tensors})
    return twin.to(device)  # nothing is left to move, but recurrent layers pack their weights


def copy_module(module: nn.Module, replacing: dict[Tensor, Tensor] | None = None) -> nn.Module:
    """Return a deep copy whose hooks and patched methods act on the copy.

    Args:
        module: Left as it is.
        replacing: Tensors of the original, each with what the copy holds in its place.
    """
    # deepcopy looks in its memo first, so that is where the special cases go.
    memo: dict[int, Any] = {id(old): new for old, new in (replacing or {}).items()}
    closures: list[tuple[CellType, CellType]] = []
    attributes = [value for part in module.modules() for value in vars(part).values()]
    parts = {id(part): part for part in module.modules()}
    for value in _reachable(attributes):
        if id(value) in memo:
            continue
        if isinstance(value, Tensor) and not value.is_leaf:  # as weight_norm leaves its weight
            memo[id(value)] = value.detach().clone()
        elif isinstance(value, FunctionType) and value.__closure__:
            cells = tuple(CellType() for _ in value.__closure__)
            closures += zip(value.__closure__, cells, strict=True)
            memo[id(value)] = _with_closure(value, cells)
        elif not _can_copy(value, ChainMap({}, memo, parts)):
            memo[id(value)] = value  # an open file, a lock, a logger
    twin = copy.deepcopy(module, memo)
    for old, new in closures:
        with suppress(ValueError):  # an empty cell
            new.cell_contents = _counterpart(old.cell_contents, memo)
    return twin


def _reachable(values: list[Any]) -> Iterator[Any]:
    """Yield these values, and those inside their containers, closures and bound methods."""
    seen = set()
    while values:
        value = values.pop()
        if id(value) in seen or isinstance(value, nn.Module):
            continue
        seen.add(id(value))
        if isinstance(value, dict | list | tuple):
            values += value.values() if isinstance(value, dict) else value
        elif isinstance(value, partial):
            values += [value.func, value.args, value.keywords]
        elif isinstance(value, MethodType):
            values.append(value.__self__)
        else:
            yield value
            for cell in (value.__closure__ or ()) if isinstance(value, FunctionType) else ():
                with suppress(ValueError):
                    values += [cell.cell_contents] if callable(cell.cell_contents) else []


def _can_copy(value: Any, memo: Any) -> bool:
    if isinstance(value, Tensor | str | int | float | set | None):
        return True
    try:
        copy.deepcopy(value, memo)
    except Exception:  # whatever its class raises
        return False
    return True


def _with_closure(function: FunctionType, cells: tuple[CellType, ...]) -> FunctionType:
    twin = FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__, cells
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    vars(twin).update(vars(function))
    return twin


def _counterpart(value: Any, memo: dict[int, Any]) -> Any:
    """Return the copy's version of a value in a closure, or the value itself if it has none."""
    if isinstance(value, MethodType):
        return MethodType(value.__func__, memo.get(id(value.__self__), value.__self__))
    return memo.get(id(value), value)


@contextmanager
def operands(test: Callable[[Tensor], bool]) -> Iterator[list[Tensor]]:
    """Collect the tensors that torch computes with inside the block, if they pass `test`."""
    found: list[Tensor] = []

    class Watcher(TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            result = func(*args, **(kwargs or {}))
            given = [*args, *(kwargs or {}).values()]
            given += [item for group in given if isinstance(group, list | tuple) for item in group]
            computes = isinstance(result, Tensor | tuple) and not isinstance(result, torch.Size)
            if computes:
                found.extend(x for x in given if isinstance(x, Tensor) and test(x))
            return result

    with Watcher():
        yield found
