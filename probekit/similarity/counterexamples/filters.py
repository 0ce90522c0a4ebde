"""How far approximate filters stray from the exact one, and what that costs in prediction.

After Wen et al. (2026). Dimensions: n paths, K states.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import log_softmax

from probekit.arrays import Floats
from probekit.divergence import kl
from probekit.errors import ProbekitError, require_int, require_number
from probekit.progress import progress_bar
from probekit.reporting.result import Plot, Result
from probekit.similarity.counterexamples.drawing import filter_costs, gap_and_cost
from probekit.similarity.counterexamples.switching import FILTERS, SwitchingHMM, quotient_distance

_LEAST_PROBABILITY = 1e-15
_STEPS_PER_LOG_ODDS = 1 / 0.225


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class FilterComparison(Result):
    """Approximate filters beside the exact one. `table` has means over paths, at the last step.

    The columns are `gap` (the distance between centred logits), `quotient_distance`, `kl`
    (exact ‖ filter), `reverse_kl`, and `predictive_kl` with its standard error: KL one transition
    later, with probabilities of at least 1e-15.
    """

    key = "filters"
    title = "Approximate filters"
    table_key = "filters"

    def plots(self) -> dict[str, Plot]:
        draw = partial(filter_costs, self.table.index, self.table.gap, self.table.predictive_kl)
        return {"cost": Plot("Each filter's state error against its predictive cost.", draw)}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class GapWithoutCost(Result):
    """A state error that grows while its cost falls.

    `table` has, for each number of states, the slopes of the gap and of log KL in the log odds.

    Attributes:
        curves: The radial filter's figures at each number of states and each L.
    """

    key = "gap_without_cost"
    title = "A large state error with a falling cost"
    table_key = "slopes"

    curves: pd.DataFrame

    def plots(self) -> dict[str, Plot]:
        wide = self.curves.unstack("n_states")
        draw = partial(gap_and_cost, wide.index, self.table.index, wide["gap"], wide["kl"])
        caption = "The radial filter against the exact one, as switches get rarer."
        return {"slopes": Plot(caption, draw, several_panels=True)}

    def details(self) -> dict[str, pd.DataFrame | str]:
        return {"At each L": self.curves}


def compare_filters(
    hmm: SwitchingHMM, *, length: int = 64, n_paths: int = 4096, seed: int = 0
) -> FilterComparison:
    """Run the radial, clipped, affine and identity filters beside the exact one.

    Args:
        hmm: Makes the paths.
        length: How many steps each has.
        n_paths: How many to average over.
        seed: Draws them.
    """
    if not isinstance(hmm, SwitchingHMM):
        raise ProbekitError(
            f"hmm must be a SwitchingHMM, got {type(hmm).__name__}. For a model of a token "
            "process, use state_cost."
        )
    table, switched = _against_exact(hmm, FILTERS[1:], length, n_paths, seed)
    cost = table["predictive_kl"]
    return FilterComparison(
        summary=f"After {length:,} steps, the {cost.idxmin()} filter costs the least, "
        f"{cost.min():.2g} nats, with a state error of {table.gap[cost.idxmin()]:.2g}. The "
        f"{cost.idxmax()} filter costs the most, {cost.max():.2g} nats. {switched:.0%} of the "
        "paths switched state.",
        table=table,
        warnings=() if switched else (_NO_SWITCH,),
        settings={
            "n_states": hmm.n_states, "switch_probability": hmm.switch_probability,
            "means": hmm.means, "sigma": hmm.sigma, "length": length, "n_paths": n_paths,
            "seed": seed,
        },
    )  # fmt: skip


def gap_without_cost(
    *,
    n_states: Sequence[int] = (2, 4, 8),
    log_odds: Sequence[float] = (32, 64, 128),
    n_paths: int = 4096,
    seed: int = 0,
    progress: bool = True,
) -> GapWithoutCost:
    """Show a filter whose state error grows without limit while its KL from the exact one falls.

    Args:
        n_states: The sizes of switching HMM to try.
        log_odds: Values of L = log((K - 1)(1 - q)/q). Each runs for ceil(L/0.225) + 1 steps.
        n_paths: How many paths to average over.
        seed: Draws them.
        progress: Show a progress bar.
    """
    if np.ndim(n_states) != 1 or np.ndim(log_odds) != 1 or not len(n_states):
        raise ProbekitError("n_states and log_odds must be lists, such as [2, 4] and [32, 64].")
    sizes = sorted({require_int("Each of n_states", k, 2, 64) for k in n_states})
    odds = sorted({require_number("Each of log_odds", value, 1, 512) for value in log_odds})
    if len(odds) < 2:
        raise ProbekitError("A slope needs two different values in log_odds. Give more.")
    figures = {}
    with progress_bar(len(sizes) * len(odds), "Filtering", progress) as bar:
        for k, limit in ((k, limit) for k in sizes for limit in odds):
            hmm = SwitchingHMM(k, (k - 1) / (k - 1 + np.exp(limit)))
            length = int(np.ceil(limit * _STEPS_PER_LOG_ODDS)) + 1
            table, switched = _against_exact(hmm, ["radial"], length, n_paths, seed)
            figures[k, limit] = {**table.loc["radial"].iloc[:4], "switched": switched}
            bar.update()
    curves = pd.DataFrame.from_dict(figures, orient="index").rename_axis(["n_states", "log_odds"])
    slopes = pd.DataFrame([_slopes(curves.loc[k]) for k in sizes], pd.Index(sizes, name="n_states"))
    return GapWithoutCost(
        summary=_trend(slopes, odds),
        table=slopes,
        warnings=() if curves["switched"].any() else (_NO_SWITCH,),
        settings={"n_states": sizes, "log_odds": odds, "n_paths": n_paths, "seed": seed},
        curves=curves,
    )


_NO_SWITCH = "No sampled path switched state, so the cost after a switch is not in these figures."


def _against_exact(
    hmm: SwitchingHMM, kinds: Sequence[str], length: int, n_paths: int, seed: int
) -> tuple[pd.DataFrame, float]:
    """Return each filter's figures at the last step, and the share of paths that switched."""
    states, observations = hmm.sample(require_int("n_paths", n_paths, 2), length, seed)

    def finish(kind: str) -> tuple[Floats, Floats]:
        z = deque(hmm._steps(observations, kind), maxlen=1)[0]
        ahead = log_softmax(hmm.mix(z, kind), axis=1).clip(min=np.log(_LEAST_PROBABILITY))
        return log_softmax(z, axis=1), ahead

    (exact, exact_ahead), figures = finish("exact"), {}
    for kind in kinds:
        state, ahead = finish(kind)
        predictive = kl(exact_ahead, ahead)
        figures[kind] = {
            "gap": np.sqrt(hmm.n_states * (exact - state).var(axis=1)).mean(),
            "quotient_distance": quotient_distance(exact, state).mean(),
            "kl": kl(exact, state).mean(),
            "reverse_kl": kl(state, exact).mean(),
            "predictive_kl": predictive.mean(),
            "standard_error": predictive.std(ddof=1) / np.sqrt(n_paths),
        }
    table = pd.DataFrame.from_dict(figures, orient="index").rename_axis("filter")
    return table, float((states != states[:, :1]).any(axis=1).mean())


