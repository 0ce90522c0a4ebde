"""Turns what earlier releases stored into today's form, as it is opened.

Everything here takes plain data or a path and returns plain data, so that any layer may call it.
Tensors are used through their own methods, and torch is never imported.
"""

import base64
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

# Tasks

# For each section of a task, its keys that were renamed: the stored name, and today's.
_RENAMED_KEYS = {
    "train": {"patience": "pass_streak"},
    "track": {"horizon": "rollout_length", "sequences": "n_sequences"},
    "intervene": {"sites": "site"},
    "localise": {"sites": "site"},
}
# Defaults that an earlier release wrote into each stored task, and that now depend on the model.
_EARLIER_DEFAULTS = {
    "intervene": {"trials": 400, "max_rows": 100_000},
    "localise": {"max_rows": 20_000},
    "probe": {"max_rows": 100_000},
    "spectrum": {"max_rows": 20_000},
}


def task(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a task file's content with today's keys."""
    found = dict(stored)
    for section, options in stored.items():
        if not isinstance(options, Mapping):
            continue  # whoever checks the task refuses it
        options = _renamed(options, _RENAMED_KEYS.get(section, {}))
        if section == "model":
            options = _model_section(options)
        elif section == "compare":
            options |= task({key: options[key] for key in ("model", "train") if key in options})
        elif section == "track" and options.get("sequences") == 2000:
            del options["sequences"]  # the old name's default was stored beside the new name
        elif section == "localise" and isinstance(site := options.get("site"), list):
            options["site"] = site[0] if len(site) == 1 else site
        found[section] = options
    return found


def without_earlier_defaults(stored: Mapping[str, Any], asked: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored task without the earlier defaults of the keys that `asked` leaves open.

    The command that made a run then still finds that the run is its own.
    """
    found = dict(stored)
    for section in _EARLIER_DEFAULTS.keys() & stored.keys() & asked.keys():
        defaults, given = _EARLIER_DEFAULTS[section], asked[section]
        found[section] = {
            key: value
            for key, value in stored[section].items()
            if key in given or value != defaults.get(key)
        }
    return found


def _renamed(options: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """Rename keys. An old one beside its new one is kept, so that it is refused as unknown."""
    renaming = {old: new for old, new in names.items() if new not in options}
    return {renaming.get(key, key): value for key, value in options.items()}


def _model_section(stored: Mapping[str, Any]) -> dict[str, Any]:
    options = _renamed(stored, {"symbols": "token_ids"})
    layer = str(options.get("kind"))
    if layer in EARLIER_LAYERS and options.pop("legacy", False):
        options |= EARLIER_LAYERS[layer]
        if layer in _DENSE:
            options.setdefault("d_state", 64)
    return options


# Recurrent layers

_DENSE = ("linear", "tanh", "token_gated", "state_gated")

# The nine layers that had an earlier form, each with the options under which today's layer
# computes the same function. A checkpoint names the earlier form "linear", and today's "linear/2".
EARLIER_LAYERS: dict[str, dict[str, Any]] = {
    **{layer: {"output_matrix": True} for layer in _DENSE},
    "mamba": {},
    "negative_mamba": {},
    "mamba3": {"rms_norm": True},
    "aussm": {"select_from_input": True},
    "simple_aussm": {"select_from_input": True},
}
TODAYS_FORM = "/2"


def recurrent_architecture(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the architecture of today's model that can hold a stored recurrent model."""
    layer = stored["layer"]
    if layer not in EARLIER_LAYERS:
        return dict(stored)
    options = stored["options"] | EARLIER_LAYERS[layer]
    return {**stored, "layer": layer + TODAYS_FORM, "options": options}


def may_be_converted(architecture: Mapping[str, Any]) -> bool:
    """Return whether a model could have been opened from a checkpoint of an earlier layer."""
    options = EARLIER_LAYERS.get(architecture.get("layer", "").removesuffix(TODAYS_FORM))
    return options is not None and options.items() <= architecture["options"].items()


def recurrent_weights(stored: Mapping[str, Any], weights: Mapping[str, Any]) -> dict[str, Any]:
    """Return the weights with which today's layers compute what those of `stored` did."""
    layer, found = stored["layer"], dict(weights)
    for name, tensor in weights.items():
        prefix, _, key = name.rpartition(".")
        if layer in ("linear", "tanh") and key == "W":  # these had no bias b
            found[f"{prefix}.b"] = tensor.new_zeros(len(tensor))
        elif layer == "mamba3" and key == "D":  # it was one number for each head
            found[name] = tensor.repeat(1, stored["d_state"])
        elif layer in ("aussm", "simple_aussm") and key in ("B", "C"):  # they were not polar
            real, imaginary = tensor.double()
            found[name] = polar = tensor.clone()
            polar[0] = real.hypot(imaginary).clamp(min=1e-30).expm1().log()  # softplus, inverted
            polar[1] = imaginary.atan2(real)
    return found


def earlier_architecture(
    asked: Mapping[str, Any], resume_tensors: Mapping[str, Any]
) -> dict[str, Any] | None:
    """Return what the call that builds `asked` built before, or None if its layer is unchanged.

    The default state size of the dense layers was another, so it is read from the stored run.
    """
    layer = asked["layer"].removesuffix(TODAYS_FORM)
    if layer not in EARLIER_LAYERS:
        return None
    options = {k: v for k, v in asked["options"].items() if k not in EARLIER_LAYERS[layer]}
    earlier = {**asked, "layer": layer, "options": options}
    if layer in _DENSE and len(resume_tensors.get("network/layers.0.W", ())) == 64:
        earlier["d_state"] = 64
    return earlier


def resume_tensors(
    stored: Mapping[str, Any], tensors: Mapping[str, Any], parameters: Sequence[str]
) -> dict[str, Any]:
    """Return a resume file's tensors for today's layers, whose `parameters` are named in order.

    The optimiser's moments start again from zero for each parameter that is new or was converted.
    """
    found = recurrent_weights(stored, {k: t for k, t in tensors.items() if "optimizer/" not in k})
    earlier = [name for name in parameters if f"network/{name}" in tensors]
    for path in tensors.keys() - found.keys():
        _, index, key = path.split("/")
        tensor, owner = tensors[path], earlier[int(index)]
        like_weights = tensors[f"network/{owner}"] if key == "step" else tensor
        for name, converted in recurrent_weights(stored, {owner: like_weights}).items():
            is_moment = key not in ("step", "best")  # "best" holds the weights of the best epoch
            if is_moment and converted is not tensor:
                converted = converted.new_zeros(converted.shape)
            found[f"optimizer/{parameters.index(name)}/{key}"] = (
                tensor if key == "step" else converted
            )
    return found


# Results

# What the lines of each table in results.json stand for, by the table's key.
_LEVELS = {
    "angles": ("site", "target", "other"), "attention": ("lag",),
    "belief_explained": ("components",), "by_lag": ("site", "target", "lag"),
    "by_n_states": ("n_states",), "by_position": ("position",),
    "by_prediction": ("site", "target", "prediction"), "by_sensitivity": ("sensitivity",),
    "by_site": ("setting", "site"), "by_steps_since_rare": ("steps_since_rare",),
    "cells": ("cell",), "comparison": ("figure",), "components": ("component",),
    "confusion": ("true",), "controls_by_position": ("position",), "decay": ("head",),
    "difference": ("figure",), "explained": ("components",), "filters": ("filter",),
    "gain_by_window": ("window",), "geometry": ("site",), "kl_by_position": ("position",),
    "lengths": ("length",), "models": ("name",), "overlaps": ("pair",),
    "pairs": ("model_a", "model_b"), "r2_by_direction": ("direction",),
    "r2_by_position": ("position",), "ranking": ("target",), "restarts": ("restart",),
    "return_words": ("site",), "rho": ("rho",), "sites": ("site",), "slopes": ("n_states",),
    "spans": ("span",), "spread": ("setting",), "states": ("state",), "steps": ("step",),
    "subspaces": ("subspace",), "untrained_explained": ("components",),
    # The same key may stand for other things in some sections.
    "compare.sites": ("site_a", "site_b"), "extract.table": ("n_states",),
    "extract_checkpoints.singular_values": ("step",), "checkpoints.steps": ("step", "site"),
    "gap_without_cost.curves": ("n_states", "log_odds"), "intervene.sites": ("site", "target"),
    "intervene.by_position": ("site", "target", "position"), "localise.probe": ("site",),
    "intervene.probe": ("target", "site"), "spectrum.by_step": ("step", "site"),
    "switch.curves": ("tokens_since",),
}  # fmt: skip
_NAMED_LEVELS = (
    "cell", "component", "model_a", "model_b", "name", "other", "setting", "site", "target", "true",
)  # fmt: skip
# The key of a result's `table`: the first of these that its section has.
_MAIN_TABLES = (
    "table", "sites", "components", "steps", "lengths", "pairs", "by_n_states", "spans", "slopes",
    "rho", "filters", "cells", "states",
)  # fmt: skip


class Lines(dict[Any, Any]):
    """A table as {line: {column: cell}}. `levels` says what the parts of a line's key stand for."""

    def __init__(self, lines: Mapping[str, Any], levels: tuple[str, ...]) -> None:
        self.levels = levels
        keys = [key.split("/") if len(levels) > 1 else [key] for key in lines]
        if any(len(parts) != len(levels) for parts in keys):
            super().__init__(lines)  # a name holds a slash, so the keys cannot be taken apart
            return
        for parts, line in zip(keys, lines.values(), strict=True):
            key = tuple(map(_line_key, parts, levels))
            self[key if len(levels) > 1 else key[0]] = line


def made_from(stored: Mapping[str, Any], seed: int) -> dict[str, Any]:
    """Return the record of what a run was made from, given its task's seed, in today's form.

    An earlier release knew each model by a digest of its weights, and not by its outputs.
    """
    digests = {key: stored[key] for key in ("model", "compare.model") if stored.get(key)}
    models = {section: {"seed": seed, "weights": digest} for section, digest in digests.items()}
    return {"models": models, **stored}


def has_earlier_verdict(results: Mapping[str, Any]) -> bool:
    """Return whether a results.json has a probe that was not yet tested against the position."""
    if "probe" not in results:
        return False
    first = next(iter(results["probe"].get("targets", {"": results["probe"]}).values()))
    return "position_r2" not in first["sites"][first["site"]]


def result_section(section: str, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a section of results.json as a result's attributes, with each table as `Lines`."""
    common = ("summary", "warnings", "settings", "shown_table", "checks")
    found = {key: value for key, value in stored.items() if key not in common}
    if section == "intervene":
        found["sites"] = _joined(found["sites"])
    elif section == "checkpoints":
        steps = found["steps"]
        found["kl"] = Lines({step: own["kl"] for step, own in steps.items()}, ("step",))
        found["steps"] = _joined({step: own["sites"] for step, own in steps.items()})
    elif section == "probe" and "targets" in found:
        targets = found["targets"]
        found["sites"] = Lines(
            _joined({name: own["sites"] for name, own in targets.items()}), ("target", "site")
        )
        found["targets"] = {
            name: {"summary": own.get("summary")} | result_section(section, own)
            for name, own in targets.items()
        }
    for key, value in found.items():
        levels = _LEVELS.get(f"{section}.{key}", _LEVELS.get(key))
        if type(value) is not dict:
            continue
        if levels is not None:
            found[key] = Lines(value, levels)
        elif key in ("curve", "by_step", "recovery"):  # these are stored column by column
            lines = [
                dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)
            ]
            keys = range(len(lines)) if key == "curve" else [line.pop("step") for line in lines]
            levels = ("line",) if key == "curve" else ("step",)
            found[key] = Lines(dict(zip(map(str, keys), lines, strict=True)), levels)
    tables = (found[key] for key in _MAIN_TABLES if isinstance(found.get(key), Lines))
    return found | ({} if (table := next(tables, None)) is None else {"table": table})


def _joined(tables: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Join several tables into one, with each line's key after that of its table."""
    return {f"{name}/{key}": line for name, own in tables.items() for key, line in own.items()}


def _line_key(text: str, level: str) -> Any:
    """JSON's keys are text, so a step or a position is made a number again."""
    is_number = level not in _NAMED_LEVELS and re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", text)
    return json.loads(text) if is_number else text


# Folders

_RESULTS, _REPORT = "results.json", "report.html"
# A report of format 1 is known by its style, and a later one by its generator.
_REPORT_MARKS = (
    b"padding: 1rem 1rem 4rem; max-width: 68rem; color: #1b1b1b",
    b'<meta name="generator" content="probekit">',
)
_STEP = f"step-{'[0-9]' * 8}"
_TRAINING = [
    f"{folder}/{file}"
    for folder in ("checkpoints", "checkpoints-seed-[0-9]*")
    for file in ("resume.state", f"{_STEP}.safetensors", f"{_STEP}.json")
]


def recognised_files(folder: Path) -> list[str]:
    """Return the files that probekit wrote in a folder that has no record of them."""
    patterns = []
    if _begins_with(folder / "task.toml", "# The resolved task of this run, written by probekit."):
        patterns += ["task.toml", _RESULTS, "process.npz", *_TRAINING]
    if _begins_with(folder / "sweep.toml", "# The sweep of this folder, written by probekit."):
        patterns += ["sweep.toml", _RESULTS, "table.csv"]
    if sections := _sections(folder / _RESULTS):
        patterns += [_RESULTS, "stored-results.npz", *["process.npz"] * ("fit_hmm" in sections)]
    files = [file for pattern in patterns for file in folder.glob(pattern)]
    report = _content(folder / _REPORT)
    if any(mark in report for mark in _REPORT_MARKS):
        files += [folder / _REPORT, folder / _RESULTS]
        for png in folder.glob("figures/*.png"):
            # The report holds a copy of each of its figures, whose names begin with their section.
            is_named_so = not sections or png.name.startswith(tuple(f"{s}-" for s in sections))
            if is_named_so and b"base64," + base64.b64encode(_content(png)) + b'"' in report:
                files += [png, png.with_suffix(".pdf")]
    return [file.relative_to(folder).as_posix() for file in files if file.is_file()]


def _sections(results: Path) -> set[str]:
    with suppress(ValueError, TypeError, KeyError):
        record = json.loads(_content(results))
        if "belief-probekit" in record["versions"]:
            return set(record)
    return set()


def _begins_with(file: Path, header: str) -> bool:
    return _content(file).startswith(header.encode())


def _content(file: Path) -> bytes:
    return file.read_bytes() if file.is_file() and file.stat().st_size < 2**30 else b""
