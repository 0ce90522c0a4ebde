"""Probing what a user names on the command line, with no task file."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from probekit.errors import ProbekitError, notify
from probekit.process_files.specs import build_process
from probekit.processes.process import Process
from probekit.reporting.result import Result
from probekit.runs.run import process_of

if TYPE_CHECKING:
    from probekit.models.model import Model


def known_process(spec: str | None, checkpoint: str | None) -> Process | None:
    """The one that was named, else that of the run folder, if it is one."""
    if spec is not None:
        return build_process(spec)
    return None if checkpoint is None else process_of(Path(checkpoint))


def chosen_process(spec: str | None, checkpoint: str | None) -> Process:
    process = known_process(spec, checkpoint)
    if process is None:
        raise ProbekitError("Say which process the model was trained on, as in --process mess3.")
    return process


def require_one_model(checkpoint: str | None, builder: str | None) -> None:
    if (checkpoint is None) == (builder is None):
        raise ProbekitError(
            "Name either a checkpoint or --model my_file.py:build. That function loads its own "
            "weights."
        )


def named_model(
    checkpoint: str | None,
    builder: str | None,
    config: Path | None,
    loading: dict[str, Any],
    sites: list[str] | None = None,
) -> "Model":
    """The checkpoint, or else what the user's function builds, read at `sites`."""
    from probekit.models.checkpoints.loading import build_from_file, load

    if checkpoint is not None:
        return load(checkpoint, config=config, **loading)
    assert builder is not None
    if config is not None:
        raise ProbekitError("--config describes a checkpoint. Leave it out with --model.")
    return build_from_file(builder, sites=sites, **loading)


def named_twins(
    paths: list[Path] | None, config: Path | None, loading: dict[str, Any]
) -> list["Model"] | None:
    """The checkpoints of --untrained, opened as the model is."""
    return [named_model(str(path), None, config, loading) for path in paths] if paths else None


def probe_own(
    checkpoint: str | None,
    builder: str | None,
    process: Process | None,
    *,
    config: Path | None,
    loading: dict[str, Any],
    probing: dict[str, Any],
) -> list[Result]:
    from probekit.evidence.sources import split_concat

    model = named_model(checkpoint, builder, config, loading, split_concat(probing["sites"])[0])
    return probe_opened(model, checkpoint, process, config, loading, probing)


def probe_opened(
    model: "Model",
    checkpoint: str | None,
    process: Process | None,
    config: Path | None,
    loading: dict[str, Any],
    probing: dict[str, Any],
) -> list[Result]:
    """The probe of the model, then the curve against training if it is the last of a folder."""
    from probekit.analyses.probe.checkpoints import probe_checkpoints
    from probekit.analyses.probe.probe import probe
    from probekit.evidence.results.several_targets import TargetsResult
    from probekit.models.checkpoints.series import is_series

    if twins := named_twins(probing.get("untrained"), config, loading):
        probing = probing | {"untrained": twins}
    last = probe(model, process, **probing)
    if not is_series(checkpoint):
        return [last]
    if isinstance(last, TargetsResult):
        notify("Only the last checkpoint was probed: the curve needs a single target.")
        return [last]
    curve = probe_checkpoints(checkpoint, process, config=config, **loading, **probing)
    return [last, replace(curve, warnings=())]  # the last checkpoint's warnings stand above
