"""The checkpoints of one training, however the user holds them."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from probekit.errors import ProbekitError, require_int
from probekit.files import PathLike, as_path
from probekit.models.checkpoints.folders import checkpoint_files


def is_series(path: PathLike | None) -> bool:
    """Whether it is a folder of several checkpoints, and not one file or one model's shards."""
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
    """By step, a function that gives the model, so that only one need be in memory."""
    openers: dict[int, Callable[[], Any]]
    if isinstance(checkpoints, str | os.PathLike):
        openers = {step: partial(open_file, path) for step, path in checkpoint_files(checkpoints)}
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
