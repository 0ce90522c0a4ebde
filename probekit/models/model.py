"""The one interface that every analysis sees: tokens in, logits and named activations out.

Tokens and positions are always the process's own. An adapter implements `_forward` in the
network's terms, and this class adds the BOS token, maps the symbols and drops the BOS row.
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
from probekit.errors import NoUntrainedTwin, ProbekitError, require_choice, require_int, unknown
from probekit.files import PathLike
from probekit.models.checkpoints import store
from probekit.models.components import components_among, short_names, written_before
from probekit.models.copying import copy_module, moved_module
from probekit.models.edit import Edit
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
from probekit.processes.process import Process
from probekit.threads import taking_turns

LARGE_HEAD = 1000  # logits; from here on it pays to compute only those that are needed


class Outputs(NamedTuple):
    logits: Tensor | None
    activations: dict[str, Tensor]


class PassEnded(BaseException):
    """Raised inside a forward pass that has given all that was wanted of it.

    It is not an `Exception`, so that the network's own handlers let it through.
    """


class Model(ABC):
    """A network as probekit sees it. `transformer`, `recurrent`, `load` and `wrap` make one.

    Attributes:
        network: The `nn.Module` underneath.
        name: How reports refer to it.
        sites: Every activation that can be read.
        default_sites: Those that are read unless others are named: each block's output.
        editable_sites: Those where an edit changes what follows.
        state_sites: The recurrent states, in which an edit carries forward in time.
        final_site: The input of the unembedding, where that is known.
        training_length: The sequence length that it was trained on, where that is known.
        bos: The id put before every sequence, if any.
        symbols: The network's id for each of the process's tokens, if they differ.
        causal: False if the network looks at later tokens too. See `whole` and `by_prefix`.
        has_fresh_twins: Whether `reinitialised` can make a twin.
        assumptions: Each choice that was made for the user, and how to make it otherwise.
    """

    kind: ClassVar[str | None] = None  # names the adapter in a checkpoint; None cannot be saved

    network: nn.Module
    name: str
    sites: tuple[str, ...]
    default_sites: tuple[str, ...]
    editable_sites: tuple[str, ...] = ()
    state_sites: tuple[str, ...] = ()
    final_site: str | None = None
    training_length: int | None = None
    training_objective: str | None = None  # "exact", "sampled" or "labels", where known
    bos: int | None = None
    symbols: tuple[int, ...] | None = None
    assumptions: tuple[str, ...] = ()

    # In the network's own terms, before any BOS or symbols. None is unlimited or unknown.
    max_positions: int | None = None
    n_embeddings: int | None = None
    n_logits: int | None = None

    spare_vocabulary: bool = False  # ids beyond the process's are expected, so they only warn
    causal: bool = True
    _by_prefix = False
    batch_cells: int = 16_384  # how many tokens to run at once

    # Sentences that an adapter with components sets where they apply.
    _not_found: str | None = None  # which components it has but cannot offer
    _not_a_sum: str | None = None  # why its stream is not the sum of its components

    @abstractmethod
    def _forward(self, ids: Tensor, sites: Sequence[str], edits: Sequence[Edit]) -> Outputs:
        """Logits [n, l, n_logits] and activations [n, l, d] for the network's own ids [n, l]."""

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
        """The weight [n_logits, d] and bias [n_logits] that take `final_site` to the logits."""
        return None

    def _attention(self, ids: Tensor) -> dict[str, Tensor]:
        """Each block's pattern [n, heads, l, l] for the network's own ids [n, l]."""
        raise ProbekitError(
            f"No attention layer that probekit can read was found in {self.name}. It reads those "
            "of its own transformers, transformer-lens, Hugging Face and nn.MultiheadAttention."
        )

    def reinitialised(self, seed: int) -> Model | None:
        """A freshly initialised twin, where initialising gives a structure that permuting loses."""
        return None

    @property
    def has_fresh_twins(self) -> bool:
        return type(self).reinitialised is not Model.reinitialised

    @property
    def is_thread_safe(self) -> bool:
        """Whether several threads can `read` it at once. Otherwise they take turns."""
        return False

    @property
    def has_logits(self) -> bool:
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

    def load_tokenizer(self) -> Any:
        """Return the Hugging Face tokenizer that belongs to the network."""
        raise ProbekitError(f"{self.name} has no tokenizer, so give token ids in place of text.")

    def architecture(self) -> dict[str, Any]:
        """The JSON from which the class method `from_architecture` builds this network again."""
        raise ProbekitError(
            f"{self.name} is your own module, which probekit cannot rebuild from a file. "
            "Save its state dict yourself."
        )

    @property
    def context(self) -> int | None:
        """The most tokens that it can read, or None if there is no limit."""
        return None if self.max_positions is None else self.max_positions - self._offset

    @property
    def default_length(self) -> int:
        return self.training_length or min(self.context or 16, 128)

    @property
    def n_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.network.parameters())

    @property
    def device(self) -> torch.device:
        tensor = next(chain(self.network.parameters(), self.network.buffers()), None)
        return torch.device("cpu") if tensor is None else tensor.device

    @property
    def components(self) -> dict[str, str]:
        """The site of each part that writes to the stream, by short name, in order of writing."""
        return components_among(self.sites)

    @property
    def missing_components(self) -> str | None:
        """A sentence that names what `components` lacks, or None if it lacks nothing."""
        if self._not_found or self.components:
            return self._not_found
        return f"No embeddings, heads or MLPs that write to a stream were found in {self.name}."

    def components_before(self, site: str) -> dict[str, str]:
        """The components whose sum, plus a constant vector, is the residual stream at `site`."""
        (site,) = self.resolve_sites(site)
        components = self.components
        if self._not_a_sum or not components:
            cause = self._not_a_sum or self.missing_components
            raise ProbekitError(f"{site} cannot be split into components. {cause}")
        before = written_before(components, site)
        if before is None:
            stream = [name for name in self.sites if written_before({}, name) is not None]
            raise ProbekitError(
                f"{site} is not the residual stream, so it is not a sum of components."
                + (f" Choose a site such as {stream[-1]!r}." if stream else "")
            )
        return before

    def logits(self, tokens: Any) -> Tensor:
        """The logits over the process's outputs. [n, L, outputs]"""
        logits = self.run(tokens).logits
        if logits is None:
            raise ProbekitError(
                f"{self.name} has no logits that predict a next token. Read its activations."
            )
        return logits

    def first_logits(self) -> Tensor | None:
        """The logits [outputs] for the first token, which only a model with a BOS token has."""
        if self.bos is None or not self.has_logits:
            return None
        with self.evaluating():
            logits = self._outputs(torch.tensor([[self.bos]], device=self.device), (), ()).logits
        return None if logits is None else logits[0, 0]

    def activations(
        self, tokens: Any, sites: str | Sequence[str] | None = None
    ) -> dict[str, Tensor]:
        """The activations [n, L, d] at each site, by name."""
        self.resolve_sites(sites)  # `run` would take an empty list
        names = self.default_sites if sites is None else sites
        return self.run(tokens, names, logits=False).activations

    def attention(self, tokens: Any) -> dict[str, Tensor]:
        """Each block's pattern [n, heads, query, key], by a name such as "blocks.0".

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
        """Logits and activations from one pass, without gradients or dropout.

        Args:
            tokens: The process's own. [n, L]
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
        limit = self.n_embeddings if self.symbols is None else len(self.symbols)
        checked = torch.atleast_2d(torch.tensor(as_tokens(tokens, limit), device=self.device))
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
        """As `run`, but unchecked, with gradients, and in whichever mode the network is."""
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
        """The weight [outputs, d] and bias [outputs] after `final_site`, where they are known."""
        found = self._unembedding()
        if found is None:
            return None
        kept = self._output_ids() or slice(None)
        weight, bias = (x.detach()[kept].to(self.device) for x in found)
        return weight, bias

    def untrained(self, seed: int) -> Model:
        """A copy with the entries of each parameter permuted: the same scale, nothing learned.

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
        """For each table of which a twin needs only some rows: those."""
        return {}

    def _run_random(self, n: int) -> Outputs:
        """`forward` on n short sequences of uniform tokens, always the same ones."""
        n_symbols = (self.n_embeddings or 2) if self.symbols is None else len(self.symbols)
        shape = n, min(self.context or 8, 8)
        generator = torch.Generator().manual_seed(0)
        tokens = torch.randint(n_symbols, shape, generator=generator, device="cpu")
        return self.forward(tokens.to(self.device))

    def copy(self) -> Self:
        """A copy with weights of its own."""
        with taking_turns(), isolated():  # another thread's hooks would be copied too
            return self._with_network(copy_module(self.network))

    def moved(self, device: torch.device, double: bool = False) -> Self:
        """A copy on a device, perhaps in float64, made without a copy where the model is."""
        with taking_turns(), isolated():
            return self._with_network(moved_module(self.network, device, double))

    def _with_network(self, network: nn.Module) -> Self:
        twin = copy.copy(self)
        twin.network = network
        return twin

    def assume(self, sentence: str) -> None:
        """Record a choice made for the user, unless it is recorded already."""
        if sentence not in self.assumptions:
            self.assumptions += (sentence,)

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Write the weights as .safetensors, with a .json beside them. `load` reads either."""
        description = {"kind": self.kind, "architecture": self.architecture()}
        description |= {name: getattr(self, name) for name in store.Attributes.model_fields}
        return store.save_model(path, self.network.state_dict(), description, overwrite)

    def to_transformer_lens(self) -> Any:
        """The same network as a model of the installed transformer-lens, so that its tools apply.

        That is a `HookedTransformer` in versions 2 and 3, and a `TransformerBridge` in version 4.
        It takes the network's own ids: `bos` and `symbols` are not applied.
        """
        raise ProbekitError(
            f"{self.name} cannot be handed to transformer-lens. Only a model from transformer(), "
            "or a HookedTransformer checkpoint from load(), can."
        )

    def translated(self, bos: int | None = None, symbols: Sequence[int] | None = None) -> Self:
        """The same network, reading the process's tokens as `symbols`, after `bos`."""
        twin = copy.copy(self)
        top = None if self.n_embeddings is None else self.n_embeddings - 1
        if bos is not None:
            twin.bos = require_int("bos", bos, 0, top)
        if symbols is not None:
            twin.symbols = tuple(require_int("Each id in symbols", id_, 0, top) for id_ in symbols)
            twin._symbols_guessed = False
            if len(set(twin.symbols)) < len(twin.symbols) or twin.bos in twin.symbols:
                raise ProbekitError("The ids in symbols and bos must all differ from each other.")
        elif bos is not None and twin.symbols is not None and not twin._symbols_guessed:
            return twin.translated(symbols=twin.symbols)
        elif bos is not None and self.n_embeddings is not None:
            twin.symbols = tuple(id_ for id_ in range(self.n_embeddings) if id_ != bos)
            twin._symbols_guessed = True
        return twin

    _symbols_guessed = False

    def token_id(self, token: int | str) -> int:
        """The network's id for an entry of `symbols` or for `bos`."""
        if isinstance(token, str):
            raise ProbekitError(
                f"{self.name} has no tokenizer, so give {token!r} as a token id: a whole number."
            )
        return token

    def for_process(self, process: Process) -> Self:
        """This model with its vocabulary matched to the process's, or the reason why not."""
        wanted = process.n_symbols
        size = self.n_embeddings if self.symbols is None else len(self.symbols)
        size = size or (self.n_logits if process.predicts == "next_token" else None)
        may_spare = self._symbols_guessed or (self.spare_vocabulary and self.symbols is None)
        model = self
        if size is not None and size > wanted and may_spare:
            ids = [id_ for id_ in range(wanted + 1) if id_ != self.bos][:wanted]
            model = self.translated(symbols=ids)
            model.assume(
                f"The model has more ids than {process.name} has symbols, so the symbols were "
                f"taken to be the first {wanted}. Pass token_ids= if they are others"
                + (", and bos= if an id starts each sequence." if self.bos is None else ".")
            )
        elif size is not None and size != wanted:
            cure = "Check the process."
            if size > wanted and self.symbols is None:
                cure = (
                    f"Check the process; or pass bos= if one id starts each sequence (often "
                    f"{wanted}), or token_ids= to say which ids are the process's."
                )
            raise ProbekitError(
                f"The model's vocabulary has {size} symbols, but {process.name} has {wanted}. "
                f"{cure}"
            )
        elif self.symbols is None and self.bos is not None and self.bos < wanted:
            model = self.translated(symbols=[id_ for id_ in range(wanted + 1) if id_ != self.bos])
        model = model.by_prefix()  # a belief is about the tokens so far
        if not model.causal and model.has_logits and process.predicts == "next_token":
            model.assume(
                f"{self.name} looks both ways, and its logits at the end of each prefix are taken "
                "to predict the next token. If it is a masked model they do not: pass its "
                "network to wrap() with logits=False."
            )
        model._logits_are_labels = process.predicts == "state"
        if model.n_logits is not None:
            found = len(model._output_ids() or range(model.n_logits))
            if found != process.n_outputs:
                raise ProbekitError(
                    f"The model has {found} outputs, but a model of {process.name} needs "
                    f"{process.n_outputs}. Check the process, or pass token_ids=."
                )
        return model

    _logits_are_labels = False

    def site_named(self, name: str) -> str:
        """The site that a component's short name stands for. Any other name comes back as it is."""
        if name in self.sites or not isinstance(name, str):
            return name
        return short_names(self.sites).get(name, name)

    def resolve_sites(self, sites: str | Sequence[str] | None) -> tuple[str, ...]:
        """The sites that these names stand for, each once. None stands for the default ones."""
        if sites is None:
            return self.default_sites
        given = [sites] if isinstance(sites, str) else sites
        names = tuple(dict.fromkeys(map(self.site_named, given)))
        if not names:
            raise ProbekitError("sites is empty. Name at least one, or leave it out.")
        for name in names:
            if name not in self.sites:
                raise unknown("site", name, [*self.sites, *short_names(self.sites)])
        return names

    def check_length(self, length: int) -> None:
        if self.context is not None and require_int("length", length) > self.context:
            after = " after its BOS token" if self._offset else ""
            raise ProbekitError(
                f"Length {length} is past the model's context of {self.context} tokens{after}. "
                f"Use a length of at most {self.context}, or a model with a longer context."
            )

    def evaluating(self) -> AbstractContextManager[Any]:
        """Return a block in which the network is as it trained, without gradients or dropout."""
        return reading(self.network, self.device)

    @property
    def _offset(self) -> int:
        return int(self.bos is not None)

    def _ids(self, tokens: Tensor) -> Tensor:
        ids = tokens if self.symbols is None else tokens.new_tensor(self.symbols)[tokens]
        return ids if self.bos is None else nn.functional.pad(ids, (1, 0), value=self.bos)

    def _output_ids(self) -> list[int] | None:
        """Return which logits are the symbols', or None if all are.

        A head may leave out ids that are only ever inputs, and then has one logit for each symbol.
        """
        if self.symbols is None or self._logits_are_labels:
            return None
        return list(self.symbols) if max(self.symbols) < (self.n_logits or 0) else None

    def __repr__(self) -> str:
        context = self.context or "unlimited"
        return f"<{self.name}: {self.n_parameters:,} parameters, context {context}>"


def _map(outputs: Outputs, function: Callable[[Tensor], Tensor]) -> Outputs:
    logits = None if outputs.logits is None else function(outputs.logits)
    return Outputs(logits, {site: function(x) for site, x in outputs.activations.items()})


def _last(x: Tensor) -> Tensor:
    return x[:, -1].clone()
