"""How far a learned HMM is from a known one."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

from probekit.arrays import Floats
from probekit.data.corpus import Corpus
from probekit.errors import ProbekitError
from probekit.hmm_fitting.drawing import loss_bars, matched_matrices
from probekit.hmm_fitting.validation import Holdout, process_surprisals
from probekit.processes.hmm import HMM
from probekit.processes.process import Process
from probekit.processes.state_emitting import state_emitting
from probekit.reporting.result import Plot, Result

_MATCHING_TOKENS = 50_000


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class HMMMatch(Result):
    """A learned process beside a known one.

    `table` has a row for each known state that found a partner: the learned state, the known
    state's share of the tokens, and the total variation between their transition rows and between
    their emission rows. It is empty unless both are HMMs.

    Attributes:
        excess_loss: The learned process's validation loss less the known one's, in nats.
        standard_error: That of `excess_loss`, over the validation sequences.
        losses: The validation loss of each, and of the counting baselines.
        matrices: `(known, learned)` for `"transition"` and `"emission"`, in the order of `table`.
    """

    key = "known_hmm"
    title = "The learned process against the known one"
    table_key = "states"

    excess_loss: float
    standard_error: float
    losses: dict[str, float]
    matrices: dict[str, tuple[Floats, Floats]]

    def shown_table(self) -> pd.DataFrame:
        return pd.DataFrame({"validation_loss": self.losses}) if self.table.empty else self.table

    def plots(self) -> dict[str, Plot]:
        plots = {}
        if self.matrices:
            caption = "Known and learned matrices after matching states, and their difference."
            plots["matrices"] = Plot(
                caption,
                partial(matched_matrices, self.matrices),
                True,
                question="Is it the known process?",
            )
        caption = "Validation loss, beside what counting symbols and pairs of symbols achieves."
        return plots | {
            "loss": Plot(
                caption, partial(loss_bars, self.losses), question="Is it the known process?"
            )
        }

    def record(self) -> dict[str, Any]:
        return super().record() | {"losses": self.losses}


def match(learned: Process, known: Process, data: Holdout, baselines: dict[str, float]) -> HMMMatch:
    _check_alphabets(learned, known)
    ours, theirs = (process_surprisals(process, data.validation) for process in (learned, known))
    excess, error = data.loss(ours - theirs), data.standard_error(ours - theirs)
    summary = (
        f"The learned process's validation loss is {abs(excess):.2g} nats "
        f"{'above' if excess >= 0 else 'below'} that of {known.name} (standard error {error:.1g})."
    )
    table = pd.DataFrame(columns=["learned_state", "share", "transition_error", "emission_error"])
    matrices: dict[str, tuple[Floats, Floats]] = {}
    warnings = []
    if (data.chunk_length or data.mid_stream) and not known.shift_invariant:
        warnings.append(
            f"The sequences start in mid-stream, but {known.name} reads each from its own start, "
            "which overstates its loss. Fit on whole sequences, with a larger chunk_length."
        )
    if isinstance(learned, HMM) and isinstance(known, HMM):
        table, matrices = _matched_states(learned, known, data.validation)
        moves, emits = (
            np.average(table[column], weights=table["share"])
            for column in ("transition_error", "emission_error")
        )
        summary += (
            f" After matching states, rows differ by a total variation of {moves:.2g} in "
            f"transitions and {emits:.2g} in emissions, on average over the tokens."
        )
        if learned.n_states != known.n_states:
            warnings.append(
                f"The learned HMM has {learned.n_states} states and the known one "
                f"{known.n_states}, so some have no partner. Judge by the loss."
            )
        if not state_emitting(known).exact:
            warnings.append(
                f"The token of {known.name} depends on the state it leaves, and a learned HMM's "
                "only on the state it reaches, so their matrices cannot agree. Judge by the loss."
            )
    return HMMMatch(
        summary=summary,
        table=table,
        warnings=tuple(warnings),
        settings={"learned": learned.name, "known": known.name},
        excess_loss=excess,
        standard_error=error,
        losses=baselines | {"learned": data.loss(ours), "known": data.loss(theirs)},
        matrices=matrices,
    )


def _matched_states(
    learned: HMM, known: HMM, corpus: Corpus
) -> tuple[pd.DataFrame, dict[str, tuple[Floats, Floats]]]:
    """Pair the states that are believed at the same moments, which tells like emitters apart."""
    sample = corpus.draw(corpus.holding(_MATCHING_TOKENS), np.random.default_rng(0))
    together = np.zeros((known.n_states, learned.n_states))
    for _, tokens in sample.rectangles(2**14):
        together += np.tensordot(known.beliefs(tokens), learned.beliefs(tokens), ([0, 1], [0, 1]))
    rows, partners = linear_sum_assignment(together, maximize=True)
    theirs, ours = state_emitting(known), state_emitting(learned)
    matrices = {
        "transition": (
            theirs.transition[np.ix_(rows, rows)],
            ours.transition[np.ix_(partners, partners)],
        ),
        "emission": (theirs.emission[rows], ours.emission[partners]),
    }
    columns = {"learned_state": partners, "share": together.sum(axis=1)[rows] / sample.n_tokens}
    for name, (a, b) in matrices.items():
        unmatched = 2 - a.sum(axis=1) - b.sum(axis=1)  # moves to a state without a partner
        columns[f"{name}_error"] = (np.abs(a - b).sum(axis=1) + unmatched.clip(min=0)) / 2
    index = pd.Index([known.states[row] for row in rows], name="known_state")
    return pd.DataFrame(columns, index=index), matrices


def _check_alphabets(learned: Process, known: Process) -> None:
    if not isinstance(known, Process):
        raise ProbekitError(
            f"against takes a process, such as mess3(); got {type(known).__name__}."
        )
    numbered = tuple(map(str, range(known.n_symbols)))
    alike = learned.symbols == known.symbols or numbered in (learned.symbols, known.symbols)
    if learned.n_symbols != known.n_symbols or not alike:
        raise ProbekitError(
            f"The learned process's {learned.n_symbols} symbols are not the {known.n_symbols} of "
            f"{known.name}, in the same order. Fit with symbols=process.symbols."
        )
