"""A fitted probe on new data: its predictions, and its transfer beside every control."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from probekit.arrays import Floats
from probekit.data.folds import TRAIN_ONLY
from probekit.data.rows import Rows
from probekit.errors import ProbekitError, notify
from probekit.evidence.context import tokens_seen
from probekit.evidence.controls import (
    CONTROLS,
    EMBEDDING,
    NEXT_TOKEN,
    with_logarithms,
)
from probekit.evidence.dataset import Dataset, Request
from probekit.evidence.embeddings import embedding_of
from probekit.evidence.evaluation import Scorer
from probekit.evidence.origin import Origin, Places, coordinate_columns
from probekit.evidence.readouts.features import CONCAT, Features
from probekit.evidence.readouts.score import Score, Wanted
from probekit.evidence.readouts.tables import score_tables
from probekit.evidence.setup import Setup, activations_at, set_up
from probekit.evidence.targets import Target
from probekit.evidence.untrained import for_each_untrained
from probekit.models.checkpoints.loading import as_model
from probekit.models.fingerprint import has_fingerprint
from probekit.models.model import Model
from probekit.progress import progress_bar
from probekit.threads import sharing_cores

_UNLIMITED = 2**40


@dataclass(frozen=True, eq=False)
class FittedProbe:
    """One site's readout, with what it was fitted on.

    Attributes:
        widths: Of the site, or of each part of the concatenation.
    """

    origin: Origin
    site: str
    widths: dict[str, int]
    readout: Any

    def checked_model(self, model: Any, any_model: bool) -> Model:
        """Return a model, if it is the probe's own or the user has allowed any."""
        known, model = self.origin.model, as_model(model)
        if not any_model and (known is None or not has_fingerprint(model, known.fingerprint)):
            cause = "on stored activations" if known is None else "to another model"
            raise ProbekitError(
                f"This probe was fitted {cause}, and its directions may mean nothing in "
                f"{model.name}. Pass any_model=True if that is what you mean."
            )
        return model

    def set_up(self, model: Any, any_model: bool, request: Request, **options: Any) -> Setup:
        """Check that this is the probe's own model, and prepare to read new data as before."""
        known, rows = self.origin.model, self.origin.rows
        model = self.checked_model(model, any_model)
        if known is not None and request.process is None:
            model = model.translated(symbols=known.token_ids) if known.token_ids else model
            request = replace(request, is_by_prefix=known.is_by_prefix)
        sites = [rows.site_and_pool(name)[0] for name in self.widths]
        is_of_rows = known is None and rows.length == 1  # which may stand for texts or for tokens
        request = replace(request, unit=None if is_of_rows else rows.unit, pool=rows.pools)
        setup = set_up(model, request, sites=sites, **options)
        for site, width in self.widths.items():
            if (found := setup.source.features.widths[site]) != width:
                raise ProbekitError(
                    f"The probe reads {width} features at {site}, and {model.name} has {found}."
                )
        return setup

    def read(self, model: Model, rows: Rows) -> Floats:
        """Return the readout, or for classes the probabilities, at some rows. [R, k]"""
        batches = activations_at(model, rows, Features(self.widths)).batches(list(self.widths))
        return np.vstack([_apply(self.readout, Features.of(x).whole(CONCAT)) for _, x in batches])


def _apply(readout: Any, x: np.ndarray) -> Floats:
    """Return a readout's values, or for classes its probabilities. [R, k]"""
    return getattr(readout, "predict_proba", readout.predict)(x)


def predict(
    probe: FittedProbe, model: Any, texts: Any, data: Any, any_model: bool, device: str | None
) -> pd.DataFrame:
    """Return the probe's reading of each text, word or token. See `ProbeResult.predict`."""
    request = Request(target=None, texts=texts, is_scored=False)
    # Nothing is fitted, and the rows are read a batch at a time, so no budget applies.
    options = {"max_rows": _UNLIMITED, "max_memory_gb": _UNLIMITED, "device": device}
    setup = probe.set_up(model, any_model, request, data=data, **options)
    for note in setup.dataset.rows.notes:
        notify(note)
    found, target = probe.read(setup.model, setup.dataset.rows), probe.origin.target
    columns = coordinate_columns("predicted", found, target.labels)
    if target.class_values is not None:
        likeliest = target.class_values[found.argmax(axis=1)]
        columns = {"predicted": likeliest} | coordinate_columns("probability", found, target.labels)
    places = Places.of(setup.dataset)
    assert places is not None
    return places.table(columns, slice(None))


@dataclass(frozen=True, eq=False)
class Transferred:
    """The scores on new data of a probe, and of controls that were fitted where it was.

    Attributes:
        dataset: The new rows, with the target's classes numbered as the probe numbers them.
        probe: Its `predictions` are kept.
        untrained: For each family, each draw's score at the source and then on the new data.
        controls: The same pair for each other control, by name.
        overlap: The share of the scored rows whose input is that of a row of the source. None if
            the source's inputs are not known.
    """

    dataset: Dataset
    probe: Score
    untrained: dict[str, list[tuple[Score, Score]]]
    controls: dict[str, tuple[Score, Score]]
    overlap: float | None
    notes: list[str]


