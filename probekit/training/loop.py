"""`train`: checks the request, runs the steps, and describes how they went."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import pandas as pd

from probekit.errors import ProbekitError, require_choice, require_int, require_number
from probekit.models.devices import on_device, seeded
from probekit.models.model import Model
from probekit.processes.process import Process
from probekit.reporting.files import PathLike
from probekit.training.history import History
from probekit.training.lessons import FromData, FromProcess, Lesson
from probekit.training.schedules import SCHEDULES
from probekit.training.trainer import Recipe, Trainer

_MAX_BATCH_CELLS = 2**24


def train(
    model: Model,
    process: Process,
    steps: int | None = None,
    *,
    length: int | None = None,
    data: Any = None,
    validation: Any = None,
    targets: str | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    optimizer: str = "adamw",
    schedule: str | None = None,
    weight_decay: float = 0.01,
    clip: float = 1.0,
    checkpoints: int = 10,
    folder: PathLike | None = None,
    seed: int = 0,
    device: str | None = None,
    progress: bool = True,
) -> History:
    """Train `model` in place to predict what the ideal observer of `process` would.

    Args:
        model: From `transformer`, `recurrent`, `load` or `wrap`.
        process: Makes the sequences, and sets the ideal that KL is measured against.
        steps: How many updates; 1,000 by default.
        length: Tokens in a sequence. By default the model's context up to 128, else 16.
        data: Your own sequences, to train on in place of samples.
        validation: Your own sequences, to measure on. Without them, `data` is measured.
        targets: `"exact"` takes cross-entropy against the ideal distribution, which has the same
            expected gradient and far less noise. `"sampled"` takes it against the next token.
            The default is `"exact"`, or `"sampled"` with `data`.
        batch_size: Sequences in an update; 64 by default.
        learning_rate: The peak rate; 0.005 by default.
        optimizer: `"adamw"` or `"sgd"`.
        schedule: `"one_cycle"` (the default), `"cosine"` or `"constant"`.
        weight_decay: As the optimiser defines it.
        clip: The largest gradient norm; 0 turns clipping off.
        checkpoints: How many log-spaced copies of the model to keep.
        folder: Where to save them. The same call then goes on from where a killed one stopped.
        seed: Sets the batches and any dropout.
        device: Where to train; CUDA where present. The model stays where it was.
        progress: Whether to show a bar.
    """
    if not isinstance(model, Model) or not isinstance(process, Process):
        raise ProbekitError(
            "train takes a probekit model and then a process. For your own module, use wrap first."
        )
    matched = model.for_process(process)
    length = matched.default_length if length is None else require_int("length", length)
    matched.check_length(length)
    if targets is None:
        targets = "exact" if data is None else "sampled"
    require_choice("targets", targets, ("exact", "sampled"))
    require_choice("optimizer", optimizer, ("adamw", "sgd"))
    require_choice("schedule", schedule or "one_cycle", SCHEDULES)
    recipe = Recipe(
        steps=require_int("steps", 1000 if steps is None else steps),
        batch_size=require_int(
            "batch_size", 64 if batch_size is None else batch_size, 1, _MAX_BATCH_CELLS // length
        ),
        learning_rate=require_number(
            "learning_rate", 5e-3 if learning_rate is None else learning_rate
        ),
        optimizer=optimizer,
        schedule=schedule or "one_cycle",
        weight_decay=require_number("weight_decay", weight_decay),
        clip=require_number("clip", clip),
        checkpoints=require_int("checkpoints", checkpoints, 0, 1000),
        seed=require_int("seed", seed, 0),
    )
    exact = targets == "exact"
    lesson: Lesson = (
        FromProcess(process, length, exact)
        if data is None
        else FromData(process, length, exact, data)
    )
    exam = lesson if validation is None else FromData(process, lesson.length, exact, validation)

    working = on_device(matched, device)
    working.training_length, working.training_objective = lesson.length, targets
    trainer = Trainer(working, lesson, exam, recipe, None if folder is None else Path(folder))
    try:
        with seeded(seed, working.device):
            trainer.run(progress)
    finally:
        if working.network is not model.network:
            model.network.load_state_dict(working.network.state_dict())
    model.training_length, model.training_objective = lesson.length, targets

    table = pd.DataFrame(trainer.measurements).set_index("step")
    measured_on = "fresh sequences" if data is None else "the training data"
    ideal = "estimated" if process.estimated else "ideal"
    return History(
        summary=(
            f"Trained on {targets} targets for {trainer.step:,} steps, the {model.name} is "
            f"{table['kl'].iloc[-1]:.2g} nats of KL from the {ideal} predictor of {process.name}, "
            f"on {measured_on if validation is None else 'the validation data'}."
        ),
        table=table,
        settings={"process": process.name, "targets": targets, "length": lesson.length}
        | vars(recipe),
        checkpoints=trainer.checkpoints(),
    )
