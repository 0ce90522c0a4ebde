"""The section of any analysis that reads one model, a training's checkpoints, or nothing."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from probekit.errors import ProbekitError
from probekit.plans import Plan
from probekit.runs.analysis_table import ANALYSES, LOADING_KEYS
from probekit.runs.inputs import with_paths
from probekit.runs.stage import Options, Run, absolute, checked_options, keys_of


@dataclass(frozen=True)
class AnalysisStage:
    section: str

    def resolve(self, options: Options, base: Path) -> Options:
        analysis = ANALYSES[self.section]
        keys = keys_of(analysis.function, analysis.n_leading, analysis.not_keys)
        own = keys_of(plan_analysis, 2)
        if "untrained" in keys:
            keys["untrained"] = own["untrained"]
        if analysis.over_training == self.section:
            keys["checkpoints"] = own["checkpoints"]
        options = checked_options(options, self.section, keys)
        return with_paths(options, lambda path: absolute(path, base))

    def plan(self, run: Run, /, **options: Any) -> Plan[Any]:
        return plan_analysis(run, self.section, **options)


def plan_analysis(
    run: Run,
    section: str,
    /,
    *,
    untrained: Sequence[str] | None = None,
    checkpoints: bool | None = None,
    **options: Any,
) -> Plan[Any]:
    """Plan the analysis. Before training that is on the untrained model, to show mistakes.

    Args:
        untrained: Checkpoints of untrained networks of your own, as a further control. They
            are opened as the model is.
        checkpoints: Whether to follow the training too.
    """
    analysis = ANALYSES[section]
    if analysis.reads == "nothing":
        return plan_of(run, analysis.function, **options)
    taken = inspect.signature(analysis.function).parameters
    if "data" in taken:
        options["data"] = run.analysed_data
    if "texts" in taken:
        options["texts"] = run.texts
    if "labels" in taken:
        options |= run.labelling
    # A process that [extract] found is not set beside the model that it came from.
    process = run.process if run.task.keys() & {"process", "fit_hmm"} else None
    if analysis.needs_process and "labels" not in options:
        process = run.needed_process()
    model = _as_if_trained(run)
    described = run.task["model"]
    loading = {key: described[key] for key in LOADING_KEYS if key in described}
    if untrained:
        from probekit.models.checkpoints.loading import load

        options["untrained"] = [load(path, **loading) for path in untrained]
    if not (checkpoints or analysis.reads == "checkpoints"):
        return plan_of(run, analysis.function, model, process, **options)
    if "train" in run.task:
        series = run.results.get("train", [model])
        return plan_of(run, analysis.function, series, process, **options)
    folder = described.get("path")
    if not (folder and Path(folder).is_dir()):
        raise ProbekitError(
            f"[{section}] follows training here, so it needs a [train] section, or a "
            "model whose path is a folder of checkpoints."
        )
    return plan_of(run, analysis.function, folder, process, **options, **loading)


def plan_of(run: Run, analysis: Any, /, *arguments: Any, **options: Any) -> Plan[Any]:
    """The plan of a `@planned` analysis. A plain function makes its checks when it runs."""
    if hasattr(analysis, "plan"):
        return run.call(analysis.plan, *arguments, **options)
    return Plan(run.call, analysis, *arguments, **options)


def _as_if_trained(run: Run) -> Any:
    """The run's model, with the training length that it is going to have."""
    model = copy.copy(run.needed_model())
    if run.awaits_training:
        model.training_length = run.task["train"].get("length") or model.training_length
    return model
