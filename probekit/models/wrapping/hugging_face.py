"""Hugging Face language models and text encoders.

Dimensions: n sequences, l positions, d model width, v the whole vocabulary.
"""

from __future__ import annotations

import copy
import inspect
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from probekit.errors import ProbekitError
from probekit.models.model import PassEnded
from probekit.models.twins.fresh import initialised_afresh
from probekit.models.wrapping.chunked_scans import mixer_paths, scan_width, short_chunks
from probekit.models.wrapping.stream.search import find_components
from probekit.models.wrapping.survey import survey
from probekit.models.wrapping.tapped import BATCH_ENTRIES, ROOT, Tapped
from probekit.models.wrapping.taps import Tap, Visitor, tensors_in


class HuggingFaceModel(Tapped):
    """A Hugging Face model. Its sites are the stream, the components and the head's input."""

    _large_head = 0  # its twins draw fewer rows too, so narrowing always pays

    def __init__(self, network: Any, context: int | None) -> None:
        config = network.config.get_text_config()
        limits = (context, _longest_input(network, config))
        super().__init__(network, min((n for n in limits if n and n > 1), default=None))
        self.causal = not (is_encoder(config) or type(network).__name__.endswith("ForMaskedLM"))
        takes_cache = "use_cache" in inspect.signature(network.forward).parameters
        self._options = {"return_dict": True} | ({"use_cache": False} if takes_cache else {})
        self._mixer_paths = mixer_paths(network)
        self.tokenizer = network.name_or_path or None
        self.usual_bos = getattr(config, "bos_token_id", None)
        self.name = Path(network.name_or_path).name or self.name
        self.n_embeddings = len(network.get_input_embeddings().weight)
        paths = {id(part): path for path, part in network.named_modules()}
        # An encoder's head guesses the token at its own position, which is no prediction.
        self._output_layer = paths.get(id(network.get_output_embeddings())) if self.causal else None
        taps = {}
        blocks = self._blocks(count_layers(config))
        for layer, block in enumerate(blocks):
            taps[f"blocks.{layer}.hook_resid_pre"] = Tap(block, before=True)
            taps[f"blocks.{layer}.hook_resid_post"] = Tap(block)
        if self._output_layer is not None:
            taps["ln_final.hook_out"] = Tap(self._output_layer, before=True)
        parts = [Tap(path) for path in paths.values() if path not in ("", self._output_layer)]
        outputs = survey(self, [*taps.values(), *parts])[ROOT]
        self.name_sites(taps)
        self.default_sites = tuple(site for site in self.sites if site.endswith("_post"))
        self.output = next((placement for placement in outputs if placement.key == "logits"), None)
        if self.output is not None and self._output_layer is not None:
            self._study_head(self._output_layer)
        else:
            self.output = None
        find_components(self, blocks, getattr(config, "num_attention_heads", None))

    def call(self, ids: Tensor) -> Any:
        # The mask keeps a symbol that is also the padding token from being skipped.
        mask = torch.ones_like(ids)
        with short_chunks(self._mixers(), ids.shape[1]):
            return self.network(input_ids=ids, attention_mask=mask, **self._options)

    def _attention(self, ids: Tensor) -> dict[str, Tensor]:
        patterns: dict[str, Tensor] = {}

        def keep(block: int, returned: Any) -> None:
            for x in tensors_in(returned).values():
                if x.ndim == 4 and x.shape[-2:] == (ids.shape[1],) * 2:
                    patterns[f"blocks.{block}"] = x.to(ids.device)

        paths = self.attention_paths
        visitors: list[Visitor] = [(Tap(paths[block]), partial(keep, block)) for block in paths]
        if paths:  # nothing after the last attention layer is needed
            visitors.append((Tap(paths[max(paths)]), _end_pass))
        eager = copy.copy(self)  # under transformers 4, OPT hands out a pattern only when asked
        eager._options = self._options | {"output_attentions": True}
        network: Any = self.network
        config = network.config.get_text_config()
        implementation = config._attn_implementation
        try:
            config._attn_implementation = "eager"  # the others never form the pattern
            with suppress(PassEnded):
                eager.call_tapped(ids, visitors)
        finally:
            config._attn_implementation = implementation
        return patterns or super()._attention(ids)

    def reinitialised(self, seed: int) -> Self:
        return self._twin(partial(initialised_afresh, self.network), seed)

    def _rows_in_use(self) -> dict[Tensor, list[int]]:
        if self.symbols is None or not self._narrows:
            return {}
        network: Any = self.network
        rows = sorted({*self.symbols, *([] if self.bos is None else [self.bos])})
        tables = (network.get_input_embeddings().weight, network.get_output_embeddings().weight)
        return {table: rows for table in tables if rows[-1] < len(table)}

    def _blocks(self, n_layers: int | None) -> list[str]:
        """Return the path of each block, from the one list that has as many members."""
        lists = [
            path
            for path, part in self.network.named_modules()
            if isinstance(part, nn.ModuleList) and len(part) == n_layers
        ]
        lists = [path for path in lists if not any(path.startswith(f"{p}.") for p in lists)]
        if len(lists) != 1 or not n_layers:
            raise ProbekitError(
                f"{self.name} does not keep its blocks in one list, so probekit cannot find its "
                "residual stream. Put it inside a module of your own, and pass that to wrap() "
                "with sites=."
            )
        return [f"{lists[0]}.{layer}" for layer in range(n_layers)]

    def cells_per_batch(self, length: int, logits: bool = True) -> int:
        within_scans = [max(1, BATCH_ENTRIES // scan_width(mixer)) for mixer in self._mixers()]
        return min([super().cells_per_batch(length, logits), *within_scans])

    def _mixers(self) -> list[Any]:
        return [self.network.get_submodule(path) for path in self._mixer_paths]

    def _study_head(self, path: str) -> None:
        """Count the logits, and find whether a linear head alone makes them."""
        with self.evaluating():
            logits = self._forward(self.trial_ids(), (), ()).logits
        assert logits is not None
        self.n_logits = logits.shape[-1]
        if type(self.network.get_submodule(path)) is nn.Linear:
            self.find_head(path, "ln_final.hook_out")


def _end_pass(_: Any) -> None:
    raise PassEnded


def is_encoder(config: Any) -> bool:
    """Return whether a config is that of a BERT-like model, which looks both ways."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    one_way = ("is_decoder", "is_encoder_decoder", "causal")  # XLM has the last
    can_be_masked = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return can_be_masked and not any(getattr(config, option, False) for option in one_way)


def _longest_input(network: Any, config: Any) -> int | None:
    """Return the context. RoBERTa and its kin number their positions from after the padding id."""
    embeddings = getattr(network.base_model, "embeddings", None)
    padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    size = getattr(config, "max_position_embeddings", None)
    return size if size is None or padding is None else size - padding - 1


def count_layers(config: Any) -> int | None:
    return getattr(config.get_text_config(), "num_hidden_layers", None)
