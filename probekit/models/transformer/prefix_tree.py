"""Attention over the distinct prefixes of a batch, each computed once.

Dimensions: n sequences, l positions, m distinct prefixes, h heads, e head width.
"""

import torch
from torch import Tensor


class PrefixTree:
    """Merges what each sequence shares with the one before it. Sorted input shares the most."""

    def __init__(self, ids: Tensor) -> None:
        is_new = torch.ones_like(ids, dtype=torch.bool)
        is_new[1:] = (ids[1:] != ids[:-1]).cumsum(dim=1) > 0
        sequence, self.positions = is_new.nonzero(as_tuple=True)  # [m]
        self.ids = ids[is_new]  # [m]
        numbered = torch.zeros_like(ids)
        numbered[is_new] = torch.arange(len(sequence), device=ids.device)
        self.node = numbered.cummax(dim=0).values  # [n, l]: a shared cell takes the one above's
        self._path = self.node[sequence].flatten()  # [m * l]: each prefix's way from the root
        # [m, l]: how far behind each prefix's end each position lies
        self.lag = self.positions[:, None] - torch.arange(ids.shape[1], device=ids.device)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, bias: Tensor | None) -> Tensor:
        """Each prefix attends to its own ancestors, on and to [m, h, e]. `bias` is [m, l, h]."""
        keys, values = (x.index_select(0, self._path).unflatten(0, (len(q), -1)) for x in (k, v))
        scores = keys.mul_(q[:, None] * scale).sum(dim=-1)  # [m, l, h]
        if bias is not None:
            scores += bias
        pattern = scores.masked_fill_(self.lag[..., None] < 0, -torch.inf).softmax(dim=1)
        return values.mul_(pattern[..., None]).sum(dim=1)
