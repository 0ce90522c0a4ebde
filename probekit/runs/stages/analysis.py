"""The section of an analysis that needs nothing but its function's keyword arguments."""

from __future__ import annotations

import copy
import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from probekit.evidence.dry_run import dry_run
from probekit.processes.process import Process
from probekit.runs.analysis_table import ANALYSES
from probekit.runs.stage import Options, Run, keyword_options

NOT_IN_A_FILE = ("untrained", "labels", "groups", "mask")  # they are networks and arrays


@dataclass(frozen=True)
class AnalysisStage:
    section: str

    def resolve(self, options: Options, base: Path) -> Options:
        analysis = ANALYSES[self.section]
        skip = 2 * analysis.takes_model
        return keyword_options(
            analysis.function, options, self.section, skip=skip, without=NOT_IN_A_FILE
        )

    def check(self, run: Run, options: Options) -> None:
        """On the untrained model, so that a mistake shows before training."""
        if ANALYSES[self.section].takes_model:
            dry_run(self._call, run, as_if_trained(run, run.model), options)

    def execute(self, run: Run, options: Options) -> Any:
        analysis = ANALYSES[self.section]
        if not analysis.takes_model:
            return run.call(analysis.function, **options)
        return self._call(run, run.model, options)

    def _call(self, run: Run, model: Any, options: Options) -> Any:
        function = ANALYSES[self.section].function
        taken = inspect.signature(function).parameters
        if "data" in taken:
            options = options | {"data": run.analysed_data}
        if "labels" in taken and run.labelling:
            return run.call(
                function, model, run.process_unless_labelled, **run.labelling, **options
            )
        return run.call(function, model, process_for(run, self.section), **options)


def process_for(run: Run, section: str) -> Process | None:
    """None where the task has no process, and the section can do without."""
    is_wanted = ANALYSES[section].needs_process or run.task.keys() & {"process", "fit_hmm"}
    return run.process if is_wanted else None


def as_if_trained(run: Run, model: Any) -> Any:
    """The model with the training length that it is going to have."""
    model = copy.copy(model)
    model.training_length = run.task.get("train", {}).get("length") or model.training_length
    return model
