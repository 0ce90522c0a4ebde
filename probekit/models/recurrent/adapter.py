"""The residual stack of recurrent layers, behind the Model interface."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from probekit.errors import ProbekitError, require_int
from probekit.models.devices import seeded
from probekit.models.edit import Edit
from probekit.models.model import Model, Outputs
from probekit.models.recurrent import layer_names
from probekit.models.recurrent.dense import PAIRWISE, Linear, StateGated, Tanh, TokenGated
from probekit.models.recurrent.layer import Carry, RecurrentLayer, flat_state, state_like
from probekit.models.recurrent.mamba import NegativeMamba
from probekit.models.vocabulary import vocabulary_sizes
from probekit.processes.process import Process

MAX_PARAMETERS = 1_000_000_000
_CHUNK = 64  # positions that pass through the stack together
_CHUNK_CELLS = 4096  # and without gradients, few enough tokens to stay in the cache
# Their `prepare` treats each position alone. That of a subclass may not, so the types are exact.
_TOKENWISE = (Linear, Tanh, TokenGated, StateGated, NegativeMamba)


def recurrent(
    process: Process | int,
    layer: str | type[RecurrentLayer] = "gru",
    seed: int = 0,
    *,
    n_layers: int = 1,
    d_model: int = 64,
    d_state: int | None = None,
    nonlinearity: str | None = None,
    **options: Any,
) -> Recurrent:
    """Build an untrained recurrent model.

    It is an embedding, blocks x + layer(LayerNorm(x)) with GELU between them, and a linear readout.

    Args:
        process: Sets the vocabulary. To train on your own sequences, give its size instead.
        layer: `"linear"`, `"tanh"`, `"token_gated"`, `"state_gated"`, `"gru"`, `"lstm"`, `"mamba"`,
            `"negative_mamba"`, `"mamba3"`, `"aussm"`, `"simple_aussm"`, `"s4d"`, `"deltanet"`,
            `"deltaproduct"`, `"pd_ssm"`, or your own subclass of `RecurrentLayer`.
        seed: Sets the initial weights.
        n_layers: How many blocks.
        d_model: The width of the residual stream.
        d_state: The state size; each layer has its own default. That of `"linear"`, `"tanh"`
            and the gated layers is `d_model`, and any other size adds an output matrix.
        nonlinearity: Applied to each new state of a `"linear"` or gated layer: `"tanh"`, `"relu"`,
            `"max"`, `"min"`, `"groupsort"`, `"layernorm"` or `"sphere"`.
        **options: For the layer: `negative_eigenvalues` (True) of the delta layers, `n_updates` (2)
            of `"deltaproduct"`, `n_matrices` (8) of `"pd_ssm"`, `output_matrix` (False) of the
            first four, `rms_norm` (False) of `"mamba3"`, `select_from_input` (False) of the AUSSMs,
            or those of your own class.
    """
    vocabulary = vocabulary_sizes(process, "recurrent")
    chosen = layer_names.layer_class(layer)
    if nonlinearity is not None:
        options["nonlinearity"] = nonlinearity
    d_model = require_int("d_model", d_model)
    if d_state is None:
        even = d_model + d_model % 2
        d_state = chosen.default_d_state or (even if nonlinearity in PAIRWISE else d_model)
    sizes = *vocabulary, n_layers, d_model, d_state
    return Recurrent(Blueprint(chosen, *sizes, options), seed)


@dataclass(frozen=True)
class Blueprint:
    """The architecture of a recurrent model: its layer, its sizes and the layer's options."""

    layer: type[RecurrentLayer]
    d_vocab: int
    d_vocab_out: int
    n_layers: int
    d_model: int
    d_state: int
    options: dict[str, Any] = field(default_factory=dict)
    bare: bool = False  # no LayerNorm and no GELU, so that weights can be set by hand

    def __post_init__(self) -> None:
        limits = {"n_layers": 256, "d_model": 8192, "d_state": 8192}
        for name in ("d_vocab", "d_vocab_out", *limits):
            size = require_int(name, getattr(self, name), 1, limits.get(name))
            object.__setattr__(self, name, size)  # a NumPy integer would not go into JSON
        layer_names.check_options(self.layer, self.options)


