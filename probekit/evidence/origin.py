"""What a probe was fitted on. A result keeps it, so that the probe can be used again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from probekit.arrays import Floats, Ints
from probekit.data.rows import Rows
from probekit.evidence.context import MAX_CONTROL_WIDTH
from probekit.evidence.dataset import Dataset
from probekit.evidence.targets import Target
from probekit.seeds import Draws, generator

_MAX_VALUES = 2**20  # of the target and next-token probabilities; past this, rows are sampled


@dataclass(frozen=True, eq=False)
class ModelIdentity:
    """What tells a model from any other, and how it was read.

    Attributes:
        fingerprint: What it computes on a fixed input, as the user passed it.
        token_ids: The network's id for each of the process's symbols, if they differ.
        is_by_prefix: Whether a model that looks both ways was run on each prefix alone.
    """

    fingerprint: Mapping[str, Sequence[float]]
    token_ids: tuple[int, ...] | None
    is_by_prefix: bool


@dataclass(frozen=True, eq=False)
class Origin:
    """The model, rows and target of a probe. A transfer fits its controls on them again.

    Attributes:
        model: None for stored activations.
        rows: Without their beliefs. Their notes say if they are only a sample.
        target: Without the functions that made it.
        target_name: The name that asks any process for the same target, if it was asked by name.
        next_token: The process's next-token probabilities at each row. [R, V]
    """

    model: ModelIdentity | None
    rows: Rows
    target: Target
    target_name: str | None
    next_token: Floats | None

    @classmethod
    def of(cls, dataset: Dataset, target: Target, model: ModelIdentity | None) -> Origin:
        rows, process, kept = dataset.rows, dataset.process, target.kept
        if process is not None and 2 * process.n_symbols > MAX_CONTROL_WIDTH:
            process = None
        size = kept.sum() * (target.values[0].size + (process.n_symbols if process else 0))
        notes: tuple[str, ...] = ()
        if size > _MAX_VALUES:
            drawn = generator(dataset.seed, Draws.ROW_SAMPLE).random(len(rows))
            kept = kept & (drawn < _MAX_VALUES / size)
            notes = (f"The controls and the overlap rest on {kept.sum():,} of the source's rows.",)
        rows = rows if kept.all() else rows.where(kept)
        values = target.values[kept] if target.is_classes else target.values[kept].astype("f4")
        spec = dataset.request.specs.get(target.name)
        return cls(
            model,
            replace(rows, beliefs=np.empty((len(rows), 0)), notes=notes),
            replace(target, values=values, kept=kept[kept], of_belief=None, ideal=None),
            spec if isinstance(spec, str) else None,
            None if process is None else process.next_token_from(rows.beliefs).astype("f4"),
        )


@dataclass(frozen=True, eq=False)
class Places:
    """Where some rows stand in the user's data.

    Attributes:
        sequence: The number of each row's text or sequence. [R]
        index: The number of its word or token there. [R]
        texts: Every text, if there were any.
        words: Every text's words, if the labels are on words.
    """

    unit: str
    sequence: Ints
    index: Ints
    texts: list[str] | None
    words: list[list[str]] | None

    @classmethod
    def of(cls, dataset: Dataset) -> Places | None:
        """Return None where the rows are a process's prefixes, which stand nowhere."""
        if dataset.places is None:
            return None
        unit, texts = dataset.rows.unit, dataset.texts
        words = texts.words if texts and unit == "word" else None
        return cls(unit, *dataset.places, texts.strings if texts else None, words)

    def table(self, columns: Mapping[str, np.ndarray], kept: np.ndarray | slice) -> pd.DataFrame:
        """Return the `kept` rows of some columns [R] beside their places, in the user's order."""
        found: dict[str, np.ndarray] = {"sequence": self.sequence}
        if self.unit != "text":
            found["position"] = self.index
        if self.texts is not None:
            found["text"] = np.array(self.texts, object)[self.sequence]
        if self.words is not None:
            places = zip(self.sequence.tolist(), self.index.tolist(), strict=True)
            found["word"] = np.array([self.words[n][i] for n, i in places], object)
        table = pd.DataFrame(found | dict(columns))[kept]
        return table.sort_values(["sequence", *found.keys() & {"position"}], ignore_index=True)


def coordinate_columns(
    name: str, values: Floats, labels: Sequence[str] | None
) -> dict[str, Floats]:
    """Return a column for each coordinate of values [R, k], such as `predicted.0`."""
    if values.shape[1] == 1:
        return {name: values[:, 0]}
    suffixes = labels or range(values.shape[1])
    return {f"{name}.{suffix}": column for suffix, column in zip(suffixes, values.T, strict=True)}


@dataclass(frozen=True, eq=False)
class HeldOut:
    """What a readout made of rows that it was not fitted on, as `Target.compact` gives it."""

    places: Places
    target: Target
    readings: Floats

    def table(self) -> pd.DataFrame:
        """Return each labelled row beside what was read there."""
        target = self.target
        if target.class_values is None:
            columns = coordinate_columns("label", target.values, target.labels)
            columns |= coordinate_columns("predicted", self.readings, target.labels)
        else:
            guess = self.readings[:, 0].astype(np.int64)
            columns = {
                "label": target.class_values[target.values],
                "predicted": target.class_values[guess],
                "probability": self.readings[:, 1],
                "correct": guess == target.values,
            }
        return self.places.table(columns, target.kept)
