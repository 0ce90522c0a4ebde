"""[compare]: the arguments of `compare`, and the models to compare this run's model with."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt

from probekit.analyses.compare.compare import MAX_MODELS, compare
from probekit.errors import ProbekitError
from probekit.models.model import Model
from probekit.plans import Plan
from probekit.runs.analysis_table import ANALYSES
from probekit.runs.stage import Options, Run, checked_options, keys_of
from probekit.runs.stages import model as model_stage
from probekit.runs.stages import train as train_stage
from probekit.runs.stages.analysis import plan_of

_FEW = Field(min_length=1, max_length=MAX_MODELS - 1)
_NOT_TRAINED_BY_DEFAULT = ("load", "exact_tracker")


def resolve(options: Options, base: Path) -> Options:
    keys = keys_of(compare, without=ANALYSES["compare"].not_keys) | keys_of(plan, 1)
    options = checked_options(options, "compare", keys)
    if "model" in options:
        options["model"] = model_stage.resolve(options["model"], base, "compare.model")
    if "train" in options:
        options["train"] = train_stage.resolve(options["train"], base, "compare.train")
    if "models" in options:
        if options.keys() & {"model", "train", "seeds"}:
            raise ProbekitError(
                "compare.models lists models that are ready. Leave model, train and seeds out."
            )
        listed = options["models"]
        options["models"] = [model_stage.resolve(own, base, "compare.models") for own in listed]
    if len(set(seeds := options.get("seeds", []))) < len(seeds):
        raise ProbekitError("compare.seeds repeats a seed. List each once.")
    return options


def plan(
    run: Run,
    /,
    *,
    model: Options | None = None,
    train: Options | None = None,
    seeds: Annotated[list[NonNegativeInt], _FEW] | None = None,
    models: Annotated[list[Options], _FEW] | None = None,
    **options: Any,
) -> Plan[Any]:
    """Check the comparison on the models as they are. Running the plan trains the others first.

    Args:
        model: Describes the other model, as [model] does. By default it is [model].
        train: Its training. By default it is [train], unless the model is loaded or exact.
        seeds: One such model is made for each. Several give the matrix of every pair.
        models: In place of those three, a list that describes other models that are ready.
    """
    first = run.needed_model()
    options["data"] = run.analysed_data
    if run.awaits_training:
        options["length"] = options.get("length") or run.task["train"].get("length")
    if models is not None:
        ready = [
            model_stage.build(run, own, run.task["seed"], f"compare.models.{index}")
            for index, own in enumerate(models)
        ]
        return Plan(_run_and_name, run, _plan(run, [first, *ready], options), models)

    described = dict(model or run.task["model"])
    described.pop("seed", None)
    section = "compare.model" if model else "model"
    seeds = seeds or [(model or {}).get("seed", run.task["seed"] + 1)]
    others = {seed: model_stage.build(run, described, seed, section) for seed in seeds}
    named = {"main": first} | {f"seed {seed}": other for seed, other in others.items()}
    if train is None and described["kind"] not in _NOT_TRAINED_BY_DEFAULT:
        train = run.task.get("train")
    if not train:
        return _plan(run, named, options)
    _plan(run, named, options | {"length": options.get("length") or train.get("length")})

    def train_and_compare() -> Any:
        for seed, other in others.items():
            train_stage.train_in(run, f"checkpoints-seed-{seed}", other, train | {"seed": seed})
        return _plan(run, named, options).run()

    return Plan(train_and_compare)


def _plan(run: Run, models: list[Model] | dict[str, Model], options: Options) -> Plan[Any]:
    """Two models are compared in full, and more give the matrix."""
    each = list(models.values()) if isinstance(models, dict) else models
    arguments: list[Any] = each if len(each) == 2 else [models]
    return plan_of(run, compare, *arguments, run.needed_process(), **options)


def _run_and_name(run: Run, comparison: Plan[Any], others: list[Options]) -> Any:
    """Run the comparison, and say which model each of its labels stands for."""
    result = comparison.run()
    names = [
        own.get("path") or own.get("name", own["kind"]) for own in (run.task["model"], *others)
    ]
    run.say("\n".join(map("{}: {}".format, result.models.index, names)))
    return result
