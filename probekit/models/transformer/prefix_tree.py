"""Attention over the distinct prefixes of a batch, each computed once.

The prefixes are numbered depth first and cut into chunks. Every ancestor of a prefix then lies in
its own chunk or is an ancestor of that chunk's first prefix, so each chunk has only a few keys.

Dimensions: n sequences, l positions, m distinct prefixes, c prefixes in a chunk, h heads, e head
width.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

_CHUNK = 16


class PrefixTree:
    """Merges what each sequence shares with the one before it. Sorted input shares the most.

    Attributes:
        ids: The last id of each prefix. [m], where m is rounded up to whole chunks.
        positions: The position of that id. [m]
        node: Which prefix each cell of the batch is. [n, l]
        lag: How far each key lies behind each query. [chunks, c, l - 1 + c]
    """

    def __init__(self, ids: Tensor) -> None:
        length = ids.shape[1]
        is_new = torch.ones_like(ids, dtype=torch.bool)
        is_new[1:] = (ids[1:] != ids[:-1]).cumsum(dim=1) > 0
        numbered = is_new.flatten().cumsum(dim=0).view_as(ids) - 1
        self.node = (numbered * is_new).cummax(dim=0).values  # a shared cell takes the one above's

        cells = is_new.nonzero()
        filler = cells[-1:].expand(-len(cells) % _CHUNK, 2)  # the last prefix again
        sequence, self.positions = torch.cat([cells, filler]).T
        self.ids = ids[sequence, self.positions]

        paths = self.node[sequence].view(-1, _CHUNK, length)  # each prefix's way from the root
        own = torch.arange(len(sequence), device=ids.device).view(-1, _CHUNK)
        earlier = paths[:, 0, :-1]
        keys = torch.cat([earlier, own], dim=1)
        key_positions = self.positions[keys][:, None].expand(-1, _CHUNK, -1)
        self.lag = self.positions.view(-1, _CHUNK, 1) - key_positions
        visible = (paths.gather(2, key_positions) == keys[:, None]) & (self.lag >= 0)
        visible[..., : length - 1] &= (earlier < own[:, :1])[:, None]  # the others are among `own`
        self._keys = keys.flatten()
        self._mask = visible[:, None].float().log()  # 0 or -inf

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, bias: Tensor | None) -> Tensor:
        """Let each prefix attend to its ancestors. Queries, keys, values and mix are [m, h, e]."""
        k, v = k.index_select(0, self._keys), v.index_select(0, self._keys)
        q, k, v = (x.unflatten(0, (len(self.lag), -1)).transpose(1, 2) for x in (q, k, v))
        mask = self._mask.to(q.dtype) if bias is None else self._mask.to(q.dtype) + bias
        mixed = F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
        return mixed.transpose(1, 2).flatten(0, 1)
