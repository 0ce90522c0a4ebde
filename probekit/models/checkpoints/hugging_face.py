"""Loads a Hugging Face language model or encoder, by name or from a folder."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from probekit.errors import ProbekitError, require_int
from probekit.models.checkpoints import store
from probekit.models.checkpoints.config_files import read_config_file
from probekit.models.checkpoints.containers import is_safetensors
from probekit.models.checkpoints.torch_files import read_torch_file
from probekit.models.transformer.config import MAX_LAYERS
from probekit.models.wrapping.hugging_face import HuggingFaceModel, count_layers, is_encoder

_WEIGHT_FILES = (
    "model.safetensors", "model.safetensors.index.json",
    "pytorch_model.bin", "pytorch_model.bin.index.json",
)  # fmt: skip
# Constants that older versions of transformers saved with the weights, and newer ones compute.
_OLD_BUFFERS = re.compile(r"((attn|attention)\.(masked_bias|bias|causal_mask)|\.position_ids)$")
_WRAPPERS = re.compile(r"^(_orig_mod\.|module\.)+|(?<=\.)_orig_mod\.")  # compile and DataParallel


def is_hugging_face(folder: Path) -> bool:
    """Return whether `save_pretrained` wrote a model into this very folder."""
    if not (folder / "config.json").is_file():
        return False
    config = read_config_file(folder / "config.json")
    # A HookedTransformer's config, which has d_head, may have a model_type too.
    if not isinstance(config, dict) or "model_type" not in config or "d_head" in config:
        return False
    return "transformers_weights" in config or any((folder / n).exists() for n in _WEIGHT_FILES)


def load_hugging_face(name: str, dtype: torch.dtype | None = None) -> HuggingFaceModel:
    """Load a model, in float32 by default, and never with code from its repository."""
    try:
        network = _from_pretrained(name, dtype or torch.float32)
    except Exception as error:  # transformers, the hub client and each format raise their own
        reason = str(error).strip().partition("\n")[0][:300]
        place = "" if Path(name).exists() else " It is not a path here either."
        cure = f"{place} Check the name and the files, or load it yourself and pass it to wrap()."
        raise ProbekitError(
            f"Could not load {name} as a Hugging Face language model or encoder: {reason}"
            + ("" if isinstance(error, ProbekitError) else cure)
        ) from error
    for tensor in chain(network.parameters(), network.buffers()):
        tensor.data = tensor.data.clone()  # it may be mapped from the file, and change with it
    return HuggingFaceModel(network.eval(), None)


def _from_pretrained(name: str, dtype: torch.dtype) -> Any:
    """Call `from_pretrained`, and refuse what it would fill in, drop or misread."""
    from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    require_int("Its number of layers", count_layers(config) or 1, 1, MAX_LAYERS)
    auto = AutoModel if is_encoder(config) else AutoModelForCausalLM
    with torch.device("meta"):
        outline = auto.from_config(config, trust_remote_code=False)
    memory = psutil.virtual_memory().available
    if (size := outline.num_parameters() * dtype.itemsize) > memory:
        raise ProbekitError(
            f"Its weights take {size / 1e9:,.1f} GB in {dtype}, and {memory / 1e9:,.1f} GB of "
            "memory is free. Pass a smaller dtype=, such as 'bfloat16', or free some memory."
        )
    stored = _stored_weights(name, config, memory)
    plain = {_WRAPPERS.sub("", key): tensor for key, tensor in stored.items()}
    _check_weights(outline, plain)
    is_renamed = plain.keys() != stored.keys()
    options = _options(outline) | ({"state_dict": plain} if is_renamed else {})
    del stored, plain
    with _without_load_report():
        network, report = type(outline).from_pretrained(
            None if is_renamed else name,
            config=outline.config,
            dtype=dtype,
            weights_only=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # they are refused below, by name
            **options,
        )
    network.name_or_path = network.config.name_or_path = name
    unexpected = [key for key in report["unexpected_keys"] if not _OLD_BUFFERS.search(key)]
    if auto is AutoModel:  # an encoder is read without its heads
        parts = tuple(f"{part}." for part, _ in network.named_children())
        prefix = f"{network.base_model_prefix}."
        unexpected = [key for key in unexpected if key.removeprefix(prefix).startswith(parts)]
    misshapen = [key if isinstance(key, str) else key[0] for key in report["mismatched_keys"]]
    faults = {"missing": report["missing_keys"], "unexpected": unexpected, "misshapen": misshapen}
    for kind, keys in faults.items():
        if keys:
            raise ProbekitError(
                f"It has {kind} weights: {', '.join(sorted(keys)[:5])}. Check that its config and "
                "weights belong together, or load it yourself and pass it to wrap()."
            )
    return network


def _options(outline: Any) -> dict[str, Any]:
    """Return the options that this kind of model needs in `from_pretrained`."""
    options: dict[str, Any] = {}
    if "add_pooling_layer" in inspect.signature(type(outline)).parameters:
        options["add_pooling_layer"] = False  # a head too, which many checkpoints lack
    if getattr(outline.config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # the default one skips the cap
    return options


def _check_weights(outline: Any, weights: dict[str, Tensor]) -> None:
    """Refuse quantised weights, and untie the outline's head if it was saved untied."""
    prefix = f"{outline.base_model_prefix}."
    first_stored: dict[Tensor, Tensor] = {}  # tied names share one parameter
    for path, parameter in outline.named_parameters(remove_duplicate=False):
        for key in weights.keys() & {path, path.removeprefix(prefix), prefix + path}:
            if not weights[key].is_floating_point():  # it would be cast without its scales
                raise ProbekitError(
                    f"{key} is {weights[key].dtype}, as in a quantised model. Load it yourself "
                    "and pass it to wrap()."
                )
            first = first_stored.setdefault(parameter, weights[key])
            if first is not weights[key] and not torch.equal(first, weights[key]):
                outline.config.tie_word_embeddings = False


