"""What a probe is asked to read: the beliefs, a function of the tokens, or the user's labels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from probekit.arrays import Floats, Ints, to_numpy
from probekit.data.labels import IGNORED, Labels
from probekit.data.rows import Rows
from probekit.errors import ProbekitError, require_choice, require_int
from probekit.evidence.named_targets import (
    CONSTRAINED,
    HIDDEN_STATE,
    OfBelief,
    constrained_belief,
    coordinate_names,
    function_of_belief,
)
from probekit.processes.hmm import HMM
from probekit.processes.process import Process
from probekit.seeds import Draws, generator

TargetSpec = str | Callable[[Ints], Any]
ClassesSpec = bool | str | Collection[str] | None
MAX_TARGET_WIDTH = 1024  # coordinates of a quantity, or classes
_MAX_CLASS_VALUES = 2**26  # rows × classes
_LEAST_ROWS_A_CLASS = 3  # on average


@dataclass(frozen=True, eq=False)
class Target:
    """A quantity or a class for each row.

    Attributes:
        values: The quantity [R, k], or the number of the class [R]. Zero where not `kept`.
        kept: The rows that have a value. [R]
        labels: A name for each coordinate or class.
        class_values: For classes, each one as the user gave it.
        of_belief: The target as a function of the belief, where it is one.
        is_one_hot: Whether a quantity is the indicator of a class, so that it has an accuracy.
        ideal: The ideal observer's probability of each class, where that is known. [R, C]
    """

    name: str
    values: np.ndarray
    kept: np.ndarray
    labels: tuple[str, ...] | None = None
    class_values: np.ndarray | None = None
    of_belief: OfBelief | None = None
    is_one_hot: bool = False
    ideal: Floats | None = None

    @property
    def is_classes(self) -> bool:
        return self.class_values is not None

    @property
    def width(self) -> int:
        return self.values.shape[1] if self.class_values is None else len(self.class_values)

    def expected(self, rows: Ints) -> Floats:
        """Return the values [m, k] at some rows, with classes as one-hots or ideal chances."""
        if self.ideal is not None:
            return self.ideal[rows]
        return np.eye(self.width)[self.values[rows]] if self.is_classes else self.values[rows]

    def compact(self, predicted: Any) -> Floats:
        """Return predictions [m, k], but of classes only the likeliest and its chance. [m, 2]"""
        if not self.is_classes:
            return predicted
        # In single precision, confident rows would all tie at 1, and lose their order.
        return np.column_stack([predicted.argmax(axis=1), predicted.max(axis=1)]).astype(float)

    @property
    def follows_belief(self) -> bool:
        """Whether the process's belief fixes the target, or all that can be known of it."""
        return self.of_belief is not None or self.ideal is not None

    @classmethod
    def quantity(cls, name: str, values: Any, labels: tuple[str, ...] | None = None) -> Target:
        """A row that is all NaN is left out."""
        values = np.asarray(values, np.float64)
        kept = np.asarray(~np.isnan(values).all(axis=1))
        values = values if kept.all() else np.where(kept[:, None], values, 0.0)
        if not np.isfinite(values).all():
            raise ProbekitError(
                f"The target {name!r} is not finite at some rows. To leave a row out, make every "
                "coordinate of it NaN."
            )
        require_int(f"The width of the target {name!r}", values.shape[1], 1, MAX_TARGET_WIDTH)
        return cls(name, values, kept, labels)

    @classmethod
    def classes(cls, name: str, values: np.ndarray, kept: np.ndarray) -> Target:
        names, numbers = np.unique(values[kept], return_inverse=True)
        _check_classes(name, names, int(kept.sum()))
        classes = np.zeros(len(kept), np.int64)
        classes[kept] = numbers
        return cls(name, classes, kept, tuple(map(str, names.tolist())), names)


def _check_classes(name: str, names: np.ndarray, n_rows: int) -> None:
    if len(names) < 2:
        found = f"the one class {names.tolist()[0]!r}" if len(names) else "no label"
        raise ProbekitError(
            f"All {n_rows:,} usable rows of {name!r} have {found}, so there is nothing to tell "
            "apart. Give at least two classes."
        )
    cure = "If they are quantities, pass classes=False; otherwise merge or mask the rare ones."
    if len(names) * _LEAST_ROWS_A_CLASS > n_rows:
        raise ProbekitError(
            f"{name!r} has {len(names):,} classes in {n_rows:,} rows, too few rows to learn each "
            f"from. {cure}"
        )
    if len(names) > MAX_TARGET_WIDTH or len(names) * n_rows > _MAX_CLASS_VALUES:
        raise ProbekitError(
            f"{name!r} has {len(names):,} classes in {n_rows:,} rows, past the limits of "
            f"{MAX_TARGET_WIDTH:,} classes and {_MAX_CLASS_VALUES:,} for the two multiplied. {cure}"
        )


