"""Load a Hugging Face language model, by name or from a folder."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from probekit.errors import ProbekitError, require_int
from probekit.files import read_text
from probekit.formats import parse_json
from probekit.models.checkpoints import store
from probekit.models.checkpoints.config_files import read_config_file
from probekit.models.checkpoints.containers import is_safetensors
from probekit.models.checkpoints.torch_files import read_torch_file
from probekit.models.transformer.config import MAX_LAYERS, MAX_PARAMETERS
from probekit.models.wrapping.hugging_face import HuggingFaceModel, count_layers

_WEIGHT_FILES = (
    "model.safetensors", "model.safetensors.index.json",
    "pytorch_model.bin", "pytorch_model.bin.index.json",
)  # fmt: skip
_MAX_INDEX_BYTES = 10_000_000
# Constants that older versions of transformers saved with the weights, and newer ones compute.
_OLD_BUFFERS = re.compile(r"(attn|attention)\.(masked_bias|bias|causal_mask)$")
_WRAPPERS = re.compile(r"^(_orig_mod\.|module\.)+|(?<=\.)_orig_mod\.")  # compile and DataParallel


def is_hugging_face(folder: Path) -> bool:
    """Whether it holds such a model itself. Other configs have a model_type too."""
    if not (folder / "config.json").is_file():
        return False
    config = read_config_file(folder / "config.json")
    if not isinstance(config, dict) or "model_type" not in config or "d_head" in config:
        return False
    return "transformers_weights" in config or any((folder / n).exists() for n in _WEIGHT_FILES)


def load_hugging_face(name: str) -> HuggingFaceModel:
    """In float32, and never with code from the repository."""
    from transformers import AutoConfig, AutoModelForCausalLM

    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        require_int("Its number of layers", count_layers(config) or 1, 1, MAX_LAYERS)
        with torch.device("meta"):
            outline = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        require_int("Its number of parameters", outline.num_parameters(), 1, MAX_PARAMETERS)
        weights = _read_weights(name, config)
        _refuse_quantised(weights, outline)
        network, report = type(outline).from_pretrained(
            None,
            config=outline.config,
            state_dict=weights,
            dtype=torch.float32,
            output_loading_info=True,
        )
    except Exception as error:  # transformers, the hub client and each format raise their own
        reason = str(error).strip().partition("\n")[0][:300]
        place = "" if Path(name).exists() else " It is not a path here either."
        raise ProbekitError(
            f"Could not load {name} as a Hugging Face causal language model: {reason}{place} "
            "Check the name and the files, or load it yourself and pass it to wrap()."
        ) from error
    for kind in ("missing", "unexpected"):  # transformers would fill or drop them and go on
        if keys := sorted(report[f"{kind}_keys"]):
            raise ProbekitError(
                f"{name} has {kind} weights: {', '.join(keys[:5])}. Check that its config and "
                "weights belong together, or load it yourself and pass it to wrap()."
            )
    network.name_or_path = network.config.name_or_path = name
    return HuggingFaceModel(network.eval(), None)


def _refuse_quantised(weights: dict[str, Tensor], outline: Any) -> None:
    """transformers would cast the whole numbers to floats, without their scales."""
    for path, _ in outline.named_parameters():
        for key in (path, path.removeprefix(f"{outline.base_model_prefix}.")):
            if key in weights and not weights[key].is_floating_point():
                raise ProbekitError(f"{key} is {weights[key].dtype}, as in a quantised model.")


def _read_weights(name: str, config: Any) -> dict[str, Tensor]:
    """Read here, because transformers would hand a .bin file to an unpickler that calls classes."""
    if (Path(name) / "adapter_config.json").is_file():
        raise ProbekitError("It holds an adapter, which has to be merged into the weights first.")
    if (Path(name) / _WEIGHT_FILES[0]).is_file() and any(
        Path(name).glob("model-*-of-*.safetensors")
    ):
        # save_pretrained leaves the one file behind when it next writes shards.
        raise ProbekitError("It holds both model.safetensors and shards. Remove the older.")
    weights: dict[str, Tensor] = {}
    for file in _weight_files(name, config):
        store.check_weight_file(file)
        saved = store.read_tensors(file) if is_safetensors(file) else read_torch_file(file)
        if not isinstance(saved, dict) or not all(isinstance(x, Tensor) for x in saved.values()):
            raise ProbekitError(f"{file.name} is not a plain state dict.")
        weights |= {_WRAPPERS.sub("", key): x for key, x in saved.items()}
    return {
        key: x for key, x in weights.items() if not (_OLD_BUFFERS.search(key) and x.ndim in (0, 4))
    }


def _weight_files(name: str, config: Any) -> list[Path]:
    """The one file or the shards, in the folder or fetched from the hub."""
    from transformers.utils import cached_file

    stated = getattr(config, "transformers_weights", None)
    reasons = []
    for candidate in [stated] if stated else _WEIGHT_FILES:
        try:
            found = cached_file(name, candidate)
        except OSError as error:
            reasons.append(error)
            continue
        if not candidate.endswith(".json"):
            return [Path(found)]
        shards = parse_json(read_text(Path(found), _MAX_INDEX_BYTES))["weight_map"].values()
        return [Path(cached_file(name, shard)) for shard in sorted(set(shards))]
    raise reasons[0]
