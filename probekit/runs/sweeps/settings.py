"""What the cells of a setting share over their seeds: a name, and what their figures are about."""

import json
from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import PurePath
from typing import Any

import pandas as pd

from probekit.evidence.readouts.features import CONCAT
from probekit.evidence.verdict import VERDICTS
from probekit.runs.headlines import Part
from probekit.runs.sweeps.grid import Cell, is_seed, label


def setting_names(cells: Sequence[Cell]) -> pd.DataFrame:
    """By cell, a short text for its value of each key that tells settings apart."""
    columns = {}
    keys = [key for key in cells[0].values if not is_seed(key)]
    endings = [key.rpartition(".")[2] for key in keys]
    for key, ending in zip(keys, endings, strict=True):
        texts = [json.dumps(cell.values[key], default=str) for cell in cells]
        values = dict(zip(texts, (cell.values[key] for cell in cells), strict=True))
        if len(values) > 1:
            word = ending if endings.count(ending) == 1 else key
            short = {text: _short(word, v, list(values.values())) for text, v in values.items()}
            are_distinct = len(set(short.values())) == len(short)
            columns[key] = [short[text] if are_distinct else f"{word}={text}" for text in texts]
    return pd.DataFrame(columns, [cell.name for cell in cells])


def joined(names: pd.DataFrame) -> pd.Series:
    """By cell, the name of its setting, from the texts that `setting_names` gives."""
    lines = [", ".join(line) or "all" for line in names.to_numpy()]
    return pd.Series(lines, names.index, name="setting")


def _short(word: str, value: Any, values: list[Any]) -> str:
    """A text for `value`, with only what tells it apart from the key's other `values`."""
    if isinstance(value, str):
        return PurePath(value).name if PurePath(value).is_absolute() else value
    if not isinstance(value, dict):
        return f"{word}={label(value)}"
    kind = value.get("kind")
    alike = [other for other in values if isinstance(other, dict) and other.get("kind") == kind]
    own = [f"{k}={label(v)}" for k, v in value.items() if any(o.get(k) != v for o in alike)]
    return " ".join([str(kind or word), *own])


def at_shared_sites(records: Mapping[str, Part], settings: pd.Series) -> dict[str, Part]:
    """The cells' results, with every seed of a setting leading with the same site.

    Each seed picks its own otherwise, and a mean over two sites is a figure for neither.
    """
    moved: dict[str, Part] = {}
    for _, cells in settings[list(records)].groupby(settings, sort=False):
        moved |= zip(cells.index, _moved([records[name] for name in cells.index]), strict=True)
    return moved


def at_shared_predictions(records: Mapping[str, Part]) -> dict[str, Part]:
    """The cells' results, with `intervene`'s effects on a target all about one prediction.

    It is one for the whole sweep, since settings are ranked and subtracted.
    """
    moved = dict(records)
    by_target: dict[str, list[tuple[Any, Part]]] = {}
    for name, record in records.items():
        if effects := (part := record.get("intervene", {})).get("by_prediction"):
            site, sites = part["site"], deepcopy(part["sites"])
            moved[name] = {**record, "intervene": {**part, "sites": sites}}
            for target, line in sites[site].items():
                both: Part = {p: effects[f"{site}/{target}/{p}"] for p in ("next", "later")}
                by_target.setdefault(target, []).append((line, both))
    for cells in by_target.values():
        shared = _shared_prediction(cells)
        for line, both in cells:
            line.update(both[shared], prediction=shared)
    return moved


def _shared_prediction(cells: list[tuple[Any, Part]]) -> str:
    """Choose the prediction on which most cells show use, then that most tested, then the next."""

    def rank(prediction: str) -> tuple[int, int, bool]:
        used = [both[prediction]["used"] for _, both in cells]
        return used.count(True), used.count(False), prediction == "next"

    return str(max({line["prediction"] for line, _ in cells}, key=rank))


def _moved(parts: list[Any]) -> list[Any]:
    """Make the same part of each seed's results.json lead with one site, at whatever depth."""
    if not all(isinstance(part, dict) for part in parts):
        return parts
    if all(isinstance(p.get("sites"), dict) and p.get("site") in p["sites"] for p in parts):
        site = _shared_site(parts)
        return [p if site in (p["site"], None) else _leading_with(site, p) for p in parts]
    moved = [dict(part) for part in parts]
    for key in set.intersection(*map(set, parts)):
        for part, inner in zip(moved, _moved([part[key] for part in parts]), strict=True):
            part[key] = inner
    return moved


def _leading_with(site: str, part: Part) -> Part:
    verdict = {"verdict": part["sites"][site].get("verdict")} if "verdict" in part else {}
    return {**part, "site": site, **verdict}


def _shared_site(parts: list[Part]) -> str | None:
    """Choose the site with the strongest verdicts, then one that is not concat, then the best R².

    The site that most seeds lead with comes before the score, which not every analysis has.
    """

    def rank(site: str) -> tuple[int, bool, int, float]:
        lines = [part["sites"][site] for part in parts]
        votes = sum(part["site"] == site for part in parts)
        score = sum(r2 for line in lines if isinstance(r2 := line.get("r2"), float))
        return sum(map(_strength, lines)), site != CONCAT, votes, score

    if len({part["site"] for part in parts}) == 1:
        return parts[0]["site"]
    shared = [site for site in parts[0]["sites"] if all(site in p["sites"] for p in parts)]
    return max(shared, key=rank, default=None)


def _strength(line: Part) -> int:
    if line.get("supported") is not True:
        return 0
    return VERDICTS.index(line["verdict"]) if line.get("verdict") in VERDICTS else 1
