"""Sites that no submodule returns, such as one head's write: each is a term of another site.

A term is computed from what passes a tap. What an edit changes in it is added to its total.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from probekit.models.edit import Edit
from probekit.models.model import Model
from probekit.models.wrapping.taps import Tap, Visitor


@dataclass(frozen=True)
class Summands:
    """Some terms of the activations at `total`.

    Attributes:
        tap: What they are computed from. None if they can be computed before the pass.
        compute: From the model, the ids, what passed the tap and some indices into `sites`, those
            terms. [n, l, d]
    """

    sites: tuple[str, ...]
    total: str
    tap: Tap | None
    compute: Callable[[Any, Tensor, Any, list[int]], list[Tensor]]


class SummandPass:
    """What one pass must do so that these sites are read and these edits made.

    Attributes:
        visitors: For each total, those that compute its terms.
        edits: Those given, with each edit of a term turned into one of its total.
        found: The terms, filled in as the pass reaches them.
    """

    def __init__(
        self,
        model: Model,
        groups: Sequence[Summands],
        ids: Tensor,
        sites: Sequence[str],
        edits: Sequence[Edit],
    ) -> None:
        self.visitors: list[tuple[str, Visitor]] = []
        self.found: dict[str, Tensor] = {}
        self._given, self._changes = edits, dict[str, Tensor]()
        edited = {edit.site for edit in edits}
        totals = {site: group.total for group in groups for site in group.sites}
        self.edits = [
            *(
                Edit(totals[site], partial(self._changed, site))
                for site in totals
                if site in edited
            ),
            *(edit for edit in edits if edit.site not in totals),
        ]
        needed = edited | set(sites)
        for group in groups:
            wanted = [index for index, site in enumerate(group.sites) if site in needed]
            visit = partial(self._compute, model, group, ids, wanted)
            if wanted and group.tap is None:
                visit(None)
            elif wanted and group.tap is not None:
                self.visitors.append((group.total, (group.tap, visit)))

    def _compute(
        self, model: Model, group: Summands, ids: Tensor, wanted: list[int], seen: Any
    ) -> None:
        for index, term in zip(wanted, group.compute(model, ids, seen, wanted), strict=True):
            site = group.sites[index]
            self.found[site] = term = term.to(ids.device, copy=True)
            for edit in self._given:
                if edit.site == site:
                    self.found[site] = edit.apply(self.found[site])
                    self._changes[site] = self.found[site] - term

    def _changed(self, site: str, total: Tensor) -> Tensor:
        return total + self._changes[site]
