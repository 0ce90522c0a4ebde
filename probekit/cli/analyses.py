"""The command of each analysis, and fit-hmm. Each writes a task in memory, and runs that.

An option is a key of one of the task's sections, so its name, type and help come from the function
that the section calls.
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Collection, Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from probekit.cli import options
from probekit.cli.declarations import Declared, declared, summary
from probekit.cli.options import option, parameter, value_of
from probekit.cli.printing import print_in_full, say
from probekit.errors import ProbekitError, notify
from probekit.runs.analysis_table import ANALYSES

if TYPE_CHECKING:
    from probekit.runs.stage import Run

Task = dict[str, Any]
Keys = dict[str, Declared]

_LABELS = {"labels", "label_column"}
_PROCESS_FILES = {"fit_hmm": "process.npz", "extract": "extracted.json"}  # saved beside a report

_SOURCES = "a checkpoint, a folder of them, a run folder or a Hugging Face name"
_Checkpoint = Annotated[str | None, typer.Argument(help=f"The model: {_SOURCES}.")]
_Checkpoints = Annotated[list[str], typer.Argument(help=f"Two or more, each {_SOURCES}.")]
_Builder = Annotated[
    str | None,
    typer.Option(metavar="FILE.py:FUNCTION", help="Your own code, which returns the model."),
]
_Process = Annotated[
    str | None, typer.Option(help="mess3, mess3:x=0.15,alpha=0.6, S3, or a process file.")
]
_Data = Annotated[str | None, typer.Option(metavar="FILE", help="Your own sequences.")]
_Texts = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="Texts for the model's tokenizer: CSV, JSON Lines, CoNLL-U."),
]
_Activations = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="In place of a model, as in `probekit activations`."),
]
_Tokens = Annotated[str | None, typer.Option(metavar="FILE", help="The tokens of --activations.")]
_File = Annotated[str, typer.Argument(metavar="FILE", help="The file to read.")]
_Against = Annotated[
    str | None, typer.Option(metavar="PROCESS", help="A known process to measure the fit by.")
]


def analysis_command(section: str) -> Callable[..., None]:
    """The command of one entry of ANALYSES."""
    analysis, keys = ANALYSES[section], _section_keys(section)
    words = summary(analysis.name)
    if analysis.reads == "nothing":
        return _command(words, [], keys, lambda given: {section: given})
    process = parameter("process", _Process)
    if analysis.reads == "activations":
        return _command(words, [_required("path", _File), process], keys, _activations_task)

    if analysis.reads == "models":
        own = [_required("checkpoints", _Checkpoints), process]
    else:
        own = [parameter("checkpoint", _Checkpoint), process, parameter("model", _Builder)]
    keys |= _loading_keys()
    takes = _keys(analysis.name)
    if "data" in takes:
        own.append(parameter("data", _Data))
        keys |= _reading_keys() | (_label_keys() if "labels" in takes else {})
    if "texts" in takes:
        own.append(parameter("texts", _Texts))
    if section == "probe":
        own += [parameter("activations", _Activations), parameter("tokens", _Tokens)]
        words += "\n\nWith neither --process nor labels, the process is read from the model."
    if analysis.over_training:
        words += "\n\nA folder of checkpoints also gives the figures across training."
    repeated = ["config"] if analysis.reads == "models" else []  # once, or once for each model
    return _command(words, own, keys, lambda given: _model_task(section, given), repeated)


def fit_hmm_command() -> Callable[..., None]:
    words = (
        "Learn an HMM from your own sequences, to probe for its beliefs.\n\nPass the process.npz "
        "that it saves as --process to the other commands."
    )
    keys = _keys("fit_hmm", 1, ["progress"]) | _keys("read_sequences", 1)
    own = [_required("path", _File), parameter("against", _Against)]
    return _command(words, own, keys, _fit_hmm_task)


def _keys(name: str, skip: int = 0, without: Collection[str] = ()) -> Keys:
    """The declared arguments of a function after its first `skip`, by name."""
    return {key.name: key for key in declared(name)[skip:] if key.name not in without}


def _section_keys(section: str) -> Keys:
    """The keys of an analysis's own section that a command offers."""
    analysis = ANALYSES[section]
    keys = _keys(analysis.name, analysis.n_leading, analysis.not_keys)
    if analysis.reads == "activations":
        return keys | _keys("runs.stages.activations.plan", 1) | _reading_keys() | _label_keys()
    if "untrained" in keys:
        keys["untrained"] = _keys("runs.stages.analysis.plan_analysis")["untrained"]
    return keys


