"""Any `nn.Module` as a model. What kind of network it is comes from running small inputs."""

import copy
import inspect
from bisect import bisect
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from probekit.errors import ProbekitError
from probekit.models.components import head_site
from probekit.models.model import Outputs
from probekit.models.wrapping.entries import choose_entries
from probekit.models.wrapping.stream.heads import multihead_pattern
from probekit.models.wrapping.stream.search import ancestors, attention_layers, find_components
from probekit.models.wrapping.survey import survey
from probekit.models.wrapping.tapped import ROOT, Tapped, same_predictions
from probekit.models.wrapping.taps import Placement, Tap
from probekit.processes.process import Process

_LONGEST_TRIAL = 130
_CONTEXT_NAMES = ("block_size", "n_ctx", "max_position_embeddings", "max_seq_len", "context_length")


class PlainModule(Tapped):
    """A user's module. Its sites are its submodules, and `<head>.input` before its last layer."""

    _needs_targets = False
    _gives_probabilities = False
    _head_is_doubtful = False

    def __init__(
        self, module: nn.Module, context: int | None, time_first: bool | None, logits: bool | None
    ) -> None:
        super().__init__(module, context or _declared_context(module))
        taps = {path: Tap(path) for path, _ in module.named_modules() if path}
        inputs = [Tap(path, before=True) for path in self._paths_of(nn.Linear)]
        holders = {path for layer in attention_layers(module) for path in ancestors(layer)}
        inputs += [Tap(path, before=True) for path in sorted(holders)]
        found = survey(self, [*taps.values(), *inputs])
        if not found[ROOT] and "targets" in inspect.signature(module.forward).parameters:
            self._needs_targets = True
            found = survey(self, [*taps.values(), *inputs])
            self.assume(
                f"{self.name} gives its output at every position only when it has targets, so it "
                "is called with targets= all zero."
            )
        self.name_sites(taps | ({"output": ROOT} if "output" not in taps else {}))
        if not self.sites:
            raise ProbekitError(
                f"Neither {self.name} nor any of its submodules returns a tensor with a batch axis "
                "and a time axis. If its output is the state after the whole sequence, have it "
                "return that state at every position."
            )
        self.time_first = self._takes_time_first() if time_first is None else time_first
        self._read_embeddings()
        head = None if logits is False else self._find_logits(found[ROOT], insist=bool(logits))
        self.default_sites = self._blocks(head)
        if self.max_positions is None and self.device.type == "cpu":  # a GPU may not recover
            self.max_positions = self._longest_input()
        if head is not None:
            self.name_sites(self.taps | {f"{head}.input": Tap(head, before=True)})
            self.find_head(head, f"{head}.input")
        self.entry_choices = choose_entries(self, found)
        find_components(self)
        if self.default_sites == ("output",) and any(True for _ in module.children()):
            self.assume(
                f"No submodule of {self.name} gives one vector for each token, so what it returns "
                "is the only site."
            )

    def for_process(self, process: Process) -> Self:
        model = self
        if self._head_is_doubtful and process.predicts == "next_token":
            fitting = (process.n_outputs, process.n_outputs + self._offset)
            if self.n_logits not in fitting:  # a last linear layer, but not one over the vocabulary
                model = copy.copy(self)
                model._go_without_logits(could_insist=True)
        return super(PlainModule, model).for_process(process)

    def call(self, ids: Tensor) -> Any:
        if self._needs_targets:  # without them, nanoGPT gives the last position's logits alone
            return self.network(ids, targets=torch.zeros_like(ids))
        return self.network(ids)

    def _forward(self, ids: Tensor, sites: Any, edits: Any) -> Outputs:
        logits, found = super()._forward(ids, sites, edits)
        if logits is not None and self._gives_probabilities:
            logits = logits.clamp(min=torch.finfo(logits.dtype).tiny).log()
        return Outputs(logits, found)

    def _attention(self, ids: Tensor) -> dict[str, Tensor]:
        patterns: dict[str, Tensor] = {}

        def keep(block: int, layer: nn.Module, given: Any) -> None:
            patterns[f"blocks.{block}"] = multihead_pattern(layer, given).to(ids.device)

        # Where the heads add up to the layer's output, the pattern is the one that it used.
        visitors = [
            (Tap(path, arguments=True), partial(keep, block, self.network.get_submodule(path)))
            for block, path in self.attention_paths.items()
            if head_site(block, 0) in self.sites
        ]
        self.call_tapped(self.as_taken(ids), visitors)
        return patterns or super()._attention(ids)

    def _paths_of(self, kind: Any) -> list[str]:
        return [path for path, part in self.network.named_modules() if isinstance(part, kind)]

    def _trial(self, ids: Tensor) -> dict[str, Tensor]:
        with self.evaluating():
            return self._forward(ids, self.sites, ()).activations

    def _takes_time_first(self) -> bool:
        """Return whether time is the first axis: a change spreads, or states vary, down it."""
        stepped = [
            self.placements[tap] for tap in self.taps.values() if self.placements[tap].stepped
        ]
        if stepped:
            down, across = (any(placement.axes[i] is None for placement in stepped) for i in (0, 1))
        else:
            ids, changed = self.trial_ids(), self.trial_ids()
            changed[0, 0] = sum(self.two_ids) - ids[0, 0]
            pairs = list(zip(self._trial(ids).values(), self._trial(changed).values(), strict=True))
            down = any(_differ(a[1:, 0], b[1:, 0]) for a, b in pairs)
            across = any(_differ(a[0, 1:], b[0, 1:]) for a, b in pairs)
            if not down and not across:
                constant = self._trial(torch.full_like(ids, self.two_ids[1])).values()
                down = any(_differ(x[1:], x[:-1]) for x in constant)
                across = any(_differ(x[:, 1:], x[:, :-1]) for x in constant)
        if down and not across:
            self.assume(
                f"{self.name} treats the first axis of its input as time, so it is given ids as "
                "[time, batch]. Pass time_first=True to confirm that. If it was trained on "
                "[batch, time], one of its layers lacks batch_first=True."
            )
        return down and not across

    def _read_embeddings(self) -> None:
        """Take the vocabulary and the context from the tables that are given ids and positions."""
        ids = self.trial_ids(-1, 0)

        def note(table: Any, value: Any) -> None:
            if not isinstance(value, Tensor) or value.is_floating_point():
                return
            if any(torch.equal(value.flatten(), order.flatten()) for order in (ids, ids.T)):
                self.n_embeddings = min(self.n_embeddings or 2**63, table.num_embeddings)
            elif value.unique().tolist() == list(range(ids.shape[1])) and _counts_up(value):
                self.max_positions = min(self.max_positions or 2**63, table.num_embeddings)

        tables = {path: self.network.get_submodule(path) for path in self._paths_of(nn.Embedding)}
        visitors = [(Tap(path, before=True), partial(note, part)) for path, part in tables.items()]
        with self.evaluating():
            self.call_tapped(self.as_taken(ids), visitors)

    def _longest_input(self) -> int | None:
        """Return the longest input that runs, or None if that is past the default length."""

        def fails(length: int) -> bool:
            ids = torch.full((2, length), self.two_ids[1], device="cpu")
            try:
                with self.evaluating():
                    self._forward(ids, self.default_sites, ())
            except ProbekitError:
                return True
            return False

        lengths = range(len(self.trial_ids()), _LONGEST_TRIAL + 1)
        return lengths[bisect(lengths, False, 1, key=fails) - 1] if fails(lengths[-1]) else None

    def _find_logits(self, candidates: list[Placement], insist: bool) -> str | None:
        """Set `output`, and return the linear layer that it came from, if one did.

        Hidden states mistaken for logits would give a plausible KL that means nothing.
        """
        linears = [path for path in self._paths_of(nn.Linear) if path in self.sites]
        for placement in sorted(candidates, key=lambda placement: placement.key != "logits"):
            self.output, self._gives_probabilities = placement, False
            with self.evaluating():
                output, found = self._forward(self.trial_ids(), linears, ())
            assert output is not None
            if output.min() >= 0 and (output.sum(-1) - 1).abs().max() < 1e-3:
                self._gives_probabilities, output = True, output.log()
            head = next((path for path in linears if same_predictions(found[path], output)), None)
            self.n_logits = output.shape[-1]
            evident = placement.key == "logits" or self._gives_probabilities or insist
            fits = evident or self.n_logits == self.n_embeddings
            if fits or head is not None:
                self._head_is_doubtful = not fits and self.n_embeddings is not None
                self._note_rivals(placement, candidates)
                return head
        if insist:
            raise ProbekitError(
                f"{self.name} does not return a vector for every position. Have it return logits "
                "as [batch, time, vocabulary], or pass logits=False."
            )
        self._go_without_logits(could_insist=bool(candidates))
        return None

    def _note_rivals(self, chosen: Placement, candidates: list[Placement]) -> None:
        if chosen.key == "logits" or len(candidates) == 1:
            return
        with self.evaluating():
            returned = self.call_tapped(self.trial_ids(), ())
        if (
            sum(
                placement.cells(returned, self.trial_ids()).shape[-1] == self.n_logits
                for placement in candidates
            )
            > 1
        ):
            self.assume(
                f"{self.name} returns several tensors that could be its logits, and entry "
                f"{chosen.key!r} was taken. To choose another, return it in a dict as 'logits'."
            )

    def _go_without_logits(self, could_insist: bool) -> None:
        self.drop_logits()
        self._head_is_doubtful = False
        choices = "logits=True or logits=False" if could_insist else "logits=False"
        self.assume(
            f"What {self.name} returns does not look like logits at every position, so its "
            f"predictions are not checked. Pass {choices} to settle it."
        )

    def _blocks(self, head: str | None) -> tuple[str, ...]:
        """Return the recurrent layers and members of lists, or else the top-level submodules."""
        modules = dict(self.network.named_modules())
        inner = [site for site in self.sites if site in modules and site != head]
        inner = [site for site in inner if site != "_orig_mod"]  # all of a compiled module
        blocks = [site for site in inner if _is_block(site, modules)]
        idle = nn.Embedding | nn.Dropout | nn.Identity | nn.Softmax | nn.LogSoftmax
        blocks = blocks or [site for site in inner if not isinstance(modules[site], idle)]
        outermost = [site for site in blocks if not set(ancestors(site)) & set(blocks)]
        return tuple(outermost or inner or self.sites)

    def check_default_sites(self) -> None:
        """Require that sites be named, if the default ones miss a layer that does the work.

        What is left, such as the embedding, would get a verdict that says nothing of the model.
        """
        modules, chosen = dict(self.network.named_modules()), set(self.default_sites)
        unreadable = sorted(self.called - {"", *self.sites})
        blocks = [path for path in unreadable if _is_block(path, modules)]
        unread = [path for path in blocks if not chosen & set(ancestors(path))]
        mixing = self._sites_that_mix()
        if unread:
            cause = f"{unread[0]!r} is called several times, or does not give a vector a token"
        elif mixing and not chosen & set(mixing):
            cause = f"{self.default_sites[0]!r} sees one token alone"
        else:
            return
        example = self.final_site or [*self.sites, *mixing][-1]
        self.default_sites = (example,)
        self._sites_needed = (
            f"The layer that does the work of {self.name} cannot be read: {cause}. Name what to "
            f"read, as in sites=[{example!r}], or pass that layer's output [batch, time, width] "
            "through an nn.Identity and name that."
        )

    def _sites_that_mix(self) -> list[str]:
        """Return the sites at which the first token of a sequence reaches a later position."""
        ids, changed = self.trial_ids(), self.trial_ids()
        changed[:, 0] = sum(self.two_ids) - ids[:, 0]
        first, second = self._trial(ids), self._trial(changed)
        return [site for site in first if _differ(first[site][:, 1:], second[site][:, 1:])]


