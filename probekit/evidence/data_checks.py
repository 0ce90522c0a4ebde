"""Whether the user's sequences look like the process's."""

import numpy as np
from scipy.special import ndtri

from probekit.data.rows import Rows
from probekit.processes.process import Process

_FALSE_ALARMS = 1e-6
# On much data, a gap smaller than these is significant and still does not matter.
_LEAST_NATS, _LEAST_SHARE = 0.02, 0.02
_BATCH_VALUES = 2**21


def unlikely_data_warnings(process: Process, rows: Rows) -> list[str]:
    """Compare each token of some distinct prefixes with the ideal observer's prediction of it.

    If the data is the process's, a token's surprise less the prediction's entropy has mean 0 and a
    known variance. So has each symbol's indicator less its predicted chance.
    """
    if process.estimated:  # it was fitted to such data, and is not expected to be exact
        return []
    # The first entry is about the surprise, and the others about each symbol.
    found, expected, variance = np.zeros((3, 1 + process.n_symbols))
    for batch in rows.batches(max(1, _BATCH_VALUES // process.n_symbols)):
        first = np.broadcast_to(process.first_token, (len(batch.tokens), 1, process.n_symbols))
        predicted = np.concatenate([first, process.next_token(batch.tokens)[:, :-1]], axis=1)
        chances, tokens = batch.pick(predicted).clip(1e-300, 1), batch.pick(batch.tokens)
        surprise, weight = -np.log(chances), rows.weight[batch.rows]
        entropy = (chances * surprise).sum(axis=1)
        spread = (chances * surprise**2).sum(axis=1) - entropy**2
        counts = np.bincount(tokens, weight, process.n_symbols)
        found += np.append(weight @ surprise[np.arange(len(tokens)), tokens], counts)
        expected += np.append(weight @ entropy, weight @ chances)
        variance += np.append(weight @ spread, weight @ (chances * (1 - chances)))
    # Copies of a sequence are not further evidence, so a sequence counts as all its copies.
    whole = rows.weight[rows.position == np.diff(rows.offsets)[rows.sequence] - 1]
    error = np.sqrt(variance.clip(min=0) * (whole @ whole) / whole.sum())
    # The normal bound is too tight for rare events, which the last term allows for.
    bound = -ndtri(_FALSE_ALARMS / len(found)) * error + 20 * (whole @ whole) / whole.sum()
    gaps = np.abs(found - expected)
    is_off = gaps > np.maximum(bound, [_LEAST_NATS] + [_LEAST_SHARE] * process.n_symbols)
    if not is_off.any():
        return []
    worst = 1 + int((gaps * is_off)[1:].argmax())
    symptom = (
        f"the symbol {process.symbols[worst - 1]!r} is {found[worst]:.0%} of its tokens, where "
        f"{expected[worst]:.0%} was to be expected"
        if is_off[worst]
        else f"its tokens cost the ideal observer {found[0]:.3g} nats each, where "
        f"{expected[0]:.3g} was to be expected"
    )
    return [
        f"{process.name} would hardly produce this data: {symptom}. Look for padding that was not "
        "marked, another order of symbols, or other parameters. The figures describe these "
        "sequences, not the process."
    ]
