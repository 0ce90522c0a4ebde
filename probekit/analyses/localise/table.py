"""A line for each component, and the rules for `writes` and `needed`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from probekit.analyses.localise.components import Ablations
from probekit.arrays import Floats
from probekit.evidence.evaluation import Scorer
from probekit.evidence.statistics import ratio_interval

LEAST_SHARE = 0.05  # of the readout, of its R², or of what the context tells about the output
_LEAST_LOSS = 1e-3  # in R² or nats, however little there is to lose


def component_table(
    scorer: Scorer,
    components: Mapping[str, str],
    shares: tuple[Mapping[str, Floats], Floats] | None,
    ablations: Ablations,
    untrained_r2: float,
) -> pd.DataFrame:
    """`shares` is what `covariances` gives, or None where the site is not a sum."""
    targets, interval = scorer.dataset.target_sets[0], ratio_interval
    baseline = targets.baselines[scorer.dataset.targets[0].name].by_group
    weight = targets.sum_by_group(slice(None), np.ones(len(targets.rows)))

    def ratio(above: Floats, below: Floats) -> tuple[float, float, float]:
        if np.isnan(above).any() or not below.any():
            return np.nan, np.nan, np.nan
        return above.sum() / below.sum(), *interval(above, below)

    def is_large(change: tuple[float, float, float], least: float) -> bool | None:
        return None if np.isnan(change[0]) else bool(change[0] >= least and change[1] > 0)

    loss, kl = ablations.loss, ablations.kl
    r2 = 1 - loss[None].sum() / baseline.sum()
    lines: dict[str, dict[str, Any]] = {}
    for name, site in components.items():
        share = (np.nan,) * 3 if shares is None else ratio(shares[0][site], shares[1])
        to_read = is_large(ratio(loss[site] - loss[None], baseline), least_loss(r2))
        to_predict = is_large(ratio(kl[site] - kl[None], weight), least_loss(ablations.context_kl))
        lines[name] = {
            **_columns("share", share),
            **_columns("ablated_r2", ratio(baseline - loss[site], baseline)),
            **_columns("ablated_kl", ratio(kl[site], weight)),
            "r2": r2,
            "untrained_r2": untrained_r2,
            "kl": kl[None].sum() / weight.sum(),
            "writes": is_large(share, LEAST_SHARE),
            "needed_to_read": to_read,
            "needed_to_predict": to_predict,
            "needed": to_read and to_predict,
        }
    table = pd.DataFrame.from_dict(lines, orient="index").rename_axis("component")
    return table.astype(dict.fromkeys(table.columns[-4:], "boolean"))


def least_loss(whole: float) -> float:
    """How much of `whole` an ablation must cost, for its component to be needed."""
    return max(LEAST_SHARE * whole, _LEAST_LOSS)


def _columns(name: str, figures: tuple[float, ...]) -> dict[str, float]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), figures, strict=True))


GLOSSARY = f"""\
share: the covariance of the component's part of the held-out readout with the whole, over the \
variance of the whole. Shares sum to 1, and one is negative where it cancels others.
ablated_r2, r2: the held-out R² of that same readout, with the component replaced by its mean at \
each position, and without an edit. untrained_r2 is what a readout of untrained networks gets.
ablated_kl, kl: the same for the KL from the ideal observer to the model, in nats. Without a \
process, the unedited model stands in for that observer.
_low, _high: a 95% interval over the held-out groups.
writes: its share is at least {LEAST_SHARE}, with an interval above 0.
needed_to_read: ablating it loses at least {LEAST_SHARE:.0%} of the R².
needed_to_predict: ablating it costs at least {LEAST_SHARE:.0%} of the KL of ignoring the context.
needed: both. A component that another can stand in for is not needed, and nor is that other.
decay: the factor by which a head's attention falls with each step of lag, fitted from lag 1 on.
misfit, predicted_misfit, even_misfit: the relative error of that decay, of the one that theory \
predicts, and of attending evenly."""
