"""The checkpoints of one training, however the user holds them."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from probekit.errors import ProbekitError, require_int
from probekit.files import PathLike, as_path
from probekit.models.checkpoints.folders import checkpoint_files
from probekit.models.model import Model


def is_series(path: PathLike | None) -> bool:
    """Return whether a path is a folder of one run's checkpoints, and not a single model."""
    if path is None:
        return False
    try:
        count = len(checkpoint_files(path))
    except ProbekitError:
        return False
    return count > 1 and not (as_path(path) / "model.safetensors.index.json").exists()


def checkpoint_openers(
    checkpoints: Any, open_file: Callable[..., Any]
) -> dict[int, Callable[[], Any]]:
    """Return for each step a function that opens its model, so that one at a time is in memory."""
    openers: dict[int, Callable[[], Any]]
    if isinstance(checkpoints, str | os.PathLike):
        open_alike = _of_one_architecture(open_file)
        openers = {step: partial(open_alike, path) for step, path in checkpoint_files(checkpoints)}
    else:
        models = getattr(checkpoints, "checkpoints", checkpoints)
        models = dict(enumerate(models)) if isinstance(models, list | tuple) else models
        steps = models if isinstance(models, Mapping) else ()
        openers = {
            require_int("Each step", step, 0): partial(models.__getitem__, step) for step in steps
        }
    if not openers:
        raise ProbekitError(
            "There are no checkpoints here. Pass a folder of them, the result of train, or a "
            "mapping from step to model."
        )
    return openers


def _of_one_architecture(open_file: Callable[[Path], Model]) -> Callable[[Path], Model]:
    """Return `open_file`, made to refuse a model of another architecture than its first."""
    first: list[tuple[Path, Any]] = []

    def open_alike(path: Path) -> Model:
        model = open_file(path)
        shapes = {name: x.shape for name, x in model.network.named_parameters()}
        architecture = shapes, model.architecture() if model.kind else type(model.network)
        if not first:
            first.append((path, architecture))
        elif architecture != first[0][1]:
            raise ProbekitError(
                f"{path} and {first[0][0].name} have different architectures, so they are not "
                "steps of one run. Keep one run in a folder, or name one file."
            )
        return model

    return open_alike
