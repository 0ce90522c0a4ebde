"""Turns what earlier releases stored into today's form, as it is opened.

Everything here takes plain data and returns plain data, so that any layer may call it. Tensors are
used through their own methods, and torch is never imported.
"""

from collections.abc import Mapping, Sequence
from typing import Any

# Tasks

# For each section of a task, its keys that were renamed: the stored name, and today's.
_RENAMED_KEYS = {
    "train": {"patience": "pass_streak"},
    "track": {"horizon": "rollout_length", "sequences": "n_sequences"},
    "intervene": {"site": "sites"},
    "localise": {"sites": "site"},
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
        elif section == "compare" and isinstance(options.get("model"), Mapping):
            options["model"] = _model_section(options["model"])
        elif section == "localise" and isinstance(site := options.get("site"), list):
            options["site"] = site[0] if len(site) == 1 else site
        found[section] = options
    return found


def _renamed(options: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """An old key that stands beside its new one is kept, so that it is refused as unknown."""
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