@sharing_cores()
def score_transfer(
    probe: FittedProbe, setup: Setup, first_position: int, progress: bool
) -> Transferred:
    """Score the probe and its controls on the rows of `setup`.

    The new rows join the source's with no weight, so that each control's usual cross-validation
    reads them without being fitted on them.
    """
    old, dataset = probe.origin, _scored_part(probe.origin.target, setup.dataset, first_position)
    rows, (target,), (targets,) = dataset.rows, dataset.targets, dataset.target_sets
    joined = _joined(old.rows, rows)
    unknown = np.zeros((len(rows), *old.target.values.shape[1:]), target.values.dtype)
    fitted = replace(
        old.target,
        values=np.concatenate([old.target.values, unknown]),
        kept=joined.weight > 0,
    )
    scorer = Scorer(Dataset(Request(target=None, seed=dataset.seed), joined, [fitted]))

    def on_new_data(predictions: Floats) -> Score:
        score = targets.empty_score(target, Wanted.PREDICTIONS)
        targets.record(score, target, slice(0, len(rows)), predictions.astype(float))
        return score

    if old.model is None and (old.rows.symbols is not None or not old.rows.n_symbols):
        note = (
            "The probe was fitted on stored activations, whose tokens need not be this model's. So "
            "no control could be fitted there, and the overlap is not known."
        )
        return Transferred(
            dataset, on_new_data(probe.read(setup.model, rows)), {}, {}, None, [note]
        )

    def both(score: Score) -> tuple[Score, Score]:
        assert score.predictions is not None
        return score, on_new_data(score.predictions[len(old.rows) :])

    def fit(x: Any) -> tuple[Score, Score]:
        return both(scorer.score(Features.of({"": x}), Wanted.PREDICTIONS)[fitted.name][""])

    n_draws = sum(map(len, setup.untrained.values()))
    with progress_bar(len(rows) + n_draws * len(joined), "Transfer", progress) as bar:

        def site_at(network: Model, own: Rows) -> np.ndarray:
            features = activations_at(network, own, Features(probe.widths))
            return features.counted(bar.update).kept(len(own)).whole(CONCAT)

        def fit_network(network: Model) -> tuple[Score, Score]:
            before, after = (site_at(network, own) for own in (old.rows, rows))
            features = Features.of({"": np.vstack([before, after])})
            score = scorer.score(features, Wanted.REFIT)[fitted.name][""]
            return score, on_new_data(_apply(score.probe, after))

        own = on_new_data(_apply(probe.readout, site_at(setup.model, rows)))
        untrained, notes = for_each_untrained(setup.untrained, fit_network)

    features = {control.name: control.features(joined, None) for control in CONTROLS}
    if embedding := embedding_of(setup.model, joined):
        features[EMBEDDING.name] = embedding.whole(EMBEDDING.name)
    if old.next_token is not None and dataset.process is not None:
        chances = [old.next_token, dataset.process.next_token_from(rows.beliefs)]
        features[NEXT_TOKEN.name] = with_logarithms(np.vstack(chances))
    controls = {name: fit(x) for name, x in features.items() if x is not None}
    for control in CONTROLS:
        found = score_tables(
            scorer.dataset.target_sets, control, dataset.process, Wanted.PREDICTIONS
        )
        controls |= {name: both(score) for name, score in found.get(fitted.name, {}).items()}

    seen, new = np.split(tokens_seen(joined), [len(old.rows)])
    overlap = float(np.average(np.isin(new, seen), weights=targets.scored_weight))
    return Transferred(dataset, own, untrained, controls, overlap, [*notes, *old.rows.notes])


def _scored_part(old: Target, dataset: Dataset, first_position: int) -> Dataset:
    """Return the dataset with one target that is laid out like the probe's own."""
    if len(dataset.targets) > 1:
        raise ProbekitError("A transfer is of one probe. Give one label or target.")
    (new,) = dataset.targets
    if old.class_values is not None and new.class_values is not None:
        number = pd.Index(old.class_values).get_indexer(new.class_values)
        if (number < 0).any():
            raise ProbekitError(
                f"The probe never saw the class {new.class_values[number < 0].tolist()[0]!r}. It "
                f"knows {old.class_values.tolist()!r:.200}. Rename that class, or mask its rows."
            )
        new = replace(old, name=new.name, values=number[new.values], kept=new.kept)
    elif old.width != new.width or old.is_classes != new.is_classes:
        raise ProbekitError(
            f"The probe reads {old.width} coordinates, and the new target has {new.width}."
        )
    is_late = dataset.rows.position >= first_position
    if not is_late.any():
        raise ProbekitError(
            f"No row is at position {first_position} or later. Pass a greater length."
        )
    return replace(dataset, targets=[replace(new, kept=new.kept & is_late)], restarts=[])


def _joined(old: Rows, new: Rows) -> Rows:
    """Return the source's rows, and after them the new ones with no weight."""

    def both(name: str, shift: int = 0) -> np.ndarray:
        return np.concatenate([getattr(old, name), getattr(new, name) + shift])

    unused = np.full(len(new), TRAIN_ONLY)
    joined = replace(
        old,
        tokens=both("tokens"),
        offsets=np.concatenate([old.offsets[:-1], new.offsets + len(old.tokens)]),
        origin=both("origin"),
        sequence=both("sequence", len(old.origin)),
        position=both("position"),
        weight=np.concatenate([old.weight, np.zeros(len(new))]),
        beliefs=np.empty((len(old) + len(new), 0)),
        group=np.concatenate([old.group, unused]),
        fold=np.concatenate([old.fold, unused]),
        span_starts=None if old.unit == "token" else both("span_starts"),
    )
    has_own_symbols = old.symbols is not None or new.symbols is not None
    return joined.with_own_vocabulary() if has_own_symbols else joined
