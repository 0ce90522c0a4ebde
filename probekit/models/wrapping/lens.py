"""Live transformer-lens models, under the site names of probekit's own transformer.

They are read at their public hook points, with torch hooks that last for one call. No option of
theirs is switched on: a head's output comes from `hook_z` and `W_O`, without `use_attn_result`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from probekit.errors import ProbekitError
from probekit.models.components import head_site, short_names, written_before
from probekit.models.model import Edit, Outputs
from probekit.models.wrapping.tapped import ROOT, Tapped
from probekit.models.wrapping.taps import Tap, Visitor

_FINAL_SITE = "ln_final.hook_out"


def is_instance(module: nn.Module, library: str, name: str) -> bool:
    """`isinstance`, without the seconds that importing the class would take."""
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
        self._heads = {
            head_site(block, head): (block, head)
            for block in range(config.n_layers)
            if f"blocks.{block}.attn.hook_z" in self._points
            for head in range(config.n_heads)
        }
        taps = _native_taps(module) if self._is_native else self._hook_taps()
        parts = [Tap(path) for path, _ in module.named_modules() if path]
        self.output = self.survey([*taps.values(), *parts])[ROOT][0]
        # Except in a HookedTransformer, a change to the middle would reach only the MLP's input.
        middles = [site for site in taps if site.endswith("_mid") and not self._is_hooked]
        self.name_sites(taps, read_only=middles)
        self.default_sites = tuple(site for site in self.sites if site.endswith("_post"))
        self.n_logits = config.d_vocab_out if config.d_vocab_out > 0 else config.d_vocab
        self.find_head("head" if self._is_native else "unembed", _FINAL_SITE)
        if self._is_native:
            self._not_found = "A NativeModel has no hook points. Pass its TransformerBridge."
            return
        with self.evaluating():
            self._check_heads()
            self._check_stream()

    def to_transformer_lens(self) -> Any:
        return super().to_transformer_lens() if self._is_native else self.network

    def _hook_taps(self) -> dict[str, Tap]:
        """In the order of a pass. Each head's tap is its block's `hook_z`."""
        points = self._points | {
            site: self._points[f"blocks.{block}.attn.hook_z"]
            for site, (block, _) in self._heads.items()
        }
        if self._is_hooked:
            points[_FINAL_SITE] = Tap("unembed", before=True)
        sites = ["hook_embed"]
        if self.network.cfg.positional_embedding_type != "shortformer":  # never in the stream
            sites.append("hook_pos_embed")
        for block in range(self.network.cfg.n_layers):
            hook = f"blocks.{block}.hook_"
            sites += [hook + "resid_pre", *self._heads_of(block)]
            sites += [hook + name for name in ("attn_out", "resid_mid", "mlp_out", "resid_post")]
        return {site: points[site] for site in (*sites, _FINAL_SITE) if site in points}

    def _heads_of(self, block: int) -> list[str]:
        return [site for site, (owner, _) in self._heads.items() if owner == block]

    def _run(
        self,
        ids: Tensor,
        sites: Sequence[str],
        edits: Sequence[Edit],
        afterwards: Sequence[Visitor],
    ) -> Outputs:
        """What an edit changes in a head's output is added to its attention layer's output."""
        found: dict[str, Tensor] = {}
        changes: dict[str, Tensor] = {}

        def visit(site: str, z: Tensor) -> None:
            block, head = self._heads[site]
            w_o = self.network.blocks[block].attn.W_O  # [heads, d_head, d_model]
            mixed = z.reshape(*ids.shape, *w_o.shape[:2])[:, :, head]
            found[site] = written = (mixed.to(w_o) @ w_o[head]).to(ids.device)
            for edit in edits:
                if edit.site == site:
                    found[site] = edit.apply(found[site])
                    changes[site] = found[site] - written

        def passed_on(site: str) -> Edit:
            return Edit(f"blocks.{self._heads[site][0]}.hook_attn_out", lambda x: x + changes[site])

        edited = [site for site in self._heads if any(edit.site == site for edit in edits)]
        heads = [site for site in self._heads if site in sites or site in edited]
        logits, others = super()._run(
            ids,
            [site for site in sites if site not in heads],
            [*map(passed_on, edited), *(edit for edit in edits if edit.site not in heads)],
            [*afterwards, *((self.taps[site], partial(visit, site)) for site in heads)],
        )
        found |= others
        return Outputs(logits, {site: found[site] for site in sites})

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

    def _check_heads(self) -> None:
        """Keep a block's heads only if they add up to its attention's output."""
        unsplit = []
        for block in range(self.network.cfg.n_layers):
            heads, output = self._heads_of(block), f"blocks.{block}.hook_attn_out"
            if not (heads and {*heads, output} <= {*self.sites} and self._adds_up(heads, output)):
                self._drop(heads)
                unsplit += [f"blocks.{block}"] if output in self.sites else []
        if unsplit:
            self._not_found = (
                f"The heads of {', '.join(unsplit)} are not offered, since they do not add up to "
                "the attention's output. A norm, a gate or a hook may come between."
            )

    def _adds_up(self, heads: list[str], output: str) -> bool:
        try:
            found = self._forward(self.trial_ids(), [*heads, output], ()).activations
        except ProbekitError:  # its W_O is missing, or does not fit its hook_z
            return False
        return _is_sum(found[output], [found[head] for head in heads])

    def _drop(self, heads: list[str]) -> None:
        self._heads = {site: place for site, place in self._heads.items() if site not in heads}
        read_only = [site for site in self.sites if site not in self.editable_sites]
        self.name_sites({s: tap for s, tap in self.taps.items() if s not in heads}, read_only)

    def _check_stream(self) -> None:
        """Find whether the components add up to the stream, and whether edits to them reach it."""
        parts = [site for site in short_names(self.sites).values() if site not in self._heads]
        streams = [site for site in self.sites if written_before({}, site) is not None]

        def holds(edits: list[Edit]) -> bool:
            found = self._forward(self.trial_ids(), [*parts, *streams], edits).activations
            before = {site: written_before({p: p for p in parts}, site) or {} for site in streams}
            return all(_is_sum(found[site], [found[p] for p in before[site]]) for site in streams)

        if not holds([]):
            self._not_a_sum = (
                f"The stream of {self.name} is not the sum of its components. A norm, a scale or "
                "a hook may come between."
            )
        elif not holds([Edit(part, torch.neg, 1) for part in parts]):
            fixed = {*parts, *self._heads}
            self.editable_sites = tuple(s for s in self.editable_sites if s not in fixed)


def _is_sum(total: Tensor, parts: list[Tensor]) -> bool:
    """Whether activations [n, l, d] are the sum of others and of one vector, up to rounding."""
    if any(part.shape != total.shape for part in parts):
        return False
    rest = total.float() - sum(part.float() for part in parts)
    error = (rest - rest[:, -1].mean(dim=0)).norm(dim=-1)
    tolerance = max(1e-4, 8 * torch.finfo(total.dtype).eps)
    return bool((error <= tolerance * total.float().norm(dim=-1)).all())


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
