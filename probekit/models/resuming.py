"""How each kind of network goes on from its memory.

Each function takes the network's own ids [n, l], of which the first `start` have been read and left
the memory `parts`. It returns the outputs at the other ids, and the memory after them all. An
edit's positions count from `start`.

Dimensions: n sequences, l ids, h heads, e head width.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from probekit.models.edit import Edit
from probekit.models.model import Model, Outputs
from probekit.models.recurrent.adapter import Recurrent, Walk
from probekit.models.recurrent.layer import Carry, flat_state, state_like
from probekit.models.transformer.adapter import Transformer
from probekit.models.transformer.attention import Sequences
from probekit.models.wrapping.hugging_face import HuggingFaceModel
from probekit.models.wrapping.lens import LensModel
from probekit.models.wrapping.taps import Tap, tapping

CACHE, STATE = "cache", "state"
Parts = Sequence[Tensor]
Resume = Callable[
    [Any, Tensor, int, Parts, Sequence[str], Sequence[Edit], bool], tuple[Outputs, Parts]
]


def way_to_resume(model: Model) -> tuple[str, Resume] | None:
    """Return the name of a model's memory and the function for it, or None if it shows none."""
    if not model.causal:
        return None
    if isinstance(model, Recurrent):
        return STATE, _recurrent
    if isinstance(model, Transformer):
        return CACHE, _built_in
    if isinstance(model, LensModel) and _key_and_value_taps(model):
        return CACHE, _lens
    is_hugging_face = isinstance(model, HuggingFaceModel)
    if is_hugging_face and "past_key_values" in inspect.signature(model.network.forward).parameters:
        return CACHE, _hugging_face
    return None


class _Continued(Sequences):
    """Ids that attend to a cache as well as to each other. The blocks must run in order."""

    def __init__(self, ids: Tensor, start: int, earlier: Parts) -> None:
        super().__init__(ids[:, start:], causal=True)
        self.key_positions = torch.arange(ids.shape[1], device=ids.device)
        self.positions = self.key_positions[start:]
        self.earlier = earlier
        self.parts: list[Tensor] = []

    @property
    def lag(self) -> Tensor:
        return self.positions[:, None] - self.key_positions

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, bias: Tensor | None) -> Tensor:
        for new in (k, v):  # each [n, l, h, e]
            index = len(self.parts)
            self.parts.append(torch.cat([self.earlier[index], new], 1) if self.earlier else new)
        mask = self.lag >= 0 if bias is None else self._masked(bias)
        q, k, v = (x.transpose(1, 2) for x in (q, *self.parts[-2:]))
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale).transpose(1, 2)


def _built_in(
    model: Transformer,
    ids: Tensor,
    start: int,
    parts: Parts,
    sites: Sequence[str],
    edits: Sequence[Edit],
    logits: bool,
) -> tuple[Outputs, Parts]:
    batch = _Continued(ids, start, parts)
    return model._pass(batch, sites, edits, logits, model._output_ids()), batch.parts


def _hugging_face(
    model: HuggingFaceModel,
    ids: Tensor,
    start: int,
    parts: Parts,
    sites: Sequence[str],
    edits: Sequence[Edit],
    logits: bool,
) -> tuple[Outputs, Parts]:
    from transformers import DynamicCache

    cache = DynamicCache()  # without the config, it keeps what a sliding window has passed
    for block, (keys, values) in enumerate(zip(parts[::2], parts[1::2], strict=True)):
        cache.update(keys.transpose(1, 2), values.transpose(1, 2), block)
    options = {"past_key_values": cache, "use_cache": True, "attention_mask": torch.ones_like(ids)}
    with model.network.register_forward_pre_hook(
        lambda _network, args, given: (args, given | options), with_kwargs=True
    ):
        outputs = model._outputs(ids[:, start:], sites, edits, logits)
    layers: Any = cache.layers
    kept = [x for layer in layers if layer.keys is not None for x in (layer.keys, layer.values)]
    return outputs, [x.transpose(1, 2) for x in kept]


def _lens(
    model: LensModel,
    ids: Tensor,
    start: int,
    parts: Parts,
    sites: Sequence[str],
    edits: Sequence[Edit],
    logits: bool,
) -> tuple[Outputs, Parts]:
    """Read the prefix again, and put the memory in place of its keys and values."""
    taps, found = _key_and_value_taps(model), {}

    def visit(index: int, x: Tensor) -> Tensor:
        found[index] = torch.cat([parts[index], x[:, start:]], dim=1) if parts else x
        return found[index].clone()  # the network may go on to change it in place

    with tapping(model.network, [(tap, partial(visit, index)) for index, tap in enumerate(taps)]):
        outputs = model._outputs(ids, sites, [edit.shifted(start) for edit in edits], logits)
    return outputs, [found[index] for index in sorted(found)]


def _key_and_value_taps(model: LensModel) -> list[Tap]:
    """Return where each block's keys and values are computed, or nothing if any is hidden."""
    blocks = range(model.network.cfg.n_layers)
    if model._is_native:
        return [Tap(f"layers.{block}.attn.{part}") for block in blocks for part in "kv"]
    names = [f"blocks.{block}.attn.hook_{part}" for block in blocks for part in "kv"]
    return [model._points[name] for name in names] if model._points.keys() >= set(names) else []


def _recurrent(
    model: Recurrent,
    ids: Tensor,
    start: int,
    parts: Parts,
    sites: Sequence[str],
    edits: Sequence[Edit],
    logits: bool,
) -> tuple[Outputs, Parts]:
    walk, network = Walk(model, sites, edits), model.network
    for block, (state, recent) in enumerate(zip(parts[::2], parts[1::2], strict=True)):
        shaped = network.layers[block].initial(network.embed(ids.T[:1]))
        walk.carries[block] = Carry(state_like(shaped, state[:, 0]), recent[:, 0].transpose(0, 1))
    scores, found = walk.along(ids[:, start:])
    assert scores is not None
    kept = [
        part[:, None]
        for state, recent in filter(None, walk.carries)
        for part in (flat_state(state), recent.transpose(0, 1))
    ]
    return Outputs(scores[..., model._output_ids() or slice(None)], found), kept
