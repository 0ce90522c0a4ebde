"""`localise`: which heads and MLPs write a target, and which are needed for it."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from probekit.analyses.localise.attention import attention_by_lag, decay_table, predicted_decay
from probekit.analyses.localise.components import (
    LEAST_SHARE,
    HeldOutReadout,
    ablate,
    ablation_means,
    component_table,
    covariances,
)
from probekit.analyses.localise.result import LocalisationResult, Summary
from probekit.data.rows import Rows, every_position
from probekit.errors import ProbekitError
from probekit.evidence.dataset import Dataset, Request
from probekit.evidence.evaluation import Scorer, evaluate
from probekit.evidence.probe_results.assembly import target_result
from probekit.evidence.readouts.features import Features
from probekit.evidence.setup import Setup, ready_model, set_up
from probekit.evidence.targets import ClassesSpec
from probekit.evidence.untrained import UNTRAINED_DRAWS
from probekit.models.components import stream_up_to
from probekit.models.model import Model
from probekit.plans import Plan, planned
from probekit.processes.process import Process
from probekit.progress import progress_bar

_MAX_STEPS = 9  # sites of the stream that are probed
_SUM_TOLERANCE = 0.01  # how far from 1 the shares may sum without a warning
_ROWS, _ROWS_IF_LARGE = 20_000, 5000


@planned
def localise(
    model: Any,
    process: Process | None = None,
    *,
    target: str | Any = "beliefs",
    texts: Any = None,
    labels: Any = None,
    pool: str | None = None,
    classes: ClassesSpec = None,
    groups: Any = None,
    mask: Any = None,
    site: str | None = None,
    length: int | None = None,
    data: Any = None,
    max_rows: int | None = None,
    untrained: Any = None,
    untrained_draws: int = UNTRAINED_DRAWS,
    max_memory_gb: float | None = None,
    seed: int = 0,
    device: str | None = None,
    progress: bool = True,
) -> Plan[LocalisationResult]:
    """Split a probe's readout among the heads, MLPs and embeddings, and ablate each in turn.

    A component may write a target that nothing reads, or be needed without writing it, so the two
    are reported apart. It takes one pass over the model for each component.

    Args:
        model: A transformer: probekit's, or a live transformer-lens or Hugging Face one. It is not
            changed.
        process: Supplies the sequences, the beliefs and the ideal predictions. Without one, pass
            `texts` or `data`; the unedited model's predictions then stand in for the ideal ones.
        target: One target, as in `probe`: a name, or a function of the tokens.
        texts: Strings, lists of words or conversations, as in `probe`.
        labels: One for each text or sequence, or for each of its words or tokens.
        pool: One of "last", "first" and "mean", as in `probe`. Each component is pooled likewise,
            and the predictions are those made at the last token of the text or word.
        classes: Whether the target is classes, as in `probe`. Their logits are what is split.
        groups: A name for each text or sequence. A group is held out whole.
        mask: True where a label is to be used. A component is ablated at every position.
        site: Where in the residual stream to take the readout. By default, after the last block.
        length: The longest prefix, with the default of `probe`.
        data: Your own sequences, in place of the process's.
        max_rows: Every prefix is used if there are no more than this; otherwise a sample. By
            default 20,000, or 5,000 past ten million parameters.
        untrained: Untrained models of your own, as a further control for the probe.
        untrained_draws: How many untrained networks to make for the probe, of each kind.
        max_memory_gb: The budget for activations and covariances, as in `probe`.
        seed: Sets the sample, the folds and the controls.
        device: Where to run the model; CUDA where present.
        progress: Whether to show a bar.
    """
    request = Request(
        process=process, target=target, labels=labels, classes=classes, groups=groups, mask=mask,
        seed=seed, texts=texts, pool=pool,
    )  # fmt: skip
    if not isinstance(pool, str | None):
        raise ProbekitError(f"localise takes one pool, got {pool!r}. Call it once for each.")
    ready = ready_model(model, process, device)
    site = _checked_site(ready, site)
    components, not_a_sum = _components(ready, site)
    if max_rows is None:
        max_rows = _ROWS_IF_LARGE if ready.is_large else _ROWS
    setup = set_up(
        ready, request, sites=_steps(ready, site), length=length, data=data, max_rows=max_rows,
        untrained=untrained, untrained_draws=untrained_draws, max_memory_gb=max_memory_gb,
        device=device,
    )  # fmt: skip
    dataset = setup.dataset
    if len(dataset.targets) != 1:
        names = ", ".join(repr(own.name) for own in dataset.targets[:8]) or "none"
        raise ProbekitError(f"localise takes one target, but got {names}. Call it once for each.")
    return Plan(_run, setup, site, components, not_a_sum, progress)


def _run(
    setup: Setup, site: str, components: dict[str, str], not_a_sum: str | None, progress: bool
) -> LocalisationResult:
    model, dataset = setup.model, setup.dataset
    process, seed, (own,) = dataset.process, dataset.seed, dataset.targets
    evaluation = evaluate(Scorer(dataset), setup.source, progress)
    probe, width = target_result(evaluation, own), setup.source.features.widths[site]
    probed: Any = probe.table.loc[site]
    readout = HeldOutReadout(dataset, site, width, evaluation.model[own.name][site].by_fold)

    parts, everywhere = list(components.values()), _at_every_position(dataset)
    shares = None if not_a_sum else covariances(model, readout, parts)
    found = model.activations(dataset.rows.prefix(0), parts)
    widths = Features({name: x.shape[-1] for name, x in found.items()})
    is_positional = probed["position_r2"] >= LEAST_SHARE
    means = ablation_means(model, everywhere, widths, keep_position=not is_positional)
    with progress_bar(len(dataset.rows) * (1 + len(means)), "Ablating", progress) as bar:
        ablations = ablate(model, readout, means, bar.update)
    table = component_table(dataset, components, shares, means, ablations, probed["untrained_r2"])

    notes = [not_a_sum, model.missing_components, _unaccounted(table)]
    try:
        attention = attention_by_lag(model, everywhere, seed)
    except ProbekitError as error:
        attention, notes = pd.DataFrame(), [*notes, str(error)]
    predicted = predicted_decay(process)
    decay = decay_table(attention, predicted)
    words = Summary(
        target=own.name, site=site, probed=probed, table=table, context_kl=ablations.context_kl,
        has_process=process is not None, decay=decay, predicted_decay=predicted,
    )  # fmt: skip
    return LocalisationResult(
        summary=words.text(),
        checks=words.checks(),
        table=table,
        warnings=(*filter(None, notes), *probe.warnings),
        settings=dict(probe.settings)
        | {"reference": "unedited model" if process is None else "ideal observer"},
        site=site,
        verdict=None if pd.isna(probed["verdict"]) else str(probed["verdict"]),
        r2=float(probed["r2"]),
        untrained_r2=float(probed["untrained_r2"]),
        kl=float(table["kl"].iloc[0]),
        probe=probe,
        attention=attention,
        decay=decay,
        predicted_decay=predicted,
    )


def _checked_site(model: Model, site: str | None) -> str:
    if not model.components:
        raise ProbekitError(
            f"{model.missing_components} localise is for transformers. To see which sites of "
            "another model hold a target and use it, call probe and intervene."
        )
    if site is None:
        return (stream_up_to(model.sites) or model.default_sites)[-1]
    if not isinstance(site, str):
        raise ProbekitError(
            f"localise takes the name of one site, got {site!r}. Call it once for each."
        )
    (site,) = model.resolve_sites(site)
    if site in model.components.values():
        raise ProbekitError(
            f"{site} is a component. Give as site the stream that it writes to, such as "
            f"{model.default_sites[-1]!r}, or leave site out."
        )
    return site


def _components(model: Model, site: str) -> tuple[dict[str, str], str | None]:
    """Return the components to ablate, and the reason if they do not add up to the site."""
    try:
        return model.components_before(site), None
    except ProbekitError as error:
        return model.components, f"There are no shares. {error}"


def _steps(model: Model, site: str) -> list[str]:
    """Return evenly spaced sites of the stream, from the embeddings to `site`."""
    stream = list(dict.fromkeys([*stream_up_to(model.sites, site), site]))
    # A block's input is the output of the one before.
    stream = [s for n, s in enumerate(stream) if n == 0 or s == site or not s.endswith("_pre")]
    spaced = np.linspace(0, len(stream) - 1, _MAX_STEPS).round().astype(int)
    return [stream[index] for index in np.unique(spaced)]


def _at_every_position(dataset: Dataset) -> Rows:
    """Return the same sequences with a row at every position, labelled or not."""
    rows = dataset.rows
    if dataset.request.is_by_position or rows.split == "blocks":
        return every_position(np.split(rows.tokens, rows.offsets[1:-1]), rows.n_symbols)
    return rows


def _unaccounted(table: pd.DataFrame) -> str | None:
    """Return a warning if the shares do not sum to 1."""
    total = table["share"].sum(skipna=False)
    if not abs(total - 1) > _SUM_TOLERANCE:
        return None
    return (
        f"The shares sum to {total:.3f}, not 1, so the components are not all that the readout "
        "reads. Rounding in half precision can do that."
    )
