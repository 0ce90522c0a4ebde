"""The set-up that every analysis of a model starts from. Building one checks the request."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from probekit.arrays import Ints
from probekit.data.folds import MIN_GROUPS
from probekit.data.layout import Layout, strip_padding
from probekit.data.rows import (
    MAX_ROWS,
    MIN_SEQUENCES,
    RowBatch,
    Rows,
    every_position,
    pieces_within,
)
from probekit.data.texts import Tokenised, tokenise
from probekit.data.tokens import as_sequences
from probekit.divergence import kl_from_ideal
from probekit.errors import ProbekitError, require_int
from probekit.evidence.dataset import Dataset, Request, dataset_of_positions, dataset_of_prefixes
from probekit.evidence.embeddings import embedding_of
from probekit.evidence.origin import ModelIdentity
from probekit.evidence.predictions import PredictionError
from probekit.evidence.readouts.features import KL, Batches, Features
from probekit.evidence.sources import (
    ActivationSource,
    check_memory,
    check_same_widths,
    split_concat,
    wants_concat,
)
from probekit.evidence.spans import (
    checked_pools,
    dataset_of_spans,
    labels_whole_sequences,
    unit_of_texts,
)
from probekit.evidence.untrained import UNTRAINED_DRAWS, Families, read_like, untrained_families
from probekit.models.causality import check_causal
from probekit.models.checkpoints.loading import as_model
from probekit.models.devices import on_device
from probekit.models.fingerprint import fingerprint
from probekit.models.model import Model
from probekit.models.torch_state import one_thread
from probekit.processes.process import Process
from probekit.processes.rows import in_sample_rows, make_rows, readable_pieces, sampled_tokens
from probekit.seeds import Draws, generator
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
    max_rows: int = MAX_ROWS,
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
    )
    return Setup(model, dataset, source, families, logits is not None)


def ready_model(model: Any, process: Process | None, device: str | None) -> Model:
    """Return whatever the user handed over as a `Model` that reads the process's tokens."""
    model = as_model(model)
    return on_device(model if process is None else model.for_process(process), device)


def activations_at(model: Model, rows: Rows, like: Features) -> Features:
    """Return the sites of `like`, from another network or at other rows."""
    return replace(like, stream=partial(_read, model, rows, like.widths, None))


def make_dataset(
    model: Model, request: Request, length: int | None, data: Any, max_rows: int
) -> Dataset:
    """Choose the rows and make the targets. The model says how long a sequence may be."""
    process = request.process
    if length is not None:
        model.check_length(require_int("length", length))
    if request.texts is not None:
        if data is not None:
            raise ProbekitError("Pass texts= or the token ids as data=, not both.")
        texts = _tokenised(model, request.texts)
        layout = Layout.unpadded(np.array([len(ids) for ids in texts.ids]))
        unit = request.unit or unit_of_texts(request.labels, texts)
        return _dataset_by_span(model, request, texts.ids, layout, unit, length, max_rows, texts)
    if process is None or request.is_by_position:
        return _dataset_by_position(model, request, length, data, max_rows)
    if data is not None:
        data = as_sequences(data, process.symbols)
        if length is None and not (model.training_length or model.context):
            length = _uncut(max(map(len, data)), max_rows)
    length = length or model.default_length
    if request.protocol == "in_sample" and data is None:
        return dataset_of_prefixes(request, in_sample_rows(process, length))
    rows = make_rows(process, length, data=data, max_rows=max_rows, seed=request.seed)
    return dataset_of_prefixes(request, rows)


def _dataset_by_position(
    model: Model, request: Request, length: int | None, data: Any, max_rows: int
) -> Dataset:
    process, seed, max_rows = request.process, request.seed, require_int("max_rows", max_rows)
    is_sampled = data is None
    if is_sampled:
        if process is None or any(
            x is not None for x in (request.labels, request.groups, request.mask)
        ):
            raise ProbekitError("There are no sequences to read. Pass yours as data=.")
        data = sampled_tokens(process, length or model.default_length, max_rows, seed)
    sequences, layout = strip_padding(data, None if process is None else process.symbols)
    if request.unit in ("text", "word") or (
        request.unit is None and labels_whole_sequences(request.labels, layout.padded)
    ):
        unit = request.unit or "text"
        return _dataset_by_span(model, request, sequences, layout, unit, length, max_rows)
    checked_pools(request.pool, "token", True)
    # A label may depend on any earlier token, so sequences are cut only where they must be.
    longest = int(layout.lengths.max())
    length = length or min(_uncut(longest, max_rows), model.context or longest)
    if process is None:
        pieces = pieces_within(sequences, length, max_rows, seed, merged=False)
        rows = every_position(pieces.tokens, 0).with_own_vocabulary()
    else:
        pieces = readable_pieces(process, sequences, length, max_rows, seed, merged=False)
        rows = every_position(pieces.tokens, process.n_symbols)
    rows = replace(rows, notes=pieces.notes, source="sampled" if is_sampled else "data")
    rows = replace(rows, is_causal=not model.sees_later_tokens)
    piece = rows.origin[rows.sequence]
    cells = pieces.source[piece], pieces.start[piece] + rows.position
    if process is None:
        _check_ids(model, rows, layout, cells)
    # The pieces of one sequence have much in common, so they stay together if enough are left.
    stay_together = longest > length and len(np.unique(pieces.source)) >= MIN_GROUPS
    groups = cells[0] if stay_together else None
    return dataset_of_positions(
        request.with_states_of(data), rows, layout, cells, default_groups=groups
    )


