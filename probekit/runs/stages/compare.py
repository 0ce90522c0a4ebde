"""[compare]: the arguments of `compare`, and what to compare this run's model with.

[compare.model] and [compare.train] describe the other model, and default to [model] and [train].
`seeds` makes one such model for each, and gives the matrix if there are several.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

from probekit.analyses.compare.compare import MAX_MODELS, compare
from probekit.errors import ProbekitError, require_int
from probekit.evidence.dry_run import dry_run
from probekit.models.model import Model
from probekit.reporting.result import Result
from probekit.runs.made_from import note_model
from probekit.runs.stage import Options, Run, keyword_options
from probekit.runs.stages import model, train
from probekit.runs.stages.analysis import NOT_IN_A_FILE
from probekit.training.loop import train as train_model

_OTHER = ("model", "train", "seeds")
_READY_MADE = ("load", "exact_tracker")


def resolve(options: Options, base: Path) -> Options:
    options = keyword_options(
        compare, options, "compare", without=["process", *NOT_IN_A_FILE], extra=_OTHER
    )
    for key, section in (("model", model), ("train", train)):
        if key in options:
            if not isinstance(options[key], dict):
                raise ProbekitError(f"compare.{key} must be a section: [compare.{key}].")
            options[key] = section.resolve(options[key], base, f"compare.{key}")
    seeds = options.get("seeds", [0])
    if not isinstance(seeds, list) or not 0 < len(seeds) < MAX_MODELS:
        raise ProbekitError(f"compare.seeds must list 1 to {MAX_MODELS - 1} seeds, as in [1, 2].")
    if len({require_int("Each of compare.seeds", seed, 0) for seed in seeds}) < len(seeds):
        raise ProbekitError("compare.seeds repeats a seed. List each once.")
    return options


def check(run: Run, options: Options) -> None:
    """Set the comparison up on the untrained models, so that a mistake shows before training."""
    others = {seed: _build(run, options, seed) for seed in _seeds(run, options)}
    length = options.get("length") or run.task.get("train", {}).get("length")
    dry_run(run.call, compare, *_arguments(run, others), **_own(run, options) | {"length": length})


def execute(run: Run, options: Options) -> Result:
    others = {seed: _build(run, options, seed) for seed in _seeds(run, options)}
    is_ready = options.get("model", run.task["model"])["kind"] in _READY_MADE
    training = options.get("train", {} if is_ready else run.task.get("train", {}))
    for seed, other in others.items() if training else ():
        run.call(
            train_model, other, run.process, folder=run.folder / f"checkpoints-seed-{seed}",
            data=run.data, validation=run.held_back, **training | {"seed": seed},
        )  # fmt: skip
    return run.call(compare, *_arguments(run, others), **_own(run, options))


def _seeds(run: Run, options: Options) -> list[int]:
    return options.get("seeds", [options.get("model", {}).get("seed", run.task["seed"] + 1)])


def _build(run: Run, options: Options, seed: int) -> Model:
    if "model" not in run.task:
        raise ProbekitError("[compare] needs a first model. Add a [model] section.")
    described = dict(options.get("model", run.task["model"]))
    described.pop("seed", None)
    other = model.build(replace(run, task={**run.task, "seed": seed}), described)
    note_model(run, "compare.model", other)
    return other


def _arguments(run: Run, others: dict[int, Model]) -> tuple[Any, ...]:
    if len(others) == 1:
        return run.model, *others.values(), run.process
    return {"main": run.model} | {f"seed {s}": other for s, other in others.items()}, run.process


def _own(run: Run, options: Options) -> Options:
    return {k: v for k, v in options.items() if k not in _OTHER} | {"data": run.analysed_data}
