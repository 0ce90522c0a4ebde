"""Whether a layer corrects, carries or amplifies errors, from its return-word gains."""

from collections.abc import Mapping

import pandas as pd

SHRINKS, _GROWS = 0.9, 1.1  # round a return word
_BEATS_AFFINE = 0.5
_STAYS_APART = 0.25  # two states also differ by their last tokens, which a tracker may forget
_BEST_FIRST = ("corrects", "carries", "amplifies")


def layer_verdict(gains: Mapping[str, float]) -> str:
    shrinks = gains["relative_gain"] < _BEATS_AFFINE and gain_at_states(gains) < SHRINKS
    if shrinks and gains["separation_gain"] >= _STAYS_APART:
        return "corrects"
    return "amplifies" if gains["gain"] > _GROWS else "carries"


def gain_at_states(gains: Mapping[str, float]) -> float:
    return gains["relative_gain"] * gains["separation_gain"]


def deciding_site(gains: pd.DataFrame) -> str:
    """The worst layer among those that keep states apart; a layer that forgets them holds none."""
    holding = gains[~(gains["separation_gain"] < _STAYS_APART)]
    if holding.empty:
        return str(gains["separation_gain"].idxmax())
    return str(holding["verdict"].map(_BEST_FIRST.index).idxmax())
