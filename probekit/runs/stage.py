"""What the sections of a task file have in common.

A section is served by a module under `stages/`, or for most analyses by `AnalysisStage`. It has

    resolve(options, base) -> options    checks the keys and fills in defaults; runs nothing
    execute(run, options) -> Result | None

and, if it can refuse more once the process and the untrained model exist, `check(run, options)`.
A section's keys are the keyword arguments of the Python function that it calls.
"""

from __future__ import annotations

import inspect
import json
import os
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

# These run in this order. Then come training, and the analyses in the order of the file.
PREPARATIONS = ("process", "data", "fit_hmm", "model")
SECTIONS = (*PREPARATIONS, "train", *ANALYSES)

LEARNED_PROCESS = "process.npz"

_FROM_THE_RUN = ("device", "progress", "data", "validation", "folder")


@dataclass(eq=False)
class Run:
    """What the stages of one run share."""

    task: Mapping[str, Any]  # resolved
    folder: Path
    device: str | None = None
    progress: bool = True
    data: Any = None  # the user's sequences, for fitting and training
    held_back: Any = None  # the share of them that is kept for measuring and probing
    labelling: Options = field(default_factory=dict)  # labels= and groups= of the analysed data
    results: dict[str, Result] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # warnings that the first result will carry
    made_from: dict[str, str | None] = field(default_factory=dict)  # see made_from.py
    say: Callable[[str], None] = lambda line: None  # for what the user should see meanwhile
    _process: Process | None = None
    _model: Model | None = None

    @property
    def process(self) -> Process:
        if self._process is None:
            raise ProbekitError("This task has no process. Add a [process] or [fit_hmm] section.")
        return self._process

    @process.setter
    def process(self, process: Process) -> None:
        self._process = process

    @property
    def process_unless_labelled(self) -> Process | None:
        """Labels need no process."""
        return self._process if "labels" in self.labelling else self.process

    @property
    def model(self) -> Model:
        if self._model is None:
            raise ProbekitError("This task has no model. Add a [model] section.")
        return self._model

    @model.setter
    def model(self, model: Model) -> None:
        self._model = model

    @property
    def analysed_data(self) -> Any:
        """The user's sequences that were held back, or all of them if none were."""
        return self.data if self.held_back is None else self.held_back

    def call(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Call `function`, adding the run's seed, device and progress if it takes them."""
        offered = {"seed": self.task["seed"], "device": self.device, "progress": self.progress}
        taken = inspect.signature(function).parameters
        return function(*arguments, **({k: v for k, v in offered.items() if k in taken} | options))


def keyword_options(
    function: Callable[..., Any],
    options: Mapping[str, Any],
    section: str,
    *,
    skip: int = 0,
    without: Collection[str] = (),
    extra: Collection[str] = (),
) -> Options:
    """Check `options` against the signature of `function`, and fill in its defaults.

    `skip` counts the leading arguments that the stage supplies, `without` names others that a
    task cannot set, and `extra` names keys that the stage deals with itself.
    """
    parameters = {
        parameter.name: parameter
        for parameter in list(inspect.signature(function).parameters.values())[skip:]
        if parameter.name not in (*_FROM_THE_RUN, *without)
        and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    }
    for key, value in options.items():
        if key in parameters:
            _check_type(function, parameters[key], value, section)
        elif key not in extra:
            raise unknown(f"[{section}] key", key, [*extra, *parameters])
    resolved = dict(options)
    for name, parameter in parameters.items():
        if name not in options and parameter.default is parameter.empty:
            raise ProbekitError(f"[{section}] needs the key {name}. Add it.")
        # The seed is left open, so that it follows the task's.
        if name != "seed" and isinstance(parameter.default, bool | int | float | str):
            resolved.setdefault(name, parameter.default)
    return resolved


def absolute(path: Any, base: Path) -> str:
    """A path in a task file, which is relative to that file."""
    if not isinstance(path, str) or "\0" in path:
        raise ProbekitError(f"A path must be a string, got {path!r}.")
    return os.path.normpath(base.absolute() / os.path.expanduser(path))  # noqa: PTH111


def _check_type(
    function: Callable[..., Any], parameter: inspect.Parameter, value: Any, section: str
) -> None:
    annotation = parameter.annotation
    try:
        if isinstance(annotation, str):
            annotation = eval(annotation, function.__globals__)  # our own source, never the user's
        adapter = TypeAdapter(annotation)
    except (NameError, PydanticUserError):
        return  # not a type that a file can hold; the function checks what it gets
    try:
        adapter.validate_json(json.dumps(value, default=str), strict=True)
    except ValidationError as error:
        raise ProbekitError(
            f"{section}.{parameter.name} cannot be {value!r}. {error.errors()[0]['msg']}."
        ) from None
