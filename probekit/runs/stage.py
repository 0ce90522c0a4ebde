"""What the stages share. A stage is the code, under stages/, that serves one section of a task.

Every stage has `resolve(options, base)`, which checks the section's keys, fills in their defaults
and runs nothing. That of an analysis then has `plan(run, **options)`, and any other has
`execute(run, **options)`. A section's keys are the keywords of that and of what it calls.
"""

from __future__ import annotations

import inspect
import json
import os
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from probekit.errors import ProbekitError, unknown
from probekit.runs.analysis_table import ANALYSES

if TYPE_CHECKING:
    from probekit.models.model import Model
    from probekit.processes.process import Process
    from probekit.reporting.result import Result

Options = dict[str, Any]
Keys = dict[str, inspect.Parameter]

# These run in this order. Then come training, and the analyses in the order of the file.
PREPARATIONS = ("process", "data", "texts", "fit_hmm", "model")
SECTIONS = (*PREPARATIONS, "train", *ANALYSES)
WITH_RESULTS = ("fit_hmm", "train", *ANALYSES)

LEARNED_PROCESS = "process.npz"


@dataclass(eq=False)
class Run:
    """A resolved task under way, with what its stages have made so far.

    Attributes:
        folder: Where training is kept. A command that analyses one model has none.
        say: Is given each line that the user should see meanwhile, such as what data was read.
        before_write: Is given each file before it is written in `folder`, so that it is recorded.
        ignores_copies: Whether sequences are held back one by one, even where they are copies.
        data: The user's sequences, for fitting and training.
        held_back: The share of them that is kept for measuring and probing.
        texts: The user's texts, in place of sequences.
        labelling: The `labels=` and `groups=` that go with `analysed_data` or `texts`.
        notes: Warnings about the run as a whole, which the leading result will carry.
        models_seen: By section, the seed and fingerprint of each model that came from outside.
    """

    task: Mapping[str, Any]
    folder: Path | None = None
    device: str | None = None
    progress: bool = True
    say: Callable[[str], None] = lambda line: None
    before_write: Callable[[Path], None] = lambda file: None
    ignores_copies: bool = False
    process: Process | None = None
    model: Model | None = None
    data: Any = None
    held_back: Any = None
    texts: Any = None
    labelling: Options = field(default_factory=dict)
    results: dict[str, Result] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    models_seen: dict[str, Any] = field(default_factory=dict)

    def needed_process(self) -> Process:
        if self.process is None:
            raise ProbekitError(
                "Say which process the model was trained on, as in --process mess3. A task names "
                "it under [process], or learns one with [fit_hmm] or [extract]."
            )
        return self.process

    def needed_model(self) -> Model:
        if self.model is None:
            raise ProbekitError("This task has no model. Add a [model] section.")
        return self.model

    @property
    def analysed_data(self) -> Any:
        """The user's sequences that were held back, or all of them if none were."""
        return self.data if self.held_back is None else self.held_back

    @property
    def awaits_training(self) -> bool:
        return "train" in self.task and "train" not in self.results

    def call(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        """Call `function`, adding the run's seed, device and progress if it takes them."""
        offered = {"seed": self.task["seed"], "device": self.device, "progress": self.progress}
        taken = inspect.signature(function).parameters
        return function(*arguments, **({k: v for k, v in offered.items() if k in taken} | options))


def keys_of(function: Callable[..., Any], skip: int = 0, without: Collection[str] = ()) -> Keys:
    """The named arguments of `function` after the first `skip`, with their types evaluated."""
    names = vars(sys.modules[function.__module__])
    return {
        key.name: key.replace(annotation=_evaluated(key.annotation, names))
        for key in list(inspect.signature(function).parameters.values())[skip:]
        if key.name not in ("device", "progress", *without)
        and key.kind not in (key.VAR_KEYWORD, key.VAR_POSITIONAL)
    }


def checked_options(
    options: Mapping[str, Any], section: str, keys: Keys, unchecked: Collection[str] = ()
) -> Options:
    """Check `options` against the names, types and ranges of `keys`, and fill in their defaults."""
    for name, value in options.items():
        if name in keys:
            _check_value(f"{section}.{name}", value, keys[name].annotation)
        elif name not in unchecked:
            raise unknown(f"[{section}] key", name, [*unchecked, *keys])
    resolved = dict(options)
    for name, key in keys.items():
        if name not in options and key.default is key.empty:
            raise ProbekitError(f"[{section}] needs the key {name}. Add it.")
        # The seed is left open, so that it follows the task's.
        if name != "seed" and isinstance(key.default, bool | int | float | str):
            resolved.setdefault(name, key.default)
    return resolved


def taken_out(options: Options, names: Collection[str]) -> Options:
    """Remove the keys in `names` from `options`, and return them."""
    return {name: options.pop(name) for name in names if name in options}


def absolute(path: Any, base: Path) -> str:
    """The absolute form of a path that was written relative to `base`."""
    if not isinstance(path, str) or "\0" in path:
        raise ProbekitError(f"A path must be a string, got {path!r}.")
    return os.path.normpath(base.absolute() / os.path.expanduser(path))  # noqa: PTH111


def _evaluated(annotation: Any, names: dict[str, Any]) -> Any:
    try:
        # The text is probekit's own source, never the user's.
        return eval(annotation, names) if isinstance(annotation, str) else annotation
    except NameError:  # it is imported for the type checker alone
        return Any


def _check_value(name: str, value: Any, annotation: Any) -> None:
    try:
        adapter = TypeAdapter(annotation)
    except PydanticUserError:
        return  # not a type that a file can hold; the function checks what it gets
    try:
        adapter.validate_json(json.dumps(value, default=str), strict=True)
    except ValidationError as error:
        raise ProbekitError(f"{name} cannot be {value!r}. {error.errors()[0]['msg']}.") from None
