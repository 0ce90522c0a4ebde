"""Transformers, on transformer-lens's native modules.

The walk through those modules is written out here, so that the residual stream can be read and
edited without hooks, and so that a prefix which many sequences share is computed once.

Dimensions: n sequences, l positions, m distinct prefixes, h heads, e head width.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformer_lens.config import TransformerBridgeConfig
from transformer_lens.model_bridge.sources.native.init import initialize_native_model
from transformer_lens.model_bridge.sources.native.model import NativeModel

from probekit.models.devices import seeded
from probekit.models.model import Edit, Model, Outputs
from probekit.models.prefix_tree import PrefixTree
from probekit.models.transformer_config import TransformerConfig
from probekit.processes.process import Process
from probekit.processes.rows import RowBatch

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def transformer(process: Process, seed: int = 0, **options: Any) -> Transformer:
    """A fresh transformer for `process`: that of Shai et al. (2024), with four heads.

    Args:
        process: Sets the vocabulary.
        seed: Sets the initial weights.
        **options: Under transformer-lens's names: `n_ctx` (10), `n_layers` (4), `d_model` (64),
            `n_heads` (4), `d_head` (8), `d_mlp` (256), `act_fn` ("relu"), `attn_only`,
            `normalization_type` ("LN"), `positional_embedding_type` ("standard").
    """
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
        native = TransformerBridgeConfig(**config.model_dump())
        with seeded(seed):
            self.network = NativeModel(native)
            self.network.head = nn.Linear(config.d_model, config.d_vocab_out)  # with a bias
            initialize_native_model(self.network, native, seed=seed)
        self.max_positions = config.n_ctx
        self.n_embeddings, self.n_logits = config.d_vocab, config.d_vocab_out
        stages = ("pre", "post") if config.attn_only else ("pre", "mid", "post")
        blocks = [f"blocks.{layer}.hook_resid_" for layer in range(config.n_layers)]
        self.sites = (*(block + stage for block in blocks for stage in stages), self.final_site)
        self.default_sites = tuple(block + "post" for block in blocks)
        self.editable_sites = self.sites

    def architecture(self) -> dict[str, Any]:
        return self.config.model_dump()

    @classmethod
    def from_architecture(cls, architecture: dict[str, Any]) -> Transformer:
        return cls(TransformerConfig.checked(architecture))

    def read(self, batch: RowBatch, sites: Sequence[str] = ()) -> Outputs:
        n, length = batch.tokens.shape
        if not self.causal or 2 * len(batch.position) > n * length or length > 32:
            return super().read(batch, sites)  # too little is shared to pay for the tree
        tree = PrefixTree(self._ids(torch.tensor(batch.tokens, device=self.device)))
        with self.evaluating():
            logits, found = self._walk(tree.ids, tree.positions, tree.attend, sites, ())
        nodes = tree.node[batch.sequence, batch.position + self._offset]
        assert logits is not None
        return self._over_symbols(Outputs(logits[nodes], {s: x[nodes] for s, x in found.items()}))

    def _forward(self, ids: Tensor, sites: Sequence[str], edits: Sequence[Edit]) -> Outputs:
        positions = torch.arange(ids.shape[1], device=ids.device)
        return self._walk(ids, positions, _attend_in_order, sites, edits)

    def _unembedding(self) -> tuple[Tensor, Tensor]:
        return self.network.head.weight, self.network.head.bias

    def _walk(
        self,
        ids: Tensor,
        positions: Tensor,
        attend: Attend,
        sites: Sequence[str],
        edits: Sequence[Edit],
    ) -> Outputs:
        """`ids` is [n, l], or [m] for a tree. Only `attend` looks across positions."""
        network, found = self.network, {}

        def visit(site: str, x: Tensor) -> Tensor:
            for edit in edits:
                x = edit.apply(x) if edit.site == site else x
            if site in sites:
                found[site] = x
            return x

        x = network.tok_embed(ids)
        if self.config.positional_embedding_type == "standard":
            x = x + network.pos(positions)
        for layer, block in enumerate(network.layers):
            x = visit(f"blocks.{layer}.hook_resid_pre", x)
            x = x + self._attention(block.attn, block.ln1(x), positions, attend)
            if not self.config.attn_only:
                x = visit(f"blocks.{layer}.hook_resid_mid", x)
                x = x + block.mlp(block.ln2(x))
            x = visit(f"blocks.{layer}.hook_resid_post", x)
        logits = network.head(visit(self.final_site, network.ln_out(x)))
        return Outputs(logits, {site: found[site] for site in sites})

    def _attention(self, attn: Any, x: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        # Shortformer's positions reach the queries and keys, never the values.
        placed = x + self.network.pos(positions) if self.network.shortformer else x
        q, k, v = (
            y.unflatten(-1, (-1, attn.d_head)) for y in (attn.q(placed), attn.k(placed), attn.v(x))
        )
        if attn.rotary is not None:
            q, k = _rotate(q, attn.rotary, positions), _rotate(k, attn.rotary, positions)
        return attn.o(attend(q, k, v).flatten(-2))


def _attend_in_order(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention, on and to [n, l, h, e]."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


def _rotate(x: Tensor, rotary: Any, positions: Tensor) -> Tensor:
    """Turn adjacent pairs of the first `rotary_dim` coordinates of x [..., h, e]."""
    turned, rest = x[..., : rotary.rotary_dim], x[..., rotary.rotary_dim :]
    quarter_turn = torch.stack((-turned[..., 1::2], turned[..., ::2]), dim=-1).flatten(-2)
    cos, sin = rotary.cos_cached[positions, None], rotary.sin_cached[positions, None]
    return torch.cat([turned * cos + quarter_turn * sin, rest], dim=-1)
