"""The named processes whose parameters are continuous, and so can be fitted."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from probekit.errors import require_choice
from probekit.processes import named
from probekit.processes.generalised import bloch_walk
from probekit.processes.process import Process

_CHANCE = (0.0, 1.0)


@dataclass(frozen=True)
class Family:
    """A maker of processes, the range of each parameter, and any that is held fixed."""

    make: Callable[..., Process]
    ranges: Mapping[str, tuple[float, float]]
    fixed: Mapping[str, float] = field(default_factory=dict)

    @property
    def title(self) -> str:
        """The name of the family's members, without their parameters."""
        return _title(self.make())


FAMILIES = {
    "mess3": Family(named.mess3, {"x": (0.0, 0.5), "alpha": _CHANCE}),
    "wing": Family(named.wing, {"alpha": _CHANCE, "x": _CHANCE}),
    "strata": Family(named.strata, {"alpha": _CHANCE, "t0": _CHANCE, "t1": _CHANCE}),
    "arch": Family(named.arch, {"alpha": _CHANCE}),
    "rrxor": Family(named.rrxor, {"p1": _CHANCE, "p2": _CHANCE}),
    "z1r": Family(named.z1r, {"p": _CHANCE}),
    "even": Family(named.even, {"p": _CHANCE}),
    "golden_mean": Family(named.golden_mean, {"p": _CHANCE}),
    "simple_nonunifilar": Family(named.simple_nonunifilar, {"p": _CHANCE, "q": _CHANCE}),
    # Only the ratio of a to b matters.
    "bloch_walk": Family(bloch_walk, {"a": (0.0, 60.0)}, {"b": math.sqrt(51)}),
}


def family_named(name: str) -> Family:
    require_choice("family", name, FAMILIES)
    return FAMILIES[name]


def family_of(process: Process) -> Family | None:
    """Return the named family that a process belongs to, going by the process's name."""
    for family in FAMILIES.values():
        member = family.make()
        if _title(member) == _title(process) and member.n_symbols == process.n_symbols:
            return family
    return None


def _title(process: Process) -> str:
    return process.name.partition(" (")[0]
