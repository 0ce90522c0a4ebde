"""Each attention head's write to the stream: its mixed values times its rows of W_O.

Dimensions: n sequences, l positions, h heads, e head width, d model width.
"""

from functools import partial
from inspect import BoundArguments
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from probekit.models.components import head_site
from probekit.models.wrapping.stream.summands import Summands
from probekit.models.wrapping.tapped import Tapped
from probekit.models.wrapping.taps import Tap


def is_linear(module: nn.Module) -> bool:
    """Return whether a module is a linear layer. Hugging Face's Conv1D is one, transposed."""
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


def projected_heads(block: int, n_heads: int, projection: str) -> Summands:
    """Return the heads of attention that hands them, side by side, to the layer `projection`."""

    def compute(model: Tapped, ids: Tensor, mixed: Tensor, heads: list[int]) -> list[Tensor]:
        layer: Any = model.network.get_submodule(projection)
        weight = layer.weight.T if isinstance(layer, nn.Linear) else layer.weight
        return _written(mixed.reshape(*ids.shape, n_heads, -1), weight, heads)

    return _heads(block, n_heads, Tap(projection, before=True), compute)


def multihead_heads(block: int, n_heads: int, path: str) -> Summands:
    """Return the heads of an `nn.MultiheadAttention`, which are computed again from its input."""
    return _heads(block, n_heads, Tap(path, arguments=True), partial(_multihead_writes, path))


def multihead_pattern(attention: Any, given: BoundArguments) -> Tensor:
    """Return the pattern [n, h, l, l] of one call, by running it again without its hooks."""
    arguments = given.arguments | {"need_weights": True, "average_attn_weights": False}
    return attention.forward(**arguments)[1]


def _multihead_writes(
    path: str, model: Tapped, _ids: Tensor, given: BoundArguments, heads: list[int]
) -> list[Tensor]:
    attention: Any = model.network.get_submodule(path)
    packed, biases = attention.in_proj_weight, attention.in_proj_bias  # queries, keys, values
    weight = attention.v_proj_weight if packed is None else packed.chunk(3)[2]
    x = given.arguments["value"]
    x = x if attention.batch_first else x.transpose(0, 1)
    values = F.linear(x, weight, None if biases is None else biases.chunk(3)[2])
    values = values.unflatten(-1, (attention.num_heads, -1)).transpose(1, 2)  # [n, h, l, e]
    mixed = (multihead_pattern(attention, given) @ values).transpose(1, 2)
    return _written(mixed, attention.out_proj.weight.T, heads)


def _written(mixed: Tensor, weight: Tensor, heads: list[int]) -> list[Tensor]:
    """Return each head's write, from mixed values [n, l, h, e] and a projection [h * e, d]."""
    by_head = weight.unflatten(0, mixed.shape[2:])
    return [mixed[:, :, head] @ by_head[head] for head in heads]


def _heads(block: int, n_heads: int, tap: Tap, compute: Any) -> Summands:
    sites = tuple(head_site(block, head) for head in range(n_heads))
    return Summands(sites, f"blocks.{block}.hook_attn_out", tap, compute)
