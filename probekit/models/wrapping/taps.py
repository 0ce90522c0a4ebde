"""Places inside someone else's module where activations are read, and how each is laid out."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence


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
class Placement:
    """Where the activations lie in what passes a tap.

    Attributes:
        key: The entry of a tuple, dict or object that holds them. None is a bare tensor.
        axes: The tensor's axes that follow the two axes of the input ids. None stands for the
            calls of a module, such as an `LSTMCell`, that runs once for each position.
        plus: A second entry, if the activations are the sum of the two.
        flat: Whether those two axes are flattened into one, as in [n * l, d].
    """

    key: Any
    axes: tuple[int | None, int | None]
    plus: Any = None
    flat: bool = False

    @property
    def stepped(self) -> bool:
        return None in self.axes

    def transposed(self) -> "Placement":
        return replace(self, axes=self.axes[::-1])

    def cells(self, value: Any, ids: Tensor) -> Tensor:
        """Return one call's activations for ids [n, l] as [n, l, d], or [n, 1, d] if stepped."""
        tensors = tensors_in(value)
        tensor = tensors[self.key] if self.plus is None else tensors[self.key] + tensors[self.plus]
        moved = self._moved(tensor, ids)
        return moved.reshape(*moved.shape[:2], -1)

    def with_cells(self, value: Any, cells: Tensor) -> Any:
        """Return a copy of `value` that holds other activations."""
        tensor = tensors_in(value)[self.key].clone()
        moved = self._moved(tensor, cells)
        moved.copy_(cells.view_as(moved))
        if self.plus is not None:
            tensor -= tensors_in(value)[self.plus]
        old = _entries(value)[self.key]
        new = _packed_like(old, tensor) if isinstance(old, PackedSequence) else tensor
        if self.key is None:
            return new
        if isinstance(value, tuple):
            items = (*value[: self.key], new, *value[self.key + 1 :])
            return type(value)(*items) if hasattr(value, "_fields") else items
        value = copy.copy(value)
        if isinstance(value, dict | list):
            value[self.key] = new
        else:
            object.__setattr__(value, self.key, new)
        return value

    def _moved(self, tensor: Tensor, like: Tensor) -> Tensor:
        """Return a view of the tensor whose first two axes are those of `like`."""
        if self.flat:
            tensor = tensor.unflatten(0, [like.shape[self.axes.index(axis)] for axis in (0, 1)])
        if self.stepped:
            tensor = tensor.unsqueeze(-1)
        return tensor.movedim([-1 if axis is None else axis for axis in self.axes], [0, 1])


Shapes = list[dict[Any, tuple[int, ...]]]  # for each call, the shape of each tensor


def find_placement(tall: Shapes, wide: Shapes, size: int, key: Any) -> Placement | None:
    """Find an entry's axes, from its shapes for ids [size, size - 1] and [size - 1, size]."""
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
    return Placement(key, (by_change[size, size - 1], by_change[size - 1, size]))


def find_flat_placement(
    key: Any, runs: Sequence[tuple[Tensor, Mapping[Any, Tensor]]]
) -> Placement | None:
    """Return the placement of an entry that is [n * l, d] in each run, or None if it is not.

    Args:
        key: The entry.
        runs: Some ids and the tensors that they gave: square ids first, then parts of them.
    """
    if any(key not in found or len(found[key]) != ids.numel() for ids, found in runs):
        return None
    (square, whole), *parts = runs

    # Shapes cannot tell the two orders apart. In the right one, a sequence has the same values
    # with one sequence fewer beside it.
    def error(placement: Placement) -> float:
        expected = placement.cells(whole, square)
        differences = (
            placement.cells(found, ids) - expected[: len(ids), : ids.shape[1]]
            for ids, found in parts
        )
        return min(float(difference.float().norm()) for difference in differences)

    best, other = sorted((Placement(key, axes, flat=True) for axes in ((0, 1), (1, 0))), key=error)
    return best if error(best) <= error(other) / 4 else None


def tensors_in(value: Any) -> dict[Any, Tensor]:
    """Return the floating-point tensors in what a module takes or returns, by key.

    A `PackedSequence` comes as its padded tensor, in the order of the batch.
    """
    entries = {
        key: pad_packed_sequence(x, batch_first=True)[0] if isinstance(x, PackedSequence) else x
        for key, x in _entries(value).items()
    }
    return {k: x for k, x in entries.items() if isinstance(x, Tensor) and x.is_floating_point()}


def _entries(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Tensor | PackedSequence):
        return {None: value}
    if isinstance(value, Mapping):
        return value
    if isinstance(value, Sequence):
        return dict(enumerate(value))
    return {"logits": getattr(value, "logits", None)} | getattr(value, "__dict__", {})


def _packed_like(packed: PackedSequence, padded: Tensor) -> PackedSequence:
    """Return a padded tensor [n, l, d] packed with the lengths and order of another."""
    rows = padded if packed.sorted_indices is None else padded[packed.sorted_indices]
    steps = [rows[:size, step] for step, size in enumerate(packed.batch_sizes.tolist())]
    return packed._replace(data=torch.cat(steps))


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


def close(a: Tensor, b: Tensor) -> bool:
    """Return whether two tensors are equal, up to rounding at the scale of their largest entry."""
    if a.shape != b.shape or not a.numel():
        return a.shape == b.shape
    tolerance = max(1e-4, 4 * torch.finfo(a.dtype).eps)
    a, b = (x.cpu().double().nan_to_num(0, 0, 0) for x in (a, b))
    return bool((a - b).abs().max() <= tolerance * a.abs().max())