def _is_block(path: str, modules: dict[str, nn.Module]) -> bool:
    """Return whether a submodule is a recurrent layer, or one of a stack of layers."""
    part, parent = modules[path], modules[path.rpartition(".")[0]]
    listed = isinstance(parent, nn.ModuleList) and any(True for _ in part.parameters())
    chained = isinstance(parent, nn.Sequential) and _is_repeated(part, parent)
    recurrent = isinstance(part, nn.RNNBase | nn.RNNCellBase)
    return (listed or chained or recurrent) and not isinstance(part, nn.Embedding)


def _is_repeated(part: nn.Module, parent: nn.Module) -> bool:
    alike = sum(type(other) is type(part) for other in parent.children())
    return any(True for _ in part.children()) and alike > 1


def _declared_context(module: nn.Module) -> int | None:
    holders = (module, getattr(module, "config", None), getattr(module, "cfg", None))
    values = (getattr(holder, name, None) for holder in holders for name in _CONTEXT_NAMES)
    return next((value for value in values if type(value) is int and value > 1), None)


def _counts_up(ids: Tensor) -> bool:
    """Return whether the ids are positions, and not the distances between them."""
    return all(bool((ids.diff(dim=axis) >= 0).all()) for axis in range(ids.dim()))


def _differ(a: Tensor, b: Tensor) -> bool:
    return bool((a - b).abs().max() > 32 * torch.finfo(a.dtype).eps * a.abs().max())
