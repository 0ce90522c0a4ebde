"""A comparison's findings in plain words."""

import pandas as pd

from probekit.reporting.tables import format_cell
from probekit.similarity.identification import Identifiability

_ALIKE = 0.99  # the CKA from which two representations are called the same
_PARTLY_ALIKE = 0.5
_READABLE = 0.9  # the R² from which a model is said to hold the beliefs at all
_CLOSED = 0.5  # of the way from the untrained level to 1

_OUTPUTS = {
    "equivalent": "The two models are equivalent: they make the same predictions, and an "
    "invertible linear map takes one final embedding to the other. A CKA below 1 there is a change "
    "of basis that no output could show.",
    "unidentified_difference": "The two models make the same predictions, and their final "
    "embeddings differ only in unidentified directions, which the outputs cannot show.",
    "similar_predictions": "The two models make nearly the same predictions.",
    "different_predictions": "The two models make different predictions.",
}


def summary(
    verdict: str, models: pd.DataFrame, subspaces: pd.DataFrame, identified: Identifiability
) -> str:
    (a, b), losses = models.index, models["loss"]
    sentences = [
        _OUTPUTS[verdict],
        f"KL is {identified.kl[0]:.2g} nats from {a} to {b} and {identified.kl[1]:.2g} back, and "
        f"their losses are {losses[a]:.4f} and {losses[b]:.4f}.",
        _beliefs(models, subspaces.loc["beliefs"]),
        _elsewhere(subspaces, verdict),
        identified.summary,
        "Outside those directions, and at every earlier site, no guarantee was to be had.",
    ]
    return " ".join(sentences)


def matrix_summary(table: pd.DataFrame, n_models: int) -> str:
    def span(part: str) -> str:
        scores, level = table[f"{part}_cka"], table[f"untrained_{part}_cka"].mean()
        low, high = format_cell(scores.min()), format_cell(scores.max())
        return f"{low if low == high else f'{low} to {high}'} (untrained {format_cell(level)})"

    alike = int((table["verdict"] != "different_predictions").sum())
    return (
        f"Among {n_models} models, {alike} of {len(table)} pairs make the same predictions or "
        f"nearly so; KL is at most {table[['kl_a_b', 'kl_b_a']].to_numpy().max():.2g} nats. CKA is "
        f"{span('final')} between final embeddings, {span('identified')} in the directions that "
        f"the outputs fix, {span('beliefs')} between belief readouts, and {span('elsewhere')} "
        "elsewhere, where no guarantee was to be had."
    )


def _cka(scores: pd.Series) -> str:
    return f"CKA {format_cell(scores['cka'])}; untrained {format_cell(scores['untrained_cka'])}"


def _beliefs(models: pd.DataFrame, scores: pd.Series) -> str:
    r2 = " and ".join(map(format_cell, models["belief_r2"]))
    figures = f"({_cka(scores)}; held-out R² {r2})"
    if not (models["belief_r2"] >= _READABLE).all():
        return (
            f"The beliefs cannot be read well from both, so their agreement says little {figures}."
        )
    if not scores["cka"] >= _ALIKE:
        return f"The beliefs read from them differ {figures}."
    if 1 - scores["cka"] <= (1 - _CLOSED) * (1 - scores["untrained_cka"]):
        return f"Probes read the same beliefs from both {figures}."
    return f"Their belief readouts agree, but not clearly more than untrained ones do {figures}."


def _elsewhere(subspaces: pd.DataFrame, verdict: str) -> str:
    whole = f"The final embeddings have {_cka(subspaces.loc['final']).replace(';', ',')}."
    rest = subspaces.loc["elsewhere"]
    if pd.isna(rest["cka"]) or verdict == "equivalent":
        return whole
    alike = "only partly alike" if rest["cka"] >= _PARTLY_ALIKE else "different"
    alike = "alike" if rest["cka"] >= _ALIKE else alike
    return f"{whole} Apart from predictions and beliefs, they are {alike} ({_cka(rest)})."
