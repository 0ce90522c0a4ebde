"""The error that a user's mistake raises, and the checks that many doors share."""

import math
import warnings
from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any


class ProbekitError(ValueError):
    """A mistake in the input. The message names the cause and the cure."""


class FileError(ProbekitError):
    """A file cannot be read, and the message already says which file."""


class NoUntrainedTwin(ProbekitError):
    """No copy of a model can stand for it before training. The message says why."""


class AnotherTrainingRun(ProbekitError):
    """A folder holds training that began with other settings, data or weights."""


class ProbekitWarning(UserWarning):
    """Something was assumed or adjusted, and the work went on."""


def notify(message: str) -> None:
    warnings.warn(message, ProbekitWarning, stacklevel=3)


def unknown(kind: str, name: object, known: Iterable[str]) -> ProbekitError:
    """The error for a name that is not among `known`, offering the nearest."""
    known = list(known)
    folded = {option.lower(): option for option in known}
    nearest = get_close_matches(str(name)[:200].lower(), folded, n=1, cutoff=0.5)
    hint = f" Did you mean {folded[nearest[0]]!r}?" if nearest else ""
    listed = ", ".join(known[:30]) + (", ..." if len(known) > 30 else "")
    choices = f" Choose from: {listed}." if known else ""
    return ProbekitError(f"Unknown {kind} {name!r}.{hint}{choices}")


def require_choice(kind: str, name: object, known: Iterable[str]) -> None:
    known = list(known)
    if not isinstance(name, str) or name not in known:
        raise unknown(kind, name, known)


def require_int(name: str, value: Any, minimum: int = 1, maximum: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ProbekitError(f"{name} must be a whole number of at least {minimum}, got {value!r}.")
    if maximum is not None and int(value) > maximum:
        raise ProbekitError(f"{name} is {int(value):,}, past the limit of {maximum:,}. Lower it.")
    return int(value)


def require_number(name: str, value: Any, low: float = 0.0, high: float = math.inf) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and low <= value <= high):
        span = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise ProbekitError(f"{name} must be a finite number {span}, got {value!r}.")
    return float(value)