@contextmanager
def _without_load_report() -> Iterator[None]:
    """Hide transformers' list of unused weights, which would name every head of an encoder."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def _stored_weights(name: str, config: Any, max_bytes: int) -> dict[str, Tensor]:
    """Return the tensors as they are stored, having checked each file's size and format."""
    folder = Path(name)
    if (folder / "adapter_config.json").is_file():
        raise ProbekitError("It holds an adapter. Merge that into the weights first.")
    if (folder / _WEIGHT_FILES[0]).is_file() and any(folder.glob("model-*-of-*.safetensors")):
        # save_pretrained leaves the one file behind when it next writes shards.
        raise ProbekitError("It holds both model.safetensors and shards. Remove the older.")
    weights: dict[str, Tensor] = {}
    for file in _weight_files(name, config):
        store.check_weight_file(file, 4 * max_bytes)  # it may be stored in a wider dtype
        is_mapped = is_safetensors(file)
        saved = store.read_tensors(file) if is_mapped else read_torch_file(file, max_bytes)
        if not isinstance(saved, dict) or not all(isinstance(x, Tensor) for x in saved.values()):
            raise ProbekitError(f"{file.name} is not a plain state dict. Use save_pretrained.")
        weights |= saved
    return weights


def _weight_files(name: str, config: Any) -> list[Path]:
    """Return the one file or the shards that hold the weights, fetching them if need be."""
    from transformers.utils import cached_file

    stated = getattr(config, "transformers_weights", None)
    reasons = []
    for candidate in [stated] if stated else _WEIGHT_FILES:
        try:
            found = Path(cached_file(name, candidate))
        except OSError as error:
            reasons.append(error)
            continue
        if not candidate.endswith(".json"):
            return [found]
        shards = read_config_file(found)["weight_map"].values()
        return [Path(cached_file(name, shard)) for shard in sorted(set(shards))]
    raise reasons[0]
