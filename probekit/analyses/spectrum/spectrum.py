"""`spectrum`: how many dimensions each site takes, beside untrained networks and the belief."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any

from probekit.analyses.spectrum.assembly import spectrum_result
from probekit.analyses.spectrum.measuring import Measurer
from probekit.analyses.spectrum.result import Spectrum
from probekit.errors import ProbekitError, require_int
from probekit.evidence.dataset import Request
from probekit.evidence.dry_run import end_of_checks
from probekit.evidence.setup import set_up
from probekit.evidence.sources import split_concat
from probekit.evidence.untrained import UNTRAINED_DRAWS, for_each_untrained
from probekit.linear.moments import MAX_WIDTH
from probekit.models.checkpoints.loading import load
from probekit.models.checkpoints.series import checkpoint_openers, is_series
from probekit.processes.process import Process
from probekit.progress import progress_bar
from probekit.threads import sharing_cores
from probekit.training.history import History


@sharing_cores()
def spectrum(
    model: Any,
    process: Process | None = None,
    *,
    sites: str | Sequence[str] | None = None,
    length: int | None = None,
    data: Any = None,
    max_rows: int = 20_000,
    directions: int | None = None,
    untrained: Any = None,
    untrained_draws: int = UNTRAINED_DRAWS,
    max_memory_gb: float | None = None,
    config: Any = None,
    bos: int | str | None = None,
    token_ids: Sequence[int | str] | None = None,
    causal: bool = True,
    seed: int = 0,
    device: str | None = None,
    progress: bool = True,
) -> Spectrum:
    """Count the dimensions that each site takes, beside untrained networks and the belief.

    For a product, it also measures how far the directions of its factors overlap.

    Args:
        model: A model or a checkpoint's path. For the figures across training too: a folder of
            checkpoints, a run folder, the result of `train`, or a mapping from step to model.
        process: Supplies the sequences and the beliefs. Without one, pass `data`.
        sites: Where to read. Each block's output by default. The tests are at the last.
        directions: For a product, how many of each factor's leading directions are compared. By
            default, the smaller d95 of the two factors' own beliefs.
        config: For a path, as in `load`; so are `bos`, `token_ids` and `causal`.

    The other arguments are those of `probe`, with fewer rows by default.
    """
    if process is None and data is None:
        raise ProbekitError("There are no sequences to read. Pass a process, or yours as data=.")
    if split_concat(sites)[1]:
        raise ProbekitError("A spectrum is of one site at a time. Leave 'concat' out of sites.")
    openers = _openers(model, config=config, bos=bos, token_ids=token_ids, causal=causal)
    *earlier, last = openers
    ready = partial(
        set_up, sites=sites, length=length, data=data, max_rows=max_rows, untrained=untrained,
        untrained_draws=untrained_draws, max_memory_gb=max_memory_gb, device=device,
    )  # fmt: skip
    request = Request(process=process, target=None, seed=seed, is_scored=False)
    setup = ready(openers[last](), request)
    widths = setup.source.features.widths
    require_int("The width of the widest site", max(widths.values()), 1, MAX_WIDTH)
    measurer = Measurer(setup, max_rows, directions)
    end_of_checks()

    n_networks = len(openers) + sum(map(len, setup.untrained.values()))
    with progress_bar(n_networks, "Counting dimensions", progress) as bar:

        def measured(network: Any, features: Any = None) -> Any:
            found = measurer.measure(network, features)
            bar.update()
            return found

        by_step, kls = {}, {}
        for step in (*earlier, last):
            own = setup if step == last else ready(openers[step](), setup.dataset)
            if own.source.features.widths != widths:
                raise ProbekitError(
                    "These checkpoints have different sites. Pass those of one model."
                )
            by_step[step] = measured(own.model, own.source.features)
            error = own.prediction_error()
            kls[step] = None if error is None else error.mean
        families, notes = for_each_untrained(setup.untrained, measured)
    return spectrum_result(measurer, by_step, kls, families, notes)


def _openers(model: Any, **loading: Any) -> Mapping[int | None, Callable[[], Any]]:
    """By step in rising order, a function that gives the model. A lone model has no step."""
    is_path = isinstance(model, str | os.PathLike)
    if not is_path and loading != {"config": None, "bos": None, "token_ids": None, "causal": True}:
        raise ProbekitError(
            "config, bos, token_ids and causal say how to open a path. For a model, pass them to "
            "load() or wrap()."
        )
    by_step = isinstance(model, Mapping) and all(isinstance(key, Integral) for key in model)
    are_several = by_step or isinstance(model, History | list | tuple)
    if are_several or (is_path and is_series(model)):
        openers = checkpoint_openers(model, partial(load, **loading))
        return {step: openers[step] for step in sorted(openers)}
    return {None: partial(load, model, **loading) if is_path else lambda: model}