def is_several(target: Any) -> bool:
    return isinstance(target, Mapping | list | tuple)


def named_specs(target: Any) -> dict[str, TargetSpec]:
    """The `target` argument as a name for each of its parts."""
    if target is None:
        return {}
    if isinstance(target, Mapping):
        named = [(str(name), spec) for name, spec in target.items()]
    else:
        specs: list[Any] = list(target) if isinstance(target, list | tuple) else [target]
        named = [(_name(spec), spec) for spec in specs]
    if not named or len(dict(named)) < len(named):
        raise ProbekitError(
            "Give at least one target, each with a name of its own: target={'name': f, ...}."
        )
    for name, spec in named:
        if not (callable(spec) or isinstance(spec, str)):
            raise ProbekitError(
                f"A target is a name or a function of the tokens, not {type(spec).__name__}. "
                "Pass an array of values as labels=, with its sequences."
            )
        if name == "beliefs" and spec != name:
            raise ProbekitError("The name 'beliefs' is kept for the process's own. Choose another.")
    return dict(named)


def make_targets(
    specs: Mapping[str, TargetSpec],
    labels: Mapping[str, Labels],
    classes: ClassesSpec,
    process: Process | None,
    rows: Rows,
    seed: int,
    *,
    merged: bool = True,
    note: Callable[[str], None] = lambda sentence: None,
) -> list[Target]:
    """`labels` are those of the rows. One named like a spec gives that spec's hidden states.

    `merged` says that the repeats of a prefix are one row. `note` is told what was assumed.
    """
    marked = [classes] if isinstance(classes, str) else classes
    for name in marked if isinstance(marked, Collection) else ():
        require_choice("name in classes", name, [*specs, *labels])

    def as_classes(name: str, by_default: bool) -> bool:
        if isinstance(marked, Collection):
            return name in marked
        return by_default if marked is None else bool(marked)

    targets = []
    for name, spec in specs.items():
        if callable(spec):
            values = rows.gather(partial(_checked, spec, merged))
            targets += _of_function(name, values, as_classes(name, values.dtype.kind == "U"), note)
        elif process is None:
            raise ProbekitError(
                f"The target {spec!r} is a process's. Pass a process, or your own labels=, or as "
                "target= a function of the tokens."
            )
        elif spec == HIDDEN_STATE:
            targets.append(_hidden_state(name, labels.get(name), process, rows, seed))
        else:
            targets.append(_of_process(name, spec, process, rows))
    own = {name: given for name, given in labels.items() if specs.get(name) != HIDDEN_STATE}
    constant = [name for name, given in own.items() if given.is_constant]
    if 0 < len(constant) < len(own):
        note(f"Left out, with one value only: {', '.join(constant)}.")
        own = {name: given for name, given in own.items() if name not in constant}
    for name, given in own.items():
        if marked is None and given.are_whole_floats:
            note(
                f"{name!r} holds whole numbers stored as floats, so it was read as a quantity. If "
                "they number classes, pass classes=True."
            )
        targets += _of_labels(
            name, given, as_classes(name, marked is None and given.are_classes(name)), note
        )
    if repeated := [name for name, n in Counter(t.name for t in targets).items() if n > 1]:
        raise ProbekitError(f"Two targets are called {repeated[0]!r}. Rename one.")
    return targets


def _of_process(name: str, spec: str, process: Process, rows: Rows) -> Target:
    if spec == CONSTRAINED and isinstance(process, HMM):
        values = rows.gather(lambda tokens: constrained_belief(process, tokens))
        return Target.quantity(name, values, process.states)
    function = function_of_belief(spec, process, rows)
    target = Target.quantity(name, function(rows.beliefs), coordinate_names(spec, process))
    is_one_hot = spec == "beliefs" and process.predicts == "state"
    return replace(target, of_belief=function, is_one_hot=is_one_hot)


def _of_function(
    name: str, values: np.ndarray, as_classes: bool, note: Callable[[str], None]
) -> list[Target]:
    known = ~np.isnan(values) if values.dtype.kind == "f" else np.full(values.shape, True)
    is_text = values.dtype.kind == "U"
    ignored = values == (str(IGNORED) if is_text else IGNORED)
    if as_classes:
        known &= ~ignored
    elif not is_text and ignored.any() and not (values[~ignored] < IGNORED / 2).any():
        note(f"{name!r} is {IGNORED} at some rows, which was read as a value. For a gap, give NaN.")
    return _of_labels(name, Labels(values, known), as_classes, note)


