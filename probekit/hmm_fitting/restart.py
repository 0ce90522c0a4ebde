"""One fit from one random start: its stages, and when each stops."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from probekit.arrays import Floats
from probekit.hmm_fitting.forward_backward import Tables, mean_loss, surprisals
from probekit.hmm_fitting.splitting import split_rounds
from probekit.hmm_fitting.states import visit_shares
from probekit.hmm_fitting.updates import (
    baum_welch,
    belief_net,
    probabilities,
    random_logits,
    smoothed,
)
from probekit.hmm_fitting.validation import Holdout

_STEPS_PER_CHECK = 50  # of Belief Net
_CONVERGED = 1e-6  # nats

# Effort is budgeted in multiplications, never in seconds, so that a seed gives the same fit on a
# slow machine as on a fast one. A token costs states² of them, and some overhead.
_OVERHEAD = 300
_SAMPLE_WORK, _SMALLEST_SAMPLE = 1e8, 50_000
_POLISH_WORK, _POLISH_STEPS = 1.5e10, (6, 500)


@dataclass(frozen=True)
class Recipe:
    method: str
    steps: int
    batch_size: int
    learning_rate: float
    dropout: float
    patience: int
    split_rounds: int


class Restart:
    """One fit from a random start. It lowers the training loss while the validation loss allows.

    The model kept is the latest that is not clearly worse on validation than the best. Keeping the
    best itself would pick whichever noisy step happened to suit the validation sequences.

    Attributes:
        hmm: The model kept.
        curve: The stage, the step and both losses, at each check.
        cut_short: Whether the method's own stage was still improving when its steps ran out.
    """

    def __init__(self, data: Holdout, n_states: int, recipe: Recipe, seed: list[int]) -> None:
        self.data, self.recipe, self.rng = data, recipe, np.random.default_rng(seed)
        self.logits = random_logits(n_states, len(data.symbols), self.rng)
        self.hmm = probabilities(self.logits)
        self.curve: list[dict[str, Any]] = []
        self.cut_short = False
        self.lowest: Floats | None = None  # the validation surprisals of the best so far

        training, cost = data.training, n_states**2 + _OVERHEAD
        sample_tokens = max(_SMALLEST_SAMPLE, int(_SAMPLE_WORK / cost))
        self.sample = training.draw(training.holding(sample_tokens), self.rng)
        polish_steps = int(np.clip(_POLISH_WORK / cost / training.n_tokens, *_POLISH_STEPS))
        own_checks = recipe.steps if recipe.method == "baum_welch" else len(self._check_steps())
        self.n_checks = {recipe.method: own_checks}
        if recipe.split_rounds:
            self.n_checks["splitting"] = recipe.split_rounds if n_states > 1 else 0
            self.n_checks["polishing"] = polish_steps

    def run(self, advance: Callable[[float], None]) -> Restart:
        """Fit the HMM, and call `advance` with each share of the work as it gets done."""
        for stage, n_checks in self.n_checks.items():
            left = 1 / len(self.n_checks)
            share = left / max(n_checks, 1)
            for _ in self._watched(stage, n_checks):
                advance(share)
                left -= share
            advance(max(left, 0))
        if self.data.mid_stream:  # chunks have no true beginning, so every position informs it
            self.hmm = self.hmm._replace(initial=visit_shares(self.hmm, self.data.training))
        self.hmm = smoothed(self.hmm, self.data.training)
        return self

    def _watched(self, stage: str, n_checks: int) -> Iterator[None]:
        data, level, waited = self.data, np.inf, 0
        patience = 0 if stage == "splitting" else self.recipe.patience  # most rounds gain nothing
        for step, hmm, loss in islice(self._steps(stage), n_checks):
            held = surprisals(smoothed(hmm, data.training), data.validation, np.float32)
            if self.lowest is None or held.sum() < self.lowest.sum():
                self.lowest = held
            self.curve.append(
                {"stage": stage, "step": step, "training": loss, "validation": data.loss(held)}
            )
            waited += 1
            if loss <= level and not data.is_clearly_worse(held, self.lowest):
                self.hmm = hmm
                if loss < level - _CONVERGED:
                    level, waited = loss, 0
            yield
            if patience and waited >= patience:
                return
        if stage == self.recipe.method:
            self.cut_short = waited == 0

    def _steps(self, stage: str) -> Iterator[tuple[int, Tables, float]]:
        if stage == "belief_net":
            return self._belief_net_steps()
        if stage == "splitting":
            steps = split_rounds(self.hmm, self.data.training, self.sample, self.rng)
        elif stage == "baum_welch":
            steps = baum_welch(self.hmm, self.data.training)
        else:  # smoothing first revives what the minibatches happened to miss
            start = smoothed(self.hmm, self.data.training)
            steps = baum_welch(start, self.data.training, np.float32)
        return ((step, hmm, loss) for step, (hmm, loss) in enumerate(steps, 1))

    def _belief_net_steps(self) -> Iterator[tuple[int, Tables, float]]:
        recipe, checked = self.recipe, set(self._check_steps())
        hmms = belief_net(
            self.logits, self.data.training, self.rng,
            batch_size=recipe.batch_size, learning_rate=recipe.learning_rate,
            dropout=recipe.dropout,
        )  # fmt: skip
        for step, hmm in enumerate(hmms, 1):
            if step in checked:
                yield step, hmm, mean_loss(hmm, self.sample, np.float32)

    def _check_steps(self) -> list[int]:
        return [*range(_STEPS_PER_CHECK, self.recipe.steps, _STEPS_PER_CHECK), self.recipe.steps]
