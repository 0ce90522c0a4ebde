"""Every analysis, listed once. An entry gives it a task section, a command and a sweep's columns.

The keys of its section and the options of its command are its function's keyword arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Literal

import probekit
from probekit.runs import headlines

# Arguments of an analysis that are not keys of its section, because the run or [data] gives them.
FROM_THE_RUN = (
    "process", "device", "progress", "data", "texts", "labels", "groups", "mask", "lengths",
)  # fmt: skip
# How a checkpoint is opened. [model] gives these, also to an analysis that opens several itself.
LOADING_KEYS = ("config", "bos", "token_ids", "causal", "dtype")


@dataclass(frozen=True)
class Analysis:
    """How tasks, commands and sweeps reach one analysis.

    Attributes:
        name: Its public name after `pk.`. It is imported on first use, since most need torch.
        reads: What it is handed besides its keys. A model or a training's checkpoints come first
            among its arguments, and the process second.
        needs_process: Whether a task must have a process for it, where there are no labels.
        over_training: The section that repeats it at every checkpoint, which its command adds for
            a folder of them. If that is its own section, the section takes `checkpoints = true`.
        headline: Picks its columns in a sweep from its part of results.json.
        ranks_by: The columns that a sweep may be ranked by, and whether higher is better.
    """

    name: str
    reads: Literal["model", "checkpoints", "models", "activations", "nothing"] = "model"
    needs_process: bool = True
    over_training: str | None = None
    headline: Callable[[Mapping[str, Any]], dict[str, Any]] = headlines.at_site
    ranks_by: Mapping[str, bool] = field(default_factory=dict)

    @property
    def function(self) -> Any:
        return attrgetter(self.name)(probekit)

    @property
    def n_leading(self) -> int:
        """How many of the function's first arguments the run supplies."""
        return {"model": 2, "checkpoints": 2, "activations": 3}.get(self.reads, 0)

    @property
    def not_keys(self) -> tuple[str, ...]:
        """The names of the function's later arguments that a task cannot set in this section."""
        if self.reads == "activations":
            return FROM_THE_RUN
        if self.reads == "models":  # its untrained networks are a list for each model
            return (*FROM_THE_RUN, "untrained")
        return (*FROM_THE_RUN, *LOADING_KEYS)


_BY_GAIN = {"gain": True, "r2": True}  # unlike R², the gain allows for how easy the process is

ANALYSES = {
    "track": Analysis("track", ranks_by={"max_passing_length": True}),
    "probe": Analysis(
        "probe", over_training="checkpoints", headline=headlines.probe, ranks_by=_BY_GAIN
    ),
    "activations": Analysis(
        "probe_activations",
        "activations",
        needs_process=False,
        headline=headlines.probe,
        ranks_by=_BY_GAIN,
    ),
    "checkpoints": Analysis("probe_checkpoints", "checkpoints", headline=headlines.scalars),
    "extract": Analysis(
        "extract",
        needs_process=False,
        over_training="extract_checkpoints",
        headline=headlines.extract,
    ),
    "extract_checkpoints": Analysis(
        "extract_checkpoints", "checkpoints", needs_process=False, headline=headlines.scalars
    ),
    "spectrum": Analysis("spectrum", needs_process=False, over_training="spectrum"),
    "intervene": Analysis("intervene"),
    "localise": Analysis("localise", headline=headlines.scalars),
    "switch": Analysis("probe_switch"),
    "compare": Analysis("compare", "models", headline=headlines.compare),
    "kl_not_similarity": Analysis("similarity.kl_not_similarity", "nothing", needs_process=False),
    "gap_without_cost": Analysis("similarity.gap_without_cost", "nothing", needs_process=False),
}
