"""What is probed: a source of activations, with its untrained twins."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from probekit.arrays import Floats
from probekit.errors import ProbekitError
from probekit.linear.moments import MAX_WIDTH
from probekit.probing.controls import Stream
from probekit.probing.scoring import CONCAT

if TYPE_CHECKING:
    from probekit.models.model import Model
    from probekit.processes.process import Process
    from probekit.processes.rows import Rows

N_UNTRAINED = 4
MAX_DEFAULT_CONCAT = 2048
_CHECKED_LENGTH = 1024  # how far along to look for dependence on later tokens
_MAX_BATCH_VALUES = 2**23  # activations held at once


@dataclass(eq=False)
class Subject:
    name: str
    widths: dict[str, int]
    concat: bool
    stream: Stream
    # Families of untrained draws. Each is made only when its turn comes, to hold one at a time.
    untrained: Mapping[str, Sequence[Callable[[], Stream]]]
    kl: Floats | None = None  # [R], filled in as the stream runs
    notes: Sequence[str] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    doubts: Sequence[str] = ()  # warnings that undercut the verdict


def split_concat(sites: str | Sequence[str] | None) -> tuple[list[str] | None, bool]:
    """The real sites asked for (None for the default), and whether "concat" was among them."""
    if sites is None:
        return None, False
    names = list(sites) if isinstance(sites, Iterable) and not isinstance(sites, str) else [sites]
    real = [name for name in names if name != CONCAT]
    return (None if names and not real else real), len(real) < len(names)


def wants_concat(widths: Mapping[str, int], demanded: bool, concat: bool | None) -> bool:
    """Also refuses, before anything is allocated, sites whose covariances would not fit."""
    total = sum(widths.values())
    if concat is None:
        concat = demanded or (len(widths) > 1 and total <= MAX_DEFAULT_CONCAT)
    entries = total**2 if concat else sum(width**2 for width in widths.values())
    if entries > MAX_WIDTH**2:
        what = f"A concatenation of {total:,} features is" if concat else "These sites are"
        raise ProbekitError(
            f"{what} too wide: the covariances may hold as much as one of {MAX_WIDTH:,} features. "
            "Probe fewer sites at a time."
        )
    return concat


def model_subject(
    model: Model,
    process: Process,
    rows: Rows,
    *,
    sites: str | Sequence[str] | None,
    concat: bool | None,
    untrained: Sequence[Model],
    seed: int,
) -> Subject:
    from probekit.models.causality import check_causal

    asked, demanded = split_concat(sites)
    names = model.resolve_sites(asked)
    last = rows.tokens[None, rows.offsets[-2] :]
    logits, found = model.run(last[:, :2], names)
    widths = {site: found[site].shape[-1] for site in names}
    concat = wants_concat(widths, demanded, concat)
    if logits is not None and logits.shape[-1] != process.n_outputs:
        raise ProbekitError(
            f"The model has {logits.shape[-1]} outputs, but a model of {process.name} needs "
            f"{process.n_outputs}. Check the process, or pass symbols=."
        )
    check_causal(model, process.sample(4, min(rows.length, _CHECKED_LENGTH), seed).tokens, names)
    for twin in untrained:
        check_same_widths(
            {s: x.shape[-1] for s, x in twin.activations(last[:, :2], names).items()}, widths
        )

    cells = min(model.batch_cells, max(1, _MAX_BATCH_VALUES // sum(widths.values())))
    kl = None if logits is None else np.full(len(rows), np.nan)

    def stream(network: Model, kl: Floats | None = None) -> Stream:
        return partial(_read, network, process, rows, names, cells, kl)

    # Hashed, so that a twin is never the model's own initialisation, whose seed is small.
    seeds = np.random.default_rng([seed, 7]).integers(2**31, size=N_UNTRAINED).tolist()
    families: dict[str, list[Callable[[], Stream]]] = {
        "permuted": [partial(lambda s: stream(model.untrained(s)), s) for s in seeds]
    }
    if model.reinitialised(seeds[0]) is not None:
        families["fresh"] = [partial(lambda s: stream(_fresh(model, s)), s) for s in seeds]
    if untrained:
        families["given"] = [partial(stream, twin) for twin in untrained]
    settings = {"training_targets": model.training_objective or "unknown"}
    return Subject(
        model.name, widths, concat, stream(model, kl), families, kl, model.assumptions, settings
    )


def check_same_widths(found: Mapping[str, int], widths: Mapping[str, int]) -> None:
    for site, width in widths.items():
        if found.get(site) != width:
            raise ProbekitError(
                f"The model has {width} features at {site}, and an untrained one has "
                f"{found.get(site, 'none')}. Pass untrained networks of the same architecture."
            )


def _fresh(model: Model, seed: int) -> Model:
    twin = model.reinitialised(seed)
    assert twin is not None
    twin.network.to(model.device)
    return twin


def _read(
    model: Model, process: Process, rows: Rows, sites: Sequence[str], cells: int, kl: Floats | None
) -> Iterator[tuple[slice, dict[str, Any]]]:
    from probekit.models.divergence import kl_from_ideal

    for batch in rows.batches(cells):
        logits, found = model.read(batch, sites)
        if kl is not None and logits is not None and np.isnan(kl[batch.rows.start]):
            kl[batch.rows] = kl_from_ideal(process.ideal_from(rows.beliefs[batch.rows]), logits)
        yield batch.rows, found
