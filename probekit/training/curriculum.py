"""Labels for a group, on sequences that grow longer as the model masters each length."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from torch import Tensor

from probekit.arrays import to_numpy
from probekit.errors import ProbekitError, require_int, require_number
from probekit.processes.groups import Group
from probekit.training.lessons import Examples, Lesson

DEFAULT_LENGTH = 60


def stages(curriculum: Sequence[int] | None, length: int | None, context: int | None) -> list[int]:
    """The lengths asked for, else the powers of two on the way to the last."""
    if curriculum is None:
        usual = min(context or DEFAULT_LENGTH, DEFAULT_LENGTH)
        last = usual if length is None else require_int("length", length)
        return [*(2**power for power in range(1, (last - 1).bit_length())), last]
    listed = curriculum if isinstance(curriculum, list | tuple | range | np.ndarray) else []
    lengths = [require_int("Each length in curriculum", entry) for entry in listed]
    if not lengths or any(a >= b for a, b in pairwise(lengths)):
        raise ProbekitError(
            f"curriculum must be a list of rising lengths, such as [2, 4, 8], got {curriculum!r}."
        )
    if length is not None and length != lengths[-1]:
        raise ProbekitError(
            f"length is {length}, but curriculum ends at {lengths[-1]}. Give only one of them."
        )
    return lengths


class Curriculum(Lesson):
    """Every batch is fresh, so its accuracy before the update is a held-out accuracy."""

    process: Group

    def __init__(
        self, group: Group, lengths: list[int], pass_accuracy: float, pass_streak: int
    ) -> None:
        super().__init__(group, lengths[-1], exact=True)
        self.lengths = lengths
        self.pass_accuracy = require_number("pass_accuracy", pass_accuracy, 0, 1)
        self.pass_streak = require_int("pass_streak", pass_streak)
        self.settings = {
            "curriculum": lengths,
            "pass_accuracy": self.pass_accuracy,
            "patience": self.pass_streak,  # the key that stored runs have
        }
        self.state = {"passed": 0, "good_batches": 0}

    @property
    def is_passed(self) -> bool:
        return self.state["passed"] == len(self.lengths)

    @property
    def current_length(self) -> int:
        return self.length if self.is_passed else self.lengths[self.state["passed"]]

    def draw(self, n: int, rng: np.random.Generator, with_ideal: bool = False) -> Examples:
        tokens = rng.integers(self.process.n_symbols, size=(n, self.current_length))
        ideal = self.process.beliefs(tokens) if with_ideal else None
        return Examples(tokens, self.process._products(tokens), ideal)

    def is_finished(self, logits: Tensor, examples: Examples) -> bool:
        accuracy = np.mean(to_numpy(logits).argmax(axis=-1) == examples.targets)
        good = self.state["good_batches"] + 1 if accuracy >= self.pass_accuracy else 0
        promoted = good == self.pass_streak
        self.state = {
            "passed": self.state["passed"] + promoted,
            "good_batches": good % self.pass_streak,
        }
        return self.is_passed
