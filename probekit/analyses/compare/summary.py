"""A comparison's verdict and tests in plain words."""

from collections.abc import Collection

import pandas as pd

from probekit.analyses.compare.result import Comparison
from probekit.reporting.checks import Check, opening, prose_of, summary_of
from probekit.reporting.tables import format_cell
from probekit.similarity.identification import Identifiability

_ALIKE = 0.99  # the CKA from which two representations are called the same
_PARTLY_ALIKE = 0.5
_READABLE = 0.9  # the R² from which a model is said to hold the beliefs at all
_CLOSED = 0.5  # of the way from the untrained level to 1

# From the least alike to the most.
_FINDINGS = {
    "different_predictions": "the two models disagree about what comes next",
    "similar_predictions": "the two models make nearly the same predictions",
    "unidentified_difference": "the two models make the same predictions, and their final "
    "embeddings differ only in unidentified directions, which the outputs cannot show",
    "equivalent": "the two models make the same predictions, and their final embeddings are "
    "equivalent under an invertible linear map",
}
_CLAIMS = {
    "predictions": "They predict alike",
    "beliefs": "Probes read the same beliefs from both",
    "final": "Their final embeddings are alike",
    "elsewhere": "They are alike apart from predictions and beliefs",
}
_UNGUARANTEED = "Outside those directions, and at every earlier site, no guarantee was to be had."


def pair_checks(
    verdict: str, models: pd.DataFrame, subspaces: pd.DataFrame, identified: Identifiability
) -> tuple[Check, ...]:
    (a, b), losses, is_equivalent = models.index, models["loss"], verdict == "equivalent"
    outcomes = {
        "predictions": (
            verdict != "different_predictions",
            f"KL {identified.kl[0]:.2g} nats from {a} to {b} and {identified.kl[1]:.2g} back; "
            f"losses {losses[a]:.4f} and {losses[b]:.4f}",
        ),
        "beliefs": _beliefs(models, subspaces.loc["beliefs"]),
        **{part: _alike(subspaces.loc[part], is_equivalent) for part in ("final", "elsewhere")},
    }
    own = (Check(name, _CLAIMS[name], *outcome) for name, outcome in outcomes.items())
    return (*own, *identified.checks)


def pair_summary(verdict: str, checks: Collection[Check], identified: Identifiability) -> str:
    remark = f"{prose_of(identified.summary)[0]} {_UNGUARANTEED}"
    return summary_of(f"{opening(verdict)}: {_FINDINGS[verdict]}.", checks, [remark])


def matrix_checks(table: pd.DataFrame, pairs: Collection[Comparison]) -> tuple[Check, ...]:
    """Each check passes if it does for every pair."""

    def span(part: str) -> str:
        scores, level = table[f"{part}_cka"], table[f"untrained_{part}_cka"].mean()
        low, high = format_cell(scores.min()), format_cell(scores.max())
        return f"CKA {low if low == high else f'{low} to {high}'} (untrained {format_cell(level)})"

    figures = {
        "predictions": f"KL at most {table[['kl_a_b', 'kl_b_a']].to_numpy().max():.2g} nats",
        "bound": f"{span('identified')} in the directions that the outputs fix",
        **{part: span(part) for part in ("beliefs", "final", "elsewhere")},
    }

    def across(checks: tuple[Check, ...]) -> Check:
        name, outcomes = checks[0].name, [check.passed for check in checks]
        passed = False if False in outcomes else None if None in outcomes else True
        counts = f"{outcomes.count(True)} of {len(outcomes)} pairs"
        counts += f", with {outcomes.count(None)} not tested" * (None in outcomes)
        return Check(name, checks[0].claim, passed, f"{counts}; {figures[name]}")

    return tuple(map(across, zip(*(pair.checks for pair in pairs), strict=True)))


def matrix_summary(table: pd.DataFrame, checks: Collection[Check], n_models: int) -> str:
    verdict = min(table["verdict"], key=list(_FINDINGS).index)
    finding = (
        f"{opening(verdict)}: among {n_models} models, that is the verdict of "
        f"{(table['verdict'] == verdict).sum()} of {len(table)} pairs, and none is less alike."
    )
    return summary_of(finding, checks, ["A pass needs every pair."])


def _cka(scores: pd.Series) -> str:
    return f"CKA {format_cell(scores['cka'])} (untrained {format_cell(scores['untrained_cka'])})"


def _beliefs(models: pd.DataFrame, scores: pd.Series) -> tuple[bool | None, str]:
    figures = f"{_cka(scores)}; held-out R² {' and '.join(map(format_cell, models['belief_r2']))}"
    if not (models["belief_r2"] >= _READABLE).all():
        return None, f"{figures}, and under {_READABLE} their agreement says little"
    if not scores["cka"] >= _ALIKE:
        return False, f"{figures}; a pass needs a CKA of {_ALIKE}"
    if pd.isna(scores["untrained_cka"]):
        return None, f"{figures}; there are no untrained networks to compare with"
    if 1 - scores["cka"] <= (1 - _CLOSED) * (1 - scores["untrained_cka"]):
        return True, figures
    return False, f"{figures}; they agree, but not clearly more than untrained networks do"


def _alike(scores: pd.Series, is_equivalent: bool) -> tuple[bool | None, str]:
    if pd.isna(scores["cka"]):
        return None, "nothing is left to compare"
    if scores["cka"] >= _ALIKE:
        return True, _cka(scores)
    if is_equivalent:
        return True, f"{_cka(scores)}, lowered by a change of basis that no output could show"
    degree = "only partly alike" if scores["cka"] >= _PARTLY_ALIKE else "different"
    return False, f"{_cka(scores)}, so they are {degree}"
