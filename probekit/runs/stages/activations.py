"""[activations]: a probe of saved activations, which needs no model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from probekit.analyses.probe.activations import probe_activations
from probekit.data.readers.label_files import LabelFiles
from probekit.data.readers.sequence_files import read_sequences
from probekit.plans import Plan
from probekit.runs.analysis_table import ANALYSES
from probekit.runs.inputs import with_paths
from probekit.runs.stage import Options, Run, absolute, checked_options, keys_of, taken_out
from probekit.runs.stored_activations import probe_stored

# How to read the tokens. No default is filled in, so that a key without its file can be refused.
_READING = {
    name: key.replace(default=None)
    for name, key in keys_of(read_sequences, 1, without=["symbols"]).items()
}


def resolve(options: Options, base: Path) -> Options:
    analysis = ANALYSES["activations"]
    keys = keys_of(probe_activations, analysis.n_leading, analysis.not_keys)
    keys |= keys_of(plan, 1) | keys_of(LabelFiles) | _READING
    return with_paths(checked_options(options, "activations", keys), lambda p: absolute(p, base))


def plan(
    run: Run,
    /,
    path: str,
    *,
    tokens: str | None = None,
    untrained: Sequence[str] = (),
    **options: Any,
) -> Plan[Any]:
    """Read the files, and plan their probe.

    Args:
        path: The activations, as .npy, .npz or .safetensors.
        tokens: The file of their tokens.
        untrained: The activations of untrained networks on the same tokens, a file for each.
    """
    files = LabelFiles(**taken_out(options, keys_of(LabelFiles)))
    reading = taken_out(options, _READING)
    options = {"seed": run.task["seed"], "progress": run.progress} | options
    options |= {"tokens": tokens, "untrained": untrained, "reading": reading, "say": run.say}
    return Plan(probe_stored, path, run.process, files, **options)
