"""The one loop over the checkpoints of a training, for every analysis that follows one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import pandas as pd

from probekit.errors import ProbekitError
from probekit.models.checkpoints.loading import as_model, load_quietly
from probekit.models.checkpoints.series import checkpoint_openers
from probekit.progress import progress_bar

Found = TypeVar("Found")


@dataclass(frozen=True, eq=False)
class Checkpoints:
    """The checkpoints of one training, each of which is known to open.

    Attributes:
        last: The model of the latest step, on which an analysis checks its request.
        earlier: For each other step, a function that opens it, so that one at a time is held.
    """

    last_step: int
    last: Any
    earlier: Mapping[int, Callable[[], Any]]

    @classmethod
    def opened(cls, source: Any, *, same_sites: bool, **loading: Any) -> Checkpoints:
        """Open every checkpoint once, so that a damaged one is refused before any long work.

        Args:
            source: A folder, the result of `train`, or a mapping from step to model.
            same_sites: Whether to refuse checkpoints whose sites differ from the last one's.
            loading: The options of `load`, for a folder.
        """
        open_file = partial(load_quietly, **loading)  # the result states what was assumed
        earlier = dict(sorted(checkpoint_openers(source, open_file).items()))
        last_step, open_last = earlier.popitem()
        last = as_model(open_last())
        for step, open_one in earlier.items():
            model = as_model(open_one())
            if same_sites and list(model.sites) != list(last.sites):
                raise ProbekitError(
                    f"Checkpoints {step:,} and {last_step:,} have different sites. Pass those of "
                    "one model."
                )
        return cls(last_step, last, earlier)

    def analysed(
        self,
        analyse_last: Callable[[], Found],
        analyse: Callable[[Any, Found], Found],
        label: str,
        progress: bool,
    ) -> dict[int, Found]:
        """Return what is found at each step, in rising order.

        `analyse_last` finishes the work that was planned on the last model, and `analyse` does the
        same from the start for an earlier one, given also what was found at the last.
        """
        found = {}
        with progress_bar(len(self.earlier) + 1, label, progress) as bar:
            found[self.last_step] = analyse_last()
            bar.update()
            for step, open_one in self.earlier.items():
                found[step] = analyse(open_one(), found[self.last_step])
                bar.update()
        return dict(sorted(found.items()))


def true_since(flags: pd.Series) -> int:
    """Return the first step from which `flags`, by step, is true without a break to the last."""
    unbroken = flags.fillna(False).to_numpy(bool)[::-1].cumprod().sum()
    return int(flags.index[-unbroken])
