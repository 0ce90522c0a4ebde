"""Checks that an activation is a function of its own prefix, and of nothing else.

The same batch runs twice, the second time with some tokens changed. Most causal networks then
repeat every earlier activation bit for bit. A difference too small to tell from rounding is
measured again in float64, where rounding all but vanishes and a real dependence stays.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from probekit.data.tokens import as_tokens
from probekit.errors import ProbekitError
from probekit.models.copying import LARGE_BYTES, n_bytes, operands
from probekit.models.model import Model

_CELLS = 1024  # about how many tokens a pass runs
_MAX_CUTS = 32
_ROUNDING = 128  # in units of the last place of an activation's largest entry
_ROUNDING_IN_FLOAT64 = 1e-11


class _Trial(NamedTuple):
    tokens: np.ndarray  # [n, l]
    changed: np.ndarray  # [n, l]: the same up to and including each row's cut
    cuts: np.ndarray  # [n]: the last position for a row that is left whole


def check_causal(model: Model, tokens: Any, sites: Sequence[str]) -> None:
    """Raise if the sites or logits depend on later tokens, other sequences, or chance.

    Args:
        model: With `causal` False, only the last two can happen.
        tokens: A few of the process's sequences, at the length to be studied. [n, L]
        sites: Those to be studied.
    """
    trial = _trial(np.atleast_2d(as_tokens(tokens, None)))
    changes, rounding = _changes(model, trial.tokens, trial.changed, trial.cuts, sites)
    if 0 < max((float(change.max()) for change in changes.values()), default=0) <= rounding:
        changes, rounding = _in_float64(model, trial, sites) or (changes, rounding)
    for site, change in changes.items():
        if change.max() > rounding:
            raise _refusal(model, trial, site, (change > rounding).numpy())


def _trial(tokens: np.ndarray) -> _Trial:
    length = tokens.shape[1]
    n_cuts = min(max(_CELLS // length, 3), _MAX_CUTS)
    # Cuts that fall anywhere, twice over where there is room, between two rows left whole.
    spread = np.unique(np.linspace(0, max(length - 2, 0), n_cuts).astype(int))
    cuts = np.r_[length - 1, np.resize(spread, min(n_cuts, 2 * len(spread))), -1, length - 1]
    random = np.random.default_rng(0)
    rows = tokens[random.permutation(max(len(tokens), len(cuts)))[: len(cuts)] % len(tokens)]
    n_symbols = max(int(tokens.max()) + 1, 2)
    others = (rows + random.integers(1, n_symbols, rows.shape)) % n_symbols
    return _Trial(rows, np.where(np.arange(length) > cuts[:, None], others, rows), cuts)


def _changes(
    model: Model, tokens: np.ndarray, changed: np.ndarray, cuts: np.ndarray, sites: Sequence[str]
) -> tuple[dict[str, Tensor], float]:
    """Each site's relative change [n, l] up to the cuts, and how much rounding could explain."""
    runs = [model.run(ids, sites) for ids in (tokens, changed)]
    first, second = (
        run.activations | ({} if run.logits is None else {"the logits": run.logits}) for run in runs
    )
    kept = torch.tensor(np.arange(tokens.shape[1]) <= cuts[:, None])
    changes = {}
    for site in first:
        # Values that are not finite have an error of their own, later.
        a, b = (x[site].cpu().double().nan_to_num(0, 0, 0) for x in (first, second))
        scale = torch.maximum(a.abs(), b.abs()).amax(dim=(0, 2)).clamp(min=1e-300)
        changes[site] = (a - b).abs().amax(dim=2) / scale * kept
    precision = max((torch.finfo(x.dtype).eps for x in first.values()), default=0)
    return changes, min(max(_ROUNDING * precision, _ROUNDING_IN_FLOAT64), 0.05)


def _in_float64(
    model: Model, trial: _Trial, sites: Sequence[str]
) -> tuple[dict[str, Tensor], float] | None:
    """As `_changes`, or None if the network is large or some step keeps to a lower precision."""

    def is_coarse(x: Tensor) -> bool:
        return x.dtype in (torch.float32, torch.float16, torch.bfloat16, torch.complex64)

    if n_bytes(model.network) > LARGE_BYTES:
        return None
    try:
        exact = model.moved(torch.device("cpu"), double=True)  # not every device has float64
        with operands(is_coarse) as coarse:
            found = _changes(exact, *trial, sites)
    except (ProbekitError, RuntimeError, TypeError):
        return None
    return None if coarse else found


def _refusal(model: Model, trial: _Trial, site: str, moved: np.ndarray) -> ProbekitError:
    where = site if site == "the logits" else f"the activations at {site}"
    sites = () if site == "the logits" else (site,)
    for ids in (trial.tokens, trial.changed):
        logits, found = model.run(ids, sites)
        values = found.get(site, logits)
        if values is not None and values.isnan().any():  # NaN passes through a causal mask
            return ProbekitError(
                f"In {model.name}, {where} are not finite for some tokens. Check its weights for "
                "NaN, as after training that diverged."
            )
    whole = trial.cuts == trial.tokens.shape[1] - 1
    if not moved[whole].any():
        return ProbekitError(
            f"In {model.name}, {where} at position {np.nonzero(moved)[1].min()} depend on later "
            "tokens, so a probe could read the future instead of a belief. If a causal mask is "
            "missing, add it. If the model is meant to look both ways, pass causal=False to load() "
            "or wrap(), which runs each prefix alone and reads its last position."
        )
    again, rounding = _changes(model, trial.tokens, trial.tokens, trial.cuts, sites)
    if again[site].max() > rounding:
        return ProbekitError(
            f"In {model.name}, {where} differ between two runs on the same tokens. Look for "
            "dropout that ignores eval mode, sampling, or a state kept from call to call."
        )
    return ProbekitError(
        f"In {model.name}, {where} depend on the other sequences of the batch. Look for a layer "
        "without batch_first=True, a norm over the batch, or a wrong time_first= in wrap()."
    )
