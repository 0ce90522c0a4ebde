"""The rows, folds and targets of one analysis. Any number of models can be scored on them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from probekit.arrays import Ints, to_numpy
from probekit.data.folds import MIN_GROUPS, numbered_groups
from probekit.data.labelled_rows import every_labelled, split_labelled
from probekit.data.labels import Labels, are_named, by_character, named_labels, read_labels
from probekit.data.layout import Layout
from probekit.data.rows import Rows, distinct_prefixes
from probekit.data.texts import Tokenised
from probekit.errors import ProbekitError, notify, require_choice, require_int
from probekit.evidence.data_checks import unlikely_data_warnings
from probekit.evidence.named_targets import HIDDEN_STATE
from probekit.evidence.readouts.target_set import Baseline, TargetSet, target_sets
from probekit.evidence.targets import (
    ClassesSpec,
    Target,
    TargetSpec,
    is_several,
    make_targets,
    named_specs,
)
from probekit.processes.enumeration import BeliefGraph, belief_graph, distinct_beliefs
from probekit.processes.process import Process
from probekit.processes.rows import with_beliefs

PROTOCOLS = ("held_out", "in_sample")
_MAX_FINITE_BELIEFS = 500


@dataclass(frozen=True, eq=False, kw_only=True)
class Request:
    """What is to be read, and how it is held out. Most fields are arguments of `probe`.

    Attributes:
        is_scored: False where only the targets' values are needed. Every labelled row is then
            kept, and a target may have too few groups to hold any out.
        unit: What a row is, where a fitted probe has settled that. By default the labels say.
        is_by_prefix: Likewise, whether a model that looks both ways reads each prefix alone.
    """

    process: Process | None = None
    target: Any = "beliefs"  # None for an analysis that reads nothing
    labels: Any = None
    classes: ClassesSpec = None
    groups: Any = None
    mask: Any = None
    protocol: str = "held_out"
    split: str = "prefixes"
    seed: int = 0
    texts: Any = None
    pool: str | Sequence[str] | None = None
    is_scored: bool = True
    unit: str | None = None
    is_by_prefix: bool = False

    def __post_init__(self) -> None:
        if self.process is not None:
            require_process(self.process)
        if self.process is not None and self.texts is not None:
            raise ProbekitError("A process has tokens of its own. Pass it or texts=, not both.")
        if self.pool not in (None, "last", ("last",)) and not self.is_by_position:
            raise ProbekitError("pool is for labels on texts, sequences or words. Leave it out.")
        require_choice("protocol", self.protocol, PROTOCOLS)
        require_choice("split", self.split, ("prefixes", "beliefs"))
        require_int("seed", self.seed, 0)
        if self.protocol == "in_sample" and self.split != "prefixes":
            raise ProbekitError("The in_sample protocol holds nothing out. Leave split out.")
        if self.is_by_position and (self.protocol, self.split) != ("held_out", "prefixes"):
            raise ProbekitError(
                "protocol and split are for a process's own targets. With labels, groups, a mask, "
                "hidden states or no process, leave them out."
            )
        if self.process is None and "beliefs" in self.specs:
            raise ProbekitError(
                "There is nothing to read. Pass a process, such as pk.mess3(), or your own "
                "labels=, or as target= a function of the tokens."
            )

    @cached_property
    def specs(self) -> dict[str, TargetSpec]:
        """Labels take the place of the default target."""
        is_default = isinstance(self.target, str) and self.target == "beliefs"
        return {} if is_default and self.labels is not None else named_specs(self.target)

    @property
    def is_by_position(self) -> bool:
        """Whether each position is a row of its own, since its prefix does not say all about it."""
        given = (self.labels, self.groups, self.mask)
        has_states = HIDDEN_STATE in self.specs.values()
        return self.process is None or has_states or any(value is not None for value in given)

    @property
    def reads_whole_sequences(self) -> bool:
        """Whether a model that looks both ways may see later tokens, as it may for a label."""
        is_own = self.process is None or (self.labels is not None and not self.specs)
        return is_own and not self.is_by_prefix

    @property
    def needs_folds(self) -> bool:
        return self.is_scored or bool(self.specs) or self.labels is not None

    def with_states_of(self, batch: Any) -> Request:
        """A sampled batch knows its true hidden states, which are then the labels."""
        names = [name for name, spec in self.specs.items() if spec == HIDDEN_STATE]
        if names and getattr(batch, "states", None) is not None:
            others = {} if self.labels is None else named_labels(self.labels)
            return replace(self, labels=dict.fromkeys(names, batch.states) | others)
        is_unnamed = self.labels is not None and not are_named(self.labels)
        if names and is_unnamed and not is_several(self.target):
            notify("With target='hidden_state', the labels were read as the true hidden states.")
            return replace(self, labels={names[0]: self.labels})
        return self


def require_process(process: Any) -> Process:
    if not isinstance(process, Process):
        raise ProbekitError(
            f"Expected a process, such as pk.mess3(), but got {type(process).__name__}."
        )
    return process


@dataclass(eq=False)
class Dataset:
    """Rows in folds, with their targets.

    Attributes:
        graph: The process's beliefs, where there are finitely many.
        restarts: For a learned process, the beliefs under each other fit.
        doubts: Warnings about the data that rule out a verdict.
        places: For labels, each row's sequence in the user's data, and its position or word there.
        texts: What the sequences were made from, if anything.
    """

    request: Request
    rows: Rows
    targets: list[Target]
    graph: BeliefGraph | None = None
    restarts: list[Target] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    places: tuple[Ints, Ints] | None = None
    texts: Tokenised | None = None

    def __post_init__(self) -> None:
        if self.protocol == "in_sample" and any(target.is_classes for target in self.targets):
            raise ProbekitError("Classes are always held out. Leave protocol out.")
        scored = [*self.targets, *self.restarts] if self.request.is_scored else []
        self.target_sets = target_sets(self.rows, scored, self.seed)

    @property
    def process(self) -> Process | None:
        return self.request.process

    @property
    def protocol(self) -> str:
        return self.request.protocol

    @property
    def seed(self) -> int:
        return self.request.seed

    @property
    def has_several_targets(self) -> bool:
        """Whether the result is indexed by target, as it is for a list of one."""
        request = self.request
        is_named = are_named(request.labels) and not request.specs
        return len(self.targets) > 1 or is_several(request.target) or is_named

    @cached_property
    def belief_ids(self) -> Ints | None:
        """A number for each row's belief, where there are finitely many."""
        return None if self.graph is None else distinct_beliefs(self.rows.beliefs)[1]

    def set_of(self, target: str) -> TargetSet:
        return next(targets for targets in self.target_sets if target in targets.baselines)

    def baseline(self, target: str) -> Baseline:
        return self.set_of(target).baselines[target]


