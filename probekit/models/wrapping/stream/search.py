"""Finds a wrapped transformer's blocks and components, from the values of one small pass.

A block's output should be its input plus what its attention and its MLP write. Names and classes
only suggest which submodules those are. The sum decides.
"""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from probekit.errors import ProbekitError
from probekit.models.components import written_before
from probekit.models.wrapping.stream.embeddings import START, split_embeddings, token_embedding
from probekit.models.wrapping.stream.heads import is_linear, multihead_heads, projected_heads
from probekit.models.wrapping.stream.summands import Summands
from probekit.models.wrapping.tapped import Tapped
from probekit.models.wrapping.taps import Tap, close


class BlockTaps(NamedTuple):
    """Where a block's attention and MLP write, and whether its output is the sum of them."""

    path: str | None  # None for attention that no module holds together with its stream
    attention: str
    attn_out: Tap
    mlp_out: Tap | None
    is_sum: bool


def attention_layers(network: nn.Module) -> list[str]:
    """Return the paths of the innermost modules whose class is named as attention."""
    paths = [
        path
        for path, part in network.named_modules()
        if path
        and re.search("Attention|Attn", type(part).__name__)
        and any(map(is_linear, part.modules()))
    ]
    return [path for path in paths if not any(_inside(other, path) for other in paths)]


def ancestors(path: str) -> list[str]:
    """Return the paths of the modules around `path`, the innermost first, without the root."""
    return [path[: dot.start()] for dot in re.finditer(r"\.", path)][::-1]


def find_components(
    model: Tapped, blocks: Sequence[str] | None = None, n_heads: int | None = None
) -> None:
    """Add the sites of the stream and its components to a model that has been surveyed.

    Args:
        model: Its placements cover every submodule's output, and the input of each possible block.
        blocks: Their paths, if they are known.
        n_heads: For attention that is known to lay its heads side by side.
    """
    taps = model.taps
    try:
        search = _Search(model)
        if blocks is None:
            search.add_sites([search.block_around(layer) for layer in search.attentions], n_heads)
        else:
            search.add_sites([search.block_at(path) for path in blocks], n_heads)
        _check_stream(model)
    except ProbekitError as error:  # its other sites can still be read
        model.summands, model.attention_paths = (), {}
        model.name_sites(taps)
        model._not_found = f"The search for components failed. {error}"
        model._not_a_sum = model._not_found


