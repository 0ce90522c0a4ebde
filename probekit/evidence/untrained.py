"""The untrained networks that stand beside a model, in every analysis alike.

They come in families, and each family has several draws. A test must be passed against each
family. The level shown is the mean of the family that does best.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from probekit.errors import NoUntrainedTwin, require_int
from probekit.evidence.readouts.features import NonFiniteActivations
from probekit.evidence.sources import GIVEN
from probekit.models.model import Model
from probekit.seeds import Draws, generator

Made = TypeVar("Made")
Found = TypeVar("Found")

UNTRAINED_DRAWS = 4

# Each network is made only when its turn comes, so that one at a time is held.
Families = dict[str, list[Callable[[], Model]]]


def untrained_families(model: Model, given: Sequence[Model], draws: int, seed: int) -> Families:
    seeds = untrained_seeds(require_int("untrained_draws", draws, 2, 256), seed)
    families: Families = {"permuted": [partial(model.untrained, own) for own in seeds]}
    if model.has_fresh_twins:
        families["fresh"] = [partial(_fresh, model, own) for own in seeds]
    if given:
        families[GIVEN] = [partial(_itself, twin) for twin in given]
    return families


def for_each_untrained(
    families: Mapping[str, Sequence[Callable[[], Made]]], measure: Callable[[Made], Found]
) -> tuple[dict[str, list[Found]], list[str]]:
    """Return what `measure` finds for each draw, and a note for each family that was left out."""
    found, notes = {}, []
    for family, draws in families.items():
        try:
            found[family] = [measure(make()) for make in draws]
        except NoUntrainedTwin as error:
            notes.append(str(error))
        except NonFiniteActivations:
            if family == GIVEN:
                raise
            notes.append(f"The {family} untrained networks overflowed, and were left out.")
    return found, notes


def untrained_seeds(count: int, seed: int) -> list[int]:
    """Large, so that a twin is never the model's own initialisation, whose seed is small."""
    return generator(seed, Draws.UNTRAINED).integers(2**31, size=count).tolist()


def read_like(twin: Any, model: Model) -> Any:
    """A bare module of the model's own class is read as the model is: same sites, same BOS."""
    if type(twin) is not type(model.network):
        return twin
    adapter = model.translated()
    adapter.network = twin
    return adapter


def _fresh(model: Model, seed: int) -> Model:
    twin = model.reinitialised(seed)
    assert twin is not None
    return twin


def _itself(twin: Model) -> Model:
    return twin