def dataset_of_prefixes(request: Request, rows: Rows) -> Dataset:
    """Make the dataset of distinct prefixes that have their beliefs and no folds yet."""
    process = require_process(request.process)
    graph = _finite_graph(process, rows)
    is_users = rows.source == "data" and request.protocol == "held_out"
    doubts = unlikely_data_warnings(process, rows) if is_users else []
    if request.split == "beliefs":
        rows = _split_by_belief(process, rows, graph, request.seed)
    elif request.protocol == "held_out" and request.needs_folds:
        rows = rows.with_folds(request.seed)
    return _finished(request, rows, {}, graph, doubts)


def dataset_with_targets(dataset: Dataset, target: Any) -> Dataset:
    """Keep the rows and folds, for targets that could only be chosen once those were known."""
    request = replace(dataset.request, target=target)
    return _finished(request, dataset.rows, {}, dataset.graph, dataset.doubts)


def dataset_of_positions(
    request: Request,
    rows: Rows,
    layout: Layout,
    cells: tuple[Ints, Ints],
    *,
    per_row: bool = False,
    default_groups: Ints | None = None,
) -> Dataset:
    """Make the dataset of rows that each stand at a place in the user's sequences.

    Args:
        request: Its labels, groups and mask are laid out like the user's sequences.
        rows: They have no beliefs or folds yet.
        layout: Where the padding of the user's sequences is.
        cells: Each row's sequence and position among those, not counting padding.
        per_row: Whether the user's arrays have no axis of positions.
        default_groups: Each row's group, where the request names none.
    """
    flat = layout.flat(*cells)

    def at_rows(name: str, given: Any) -> Labels:
        return read_labels(name, given, layout.padded, per_row)[flat]

    named = {} if request.labels is None else named_labels(request.labels)
    labels = {name: at_rows(name, given) for name, given in named.items()}
    for name, given in named.items():
        first = next(iter(given))
        if not per_row and getattr(given, "ndim", 1) == 1 and isinstance(first, str):
            rows = replace(rows, notes=(*rows.notes, by_character(repr(name), str(first))))
    used = np.full(len(rows), True)
    if labels and all(name in labels for name in request.specs):
        used = np.any([label.present for label in labels.values()], axis=0)
    if request.mask is not None:
        given = at_rows("mask", request.mask)
        mask = np.where(given.known, given.values, 0)
        if mask.ndim > 1 or not np.isin(mask, (0, 1)).all():
            raise ProbekitError("mask must be true or false at each position, true to use it.")
        used &= mask.astype(bool)
    group = default_groups
    if request.groups is not None:
        group = _groups_at(request.groups, layout, cells, per_row, used)
    if not used.any():
        raise ProbekitError(
            f"None of the {len(rows):,} rows has a label that is not masked. None, NaN and -100 "
            "mark a gap, and mask is true at the rows to use."
        )
    if request.is_scored:
        kept, rows = split_labelled(rows, used, group, request.seed)
    elif request.needs_folds:
        kept, rows = used, every_labelled(rows, used, group, request.seed)
    else:
        kept, rows = used, rows.where(used)
    doubts = []
    if (process := request.process) is not None:
        rows = with_beliefs(rows, process)
        unmasked = distinct_prefixes(np.split(rows.tokens, rows.offsets[1:-1]), rows.n_symbols)
        doubts = unlikely_data_warnings(process, unmasked) if rows.source == "data" else []
    labels = {name: label[kept] for name, label in labels.items()}
    dataset = _finished(request, rows, labels, None, doubts)
    dataset.places = layout.locate(cells[0][kept], cells[1][kept])
    return dataset


