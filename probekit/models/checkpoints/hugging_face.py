"""Load a Hugging Face language model, by name or from a folder."""

from __future__ import annotations

from pathlib import Path

import torch

from probekit.errors import ProbekitError, require_int
from probekit.models.checkpoints import store
from probekit.models.transformer.config import MAX_LAYERS, MAX_PARAMETERS
from probekit.models.wrapping.hugging_face import HuggingFaceModel, count_layers


def load_hugging_face(name: str) -> HuggingFaceModel:
    """In float32, and never with code from the repository."""
    from transformers import AutoConfig, AutoModelForCausalLM

    for pattern in ("*.safetensors", "pytorch_model*.bin"):
        for file in Path(name).glob(pattern):
            store.check_weight_file(file)
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        require_int("Its number of layers", count_layers(config) or 1, 1, MAX_LAYERS)
        with torch.device("meta"):
            outline = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        require_int("Its number of parameters", outline.num_parameters(), 1, MAX_PARAMETERS)
        network, report = AutoModelForCausalLM.from_pretrained(
            name,
            dtype=torch.float32,
            trust_remote_code=False,
            weights_only=True,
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
    return HuggingFaceModel(network.eval(), None)
