"""The built-in transformer's modules.

Stored checkpoints depend on the names of the parameters, and resume files, initial weights and
untrained twins on their order too.
"""

import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from probekit.models.components import head_site
from probekit.models.transformer.attention import Attention, Batch, Sequences
from probekit.models.transformer.config import TransformerConfig

FINAL_SITE = "ln_final.hook_out"

# Sees the activations at a site, and returns those that the pass goes on with.
Visit = Callable[[str, Tensor], Tensor]


def _solu(x: Tensor) -> Tensor:
    return x * x.softmax(dim=-1)


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "solu": _solu,
    "solu_ln": _solu,
}


class Network(nn.Module):
    """Takes ids [n, l] to logits [n, l, d_vocab_out]."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.tok_embed = nn.Embedding(config.d_vocab, config.d_model)
        if config.learns_positions:
            self.pos = nn.Embedding(config.n_ctx, config.d_model)
        self.layers = nn.ModuleList(Block(config, layer) for layer in range(config.n_layers))
        self.ln_out = _norm(config, config.final_rms)
        self.head = nn.Linear(config.d_model, config.d_vocab_out)

    @torch.no_grad()
    def initialise(self, seed: int) -> None:
        """Draw normal weights of scale 0.8/√d_model, and set the biases to zero.

        As in GPT-2, the matrices that write to the stream are smaller by √(2 n_layers).
        """
        generator = torch.Generator().manual_seed(seed)
        usual = 0.8 / math.sqrt(self.config.d_model)
        writing = usual * (1 / math.sqrt(2 * self.config.n_layers))
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                scale = writing if name.endswith((".o", ".fc_out", ".out")) else usual
                # Drawn alike whatever torch's default type and device are.
                drawn = torch.empty_like(module.weight, dtype=torch.float32, device="cpu")
                module.weight.copy_(drawn.normal_(0, scale, generator=generator))
            if isinstance(module, nn.Linear) and module.bias is not None:
                module.bias.zero_()

    def sites(self) -> list[str]:
        """Return every site, in the order that a pass visits them."""
        config, sites = self.config, ["hook_embed"]
        if config.positional_embedding_type == "standard":
            sites.append("hook_pos_embed")
        for layer in range(config.n_layers):
            after = ["attn_out", "resid_mid", "mlp_out", "resid_post"]
            if config.attn_only or config.parallel_attn_mlp:
                after.remove("resid_mid")
            if config.attn_only:
                after.remove("mlp_out")
            sites.append(f"blocks.{layer}.hook_resid_pre")
            sites += [head_site(layer, head) for head in range(config.n_heads)]
            sites += [f"blocks.{layer}.hook_{name}" for name in after]
        return [*sites, FINAL_SITE]

    def forward(self, ids: Tensor) -> Tensor:
        return self.visited(self.sequences(ids), lambda _site, x: x, ())

    def sequences(self, ids: Tensor) -> Sequences:
        return Sequences(ids, self.config.attention_dir == "causal")

    def visited(self, batch: Batch, visit: Visit, wanted: Collection[str]) -> Tensor:
        """Return the logits of a pass that calls `visit` at each site but the unwanted heads."""
        x = visit("hook_embed", self.tok_embed(batch.ids))
        if self.config.positional_embedding_type == "standard":
            x = x + visit("hook_pos_embed", self.pos(batch.positions).expand_as(x))
        shortformer = self._shortformer(batch)
        for block in self.layers:
            x = block(x, shortformer, batch, visit, wanted)
        return self.head(visit(FINAL_SITE, self.ln_out(x)))

    def patterns(self, ids: Tensor) -> dict[str, Tensor]:
        """Return each block's attention pattern. [n, heads, l, l]"""
        batch = self.sequences(ids)
        patterns: dict[str, Tensor] = {}
        shortformer = self._shortformer(batch)

        def visit(site: str, x: Tensor) -> Tensor:
            if site.endswith(".hook_resid_pre"):
                block: Any = self.layers[len(patterns)]
                patterns[block.name] = block.attn.pattern(_placed(block.ln1(x), shortformer), batch)
            return x

        self.visited(batch, visit, ())
        return patterns

    def _shortformer(self, batch: Batch) -> Tensor | None:
        """Return Shortformer's positions, which join queries and keys but never the stream."""
        is_shortformer = self.config.positional_embedding_type == "shortformer"
        return self.pos(batch.positions) if is_shortformer else None


