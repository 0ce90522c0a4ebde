"""The first block's input, split into what the tokens give and what the positions give."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from probekit.models.model import PassEnded
from probekit.models.wrapping.stream.summands import Summands
from probekit.models.wrapping.tapped import Tapped
from probekit.models.wrapping.taps import Tap

START = "blocks.0.hook_resid_pre"


def token_embedding(tap: Tap, scale: float = 1.0) -> Summands:
    """Return the tokens' term of the first block's input: what passes `tap`, times `scale`."""

    def compute(model: Tapped, ids: Tensor, seen: Any, _wanted: list[int]) -> list[Tensor]:
        return [scale * model.placement_at(tap).cells(seen, ids)]

    return Summands(("hook_embed",), START, tap, compute)


def position_embedding(tokens: Tap) -> Summands:
    """Return the positions' term: the first block's input with the tokens' embedding at zero."""

    def compute(model: Tapped, ids: Tensor, _seen: None, _wanted: list[int]) -> list[Tensor]:
        start, placement, left = model.taps[START], model.placement_at(tokens), []
        few = ids[:2]

        def keep(value: Any) -> None:
            left.append(model.placement_at(start).cells(value, few)[:1].expand(*ids.shape, -1))
            raise PassEnded

        def clear(value: Any) -> Any:
            return placement.with_cells(value, torch.zeros_like(placement.cells(value, few)))

        with suppress(PassEnded):
            model.call_tapped(model.as_taken(few), [(tokens, clear), (start, keep)])
        return left

    return Summands(("hook_pos_embed",), START, None, compute)


def split_embeddings(start: Tensor, earlier: Mapping[Tap, Tensor]) -> list[Summands] | None:
    """Return the terms of `start`, or None if no earlier tap gives all that tokens change."""
    tolerance = max(1e-4, 8 * torch.finfo(start.dtype).eps)
    start = start.float()
    for tap, tokens in earlier.items():
        for scale in (1.0, math.sqrt(start.shape[-1])) if tokens.shape == start.shape else ():
            rest = start - scale * tokens.float()
            if (rest - rest[:1]).norm() <= tolerance * start.norm() and tokens.ne(tokens[:1]).any():
                has_positions = (rest - rest[:1, :1]).norm() > tolerance * tokens.float().norm()
                positions = [position_embedding(tap)] if has_positions else []
                return [token_embedding(tap, scale), *positions]
    return None