def _slopes(curve: pd.DataFrame) -> dict[str, float]:
    def log_slope(cost: pd.Series) -> float:  # a KL under float64's precision comes out as 0
        return np.polyfit(curve.index, np.log(cost), 1)[0] if (cost > 0).all() else np.nan

    return {
        "gap_slope": np.polyfit(curve.index, curve["gap"], 1)[0],
        "final_gap_over_l": curve["gap"].iloc[-1] / curve.index[-1],
        "log_kl_slope": log_slope(curve["kl"]),
        "log_reverse_kl_slope": log_slope(curve["reverse_kl"]),
    }


def _trend(slopes: pd.DataFrame, odds: Sequence[float]) -> str:
    def falling(column: str) -> str:
        sizes = slopes.index[slopes[column] < 0]
        return f"falls for K = {', '.join(map(str, sizes))}" if len(sizes) else "does not fall"

    gaps = slopes["gap_slope"]
    return (
        f"As switches get rarer, from L = {odds[0]:g} to {odds[-1]:g}, the radial filter's state "
        f"error grows by {gaps.min():.2f} to {gaps.max():.2f} for each unit of L. Meanwhile "
        f"KL(exact ‖ radial) {falling('log_kl_slope')}; the other way round, KL "
        f"{falling('log_reverse_kl_slope')}. A state error alone does not show a predictive cost."
    )
