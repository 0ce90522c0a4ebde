"""The few figures of a section of results.json that stand for it on one line of a sweep."""

from collections.abc import Mapping
from typing import Any

Part = Mapping[str, Any]
_NOT_FIGURES = ("summary", "warnings", "settings", "shown_table")


def scalars(part: Part, prefix: str = "") -> dict[str, Any]:
    """The entries of a section that are single values, with `prefix` before each name."""
    return {
        prefix + name: value
        for name, value in part.items()
        if name not in _NOT_FIGURES and not isinstance(value, dict | list)
    }


def at_site(part: Part) -> dict[str, Any]:
    """A section's single values, and those of the site that it leads with, if it has sites."""
    line = part.get("sites", {}).get(part.get("site"), {})
    return scalars(part) | scalars(line) | _lines(line)


def probe(part: Part) -> dict[str, Any]:
    """The whole line of the headline site, so that no score goes without its controls."""
    figures = {"protocol": part["settings"]["protocol"]}
    if "targets" not in part:
        figures["target"] = part["settings"]["target"]
    for target, found in part.get("targets", {"": part}).items():
        line = {"site": found["site"], **found["sites"][found["site"]]}
        figures |= scalars(line, f"{target}." if target else "")
    return figures | {"kl": found["kl"]}


def extract(part: Part) -> dict[str, Any]:
    """The figures that the extraction has, its number of states, and any family's parameters."""
    figures = {name: value for name, value in scalars(part).items() if value is not None}
    return figures | {"n_states": part["n_states"]} | (part["parameters"] or {})


def compare(part: Part) -> dict[str, Any]:
    return scalars(part) | _lines(part.get("subspaces", {}))


def train(part: Part) -> dict[str, Any]:
    """The figures at the last step of training."""
    step = max(part["steps"], key=int)
    last = dict(part["steps"][step])
    if "length" in last:  # renamed, since a grid may vary the option train.length
        last["length_reached"] = int(last.pop("length"))
    return {"last_step": int(step)} | last | scalars(part)


def fit_hmm(part: Part) -> dict[str, Any]:
    return scalars(part) | scalars(part["baselines"], "baseline.")


def _lines(table: Part) -> dict[str, Any]:
    """Every cell of a table, under the name `ROW.COLUMN`."""
    lines = {row: line for row, line in table.items() if isinstance(line, dict)}
    return {f"{row}.{name}": value for row, line in lines.items() for name, value in line.items()}