def _loading_keys() -> Keys:
    return _keys("load", 1, ["sites"])


def _reading_keys() -> Keys:
    return _keys("read_sequences", 1, ["symbols"])  # the process gives the symbols


def _label_keys() -> Keys:
    return _keys("runs.stages.data.LabelFiles")


def _required(name: str, annotation: Any) -> inspect.Parameter:
    return parameter(name, annotation, inspect.Parameter.empty)


def _command(
    words: str,
    own: list[inspect.Parameter],
    keys: Keys,
    make_task: Callable[[dict[str, Any]], Task],
    repeated: Collection[str] = (),
) -> Callable[..., None]:
    """A function for typer, which hands the options that the user set to `make_task`."""

    def command(out: Path | None, overwrite: bool, device: Any, quiet: bool, **parsed: Any) -> None:
        given = {name: value for name, value in parsed.items() if value not in (None, [])}
        for name in given.keys() & keys.keys() - set(repeated):
            given[name] = value_of(keys[name], given[name])
        seed = {"seed": given.pop("seed")} if "seed" in given else {}
        _run(seed | make_task(given), out, overwrite, device, progress=not quiet)

    names = {*keys, *(own_parameter.name for own_parameter in own)}
    parameters = [
        *own,
        parameter("out", options.Out),
        *(option(key, names, name in repeated) for name, key in keys.items()),
        parameter("device", options.Device),
        parameter("overwrite", options.Overwrite, False),
        parameter("quiet", options.Quiet, False),
    ]
    command.__doc__ = words
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    return command


def _model_task(section: str, given: dict[str, Any]) -> Task:
    """The task of a command that analyses models."""
    if "activations" in given:
        return _activations_task(_without_model(given))
    if "tokens" in given:
        raise ProbekitError("--tokens goes with --activations. For a model, pass --data.")
    own = _among(given, _section_keys(section))
    first, *others = _model_sections(given)
    task = {"model": first, section: own | ({"models": others} if others else {})}
    sites = own.get("sites", [])
    real = [site for site in ([sites] if isinstance(sites, str) else sites) if site != "concat"]
    if real and "model" in given:  # a module's sites are chosen when it is wrapped
        first["sites"] = real
    if process := given.get("process") or _process_of_run(first.get("path")):
        task["process"] = process

    reading = _among(given, [*_reading_keys(), *_label_keys()])
    if "data" in given:
        task["data"] = {"path": given["data"], "held_back": 0, **reading}
    if "texts" in given:
        task["texts"] = {"path": given["texts"], **reading}
    if reading and not task.keys() & {"data", "texts"}:
        flag = next(iter(reading)).replace("_", "-")
        raise ProbekitError(f"--{flag} goes with your own sequences. Name those with --data.")
    if section == "probe" and "process" not in task and not given.keys() & {"texts", *_LABELS}:
        if given.keys() & {"groups", "groups_column"}:
            raise ProbekitError("Groups need labels or a --process. Name one of those too.")
        task = {"extract": _among(own, ["length"])} | task
    _follow_training(task, section)
    if section == "probe" and "extract" in task:
        _follow_training(task, "extract")
    return task


