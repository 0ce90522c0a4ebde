"""Every analysis, once: its task section, its function, its command, and its figures in a sweep.

To add one, list it in `ANALYSES`. The keys of its section are the function's keyword arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import probekit
from probekit.runs import headlines


@dataclass(frozen=True)
class Analysis:
    """How tasks, commands and sweeps reach one analysis.

    Attributes:
        name: Its public name after `pk.`. It is imported on first use, since most need torch.
        takes_model: Whether it is called with a model and a process, and so ends its checks with
            `end_of_checks`. Otherwise it is called with its keys alone.
        needs_process: Whether a task must have one for it.
        stage: Its module under `runs/stages/`, where a section does more than call the function.
        has_command: Whether `cli/` has a module named like its section.
        headline: From its part of results.json to its columns in a sweep.
        ranks_by: The columns that a sweep may be ranked by, and whether higher is better.
    """

    name: str
    takes_model: bool = True
    needs_process: bool = True
    stage: str | None = None
    has_command: bool = False
    headline: Callable[[Mapping[str, Any]], dict[str, Any]] = headlines.at_site
    ranks_by: Mapping[str, bool] = field(default_factory=dict)

    @property
    def function(self) -> Callable[..., Any]:
        return attrgetter(self.name)(probekit)


ANALYSES = {
    "track": Analysis("track", ranks_by={"max_passing_length": True}),
    # Unlike R², the gain allows for how easy the process is.
    "probe": Analysis(
        "probe", has_command=True, headline=headlines.probe, ranks_by={"gain": True, "r2": True}
    ),
    "activations": Analysis(
        "probe_activations",
        takes_model=False,
        stage="activations",
        headline=headlines.probe,
        ranks_by={"gain": True, "r2": True},
    ),
    "checkpoints": Analysis("probe_checkpoints", stage="checkpoints", headline=headlines.scalars),
    "extract": Analysis(
        "extract", needs_process=False, has_command=True, headline=headlines.extract
    ),
    "spectrum": Analysis("spectrum", needs_process=False, stage="spectrum", has_command=True),
    "intervene": Analysis("intervene"),
    "localise": Analysis("localise", has_command=True, headline=headlines.scalars),
    "switch": Analysis("probe_switch"),
    "compare": Analysis("compare", stage="compare", has_command=True, headline=headlines.compare),
    "kl_not_similarity": Analysis("similarity.kl_not_similarity", takes_model=False),
    "gap_without_cost": Analysis("similarity.gap_without_cost", takes_model=False),
}