def _of_labels(
    name: str, labels: Labels, as_classes: bool, note: Callable[[str], None]
) -> list[Target]:
    """Columns are the coordinates of one quantity, or each a class label of its own."""
    values, known = (a.reshape(len(a), -1) for a in (labels.values, labels.known))
    if not as_classes and values.dtype.kind in "US":
        raise ProbekitError(f"{name!r} holds strings, so it can only be classes.")
    if not as_classes:
        return [Target.quantity(name, np.where(known, values.astype(float), np.nan))]
    if labels.are_whole_floats and np.abs(values[known]).max(initial=0) < 2**53:
        values = np.where(known, values, 0).astype(np.int64)
    if values.shape[1] == 1:
        return [Target.classes(name, values[:, 0], known[:, 0])]
    columns = {f"{name}.{i}": (values[:, i], known[:, i]) for i in range(values.shape[1])}
    constant = [own for own, (v, kept) in columns.items() if len(np.unique(v[kept])) < 2]
    if 0 < len(constant) < len(columns):  # a square that never changes should not stop the rest
        note(f"Left out, with one class only: {', '.join(constant)}.")
        columns = {own: column for own, column in columns.items() if own not in constant}
    return [Target.classes(own, *column) for own, column in columns.items()]


def _hidden_state(
    name: str, given: Labels | None, process: Process, rows: Rows, seed: int
) -> Target:
    if not process.on_simplex:
        raise ProbekitError(f"{process.name} is a generalised process, which has no hidden states.")
    if given is None:
        rng = generator(seed, Draws.HIDDEN_STATES)
        states = rows.gather(lambda tokens: process.sample_states(tokens, int(rng.integers(2**62))))
        given = Labels(states, np.full(len(rows), True))
    if (
        given.values.ndim > 1
        or not np.isin(given.values[given.known], range(process.n_states)).all()
    ):
        raise ProbekitError(
            f"Hidden states of {process.name} are whole numbers from 0 to {process.n_states - 1}, "
            "one for each token, as in process.sample(...).states."
        )
    target = Target.classes(name, given.values.astype(np.int64), given.known)
    seen: Any = target.class_values
    labels = tuple(process.states[state] for state in seen)
    return replace(target, labels=labels, ideal=rows.beliefs[:, seen])


def _name(spec: Any) -> str:
    if isinstance(spec, str):
        return spec
    name, owner = getattr(spec, "__name__", "<lambda>"), getattr(spec, "__self__", None)
    if isinstance(owner, Process):  # a rival process's beliefs must not pass for this one's
        return f"{name} of {owner.name}"
    return "target" if name in ("<lambda>", "beliefs") else name


def _checked(function: Callable[[Ints], Any], merged: bool, tokens: Ints) -> np.ndarray:
    given = function(tokens)
    values = to_numpy(given)
    if values.shape[:2] != tokens.shape or values.ndim > 3 or values.dtype.kind not in "fiubU":
        raise ProbekitError(
            f"A target function takes tokens {list(tokens.shape)} to numbers "
            f"[{tokens.shape[0]}, {tokens.shape[1]}, k], but this one gave {values.dtype} "
            f"{list(values.shape)}."
        )
    if np.ma.isMaskedArray(given) and given.mask.any():
        values = np.where(given.mask, str(IGNORED) if values.dtype.kind == "U" else np.nan, values)
    values = values.reshape(*tokens.shape, -1)
    if not merged:
        return values
    numbers = np.unique(values, return_inverse=True)[1] if values.dtype.kind == "U" else values
    numbers = numbers.reshape(values.shape).astype(float)
    # Repeats of a prefix are merged into one row, so they had better agree. They come sorted.
    shared = (tokens[1:] != tokens[:-1]).cumsum(axis=1) == 0
    a, b = numbers[1:][shared], numbers[:-1][shared]
    if not np.allclose(
        a, b, rtol=1e-3, atol=1e-4 * np.abs(np.nan_to_num(a)).max(initial=0), equal_nan=True
    ):
        raise ProbekitError(
            "The target function gives different values for the same prefix, so it looks at later "
            "tokens or is random. A target at position t may depend on tokens[:, :t + 1] alone; "
            "for what comes later, use 'next_token' or 'token_ahead.2'."
        )
    return values