class Stack(nn.Module):
    """The weights of a recurrent model: an embedding, a norm and a layer a block, and a head."""

    def __init__(self, plan: Blueprint) -> None:
        super().__init__()
        blocks = range(plan.n_layers)
        self.embed = nn.Embedding(plan.d_vocab, plan.d_model)
        self.norms = nn.ModuleList(
            nn.Identity() if plan.bare else nn.LayerNorm(plan.d_model) for _ in blocks
        )
        self.layers = nn.ModuleList(
            plan.layer(plan.d_model, plan.d_state, **plan.options) for _ in blocks
        )
        self.between = nn.Identity() if plan.bare else nn.GELU()
        self.head = nn.Linear(plan.d_model, plan.d_vocab_out)
        if plan.layer in layer_names.CHUNG_LAYERS:  # these start as in their paper
            nn.init.normal_(self.embed.weight, std=0.02)
            nn.init.xavier_uniform_(self.head.weight)
            nn.init.zeros_(self.head.bias)


class Recurrent(Model):
    """A recurrent model, whose sites are `blocks.N.hook_resid_post` and `blocks.N.state`."""

    kind = "recurrent"
    network: Any  # a Stack

    def __init__(self, blueprint: Blueprint, seed: int = 0) -> None:
        self.blueprint = blueprint
        with seeded(seed):
            _check_size(blueprint)
            self.network = Stack(blueprint)
        phi = blueprint.options.get("nonlinearity")
        self.name = f"{layer_names.shown_name(blueprint.layer)}{f' ({phi})' if phi else ''} model"
        self.n_embeddings, self.n_logits = blueprint.d_vocab, blueprint.d_vocab_out
        blocks = [f"blocks.{index}" for index in range(blueprint.n_layers)]
        self.default_sites = tuple(f"{block}.hook_resid_post" for block in blocks)
        self.state_sites = tuple(f"{block}.state" for block in blocks)
        pairs = zip(self.state_sites, self.default_sites, strict=True)
        self.sites = self.editable_sites = tuple(site for pair in pairs for site in pair)
        self.final_site = self.default_sites[-1]

    @property
    def affine(self) -> bool:
        """Whether every layer's new state is an affine function of its old one."""
        return all(layer.affine for layer in self.network.layers)

    def architecture(self) -> dict[str, Any]:
        plan = {entry.name: getattr(self.blueprint, entry.name) for entry in fields(Blueprint)}
        return plan | {"layer": layer_names.saved_name(self.blueprint.layer)}

    @classmethod
    def from_architecture(cls, architecture: dict[str, Any], seed: int = 0) -> Recurrent:
        if set(architecture) != {entry.name for entry in fields(Blueprint)}:
            raise ProbekitError("This description of a recurrent model is damaged. Save it again.")
        layer = layer_names.saved_class(str(architecture["layer"]))
        plan: dict[str, Any] = {**architecture, "layer": layer}
        return cls(Blueprint(**plan), seed)

    def reinitialised(self, seed: int) -> Recurrent:
        twin = self.copy()
        twin.network.load_state_dict(Recurrent(self.blueprint, seed).network.state_dict())
        return twin

    def _unembedding(self) -> tuple[Tensor, Tensor]:
        return self.network.head.weight, self.network.head.bias

    def _forward(self, ids: Tensor, sites: Sequence[str], edits: Sequence[Edit]) -> Outputs:
        return Walk(self, sites, edits).along(ids)

    def _activations(
        self, ids: Tensor, sites: Sequence[str], edits: Sequence[Edit]
    ) -> dict[str, Tensor]:
        return Walk(self, sites, edits).along(ids, logits=False).activations


