"""A model named on the command line, whose process has to be read off its predictions."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from probekit.analyses.extract.checkpoints import extract_checkpoints
from probekit.analyses.extract.extract import extract
from probekit.errors import ProbekitError
from probekit.evidence.dry_run import dry_run
from probekit.evidence.sources import split_concat
from probekit.models.checkpoints.series import is_series
from probekit.processes.process import Process
from probekit.reporting.result import Result
from probekit.runs.own_model import named_model, probe_opened

_SHARED = ("length", "seed", "device", "progress")  # options of both `probe` and `extract`


def extract_own(
    checkpoint: str | None,
    builder: str | None,
    process: Process | None,
    *,
    config: Path | None,
    loading: dict[str, Any],
    extracting: dict[str, Any],
) -> list[Result]:
    """The model's process, then its states across training if it is the last of a folder."""
    model = named_model(checkpoint, builder, config, loading)
    last = extract(model, process, **extracting)
    if extracting.get("family") is not None:
        return [last]
    options = {key: value for key, value in extracting.items() if key not in ("n_states", "family")}
    return [last, *_across_training(checkpoint, process, config, loading, options)]


def extract_and_probe(
    checkpoint: str | None,
    builder: str | None,
    read_data: Callable[[tuple[str, ...]], Any],
    *,
    config: Path | None,
    loading: dict[str, Any],
    probing: dict[str, Any],
) -> list[Result]:
    """The model's process, then the probe for its state. Without a fit there is no probe.

    `read_data` gives the user's sequences, if any, once the symbols are known.
    """
    sites = split_concat(probing["sites"])[0]
    model = named_model(checkpoint, builder, config, loading, sites)
    model.resolve_sites(sites)
    shared = {key: probing[key] for key in _SHARED if key in probing}
    try:
        dry_run(extract, model, **shared)
    except ProbekitError as error:
        raise ProbekitError(
            f"With no --process, one is read from the model's predictions. {error} Or say which "
            "it was trained on, as in --process mess3."
        ) from error
    found = extract(model, **shared)
    training = _across_training(checkpoint, None, config, loading, shared)
    if found.process is None or found.n_states == 1:
        why = "There is no state to probe for, so nothing was probed. --process names one."
        return [replace(found, summary=f"{found.summary}\n{why}"), *training]
    # The process was checked against the model only as far as this length.
    probing = probing | {
        "length": found.settings["length"],
        "data": read_data(found.process.symbols),
    }
    probed = probe_opened(model, checkpoint, found.process, config, loading, probing)
    own = tuple(warning for warning in found.warnings if warning not in probed[0].warnings)
    return [replace(found, warnings=own), *probed, *training]


def _across_training(
    checkpoint: str | None,
    process: Process | None,
    config: Path | None,
    loading: dict[str, Any],
    options: dict[str, Any],
) -> list[Result]:
    if not is_series(checkpoint):
        return []
    curve = extract_checkpoints(
        checkpoint, process, config=config, bos=loading["bos"], token_ids=loading["token_ids"],
        causal=loading["causal"], **options,
    )  # fmt: skip
    return [replace(curve, warnings=())]  # the last checkpoint's warnings stand above
