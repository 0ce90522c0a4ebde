"""`probe`: read a process's beliefs out of a model, beside everything the score has to beat."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, overload

from probekit.data.tokens import as_sequences
from probekit.errors import require_int
from probekit.models.checkpoints.loading import as_model
from probekit.models.devices import on_device
from probekit.models.model import Model
from probekit.probing.result import ProbeResult
from probekit.probing.rivals import TargetsResult, conclude
from probekit.probing.study import Study, check_request
from probekit.probing.subjects import model_subject, split_concat
from probekit.probing.targets import TargetSpec, is_several
from probekit.processes.process import Process
from probekit.processes.rows import MAX_ROWS, Rows, in_sample_rows, make_rows


@overload
def probe(
    model: Any, process: Process, *, target: TargetSpec = ..., **options: Any
) -> ProbeResult: ...
@overload
def probe(
    model: Any,
    process: Process,
    *,
    target: list[Any] | Mapping[str, TargetSpec],
    **options: Any,
) -> TargetsResult: ...
def probe(  # type: ignore[misc]
    model: Any,
    process: Process,
    *,
    target: str | list[str] | Any = "beliefs",
    sites: str | Sequence[str] | None = None,
    concat: bool | None = None,
    length: int | None = None,
    data: Any = None,
    max_rows: int = MAX_ROWS,
    untrained: Any = None,
    protocol: str = "held_out",
    split: str = "prefixes",
    seed: int = 0,
    device: str | None = None,
    progress: bool = True,
) -> ProbeResult | TargetsResult:
    """Fit a linear readout of the ideal observer's belief at each site, with all its controls.

    Args:
        model: A probekit model, or a live transformer-lens or Hugging Face one. It is not changed.
        process: Supplies the sequences and the beliefs.
        target: What to read: a name, or a function from tokens [n, L] to values [n, L, k]. The
            names are `"beliefs"`, `"next_token"`, `"token_ahead.K"`, `"constrained_belief"`,
            `"unexplained_belief"`, and those of a mixture's or product's parts. A list or dict of
            targets shares one pass, and returns a `TargetsResult`.
        sites: Where to read. Each block's output by default; `model.sites` lists them all.
        concat: Whether to read the sites side by side too. By default, up to 2,048 features.
        length: The longest prefix. By default the training length where known, else the context
            up to 128, else 16.
        data: Your own sequences, of any lengths, in place of the process's.
        max_rows: Every prefix is used if there are no more than this; otherwise a sample.
        untrained: Untrained models of your own, as a further control.
        protocol: `"held_out"`, or `"in_sample"` to compare with Shai et al. (2024).
        split: Hold out subtrees of `"prefixes"`, or whole `"beliefs"` where there are few.
        seed: Sets the sample, the folds and the controls.
        device: Where to run the model; CUDA where present.
        progress: Whether to show a bar.
    """
    check_request(process, protocol, split, seed)
    model = prepared(model, process, device)
    model.resolve_sites(split_concat(sites)[0])
    given = untrained if isinstance(untrained, list | tuple) else [untrained]
    twins = [prepared(_like(twin, model), process, device) for twin in given if twin is not None]
    rows = rows_for(model, process, length, data, max_rows, protocol, seed)
    study = Study(process, rows, target=target, protocol=protocol, split=split, seed=seed)
    subject = model_subject(
        model, process, study.rows, sites=sites, concat=concat, untrained=twins, seed=seed
    )
    return conclude(study, study.examine(subject, progress), is_several(target))


def prepared(model: Any, process: Process, device: str | None) -> Model:
    """Whatever the user handed over, as a Model that speaks the process's tokens."""
    return on_device(as_model(model).for_process(process), device)


def rows_for(
    model: Model,
    process: Process,
    length: int | None,
    data: Any,
    max_rows: int,
    protocol: str = "held_out",
    seed: int = 0,
) -> Rows:
    if data is not None:
        data = as_sequences(data, process.symbols)
    if length is None and data is not None and not (model.training_length or model.context):
        length = max(map(len, data))  # nothing says where to cut
    length = model.default_length if length is None else require_int("length", length)
    model.check_length(length)
    if protocol == "in_sample" and data is None:
        return in_sample_rows(process, length)
    return make_rows(process, length, data=data, max_rows=max_rows, seed=seed)


def _like(twin: Any, model: Model) -> Any:
    """A bare module of the model's own class is read as the model is: same sites, same BOS."""
    if type(twin) is not type(model.network):
        return twin
    adapter = model.translated()
    adapter.network = twin
    return adapter
