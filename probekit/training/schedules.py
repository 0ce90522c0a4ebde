"""Learning rates as a share of the peak, and the steps at which to keep a checkpoint."""

import math
from collections.abc import Callable

import numpy as np

_WARM_UP = 0.3


def _cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def _one_cycle(progress: float) -> float:
    if progress < _WARM_UP:
        return 1 - 0.96 * _cosine(progress / _WARM_UP)
    return _cosine((progress - _WARM_UP) / (1 - _WARM_UP))


SCHEDULES: dict[str, Callable[[float], float]] = {
    "one_cycle": _one_cycle,
    "cosine": _cosine,
    "constant": lambda progress: 1.0,
}


def log_spaced(steps: int, count: int) -> set[int]:
    """At most `count` steps: the last, the untrained start, and others evenly spaced in log."""
    if count < 3:
        return set([steps, 0][:count])
    spaced = np.geomspace(steps, max(1, steps / 300), count - 1)
    return {0, *(round(step) for step in spaced)}
