"""Hands the built-in transformer to the installed transformer-lens, exactly or not at all.

Dimensions: d model width, h heads, e head width.
"""

import re
from importlib import import_module, metadata
from typing import Any

import torch
from torch import Tensor

from probekit.errors import ProbekitError
from probekit.models.devices import seeded
from probekit.models.transformer.network import Network

_TRIAL_LENGTH = 64

# What a bridge calls each of our modules, where the two differ.
_BRIDGE_NAMES = {
    "tok_embed": "embed", "pos": "pos_embed", "layers": "blocks", "fc_in": "in", "fc_out": "out",
    "ln_out": "ln_final", "head": "unembed",
}  # fmt: skip


def to_transformer_lens(network: Network) -> Any:
    """Return the network as a transformer-lens model, checked against it on random tokens."""
    try:
        lens, version = import_module("transformer_lens"), metadata.version("transformer-lens")
    except ImportError as error:
        raise ProbekitError(
            f"transformer-lens cannot be imported: {error}. Install or mend it; version 2 needs "
            "pyarrow<22."
        ) from error
    weight = network.head.weight
    options = {key: x for key, x in network.config.model_dump(mode="json").items() if x is not None}
    options |= {
        "normalization_type": network.config.normalization_type,
        "parallel_attn_mlp": network.config.parallel_attn_mlp and not network.config.attn_only,
        "rotary_adjacent_pairs": True,
        "use_local_attn": network.config.window_size is not None,
        "dtype": weight.dtype,
        "device": str(weight.device),
    }
    build = _hooked_transformer if version.startswith(("2.", "3.")) else _bridge
    with seeded(0), torch.no_grad():  # building one draws random weights
        exported = build(lens, network, options)
        _check_same(network, exported, version)
    return exported


def _hooked_transformer(lens: Any, network: Network, options: dict[str, Any]) -> Any:
    model = lens.HookedTransformer(lens.HookedTransformerConfig(**options))
    weights = _hooked_weights(network)
    for name, parameter in model.named_parameters():
        # Those that we lack change nothing at zero: a gated MLP's b_in, and ALiBi's W_pos.
        parameter.copy_(weights.get(name.replace("._", "."), torch.zeros(())))
    return model


def _hooked_weights(network: Network) -> dict[str, Tensor]:
    """Return HookedTransformer's weights, which multiply from the right and keep heads apart."""
    config, ours, theirs = network.config, _renamed(network), {}
    for name, x in ours.items():
        module, part, kind = f".{name}".rsplit(".", 2)
        module, is_bias = module[1:], kind == "bias"
        letter = "b" if is_bias else "W"
        if part.startswith("ln"):
            theirs[name.removesuffix(kind) + kind[0]] = x
        elif part in ("embed", "pos_embed"):
            theirs[f"{part}.W_{'E' if part == 'embed' else 'pos'}"] = x
        elif part == "unembed":
            theirs[f"unembed.{letter}_U"] = x.t()
        elif part in ("q", "k", "v"):
            by_head = x.unflatten(0, (-1, config.d_head))  # [h, e] or [h, e, d]
            theirs[f"{module}.{letter}_{part.upper()}"] = by_head if is_bias else by_head.mT
        elif part == "o":
            theirs[f"{module}.{letter}_O"] = x if is_bias else x.T.unflatten(0, (-1, config.d_head))
        else:
            theirs[f"{module}.{letter}_{part}"] = x.t()
    if config.normalization_type != "LN":  # then SoLU's norm has no weights, so ours fold away
        for mlp in [name.removesuffix(".ln.w") for name in theirs if name.endswith("mlp.ln.w")]:
            gain, bias, w_out = (theirs[f"{mlp}.{name}"] for name in ("ln.w", "ln.b", "W_out"))
            theirs[f"{mlp}.W_out"] = gain[:, None] * w_out
            theirs[f"{mlp}.b_out"] = theirs[f"{mlp}.b_out"] + bias @ w_out
    return theirs


def _bridge(lens: Any, network: Network, options: dict[str, Any]) -> Any:
    config, weights = network.config, _renamed(network)
    names = [name for name in weights if config.gated_mlp and name.endswith("mlp.out.bias")]
    gated_biases = [weights.pop(name) for name in names]
    lacking = {
        'positional_embedding_type="alibi"': config.positional_embedding_type == "alibi",
        "parallel_attn_mlp": options["parallel_attn_mlp"],
        "local attention (window_size)": config.window_size is not None,
        "scale_attn_by_inverse_layer_idx": config.scale_attn_by_inverse_layer_idx,
        "attn_scale=1": config.attn_scale == 1 and config.d_head > 1,
        "an output bias in a gated_mlp": any(bias.any() for bias in gated_biases),
    }
    if any(lacking.values()):
        raise ProbekitError(
            "transformer-lens 4 cannot build a model with "
            f"{', '.join(name for name, found in lacking.items() if found)}. Version 3 can; or use "
            "this model's own activations, attention and run."
        )
    bridge = lens.TransformerBridge.boot_native(
        lens.TransformerBridgeConfig(**options), device=options["device"], dtype=options["dtype"]
    )
    bridge.load_state_dict(weights)
    return bridge


def _renamed(network: Network) -> dict[str, Tensor]:
    return {
        re.sub(r"\w+", lambda word: _BRIDGE_NAMES.get(word[0], word[0]), name): x
        for name, x in network.state_dict().items()
    }


def _check_same(network: Network, exported: Any, version: str) -> None:
    """Raise if the logits differ, since transformer-lens ignores options that it lacks."""
    config = network.config
    ids = torch.randint(config.d_vocab, (4, min(config.n_ctx, _TRIAL_LENGTH)))
    ids = ids.to(network.head.weight.device)
    ours, theirs = network(ids), exported(ids)
    tolerance = max(1e-4, 8 * torch.finfo(ours.dtype).eps)
    if not (ours - theirs).norm() <= tolerance * ours.norm():
        unusual = config.model_dump(exclude_defaults=True, exclude={"d_vocab", "d_vocab_out"})
        raise ProbekitError(
            f"transformer-lens {version} computes other logits from these weights, by up to "
            f"{(ours - theirs).abs().max():.2g}. Check that they are finite, and that it supports "
            f"the options {unusual}."
        )
