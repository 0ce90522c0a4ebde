"""A probe's table: a line for each site, with its score, its controls and its tests."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from probekit.evidence.class_scores import balanced_accuracy, macro_f1
from probekit.evidence.controls import CONTROLS, HISTORY, NEXT_TOKEN, POSITION, UNTRAINED
from probekit.evidence.evaluation import Evaluation, mean_r2
from probekit.evidence.matching import TOGETHER
from probekit.evidence.readouts.features import CONCAT
from probekit.evidence.statistics import Gain, r2_interval
from probekit.evidence.targets import Target
from probekit.evidence.verdict import (
    LEARNED_P,
    SOLID_GAIN,
    WHOLE_GAIN,
    WHOLE_R2,
    SiteTests,
    ideal_correct_by_group,
)

_TYPES = {
    "supported": "boolean", "beyond_next_token": "boolean", "verdict": "string", "window": "Int64",
    "memory": "Int64",
}  # fmt: skip


def site_table(
    evaluation: Evaluation, target: Target, tests: Mapping[str, SiteTests]
) -> pd.DataFrame:
    lines = {
        site: _scores(evaluation, target, site)
        | _tests(own)
        | _untrained_range(evaluation, target, site)
        | _accuracies(evaluation, target, site)
        | ({} if target.ideal is None else {"share_of_ideal": own.share[0]})
        for site, own in tests.items()
    }
    return pd.DataFrame.from_dict(lines, orient="index").rename_axis("site").astype(_TYPES)


def headline_site(table: pd.DataFrame, tests: Mapping[str, SiteTests]) -> str:
    """Choose by the strongest verdict, then a single site before concat, then the best score."""
    return max(tests, key=lambda s: (tests[s].strength, s != CONCAT, table.at[s, "r2"]))


def _scores(evaluation: Evaluation, target: Target, site: str) -> dict[str, float]:
    score, dataset = evaluation.model[target.name][site], evaluation.dataset
    baseline, low, high = dataset.baseline(target.name), np.nan, np.nan
    if dataset.protocol == "held_out":
        low, high = r2_interval(score.by_group, baseline.by_group)
    loss = score.by_group.sum() / baseline.weight
    untrained = [draw.r2 for draw in evaluation.draws(UNTRAINED, target.name, site)]
    return {
        "r2": score.r2,
        "r2_low": low,
        "r2_high": high,
        **({"log_loss": loss} if target.is_classes else {"mse": loss / target.width}),
        **{f"{c.name}_r2": mean_r2(evaluation.draws(c, target.name, site)) for c in CONTROLS},
        "untrained_sd": float(np.std(untrained, ddof=1)) if len(untrained) > 1 else np.nan,
    }


def _untrained_range(evaluation: Evaluation, target: Target, site: str) -> dict[str, float]:
    measure = "accuracy" if target.is_classes else "r2"
    draws = [getattr(draw, measure) for draw in evaluation.draws(UNTRAINED, target.name, site)]
    return {
        f"untrained_{measure}_least": min(draws, default=np.nan),
        f"untrained_{measure}_most": max(draws, default=np.nan),
    }


def _tests(tests: SiteTests) -> dict[str, Any]:
    def figures(prefix: str, gain: Gain | None) -> dict[str, float]:
        fields = {
            "gain": "value",
            "gain_low": "low",
            "gain_high": "high",
        }
        fields["p_value"] = "uncorrected_p_value" if prefix else "p_value"
        return {prefix + column: getattr(gain, name, np.nan) for column, name in fields.items()}

    recent = tests.deciding("recent_tokens")
    line = {
        **figures("", tests.untrained),
        "supported": tests.supported,
        "beyond_next_token": tests.beyond_next_token,
        "verdict": tests.verdict.value,
        "memory": tests.memory,
        "window": recent and (recent.name if isinstance(recent.name, int) else 1),
        **figures("window_", recent.gain if recent else None),
    }
    for name in (POSITION.name, HISTORY.name, TOGETHER, NEXT_TOKEN.name):
        test = tests.against(name)
        line |= figures(f"{name}_", test.gain if test else None)
    return line


def _accuracies(evaluation: Evaluation, target: Target, site: str) -> dict[str, float]:
    score = evaluation.model[target.name][site]
    if score.confusion is None:
        return {}
    of_class = score.confusion.sum(axis=1)
    weight = of_class.sum()
    line = {
        "accuracy": score.accuracy,
        "balanced_accuracy": balanced_accuracy(score.confusion),
        "macro_f1": macro_f1(score.confusion),
        "majority_accuracy": of_class.max() / weight,
    }
    if target.ideal is not None:
        line["ideal_accuracy"] = ideal_correct_by_group(evaluation, target).sum() / weight
    has_auroc = target.is_classes and target.width == 2
    if has_auroc:
        line["auroc"] = score.auroc
    for measure in ("accuracy", "auroc") if has_auroc else ("accuracy",):
        for control in CONTROLS:
            draws = [getattr(d, measure) for d in evaluation.draws(control, target.name, site)]
            line[f"{control.name}_{measure}"] = float(np.mean(draws)) if draws else np.nan
    return line


def glossary(for_classes: bool) -> str:
    score = (
        "accuracy, balanced_accuracy, macro_f1, auroc, log_loss: of a logistic readout, on rows "
        "that it was not fitted on. majority_accuracy is that of always naming the commonest "
        "class. r2 is the "
        "share of that guess's log-loss that the readout removes, and the tests are on it."
        if for_classes
        else "r2, r2_low, r2_high: the share of the target's variance that a ridge readout "
        "explains on rows that it was not fitted on, with a 95% interval over the held-out groups."
    )
    controls = [f"{control.label}: {control.meaning}." for control in CONTROLS]
    return "\n".join([score, *controls, _TESTS])


_TESTS = f"""\
untrained_sd: the standard deviation of the untrained draws' R².
gain, p_value: the share of the untrained networks' loss that the site removes, and the test of \
that, corrected for the number of sites. Each gain has a 95% interval, from _low to _high.
supported: p is under {LEARNED_P}. Training made the target more readable here, and that is all it \
says.
position_gain, window_gain, history_gain, next_token_gain: the same gain over untrained networks, \
once all that the position, the last `window` tokens, a linear function of the tokens or the true \
next prediction explains is removed from both the site and the target. Their p-values are for \
one site.
together_gain: the same for that linear function and a table of up to three tokens, both at once.
memory: the site adds to this many recent tokens, and to every smaller number.
verdict: not_learned or does_not_predict; else the name of the first rival that the site does not \
add to; else inconclusive if a test is undecided; else held if R² is surely over {WHOLE_R2}, \
history_gain surely over {WHOLE_GAIN} and no gain under {SOLID_GAIN}, and partial if not.
n/a: a control or test could not be run, or leaves nothing to explain."""
