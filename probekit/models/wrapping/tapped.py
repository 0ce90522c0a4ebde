"""The adapter for a network that probekit did not build.

It runs the network's own `forward`, with hooks that last for that one call.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from traceback import walk_tb
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from probekit.errors import ProbekitError
from probekit.models.components import written_before
from probekit.models.copying import operands
from probekit.models.edit import Edit
from probekit.models.model import LARGE_HEAD, Model, Outputs, PassEnded
from probekit.models.torch_state import uncompiled
from probekit.models.wrapping.stream.summands import SummandPass, Summands
from probekit.models.wrapping.taps import (
    Placement,
    Tap,
    Visitor,
    close,
    tapping,
)

BATCH_ENTRIES = 2**24  # in the widest tensor of a pass: 64 MB of float32
ROOT = Tap("")
_WHOLE = Placement(None, (0, 1))


class Tapped(Model):
    """A model read through hooks. A subclass says where its sites are, and has them surveyed.

    Attributes:
        taps: Where each site is.
        placements: For each tap whose activations have a batch and a time axis: those axes.
        widths: For each of those taps, the entries for each token of its widest tensor.
        called: The paths of the submodules that ran in the survey.
        output: Where the logits are in what the network returns, if it returns any.
        head: The path of the linear layer that gives the logits from `final_site`, if one does.
        time_first: Whether the network takes its ids as [l, n].
        summands: The sites that are terms of others, and have no tap of their own.
        attention_paths: Each block's attention layer, by the block's number.
        stops_early: Whether a pass may be ended once it has given the activations asked for.
        usual_bos: The id that its config gives for the start of a sequence, if any.
    """

    spare_vocabulary = True
    taps: dict[str, Tap]
    placements: dict[Tap, Placement]
    widths: dict[Tap, int]
    called: set[str]
    output: Placement | None = None
    head: str | None = None
    time_first = False
    stops_early = False  # until `check_faithful` has seen that it does no harm
    summands: tuple[Summands, ...] = ()
    attention_paths: Mapping[int, str] = {}
    usual_bos: int | None = None
    tokenizer: Any = None  # or the Hugging Face name or folder to load it from when needed
    _output_layer: str | None = None  # the path of the last linear layer, whatever follows it
    _narrows = False  # whether that layer may compute the symbols' logits alone
    _large_head = LARGE_HEAD

    def __init__(self, network: nn.Module, context: int | None = None) -> None:
        self.network, self.name = network, type(network).__name__
        self.max_positions, self.two_ids = context, _two_ids(network)

    def call(self, ids: Tensor) -> Any:
        """Return the network's own output, for ids laid out as it takes them."""
        return self.network(ids)

    def call_tapped(self, ids: Tensor, visitors: Sequence[Visitor]) -> Any:
        """Call the network with these visitors, and name the likely cause if it raises."""
        try:
            with tapping(self.network, visitors), uncompiled() if visitors else nullcontext():
                return self.call(ids)
        except (ProbekitError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            if any(
                frame.f_code is Edit.apply.__code__ for frame, _ in walk_tb(error.__traceback__)
            ):
                raise ProbekitError(
                    f"An Edit's change raised {type(error).__name__}: {error}. It is given the "
                    "activations [n, positions from start to stop, d], and must return as many."
                ) from error
            cure = (
                "Its forward must take a tensor of ids alone, of any length up to its context. If "
                "it has a longest input, pass context= to wrap() and use a length within it."
            )
            if re.search(r"\bdevices?\b", str(error)):
                cure = "If its forward makes tensors, give them device=ids.device."
            raise ProbekitError(
                f"{self.name} raised {type(error).__name__} on token ids of shape "
                f"{list(ids.shape)}, up to {int(ids.max())}: {error}. {cure}"
            ) from error

    def site_named(self, name: str) -> str:
        if isinstance(name, str) and name not in self.sites:
            # torch.compile puts `_orig_mod.` in the name of everything that it wraps.
            uncompiled_names = {site.replace("_orig_mod.", ""): site for site in self.sites}
            name = uncompiled_names.get(name, name)
        return super().site_named(name)

    def components_before(self, site: str) -> dict[str, str]:
        tap = self.taps.get(self.site_named(site))  # a block's own name stands for its output
        names = [name for name in self.taps if self.taps[name] == tap]
        streams = [name for name in names if written_before({}, name) is not None]
        return super().components_before(streams[0] if streams and site not in streams else site)

    def load_tokenizer(self) -> Any:
        if isinstance(self.tokenizer, str):
            self.tokenizer = _load_tokenizer(self.tokenizer)
        return super().load_tokenizer() if self.tokenizer is None else self.tokenizer

    def drop_logits(self) -> None:
        super().drop_logits()
        self.output = self.head = None

    def trial_ids(self, extra_rows: int = 0, extra_columns: int = 0) -> Tensor:
        """Return a mixture of two ids, nearly square so that it fits whichever axis is time."""
        size = min(4, self.max_positions or 4)
        rows, columns = np.arange(size + extra_rows), np.arange(size + extra_columns)
        mixture = (rows[:, None] + 1) * (columns + 2) // 3 % 2
        return torch.tensor(np.take(self.two_ids, mixture), device=self.device)

    def cells_per_batch(self, length: int, logits: bool = True) -> int:
        # The wider the tensors that a pass makes, the fewer tokens it takes.
        skips_head = self._narrows if logits else self.stops_early
        widths = [n for n in self.widths.values() if not (skips_head and n == self.n_logits)]
        widest = max([1, len(self.symbols or ()), *widths])
        return min(max(BATCH_ENTRIES // widest, 128), Model.batch_cells)

    def name_sites(self, taps: dict[str, Tap], read_only: Sequence[str] = ()) -> None:
        """Make a site of each of these that the survey found activations at."""
        self.taps = {site: tap for site, tap in taps.items() if tap in self.placements}
        self.sites = (*self.taps, *(site for group in self.summands for site in group.sites))
        self.editable_sites = tuple(site for site in self.sites if site not in read_only)

    def with_submodules(self, names: Sequence[str]) -> Self:
        """Return this model with a site for each of `names` that is a submodule."""
        twin, parts = copy.copy(self), self._submodules()
        added = {name: parts[name] for name in names if name in parts and name not in self.sites}
        for name, tap in added.items():
            if tap not in self.placements:
                raise ProbekitError(
                    f"The submodule {name!r} does not give one vector for each token: it is never "
                    "called, is called several times, or its output lacks the batch or time axis "
                    f"of the input. Choose another, such as {self.default_sites[0]!r}."
                )
        twin.name_sites(self.taps | added, [s for s in self.sites if s not in self.editable_sites])
        return twin

    def _submodules(self) -> dict[str, Tap]:
        return {path: Tap(path) for path, _ in self.network.named_modules()}

    def _with_network(self, network: nn.Module) -> Self:
        twin = super()._with_network(network)
        # A copy that still reached the original's weights would make a trained model's "untrained"
        # control the trained model itself.
        originals = {id(parameter) for parameter in self.network.parameters()}
        with twin.evaluating(), operands(lambda tensor: id(tensor) in originals) as reached:
            twin.call_tapped(twin.trial_ids(), ())
        if reached:
            raise ProbekitError(
                f"A copy of {self.name} still computes with the original's weights, so it is no "
                "copy. Have its forward and its hooks reach them through the module, "
                "not through a global variable."
            )
        return twin

    def _forward(self, ids: Tensor, sites: Sequence[str], edits: Sequence[Edit]) -> Outputs:
        return self._run(ids, sites, edits, ())

    def _activations(
        self, ids: Tensor, sites: Sequence[str], edits: Sequence[Edit]
    ) -> dict[str, Tensor]:
        return self._run(ids, sites, edits, (), logits=False).activations

    def translated(self, bos: int | None = None, symbols: Sequence[int] | None = None) -> Self:
        twin = super().translated(bos, symbols)
        if symbols is not None:
            twin._narrows = twin._can_narrow()
        twin.batch_cells = twin.cells_per_batch(1)
        return twin

    def _can_narrow(self) -> bool:
        """Return whether the symbols' logits come out the same when no others are computed."""
        kept, path, ids = self._output_ids(), self._output_layer, self.trial_ids()
        if kept is None or path is None or (self.n_logits or 0) < self._large_head:
            return False
        if self.head is None and type(self.network.get_submodule(path)) is not nn.Linear:
            return False
        with self.evaluating():
            full = super()._forward_over(kept, ids, (), ()).logits
            try:
                narrow = self._narrowed(kept, ids, (), ()).logits
            except ProbekitError:  # its forward counts on the whole vocabulary
                return False
        return full is not None and narrow is not None and close(narrow, full)

    def _forward_over(
        self, kept: list[int], ids: Tensor, sites: Sequence[str], edits: Sequence[Edit]
    ) -> Outputs:
        taps = [self.taps[s] for s in (*sites, *(edit.site for edit in edits)) if s in self.taps]
        if self._narrows and not any(self.widths.get(tap) == self.n_logits for tap in taps):
            return self._narrowed(kept, ids, sites, edits)
        return super()._forward_over(kept, ids, sites, edits)

    def _narrowed(
        self, kept: list[int], ids: Tensor, sites: Sequence[str], edits: Sequence[Edit]
    ) -> Outputs:
        """Run with only the `kept` rows of the head, which is most of a small model's work.

        The head is given an empty input, and its answer is replaced. Whatever scaling or capping
        follows it in the network still applies.
        """
        path = str(self._output_layer)
        head: Any = self.network.get_submodule(path)
        weight, bias = self._unembedding() or (head.weight, head.bias)
        held: list[Tensor] = []

        def hold(final: Tensor) -> Tensor:
            held.append(final)
            return final[:0]

        def answer(_: Tensor) -> Tensor:
            rows = weight[kept], None if bias is None else bias[kept]
            return nn.functional.linear(held.pop(), *rows)

        return self._run(ids, sites, edits, [(Tap(path, True), hold), (Tap(path), answer)])

    def _run(
        self,
        ids: Tensor,
        sites: Sequence[str],
        edits: Sequence[Edit],
        afterwards: Sequence[Visitor],
        logits: bool = True,
    ) -> Outputs:
        """Run one pass that reads and edits the sites, with the visitors `afterwards` last."""
        logits = logits and self.output is not None
        terms = SummandPass(self, self.summands, ids, sites, edits)
        edits = terms.edits
        # The edited come first, so that of two names for one tensor the other sees the edit.
        tapped = [site for site in (*(edit.site for edit in edits), *sites) if site in self.taps]
        calls: dict[str, list[Tensor]] = {site: [] for site in tapped}

        def visit(site: str, value: Any) -> Any:
            placement = self.placement_at(self.taps[site])
            # A network may be spread over devices. What it hands out is all on the first.
            cells, position = placement.cells(value, ids).to(ids.device), len(calls[site])
            here = [edit for edit in edits if edit.site == site]
            if placement.stepped:
                here = [replace(edit, start=0, stop=None) for edit in here if edit.covers(position)]
            for edit in here:
                cells = edit.apply(cells)
            calls[site].append(cells.clone())  # the network may go on to change it in place
            return placement.with_cells(value, cells) if here else None

        visitors: list[Visitor] = [(self.taps[site], partial(visit, site)) for site in calls]
        for total, visitor in terms.visitors:  # a term is read before its total is edited
            visitors.insert(0 if visitor[0] == self.taps[total] else len(visitors), visitor)

        def end_if_complete(_: Any) -> None:
            # A module that takes a long input in pieces passes a site once for each piece.
            lengths = (sum(x.shape[1] for x in calls.get(site, ())) for site in awaited)
            if terms.found.keys() >= set(sites) - awaited and all(n == length for n in lengths):
                raise PassEnded

        awaited, length, returned = set(sites) & calls.keys(), ids.shape[1], None
        if self.stops_early and not logits:
            whole = [tap for tap, _ in visitors if not self.placements.get(tap, _WHOLE).stepped]
            visitors += [(tap, end_if_complete) for tap in dict.fromkeys(whole)]
        with suppress(PassEnded):
            returned = self.call_tapped(self.as_taken(ids), [*visitors, *afterwards])
        calls |= {site: [term] for site, term in terms.found.items()}
        found = {site: self._joined(site, calls.get(site, []), ids) for site in sites}
        if self.output is None or not logits:
            return Outputs(None, found)
        scores = self._oriented(self.output).cells(returned, ids).to(ids.device)
        return Outputs(self._joined("its output", [scores], ids), found)

    def as_taken(self, ids: Tensor) -> Tensor:
        """Return ids [n, l] laid out as the network takes them."""
        return ids.T.contiguous() if self.time_first else ids

    def placement_at(self, tap: Tap) -> Placement:
        return self._oriented(self.placements[tap])

    def _oriented(self, placement: Placement) -> Placement:
        return placement.transposed() if self.time_first else placement

    def _joined(self, site: str, calls: list[Tensor], ids: Tensor) -> Tensor:
        joined = calls[0] if len(calls) == 1 else torch.cat(calls or [ids[:, :0]], dim=1)
        if joined.shape[:2] != ids.shape:
            raise ProbekitError(
                f"For {ids.shape[0]} sequences of {ids.shape[1]} tokens, {self.name} gave "
                f"{list(joined.shape[:2])} activations at {site}. If it crops long inputs, pass "
                "context= to wrap(). If it skips an id as padding, leave that out of token_ids=."
            )
        return joined

    def _unembedding(self) -> tuple[Tensor, Tensor] | None:
        if self.head is None:
            return None
        head: Any = self.network.get_submodule(self.head)
        return head.weight, head.weight.new_zeros(
            len(head.weight)
        ) if head.bias is None else head.bias

    def find_head(self, path: str, site: str) -> None:
        """Make `site` the final site, and `path` the head if it alone takes that to the logits."""
        if site not in self.sites:
            return
        self.final_site, self.head, self._output_layer = site, path, path
        with self.evaluating():
            logits, found = self._forward(self.trial_ids(), [site], ())
            head = self._unembedding()
            assert head is not None
            linear = nn.functional.linear(found[site], *(x.to(self.device) for x in head))
        if logits is None or not same_predictions(linear, logits):
            self.head = None


def _two_ids(network: nn.Module) -> list[int]:
    """Return the lowest two ids that are not padding, which a network may skip."""
    tables = [part for part in network.modules() if isinstance(part, nn.Embedding)]
    padding = {table.padding_idx for table in tables if table.num_embeddings > 2}
    ids = [id_ for id_ in range(3) if id_ not in padding][:2]
    return ids if len(ids) == 2 else [0, 1]


def _load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        # Where its files are missing, transformers 5 makes one of the special tokens alone.
        if set(tokenizer.get_vocab()) <= set(tokenizer.get_added_vocab()):
            raise ValueError("The tokenizer has no vocabulary.")
    except Exception as error:  # transformers and the hub client raise many kinds
        raise ProbekitError(
            f"Could not load a tokenizer from {name}. Save one there, or give token ids in place "
            "of text."
        ) from error
    return tokenizer


def same_predictions(a: Tensor, b: Tensor) -> bool:
    """Return whether two arrays of logits give the same probabilities, up to rounding."""
    tolerance = max(1e-4, 8 * torch.finfo(a.dtype).eps)
    return a.shape == b.shape and torch.allclose(
        a.float().log_softmax(-1), b.float().log_softmax(-1), atol=tolerance, rtol=tolerance
    )
