"""Places inside someone else's module where activations are read, and how each is laid out."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn


@dataclass(frozen=True)
class Tap:
    """The output of the submodule at `path`, or with `before` its input.

    Where that holds several tensors, `entry` may pick one. With `arguments`, it is all that the
    submodule is given, bound to the names in its `forward`.
    """

    path: str
    before: bool = False
    entry: Any = None
    arguments: bool = False


Visitor = tuple[Tap, Callable[[Any], Any]]


@dataclass(frozen=True)
class Layout:
    """Where the activations lie in what passes a tap.

    Attributes:
        key: The entry of a tuple, dict or object that holds them. None is a bare tensor.
        axes: The tensor's axes that follow the two axes of the input ids. None stands for the
            calls of a module, such as an `LSTMCell`, that runs once for each position.
        plus: A second entry, if the activations are the sum of the two.
        flat: Whether the sequences lie end to end, as [n * l, d]. Then `cells` has an n of 1.
    """

    key: Any
    axes: tuple[int | None, int | None]
    plus: Any = None
    flat: bool = False

    @property
    def stepped(self) -> bool:
        return None in self.axes

    def transposed(self) -> "Layout":
        return replace(self, axes=self.axes[::-1])

    def cells(self, value: Any) -> Tensor:
        """One call's activations as [n, l, d], where l is 1 if it is stepped."""
        tensors = tensors_in(value)
        tensor = tensors[self.key] if self.plus is None else tensors[self.key] + tensors[self.plus]
        moved = self._moved(tensor)
        return moved.reshape(*moved.shape[:2], -1)

    def with_cells(self, value: Any, cells: Tensor) -> Any:
        """`value` holding other activations."""
        tensor = tensors_in(value)[self.key].clone()
        self._moved(tensor).copy_(cells.view_as(self._moved(tensor)))
        if self.plus is not None:
            tensor -= tensors_in(value)[self.plus]
        if self.key is None:
            return tensor
        if isinstance(value, tuple):
            items = (*value[: self.key], tensor, *value[self.key + 1 :])
            return type(value)(*items) if hasattr(value, "_fields") else items
        value = copy.copy(value)
        if isinstance(value, dict | list):
            value[self.key] = tensor
        else:
            object.__setattr__(value, self.key, tensor)
        return value

    def _moved(self, tensor: Tensor) -> Tensor:
        if self.flat:
            return tensor[None]
        if self.stepped:
            tensor = tensor.unsqueeze(-1)
        return tensor.movedim([-1 if axis is None else axis for axis in self.axes], [0, 1])


Shapes = list[dict[Any, tuple[int, ...]]]  # for each call, the shape of each tensor


def find_layout(tall: Shapes, wide: Shapes, size: int, key: Any) -> Layout | None:
    """From the shapes for ids [size, size - 1] and [size - 1, size], which tell the axes apart."""
    if not tall or not wide or len({call.get(key) for call in tall}) != 1:
        return None
    first, second = tall[0].get(key), wide[0].get(key)
    if first is None or second is None or len(first) != len(second):
        return None
    changes: dict[int | None, tuple[int, int]] = dict(enumerate(zip(first, second, strict=True)))
    if (len(tall), len(wide)) != (1, 1):
        changes[None] = (len(tall), len(wide))
    moving = {
        axis: change for axis, change in changes.items() if change[0] != change[1] or axis is None
    }
    by_change = {change: axis for axis, change in moving.items()}
    if sorted(moving.values()) != [(size - 1, size), (size, size - 1)]:
        return None
    return Layout(key, (by_change[size, size - 1], by_change[size - 1, size]))


def tensors_in(value: Any) -> dict[Any, Tensor]:
    """The floating-point tensors in what a module takes or returns, by key."""
    if isinstance(value, Tensor):
        entries: Mapping[Any, Any] = {None: value}
    elif isinstance(value, Mapping):
        entries = value
    elif isinstance(value, Sequence):
        entries = dict(enumerate(value))
    else:
        entries = {"logits": getattr(value, "logits", None)} | getattr(value, "__dict__", {})
    return {k: x for k, x in entries.items() if isinstance(x, Tensor) and x.is_floating_point()}


@contextmanager
def tapping(network: nn.Module, visitors: Sequence[Visitor]) -> Iterator[None]:
    """Show each visitor what passes its tap. What it returns, unless None, goes on instead."""
    with ExitStack() as hooks:
        for tap, visit in visitors:
            hooks.enter_context(_hook(network.get_submodule(tap.path), tap, visit))
        yield


def _hook(module: nn.Module, tap: Tap, visit: Callable[[Any], Any]) -> Any:
    if tap.arguments:
        bind = inspect.signature(module.forward).bind
        return module.register_forward_pre_hook(
            lambda _module, args, kwargs: visit(bind(*args, **kwargs)), with_kwargs=True
        )
    if not tap.before:
        return module.register_forward_hook(lambda _module, _args, output: visit(output))

    def on_input(_module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        name = next(iter(kwargs), "")
        changed = visit(args[0] if args else kwargs.get(name))
        if changed is None:
            return None
        return ((changed, *args[1:]), kwargs) if args else (args, kwargs | {name: changed})

    return module.register_forward_pre_hook(on_input, with_kwargs=True)
