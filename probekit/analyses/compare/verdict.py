"""From the scores of some models to the verdict, the checks and the result of a comparison."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
from scipy.special import entr

from probekit.analyses.compare.result import Comparison, ComparisonMatrix
from probekit.analyses.compare.scores import Both, Gathered, Levels, View
from probekit.errors import ProbekitError
from probekit.evidence.dataset import require_process
from probekit.evidence.evaluation import mean_r2
from probekit.evidence.predictions import PredictionError, prediction_warnings
from probekit.evidence.statistics import SIGNIFICANCE, gain_over
from probekit.reporting.checks import Check, opening, prose_of, summary_of
from probekit.reporting.tables import format_cell
from probekit.similarity.covariances import Pair
from probekit.similarity.identification import Identifiability, identify

_SAME_OUTPUTS = 1e-3  # a gap between logits, over their spread, that rounding can explain
_LINEAR = 1e-4  # the share of variance that an exact linear map may miss
_SIMILAR_KL = 0.02  # of what the context can tell about the output
_ALIKE = 0.99  # the CKA from which two representations are called alike
_HIGH_CHANCE = 0.5  # where shuffled rows score this much, the rows are too few for the measure
_READABLE = 0.9  # the R² from which a readout stands for the target at all

# From the least alike to the most.
_FINDINGS = {
    "different_predictions": "the two models' predictions are further apart than "
    f"{_SIMILAR_KL:.0%} of what the context tells the ideal observer",
    "similar_predictions": "the two models make nearly the same predictions on average",
    "unidentified_difference": "the two models make the same predictions, and but for a change of "
    "basis their final embeddings differ only in unidentified directions, which the outputs "
    "cannot show",
    "equivalent": "the two models make the same predictions, and their final embeddings are "
    "equivalent under a shift and an invertible linear map",
}
_UNGUARANTEED = "The outputs guarantee nothing outside those directions, or at any earlier site."

Outcome = tuple[bool | None, str]  # whether a check passed, and its figures


def compare_pair(found: Gathered, chosen: Mapping[str, int], measures: Sequence[str]) -> Comparison:
    """Compare two of the gathered models. `chosen` gives their places among those, by label."""
    both, dataset = Both(found, *chosen.values()), found.dataset
    (a, b), rows = both.trained, dataset.rows
    for label, view in zip(chosen, both.trained, strict=True):
        if view.predictions.rank == 0 or view.sites[view.final].is_constant:
            raise ProbekitError(
                f"Model {label} is constant: its prediction or its last site is the same at every "
                "prefix, so there is nothing to compare. Check that it is the right checkpoint."
            )
    rank = max(a.predictions.rank, b.predictions.rank)
    identified = identify(
        (a.predictions, b.predictions), (a.unembedding, b.unembedding), rank, dataset.seed
    )
    lines = {
        sites: both.whole(*sites).scores(measures) | both.beliefs(*sites).scores(["cka"], "belief_")
        for sites in product(a.sites, b.sites)
    }
    table = pd.DataFrame.from_dict(lines, orient="index").rename_axis(["site_a", "site_b"])
    parts = {
        "final": both.whole(a.final, b.final),
        "identified": both.identified(),
        "beliefs": both.beliefs(a.best_site, b.best_site),
        "elsewhere": both.elsewhere(),
    }
    subspaces = pd.DataFrame.from_dict(
        {name: levels.scores(measures) for name, levels in parts.items()}, orient="index"
    ).rename_axis("subspace")
    models = _models(found, chosen, identified)
    tolerated = max(_SIMILAR_KL * _error(found, 0).without_context, 1e-6)
    verdict = _same_outputs_verdict(both) or (
        "similar_predictions" if max(identified.kl) <= tolerated else "different_predictions"
    )
    checks = (
        _predictions_check(verdict, models, tolerated),
        _agreement(both, parts["beliefs"], subspaces.loc["beliefs"], dataset.targets[0].name),
        *_embedding_checks(both, subspaces, verdict == "equivalent"),
        *identified.checks,
    )
    finding = f"{opening(verdict)}: on {len(rows):,} prefixes, {_FINDINGS[verdict]}."
    remark = f"{prose_of(identified.summary)[0]} {_UNGUARANTEED}"
    return Comparison(
        summary=summary_of(finding, checks, [remark]),
        checks=checks,
        table=table,
        warnings=_warnings(found, chosen, table),
        settings={
            "models": models["model"].to_dict(), "process": require_process(dataset.process).name,
            "length": rows.length, "rows": len(rows), "row_source": rows.source,
            "measures": list(measures), "seed": dataset.seed,
        },
        verdict=verdict, models=models, subspaces=subspaces, identifiability=identified,
    )  # fmt: skip


def _same_outputs_verdict(both: Both) -> str | None:
    """Say how the final embeddings are related. None unless the outputs are the same.

    It is None too where the relation cannot be told, so that only the predictions are judged.
    """
    (a, b), weight = both.trained, both.found.dataset.rows.weight
    gaps = (a.predictions.log_probs - b.predictions.log_probs).var(axis=1)
    spread = (a.predictions.centred**2).mean(axis=1)
    if weight @ gaps > _SAME_OUTPUTS**2 * (weight @ spread) or not _knows_final_embeddings(both):
        return None
    final = Pair(a.sites[a.final], b.sites[b.final])
    if _same_unembedding(a, b):  # so whatever changed, the unembedding cannot see it
        moved = final.x.variance + final.y.variance - 2 * np.trace(final.cross)
        return "unidentified_difference" if moved > _LINEAR * final.x.variance else "equivalent"
    if final.unexplained() >= _LINEAR:
        return "unidentified_difference"
    return "equivalent" if final.has_enough_rows(both.n_rows) else None


def _knows_final_embeddings(both: Both) -> bool:
    return all(view.unembedding is not None for view in both.trained)


def _same_unembedding(a: View, b: View) -> bool:
    first, second = a.unembedding, b.unembedding
    if first is None or second is None or first.shape != second.shape:
        return False
    return bool(np.linalg.norm(first - second) <= _SAME_OUTPUTS * np.linalg.norm(first))


def _predictions_check(verdict: str, models: pd.DataFrame, tolerated: float) -> Check:
    (a, b), kl, loss = models.index, models["kl_to_other"], models["loss"]
    figures = (
        f"KL {kl[a]:.2g} nats from {a} to {b} and {kl[b]:.2g} back, where up to {tolerated:.2g} "
        f"passes; losses {loss[a]:.4f} and {loss[b]:.4f}"
    )
    return Check("predictions", "They predict alike", verdict != "different_predictions", figures)


def _agreement(both: Both, levels: Levels, scores: pd.Series, target: str) -> Check:
    """Test whether two readouts agree, and by more than those of untrained networks do."""
    claim = f"Their readouts of {target} agree, and more than untrained ones do"
    check = partial(Check, "beliefs", claim)
    r2 = [view.beliefs[view.best_site].r2 for view in both.trained]
    figures = f"{_cka(scores)}; held-out R² {' and '.join(map(format_cell, r2))}"
    if min(r2) < _READABLE:
        return check(None, f"{figures}, and under {_READABLE} their agreement says little")
    if not scores["cka"] >= _ALIKE:
        return check(False, f"{figures}; a pass needs a CKA of {_ALIKE}")
    if not (families := levels.untrained_scores("cka")):
        return check(None, f"{figures}; there are no untrained networks to compare with")
    # The loss is 1 - CKA. It is of all the rows at once, so only the draws vary.
    draws = [[np.array([1 - cka]) for cka in family] for family in families]
    n_sites = max(len(view.sites) for view in both.trained)
    gain = gain_over(np.array([1 - scores["cka"]]), draws, np.ones(1), n_sites)
    passed = gain.is_shown(SIGNIFICANCE)
    return check(passed, f"{figures}; in 1 − CKA, {gain}", is_undecided=passed is None)


def _embedding_checks(both: Both, subspaces: pd.DataFrame, is_equivalent: bool) -> list[Check]:
    def alike(scores: pd.Series) -> Outcome:
        if not _knows_final_embeddings(both):
            return None, f"an unembedding is unknown; the last sites have {_cka(scores)}"
        if pd.isna(scores["cka"]):
            return None, "nothing is left to compare"
        if is_equivalent and scores["cka"] < _ALIKE:
            return True, f"{_cka(scores)}, lowered by a change of basis that no output could show"
        if scores["cka"] < _ALIKE:
            return False, f"{_cka(scores)}; a pass needs {_ALIKE}. A change of basis can lower it"
        if scores["shuffled_cka"] >= _HIGH_CHANCE and not is_equivalent:
            chance = format_cell(scores["shuffled_cka"])
            return None, f"{_cka(scores)}, but the rows are so few that shuffled ones get {chance}"
        return True, _cka(scores)

    claims = {
        "final": "Their final embeddings are alike",
        "elsewhere": "Those are alike apart from what the unembedding and the probe read",
    }
    return [Check(part, claim, *alike(subspaces.loc[part])) for part, claim in claims.items()]


def _cka(scores: pd.Series) -> str:
    return f"CKA {format_cell(scores['cka'])} (untrained {format_cell(scores['untrained_cka'])})"


def _models(
    found: Gathered, chosen: Mapping[str, int], identified: Identifiability
) -> pd.DataFrame:
    """Return the table with a line for each of the two models."""
    rows, lines = found.dataset.rows, {}
    least_loss = rows.weight @ entr(
        require_process(found.dataset.process).ideal_from(rows.beliefs).clip(min=0)
    ).sum(axis=1)
    for (label, index), to_other in zip(chosen.items(), identified.kl, strict=True):
        view, evaluation = found.trained[index], found.evaluations[index]
        kl, site = _error(found, index).mean, view.best_site
        twins = ([v[index].beliefs[site] for v in draws] for draws in found.untrained.values())
        lines[label] = {
            "model": evaluation.source.name,
            "loss": least_loss + kl,
            "kl_from_ideal": kl,
            "kl_to_other": to_other,
            "final_site": view.final,
            "identified_rank": view.predictions.rank,
            "belief_site": site,
            "belief_r2": view.beliefs[site].r2,
            "untrained_belief_r2": max(map(mean_r2, twins), default=np.nan),
        }
    return pd.DataFrame.from_dict(lines, orient="index")


def _error(found: Gathered, index: int) -> PredictionError:
    error = found.evaluations[index].prediction_error
    assert error is not None  # a model without logits was refused
    return error


def _warnings(found: Gathered, chosen: Mapping[str, int], table: pd.DataFrame) -> tuple[str, ...]:
    warnings = []
    for label, index in chosen.items():
        evaluation, sites = found.evaluations[index], found.trained[index].sites
        process, rows = require_process(found.dataset.process), found.dataset.rows
        own = prediction_warnings(_error(found, index), process, rows)
        own += evaluation.source.notes
        own += [
            f"{name} is constant, so it has no scores." for name in sites if sites[name].is_constant
        ]
        warnings += [f"Model {label}: {text}" for text in own]
    if "cca" in table and not (table["shuffled_cca"][table["cka"].notna()] < _HIGH_CHANCE).all():
        warnings.append(
            "The rows are few for these widths: shuffled rows reach a CCA of 0.5 or more, and CCA "
            "is left out where it would be 1 for any pair. Use a longer length or more rows."
        )
    if not found.untrained:
        warnings.append("No untrained networks could be run, so their levels are missing.")
    return (*found.dataset.doubts, *warnings, *found.notes, *found.dataset.rows.notes)


def gather_pairs(pairs: Mapping[tuple[str, str], Comparison]) -> ComparisonMatrix:
    """Join the comparisons of every two models into one result."""
    lines = {}
    for labels, pair in pairs.items():
        lines[labels] = {"kl_a_b": pair.kl[0], "kl_b_a": pair.kl[1], "llv": pair.llv}
        for part, scores in pair.subspaces.iterrows():
            for level in ("", "shuffled_", "untrained_"):
                lines[labels][f"{level}{part}_cka"] = scores[f"{level}cka"]
    table = pd.DataFrame.from_dict(lines, orient="index").rename_axis(["model_a", "model_b"])
    table["verdict"] = [pair.verdict for pair in pairs.values()]
    models = pd.concat([pair.models.drop(columns="kl_to_other") for pair in pairs.values()])
    models = models[~models.index.duplicated()]
    settings = next(iter(pairs.values())).settings
    checks = _matrix_checks(table, pairs.values())
    return ComparisonMatrix(
        summary=_matrix_summary(table, checks, len(models)),
        checks=checks,
        table=table,
        warnings=tuple(dict.fromkeys(text for pair in pairs.values() for text in pair.warnings)),
        settings={**settings, "models": models["model"].to_dict()},
        models=models,
        pairs=pairs,
    )


def _matrix_checks(table: pd.DataFrame, pairs: Collection[Comparison]) -> tuple[Check, ...]:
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
        counts += f", with {outcomes.count(None)} undecided or not tested" * (None in outcomes)
        return Check(name, checks[0].claim, passed, f"{counts}; {figures[name]}")

    return tuple(map(across, zip(*(pair.checks for pair in pairs), strict=True)))


def _matrix_summary(table: pd.DataFrame, checks: Collection[Check], n_models: int) -> str:
    verdict = min(table["verdict"], key=list(_FINDINGS).index)
    finding = (
        f"{opening(verdict)}: among {n_models} models, that is the verdict of "
        f"{(table['verdict'] == verdict).sum()} of {len(table)} pairs, and none is less alike."
    )
    return summary_of(finding, checks, ["A pass needs every pair."])
