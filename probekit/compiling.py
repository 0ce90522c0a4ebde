"""numba's compiler, as every compiled loop in the package uses it."""

from collections.abc import Callable
from typing import Any

from numba import njit


def compiled(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`njit`, cached on disk where there is a writable place. Elsewhere each session compiles."""

    def decorate(function: Callable[..., Any]) -> Any:
        try:
            return njit(cache=True, **options)(function)
        except RuntimeError:  # numba found no folder that it can write to
            return njit(**options)(function)

    return decorate
