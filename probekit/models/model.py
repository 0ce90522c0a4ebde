"""The one interface that every analysis sees: tokens in, logits and named activations out.

Tokens and positions are always the user's own. An adapter implements `_forward` in the network's
terms, and `Model` adds the BOS token, maps the symbols and drops the BOS row.

Dimensions: n sequences, L tokens, l of the network's ids (L, and one more with a BOS), d width.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from probekit.data.rows import RowBatch
from probekit.data.tokens import as_tokens
from probekit.errors import NoUntrainedTwin, ProbekitError, require_choice, require_int
from probekit.files import PathLike
from probekit.models.checkpoints import store
from probekit.models.copying import copy_module, moved_module
from probekit.models.edit import Edit
from probekit.models.sites import HasSites
from probekit.models.torch_state import (
    attention_fast_path,
    isolated,
    reading,
    seeded,
    uncompiled,
    unscaled,
)
from probekit.models.twins.derived import rederive
from probekit.models.twins.permuting import permuted
from probekit.models.vocabulary import HasVocabulary
from probekit.processes.process import Process
from probekit.threads import taking_turns

LARGE_HEAD = 1000  # logits; from here on it pays to compute only those that are needed


class Outputs(NamedTuple):
    """What one pass gives: the logits, if there are any, and the activations by site."""

    logits: Tensor | None
    activations: dict[str, Tensor]


class PassEnded(BaseException):
    """Raised inside a forward pass that has given all that was wanted of it.

    It is not an `Exception`, so that the network's own handlers let it through.
    """


class Model(HasSites, HasVocabulary, ABC):
    """A network as probekit sees it. `transformer`, `recurrent`, `load` and `wrap` make one.

    Attributes:
        network: The `nn.Module` underneath.
        name: How reports refer to it.
        training_length: The sequence length that it was trained on, where that is known.
        causal: False if the network looks at later tokens too. See `whole` and `by_prefix`.
    """

    kind: ClassVar[str | None] = None  # names the adapter in a checkpoint; None cannot be saved

    network: nn.Module
    name: str
    training_length: int | None = None
    training_objective: str | None = None  # "exact", "sampled" or "labels", where known
    causal: bool = True
    batch_cells: int = 16_384  # how many tokens to run at once with logits, whatever the length
    _by_prefix = False

    @abstractmethod
    def _forward(self, ids: Tensor, sites: Sequence[str], edits: Sequence[Edit]) -> Outputs:
        """Return logits [n, l, n_logits] and activations [n, l, d] for the network's own ids."""

    def _activations(
        self, ids: Tensor, sites: Sequence[str], edits: Sequence[Edit]
    ) -> dict[str, Tensor]:
        """Return the activations of `_forward`. An adapter may stop as soon as it has them."""
        return self._forward(ids, sites, edits).activations

    def _forward_over(
        self, kept: list[int], ids: Tensor, sites: Sequence[str], edits: Sequence[Edit]
    ) -> Outputs:
        """Return `_forward` with only the `kept` logits. An adapter may skip the others."""
        logits, found = self._forward(ids, sites, edits)
        return Outputs(None if logits is None else logits[..., kept], found)

    def _unembedding(self) -> tuple[Tensor, Tensor] | None:
        """Return the weight [n_logits, d] and bias that take `final_site` to the logits."""
        return None

    def _attention(self, ids: Tensor) -> dict[str, Tensor]:
        """Return each block's attention pattern [n, heads, l, l] for the network's own ids."""
        raise ProbekitError(
            f"No attention layer that probekit can read was found in {self.name}. It reads those "
            "of its own transformers, transformer-lens, Hugging Face and nn.MultiheadAttention."
        )

    def reinitialised(self, seed: int) -> Model | None:
        """Return a freshly initialised twin, or None if probekit cannot initialise this network.

        Initialising gives some networks a structure that permuting their weights would lose.
        """
        return None

    @property
    def has_fresh_twins(self) -> bool:
        """Whether `reinitialised` gives a twin."""
        return type(self).reinitialised is not Model.reinitialised

    @property
    def is_thread_safe(self) -> bool:
        """Whether several threads can `read` it at once. Otherwise they take turns."""
        return False

    @property
    def has_logits(self) -> bool:
        """Whether it makes predictions. A masked model's guesses do not count."""
        return self.n_logits is not None

    def drop_logits(self) -> None:
        """Take nothing that the network returns for a prediction, from now on."""
        self.n_logits = self.final_site = None

    def whole(self) -> Self:
        """Return this model read on whole sequences, as its own forward pass reads them."""
        view = copy.copy(self)
        view._by_prefix = False
        return view

    def by_prefix(self) -> Self:
        """Return this model read so that no position sees a later token.

        A network that looks both ways is run on each prefix alone, and its last position is read.
        """
        view = copy.copy(self)
        view._by_prefix = True
        return view

    def read_as(self, other: Model) -> Self:
        """Return this model read whole or by prefix, whichever `other` is."""
        return self.by_prefix() if other._by_prefix else self.whole()

    @property
    def sees_later_tokens(self) -> bool:
        """Whether an activation, as this model is read, may depend on the tokens after it."""
        return not self.causal and not self._by_prefix

    @property
    def reading(self) -> str:
        """How the model is read: "causal", "whole sequences" or "by prefix"."""
        if self.causal:
            return "causal"
        return "by prefix" if self._by_prefix else "whole sequences"

    def cells_per_batch(self, length: int, logits: bool = True) -> int:
        """Return how many tokens to run at once, in sequences of this length."""
        return self.batch_cells

    def architecture(self) -> dict[str, Any]:
        """Return the JSON from which the class method `from_architecture` rebuilds the network."""
        raise ProbekitError(
            f"{self.name} is your own module, which probekit cannot rebuild from a file. "
            "Save its state dict yourself."
        )

    @property
    def default_length(self) -> int:
        """The length that it was trained on, else its context up to 128, else 16."""
        return self.training_length or min(self.context or 16, 128)

    @property
    def n_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.network.parameters())

    @property
    def is_large(self) -> bool:
        """Whether it has ten million parameters, so that analyses read fewer rows by default."""
        return self.n_parameters >= 10**7

    @property
    def device(self) -> torch.device:
        tensor = next(chain(self.network.parameters(), self.network.buffers()), None)
        return torch.device("cpu") if tensor is None else tensor.device

    def logits(self, tokens: Any) -> Tensor:
        """Return the logits [n, L, outputs] for tokens [n, L]."""
        logits = self.run(tokens).logits
        if logits is None:
            raise ProbekitError(
                f"{self.name} has no logits that predict a next token. Read its activations."
            )
        return logits

    def first_logits(self) -> Tensor | None:
        """Return the logits [outputs] that predict the first token, or None without a BOS."""
        if self.bos is None or not self.has_logits:
            return None
        with self.evaluating():
            logits = self._outputs(torch.tensor([[self.bos]], device=self.device), (), ()).logits
        return None if logits is None else logits[0, 0]

    def activations(
        self, tokens: Any, sites: str | Sequence[str] | None = None
    ) -> dict[str, Tensor]:
        """Return the activations [n, L, d] at each site, by name. No later block is run."""
        self.resolve_sites(sites)  # `run` would take an empty list
        names = self.default_sites if sites is None else sites
        return self.run(tokens, names, logits=False).activations

    def attention(self, tokens: Any) -> dict[str, Tensor]:
        """Return each block's pattern [n, heads, query, key], by a name such as "blocks.0".

        A BOS token's row and column are dropped, so that the rows then sum to less than 1.
        """
        checked, first = self._checked(tokens), self._offset
        ids = self._ids(checked)
        with self.evaluating():
            patterns = self._attention(ids)
            for end in range(first + 1, ids.shape[1]) if self.reading == "by prefix" else ():
                for block, alone in self._attention(ids[:, :end]).items():
                    padding = (0, ids.shape[1] - end)
                    patterns[block][:, :, end - 1] = nn.functional.pad(alone[:, :, -1], padding)
        return {block: pattern[:, :, first:, first:] for block, pattern in patterns.items()}

    def run(
        self,
        tokens: Any,
        sites: str | Sequence[str] = (),
        edits: Sequence[Edit] = (),
        *,
        logits: bool = True,
    ) -> Outputs:
        """Return logits and activations from one pass, without gradients or dropout.

        Args:
            tokens: Those of the process or the data, before `token_ids` and `bos`. [n, L]
            sites: What to read. Each is read after any edit to it.
            edits: Changes to make on the way. Those at one site apply in the order given.
            logits: False ends the pass at the last of `sites`, and gives None for the logits.

        Returns:
            The logits [n, L, outputs], or None if there are none, and the activations [n, L, d]
            under the names given.
        """
        checked = self._checked(tokens)
        names = [sites] if isinstance(sites, str) else list(sites or ())
        if not isinstance(edits, Sequence) or not all(isinstance(edit, Edit) for edit in edits):
            raise ProbekitError("edits must be a list, as in edits=[pk.Edit(site, change)].")
        edits = [replace(edit, site=self.site_named(edit.site)) for edit in edits]
        for edit in edits:
            edit.check(checked.shape[1])
            require_choice("site to edit", edit.site, self.editable_sites)
        resolved = self.resolve_sites(names) if names else ()
        scores, found = self._run_checked(checked, resolved, edits, logits)
        return Outputs(scores, {name: found[self.site_named(name)] for name in names})

    def _checked(self, tokens: Any) -> Tensor:
        checked = torch.atleast_2d(
            torch.tensor(as_tokens(tokens, self.n_tokens), device=self.device)
        )
        self.check_length(checked.shape[1])
        return checked

    def _run_checked(
        self, checked: Tensor, sites: Sequence[str], edits: Sequence[Edit], logits: bool
    ) -> Outputs:
        forward = partial(self.forward, sites=sites, edits=edits, logits=logits)
        with self.evaluating():
            if self.reading != "by prefix":
                return forward(checked)
            lasts = [_map(forward(checked[:, : end + 1]), _last) for end in range(checked.shape[1])]
        scores = [last.logits for last in lasts if last.logits is not None]
        return Outputs(
            torch.stack(scores, 1) if scores else None,
            {site: torch.stack([last.activations[site] for last in lasts], 1) for site in sites},
        )

    def read(self, batch: RowBatch, sites: Sequence[str] = (), *, logits: bool = True) -> Outputs:
        """Return the logits [m, outputs] and activations [m, d] of `run` at a batch's rows."""
        return _map(self.run(batch.tokens, sites, logits=logits), batch.pick)

    def forward(
        self,
        tokens: Tensor,
        sites: Sequence[str] = (),
        edits: Sequence[Edit] = (),
        *,
        logits: bool = True,
    ) -> Outputs:
        """Do what `run` does, but unchecked, with gradients, and in the network's present mode."""
        shifted = [
            replace(
                edit,
                start=edit.start + self._offset,
                stop=None if edit.stop is None else edit.stop + self._offset,
            )
            for edit in edits
        ]
        outputs = self._outputs(self._ids(tokens), sites, shifted, logits)
        return _map(outputs, lambda x: x[:, self._offset :])

    def _outputs(
        self, ids: Tensor, sites: Sequence[str], edits: Sequence[Edit], logits: bool = True
    ) -> Outputs:
        """Run the network's own ids, in whichever way computes the least."""
        if not (logits and self.has_logits):
            return Outputs(None, self._activations(ids, sites, edits))
        if kept := self._output_ids():
            return self._forward_over(kept, ids, sites, edits)
        return self._forward(ids, sites, edits)

    def unembedding(self) -> tuple[Tensor, Tensor] | None:
        """Return the weight [outputs, d] and bias that follow `final_site`, if they are known."""
        found = self._unembedding()
        if found is None:
            return None
        kept = self._output_ids() or slice(None)
        weight, bias = (x.detach()[kept].to(self.device) for x in found)
        return weight, bias

    def untrained(self, seed: int) -> Model:
        """Return a copy with each parameter's entries permuted: the same scale, nothing learned.

        Constraints such as spectral norm still hold, and running statistics are the copy's own.

        Raises:
            NoUntrainedTwin: If something learned would stay in it.
        """
        seed = require_int("seed", seed, -(2**63)) % 2**63
        return self._twin(partial(permuted, self.network, seed, self._rows_in_use()), seed)

    def _twin(self, make: Callable[[], nn.Module], seed: int) -> Self:
        """Return this model around an untrained network, with nothing learned left beside it."""
        try:
            with (
                seeded(seed, self.device),
                torch.no_grad(),
                uncompiled(),
                attention_fast_path(False),
                unscaled(self.network),
            ):
                twin = self._with_network(make())
                rederive(twin.network, self.network, twin._run_random)
        except ProbekitError as error:
            raise NoUntrainedTwin(
                f"No untrained twin of {self.name} can be made. {error} Build fresh networks "
                "yourself, and pass them to probe() as untrained=."
            ) from error
        return twin

    def _rows_in_use(self) -> dict[Tensor, list[int]]:
        """Return the embedding rows that a twin needs, for each table that it needs in part."""
        return {}

    def _run_random(self, n: int) -> Outputs:
        """Run n short sequences of uniform tokens, which are the same each time."""
        shape = n, min(self.context or 8, 8)
        generator = torch.Generator().manual_seed(0)
        tokens = torch.randint(self.n_tokens or 2, shape, generator=generator, device="cpu")
        return self.forward(tokens.to(self.device))

    def copy(self) -> Self:
        """Return a copy with weights of its own."""
        with taking_turns(), isolated():  # another thread's hooks would be copied too
            return self._with_network(copy_module(self.network))

    def moved(self, device: torch.device, double: bool = False) -> Self:
        """Return a copy on a device, perhaps in float64. Each tensor goes straight there."""
        with taking_turns(), isolated():
            return self._with_network(moved_module(self.network, device, double))

    def _with_network(self, network: nn.Module) -> Self:
        twin = copy.copy(self)
        twin.network = network
        return twin

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Write the weights as .safetensors, with a .json beside them. `load` reads either."""
        description = {"kind": self.kind, "architecture": self.architecture()}
        description |= {name: getattr(self, name) for name in store.Attributes.model_fields}
        return store.save_model(path, self.network.state_dict(), description, overwrite)

    def to_transformer_lens(self) -> Any:
        """Return the network as a model of the installed transformer-lens, for its tools.

        That is a `HookedTransformer` in versions 2 and 3, and a `TransformerBridge` in version 4.
        It takes the network's own ids: `bos` and `token_ids` are not applied. The function is the
        same, but a loaded checkpoint's rotary pairs are made adjacent, and an embedding norm or a
        gated MLP's `b_in` is folded in. The copy is refused if its logits differ beyond rounding.
        """
        raise ProbekitError(
            f"{self.name} cannot be handed to transformer-lens. Only a model from transformer(), "
            "or a HookedTransformer checkpoint from load(), can."
        )

    def for_process(self, process: Process) -> Self:
        """Return this model as it reads a process: with its symbols, and never a later token."""
        model = self._with_symbols_of(process).by_prefix()
        if not model.causal and model.has_logits and process.predicts == "next_token":
            model.assume(
                f"{self.name} looks both ways, and its logits at the end of each prefix are taken "
                "to predict the next token. If it is a masked model they do not: pass its "
                "network to wrap() with logits=False."
            )
        return model

    def evaluating(self) -> AbstractContextManager[Any]:
        """Return a block in which the network is as it trained, without gradients or dropout."""
        return reading(self.network, self.device)

    def __repr__(self) -> str:
        context = self.context or "unlimited"
        return f"<{self.name}: {self.n_parameters:,} parameters, context {context}>"


def _map(outputs: Outputs, function: Callable[[Tensor], Tensor]) -> Outputs:
    logits = None if outputs.logits is None else function(outputs.logits)
    return Outputs(logits, {site: function(x) for site, x in outputs.activations.items()})


def _last(x: Tensor) -> Tensor:
    return x[:, -1].clone()
