"""Transformers, on transformer-lens's native modules.

The walk through those modules is written out here, so that the residual stream can be read and
edited without hooks, and so that a prefix which many sequences share is computed once.

Dimensions: n sequences, l positions, m distinct prefixes, h heads, e head width.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformer_lens.config import TransformerBridgeConfig
from transformer_lens.model_bridge.sources.native.init import initialize_native_model
from transformer_lens.model_bridge.sources.native.model import NativeLayerNormPre, NativeModel

from probekit.errors import ProbekitError
from probekit.models.devices import seeded
from probekit.models.model import Edit, Model, Outputs
from probekit.models.transformer.config import TransformerConfig
from probekit.models.transformer.prefix_tree import PrefixTree
from probekit.processes.process import Process
from probekit.processes.rows import RowBatch

# The options that shape transformer-lens's modules. The walk computes the others.
_NATIVE_OPTIONS = {
    *("d_vocab", "d_vocab_out", "n_ctx", "n_layers", "d_model", "n_heads", "d_head", "d_mlp"),
    *("act_fn", "normalization_type", "positional_embedding_type", "eps", "attn_only"),
    *("gated_mlp", "final_rms", "n_key_value_heads", "attention_dir", "rotary_dim", "rotary_base"),
}  # fmt: skip


def transformer(process: Process, seed: int = 0, **options: Any) -> Transformer:
    """A fresh transformer for `process`: that of Shai et al. (2024), with four heads.

    Args:
        process: Sets the vocabulary.
        seed: Sets the initial weights.
        **options: Under transformer-lens's names: `n_ctx` (10), `n_layers` (4), `d_model` (64),
            `n_heads` (4), `d_head` (8), `d_mlp` (256), `act_fn` ("relu"), `attn_only`,
            `normalization_type` ("LN"), `positional_embedding_type` ("standard"), and the others
            that the page on models lists.
    """
    if not isinstance(process, Process):
        raise ProbekitError("transformer takes a process first, as in transformer(pk.mess3()).")
    sizes = {"d_vocab": process.n_symbols, "d_vocab_out": process.n_outputs}
    return Transformer(TransformerConfig.checked(sizes | options), seed)


class Transformer(Model):
    """Sites are `blocks.N.hook_resid_pre`, `_mid` and `_post`, and `ln_final.hook_out`."""

    kind = "transformer"
    name = "transformer"
    final_site = "ln_final.hook_out"
    network: Any  # a NativeModel

    def __init__(self, config: TransformerConfig, seed: int = 0) -> None:
        self.config = config
        options = config.model_dump(include=_NATIVE_OPTIONS)
        if config.positional_embedding_type == "alibi":  # like rotary, it has no weights
            options |= {"positional_embedding_type": "rotary", "rotary_dim": 2}
        native = TransformerBridgeConfig(**options)
        with seeded(seed):
            self.network = NativeModel(native)
            self.network.head = nn.Linear(config.d_model, config.d_vocab_out)  # with a bias
            initialize_native_model(self.network, native, seed=seed)
        if config.gated_mlp and not config.attn_only:
            for block in self.network.layers:
                block.mlp.out.bias = nn.Parameter(torch.zeros(config.d_model))
        self.max_positions = config.n_ctx
        self.n_embeddings, self.n_logits = config.d_vocab, config.d_vocab_out
        one_step = config.attn_only or config.parallel_attn_mlp
        stages = ("pre", "post") if one_step else ("pre", "mid", "post")
        blocks = [f"blocks.{layer}.hook_resid_" for layer in range(config.n_layers)]
        self.sites = (*(block + stage for block in blocks for stage in stages), self.final_site)
        self.default_sites = tuple(block + "post" for block in blocks)
        self.editable_sites = self.sites

    def architecture(self) -> dict[str, Any]:
        return self.config.model_dump(mode="json")

    @classmethod
    def from_architecture(cls, architecture: dict[str, Any]) -> Transformer:
        return cls(TransformerConfig.checked(architecture))

    def read(self, batch: RowBatch, sites: Sequence[str] = ()) -> Outputs:
        n, length = batch.tokens.shape
        looks_ahead = not self.causal or self.config.attention_dir != "causal"
        if looks_ahead or 2 * len(batch.position) > n * length or length > 32:
            return super().read(batch, sites)  # too little is shared to pay for the tree
        self.check_length(length)
        tree = PrefixTree(self._ids(torch.tensor(batch.tokens, device=self.device)))
        with self.evaluating():
            logits, found = self._walk(tree.ids, tree, sites, ())
        nodes = tree.node[batch.sequence, batch.position + self._offset]
        assert logits is not None
        return self._over_symbols(Outputs(logits[nodes], {s: x[nodes] for s, x in found.items()}))

    def _forward(self, ids: Tensor, sites: Sequence[str], edits: Sequence[Edit]) -> Outputs:
        return self._walk(ids, _Sequences(ids, self.config.attention_dir == "causal"), sites, edits)

    def _unembedding(self) -> tuple[Tensor, Tensor]:
        return self.network.head.weight, self.network.head.bias

    def _walk(
        self,
        ids: Tensor,
        layout: _Sequences | PrefixTree,
        sites: Sequence[str],
        edits: Sequence[Edit],
    ) -> Outputs:
        """`ids` is [n, l], or [m] for a tree. Only `layout.attend` looks across positions."""
        network, config, found = self.network, self.config, {}

        def visit(site: str, x: Tensor) -> Tensor:
            for edit in edits:
                x = edit.apply(x) if edit.site == site else x
            if site in sites:
                found[site] = x
            return x

        x = network.tok_embed(ids)
        if config.positional_embedding_type == "standard":
            x = x + network.pos(layout.positions)
        for layer, block in enumerate(network.layers):
            before = visit(f"blocks.{layer}.hook_resid_pre", x)
            x = before + self._attn_out(layer, self._norm(block.ln1, before), layout)
            if not config.attn_only:
                if not config.parallel_attn_mlp:
                    before = x = visit(f"blocks.{layer}.hook_resid_mid", x)
                x = x + block.mlp(self._norm(block.ln2, before))
            x = visit(f"blocks.{layer}.hook_resid_post", x)
        logits = network.head(visit(self.final_site, self._norm(network.ln_out, x)))
        return Outputs(logits, {site: found[site] for site in sites})

    def _norm(self, norm: Any, x: Tensor) -> Tensor:
        # transformer-lens's own norms round float64 to float32.
        if isinstance(norm, nn.LayerNorm | nn.Identity):
            return norm(x)
        function = F.layer_norm if isinstance(norm, NativeLayerNormPre) else F.rms_norm
        return function(x, [x.shape[-1]], getattr(norm, "weight", None), eps=norm.eps)

    def _attn_out(self, layer: int, x: Tensor, layout: _Sequences | PrefixTree) -> Tensor:
        attn, config = self.network.layers[layer].attn, self.config
        # Shortformer's positions reach the queries and keys, never the values.
        placed = x + self.network.pos(layout.positions) if self.network.shortformer else x
        q, k, v = (
            y.unflatten(-1, (-1, attn.d_head)) for y in (attn.q(placed), attn.k(placed), attn.v(x))
        )
        if config.positional_embedding_type == "rotary":
            q, k = _rotate(q, layout.positions, config), _rotate(k, layout.positions, config)
        if attn.kv_repeats > 1:
            k, v = (y.repeat_interleave(attn.kv_repeats, dim=-2) for y in (k, v))
        bias = self._score_bias(layer, layout, x.dtype)
        return attn.o(layout.attend(q, k, v, 1 / config.score_divisor(layer), bias).flatten(-2))

    def _score_bias(
        self, layer: int, layout: _Sequences | PrefixTree, dtype: torch.dtype
    ) -> Tensor | None:
        """What ALiBi and a local window add to the scores. [queries, keys, h or 1]"""
        window, heads = self.config.window(layer), self.config.n_heads
        alibi = self.config.positional_embedding_type == "alibi"
        if window is None and not alibi:
            return None
        lag = layout.lag[..., None]
        bias = torch.zeros_like(lag, dtype=dtype)
        if alibi:
            slopes = 2 ** (-8 / heads * torch.arange(1, heads + 1, dtype=dtype, device=lag.device))
            bias = -slopes * lag.clamp(min=0)
        return bias if window is None else bias.masked_fill(lag >= window, -torch.inf)


class _Sequences:
    """Attention within each sequence of a batch: the plain counterpart of a `PrefixTree`."""

    def __init__(self, ids: Tensor, causal: bool) -> None:
        self.positions = torch.arange(ids.shape[1], device=ids.device)
        self.causal = causal

    @property
    def lag(self) -> Tensor:
        return self.positions[:, None] - self.positions

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, bias: Tensor | None) -> Tensor:
        """On and to [n, l, h, e]."""
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        if bias is not None:
            bias = bias.permute(2, 0, 1)
            bias = bias.masked_fill(self.lag < 0, -torch.inf) if self.causal else bias
        return F.scaled_dot_product_attention(
            q, k, v, bias, is_causal=self.causal and bias is None, scale=scale
        ).transpose(1, 2)


def _rotate(x: Tensor, positions: Tensor, config: TransformerConfig) -> Tensor:
    """Turn adjacent pairs of the first `rotary_dim` coordinates of x [..., h, e]."""
    width = config.rotary_dim or config.d_head
    pairs = torch.arange(width // 2, dtype=x.dtype, device=x.device).repeat_interleave(2)
    angles = positions[:, None, None] / config.rotary_base ** (2 * pairs / width)
    turned, rest = x[..., :width], x[..., width:]
    quarter_turn = torch.stack((-turned[..., 1::2], turned[..., ::2]), dim=-1).flatten(-2)
    return torch.cat([turned * angles.cos() + quarter_turn * angles.sin(), rest], dim=-1)
