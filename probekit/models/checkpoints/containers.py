"""Finds the weights and the config in whatever a training script saved them in."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from probekit.errors import ProbekitError
from probekit.models.checkpoints.store import read_metadata, read_tensors
from probekit.models.checkpoints.torch_files import is_torch_file, read_torch_file

USE_WRAP = "Build the model yourself and pass it to wrap(), or use --model my_file.py:build."

_LANDMARKS = ("embed.W_E", "unembed.W_U", "blocks.0.attn.W_Q")
_USUAL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "net", "weights")
_DEPTH = 4
_MAX_MODULES = 100_000
_PYTHON_WORDS = {"True": True, "False": False, "None": None}  # a header holds only str(value)
# The classes of which a pickled model may be made: transformer-lens's own, and wrappers.
_KNOWN_CLASSES = (
    "transformer_lens.", "torch.nn.modules.linear.Identity", "torch.nn.parallel.", "torch._dynamo.",
    "torch.nn.modules.container.ModuleList",
)  # fmt: skip


class Contents(NamedTuple):
    """What a HookedTransformer's checkpoint holds."""

    weights: dict[str, Tensor]  # under HookedTransformer's own names
    saved: Any  # everything in the file
    assumptions: list[str]


def read_contents(path: Path) -> Contents:
    """Read a checkpoint, and find the one HookedTransformer in it."""
    saved = _read_safetensors(path) if is_safetensors(path) else read_torch_file(path)
    candidates = {}
    for place, value in _near_the_top(saved):
        weights = _state_dict(value, path) if _is_module(value) else _as_dict(value)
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
    return Contents(_without_prefix(candidates[places[0]], path), saved, assumptions)


def is_safetensors(path: Path) -> bool:
    """Tell by the content where that is clear, since people save either format under any ending."""
    with path.open("rb") as file:
        has_header = file.read(9)[8:] == b"{"
    return not is_torch_file(path) and (has_header or path.suffix == ".safetensors")


def tables_in(saved: Any) -> Iterator[tuple[str, dict[Any, Any]]]:
    """Yield each dict, object or model's `cfg` that could be a config, with the keys to it."""
    for place, value in _near_the_top(saved):
        if _is_module(value):  # a whole model, perhaps inside DataParallel or torch.compile
            configs = (_as_dict(vars(module).get("cfg")) for _, module in _modules(value))
            yield ".".join(place), next(filter(None, configs), {})
        else:
            yield ".".join(place), _as_dict(value)


def _read_safetensors(path: Path) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    for key, text in read_metadata(path).items():
        try:
            metadata[key] = json.loads(text)
        except (ValueError, RecursionError):
            metadata[key] = _PYTHON_WORDS.get(text, text)
    metadata.pop("format", None)
    return {"weights": read_tensors(path), "metadata": metadata}


def _as_dict(value: Any) -> dict[Any, Any]:
    """Return a dict's items or an object's attributes. Anything else has none."""
    if isinstance(value, dict):
        return value
    found = {} if isinstance(value, type | Tensor) else getattr(value, "__dict__", {})
    # OmegaConf and ml_collections keep a config's keys, and OmegaConf each value, one level down.
    inner = found.get("_content", found.get("_fields"))
    if isinstance(inner, dict):
        return {key: getattr(node, "_val", node) for key, node in inner.items()}
    return found


def _is_module(value: Any) -> bool:
    return isinstance(getattr(value, "_modules", None), dict)


def _near_the_top(saved: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield the dicts and objects in the top levels of `saved`, with the keys that lead to each."""
    level: list[tuple[tuple[str, ...], Any]] = [((), saved)]
    seen = set()
    for _ in range(_DEPTH):
        below = []
        for place, value in level:
            if id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, list | tuple):
                below += [((*place, str(index)), item) for index, item in enumerate(value)]
            elif table := _as_dict(value):
                yield place, value
                if not _is_module(value):
                    below += [((*place, str(key)), item) for key, item in table.items()]
        level = below


def _modules(root: Any) -> Iterator[tuple[str, Any]]:
    """Yield a pickled module and each one below it, with the prefix of its weights' names."""
    waiting = [("", root)]
    for _ in range(_MAX_MODULES):
        if not waiting:
            return
        prefix, module = waiting.pop(0)
        yield prefix, module
        children = module._modules.items()
        waiting += [(f"{prefix}{name}.", child) for name, child in children if _is_module(child)]
    raise ProbekitError(
        f"The model has over {_MAX_MODULES:,} modules. Save its state dict instead."
    )


def _state_dict(root: Any, path: Path) -> dict[str, Any]:
    """Return the weights of a pickled model, unless it may compute more than they show."""
    weights: dict[str, Any] = {}
    for prefix, module in _modules(root):
        kind, attributes = f"{type(module).__module__}.{type(module).__name__}", vars(module)
        if not kind.startswith(_KNOWN_CLASSES):
            raise ProbekitError(
                f"{path} is a pickled model that uses the class {kind}, whose code probekit does "
                f"not run. {USE_WRAP}"
            )
        if attributes.get("_forward_hooks") or attributes.get("_forward_pre_hooks"):
            raise ProbekitError(
                f"The model in {path} was saved with a hook on {prefix[:-1]!r}, which probekit "
                "cannot run. Save its state dict instead."
            )
        for store in ("_parameters", "_buffers"):
            tensors = _as_dict(attributes.get(store))
            weights |= {f"{prefix}{name}": x for name, x in tensors.items() if x is not None}
    return weights


def _without_prefix(saved: dict[Any, Any], path: Path) -> dict[str, Tensor]:
    """Return the tensors, without what DataParallel, torch.compile and Lightning put in names."""
    named = {str(k).replace("_orig_mod.", ""): x for k, x in saved.items() if isinstance(x, Tensor)}
    prefixes = {
        key.removesuffix(mark)
        for key in named
        for mark in _LANDMARKS
        if key == mark or key.endswith(f".{mark}")
    }
    if len(prefixes) > 1:
        listed = ", ".join(map(repr, sorted(prefixes)[:10]))
        raise ProbekitError(f"{path} holds several models ({listed}). Save one of them alone.")
    for key, x in named.items():
        if x.is_sparse or x.is_meta or x.is_quantized:
            raise ProbekitError(f"{key} in {path} is not a plain tensor. Save it as float32.")
        # Strides of 0 let a few bytes pose as a huge tensor, which the first copy would allocate.
        if x.nbytes > max(x.untyped_storage().nbytes(), 2**15):
            raise ProbekitError(f"{key} in {path} is far larger than its data. Save it again.")
    prefix = next(iter(prefixes), "")
    return {key.removeprefix(prefix): x for key, x in named.items()}


def _not_hooked(saved: Any, path: Path) -> ProbekitError:
    names = [
        str(key) for _, table in tables_in(saved) for key in table if isinstance(table[key], Tensor)
    ]
    if not names:
        return ProbekitError(f"{path} holds no weights. Check that it is the model's checkpoint.")
    kind, cure = "an unknown architecture", USE_WRAP
    if any(name.endswith(("attn.q.weight", "attn.q._original_component.weight")) for name in names):
        kind = "a transformer-lens 4 model, whose weights do not record its number of heads"
    if path.with_name("config.json").is_file():
        cure += " If save_pretrained wrote it, name its folder."
    return ProbekitError(
        f"{path} is not a HookedTransformer but {kind} (it has {', '.join(names[:3])}). {cure}"
    )