def _model_sections(given: dict[str, Any]) -> list[dict[str, Any]]:
    """A [model] section for each model that the command names."""
    loading = _among(given, _loading_keys())
    if "checkpoints" in given:
        sources, configs = given["checkpoints"], loading.pop("config", [])
        if len(sources) < 2:
            raise ProbekitError("Name two models or more, as in: probekit compare A B")
        if len(configs) not in (0, 1, len(sources)):
            raise ProbekitError("Give --config once for all the checkpoints, or once for each.")
        sections = [_source(source) | loading for source in sources]
        for index, section in enumerate(sections if configs else ()):
            section["config"] = configs[index % len(configs)]
        return sections
    if ("checkpoint" in given) == ("model" in given):
        raise ProbekitError(
            "Name either a checkpoint or --model my_file.py:build. That function loads its own "
            "weights."
        )
    if "checkpoint" in given:
        return [_source(given["checkpoint"]) | loading]
    if "config" in loading:
        raise ProbekitError("--config describes a checkpoint. Leave it out with --model.")
    path, _, function = given["model"].rpartition(":")
    if not (path and function.isidentifier()):
        raise ProbekitError("--model names a file and a function, as in my_file.py:build.")
    return [{"kind": "python", "path": path, "function": function} | loading]


def _source(text: str) -> dict[str, Any]:
    """The key that names a model: a path if there is one, or else a Hugging Face name."""
    return {"path" if os.path.exists(os.path.expanduser(text)) else "name": text}  # noqa: PTH110, PTH111


def _process_of_run(path: str | None) -> Any:
    from probekit.runs.folder import stored_process

    return None if path is None else stored_process(path)


def _follow_training(task: Task, section: str) -> None:
    """If the model is the last of a folder of checkpoints, add what analyses each of them."""
    from probekit.models.checkpoints.series import is_series

    follower, own = ANALYSES[section].over_training, task[section]
    if follower is None or not is_series(task["model"].get("path")):
        return
    targets = [own.get("target"), (task.get("texts") or task.get("data") or {}).get("label_column")]
    if follower == section:
        own["checkpoints"] = True
    elif any(isinstance(target, list) for target in targets):
        notify("Only the last checkpoint is read, since the curve needs a single target.")
    else:
        task[follower] = _among(own, _section_keys(follower))


def _without_model(given: dict[str, Any]) -> dict[str, Any]:
    """The options of `probe --activations`, as `probekit activations` would have them."""
    if given.keys() & {"checkpoint", "model"}:
        raise ProbekitError("Name either a model or --activations, not both.")
    renamed = {"activations": "path", "data": "tokens"}
    given = {renamed.get(name, name): value for name, value in given.items()}
    if unused := given.keys() - {"path", "process", *_section_keys("activations")}:
        flag = min(unused).replace("_", "-")
        raise ProbekitError(f"--{flag} is for a model. Leave it out with --activations.")
    return given


def _activations_task(given: dict[str, Any]) -> Task:
    process = {"process": given.pop("process")} if "process" in given else {}
    return process | {"activations": given}


def _fit_hmm_task(given: dict[str, Any]) -> Task:
    if given.keys() >= {"against", "symbols"}:
        raise ProbekitError("--against sets the alphabet. Leave --symbols out.")
    process = {"process": given.pop("against")} if "against" in given else {}
    data = _among(given, _keys("read_sequences"))
    fitting = {name: value for name, value in given.items() if name not in data}
    return process | {"data": data | {"held_back": 0}, "fit_hmm": fitting}


def _among(given: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: given[name] for name in names if name in given}


def _run(task: Task, out: Path | None, overwrite: bool, device: str | None, progress: bool) -> None:
    """Run a task that needs no run folder, and save and print whatever results it gives."""
    from probekit.reporting.folder import output_folder
    from probekit.runs.run import execute, results_of
    from probekit.runs.stage import Run
    from probekit.runs.task import resolve_task

    task = resolve_task(task, Path())
    files = [name for section, name in _PROCESS_FILES.items() if section in task]
    with nullcontext() if out is None else output_folder(out, overwrite, files) as folder:

        def report(run: Run, is_whole: bool) -> None:
            results = list(results_of(run).values())
            try:  # first, since printing to a closed pipe ends the command
                saved = None if folder is None else folder.save(results)
            finally:
                print_in_full(results)
            if saved is not None:
                print(f"\nReport: {saved}")

        execute(Run(task, None, device, progress, say), report)
