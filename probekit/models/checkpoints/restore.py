"""Builds a model again from one of probekit's own checkpoints."""

from typing import Any

import torch

from probekit import migrations
from probekit.errors import ProbekitError, require_choice
from probekit.files import PathLike
from probekit.models.belief_net import BeliefNetModel
from probekit.models.checkpoints.store import Attributes, read_description, read_tensors
from probekit.models.model import Model
from probekit.models.recurrent import Recurrent
from probekit.models.transformer.adapter import Transformer
from probekit.models.transformer.config import TransformerConfig

_KINDS: dict[str, Any] = {
    "transformer": Transformer,
    "recurrent": Recurrent,
    "belief_net": BeliefNetModel,
}


def load_model(path: PathLike) -> Model:
    """Open a .safetensors file that `save_model` wrote."""
    description = read_description(path)
    if description is None or "architecture" not in description:
        raise ProbekitError(
            f"{path} holds weights but no architecture, as the checkpoints of a wrapped module do. "
            "Load them into your module with safetensors.torch.load_file, and pass it to wrap()."
        )
    require_choice("kind of model", description.get("kind"), _KINDS)
    weights = read_tensors(path)
    try:
        recorded = Attributes.model_validate(description)
        if description["kind"] == "transformer":  # before a damaged size is allocated
            claimed = TransformerConfig.checked(description["architecture"]).n_weights
            if claimed > sum(tensor.numel() for tensor in weights.values()):
                raise ProbekitError("it describes more weights than there are")
        architecture = description["architecture"]
        if description["kind"] == "recurrent":
            architecture = migrations.recurrent_architecture(architecture)
        model = _KINDS[description["kind"]].from_architecture(architecture)
        if any(tensor.dtype == torch.float64 for tensor in weights.values()):
            model.network.double()
        model.network.load_state_dict(weights)
        for attribute in recorded.model_fields_set - {"bos", "symbols"}:
            setattr(model, attribute, getattr(recorded, attribute))
        return model.translated(recorded.bos, recorded.symbols)
    except (RuntimeError, ValueError, TypeError, KeyError) as error:
        raise ProbekitError(
            f"The weights in {path} do not fit its description. Copy or save it again. ({error})"
        ) from error
