"""A probe's table: a line for each site, with its score, its controls and its tests."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from probekit.evidence.controls import CONTROLS, UNTRAINED
from probekit.evidence.evaluation import Evaluation, mean_r2
from probekit.evidence.readouts.features import CONCAT
from probekit.evidence.statistics import LEAST_GAIN, SIGNIFICANCE, ControlTest
from probekit.evidence.targets import Target
from probekit.evidence.verdict import SiteTests, ideal_correct_by_group, loss_tests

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
        | _accuracies(evaluation, target, site)
        for site, own in tests.items()
    }
    return pd.DataFrame.from_dict(lines, orient="index").rename_axis("site").astype(_TYPES)


def headline_site(table: pd.DataFrame, tests: Mapping[str, SiteTests]) -> str:
    """The strongest verdict, then a single site before the concatenation, then the best score."""
    return max(tests, key=lambda s: (tests[s].strength, s != CONCAT, table.at[s, "r2"]))


def _scores(evaluation: Evaluation, target: Target, site: str) -> dict[str, float]:
    score, dataset = evaluation.model[target.name][site], evaluation.dataset
    low = high = np.nan
    if dataset.protocol == "held_out":
        low, high = loss_tests(evaluation, target).interval(score.by_group)
    loss = score.by_group.sum() / dataset.set_of(target.name).baselines[target.name].weight
    untrained = [draw.r2 for draw in evaluation.draws(UNTRAINED, target.name, site)]
    return {
        "r2": score.r2,
        "r2_low": low,
        "r2_high": high,
        **({"log_loss": loss} if target.is_classes else {"mse": loss / target.width}),
        **{f"{c.name}_r2": mean_r2(evaluation.draws(c, target.name, site)) for c in CONTROLS},
        "untrained_sd": float(np.std(untrained, ddof=1)) if len(untrained) > 1 else np.nan,
    }


def _tests(tests: SiteTests) -> dict[str, Any]:
    def figures(prefix: str, test: ControlTest | None) -> dict[str, float]:
        if test is None or not test.is_decidable:
            return {f"{prefix}gain": np.nan, f"{prefix}p_value": np.nan}
        return {f"{prefix}gain": test.gain, f"{prefix}p_value": test.p_value}

    window, recent = tests.recent or (tests.window if tests.windows else None, None)
    return {
        **figures("", tests.learned),
        "supported": tests.supported,
        "beyond_next_token": tests.beyond_next_token,
        "verdict": tests.verdict.value,
        "window": window,
        **figures("window_", recent),
        **figures("next_token_", tests.next_token),
        "memory": tests.memory,
    }


def _accuracies(evaluation: Evaluation, target: Target, site: str) -> dict[str, float]:
    score = evaluation.model[target.name][site]
    if score.confusion is None:
        return {}
    of_class = score.confusion.sum(axis=1)
    seen, weight = of_class > 0, of_class.sum()
    line = {
        "accuracy": score.accuracy,
        "balanced_accuracy": float(np.mean(np.diag(score.confusion)[seen] / of_class[seen])),
        "majority_accuracy": of_class.max() / weight,
    }
    if target.ideal is not None:
        line["ideal_accuracy"] = ideal_correct_by_group(evaluation, target).sum() / weight
    for control in CONTROLS:
        draws = [draw.accuracy for draw in evaluation.draws(control, target.name, site)]
        line[f"{control.name}_accuracy"] = float(np.mean(draws)) if draws else np.nan
    return line


def glossary(for_classes: bool) -> str:
    score = (
        "accuracy, balanced_accuracy, log_loss: of a logistic readout, on rows that it was not "
        "fitted on. majority_accuracy is that of always naming the commonest class. r2 is the "
        "share of that guess's log-loss that the readout removes, and the tests are on it."
        if for_classes
        else "r2, r2_low, r2_high: the share of the target's variance that a ridge readout "
        "explains on rows that it was not fitted on, with a 95% interval over the held-out groups."
    )
    controls = [f"{control.label}: {control.meaning}." for control in CONTROLS]
    return "\n".join([score, *controls, _TESTS])


_TESTS = f"""\
untrained_sd: the standard deviation of the untrained draws' R².
gain, p_value: the share of the loss left by the better of the untrained and history controls that \
the site removes, and the test against both, corrected for the number of sites.
supported: gain is at least {LEAST_GAIN} and p is under {SIGNIFICANCE}. Training made the target \
more readable here, and that is all it says.
window_gain, next_token_gain: the same gain over untrained networks when every readout is also \
given the history and an observer of the last `window` tokens, or the true next prediction.
memory: the site adds to an observer of this many tokens, and to every shorter one.
verdict: the first that applies of not_learned, inconclusive, does_not_predict, recent_tokens and \
next_token_only, or else held.
n/a: a control could not be run, or leaves nothing to explain."""
