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

_CELLS, _CELLS_IF_LARGE = 1024, 256  # about how many tokens a pass runs
_MAX_CUTS = 32
_MAX_LOGITS = 1024  # at each position; more are added together before they are compared
_MAX_LOGITS_A_SEQUENCE = 2**23
_LOGITS = "the logits"  # stands among the sites
_ROUNDING = 128  # in units of the last place of an activation's largest entry
_ROUNDING_IN_FLOAT64 = 1e-11


class SeesLaterTokens(ProbekitError):
    """A model that was taken to be causal depends on later tokens."""


class _Trial(NamedTuple):
    """A batch, and the same batch with the tokens after each row's cut changed."""

    tokens: np.ndarray  # [n, l]
    changed: np.ndarray  # [n, l]: the same up to and including each row's cut
    cuts: np.ndarray  # [n]: the last position for a row that is left whole


def check_causal(model: Model, tokens: Any, sites: Sequence[str], logits: bool = True) -> None:
    """Raise if the sites or logits depend on later tokens, other sequences, or chance.

    Args:
        model: If it looks both ways, only the last two are faults.
        tokens: A few of the process's sequences, at the length to be studied. [n, L]
        sites: Those to be studied.
        logits: Whether the logits are to be studied too.
    """
    tokens = np.atleast_2d(as_tokens(tokens, None))
    affordable = max(_MAX_LOGITS_A_SEQUENCE // (model.n_outputs or 1), 8)
    if not logits:
        _check(model, tokens, sites)
    elif tokens.shape[1] <= affordable:
        _check(model, tokens, [*sites, _LOGITS])
    else:  # at the later positions, the head's input stands for the logits
        _check(model, tokens, [*sites, model.final_site] if model.final_site else sites)
        _check(model, tokens[:, :affordable], [_LOGITS])


def _check(model: Model, tokens: np.ndarray, studied: Sequence[str]) -> None:
    trial = _trial(tokens, model.sees_later_tokens, _CELLS_IF_LARGE if model.is_large else _CELLS)
    changes, rounding = _changes(model, trial, studied)
    if 0 < max((float(change.max()) for change in changes.values()), default=0) <= rounding:
        changes, rounding = _in_float64(model, trial, studied) or (changes, rounding)
    for site, change in changes.items():
        if change.max() > rounding:
            raise _refusal(model, trial, site, (change > rounding).numpy())


def _trial(tokens: np.ndarray, sees_later_tokens: bool, cells: int) -> _Trial:
    length = tokens.shape[1]
    n_cuts = 0 if sees_later_tokens else min(max(cells // length, 3), _MAX_CUTS)
    # Cuts that fall anywhere, twice over where there is room, between two rows left whole.
    spread = np.unique(np.linspace(0, max(length - 2, 0), n_cuts).astype(int))
    cuts = np.r_[length - 1, np.resize(spread, min(n_cuts, 2 * len(spread))), -1, length - 1]
    random = np.random.default_rng(0)
    rows = tokens[random.permutation(max(len(tokens), len(cuts)))[: len(cuts)] % len(tokens)]
    n_symbols = max(int(tokens.max()) + 1, 2)
    others = (rows + random.integers(1, n_symbols, rows.shape)) % n_symbols
    return _Trial(rows, np.where(np.arange(length) > cuts[:, None], others, rows), cuts)


def _values(model: Model, tokens: np.ndarray, studied: Sequence[str]) -> dict[str, Tensor]:
    """Return the activations at each studied site, and the logits if they are among them."""
    sites = [site for site in studied if site != _LOGITS]
    logits, found = model.run(tokens, sites, logits=_LOGITS in studied)
    if logits is None:
        return found
    if logits.shape[-1] > _MAX_LOGITS:  # a change in any logit shows in a sum that holds it
        total = torch.zeros_like(logits[..., :_MAX_LOGITS])
        for part in logits.split(_MAX_LOGITS, dim=-1):
            total[..., : part.shape[-1]] += part.nan_to_num(torch.nan, 0, 0)
        logits = total
    return found | {_LOGITS: logits}


def _changes(
    model: Model, trial: _Trial, studied: Sequence[str]
) -> tuple[dict[str, Tensor], float]:
    """Return each site's relative change [n, l] up to the cuts, and what rounding could explain."""
    first, second = (_values(model, ids, studied) for ids in (trial.tokens, trial.changed))
    kept = torch.from_numpy(np.arange(trial.tokens.shape[1]) <= trial.cuts[:, None])
    changes = {}
    for site in first:
        # Values that are not finite have an error of their own, later.
        a, b = (x[site].cpu().double().nan_to_num(0, 0, 0) for x in (first, second))
        scale = torch.maximum(a.abs(), b.abs()).amax(dim=(0, 2)).clamp(min=1e-300)
        changes[site] = (a - b).abs().amax(dim=2) / scale * kept
    precision = max((torch.finfo(x.dtype).eps for x in first.values()), default=0)
    return changes, min(max(_ROUNDING * precision, _ROUNDING_IN_FLOAT64), 0.05)


def _in_float64(
    model: Model, trial: _Trial, studied: Sequence[str]
) -> tuple[dict[str, Tensor], float] | None:
    """Return `_changes` in float64, or None if the network is large or keeps a lower precision."""

    def is_coarse(x: Tensor) -> bool:
        return x.dtype in (torch.float32, torch.float16, torch.bfloat16, torch.complex64)

    if n_bytes(model.network) > LARGE_BYTES:
        return None
    try:
        exact = model.moved(torch.device("cpu"), double=True)  # not every device has float64
        with operands(is_coarse) as coarse:
            found = _changes(exact, trial, studied)
    except (ProbekitError, RuntimeError, TypeError):
        return None
    return None if coarse else found


def _refusal(model: Model, trial: _Trial, site: str, moved: np.ndarray) -> ProbekitError:
    """Return the error that names why a site's values moved."""
    where = site if site == _LOGITS else f"the activations at {site}"
    for ids in (trial.tokens, trial.changed):
        if _values(model, ids, [site])[site].isnan().any():  # NaN passes through a causal mask
            return ProbekitError(
                f"In {model.name}, {where} are not finite for some tokens. Check its weights for "
                "NaN, as after training that diverged."
            )
    whole = trial.cuts == trial.tokens.shape[1] - 1
    if not moved[whole].any():
        return SeesLaterTokens(
            f"In {model.name}, {where} at position {np.nonzero(moved)[1].min()} depend on later "
            "tokens, so a probe could read the future instead of a belief. If a causal mask is "
            "missing, add it. If the model is meant to look both ways, pass causal=False to load() "
            "or wrap(): it is then read on whole sequences for labels, and by prefix for beliefs."
        )
    again, rounding = _changes(model, trial._replace(changed=trial.tokens), [site])
    if again[site].max() > rounding:
        return ProbekitError(
            f"In {model.name}, {where} differ between two runs on the same tokens. Look for "
            "dropout that ignores eval mode, sampling, or a state kept from call to call."
        )
    return ProbekitError(
        f"In {model.name}, {where} depend on the other sequences of the batch. Look for a layer "
        "without batch_first=True, a norm over the batch, or a wrong time_first= in wrap()."
    )
