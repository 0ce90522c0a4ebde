"""What a model remembers of a prefix, and reading on from that.

A transformer remembers its cache: every block's keys and values at every earlier position. A
recurrent model remembers its layers' states. Any other model reads the prefix again.

Dimensions: n sequences, T tokens read so far, l new tokens, t entries of a memory (one for each id
in a cache, one in all for a state), W the width of an entry, O outputs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from probekit.arrays import to_numpy
from probekit.errors import ProbekitError
from probekit.models.edit import Edit
from probekit.models.model import Model, Outputs
from probekit.models.resuming import CACHE, Resume, way_to_resume
from probekit.models.wrapping.lens import LensModel
from probekit.models.wrapping.taps import close


@dataclass(frozen=True, eq=False)
class Past:
    """Some prefixes that have been read.

    Attributes:
        tokens: The prefixes. [n, T]
        parts: The memory, as two tensors [n, t, ...] for each block: its keys and its values, or
            its state and its latest inputs. It is empty if the model shows none.
    """

    tokens: Tensor
    parts: Sequence[Tensor] = ()

    def memory(self) -> Tensor:
        """Return the parts side by side. [n, t, W]"""
        return torch.cat([part.flatten(2).to(self.tokens.device) for part in self.parts], dim=2)

    def blocks(self) -> list[slice]:
        """Return each block's columns in `memory`."""
        ends = [0, *accumulate(self._widths())][::2]
        return list(map(slice, ends, ends[1:]))

    def repeated(self, times: int, memory: Tensor | None = None) -> Past:
        """Return several copies end to end, perhaps with another memory [times * n, t, W]."""
        if memory is None:
            parts = [torch.cat([part] * times) for part in self.parts]
        else:
            pieces = zip(memory.split(self._widths(), dim=2), self.parts, strict=True)
            parts = [new.reshape(len(new), *old.shape[1:]).to(old) for new, old in pieces]
        return Past(self.tokens.repeat(times, 1), parts)

    def _widths(self) -> list[int]:
        return [math.prod(part.shape[2:]) for part in self.parts]


class Reading(NamedTuple):
    logits: Tensor | None  # [n, predictions, O]
    activations: dict[str, Tensor]  # [n, l, d]
    past: Past


class Reader:
    """Runs a model on from a `Past`, and computes only the logits that are asked for.

    Each short cut is tried on a small input first, and is taken only if it gives the model's own
    logits.

    Attributes:
        site: The name of the whole memory, "cache" or "state". None if the model shows none.
        block_sites: The name of each block's cache.
        width: W, or 0 without a memory.
    """

    def __init__(self, model: Model) -> None:
        self.model, self.width = model, 0
        self.site: str | None
        self._resume: Resume | None
        self.site, self._resume = way_to_resume(model) or (None, None)
        self.block_sites: list[str] = []
        self._head = model.unembedding()
        if self.site is None and self._head is None:
            return
        shape, generator = (2, min(model.context or 6, 6)), torch.Generator().manual_seed(0)
        tokens = torch.randint(model.n_tokens or 2, shape, generator=generator, device="cpu")
        logits, found = model.run(tokens, model.final_site or ())
        assert logits is not None
        if self._head and not close(F.linear(found[str(model.final_site)], *self._head), logits):
            self._head = None
        past = self._past_if_whole(tokens, logits) if self.site else None
        if past is None:
            self.site = self._resume = None
            return
        self.width = past.memory().shape[2]
        if self.site == CACHE:
            self.block_sites = [f"blocks.{block}.{CACHE}" for block in range(len(past.blocks()))]

    @property
    def memory_sites(self) -> list[str]:
        return [] if self.site is None else [self.site, *self.block_sites]

    @property
    def skips_prefix(self) -> bool:
        """Whether reading on costs only the new tokens. transformer-lens reads them all again."""
        return self.site is not None and not isinstance(self.model, LensModel)

    @property
    def skips_head(self) -> bool:
        """Whether logits are computed only where they are asked for."""
        return self._head is not None

    def columns(self, site: str, past: Past) -> slice:
        """Return the columns of `past.memory()` that one of `memory_sites` stands for."""
        return slice(None) if site == self.site else past.blocks()[self.block_sites.index(site)]

    def read(
        self,
        past: Past | None,
        tokens: Any,
        sites: Sequence[str] = (),
        edits: Sequence[Edit] = (),
        predictions: int = 0,
    ) -> Reading:
        """Read tokens [n, l] after a past, or from the start.

        Args:
            past: What `read` returned for the tokens before these.
            tokens: There may be none.
            sites: What to read, at the new tokens.
            edits: Their positions count from the first new token.
            predictions: At how many of the last tokens to give the logits.
        """
        new = torch.tensor(to_numpy(tokens), dtype=torch.long, device=self.model.device)
        past = past or Past(new[:, :0])
        whole, length = torch.cat([past.tokens, new], dim=1), new.shape[1]
        if not length or not (self.site or sites or predictions):
            return Reading(None, {}, replace(past, tokens=whole))
        # Reading the final site makes a pass run every block, without its head.
        last = self.model.final_site
        by_model = last is None or (predictions > 0 and self._head is None)
        asked = list(dict.fromkeys([*sites, *([] if last is None else [last])]))
        (logits, found), parts = self._pass(past, whole, asked, edits, by_model)
        if predictions and self._head and last:
            logits = F.linear(found[last][:, -predictions:], *self._head)
        return Reading(
            logits[:, -predictions:] if predictions and logits is not None else None,
            {site: found[site][:, -length:] for site in sites},
            Past(whole, parts),
        )

    def _pass(
        self, past: Past, whole: Tensor, sites: Sequence[str], edits: Sequence[Edit], logits: bool
    ) -> tuple[Outputs, Sequence[Tensor]]:
        model, known = self.model, past.tokens.shape[1]
        if self._resume is None:
            later = [edit.shifted(known) for edit in edits]
            return model.run(whole, sites, later, logits=logits), ()
        start = known + model._offset if known else 0  # a BOS is read with the first token
        later = [edit.shifted(0 if known else model._offset) for edit in edits]
        with model.evaluating():
            return self._resume(model, model._ids(whole), start, past.parts, sites, later, logits)

    def _past_if_whole(self, tokens: Tensor, logits: Tensor) -> Past | None:
        """Return the past of some prefixes, if its memory alone gives their later logits."""
        later = tokens.shape[1] // 2
        try:
            past = self.read(None, tokens[:, :-later]).past
            forgetful = replace(past, tokens=(past.tokens == 0).long())
            found = self.read(forgetful, tokens[:, -later:], predictions=later).logits
        except ProbekitError:  # the network keeps a cache of another kind
            return None
        is_whole = past.parts and found is not None and close(found, logits[:, -later:])
        return past if is_whole else None
