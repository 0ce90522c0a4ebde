"""The set-up that every analysis of a model starts from. Building one checks the request."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from probekit.arrays import Ints
from probekit.data.rows import (
    RowBatch,
    Rows,
)
from probekit.divergence import kl_from_ideal
from probekit.errors import ProbekitError
from probekit.evidence.dataset import Dataset, Request
from probekit.evidence.embeddings import embedding_of
from probekit.evidence.origin import ModelIdentity
from probekit.evidence.predictions import PredictionError
from probekit.evidence.readouts.features import KL, Batches, Features
from probekit.evidence.row_choice import make_dataset
from probekit.evidence.sources import (
    ActivationSource,
    check_memory,
    check_same_widths,
    split_concat,
    wants_concat,
)
from probekit.evidence.untrained import UNTRAINED_DRAWS, Families, read_like, untrained_families
from probekit.models.causality import check_causal
from probekit.models.checkpoints.loading import as_model
from probekit.models.devices import on_device
from probekit.models.fingerprint import fingerprint
from probekit.models.model import Model
from probekit.models.torch_state import one_thread
from probekit.processes.process import Process
from probekit.threads import parallel_map, sharing_cores

_CHECKED_LENGTH = 1024  # how far along to look for dependence on later tokens
_SMALL_MODEL = 10**6  # parameters; a larger one is worth all of torch's threads
_MAX_BATCH_VALUES = 2**24  # activations held at once


@dataclass(frozen=True, eq=False)
class Setup:
    """A model made ready, its rows and targets, and its activations there.

    Attributes:
        untrained: The untrained networks themselves. `source` has their activations.
    """

    model: Model
    dataset: Dataset
    source: ActivationSource
    untrained: Families
    has_logits: bool

    @property
    def sites(self) -> list[str]:
        return list(self.source.features.widths)

    def prediction_error(self) -> PredictionError | None:
        """Run the model for its KL alone. None without logits or without a process."""
        process = self.dataset.process
        if not self.source.has_predictions or process is None:
            return None
        kl = np.concatenate([found[KL] for _, found in self.source.features.batches([KL])])
        return PredictionError.of(kl, process, self.dataset.rows)

    def require_logits(self, otherwise: str) -> None:
        if not self.has_logits:
            raise ProbekitError(f"{self.model.name} has no logits, so {otherwise}")


@sharing_cores()
def set_up(
    model: Any,
    request: Request | Dataset,
    *,
    sites: str | Sequence[str] | None = None,
    concat: bool | None = False,
    length: int | None = None,
    data: Any = None,
    max_rows: int | None = None,
    untrained: Any = None,
    untrained_draws: int = UNTRAINED_DRAWS,
    max_memory_gb: float | None = None,
    device: str | None = None,
) -> Setup:
    """Check a request and prepare it. The arguments are those of `probe`.

    A `Dataset` in place of the request puts several models on the same rows.
    """
    process, seed = request.process, request.seed
    as_given = as_model(model)
    model = ready_model(as_given, process, device)
    is_whole = (request if isinstance(request, Request) else request.request).reads_whole_sequences
    model = model.whole() if is_whole else model.by_prefix()
    asked, demanded = split_concat(sites)
    names = model.resolve_sites(asked)
    listed = untrained if isinstance(untrained, list | tuple) else [untrained]
    given = [ready_model(read_like(t, model), process, device) for t in listed if t is not None]
    given = [twin.read_as(model) for twin in given]
    families = untrained_families(model, given, untrained_draws, seed)
    if isinstance(request, Request):
        request = make_dataset(model, request, length, data, max_rows)
    dataset, rows = request, request.rows
    model.check_length(rows.length)

    short = rows.tokens[None, rows.offsets[-2] :][:, :2]
    logits, found = model.run(short, names)
    widths = {site: found[site].shape[-1] for site in names}
    if process is not None and logits is not None and logits.shape[-1] != process.n_outputs:
        raise ProbekitError(
            f"The model has {logits.shape[-1]} outputs, but a model of {process.name} needs "
            f"{process.n_outputs}. Check the process, or pass token_ids=."
        )
    for twin in given:
        check_same_widths(
            {s: x.shape[-1] for s, x in twin.activations(short, names).items()}, widths
        )
    has_predictions = logits is not None and process is not None and rows.is_causal
    widths = {name: width for site, width in widths.items() for name in rows.pooled_names(site)}
    is_joined = wants_concat(widths, demanded, concat if len(rows.pools) == 1 else demanded)
    features = Features(widths, is_joined)
    check_memory(features, dataset, max_memory_gb)
    check_causal(model, _trial_tokens(process, rows, seed), names, logits=process is not None)

    def features_of(make: Any) -> Features:
        return activations_at(make(), rows, features)

    source = ActivationSource(
        name=model.name,
        features=replace(features, stream=partial(_read, model, rows, widths, process)),
        untrained={
            name: [partial(features_of, m) for m in made] for name, made in families.items()
        },
        has_predictions=has_predictions,
        embedding=embedding_of(model, rows),
        identity=ModelIdentity(fingerprint(as_given), model.symbols, not is_whole),
        notes=model.assumptions_for(texts=dataset.texts is not None),
        settings={
            "training_targets": model.training_objective or "unknown",
            **({} if model.causal else {"reading": model.reading}),
            "dtype": str(found[names[0]].dtype).removeprefix("torch."),
        },
        memory_gb=max_memory_gb,
        pass_cost=len(rows.tokens) * _multiplications_a_token(model),
    )
    return Setup(model, dataset, source, families, logits is not None)


def ready_model(model: Any, process: Process | None, device: str | None) -> Model:
    """Return whatever the user handed over as a `Model` that reads the process's tokens."""
    model = as_model(model)
    return on_device(model if process is None else model.for_process(process), device)


