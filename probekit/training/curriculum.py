"""Labels for a group, on sequences that grow longer as the model masters each length."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from torch import Tensor

from probekit.arrays import to_numpy
from probekit.errors import ProbekitError, require_int, require_number
from probekit.models.model import Model
from probekit.processes.groups import Group
from probekit.training.lessons import Examples, Lesson

DEFAULT_LENGTH = 60
_TEST_SHARE = 0.2  # the paper tests on 2,000 sequences after an epoch of 10,000
_PROGRESS = 0.9  # an error must fall below this share of its last mark to count as progress
_TEST = 7  # a random stream that nothing else in training or tracking uses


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
        self,
        group: Group,
        lengths: list[int],
        pass_accuracy: float,
        pass_streak: int,
        stall_streak: int | None,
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
        self.stall_streak = stall_streak
        if stall_streak is not None:
            self.stall_streak = require_int("stall_streak", stall_streak)
            self.settings["stall_streak"] = self.stall_streak
            self.state |= {"error_mark": None, "without_progress": 0}

    @property
    def is_passed(self) -> bool:
        return self.state["passed"] == len(self.lengths)

    @property
    def is_stalled(self) -> bool:
        return self.stall_streak is not None and self.state["without_progress"] >= self.stall_streak

    @property
    def is_over(self) -> bool:
        return self.is_passed or self.is_stalled

    @property
    def is_learned(self) -> bool:
        return self.is_passed

    @property
    def current_length(self) -> int:
        return self.length if self.is_passed else self.lengths[self.state["passed"]]

    def draw(self, n: int, rng: np.random.Generator, with_ideal: bool = False) -> Examples:
        tokens = rng.integers(self.process.n_symbols, size=(n, self.current_length))
        ideal = self.process.beliefs(tokens) if with_ideal else None
        return Examples(tokens, self.process._products(tokens), ideal)

    def observe(self, logits: Tensor, examples: Examples) -> None:
        self._count(_accuracy(logits, examples))

    def _count(self, accuracy: float) -> None:
        good = self.state["good_batches"] + 1 if accuracy >= self.pass_accuracy else 0
        self.state["passed"] += good == self.pass_streak
        self.state["good_batches"] = good % self.pass_streak
        if self.stall_streak is None:
            return
        error, mark = 1 - accuracy, self.state["error_mark"]
        if good == self.pass_streak:  # the next length is harder, so it sets a mark of its own
            self.state |= {"error_mark": None, "without_progress": 0}
        elif good or mark is None or error < _PROGRESS * mark:
            self.state |= {"error_mark": error, "without_progress": 0}
        else:
            self.state["without_progress"] += 1


class EpochCurriculum(Curriculum):
    """The rule of Chung et al. (2026): a test after each epoch, on sequences fixed for each length.

    A length is passed after `pass_streak` good tests in a row. The best epoch at the longest length
    is the one to keep, and one good test at the last length counts as having learned the group.
    """

    def __init__(
        self,
        group: Group,
        lengths: list[int],
        pass_accuracy: float,
        pass_streak: int,
        stall_streak: int | None,
        steps: int,
    ) -> None:
        super().__init__(group, lengths, pass_accuracy, pass_streak, stall_streak)
        self.epoch_steps = require_int("epoch_steps", steps)
        self.settings["epoch_steps"] = self.epoch_steps
        self.state |= {"best_length": 0, "best_accuracy": 0.0, "best_step": 0}

    @property
    def is_learned(self) -> bool:
        at_last = self.state["best_length"] == self.length
        return at_last and self.state["best_accuracy"] >= self.pass_accuracy

    def observe(self, logits: Tensor, examples: Examples) -> None:
        """Batches do not count: `test` does."""

    def test(self, model: Model, step: int, batch_size: int, seed: int) -> float:
        """Score the epoch that ends at `step`, and return its accuracy."""
        length, rng = self.current_length, np.random.default_rng([seed, _TEST, self.current_length])
        n_batches = math.ceil(self.epoch_steps * _TEST_SHARE)
        batches = (self.draw(batch_size, rng) for _ in range(n_batches))
        accuracy = float(np.mean([_accuracy(model.logits(b.tokens), b) for b in batches]))
        if (length, accuracy) > (self.state["best_length"], self.state["best_accuracy"]):
            self.state |= {"best_length": length, "best_accuracy": accuracy, "best_step": step}
        self._count(accuracy)
        return accuracy


def _accuracy(logits: Tensor, examples: Examples) -> float:
    return float(np.mean(to_numpy(logits).argmax(axis=-1) == examples.targets))
