"""`probe_activations`: the same probe, on activations that were computed elsewhere."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Sized
from dataclasses import replace
from functools import partial
from itertools import filterfalse
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from probekit.analyses.probe.alignment import (
    AlignmentCheck,
    RowCheck,
    Sites,
    StepCheck,
    TwinCheck,
    usable_untrained,
)
from probekit.analyses.probe.stored import (
    StoredSite,
    as_sequences_of_one,
    by_site,
    has_only_rows,
    shapes_of,
)
from probekit.arrays import Ints, equal_rows, side_by_side, to_numpy
from probekit.data.folds import MIN_GROUPS, WANTED_GROUPS
from probekit.data.layout import Layout, checked_lengths, strip_padding
from probekit.data.rows import Rows, every_position
from probekit.data.tokens import Sequences
from probekit.errors import ProbekitError
from probekit.evidence.dataset import Dataset, Request, dataset_of_positions, dataset_of_prefixes
from probekit.evidence.evaluation import Scorer, evaluate
from probekit.evidence.probe_results.assembly import result_of
from probekit.evidence.readouts.features import Features
from probekit.evidence.sources import (
    GIVEN,
    ActivationSource,
    check_memory,
    check_same_widths,
    split_concat,
    wants_concat,
)
from probekit.evidence.spans import checked_pools, dataset_of_spans, labels_whole_sequences
from probekit.evidence.targets import ClassesSpec
from probekit.models.components import site_among
from probekit.plans import Plan, planned
from probekit.processes.process import Process
from probekit.processes.rows import rows_of

_NO_GROUPS = (
    "No groups were given, so the rows were taken to be independent. If several come from one "
    "sequence, game or speaker, the scores are too high: name that as groups=."
)


@planned
def probe_activations(
    activations: Mapping[str, Any] | Any,
    tokens: Any = None,
    process: Process | None = None,
    *,
    labels: Any = None,
    pool: str | Sequence[str] | None = None,
    classes: ClassesSpec = None,
    groups: Any = None,
    untrained: Sequence[Any] | None = None,
    lengths: Sequence[int] | None = None,
    mask: Any = None,
    causal: bool = True,
    target: Any = "beliefs",
    sites: str | Sequence[str] | None = None,
    concat: bool | None = None,
    protocol: str = "held_out",
    split: str = "prefixes",
    max_memory_gb: float | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Plan[Any]:
    """Probe arrays from any framework, with the folds, controls and report of `probe`.

    Args:
        activations: For each site, an array or tensor [n, L, d], a list of [length, d], or with
            labels [rows, d]. Memory-mapped arrays are read a batch at a time. Leave out any BOS.
        tokens: [n, L], or a list of sequences; for [rows, d], each row's own token. Padding may
            be negative. Without tokens, the tests against them cannot be run.
        process: Supplies the beliefs.
        labels: One for each position, sequence or row, or a dict of several.
        groups: A name for each sequence or row. A group is held out whole.
        untrained: The activations of a few untrained networks on the same tokens, laid out
            likewise. Without them there is no verdict.
        lengths: How many tokens of each sequence are real; the rest is padding.
        mask: [n, L], true at the positions to use. With a process it marks the real tokens, so it
            may be false only at the ends.
        causal: False if the activations come from a model that looks both ways, such as BERT. That
            is for labels only, since a belief depends on the prefix alone.

    The other arguments, and the result, are those of `probe`.
    """
    request = Request(
        process=process, target=target, labels=labels, classes=classes, groups=groups,
        mask=mask if process is None else None, protocol=protocol, split=split, seed=seed,
        pool=pool,
    ).with_states_of(tokens)  # fmt: skip
    if not causal and not request.reads_whole_sequences:
        raise ProbekitError(
            "Activations that have seen later tokens cannot be tested for a process's targets. "
            "Take each from a pass over its prefix alone, and leave causal out."
        )
    arrays = by_site(activations)
    asked, demanded = split_concat(sites)
    names = [site_among(site, arrays) for site in asked or arrays]
    arrays = {site: arrays[site] for site in names}
    per_row = process is None and has_only_rows(arrays)
    padding = None if process is None else mask
    sequences, layout = _layout(request, arrays, tokens, lengths, padding, per_row)

    def stored(by_name: Mapping[str, Any]) -> Sites:
        chosen = {site: by_name[site] for site in arrays if site in by_name}
        if per_row and has_only_rows(chosen):
            chosen = {site: as_sequences_of_one(x) for site, x in chosen.items()}
        return {site: StoredSite(site, x, layout) for site, x in chosen.items()}

    model = stored(arrays)
    widths = {name: site.width for name, site in model.items()}
    listed = untrained if isinstance(untrained, list | tuple) else [untrained]
    twins = [stored(by_site(twin)) for twin in listed if twin is not None]
    for twin in twins:
        check_same_widths({name: site.width for name, site in twin.items()}, widths)
    dataset = _dataset(request, model, sequences, layout, per_row, causal)

    def features(network: Sites) -> Features:
        rows = dataset.rows
        matrices = {
            name: site.at(rows, pool)
            for own, site in network.items()
            for name, pool in zip(rows.pooled_names(own), rows.pools, strict=True)
        }
        is_joined = wants_concat(widths, demanded, concat if len(rows.pools) == 1 else demanded)
        return Features.of(matrices, is_joined)

    check_memory(features(model), dataset, max_memory_gb)
    check = None if sequences is None or per_row or not causal else AlignmentCheck(sequences)
    checks: list[TwinCheck] = [check] if check else []
    if twins:
        rows = _every_position(sequences, layout)
        if not (check and check.has_shared_prefixes):
            alike = _equal_activations(model, rows)
            checks.append(RowCheck(model, rows, alike, sequences is not None))
        is_in_step = check is not None and check.has_shared_prefixes and bool(check.depth.all())
        checks.append(StepCheck(rows, sequences is not None, is_in_step))
    twins, faults = usable_untrained(twins, model, dataset.rows, checks)
    source = ActivationSource(
        name="activations",
        features=features(model),
        untrained={GIVEN: [partial(features, twin) for twin in twins]} if twins else {},
        doubts=check.warnings(model) if check else [],
        notes=faults,
        settings={"dtype": next(iter(model.values())).dtype},
        memory_gb=max_memory_gb,
    )
    return Plan(_run, dataset, source, progress)


def _run(dataset: Dataset, source: ActivationSource, progress: bool) -> Any:
    return result_of(evaluate(Scorer(dataset), source, progress))


def _layout(
    request: Request, arrays: Mapping[str, Any], tokens: Any, lengths: Any, mask: Any, per_row: bool
) -> tuple[list[Ints] | None, Layout]:
    """Return the sequences of tokens, if there are any, and where they stand in the arrays."""
    first, process = next(iter(arrays.values())), request.process
    if tokens is not None and not request.specs and process is None:
        tokens = _numbered(tokens, per_row)
    if tokens is not None and per_row:
        if np.shape(tokens) != (len(first),):
            raise ProbekitError(
                f"The activations are {len(first):,} rows, so tokens must be each row's own token: "
                f"[{len(first)}]. For sequences, pass activations [sequences, length, features]."
            )
        tokens = to_numpy(tokens)[:, None]
    if tokens is not None:
        return strip_padding(tokens, None if process is None else process.symbols, lengths, mask)
    if request.specs:
        raise ProbekitError("A process or a target function needs the sequences. Pass tokens.")
    if not len(first) or np.ndim(first[0]) not in (1, 2):
        raise ProbekitError(
            "The activations must be [rows, features] or [sequences, length, features]."
        )
    padded = np.array([1 if per_row else shape[0] for shape in shapes_of(first)])
    real = padded if lengths is None else checked_lengths(lengths, padded)
    return None, Layout(padded, np.zeros_like(padded), real)


def _numbered(tokens: Any, per_row: bool) -> Any:
    """Number tokens that are words. No model reads them, so any numbers will do."""
    if isinstance(tokens, Sequences):
        return tokens.tokens
    if not isinstance(tokens, list | tuple | np.ndarray | pd.Series | pd.Index | ExtensionArray):
        return tokens
    rows = [tokens] if per_row else tokens
    if not all(isinstance(row, Sized) for row in rows) or not any(map(_has_words, rows)):
        return tokens
    number: dict[tuple[bool, str], int] = {}  # a missing word is not the word "None"
    ids = [[number.setdefault((_is_gap(t), str(t)), len(number)) for t in row] for row in rows]
    return ids[0] if per_row else ids


def _has_words(tokens: Any) -> bool:
    return isinstance(next(filterfalse(_is_gap, tokens), None), str)


def _is_gap(token: Any) -> bool:
    return token is None or token is pd.NA or (isinstance(token, float) and np.isnan(token))


def _dataset(
    request: Request,
    model: Sites,
    sequences: list[Ints] | None,
    layout: Layout,
    per_row: bool,
    causal: bool,
) -> Dataset:
    process = request.process
    if process is not None and sequences is not None and not request.is_by_position:
        return dataset_of_prefixes(request, rows_of(process, sequences, numbers=layout.used))
    rows = replace(_every_position(sequences, layout), is_causal=causal or per_row)
    if process is not None:
        rows = replace(rows, n_symbols=process.n_symbols)
    elif sequences is not None:
        rows = rows.with_own_vocabulary()
    # Equal activations stand in for equal tokens, so that repeats are held out together.
    groups = None
    if per_row and request.groups is None:
        groups, notes = _groups_of_copies(_equal_activations(model, rows), rows)
        rows = replace(rows, notes=(_NO_GROUPS, *notes))
    elif sequences is None and not per_row:
        rows = replace(rows, tokens=_equal_activations(model, rows))
    if not per_row and labels_whole_sequences(request.labels, layout.padded):
        return dataset_of_spans(request, rows, layout, "text")
    checked_pools(request.pool, "token", causal)
    cells = rows.origin[rows.sequence], rows.position
    return dataset_of_positions(
        request, rows, layout, cells, per_row=per_row, default_groups=groups
    )


def _every_position(sequences: list[Ints] | None, layout: Layout) -> Rows:
    if sequences is None:
        sequences = [np.zeros(n, np.int64) for n in layout.lengths[layout.used]]
    return every_position(sequences, 0)


def _groups_of_copies(alike: Ints, rows: Rows) -> tuple[Ints, list[str]]:
    """Group equal rows, with a note where so few differ that they may be kinds of input."""
    count = int(alike.max()) + 1
    if count > WANTED_GROUPS or count == len(rows):
        return alike, []
    few = f"Only {count} of the {len(rows):,} rows differ"
    # A token's embedding is such a kind, and the token's control is then fitted on its copies too.
    is_embedding = len(np.unique(rows.tokens[rows.cell] * count + alike)) == rows.n_symbols
    if count < MIN_GROUPS or is_embedding:
        return np.arange(len(rows)), [
            f"{few}, and their copies were split across folds. A readout can learn those rows by "
            "heart, so a high score shows only that they are told apart."
        ]
    return alike, [
        f"{few}, and each was held out with its copies, so the scores are for rows that the "
        f"readout never saw. If they are kinds of input that recur, pass groups=range({len(rows)})."
    ]


def _equal_activations(model: Sites, rows: Rows) -> Ints:
    features = Features.of({name: site.at(rows) for name, site in model.items()})
    batches = features.batches(list(model))
    return equal_rows(side_by_side(list(found.values())) for _, found in batches)