class _Search:
    """The activations of one small pass, and the blocks and components that they show."""

    def __init__(self, model: Tapped) -> None:
        self.model, self.ids = model, model.trial_ids()
        self.modules = dict(model.network.named_modules())
        self.seen: dict[Tap, Tensor] = {}  # in the order of the pass
        self.attentions = attention_layers(model.network)
        if not self.attentions:
            return

        def keep(tap: Tap, value: Any) -> None:
            cells = model.placement_at(tap).cells(value, self.ids)
            self.seen[tap] = cells.to(self.ids.device, copy=True)

        taps = [
            tap for tap, placement in model.placements.items() if tap.path and not placement.stepped
        ]
        with model.evaluating():
            model.call_tapped(model.as_taken(self.ids), [(tap, partial(keep, tap)) for tap in taps])
        self.attentions = [tap.path for tap in self._outputs() if tap.path in self.attentions]

    def block_at(self, path: str) -> BlockTaps | None:
        """Return the module at `path` as a block, if it has one attention layer and one shape."""
        inside = [attention for attention in self.attentions if _inside(attention, path)]
        before, after = self.seen.get(Tap(path, before=True)), self.seen.get(Tap(path))
        if len(inside) != 1 or before is None or after is None or before.shape != after.shape:
            return None
        (attention,) = inside
        if self.seen[Tap(attention)].shape != after.shape:
            return None
        outputs = [tap for tap in self._outputs(path) if self.seen[tap].shape == after.shape]
        own = [tap for tap in outputs if _inside(tap.path, attention) and self._is_linear(tap)]
        others = [tap for tap in outputs if not _inside(f"{tap.path}.", attention)]
        others = [tap for tap in others if not _inside(attention, tap.path)]
        last_linear = [tap for tap in others if self._is_linear(tap)][-1:]
        # Ties go to the earliest. A norm or a scale may follow either layer, as in Gemma 2.
        later = outputs[outputs.index(Tap(attention)) + 1 :]
        attns = [Tap(attention), *own[-1:], *[tap for tap in later if tap in others][:1]]
        # An MLP is whatever else holds matrices: linear layers, or experts in one parameter.
        holders = [name for name, part in self._parts(path, but=attention) if _has_matrix(part)]
        holders = [name for name in holders if name in self.model.called - {path, attention}]
        wholes = [tap for tap in others if any(_inside(f"{name}.", tap.path) for name in holders)]
        # In half precision a small term hides in the rounding, so the likeliest must come first.
        mlps: list[Tap | None] = [*wholes[::-1], *others[::-1]] if holders else []
        errors = {
            (attn, mlp): sum_error(after, [before, *(self.seen[t] for t in (attn, mlp) if t)])
            for attn in attns
            for mlp in [*mlps, None]
            if attn != mlp and (mlp or all(_inside(f"{name}.", attn.path) for name in holders))
        }
        best = min(
            errors, key=lambda pair: max(errors[pair], 0.1), default=None
        )  # less is rounding
        if best is not None and errors[best] <= 1:
            return BlockTaps(path, attention, *best, True)
        # With no sum to go by, attention must at least end in a projection.
        projected = own and torch.equal(self.seen[own[-1]], self.seen[attns[0]])
        if projected or isinstance(self.modules[attention], nn.MultiheadAttention):
            written = attns[0]
        elif self._projects(attns[-1], self.seen[attns[0]]):  # BERT's is the next submodule
            written = attns[-1]
        else:
            return None
        named = [tap for tap in others if tap.path == f"{path}.mlp"]
        mlp = next((tap for tap in named + last_linear if tap != written), None)
        return BlockTaps(path, attention, written, mlp, False)

    def _projects(self, tap: Tap, x: Tensor) -> bool:
        """Return whether the submodule at a tap is a linear layer that was given `x`."""
        layer = self.modules[tap.path]
        if not isinstance(layer, nn.Linear) or layer.in_features != x.shape[-1]:
            return False
        with self.model.evaluating():
            return close(layer.forward(x.to(layer.weight)), self.seen[tap])

    def block_around(self, attention: str) -> BlockTaps | None:
        """Return the block around an attention layer, in a module whose blocks are not known."""
        blocks = [block for path in ancestors(attention) if (block := self.block_at(path))]
        sums = [block for block in blocks if block.is_sum]
        if sums:
            return next((block for block in sums if block.mlp_out), sums[0])
        if not isinstance(self.modules[attention], nn.MultiheadAttention):
            return None  # only the sum shows that its output is a write to the stream
        alone = BlockTaps(None, attention, Tap(attention), None, False)
        return next((block for block in blocks if block.mlp_out), alone)

    def add_sites(self, blocks: Sequence[BlockTaps | None], n_heads: int | None) -> None:
        model, taps = self.model, {}
        found = {index: block for index, block in enumerate(blocks) if block is not None}
        for index, block in found.items():
            hook = f"blocks.{index}.hook_"
            taps[hook + "attn_out"] = block.attn_out
            if block.mlp_out is not None:
                taps[hook + "mlp_out"] = block.mlp_out
            if block.path is not None:
                taps[hook + "resid_pre"] = Tap(block.path, before=True)
                taps[hook + "resid_post"] = Tap(block.path)
        if not found or any(model.taps.get(site, tap) != tap for site, tap in taps.items()):
            return  # those names are the module's own
        model.name_sites(model.taps | taps)
        model.attention_paths = {index: block.attention for index, block in found.items()}
        heads = self._heads(found, n_heads)
        embeddings = self._embeddings()
        model.summands = (*(embeddings or ()), *heads.values())
        if embeddings is None and START in model.taps:
            model.summands += (token_embedding(model.taps[START]),)
        model.name_sites(model.taps)

        gaps = {
            "the attention and MLP": [i for i in range(len(blocks)) if i not in found],
            "the separate heads": [index for index in found if index not in heads],
            "the stream": [index for index, block in found.items() if block.path is None],
            "an MLP": [i for i, block in found.items() if not (block.mlp_out or block.is_sum)],
        }
        missing = [f"{what} of {_blocks(indices)}" for what, indices in gaps.items() if indices]
        if embeddings is None:
            whole = ", so embed is all of the first block's input" if START in model.taps else ""
            missing.append(f"embeddings of tokens and positions that add up{whole}")
        if missing:
            model._not_found = f"In {model.name}, probekit cannot find {'; or '.join(missing)}."

    def _heads(self, blocks: dict[int, BlockTaps], n_heads: int | None) -> dict[int, Summands]:
        """Return the heads of each block in which they add up to what the attention writes."""
        heads = {}
        for index, block in blocks.items():
            attention = self.modules[block.attention]
            linears = [tap for tap in self._outputs(block.attention) if self._is_linear(tap)]
            if self._is_linear(block.attn_out):
                linears.append(block.attn_out)
            if isinstance(attention, nn.MultiheadAttention):
                heads[index] = multihead_heads(index, attention.num_heads, block.attention)
            elif n_heads and linears:
                heads[index] = projected_heads(index, n_heads, linears[-1].path)
        self.model.summands = tuple(heads.values())
        sites = [site for group in heads.values() for site in group.sites]
        try:
            with self.model.evaluating():
                found = self.model._forward(self.ids, sites, ()).activations
        except ProbekitError:  # the weights or the keys are not of the shape that was expected
            return {}
        return {
            index: group
            for index, group in heads.items()
            if sum_error(self.seen[blocks[index].attn_out], [found[s] for s in group.sites]) <= 1
        }

    def _embeddings(self) -> list[Summands] | None:
        start = self.model.taps.get(START)
        if start is None:
            return None
        taps = list(self.seen)
        earlier = [tap for tap in taps[: taps.index(start)] if not tap.before]
        tables = [
            tap
            for tap in earlier
            if self._is_linear(tap) or isinstance(self.modules[tap.path], nn.Embedding)
        ]
        return split_embeddings(self.seen[start], {tap: self.seen[tap] for tap in tables})

    def _outputs(self, within: str = "") -> list[Tap]:
        taps = [tap for tap in self.seen if tap == Tap(tap.path)]
        return [tap for tap in taps if not within or _inside(tap.path, within)]

    def _parts(self, path: str, but: str) -> list[tuple[str, nn.Module]]:
        parts = self.modules[path].named_modules(prefix=path)
        return [(name, part) for name, part in parts if not _inside(name, but)]

    def _is_linear(self, tap: Tap) -> bool:
        return is_linear(self.modules[tap.path])