class Block(nn.Module):
    """One pre-norm block: attention and then an MLP, each added to the residual stream."""

    def __init__(self, config: TransformerConfig, layer: int) -> None:
        super().__init__()
        self.config, self.name = config, f"blocks.{layer}"
        self.head_sites = [head_site(layer, head) for head in range(config.n_heads)]
        self.ln1 = _norm(config)
        self.attn = Attention(config, layer)
        if not config.attn_only:
            self.ln2 = _norm(config)
            self.mlp = GatedMLP(config) if config.gated_mlp else MLP(config)

    def forward(
        self,
        x: Tensor,
        shortformer: Tensor | None,
        batch: Batch,
        visit: Visit,
        wanted: Collection[str],
    ) -> Tensor:
        hook = f"{self.name}.hook_"
        mlp_input = x = visit(hook + "resid_pre", x)
        normed = self.ln1(x)
        attended, mixed = self.attn(normed, _placed(normed, shortformer), batch)
        for head, site in enumerate(self.head_sites):
            if site in wanted:
                written = self.attn.head_output(mixed, head)
                if (edited := visit(site, written)) is not written:
                    attended = attended + (edited - written)
        x = x + visit(hook + "attn_out", attended)
        if not self.config.attn_only:
            if not self.config.parallel_attn_mlp:
                mlp_input = x = visit(hook + "resid_mid", x)
            x = x + visit(hook + "mlp_out", self.mlp(self.ln2(mlp_input)))
        return visit(hook + "resid_post", x)


class MLP(nn.Module):
    """Two linear layers with an activation between them."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.activation = _ACTIVATIONS[config.act_fn]
        self.fc_in = nn.Linear(config.d_model, config.d_mlp)
        self.fc_out = nn.Linear(config.d_mlp, config.d_model)
        self.ln = nn.LayerNorm(config.d_mlp, config.eps) if config.act_fn == "solu_ln" else None

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.fc_in(x)
        # In place, the widest tensor stays in the cache. That pays on a prefix tree's [m, d] alone,
        # and would overwrite what a user's hook had kept.
        is_hooked = self.fc_in._forward_hooks or self.fc_in._backward_hooks
        in_place = self.activation is F.relu and x.ndim == 2 and not is_hooked
        hidden = hidden.relu_() if in_place else self.activation(hidden)
        return self.fc_out(hidden if self.ln is None else self.ln(hidden))


class GatedMLP(nn.Module):
    """An MLP whose hidden layer is activation(gate(x)) * in(x)."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.activation = _ACTIVATIONS[config.act_fn]
        self.gate = nn.Linear(config.d_model, config.d_mlp, bias=False)
        self.add_module("in", nn.Linear(config.d_model, config.d_mlp, bias=False))  # a keyword
        self.out = nn.Linear(config.d_mlp, config.d_model)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.activation(self.gate(x)) * getattr(self, "in")(x))


def _norm(config: TransformerConfig, rms: bool = False) -> nn.Module:
    kind = config.normalization_type
    if kind is None:
        return nn.Identity()
    norm = nn.RMSNorm if rms or kind.startswith("RMS") else nn.LayerNorm
    return norm(config.d_model, config.eps, elementwise_affine=not kind.endswith("Pre"))


def _placed(x: Tensor, shortformer: Tensor | None) -> Tensor:
    return x if shortformer is None else x + shortformer
