"""Where activations come from, and how many sites are read at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from probekit.errors import ProbekitError, require_number
from probekit.evidence.dataset import Dataset
from probekit.evidence.matching import SAMPLE_ROWS
from probekit.evidence.origin import ModelIdentity
from probekit.evidence.readouts.features import CONCAT, Features, has_few_rows, with_concat
from probekit.linear.moments import MAX_WIDTH

GIVEN = "given"  # the family of untrained networks that the user passes
MAX_DEFAULT_CONCAT = 2048
DEFAULT_MEMORY_GB = 2.0
_FIT_COST = 25  # all the fits and tests of a site, in covariances of it, as measured on distilgpt2
_COVARIANCES = 7  # held for each streamed site: the folds', and one being updated
_WHILE_SOLVING = 15  # matrices of that size, for the one site that is being solved
_FOR_CLASSES = 8  # the same where every target is classes


@dataclass(eq=False, kw_only=True)
class ActivationSource:
    """A model's activations at some rows, with those of its untrained networks.

    Attributes:
        untrained: The draws of each family. Each is made when it is called.
        has_predictions: Whether `features` can also give each row's `KL`.
        embedding: Each row's embedding without context, where that is a control.
        identity: What tells the model from any other. Stored activations have none.
        notes: What was assumed.
        doubts: Warnings that rule out a verdict.
        memory_gb: The user's budget for activations and covariances, if they set one.
        pass_cost: About how many multiplications a pass over the network takes.
    """

    name: str
    features: Features
    untrained: Mapping[str, Sequence[Callable[[], Features]]]
    has_predictions: bool = False
    embedding: Features | None = None
    identity: ModelIdentity | None = None
    notes: Sequence[str] = ()
    doubts: Sequence[str] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    memory_gb: float | None = None
    pass_cost: float = 0.0

    def reading_share(self, n_rows: int) -> float:
        """Return about what share of a network's time goes to its pass, and not to its fits."""
        fitting = sum(n_rows * d * min(d, n_rows) for d in self.features.sites.values())
        return self.pass_cost / (self.pass_cost + _FIT_COST * fitting)


def split_concat(sites: str | Sequence[str] | None) -> tuple[list[str] | None, bool]:
    """Return the real sites asked for, or None for the default, and whether "concat" was too."""
    if sites is None:
        return None, False
    names = list(sites) if isinstance(sites, Iterable) and not isinstance(sites, str) else [sites]
    real = [name for name in names if name != CONCAT]
    return (None if names and not real else real), len(real) < len(names)


def wants_concat(widths: Mapping[str, int], demanded: bool, concat: bool | None) -> bool:
    by_default = demanded or (len(widths) > 1 and sum(widths.values()) <= MAX_DEFAULT_CONCAT)
    return by_default if concat is None else concat


def check_same_widths(found: Mapping[str, int], widths: Mapping[str, int]) -> None:
    for site, width in widths.items():
        if found.get(site) != width:
            raise ProbekitError(
                f"The model has {width} features at {site}, and an untrained one has "
                f"{found.get(site, 'none')}. Pass untrained networks of the same architecture."
            )


def check_memory(features: Features, dataset: Dataset, memory_gb: float | None) -> None:
    """Refuse, before anything is allocated, a site that cannot be solved even alone."""
    budget, n_rows = _budget(memory_gb), len(dataset.rows)
    kinds = {targets.is_classes for targets in dataset.target_sets}
    for site, width in with_concat(features.widths, features.concat).items():
        by_rows = has_few_rows(n_rows, width) and dataset.protocol == "held_out"
        side = n_rows if by_rows else width
        needed = 8 * (_WHILE_SOLVING if kinds != {True} else _FOR_CLASSES) * side**2
        if by_rows or True in kinds:  # it is held once on its principal axes, and once as it came
            is_stored = features.stream is None and site != CONCAT
            needed += (12 if by_rows else 4 if is_stored else 8) * n_rows * width
        what = "The concatenation" if site == CONCAT else f"The site {site}"
        if width > MAX_WIDTH and not by_rows:
            raise ProbekitError(
                f"{what} is too wide: it has {width:,} features, and a covariance may have "
                f"{MAX_WIDTH:,}. Choose narrower sites, or use fewer rows than features."
            )
        if needed > budget:
            raise ProbekitError(
                f"{what} needs about {needed / 2**30:.2g} GB by itself, for {width:,} features and "
                f"{n_rows:,} rows, and max_memory_gb is {budget / 2**30:g}. Raise that, or use "
                "fewer rows."
            )


def within_budget(
    features: Features, dataset: Dataset, memory_gb: float | None
) -> Iterator[Features]:
    """Yield the sites, a few at a time where they would not fit in memory together.

    Keeping activations costs one pass over the network. Streaming them costs two, and holds their
    covariances instead. The other half of the budget is for solving.
    """
    if features.stream is None:
        yield features
        return
    room, n_rows = _budget(memory_gb) / 2, len(dataset.rows)
    kept = _packed({site: 4 * n_rows * width for site, width in features.widths.items()}, room)
    per_entry = 8 * _COVARIANCES * max(len(dataset.target_sets), 1)
    per_feature = 4 * min(n_rows, SAMPLE_ROWS)  # for the rows that the rivals are tested on
    streamed = _packed(
        {site: (per_entry * d + per_feature) * d for site, d in features.widths.items()}, room
    )
    must_keep = any(targets.is_classes for targets in dataset.target_sets) or any(
        has_few_rows(n_rows, width) for width in features.sites.values()
    )
    each_fits = 4 * n_rows * max(features.widths.values()) <= room
    if features.concat:
        keep, batches = must_keep or (each_fits and len(kept) == 1), [list(features.widths)]
    else:
        keep = must_keep or (each_fits and len(kept) <= 2 * len(streamed))
        batches = kept if keep else streamed
    for sites in batches:
        some = replace(features, widths={site: features.widths[site] for site in sites})
        yield some.kept(n_rows) if keep else some


def _budget(memory_gb: float | None) -> float:
    gigabytes = DEFAULT_MEMORY_GB if memory_gb is None else memory_gb
    return require_number("max_memory_gb", gigabytes) * 2**30


def _packed(sizes: Mapping[str, float], room: float) -> list[list[str]]:
    batches: list[list[str]] = []
    for site, size in sizes.items():
        if not batches or sum(sizes[other] for other in batches[-1]) + size > room:
            batches.append([])
        batches[-1].append(site)
    return batches
