"""Each head's attention by lag, and how it compares with the decay that theory predicts."""

from __future__ import annotations

import numpy as np
import pandas as pd

from probekit.arrays import Floats, to_numpy
from probekit.data.rows import Rows
from probekit.models.model import Model
from probekit.processes.hmm import HMM
from probekit.processes.process import Process
from probekit.seeds import Draws, generator

_SEQUENCES, _AT_ONCE = 256, 32
_MAX_LENGTH, _MAX_LAG = 64, 16
_LEAST_LAGS = 5  # with fewer, almost any curve is near some decay
_RATES = np.arange(1, 2001) / 1000


def attention_by_lag(model: Model, rows: Rows, seed: int) -> pd.DataFrame:
    """Tabulate the mean attention of each head (across) to the token each lag back (down).

    Every lag is averaged over the same late queries, so even attention is a flat line. None reaches
    the first token, which takes whatever a head has to spare.
    """
    lengths = np.diff(rows.offsets)
    length = min(int(np.quantile(lengths, 0.5, method="higher")), _MAX_LENGTH)
    chosen = rows.draw(
        rows.position == length - 1, _SEQUENCES, generator(seed, Draws.ATTENTION_SAMPLE)
    )
    lags = np.arange(min(2 * length // 3, _MAX_LAG, max(length - 2, 0)) + 1)
    queries = np.arange(min(lags[-1] + 1, length - 1), length)[:, None]
    totals: dict[str, Floats] = {}
    for tokens in np.split(rows.prefixes(chosen), _SEQUENCES // _AT_ONCE):
        for block, pattern in model.attention(tokens).items():
            by_head = to_numpy(pattern).astype(float)[:, :, queries, queries - lags].mean(axis=2)
            for head, total in enumerate(by_head.sum(axis=0)):
                name = f"{block}.head.{head}"
                totals[name] = totals.get(name, 0.0) + total / _SEQUENCES
    return pd.DataFrame(totals, pd.Index(lags, name="lag"))


def predicted_decay(process: Process | None) -> float | None:
    """Return the factor by which a token's effect on the belief falls at each step, if just one.

    That is so where all the eigenvalues of the transitions but 1 are the same, as on Mess3. The
    first layer's attention should then fall by it too (Piotrowski et al. 2025).
    """
    if not isinstance(process, HMM) or process.n_states < 2:
        return None
    step = process.transitions.sum(axis=0)
    rate = (np.trace(step) - 1) / (process.n_states - 1)
    # With one such eigenvalue, a step shrinks every difference between two states by it.
    differences = np.eye(process.n_states)[1:] - np.eye(process.n_states)[0]
    is_single = np.allclose(differences @ step, rate * differences, atol=1e-9)
    return float(rate) if is_single and 1e-6 < abs(rate) < 1 - 1e-6 else None


def decay_table(attention: pd.DataFrame, predicted: float | None) -> pd.DataFrame:
    """Fit a geometric decay to each head from lag 1 on, and give its misfit beside two others.

    Lag 0 is left out, since the embedding already gives that token to the stream.
    """
    lines = {}
    for head in attention if len(attention) > _LEAST_LAGS else ():
        curve = attention[head].to_numpy()[1:]
        misfits = _misfits(curve, _RATES)
        even, theory = _misfits(curve, np.array([1.0, abs(predicted or np.nan)]))
        best = np.nan if np.isnan(misfits).all() else _RATES[misfits.argmin()]
        lines[head] = best, misfits.min(), theory, even
    columns = ["decay", "misfit", "predicted_misfit", "even_misfit"]
    return pd.DataFrame(list(lines.values()), pd.Index(lines, name="head"), columns, dtype=float)


def _misfits(curve: Floats, rates: Floats) -> Floats:
    """Return the error of each rate's curve at its best scale, relative to the attention's norm."""
    shapes = rates[:, None] ** np.arange(len(curve))
    cosines = shapes @ curve / np.linalg.norm(shapes, axis=1) / (np.linalg.norm(curve) or np.nan)
    return np.sqrt((1 - cosines**2).clip(min=0))
