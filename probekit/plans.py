"""Every analysis has two halves: planning checks the request, and running does the long work."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Generic, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class Plan(Generic[R]):
    """Work that has passed its checks and has not begun: a function, with its arguments."""

    def __init__(self, work: Callable[P, R], *arguments: P.args, **options: P.kwargs) -> None:
        self.run: Callable[[], R] = partial(work, *arguments, **options)


class planned(Generic[P, R]):
    """Turn a function that returns a `Plan` into an analysis, which plans and then runs.

    `analysis.plan(...)` stops after planning. A task calls that before it trains a model, so that
    a mistake shows at once.
    """

    def __init__(self, plan: Callable[P, Plan[R]]) -> None:
        self.plan = plan
        update_wrapper(self, plan)

    def __call__(self, *arguments: P.args, **options: P.kwargs) -> R:
        return self.plan(*arguments, **options).run()
