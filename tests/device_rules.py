"""An accelerator's rules, without the accelerator.

    with pretend_device("mps") as device:
        pk.probe(model, process, device="mps")

Inside the block, tensors can be put on that device. They stay in the CPU's memory but report the
device, and torch raises where a real one would: on mixing them with the CPU's, on `.numpy()`, and
on MPS for float64. It does not imitate a device's rounding, its missing operations or its speed.
"""

import weakref
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as"}


class DeviceRules(TorchFunctionMode):
    """It marks storages, so that views, parameters and `.data` are wherever their storage is.

    Attributes:
        peak_bytes: The most that the device has held. It may be set back to 0.
        random_state: Stands for the device's generator. It is the last seed.
    """

    def __init__(self, kind):
        super().__init__()
        self.device, self.storages = torch.device(kind, 0), weakref.WeakValueDictionary()
        self.peak_bytes, self.random_state = 0, None

    @property
    def held_bytes(self):
        return sum(storage.nbytes() for storage in self.storages.values())

    def holds(self, x):
        return isinstance(x, Tensor) and id(x.untyped_storage()) in self.storages

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        there = any(map(self.holds, tensors))
        if name == "__get__" and there:
            kind = self.device.type
            answers = {"device": self.device, "is_cpu": False, f"is_{kind}": True}
            if func.__self__.__name__ in answers:
                return answers[func.__self__.__name__]
        if name in ("numpy", "__array__") and there and not kwargs.get("force"):
            raise TypeError(f"can't convert {self.device} device type tensor to numpy")
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, args, kwargs)
        if name == "_parse_to":
            return func(*args, **kwargs)
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type != "meta":
            there, kwargs["device"] = torch.device(kwargs["device"]).type != "cpu", CPU
            result = func(*args, **kwargs)
            shared = name in ("as_tensor", "asarray") and self.holds(result) != there
            return self._placed(result.clone() if shared else result, there)
        if there and name not in MAY_MIX:
            self._check_together(name, args, tensors, kwargs)
        return self._placed(func(*args, **kwargs), there and name not in MAY_MIX)

    def _move(self, name, args, kwargs):
        x, *rest = args
        copy = kwargs.pop("copy", False)
        if name in ("cpu", "cuda"):
            device, dtype = torch.device(name), None
        elif rest and isinstance(rest[0], Tensor):
            device, dtype = self.device if self.holds(rest[0]) else CPU, rest[0].dtype
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*rest, **kwargs)
        there = self.holds(x) if device is None else device.type != "cpu"
        return self._placed(x.to(dtype or x.dtype, copy=copy or there != self.holds(x)), there)

    def _check_together(self, name, args, tensors, kwargs):
        if name in ("__getitem__", "__setitem__") and self.holds(args[0]):
            tensors = [args[0], *(x for x in args[2:] if isinstance(x, Tensor))]  # any indices do
        on_cpu = [x for x in tensors if x.dim() and not self.holds(x)]  # a scalar goes anywhere
        if on_cpu or (isinstance(kwargs.get("generator"), torch.Generator)):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found {self.device} and cpu "
                f"in {name}"
            )

    def _placed(self, result, there):
        for x in tree_leaves(result) if there else ():
            if not isinstance(x, Tensor):
                continue
            if self.device.type == "mps" and x.dtype in (torch.float64, torch.complex128):
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
            if not self.holds(x):
                self.storages[id(x.untyped_storage())] = x.untyped_storage()
                if x.nbytes > 2**12:  # adding up is slow
                    self.peak_bytes = max(self.peak_bytes, self.held_bytes)
        return result


@contextmanager
def pretend_device(kind="mps"):
    """`kind` is "mps", the stricter, or "cuda", which is also where work goes by default."""
    rules = DeviceRules(kind)

    def set_state(state, device=None):
        rules.random_state = state

    backend = {
        "is_available": lambda: True,
        "manual_seed": set_state,
        "set_rng_state": set_state,
        "get_rng_state": lambda device=None: rules.random_state,
    }
    if kind == "cuda":
        backend |= {"device": lambda _: ExitStack(), "is_current_stream_capturing": lambda: False}
    with patch.multiple(getattr(torch, kind), **backend), rules:
        yield rules