def activations_at(model: Model, rows: Rows, like: Features) -> Features:
    """Return the sites of `like`, from another network or at other rows."""
    return replace(like, stream=partial(_read, model, rows, like.widths, None))


def _multiplications_a_token(model: Model) -> int:
    tables = (m for m in model.network.modules() if isinstance(m, torch.nn.Embedding))
    return max(model.n_parameters - sum(table.weight.numel() for table in tables), 0)


def _trial_tokens(process: Process | None, rows: Rows, seed: int) -> Ints:
    length = min(rows.length, _CHECKED_LENGTH)
    if process is not None:
        return process.sample(4, length, seed).tokens
    return np.resize(rows.tokens[-4 * length :], (4, length))


def _read(
    model: Model,
    rows: Rows,
    widths: Mapping[str, int],
    process: Process | None,
    asked: Sequence[str],
) -> Batches:
    """Make one pass over the network. Its head is run only if `KL` is among the sites asked."""
    reads = {name: rows.site_and_pool(name) for name in asked if name != KL}
    sites, has_kl = list(dict.fromkeys(site for site, _ in reads.values())), KL in asked
    values = sum(widths[name] for name in reads) or 1
    cells = min(model.cells_per_batch(rows.length, has_kl), max(1, _MAX_BATCH_VALUES // values))
    is_small = model.device.type == "cpu" and model.n_parameters < _SMALL_MODEL

    def read(batch: RowBatch) -> tuple[slice, dict[str, Any]]:
        if rows.pools == ("last",):
            logits, found = model.read(batch, sites, logits=has_kl)
        else:
            logits, whole = model.run(batch.tokens, sites, logits=has_kl)
            logits = None if logits is None else batch.pick(logits)
            found = {name: batch.pooled(whole[site], pool) for name, (site, pool) in reads.items()}
        if not has_kl or process is None:
            return batch.rows, found
        ideal = process.ideal_from(rows.beliefs[batch.rows])
        return batch.rows, {**found, KL: kl_from_ideal(ideal, logits)}

    each = parallel_map if is_small and model.is_thread_safe else map
    with one_thread(is_small):
        yield from each(read, rows.batches(cells))
