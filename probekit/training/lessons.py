"""What a model is shown at each step. A batch depends on the seed and the step alone."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from probekit.arrays import Floats, Ints
from probekit.data import holdout
from probekit.data.copies import content_ids
from probekit.data.corpus import Corpus
from probekit.data.layout import strip_padding
from probekit.data.tokens import as_sequences
from probekit.errors import ProbekitError
from probekit.processes.process import Process
from probekit.processes.rows import check_possible

IGNORED = -100  # torch's label for a position that is not scored
_HOLD_OUT = 1  # a random stream that the batches do not use


@dataclass(frozen=True, eq=False)
class Examples:
    """A batch of sequences, with what the model should predict at each position."""

    tokens: Ints  # [n, L]
    targets: Floats | Ints  # distributions [n, L, outputs], or labels [n, L]
    ideal: Floats | None  # [n, L, outputs]; zero at padding. Only where it was asked for.


class Lesson(ABC):
    """A source of examples. One that adapts keeps all it knows in `state`, which is saved."""

    def __init__(self, process: Process | None, length: int, exact: bool) -> None:
        self.process, self.length, self.exact = process, length, exact
        self.settings: dict[str, Any] = {}
        self.state: dict[str, Any] = {}

    @abstractmethod
    def draw(self, n: int, rng: np.random.Generator, with_ideal: bool = False) -> Examples: ...

    @property
    def current_length(self) -> int:
        """The length of the sequences that it draws now."""
        return self.length

    @property
    def is_over(self) -> bool:
        """Whether training may stop before its last step."""
        return False

    def observe(self, logits: Tensor, examples: Examples) -> None:  # noqa: B027
        """Take note of the model's logits on the batch of the step that has just ended."""


class FromProcess(Lesson):
    """Fresh samples of a process."""

    process: Process

    def draw(self, n: int, rng: np.random.Generator, with_ideal: bool = False) -> Examples:
        # One token more than the model reads, so that the last position is trained too.
        tokens, beliefs = self.process._draw(rng.random((n, self.length + 1)))
        ideal = self.process.ideal_from(beliefs[:, :-1]) if self.exact or with_ideal else None
        targets = ideal if self.exact and ideal is not None else tokens[:, 1:]
        return Examples(tokens[:, :-1], targets, ideal)


def hold_out(
    sequences: list[Ints], share: float, seed: int
) -> tuple[list[Ints], list[Ints], list[str]]:
    """Return the sequences to train on, a share to measure on, and any notes on the split."""
    if not 0 < share < 1:
        raise ProbekitError(
            f"validation must be a share above 0 and below 1, or sequences; got {share!r}."
        )
    if not content_ids(sequences).any():
        raise ProbekitError(
            "validation cannot be a share of one distinct sequence. Cut it into pieces, or pass "
            "sequences as validation."
        )
    split = holdout.hold_out(sequences, share, np.random.default_rng([seed, _HOLD_OUT]))
    return [sequences[i] for i in split.kept], [sequences[i] for i in split.held], [*split.notes]


def possible_sequences(process: Process | None, data: Any, n_tokens: int) -> list[Ints]:
    """Return the user's sequences, if the process, or else a vocabulary of this size, has them."""
    if process is None:
        sequences = strip_padding(data, None)[0]
        for number, sequence in enumerate(sequences):
            if sequence.max(initial=0) >= n_tokens:
                raise ProbekitError(
                    f"Sequence {number} has the token {sequence.max()}, but the model predicts "
                    f"only 0 to {n_tokens - 1}. Build it with a larger vocabulary."
                )
        return [sequence for sequence in sequences if len(sequence)]
    sequences = as_sequences(data, process.symbols)
    if not process.estimated:
        for number, sequence in enumerate(sequences):
            check_possible(process, sequence, number)
    return sequences


class FromData(Lesson):
    """Random stretches of the user's sequences."""

    def __init__(
        self, process: Process | None, length: int, exact: bool, sequences: list[Ints]
    ) -> None:
        corpus = Corpus.of(sequences)
        self.tokens, self.starts, self.sizes = corpus.tokens, corpus.starts, corpus.lengths
        readable = self.sizes if exact else self.sizes - 1  # the last token is only a target
        if not readable.any():
            raise ProbekitError("No sequence in data has two tokens, so nothing can be predicted.")
        super().__init__(process, min(length, int(readable.max())), exact)
        may_start_anywhere = process is None or process.shift_invariant
        self.room = np.maximum(readable - self.length, 0) * may_start_anywhere
        stretches = (readable > 0) * (1 + self.room / self.length)
        self.chances = stretches / stretches.sum()

    def draw(self, n: int, rng: np.random.Generator, with_ideal: bool = False) -> Examples:
        chosen = rng.choice(len(self.sizes), n, p=self.chances)
        cells = rng.integers(self.room[chosen] + 1)[:, None] + np.arange(self.length + 1)
        inside = cells < self.sizes[chosen, None]
        window = self.tokens[(self.starts[chosen, None] + cells) * inside]
        tokens, ideal = np.ascontiguousarray(window[:, :-1]), None
        if self.process is not None and (self.exact or with_ideal):
            beliefs = self.process._filter(tokens, None)[0]  # padding may be impossible
            ideal = np.where(inside[:, :-1, None], self.process.ideal_from(beliefs), 0.0)
        labels = np.where(inside[:, 1:], window[:, 1:], IGNORED)
        return Examples(tokens, ideal if self.exact and ideal is not None else labels, ideal)
