"""Knows a model by what it computes, so that a change in its code shows as one in its weights."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from probekit.models.model import Model
from probekit.models.torch_state import seeded

Fingerprint = Mapping[str, Sequence[float]]

_N_SEQUENCES, _MAX_LENGTH, _N_PROJECTIONS = 4, 32, 4
_LEAST_TOLERANCE = 1e-4  # float32 results differ by less between machines and numbers of threads


def fingerprint(model: Model) -> dict[str, list[float]]:
    """A few fixed projections of the logits, and of each default site, on a fixed input.

    They are numbers and not a hash, because the last digits differ between machines. The sites
    count too, since some models have no logits, or start with constant ones. A model that cannot
    read the input has an empty fingerprint.
    """
    n_symbols = (model.n_embeddings or 2) if model.symbols is None else len(model.symbols)
    shape = _N_SEQUENCES, min(model.context or 8, _MAX_LENGTH)
    # NumPy promises that the numbers of RandomState never change, unlike those of a Generator.
    tokens = np.random.RandomState(0).randint(n_symbols, size=shape)
    try:
        with seeded(0, model.device):
            logits, activations = model.run(tokens, model.default_sites)
    except Exception:  # the user's code may have a limit on length that it does not show
        return {}
    outputs = activations if logits is None else {"logits": logits, **activations}
    return {name: _projections(values) for name, values in outputs.items()}


def has_fingerprint(model: Model, earlier: Fingerprint) -> bool:
    """Return whether the model computes what it did, to within its precision.

    The outputs that both fingerprints name are compared. A model with none of them has changed.
    """
    kinds = {weight.dtype for weight in model.network.parameters() if weight.is_floating_point()}
    tolerance = max([_LEAST_TOLERANCE, *(4 * torch.finfo(kind).eps for kind in kinds)])
    now = fingerprint(model)
    shared = [(now[name], then) for name, then in earlier.items() if name in now]
    if earlier and not shared:
        return False
    return all(
        np.linalg.norm(np.subtract(values, then)) <= tolerance * np.linalg.norm(then)
        for values, then in shared
    )


def _projections(values: torch.Tensor) -> list[float]:
    flat = np.nan_to_num(values.cpu().double().numpy().ravel(), posinf=0, neginf=0)
    rng = np.random.RandomState(1)
    return [float(f"{rng.standard_normal(len(flat)) @ flat:.7g}") for _ in range(_N_PROJECTIONS)]
