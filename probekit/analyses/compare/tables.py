"""From what was gathered to the tables and the verdict of a comparison."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np
import pandas as pd
from scipy.special import entr

from probekit.analyses.compare import summary
from probekit.analyses.compare.gathering import Gathered, View
from probekit.analyses.compare.result import Comparison, ComparisonMatrix
from probekit.arrays import Floats
from probekit.errors import ProbekitError
from probekit.evidence.controls import UNTRAINED
from probekit.evidence.dataset import require_process
from probekit.evidence.evaluation import mean_r2
from probekit.evidence.predictions import PredictionError, prediction_warnings
from probekit.similarity.covariances import Pair
from probekit.similarity.identification import Identifiability, identify

_SAME_OUTPUTS = 1e-3  # a gap between logits, over their spread, that rounding can explain
_LINEAR = 1e-4  # the share of variance that an exact linear map may miss
_SIMILAR_KL = 0.02  # of what the context can tell about the output

# The draws of each level, by the prefix of its column: "", "shuffled_" and "untrained_".
Levels = dict[str, list[Pair]]


def compare_pair(
    found: Gathered, chosen: Mapping[str, int], measures: Sequence[str], seed: int
) -> Comparison:
    """`chosen` gives the two models' places among those gathered, by label."""
    first, second = chosen.values()
    both = _Both(found, first, second, seed)
    a, b = both.trained
    for label, view in zip(chosen, both.trained, strict=True):
        if view.predictions.rank == 0 or view.sites[view.final].is_constant:
            raise ProbekitError(
                f"Model {label} is constant: every prefix gets the same prediction, so there is "
                "nothing to compare. Check that it is the right checkpoint."
            )
    rank = max(a.predictions.rank, b.predictions.rank)
    identified = identify(
        (a.predictions, b.predictions), (a.unembedding, b.unembedding), rank, seed
    )
    n = len(found.dataset.rows)
    table = pd.DataFrame.from_dict(
        {
            sites: _scores(both.whole(*sites), measures, n)
            | _scores(both.beliefs(*sites), ["cka"], n, "belief_")
            for sites in product(a.sites, b.sites)
        },
        orient="index",
    ).rename_axis(["site_a", "site_b"])
    parts = {
        "final": both.whole(a.final, b.final),
        "identified": both.identified(),
        "beliefs": both.beliefs(a.best_site, b.best_site),
        "elsewhere": both.elsewhere(),
    }
    subspaces = pd.DataFrame.from_dict(
        {name: _scores(levels, measures, n) for name, levels in parts.items()}, orient="index"
    ).rename_axis("subspace")
    models = _models(found, chosen, identified)
    verdict = _verdict(found, a, b, identified)
    rows = found.dataset.rows
    checks = summary.pair_checks(verdict, models, subspaces, identified)
    return Comparison(
        summary=summary.pair_summary(verdict, checks, identified),
        checks=checks,
        table=table,
        warnings=_warnings(found, chosen, table),
        settings={
            "models": models["model"].to_dict(),
            "process": require_process(found.dataset.process).name,
            "length": rows.length, "rows": n, "row_source": rows.source, "measures": list(measures),
            "seed": seed,
        },
        verdict=verdict, models=models, subspaces=subspaces, identifiability=identified,
    )  # fmt: skip


def gather_pairs(pairs: Mapping[tuple[str, str], Comparison]) -> ComparisonMatrix:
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
    checks = summary.matrix_checks(table, pairs.values())
    return ComparisonMatrix(
        summary=summary.matrix_summary(table, checks, len(models)),
        checks=checks,
        table=table,
        warnings=tuple(dict.fromkeys(text for pair in pairs.values() for text in pair.warnings)),
        settings={**settings, "models": models["model"].to_dict()},
        models=models,
        pairs=pairs,
    )


class _Both:
    """Two of the models. Each method gives one pair of representations, with its controls."""

    def __init__(self, found: Gathered, a: int, b: int, seed: int) -> None:
        self.found, self.seed = found, seed
        self.trained = found.trained[a], found.trained[b]
        self.shuffled = found.shuffled[a], found.shuffled[b]
        self.untrained = [(draw[a], draw[b]) for draw in found.untrained]

    def whole(self, site_a: str, site_b: str) -> Levels:
        def pair(views: Sequence[View]) -> Pair:
            return Pair(views[0].sites[site_a], views[1].sites[site_b])

        return {
            "": [pair(self.trained)],
            "shuffled_": [Pair(self.shuffled[0][site_a], self.shuffled[1][site_b])],
            "untrained_": list(map(pair, self.untrained)),
        }

    def identified(self) -> Levels:
        """In the coordinates of the logits, which no change of basis can alter."""
        draws = [
            [v.predictions.centred for v in views] for views in (self.trained, *self.untrained)
        ]
        return self._of_rows(draws, self.found.dataset.rows.weight)

    def beliefs(self, site_a: str, site_b: str) -> Levels:
        both = (self.trained, *self.untrained)
        draws = [[a.beliefs[site_a].points, b.beliefs[site_b].points] for a, b in both]
        return self._of_rows(draws, self.found.belief_weights)

    def elsewhere(self) -> Levels:
        """The final embeddings, less all that the unembedding and the belief probe read."""
        levels = self.whole(*(view.final for view in self.trained))
        for level, pairs in levels.items():
            draws = self.untrained if level == "untrained_" else [self.trained]
            levels[level] = [
                pair.mapped(*map(_remover, views))
                for pair, views in zip(pairs, draws, strict=True)
                if pair.is_defined
            ]
        return levels

    def _of_rows(self, draws: Sequence[Sequence[Floats]], weights: Floats) -> Levels:
        (x, y), *untrained = draws
        return {
            "": [Pair.of(x, y, weights)],
            "shuffled_": [Pair.of(x, np.random.default_rng(self.seed).permutation(y), weights)],
            "untrained_": [Pair.of(a, b, weights) for a, b in untrained],
        }


