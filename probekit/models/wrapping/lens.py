"""Live transformer-lens 4 models, under the site names of probekit's own transformer."""

from typing import Any

from torch import nn

from probekit.models.wrapping.tapped import ROOT, Tapped
from probekit.models.wrapping.taps import Tap


def is_instance(module: nn.Module, library: str, name: str) -> bool:
    """`isinstance`, without the seconds that importing the class would take."""
    classes = type(module).__mro__
    return any(c.__name__ == name and c.__module__.startswith(f"{library}.") for c in classes)


def is_lens_model(module: nn.Module) -> bool:
    names = ("TransformerBridge", "NativeModel")
    return any(is_instance(module, "transformer_lens", name) for name in names)


class LensModel(Tapped):
    """A `TransformerBridge` or a `NativeModel`. The user's own hooks on it still run."""

    def __init__(self, module: Any, context: int | None) -> None:
        config = module.cfg
        super().__init__(module, min(context or config.n_ctx, config.n_ctx))
        self.n_embeddings = config.d_vocab
        self.tokenizer = getattr(module, "tokenizer", None)
        native = is_instance(module, "transformer_lens", "NativeModel")
        taps = _native_taps(module) if native else _bridge_taps(module)
        parts = [Tap(path) for path, _ in module.named_modules() if path]
        self.output = self.survey([*taps.values(), *parts])[ROOT][0]
        # A change to the middle of the stream would reach only the MLP's input.
        self.name_sites(taps, read_only=[site for site in taps if site.endswith("_mid")])
        self.default_sites = tuple(site for site in self.sites if site.endswith("_post"))
        self.n_logits = config.d_vocab_out if config.d_vocab_out > 0 else config.d_vocab
        self.find_head("head" if native else "unembed", "ln_final.hook_out")


def _native_taps(model: Any) -> dict[str, Tap]:
    taps = {}
    for layer in range(len(model.layers)):
        site, block = f"blocks.{layer}.hook_resid_", f"layers.{layer}"
        taps[site + "pre"] = Tap(block, before=True)
        if not model.cfg.attn_only:
            taps[site + "mid"] = Tap(f"{block}.ln2", before=True)
        taps[site + "post"] = Tap(block)
    return taps | {"ln_final.hook_out": Tap("ln_out")}


def _bridge_taps(bridge: Any) -> dict[str, Tap]:
    paths = {id(part): path for path, part in bridge.named_modules()}
    points = bridge.hook_dict
    layers, stages = range(len(bridge.blocks)), ("pre", "mid", "post")
    sites = [f"blocks.{layer}.hook_resid_{stage}" for layer in layers for stage in stages]
    sites.append("ln_final.hook_out")
    return {site: Tap(paths[id(points[site])]) for site in sites if id(points.get(site)) in paths}
