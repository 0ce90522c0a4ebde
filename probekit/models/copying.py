"""Copies of modules that `copy.deepcopy` refuses, or leaves tied to the original."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def copy_module(module: nn.Module, replacing: dict[Tensor, Tensor] | None = None) -> nn.Module:
    """A deep copy whose hooks and patched methods act on the copy.

    Args:
        module: Left as it is.
        replacing: Parameters of the original, each with what the copy holds in its place.
    """
    # deepcopy looks in its memo first, so that is where the special cases go.
    memo: dict[int, Any] = {id(old): new for old, new in (replacing or {}).items()}
    closures: list[tuple[CellType, CellType]] = []
    attributes = [value for part in module.modules() for value in vars(part).values()]
    for value in _reachable(attributes):
        if isinstance(value, Tensor) and not value.is_leaf:  # as weight_norm leaves its weight
            memo[id(value)] = value.detach().clone()
        elif isinstance(value, FunctionType) and value.__closure__:
            cells = tuple(CellType() for _ in value.__closure__)
            closures += zip(value.__closure__, cells, strict=True)
            memo[id(value)] = _with_closure(value, cells)
        elif not _can_copy(value, module):
            memo[id(value)] = value  # an open file, a lock, a logger
    twin = copy.deepcopy(module, memo)
    for old, new in closures:
        with suppress(ValueError):  # an empty cell
            new.cell_contents = _counterpart(old.cell_contents, memo)
    return twin


def _reachable(values: list[Any]) -> Iterator[Any]:
    """These values, and those inside their containers, closures and bound methods."""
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


def _can_copy(value: Any, module: nn.Module) -> bool:
    if isinstance(value, Tensor | str | int | float | set | None):
        return True
    try:
        copy.deepcopy(value, {id(part): part for part in module.modules()})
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
    """The copy's version of something in a closure, or the thing itself if it has none."""
    if isinstance(value, MethodType):
        return MethodType(value.__func__, memo.get(id(value.__self__), value.__self__))
    return memo.get(id(value), value)


@contextmanager
def operations(test: Callable[[Tensor], bool]) -> Iterator[list[str]]:
    """Lists the torch operations inside the block that compute with a tensor that passes `test`."""
    found: list[str] = []

    class Watcher(TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            result = func(*args, **(kwargs or {}))
            given = [*args, *(kwargs or {}).values()]
            given += [item for group in given if isinstance(group, list | tuple) for item in group]
            computes = isinstance(result, Tensor | tuple) and not isinstance(result, torch.Size)
            if computes and any(isinstance(x, Tensor) and test(x) for x in given):
                found.append(getattr(func, "__name__", ""))
            return result

    with Watcher():
        yield found