def _check_stream(model: Tapped) -> None:
    """Record why, if the model's components do not add up to its residual sites."""
    components = model.components
    if not components:
        return
    terms = {site: written_before(components, site) for site in model.taps}
    streams = {site: before for site, before in terms.items() if before is not None}
    with model.evaluating():
        found = model._forward(model.trial_ids(), [*streams, *components.values()], ()).activations
    failed = [
        site
        for site, before in streams.items()
        if sum_error(found[site], [found[term] for term in before.values()]) > 1
    ]
    if failed:
        model._not_a_sum = (
            f"In {model.name}, they do not add up to {failed[0]}. A norm or a scale acts on the "
            "stream itself, as in a post-norm block, or something else writes to it."
        )
    elif not streams:
        model._not_a_sum = f"No submodule of {model.name} takes and returns the stream as a block."


def sum_error(total: Tensor, terms: Sequence[Tensor]) -> float:
    """Return how far [n, l, d] is from the terms' sum plus a vector. Rounding explains up to 1."""
    if any(term.shape != total.shape for term in terms):
        return torch.inf
    rest = total.float() - sum(term.float() for term in terms)
    error = (rest - rest[:, -1].mean(dim=0)).norm(dim=-1) / (total.float().norm(dim=-1) + 1e-30)
    return float(error.max().nan_to_num(torch.inf)) / max(1e-4, 8 * torch.finfo(total.dtype).eps)


def _has_matrix(module: nn.Module) -> bool:
    return is_linear(module) or any(weight.ndim > 1 for weight in module.parameters(recurse=False))


def _inside(path: str, parent: str) -> bool:
    return path.startswith(f"{parent}.")


def _blocks(indices: list[int]) -> str:
    listed = ", ".join(map(str, indices))
    return f"block {listed}" if len(indices) == 1 else f"blocks {listed}"
