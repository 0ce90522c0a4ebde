"""Learning rates as a share of the peak, and the steps at which to keep a checkpoint."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

_WARM_UP = 0.3
_PLATEAU_WINDOW, _PLATEAU_PATIENCE, _PLATEAU_FLOOR = 100, 3, 1 / 64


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
    "plateau": lambda progress: 1.0,  # times the share that a Plateau keeps
}


@dataclass
class Plateau:
    """Halves the rate when the mean loss of 100 steps has not fallen by 1% three times running."""

    share: float = 1.0
    best: float | None = None
    stalls: int = 0
    window: list[float] = field(default_factory=list)

    def observe(self, loss: float) -> None:
        self.window.append(loss)
        if len(self.window) < _PLATEAU_WINDOW:
            return
        mean, self.window = sum(self.window) / len(self.window), []
        if self.best is None or mean < 0.99 * self.best:
            self.best, self.stalls = mean, 0
            return
        self.stalls += 1
        if self.stalls == _PLATEAU_PATIENCE:
            self.share, self.stalls = max(self.share / 2, _PLATEAU_FLOOR), 0


def log_spaced(steps: int, count: int) -> set[int]:
    """Return at most `count` steps: the last, the start, and others evenly spaced in log."""
    if count < 3:
        return set([steps, 0][:count])
    spaced = np.geomspace(steps, max(1, steps / 300), count - 1)
    return {0, *(round(step) for step in spaced)}