def _tokenised(model: Model, given: Any) -> Tokenised:
    if model.symbols is not None or model.bos is not None:
        raise ProbekitError(
            f"{model.name} was set to read a process's symbols, by token_ids= or bos=. For texts, "
            "load it without those: its tokenizer adds what the model was trained to have."
        )
    return tokenise(model.load_tokenizer(), given)


def _dataset_by_span(
    model: Model,
    request: Request,
    sequences: list[Ints],
    layout: Layout,
    unit: str,
    length: int | None,
    max_rows: int,
    texts: Tokenised | None = None,
) -> Dataset:
    """Nothing is cut here, since a piece of a text does not have the whole text's label."""
    if unit == "word" and (texts is None or texts.words is None):
        raise ProbekitError("This probe reads words. Pass texts=, each as a list of its words.")
    limit, longest = length or model.context, int(layout.lengths.argmax())
    if limit and layout.lengths[longest] > limit:
        raise ProbekitError(
            f"{'Text' if texts else 'Sequence'} {longest} has {layout.lengths[longest]:,} tokens, "
            f"past the {'length' if length else 'context'} of {limit:,}. Shorten or split the "
            f"{(layout.lengths > limit).sum():,} that are, with their labels."
        )
    chosen = generator(request.seed, Draws.ROW_SAMPLE).permutation(len(sequences))
    sizes = np.array([1 if unit == "text" else len(sequences[number]) for number in chosen])
    count = max(int((np.cumsum(sizes) <= require_int("max_rows", max_rows)).sum()), MIN_SEQUENCES)
    chosen = np.sort(chosen[:count])
    note = f"A random {count:,} of the {len(sequences):,} were used. Raise max_rows to use more."
    notes = (note,) if count < len(sequences) else ()
    rows = every_position([sequences[number] for number in chosen], 0)
    n_symbols = request.process.n_symbols if request.process else int(rows.tokens.max()) + 1
    rows = replace(rows, origin=chosen[rows.origin], n_symbols=n_symbols, notes=notes)
    rows = replace(rows, is_causal=not model.sees_later_tokens)
    _check_ids(model, rows, layout, (rows.origin[rows.sequence], rows.position))
    return dataset_of_spans(request, rows, layout, unit, texts)


def _check_ids(model: Model, rows: Rows, layout: Layout, cells: tuple[Ints, Ints]) -> None:
    """Refuse an id that the model does not have, at its place in the user's data."""
    row = rows.tokens.argmax()  # every token is a row
    limit = model.n_embeddings if model.symbols is None else len(model.symbols)
    if limit is not None and rows.tokens[row] >= limit:
        sequence, position = layout.locate(cells[0][row], cells[1][row])
        raise ProbekitError(
            f"Token {rows.tokens[row]} at position {position} of sequence {sequence} is outside "
            f"the model's vocabulary, whose ids are 0 to {limit - 1}."
        )


def _uncut(longest: int, max_rows: int) -> int:
    """Return the longest sequence's length, or less if that alone would pass the row budget."""
    return (
        longest
        if longest <= require_int("max_rows", max_rows)
        else max(max_rows // MIN_SEQUENCES, 1)
    )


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
        found: dict[str, Any]
        if rows.pools == ("last",):
            logits, found = model.read(batch, sites, logits=has_kl)
        else:
            logits, whole = model.run(batch.tokens, sites, logits=has_kl)
            logits = None if logits is None else batch.pick(logits)
            found = {name: batch.pooled(whole[site], pool) for name, (site, pool) in reads.items()}
        if has_kl and process is not None:
            found[KL] = kl_from_ideal(process.ideal_from(rows.beliefs[batch.rows]), logits)
        return batch.rows, found

    each = parallel_map if is_small and model.is_thread_safe else map
    with one_thread(is_small):
        yield from each(read, rows.batches(cells))
