"""Live transformer-lens models, under the site names of probekit's own transformer.

They are read at their public hook points, with torch hooks that last for one call. No option of
theirs is switched on: a head's output comes from `hook_z` and `W_O`, without `use_attn_result`.
"""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from probekit.errors import ProbekitError
from probekit.models.components import head_site, short_names, written_before
from probekit.models.edit import Edit
from probekit.models.model import Model
from probekit.models.torch_state import seeded
from probekit.models.wrapping.stream.search import sum_error
from probekit.models.wrapping.stream.summands import Summands
from probekit.models.wrapping.survey import survey
from probekit.models.wrapping.tapped import ROOT, Tapped
from probekit.models.wrapping.taps import Tap

_FINAL_SITE = "ln_final.hook_out"


def is_instance(module: nn.Module, library: str, name: str) -> bool:
    """Test a module's class by name, since importing its library would take seconds."""
    classes = type(module).__mro__
    return any(c.__name__ == name and c.__module__.startswith(f"{library}.") for c in classes)


def is_lens_model(module: nn.Module) -> bool:
    names = ("HookedTransformer", "TransformerBridge", "NativeModel")
    return any(is_instance(module, "transformer_lens", name) for name in names)


class LensModel(Tapped):
    """A `HookedTransformer`, a `TransformerBridge` or a `NativeModel`. Its own hooks still run."""

    network: Any

    def __init__(self, module: Any, context: int | None) -> None:
        config = module.cfg
        super().__init__(module, min(context or config.n_ctx, config.n_ctx))
        self.n_embeddings = config.d_vocab
        self.tokenizer = getattr(module, "tokenizer", None)
        self._is_hooked = is_instance(module, "transformer_lens", "HookedTransformer")
        self._is_native = is_instance(module, "transformer_lens", "NativeModel")
        self._points = {} if self._is_native else _hook_points(module)
        taps = _native_taps(module) if self._is_native else self._hook_taps()
        parts = [Tap(path) for path, _ in module.named_modules() if path]
        self.output = survey(self, [*taps.values(), *parts])[ROOT][0]
        # Except in a HookedTransformer, a change to the middle would reach only the MLP's input.
        middles = [site for site in taps if site.endswith("_mid") and not self._is_hooked]
        self.name_sites(taps, read_only=middles)
        outputs = tuple(site for site in self.sites if site.endswith("_post"))
        self.default_sites = outputs or self.sites[-1:]  # it may have no blocks
        self.n_logits = config.d_vocab_out if config.d_vocab_out > 0 else config.d_vocab
        self._output_layer = "head" if self._is_native else "unembed"
        self.find_head(self._output_layer, _FINAL_SITE)
        if self._is_native:
            self._not_found = "A NativeModel has no hook points. Pass its TransformerBridge."
            return
        with self.evaluating():
            self._add_heads(middles)
            self._check_stream()
        unused = ("pos_embed", "mlp_out") if config.attn_only else ("pos_embed",)
        unseen = short_names(s for s in taps if s not in self.sites and not s.endswith(unused))
        if unseen and self._not_a_sum:
            self._not_found = (
                f"{self.name} has hook points that probekit cannot read: {', '.join(unseen)}. "
                f"Pass the Hugging Face model without a bridge. {self._not_found or ''}"
            ).strip()

    def call(self, ids: Tensor) -> Any:
        if self._is_hooked and getattr(self.network.tokenizer, "padding_side", None) == "left":
            # Without a mask, it would skip leading symbols that are also the padding token.
            return self.network(ids, attention_mask=torch.ones_like(ids))
        return self.network(ids)

    def to_transformer_lens(self) -> Any:
        return super().to_transformer_lens() if self._is_native else self.network

    def untrained(self, seed: int) -> Model:
        twin = super().untrained(seed)
        # A bridge keeps this bias in a buffer, and loads or folds trained values into it.
        bias = getattr(getattr(twin.network, str(self._output_layer), None), "b_U", None)
        if bias is not None and not isinstance(bias, nn.Parameter):
            with seeded(int(seed) % 2**63):
                bias.copy_(bias[torch.randperm(len(bias), device="cpu")])
        return twin

    def _submodules(self) -> dict[str, Tap]:
        return super()._submodules() | self._points  # a bridge's hook names are mostly aliases

    def _hook_taps(self) -> dict[str, Tap]:
        points = dict(self._points)
        if self._is_hooked:
            points[_FINAL_SITE] = Tap("unembed", before=True)
        sites = ["hook_embed"]
        if self.network.cfg.positional_embedding_type != "shortformer":  # never in the stream
            sites.append("hook_pos_embed")
        for block in range(self.network.cfg.n_layers):
            names = ("resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post")
            sites += [f"blocks.{block}.hook_{name}" for name in names]
        return {site: points[site] for site in (*sites, _FINAL_SITE) if site in points}

    def _attention(self, ids: Tensor) -> dict[str, Tensor]:
        patterns: dict[str, Tensor] = {}

        def keep(block: str, pattern: Tensor) -> None:
            if pattern.ndim == 4 and pattern.shape[-2:] == (ids.shape[1],) * 2:
                patterns[block] = pattern.to(ids.device, copy=True)

        taps = {
            f"blocks.{block}": self._points.get(f"blocks.{block}.attn.hook_pattern")
            for block in range(self.network.cfg.n_layers)
        }
        self.call_tapped(ids, [(tap, partial(keep, block)) for block, tap in taps.items() if tap])
        if not patterns:
            raise ProbekitError(
                f"{self.name} shows no pattern at attn.hook_pattern. Pass a HookedTransformer, or "
                "a TransformerBridge with eager attention."
            )
        return patterns

    def _unembedding(self) -> tuple[Tensor, Tensor] | None:
        if self._is_hooked and self.head is not None:
            return self.network.W_U.T, self.network.b_U
        return super()._unembedding()

    def _add_heads(self, read_only: list[str]) -> None:
        """Offer a block's heads only if they add up to its attention's output."""
        config, kept, unsplit = self.network.cfg, [], []
        for block in range(config.n_layers):
            total = f"blocks.{block}.hook_attn_out"
            if total not in self.sites:
                continue
            sites = tuple(head_site(block, head) for head in range(config.n_heads))
            tap = self._points.get(f"blocks.{block}.attn.hook_z")
            heads = Summands(sites, total, tap, partial(_head_outputs, block))
            if tap is not None and self._adds_up(heads):
                kept.append(heads)
            else:
                unsplit.append(f"blocks.{block}")
        self.summands = tuple(kept)
        self.name_sites(self.taps, read_only)
        if unsplit:
            self._not_found = (
                f"The heads of {', '.join(unsplit)} are not offered, since they do not add up to "
                "the attention's output. A norm, a gate or a hook may come between."
            )

    def _adds_up(self, heads: Summands) -> bool:
        trial = copy.copy(self)
        trial.summands = (heads,)
        try:
            found = trial._forward(self.trial_ids(), [*heads.sites, heads.total], ()).activations
        except ProbekitError:  # its W_O is missing, or does not fit its hook_z
            return False
        return sum_error(found[heads.total], [found[site] for site in heads.sites]) <= 1

    def _check_stream(self) -> None:
        """Find whether the components add up to the stream, and whether edits to them reach it."""
        parts = [site for site in short_names(self.sites).values() if site in self.taps]
        streams = [site for site in self.sites if written_before({}, site) is not None]

        def holds(edits: list[Edit]) -> bool:
            found = self._forward(self.trial_ids(), [*parts, *streams], edits).activations
            before = {site: written_before({p: p for p in parts}, site) or {} for site in streams}
            return all(sum_error(found[s], [found[p] for p in before[s]]) <= 1 for s in streams)

        if not holds([]):
            self._not_a_sum = (
                f"The stream of {self.name} is not the sum of its components. A norm, a scale or "
                "a hook may come between."
            )
        elif not holds([Edit(part, torch.neg, 1) for part in parts]):
            fixed = short_names(self.sites).values()
            self.editable_sites = tuple(s for s in self.editable_sites if s not in fixed)


def _head_outputs(
    block: int, model: LensModel, ids: Tensor, z: Tensor, heads: list[int]
) -> list[Tensor]:
    w_o = model.network.blocks[block].attn.W_O  # [heads, d_head, d_model]
    mixed = z.reshape(*ids.shape, *w_o.shape[:2]).to(w_o)
    return [mixed[:, :, head] @ w_o[head] for head in heads]


def _hook_points(model: Any) -> dict[str, Tap]:
    paths = {id(part): path for path, part in model.named_modules()}
    points = model.hook_dict.items()
    return {name: Tap(paths[id(point)]) for name, point in points if id(point) in paths}


def _native_taps(model: Any) -> dict[str, Tap]:
    taps = {}
    for layer in range(len(model.layers)):
        site, block = f"blocks.{layer}.hook_resid_", f"layers.{layer}"
        taps[site + "pre"] = Tap(block, before=True)
        if not model.cfg.attn_only:
            taps[site + "mid"] = Tap(f"{block}.ln2", before=True)
        taps[site + "post"] = Tap(block)
    return taps | {_FINAL_SITE: Tap("ln_out")}
