"""`train`: checks the request, runs the steps, and describes how they went."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import pandas as pd

from probekit.arrays import Ints
from probekit.errors import ProbekitError, require_choice, require_int, require_number
from probekit.files import PathLike, as_path
from probekit.models.devices import on_device, seeded
from probekit.models.model import Model
from probekit.models.torch_state import one_thread, unscaled
from probekit.processes.groups import Group
from probekit.processes.process import Process
from probekit.training.checks import check_cannot_see_ahead
from probekit.training.curriculum import Curriculum, EpochCurriculum, stages
from probekit.training.history import History
from probekit.training.lessons import FromData, FromProcess, Lesson, hold_out, possible_sequences
from probekit.training.resume import convert_earlier_run
from probekit.training.schedules import SCHEDULES
from probekit.training.trainer import USUAL_BETA2, Recipe, Trainer

_MAX_BATCH_CELLS = 2**24
_LONGEST_UNCUT = 1024  # tokens that a model with no context is trained on unasked


@dataclass(frozen=True)
class _Defaults:
    """The settings of training that depend on what the model predicts."""

    steps: int
    batch_size: int
    learning_rate: float
    schedule: str


_DEFAULTS = {
    "next_token": _Defaults(1000, 64, 5e-3, "one_cycle"),
    "state": _Defaults(5000, 128, 3e-3, "constant"),
}
_SMALL_STEP = 5e8  # parameters × tokens; a larger step is worth more than one thread


def train(
    model: Model,
    process: Process | None = None,
    steps: int | None = None,
    *,
    length: int | None = None,
    data: Any = None,
    validation: Any = None,
    targets: str | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    optimizer: str = "adamw",
    beta2: float | None = None,
    schedule: str | None = None,
    weight_decay: float = 0.01,
    clip: float = 1.0,
    curriculum: Sequence[int] | None = None,
    pass_accuracy: float | None = None,
    pass_streak: int | None = None,
    stall_streak: int | None = None,
    epoch_steps: int | None = None,
    checkpoints: int = 10,
    folder: PathLike | None = None,
    seed: int = 0,
    device: str | None = None,
    progress: bool = True,
    callback: Callable[[dict[str, float]], object] | None = None,
    before_write: Callable[[Path], None] | None = None,
) -> History:
    """Train `model` in place to predict the next token of a process, or of your own `data`.

    On a group, the model learns the running product, on longer sequences each time it passes a
    length. Training stops when it passes the last.

    Args:
        model: From `transformer`, `recurrent`, `load` or `wrap`.
        process: Makes the sequences, and sets the ideal that KL is measured against. Without
            one, `data` holds the model's own tokens, and only the loss is measured.
        steps: How many updates; 1,000 by default. On a group it is a cap, 5,000 by default.
        length: Tokens in a sequence. By default the length it was last trained on, else its
            context up to 128, else 16. On a group, 60 or the context if that is shorter.
            Without a process, the longest sequence. Longer ones are cut into random stretches.
        data: Your own sequences, of any lengths, to train on in place of samples.
        validation: Your own sequences to measure on, or the share of `data` to hold out for that,
            such as 0.1. Without it, `data` is measured.
        targets: `"exact"` takes cross-entropy against the ideal distribution, which has the same
            expected gradient and far less noise. `"sampled"` takes it against the next token.
            The default is `"exact"`, or `"sampled"` with `data`. A group has only `"labels"`.
        batch_size: Sequences in an update; 64 by default, and 128 on a group.
        learning_rate: The peak rate; 0.005 by default, and 0.003 on a group.
        optimizer: `"adamw"` or `"sgd"`.
        beta2: AdamW's decay of its second moment; 0.98 by default.
        schedule: `"one_cycle"` (the default), `"cosine"`, `"constant"` (the default on a group) or
            `"plateau"`, which halves the rate when the loss has stalled for 300 steps.
        weight_decay: As the optimiser defines it.
        clip: The largest gradient norm; 0 turns clipping off.
        curriculum: On a group, the lengths to train on in turn; by default 2, 4, 8, ... `length`.
        pass_accuracy: The accuracy on a fresh batch that counts as good; 0.95 by default.
        pass_streak: How many good batches in a row pass a length; 50 by default, or 5 epochs.
        stall_streak: Give up after this many batches, or epochs, in a row that are not good and
            do not cut the error at the current length by a tenth. By default it never does.
        epoch_steps: Judge by a test after each epoch of this many steps, as Chung et al. (2026) do
            with 40. The best epoch's parameters are then restored, and one good test at the last
            length finishes the curriculum.
        checkpoints: How many log-spaced copies of the model to keep.
        folder: Where to save them. The same call then goes on from where a killed one stopped.
        seed: Sets the batches and any dropout.
        device: Where to train; CUDA where present. The model stays where it was.
        progress: Whether to show a bar.
        callback: Called with each new row of the history's table as a dict, such as
            `{"step": 10, "loss": 0.8, "kl": 0.01}`. Pass your own logger, such as `wandb.log`.
        before_write: Called with the path of each file before that is first written in `folder`.
            A resumed run gives only the rows after its last save.
    """
    if not isinstance(model, Model) or not isinstance(process, Process | None):
        raise ProbekitError(
            "train takes a probekit model, and then a process or your sequences as data=. For "
            "your own module, use wrap first."
        )
    if process is None and data is None:
        raise ProbekitError("There is nothing to train on. Pass a process, or sequences as data=.")
    if callback is not None and not callable(callback):
        raise ProbekitError(f"callback must be a function that takes a dict, got {callback!r}.")
    seed = require_int("seed", seed, 0)
    matched = _matched(model, process)
    read = partial(possible_sequences, process, n_tokens=matched.n_outputs or 0)
    data = None if data is None else read(data)
    notes: list[str] = []
    if isinstance(validation, Real):
        if data is None:
            raise ProbekitError(
                f"validation={validation!r} is a share of data, and there is no data. Leave it "
                "out: training is then measured on fresh sequences."
            )
        data, validation, notes = hold_out(data, float(validation), seed)
    targets = _targets(process, targets, data)
    lesson: Lesson
    if isinstance(process, Group) and data is None:
        lengths = stages(curriculum, length, matched.context)
        accuracy = _or(pass_accuracy, 0.95)
        if epoch_steps is None:
            lesson = Curriculum(process, lengths, accuracy, _or(pass_streak, 50), stall_streak)
        else:
            streaks = _or(pass_streak, 5), stall_streak
            lesson = EpochCurriculum(process, lengths, accuracy, *streaks, epoch_steps)
    elif any(
        given is not None
        for given in (curriculum, pass_accuracy, pass_streak, stall_streak, epoch_steps)
    ):
        raise ProbekitError(
            "curriculum, pass_accuracy, pass_streak, stall_streak and epoch_steps "
            "apply only to a group, without data=. Leave them out."
        )
    else:
        if length is None:
            length = _whole_length(matched, data) if process is None else matched.default_length
        length = require_int("length", length)
        matched.check_length(length)
        lesson = _plain_lesson(process, length, targets != "sampled", data)
    matched.check_length(lesson.length)
    exam = lesson  # the data is measured, unless there is a validation set
    if data is None or validation is not None:
        try:
            validation = None if validation is None else read(validation)
            exam = _plain_lesson(process, lesson.length, lesson.exact, validation)
        except ProbekitError as error:
            raise ProbekitError(f"The validation data cannot be used. {error}") from None

    usual = _DEFAULTS["next_token" if process is None else process.predicts]
    largest_batch = _MAX_BATCH_CELLS // lesson.length
    require_choice("optimizer", optimizer, ("adamw", "sgd"))
    require_choice("schedule", _or(schedule, usual.schedule), SCHEDULES)
    recipe = Recipe(
        steps=require_int("steps", _or(steps, usual.steps)),
        batch_size=require_int("batch_size", _or(batch_size, usual.batch_size), 1, largest_batch),
        learning_rate=require_number("learning_rate", _or(learning_rate, usual.learning_rate)),
        optimizer=optimizer,
        schedule=_or(schedule, usual.schedule),
        weight_decay=require_number("weight_decay", weight_decay),
        clip=require_number("clip", clip),
        checkpoints=require_int("checkpoints", checkpoints, 0, 1000),
        seed=seed,
        beta2=require_number("beta2", _or(beta2, USUAL_BETA2), 0, 0.999999),
    )
    if beta2 is not None and optimizer != "adamw":
        raise ProbekitError("beta2 applies only to the optimizer 'adamw'. Leave it out.")

    path = None if folder is None else as_path(folder)
    if path is not None and convert_earlier_run(
        model, path, lambda m, initial: Trainer(m, lesson, exam, recipe, None).fingerprint(initial)
    ):
        matched = _matched(model, process)
        notes.append(
            f"The run in the folder began with an earlier form of the {model.name}, and goes on "
            "from its converted weights. Train in an empty folder for the paper's form."
        )

    working = on_device(matched, device)
    working.training_objective = targets
    is_small = working.n_parameters * recipe.batch_size * lesson.length < _SMALL_STEP
    with (
        seeded(seed, working.device),
        one_thread(is_small),
        unscaled(model.network),
        unscaled(working.network),
    ):
        trainer = Trainer(working, lesson, exam, recipe, path, before_write)
        try:
            check_cannot_see_ahead(working, trainer.exam.tokens)
            trainer.run(progress, callback)
            # Again, since weights that start at zero can hide the path from a later token.
            check_cannot_see_ahead(working, trainer.exam.tokens)
        finally:
            if working.network is not model.network:
                model.network.load_state_dict(working.network.state_dict())
    model.training_length, model.training_objective = working.training_length, targets

    measured_on = "fresh sequences" if data is None else "the training data"
    measured_on = measured_on if validation is None else "the validation data"
    return _history(trainer, targets, measured_on, notes)


def _or(given: Any, default: Any) -> Any:
    return default if given is None else given


def _matched(model: Model, process: Process | None) -> Model:
    """Return the model as it reads the tokens to be trained on, if it predicts anything."""
    matched = copy.copy(model) if process is None else model.for_process(process)
    if not matched.has_logits:
        raise ProbekitError(
            f"{model.name} has no logits that predict a next token, so it cannot be trained."
        )
    return matched


def _whole_length(model: Model, sequences: list[Ints]) -> int:
    """Return a length that cuts no sequence, since a game makes sense only from its start."""
    longest, limit = max(map(len, sequences)), model.context or _LONGEST_UNCUT
    if longest - 1 > limit:  # the last token is only a target
        cure = (
            f"Build the model with n_ctx={longest}" if model.context else f"Pass length={longest}"
        )
        raise ProbekitError(
            f"The longest sequence has {longest:,} tokens, past the {limit:,} that are read at "
            f"once. {cure} to read it whole, or pass length={limit} to train on random stretches."
        )
    return min(longest, limit)


def _targets(process: Process | None, given: str | None, data: Any) -> str:
    if process is None:
        require_choice("targets without a process", _or(given, "sampled"), ["sampled"])
        return "sampled"
    if process.predicts == "state":
        require_choice("targets for a group", _or(given, "labels"), ["labels"])
        return "labels"
    targets = _or(given, "exact" if data is None else "sampled")
    require_choice("targets", targets, ("exact", "sampled"))
    return targets


def _plain_lesson(process: Process | None, length: int, exact: bool, data: Any) -> Lesson:
    if data is None:
        return FromProcess(process, length, exact)
    return FromData(process, length, exact, data)


def _history(trainer: Trainer, targets: str, measured_on: str, notes: list[str]) -> History:
    lesson, name, process = trainer.lesson, trainer.model.name, trainer.lesson.process
    table = pd.DataFrame(trainer.measurements).set_index("step")
    last = table.iloc[-1]
    settings = {
        "process": getattr(process, "name", None),
        "targets": targets,
        "length": lesson.length,
    }
    if process is None:
        summary = (
            f"Trained for {trainer.step:,} steps, the {name} has a loss of {last['loss']:.4f} nats "
            f"a token on {measured_on}, where it began at {table['loss'].iloc[0]:.4f}."
        )
    elif process.predicts == "state":
        summary = (
            f"Trained on labels for {trainer.step:,} steps, the {name} has the product in "
            f"{process.name} right at {last['accuracy']:.1%} of positions up to {lesson.length}, "
            f"on {measured_on}."
        )
    else:
        summary = (
            f"Trained on {targets} targets for {trainer.step:,} steps, the {name} is "
            f"{last['kl']:.2g} nats of KL from the {'estimated' if process.estimated else 'ideal'} "
            f"predictor of {process.name}, on {measured_on}."
        )
        if process.estimated and targets == "sampled":  # it may predict better than that process
            summary += f" Its own loss there is {last['loss']:.4f} nats a token."
    finished, warnings = None, list(notes)
    if isinstance(lesson, Curriculum):
        settings |= lesson.settings | {"pass_streak": lesson.pass_streak}
        finished = lesson.is_learned
        if lesson.is_stalled:
            summary += f" It was stopped, having stalled at length {lesson.current_length}."
        if not finished:
            longer = "a longer stall_streak" if lesson.is_stalled else "more steps"
            warnings.append(
                f"The curriculum was not finished: after {trainer.step:,} steps the {name} had not "
                f"passed length {lesson.current_length}. Give it {longer}, a larger state or "
                "another layer; some layers cannot represent some groups."
            )
    if isinstance(lesson, EpochCurriculum) and (best := lesson.state["best_step"]):
        summary += f" Its weights are those of its best epoch, which ended at step {best:,}."
    return History(
        summary=summary,
        table=table,
        warnings=tuple(warnings),
        settings=settings | vars(trainer.recipe),
        checkpoints=trainer.checkpoints(),
        finished_curriculum=finished,
    )
