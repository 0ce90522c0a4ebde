"""What `probe` returns for several targets: rival hypotheses, ranked on the same rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import orth, subspace_angles

from probekit.errors import require_choice
from probekit.plots import scores
from probekit.probing.assessment import assess
from probekit.probing.result import ProbeResult
from probekit.probing.study import Evidence, Study
from probekit.reporting.result import Plot, Result
from probekit.reporting.tables import format_cell


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class TargetsResult(Result):
    """Several targets read in one pass. `result[name]` is the whole result for one of them.

    `table` is indexed by target and site.

    Attributes:
        results: Each target's `ProbeResult`.
        ranking: Each target at its best site: supported ones first, then by R².
        angles: The principal angles, in degrees, between the directions of a site that vary with
            one target and those that vary with another, beside the untrained network's.
    """

    key = "probe"
    title = "Probe for several targets"

    results: Mapping[str, ProbeResult]
    ranking: pd.DataFrame
    angles: pd.DataFrame

    def __getitem__(self, target: str) -> ProbeResult:
        require_choice("target", target, self.results)
        return self.results[target]

    def shown_table(self) -> pd.DataFrame:
        lines = {name: r.shown_table().loc[[r.site]] for name, r in self.results.items()}
        return pd.concat(lines, names=["target"]).reset_index("site").loc[self.ranking.index]

    def plots(self) -> dict[str, Plot]:
        draw = partial(scores.site_scores, self.ranking, xlabel="R² at each target's best site")
        plots = {"targets": Plot("Each target at its best site, beside its controls.", draw)}
        for name, result in self.results.items():
            plot = result.plots()["beliefs"]
            key = f"target-{name}" if name == "targets" else name
            plots[key] = replace(plot, caption=f"{name}: {result.summary}")
        return plots

    def details(self) -> dict[str, pd.DataFrame | str]:
        geometry = pd.concat({n: r.geometry for n, r in self.results.items()}, names=["target"])
        angles = {"Angles between subspaces (degrees)": self.angles} if len(self.angles) else {}
        return {"Every site": self.table, **angles, "Geometry": geometry}

    def record(self) -> dict[str, Any]:
        targets = {name: {"summary": r.summary} | r.record() for name, r in self.results.items()}
        return {"targets": targets, "ranking": self.ranking, "angles": self.angles}


def conclude(study: Study, evidence: Evidence, several: bool) -> Any:
    """A `ProbeResult`, or a `TargetsResult` if targets were given as a list or mapping."""
    results = {target.name: assess(study, evidence, target) for target in study.targets}
    if not several:
        return next(iter(results.values()))
    best = pd.concat({n: r.table.loc[[r.site]] for n, r in results.items()}, names=["target"])
    ranking = best.reset_index("site").sort_values(
        ["supported", "r2"], ascending=False, kind="stable"
    )
    supported = list(ranking.index[ranking["supported"].fillna(False)])
    leader, line = ranking.index[0], ranking.iloc[0]
    first = next(iter(results.values()))
    shared = [w for w in first.warnings if all(w in r.warnings for r in results.values())]
    own = [f"{n}: {w}" for n, r in results.items() for w in r.warnings if w not in shared]
    return TargetsResult(
        summary=(
            f"Of {len(results)} targets on {study.process.name}, "
            f"{', '.join(supported) or 'none'} {'are' if len(supported) > 1 else 'is'} supported. "
            f"First is {leader}, at {line['site']}, with {first.score_name} "
            f"{format_cell(line['r2'])} against {format_cell(line['untrained_r2'])} untrained and "
            f"{format_cell(line['history_r2'])} from the raw tokens. Targets that are correlated "
            "can each be read from the other, so the order does not show which the model uses."
        ),
        table=pd.concat({name: r.table for name, r in results.items()}, names=["target"]),
        warnings=(*shared, *own),
        settings={**first.settings, "target": list(results)},
        results=results,
        ranking=ranking,
        angles=_angles(evidence, list(results)),
    )


def _angles(evidence: Evidence, targets: list[str]) -> pd.DataFrame:
    def between(found: Any, a: str, b: str, site: str) -> np.ndarray:
        bases = [orth(found[name][site].covariance, rcond=1e-6) for name in (a, b)]
        is_empty = min(basis.shape[1] for basis in bases) == 0
        return np.array([np.nan]) if is_empty else np.degrees(subspace_angles(*bases))

    draws = [draw for family in evidence.untrained.values() for draw in family]
    lines = []
    for site in evidence.model[targets[0]]:
        for a, b in combinations(targets, 2):
            angles = between(evidence.model, a, b, site)
            untrained = [between(draw, a, b, site).min() for draw in draws] or [np.nan]
            lines.append((site, a, b, angles.min(), angles.max(), np.mean(untrained)))
    columns = ["site", "target", "other", "smallest", "largest", "untrained_smallest"]
    # A target that is linear in another lies within its subspace, where the angle is rounding.
    return pd.DataFrame(lines, columns=columns).set_index(columns[:3]).round(4)
