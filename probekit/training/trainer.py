"""The steps themselves: update, measure, keep checkpoints, and save in order to resume."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from probekit.arrays import to_numpy
from probekit.divergence import kl_from_ideal
from probekit.errors import ProbekitError
from probekit.models.checkpoints.store import read_tensors, write_tensors
from probekit.models.model import Model
from probekit.models.torch_state import restore_modes
from probekit.progress import progress_bar
from probekit.seeds import Draws, generator
from probekit.training.curriculum import EpochCurriculum
from probekit.training.lessons import Examples, Lesson
from probekit.training.resume import ResumeFile
from probekit.training.schedules import SCHEDULES, Plateau, log_spaced

_MEASUREMENTS = 20
_EXAM_CELLS = 8192
USUAL_BETA2 = 0.98

Callback = Callable[[dict[str, float]], object]


@dataclass(frozen=True)
class Recipe:
    """The settings of the optimiser and of the run, once they have been checked."""

    steps: int
    batch_size: int
    learning_rate: float
    optimizer: str
    schedule: str
    weight_decay: float
    clip: float
    checkpoints: int
    seed: int
    beta2: float = field(repr=False)  # the repr is in the fingerprints of stored runs


class Trainer:
    """Trains `model`, and keeps its `training_length` at the longest length that it has seen."""

    def __init__(
        self,
        model: Model,
        lesson: Lesson,
        exam: Lesson,
        recipe: Recipe,
        folder: Path | None,
        before_write: Callable[[Path], None] | None = None,
    ) -> None:
        self.before_write = before_write or (lambda file: None)
        self.model, self.lesson, self.recipe, self.folder = model, lesson, recipe, folder
        self.parameters = [p for p in model.network.parameters() if p.requires_grad]
        if not self.parameters:
            raise ProbekitError(f"The {model.name} has no parameters that require gradients.")
        if any(parameter.is_inference() for parameter in self.parameters):
            raise ProbekitError(
                f"The {model.name} was built inside torch.inference_mode(), so it cannot be "
                "trained. Build it outside."
            )
        self.optimizer = _optimizer(self.parameters, recipe)
        n_exam = max(8, _EXAM_CELLS // exam.length)
        self.exam = exam.draw(n_exam, generator(recipe.seed, Draws.VALIDATION), with_ideal=True)
        self.keep_at = log_spaced(recipe.steps, recipe.checkpoints)
        self.measure_at = self.keep_at | log_spaced(recipe.steps, _MEASUREMENTS)
        self.step, self.finished = 0, False
        self.plateau = Plateau()
        model.training_length = lesson.current_length
        self.measurements: list[dict[str, float]] = []
        self.kept: dict[int, Model | None] = {}  # None where it is in the folder

    def run(self, show_progress: bool, callback: Callback | None) -> None:
        resume = None
        if self.folder is not None:
            resume = ResumeFile(self.folder, self.fingerprint(), self.model, self.optimizer)
            saved = resume.restore()
            self.before_write(resume.path)
            if saved is None:
                resume.save(self._progress())  # claims the folder before any checkpoint is in it
            else:
                self._take_up(saved)
        if not self.measurements:
            self._measure(callback)
        modes = {module: module.training for module in self.model.network.modules()}
        bar = progress_bar(self.recipe.steps, "Training", show_progress, self.step)
        try:
            self.model.network.train()
            while not self.finished:
                self._update()
                tested = self._test_epoch()
                self.finished = self.lesson.is_over or self.step == self.recipe.steps
                if self.finished:
                    self._restore_best()
                promoted = self.lesson.current_length != self.model.training_length
                if self.finished or promoted or tested or self.step in self.measure_at:
                    self._measure(callback, **tested)
                    shown = "loss" if self.exam.ideal is None else "kl"
                    bar.set_postfix({shown: f"{self.measurements[-1][shown]:.3g}"}, refresh=False)
                if promoted and not self.finished:  # longer sequences have a loss of their own
                    self.model.training_length, self.plateau = self.lesson.current_length, Plateau()
                if resume is not None and (self.finished or resume.is_due()):
                    resume.save(self._progress())
                bar.update()
        finally:
            bar.close()
            self.optimizer.zero_grad()
            restore_modes(modes)

    def checkpoints(self) -> Mapping[int, Model]:
        if self.folder is None:
            return {step: model for step, model in self.kept.items() if model is not None}
        return SavedCheckpoints(self.model.copy(), {step: self._path(step) for step in self.kept})

    @torch.enable_grad()
    def _update(self) -> None:
        recipe = self.recipe
        examples = self._batch(self.step)
        logits = self.model.forward(torch.tensor(examples.tokens, device=self.model.device)).logits
        assert logits is not None
        loss = _cross_entropy(logits, examples)
        value = self._check_finite(loss.item())
        self.optimizer.zero_grad()
        loss.backward()
        if recipe.clip:
            torch.nn.utils.clip_grad_norm_(self.parameters, recipe.clip)
        share = SCHEDULES[recipe.schedule](self.step / recipe.steps) * self.plateau.share
        self.optimizer.param_groups[0]["lr"] = recipe.learning_rate * share
        self.optimizer.step()
        self.step += 1
        if recipe.schedule == "plateau":
            self.plateau.observe(value)
        self.lesson.observe(logits.detach(), examples)

    def _test_epoch(self) -> dict[str, float]:
        """Test the model if an epoch has just ended, and return that column of the history."""
        lesson, recipe = self.lesson, self.recipe
        if not isinstance(lesson, EpochCurriculum) or self.step % lesson.epoch_steps:
            return {}
        accuracy = lesson.test(self.model, self.step, recipe.batch_size, recipe.seed)
        if lesson.state["best_step"] == self.step:
            for parameter in self.parameters:
                if parameter.grad is not None:  # kept with the optimiser, so a resumed run has it
                    self.optimizer.state[parameter]["best"] = parameter.detach().clone()
        return {"test_accuracy": accuracy}

    @torch.no_grad()
    def _restore_best(self) -> None:
        for parameter, state in self.optimizer.state.items():
            if "best" in state:
                parameter.copy_(state["best"])

    def _batch(self, step: int) -> Examples:
        rng = generator(self.recipe.seed, Draws.TRAINING_BATCHES, step)
        return self.lesson.draw(self.recipe.batch_size, rng)

    def _measure(self, callback: Callback | None, **more: float) -> None:
        logits, ideal = self.model.logits(self.exam.tokens), self.exam.ideal
        loss = _cross_entropy(logits, self.exam).item()
        if self.model.training_length == self.lesson.length:
            self._check_finite(loss)  # past the length trained on so far, a state may overflow
        row = {"step": self.step, "loss": loss}
        if ideal is not None:  # its padding has no mass
            with np.errstate(invalid="ignore"):
                row["kl"] = float(kl_from_ideal(ideal, logits).sum() / ideal.sum())
        if ideal is not None and getattr(self.lesson.process, "predicts", None) == "state":
            chosen = np.take_along_axis(ideal, to_numpy(logits.argmax(-1, keepdim=True)), -1)
            row["accuracy"] = float(chosen.sum() / ideal.sum())
            row["length"] = self.model.training_length or self.lesson.length
        self.measurements.append(row | more)
        if self.step in self.keep_at or (self.finished and self.keep_at):
            self.kept[self.step] = self.model.copy() if self.folder is None else None
            if self.folder is not None:
                self._save_checkpoint(self._path(self.step))
        if callback is not None:
            callback(row | more)

    def _save_checkpoint(self, path: Path) -> None:
        self.before_write(path)
        if self.model.kind is None:  # the user's own module has only its weights to save
            write_tensors(path, self.model.network.state_dict(), {})
        else:
            self.before_write(path.with_suffix(".json"))
            self.model.save(path, overwrite=True)

    def _check_finite(self, loss: float) -> float:
        if not math.isfinite(loss):
            raise ProbekitError(
                f"Training diverged: the loss is {loss} at step {self.step}. Start from a fresh "
                f"model with a learning_rate below {self.recipe.learning_rate:g}."
            )
        return loss

    def _path(self, step: int) -> Path:
        assert self.folder is not None
        return self.folder / f"step-{step:08d}.safetensors"

    def _progress(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "finished": self.finished,
            "measurements": self.measurements,
            "kept": list(self.kept),
            "lesson": self.lesson.state,
            "plateau": vars(self.plateau),
            "training_length": self.model.training_length,
        }

    def _take_up(self, saved: dict[str, Any]) -> None:
        self.step, self.finished = saved["step"], saved["finished"]
        self.measurements, self.kept = saved["measurements"], dict.fromkeys(saved["kept"])
        self.lesson.state, self.plateau = saved["lesson"], Plateau(**saved["plateau"])
        self.model.training_length = saved["training_length"]

    def fingerprint(self, initial: Iterable[Tensor] | None = None) -> str:
        """Return a hash that differs between runs with other settings, data or initial weights.

        Real numbers are left out or rounded, since their last bits vary between machines.
        """
        source = "data" if self.lesson.process is None else self.lesson.process.name
        digest = hashlib.sha256(f"{self.recipe} {source}".encode())
        digest.update(f"{self.lesson.exact} {self.lesson.settings}".encode())
        if self.recipe.beta2 != USUAL_BETA2:
            digest.update(f"{self.recipe.beta2}".encode())
        digest.update(self.exam.tokens.tobytes() + self._batch(0).tokens.tobytes())
        for parameter in self.parameters if initial is None else initial:
            signs = to_numpy(parameter).real > 0
            digest.update(f"{signs.shape}".encode() + np.packbits(signs).tobytes())
        return digest.hexdigest()


class SavedCheckpoints(Mapping[int, Model]):
    """Checkpoints in a folder, each read when it is asked for."""

    def __init__(self, template: Model, paths: dict[int, Path]) -> None:
        self.template, self.paths = template, paths

    def __getitem__(self, step: int) -> Model:
        model = self.template.copy()
        model.network.load_state_dict(read_tensors(self.paths[step]))
        return model

    def __iter__(self) -> Iterator[int]:
        return iter(self.paths)

    def __len__(self) -> int:
        return len(self.paths)


def _optimizer(parameters: list[Any], recipe: Recipe) -> torch.optim.Optimizer:
    fused = all(p.is_floating_point() and p.device.type in ("cpu", "cuda") for p in parameters)
    options: dict[str, Any] = {"weight_decay": recipe.weight_decay, "fused": fused}
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(parameters, recipe.learning_rate, **options)
    return torch.optim.AdamW(parameters, recipe.learning_rate, (0.9, recipe.beta2), **options)


def _cross_entropy(logits: Tensor, examples: Examples) -> Tensor:
    scores = logits.flatten(0, 1)
    targets = torch.tensor(examples.targets, device="cpu").flatten(0, 1)  # MPS has no float64
    if scores.shape[1] < 16:  # torch's softmax is slow along a last axis this short
        scores, targets = scores.T[None], targets.t()[None]
    if not targets.is_floating_point():
        return F.cross_entropy(scores, targets.to(logits.device))
    targets = targets.to(logits)
    return F.cross_entropy(scores, targets, reduction="sum") / targets.sum()