def _remover(view: View) -> Floats:
    head = [] if view.unembedding is None else [view.unembedding.T]
    return view.sites[view.final].remover([view.beliefs[view.final].probe.coef_.T, *head])


def _scores(levels: Levels, measures: Sequence[str], n: int, kind: str = "") -> dict[str, float]:
    def value(pair: Pair, measure: str) -> float:
        if not pair.is_defined:
            return np.nan
        if measure == "cca" and n <= pair.x.rank + pair.y.rank:  # 1 for any pair
            return np.nan
        return getattr(pair, measure)()

    return {
        f"{level}{kind}{measure}": float(np.mean([value(p, measure) for p in pairs] or np.nan))
        for measure in measures
        for level, pairs in levels.items()
    }


def _models(
    found: Gathered, chosen: Mapping[str, int], identified: Identifiability
) -> pd.DataFrame:
    rows, lines = found.dataset.rows, {}
    least_loss = rows.weight @ entr(
        require_process(found.dataset.process).ideal_from(rows.beliefs).clip(min=0)
    ).sum(axis=1)
    for (label, index), to_other in zip(chosen.items(), identified.kl, strict=True):
        view, evaluation = found.trained[index], found.evaluations[index]
        kl, site = _error(found, index).mean, view.best_site
        twins = evaluation.draws(UNTRAINED, found.dataset.targets[0].name, site)
        lines[label] = {
            "model": evaluation.source.name,
            "loss": least_loss + kl,
            "kl_from_ideal": kl,
            "kl_to_other": to_other,
            "final_site": view.final,
            "identified_rank": view.predictions.rank,
            "belief_site": site,
            "belief_r2": view.beliefs[site].r2,
            "untrained_belief_r2": mean_r2(twins),
        }
    return pd.DataFrame.from_dict(lines, orient="index")


def _error(found: Gathered, index: int) -> PredictionError:
    error = found.evaluations[index].prediction_error
    assert error is not None  # a model without logits was refused
    return error


def _verdict(found: Gathered, a: View, b: View, identified: Identifiability) -> str:
    gaps = (a.predictions.log_probs - b.predictions.log_probs).var(axis=1)
    spread = (a.predictions.centred**2).mean(axis=1)
    if found.dataset.rows.weight @ gaps > _SAME_OUTPUTS**2 * (found.dataset.rows.weight @ spread):
        learnable = _error(found, 0).without_context
        is_close = max(identified.kl) <= max(_SIMILAR_KL * learnable, 1e-6)
        return "similar_predictions" if is_close else "different_predictions"
    final = Pair(a.sites[a.final], b.sites[b.final])
    if _same_unembedding(a, b):  # so whatever changed, the unembedding cannot see it
        moved = final.x.variance + final.y.variance - 2 * np.trace(final.cross)
        return "unidentified_difference" if moved > 1e-8 * final.x.variance else "equivalent"
    return "equivalent" if final.unexplained() < _LINEAR else "unidentified_difference"


def _same_unembedding(a: View, b: View) -> bool:
    first, second = a.unembedding, b.unembedding
    if first is None or second is None or first.shape != second.shape:
        return False
    return bool(np.linalg.norm(first - second) <= _SAME_OUTPUTS * np.linalg.norm(first))


def _warnings(found: Gathered, chosen: Mapping[str, int], table: pd.DataFrame) -> tuple[str, ...]:
    warnings = []
    for label, index in chosen.items():
        evaluation, sites = found.evaluations[index], found.trained[index].sites
        process, rows = require_process(found.dataset.process), found.dataset.rows
        own = prediction_warnings(_error(found, index), process, rows)
        own += [*evaluation.notes, *evaluation.source.notes]
        own += [
            f"{name} is constant, so it has no scores." for name in sites if sites[name].is_constant
        ]
        warnings += [f"Model {label}: {text}" for text in own]
    if "cca" in table and not (table["shuffled_cca"][table["cka"].notna()] < 0.5).all():
        warnings.append(
            "The rows are few for these widths: shuffled rows reach a CCA of 0.5 or more, and CCA "
            "is left out where it would be 1 for any pair. Use a longer length or more rows."
        )
    if not found.untrained:
        warnings.append("No untrained networks could be run, so their levels are missing.")
    return (*found.dataset.doubts, *warnings, *found.dataset.rows.notes)
