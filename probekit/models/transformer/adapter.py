"""The built-in transformer as a `Model`. A prefix that many sequences share is computed once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from probekit.data.rows import RowBatch
from probekit.models.edit import Edit
from probekit.models.model import LARGE_HEAD, Model, Outputs, PassEnded
from probekit.models.torch_state import isolated, rounds_float32, seeded
from probekit.models.transformer.attention import Batch
from probekit.models.transformer.config import TransformerConfig
from probekit.models.transformer.export import to_transformer_lens
from probekit.models.transformer.network import FINAL_SITE, Network
from probekit.models.transformer.prefix_tree import PrefixTree
from probekit.models.vocabulary import vocabulary_sizes
from probekit.processes.process import Process

_MAX_TREE_LENGTH = 32  # longer sequences share too small a part of their length


def transformer(process: Process | int, seed: int = 0, **options: Any) -> Transformer:
    """Return a fresh transformer: by default that of Shai et al. (2024), with four heads.

    Args:
        process: Sets the vocabulary. To train on your own sequences, give its size instead.
        seed: Sets the initial weights.
        **options: Under transformer-lens's names: `n_ctx` (10), `n_layers` (4), `d_model` (64),
            `n_heads` (4), `d_head` (8), `d_mlp` (256), `act_fn` ("relu"), `attn_only`,
            `normalization_type` ("LN"), `positional_embedding_type` ("standard"), and the others
            that the page on models lists.
    """
    d_vocab, d_vocab_out = vocabulary_sizes(process, "transformer")
    sizes = {"d_vocab": d_vocab, "d_vocab_out": d_vocab_out}
    return Transformer(TransformerConfig.checked(sizes | options), seed)


class Transformer(Model):
    """The built-in transformer. Its sites are the stream, each component and the final norm."""

    kind = "transformer"
    name = "transformer"
    final_site = FINAL_SITE
    network: Network

    def __init__(self, config: TransformerConfig, seed: int = 0) -> None:
        with seeded(seed):  # torch's own initialisation would draw on the user's random state
            network = Network(config)
            network.initialise(int(seed))
        self._hold(network)

    @classmethod
    def around(cls, network: Network) -> Transformer:
        """Return a model around an existing network, such as another model's."""
        model = cls.__new__(cls)
        model._hold(network)
        return model

    def _hold(self, network: Network) -> None:
        self.network, self.config = network, network.config
        self.max_positions = self.config.n_ctx
        self.n_embeddings, self.n_logits = self.config.d_vocab, self.config.d_vocab_out
        self.sites = self.editable_sites = tuple(network.sites())
        self.default_sites = tuple(site for site in self.sites if site.endswith("resid_post"))

    def architecture(self) -> dict[str, Any]:
        return self.config.model_dump(mode="json")

    @classmethod
    def from_architecture(cls, architecture: dict[str, Any]) -> Transformer:
        return cls(TransformerConfig.checked(architecture))

    @property
    def is_thread_safe(self) -> bool:
        """Whether reading changes nothing that threads share. The network has no dropout."""
        return not rounds_float32(self.device)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        around = isolated(self.device) if self.is_thread_safe else super().evaluating()
        with around, torch.no_grad():
            yield

    def to_transformer_lens(self) -> Any:
        return to_transformer_lens(self.network)

    def read(self, batch: RowBatch, sites: Sequence[str] = (), *, logits: bool = True) -> Outputs:
        n, length = batch.tokens.shape
        is_mostly_shared = 2 * len(batch.position) <= n * length
        if not (self._may_share(length) and is_mostly_shared):
            return super().read(batch, sites, logits=logits)
        self.check_length(length)
        resolved = self.resolve_sites(sites) if sites else ()
        with self.evaluating():
            tree = PrefixTree(self._ids(torch.tensor(batch.tokens, device=self.device)))
            wanted = logits and self.has_logits
            scores, found = self._pass(tree, resolved, (), wanted, self._output_ids())
        nodes = tree.node[batch.sequence, batch.position + self._offset]
        picked = {site: found[self.site_named(site)].index_select(0, nodes) for site in sites}
        return Outputs(None if scores is None else scores[nodes], picked)

    def _forward_over(
        self, kept: list[int], ids: Tensor, sites: Sequence[str], edits: Sequence[Edit]
    ) -> Outputs:
        if self.config.d_vocab_out < LARGE_HEAD:
            return super()._forward_over(kept, ids, sites, edits)
        return self._pass(self.network.sequences(ids), sites, edits, kept=kept)

    def _forward(self, ids: Tensor, sites: Sequence[str], edits: Sequence[Edit]) -> Outputs:
        only_logits = not sites and not edits  # as in training
        # On a GPU, the tree's gradients would be summed in an order that varies from run to run.
        if only_logits and self.device.type == "cpu" and self._may_share(ids.shape[1]):
            order = torch.from_numpy(np.lexsort(ids.numpy().T[::-1]))
            tree = PrefixTree(ids[order])
            if len(tree.ids) < 0.8 * ids.numel():
                logits = self._pass(tree, (), ()).logits
                assert logits is not None
                nodes = tree.node[order.argsort()]
                return Outputs(logits.index_select(0, nodes.flatten()).unflatten(0, ids.shape), {})
        return self._pass(self.network.sequences(ids), sites, edits)

    def _activations(
        self, ids: Tensor, sites: Sequence[str], edits: Sequence[Edit]
    ) -> dict[str, Tensor]:
        return self._pass(self.network.sequences(ids), sites, edits, logits=False).activations

    def _attention(self, ids: Tensor) -> dict[str, Tensor]:
        return self.network.patterns(ids)

    def _unembedding(self) -> tuple[Tensor, Tensor]:
        return self.network.head.weight, self.network.head.bias

    def _may_share(self, length: int) -> bool:
        """Return whether sequences of this length can be run as a tree of their prefixes."""
        looks_ahead = not self.causal or self.config.attention_dir != "causal"
        return not looks_ahead and length <= _MAX_TREE_LENGTH

    def _pass(
        self,
        batch: Batch,
        sites: Sequence[str],
        edits: Sequence[Edit],
        logits: bool = True,
        kept: list[int] | None = None,
    ) -> Outputs:
        """Run the network only as far as is needed, and its head only for the `kept` logits."""
        narrows = logits and kept is not None
        awaited = {*sites, FINAL_SITE} if narrows else set(sites)
        found, scores = {}, None

        def visit(site: str, x: Tensor) -> Tensor:
            for edit in edits:
                x = edit.apply(x) if edit.site == site else x
            if site in awaited:
                found[site] = x.contiguous()  # the positions' embedding is a view of one sequence
            if (narrows or not logits) and len(found) == len(awaited):
                raise PassEnded
            return x

        with suppress(PassEnded):
            scores = self.network.visited(batch, visit, {*sites, *(edit.site for edit in edits)})
        if narrows:
            scores = F.linear(found[FINAL_SITE], *(x[kept] for x in self._unembedding()))
        return Outputs(scores, {site: found[site] for site in sites})
