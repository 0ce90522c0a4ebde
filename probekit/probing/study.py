"""One set of rows and targets, on which models are scored beside all their controls."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import sparse

from probekit.data.folds import MIN_GROUPS
from probekit.errors import ProbekitError, require_choice, require_int
from probekit.probing import controls
from probekit.probing.questions import RESTART, Question, group_by_rows
from probekit.probing.scoring import CONCAT, NonFiniteActivations, Scores, score
from probekit.probing.subjects import Subject
from probekit.probing.targets import Target, make_targets
from probekit.processes.enumeration import BeliefGraph, belief_graph, distinct_beliefs
from probekit.processes.process import Process
from probekit.processes.rows import Rows
from probekit.progress import progress_bar

PROTOCOLS = ("held_out", "in_sample")
CONTROL = "control"  # the one site of a control's scores
_MAX_FINITE_BELIEFS = 500


@dataclass(frozen=True, eq=False)
class Evidence:
    """Every score behind one subject's result. A control that could not be run is None."""

    subject: Subject
    model: Scores
    untrained: dict[str, list[Scores]]  # by family
    history: Scores | None
    next_token: Scores | None
    ngrams: dict[str, list[Scores]]  # by site: orders 1, 2, ... as far as they fit its width
    notes: list[str]

    def best_ngram(self, site: str, target: str) -> tuple[int, Scores | None]:
        """Not always the longest: it has entries that the training folds never fill."""
        return min(
            enumerate(self.ngrams[site], 1),
            key=lambda found: found[1][target][CONTROL].by_group.sum(),
            default=(0, None),
        )


def check_request(process: Any, protocol: str, split: str, seed: int) -> None:
    if not isinstance(process, Process):
        raise ProbekitError(
            f"Expected a process, such as pk.mess3(), but got {type(process).__name__}."
        )
    require_choice("protocol", protocol, PROTOCOLS)
    require_choice("split", split, ("prefixes", "beliefs"))
    require_int("seed", seed, 0)
    if protocol == "in_sample" and split != "prefixes":
        raise ProbekitError("The in_sample protocol holds nothing out. Leave split out.")


class Study:
    def __init__(
        self, process: Process, rows: Rows, *, target: Any, protocol: str, split: str, seed: int
    ) -> None:
        self.process, self.protocol, self.seed = process, protocol, seed
        self.graph = _finite_graph(process, rows)
        if protocol == "held_out":
            rows = rows.with_folds(seed) if split == "prefixes" else self._split_by_belief(rows)
        self.rows = rows
        self.targets = make_targets(target, process, rows)
        on_beliefs = any(target.name == "beliefs" for target in self.targets)
        self.restarts = [
            Target.of(f"{RESTART}{number}", rows.gather(other.beliefs))
            for number, other in enumerate(process.restarts if on_beliefs else (), 1)
        ]
        identities = None if self.graph is None else distinct_beliefs(rows.beliefs)[1]
        self.questions = group_by_rows(rows, [*self.targets, *self.restarts], seed, identities)
        self._ngrams: list[Scores] = []

    def question(self, target: str) -> Question:
        return next(question for question in self.questions if target in question.spreads)

    def examine(self, subject: Subject, progress: bool) -> Evidence:
        run = partial(score, widths=subject.widths, questions=self.questions, concat=subject.concat)
        notes, untrained = [], {}
        n_networks = 1 + sum(map(len, subject.untrained.values()))
        with progress_bar(n_networks + 1, "Probing", progress) as bar:
            model = run(subject.stream, thorough=True)
            bar.update()
            for family, draws in subject.untrained.items():
                try:
                    untrained[family] = [_counted(bar, run(draw())) for draw in draws]
                except NonFiniteActivations:
                    if family == "given":
                        raise
                    notes.append(f"The {family} untrained networks overflowed, and were left out.")
            widths = subject.widths | (
                {CONCAT: sum(subject.widths.values())} if subject.concat else {}
            )
            ngram = {site: self._ngrams_within(width) for site, width in widths.items()}
            return Evidence(
                subject, model, untrained, self._history, self._next_token, ngram, notes
            )

    @cached_property
    def _history(self) -> Scores | None:
        return self._control(self._history_features) if self._fits(1) else None

    @cached_property
    def _next_token(self) -> Scores | None:
        return self._control(self._next_token_features) if self._fits(2) else None

    @cached_property
    def next_token_and_history(self) -> Scores:
        """Any network also holds recent tokens, which alone can carry it past the next token."""
        parts = (self._history_features, self._next_token_features)
        return self._control(lambda part: sparse.hstack([f(part) for f in parts], format="csr"))

    def _history_features(self, part: slice) -> Any:
        return controls.history_features(self.rows, part, self.process.n_symbols)

    def _next_token_features(self, part: slice) -> Any:
        return controls.next_token_features(self.process, self.rows.beliefs[part])

    def _ngrams_within(self, width: int) -> list[Scores]:
        n_symbols = self.process.n_symbols
        longest = controls.ngram_order(n_symbols, self.rows.length, width) if self._fits(1) else 0
        for order in range(len(self._ngrams) + 1, longest + 1):
            features = partial(controls.ngram_features, self.rows, n_symbols=n_symbols, order=order)
            self._ngrams.append(self._control(features))
        return self._ngrams[:longest]

    def _fits(self, columns_per_symbol: int) -> bool:
        return columns_per_symbol * self.process.n_symbols <= controls.MAX_CONTROL_WIDTH

    def _control(self, features: Callable[[slice], Any]) -> Scores:
        stream = controls.stream_of(CONTROL, features, len(self.rows))
        return score(stream, {CONTROL: features(slice(0, 1)).shape[1]}, self.questions)

    def _split_by_belief(self, rows: Rows) -> Rows:
        first, same = distinct_beliefs(rows.beliefs)
        if self.graph is None or len(first) < MIN_GROUPS:
            raise ProbekitError(
                f"Holding out whole beliefs needs a process with {MIN_GROUPS} to "
                f"{_MAX_FINITE_BELIEFS} of them, and a geometry between them, such as RRXOR. "
                f"{self.process.name} is not one; use split='prefixes'."
            )
        return rows.with_groups(same, "beliefs", self.seed)


def _counted(bar: Any, scores: Scores) -> Scores:
    bar.update()
    return scores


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
