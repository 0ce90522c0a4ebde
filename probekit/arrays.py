"""NumPy arrays and torch tensors as they come, without importing torch."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

_EPSILON = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2.0**-23}


@dataclass(frozen=True, eq=False)
class LazyRows:
    """A matrix [n, d] whose rows are only made or read when some are asked for."""

    shape: tuple[int, int]
    read: Callable[[Any], Any]

    def __getitem__(self, rows: slice | Ints) -> Any:
        return self.read(rows)


def is_tensor(array: Any) -> bool:
    return hasattr(array, "detach") and hasattr(array, "device")


def to_numpy(array: Any) -> NDArray[Any]:
    if not is_tensor(array):
        return np.asarray(array)
    array = array.detach().cpu()
    return (array.float() if "bfloat16" in str(array.dtype) else array).numpy()


def precision(array: Any) -> float:
    """The relative rounding error of the type that `array` is stored in."""
    return _EPSILON.get(str(array.dtype).removeprefix("torch."), 2.0**-52)


def float64_copy(array: Any) -> Any:
    """A tensor stays on its device, unless that has no float64."""
    if not is_tensor(array):
        return np.array(array, dtype=np.float64)
    source = array.detach().cpu() if array.device.type == "mps" else array.detach()
    return source.to(sys.modules["torch"].float64, copy=True)


def like(reference: Any, array: Any) -> Any:
    """`array` as the same kind of thing as `reference`, so that the two can be multiplied."""
    if not is_tensor(reference):
        return to_numpy(array)
    return array.to(reference) if is_tensor(array) else reference.new_tensor(array)


def side_by_side(arrays: list[Any]) -> Any:
    """Arrays or tensors [n, d] joined along their columns."""
    if len(arrays) == 1:
        return arrays[0]
    if not all(map(is_tensor, arrays)):
        return np.hstack([to_numpy(array) for array in arrays])
    return sys.modules["torch"].cat(arrays, dim=1)


def equal_rows(batches: Iterable[Any]) -> Ints:
    """A number for each row of some batches [n, d]. Equal rows share theirs."""
    hashes, mixers = [], None
    for batch in batches:
        if mixers is None:
            mixers = np.random.default_rng(0).integers(2**63, size=batch.shape[1], dtype=np.uint64)
        for start in range(0, len(batch), 256):  # small enough to stay in the cache
            bits = np.array(to_numpy(batch[start : start + 256]), np.float64, order="C").view(
                np.uint64
            )
            bits ^= bits >> np.uint64(32)  # round numbers differ in their high bits alone
            hashes.append(bits @ (mixers * 2 + 1))
    return np.unique(np.concatenate(hashes), return_inverse=True)[1]
