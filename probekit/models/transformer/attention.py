"""One attention layer, and attention within each sequence of a batch.

Dimensions: n sequences, l positions, h heads, e head width, d model width.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from probekit.models.transformer.config import TransformerConfig
from probekit.models.transformer.prefix_tree import PrefixTree


class Sequences:
    """A batch [n, l] as it stands: the plain counterpart of a `PrefixTree`."""

    def __init__(self, ids: Tensor, causal: bool) -> None:
        self.ids, self.causal = ids, causal
        self.positions = torch.arange(ids.shape[1], device=ids.device)

    @property
    def lag(self) -> Tensor:
        """How far each key lies behind each query. [l, l]"""
        return self.positions[:, None] - self.positions

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, bias: Tensor | None) -> Tensor:
        """Return each head's mix of the values. Queries, keys, values and mix are [n, l, h, e]."""
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        mask = None if bias is None else self._masked(bias)
        return F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=self.causal and mask is None, scale=scale
        ).transpose(1, 2)

    def pattern(self, q: Tensor, k: Tensor, scale: float, bias: Tensor | None) -> Tensor:
        """Return the weights [n, h, l, l] that `attend` uses without ever holding them."""
        scores = torch.einsum("nqhe,nkhe->nhqk", q, k) * scale
        return self._masked(scores if bias is None else scores + bias).softmax(dim=-1)

    def _masked(self, scores: Tensor) -> Tensor:
        return scores.masked_fill(self.lag < 0, -torch.inf) if self.causal else scores


Batch = Sequences | PrefixTree


class Attention(nn.Module):
    """An attention layer, on the normalised stream: [n, l, d], or a prefix tree's [m, d]."""

    def __init__(self, config: TransformerConfig, layer: int) -> None:
        super().__init__()
        self.config, self.window = config, config.window(layer)
        self.scale = 1 / config.score_divisor(layer)
        shared_heads = config.n_key_value_heads or config.n_heads
        self.q = nn.Linear(config.d_model, config.n_heads * config.d_head)
        self.k = nn.Linear(config.d_model, shared_heads * config.d_head)
        self.v = nn.Linear(config.d_model, shared_heads * config.d_head)
        self.o = nn.Linear(config.n_heads * config.d_head, config.d_model)

    def forward(self, x: Tensor, placed: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the layer's output [..., d], and each head's mix of the values [..., h, e].

        The queries and keys come from `placed`, which is `x` but for shortformer's positions.
        """
        q, k = self._queries_and_keys(placed, batch)
        mixed = batch.attend(q, k, self._by_head(self.v(x)), self.scale, self._bias(batch, x.dtype))
        return self.o(mixed.flatten(-2)), mixed

    def pattern(self, placed: Tensor, batch: Sequences) -> Tensor:
        q, k = self._queries_and_keys(placed, batch)
        return batch.pattern(q, k, self.scale, self._bias(batch, q.dtype))

    def head_output(self, mixed: Tensor, head: int) -> Tensor:
        """Return what one head writes to the stream. The output's bias belongs to no head."""
        return F.linear(mixed[..., head, :], self.o.weight.chunk(self.config.n_heads, dim=1)[head])

    def _queries_and_keys(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        q, k = self._by_head(self.q(x)), self._by_head(self.k(x))
        if self.config.positional_embedding_type != "rotary":
            return q, k
        return _rotate(q, batch.positions, self.config), _rotate(k, batch.positions, self.config)

    def _by_head(self, x: Tensor) -> Tensor:
        """Split x into heads [..., h, e], and repeat the keys or values that heads share."""
        x = x.unflatten(-1, (-1, self.config.d_head))
        repeats = self.config.n_heads // x.shape[-2]
        return x if repeats == 1 else x.repeat_interleave(repeats, dim=-2)

    def _bias(self, batch: Batch, dtype: torch.dtype) -> Tensor | None:
        """Return what ALiBi and a local window add to the scores. [..., h or 1, queries, keys]"""
        alibi = self.config.positional_embedding_type == "alibi"
        if self.window is None and not alibi:
            return None
        lag, h = batch.lag.unsqueeze(-3), self.config.n_heads
        bias = torch.zeros_like(lag, dtype=dtype)
        if alibi:  # Press et al. (2022)
            slopes = 2 ** (-8 / h * torch.arange(1, h + 1, dtype=dtype, device=lag.device))
            bias = -slopes[:, None, None] * lag.clamp(min=0)
        return bias if self.window is None else bias.masked_fill(lag >= self.window, -torch.inf)


def _rotate(x: Tensor, positions: Tensor, config: TransformerConfig) -> Tensor:
    """Turn adjacent pairs of the first `rotary_dim` coordinates of x [..., h, e]."""
    width = config.rotary_dim or config.d_head
    pairs = torch.arange(width // 2, dtype=x.dtype, device=x.device).repeat_interleave(2)
    angles = positions[:, None, None] / config.rotary_base ** (2 * pairs / width)
    turned, rest = x[..., :width], x[..., width:]
    quarter_turn = torch.stack((-turned[..., 1::2], turned[..., ::2]), dim=-1).flatten(-2)
    return torch.cat([turned * angles.cos() + quarter_turn * angles.sin(), rest], dim=-1)
