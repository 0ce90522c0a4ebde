"""Finds the weights and the config in whatever a training script saved them in."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from probekit.errors import ProbekitError
from probekit.models.checkpoints.store import read_metadata, read_tensors
from probekit.models.checkpoints.torch_files import Pickled, is_torch_file, read_torch_file

_LANDMARKS = ("embed.W_E", "unembed.W_U", "blocks.0.attn.W_Q")
_USUAL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "net", "weights")
_DEPTH = 4
_PYTHON_WORDS = {"True": True, "False": False, "None": None}  # a header holds only str(value)


class Contents(NamedTuple):
    weights: dict[str, Tensor]  # under HookedTransformer's own names
    saved: Any  # everything in the file
    assumptions: list[str]


def read_contents(path: Path) -> Contents:
    saved = _read_safetensors(path) if is_safetensors(path) else read_torch_file(path)
    candidates = {}
    for place, value in _dicts(saved):
        weights = _state_dict(value, path) if "_modules" in value else value
        if any(isinstance(key, str) and key.endswith(_LANDMARKS) for key in weights):
            candidates[place] = weights
    if not candidates:
        raise _not_hooked(saved, path)
    places, assumptions = list(candidates), []
    if len(places) > 1:
        listed = ", ".join(repr(".".join(place)) for place in places[:10])
        places = [place for place in places if all(key in _USUAL_KEYS for key in place)]
        if len(places) != 1:
            raise ProbekitError(f"{path} holds several models ({listed}). Save one of them alone.")
        assumptions.append(f"Of the weights under {listed}, {'.'.join(places[0])!r} were read.")
    weights = _without_prefix(candidates[places[0]], path)
    return Contents(weights, saved, assumptions)


def is_safetensors(path: Path) -> bool:
    """By its content where that is clear, since people save either format under any suffix."""
    with path.open("rb") as file:
        start = file.read(32)
    return not is_torch_file(start) and (start[8:9] == b"{" or path.suffix == ".safetensors")


def dicts_in(saved: Any) -> Iterator[tuple[str, dict[Any, Any]]]:
    """Whatever could be a config, and where: dicts, objects' attributes and a model's `cfg`."""
    for place, value in _dicts(saved):
        if "_modules" in value:  # a whole model, perhaps inside DataParallel or torch.compile
            held = (_as_dict(module.get("cfg")) for _, module in _modules(value))
            yield ".".join(place), next((config for config in held if config is not None), {})
        else:
            yield ".".join(place), value


def _read_safetensors(path: Path) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    for key, text in read_metadata(path).items():
        try:
            metadata[key] = json.loads(text)
        except (ValueError, RecursionError):
            metadata[key] = _PYTHON_WORDS.get(text, text)
    metadata.pop("format", None)
    return {"weights": read_tensors(path), "metadata": metadata}


def _as_dict(value: Any) -> dict[Any, Any] | None:
    value = value.state if isinstance(value, Pickled) else value
    return value if isinstance(value, dict) else None


def _dicts(saved: Any) -> Iterator[tuple[tuple[str, ...], dict[Any, Any]]]:
    """The dicts and objects near the top of `saved`, with the keys that lead to each."""
    level: list[tuple[tuple[str, ...], Any]] = [((), saved)]
    seen = set()
    for _ in range(_DEPTH):
        below = []
        for place, value in level:
            if id(value) in seen:
                continue
            seen.add(id(value))
            found = _as_dict(value)
            if found is not None:
                if isinstance(value, Pickled) and "_modules" in found:
                    found["_class"] = value.name
                yield place, found
            items = enumerate(value) if isinstance(value, list) else (found or {}).items()
            if "_modules" not in (found or {}):
                nested = Pickled | dict | list
                below += [((*place, str(k)), item) for k, item in items if isinstance(item, nested)]
        level = below


def _modules(root: dict[Any, Any]) -> Iterator[tuple[str, dict[Any, Any]]]:
    """The attributes of a pickled module and of each below it, with their key prefixes."""
    waiting = [("", root)]
    for _ in range(100_000):
        if not waiting:
            return
        prefix, module = waiting.pop(0)
        yield prefix, module
        for name, child in (_as_dict(module.get("_modules")) or {}).items():
            if isinstance(child, Pickled) and isinstance(child.state, dict):
                waiting.append((f"{prefix}{name}.", child.state | {"_class": child.name}))
    raise ProbekitError("The pickled model has over 100,000 modules. Save its state dict instead.")


def _state_dict(root: dict[Any, Any], path: Path) -> dict[str, Any]:
    weights: dict[str, Any] = {}
    wrappers = ("torch.nn.parallel.", "torch._dynamo.", "torch.nn.modules.container.ModuleList")
    for prefix, module in _modules(root):
        kind = str(module.get("_class"))
        if not kind.startswith(("transformer_lens.", "torch.nn.modules.linear.Id", *wrappers)):
            raise ProbekitError(
                f"{path} is a pickled model that uses the class {kind}, whose code probekit does "
                "not run. Load it yourself and pass it to wrap(), or use --model my_file.py:build."
            )
        if module.get("_forward_hooks") or module.get("_forward_pre_hooks"):
            raise ProbekitError(
                f"The model in {path} was saved with a hook on {prefix[:-1]!r}, which probekit "
                "cannot run. Save its state dict instead."
            )
        for store in ("_parameters", "_buffers"):
            tensors = _as_dict(module.get(store)) or {}
            weights |= {f"{prefix}{name}": x for name, x in tensors.items() if x is not None}
    return weights


def _without_prefix(saved: dict[Any, Any], path: Path) -> dict[str, Tensor]:
    """Drops what DataParallel, torch.compile and Lightning put before the names."""
    named = {str(key).replace("_orig_mod.", ""): value for key, value in saved.items()}
    prefixes = {
        key.removesuffix(mark)
        for key in named
        for mark in _LANDMARKS
        if key == mark or key.endswith(f".{mark}")
    }
    if len(prefixes) > 1:
        listed = ", ".join(map(repr, sorted(prefixes)[:10]))
        raise ProbekitError(f"{path} holds several models ({listed}). Save one of them alone.")
    prefix = next(iter(prefixes), "")
    for key, value in named.items():
        if isinstance(value, Pickled) and value.name.startswith("torch._"):
            raise ProbekitError(f"{key} in {path} is not a plain tensor. Save it as float32.")
    return {key.removeprefix(prefix): x for key, x in named.items() if isinstance(x, Tensor)}


def _not_hooked(saved: Any, path: Path) -> ProbekitError:
    names = [
        str(key) for _, found in _dicts(saved) for key, x in found.items() if isinstance(x, Tensor)
    ]
    if not names:
        return ProbekitError(f"{path} holds no weights. Check that it is the model's checkpoint.")
    kind = "an unknown architecture"
    if any(name.endswith(("attn.q.weight", "attn.q._original_component.weight")) for name in names):
        kind = "a transformer-lens 4 model, whose weights do not record its number of heads"
    cure = "Build the model yourself and pass it to wrap(), or use --model my_file.py:build."
    if path.with_name("config.json").is_file():
        cure += " If save_pretrained wrote it, name its folder."
    return ProbekitError(
        f"{path} is not a HookedTransformer but {kind} (it has {', '.join(names[:3])}). {cure}"
    )
