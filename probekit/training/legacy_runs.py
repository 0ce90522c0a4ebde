"""Lets a run that began with the legacy form of a recurrent layer go on in that form.

The call or task that started it names only the layer, which by default means the paper's form.
"""

from pathlib import Path

from probekit.errors import ProbekitError
from probekit.models.checkpoints.store import read_description
from probekit.models.model import Model
from probekit.models.recurrent import Recurrent
from probekit.training.lessons import Lesson
from probekit.training.resume import RESUME_FILE
from probekit.training.trainer import Recipe, Trainer


def match_legacy_run(
    model: Model, folder: Path, lesson: Lesson, exam: Lesson, recipe: Recipe
) -> bool:
    """If the folder's run began from the model's legacy twin, make the model that twin."""
    if not isinstance(model, Recurrent):
        return False
    try:
        stored = read_description(folder / RESUME_FILE) or {}
    except ProbekitError:  # there is no run, or it is damaged, which resuming reports
        return False
    twin = model.legacy_twin()
    if twin is None:
        return False
    if Trainer(twin, lesson, exam, recipe, None).fingerprint() != stored.get("fingerprint"):
        return False
    model.become(twin)
    return True