class Walk:
    """One pass along the sequences, a chunk [l, n] at a time, reading and editing on the way."""

    def __init__(self, model: Recurrent, sites: Sequence[str], edits: Sequence[Edit]) -> None:
        self.model, self.edits, self.position = model, edits, 0
        self.found: dict[str, list[Tensor]] = {site: [] for site in sites}
        self.carries: list[Carry | None] = [None] * len(model.state_sites)

    def along(self, ids: Tensor, logits: bool = True) -> Outputs:
        """Return the logits and the activations for the ids [n, l]."""
        size = _CHUNK if torch.is_grad_enabled() else min(_CHUNK, max(8, _CHUNK_CELLS // len(ids)))
        last = max((int(site.split(".")[1]) for site in self.found), default=0)
        depth = len(self.carries) if logits else last + 1
        scores = []
        for chunk in ids.T.split(size):
            x = self.advance(chunk, depth)
            if logits:
                scores.append(self.model.network.head(x))
        found = {site: _joined(x) for site, x in self.found.items()}
        return Outputs(_joined(scores) if logits else None, found)

    def advance(self, ids: Tensor, depth: int) -> Tensor:
        """Return the stream [l, n, d] after `depth` blocks, for the next chunk of ids [l, n]."""
        network = self.model.network
        x, embeddings = network.embed(ids), network.embed.weight
        for index, layer in enumerate(network.layers[:depth]):
            x = network.between(x) if index else x
            state = self.model.state_sites[index]
            watched = state in self.found or any(self._spans(state, len(ids)))
            visit = partial(self._visit_state, state) if watched else None
            norm, carry = network.norms[index], self.carries[index]
            if index == 0 and type(layer) in _TOKENWISE and len(embeddings) < ids.numel():
                # The first layer sees only embeddings, so prepare each token once and look it up.
                normed = norm(embeddings)
                inputs = tuple(F.embedding(ids, table[0]) for table in layer.prepare(normed[None]))
                y, self.carries[index] = layer(F.embedding(ids, normed), carry, visit, inputs)
            else:
                y, self.carries[index] = layer(norm(x), carry, visit)
            x = self._visit(f"blocks.{index}.hook_resid_post", x + y)
        self.position += len(ids)
        return x

    def _spans(self, site: str, length: int, offset: int = 0) -> list[tuple[Edit, int, int]]:
        """Return the edits to `length` positions from `offset`, each with its start and stop."""
        first = self.position + offset
        spans = [
            (edit, max(edit.start - first, 0), length if edit.stop is None else edit.stop - first)
            for edit in self.edits
            if edit.site == site
        ]
        return [(edit, start, stop) for edit, start, stop in spans if start < min(stop, length)]

    def _visit(self, site: str, x: Tensor, offset: int = 0) -> Tensor:
        for edit, start, stop in self._spans(site, len(x), offset):
            x = Edit(site, edit.change, start, stop).apply(x.transpose(0, 1)).transpose(0, 1)
        if site in self.found:
            self.found[site].append(x)
        return x

    def _visit_state(self, site: str, t: int, h: Tensor) -> Tensor:
        flat = flat_state(h)[None]
        edited = self._visit(site, flat, t)
        return h if edited is flat else state_like(h, edited[0])


def _joined(chunks: list[Tensor]) -> Tensor:
    return torch.cat([chunk.transpose(0, 1) for chunk in chunks], dim=1)


def _check_size(plan: Blueprint) -> None:
    """Refuse a model with too many parameters, before they are allocated."""
    if plan.n_layers * max(plan.d_model, plan.d_state) ** 3 < MAX_PARAMETERS // 100:
        return  # no layer grows faster than the cube, and the meta device is slow to start
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in Stack(plan).parameters())
    if size > MAX_PARAMETERS:
        raise ProbekitError(
            f"This model would have {size:,} parameters, past the limit of {MAX_PARAMETERS:,}. "
            "Lower d_model, d_state or n_layers."
        )
