"""From the scores of a model and its controls to the tables of a result."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from scipy.spatial.distance import pdist

from probekit.arrays import Floats
from probekit.linear.estimators import RidgeProbe
from probekit.probing import wording
from probekit.probing.checks import fit_warnings, mean_by_position
from probekit.probing.result import Points, ProbeResult
from probekit.probing.scoring import CONCAT, Score, Scores
from probekit.probing.study import CONTROL, Evidence, Study
from probekit.probing.targets import Target
from probekit.probing.verdict import Contest, Jury, hardest, verdicts

_DISTANCE_ROWS = 1500
_ENOUGH = 0.99  # of a site's R², for counting the dimensions that it needs


def assess(study: Study, evidence: Evidence, target: Target) -> ProbeResult:
    rows, process, subject = study.rows, study.process, evidence.subject
    scores, question = evidence.model[target.name], study.question(target.name)
    spread = question.spreads[target.name]
    table = verdict_table(study, evidence, target)
    site = _headline_site(table)
    untrained = {name: _best_family(evidence, target.name, name) for name in scores}
    history = _control(evidence.history, target.name)

    def by_position(*draws: Score) -> Floats:
        return 1 - np.mean([draw.by_position for draw in draws], axis=0) / spread.by_position

    controls = {"untrained": untrained[site], "history": [history] if history else []}
    points = Points(
        truth=target.values[question.points],
        weight=question.weight[question.points],
        position=rows.position[question.points],
        next_token=process.next_token_from(rows.beliefs[question.points]),
        readout={name: score.points for name, score in scores.items()},
        shuffled={n: s.shuffled_points for n, s in scores.items() if s.shuffled_points is not None},
        untrained={name: draws[0].points for name, draws in untrained.items() if draws},
        labels=target.labels,
    )
    restarts = _restarts(study, evidence, table, site) if target.name == "beliefs" else None
    facts = wording.Facts(study, evidence, target.name, table, site, restarts)
    kl = subject.kl
    misfit = [] if kl is None else fit_warnings(kl, process, rows)
    doubts = [*subject.doubts, *misfit, *wording.impostors(facts)]
    return ProbeResult(
        summary=wording.summary(facts, doubted=bool(doubts)),
        table=table,
        warnings=(
            *doubts,
            *wording.caveats(facts),
            *evidence.notes,
            *subject.notes,
            *rows.notes,
        ),
        settings=_settings(study, evidence, target),
        site=site,
        kl=None if kl is None else float(rows.weight @ kl),
        kl_by_position=None if kl is None else mean_by_position(kl, rows),
        r2_by_position=_by_position({name: by_position(s) for name, s in scores.items()}),
        controls_by_position=_by_position({n: by_position(*d) for n, d in controls.items() if d}),
        r2_by_direction=_by_direction(spread.scatter, scores, controls),
        geometry=_geometry(scores, points, table, spread.by_group.sum()),
        restarts=restarts,
        points=points,
        _is_doubted=bool(doubts),
        graph=study.graph if target.name == "beliefs" else None,
        _readouts={
            name: RidgeProbe._fitted(score.readout, score.mean_variance)
            for name, score in scores.items()
        },
    )


def verdict_table(study: Study, evidence: Evidence, target: Target) -> pd.DataFrame:
    name, held_out = target.name, study.protocol == "held_out"
    spread, scores = study.question(name).spreads[name], evidence.model[name]
    jury = Jury(spread.by_group, len(scores), study.seed)
    lines = {}
    for site, score in scores.items():
        errors = score.by_group

        def against(control: Scores | None, errors: Floats = errors) -> Contest | None:
            found = _control(control, name)
            return None if found is None else jury.contest(errors, [found.by_group])

        families = [
            jury.contest(errors, [draw[name][site].by_group for draw in draws])
            for draws in evidence.untrained.values()
        ]
        untrained = hardest(families) if families else None
        history, next_token = against(evidence.history), against(evidence.next_token)
        ngram = against(evidence.best_ngram(site, name)[1])
        basic = hardest([untrained, history]) if untrained and history and held_out else None
        supported, beyond = verdicts(basic, next_token)
        low, high = jury.interval(errors) if held_out else (np.nan, np.nan)
        lines[site] = {
            "r2": jury.r2(errors),
            "r2_low": low,
            "r2_high": high,
            "mse": errors.sum() / spread.weight / target.values.shape[1],
            "shuffled_r2": score.decoy_r2.get("shuffled", np.nan),
            "untrained_r2": _level(untrained),
            "history_r2": _level(history),
            "ngram_r2": _level(ngram),
            "next_token_r2": _level(next_token),
            "gain": np.nan if basic is None else basic.gain,
            "p_value": basic.p_value if basic is not None and basic.is_decidable else np.nan,
            "supported": supported,
            "beyond_next_token": beyond,
        }
    table = pd.DataFrame.from_dict(lines, orient="index").rename_axis("site")
    return table.astype({"supported": "boolean", "beyond_next_token": "boolean"})


def _level(contest: Contest | None) -> float:
    return np.nan if contest is None else contest.control_r2


def _control(scores: Scores | None, target: str) -> Score | None:
    return None if scores is None else scores[target][CONTROL]


def _best_family(evidence: Evidence, target: str, site: str) -> list[Score]:
    families = [[draw[target][site] for draw in draws] for draws in evidence.untrained.values()]
    return min(families, key=lambda draws: np.mean([d.by_group.sum() for d in draws]), default=[])


def _headline_site(table: pd.DataFrame) -> str:
    """The best-read site among those with the strongest verdict; concat only if it stands alone."""
    ranks = (
        table[["supported", "beyond_next_token"]]
        .fillna(False)
        .assign(single=table.index != CONCAT, r2=table["r2"])
    )
    return str(ranks.sort_values(list(ranks.columns)).index[-1])


def _by_position(curves: dict[str, Floats]) -> pd.DataFrame:
    return pd.DataFrame(curves).rename_axis("position").dropna()


def _by_direction(
    scatter: Floats, scores: dict[str, Score], controls: dict[str, list[Score]]
) -> pd.DataFrame:
    variances, axes = np.linalg.eigh(scatter)
    real = np.flatnonzero(variances > 1e-10 * variances[-1])[::-1]
    variances, axes = variances[real], axes[:, real]

    def r2(*draws: Score) -> Floats:
        errors = np.mean([draw.scatter for draw in draws], axis=0)
        return 1 - (axes * (errors @ axes)).sum(axis=0) / variances

    columns = {"variance_share": variances / variances.sum()}
    columns |= {site: r2(score) for site, score in scores.items()}
    columns |= {f"{name}_r2": r2(*draws) for name, draws in controls.items() if draws}
    return pd.DataFrame(columns, pd.RangeIndex(1, len(real) + 1, name="direction"))


def _geometry(
    scores: dict[str, Score], points: Points, table: pd.DataFrame, spread: float
) -> pd.DataFrame:
    chosen, weight = points.subsample(_DISTANCE_ROWS)
    pair_weight = np.outer(weight, weight)[np.triu_indices(len(chosen), 1)]
    pair_weight /= pair_weight.sum()

    def distances(values: Floats) -> Floats:
        """Standardised, so that a weighted inner product of two is their correlation."""
        found = pdist(values[chosen])
        found -= pair_weight @ found
        deviation = np.sqrt(pair_weight @ found**2)
        return found / deviation if deviation > 1e-12 else np.full_like(found, np.nan)

    to_target = pair_weight * distances(points.truth)
    to_next_token = pair_weight * distances(points.next_token)
    lines = {}
    for site, score in scores.items():
        readout, untrained = distances(score.points), points.untrained.get(site)
        dimensions = None
        if score.by_dimensions is not None and table.at[site, "r2"] > 0:
            r2 = 1 - score.by_dimensions / spread
            dimensions = 1 + int(np.argmax(r2 >= _ENOUGH * r2[-1]))
        lines[site] = {
            "distance_r2": (readout @ to_target) ** 2,
            "untrained_distance_r2": (
                np.nan if untrained is None else (distances(untrained) @ to_target) ** 2
            ),
            "next_token_distance_r2": (readout @ to_next_token) ** 2,
            "identity_r2": score.decoy_r2.get("identity", np.nan),
            "dimensions": dimensions,
            "width": len(score.readout.coef),
        }
    geometry = pd.DataFrame.from_dict(lines, orient="index").rename_axis("site")
    return geometry.astype({"dimensions": "Int64"})


def _restarts(
    study: Study, evidence: Evidence, table: pd.DataFrame, site: str
) -> pd.DataFrame | None:
    if not study.restarts:
        return None
    tables = [table, *(verdict_table(study, evidence, restart) for restart in study.restarts)]
    shown = ["r2", "untrained_r2", "history_r2", "ngram_r2", "gain", "p_value", "supported"]
    lines = pd.concat([found.loc[[site], shown] for found in tables])
    return lines.set_axis(pd.RangeIndex(len(lines), name="restart"))


def _settings(study: Study, evidence: Evidence, target: Target) -> dict[str, Any]:
    rows = study.rows
    return {
        "model": evidence.subject.name,
        **evidence.subject.settings,
        "process": study.process.name,
        "target": target.name,
        "protocol": study.protocol,
        "length": rows.length,
        "rows": int(target.kept.sum()),
        "row_source": rows.source,
        "split": rows.split,
        "groups": rows.n_groups,
        "untrained_draws": {family: len(draws) for family, draws in evidence.untrained.items()},
        "ngram_order": {
            site: evidence.best_ngram(site, target.name)[0] for site in evidence.ngrams
        },
        "seed": study.seed,
    }