def _groups_at(
    groups: Any, layout: Layout, cells: tuple[Ints, Ints], per_row: bool, used: np.ndarray
) -> Ints:
    """Return each row's group, from names given for each sequence or for each position."""
    is_listed = isinstance(groups, list | tuple) or getattr(groups, "ndim", 0) == 1
    is_nested = any(map(np.ndim, islice(groups, 1))) if is_listed else np.ndim(groups) > 1
    if is_nested and not per_row:
        given = read_labels("groups", groups, layout.padded, per_row)[layout.flat(*cells)]
        numbers, missing = numbered_groups(given.values, len(given.values)), ~given.present
    else:
        unit, sequence = "rows" if per_row else "sequences", layout.locate(*cells)[0]
        numbers = numbered_groups(groups, len(layout.padded), unit)[sequence]
        missing = pd.isna(to_numpy(groups))[sequence]
    if (count := int((missing & used).sum())) > 0:
        raise ProbekitError(
            f"{count:,} of the {used.sum():,} labelled rows have no group. Name one for each, or "
            "mask those rows."
        )
    return numbers


def _finished(
    request: Request,
    rows: Rows,
    labels: Mapping[str, Labels],
    graph: BeliefGraph | None,
    doubts: list[str],
) -> Dataset:
    process, specs = request.process, request.specs
    notes = list(rows.notes)
    targets = make_targets(
        specs, labels, request.classes, process, rows, request.seed,
        merged=not request.is_by_position, note=notes.append,
    )  # fmt: skip
    rows = replace(rows, notes=tuple(notes))
    others = process.restarts if process is not None and "beliefs" in specs else ()
    restarts = [
        Target.quantity(f"\0restart {number}", rows.gather(other.beliefs))  # no user's name has \0
        for number, other in enumerate(others, 1)
    ]
    return Dataset(request, rows, targets, graph, restarts, doubts)


def _split_by_belief(process: Process, rows: Rows, graph: BeliefGraph | None, seed: int) -> Rows:
    first, same = distinct_beliefs(rows.beliefs)
    if graph is None or len(first) < MIN_GROUPS:
        raise ProbekitError(
            f"Holding out whole beliefs needs a process with {MIN_GROUPS} to "
            f"{_MAX_FINITE_BELIEFS} of them, and a geometry between them, such as RRXOR. "
            f"{process.name} is not one; use split='prefixes'."
        )
    return rows.with_groups(same, "beliefs", seed)


def _finite_graph(process: Process, rows: Rows) -> BeliefGraph | None:
    if process.predicts == "state":  # one-hot beliefs have no geometry beyond their identity
        return None
    some = np.linspace(0, len(rows) - 1, min(len(rows), 2000)).astype(int)
    if len(distinct_beliefs(rows.beliefs[some])[0]) > _MAX_FINITE_BELIEFS:
        return None
    graph = belief_graph(process, _MAX_FINITE_BELIEFS)
    # Beliefs that only converge would pass for finitely many once they agree to the last digit.
    return graph if graph is not None and _least_gap(graph) > 1e-6 else None


def _least_gap(graph: BeliefGraph) -> float:
    beliefs = graph.beliefs[1:]
    gaps = (np.abs(beliefs[:i] - beliefs[i]).max(axis=1).min() for i in range(1, len(beliefs)))
    return min(gaps, default=1.0)
