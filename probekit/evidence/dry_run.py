"""Running an analysis as far as its checks, so that a mistake shows before a long training."""

from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

_is_dry_run = ContextVar("is_dry_run", default=False)


class _Checked(Exception):
    pass


def end_of_checks() -> None:
    """An analysis calls this once it has nothing left to refuse, before its long work."""
    if _is_dry_run.get():
        raise _Checked


def dry_run(analysis: Callable[..., Any], *arguments: Any, **options: Any) -> None:
    """Raise whatever the analysis would raise before `end_of_checks`."""
    analysis = getattr(analysis, "plan", analysis)
    token = _is_dry_run.set(True)
    try:
        with suppress(_Checked):
            analysis(*arguments, **options)
    finally:
        _is_dry_run.reset(token)
