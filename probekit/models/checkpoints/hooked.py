"""Loads a checkpoint of HookedTransformer, the model class of TransformerLens before version 4.

Its matrices multiply from the right and keep each head apart. Dimensions: d model width, h heads,
e head width.
"""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from probekit.errors import ProbekitError
from probekit.models.checkpoints.containers import USE_WRAP, read_contents
from probekit.models.checkpoints.hooked_architecture import Architecture, missing_weight
from probekit.models.checkpoints.hooked_options import gather_options
from probekit.models.model import Model
from probekit.models.transformer.adapter import Transformer

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# What is not a weight: attention's tables, and the counter of torch's AveragedModel.
_TABLES = re.compile(r"blocks\.\d+\.attn\.(mask|IGNORE|rotary_sin|rotary_cos)|n_averaged")


def load_hooked(path: Path, config: Any = None) -> Model:
    """Convert a checkpoint into probekit's transformer, which computes the same function."""
    contents = read_contents(path)
    options = gather_options(path, contents.saved, config)
    try:
        architecture = Architecture(contents.weights, options)
        weights = _Conversion(contents.weights, architecture).state_dict()
    except ProbekitError as error:
        raise ProbekitError(f"Cannot load {path}. {error}") from None

    model = Transformer(architecture.config)
    model.network.to(weights["head.weight"].dtype).load_state_dict(weights)
    model.name = path.name
    model.assumptions = (*contents.assumptions, *architecture.assumptions)
    return model


class _Conversion:
    """Renames and reshapes HookedTransformer's weights into those of probekit's transformer.

    Each weight that the architecture needs is taken exactly once, and any left over is an error.
    """

    def __init__(self, weights: dict[str, Tensor], architecture: Architecture) -> None:
        self.left = {name: x for name, x in weights.items() if not _TABLES.fullmatch(name)}
        self.config, self.adjacent_pairs = architecture.config, architecture.adjacent_pairs
        double = any(x.dtype == torch.float64 for x in self.left.values())
        self.dtype = torch.float64 if double else torch.float32
        self.converted: dict[str, Tensor] = {}

    def state_dict(self) -> dict[str, Tensor]:
        config, d = self.config, self.config.d_model
        self._embeddings()
        for layer in range(config.n_layers):
            old, new = f"blocks.{layer}", f"layers.{layer}"
            self._norm(f"{old}.ln1", f"{new}.ln1")
            self._attention(f"{old}.attn", f"{new}.attn")
            if not config.attn_only:
                self._norm(f"{old}.ln2", f"{new}.ln2")
                self._mlp(f"{old}.mlp", f"{new}.mlp")
        self._norm("ln_final", "ln_out", rms=config.final_rms)
        unembedding = self._take("unembed.W_U", d, config.d_vocab_out)
        self._put("head", unembedding.T, self._take("unembed.b_U", config.d_vocab_out))
        if self.left:
            raise ProbekitError(
                f"It has weights that probekit's transformer has no place for: "
                f"{', '.join(list(self.left)[:5])}. {USE_WRAP}"
            )
        return self.converted

    def _take(self, name: str, *shape: int) -> Tensor:
        if name not in self.left:
            raise missing_weight(name)
        weight = self.left.pop(name)
        if weight.shape != shape:
            raise ProbekitError(
                f"{name} has shape {tuple(weight.shape)}, where the other weights imply {shape}. "
                f"{USE_WRAP}"
            )
        if weight.dtype not in _FLOATS:
            raise ProbekitError(f"{name} is {weight.dtype}. Save it unquantised, as float32.")
        if not weight.isfinite().all():
            raise ProbekitError(f"{name} is not finite: training diverged. Use an earlier one.")
        return weight.detach().to(self.dtype)

    def _put(self, module: str, weight: Tensor, bias: Tensor | None = None) -> None:
        self.converted[f"{module}.weight"] = weight
        if bias is not None:
            self.converted[f"{module}.bias"] = bias

    def _embeddings(self) -> None:
        config, d = self.config, self.config.d_model
        table = self._take("embed.W_E", config.d_vocab, d)
        if {"embed.ln.w", "embed.ln.b"} & self.left.keys():  # it sees one token, so it folds in
            gain, bias = self._take("embed.ln.w", d), self._take("embed.ln.b", d)
            table = F.layer_norm(table, [d], gain, bias, config.eps)
        self._put("tok_embed", table)
        if config.learns_positions:
            self._put("pos", self._take("pos_embed.W_pos", config.n_ctx, d))
        elif config.positional_embedding_type == "alibi":
            self.left.pop("pos_embed.W_pos", None)  # HookedTransformer made it and never read it

    def _norm(self, old: str, new: str, rms: bool = False) -> None:
        kind, d = self.config.normalization_type, self.config.d_model
        if kind in ("LN", "RMS"):
            gain = self._take(f"{old}.w", d)
            self._put(new, gain, self._take(f"{old}.b", d) if kind == "LN" and not rms else None)

    def _attention(self, old: str, new: str) -> None:
        d, h, e = self.config.d_model, self.config.n_heads, self.config.d_head
        for part in "QKV":
            heads = h if part == "Q" else self.config.n_key_value_heads or h
            mark = "_" if part != "Q" and (heads < h or f"{old}._W_{part}" in self.left) else ""
            weight = self._take(f"{old}.{mark}W_{part}", heads, d, e)
            bias = self._take(f"{old}.{mark}b_{part}", heads, e)
            order = list(range(e)) if part == "V" else self._rotary_order()
            self._put(
                f"{new}.{part.lower()}", weight.mT[:, order].flatten(0, 1), bias[:, order].flatten()
            )
        output = self._take(f"{old}.W_O", h, e, d)
        self._put(f"{new}.o", output.flatten(0, 1).T, self._take(f"{old}.b_O", d))

    def _rotary_order(self) -> list[int]:
        """Return an order of a head's coordinates in which each rotary pair is adjacent."""
        e = self.config.d_head
        half = 0 if self.adjacent_pairs else (self.config.rotary_dim or e) // 2
        return [*(i + side for i in range(half) for side in (0, half)), *range(2 * half, e)]

    def _mlp(self, old: str, new: str) -> None:
        config, d, wide = self.config, self.config.d_model, self.config.d_mlp
        w_in, b_in = self._take(f"{old}.W_in", d, wide), self._take(f"{old}.b_in", wide)
        w_out, b_out = self._take(f"{old}.W_out", wide, d), self._take(f"{old}.b_out", d)
        if config.gated_mlp:
            self._put(f"{new}.gate", self._take(f"{old}.W_gate", d, wide).T)
            self._put(f"{new}.in", w_in.T)
            self._put(f"{new}.out", w_out.T, b_out + b_in @ w_out)  # b_in came after the product
            return
        if config.act_fn == "solu_ln":
            if f"{old}.W_gate" in self.left:  # then the gate's matrix was the only one in use
                w_in, b_in = self._take(f"{old}.W_gate", d, wide), torch.zeros_like(b_in)
            gain, bias = torch.ones_like(b_in), torch.zeros_like(b_in)
            if config.normalization_type == "LN":
                gain, bias = self._take(f"{old}.ln.w", wide), self._take(f"{old}.ln.b", wide)
            self._put(f"{new}.ln", gain, bias)
        self._put(f"{new}.fc_in", w_in.T, b_in)
        self._put(f"{new}.fc_out", w_out.T, b_out)
