"""What `probe` returns for several targets: rival hypotheses, ranked on the same rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import orth

from probekit.arrays import Floats
from probekit.errors import require_choice
from probekit.evidence.controls import control_columns
from probekit.evidence.evaluation import Evaluation
from probekit.evidence.probe_results.probe_result import ProbeResult
from probekit.evidence.readouts.score import Scores
from probekit.plots import scores
from probekit.reporting.checks import opening, summary_of
from probekit.reporting.result import Plot, Result

_MAX_IN_REPORT = _MAX_NAMED = 12  # targets with a figure, or a name in the summary


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class TargetsResult(Result):
    """Several targets read in one pass. `result[name]` is the whole result for one of them.

    `table` is indexed by target and site.

    Attributes:
        results: Each target's `ProbeResult`.
        ranking: Each target at its best site: the strongest verdict first, then by R².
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

    @property
    def verdict(self) -> str | None:
        """The verdict of the target that ranks first. `ranking` has them all."""
        return self.results[self.ranking.index[0]].verdict

    def shown_table(self) -> pd.DataFrame:
        lines = {name: r.shown_table().loc[[r.site]] for name, r in self.results.items()}
        return pd.concat(lines, names=["target"]).reset_index("site").loc[self.ranking.index]

    def plots(self) -> dict[str, Plot]:
        draw = partial(
            scores.site_scores,
            self.ranking,
            control_columns(),
            xlabel="R² at each target's best site",
        )
        plots = {"targets": Plot("Each target at its best site, beside its controls.", draw)}
        for name, result in self.results.items():
            plot = next(iter(result.plots().values()))
            key = f"target-{name}" if name == "targets" else name
            caption = f"{name}: {result.summary.splitlines()[0]}"
            plots[key] = replace(
                plot,
                caption=caption,
                in_report=len(plots) <= _MAX_IN_REPORT,
                question="What is read of each target?",
            )
        return plots

    def details(self) -> dict[str, pd.DataFrame | str]:
        geometry = pd.concat({n: r.geometry for n, r in self.results.items()}, names=["target"])
        angles = {"Angles between subspaces (degrees)": self.angles} if len(self.angles) else {}
        tests = "\n\n".join(f"{name}: {result.summary}" for name, result in self.results.items())
        shapes = {"Geometry": geometry} if len(geometry) else {}
        return {"Each target's tests": tests, "Every site": self.table, **angles, **shapes}

    def record(self) -> dict[str, Any]:
        targets = {name: {"summary": r.summary} | r.record() for name, r in self.results.items()}
        return {
            "verdict": self.verdict,
            "targets": targets,
            "ranking": self.ranking,
            "angles": self.angles,
        }


def targets_result(evaluation: Evaluation, results: Mapping[str, ProbeResult]) -> TargetsResult:
    best = pd.concat({n: r.table.loc[[r.site]] for n, r in results.items()}, names=["target"])
    ranking = best.reset_index("site")
    order = sorted(results, key=lambda name: (-results[name]._strength, -ranking.at[name, "r2"]))
    first = next(iter(results.values()))
    shared = [w for w in first.warnings if all(w in r.warnings for r in results.values())]
    own = [f"{n}: {w}" for n, r in results.items() for w in r.warnings if w not in shared]
    return TargetsResult(
        summary=_summary({name: results[name] for name in order}),
        checks=results[order[0]].checks,
        table=pd.concat({name: r.table for name, r in results.items()}, names=["target"]),
        warnings=(*shared, *own),
        settings={**first.settings, "target": list(results)},
        results=results,
        ranking=ranking.loc[order],
        angles=_angles(evaluation),
    )


def _summary(ranked: Mapping[str, ProbeResult]) -> str:
    by_verdict: dict[str | None, list[str]] = {}
    for name, result in ranked.items():
        by_verdict.setdefault(result.verdict, []).append(name)
    counts = " ".join(
        f"{opening(verdict)}: "
        + (f"{', '.join(names)}." if len(names) <= _MAX_NAMED else f"{len(names)} targets.")
        for verdict, names in by_verdict.items()
    )
    leader, first = next(iter(ranked.items()))
    caution = (
        "Targets that are correlated can each be read from the other, so the order does not show "
        "which the model uses."
    )
    return summary_of(f"{counts} First is {leader}: {first._finding}", first.checks, [caution])


def _angles(evaluation: Evaluation) -> pd.DataFrame:
    targets = [target.name for target in evaluation.dataset.targets if not target.is_classes]

    first, second = np.triu_indices(len(targets), 1)

    def between(found: Scores, site: str) -> tuple[Floats, Floats]:
        """Return each pair's least and greatest angle: the arccosines of the SVD of AᵀB."""
        bases = [orth(found[name][site].covariance, rcond=1e-6) for name in targets]
        ranks = np.array([basis.shape[1] for basis in bases])
        padded = np.array([np.pad(b, ((0, 0), (0, ranks.max() + 1 - b.shape[1]))) for b in bases])
        products = np.vstack([basis.T @ padded[row + 1 :] for row, basis in enumerate(padded)])
        angles = np.degrees(np.arccos(np.linalg.svd(products, compute_uv=False).clip(max=1)))
        count = np.minimum(ranks[first], ranks[second])
        angles[count == 0] = np.nan
        return angles[:, 0], angles[np.arange(len(count)), count - 1]

    draws = [draw for family in evaluation.untrained.values() for draw in family]
    lines: list[Any] = []
    for site in evaluation.source.features.sites if len(targets) > 1 else ():
        untrained = [between(draw, site)[0] for draw in draws] or [np.full(len(first), np.nan)]
        figures = zip(*between(evaluation.model, site), np.mean(untrained, axis=0), strict=True)
        pairs = zip(combinations(targets, 2), figures, strict=True)
        lines += [(site, *pair, *angles) for pair, angles in pairs]
    columns = ["site", "target", "other", "smallest", "largest", "untrained_smallest"]
    # A target that is linear in another lies within its subspace, where the angle is rounding.
    return pd.DataFrame(lines, columns=columns).set_index(columns[:3]).round(4)
