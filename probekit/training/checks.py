"""Refuses a model whose loss would mean nothing."""

import copy

from probekit.arrays import Ints
from probekit.errors import ProbekitError
from probekit.models.causality import SeesLaterTokens, check_causal
from probekit.models.model import Model

_CHECKED_LENGTH = 64


def check_cannot_see_ahead(model: Model, tokens: Ints) -> None:
    """Raise if the logits at a position depend on later tokens, which are what it must predict."""
    whole = copy.copy(model)
    whole.causal = True  # training runs whole sequences, even where analyses run each prefix alone
    try:
        check_causal(whole, tokens[:4, :_CHECKED_LENGTH], ())
    except SeesLaterTokens:
        raise ProbekitError(
            f"In {model.name}, the logits depend on later tokens, so training would teach it to "
            "read the answers instead of predicting them. Add a causal mask, or make it read in "
            "one direction. causal=False does not apply to training."
        ) from None
